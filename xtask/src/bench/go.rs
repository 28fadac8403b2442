//! The time that reading a Go process takes, beside one of its own collections.

use anyhow::{Context, Result};
use heaptrace_tests::{Finished, Process, Program, run as run_command};
use serde_json::Value;

use super::{Bench, row, verdict};

const MIB: f64 = (1 << 20) as f64;

fn read(bench: &Bench, target: &Process, words: &str) -> Result<Finished> {
    let mut command = bench.heaptrace();
    run_command(command.args(words.split(' ')).args(["--format=json", "-p", &target.pid().to_string()]))?
        .success()
}

pub fn run(bench: &Bench) -> Result<()> {
    let (plain, most) =
        (Program::go("holders.go").flags(["holders_profile.go"]), bench.size(10_000_000, 1_000_000));
    let stripped = plain.clone().flags(["-ldflags=-s -w"]);
    for (name, program, shape, count) in [
        ("map", &plain, "map", most / 10),
        ("map", &plain, "map", most),
        ("stripped map", &stripped, "map", most),
        ("list", &plain, "list", most),
        ("stripped goroutines", &stripped, "goroutines", most / 100),
    ] {
        let mut target = Process::spawn(program.command()?.args([shape, &count.to_string()]))?;
        target.stdout.line()?;
        let (mut peak, mut heap) = (0.0f64, 0.0);
        let times = bench.compare(&["collect", "objects", "--track-free --holder-time=0"], |words| {
            if *words == "collect" {
                target.send(words)?;
                return serde_json::from_str::<Value>(&target.stdout.line()?)?["seconds"]
                    .as_f64()
                    .context("no time");
            }
            let finished = read(bench, &target, words)?;
            heap = finished.json()?["reading"]["heap_bytes"].as_f64().map_or(heap, |it| it / MIB);
            peak = peak.max(finished.peak_rss as f64 / MIB);
            Ok(finished.elapsed.as_secs_f64())
        })?;
        row(&format!("{name}, {count} in {heap:.0} MiB: holders, s"), format!("{:.2}", times[1]));
        row("  one collection, s", format!("{:.3}", times[0]));
        let (ratio, allowed) = (times[1].median() / times[0].median(), 64.0 + 0.03 * heap);
        verdict("  times as long", format!("{ratio:.1}"), "under 10, goal 3", ratio < 10.0);
        verdict("  lines and goroutines, s", format!("{:.2}", times[2]), "under 1", times[2].median() < 1.0);
        verdict("  peak MiB", format!("{peak:.0}"), &format!("under {allowed:.0}"), peak < allowed);
    }
    Ok(())
}
