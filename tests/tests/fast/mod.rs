//! `--fast`. The tests of each allocator are in `allocators`, and those of `--cgroup` and `--comm` in `system_wide`.

mod counts;
mod host_only_servers;
mod lifecycle;
mod no_probes;
pub mod unharmed;

use std::fs;

use anyhow::{Result, ensure};
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, program, ready, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Program, Trace, heaptrace, in_guest, run, wait_until};

const FAST: &[&str] = &["--fast", "--track-free", "--format", "json"];

fn is_patched(pid: u32) -> Result<bool> {
    Ok(!patched_libc_offsets(pid)?.is_empty())
}

fn gates(pid: u32) -> Result<usize> {
    Ok(fs::read_to_string(format!("/proc/{pid}/maps"))?.matches("heaptrace-gate").count())
}
