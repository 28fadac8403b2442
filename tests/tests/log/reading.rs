//! `heaptrace report` on a log.

use std::collections::BTreeMap;

use super::*;

/// The live blocks and bytes, by the two innermost functions.
fn leaks(profile: &Value) -> BTreeMap<String, [u64; 2]> {
    let mut leaks = BTreeMap::<_, [u64; 2]>::new();
    for site in profile["sites"].as_array().into_iter().flatten().filter(|site| site["live_count"] != 0) {
        let frames =
            site["frames"].as_array().into_iter().flatten().filter(|frame| frame["inlined"] == false);
        let names: Vec<_> = frames.take(2).map(|frame| frame["function"].as_str().unwrap_or("?")).collect();
        let sums = leaks.entry(names.join(" < ")).or_default();
        sums[0] += site["live_count"].as_u64().unwrap();
        sums[1] += site["live_bytes"].as_u64().unwrap();
    }
    leaks
}

#[test]
fn a_log_has_the_leaks_of_a_trace() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let saved = scratch.path().join("heap.json");
    for mode in [&[][..], &["threads"], &["family"]] {
        let mut command = heaptrace()?;
        run(command
            .args(["--track-free", "-o"])
            .arg(&saved)
            .arg("--")
            .arg(known_calls().build()?)
            .args(mode))?;
        let traced: Value = serde_json::from_slice(&fs::read(&saved)?)?;
        assert!(!leaks(&traced).is_empty());
        // The threads' many lines would make JSON slow.
        for format in ["text", "json"].into_iter().take(if mode == ["threads"] { 1 } else { 2 }) {
            let (log, done) = log_of(&["--format", format], mode)?;
            done.exited_with(if mode.is_empty() { 0 } else { 3 })?;
            let read = report(&log)?;
            assert_eq!(read["totals"], traced["totals"], "{mode:?} as {format}");
            assert_eq!(read["notes"], serde_json::json!([]), "{mode:?} as {format}");
            // A burst at the start may cost either of them a stack.
            if read["lost"]["stacks"] == 0 && traced["lost"]["stacks"] == 0 {
                assert_eq!(leaks(&read), leaks(&traced), "{mode:?} as {format}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_damaged_log_still_reads_and_says_what_it_skipped() -> Result<()> {
    let (log, _) = log_of(&[], &[])?;
    let whole = leaks(&report(&log)?);
    assert_eq!(whole["leak < sequence"], [3, 3 * 777]);
    assert_eq!(leaks(&report(format!("\u{feff}{}", log.replace('\n', "\r\n")))?), whole);

    assert_eq!(leaks(&report(log.replace('\n', "\r"))?), whole);

    let mixed = log.replace("+ free", "working [1:2] + 3\n50%...+ free");
    let read = report(format!("{{\"level\": \"info\"}}\n{mixed}"))?;
    assert_eq!(leaks(&read), whole);
    assert_has(&read["notes"].to_string(), "on 11 lines; the first is line 1");
    assert_eq!(leaks(&report("chatter\n".repeat(10_000) + &log)?), whole);

    let read = report(&log[..log.rfind("+ malloc 777").context("no leak")? + 20])?;
    assert_eq!(leaks(&read)["leak < sequence"], [2, 2 * 777]);
    assert_has(&read["notes"].to_string(), "cut off in its last line");
    assert_has(&read["notes"].to_string(), "no FINI record");
    let read = report(log.replace("+ free -120", "+ fr"))?;
    assert_has(&read["notes"].to_string(), "do not add up");
    Ok(())
}

#[test]
fn a_record_with_no_stack_is_not_called_cut() -> Result<()> {
    for format in ["text", "json"] {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, log_of(&["--stack-depth", "0", "--format", format], &[])?.0)?;
        let text = run(heaptrace()?.arg("report").arg(file.path()))?.success()?.stdout;
        assert_has(&text, "[incomplete stack: none was recorded]");
        assert!(!text.contains("cut at") && !text.contains("unwound"), "{text}");
    }
    Ok(())
}

#[test]
fn a_log_in_the_style_of_log_malloc2_reads() -> Result<()> {
    let sample = heaptrace_tests::workspace().join(Path::new("tests/samples/log-malloc2.log"));
    let read = report(fs::read(sample)?)?;
    let expected =
        [("", [1, 48]), ("?", [1, 96]), ("grow < main", [1, 900]), ("Cache::add(int) < main", [2, 600])];
    assert_eq!(leaks(&read), expected.into_iter().map(|(name, sums)| (name.to_owned(), sums)).collect());
    assert_eq!((&read["processes"][0]["name"], &read["sites"][0]["pid"]), (&"shop".into(), &3100.into()));
    assert_eq!(read["notes"], serde_json::json!([]));
    Ok(())
}

#[test]
fn a_log_says_what_it_could_not_see() -> Result<()> {
    let stripped = Program::c("orders.c").flags(["-static", "-s"]).build()?;
    for format in ["text", "json"] {
        let log = run(heaptrace()?.args(["log", "--format", format, "-o", "stderr", "--"]).arg(&stripped))?;
        assert_has(&report(log.success()?.stderr)?["notes"].to_string(), "No allocator could be seen");
    }
    let mut target = start_target()?;
    let log = Trace::start(log_command(&target)?.args(["--max-overhead", "0.001"]))?;
    order(&mut target, "churn 1000")?;
    let notes = report(log.finish()?.stdout)?["notes"].to_string();
    assert!(notes.contains("ended early") && !notes.contains("--sample-bytes"), "{notes}");
    Ok(())
}

/// The first release wrote both, of `known_calls.c`. They must never be regenerated.
#[test]
fn logs_of_the_first_release_keep_reading() -> Result<()> {
    for log in [include_str!("../../data/log-v1.log"), include_str!("../../data/log-v1.jsonl")] {
        let read = report(log)?;
        assert_eq!(leaks(&read)["leak < sequence"], [3, 3 * 777]);
        assert_eq!(
            read["totals"],
            serde_json::json!({"alloc_count": 14, "alloc_bytes": 1059883, "live_count": 6, "live_bytes": 2927})
        );
        assert_eq!(read["notes"], serde_json::json!([]));
    }
    Ok(())
}
