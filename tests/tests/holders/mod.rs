//! The variables that hold memory. Each program's own count is the witness: `tracemalloc`, `sys.getsizeof` or
//! `malloc_usable_size`.

mod go;
mod growth;
mod host_only_damage;
mod host_only_java;
mod host_only_node;
mod host_only_servers;
mod host_only_unread;
mod native;
mod python;
mod reports;
mod unharmed;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::{Finished, Process, Trace, heaptrace, program_source, run, runtime, wait_until};
use serde_json::Value;

/// The bytes of each variable, by its path.
type Truth = BTreeMap<String, u64>;

/// Starts a program that prints its truth.
fn start(command: &mut Command) -> Result<(Process, Truth)> {
    let mut process = Process::spawn(command)?;
    let mut truth: Truth = serde_json::from_str(&process.stdout.line()?)?;
    truth.remove("");
    Ok((process, truth))
}

/// The same, for one that then waits.
fn start_idle(command: &mut Command) -> Result<(Process, Truth)> {
    let (process, truth) = start(command)?;
    let status = format!("/proc/{}/status", process.pid());
    wait_until("the program to sleep", || {
        Ok(std::fs::read_to_string(&status)?.contains("State:\tS").then_some(()))
    })?;
    Ok((process, truth))
}

fn python(script: &str) -> Command {
    let mut command = runtime("/usr/bin/python3");
    command.arg("-B").arg(program_source(script));
    command
}

/// Runs a script that prints `ready`.
fn python_code(script: &str) -> Result<Process> {
    heaptrace_tests::counted::ready(runtime("/usr/bin/python3").args(["-uc", script]))
}

fn objects(process: &Process, flags: &[&str]) -> Result<Finished> {
    run(heaptrace()?.args(["objects", "-p", &process.pid().to_string()]).args(flags))?.success()
}

fn census(process: &Process, flags: &[&str]) -> Result<Value> {
    objects(process, &[flags, &["--format=json"]].concat())?.json()
}

fn holders(report: &Value) -> &[Value] {
    report["holders"].as_array().map_or(&[], Vec::as_slice)
}

fn summary(report: &Value) -> String {
    let line = |it: &Value| format!("{} {}\n", it["bytes"], it["path"]);
    String::from_iter(holders(report).iter().take(30).map(line))
        + &format!("{} {}", report["unreached"], report["reading"])
}

#[track_caller]
fn holder<'a>(report: &'a Value, path: &str) -> &'a Value {
    holders(report)
        .iter()
        .find(|it| it["path"] == path)
        .unwrap_or_else(|| panic!("no {path} in\n{}", summary(report)))
}

/// Within 5%.
fn is_near(figure: &Value, truth: u64) -> bool {
    figure.as_u64().is_some_and(|figure| figure.abs_diff(truth) <= truth / 20)
}

/// Each variable is a holder of about its true size, and no other holder is as large as any of them.
#[track_caller]
fn assert_holders(report: &Value, prefix: &str, truth: &Truth) {
    for (path, &bytes) in truth {
        let found = holder(report, &format!("{prefix}{path}"));
        assert!(is_near(&found["bytes"], bytes), "{path} has {bytes}:\n{}", summary(report));
    }
    let first_other = holders(report).get(truth.len()).and_then(|it| it["bytes"].as_u64());
    assert!(first_other < truth.values().copied().min(), "{}", summary(report));
}

/// Watches the process for as long as `meanwhile` takes.
fn verdict(
    process: &mut Process,
    flags: &[&str],
    meanwhile: impl FnOnce(&mut Process) -> Result<()>,
) -> Result<Value> {
    let watch = Trace::start(
        heaptrace()?.args(["why", "--format=json", "--duration=1h", &process.pid().to_string()]).args(flags),
    )?;
    meanwhile(process)?;
    Ok(watch.stop()?.success()?.json()?["verdict"].take())
}

#[track_caller]
fn assert_verdict(verdict: &Value, kind: &str, parts: &[&str]) {
    let summary = verdict["summary"].as_str().unwrap_or_default();
    assert!(
        verdict["kind"] == kind && parts.iter().all(|it| summary.contains(it)),
        "{} {summary}",
        verdict["kind"]
    );
}

fn until_resident(process: &mut Process, more: u64) -> Result<()> {
    let before = process.memory("RssAnon")?;
    wait_until("it to grow", || Ok((process.memory("RssAnon")? > before + more).then_some(())))
}

fn request(address: &str, line: &str, body: &str) -> Result<Vec<u8>> {
    let (mut server, mut reply) = (TcpStream::connect(address)?, Vec::new());
    write!(server, "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    server.read_to_end(&mut reply)?;
    let head = reply.windows(4).position(|it| it == b"\r\n\r\n").context("no reply")?;
    ensure!(reply[8..].starts_with(b" 200"), "{}", String::from_utf8_lossy(&reply));
    Ok(reply.split_off(head + 4))
}

fn free_address() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

#[track_caller]
fn assert_answer(report: &str, parts: &[&str]) {
    let answer = report.lines().nth(1).unwrap_or_default();
    assert!(
        parts.iter().all(|part| answer.contains(part)),
        "the second line should have {parts:?}:\n{report}"
    );
}
