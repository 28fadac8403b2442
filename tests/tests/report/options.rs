//! What each format and option shows.

use std::process::{Command, Stdio};

use heaptrace_tests::Process;

use super::*;

/// The function of each site's first frame outside wrappers, with its live bytes.
fn callers(profile: &Value) -> Vec<(&str, u64)> {
    let sites = profile["sites"].as_array().unwrap().iter();
    let caller = |site: &Value| site["caller"].as_u64().unwrap() as usize;
    sites
        .map(|s| (s["frames"][caller(s)]["function"].as_str().unwrap(), s["live_bytes"].as_u64().unwrap()))
        .collect()
}

#[test]
fn text_leads_with_the_leak_as_one_entry() -> Result<()> {
    let text = Saved::new(&server())?.report("")?.stdout;
    assert_eq!(text.lines().nth(1), Some("70.0% of it comes from leak at app.c:50."), "{text}");
    assert_has(&text, "#1  683.6 KiB live in 700 blocks, 70.0%: leak at app.c:50");
    assert_has(&text, "2 stacks merged; the heaviest has 71.4%");
    assert_has(&text, "Not shown: 1 site with nothing live, after 6.1 MiB allocated in 100,000 calls.");
    assert!(!text.contains("retry") && !text.contains("#3"), "{text}");
    Ok(())
}

#[test]
fn options_choose_the_sites_and_count_the_rest() -> Result<()> {
    let saved = Saved::new(&server())?;
    let cases: [(&str, &[(&str, u64)]); 7] = [
        ("", &[("leak", 500_000), ("remember", 300_000), ("leak", 200_000), ("scratch", 0)]),
        ("--max-entries 1", &[("leak", 500_000)]),
        ("--percentage 80", &[("leak", 500_000), ("remember", 300_000)]),
        ("--sort-by-count --max-entries 1", &[("remember", 300_000)]),
        ("--filter etr", &[("leak", 200_000)]),
        ("--group-by caller --max-entries 1", &[("leak", 700_000)]),
        ("--group-by caller --wrapper lea* --filter leak", &[("serve", 500_000), ("retry", 200_000)]),
    ];
    for (options, expected) in cases {
        let shown = saved.report(&format!("--format json {options}"))?.json()?;
        assert_eq!(callers(&shown), expected, "{options}");
        let parts = [&shown["sites"], &shown["view"]["omitted"]].map(|list| list.as_array().unwrap());
        let bytes: u64 = parts.into_iter().flatten().map(|part| part["alloc_bytes"].as_u64().unwrap()).sum();
        assert_eq!((bytes, &shown["totals"]), (7_400_000, &server()["totals"]), "{options}");
    }
    Ok(())
}

#[test]
fn every_format_states_losses_estimates_and_omissions() -> Result<()> {
    let mut lossy = server();
    lossy["lost"]["events"] = 12.into();
    lossy["capture"] = json!({ "sampling": { "only_nth": 10 } });
    lossy["sites"][3]["estimate"] = json!({ "samples": 50, "live_bytes_error": 50_000.0 });
    let saved = Saved::new(&lossy)?;
    assert_has(&saved.report("--group-by stack")?.stdout, "#1  ~488.3 KiB ±20% live in ~500 blocks");
    for format in ["text", "folded", "pprof", "svg", "html"] {
        let done = saved.report(&format!("--format {format} --max-entries 1"))?;
        let said = if matches!(format, "folded" | "pprof") { done.stderr } else { done.stdout };
        for part in
            ["Lost 12 events, so the live figures are uncertain", "are estimates", "beyond --max-entries"]
        {
            assert_has(&said, part);
        }
    }
    Ok(())
}

#[test]
fn an_empty_trace_says_why_in_every_format() -> Result<()> {
    let saved = Saved::new(&profile(Vec::new()))?;
    for format in FORMATS.into_iter().filter(|format| *format != "json") {
        let done = saved.report(&format!("--format {format}"))?;
        assert_has(&(done.stdout + &done.stderr), "No allocation was seen");
    }
    assert_has(&Saved::new(&server())?.report("--filter absent")?.stdout, "matches --filter");
    Ok(())
}

#[test]
fn folded_stacks_start_at_the_root_and_claim_only_what_is_known() -> Result<()> {
    let saved = Saved::new(&server())?;
    assert_eq!(
        saved.report("--format folded")?.stdout,
        "main;serve;leak;xmalloc 500000\nmain;start;remember 300000\nmain;serve;retry;leak;xmalloc 200000\n"
    );
    let by_caller = saved.report("--format folded --group-by caller --sort-by-count")?.stdout;
    assert_eq!(by_caller, "main;start;remember 1000\nleak 700\n");
    Ok(())
}

