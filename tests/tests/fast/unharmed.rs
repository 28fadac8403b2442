//! The target goes on as before, however a trace ends.

use std::os::unix::process::ExitStatusExt;

use super::*;

pub fn start_patched(state: &str, libraries: &[&str]) -> Result<Process> {
    let program = Program::cxx("patched.cpp")
        .flags(["-O2", "-g", "-std=c++17", "-fno-builtin", "-Wl,-z,now"])
        .flags(libraries);
    ready(program.command()?.arg(state))
}

pub fn check_alive(target: &mut Process) -> Result<()> {
    // A target that has failed one of its checks takes no more input, but has said which.
    let _ = target.send("");
    let answer = target.stdout.line()?;
    ensure!(answer == "alive", "{answer}");
    Ok(())
}

pub fn check_end(target: Process) -> Result<()> {
    ensure!(target.finish()?.success()?.stdout.ends_with("unharmed\n"));
    Ok(())
}

/// One trace with probes behind its gates, and one with a recorder.
fn cycle(target: &Process) -> Result<()> {
    for attach in [Attach::Gate, Attach::Best] {
        let profile =
            Profile::of(attach.trace(target, &["--fast", "--track-free", "--sample-bytes", "64k"])?.stop()?)?;
        ensure!(!profile.notes("wrong") && !profile.notes("restored"), "{profile}");
    }
    Ok(())
}

fn descriptors(target: &Process) -> Result<Vec<std::path::PathBuf>> {
    let entries = fs::read_dir(format!("/proc/{}/fd", target.pid()))?.flatten();
    Ok(entries.flat_map(|entry| fs::read_link(entry.path())).filter(|to| to.starts_with("/")).collect())
}

/// `HEAPTRACE_TEST_CYCLES` asks for more.
#[test]
fn cycles_under_threads_signals_forks_cancellation_and_exceptions() -> Result<()> {
    let cycles = std::env::var("HEAPTRACE_TEST_CYCLES")
        .map_or(Ok(if in_guest() { 1 } else { 10 }), |it| it.parse())?;
    for (libraries, allocators) in
        [(&[][..], 1), (&["-ljemalloc"], 2)].into_iter().take(if in_guest() { 1 } else { 2 })
    {
        let mut target = start_patched("storm", libraries)?;
        for _ in 0..cycles {
            cycle(&target)?;
            check_alive(&mut target)?;
            assert_eq!((is_patched(target.pid())?, gates(target.pid())?), (false, allocators));
        }
        check_end(target)?;
    }
    Ok(())
}

/// False once heaptrace has no such step. The target must answer whatever became of heaptrace.
pub fn dies_at(attach: Attach, step: usize, target: &mut Process) -> Result<bool> {
    let mut command = attach.apply(heaptrace()?);
    command.args(["-p", &target.pid().to_string(), "--duration", "1ms"]).args(FAST);
    let status = run(command.env("HEAPTRACE_DIE_AT_STEP", step.to_string()))?.status;
    ensure!(status.success() || status.signal() == Some(libc::SIGKILL), "{status}");
    check_alive(target).map_err(|error| error.context(format!("after step {step}")))?;
    Ok(!status.success())
}

#[test]
fn heaptrace_dies_at_each_step() -> Result<()> {
    // A guest takes seconds for each run, so it tries the steps that borrow a thread, and few others.
    let is_tried = |step: &usize| !in_guest() || [9, 12, 16, 19, 26, 31].contains(step);
    let (states, mut last) = (["compute", "read", "ppoll", "sleep", "coroutine"], 0);
    for (turn, step) in (1..).filter(is_tried).enumerate().take(if in_guest() { 6 } else { 200 }) {
        for state in
            if in_guest() { vec![states[turn % 5]] } else { vec![states[0], states[1], states[2 + step % 3]] }
        {
            let mut target = start_patched(state, &[])?;
            let before = descriptors(&target)?;
            last = if dies_at(Attach::Best, step, &mut target).map_err(|error| error.context(state))? {
                step
            } else {
                last
            };
            // The next trace takes over whatever is left.
            if state == "read" {
                let trace = Attach::Gate.trace(&target, &["--track-free"])?;
                check_alive(&mut target)?;
                check_alive(&mut target)?;
                assert!(Profile::of(trace.stop()?)?.totals.count >= 300, "after step {step}");
                let after = (is_patched(target.pid())?, gates(target.pid())?, descriptors(&target)?);
                assert_eq!(after, (false, 1, before), "after step {step}");
            }
            check_end(target)?;
        }
        if last < step {
            break;
        }
    }
    assert!(last > 30, "heaptrace took only {last} steps");
    Ok(())
}

#[test]
fn blocked_calls_go_on() -> Result<()> {
    for state in ["epoll", "ppoll", "sleep", "compute"] {
        let mut target = start_patched(state, &[])?;
        cycle(&target)?;
        check_alive(&mut target)?;
        check_end(target)?;
    }
    Ok(())
}

#[test]
fn host_only_a_stopped_process_stays_stopped() -> Result<()> {
    let mut target = start_patched("read", &[])?;
    target.suspend()?;
    cycle(&target)?;
    let is_stopped =
        || Ok(fs::read_to_string(format!("/proc/{}/stat", target.pid()))?.contains(") T ").then_some(()));
    wait_until("it to be stopped again", is_stopped)?;
    target.signal(libc::SIGCONT)?;
    check_alive(&mut target)?;
    check_end(target)
}

#[test]
fn host_only_a_process_near_its_limit_keeps_its_memory() -> Result<()> {
    let mut command = std::process::Command::new("prlimit");
    let target =
        ready(command.arg("--data=4000000").arg(program("exact_calls.c").build()?).arg("functions"))?;
    let refusal =
        run(heaptrace()?.args(["-p", &target.pid().to_string()]).args(FAST))?.exited_with(1)?.stderr;
    assert!(refusal.contains("RLIMIT_DATA") && gates(target.pid())? == 0, "{refusal}");
    Ok(())
}

#[test]
fn host_only_a_seccomp_filter_is_read_and_never_tried() -> Result<()> {
    let confined = |filter: &str| {
        let mut command = Program::c("with_seccomp.c").command()?;
        ready(command.arg(filter).arg(program("exact_calls.c").build()?).arg("functions"))
    };
    for filter in ["no-probe-calls", "no-memfd"] {
        let (counts, profile) = Attach::Gate.watch(&mut confined(filter)?, &["--track-free"])?;
        counts.check(&profile)?;
    }
    let mut target = confined("kill-memfd")?;
    let pid = target.pid().to_string();
    let refusal = run(heaptrace()?.args(["-p", &pid]).args(FAST))?.exited_with(1)?.stderr;
    assert!(refusal.contains("forbids memfd_create") && refusal.contains("--sample-bytes"), "{refusal}");
    let diagnosis = run(heaptrace()?.args(["doctor", "-p", &pid]))?.stdout;
    assert!(diagnosis.contains("forbids memfd_create"), "{diagnosis}");
    assert_eq!((is_patched(target.pid())?, gates(target.pid())?), (false, 0));
    Counts::after_work(&mut target).map(drop)
}
