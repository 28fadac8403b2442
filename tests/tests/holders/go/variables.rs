use heaptrace_tests::cores::gcore;
use heaptrace_tests::user::User;

use super::*;

/// All that the runtime has allocated is found once, as live or as garbage. It counts free stacks too.
fn assert_totals(process: &mut Process, report: &Value) -> Result<()> {
    let (own, found) = (ask(process, "")?, &report["collector"]);
    let all = number(&found["live_bytes"]) + number(&found["garbage_bytes"]);
    let (heap, stacks) = (number(&own["heap"]), number(&own["stacks"]));
    assert!((heap - heap / 200..heap + stacks).contains(&all), "{found} {own}");
    assert!(number(&found["garbage_bytes"]) < heap / 50, "{found}");
    assert!(is_near(&found["goal_bytes"], number(&own["goal"])) && found["gogc"] == 100, "{found} {own}");
    Ok(())
}

#[test]
fn each_way_of_keeping() -> Result<()> {
    let (mut process, truth) = start_in(&plain(), "kept")?;
    let report = census(&process, &[])?;
    assert_holders(&report, "", &truth);
    assert!(holders(&report).iter().all(|it| it["runtime"] == "go"));
    assert_totals(&mut process, &report)?;
    let text = objects(&process, &["--max-entries=0"])?.stdout;
    assert_answer(&text, &["is held by main.server.sessions, a map of 60,000 *Session."]);
    for line in [
        "main.server.queue, a slice of 70,000 *Job",
        "main.server.inbox, a channel of 15,000 *Job",
        "main.jobs, 100,000 linked Job",
        "main.header, a slice of 8 bytes",
    ] {
        assert!(text.contains(line), "no {line} in\n{text}");
    }
    assert!(!text.contains("secret-user"), "{text}");
    Ok(())
}

#[test]
fn a_stripped_program_has_them_by_the_functions_that_use_them() -> Result<()> {
    let (mut process, truth) = start_in(&stripped_with_samples(), "kept")?;
    let (report, mut sizes) = (census(&process, &[])?, Vec::from_iter(truth.values().copied()));
    sizes.sort_by_key(|size| std::cmp::Reverse(*size));
    let is_right =
        holders(&report).iter().zip(&sizes).filter(|(found, size)| is_near(&found["bytes"], **size));
    assert_eq!(is_right.count(), sizes.len(), "{truth:?}\n{}", summary(&report));
    assert_totals(&mut process, &report)?;
    assert_answer(
        &objects(&process, &[])?.stdout,
        &["<global at 0x", ", used by main.login", "a map of 60,000 *Session."],
    );
    Ok(())
}

#[test]
fn host_only_symbols_alone_name_the_globals() -> Result<()> {
    let (process, truth) = start_in(&plain().flags(["-ldflags=-w -s=false"]), "kept")?;
    let report = census(&process, &[])?;
    for path in ["main.jobs", "main.counts", "main.header"] {
        assert!(is_near(&holder(&report, path)["bytes"], truth[path]), "{}", summary(&report));
    }
    assert_answer(&objects(&process, &[])?.stdout, &["held by main.server+0x", "a map of 60,000 *Session."]);
    Ok(())
}

#[test]
fn host_only_what_cgo_has_allocated_counts_for_its_variable() -> Result<()> {
    for flags in [&[][..], &["-buildmode=pie"]] {
        let (process, mut truth) = start_in(&plain().flags(flags).flags(["holders_cgo.go"]), "kept")?;
        truth.insert("main.buffers".into(), 50_000_000);
        let read = objects(&process, &["--format=json"])?;
        assert_holders(&read.json()?, "", &truth);
        assert!(!read.stderr.contains("stopped"), "{}", read.stderr);
    }
    Ok(())
}

#[test]
fn host_only_the_three_largest_are_right_in_twenty_runs_while_the_collector_runs() -> Result<()> {
    let (mut process, truth) = start_in(&plain(), "busy")?;
    let before = number(&ask(&mut process, "")?["collections"]);
    for _ in 0..20 {
        let report = census(&process, &[])?;
        for (found, path) in
            holders(&report).iter().zip(["main.server.sessions", "main.jobs", "main.server.queue"])
        {
            assert!(
                found["path"] == path && is_near(&found["bytes"], truth[path]),
                "{truth:?}\n{}",
                summary(&report)
            );
        }
    }
    assert!(number(&ask(&mut process, "")?["collections"]) > before + 5);
    Ok(())
}

