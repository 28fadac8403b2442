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
mod other;
mod params;
mod regions;
mod resident;
mod salvage;
mod snapshot;
mod statistics;
mod steps;
mod tcache;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

pub use find::{other_allocator, own_statistics};
pub use heap::{Heap, State};
pub use other::Jemalloc;
pub use resident::{Kind, Outside, Resident};
pub use statistics::{Options, Statistics};
pub use steps::{locked_step, objects_step, steps};
pub use verdict::{Growth, Part, Verdict};
pub use watch::{Change, Outcome, Schedule, Watch};

/// What is wrong with a structure, and where.
type Fault = String;
