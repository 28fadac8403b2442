//! The split of resident memory for a trace's report: never with a stop, and always in time.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::statistics::{Options, Statistics};
use crate::memory::LiveProcess;
use crate::profile::{Heaps, Resident};
use crate::runtime::heaps;
use crate::target::process::live_directory;

/// Each takes two threads. Further processes get the kernel's figures alone.
const MOST_READ: usize = 8;

/// On a busy machine a runtime's heaps take longer than the rest, and without them the answer can be wrong.
const LIMIT_FOR_HEAPS: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Reading {
    pub resident: Resident,
    /// `None` if they were not asked for.
    pub heaps: Option<Result<Heaps, RecvTimeoutError>>,
}

/// Readings that are under way.
pub(crate) struct ResidentReader {
    /// The kernel's figures at first, and then the better ones that arrive.
    known: BTreeMap<u32, Resident>,
    readings: Receiver<(u32, Resident)>,
    heaps: BTreeMap<u32, Receiver<Heaps>>,
    deadline: Instant,
}

impl ResidentReader {
    /// The kernel's figures alone, which are there at once.
    pub fn of_kernel(pids: impl IntoIterator<Item = u32>) -> Self {
        let known = pids.into_iter().filter_map(|pid| Some((pid, from_kernel(pid)?))).collect();
        Self { known, readings: mpsc::channel().1, heaps: BTreeMap::new(), deadline: Instant::now() }
    }

    /// Starts to read the processes. [`ResidentReader::finish`] waits for their arenas until `limit` from now.
    pub fn start(pids: impl IntoIterator<Item = u32>, limit: Duration) -> Self {
        let (begun, Self { known, mut heaps, .. }) = (Instant::now(), Self::of_kernel(pids));
        let (send, readings) = mpsc::channel();
        for &pid in known.keys().take(MOST_READ) {
            let send = send.clone();
            // The walks get half of the time. The kernel's walk over the pages cannot be cut short.
            let read =
                move || from_allocator(pid, begun + limit / 2).map(|resident| send.send((pid, resident)));
            drop(std::thread::Builder::new().name("resident".into()).spawn(read));
            let (send, measured) = mpsc::channel();
            drop(
                std::thread::Builder::new()
                    .name("heaps".into())
                    .spawn(move || send.send(heaps::measure(pid))),
            );
            heaps.insert(pid, measured);
        }
        Self { known, readings, heaps, deadline: begun + limit }
    }

    /// A process that has exited is left out.
    pub fn finish(mut self) -> BTreeMap<u32, Reading> {
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        while let Ok((pid, resident)) = self.readings.recv_timeout(until(self.deadline)) {
            self.known.insert(pid, resident);
        }
        let heaps = |pid| Some(self.heaps.get(&pid)?.recv_timeout(until(self.deadline + LIMIT_FOR_HEAPS)));
        self.known.iter().map(|(&pid, &resident)| (pid, Reading { resident, heaps: heaps(pid) })).collect()
    }
}

fn from_kernel(pid: u32) -> Option<Resident> {
    let statm = std::fs::read_to_string(live_directory(pid)?.join("statm")).ok()?;
    let page_size = rustix::param::page_size() as u64;
    let mut sizes = statm.split(' ').skip(1).map(|pages| Some(pages.parse::<u64>().ok()? * page_size));
    let (bytes, file_bytes) = (sizes.next()??, sizes.next()??);
    (bytes > 0).then_some(Resident { bytes, file_bytes, ..Resident::default() })
}

fn from_allocator(pid: u32, deadline: Instant) -> Option<Resident> {
    let options = Options { stop: false, params_offset: None, deadline: Some(deadline) };
    let statistics = Statistics::of_process(&mut LiveProcess::open(pid).ok()?, options).ok()?;
    // What was not located would pass for memory outside malloc.
    let split = statistics.resident.filter(|split| split.unlocated_bytes <= split.bytes / 100)?;
    // glibc's malloc is there but idle, so the program has another.
    if statistics.total_bytes == 0 && split.anonymous_bytes > 1 << 20 {
        return None;
    }
    let whole = statistics.arenas.iter().all(|arena| arena.whole);
    Some(Resident {
        bytes: split.bytes,
        file_bytes: split.file_bytes,
        outside_malloc_bytes: Some(split.outside_bytes()),
        in_use_bytes: whole.then_some(split.in_use_bytes),
        held_free_bytes: whole.then_some(split.held_free_bytes),
        approximate: !statistics.exact,
    })
}
