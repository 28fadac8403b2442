//! The census of a running process, with a pause that is short, known beforehand and bounded.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::copy::{MemoryCopy, Pieces};
use super::{Census, Leaks, Reading};
use crate::census::Progress;
use crate::memory::available::{available_bytes, prefer_self_as_oom_victim};
use crate::memory::{LiveProcess, Memory};
use crate::units;

/// About what it takes to stop a thread and to read its registers.
const TO_STOP_A_THREAD: Duration = Duration::from_micros(50);
const REMEDY: &str = "allow more, or use --no-stop for approximate figures";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub stop: bool,
    pub max_pause: Option<Duration>,
    /// A copy may be taken, if there is room for it.
    pub copy: bool,
}

/// A census for which all is done that can be done while the process runs.
pub(crate) struct ProcessCensus {
    pid: u32,
    process: LiveProcess,
    options: Options,
    method: Method,
    /// `None` if the process will not be stopped.
    expected_pause: Option<Duration>,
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
        if !options.copy {
            return Self::InPlace("--no-copy was given".into());
        }
        // The process may grow before it is stopped.
        let (capacity, available) = (size + size / 8, available_bytes());
        let wanted = units::bytes(size);
        if capacity > available / 2 {
            let available = units::bytes(available);
            return Self::InPlace(format!(
                "a copy of {wanted} is too much for the {available} that is available"
            ));
        }
        match MemoryCopy::with_capacity(capacity) {
            Ok(copy) => Self::Copy { copy, size, most: available / 2 },
            Err(error) => Self::InPlace(format!("there is no room for a copy of {wanted}: {error}")),
        }
    }
}

impl ProcessCensus {
    /// Never stops the process. Fails if it has no heap to read, or if the pause would be too long.
    pub fn prepare(pid: u32, options: Options, progress: &Progress) -> Result<Self> {
        let mut process = LiveProcess::open(pid)?;
        Reading::check(&process)?;
        if options.stop {
            process.check_stoppable()?;
        }
        prefer_self_as_oom_victim();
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
                if options.stop { to_list + copy.time_to_refill(&process, progress)? } else { Duration::ZERO }
            }
            Method::InPlace(_) if options.stop => {
                let begun = Instant::now();
                // What the running process spoils here, the real reading may still get.
                let _ = Reading::take(&process, progress);
                begun.elapsed()
            }
            Method::InPlace(_) => Duration::ZERO,
        };
        let expected_pause = options.stop.then_some((to_stop + to_read).max(Duration::from_millis(1)));
        let census = Self { pid, process, options, method, expected_pause };
        if let Some((pause, limit)) =
            expected_pause.zip(options.max_pause).filter(|(pause, limit)| pause > limit)
        {
            bail!(
                "process {pid} was not stopped: the pause would be about {} ({}), and --max-pause is {}; {REMEDY}",
                units::duration(pause),
                census.work(),
                units::duration(limit)
            );
        }
        Ok(census)
    }

    /// A sentence on the pause to come, if there is one.
    pub fn announcement(&self) -> Option<String> {
        let pause = units::duration(self.expected_pause?);
        Some(format!("Stopping process {} for about {pause} ({}).", self.pid, self.work()))
    }

    fn work(&self) -> String {
        match &self.method {
            Method::Copy { size, .. } => format!("to copy {}", units::bytes(*size)),
            Method::InPlace(why) => format!("to read it in place, as {why}"),
        }
    }

    pub fn take(self, progress: &Progress) -> Result<Census> {
        let expected_pause = self.expected_pause;
        let (census, pause) = self.take_as(progress, |reading, process| reading.census(process, progress))?;
        Ok(Census { expected_pause, pause, ..census })
    }

    pub fn take_leaks(self, progress: &Progress) -> Result<Leaks> {
        Ok(self.take_as(progress, |reading, _| reading.leaks())?.0)
    }

    /// `examine` is called once the process runs again. Also gives the pause, if there was one.
    fn take_as<T>(
        self,
        progress: &Progress,
        examine: impl FnOnce(Reading, &LiveProcess) -> T,
    ) -> Result<(T, Option<Duration>)> {
        let Self { pid, mut process, options, method, .. } = self;
        if options.stop {
            process.stop_for_at_most(options.max_pause)?;
        } else {
            process.refresh()?;
            process.find_stack_pointers();
        }
        let resume = |process: &mut LiveProcess| {
            let pause = process.resume().pause;
            if let Some(limit) = options.max_pause.filter(|limit| pause >= *limit) {
                let (pause, limit) = (units::duration(pause), units::duration(limit));
                bail!(
                    "process {pid} was resumed after {pause}, before it was all read, as --max-pause is {limit}; {REMEDY}"
                );
            }
            Ok(pause)
        };
        let (reading, pause) = match method {
            Method::Copy { mut copy, most, .. } => {
                let pieces = Pieces::of(&process);
                let size = pieces.bytes();
                let copied = (size <= most).then(|| copy.fill(&process, pieces, progress));
                let pause = resume(&mut process)?;
                copied.and_then(Result::ok).with_context(|| {
                    format!("process {pid} grew to {}, too much to copy; use --no-copy", units::bytes(size))
                })?;
                (Reading::take(&copy.over(&process), progress), pause)
            }
            Method::InPlace(_) => (Reading::take(&process, progress), resume(&mut process)?),
        };
        let found =
            reading.map(|reading| examine(Reading { approximate: !options.stop, ..reading }, &process));
        ensure!(!process.has_exited(), "process {pid} exited before its types could be named");
        Ok((found?, options.stop.then_some(pause)))
    }
}
