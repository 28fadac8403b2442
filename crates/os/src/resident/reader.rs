//! Reads processes on other threads, and is always done in time.

use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use heaptrace_profile::reading::{Descriptors, Known, Reading, Readings};
use heaptrace_profile::{Heap, Heaps, Kind};

use super::smaps::is_memfd;
use crate::process;
use crate::procfs::Proc;

/// For each of the two jobs.
const THREADS: usize = 4;

/// On a busy machine a runtime's heaps take longer than the rest, and without them the answer can be wrong.
const LIMIT_FOR_HEAPS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Detail {
    /// The kernel's figures, which cost next to nothing.
    Totals,
    /// Also the mappings, and what these find in a process. The allocator's reader has a deadline.
    Full { allocator: fn(u32, &mut Reading, Instant), heaps: fn(u32) -> Heaps },
}

/// Readings that are under way.
pub struct Reader {
    /// The kernel's figures at first, and then the better ones that arrive.
    known: Readings,
    readings: Receiver<(u32, Reading)>,
    /// An error says that the work on them has begun.
    heaps: Receiver<(u32, Result<Heaps, ()>)>,
    deadline: Instant,
}

impl Reader {
    /// Starts on the largest processes first. [`Reader::finish`] waits for them until `limit` from now.
    pub fn start(pids: impl IntoIterator<Item = u32>, detail: Detail, limit: Duration) -> Self {
        let deadline = Instant::now() + limit;
        let known: Readings = pids.into_iter().filter_map(|pid| Some((pid, of_kernel(pid)?))).collect();
        let Detail::Full { allocator, heaps } = detail else {
            return Self { known, readings: mpsc::channel().1, heaps: mpsc::channel().1, deadline };
        };
        let mut queue: Vec<u32> = known.keys().copied().collect();
        queue.sort_by_key(|pid| known[pid].counters.bytes());
        let readings = share_out(queue.clone(), deadline, move |pid, send| {
            let Some(mut reading) = of_kernel(pid) else { return };
            if let Some((split, _)) =
                super::split(pid, None, Vec::new(), deadline).ok().filter(|it| it.0.bytes > 0)
            {
                (reading.split, reading.known) = (split.into(), Known::Mappings);
            }
            let _ = send.send((pid, reading.clone()));
            // The walks get half of the time that is left. The kernel's walk over the pages cannot be cut short.
            allocator(pid, &mut reading, Instant::now() + until(deadline) / 2);
            let _ = send.send((pid, reading.clone()));
            reading.descriptors = read_open_files(pid, &mut reading);
            let _ = send.send((pid, reading));
        });
        let heaps = share_out(queue, deadline, move |pid, send| {
            let _ = send.send((pid, Err(()))).and_then(|()| send.send((pid, Ok(heaps(pid)))));
        });
        Self { known, readings, heaps, deadline }
    }

    /// A process that has exited is left out.
    pub fn finish(mut self) -> Readings {
        while let Ok((pid, reading)) = self.readings.recv_timeout(until(self.deadline)) {
            self.known.insert(pid, reading);
        }
        while let Ok((pid, heaps)) = self.heaps.recv_timeout(until(self.deadline + LIMIT_FOR_HEAPS)) {
            self.known.entry(pid).and_modify(|reading| reading.heaps = Some(heaps));
        }
        self.known
    }
}

fn of_kernel(pid: u32) -> Option<Reading> {
    let (counters, stat) = (super::counters(pid)?, process::stat(pid)?);
    Some(Reading {
        counters,
        faulted_bytes: (stat.minflt + stat.majflt) * rustix::param::page_size() as u64,
        threads: stat.num_threads as u64,
        forked_from: process::is_unchanged_fork(pid).then_some(stat.ppid as u32),
        ..Reading::default()
    })
}

/// Counts the descriptors, and adds the segments to the reading. Only root may follow `map_files`.
fn read_open_files(pid: u32, reading: &mut Reading) -> Option<Descriptors> {
    let (proc, mut counted) = (Proc::live(pid)?, Descriptors::default());
    let mut add_segment = |link: std::path::PathBuf| {
        reading.segments.extend(link.metadata().map(|file| ((file.dev(), file.ino()), file.blocks() * 512)));
    };
    for area in reading.split.areas.iter().filter(|area| area.kind == Kind::Shared) {
        add_segment(proc.mapped_file(area.start..area.end));
    }
    for link in proc.descriptors().ok()?.into_iter().map(|fd| proc.descriptor(fd)) {
        match link.read_link() {
            Ok(to) if to.as_os_str().as_encoded_bytes().starts_with(b"socket:") => counted.sockets += 1,
            Ok(to) => {
                counted.others += 1;
                if is_memfd(&to) && !Heap::is_file(&to) {
                    add_segment(link);
                }
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(_) => return None,
        }
    }
    Some(counted)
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
        drop(std::thread::Builder::new().name("resident".into()).spawn(work));
    }
    results
}
