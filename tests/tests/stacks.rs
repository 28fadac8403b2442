//! Whole stacks with no frame pointers, through frames that are hard to walk.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, program, ready, start};
use heaptrace_tests::profile::{Profile, Site};
use heaptrace_tests::{Program, heaptrace, in_guest};

const PROGRAM: &str = "stack_shapes.c";

/// The functions of the program itself, without libc's.
fn own_functions(site: &Site) -> Vec<&str> {
    let own = site
        .frames()
        .iter()
        .filter(|frame| frame["module"].as_str().is_some_and(|path| path.ends_with("/stack_shapes")));
    own.map(|frame| frame["function"].as_str().unwrap_or("?")).collect()
}

/// One call path is one site. A stack may fall short for 1% of the calls, but is never wrong.
#[track_caller]
fn assert_one_path(profile: &Profile, expected: &[&str]) {
    assert!(profile.complete_share() >= 0.99, "{profile}");
    assert_eq!(profile.sites.iter().filter(|site| site.complete).count(), 1, "{profile}");
    for site in &profile.sites {
        let functions = own_functions(site);
        assert!(
            if site.complete { functions == expected } else { expected.starts_with(&functions) },
            "{profile}"
        );
    }
}

fn check_path(scenario: &str, inner: &[&str]) -> Result<()> {
    let profile = Attach::Best.check_exact(PROGRAM, &[scenario, "1000"])?;
    assert_one_path(&profile, &[inner, &["play", "main", "_start"]].concat());
    Ok(())
}

#[test]
fn frames_of_megabytes() -> Result<()> {
    check_path("huge-frames", &["leaf", "large", "vast", "repeat", "huge_frames"])
}

#[test]
fn frames_that_vary_in_size_or_realign_the_stack() -> Result<()> {
    check_path("dynamic-frames", &["leaf", "variable", "realigned", "both", "repeat", "dynamic_frames"])
}

#[test]
fn a_signal_handler_leads_on_to_the_interrupted_code() -> Result<()> {
    check_path("signal", &["leaf", "handler", "interrupted", "repeat", "signals"])
}

#[test]
fn so_does_one_on_a_stack_of_its_own() -> Result<()> {
    check_path("signal-stack", &["leaf", "handler", "interrupted", "repeat", "signals"])
}

#[test]
fn a_burst_in_several_threads_is_one_complete_site() -> Result<()> {
    let profile =
        Attach::Best.check_exact(PROGRAM, &["threads", if in_guest() { "2000" } else { "20000" }])?;
    assert_one_path(&profile, &["leaf", "in_thread", "crew_member"]);
    Ok(())
}

#[test]
fn thousands_of_stacks_stay_apart() -> Result<()> {
    let bits = if in_guest() { 10 } else { 14 };
    let profile = Attach::Best.check_exact(PROGRAM, &["maze", &bits.to_string()])?;
    assert!(profile.complete_share() >= 0.99, "{profile}");
    for site in profile.sites.iter().filter(|site| site.complete) {
        let turns = (0..=bits).map(|bit| if site.min_size >> bit & 1 == 1 { "one" } else { "zero" });
        assert!(site.totals.count == 1 && site.functions[1..=bits + 1].iter().eq(turns), "{site}");
    }
    Ok(())
}

fn descend(levels: usize, args: &[&str]) -> Result<Profile> {
    let (counts, profile) = Attach::Best.watch(&mut start(PROGRAM, &["deep", &levels.to_string()])?, args)?;
    counts.with_live(None).check(&profile)?;
    Ok(profile)
}

#[track_caller]
fn assert_cut_at(profile: &Profile, depth: usize) {
    let [site] = &profile.sites[..] else { panic!("{profile}") };
    assert!(site.functions.len() == depth && !site.complete && site.json["incomplete"] == "depth", "{site}");
}

#[test]
fn a_stack_is_cut_at_64_frames_unless_more_are_asked_for() -> Result<()> {
    assert_cut_at(&descend(100, &[])?, 64);
    assert_cut_at(&descend(100, &["--stack-depth", "1"])?, 1);
    let expected = [&["leaf"], &["descend"; 100][..], &["deep", "play", "main", "_start"]].concat();
    assert_one_path(&descend(100, &["--stack-depth", "128"])?, &expected);
    Ok(())
}

#[test]
fn a_stack_that_just_fits_is_complete() -> Result<()> {
    let depth = descend(5, &[])?.sites[0].functions.len();
    let fitting = descend(5, &["--stack-depth", &depth.to_string()])?;
    assert_eq!(fitting.complete_share(), 1.0, "{fitting}");
    assert_cut_at(&descend(5, &["--stack-depth", &(depth - 1).to_string()])?, depth - 1);
    Ok(())
}

