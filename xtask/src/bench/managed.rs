//! The time that reading a JVM or Node.js takes, beside that of the runtime's own dump.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heaptrace_tests::counted::ready;
use heaptrace_tests::{Compiler, Process, Program, program_source, run as run_command, runtime};

use super::{Bench, row, verdict};

const MIB: f64 = (1 << 20) as f64;

/// `dump` writes the file that it is given. Returns how many times as long as heaptrace that takes.
fn compare(
    bench: &Bench,
    name: &str,
    command: &mut Command,
    dump: impl Fn(&mut Process, &str) -> Result<()>,
) -> Result<f64> {
    let directory = tempfile::tempdir()?;
    let (file, mut peak, mut heap, mut count) = (directory.path().join("dump"), 0.0f64, 0.0, 0);
    let times = bench.compare(&["dump", "objects"], |what| {
        // A snapshot leaves ten times the heap's size in malloc's heap, which heaptrace would then read too.
        let mut target = ready(command)?.with_patience(Duration::from_secs(600));
        let begun = Instant::now();
        if *what == "dump" {
            dump(&mut target, &file.to_string_lossy())?;
            let seconds = begun.elapsed().as_secs_f64();
            return std::fs::remove_file(&file).map(|()| seconds).map_err(Into::into);
        }
        let finished = run_command(bench.heaptrace().args([
            "objects",
            "--format=json",
            "-p",
            &target.pid().to_string(),
        ]))?
        .success()?;
        let report = finished.json()?;
        ensure!(report["reading"]["is_outrun"] == false, "the collector has outrun the reading");
        (heap, count) = (
            report["collector"]["live_bytes"].as_f64().unwrap_or(0.0) / MIB,
            report["totals"]["count"].as_u64().unwrap_or(0),
        );
        peak = peak.max(finished.peak_rss as f64 / MIB);
        Ok(finished.elapsed.as_secs_f64())
    })?;
    row(&format!("{name}, {count} objects in {heap:.0} MiB: holders, s"), format!("{:.2}", times[1]));
    row("  its own dump, s", format!("{:.2}", times[0]));
    let allowed = 64.0 + 0.03 * heap;
    verdict("  peak MiB", format!("{peak:.0}"), &format!("under {allowed:.0}"), peak < allowed);
    Ok(times[0].median() / times[1].median())
}

pub fn run(bench: &Bench) -> Result<()> {
    let (program, count) =
        (Program::new(Compiler::Javac, "Holders.java").build()?, bench.size(2_000_000, 200_000));
    for collector in ["G1", "Parallel", "Serial"] {
        let mut java = runtime("java");
        java.args([&format!("-XX:+Use{collector}GC"), "-Xmn64m", "-cp"]).arg(&program).args([
            "Holders",
            "busy",
            &count.to_string(),
        ]);
        let ratio = compare(bench, &format!("Java with {collector}"), &mut java, |target, file| {
            run_command(runtime("jcmd").args([&target.pid().to_string(), "GC.heap_dump", file]))?
                .success()
                .map(drop)
        })?;
        verdict("  times sooner", format!("{ratio:.1}"), "over 1", ratio > 1.0);
    }
    let mut node = runtime("node");
    node.arg(program_source("holders.js")).args(["busy", &(count / 2).to_string()]);
    let ratio = compare(bench, "Node.js", &mut node, |target, file| {
        target.send(file).and_then(|()| target.stdout.line()).map(drop)
    })?;
    verdict("  times sooner", format!("{ratio:.1}"), "over 5, goal 20", ratio > 5.0);
    Ok(())
}
