//! The census of a running process, with a pause that is short, known beforehand and bounded.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::own::available::available_bytes;
use heaptrace_os::ptrace::Busy;
use heaptrace_os::ptrace::stop::{Need, Plan};
use heaptrace_profile::census::{Census, Warning};
use heaptrace_profile::{Leaks, units};

use super::copy::{MemoryCopy, Pieces};
use super::{Reading, kernel_pointers};
use crate::Progress;

/// About what it takes to stop a thread and to read its registers.
const TO_STOP_A_THREAD: Duration = Duration::from_micros(50);
/// Another stop is made when a spared thread has woken during the last.
const MOST_STOPS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Of all the stops together.
    pub max_pause: Option<Duration>,
    /// A copy of up to this size may be taken, if there is room for it.
    pub most_copied: Option<u64>,
}

/// A census for which all is done that can be done while the process runs.
pub struct ProcessCensus {
    pid: u32,
    process: LiveProcess,
    options: Options,
    method: Method,
    expected_pause: Duration,
    /// So far.
    paused: Duration,
    /// Listing every descriptor takes a while, so it is done during the stop only if that has no limit.
    kernel_pointers: Option<Vec<u64>>,
}

enum Method {
    /// The process is stopped only to be copied. The copy may grow to `most` bytes.
    Copy { copy: MemoryCopy, size: u64, most: u64 },
    /// It stays stopped while its blocks are read, for this reason.
    InPlace(String),
}

impl Method {
    /// The census's own tables can take most of the heap's size again, so a copy gets half of what is left.
    fn choose(size: u64, options: Options) -> Self {
        let Some(most_copied) = options.most_copied else {
            return Self::InPlace("--no-copy was given".into());
        };
        // The process may grow before it is stopped.
        let (capacity, available) = (size + size / 8, available_bytes());
        let wanted = units::bytes(size);
        if capacity > available / 2 {
            let available = units::bytes(available);
            return Self::InPlace(format!(
                "a copy of {wanted} is too much for the {available} that is available"
            ));
        }
        if size > most_copied {
            return Self::InPlace(format!("a copy of {wanted} is taken only with --max-pause"));
        }
        match MemoryCopy::with_capacity(capacity) {
            Ok(copy) => Self::Copy { copy, size, most: available / 2 },
            Err(error) => Self::InPlace(format!("there is no room for a copy of {wanted}: {error}")),
        }
    }
}

impl ProcessCensus {
    /// Never stops the process. Fails if it has no heap to read.
    pub fn prepare(pid: u32, options: Options, progress: &Progress) -> Result<Self> {
        let mut process = LiveProcess::open(pid)?;
        crate::glibc::Heap::check(&process)?;
        process.check_stoppable()?;
        let begun = Instant::now();
        process.refresh()?;
        let to_stop = begun.elapsed() + TO_STOP_A_THREAD * process.threads().len() as u32;
        let pieces = Pieces::of(&process);
        let to_list = begun.elapsed();
        let mut method = Method::choose(pieces.bytes(), options);
        // A trial run times the work. It also brings the pages of both sides into memory.
        let to_read = match &mut method {
            Method::Copy { copy, .. } => {
                copy.fill(&process, pieces, progress)?;
                to_list + copy.time_to_refill(&process, progress)?
            }
            Method::InPlace(_) => {
                let begun = Instant::now();
                // What the running process spoils here, the real reading may still get.
                let _ = Reading::take(&process, progress);
                begun.elapsed()
            }
        };
        let expected_pause = (to_stop + to_read).max(Duration::from_millis(1));
        Ok(Self {
            pid,
            process,
            options,
            method,
            expected_pause,
            paused: Duration::ZERO,
            kernel_pointers: None,
        })
    }

    /// The expected pause, if the process will be stopped.
    fn planned_pause(&self) -> Option<Duration> {
        Some(self.expected_pause).filter(|pause| self.options.max_pause.is_none_or(|limit| *pause <= limit))
    }

    /// A sentence on the pause to come, if there is one.
    pub fn announcement(&self) -> Option<String> {
        let pause = units::duration(self.planned_pause()?);
        Some(format!("Stopping process {} for about {pause} ({}).", self.pid, self.work()))
    }

    fn work(&self) -> String {
        match &self.method {
            Method::Copy { size, .. } => format!("to copy {}", units::bytes(*size)),
            Method::InPlace(why) => format!("to read it in place, as {why}"),
        }
    }

