//! What each thread keeps. A signal handler may use it at any moment, so no field depends on another.

use core::cell::Cell;

use heaptrace_common::mix;

use crate::linux::clock;

/// It is taken from every thread's stack, so it stays small.
pub struct Thread {
    /// The number of the session that the next three fields are for.
    pub session: Cell<u32>,
    pub tid: Cell<u32>,
    pub bytes_until_sample: Cell<usize>,
    pub random: Cell<u64>,
    /// The complement of the block that was recorded last, which is then no pointer to it.
    pub last_result: Cell<usize>,
    /// Likewise, the block that the allocator is freeing or resizing now.
    pub being_freed: Cell<usize>,
    /// The records since one was timed.
    pub calls: Cell<u32>,
    /// The last reading of the clock, its tick, and how many more calls may use it.
    time: Cell<(u64, u32, u32)>,
    /// How far down its own stack is known to reach, and whether that is its end.
    pub stack_start: Cell<(usize, bool)>,
    pub is_logging: Cell<bool>,
}

#[thread_local]
// SAFETY: every field is a number or a truth value.
static THREAD: Thread = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn this() -> &'static Thread {
    // SAFETY: a `Thread` cannot be shared, so the reference ends with the thread.
    unsafe { &*core::ptr::from_ref(&THREAD) }
}

impl Thread {
    /// Calls that come microseconds apart share a reading, but not across one of the kernel's ticks.
    #[inline(always)]
    pub fn recent_ns(&self) -> u64 {
        const SHARED_BY: u32 = 64;
        const BUSY_NS: u64 = 200_000;
        let ((time_ns, tick, left), now) = (self.time.get(), clock::tick());
        if left > 0 && tick == now {
            self.time.set((time_ns, tick, left - 1));
            return time_ns;
        }
        let now_ns = clock::now_ns();
        self.time.set((now_ns, now, if now_ns.wrapping_sub(time_ns) < BUSY_NS { SHARED_BY - 1 } else { 0 }));
        now_ns
    }

    pub fn random(&self) -> u32 {
        let state = self.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.random.set(state);
        (mix(mix(0, state), state >> 32) >> 32) as u32
    }
}
