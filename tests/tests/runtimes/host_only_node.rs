use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::{program_source, run, runtime};
use serde_json::Value;

use crate::{GATE, answer, check, fills, unless_late, watch};

fn node(flags: &[&str], scenario: &str, rounds: u32) -> Command {
    let mut command = runtime("node");
    command
        .arg("--expose-gc")
        .args(flags)
        .arg(program_source("leaks.js"))
        .args([scenario, &rounds.to_string()]);
    command
}

fn is_shown(frame: &Value) -> bool {
    frame["module"] == "[javascript]"
}

/// Any other release is held to what heaptrace promises for an unknown one.
fn if_known(test: impl FnOnce() -> Result<()>) -> Result<()> {
    let version = run(runtime("node").arg("--version"))?.success()?.stdout;
    if ["v20.", "v22.", "v24.", "v26."].iter().any(|known| version.starts_with(known)) {
        test()
    } else {
        by_its_map()
    }
}

fn by_its_map() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = node(&["--perf-basic-prof", "--interpreted-frames-native-stack"], "replies", 200);
    let (_, profile) = watch(command.current_dir(&directory), &["--min-size", "70001"])?;
    let site = &profile.sites[0];
    std::fs::remove_file(format!("/tmp/perf-{}.map", site.pid))?;
    ensure!(
        site.functions.iter().any(|name| name.contains("cacheReply")) && !site.frames().iter().any(is_shown),
        "{site}"
    );
    ensure!(profile.json["notes"].to_string().contains("start it with --perf-basic-prof"), "{profile}");
    Ok(())
}

fn named(flags: &[&str], scenario: &str, rounds: u32, args: &[&str]) -> Result<()> {
    unless_late(|| {
        check(&watch(&mut node(flags, scenario, rounds), args)?, |site| site.max_size > 5000, is_shown)
    })
}

#[test]
fn a_program_with_no_flags() -> Result<()> {
    if_known(|| named(&[], "leaks", 40_000, &[]))
}

#[test]
fn so_it_is_through_a_gate() -> Result<()> {
    if_known(|| named(&[], "leaks", 40_000, &GATE))
}

#[test]
fn each_tier_by_itself() -> Result<()> {
    let tiers =
        [&["--jitless"][..], &["--always-sparkplug", "--no-opt"], &["--max-optimized-bytecode-size=0"]];
    if_known(|| tiers.into_iter().try_for_each(|flags| named(flags, "leaks", 4000, &[])))
}

#[test]
fn code_at_the_address_of_collected_code_has_its_own_name() -> Result<()> {
    if_known(|| named(&["--always-sparkplug"], "plugins", 10, &[]).and(named(&[], "plugins", 15, &[])))
}

#[test]
fn code_that_is_thrown_away_keeps_its_lines() -> Result<()> {
    if_known(|| named(&["--allow-natives-syntax"], "deoptimized", 1000, &[]))
}

#[test]
fn the_answer_has_the_line_and_its_call() -> Result<()> {
    if_known(|| {
        for args in [&[][..], &["--fast"]] {
            let (answer, line) = answer(&mut node(&[], "replies", 4000), args, 70_001)?;
            ensure!(answer.contains(&format!("{line}, calling alloc in node:buffer")), "{line}: {answer}");
        }
        Ok(())
    })
}

#[test]
fn growth_of_v8s_heap_is_named() -> Result<()> {
    if_known(|| fills(|| Ok(node(&[], "objects", 100_000)), "V8's heap", "heap snapshot"))
}
