//! Each process of a command is checked as it exits.

use anyhow::Result;

use super::{Job, leaks_in, suite};

#[test]
fn every_process_of_a_script_is_checked_however_it_ends() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    let script = r#"set -e
        "$0" table
        "$0" litter
        "$0" shared
        "$0" main-ends
        "$0" threads thread-exits &
        "$0" threads thread-execs leak
        "$0" ring fork
        "$0" leak leak killed || wait"#;
    job.trace("--check-leaks -o all.json", &["sh", "-c", script, &suite])?.success()?;
    let profile = job.json("all.json")?;
    assert_eq!(leaks_in(&profile, &suite), [0, 0, 40, 1000, 1000, 1300, 2000, 100_000, 200_000], "{profile}");
    assert!(
        profile["totals"]["unchecked_bytes"] == 0 && !profile["notes"].to_string().contains("for leaks"),
        "{profile}"
    );
    Ok(())
}

#[test]
fn a_command_that_outlasts_the_trace_is_checked_as_it_runs() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    // Signals are passed on to the shell alone, which ignores this one.
    let command = ["sh", "-c", r#"trap "" INT; "$0" table leak line; true"#, &suite];
    let options = ["--check-leaks", "-o", "all.json"];
    let mut trace = heaptrace_tests::Trace::start(&mut super::launch(job.heaptrace()?, &options, &command))?;
    trace.stdout.wait_for("ready")?;
    trace.signal(libc::SIGINT)?;
    trace.stderr.wait_for("The trace is over")?;
    trace.finish()?.success()?;
    assert_eq!(leaks_in(&job.json("all.json")?, &suite), [100_000]);
    Ok(())
}
