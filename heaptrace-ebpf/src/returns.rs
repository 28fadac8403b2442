//! Decides, for each call, whether a return probe is safe.
//!
//! When the kernel sets a return probe it forgets the thread's pending ones that lie deeper, taking
//! them to have been left by `longjmp` (`cleanup_return_instances` in kernel/events/uprobes.c). If
//! one was only interrupted, by a handler on a higher signal stack or by a coroutine, its return then
//! kills the thread with SIGILL.

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use heaptrace_common::event::{Header, kind};
use heaptrace_common::guard::results;
use heaptrace_common::probe::Cookie;

use crate::kernel::{self, Task};
use crate::maps::{self, RESULTS, borrow, config, load, offset};
use crate::thread::{Thread, Traced};

/// How a call's result will be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    ReturnProbe,
    Exits,
    /// A return probe is unsafe, and the exits are not probed yet.
    Neither,
}

#[inline(always)]
pub fn choose(traced: &mut Traced, cookie: Cookie) -> Way {
    if !cookie.has_return_probe() {
        return Way::Exits;
    }
    // Only a session can decline.
    if config!(sessions) == 0 {
        return Way::ReturnProbe;
    }
    if RESULTS.get(0).is_some_and(|state| load(state) >= results::BY_EXITS) {
        return Way::Exits;
    }
    let thread = &mut *traced.thread;
    if thread.utask == 0 {
        thread.utask = kernel::read(Task::current().0, offset!(task_utask));
    }
    // The kernel's list has other tracers' return probes too.
    let deepest: u64 = kernel::read(thread.utask, offset!(utask_returns));
    if deepest == 0 || spares_pending(thread, deepest) {
        return Way::ReturnProbe;
    }
    ask_for_exits(traced);
    Way::Neither
}

/// A return probe here makes the kernel forget no call that may still return.
#[inline(never)]
fn spares_pending(thread: &Thread, deepest: u64) -> bool {
    let sp = thread.record.head.registers.sp;
    let slot: u64 = kernel::read(deepest, offset!(return_stack));
    if sp <= slot || has_been_left(thread, slot) {
        return true;
    }
    let next: u64 = kernel::read(deepest, offset!(return_next));
    let is_overwritten = kernel::user_word(slot).is_some_and(|word| word != trampoline(thread));
    is_overwritten && (next == 0 || sp <= kernel::read(next, offset!(return_stack)))
}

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
    let main: u64 = kernel::read(thread.mm, config!(offsets.mm_start_stack));
    let other: u64 = kernel::read(task, config!(offsets.task_thread_pointer));
    let holds_both = |top: u64, size: u64| sp < top && top - frame < size;
    holds_both(main, MAIN_STACK) || holds_both(other, OTHER_STACK)
}

/// The address that a return probe puts in place of the caller's. Zero if the process has had none.
#[inline(always)]
pub fn trampoline(thread: &Thread) -> u64 {
    kernel::read(kernel::read(thread.mm, offset!(mm_probe_area)), offset!(probe_area_address))
}

/// Has the collector probe the exits, after which no call gets a return probe.
#[inline(never)]
pub fn ask_for_exits(traced: &mut Traced) {
    let Some(state) = borrow(RESULTS.get_ptr_mut(0)) else { return };
    if config!(sessions) != 0 && load(state) == results::BY_RETURN_PROBES {
        let thread = &traced.thread;
        let header = maps::header(kind::EXITS_WANTED, thread.pid, thread.tid, kernel::now(), traced.control);
        if maps::send_with(&header, size_of::<Header>(), BPF_RB_FORCE_WAKEUP) {
            // An addition, since the collector may have answered already.
            maps::add(state, results::ASKED);
        }
    }
}
