//! Shows where a running Linux process's native memory is going. `ARCHITECTURE.md` maps the modules.

// The fuzz targets, which are also unit tests, use this crate by its name.
#[cfg(test)]
extern crate self as heaptrace;

mod background;
mod calllog;
mod caveat;
pub mod census;
pub mod cli;
mod clock;
mod command_line;
mod contents;
mod debug_files;
mod descriptors;
mod diagnose;
mod files;
#[cfg(test)]
mod fuzz_tests;
mod gate;
mod huge_pages;
mod inspect;
mod jemalloc;
pub mod ledger;
mod measure;
pub mod memory;
mod model;
mod oom_score;
mod pace;
mod prefetch;
mod probe;
pub mod profile;
mod ptmalloc;
mod recording;
mod released;
mod remote;
pub mod report;
mod runtime;
mod scheduling;
mod serve;
mod source;
pub mod symbols;
pub mod target;
pub mod text;
mod top;
pub mod tracer;
pub mod units;
mod unwind;
mod varint;
