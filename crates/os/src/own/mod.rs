//! heaptrace's own process: its user, its limits, and its share of the machine.

pub mod available;
pub mod cache;
pub mod clock;
pub mod descriptors;
pub mod oom_score;
pub mod pace;
pub mod privilege;
pub mod scheduling;
pub mod user;

use std::io::Write;

use heaptrace_profile::text::printable;

/// Writes one line to stderr, with control characters spelled out. A closed stderr is no error.
pub fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("{}\n", printable(line)).as_bytes());
}
