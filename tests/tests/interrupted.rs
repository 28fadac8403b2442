//! Allocator calls that are interrupted, left or suspended. The target lives, and no call goes missing.

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{Attach, Books, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Program, Trace, both_ways, copy_executable, heaptrace, in_guest};
use tempfile::TempDir;

both_ways!(
    handlers_that_interrupt_a_call_are_counted,
    a_signal_stack_above_the_call_is_survived,
    a_signal_stack_that_no_symbol_betrays_is_survived,
    a_child_that_is_not_traced_survives_its_signal_stack,
    calls_after_a_timeout_are_counted,
    a_wrapper_may_jump_out_yield_and_look_back,
    a_wrapper_may_be_cancelled,
    a_function_that_restarts_is_one_call,
    the_return_probes_of_another_trace_stay_out,
    a_handler_may_switch_coroutines_or_look_back,
);

fn interrupted(flags: &[&str]) -> Program {
    program("interrupted.c").flags(flags)
}

fn wrapped() -> Program {
    program("wrapped.c").flags(["-fexceptions"])
}

/// In microseconds. A handler must end before the next signal is due.
fn timer_period() -> &'static str {
    if in_guest() { "20000" } else { "500" }
}

/// A directory with a copy of libc, which keeps the probes of other tests out.
fn private_libc() -> Result<TempDir> {
    let (directory, maps) = (tempfile::tempdir()?, std::fs::read_to_string("/proc/self/maps")?);
    let libc =
        maps.split_whitespace().find(|word| word.ends_with("/libc.so.6")).context("no libc is mapped")?;
    copy_executable(libc.as_ref(), &directory.path().join("libc.so.6"))?;
    Ok(directory)
}

fn watch(attach: Attach, program: &Program, scenario: &[&str]) -> Result<(Books, Profile)> {
    let libc = private_libc()?;
    let mut target = ready(program.command()?.env("LD_LIBRARY_PATH", libc.path()).args(scenario))?;
    let watched = attach.watch(&mut target, &["--track-free"])?;
    target.finish()?.success()?;
    Ok(watched)
}

fn check_exact(attach: Attach, program: &Program, scenario: &[&str]) -> Result<Profile> {
    let (books, profile) = watch(attach, program, scenario)?;
    books.check(&profile)?;
    ensure!(profile.json["processes"][0]["earlier_frees"] == 0, "{profile}");
    Ok(profile)
}

/// The C library allocates for itself too, so only the sites in the books are compared.
fn check_own_sites(books: &Books, profile: &Profile) -> Result<()> {
    let is_own = |name: &String| books.sites.contains_key(name);
    books.check_sites(profile.sites.iter().filter(|site| site.functions.first().is_some_and(is_own)))
}

/// A resumed coroutine's call is counted where the wrapper passes it on.
fn without_wrapper(mut profile: Profile) -> Profile {
    profile.sites.iter_mut().for_each(|site| site.functions.retain(|name| name != "malloc"));
    profile
}

fn handlers_that_interrupt_a_call_are_counted(attach: Attach) -> Result<()> {
    check_exact(attach, &interrupted(&["-DRAW_CALL"]), &["handlers"]).map(drop)
}

fn a_signal_stack_above_the_call_is_survived(attach: Attach) -> Result<()> {
    check_exact(attach, &interrupted(&[]), &["handlers_above"])?;
    check_exact(attach, &interrupted(&[]), &["timer_above", timer_period()]).map(drop)
}

/// With return probes, the calls until the exits are probed are lost, and counted.
fn a_signal_stack_that_no_symbol_betrays_is_survived(attach: Attach) -> Result<()> {
    for scenario in [&["handlers_above"][..], &["timer_above", timer_period()]] {
        let (books, profile) = watch(attach, &interrupted(&["-DRAW_CALL"]), scenario)?;
        // A call that is lost can make a nested one, which is then lost too.
        let missing = books.totals().count.checked_sub(profile.totals.count);
        let is_counted = |missing| (missing..=2 * missing).contains(&profile.lost_events);
        assert!(missing.is_some_and(is_counted), "{profile}");
        assert_eq!(profile.lost_events > 0, profile.notes("signal stack"), "{profile}");
    }
    Ok(())
}

/// A session link asks for return probes in every process that has a breakpoint where it has.
fn the_return_probes_of_another_trace_stay_out(attach: Attach) -> Result<()> {
    let libc = private_libc()?;
    let start = |flags| {
        ready(interrupted(flags).command()?.env("LD_LIBRARY_PATH", libc.path()).arg("handlers_above"))
    };
    let (bystander, mut target) = (start(&["-DRAW_CALL"])?, start(&[])?);
    let other = Attach::Best.trace(&bystander, &["--track-free"])?;
    let (books, profile) = attach.watch(&mut target, &["--track-free"])?;
    other.stop()?.success()?;
    target.finish()?.success()?;
    books.check(&profile)
}

