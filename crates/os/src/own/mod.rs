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

/// Has host names looked up in `/etc/hosts` and DNS alone. Any other source is a library of the host's glibc, which would
/// crash a static binary that has another.
#[cfg(target_env = "gnu")]
pub fn use_builtin_resolver() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char)
        -> libc::c_int;
    }
    // SAFETY: both are strings that last for ever.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
