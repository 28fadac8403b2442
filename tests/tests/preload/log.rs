//! The log of calls, from heaptrace and from the library alone.

use std::collections::BTreeMap;

use anyhow::Result;
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, Program, in_guest, run};

use super::PROGRAM;

/// As a script for log-malloc2 would run it.
fn alone(user: &User, program: Program, scenario: &str, redirection: &str) -> Result<Process> {
    let script = format!(r#"LD_PRELOAD=$LIBRARY exec "$0" {scenario} 1022{redirection}"#);
    let library = run(user.heaptrace().arg("library"))?.success()?.stdout;
    let path = user.install(&program)?;
    ready(user.command("bash").args(["-c", &script]).arg(path).env("LIBRARY", library.trim()))
}

fn finish(mut process: Process) -> Result<Counts> {
    let counts = Counts::after_work(&mut process)?;
    process.finish()?.success().map(|_| counts)
}

fn read(user: &User, log: &str) -> Result<Profile> {
    Profile::of(run(user.heaptrace().args(["report", "--format=json", log]))?)
}

/// The records with no addresses and no `statm`.
fn records(user: &User, log: &str) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(user.path(log))?;
    let calls = text.lines().filter(|line| line.starts_with("+ ") && !line.starts_with("+ FINI"));
    let plain = |line: &str| {
        let words = line.split(" #").next().unwrap_or_default().split(' ');
        words
            .filter(|word| !word.starts_with("0x"))
            .map(|word| word.split(':').next().unwrap_or(word))
            .collect::<Vec<_>>()
            .join(" ")
    };
    Ok(calls.map(plain).collect())
}

#[test]
fn both_logs_have_the_programs_own_figures_and_the_same_records() -> Result<()> {
    for scenario in ["functions", "edge-cases", "failures"].into_iter().take(if in_guest() { 1 } else { 3 }) {
        let user = User::nobody()?;
        let counts = finish(alone(&user, program("exact_calls.c"), scenario, ">alone.log")?)?;
        finish(ready(user.heaptrace().args([
            "log",
            "--preload",
            "-o",
            "traced.log",
            "--",
            "./exact_calls",
            scenario,
        ]))?)?;
        counts.check(&read(&user, "traced.log")?)?;
        assert_eq!(read(&user, "alone.log")?.totals, counts.totals());
        assert_eq!(records(&user, "alone.log")?, records(&user, "traced.log")?);
    }
    Ok(())
}

#[test]
fn threads_and_children_keep_their_records_apart() -> Result<()> {
    let user = User::nobody()?;
    finish(alone(&user, program(PROGRAM), "forks 5", ">log")?)?;
    let (profile, mut by_size) = (read(&user, "log")?, BTreeMap::<u64, Vec<u32>>::new());
    for site in &profile.sites {
        by_size
            .entry(site.max_size)
            .or_default()
            .extend((0..site.totals.live_count.unwrap_or(0)).map(|_| site.pid));
    }
    by_size.values_mut().for_each(|pids| pids.sort_unstable());
    assert!(by_size[&64].is_empty() && by_size[&1000] == [by_size[&1000][0]; 40], "{profile}");
    assert!(by_size[&4321].len() == 10 && by_size[&4321].is_sorted_by(|a, b| a < b), "{profile}");
    Ok(())
}

#[test]
fn a_closed_pipe_or_a_reused_descriptor_only_ends_the_log() -> Result<()> {
    let user = User::nobody()?;
    finish(alone(&user, program(PROGRAM), "work 1000", "> >(true)")?)?;
    finish(alone(&user, program(PROGRAM), "reuses-1022", ">log")?)?;
    assert_eq!((std::fs::read(user.path("own"))?.len(), read(&user, "log")?.totals.count), (0, 101));
    Ok(())
}

#[test]
fn host_only_other_allocators_and_vfork_keep_the_totals_true() -> Result<()> {
    let with = |flags: &[&str]| (program("allocators.c").flags(["-DOPERATORS"]).flags(flags), "everything");
    for (program, scenario) in [
        with(&["-DTCMALLOC", "-l:libtcmalloc_minimal.so.4"]),
        with(&["-DMIMALLOC", "-lmimalloc", "-lstdc++"]),
        (program(PROGRAM), "vfork"),
    ] {
        let user = User::nobody()?;
        let mut process = alone(&user, program, scenario, ">log")?;
        let before = read(&user, "log").map_or(0, |profile| profile.totals.live_bytes.unwrap_or(0));
        let counts = Counts::after_work(&mut process)?;
        assert_eq!(
            read(&user, "log")?.totals.live_bytes.map(|live| live - before),
            counts.totals().live_bytes
        );
        assert!(!std::fs::read_to_string(user.path("log"))?.contains(" !f"));
    }
    Ok(())
}
