//! Sampled figures are close to the truth, and say how close. Each site here expects at least 1,600
//! samples, so a correct sampler misses the 15% less than once in ten thousand runs.

use anyhow::Result;
use heaptrace_tests::Trace;
use heaptrace_tests::counted::{Attach, Counts, start};

fn check(scenario: &str, rounds: &str, sampling: [&str; 2]) -> Result<()> {
    let mut target = start("sampled.c", &[scenario, rounds])?;
    let (counts, profile) = Attach::Best.watch(&mut target, &["--track-free", sampling[0], sampling[1]])?;
    counts.check_estimates(&profile)?;
    let samples: u64 = profile.sites.iter().flat_map(|site| site.json["estimate"]["samples"].as_u64()).sum();
    assert!(samples > 1000 && samples < counts.totals().count / 3, "{samples} samples\n{profile}");
    Ok(())
}

#[test]
fn every_nth_call_of_a_periodic_program() -> Result<()> {
    check("periodic", "32000", ["--only-nth", "20"])
}

#[test]
fn bytes_of_a_periodic_program() -> Result<()> {
    check("periodic", "32000", ["--sample-bytes", "4k"])
}

#[test]
fn host_only_every_nth_call_of_mixed_sizes() -> Result<()> {
    check("mixed", "150000", ["--only-nth", "4"])
}

#[test]
fn host_only_bytes_of_mixed_sizes() -> Result<()> {
    check("mixed", "200000", ["--sample-bytes", "8k"])
}

#[test]
fn one_in_one_is_exact() -> Result<()> {
    let mut target = start("exact_calls.c", &["functions"])?;
    let (counts, profile) = Attach::Best.watch(&mut target, &["--track-free", "--only-nth", "1"])?;
    counts.check(&profile)
}

#[test]
fn the_text_marks_estimates() -> Result<()> {
    let mut target = start("sampled.c", &["periodic", "1000"])?;
    let trace = Trace::attach(target.pid(), &["--track-free", "--sample-bytes", "4k"])?;
    Counts::after_work(&mut target)?;
    let report = trace.stop()?.success()?.stdout;
    let headline = report.lines().next().unwrap_or_default();
    assert!(headline.contains('~') && headline.contains('±') && report.contains("estimates"), "{report}");
    Ok(())
}
