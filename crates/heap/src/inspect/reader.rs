//! Reads processes on other threads, and is always done in time.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use heaptrace_binary::runtime::heaps;
use heaptrace_profile::Heaps;

use super::reading::Descriptors;
use super::{Reading, Readings};

/// For each of the two jobs.
const THREADS: usize = 4;

/// On a busy machine a runtime's heaps take longer than the rest, and without them the answer can be wrong.
const LIMIT_FOR_HEAPS: Duration = Duration::from_secs(5);

/// Readings that are under way.
pub struct Reader {
    /// The kernel's figures at first, and then the better ones that arrive.
    known: Readings,
    readings: Receiver<(u32, Reading)>,
    /// `None` says that the work on them has begun.
    heaps: Receiver<(u32, Option<Heaps>)>,
    deadline: Instant,
}

impl Reader {
    /// The kernel's figures alone, which are there at once.
    pub fn of_kernel(pids: impl IntoIterator<Item = u32>) -> Self {
        let known = pids.into_iter().filter_map(|pid| Some((pid, Reading::of_kernel(pid)?))).collect();
        Self { known, readings: mpsc::channel().1, heaps: mpsc::channel().1, deadline: Instant::now() }
    }

    /// Starts on the largest processes first. [`Reader::finish`] waits for them until `limit` from now.
    pub fn start(pids: impl IntoIterator<Item = u32>, limit: Duration) -> Self {
        let (begun, Self { known, .. }) = (Instant::now(), Self::of_kernel(pids));
        let deadline = begun + limit;
        let mut queue: Vec<u32> = known.keys().copied().collect();
        queue.sort_by_key(|pid| known[pid].counters.bytes());
        let readings = share_out(queue.clone(), deadline, move |pid, send| {
            let Some(mut reading) = Reading::of_kernel(pid) else { return };
            reading.add_mappings(pid);
            let _ = send.send((pid, reading.clone()));
            // The walks get half of the time that is left. The kernel's walk over the pages cannot be cut short.
            reading.add_allocator(pid, Instant::now() + until(deadline) / 2);
            let _ = send.send((pid, reading.clone()));
            let _ = send.send((pid, Reading { descriptors: Descriptors::count(pid), ..reading }));
        });
        let heaps = share_out(queue, deadline, |pid, send| {
            let _ = send.send((pid, None)).and_then(|()| send.send((pid, Some(heaps::measure(pid)))));
        });
        Self { known, readings, heaps, deadline }
    }

    /// A process that has exited is left out.
    pub fn finish(mut self) -> Readings {
        while let Ok((pid, reading)) = self.readings.recv_timeout(until(self.deadline)) {
            self.known.insert(pid, reading);
        }
        let next = || -> Result<_, RecvTimeoutError> {
            self.heaps.recv_timeout(until(self.deadline + LIMIT_FOR_HEAPS))
        };
        while let Ok((pid, heaps)) = next() {
            self.known.entry(pid).and_modify(|reading| reading.heaps = Some(heaps.ok_or(())));
        }
        self.known
    }
}

fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Runs `job` for the pids, from the last, for as long as there is time.
fn share_out<T: Send + 'static>(
    pids: Vec<u32>,
    deadline: Instant,
    job: impl Fn(u32, &Sender<T>) + Copy + Send + 'static,
) -> Receiver<T> {
    let ((send, results), threads) = (mpsc::channel(), pids.len().min(THREADS));
    let queue = Arc::new(Mutex::new(pids));
    for _ in 0..threads {
        let (send, queue) = (send.clone(), queue.clone());
        let next = move || queue.lock().ok()?.pop().filter(|_| Instant::now() < deadline);
        let work = move || std::iter::from_fn(next).for_each(|pid| job(pid, &send));
        drop(std::thread::Builder::new().name("inspect".into()).spawn(work));
    }
    results
}
