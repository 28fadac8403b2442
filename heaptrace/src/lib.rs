//! The commands of heaptrace. `ARCHITECTURE.md` maps the crates that they use.
//!
//! `cli` has a file for each command, and `args` the flags that several of them share. `session` runs a trace in the
//! foreground; `top`, `serve` and `background` show one in the terminal, over HTTP and through a daemon. `reports`
//! reads and writes their files.

// The fuzz targets, which are also unit tests, use this crate by its name.
#[cfg(test)]
extern crate self as heaptrace;

mod args;
mod background;
mod cli;
mod diagnose;
#[cfg(test)]
mod fuzz_tests;
mod go;
mod holders;
mod progress;
mod reports;
mod runtime;
mod serve;
mod session;
mod top;

pub use cli::main;
use heaptrace_os::own::say;
pub use reports::input;
