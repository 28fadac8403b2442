//! Millions of calls: none is lost with the default settings, and a forced loss is counted and shown.

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Finished, Trace, both_ways};

const PROGRAM: &str = "exact_threads.c";

both_ways!(host_only_two_threads_that_only_allocate_lose_nothing);

fn host_only_two_threads_that_only_allocate_lose_nothing(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["flat-out", "1000000"]).map(drop)
}

#[test]
fn host_only_five_million_live_blocks_are_counted() -> Result<()> {
    let profile = Attach::Best.check_exact(PROGRAM, &["hoard", "5000000"])?;
    assert_eq!(profile.totals.live_count, Some(5_000_000));
    Ok(())
}

/// Two threads make over a million pairs of calls while heaptrace is stopped.
fn while_stopped(args: &[&str]) -> Result<(Counts, Finished)> {
    let mut target = start(PROGRAM, &["flat-out", "600000"])?;
    let trace = Trace::attach(target.pid(), args)?;
    trace.suspend()?;
    let counts = Counts::after_work(&mut target)?;
    trace.signal(libc::SIGCONT)?;
    Ok((counts, trace.stop()?.success()?))
}

#[test]
fn host_only_events_seen_and_lost_add_up_to_the_calls() -> Result<()> {
    let (counts, finished) = while_stopped(&["--format", "json"])?;
    let profile = Profile::of(finished)?;
    assert!(profile.lost_events > 0 && profile.totals.count > 0, "{profile}");
    assert_eq!(profile.totals.count + profile.lost_events, counts.totals().count, "{profile}");
    Ok(())
}

#[test]
fn host_only_after_a_loss_the_text_calls_live_figures_uncertain() -> Result<()> {
    let report = while_stopped(&["--track-free"])?.1.stdout;
    assert!(
        report.lines().take(5).any(|line| line.contains("Lost") && line.contains("uncertain")),
        "{report}"
    );
    Ok(())
}

/// The same calls overflow the ring above, so it would overflow here if their frees were sent.
#[test]
fn host_only_frees_of_unsampled_blocks_do_not_reach_the_ring() -> Result<()> {
    for sampling in [["--only-nth", "500"], ["--sample-bytes", "16k"]] {
        let (counts, finished) =
            while_stopped(&[&["--track-free", "--format", "json"], &sampling[..]].concat())?;
        let profile = Profile::of(finished)?;
        assert_eq!(profile.lost_events, 0, "{profile}");
        assert!(
            profile.totals.count.abs_diff(counts.totals().count) < counts.totals().count * 15 / 100,
            "{profile}"
        );
        // Two blocks are live, and each could be a sample that stands for about 500.
        assert!(profile.totals.live_count.is_some_and(|live| live < 1100), "{profile}");
    }
    Ok(())
}
