//! What a trace gets from arena statistics: the split of resident memory, and a fallback.

use anyhow::Result;
use heaptrace_tests::{Trace, run};
use serde_json::Value;

use super::command::Unprivileged;
use super::{MIB, Target, assert_contains, number, program};

#[test]
fn without_probes_the_statistics_are_shown_and_the_status_is_a_failure() -> Result<()> {
    let nobody = Unprivileged::new()?;
    let mut target = Target::start(&mut nobody.command("target"), &["mix 500 1"])?;
    let (avail, pid) =
        (format!("Avail memory:   {}\n", target.info()?["fordblks"]), target.0.pid().to_string());
    let shown = run(nobody.command("heaptrace").args(["-p", &pid]))?.exited_with(1)?;
    assert_contains(&shown.stdout, &avail);
    assert_contains(&shown.stderr, if cfg!(target_arch = "arm") { "32-bit" } else { "root" });
    assert_contains(&shown.stderr, "No trace was made");

    let scripted = run(nobody.command("heaptrace").args(["-p", &pid, "--format=json"]))?.exited_with(1)?;
    assert_eq!(scripted.stdout, "");
    assert_contains(&scripted.stderr, &avail);

    let roots = Target::new(&[])?;
    let refused =
        run(nobody.command("heaptrace").args(["-p", &roots.0.pid().to_string()]))?.exited_with(1)?;
    assert_contains(&refused.stderr, "no arena statistics either: not allowed");
    Ok(())
}

/// Leaks 10 MB, frees 5 MB into the bins, and maps 5 MB by itself.
fn traced(mut target: Target, arguments: &[&str]) -> Result<String> {
    let trace = Trace::attach(target.0.pid(), arguments)?;
    target.obey(&["fill 50 100000", "fill 100 100000", "free 3 150", "map 5000000"])?;
    let switches =
        |target: &Target| target.wait_for_state("S").and_then(|()| target.status("voluntary_ctxt_switches"));
    let before = switches(&target)?;
    let report = trace.stop()?.success()?.stdout;
    assert_eq!(switches(&target)?, before, "the report must not stop or wake the target");
    Ok(report)
}

#[track_caller]
fn assert_grew(change: &Value, field: &str, expected: u64) {
    let growth = number(&change["end"][field]) - number(&change["start"][field]);
    assert!(growth.abs_diff(expected) < MIB, "{field} grew by {growth}, not {expected}: {change:#}");
}

#[test]
fn host_only_a_profile_splits_the_growth() -> Result<()> {
    let report = traced(Target::new(&["fill 30 100000"])?, &["--track-free", "--format=json"])?;
    let change = &serde_json::from_str::<Value>(&report)?["resident"][0];
    assert!(number(&change["start"]["in_use_bytes"]) > 3_000_000, "{change:#}");
    assert_grew(change, "bytes", 20_000_000);
    assert_grew(change, "in_use_bytes", 10_000_000);
    assert_grew(change, "held_free_bytes", 5_000_000);
    assert_grew(change, "outside_malloc_bytes", 5_000_000);
    assert_eq!(change["listed_live_bytes"], 10_000_000);
    Ok(())
}

#[test]
fn host_only_the_text_says_how_much_the_sites_explain() -> Result<()> {
    let text = traced(Target::new(&["fill 1 100"])?, &["--track-free"])?;
    let share = text
        .split_once("The listed sites hold 9.5 MiB and explain ")
        .and_then(|(_, rest)| rest.split_once('%'));
    assert!(
        share.is_some_and(|(share, _)| share.parse().is_ok_and(|share: f64| (45.0..55.0).contains(&share))),
        "{text}"
    );
    for part in ["Held free by malloc", "not a leak", "grew outside glibc's malloc"] {
        assert_contains(&text, part);
    }
    Ok(())
}

#[test]
fn host_only_another_allocator_gets_the_kernels_figures() -> Result<()> {
    let target =
        Target::start(program().command()?.env("LD_PRELOAD", "libtcmalloc_minimal.so.4"), &["fill 1 100"])?;
    let report = traced(target, &["--track-free", "--format=json"])?;
    let change = &serde_json::from_str::<Value>(&report)?["resident"][0];
    assert!(number(&change["end"]["bytes"]) > number(&change["start"]["bytes"]) + 14_000_000, "{change:#}");
    assert!(
        change["end"]["in_use_bytes"].is_null() && change["end"]["outside_malloc_bytes"].is_null(),
        "{change:#}"
    );
    Ok(())
}
