//! The time and the memory that finding the holders takes, and what it costs a busy target.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::ready;
use heaptrace_tests::{Finished, Process, Program, program_source, run as run_command};

use super::fast::Pairs;
use super::{Bench, Samples, row, verdict};
use crate::cache;
use crate::shell::Run;

const MIB: f64 = (1 << 20) as f64;

fn install_guppy() -> Result<PathBuf> {
    let directory = cache::once("guppy", "1", |directory| {
        Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(directory).run()?;
        Command::new(directory.join("bin/pip")).args(["install", "--quiet", "guppy3"]).run()
    })?;
    Ok(directory.join("bin/python3"))
}

fn start(python: &Path, shape: &str, count: u64) -> Result<Process> {
    let mut command = match shape {
        "dict" | "list" => Command::new(python),
        _ => Program::c("big_heap.c").flags(["-O2"]).command()?,
    };
    command.args(matches!(shape, "dict" | "list").then(|| program_source("bench/kept.py")));
    ready(command.args([shape, &count.to_string()]))
}

fn read(bench: &Bench, target: &Process) -> Result<Finished> {
    run_command(bench.heaptrace().args([
        "objects",
        "--no-stop",
        "--format=json",
        "-p",
        &target.pid().to_string(),
    ]))?
    .success()
}

/// `meanwhile` runs between the target's two answers.
fn ask(target: &mut Process, order: &str, meanwhile: impl FnOnce(&mut Process) -> Result<()>) -> Result<f64> {
    target.send(order)?;
    target.stdout.wait_for("working")?;
    meanwhile(target)?;
    Ok(target.stdout.line()?.parse()?)
}

pub fn run(bench: &Bench) -> Result<()> {
    let (python, most) = (install_guppy()?, bench.size(10_000_000, 1_000_000));
    for shape in ["dict", "list", "ordered", "shuffled"] {
        let mut per_object = Vec::new();
        for count in [most / 10, most] {
            let mut target = start(&python, shape, count)?;
            let runs = Vec::from_iter((0..bench.rounds).map(|_| read(bench, &target)));
            let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
            let report = runs[0].json()?;
            let (heap, found) = (
                report["reading"]["heap_bytes"].as_f64().context("no size")?,
                report["holders"][0]["count"].as_u64(),
            );
            ensure!(
                found >= Some(count / 2 - 100),
                "the largest holder has only {found:?} of {count} objects"
            );
            let seconds = Samples::from_iter(runs.iter().map(|run| run.elapsed.as_secs_f64()));
            row(&format!("{shape}, {count} objects in {:.0} MiB: s", heap / MIB), format!("{seconds:.2}"));
            let (peak, allowed) = (
                runs.iter().map(|run| run.peak_rss).max().unwrap_or(0) as f64 / MIB,
                64.0 + 0.03 * heap / MIB,
            );
            verdict("  peak MiB", format!("{peak:.0}"), &format!("under {allowed:.0}"), peak < allowed);
            per_object.push(seconds.median() / count as f64);
            if shape == "dict" {
                let times = bench.compare(&[true, false], |is_guppy| match is_guppy {
                    true => ask(&mut target, "heap", |_| Ok(())),
                    false => Ok(read(bench, &target)?.elapsed.as_secs_f64()),
                })?;
                let ratio = times[0].median() / times[1].median();
                row("  guppy's heap(), s", format!("{:.2}", times[0]));
                verdict("  times sooner", format!("{ratio:.1}"), "over 1, goal 5", ratio > 1.0);
            }
        }
        let growth = per_object[1] / per_object[0];
        verdict(
            "  time per object, over that of a tenth as many",
            format!("{growth:.2}"),
            "under 1.5",
            growth < 1.5,
        );
    }
    let mut target = start(&python, "dict", most / 3)?;
    let length = read(bench, &target)?.elapsed.max(Duration::from_millis(100));
    let pairs = Pairs::measure(bench, |is_read| {
        ask(&mut target, "work", |target| {
            match is_read {
                true => drop(read(bench, target)?),
                false => std::thread::sleep(length),
            }
            target.send("")
        })
    })?;
    verdict("a busy target while it is read", pairs.describe(), "under 5%", pairs.percent().median() < 5.0);
    Ok(())
}
