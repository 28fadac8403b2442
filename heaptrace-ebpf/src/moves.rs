//! Catches a program as it replaces its own code with a copy, as some do to run from huge pages.
//!
//! The copy has the breakpoints too, and the kernel answers one that it did not place with SIGTRAP.
//! So the process is stopped before it can run the copy, for heaptrace to take them out.

use aya_ebpf::helpers::generated::bpf_send_signal_thread;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::arch::{MMAP, MPROTECT, MREMAP, MUNMAP, SHMAT};
use crate::growth::{MAP_FIXED, Saved};
use crate::kernel::{self, Task};
use crate::maps::{PROBED_PROGRAMS, PROCESSES, STOPPED, offset};

const MREMAP_FIXED: u64 = 2;
const PROT_EXEC: u64 = 4;
const SIGSTOP: u32 = 19;

/// Runs for every system call on the host, so it looks at the number first.
#[raw_tracepoint]
pub fn code_replaced(context: RawTracePointContext) -> u32 {
    let (saved, number) = (Saved(context.arg(0)), context.arg::<u64>(1) as u32);
    let (start, length) = match number {
        MPROTECT if saved.argument(2) & PROT_EXEC != 0 => (saved.argument(0), saved.argument(1)),
        MUNMAP => (saved.argument(0), saved.argument(1)),
        MMAP if saved.argument(3) & MAP_FIXED != 0 => (saved.argument(0), saved.argument(1)),
        MREMAP if saved.argument(3) & MREMAP_FIXED != 0 => (saved.argument(4), saved.argument(2)),
        // The size is not among the arguments, and a segment of huge pages has at least this.
        SHMAT if saved.argument(1) != 0 => (saved.argument(1), 2 << 20),
        _ => return 0,
    };
    let task = Task::current();
    let mm = task.mm();
    let (code, end): (u64, u64) = (kernel::read(mm, offset!(mm_start_code)), kernel::read(mm, offset!(mm_end_code)));
    let covers_code = start < end && start.saturating_add(length) > code;
    // A finished copy is made executable first. Restoring it then leaves no moment in which another
    // thread can run it. Its size tells it from what a JIT makes.
    let is_copy = || !covers_code && length.wrapping_sub((end - code) / 2) < end - code + (4 << 20);
    if !(if number == MPROTECT { is_copy() } else { covers_code }) {
        return 0;
    }
    let inode = kernel::read(kernel::read(mm, offset!(mm_exe_file)), offset!(file_inode));
    let pid = task.leader().local_id();
    if PROBED_PROGRAMS.get_ptr(kernel::read::<u32>(inode, offset!(inode_number))).is_none()
        || PROCESSES.get_ptr(pid).is_none()
    {
        return 0;
    }
    // No process is stopped unless heaptrace is sure to hear of it.
    if let Some(mut entry) = STOPPED.reserve::<[u32; 4]>(0) {
        entry.write([pid, task.local_id(), covers_code.into(), 0]);
        // SAFETY: the helper takes only a number.
        unsafe { bpf_send_signal_thread(SIGSTOP) };
        entry.submit(0);
    }
    0
}
