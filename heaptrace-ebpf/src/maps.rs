//! The maps, and the few ways in which the programs touch them.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::bpf_ringbuf_output;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, CgroupArray, HashMap, PerCpuArray, ProgramArray, RingBuf};
use heaptrace_common::event::Header;
use heaptrace_common::offsets::Offsets;
use heaptrace_common::rule::{Bucket, RULE_BUCKETS};
pub use heaptrace_common::shared::volatile as load;
use heaptrace_common::state::{Config, Control, Counters, Process};

use crate::pending::Pending;
use crate::thread::Thread;

// SAFETY: `Config` is plain integers.
#[unsafe(no_mangle)]
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Reads a setting. The read is volatile because the loader fills in the value.
macro_rules! config {
    ($($field:tt)+) => {
        $crate::maps::load(&$crate::maps::CONFIG.$($field)+)
    };
}
pub(crate) use config;

// SAFETY: `Offsets` is plain integers.
#[unsafe(no_mangle)]
pub static OFFSETS: Offsets = unsafe { core::mem::zeroed() };

macro_rules! offset {
    ($field:ident) => {
        $crate::maps::load(&$crate::maps::OFFSETS.$field)
    };
}
pub(crate) use offset;

/// Adds one to a field of [`Counters`].
macro_rules! count {
    ($field:ident) => {
        if let Some(counters) = $crate::maps::counters() {
            $crate::maps::add(&mut counters.$field, 1);
        }
    };
}
pub(crate) use count;

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);
/// Under the kernel's own thread id.
#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);
/// All zero, to start a thread from: the type is too large for the BPF stack.
#[map]
pub static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);
#[map]
pub static RULES: Array<Bucket> = Array::with_max_entries(RULE_BUCKETS, BPF_F_MMAPABLE);
const SENT_SLOTS: u32 = 1 << 17;
/// The hashes of stacks that the collector has. A collision only sends a stack again.
#[map]
static SENT: Array<u64> = Array::with_max_entries(SENT_SLOTS, 0);
pub const COPIED_SLOTS: u32 = 1 << 16;
/// The hashes of the pages of stack that the collector has. A collision only sends a page again.
#[map]
pub static COPIED: Array<u64> = Array::with_max_entries(COPIED_SLOTS, 0);
/// The live blocks of a selective trace, each under its address xor its process's seed.
#[map]
pub static RECORDED: HashMap<u64, u8> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// The calls that wait while their thread makes others; see `pending::key`.
#[map]
pub static PARKED_CALLS: HashMap<u64, Pending> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);
#[map]
pub static CGROUP: CgroupArray = CgroupArray::with_max_entries(1, 0);
/// Stays empty; see `calls::allocator_call`.
#[map]
pub static NO_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Borrows a map's value for the rest of this run.
#[inline(always)]
pub fn borrow<T>(value: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel keeps a value's memory until the programs that found it have ended. Values
    // that threads share are plain words, for which a race gives the old value or the new.
    value.map(|pointer| unsafe { &mut *pointer })
}

#[inline(always)]
pub fn control() -> Option<&'static mut Control> {
    borrow(CONTROL.get_ptr_mut(0))
}

#[inline(always)]
pub fn counters() -> Option<&'static mut Counters> {
    borrow(COUNTERS.get_ptr_mut(0))
}

/// Holds the hash of a stack or a code object that the collector has.
#[inline(always)]
pub fn sent(hash: u64) -> Option<&'static mut u64> {
    borrow(SENT.get_ptr_mut((hash >> 32) as u32 % SENT_SLOTS))
}

#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    // SAFETY: an atomic add to an aligned word that we borrow. `core` has none for this target.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount) }
}

/// Sends the first `bytes` of a record without waking the collector, which polls.
#[inline(always)]
pub fn send<T>(record: &T, bytes: usize) -> bool {
    send_with(record, bytes, BPF_RB_NO_WAKEUP)
}

#[inline(always)]
pub fn send_with<T>(record: &T, bytes: usize, wakeup: u32) -> bool {
    let (ring, data) = (&raw const EVENTS, &raw const *record);
    // SAFETY: the helper only reads the record, and the verifier checks the length against it.
    unsafe { bpf_ringbuf_output(ring as _, data as _, bytes as u64, wakeup.into()) == 0 }
}

#[inline(always)]
pub fn count_loss(control: &mut Control) {
    add(&mut control.lost_events, 1);
}

#[inline(always)]
pub fn header(kind: u8, pid: u32, tid: u32, time_ns: u64, control: &Control) -> Header {
    Header { kind, function: 0, flags: 0, pid, tid, lost: load(&control.lost_events) as u32, time_ns }
}
