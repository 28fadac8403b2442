//! Files that `report` must read, and files that it must refuse.

use super::*;

#[test]
fn a_profile_reads_however_it_travelled() -> Result<()> {
    let saved = Saved::new(&server())?;
    let expected = saved.report("")?.stdout;
    saved.put("windows", format!("\u{feff}\r\n{:#}", server()).replace('\n', "\r\n"))?;
    saved.report("-o packed.json.gz")?;
    assert!(std::fs::read(saved.path("packed.json.gz"))?.starts_with(b"\x1f\x8b"));
    let mut extended = server();
    extended["sites"][0]["added_later"] = json!([1]);
    saved.put("extended", extended.to_string())?;
    for name in ["windows", "packed.json.gz", "extended"] {
        assert_eq!(saved.try_report(name)?.success()?.stdout, expected, "{name}");
    }
    Ok(())
}

#[test]
fn profiles_logs_and_suppressions_read_in_every_encoding_that_has_a_mark() -> Result<()> {
    let saved = Saved::new(&server())?;
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for (text, words, part) in [
        (server().to_string().replace("leak", "fuite_é").as_str(), "file", "fuite_é at app.c:50"),
        (include_str!("../../data/log-v1.log"), "file", "#1 "),
        (include_str!("../../data/log-v1.jsonl"), "file", "#1 "),
        ("leak:retry\n# é\n", "in.json --suppress file", "781.2 KiB"),
    ] {
        saved.put("file", text)?;
        let expected = saved.try_report(words)?.success()?.stdout;
        assert_has(&expected, part);
        for encode in encodings {
            saved.put("file", encode(&format!("\u{feff}{text}").replace('\n', "\r\n")))?;
            assert_eq!(saved.try_report(words)?.success()?.stdout, expected);
        }
    }
    Ok(())
}

/// The sample was saved by the first release, from `trends.c`. It must never be regenerated.
#[test]
fn a_profile_of_format_1_keeps_reading() -> Result<()> {
    let kept: Value = serde_json::from_str(include_str!("../../data/profile-v1.json"))?;
    let saved = Saved::new(&kept)?;
    let again = saved.report("--format json")?.json()?;
    for field in ["totals", "lost", "capture", "history", "peak", "sizes"] {
        assert_keeps(&again[field], &kept[field]);
    }
    let text = saved.report("")?.stdout;
    for part in
        ["from fill_cache at trends.c:", "/s: leak_request at trends.c:", "4.0 MiB  spike at trends.c:"]
    {
        assert_has(&text, part);
    }
    for (index, site) in kept["sites"].as_array().unwrap().iter().enumerate() {
        for field in
            ["live_bytes", "alloc_count", "frames", "ages", "history", "live_sizes", "temporary_count"]
        {
            assert_keeps(&again["sites"][index][field], &site[field]);
        }
    }
    Ok(())
}

/// The second release saved these, when notes were only sentences. They must never be regenerated.
#[test]
fn a_profile_and_logs_with_worded_notes_keep_reading() -> Result<()> {
    const NOTE: &str = "The target has started child processes, which are not traced without --follow-forks.";
    let kept: Value = serde_json::from_str(include_str!("../../data/profile-v1-noted.json"))?;
    let saved = Saved::new(&kept)?;
    assert_keeps(&saved.report("--format json")?.json()?, &kept);
    saved.put("text", include_str!("../../data/log-v1-noted.log"))?;
    saved.put("lines", include_str!("../../data/log-v1-noted.jsonl"))?;
    for file in ["in.json", "text", "lines"] {
        let text = saved.try_report(file)?.success()?.stdout;
        for part in ["Total: 4.9 KiB live in 5 blocks; 5.2 KiB allocated in 10 calls.", "from leak", NOTE] {
            assert_has(&text, part);
        }
    }
    Ok(())
}

/// `now` may have gained fields, but has lost and changed none.
fn assert_keeps(now: &Value, kept: &Value) {
    match kept {
        Value::Object(fields) => fields.iter().for_each(|(name, kept)| assert_keeps(&now[name], kept)),
        Value::Array(items) => items.iter().enumerate().for_each(|(at, kept)| assert_keeps(&now[at], kept)),
        _ => assert_eq!(now, kept),
    }
}

#[test]
fn a_stream_of_profiles_gives_its_last_whole_one() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.put("stream", format!("{}\n{}\n{{\"format_version\":1,", profile(Vec::new()), server()))?;
    let text = saved.try_report("stream")?.success()?.stdout;
    for part in ["leak at app.c:50", "the last of the 2 profiles", "skipped: it is truncated"] {
        assert_has(&text, part);
    }
    Ok(())
}

#[test]
fn totals_must_agree_with_the_sites() -> Result<()> {
    let (mut understated, mut thinned) = (server(), server());
    understated["totals"]["live_bytes"] = 0.into();
    let said = Saved::new(&understated)?.try_report("in.json")?.exited_with(1)?.stderr;
    assert_has(&said, "`live_bytes` is 0 in the totals and 1,000,000 over the sites");

    thinned["sites"].as_array_mut().unwrap().pop();
    let said = Saved::new(&thinned)?.report("")?.stdout;
    assert_has(&said, "`live_bytes` is 1,000,000 in the totals and 500,000 over the sites");

    // What heaptrace itself leaves out is accounted for.
    let saved = Saved::new(&server())?;
    for options in ["--max-entries 1", "--filter leak --group-by caller", "--base in.json"] {
        saved.report(&format!("{options} -o cut.json"))?;
        assert!(!saved.try_report("cut.json")?.success()?.stdout.contains("in the totals"), "{options}");
    }
    Ok(())
}

#[test]
fn bad_files_get_one_clear_line_and_leave_the_output_alone() -> Result<()> {
    let saved = Saved::new(&server())?;
    let whole = server().to_string();
    saved.report("-o heap.pb.gz")?;
    saved.report("-o heap.html")?;
    saved.report("-o heap.json.gz")?;
    let packed = std::fs::read(saved.path("heap.json.gz"))?;
    saved.put("cut.gz", &packed[..packed.len() / 2])?;
    saved.put("cut", &whole[..whole.len() / 2])?;
    saved.put("empty", "")?;
    saved.put("foreign", r#"{"name": "left-pad"}"#)?;
    saved.put("prose", "hello")?;
    saved.put("newer", r#"{"format_version": 2, "sites": "elsewhere"}"#)?;
    saved.put("contradictory", whole.replace(r#""tracked_frees":true"#, r#""tracked_frees":false"#))?;
    saved.put("out.txt", "kept")?;
    for (name, cause) in [
        ("cut", "truncated"),
        ("cut.gz", "truncated"),
        ("empty", "it is empty"),
        ("foreign", "not a heaptrace profile"),
        ("prose", "not a heaptrace profile"),
        ("newer", "format version 2, and this heaptrace reads up to version 1"),
        ("contradictory", "damaged"),
        ("heap.pb.gz", "go tool pprof"),
        ("heap.html", "for a browser"),
        ("absent", "No such file"),
        (".", "Is a directory"),
        ("/dev/zero", "not a heaptrace profile"),
    ] {
        let done = saved.try_report(&format!("{name} -o out.txt"))?.exited_with(1)?;
        assert_has(&done.stderr, cause);
        assert_has(&done.stderr, &format!("`{name}`"));
        assert_eq!(done.stderr.lines().count(), 1, "{}", done.stderr);
    }
    assert_eq!(std::fs::read_to_string(saved.path("out.txt"))?, "kept");
    Ok(())
}
