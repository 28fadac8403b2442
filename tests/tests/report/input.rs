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
