//! Catches a process as it replaces probed code with a copy, as some do to run from huge pages.
//!
//! The copy has the breakpoints too, and the kernel answers one that it did not place with SIGTRAP.
//! So the process is stopped before it can run the copy, for heaptrace to take them out. Only a signal
//! can hold a thread from here: ptrace would have to be attached already.
//!
//! Probed code is known by its contents. That needs no addresses from the collector, which would come
//! too late for a program that moves a library as soon as it has loaded it.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::generated::bpf_send_signal_thread;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{HashMap, LruHashMap, RingBuf};
use aya_ebpf::programs::RawTracePointContext;
use heaptrace_common::guard::{NearProbes, PAGE_BYTES, PageStart, STOPPED_RING_BYTES, STRIDE_BYTES};

use crate::arch::{self, MMAP, MPROTECT, MREMAP, MUNMAP, PKEY_MPROTECT, SHMAT};
use crate::growth::{MAP_ANONYMOUS, MAP_FIXED, Saved};
use crate::kernel::{self, Task};
use crate::maps::{self, PROCESSES, borrow, load, offset};

/// The pages within a stride of a probe.
#[map]
static PROBED_PAGES: HashMap<PageStart, NearProbes> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);
/// By the low half of their inode's number.
#[map]
static PROBED_FILES: HashMap<u32, u8> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
/// By address space, where probed code was last taken away.
#[map]
static VACATED: LruHashMap<u64, Vacated> = LruHashMap::with_max_entries(256, 0);
/// The pid and the id of each thread that has been stopped, and whether its process is followed.
#[map]
static STOPPED: RingBuf = RingBuf::with_byte_size(STOPPED_RING_BYTES, 0);

const MAP_DENYWRITE: u64 = 0x800;
const MREMAP_FIXED: u64 = 2;
const PROT_EXEC: u64 = 4;
const SHM_REMAP: u64 = 0o40000;
const MMF_HAS_UPROBES: u64 = 1 << 19;
const SIGSTOP: u32 = 19;

#[repr(C)]
struct Vacated {
    start: u64,
    end: u64,
    until_ns: u64,
}

/// What a system call is about to do to a range of addresses.
#[repr(C)]
struct Change {
    start: u64,
    length: u64,
    /// Set by [`look`] if the range has breakpoints: their file's [`NearProbes::code_end`].
    code_end: u64,
}

/// Runs whenever a thread asks for the lock on its mappings. Unlike a tracepoint on system calls,
/// that costs other calls nothing.
#[raw_tracepoint]
pub fn code_replaced(_context: RawTracePointContext) -> u32 {
    let saved = Saved(kernel::user_registers());
    let number = saved.register(arch::SYSCALL_NUMBER) as u32;
    if !matches!(number, MMAP | MPROTECT | PKEY_MPROTECT | MREMAP | MUNMAP | SHMAT) {
        return 0;
    }
    let task = Task::current();
    let mm = task.mm();
    if kernel::read::<u64>(mm, offset!(mm_flags)) & MMF_HAS_UPROBES == 0 || !is_ours(task) || !moves_code(saved, number, mm) {
        return 0;
    }
    // No process is stopped unless heaptrace is sure to hear of it.
    if let Some(mut entry) = STOPPED.reserve::<[u32; 4]>(0) {
        let pid = task.leader().local_id();
        entry.write([pid, task.local_id(), PROCESSES.get_ptr(pid).is_some().into(), 0]);
        // SAFETY: the helper takes only a number.
        unsafe { bpf_send_signal_thread(SIGSTOP) };
        entry.submit(0);
    }
    0
}

/// The process is followed, or may have copied its breakpoints from one that is.
#[inline(always)]
fn is_ours(mut task: Task) -> bool {
    const GENERATIONS: u32 = 4;
    for _ in 0..GENERATIONS {
        if PROCESSES.get_ptr(task.leader().local_id()).is_some() {
            return true;
        }
        task = Task(kernel::read(task.0, offset!(task_parent)));
    }
    false
}

