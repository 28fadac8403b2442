//! Repeated readings of a process: when they are due, and what has grown since the first.

use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_binary::runtime::heaps;
use heaptrace_os::memory::LiveProcess;
use heaptrace_profile::Heap;

use super::statistics::{Options, Statistics};
use super::verdict::Growth;

pub struct Watch {
    pub pid: u32,
    process: LiveProcess,
    options: Options,
    pub first: Statistics,
    /// The last reading after the first.
    pub latest: Option<Change>,
}

/// A later reading.
pub struct Change {
    pub statistics: Statistics,
    pub elapsed: Duration,
    /// `None` if either reading lacks the resident memory.
    pub growth: Option<Growth>,
}

pub enum Outcome<'a> {
    Read(&'a Change),
    Exited,
    /// The process runs another program, whose heap cannot be compared with the first.
    Replaced,
}

impl Watch {
    /// Takes the first reading.
    pub fn start(pid: u32, options: Options) -> Result<Self> {
        let mut process = LiveProcess::open(pid)?;
        let mut first = Statistics::of_process(&mut process, options)?;
        first.runtime_heaps = heaps::measure(pid);
        Ok(Self { pid, process, options, first, latest: None })
    }

    pub fn read_again(&mut self, elapsed: Duration) -> Result<Outcome<'_>> {
        let statistics = match Statistics::of_process(&mut self.process, self.options) {
            Ok(now) if now.found.main_arena != self.first.found.main_arena => return Ok(Outcome::Replaced),
            Ok(now) => Statistics { runtime_heaps: heaps::measure(self.pid), ..now },
            Err(_) if self.process.has_exited() => return Ok(Outcome::Exited),
            Err(error) => return Err(error),
        };
        let both = self.first.resident.as_ref().zip(statistics.resident.as_ref());
        let grown = |(heap, now): (&Heap, &u64)| {
            (*heap, now.saturating_sub(*self.first.runtime_heaps.get(heap).unwrap_or(&0)))
        };
        let runtime_heaps = statistics.runtime_heaps.iter().map(grown).collect();
        let growth = both.map(|(before, now)| Growth { runtime_heaps, ..Growth::between(before, now) });
        Ok(Outcome::Read(self.latest.insert(Change { statistics, elapsed, growth })))
    }
}

/// The times of the readings after the first.
pub struct Schedule {
    begun: Instant,
    due: Instant,
    interval: Duration,
    duration: Option<Duration>,
    readings_left: u64,
}

impl Schedule {
    /// The first reading is taken now, and is one of `count`.
    pub fn new(interval: Duration, duration: Option<Duration>, count: Option<u64>) -> Self {
        let (begun, interval) = (Instant::now(), interval.min(duration.unwrap_or(interval)));
        let readings_left = count.map_or(u64::MAX, |count| count.saturating_sub(1));
        Self { begun, due: begun, interval, duration, readings_left }
    }

    /// `None` when the watch is over.
    pub fn next_due(&mut self) -> Option<Instant> {
        self.readings_left = self.readings_left.checked_sub(1)?;
        // However slow the first reading was, a watch needs a second.
        let is_second = self.due == self.begun;
        // A slow reading must not keep the process stopped most of the time.
        self.due = (self.due + self.interval).max(Instant::now() + self.interval / 2);
        let in_time =
            self.duration.is_none_or(|duration| self.due <= self.begun + duration + self.interval / 2);
        (in_time || is_second).then_some(self.due)
    }

    pub fn elapsed(&self) -> Duration {
        self.begun.elapsed()
    }
}
