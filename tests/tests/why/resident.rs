//! `--resident` has the pages that each function brought in, and that are still there.

use anyhow::Result;
use heaptrace_tests::profile::Profile;

use super::{GROWTH, MIB, assert_line, profile, target, text, watch};

#[test]
fn each_way_to_touch_a_page_is_counted_at_its_function() -> Result<()> {
    let ways = ["in_kernel", "huge_pages", "shared", "files", "unmapped"];
    let mut target = target(&ways)?;
    let before = target.memory("VmRSS")?;
    let profile = Profile::of(watch(&mut target, &["--resident", "--format=json"])?)?;
    for way in ways {
        let (totals, kept) = (profile.totals_through(way), if way == "unmapped" { 0 } else { GROWTH });
        assert!(
            totals.live_bytes.unwrap_or(0).abs_diff(kept) < MIB && totals.bytes.abs_diff(GROWTH) < MIB,
            "{way}: {profile}"
        );
    }
    let grown = target.memory("VmRSS")? - before;
    assert!(
        profile.totals.live_bytes.unwrap_or(0).abs_diff(grown) < 2 * MIB,
        "it grew by {grown}: {profile}"
    );
    assert!(profile.lost_events == 0 && profile.complete_share() > 0.99, "{profile}");
    Ok(())
}

#[test]
fn reading_pages_of_zeros_takes_no_memory() -> Result<()> {
    let profile = profile(&["only_reads"], &["--resident"])?;
    assert!(profile.totals.count > 0 && profile.totals.live_bytes < Some(MIB), "{profile}");
    Ok(())
}

#[test]
fn copies_on_write_are_called_so() -> Result<()> {
    let report = text(&["workers", "copies"], &["--resident", "--tree"])?;
    assert_line(&report, 2, &["copies at grows.c", "in 4 processes", "copy-on-write"]);
    Ok(())
}

#[test]
fn populated_pages_are_not_a_neighbours() -> Result<()> {
    let profile = profile(&["populates", "mapped"], &["--resident"])?;
    assert!(profile.totals.live_bytes.unwrap_or(0).abs_diff(GROWTH) < 8 * MIB, "{profile}");
    Ok(())
}
