//! Traces the calls of a process, and keeps account of its live blocks.

pub mod calllog;
pub mod gate;
pub mod ledger;
pub mod probe;
pub mod recording;
pub mod source;
pub mod tracer;
