//! `--suppress`.

use anyhow::Result;

use super::{Job, assert_has, suite};

#[test]
fn suppressed_stacks_are_left_out_and_counted_in_every_format() -> Result<()> {
    let job = Job::new()?;
    job.write("known", b"\xef\xbb\xbf# M\xfcller's cache\r\n\r\n  leak:^set_up$ \t\r\nleak:never")?;
    job.write("more", "leak:^leak$\n")?;
    job.trace("--check-leaks -o all.json", &[&suite()?, "table", "leak"])?.success()?;
    for format in ["text", "json", "html", "folded", "svg", "pprof"] {
        let report = job.run(&format!("report all.json --suppress known --format {format}"))?.success()?;
        assert_has(
            &(report.stdout.clone() + &report.stderr),
            &["Suppressed: 1 stack with 1.0 MiB live, by 1 of 2"],
        );
        assert!(format == "json" || !report.stdout.contains("set_up"), "{}", report.stdout);
    }

    job.run("report all.json --suppress known -o less.json")?.success()?;
    let less = job.json("less.json")?;
    assert!(
        less["totals"]["live_bytes"] == 100_000 && less["sites"].as_array().map(Vec::len) == Some(1),
        "{less}"
    );
    let gone = &less["suppressed"];
    assert!(gone["live_bytes"] == 1 << 20 && gone["patterns"][1]["stacks"] == 0, "{gone}");
    let none = job.run("report less.json --suppress more --max-leaked 0")?.success()?;
    assert_has(&none.stdout, &["Nothing is left beside the suppressed"]);
    assert_has(&none.stderr, &["Within budget: 0 B leaked", "97.7 KiB of leaks"]);

    job.run("report all.json --filter set_up -o part.json")?.success()?;
    let part = job.run("report part.json --suppress known --suppress more --max-leaked 0")?.exited_with(3)?;
    assert_has(&part.stderr, &["saved without some of its sites"]);
    Ok(())
}

#[test]
fn a_bad_file_is_refused_before_the_command_runs() -> Result<()> {
    let job = Job::new()?;
    job.write("other", "leak:a\nrace:b\n")?;
    job.write("joined", "leak:a\n\u{feff}leak:b\n")?;
    for (file, said) in [
        ("other", "line 2"),
        ("joined", "line 2"),
        ("absent", "No such file"),
        (".", "directory"),
        ("/dev/zero", "over"),
    ] {
        let refused = job.trace(&format!("--suppress {file}"), &["touch", "ran"])?.exited_with(2)?;
        assert_has(&refused.stderr, &[file, said]);
    }
    assert!(!job.path("ran").exists());
    Ok(())
}
