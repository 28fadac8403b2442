//! Every allocator call as a line, in log-malloc2's format or as JSON; and such a log as a profile.
//!
//! The [`Recorder`] runs in the collector and keeps the totals. It passes entries through a bounded
//! [`Queue`] to the [`Writer`], which names frames and may wait for its reader. So a slow reader costs
//! lines, but never the totals of those that remain.

mod entry;
mod heap;
mod json;
mod queue;
pub mod read;
mod recorder;
#[cfg(test)]
mod tests;
mod text;
mod writer;

pub use queue::Queue;
pub use recorder::{Recorder, Settings};
pub use writer::{Format, Outcome, Writer};
