//! `--check-leaks` tells a leak from a cache.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, heaptrace};

use super::{assert_line, profile, text, watch};

const WAYS: [&str; 2] = ["cached", "lost"];
const LOST: u64 = 64 * 4;

fn unreachable(profile: &Profile, function: &str) -> u64 {
    profile.through(function).filter_map(|site| site.json["unreachable_count"].as_u64()).sum()
}

#[test]
fn each_site_has_what_nothing_points_to() -> Result<()> {
    let profile = profile(&WAYS, &["--track-free", "--check-leaks"])?;
    // A register or a dead part of the stack may still have the last address.
    let lost = unreachable(&profile, "lost");
    assert!((LOST - 2..=LOST).contains(&lost) && unreachable(&profile, "cached") == 0, "{profile}");
    assert!(
        profile.json["totals"]["unreachable_count"] == lost
            && profile.json["totals"]["unreachable_bytes"] == lost * 500,
        "{profile}"
    );
    Ok(())
}

#[test]
fn the_answer_is_the_leak_though_the_cache_is_larger() -> Result<()> {
    assert_line(
        &text(&WAYS, &["--track-free", "--check-leaks"])?,
        2,
        &["is leaked", "100% of that comes from lost at"],
    );
    assert_line(
        &text(&["cached"], &["--track-free", "--check-leaks"])?,
        2,
        &["still points to every block", "cached at"],
    );
    Ok(())
}

#[test]
fn host_only_a_command_is_checked_at_its_exit_and_valgrind_agrees() -> Result<()> {
    let play = |command: &mut Command| {
        let mut process = Process::spawn(command.arg(program("grows.c").build()?).args(WAYS))?;
        process.send("\n")?;
        process.finish()?.exited_with(7)
    };
    let scratch = tempfile::tempdir()?;
    let file = scratch.path().join("leaks.json");
    play(heaptrace()?.args(["--track-free", "--check-leaks", "-o"]).arg(&file).arg("--"))?;
    let profile = Profile::from_json(serde_json::from_slice(&std::fs::read(file)?)?)?;
    let witness = play(&mut Command::new("valgrind"))?.stderr;
    let line = witness.split_once("definitely lost: ").context("valgrind gave no summary")?.1;
    let lost: u64 = line.split(' ').next().unwrap_or_default().replace(',', "").parse()?;
    assert!(
        lost > 0 && profile.json["totals"]["unreachable_bytes"] == lost,
        "valgrind found {lost}: {profile}"
    );
    Ok(())
}

#[test]
fn host_only_another_allocators_blocks_are_not_called_a_cache() -> Result<()> {
    let mut target = ready(program("grows.c").flags(["-l:libjemalloc_pic.a", "-lm"]).command()?.arg("lost"))?;
    let report = watch(&mut target, &["--check-leaks"])?.stdout;
    assert_line(&report, 2, &["lost at", "not checked for leaks", "jemalloc"]);
    Ok(())
}