#[test]
fn a_walk_by_frame_pointers_is_never_called_complete() -> Result<()> {
    let flags = ["-fno-omit-frame-pointer", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-g0"];
    let mut target = ready(program(PROGRAM).flags(flags).command()?.args(["deep", "3"]))?;
    let (counts, profile) = Attach::Best.watch(&mut target, &["--track-free"])?;
    counts.check(&profile)?;
    assert_eq!(profile.complete_share(), 0.0, "{profile}");
    assert_eq!(profile.sites[0].json["incomplete"], "frame_pointers", "{profile}");
    assert!(
        own_functions(&profile.sites[0]).starts_with(&["leaf", "descend", "descend", "descend", "deep"]),
        "{profile}"
    );
    Ok(())
}

/// Runs a scenario as heaptrace's command, which ends as soon as it has done its work.
fn launch(program: &Path, scenario: &[&str]) -> Result<Profile> {
    let directory = tempfile::tempdir()?;
    let report = directory.path().join("profile.json");
    let mut command = heaptrace()?;
    command.args(["--format", "json", "-o"]).arg(&report).arg("--").arg(program).args(scenario);
    let mut process = ready(&mut command)?;
    process.send("")?;
    process.finish()?.success()?;
    Profile::from_json(serde_json::from_slice(&std::fs::read(report)?)?)
}

/// All `count` calls of `leaf` are one complete site, under these functions in this order.
#[track_caller]
fn assert_all_whole(profile: &Profile, count: u64, callers: &[&str]) {
    let site = profile.sites.iter().find(|site| site.functions.first().is_some_and(|name| name == "leaf"));
    let Some(site) = site.filter(|site| site.complete && site.totals.count == count) else {
        panic!("{profile}")
    };
    let mut functions = site.functions.iter();
    assert!(callers.iter().all(|caller| functions.any(|name| name == caller)), "{profile}");
}

#[test]
fn full_frames_up_to_4_mib_are_whole_from_the_first_call() -> Result<()> {
    let callers = ["burst", "of_text", "of_addresses", "of_zeros", "used_frames"];
    for scenario in [["used-frames", "1000"], ["used-frames-thread", "1000"]] {
        assert_all_whole(&Attach::Best.check_exact(PROGRAM, &scenario)?, 1000, &callers);
        assert_all_whole(&launch(&program(PROGRAM).build()?, &scenario)?, 1000, &callers);
    }
    Ok(())
}

#[test]
fn a_coroutine_is_complete_at_its_first_frame() -> Result<()> {
    let scenario = ["coroutine", "100"];
    assert_all_whole(&Attach::Best.check_exact(PROGRAM, &scenario)?, 100, &["burst"]);
    let profile = launch(&program(PROGRAM).flags(["-static"]).build()?, &scenario)?;
    assert_all_whole(&profile, 100, &["burst"]);
    let root = profile.through("leaf").next().and_then(|site| site.functions.last());
    assert!(root.is_some_and(|name| name.replace('_', "") == "startcontext"), "{profile}");
    Ok(())
}

/// The collector is stopped, so no rule is learned and every call sends its stack.
#[test]
fn a_burst_keeps_its_stacks_while_heaptrace_cannot_run() -> Result<()> {
    let mut target = start(PROGRAM, &["unforeseen", "500"])?;
    let trace = Attach::Best.trace(&target, &[])?;
    trace.suspend()?;
    Counts::after_work(&mut target)?;
    trace.signal(libc::SIGCONT)?;
    assert_all_whole(&Profile::of(trace.stop()?)?, 500, &["burst", "of_some_addresses"]);
    Ok(())
}

#[test]
fn a_new_path_under_a_large_frame_that_the_probes_know_is_whole() -> Result<()> {
    let (_, profile) = Attach::Best.watch(&mut start(PROGRAM, &["under-known-frame", "50"])?, &[])?;
    assert!(
        profile.complete_share() == 1.0 && profile.totals_through("of_much_text").count == 101,
        "{profile}"
    );
    Ok(())
}

#[test]
fn code_that_was_moved_keeps_its_names_and_tables() -> Result<()> {
    let in_program = program("copied_code.c").build()?;
    // As on aarch64, the code comes first, and a gap lies between it and the data.
    let layout = "-Wl,-z,noseparate-code,-z,max-page-size=65536";
    let library =
        program("copied_code.c").flags(["-shared", "-fPIC", layout]).named("libcopied.so").build()?;
    // With no source of its own, this program takes `main` from the library.
    let in_library = Program::c(&library).named("copied_library").build()?;
    let callers = ["work", "play", "main", "_start"];
    for way in ["remap", "refill", "memfd"] {
        for (path, early) in [(&in_program, "1"), (&in_program, "0"), (&in_library, "1"), (&in_library, "0")]
        {
            let mut target = ready(Command::new(path).args([way, early]))?;
            assert_all_whole(&Attach::Best.watch(&mut target, &[])?.1, 200, &callers);
        }
        assert_all_whole(&launch(&in_program, &[way])?, 200, &callers);
    }
    Ok(())
}

#[test]
fn generated_code_in_the_place_of_a_function_does_not_get_its_name() -> Result<()> {
    let attached = |early| Attach::Best.check_exact("copied_code.c", &["generated", early]);
    for profile in
        [attached("1")?, attached("0")?, launch(&program("copied_code.c").build()?, &["generated"])?]
    {
        let site = &profile.sites[0];
        assert!(site.functions[0] == "leaf" && site.functions[1] != "unused" && !site.complete, "{profile}");
    }
    Ok(())
}
