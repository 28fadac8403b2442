//! Pages of real traces: of `why`, of a check for leaks, and of Python.

use heaptrace_tests::counted::start;
use heaptrace_tests::{Trace, program_source};

use super::*;

#[test]
fn real_traces_are_shown_whole() -> Result<()> {
    let scenarios: [Scenario; 4] = [
        children_that_have_exited_leave_the_chart,
        the_page_of_why_has_its_verdict_and_its_memory_by_kind,
        the_page_of_a_trace_has_unreachable_bytes_and_resident_memory,
        python_has_its_own_colour_and_can_be_seen_alone,
    ];
    play(Browser::chromium()?, &scenarios)
}

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Every line of the text report is on the page. Its sites and processes are rows there, so of them the callers are.
pub fn assert_page_says_what_text_says(page: &mut Browser, saved: &Saved) -> Result<()> {
    let report = saved.report("")?.stdout;
    let shown = words(page.eval("document.body.innerText")?.as_str().unwrap_or_default());
    for paragraph in report.split("\n\n") {
        if paragraph.starts_with('#') {
            let title =
                paragraph.lines().next().and_then(|line| line.split_once("%: ")).unwrap_or_default().1;
            search(page, title)?;
            let matched = text(page, "#matched")?;
            assert!(matched.starts_with("Matches") || matched.contains("It matches"), "{title}: {matched}");
        } else if !paragraph.trim_start().starts_with("PID") {
            // The page does show the sites that text leaves out.
            let lines = paragraph.lines().filter(|line| !line.starts_with("Not shown:"));
            lines.for_each(|line| assert_has(&shown, &words(line.trim_start_matches("Warning:"))));
        }
    }
    Ok(())
}

/// The profile of `heaptrace ARGUMENTS -p PID` while `grows.c` grows in these ways.
fn record(ways: &[&str], arguments: &[&str]) -> Result<Value> {
    let mut target = start("grows.c", ways)?;
    let pid = target.pid().to_string();
    let trace = Trace::start(heaptrace()?.args(arguments).args(["--format=json", "-p", &pid]))?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    trace.stop()?.success()?.json()
}

fn the_page_of_why_has_its_verdict_and_its_memory_by_kind(page: &mut Browser) -> Result<()> {
    let profile = record(&["workers", "mapped"], &["why"])?;
    let points = profile["memory_history"]["points"].as_array().unwrap();
    assert_eq!(points[0]["bytes"], profile["memory"]["start"]);
    assert_eq!(points[points.len() - 1]["bytes"], profile["memory"]["end"]);

    let saved = open(page, &profile)?;
    assert_eq!(text(page, "#verdict .badge")?, "Direct mappings");
    assert_has(&text(page, "#code")?, "first touched by mapped at grows.c");
    assert_has(&text(page, "#resident-chart .legend")?, "Direct mappings");
    assert!(is_in_sight(page, "document.querySelector('#resident-chart h2')")?);
    assert_eq!(page.texts("#processes .name")?.len(), profile["processes"].as_array().unwrap().len());
    assert_page_says_what_text_says(page, &saved)
}

fn the_page_of_a_trace_has_unreachable_bytes_and_resident_memory(page: &mut Browser) -> Result<()> {
    let profile = record(&["in_use"], &["--check-leaks"])?;
    let points = profile["memory_history"]["points"].as_array().unwrap();
    let last = points[points.len() - 1]["bytes"]["in_use"].as_u64();
    assert!((Some(64 << 20)..Some(72 << 20)).contains(&last), "{points:?}");

    let saved = open(page, &profile)?;
    let lost = profile["totals"]["unreachable_bytes"].as_f64().unwrap() / f64::from(1 << 20);
    assert!(lost > 32.0, "{lost} MiB");
    assert_total(page, &format!("{lost:.1} MiB"))?;
    assert_has(&text(page, "#metrics [aria-pressed=true]")?, "Unreachable");
    page.click(".site", "in_use")?;
    assert_has(&text(page, ".detail")?, &format!("leaked: nothing points to {lost:.1} MiB"));
    assert_has(&text(page, "#resident-chart .legend")?, "Anonymous");
    assert_has(&text(page, "#resident-tables")?, "The listed sites hold");
    assert_page_says_what_text_says(page, &saved)
}

