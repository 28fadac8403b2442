//! valgrind and LeakSanitizer find the same bytes, with the same suppressions.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::run;

use super::{Job, program, suite};

const WORK: [&str; 3] = ["table", "threads", "apart"];

pub fn number_after(text: &str, label: &str) -> Result<u64> {
    let rest = text.split_once(label).with_context(|| format!("no `{label}` in {text}"))?.1;
    Ok(rest.split(' ').next().unwrap_or_default().replace(',', "").parse()?)
}

/// What heaptrace and LeakSanitizer find with this suppression file.
fn both(suppressions: &str) -> Result<[u64; 2]> {
    let job = Job::new()?;
    job.write("known", suppressions)?;
    let suite = suite()?;
    let unreachable = |source: &str| {
        let options = format!("{source} --check-leaks --suppress known -o all.json");
        job.trace(&options, &[&[&*suite][..], &WORK].concat())?.success()?;
        job.json("all.json")?["totals"]["unreachable_bytes"].as_u64().context("nothing was checked")
    };
    let ours = unreachable("")?;
    assert_eq!(unreachable("--preload")?, ours);
    let options = format!("fast_unwind_on_malloc=0:suppressions={}", job.path("known").display());
    let said = run(program().flags(["-fsanitize=leak"]).command()?.args(WORK).env("LSAN_OPTIONS", options))?;
    Ok([
        ours,
        if said.status.success() { 0 } else { number_after(&said.stderr, "SUMMARY: LeakSanitizer: ")? },
    ])
}

#[test]
fn all_three_agree() -> Result<()> {
    let said = run(Command::new("valgrind").arg("--leak-check=summary").arg(suite()?).args(WORK))?.stderr;
    let lost = number_after(&said, "definitely lost: ")? + number_after(&said, "indirectly lost: ")?;
    assert_eq!((lost, both("")?), (102_300, [102_300; 2]));
    Ok(())
}

#[test]
fn a_suppression_file_means_what_it_does_to_leak_sanitizer() -> Result<()> {
    // The nodes take their names with them, and leave the one that no node points to.
    let file = "# the nodes\r\n leak:calloc \r\nleak:^ake_name\nleak:name*make\nleak:^leak_*_end$\n";
    assert_eq!(both(file)?, [100_050; 2]);
    assert_eq!(both("leak:programs/*_suite.c$\n")?, [0; 2]);
    Ok(())
}
