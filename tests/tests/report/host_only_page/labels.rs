//! What a row is called, and what a search for a name finds.

use super::*;

/// A site of Python's. Of `stack`, `f:12` is a line of `spike.py`, `f@lib` a function of that library, and `*` the evaluator.
fn python(live_count: u64, alloc_count: u64, stack: &[&str]) -> Value {
    let frame = |spec: &&str| match (spec.split_once(':'), spec.split_once('@')) {
        (Some((function, line)), _) => {
            json!({ "function": function, "file": "/srv/spike.py", "line": line.parse::<u32>().unwrap(), "module": "[python]" })
        }
        (_, Some((function, library))) => {
            json!({ "function": function, "module": format!("/usr/lib/{library}.so") })
        }
        _ => json!({ "function": "_PyEval_EvalFrameDefault", "module": "/usr/bin/python3.11" }),
    };
    let mut site = site(live_count, alloc_count, 1, &[]);
    site["frames"] = stack.iter().map(frame).collect();
    site
}

pub fn a_line_or_an_offset_matches_only_when_whole(page: &mut Browser) -> Result<()> {
    let mut sites =
        vec![python(1, 1, &["f:1"]), python(20, 20, &["f:13"]), python(300, 300, &[]), python(400, 400, &[])];
    for (site, offset) in sites[2..].iter_mut().zip([0x18, 0x18a]) {
        site["frames"] = json!([{ "function": "g", "module": "/lib/libg.so", "offset": offset, "function_offset": offset }]);
    }
    let _saved = open(page, &profile(sites))?;
    for (query, bytes) in [
        ("spike.py:1", 1),
        ("f at spike.py:1", 1),
        ("f (spike.py:1", 1),
        ("spike.py:13", 20),
        ("spike.py:", 21),
        ("g+0x18", 300),
    ] {
        search(page, query)?;
        assert_has(&text(page, "#matched")?, &format!("Matches {bytes} B"));
    }
    Ok(())
}

pub fn stacks_that_look_the_same_are_one(page: &mut Browser) -> Result<()> {
    let mut sites = vec![
        python(100, 100, &["deflate@libz", "f:1", "*", "main:9"]),
        python(20, 20, &["deflate@libz", "f:1", "*", "*", "main:9"]),
        python(3, 3, &["deflate@libz", "f:1", "*", "main:9"]),
        python(40, 40, &["grow@libz", "deflate@libz", "f:1", "*", "main:9"]),
        python(5, 5, &["deflate@libz", "f:1", "*", "main:8"]),
    ];
    sites[2]["frames"][0]["address"] = 4096.into();
    let saved = open(page, &profile(sites))?;
    page.click(".site", "")?;
    assert_eq!(text(page, ".pager span")?, "Stack 1 of 3: 123 B (73.2%)");
    page.click("#hide-native", "")?;
    assert_eq!(text(page, ".pager span")?, "Stack 1 of 2: 163 B (97.0%)");
    page.click("#grouping button", "By stack")?;
    let via = |line| format!("f spike.py:1, calling deflate in libz.so, via main spike.py:{line}");
    assert_eq!(rows(page)?, [format!("{}: 163 B", via(9)), format!("{}: 5 B", via(8))]);

    show(page, &saved, "--full-stacks")?;
    page.click("#grouping button", "By stack")?;
    assert_eq!(page.texts(".site .chosen")?, ["103 B", "40 B", "20 B", "5 B"]);
    Ok(())
}

pub fn a_call_is_named_by_its_share_of_the_caller(page: &mut Browser) -> Result<()> {
    let sites = vec![
        python(40, 40, &["deflate@libz", "f:1", "main:7"]),
        python(30, 500, &["parse@libxml", "f:1", "main:8"]),
        python(30, 460, &["parse@libxml", "f:1", "main:9"]),
    ];
    let saved = open(page, &profile(sites))?;
    assert_eq!(rows(page)?, ["f spike.py:1, mostly calling parse in libxml.so: 100 B"]);
    // A sentence speaks of the one stack that the text report prints.
    let origin = "f at spike.py:1, partly calling deflate in libz.so";
    assert_eq!(text(page, "#answer")?, format!("100% of it comes from {origin}."));
    page.click("#metrics button", "Allocations")?;
    assert_eq!(rows(page)?, ["f spike.py:1, calling parse in libxml.so: 1,000"]);
    search(page, origin)?;
    assert_eq!(rows(page)?, ["f spike.py:1, calling deflate in libz.so: 40"]);

    saved.report("--group-by caller -o merged.json")?;
    assert_has(&saved.try_report("merged.json")?.success()?.stdout, origin);
    Ok(())
}
