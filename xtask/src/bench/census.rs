//! `scan` and `objects` on large cores, read from the page cache; and the pause of `objects -p`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::cores::kernel_core;
use heaptrace_tests::{Finished, Process, Program, run, workspace};
use tempfile::TempDir;

use super::{Bench, Samples, row, verdict};

const MIB: f64 = (1 << 20) as f64;

/// The core lasts as long as the directory.
fn core(kind: &str, size: u64) -> Result<(TempDir, PathBuf)> {
    let directory = tempfile::tempdir_in(workspace().join("target"))?;
    let program = Program::c("big_heap.c").flags(["-O2"]).build()?;
    let core = kernel_core(&program, &[kind, &size.to_string()], directory.path())?;
    // Writing it back would otherwise compete with the measurements.
    std::fs::File::open(&core)?.sync_all()?;
    Ok((directory, core))
}

/// Reads a file once. That also brings back what the kernel has dropped from the page cache.
fn read(core: &Path) -> Result<Finished> {
    run(Command::new("dd").arg(format!("if={}", core.display())).args(["of=/dev/null", "bs=256k"]))?.success()
}

fn seconds(runs: &[Finished]) -> Samples {
    runs.iter().map(|run| run.elapsed.as_secs_f64()).collect()
}

fn peak(runs: &[Finished]) -> f64 {
    runs.iter().map(|run| run.peak_rss).max().unwrap_or(0) as f64
}

fn scan_of(bench: &Bench, core: &Path, flags: &[&str]) -> Result<Finished> {
    run(bench.heaptrace().arg("scan").arg(core).args(flags))?.success()
}

pub fn scan(bench: &Bench) -> Result<()> {
    let sorter = Program::rust("sort_words.rs").flags(["-O"]).build()?;
    let mib = bench.size(2048, 64);
    for (kind, size, label) in [("ordered", mib << 14, "records"), ("noise", mib, "random words")] {
        let (_directory, core) = core(kind, size)?;
        let runs = bench.interleave(&[false, true], |sort| {
            read(&core)?;
            if *sort { run(Command::new(&sorter).arg(&core))?.success() } else { scan_of(bench, &core, &[]) }
        })?;
        // The sorter also counts the core's headers.
        let raw = scan_of(bench, &core, &["--raw"])?.stdout;
        ensure!(raw == runs[1][0].stdout, "scan disagrees with sorting:\n{raw}\n{}", runs[1][0].stdout);
        let (ours, theirs) = (seconds(&runs[0]), seconds(&runs[1]));
        let cores: Samples = runs[0].iter().map(|run| run.cpu.div_duration_f64(run.elapsed)).collect();
        row(&format!("{mib} MiB of {label}: read, sort and count, s"), format!("{theirs:.2}"));
        row("  scan, s", format!("{ours:.2}"));
        row("  cores that scan kept busy", cores);
        let ratio = theirs.median() / ours.median();
        verdict("  times faster", format!("{ratio:.1}"), "at least 3", ratio >= 3.0);
    }
    let (_directory, core) = core("noise", 2 * mib)?;
    let run = [scan_of(bench, &core, &["-n", "10000"])?];
    let (label, peak) = (format!("{} MiB of random words, -n 10000: peak MiB", 2 * mib), peak(&run) / MIB);
    verdict(&label, format!("{peak:.0}"), "under 1024", peak < 1024.0);
    row("  scan, s (one run)", format!("{:.2}", seconds(&run).median()));
    Ok(())
}

pub fn objects(bench: &Bench) -> Result<()> {
    let most = bench.size(10_000_000, 400_000);
    for kind in ["ordered", "shuffled"] {
        let mut per_block = Vec::new();
        for count in [most / 4, most] {
            let (_directory, core) = core(kind, count)?;
            let runs = bench.interleave(&[false, true], |only_read| {
                read(&core)?;
                match only_read {
                    true => read(&core),
                    false => {
                        run(bench.heaptrace().args(["objects", "--format", "json"]).arg(&core))?.success()
                    }
                }
            })?;
            let lost = runs[0][0].json()?["totals"]["unreachable_count"].as_u64().context("no total")?;
            ensure!(lost.abs_diff(count / 2) <= 100, "{lost} of {count} blocks are unreachable, not half");
            let (ours, reading) = (seconds(&runs[0]), seconds(&runs[1]));
            per_block.push(ours.median() / count as f64);
            if count == most {
                row(&format!("{count} blocks, {kind}: reading the core, s"), format!("{reading:.3}"));
                row("  objects, s", format!("{ours:.3}"));
                let (ratio, bytes) = (ours.median() / reading.median(), peak(&runs[0]) / count as f64);
                verdict("  times the reading", format!("{ratio:.1}"), "under 10", ratio < 10.0);
                verdict("  peak bytes per block", format!("{bytes:.1}"), "at most 48", bytes <= 48.0);
            }
        }
        let growth = per_block[1] / per_block[0];
        verdict(
            "  time per block, over that of a quarter as many",
            format!("{growth:.2}"),
            "under 1.5",
            growth < 1.5,
        );
    }
    Ok(())
}

/// The target times its own pause.
pub fn pause(bench: &Bench) -> Result<()> {
    let count: u64 = bench.size(32 << 20, 400_000);
    let mut command = Program::c("big_heap.c").flags(["-O2"]).command()?;
    let mut target = Process::spawn(command.args(["ordered", &count.to_string(), "timed"]))?;
    target.stdout.wait_for("ready")?;
    let pid = target.pid().to_string();
    let mut longest_pause = || -> Result<f64> {
        target.send("")?;
        Ok(target.stdout.line()?.parse::<f64>()? / 1e6)
    };
    let runs = bench.interleave(&[None, Some("--no-copy")], |flag| {
        longest_pause()?;
        let finished = run(bench
            .heaptrace()
            .args(["objects", "--format=json", "--max-pause=1h", "-p", &pid])
            .args(flag))?
        .success()?;
        let (pause, census) = (longest_pause()?, finished.json()?);
        ensure!(
            flag.is_some() || finished.stderr.contains("to copy"),
            "no copy was taken: {}",
            finished.stderr
        );
        let lost = census["totals"]["unreachable_count"].as_u64().context("no total")?;
        ensure!(lost.abs_diff(count / 2) <= 100, "{lost} of {count} blocks are unreachable, not half");
        let expected = census["expected_pause_ms"].as_f64().context("no expected pause")? / 1e3;
        Ok([pause, expected / pause, finished.elapsed.as_secs_f64(), finished.peak_rss as f64 / MIB])
    })?;
    let column = |way: usize, index: usize| Samples::from_iter(runs[way].iter().map(|run| run[index]));
    for (way, label) in ["copied", "in place"].into_iter().enumerate() {
        row(&format!("{count} blocks of 64 B, {label}: pause, s"), format!("{:.3}", column(way, 0)));
        row("  the announced pause over the real one", format!("{:.2}", column(way, 1)));
        row("  the whole command, s", format!("{:.2}", column(way, 2)));
        row("  peak MiB", format!("{:.0}", column(way, 3)));
    }
    let ratios: Samples =
        runs[0].iter().zip(&runs[1]).map(|(copied, in_place)| copied[0] / in_place[0]).collect();
    verdict(
        "the pause with a copy over that in place",
        format!("{ratios:.2}"),
        "at most 0.5",
        ratios.median() <= 0.5,
    );
    Ok(())
}
