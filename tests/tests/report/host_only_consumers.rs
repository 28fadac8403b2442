//! `go tool pprof` reads the output, and must show the profile's own figures.

use std::process::Command;

use super::*;

fn pprof(saved: &Saved, words: &str) -> Result<String> {
    let mut go = Command::new("go");
    go.current_dir(&saved.0).env("HOME", saved.0.path()).args(["tool", "pprof"]);
    let done = run(go.args(words.split_whitespace()).arg("heap.pb.gz"))?.success()?;
    assert_eq!(done.stderr, "");
    Ok(done.stdout)
}

#[test]
fn pprof_shows_the_same_totals() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.report("-o heap.pb.gz")?;
    assert_has(&pprof(&saved, "-top")?, "Type: inuse_space");
    for (options, total) in [
        ("inuse_space -unit=B", "1000000B"),
        ("alloc_space -unit=B", "7400000B"),
        ("inuse_objects", "1700"),
        ("alloc_objects", "101700"),
    ] {
        let top = pprof(&saved, &format!("-top -nodefraction=0 -sample_index={options}"))?;
        assert_has(&top, &format!("100% of {total} total"));
    }
    let lines = pprof(&saved, "-top -lines -unit=B -cum")?;
    let leak = lines.lines().find(|line| line.ends_with("leak app.c:50"));
    assert_has(leak.unwrap_or(&lines), " 700000B 70.00%");
    Ok(())
}

#[test]
fn pprof_gets_mappings_inlined_calls_and_harmless_names() -> Result<()> {
    let mut profile = hostile();
    let place = |function: Option<&str>, offset: u64, inlined: bool| {
        json!({ "function": function, "module": "/bin/app", "build_id": "c0ffee", "offset": offset,
                "address": 0x7000_0000 + offset, "inlined": inlined })
    };
    let frames = profile["sites"][0]["frames"].as_array_mut().unwrap();
    frames.extend([
        place(Some("inner"), 0x20, true),
        place(Some("outer"), 0x20, false),
        place(None, 0x99, false),
    ]);
    let saved = Saved::new(&profile)?;
    saved.report("-o heap.pb.gz")?;
    let (raw, traces) = (pprof(&saved, "-raw")?, pprof(&saved, "-traces")?);
    assert_has(&raw, "0x70000000/0x7000009a/0x0 /bin/app c0ffee");
    assert_has(&traces, "inner (inline)");
    assert_has(&traces, "app+0x99");
    assert!(!raw.contains('\x1b') && !traces.contains('\x1b'));
    Ok(())
}
