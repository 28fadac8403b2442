//! Finds the allocators in a file, and plans where their probes and patches go. It touches no process.

pub mod allocator;
mod functions;
mod identify;
pub mod patch;
mod paths;
mod placement;
mod plan;
mod unseen;

pub use functions::PoolFunction;
use heaptrace_common::probe::Cookie;
pub use plan::select;

/// One instruction to probe.
#[derive(Clone, Debug)]
pub struct Probe {
    /// In the file, not in memory.
    pub offset: u64,
    pub cookie: Cookie,
    /// The bytes of code before it that the probe relies on having run.
    pub lead: u64,
    /// Of its function. The probes on a function's exits are needed only if it gets no return probe.
    pub return_probe: ReturnProbe,
    /// Which function it is in, and why it sits where it does.
    pub description: String,
}

/// When a function gets a return probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReturnProbe {
    /// Its exits cannot be proven, and it is a known allocator's, which runs none of the program's code.
    Needed,
    /// Only with `--unsafe-probes`.
    OnRequest,
    /// It may throw, or has no result.
    Never,
}
