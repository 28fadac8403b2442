//! Counts and bytes are those that the program counted, for each allocator function and its odd cases.

use anyhow::Result;
use heaptrace_tests::both_ways;
use heaptrace_tests::counted::{Attach, start};

const PROGRAM: &str = "exact_calls.c";

both_ways!(
    every_function_counts_once,
    without_track_free_nothing_is_called_live,
    null_pointers_and_zero_sizes,
    a_failed_call_is_no_block_and_frees_none,
    frees_of_earlier_blocks_are_counted_apart,
    totals_pass_four_gigabytes,
    host_only_one_block_passes_four_gigabytes,
    holes_in_the_heap_are_no_leak,
    a_size_range_keeps_its_ends_and_sees_blocks_leave,
);

fn every_function_counts_once(attach: Attach) -> Result<()> {
    let profile = attach.check_exact(PROGRAM, &["functions"])?;
    assert_eq!(profile.json["tracked_frees"], true);
    assert!(profile.sites.is_sorted_by(|a, b| a.totals.live_bytes >= b.totals.live_bytes), "{profile}");
    Ok(())
}

fn without_track_free_nothing_is_called_live(attach: Attach) -> Result<()> {
    let (counts, profile) = attach.watch(&mut start(PROGRAM, &["functions"])?, &[])?;
    assert_eq!(profile.json["tracked_frees"], false);
    assert!(profile.sites.is_sorted_by(|a, b| a.totals.bytes >= b.totals.bytes), "{profile}");
    counts.with_live(None).check(&profile)
}

fn null_pointers_and_zero_sizes(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["edge-cases"]).map(drop)
}

fn a_failed_call_is_no_block_and_frees_none(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["failures"]).map(drop)
}

fn frees_of_earlier_blocks_are_counted_apart(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["earlier-blocks"]).map(drop)
}

fn totals_pass_four_gigabytes(attach: Attach) -> Result<()> {
    let profile = attach.check_exact(PROGRAM, &["many-gigabytes"])?;
    assert!(profile.totals.live_bytes > Some(4 << 30));
    Ok(())
}

/// A guest has too little memory to promise it.
fn host_only_one_block_passes_four_gigabytes(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["one-vast-block"]).map(drop)
}

fn holes_in_the_heap_are_no_leak(attach: Attach) -> Result<()> {
    let profile = attach.check_exact(PROGRAM, &["holes"])?;
    assert_eq!(profile.sites[0].functions[0], "by_calloc", "{profile}");
    Ok(())
}

fn a_size_range_keeps_its_ends_and_sees_blocks_leave(attach: Attach) -> Result<()> {
    let args = ["--track-free", "--min-size", "100", "--max-size", "200"];
    let (counts, profile) = attach.watch(&mut start(PROGRAM, &["size-range"])?, &args)?;
    counts.check(&profile)
}