#[test]
fn hostile_names_stay_text() -> Result<()> {
    let saved = Saved::new(&hostile())?;
    let text = saved.report("--full-stacks")?.stdout;
    assert_has(&text, r#""';\n\u{1b}[2J"#);
    let folded = saved.report("--format folded")?;
    assert!(![&text, &folded.stdout, &folded.stderr].iter().any(|output| output.contains('\x1b')));
    assert_eq!((folded.stdout.lines().count(), folded.stdout.matches(';').count()), (1, 2));
    assert!(folded.stdout.ends_with("_12 300\n"), "{}", folded.stdout);
    assert_eq!(saved.report("--format json")?.json()?["sites"][0]["frames"][0]["function"], HOSTILE);
    Ok(())
}

#[test]
fn a_base_shows_what_grew_in_every_format() -> Result<()> {
    let saved = Saved::new(&server())?;
    let mut base = profile(vec![
        site(490, 490, 1000, &["xmalloc:5", "leak:50", "serve:10", "main:1"]),
        site(1500, 1500, 300, &["remember:40", "start:20", "main:2"]),
    ]);
    base["sites"][0]["pid"] = 99.into();
    saved.put("base.json", base.to_string())?;

    let grown = saved.report("--base base.json --format json")?.json()?;
    assert_eq!(callers(&grown), [("leak", 200_000), ("leak", 10_000)]);
    assert_eq!(grown["view"]["change"]["live_bytes"], 60_000);
    let folded = saved.report("--base base.json --format folded")?.stdout;
    assert_eq!(folded, "main;serve;retry;leak;xmalloc 200000\nmain;serve;leak;xmalloc 10000\n");
    let text = saved.report("--base base.json")?.stdout;
    assert_has(&text, "#1  +205.1 KiB live in +210 blocks");
    assert_has(&text, "from 918.0 KiB to 976.6 KiB (+58.6 KiB)");
    assert_has(&saved.report("--base in.json")?.stdout, "No site grew.");

    saved.put("grown.json", grown.to_string())?;
    assert_has(
        &saved.try_report("in.json --base grown.json")?.exited_with(1)?.stderr,
        "already a difference",
    );
    Ok(())
}

#[test]
fn the_extension_names_the_format() -> Result<()> {
    let saved = Saved::new(&server())?;
    let starts: [(&str, &[u8]); 6] = [
        ("a.json", b"{"),
        ("a.folded", b"main;"),
        ("a.pb.gz", b"\x1f\x8b"),
        ("a.SVG", b"<?xml"),
        ("a.html", b"<!doctype"),
        ("a.txt", b"heaptrace: "),
    ];
    for (name, start) in starts {
        assert_eq!(saved.report(&format!("-o {name}"))?.stdout, "");
        assert!(std::fs::read(saved.path(name))?.starts_with(start), "{name}");
    }
    assert_has(&saved.report("-o stderr")?.stderr, "#1 ");
    assert_has(&saved.report("-o /dev/stdout")?.stdout, "#1 ");
    Ok(())
}

#[test]
fn a_fifo_is_written_through() -> Result<()> {
    let saved = Saved::new(&server())?;
    run(Command::new("mkfifo").arg(saved.path("pipe")))?.success()?;
    let reader = Process::spawn(Command::new("cat").arg(saved.path("pipe")))?;
    saved.report("-o pipe")?;
    assert_eq!(reader.finish()?.stdout, saved.report("")?.stdout);
    assert!(!saved.path("pipe").is_file());
    Ok(())
}

#[test]
fn several_processes_are_ranked_before_their_sites() -> Result<()> {
    let mut shared = server();
    shared["sites"][3]["pid"] = 8.into();
    let totals =
        |bytes: u64| json!({ "alloc_count": 1, "alloc_bytes": bytes, "live_count": 1, "live_bytes": bytes });
    shared["processes"] = json!([
        { "pid": 7, "name": "master", "totals": totals(1024) },
        { "pid": 8, "name": "worker", "totals": totals(2048), "exited": true },
    ]);
    let text = Saved::new(&shared)?.report("")?.stdout;
    let parts = [
        "8  worker           2.0 KiB live in 1 block, exited",
        "7  master",
        "app.c:50 [worker 8]",
        "app.c:50 [master 7]",
    ];
    let places = parts.map(|part| text.find(part));
    assert!(places[0].is_some() && places.is_sorted(), "{text}");
    Ok(())
}

#[test]
fn a_closed_pipe_ends_every_format_quietly() -> Result<()> {
    let saved = Saved::new(&server())?;
    for format in FORMATS {
        let (_, writer) = std::io::pipe()?;
        let mut command = heaptrace()?;
        command.arg("report").arg(saved.path("in.json")).args(["--format", format]);
        let done =
            Process::spawn_as_is(command.stdout(writer).stderr(Stdio::piped()))?.finish()?.success()?;
        assert_has(&done.stderr, "closed the pipe");
    }
    Ok(())
}

#[test]
fn wrong_usage_is_status_2() -> Result<()> {
    let saved = Saved::new(&server())?;
    for words in ["in.json --percentage 0", "in.json --percentage nan", "in.json --format pdf", "- --base -"]
    {
        saved.try_report(words)?.exited_with(2)?;
    }
    Ok(())
}

#[test]
fn flame_graphs_state_the_limits_of_the_trace() -> Result<()> {
    let mut profile = server();
    (profile["capture"]["min_size"], profile["capture"]["min_age_ms"]) = (2048.into(), 1000.into());
    let saved = Saved::new(&profile)?;
    for text in [saved.report("--format folded")?.stderr, saved.report("--format svg")?.stdout] {
        assert_has(&text, "Only sizes of 2.0 KiB and more were recorded.");
        assert_has(&text, "Only blocks older than 1.0s count as live.");
    }
    Ok(())
}
