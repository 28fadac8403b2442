//! The target lives and behaves as it would, whatever it or heaptrace does.

use anyhow::Result;
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, Program, in_guest, run, wait_until};

use super::{
    PROGRAM, attach, check_launched, check_own_sites, launch, launcher, report, shares_a_ring, start_waiting,
    watch,
};

fn live_blocks(profile: &Profile, size: u64) -> u64 {
    profile.sites.iter().filter(|site| site.max_size == size).filter_map(|site| site.totals.live_count).sum()
}

#[test]
fn a_killed_heaptrace_is_left_and_the_next_one_is_joined() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["forever", "2000"])?;
    let mut work = || target.send("").and_then(|()| target.stdout.wait_for("worked")).map(|_| target.pid());
    let pid = work()?;
    let attach = || {
        let small = ["--preload", "--track-free", "--buffer-size=256k", "--format=json", "-p"];
        heaptrace_tests::Trace::start(user.heaptrace().args(small).arg(pid.to_string()))
    };
    let first = attach()?;
    assert!(shares_a_ring(work()?)?);
    first.signal(libc::SIGKILL)?;
    first.finish()?;
    assert!(!shares_a_ring(work()?)?);
    for _ in 0..2 {
        let next = attach()?;
        work()?;
        let profile = Profile::of(next.stop()?)?;
        assert!(profile.totals.count == 2001 || profile.lost_events > 0, "{profile}");
    }
    assert!(!shares_a_ring(work()?)?);
    Ok(())
}

#[test]
fn a_stopped_heaptrace_holds_nothing_up_and_its_losses_are_counted() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["twice", "20000"])?;
    let trace = attach(&user, &target, &["--buffer-size=256k"])?;
    target.send("")?;
    target.stdout.wait_for("ready")?;
    trace.suspend()?;
    let counts = Counts::after_work(&mut target)?;
    trace.signal(libc::SIGCONT)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.lost_events > 10_000, "{profile}");
    assert_eq!(profile.totals.count + profile.lost_events, counts.totals().count, "{profile}");
    Ok(())
}

#[test]
fn a_small_ring_loses_nothing() -> Result<()> {
    let user = User::nobody()?;
    let mut heaptrace =
        launch(&user, &["--buffer-size=64k"], &["work", if in_guest() { "5000" } else { "200000" }])?;
    let counts = Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success()?;
    check_own_sites(&counts, &report(&user)?)
}

