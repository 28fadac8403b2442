//! The kernel's side of a trace: finds allocators, places and attaches probes, and reads the rings.

pub mod allocator;
pub mod attach;
mod btf;
pub mod clock;
pub mod cost;
pub mod drain;
mod functions;
pub mod host;
mod placement;
mod plan;
pub mod programs;
mod ring;
pub mod sideband;
mod sys;

use heaptrace_common::probe::Cookie;

pub use functions::PoolFunction;

/// One instruction to probe.
#[derive(Clone, Debug)]
pub struct Probe {
    /// In the file, not in memory.
    pub offset: u64,
    pub cookie: Cookie,
    /// Which function it is in, and why it sits where it does.
    pub description: String,
}
