//! No command that stops a process can be noticed by it. The target exits if one of its calls ends early.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::user::User;
use heaptrace_tests::{Finished, Process, Program, Trace, heaptrace, in_guest, run, wait_until};
use serde_json::Value;

const ARENAS: &[&str] = &["arenas"];
const OBJECTS: &[&str] = &["objects", "--format=json", "--max-pause=1h"];
const FAST: &[&str] = &["--fast", "--track-free", "--duration=1ms"];
const DOCTOR: &[&str] = &["doctor"];

fn program() -> Program {
    Program::c("unaware.c").flags(["-O2", "-g", "-pthread", "-fno-builtin", "-Wl,-z,now"])
}

fn ready(mut command: Command, arguments: &[&str]) -> Result<Process> {
    let mut target = Process::spawn(command.args(arguments))?;
    target.stdout.wait_for("ready")?;
    Ok(target)
}

fn start(arguments: &[&str]) -> Result<Process> {
    let mut target = ready(program().command()?, arguments)?;
    check(&mut target).map(|()| target)
}

fn check(target: &mut Process) -> Result<()> {
    // A target that has noticed takes no more input, but has said what.
    let _ = target.send("");
    let answer = target.stdout.line()?;
    ensure!(answer == "fine", "{answer}");
    Ok(())
}

fn examine(target: &Process, words: &[&str]) -> Result<Finished> {
    run(heaptrace()?.args(words).args(["-p", &target.pid().to_string()]))
}

/// Waits until every thread sleeps, and gives by name how often each has gone to sleep.
fn sleeps(target: &Process) -> Result<BTreeMap<String, String>> {
    let read = || {
        let mut counts = BTreeMap::new();
        for task in fs::read_dir(format!("/proc/{}/task", target.pid()))? {
            let status = fs::read_to_string(task?.path().join("status"))?;
            let field =
                |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned();
            if !field("State:").starts_with('S') {
                return Ok(None);
            }
            counts.insert(field("Name:"), field("voluntary_ctxt_switches:"));
        }
        anyhow::Ok(Some(counts))
    };
    wait_until("every thread to sleep", || {
        let first = read()?;
        Ok(read()?.filter(|second| first.as_ref() == Some(second)))
    })
}