#[test]
fn forks_among_threads_and_behind_libcs_back() -> Result<()> {
    for (scenario, children) in [("forks", 10), ("raw-fork", 1)] {
        let profile = check_launched(&User::nobody()?, &[scenario])?;
        assert_eq!(live_blocks(&profile, 4321), children, "{profile}");
        assert_eq!(
            profile.json["processes"].as_array().map(Vec::len),
            Some(children as usize + 1),
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn an_orphan_is_waited_for() -> Result<()> {
    check_launched(&User::nobody()?, &["orphan"]).map(drop)
}

#[test]
fn calls_in_signal_handlers_and_after_jumps_out_of_them() -> Result<()> {
    check_launched(&User::nobody()?, &["timer"])?;
    for scenario in ["handlers", "handlers_above", "timeouts"] {
        let (counts, profile) = watch(&program("interrupted.c"), &[scenario], &["--track-free"])?;
        counts.check(&profile)?;
    }
    Ok(())
}

#[test]
fn calls_as_threads_with_the_least_stack_exit() -> Result<()> {
    check_launched(&User::nobody()?, &["thread-exits"]).map(drop)
}

#[test]
fn calls_in_constructors_and_destructors() -> Result<()> {
    let user = User::nobody()?;
    let library =
        user.install(&program("constructor.c").flags(["-shared", "-fPIC"]).named("constructor.so"))?;
    run(launcher(&user, &[], "env").arg("true").env("LD_PRELOAD", &library))?.success()?;
    let profile = report(&user)?;
    let counts =
        ["early", "late"].map(|name| profile.totals_through(name)).map(|it| (it.count, it.live_bytes));
    assert_eq!(counts, [(2, Some(1111)), (1, Some(2222))], "{profile}");
    Ok(())
}

#[test]
fn libraries_that_come_and_go_keep_their_names() -> Result<()> {
    let user = User::nobody()?;
    for (name, padding) in [("first", 200), ("second", 4000)] {
        let flags = ["-shared", "-fPIC", &format!("-DLEAK=leak_{name}"), &format!("-DPADDING={padding}")];
        user.install(&program("leaky_library.c").flags(flags).named(&format!("{name}.so")))?;
    }
    let profile = check_launched(&user, &["plug-ins"])?;
    for (size, name) in [(5000, "leak_first"), (5001, "leak_second")] {
        let site = profile.site_of_size(size)?;
        assert!(
            site.complete && site.totals.count == 10 && site.functions[1..3] == [name, "plug_ins"],
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn closing_every_descriptor_and_clearing_the_environment_ends_nothing() -> Result<()> {
    check_launched(&User::nobody()?, &["closes-and-clears"])?;
    let (counts, profile) = watch(&program(PROGRAM), &["closed-before"], &["--track-free"])?;
    counts.check(&profile)
}

#[test]
fn a_crash_is_reported_with_every_call() -> Result<()> {
    let user = User::nobody()?;
    let mut heaptrace = launch(&user, &[], &["crash"])?;
    let counts = Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.exited_with(128 + libc::SIGSEGV)?;
    let profile = report(&user)?;
    assert_eq!(profile.json["endings"][0]["signal"], libc::SIGSEGV, "{profile}");
    counts.check(&profile)
}

#[test]
fn a_wrong_guess_at_a_frame_reads_nothing_that_is_not_there() -> Result<()> {
    check_launched(&User::nobody()?, &["wild-frames", "2000"]).map(drop)
}

#[test]
fn garbage_in_the_shared_memory_harms_neither_side_and_is_told_of() -> Result<()> {
    for seed in 1..if in_guest() { 2 } else { 6 } {
        let user = User::nobody()?;
        let mut heaptrace = launch(&user, &[], &["scribble", &seed.to_string()])?;
        heaptrace.send("")?;
        heaptrace.stdout.wait_for("done")?;
        heaptrace.finish()?.success()?;
        let profile = report(&user)?;
        assert!(profile.notes("written over the memory"), "{profile}");
    }
    Ok(())
}

#[test]
fn a_command_goes_on_when_its_trace_ends_first() -> Result<()> {
    let user = User::nobody()?;
    let mut heaptrace = launch(&user, &["--duration=100ms"], &["work"])?;
    wait_until("the report", || Ok(user.path(super::REPORT).exists().then_some(())))?;
    Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success()?;
    assert_eq!(report(&user)?.through("keep").count(), 0);
    Ok(())
}

#[test]
fn host_only_sanitizers_work_as_before() -> Result<()> {
    let user = User::nobody()?;
    let sanitized =
        |kind: &str| user.install(&program(PROGRAM).flags([format!("-fsanitize={kind}")]).named(kind));
    // With more random bits in its addresses than it expects, ThreadSanitizer cannot start at all.
    let mut threads =
        ready(launcher(&user, &[], "setarch").arg("-R").arg(sanitized("thread")?).arg("thread-exits"))?;
    Counts::after_work(&mut threads)?;
    threads.finish()?.success()?;

    let leaky = user.install(&Program::c("leaky_suite.c").flags(["-g", "-fsanitize=leak"]))?;
    let said = run(launcher(&user, &[], leaky).arg("leak"))?.exited_with(23)?.stderr;
    assert!(said.contains(" in leak "), "{said}");
    let mut addresses =
        ready(launcher(&user, &[], "setarch").arg("-R").arg(sanitized("address")?).arg("work"))?;
    Counts::after_work(&mut addresses)?;
    addresses.finish()?.success().map(drop)
}

#[test]
fn host_only_glibcs_checks_of_the_heap_stay_on() -> Result<()> {
    let user = User::nobody()?;
    let mut command = launcher(&user, &[], user.install(&program(PROGRAM))?);
    command.arg("checked-heap").env("LD_PRELOAD", "libc_malloc_debug.so.0").env("MALLOC_CHECK_", "3");
    let mut heaptrace = ready(&mut command)?;
    let counts = Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success()?;
    check_own_sites(&counts, &report(&user)?)
}

/// The target makes too few calls to fill a ring, or to reach its next sample.
#[test]
fn a_trace_counts_from_its_start_however_the_last_one_ended() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["forever"])?;
    let work = |target: &mut Process| target.send("").and_then(|()| target.stdout.wait_for("worked"));
    for (rate, signal) in [
        ("--sample-bytes=0", libc::SIGKILL),
        ("--sample-bytes=1G", libc::SIGKILL),
        ("--sample-bytes=1G", libc::SIGINT),
    ] {
        let first = attach(&user, &target, &["--track-free", rate])?;
        work(&mut target)?;
        first.signal(signal)?;
        first.finish()?;
        let second = attach(&user, &target, &["--track-free"])?;
        work(&mut target)?;
        let totals = Profile::of(second.stop()?)?.totals;
        assert_eq!((totals.count, totals.live_count), (101, Some(1)), "after {rate} and signal {signal}");
    }
    Ok(())
}

#[test]
fn lookups_that_begin_in_libc_are_seen_and_a_second_libc_is_named() -> Result<()> {
    let user = User::nobody()?;
    user.install(
        &program("leaky_library.c").flags(["-shared", "-fPIC", "-DLEAK=leak_first"]).named("first.so"),
    )?;
    let profile = check_launched(&user, &["deep-binding"])?;
    assert!(live_blocks(&profile, 5000) == 1 && !profile.notes("not counted"), "{profile}");
    let profile = check_launched(&user, &["second-libc"])?;
    assert!(profile.notes("has its own glibc"), "{profile}");
    Ok(())
}
