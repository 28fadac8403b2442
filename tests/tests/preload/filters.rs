//! The library is never woken under a seccomp filter that might kill for its system calls.

use anyhow::Result;
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::{NOBODY, User};
use heaptrace_tests::{Process, Program, Trace, run};

use super::{PROGRAM, attach, launch, start_waiting, work};

fn filtered(user: &User, scenario: &str, call: libc::c_long) -> Result<Process> {
    start_waiting(user, &program(PROGRAM), &[scenario, &call.to_string()])
}

#[test]
fn a_filter_from_after_the_start_is_a_reason_to_refuse() -> Result<()> {
    let (user, root) = (User::new(NOBODY)?, User::new(0)?);
    for (scenario, call) in [("filtered", libc::SYS_shmget), ("filtered-thread", libc::SYS_gettid)] {
        let mut target = filtered(&user, scenario, call)?;
        let pid = target.pid().to_string();
        for (who, words) in
            [(&user, "--track-free"), (&user, "--preload"), (&user, "on"), (&root, "--preload")]
        {
            let said = run(who.heaptrace().args([words, "-p", &pid]))?.exited_with(1)?.stderr;
            assert!(said.contains("has a seccomp filter"), "{said}");
            work(&mut target)?;
        }
        let why = Trace::start(user.heaptrace().args(["why", "-p", &pid]))?;
        work(&mut target)?;
        why.stop()?.success()?;
        target.finish()?.success()?;
    }
    Ok(())
}

#[test]
fn host_only_root_traces_such_a_process_with_probes() -> Result<()> {
    let mut target = filtered(&User::nobody()?, "filtered", libc::SYS_shmat)?;
    let trace = Trace::attach(target.pid(), &["--track-free", "--format=json"])?;
    work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!(
        (profile.totals.count, profile.totals_through("keep").live_bytes),
        (101, Some(1000)),
        "{profile}"
    );
    target.finish()?.success().map(drop)
}

/// As every process of a container has.
#[test]
fn a_filter_from_before_the_start_has_been_tested() -> Result<()> {
    let user = User::nobody()?;
    let mut command = user.waiting(user.install(&Program::c("with_seccomp.c"))?)?;
    let mut target = ready(command.arg("kill-memfd").arg(user.install(&program(PROGRAM))?).arg("forever"))?;
    let trace = attach(&user, &target, &["--track-free"])?;
    work(&mut target)?;
    assert_eq!(Profile::of(trace.stop()?)?.totals.count, 101);
    Ok(())
}

/// The worker reads its master's segment for attach requests.
#[test]
fn a_filtered_worker_outlives_a_trace_of_its_master() -> Result<()> {
    let user = User::nobody()?;
    let mut master = start_waiting(&user, &program(PROGRAM), &["filtered-worker"])?;
    let trace = attach(&user, &master, &[])?;
    work(&mut master)?;
    assert_eq!(Profile::of(trace.stop()?)?.totals.count, 101);
    Ok(())
}

#[test]
fn a_command_that_has_forbidden_shared_memory_outlives_its_trace() -> Result<()> {
    let user = User::nobody()?;
    let mut launched = launch(&user, &["--duration=100ms"], &["filtered", &libc::SYS_shmget.to_string()])?;
    launched.stderr.wait_for_text("waiting for the command")?;
    work(&mut launched)?;
    launched.finish()?.success().map(drop)
}

/// Nothing can foresee a filter that comes during a trace, but the death is not passed over.
#[test]
fn a_death_during_a_trace_is_a_failure() -> Result<()> {
    let user = User::nobody()?;
    for words in [&["--track-free", "-o", "report.json"][..], &["log"]] {
        let mut target = start_waiting(&user, &program(PROGRAM), &["forever"])?;
        let trace = Trace::start(user.heaptrace().args(words).args(["-p", &target.pid().to_string()]))?;
        work(&mut target)?;
        target.signal(libc::SIGSYS)?;
        let said = trace.finish()?.exited_with(1)?.stderr;
        assert!(said.contains("(SIGSYS) during the trace"), "{said}");
    }
    Ok(())
}
