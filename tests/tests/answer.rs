//! A report's first lines never say that nothing happened while memory grew, or while calls were missed.

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Counts, start};
use heaptrace_tests::{Trace, heaptrace, run};

const GREW: &str = " memory grew by 16.";

/// The saved profile of a scenario of `unseen_growth.c`, or of its wait for the start.
fn profile(scenario: &str, works: bool) -> Result<tempfile::NamedTempFile> {
    let mut target = start("unseen_growth.c", &[scenario])?;
    let trace = Trace::attach(target.pid(), &["--track-free", "--format=json"])?;
    if works {
        Counts::after_work(&mut target)?;
    }
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, trace.stop()?.success()?.stdout)?;
    Ok(file)
}

fn report(profile: &tempfile::NamedTempFile, format: &str) -> Result<heaptrace_tests::Finished> {
    run(heaptrace()?.arg("report").arg(profile.path()).args(["--format", format]))?.success()
}

fn answer(profile: &tempfile::NamedTempFile) -> Result<String> {
    Ok(report(profile, "text")?.stdout.lines().nth(1).context("the report has no answer")?.into())
}

#[test]
fn growth_that_no_site_explains_is_in_the_answer() -> Result<()> {
    for (scenario, start) in [
        ("silent", "No allocation was seen, but "),
        ("freed", "No block that the trace saw is still live, but "),
        ("kept", "Resident memory grew by "),
    ] {
        let profile = profile(scenario, true)?;
        let answer = answer(&profile)?;
        assert!(
            answer.starts_with(start) && answer.contains(GREW) && answer.contains("--growth"),
            "{answer}"
        );
        assert!(report(&profile, "html")?.stdout.contains(GREW), "{scenario}");
        for format in ["svg", "folded"] {
            assert!(report(&profile, format)?.stderr.contains(GREW), "{scenario} as {format}");
        }
    }
    Ok(())
}

#[test]
fn only_a_process_with_no_growth_and_no_note_is_called_idle() -> Result<()> {
    let file = profile("silent", false)?;
    let quiet = answer(&file)?;
    assert!(quiet.contains("idle"), "{quiet}");

    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&file)?)?;
    for (field, value, expected) in [
        ("notes", serde_json::json!(["Two probes are missing."]), "Note: Two probes are missing."),
        ("resident", serde_json::json!([]), "--growth"),
    ] {
        let mut doubtful = saved.clone();
        doubtful[field] = value;
        std::fs::write(&file, doubtful.to_string())?;
        let answer = answer(&file)?;
        assert!(answer.contains(expected) && !answer.contains("idle"), "{answer}");
    }
    Ok(())
}
