//! An allocator's trace leads with what explains resident memory, and takes a service as one target.

use anyhow::Result;
use heaptrace_tests::counted::program;
use heaptrace_tests::{Trace, heaptrace};

use super::{GROWTH, MIB, assert_line, is_near, profile, text};

#[test]
fn untouched_memory_is_not_blamed() -> Result<()> {
    let report = text(&["in_use", "reserve"], &["--track-free"])?;
    assert_line(
        &report,
        2,
        &["Most of what is resident, 64.0 MiB, comes from in_use at", "of its 500.0 MiB is resident"],
    );
    let profile = profile(&["in_use", "reserve"], &["--track-free"])?;
    let resident = |function| profile.through(function).find_map(|site| site.json["resident_bytes"].as_u64());
    assert!(is_near(resident("in_use"), GROWTH) && resident("reserve") <= Some(2 * MIB), "{profile}");
    Ok(())
}

#[test]
fn growth_that_the_sites_do_not_explain_comes_first() -> Result<()> {
    for (way, cause) in
        [("held_free", "freed memory"), ("shared", "shared memory"), ("lazy_free", "MADV_FREE")]
    {
        assert_line(&text(&[way, "cached"], &["--track-free"])?, 2, &["Resident memory grew by", cause]);
    }
    Ok(())
}

#[test]
fn the_explanation_comes_from_all_sites() -> Result<()> {
    let report = text(&["in_use", "doubling"], &["--track-free", "--max-entries=1"])?;
    assert!(report.contains("listed or not, hold 128.0 MiB and explain 9"), "{report}");
    Ok(())
}

#[test]
fn a_vector_that_doubles_still_grows() -> Result<()> {
    assert_line(&text(&["doubling"], &["--track-free"])?, 2, &["still growing by doubling"]);
    Ok(())
}

#[test]
fn a_commands_own_files_are_no_growth() -> Result<()> {
    let mut trace = Trace::start(
        heaptrace()?
            .args(["--track-free", "--duration=3", "--"])
            .arg(program("grows.c").build()?)
            .arg("cached"),
    )?;
    trace.stdout.wait_for("ready")?;
    trace.send("")?;
    trace.stdout.wait_for("Tracing cost")?;
    let report = trace.finish()?.stdout;
    assert!(report.contains("The listed sites hold") && !report.contains("grew outside"), "{report}");
    Ok(())
}

#[test]
fn growth_counts_shared_memory() -> Result<()> {
    let ways = ["shared", "system_v", "dev_zero"];
    let profile = profile(&ways, &["--growth"])?;
    for way in ways {
        assert_eq!(profile.totals_through(way).live_bytes, Some(GROWTH), "{way}: {profile}");
    }
    Ok(())
}

#[test]
fn running_children_are_taken_or_counted() -> Result<()> {
    assert_line(
        &text(&["workers", "in_use"], &["--track-free", "--follow-forks"])?,
        2,
        &["4 running children are left out"],
    );
    let report = text(&["workers", "in_use", "large"], &["--track-free", "--tree"])?;
    assert_line(&report, 2, &["100% of it comes from in_use at", "in 4 processes"]);
    assert!(report.contains("by pid: 16.0 MiB in") && !report.contains("#2"), "{report}");
    let total = report.lines().find(|line| line.starts_with("  Total")).unwrap_or_default();
    assert!(total.contains(" 65.") && total.contains("+64."), "{report}");
    Ok(())
}

#[test]
fn processes_that_are_summed_keep_their_callers() -> Result<()> {
    let report = text(&["forks"], &["--track-free", "--follow-forks"])?;
    assert_line(&report, 2, &["100% of it comes from lost at", "in over 1,000 processes"]);
    assert!(report.contains("live in 4,352 blocks, 100%") && !report.contains("incomplete"), "{report}");
    Ok(())
}
