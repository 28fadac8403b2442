//! Where records come from.
//!
//! A source has two halves. Its [`Feed`] runs on the drain thread and only hands over batches. The
//! [`Source`] itself stays with the recording, and takes controls.

pub mod bpf;
pub mod drain;
pub mod gates;
pub mod host_events;
mod intake;
pub mod preload;
pub mod recorder;
#[cfg(test)]
pub mod replay;
pub mod uprobes;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::Result;
use heaptrace_profile::Note;

use crate::recording::{Batch, Feedback, MappedFile, Processes, SourceReport};

/// Below the size at which malloc maps memory, so that batches reuse each other's.
const BATCH_BYTES: usize = 96 << 10;

/// With this much queued a ring is left to fill, and its writers count what they lose.
fn queue_limit() -> usize {
    (heaptrace_os::own::available::room() / 2).clamp(BATCH_BYTES as u64, 384 << 20) as usize
}

pub trait Source: Feedback + Send {
    /// Starts to follow a process, and gives the seed of its image. `None` if it is followed already.
    fn follow(&mut self, pid: u32) -> Result<Option<u64>>;

    /// Gives what the source has found that it cannot see.
    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Note>>;

    /// Since the source was opened.
    fn lost_events(&self) -> u64;

    /// Takes a reading, and gives the recent cost to the targets in percent of a CPU.
    fn recent_cost(&mut self, now_ns: u64) -> f64;

    fn report(&self) -> SourceReport;
}

#[derive(Clone, Copy)]
pub enum Control<'a> {
    /// Get ready to record the processes, and these files when they map them.
    Attach(&'a [Arc<MappedFile>]),
    /// Record from now on.
    Start,
    /// Count the cost from now on.
    RestartMeter {
        now_ns: u64,
    },
    /// Record only what ends a block's life.
    Pause,
    Resume,
    /// It comes five times a second. `is_idle` says that no records wait.
    Tick {
        now_ns: u64,
        is_idle: bool,
    },
    /// A report is due, so make sure that the source still works.
    Verify,
    /// End the recording at once, and start to detach.
    Stop,
    /// Wait until nothing of the source is left in any process.
    Close,
}

pub trait Feed: Send {
    /// One of these becomes readable when a record is urgent.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    /// Hands over what is there now. With `all`, waits for records that are still being written.
    /// True if there were any.
    fn deliver(&mut self, all: bool, queue: &mut dyn Queue) -> bool;
}

/// The batches on their way to the recording.
pub trait Queue {
    /// Of the records that wait.
    fn bytes(&self) -> usize;
    fn push(&mut self, batch: Batch);
}

/// A source's parts, each for its thread.
pub struct Opened {
    pub source: Box<dyn Source>,
    pub feed: Box<dyn Feed>,
    pub off_switch: OffSwitch,
}

/// Ends the recording from any thread, without waiting for the records before it.
pub type OffSwitch = Box<dyn Fn() + Send + Sync>;
