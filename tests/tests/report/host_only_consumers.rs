//! `go tool pprof` and Chromium read the output, and must show the profile's own figures.

use std::process::Command;

use heaptrace_tests::Browser;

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

fn open(saved: &Saved, name: &str) -> Result<Browser> {
    saved.report(&format!("-o {name}"))?;
    Browser::open(&saved.path(name))
}

/// A frame's width, in percent of the graph.
fn width(page: &mut Browser, name: &str) -> Result<Value> {
    page.eval(&format!(
        "Math.round(100 * ([...document.querySelectorAll('.frame')].find((box) => box.textContent === '{name}')
            ?.offsetWidth ?? 0) / document.getElementById('flame').offsetWidth)"
    ))
}

#[test]
fn the_page_zooms_searches_and_switches() -> Result<()> {
    let mut lossy = server();
    lossy["lost"]["events"] = 3.into();
    let saved = Saved::new(&lossy)?;
    let page = &mut open(&saved, "heap.html")?;
    assert_has(&page.texts("header")?[0], "Lost 3 events");
    assert_eq!(page.texts("#metrics b")?, ["976.6 KiB", "1,700", "7.1 MiB", "101,700"]);
    assert_eq!(page.texts(".site .name")?, ["leak app.c:50", "remember app.c:40"]);
    assert_eq!([width(page, "serve")?, width(page, "retry")?, width(page, "scratch")?], [70, 20, 0]);

    page.click(".frame", "serve")?;
    assert_eq!([width(page, "serve")?, width(page, "retry")?, width(page, "start")?], [100, 29, 0]);
    page.click("#reset", "")?;
    assert_eq!(width(page, "start")?, 30);
    page.click("#direction button", "caller")?;
    assert_eq!([width(page, "leak")?, width(page, "xmalloc")?], [70, 0]);

    page.click("#metrics button", "Allocations")?;
    assert_eq!(width(page, "scratch")?, 98);
    assert_eq!(page.texts(".site .name")?[0], "scratch app.c:30");
    page.click("#metrics button", "Live bytes")?;

    page.click("#grouping button", "By stack")?;
    page.click("#search", "")?;
    page.type_text("RETR")?;
    assert_eq!(page.texts(".frame.match")?, ["retry"]);
    assert_eq!(page.texts("#matched")?, ["Matches 195.3 KiB (20.0%)"]);
    assert_eq!(page.texts(".site")?.len(), 1);
    page.click(".site", "leak")?;
    assert_eq!(page.texts(".detail li > :first-child")?, ["xmalloc", "leak", "retry", "serve", "main"]);
    assert_eq!(page.complaints, [""; 0]);
    Ok(())
}

#[test]
fn hostile_names_stay_text_in_the_browser() -> Result<()> {
    let saved = Saved::new(&hostile())?;
    let page = &mut open(&saved, "heap.html")?;
    page.click(".site", "")?;
    page.click(".frame", "# main")?;
    for selector in ["#remarks", ".detail", "#processes"] {
        assert_has(&page.texts(selector)?[0], "</script><script>alert(1)</script><img src=x");
    }
    assert_eq!(page.eval("[document.scripts.length, document.images.length]")?, json!([2, 0]));

    saved.report("-o heap.svg")?;
    page.load(&saved.path("heap.svg"))?;
    assert_eq!(page.texts("parsererror, img")?, [""; 0]);
    let titles = page.texts("#frames title")?.join("\n");
    assert_has(&titles, "<script>alert(1)</script>");
    assert_has(&titles, "all (300 bytes, 100%)");
    assert_eq!(page.complaints, [""; 0]);
    Ok(())
}

#[test]
fn a_page_with_too_many_sites_keeps_its_totals_and_says_what_it_merged() -> Result<()> {
    let sites = (0..21_000).map(|line| site(1, 1, 100, &[&format!("f:{line}")]));
    let saved = Saved::new(&profile(sites.collect()))?;
    let page = &mut open(&saved, "heap.html")?;
    assert_has(
        &page.texts("#warnings")?[0],
        "the 1,000 smallest stacks (97.7 KiB live in 1,000 blocks) are merged",
    );
    page.click("#metrics button", "Live blocks")?;
    assert_eq!(page.texts(".frame")?[0], "all: 21,000");
    assert_eq!(width(page, "f")?, 95);

    page.load(&{
        saved.report("--filter absent -o empty.html")?;
        saved.path("empty.html")
    })?;
    assert_has(&page.texts("#answer")?[0], "--filter");
    assert_eq!(page.complaints, [""; 0]);
    Ok(())
}
