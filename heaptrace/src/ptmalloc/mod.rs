//! glibc's allocator, read from outside: arenas, bins and chunks.
//!
//! Nothing here trusts the target. Every pointer is checked before it is followed, every walk ends,
//! and what is wrong is reported as a [`Fault`] that names the place.

mod arena;
mod code;
mod find;
mod headers;
mod heap;
mod layout;
mod params;
mod regions;
mod resident;
mod resident_reader;
mod salvage;
mod snapshot;
mod statistics;
mod tcache;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

pub(crate) use heap::{Heap, State};
pub(crate) use resident::{Kind, Outside, Resident};
pub(crate) use resident_reader::{Reading, ResidentReader};
pub(crate) use statistics::{Options, Statistics};
pub(crate) use verdict::{Growth, Verdict};
pub(crate) use watch::{Change, Outcome, Schedule, Watch};

/// What is wrong with a structure, and where.
type Fault = String;