#[inline(always)]
fn moves_code(saved: Saved, number: u32, mm: u64) -> bool {
    let (first, second, third) = (saved.argument(0), saved.argument(1), saved.argument(2));
    let is_protecting = matches!(number, MPROTECT | PKEY_MPROTECT);
    // The range, whether what it holds is at stake, and whether code may arrive in it.
    let (start, length, is_at_stake, is_filled) = match number {
        // A finished copy is made executable first. Restoring it then leaves no moment in which another
        // thread can run it. A tool that hooks the allocator does the same to a page or two of the original.
        _ if is_protecting => (first, second, third & PROT_EXEC != 0 && second >= STRIDE_BYTES, false),
        MUNMAP => (first, second, true, false),
        MMAP if first != 0 && !is_loading(saved) => (first, second, saved.argument(3) & MAP_FIXED != 0, third & PROT_EXEC != 0),
        MREMAP if saved.argument(3) & MREMAP_FIXED != 0 => (saved.argument(4), third, true, true),
        // The size is not among the arguments, and a segment of huge pages has at least this.
        SHMAT => (second, 2 << 20, third & SHM_REMAP != 0, true),
        _ => return false,
    };
    let (end, now_ns) = (start.saturating_add(length), kernel::now());
    // A copy in a file cannot be seen until it is mapped.
    if is_filled && borrow(VACATED.get_ptr_mut(mm)).is_some_and(|it| start < it.end && end > it.start && now_ns < it.until_ns) {
        return true;
    }
    if !is_at_stake || maps::control().is_none_or(|control| length.wrapping_sub(1) >= load(&control.longest_code)) {
        return false;
    }
    let mut change = Change { start, length, code_end: 0 };
    kernel::repeat((length / STRIDE_BYTES + 2).min(heaptrace_common::MOST_REPEATS.into()) as u32, look, &mut change);
    let code_end = load(&change.code_end);
    if code_end == 0 || is_protecting {
        return code_end != 0;
    }
    // `dlclose` unmaps a library's data too, and so does a program that has only read the file.
    let is_program = start < kernel::read(mm, offset!(mm_end_code)) && end > kernel::read(mm, offset!(mm_start_code));
    if number == MUNMAP && length > code_end && !is_program {
        return false;
    }
    const REFILLED_WITHIN_NS: u64 = 10_000_000_000;
    let _ = VACATED.insert(mm, Vacated { start, end, until_ns: now_ns + REFILLED_WITHIN_NS }, 0);
    true
}

/// A loader maps a whole library, which gets breakpoints, and then each segment over that.
#[inline(always)]
fn is_loading(saved: Saved) -> bool {
    let flags = saved.argument(3);
    let is_probed = || PROBED_FILES.get_ptr(kernel::read::<u32>(saved.mapped_inode(), offset!(inode_number))).is_some();
    flags & MAP_ANONYMOUS == 0 && (flags & MAP_DENYWRITE != 0 || is_probed())
}

/// Looks at one page in each stride, and at the last.
#[inline(always)]
fn look(index: u32, change: &mut Change) -> i64 {
    let distance = (u64::from(index) * STRIDE_BYTES).min((change.length - 1) & !(PAGE_BYTES - 1));
    let mut page = PageStart::default();
    if !kernel::read_user(&mut page, change.start + distance) {
        return 0;
    }
    let Some(near) = borrow(PROBED_PAGES.get_ptr_mut(page)) else { return 0 };
    for further in &near.distances {
        let (place, mut found) = (distance.wrapping_add_signed((*further).into()), !arch::BREAKPOINT);
        if place < change.length && kernel::read_user(&mut found, change.start + place) && found == arch::BREAKPOINT {
            change.code_end = near.code_end;
            return 1;
        }
    }
    0
}
