//! Allocator calls that are interrupted, left or suspended. The target lives, and no call goes missing.

use anyhow::{Result, ensure};
use heaptrace_tests::counted::{Attach, Counts, private_libc, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Program, Trace, both_ways, heaptrace, in_guest};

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
    return_probes_come_only_on_request,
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

fn watch(attach: Attach, program: &Program, scenario: &[&str]) -> Result<(Counts, Profile)> {
    let libc = private_libc()?;
    let mut target = ready(program.command()?.env("LD_LIBRARY_PATH", libc.path()).args(scenario))?;
    let watched = attach.watch(&mut target, &["--track-free"])?;
    target.finish()?.success()?;
    Ok(watched)
}

fn check_exact(attach: Attach, program: &Program, scenario: &[&str]) -> Result<Profile> {
    let (counts, profile) = watch(attach, program, scenario)?;
    counts.check(&profile)?;
    ensure!(profile.json["processes"][0]["earlier_frees"] == 0, "{profile}");
    Ok(profile)
}

/// The C library allocates for itself too, so only the sites in the counts are compared.
fn check_own_sites(counts: &Counts, profile: &Profile) -> Result<()> {
    let is_own = |name: &String| counts.sites.contains_key(name);
    counts.check_sites(profile.sites.iter().filter(|site| site.functions.first().is_some_and(is_own)))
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

fn a_signal_stack_that_no_symbol_betrays_is_survived(attach: Attach) -> Result<()> {
    check_exact(attach, &interrupted(&["-DRAW_CALL"]), &["handlers_above"])?;
    check_exact(attach, &interrupted(&["-DRAW_CALL"]), &["timer_above", timer_period()]).map(drop)
}

/// A link's return probe goes to every process that has a breakpoint at its address.
fn the_return_probes_of_another_trace_stay_out(attach: Attach) -> Result<()> {
    let libc = private_libc()?;
    let start = |flags| {
        ready(interrupted(flags).command()?.env("LD_LIBRARY_PATH", libc.path()).arg("handlers_above"))
    };
    let (bystander, mut target) = (start(&["-DRAW_CALL"])?, start(&[])?);
    let other = Attach::Best.trace(&bystander, &["--track-free", "--unsafe-probes"])?;
    let (counts, profile) = attach.watch(&mut target, &["--track-free"])?;
    other.stop()?.success()?;
    target.finish()?.success()?;
    counts.check(&profile)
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
        let (counts, profile) = watch(attach, &wrapped(), &[scenario])?;
        counts.check(&without_wrapper(profile))?;
    }
    Ok(())
}

fn a_wrapper_may_be_cancelled(attach: Attach) -> Result<()> {
    let (counts, profile) = watch(attach, &wrapped(), &["cancel"])?;
    check_own_sites(&counts, &profile)
}

fn a_function_that_restarts_is_one_call(attach: Attach) -> Result<()> {
    let profile = check_exact(attach, &program("restarting.c"), &["work"])?;
    assert!(!profile.notes("not seen to return"), "{profile}");

    let mut target = ready(program("restarting.c").command()?.arg("work"))?;
    let log = Trace::start(attach.apply(heaptrace()?).args(["log", "-p", &target.pid().to_string()]))?;
    Counts::after_work(&mut target)?;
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
        let counts = Counts::after_work(&mut run)?;
        run.finish()?.success()?;
        let profile = Profile::from_json(serde_json::from_slice(&std::fs::read(&report)?)?)?;
        let profile = without_wrapper(profile);
        check_own_sites(&counts, &profile)
            .map_err(|error| error.context(format!("{scenario}: {profile}")))?;
    }
    Ok(())
}

/// The probes that have a return probe, and how often one was hit.
fn return_probes(profile: &Profile) -> Result<(Vec<String>, u64)> {
    let internal = &profile.json["internal"];
    let mut probes: Vec<String> = serde_json::from_value(internal["probes"].clone())?;
    probes.retain(|probe| probe.ends_with("with a return probe"));
    Ok((probes, serde_json::from_value(internal["counters"]["hits_return"].clone())?))
}

fn return_probes_come_only_on_request(attach: Attach) -> Result<()> {
    for flags in [&[][..], &["--unsafe-probes"]] {
        let libc = private_libc()?;
        let mut target =
            ready(program("exact_calls.c").command()?.env("LD_LIBRARY_PATH", libc.path()).arg("functions"))?;
        let trace = attach.trace(&target, &[&["--track-free", "--internal-stats"], flags].concat())?;
        // Newer kernels name the kind of each link.
        let kinds = heaptrace_tests::kernel::descriptor_fields(trace.pid(), "link_type:");
        assert!(!flags.is_empty() || !kinds.iter().any(|kind| kind.contains("uretprobe")), "{kinds:?}");
        let counts = Counts::after_work(&mut target)?;
        let profile = Profile::of(trace.stop()?)?;
        counts.check(&profile)?;
        let (probes, hits) = return_probes(&profile)?;
        assert_eq!((probes.is_empty(), hits == 0), (flags.is_empty(), flags.is_empty()), "{probes:?}");
    }
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_function_with_no_proven_exits_gets_a_return_probe_where_that_is_safe() -> Result<()> {
    use heaptrace_tests::kernel::Link;
    let library =
        program("undecodable.c").flags(["-DLIBRARY", "-shared", "-fPIC"]).named("libodd.so").build()?;
    for (attach, flags) in
        [(Attach::Best, &[][..]), (Attach::Best, &["-DSIGNAL_STACK"]), (Attach::Tracefs, &[])]
    {
        let mut target =
            ready(program("undecodable.c").flags(flags).flags([&library]).command()?.arg("work"))?;
        let (counts, profile) = attach.watch(&mut target, &["--track-free", "--internal-stats"])?;
        target.finish()?.success()?;
        let (probes, hits) = return_probes(&profile)?;
        if attach.link() == Link::Multi && flags.is_empty() {
            counts.check(&profile)?;
            assert!(probes.len() == 1 && probes[0].starts_with("je_malloc") && hits == 10, "{probes:?}");
        } else {
            assert!(
                probes.is_empty() && profile.notes("je_malloc") && profile.notes("not traced"),
                "{profile}"
            );
        }
    }
    Ok(())
}