/// A time limit cannot have started again in a thread that never woke.
fn sleepers_sleep_on(commands: &[&[&str]]) -> Result<()> {
    for arguments in [&["asleep"][..], &["asleep", "filtered"]] {
        let mut target = start(arguments)?;
        let mut before = sleeps(&target)?;
        let is_timed =
            |name: &str| name.starts_with("timed") || (name == "long_sleep" && arguments.len() > 1);
        before.retain(|name, _| is_timed(name));
        for command in commands {
            examine(&target, command)?.success()?;
            check(&mut target)?;
            let after = sleeps(&target)?;
            assert!(
                before.iter().all(|(name, count)| after[name] == *count),
                "{command:?}: {before:?}, {after:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn blocked_calls_outlast_a_reading() -> Result<()> {
    sleepers_sleep_on(&[ARENAS, OBJECTS])
}

#[test]
fn host_only_blocked_calls_outlast_a_patch() -> Result<()> {
    sleepers_sleep_on(&[DOCTOR, FAST])
}

#[test]
fn the_arenas_of_a_process_that_sleeps_take_no_stop() -> Result<()> {
    let target = start(&["asleep"])?;
    let before = sleeps(&target)?;
    let reading = examine(&target, &["arenas", "--format=json"])?.success()?.json()?;
    assert!(reading["exact"] == true && reading["pauses_ms"] == serde_json::json!([]), "{reading}");
    assert_eq!(sleeps(&target)?, before);
    Ok(())
}

#[test]
fn threads_that_enter_calls_all_the_time_are_stopped() -> Result<()> {
    let mut target = start(&["busy", "filtered"])?;
    let count = if in_guest() { "--count=10" } else { "--count=300" };
    examine(&target, &["arenas", "--interval=1ms", count])?.success()?;
    check(&mut target)?;
    let census = examine(&target, OBJECTS)?.success()?.json()?;
    assert!(census["approximate"] == false && census["pause_ms"].as_f64() > Some(0.0), "{census:#}");
    check(&mut target)
}

#[test]
fn host_only_an_ignored_signal_during_a_stop_ends_no_call() -> Result<()> {
    let mut target = start(&["forking"])?;
    for command in [&["arenas", "--interval=1ms", "--count=50"], OBJECTS, OBJECTS, FAST] {
        examine(&target, command)?.success()?;
        check(&mut target)?;
    }
    Ok(())
}

#[test]
fn host_only_a_stream_of_long_writes_is_never_cut_short() -> Result<()> {
    let mut target = start(&["streaming"])?;
    for command in [&["arenas", "--interval=1ms", "--count=50"], OBJECTS, FAST] {
        examine(&target, command)?.success()?;
        check(&mut target)?;
    }
    Ok(())
}

#[test]
fn host_only_the_only_thread_is_borrowed_from_a_call_that_must_not_restart() -> Result<()> {
    let mut target = start(&["alone", "filtered"])?;
    let before = sleeps(&target)?;
    examine(&target, DOCTOR)?.success()?;
    assert_eq!(sleeps(&target)?, before);
    examine(&target, FAST)?.success()?;
    check(&mut target)
}

/// Linux tells a tracer of that only from 6.4, so this matters most in an older guest.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_thread_that_intercepts_its_calls_is_not_borrowed() -> Result<()> {
    let mut target = start(&["dispatch"])?;
    let path = format!("/proc/{}/status", target.pid());
    let signals = || {
        anyhow::Ok(
            fs::read_to_string(&path)?
                .lines()
                .filter(|it| it.starts_with("Sig") && !it.starts_with("SigQ"))
                .collect::<String>(),
        )
    };
    let before = signals()?;
    let refusal = examine(&target, FAST)?.exited_with(1)?.stderr;
    assert!(refusal.contains("intercepts its own system calls"), "{refusal}");
    assert!(target.is_running()? && signals()? == before);
    Ok(())
}

fn unreachable_bytes(census: &Value) -> u64 {
    super::number(&census["totals"]["unreachable_bytes"])
}

#[cfg(target_pointer_width = "64")]
#[test]
fn a_block_in_a_register_of_a_spared_thread_is_reachable() -> Result<()> {
    let target = start(&["asleep"])?;
    sleeps(&target)?;
    let census = examine(&target, OBJECTS)?.success()?.json()?;
    assert!(census["reachability_complete"] == true && unreachable_bytes(&census) == 776, "{census:#}");
    Ok(())
}

#[test]
fn host_only_an_ordinary_user_is_told_of_the_registers_that_are_missing() -> Result<()> {
    let user = User::nobody()?;
    let mut target = ready(user.command(user.install(&program())?), &["asleep"])?;
    check(&mut target)?;
    sleeps(&target)?;
    let census =
        run(user.heaptrace().args(OBJECTS).args(["-p", &target.pid().to_string()]))?.success()?.json()?;
    assert!(census["approximate"] == false && census["reachability_complete"] == false, "{census:#}");
    // So nothing but those registers holds the two blocks.
    assert_eq!(unreachable_bytes(&census), 776 + 2 * 5000, "{census:#}");
    assert!(census["warnings"].to_string().contains("the registers of thread"), "{census:#}");
    check(&mut target)
}

#[test]
fn host_only_a_leak_check_finds_the_lost_block_and_no_other() -> Result<()> {
    let mut target = ready(program().command()?, &["asleep", "filtered"])?;
    let trace = Trace::attach(target.pid(), &["--track-free", "--check-leaks", "--format=json"])?;
    check(&mut target)?;
    sleeps(&target)?;
    let profile = trace.stop()?.success()?.json()?;
    assert_eq!(profile["totals"]["unreachable_bytes"], 776, "{profile:#}");
    check(&mut target)
}
