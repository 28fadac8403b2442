//! Makes the records that the library writes in a process fit for the recording, and queues them in batches.
//!
//! The process can write anything to its ring, so nothing in a record is trusted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use heaptrace_common::event::{Call, Header, Stack, kind};
use heaptrace_common::preload::CODE_CHANGED;
use heaptrace_common::python;
use heaptrace_os::own::clock::monotonic_ns;

use super::{BATCH_BYTES, Queue, queue_limit};
use crate::ledger::Records;
use crate::recording::Batch;

/// No block is larger, and the ledger relies on that.
const LARGEST_BLOCK: u64 = 1 << 47;

/// Whether the rings are to be left to fill, so that the targets keep pace with the collector. One that has stopped to read a
/// library is no reason to hold them up. `emptied` is when the rings were last read.
pub fn is_ahead(queue: &dyn Queue, emptied: Instant) -> bool {
    const AHEAD_BYTES: usize = 16 << 20;
    const LONGEST_PAUSE: Duration = Duration::from_millis(30);
    queue.bytes()
        >= queue_limit().min(if emptied.elapsed() > LONGEST_PAUSE { usize::MAX } else { AHEAD_BYTES })
}

/// For one reading of one ring.
pub struct Intake<'a> {
    queue: &'a mut dyn Queue,
    records: Records,
    latest_ns: u64,
    /// The low half of the space of the ring's rules.
    id: i32,
    /// The trace's count, and how much of the ring's own is in it.
    lost_events: &'a AtomicU64,
    pub known_losses: u32,
}

impl<'a> Intake<'a> {
    pub fn new(queue: &'a mut dyn Queue, id: i32, lost_events: &'a AtomicU64, known_losses: u32) -> Self {
        Self { queue, records: Records::default(), latest_ns: monotonic_ns(), id, lost_events, known_losses }
    }

    /// Only the library's own kinds of record pass, and none that speaks for another process. Any other counts as lost.
    #[inline]
    pub fn check<'w>(&self, words: &'w [u64]) -> Option<(Header, &'w [u64])> {
        let parts = words.split_first_chunk::<3>().map(|(header, rest)| (bytemuck::cast(*header), rest));
        let sound = parts.filter(|(header, rest)| is_sound(header, rest, self.id));
        if sound.is_none() {
            self.lost_events.fetch_add(1, Relaxed);
        }
        sound
    }

    /// Gives the trace's count. Threads may send their readings of the ring's out of order.
    #[inline]
    pub fn count_losses(&mut self, reading: u32) -> u64 {
        match reading.wrapping_sub(self.known_losses) as i32 {
            more @ 1.. => {
                self.known_losses = reading;
                self.lost_events.fetch_add(more as u64, Relaxed) + more as u64
            }
            _ => self.lost_events.load(Relaxed),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, mut header: Header, rest: &[u64]) {
        if header.time_ns > self.latest_ns {
            self.latest_ns = monotonic_ns();
        }
        (header.lost, header.time_ns) =
            (self.count_losses(header.lost) as u32, header.time_ns.min(self.latest_ns));
        if self.records.bytes() > BATCH_BYTES {
            self.flushed_queue();
            self.records = Records::with_capacity(BATCH_BYTES + 256);
        }
        self.records.push_record(header, rest);
    }

    /// What is put there next comes after the records so far.
    pub fn flushed_queue(&mut self) -> &mut dyn Queue {
        if self.records.bytes() > 0 {
            self.queue.push(Batch { records: std::mem::take(&mut self.records), ..Batch::default() });
        }
        self.queue
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.flushed_queue();
    }
}

#[inline]
fn is_sound(header: &Header, rest: &[u64], id: i32) -> bool {
    let at = |offset: usize| rest.get((offset - size_of::<Header>()) / 8).copied();
    let address = at(std::mem::offset_of!(Call, address)).unwrap_or(0);
    match header.kind {
        kind::ALLOC => {
            address != 0 && at(std::mem::offset_of!(Call, size)).is_some_and(|size| size < LARGEST_BLOCK)
        }
        kind::FREE | kind::SET_ASIDE | kind::IN_HEAP => address != 0,
        kind::HEAP_DESTROYED | kind::HEAP_DELETED => true,
        kind::STACK => at(std::mem::offset_of!(Stack, space)).is_some_and(|space| space as i32 == id),
        kind::RELEASED | kind::FAILED | kind::PAGE | python::FRAMES | python::CODE | CODE_CHANGED => {
            !rest.is_empty()
        }
        _ => false,
    }
}
