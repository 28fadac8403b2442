//! `--follow-forks` gives each process its own exact counts, and without it children are left alone.

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Attach, patched_libc_offsets, program, ready, start};
use heaptrace_tests::family::{Family, in_doubt};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Daemon, Trace, both_ways, heaptrace, kernel, wait_until};

const PROGRAM: &str = "family.c";
const FOLLOW: &[&str] = &["--track-free", "--follow-forks"];

fn check_followed(scenario: &str, processes: usize) -> Result<Profile> {
    let mut target = start(PROGRAM, &[scenario])?;
    let trace = Attach::Best.trace(&target, FOLLOW)?;
    let family = Family::after_work(&mut target)?;
    let profile = Profile::of(trace.finish()?)?;
    assert_eq!(family.0.len(), processes);
    family.check(&profile)?;
    assert_eq!(profile.json["processes"].as_array().map(Vec::len), Some(processes), "{profile}");
    Ok(profile)
}

/// Eight of them free their copy of a block, which stays live in the parent's counts alone.
#[test]
fn children_outlive_their_siblings_and_their_parent() -> Result<()> {
    let profile = check_followed("siblings", 13)?;
    let processes = profile.json["processes"].as_array().context("no processes")?;
    assert_eq!(processes.iter().filter(|process| process["earlier_frees"] == 1).count(), 8, "{profile}");
    Ok(())
}

#[test]
fn grandchildren_are_followed() -> Result<()> {
    check_followed("generations", 5).map(drop)
}

/// An older kernel swaps their perf events as they start. That does no harm if heaptrace sees them before one exits.
#[test]
fn generations_that_heaptrace_has_seen_are_exact_on_every_kernel() -> Result<()> {
    let (root, mut target) = (User::new(0)?, start(PROGRAM, &["lasting-generations"])?);
    let daemon = Daemon::on(&root, target.pid(), FOLLOW)?;
    daemon.without_it(|| target.send("").and_then(|()| target.stdout.wait_for("ready")))??;
    daemon.catch_up()?;
    let (family, profile) = (Family::after_work(&mut target)?, daemon.profile()?);
    assert_eq!((family.0.len(), in_doubt(&profile)?), (5, [].into()), "{profile}");
    family.check(&profile)
}

/// The target has perf events of its own, and the last generation outlives nobody.
#[test]
fn those_that_it_has_not_seen_are_exact_or_on_an_older_kernel_named() -> Result<()> {
    let mut target = start(PROGRAM, &["generations-on-one-cpu"])?;
    let trace = Attach::Best.trace(&target, FOLLOW)?;
    trace.suspend()?;
    let family = Family::after_work(&mut target)?;
    trace.signal(libc::SIGCONT)?;
    let profile = Profile::of(trace.finish()?)?;
    let in_doubt = in_doubt(&profile)?;
    assert_eq!(in_doubt.len(), if kernel::swaps_perf_events() { 3 } else { 0 }, "{profile}");
    assert!(family.0.len() == 5 && !in_doubt.contains(&target.pid()), "{profile}");
    family.check(&profile)
}

#[test]
fn so_are_the_threads_of_children_and_the_children_of_threads() -> Result<()> {
    check_followed("threads", 5).map(drop)
}

#[test]
fn so_are_fork_with_exec_and_posix_spawn() -> Result<()> {
    check_followed("execs", 7).map(drop)
}

/// A kernel that can preempt a tracepoint's program skips it for the other processes meanwhile.
#[test]
fn no_fork_or_exec_is_missed_in_a_storm_of_them() -> Result<()> {
    let mut target = start(PROGRAM, &["storm", "20"])?;
    let trace = Attach::Best.trace(&target, FOLLOW)?;
    let family = Family::after_work(&mut target)?;
    assert_eq!(family.0.len(), 1 + 6 * 20);
    family.check(&Profile::of(trace.finish()?)?)
}

#[test]
fn a_command_is_followed_by_default() -> Result<()> {
    let report = tempfile::NamedTempFile::with_suffix(".json")?;
    for (flags, followed) in [(&[][..], 13), (&["--no-follow-forks"], 1)] {
        let mut command = heaptrace()?;
        command.args(flags).args(["--track-free", "-o"]).arg(report.path());
        let mut trace = Trace::start(command.arg("--").arg(program(PROGRAM).build()?).arg("siblings"))?;
        trace.stdout.wait_for("ready")?;
        let mut family = Family::after_work(&mut trace)?;
        trace.finish()?.success()?;
        let profile = Profile::from_json(serde_json::from_slice(&std::fs::read(&report)?)?)?;
        family.0.retain(|pid, _| profile.sites.iter().any(|site| site.pid == *pid));
        assert_eq!(family.0.len(), followed, "{profile}");
        family.check(&profile)?;
    }
    Ok(())
}

/// Nothing can tell beforehand which file it will be, so its first calls may be missed.
#[test]
fn an_allocator_that_arrives_by_exec_is_announced() -> Result<()> {
    let next = program(PROGRAM).flags(["-static"]).build()?;
    let mut target = ready(program(PROGRAM).command()?.arg("execs").env("NEXT_IMAGE", &next))?;
    let trace = Attach::Best.trace(&target, FOLLOW)?;
    Family::after_work(&mut target)?;
    let profile = Profile::of(trace.finish()?)?;
    assert!(profile.notes(&format!("Now tracing glibc in {}; calls in the", next.display())), "{profile}");
    Ok(())
}

both_ways!(a_child_that_is_not_followed_loses_its_breakpoints);

fn a_child_that_is_not_followed_loses_its_breakpoints(attach: Attach) -> Result<()> {
    let mut target = start(PROGRAM, &["idle-child"])?;
    let trace = attach.trace(&target, &["--track-free"])?;
    let probed = patched_libc_offsets(target.pid())?;
    assert!(!probed.is_empty());
    target.send("")?;
    let child: u32 = target.stdout.wait_for("child ")?["child ".len()..].parse()?;
    target.send("")?;
    target.stdout.wait_for("allocated")?;
    // With tracefs the kernel takes each one out at its first hit: here, those of `malloc` and `free`.
    let by_tracefs = std::fs::read_dir(format!("/proc/{}/fd", trace.pid()))?.flatten().all(|entry| {
        let about = format!("/proc/{}/fdinfo/{}", trace.pid(), entry.file_name().display());
        !std::fs::read_to_string(about).is_ok_and(|text| text.contains("probe_multi"))
    });
    let never_hit = if by_tracefs { probed.len() - 2 } else { 0 };
    wait_until("fewer breakpoints", || Ok((patched_libc_offsets(child)?.len() <= never_hit).then_some(())))?;
    assert_eq!(patched_libc_offsets(target.pid())?, probed);
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!(patched_libc_offsets(child)?, [0; 0]);
    assert!(profile.sites.iter().all(|site| site.pid == target.pid() && site.max_size != 7777), "{profile}");
    assert!(profile.notes("--follow-forks"), "{profile}");
    target.finish()?.success().map(drop)
}

#[test]
fn a_followed_child_loses_them_when_the_trace_ends() -> Result<()> {
    let mut target = start(PROGRAM, &["idle-child"])?;
    let trace = Attach::Best.trace(&target, FOLLOW)?;
    target.send("")?;
    let child: u32 = target.stdout.wait_for("child ")?["child ".len()..].parse()?;
    assert!(!patched_libc_offsets(child)?.is_empty());
    trace.stop()?.success()?;
    assert_eq!(patched_libc_offsets(child)?, [0; 0]);
    target.finish()?.success().map(drop)
}
