//! A process's part in a trace: sends its records, and waits for heaptrace where that saves one.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;
use heaptrace_common::event::Header;
use heaptrace_common::preload::{Channel, ControlBlock, LEFT, LONGEST_SILENCE_NS, Ring, Settings, Wakeup};
use heaptrace_common::probe::Cookie;
use heaptrace_common::recorder::{self, NO_LIVENESS};
use heaptrace_common::state::recording;

use crate::arch::{self, Frame};
use crate::hooks::Hook;
use crate::linux::{self, Segment, clock};
use crate::set;
use crate::thread::Thread;

/// A thread may still use one that is over. Its memory is then zeros, or the next session's, and never unmapped.
pub struct Session {
    /// Never zero, and not that of the parent's.
    pub number: u32,
    pub pid: u32,
    pub settings: Settings,
    pub control: &'static ControlBlock,
    pub channel: &'static Channel,
    pub ring: Ring<'static>,
    pub set: Option<&'static set::Ways>,
    /// Not zero, until a fork.
    pub unforked: &'static AtomicU32,
    pub seed: u64,
    /// What rules are filed under.
    pub space: AtomicU64,
    pub code: CodeChanges,
}

#[derive(Default)]
pub struct CodeChanges {
    /// How often the loader was seen at work, and how much of that heaptrace has been told.
    pub seen: AtomicU32,
    pub told: AtomicU32,
    pub told_ns: AtomicU64,
    pub tickets: AtomicU32,
    pub unwatched_loads: AtomicU32,
}

/// A call that is being traced.
pub struct Traced<'a> {
    pub session: &'a Session,
    pub thread: &'a Thread,
    pub hook: &'a Hook,
    /// The hook's, where the compiler can see it.
    pub cookie: Cookie,
    pub frame: &'a Frame,
}

#[inline(always)]
pub fn words<T: Pod>(record: &T) -> &[u64] {
    bytemuck::cast_slice(bytemuck::bytes_of(record))
}

impl Session {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.control.recording.load(Relaxed) != recording::NOTHING
            && self.channel.is_closed.load(Relaxed) == 0
    }

    /// Otherwise a gate calls the library, and no function of the process may be used.
    #[inline(always)]
    pub fn is_preloaded(&self) -> bool {
        self.settings.liveness != NO_LIVENESS
    }

    /// Also ends the session if heaptrace has been killed.
    pub fn is_served(&self) -> bool {
        if self.is_preloaded() && matches!(linux::segment(self.settings.liveness), Segment::Gone) {
            self.channel.is_closed.store(LEFT, Relaxed);
        }
        self.is_on()
    }

    #[inline(always)]
    pub fn header(&self, thread: &Thread, kind: u8, time_ns: u64) -> Header {
        let lost = self.channel.lost_events.load(Relaxed) as u32;
        Header { kind, pid: self.pid, tid: thread.tid.get(), lost, time_ns, ..Header::default() }
    }

    /// False if there was no room.
    #[inline(always)]
    pub fn send(&self, length: usize, word: impl FnMut(usize) -> u64) -> bool {
        /// A few records on. The next reservation would otherwise wait for this one's cache line.
        const AHEAD: u64 = 32;
        let (channel, capacity) = (self.channel, self.ring.capacity());
        let mut position = channel.head.0.load(Relaxed);
        let end = loop {
            let (end, tail) = (position.wrapping_add(length as u64 + 1), channel.tail.0.load(Acquire));
            // With a position that is out of date, the tail can be ahead.
            if end.wrapping_sub(tail) as i64 > capacity as i64 {
                if !self.wait_until(|| channel.tail.0.load(Relaxed) != tail, linux::back_off) {
                    return false;
                }
                position = channel.head.0.load(Relaxed);
                continue;
            }
            match channel.head.0.compare_exchange_weak(position, end, Relaxed, Relaxed) {
                Ok(_) => break end,
                Err(now) => position = now,
            }
        };
        arch::prefetch(self.ring.word(end.wrapping_add(AHEAD)));
        self.ring.write(position, length, word);
        if (position ^ end) >= capacity / 4 {
            self.wake();
        }
        channel.given_up.load(Relaxed) <= position
    }

    #[inline(always)]
    pub fn send_parts(&self, head: &[u64], rest: &[u64]) -> bool {
        self.send(head.len() + rest.len(), |at| {
            head.get(at).copied().unwrap_or_else(|| rest[at - head.len()])
        })
    }

    pub fn count_loss(&self) {
        self.channel.lost_events.fetch_add(1, Relaxed);
    }

    #[cold]
    pub fn wake(&self) {
        let wakeup = &self.control.wakeup.0;
        if self.is_preloaded() && wakeup.is_due.swap(1, Release) == 0 {
            wakeup.calls.fetch_add(1, Release);
            linux::wake(&wakeup.calls);
        }
    }

    /// False if heaptrace has gone, or has kept this call or another waiting for too long. `rest` is told the
    /// nanoseconds waited so far.
    #[cold]
    pub fn wait_until(&self, is_done: impl Fn() -> bool, rest: impl Fn(u64)) -> bool {
        /// While heaptrace is stalled, one call in so many looks whether it has been killed since.
        const LOOK_EVERY: u64 = 1024;
        let Wakeup { is_stalled: stalled, heartbeat, .. } = &self.control.wakeup.0;
        if stalled.load(Relaxed) != 0 && !self.channel.lost_events.load(Relaxed).is_multiple_of(LOOK_EVERY) {
            return false;
        }
        self.wake();
        let begun = clock::now_ns();
        let silence_ns = if self.is_preloaded() { LONGEST_SILENCE_NS } else { recorder::LONGEST_SILENCE_NS };
        let (mut waited, mut last_beat) = (0, (heartbeat.load(Relaxed), 0));
        while !is_done() && self.is_served() && stalled.load(Relaxed) == 0 {
            rest(waited);
            waited = clock::now_ns() - begun;
            if heartbeat.load(Relaxed) != last_beat.0 {
                last_beat = (heartbeat.load(Relaxed), waited);
            }
            if (waited > self.settings.timeout_ns || waited - last_beat.1 > silence_ns) && !is_done() {
                stalled.store(1, Relaxed);
            }
        }
        self.channel.busy_ns.0.fetch_add(waited, Relaxed);
        is_done()
    }
}
