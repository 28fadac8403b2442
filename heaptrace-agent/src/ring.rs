//! Sends records, and waits for heaptrace where that saves one.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Pod;
use heaptrace_common::event::Header;
use heaptrace_common::preload::{LONGEST_SILENCE_NS, Wakeup};

use crate::session::Session;
use crate::thread::Thread;
use crate::{arch, linux};

#[inline(always)]
pub fn words<T: Pod>(record: &T) -> &[u64] {
    bytemuck::cast_slice(bytemuck::bytes_of(record))
}

impl Session {
    #[inline(always)]
    pub fn header(&self, thread: &Thread, kind: u8, time_ns: u64) -> Header {
        let lost = self.channel.lost_events.load(Relaxed) as u32;
        Header { kind, tid: thread.tid.get(), lost, time_ns, ..Header::default() }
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
        let wakeup = &self.lobby.wakeup.0;
        if wakeup.is_due.swap(1, Release) == 0 {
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
        let Wakeup { is_stalled: stalled, heartbeat, .. } = &self.lobby.wakeup.0;
        if stalled.load(Relaxed) != 0 && !self.channel.lost_events.load(Relaxed).is_multiple_of(LOOK_EVERY) {
            return false;
        }
        self.wake();
        let begun = linux::now_ns();
        let (mut waited, mut last_beat) = (0, (heartbeat.load(Relaxed), 0));
        while !is_done() && self.is_served() && stalled.load(Relaxed) == 0 {
            rest(waited);
            waited = linux::now_ns() - begun;
            if heartbeat.load(Relaxed) != last_beat.0 {
                last_beat = (heartbeat.load(Relaxed), waited);
            }
            if (waited > self.settings.patience_ns || waited - last_beat.1 > LONGEST_SILENCE_NS) && !is_done()
            {
                stalled.store(1, Relaxed);
            }
        }
        self.channel.busy_ns.0.fetch_add(waited, Relaxed);
        is_done()
    }
}