    /// The pause that was announced, and the real one.
    pub fn pauses(&self) -> [Option<Duration>; 2] {
        [self.planned_pause(), Some(self.paused).filter(|pause| !pause.is_zero())]
    }

    /// Or else why the process cannot be held still for long enough.
    pub fn take(&mut self, progress: &Progress) -> Result<Result<Census, String>> {
        let census = self.read_still(progress)?.map(|reading| {
            let (mut census, [expected_pause, pause]) =
                (reading.census(&self.process, progress), self.pauses());
            census.warnings.splice(..0, self.missing_registers().map(Warning::NotSearched));
            Census { expected_pause, pause, ..census }
        });
        ensure!(!self.process.has_exited(), "process {} exited before its types could be named", self.pid);
        Ok(census)
    }

    /// Fails rather than call a block leaked that may not be.
    pub fn take_leaks(mut self, progress: &Progress) -> Result<Leaks> {
        let leaks = self.read_still(progress)?.map_err(|why| anyhow!(why))?.leaks(false);
        ensure!(!self.process.has_exited(), "it exited during the check");
        match self.missing_registers().filter(|_| !leaks.addresses.is_empty()) {
            Some(threads) => Err(anyhow!("a block may be held only in {threads}")),
            None => Ok(leaks),
        }
    }

    fn missing_registers(&self) -> Option<String> {
        let mut spared = self.process.threads().iter().filter(|thread| thread.registers.is_empty());
        let (first, more) = (spared.next()?.tid, spared.count());
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        Some(format!(
            "the registers of thread {first}{more}, which would notice a stop; reading them without one takes root, \
             Linux 6.1 and a 64-bit process"
        ))
    }

    /// The memory at one moment, or else why it cannot be had.
    fn read_still(&mut self, progress: &Progress) -> Result<Result<Reading, String>> {
        let (expected, limit) = (self.expected_pause, self.options.max_pause);
        let too_long = |what: String| {
            Ok(Err(format!(
                "{what}, and --max-pause is {}; allow more for exact figures",
                units::duration(limit.unwrap_or_default())
            )))
        };
        if self.planned_pause().is_none() {
            return too_long(format!(
                "the pause would be about {} ({})",
                units::duration(expected),
                self.work()
            ));
        }
        let mut obstacle = String::new();
        for _ in 0..MOST_STOPS {
            let plan = Plan { expected, limit: limit.map(|limit| limit - self.paused), ..Plan::default() };
            let held = self.process.stop_for(Need::Registers, plan).and_then(|()| self.process.read_layout());
            let reading = held.map(|()| self.read(progress));
            let outcome = self.process.resume();
            self.paused += outcome.pause;
            obstacle = match reading {
                Ok(reading) if outcome.still => return self.finish(reading?, progress).map(Ok),
                Ok(_) => {
                    "a thread that would notice a stop, such as one in a long write, keeps running".into()
                }
                Err(error) => error.downcast::<Busy>()?.to_string(),
            };
            if limit.is_some_and(|limit| self.paused + expected.max(limit / 8) > limit) {
                return too_long(format!(
                    "it was resumed after {} before it was all read at one moment",
                    units::duration(self.paused)
                ));
            }
        }
        Ok(Err(obstacle))
    }

    /// All that needs the process. Gives nothing if that is a copy, which can be read once the process runs again.
    fn read(&mut self, progress: &Progress) -> Result<Option<Reading>> {
        self.process.find_thread_pointers();
        self.kernel_pointers =
            self.options.max_pause.is_none().then(|| kernel_pointers(&self.process.proc()));
        let Method::Copy { copy, most, .. } = &mut self.method else {
            return Reading::take(&self.process, progress).map(Some);
        };
        let pieces = Pieces::of(&self.process);
        let size = pieces.bytes();
        let copied = (size <= *most).then(|| copy.fill(&self.process, pieces, progress));
        copied.and_then(Result::ok).map(|()| None).with_context(|| {
            format!("process {} grew to {}, too much to copy; use --no-copy", self.pid, units::bytes(size))
        })
    }

    fn finish(&mut self, in_place: Option<Reading>, progress: &Progress) -> Result<Reading> {
        let held = self.kernel_pointers.take().unwrap_or_else(|| kernel_pointers(&self.process.proc()));
        let reading = match &self.method {
            Method::Copy { copy, .. } => Reading::take(&copy.over(&self.process), progress),
            Method::InPlace(_) => in_place.context("it was not read"),
        };
        Ok(reading?.with_kernel_pointers(&held))
    }
}
