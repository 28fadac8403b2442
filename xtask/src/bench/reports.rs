//! Renders a huge profile in every format, to show that time and memory grow linearly.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heaptrace_tests::{Browser, Process};
use serde_json::json;

use super::{Bench, Samples, row, verdict};

const FORMATS: [&str; 6] = ["text", "json", "folded", "pprof", "svg", "html"];
/// The large profile has this many times the sites of the small one.
const SCALE: u64 = 4;
const DEPTH: u64 = 20;
const POINTS: u64 = 48;

pub fn run(bench: &Bench) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let large = bench.size(100_000, 2_000);
    let input = |sites: u64| dir.path().join(format!("{sites}.json"));
    for sites in [large / SCALE, large] {
        write_profile(&input(sites), sites)?;
    }
    row(&format!("input: {large} sites of {DEPTH} frames"), megabytes(&input(large))?);

    for format in FORMATS {
        let output = |sites: u64| dir.path().join(format!("out-{sites}.{format}"));
        let runs = bench.interleave(&[large / SCALE, large], |&sites| {
            let mut command = bench.heaptrace();
            command.arg("report").arg(input(sites)).args(["--format", format, "-o"]).arg(output(sites));
            let done =
                Process::spawn(&mut command)?.with_patience(Duration::from_secs(600)).finish()?.success()?;
            Ok([done.cpu.as_secs_f64(), done.peak_rss as f64 / f64::from(1 << 20)])
        })?;
        for (at, measure) in ["CPU seconds", "peak MiB"].into_iter().enumerate() {
            let [small, large] = [0, 1].map(|size| runs[size].iter().map(|run| run[at]).collect::<Samples>());
            let ratio = large.median() / small.median();
            let figure = format!("{large:.1}, {ratio:.1} times a quarter's");
            verdict(&format!("{format}: {measure}"), figure, "at most 5 times", ratio <= SCALE as f64 * 1.25);
        }
        if format == "html" {
            let page = output(large);
            verdict("html: size", megabytes(&page)?, "under 20 MB", page.metadata()?.len() < 20_000_000);
            browse(bench, &page)?;
        }
        std::fs::remove_file(output(large))?;
    }
    Ok(())
}

fn megabytes(file: &Path) -> Result<String> {
    Ok(format!("{:.1} MB", file.metadata()?.len() as f64 / 1e6))
}

/// Times each action until the browser has painted its result.
fn browse(bench: &Bench, page: &Path) -> Result<()> {
    type Action = fn(&mut Browser, &Path) -> Result<()>;
    let actions: [(&str, u32, Action); 4] = [
        ("load", 3000, |browser, page| browser.load(page)),
        ("switch figure", 1000, |browser, _| browser.click("#metrics button", "Allocations")),
        ("zoom", 1000, |browser, _| browser.click(".frame", "layer_3::")),
        ("search", 1000, |browser, _| {
            browser.click("#search", "").and_then(|()| browser.type_text("step_1"))
        }),
    ];
    let mut browser = Browser::open(page)?;
    let mut times = actions.map(|_| Vec::new());
    for _ in 0..bench.rounds {
        browser.call("Page.navigate", json!({ "url": "about:blank" }))?;
        for ((_, _, act), times) in actions.iter().zip(&mut times) {
            let start = Instant::now();
            act(&mut browser, page)?;
            browser.eval("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")?;
            times.push(start.elapsed().as_secs_f64() * 1000.0);
        }
    }
    let complaints = browser.complaints()?;
    ensure!(complaints.is_empty(), "the page misbehaved: {complaints:?}");
    for ((name, limit, _), times) in actions.into_iter().zip(times) {
        let times: Samples = times.into_iter().collect();
        let met = times.median() < limit.into();
        verdict(
            &format!("html in Chromium: {name}, ms"),
            format!("{times:.0}"),
            &format!("under {limit}"),
            met,
        );
    }
    Ok(())
}

/// Stacks share their roots and branch toward the allocator. Sizes fall off as in real programs.
fn write_profile(path: &Path, sites: u64) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let blocks = |site: u64| 1_000_000 / (site + 1);
    let totals = |live: u64| {
        let (calls, bytes) = (live * 3, live * 64);
        format!(
            r#""alloc_count":{calls},"alloc_bytes":{},"live_count":{live},"live_bytes":{bytes}"#,
            calls * 64
        )
    };
    let history = |live: u64| json!((1..=POINTS).map(|point| live * 64 * point / POINTS).collect::<Vec<_>>());
    let all = (0..sites).map(blocks).sum();
    write!(
        out,
        r#"{{"format_version":1,"tracked_frees":true,"totals":{{{}}},"lost":{{"events":0,"stacks":0}},
            "capture":{{"duration_ms":{}}},"history":{{"step_ms":1000,"bytes":{}}},"sites":["#,
        totals(all),
        (POINTS - 1) * 1000,
        history(all)
    )?;
    for site in 0..sites {
        let comma = if site == 0 { "" } else { "," };
        let (totals, history) = (totals(blocks(site)), history(blocks(site)));
        write!(
            out,
            r#"{comma}{{"pid":1,{totals},"min_size":64,"max_size":64,"complete":true,"history":{history},"frames":["#
        )?;
        for depth in (0..DEPTH).rev() {
            let branch = site % (1 << depth).min(sites);
            let (step, comma) = (branch % (sites / 10), if depth == 0 { "" } else { "," });
            let offset = (depth * sites + step) * 16;
            write!(
                out,
                r#"{{"function":"server::layer_{depth}::step_{step}","file":"src/layer_{depth}.cc","line":{},"module":"/usr/bin/server","address":{},"offset":{offset}}}{comma}"#,
                step + 1,
                0x5555_0000_0000 + offset
            )?;
        }
        write!(out, "]}}")?;
    }
    write!(out, "]}}")?;
    Ok(out.flush()?)
}
