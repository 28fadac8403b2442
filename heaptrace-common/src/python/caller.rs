//! Tells which `PyThreadState`s the calling thread is running.
//!
//! A state names the thread that made it, but any thread may run it: uWSGI's main thread makes those of all its
//! workers. So a state belongs to the thread on whose stack the evaluator keeps its record of the running call.
//!
//! Where that record cannot be found, a thread is taken to run only the oldest of the states that it made in a
//! subinterpreter. That does not hold in the main interpreter, where older states are left by threads that had its id.

/// The thread whose frames are wanted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub thread_pointer: u64,
    pub sp: u64,
    /// Of the thread's own stack. Zero if it is on another, such as a coroutine's.
    pub end: u64,
    /// Up to here the memory above `sp` is surely one stack.
    pub sure_end: u64,
}

impl Caller {
    /// Whether a state's `thread_id` is this thread's. `pthread_self` is the thread pointer, or a little below it.
    #[inline(always)]
    pub fn has_id(&self, id: u64) -> bool {
        const NEAR: u64 = 8 << 10;
        self.thread_pointer.wrapping_sub(id) < NEAR
    }

    /// `record` is where the evaluator's innermost call for `state` keeps its record, or zero if that is not known.
    #[inline(always)]
    pub fn runs(&self, state: u64, id: u64, record: u64) -> bool {
        /// While the evaluator is not running, a state points to a record inside itself.
        const STATE_BYTES: u64 = 1 << 10;
        let is_below = |end: u64| self.sp <= record && record < end;
        if self.end == 0 || record == 0 || record.wrapping_sub(state) < STATE_BYTES {
            self.has_id(id)
        } else if self.has_id(id) {
            is_below(self.end)
        } else {
            // A thread's id is an address at the end of its stack, so that stack would lie in between.
            is_below(self.sure_end) && !(record < id && id < self.end)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_is_that_of_the_thread_whose_stack_has_its_record() {
        let (state, own, other) = (0x1000, 0x90_0000, 0xf0_0000);
        let caller = Caller { thread_pointer: own, sp: 0x80_0000, end: own, sure_end: 0x88_0000 };
        let on_coroutine = Caller { end: 0, sure_end: 0, ..caller };
        for (caller, id, record, runs) in [
            (caller, own, 0x8f_0000, true),
            (caller, other, 0x81_0000, true),
            (caller, other, 0x8f_0000, false),
            (caller, own, 0xe0_0000, false),
            (caller, own, 0x70_0000, false),
            (caller, 0x82_0000, 0x81_0000, false),
            (caller, own, state + 336, true),
            (caller, own, 0, true),
            (caller, other, 0, false),
            (on_coroutine, own, 0xe0_0000, true),
            (on_coroutine, other, 0x81_0000, false),
        ] {
            assert_eq!(caller.runs(state, id, record), runs, "{caller:x?} {id:x} {record:x}");
        }
    }
}
