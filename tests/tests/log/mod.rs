//! `heaptrace log`, and `heaptrace report` on a log.

mod output;
mod reading;
mod records;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::{Finished, Process, Program, Trace, heaptrace, run};
use serde_json::Value;

fn known_calls() -> Program {
    Program::c("known_calls.c").flags(["-g", "-w"])
}

/// The log of `known_calls`, and how the run ended.
fn log_of(options: &[&str], mode: &[&str]) -> Result<(String, Finished)> {
    let scratch = tempfile::tempdir()?;
    let path = scratch.path().join("calls.log");
    let mut command = heaptrace()?;
    command.args(["log", "-o"]).arg(&path).args(options).arg("--").arg(known_calls().build()?).args(mode);
    let done = run(&mut command)?;
    Ok((fs::read_to_string(path).with_context(|| done.stderr.clone())?, done))
}

/// The calls, without their statm.
fn calls(log: &str) -> Vec<&str> {
    log.lines()
        .filter(|line| line.starts_with("+ "))
        .filter_map(|line| Some(line.split_once(" #")?.0))
        .collect()
}

fn report(log: impl AsRef<[u8]>) -> Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, log)?;
    run(heaptrace()?.arg("report").arg(file.path()).args(["--format", "json"]))?.success()?.json()
}

fn start_target() -> Result<Process> {
    let mut target = Process::spawn(&mut Program::c("orders.c").flags(["-g"]).command()?)?;
    target.stdout.wait_for("ready")?;
    Ok(target)
}

fn order(target: &mut Process, order: &str) -> Result<()> {
    target.send(order)?;
    target.stdout.wait_for("done").map(drop)
}

fn log_command(target: &Process) -> Result<Command> {
    let mut command = heaptrace()?;
    command.args(["log", "-p", &target.pid().to_string()]);
    Ok(command)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text:.4000}");
}
