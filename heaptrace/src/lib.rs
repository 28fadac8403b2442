//! Shows where a running Linux process's native memory is going. `ARCHITECTURE.md` maps the modules.

pub mod census;
pub mod cli;
pub mod ledger;
pub mod memory;
mod probe;
pub mod profile;
mod ptmalloc;
pub mod report;
pub mod symbols;
pub mod target;
pub mod text;
pub mod tracer;
pub mod units;
mod unwind;
