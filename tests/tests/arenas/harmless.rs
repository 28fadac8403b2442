//! Reading changes nothing in the target, and what cannot be trusted is marked.

use std::time::Instant;

use anyhow::Result;
use heaptrace_tests::{Process, in_guest, patience, wait_until};
use serde_json::Value;

use super::{Target, number, program};

/// The target's threads keep each arena's bytes in use within 8 KiB below where they began. A list
/// that is caught mid-update lacks a free chunk, and so breaks that.
fn read_while_churning(threads: usize, polite: bool, readings: usize) -> Result<()> {
    let mut command = program().command()?;
    let mut target = Target::start(
        command.env("MALLOC_ARENA_MAX", "32"),
        &[&format!("churn {threads} {}", u8::from(polite))],
    )?;
    let used = |arena: &Value| number(&arena["used_bytes"]);
    let quiet: Vec<u64> = target.reading()?["arenas"].as_array().unwrap().iter().map(used).collect();
    assert_eq!(quiet.len(), threads + 1);
    target.obey(&["go"])?;

    let count = readings.to_string();
    let mut watch =
        Process::spawn(&mut target.command(&["--format=json", "--interval=1ms", "--count", &count])?)?;
    let (mut exact, mut seen) = (0, 0);
    while let Some(line) = watch.stdout.next_line(Instant::now() + patience())? {
        let reading: Value = serde_json::from_str(&line)?;
        let arenas = reading["arenas"].as_array().unwrap();
        for (arena, quiet) in arenas.iter().zip(&quiet).filter(|(arena, _)| arena["exact"] == true) {
            assert!(
                (quiet.saturating_sub(8192)..=*quiet).contains(&used(arena)),
                "began with {quiet}: {arena}"
            );
            exact += 1;
        }
        assert_eq!(reading["exact"] == true, arenas.iter().all(|arena| arena["exact"] == true));
        assert_eq!(reading["exact"] == true, reading["doubts"] == serde_json::json!([]), "{reading}");
        seen += 1;
    }
    watch.finish()?.success()?;
    assert_eq!(seen, readings);
    assert!(
        exact > if polite { readings * quiet.len() / 2 } else { readings / 2 },
        "only {exact} arenas were exact in {readings} readings"
    );

    // The target aborts if a block has changed or a signal was lost.
    target.0.signal(libc::SIGUSR2)?;
    assert_eq!(target.0.stdout.line()?, "ok");
    target.agreed().map(drop)
}

#[test]
fn a_thousand_readings_of_sixteen_busy_threads() -> Result<()> {
    read_while_churning(16, true, if in_guest() { 5 } else { 1000 })
}

#[test]
fn host_only_threads_that_are_preempted_with_their_locks_held() -> Result<()> {
    read_while_churning(16, false, 10)
}

#[test]
fn a_busy_process_with_one_thread_takes_no_locks() -> Result<()> {
    read_while_churning(0, false, if in_guest() { 20 } else { 300 })
}

#[test]
fn killing_heaptrace_mid_read_leaves_the_target_running() -> Result<()> {
    let mut target = Target::new(&["allocate 40000 200", "free 2 40000", "thread mix 100 1", "churn 0 1"])?;
    // One that sleeps would not be stopped.
    target.obey(&["go"])?;
    let mut watch = Process::spawn(&mut target.command(&["--interval=1ms"])?)?;
    // heaptrace is frozen first, so that the kill is known to come while it holds the target.
    let frozen = format!("/proc/{}/stat", watch.pid());
    wait_until("heaptrace to be caught in a stop", || {
        watch.signal(libc::SIGSTOP)?;
        wait_until("heaptrace to freeze", || {
            Ok(std::fs::read_to_string(&frozen)?.contains(") T ").then_some(()))
        })?;
        let caught = target.status("State")? == "t";
        watch.signal(if caught { libc::SIGKILL } else { libc::SIGCONT })?;
        Ok(caught.then_some(()))
    })?;
    watch.wait()?;
    target.0.signal(libc::SIGUSR2)?;
    assert_eq!(target.0.stdout.line()?, "ok");
    target.obey(&["mix 100 2"])?;
    assert_eq!(target.status("TracerPid")?, "0");
    target.agreed().map(drop)
}

#[test]
fn a_stopped_target_stays_stopped() -> Result<()> {
    let mut target = Target::new(&["mix 300 1", "thread mix 300 2"])?;
    let own = target.info()?;
    target.0.signal(libc::SIGSTOP)?;
    target.wait_for_state("T")?;
    super::assert_agrees(&target.reading()?, &own);
    target.wait_for_state("T")?;
    target.0.signal(libc::SIGCONT)?;
    target.obey(&["mix 10 3"])
}

#[test]
fn a_thread_in_epoll_wait_is_not_interrupted() -> Result<()> {
    let mut target = Target::new(&["mix 300 1", "epoll"])?;
    wait_until("every thread to sleep", || {
        let reading = target.arenas(&["--no-stop", "--format=json"])?.success()?.json()?;
        Ok((reading["exact"] == true).then_some(()))
    })?;
    target.agreed()?;
    assert_eq!(target.ask("interruptions")?, "0");
    // The witness works: a real stop does interrupt it.
    target.0.signal(libc::SIGSTOP)?;
    target.wait_for_state("T")?;
    target.0.signal(libc::SIGCONT)?;
    wait_until("the interruption", || Ok((target.ask("interruptions")? == "1").then_some(())))
}
