//! The commands of heaptrace. `ARCHITECTURE.md` maps the crates that they use.

// The fuzz targets, which are also unit tests, use this crate by its name.
#[cfg(test)]
extern crate self as heaptrace;

mod arenas;
mod background;
pub mod cli;
mod destination;
mod diagnose;
#[cfg(test)]
mod fuzz_tests;
pub mod input;
mod output;
mod serve;
mod top;
