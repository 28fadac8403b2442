//! `--growth` shows the stacks that grow the address space. The kernel's `VmData` vouches for the total.

use anyhow::Result;
use heaptrace_tests::Trace;
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, start};
use heaptrace_tests::profile::Profile;

const PROGRAM: &str = "growth.c";

fn watch(scenario: &str) -> Result<(Counts, Profile)> {
    let (mut target, mut bystander) = (start(PROGRAM, &[scenario])?, start(PROGRAM, &["mmap"])?);
    let trace = Attach::Best.trace(&target, &["--growth"])?;
    assert_eq!(patched_libc_offsets(target.pid())?, [0; 0]);
    let before = target.memory("VmData")?;
    let counts = Counts::after_work(&mut target)?;
    Counts::after_work(&mut bystander)?;
    let grown = target.memory("VmData")? - before;
    let profile = Profile::of(trace.stop()?)?;
    assert!(grown > 0 && profile.totals.live_bytes == Some(grown), "it grew by {grown}: {profile}");
    assert!(!profile.notes("shrank"), "{profile}");
    assert!(profile.lost_events == 0 && profile.complete_share() == 1.0, "{profile}");
    Ok((counts, profile))
}

fn check_sites(scenario: &str) -> Result<()> {
    let (counts, profile) = watch(scenario)?;
    for (name, entry) in &counts.sites {
        let (counted, traced) = (entry.totals, profile.totals_through(name));
        assert_eq!(
            (traced.count, traced.bytes, traced.live_bytes),
            (counted.count, counted.bytes, counted.live_bytes),
            "{profile}"
        );
    }
    assert_eq!(profile.totals.bytes, counts.totals().bytes, "{profile}");
    Ok(())
}

#[test]
fn the_break_moves_both_ways() -> Result<()> {
    check_sites("brk")
}

#[test]
fn mappings_take_whole_pages() -> Result<()> {
    check_sites("mmap")
}

#[test]
fn a_mapping_is_unmapped_in_part() -> Result<()> {
    check_sites("partial")
}

#[test]
fn failed_calls_reservations_and_files_are_no_growth() -> Result<()> {
    check_sites("no-growth")
}

#[test]
fn memory_that_is_mapped_over_or_reopened_is_no_growth() -> Result<()> {
    check_sites("reused")
}

#[test]
fn older_mappings_that_are_given_back_are_noted() -> Result<()> {
    let mut target = start(PROGRAM, &["turnover"])?;
    let trace = Attach::Best.trace(&target, &["--growth"])?;
    Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.totals.live_bytes == Some(1 << 20) && profile.notes("shrank by 1.0 MiB"), "{profile}");
    Ok(())
}

#[test]
fn mremap_grows_shrinks_and_moves() -> Result<()> {
    let (_, profile) = watch("mremap")?;
    assert!(profile.sites[0].frame("by_mremap").is_some(), "{profile}");
    Ok(())
}

fn check_arena(scenario: &str, call: &str) -> Result<()> {
    let (_, profile) = watch(scenario)?;
    assert_eq!(profile.totals_through("through_malloc").live_bytes, profile.totals.live_bytes, "{profile}");
    assert!(profile.sites[0].functions[0].contains(call), "{profile}");

    let mut target = start(PROGRAM, &[scenario])?;
    let trace = Trace::attach(target.pid(), &["--growth"])?;
    Counts::after_work(&mut target)?;
    let report = trace.stop()?.success()?.stdout;
    assert!(report.contains("100% of it comes from through_malloc at growth.c"), "{report}");
    Ok(())
}

#[test]
fn malloc_grows_the_main_arena_by_brk() -> Result<()> {
    check_arena("main-arena", "brk")
}

#[test]
fn malloc_grows_the_arena_of_a_thread_by_mprotect() -> Result<()> {
    check_arena("thread-arena", "mprotect")
}

#[test]
fn an_allocator_trace_names_the_growth_that_it_cannot_explain() -> Result<()> {
    let mut target = start(PROGRAM, &["touched"])?;
    let trace = Trace::attach(target.pid(), &["--track-free"])?;
    Counts::after_work(&mut target)?;
    let report = trace.stop()?.success()?.stdout;
    // The kernel may drop or add some pages of files meanwhile.
    let stated = |mib| report.contains(&format!("explain 0% of the growth of {mib}."));
    assert!((stated(63) || stated(64)) && report.contains("--growth"), "{report}");
    Ok(())
}
