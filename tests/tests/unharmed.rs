//! A target behaves the same whatever happens to heaptrace, and no probe is left in it.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Program, both_ways, in_guest, run, wait_until};

both_ways!(
    attaching_again_and_again_under_load,
    killing_heaptrace_at_any_moment,
    a_seccomp_filter_is_survived,
    a_stopped_target_stays_stopped,
);

fn busy() -> Result<Command> {
    Program::cxx("busy.cpp").flags(["-O2", "-fno-builtin"]).command()
}

fn work(target: &mut Process) -> Result<()> {
    target.send("")?;
    target.stdout.wait_for("worked").map(drop)
}

fn assert_ends_as_if_untraced(target: Process) -> Result<()> {
    let untraced = run(&mut busy()?)?.exited_with(42)?;
    let traced = target.finish()?.exited_with(42)?;
    assert_eq!((traced.stdout.replace("worked\n", ""), traced.stderr), (untraced.stdout, untraced.stderr));
    Ok(())
}

fn attaching_again_and_again_under_load(attach: Attach) -> Result<()> {
    let mut target = ready(&mut busy()?)?;
    for _ in 0..if in_guest() { 3 } else { 50 } {
        let trace = attach.trace(&target, &["--track-free"])?;
        work(&mut target)?;
        let profile = Profile::of(trace.stop()?)?;
        // Each of three threads holds at most three blocks. More would be frees missed at either end.
        assert!(profile.totals.count > 300 && profile.totals.live_count <= Some(9), "{profile}");
        assert_eq!(patched_libc_offsets(target.pid())?, [0; 0]);
    }
    assert_ends_as_if_untraced(target)
}

fn killing_heaptrace_at_any_moment(attach: Attach) -> Result<()> {
    let mut target = ready(&mut busy()?)?;
    let mut command = attach.command(target.pid(), &["--track-free"])?;
    let started = Instant::now();
    let trace = attach.trace(&target, &["--track-free"])?;
    let to_attach = started.elapsed();
    assert_ne!(patched_libc_offsets(target.pid())?, [0; 0]);
    trace.stop()?.success()?;
    let to_detach = started.elapsed() - to_attach;

    // The delays only spread the kills: while attaching, while tracing, and while detaching.
    let steps = if in_guest() { 2 } else { 6 };
    let spread = |time: Duration| (0..=steps).map(move |step| time * step / steps);
    let moments =
        spread(to_attach).map(|delay| (false, delay)).chain(spread(to_detach).map(|delay| (true, delay)));
    for (attached, delay) in moments {
        let mut heaptrace = Process::spawn(&mut command)?;
        if attached {
            heaptrace.stderr.wait_for("Tracing")?;
            work(&mut target)?;
            if !delay.is_zero() {
                heaptrace.signal(libc::SIGINT)?;
            }
        }
        std::thread::sleep(delay);
        heaptrace.signal(libc::SIGKILL)?;
        heaptrace.wait()?;
        wait_until("the probes to go", || Ok(patched_libc_offsets(target.pid())?.is_empty().then_some(())))?;
        work(&mut target)?;
    }
    attach.trace(&target, &["--track-free"])?.stop()?.success()?;
    assert_ends_as_if_untraced(target)
}

/// Some kernels return from a probe by a system call, which this filter answers by killing.
fn a_seccomp_filter_is_survived(attach: Attach) -> Result<()> {
    let mut command = Program::c("with_seccomp.c").command()?;
    let mut target =
        ready(command.arg("no-probe-calls").arg(program("exact_calls.c").build()?).arg("functions"))?;
    let (counts, profile) = attach.watch(&mut target, &["--track-free"])?;
    target.finish()?.success()?;
    counts.check(&profile)
}

fn a_stopped_target_stays_stopped(attach: Attach) -> Result<()> {
    let target = ready(&mut busy()?)?;
    let stopped = || Ok(std::fs::read_to_string(format!("/proc/{}/stat", target.pid()))?.contains(") T "));
    target.signal(libc::SIGSTOP)?;
    wait_until("the target to stop", || stopped().map(|stopped: bool| stopped.then_some(())))?;
    attach.trace(&target, &["--track-free"])?.stop()?.success()?;
    assert!(stopped()?);
    target.signal(libc::SIGCONT)?;
    assert_ends_as_if_untraced(target)
}

/// The names of heaptrace's probe definitions start with its pid.
fn definitions_of(pid: u32) -> Result<usize> {
    let directory = tempfile::tempdir()?;
    let script = r#"mount -t tracefs none "$0"; cat "$0/uprobe_events""#;
    let listed = run(Command::new("unshare").args(["--mount", "sh", "-ec", script]).arg(directory.path()))?;
    Ok(listed.success()?.stdout.matches(&format!("heaptrace/u{pid}_")).count())
}

/// Removing a definition that is in use can crash the kernel.
#[test]
fn a_new_trace_clears_the_definitions_of_a_killed_one_but_not_of_a_running_one() -> Result<()> {
    let mut target = ready(program("exact_calls.c").command()?.arg("functions"))?;
    let trace = || Attach::Tracefs.trace(&target, &["--track-free"]);
    let (running, killed) = (trace()?, trace()?);
    let (running_pid, killed_pid) = (running.pid(), killed.pid());
    assert!(definitions_of(killed_pid)? > 0);
    drop(killed);
    trace()?.stop()?.success()?;
    assert_eq!(definitions_of(killed_pid)?, 0);
    Counts::after_work(&mut target)?.check(&Profile::of(running.stop()?)?)?;
    assert_eq!(definitions_of(running_pid)?, 0);
    Ok(())
}
