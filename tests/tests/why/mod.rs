//! `why`, and what it rests on. The program's own sizes and the kernel's figures are the witnesses.

mod advice;
mod ending;
mod host_only_jemalloc;
mod host_only_tools;
mod leaks;
mod resident;
mod slow;
mod traces;
mod verdicts;

use anyhow::Result;
use heaptrace_tests::counted::start;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Finished, Process, Trace, heaptrace};

const MIB: u64 = 1 << 20;
/// By each of the program's ways.
const GROWTH: u64 = 64 * MIB;

fn target(ways: &[&str]) -> Result<Process> {
    start("grows.c", ways)
}

fn grow(target: &mut Process) -> Result<()> {
    target.send("")?;
    target.stdout.wait_for("done").map(drop)
}

/// Runs `heaptrace ARGUMENTS -p PID` while the target grows.
fn watch(target: &mut Process, arguments: &[&str]) -> Result<Finished> {
    let trace = Trace::start(heaptrace()?.args(arguments).args(["-p", &target.pid().to_string()]))?;
    grow(target)?;
    trace.stop()?.success()
}

fn profile(ways: &[&str], arguments: &[&str]) -> Result<Profile> {
    Profile::of(watch(&mut target(ways)?, &[arguments, &["--format=json"]].concat())?)
}

fn text(ways: &[&str], arguments: &[&str]) -> Result<String> {
    Ok(watch(&mut target(ways)?, arguments)?.stdout)
}

/// Within a sixteenth.
fn is_near(figure: Option<u64>, truth: u64) -> bool {
    figure.is_some_and(|figure| figure.abs_diff(truth) <= truth / 16)
}

#[track_caller]
fn assert_line(report: &str, number: usize, parts: &[&str]) {
    let line = report.lines().nth(number - 1).unwrap_or_default();
    assert!(parts.iter().all(|part| line.contains(part)), "line {number} should have {parts:?}:\n{report}");
}
