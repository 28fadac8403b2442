//! Makes batches of what the kernel's rings hold.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use heaptrace_os::own::clock::monotonic_ns;

use super::programs::Switches;
use super::ring::Ring;
use super::sideband::Sideband;
use crate::ledger::Records;
use crate::recording::Batch;
use crate::source::{BATCH_BYTES, Feed, Queue, queue_limit};

pub struct Rings {
    ring: Ring,
    sideband: Sideband,
    switches: Arc<Switches>,
}

impl Rings {
    /// Call it before any look at `/proc`, so that no mapping is missed, and start to drain at once:
    /// from here on the mappings of the whole host fill a small buffer.
    pub fn open(ring: Ring, switches: Arc<Switches>) -> anyhow::Result<Self> {
        Ok(Self { ring, sideband: Sideband::of_mappings()?, switches })
    }
}

impl Feed for Rings {
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.sideband.fds().chain([self.ring.as_fd()]).collect()
    }

    fn deliver(&mut self, all: bool, queue: &mut dyn Queue) -> bool {
        let Self { ring, sideband, switches } = self;
        let (now_ns, started) = (monotonic_ns(), Instant::now());
        let (first, end) = (ring.position(), ring.end());
        loop {
            let (queued, limit) = (queue.bytes(), queue_limit());
            // Pages of stack are the bulk of a burst, so they are the first to go.
            switches.no_pages.store(u64::from(queued > limit / 3), Relaxed);
            let (before, mut records) = (ring.position(), Records::default());
            if before < end && (queued < limit || all) {
                records = Records::with_capacity(((end - before) as usize).min(BATCH_BYTES + (8 << 10)));
                ring.read(&mut records, BATCH_BYTES);
            }
            let done = ring.position() >= end;
            let mappings = sideband.mappings();
            if records.bytes() > 0 || !mappings.is_empty() {
                queue.push(Batch { mappings, records, complete_until_ns: done.then_some(now_ns) });
            }
            let stalled = ring.position() == before;
            if done || (stalled && (!all || started.elapsed() > Duration::from_secs(1))) {
                return ring.position() != first;
            }
            if stalled {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }
}