fn a_handler_may_switch_coroutines_or_look_back(attach: Attach) -> Result<()> {
    check_exact(attach, &interrupted(&["-DRAW_CALL", "-DSWITCHES"]), &["handlers"])?;
    check_exact(attach, &interrupted(&["-DRAW_CALL", "-DLOOKS_BACK"]), &["handlers"]).map(drop)
}

fn a_child_that_is_not_traced_survives_its_signal_stack(attach: Attach) -> Result<()> {
    check_exact(attach, &interrupted(&[]), &["child_above"]).map(drop)
}

fn calls_after_a_timeout_are_counted(attach: Attach) -> Result<()> {
    let profile = check_exact(attach, &interrupted(&["-DRAW_CALL"]), &["timeouts"])?;
    assert!(profile.notes("not seen to return"), "{profile}");
    Ok(())
}

fn a_wrapper_may_jump_out_yield_and_look_back(attach: Attach) -> Result<()> {
    for scenario in ["jump", "yield", "look_back"] {
        let (books, profile) = watch(attach, &wrapped(), &[scenario])?;
        books.check(&without_wrapper(profile))?;
    }
    Ok(())
}

fn a_wrapper_may_be_cancelled(attach: Attach) -> Result<()> {
    let (books, profile) = watch(attach, &wrapped(), &["cancel"])?;
    check_own_sites(&books, &profile)
}

fn a_function_that_restarts_is_one_call(attach: Attach) -> Result<()> {
    let profile = check_exact(attach, &program("restarting.c"), &["work"])?;
    assert!(!profile.notes("not seen to return"), "{profile}");

    let mut target = ready(program("restarting.c").command()?.arg("work"))?;
    let log = Trace::start(attach.apply(heaptrace()?).args(["log", "-p", &target.pid().to_string()]))?;
    Books::after_work(&mut target)?;
    let log = log.stop()?.success()?.stdout;
    assert_eq!((log.matches("+ free").count(), log.matches("!f").count()), (10, 0), "{log}");
    Ok(())
}

#[test]
fn launched_commands_live_and_are_counted() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let libc = private_libc()?;
    let report = directory.path().join("report.json");
    for (program, scenario) in [
        (interrupted(&["-DRAW_CALL"]), "handlers_above"),
        (interrupted(&["-DRAW_CALL"]), "timeouts"),
        (wrapped(), "jump"),
        (wrapped(), "yield"),
        (wrapped(), "cancel"),
    ] {
        let mut command = heaptrace()?;
        command
            .env("LD_LIBRARY_PATH", libc.path())
            .args(["--track-free", "-o"])
            .arg(&report)
            .arg("--")
            .arg(program.build()?)
            .arg(scenario);
        let mut run = ready(&mut command)?;
        let books = Books::after_work(&mut run)?;
        run.finish()?.success()?;
        let profile = Profile::from_json(serde_json::from_slice(&std::fs::read(&report)?)?)?;
        let profile = without_wrapper(profile);
        check_own_sites(&books, &profile).map_err(|error| error.context(format!("{scenario}: {profile}")))?;
    }
    Ok(())
}

#[test]
fn only_a_known_allocator_in_a_session_gets_return_probes() -> Result<()> {
    let with_return_probes = |attach: Attach, args: &[&str]| -> Result<(bool, Vec<String>)> {
        let target = ready(program("restarting.c").command()?.arg("work"))?;
        let profile = Profile::of(attach.trace(&target, &[&["--internal-stats"], args].concat())?.stop()?)?;
        let probes: Vec<String> = serde_json::from_value(profile.json["internal"]["probes"].clone())?;
        let in_session = probes[0].contains("session");
        Ok((in_session, probes.into_iter().filter(|probe| probe.ends_with("with a return probe")).collect()))
    };
    let (in_session, probes) = with_return_probes(Attach::Best, &[])?;
    assert_eq!(!probes.is_empty(), in_session && cfg!(target_arch = "x86_64"));
    assert!(probes.iter().all(|probe| probe.contains("libc.so")), "{probes:?}");
    assert_eq!(with_return_probes(Attach::Tracefs, &[])?.1, [""; 0]);
    let (_, probes) = with_return_probes(Attach::Tracefs, &["--unsafe-probes"])?;
    assert!(probes.iter().any(|probe| probe.contains("restarting")), "{probes:?}");
    Ok(())
}