#[test]
fn host_only_100_000_goroutines_are_as_the_runtime_has_them() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = stripped_with_samples().command()?;
    let (mut process, _) = start(command.args(["goroutines", "100000"]).env("PROFILES", directory.path()))?;
    let waiting = format!("main.answer:{}", line_of("// waits for a reader")?);
    let all_wait = || Ok(Some(census(&process, &[])?).filter(|it| it["goroutines"][0]["count"] == 100_000));
    let (report, own) = (wait_until("them all to wait", all_wait)?, ask(&mut process, "")?);
    let groups = report["goroutines"].as_array().map_or(&[][..], Vec::as_slice);
    assert_eq!(groups.iter().map(|it| number(&it["count"])).sum::<u64>(), number(&own["goroutines"]));
    assert!(is_near(&groups[0]["stack_bytes"], number(&own["stacks"])), "{own} {}", groups[0]);
    assert!(
        is_near(&groups[0]["bytes"], number(&own["stacks"]) + number(&own["heap"])),
        "{own} {}",
        groups[0]
    );
    let witness = pprof(&mut process, directory.path(), "goroutine", &["-hide=^runtime"])?;
    let place = &groups[0]["waits_at"];
    assert_eq!((witness[&waiting], format!("main.answer:{}", place["line"])), (100_000, waiting));
    assert_eq!(groups[0]["started_at"]["line"], line_of("// starts a goroutine")?);
    assert_eq!(groups[0]["state"], "chan send");
    assert_eq!(
        traced(&process, &["--format=json", "--holder-time=0"])?.json()?["goroutines"][0]["count"],
        100_000
    );
    Ok(())
}

#[test]
fn host_only_its_own_user_reads_it_and_nothing_changes() -> Result<()> {
    let user = User::nobody()?;
    let (process, _) = start_idle(user.command(user.install(&stripped_with_samples())?).arg("kept"))?;
    // A stop of ours would end this one, or show as its tracer. So the memory can be compared.
    process.suspend()?;
    let state = || -> Result<_> {
        Ok([process.memory("RssAnon")?, process.memory("RssFile")?, process.memory("VmPTE")?])
    };
    let before = state()?;
    for (words, answer) in
        [("objects", "*Session"), ("why --duration=0.2", "*Session"), ("--track-free", "at holders.go:")]
    {
        let read = run(user.heaptrace().args(words.split(' ')).args(["-p", &process.pid().to_string()]))?;
        assert_answer(&read.success()?.stdout, &[answer]);
    }
    assert_eq!(state()?, before);
    Ok(())
}

#[test]
fn host_only_a_core_has_the_same_holders_and_survives_damage() -> Result<()> {
    let ((process, truth), directory) = (start_in(&plain(), "kept")?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    assert_holders(
        &run(heaptrace()?.args(["objects", "--format=json"]).arg(&core))?.success()?.json()?,
        "",
        &truth,
    );
    // The core of a program that loads anywhere also has the descriptors of its types, of which the runtime's are vital.
    for (program, words) in [(plain().flags(["-ldflags=-s -w"]), 10), (stripped_with_samples(), 1)] {
        let core = gcore(&start_in(&program, "goroutines 300")?.0, directory.path())?;
        host_only_damage::survives_damage(&core, &host_only_damage::uncommon_words(&core)?, words, &core)?;
    }
    Ok(())
}

#[test]
fn host_only_an_unknown_version_is_refused() -> Result<()> {
    let (directory, mut bytes) = (tempfile::tempdir()?, std::fs::read(plain().build()?)?);
    let header = bytes.windows(14).position(|it| it == b"\xff Go buildinf:").unwrap_or_default();
    bytes[header + 33..][..6].copy_from_slice(b"go1.99");
    let [changed, program] = ["changed", "holders"].map(|name| directory.path().join(name));
    std::fs::write(&changed, bytes)?;
    run(Command::new("install").arg(changed).arg(&program))?.success()?;
    let (process, _) = start(Command::new(program).args(["list", "100000"]))?;
    let pid = process.pid().to_string();
    let refused = run(heaptrace()?.args(["objects", "-p", &pid]))?.exited_with(1)?;
    assert!(
        refused.stderr.contains("built by go1.99") && refused.stderr.contains("go tool pprof"),
        "{refused:?}"
    );
    let report = run(heaptrace()?.args(["why", "--duration=0.2", &pid]))?.success()?.stdout;
    assert!(report.contains("built by go1.99") && !report.contains("held by"), "{report}");
    Ok(())
}

#[test]
fn host_only_what_waits_behind_a_blocked_finalizer_is_no_garbage() -> Result<()> {
    let (process, truth) = start_in(&plain(), "blocked")?;
    assert_holders(&census(&process, &[])?, "", &truth);
    Ok(())
}

#[test]
fn host_only_what_a_plugin_keeps_is_no_garbage() -> Result<()> {
    let plugin = Program::go("holders_plugin.go").flags(["-buildmode=plugin"]).named("rows.so").build()?;
    let (process, _) =
        start(plain().flags(["holders_plugin.go"]).command()?.args(["list", "1"]).env("PLUGIN", plugin))?;
    let report = census(&process, &[])?;
    let first = &holders(&report)[0];
    let is_its = first["path"].as_str().is_some_and(|it| it.starts_with("<global of rows.so, "));
    assert!(is_its && is_near(&first["bytes"], 30_000 * (1024 + 24)), "{}", summary(&report));
    Ok(())
}
