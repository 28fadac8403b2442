//! Makes sense of a stack in which return probes, ours or another tracer's, have replaced return addresses.

use crate::kernel::{self, Task};
use crate::maps::offset;
use crate::thread::Thread;

/// For a frame below the stack pointer: both are on the thread's own stack, so it is gone.
#[inline(always)]
pub fn has_been_left(thread: &Thread, frame: u64) -> bool {
    /// The kernel keeps other mappings further than this from the main thread's stack.
    const MAIN_STACK: u64 = 64 << 20;
    /// The size of another thread's is not known. Few are smaller than this.
    const OTHER_STACK: u64 = 64 << 10;
    let (task, sp) = (Task::current().0, thread.record.head.registers.sp);
    let signal_stack: u64 = kernel::read(task, offset!(task_signal_stack));
    if sp.wrapping_sub(signal_stack) < kernel::read(task, offset!(task_signal_stack_size)) {
        return false;
    }
    let main: u64 = kernel::read(thread.mm, offset!(mm_start_stack));
    let other: u64 = kernel::read(task, offset!(task_thread_pointer));
    let holds_both = |top: u64, size: u64| sp < top && top - frame < size;
    holds_both(main, MAIN_STACK) || holds_both(other, OTHER_STACK)
}

/// The address that a return probe puts in place of the caller's. Zero if the process has had none.
#[inline(always)]
pub fn trampoline(thread: &Thread) -> u64 {
    kernel::read(kernel::read(thread.mm, offset!(mm_probe_area)), offset!(probe_area_address))
}