fn children_that_have_exited_leave_the_chart(page: &mut Browser) -> Result<()> {
    const SCRIPT: &str = "import os
for _ in range(3):
    if os.fork() == 0:
        kept = bytearray(16 << 20)
        os._exit(0)
    os.wait()";
    let mut python = heaptrace()?;
    python.args([
        "--track-free",
        "--follow-forks",
        "--format=json",
        "--",
        "/usr/bin/python3",
        "-ISc",
        SCRIPT,
    ]);
    let profile = run(&mut python)?.success()?.json()?;
    let mebibytes = |bytes: &Value| bytes.as_f64().unwrap() / f64::from(1 << 20);
    let (live, peak) = (mebibytes(&profile["totals"]["live_bytes"]), mebibytes(&profile["peak"]["bytes"]));
    assert!(live >= 48.0 && (16.0..32.0).contains(&peak), "{live} and {peak} MiB");

    let _saved = open(page, &profile)?;
    assert_eq!(processes::chart(page)?, format!("Live bytes by caller; at most {peak:.1} MiB"));
    assert_has(&text(page, "#timeline .hint")?, "A process leaves the chart when it exits.");
    Ok(())
}

fn python_has_its_own_colour_and_can_be_seen_alone(page: &mut Browser) -> Result<()> {
    let mut python = heaptrace()?;
    python.args(["--format=json", "--", "/usr/bin/python3", "-IS"]).arg(program_source("uses_sqlite.py"));
    let profile = run(&mut python)?.success()?.json()?;
    let _saved = open(page, &profile)?;
    page.click("#metrics button", "Allocations")?;

    let calls_through = |function: &str| {
        let passes =
            |site: &&Value| site["frames"].as_array().unwrap().iter().any(|it| it["function"] == function);
        let sites = profile["sites"].as_array().unwrap().iter();
        sites.filter(passes).map(|site| site["alloc_count"].as_u64().unwrap()).sum::<u64>()
    };
    for function in ["sqlite3_step", "sqlite3BtreeInsert"] {
        search(page, function)?;
        let number = |text: &str| text.replace(',', "").parse::<u64>().unwrap();
        let in_rows: u64 = page.texts(".site .chosen")?.iter().map(|figure| number(figure)).sum();
        let matched = number(text(page, "#matched")?.split(' ').nth(1).unwrap_or_default());
        assert!(matched > 0 && [in_rows, matched] == [calls_through(function); 2], "{in_rows} and {matched}");
    }
    page.press(&[Key::Escape])?;

    let is_green = |kind: &str| {
        format!(
            "[...new Set([...document.querySelectorAll('.frame{kind}')].map((box) => {{
                const [red, green, blue] = getComputedStyle(box).backgroundColor.match(/\\d+/g).map(Number);
                return green > Math.max(red, blue) + 20;
            }}))]"
        )
    };
    assert_eq!(page.eval(&is_green(".runtime"))?, json!([true]));
    assert_eq!(page.eval(&is_green(":not(.runtime)"))?, json!([false]));

    let total = text(page, "#metrics [aria-pressed=true] b")?;
    page.click("#hide-native", "")?;
    assert_total(page, &total)?;
    let native = page.texts(".frame:not(.runtime, :first-child)")?;
    assert!(native.iter().all(|label| label.is_empty() || label.starts_with('[')), "{native:?}");
    page.click(".site", "fill uses_sqlite.py:11")?;
    assert_eq!(page.texts(".detail li > :first-child")?, ["fill", "<module>"]);
    assert_has(&text(page, ".detail")?, "native frames hidden");
    Ok(())
}
