use heaptrace_tests::Trace;

use super::*;

#[test]
fn host_only_sites_and_totals_equal_pprofs() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (mut process, _) =
        start(stripped_with_samples().command()?.arg("kept").env("PROFILES", directory.path()))?;
    let ours = traced(&process, &["--format=json"])?.json()?;
    for (index, figure) in
        [("inuse_space", "live_bytes"), ("inuse_objects", "live_count"), ("alloc_space", "alloc_bytes")]
    {
        let unit = if figure == "live_count" { "-unit=minimum" } else { "-unit=B" };
        let witness =
            pprof(&mut process, directory.path(), "heap", &[&format!("-sample_index={index}"), unit])?;
        assert!(witness.len() > 5, "{witness:?}");
        assert_eq!(
            (number(&ours["totals"][figure]), own_lines(&ours, figure)),
            (witness.values().sum(), witness)
        );
    }
    // Our own pprof says the same to that tool.
    let exported = directory.path().join("ours.pb.gz");
    traced(&process, &["-o", &exported.to_string_lossy()])?;
    assert_eq!(
        top_lines(&exported, &["-sample_index=inuse_space", "-unit=B"])?,
        own_lines(&ours, "live_bytes")
    );
    Ok(())
}

#[test]
fn host_only_every_format_has_them_as_estimates() -> Result<()> {
    let ((process, _), directory) = (start_in(&stripped_with_samples(), "kept")?, tempfile::tempdir()?);
    let text = traced(&process, &[])?.stdout;
    assert!(
        text.lines().next().is_some_and(|it| it.contains(": ~") && it.contains("since the process started")),
        "{text}"
    );
    assert_answer(&text, &["comes from main.", " at holders.go:", "It is held by <global at"]);
    for format in ["folded", "svg", "html"] {
        let written = traced(&process, &["--format", format])?;
        assert!(written.stdout.contains("main.login"), "{format}");
        assert!((written.stdout + &written.stderr).contains("are estimates"), "{format}");
    }
    let saved = directory.path().join("saved.json");
    traced(&process, &["-o", &saved.to_string_lossy()])?;
    assert_eq!(
        run(heaptrace()?.arg("report").arg(saved))?.success()?.stdout.lines().nth(1),
        text.lines().nth(1)
    );
    Ok(())
}

#[test]
fn host_only_they_stand_beside_the_sites_of_malloc() -> Result<()> {
    let (process, _) = start_in(&plain().flags(["holders_cgo.go", "holders_profile.go"]), "kept")?;
    let profile =
        Trace::attach(process.pid(), &["--track-free", "--format=json"])?.stop()?.success()?.json()?;
    assert_eq!(profile["processes"][0]["allocators"][0], "glibc");
    assert!(
        own_lines(&profile, "live_bytes")
            .contains_key(&format!("main.login:{}", line_of("// allocates a session")?))
    );
    assert!(!profile["notes"].to_string().contains("Go's allocator"), "{}", profile["notes"]);
    Ok(())
}

#[test]
fn fast_turns_the_sampling_on_and_without_it_the_holders_answer() -> Result<()> {
    let (mut process, _) = start_in(&plain(), "growing")?;
    assert_answer(
        &traced(&process, &[])?.stdout,
        &["of it is held by main.", "--fast turns the sampling on"],
    );
    assert_eq!(ask(&mut process, "")?["rate"], 0);
    let (line, pid) = (
        format!("main.login at holders.go:{}", line_of("// allocates a session")?),
        process.pid().to_string(),
    );
    for words in ["--track-free", "why"] {
        let trace = Trace::start(heaptrace()?.args([words, "--fast", "-p", &pid]))?;
        assert_eq!(ask(&mut process, "")?["rate"], 512 << 10);
        grow(&mut process, 10 * MIB)?;
        assert_answer(&trace.stop()?.success()?.stdout, &[&line, "held by main.server.sessions"]);
        assert_eq!(ask(&mut process, "")?["rate"], 0);
    }
    Ok(())
}

/// Go samples each processor's first allocation after a change of the rate, which would stand for 512 KiB.
#[test]
fn host_only_turning_the_sampling_on_makes_no_sample() -> Result<()> {
    const TRACES: usize = 8;
    let (mut process, mut sites) = (start_in(&plain(), "idle")?.0, 0);
    for _ in 0..TRACES {
        let trace = Trace::attach(process.pid(), &["--fast", "--track-free", "--format=json"])?;
        ask(&mut process, "")?;
        sites += trace.stop()?.success()?.json()?["sites"].as_array().map_or(0, Vec::len);
    }
    assert!(sites < TRACES / 2, "{sites}");
    Ok(())
}

/// Waits until it has so much more live data.
pub(super) fn grow(process: &mut Process, bytes: u64) -> Result<()> {
    let before = number(&ask(process, "collect")?["heap"]);
    wait_until("it to grow", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        Ok((number(&ask(process, "collect")?["heap"]) > before + bytes).then_some(()))
    })
}

#[test]
fn host_only_why_names_the_line_that_pprof_does() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let profile = directory.path().join("heap");
    let process = heaptrace_tests::counted::ready(Program::go("profiled.go").command()?.arg(&profile))?;
    let witness = top_lines(&profile, &["-sample_index=inuse_space", "-unit=B", "-show=^main"])?;
    let (largest, _) = witness.iter().max_by_key(|(_, bytes)| **bytes).unzip();
    let line = largest.map(|it| format!("allocated by {}", it.replace(':', " at profiled.go:")));
    let report =
        run(heaptrace()?.args(["why", "--duration=0.1", &process.pid().to_string()]))?.success()?.stdout;
    assert_answer(
        &report,
        &["held by main.rows, a slice of 100,000 string", &line.unwrap_or("no line".into())],
    );
    Ok(())
}
