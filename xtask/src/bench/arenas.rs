//! How long `heaptrace arenas` stops its target, beside the time that the target's own `mallinfo2`
//! holds the arena's lock for the same walk.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::{Process, Program};
use serde_json::Value;

use super::{Bench, Samples, row, verdict};

struct Measured {
    pause_ms: Samples,
    whole_ms: Samples,
    mallinfo_ms: Samples,
}

fn measure(bench: &Bench, commands: &[String]) -> Result<Measured> {
    let mut target = Process::spawn(&mut Program::c("arenas.c").flags(["-O1", "-fno-builtin"]).command()?)?;
    target.stdout.wait_for("ready")?;
    for command in commands {
        target.send(command)?;
        target.stdout.wait_for("ok")?;
    }
    let mut rounds = Vec::new();
    for _ in 0..bench.rounds {
        let asked = Instant::now();
        target.send("info")?;
        let own: Value = serde_json::from_str(&target.stdout.line()?)?;
        let mallinfo = asked.elapsed();
        let mut arenas = bench.heaptrace();
        arenas.args(["arenas", "--format=json", "-p", &target.pid().to_string()]);
        let finished = heaptrace_tests::run(&mut arenas)?.success()?;
        let reading = finished.json()?;
        let agrees =
            ["ordblks", "smblks", "fordblks"].iter().all(|field| reading["mallinfo"][field] == own[field]);
        ensure!(agrees && reading["exact"] == true, "the reading is not the target's {own}: {reading}");
        let pause =
            reading["pauses_ms"].as_array().context("no pauses")?.iter().filter_map(Value::as_f64).sum();
        rounds.push([pause, finished.elapsed.as_secs_f64() * 1e3, mallinfo.as_secs_f64() * 1e3]);
    }
    let column = |index: usize| rounds.iter().map(|round| round[index]).collect();
    Ok(Measured { pause_ms: column(0), whole_ms: column(1), mallinfo_ms: column(2) })
}

fn show(label: &str, measured: &Measured, limit_ms: f64) {
    let Measured { pause_ms, whole_ms, mallinfo_ms } = measured;
    verdict(
        &format!("{label}: pause, ms"),
        pause_ms,
        &format!("under {limit_ms}"),
        pause_ms.median() < limit_ms,
    );
    row("  the whole command, ms", whole_ms);
    row("  the target's own mallinfo2, ms", mallinfo_ms);
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut ordinary = vec!["mix 20000 1".to_owned()];
    ordinary.extend((0..8).map(|seed| format!("thread mix 5000 {seed}")));
    show("60,000 blocks in 9 arenas, half freed", &measure(bench, &ordinary)?, 10.0);

    // Every other block is freed, so that none merge.
    let freed = |chunks: u64, size: u64, shuffled: bool| {
        let blocks = 2 * chunks;
        let mut commands = vec![format!("allocate {blocks} {size}"), format!("free 2 {blocks}")];
        commands.splice(1..1, shuffled.then(|| format!("shuffle {blocks}")));
        measure(bench, &commands)
    };
    let many = bench.size(1_000_000, 20_000);
    show(&format!("{many} free of 200 B, freed in order"), &freed(many, 200, false)?, 250.0);
    show(&format!("{many} free of 40 B, in fast bins, at random"), &freed(many, 40, true)?, 250.0);
    show(&format!("{many} free of 2 KB, one a page, at random"), &freed(many, 2040, true)?, 250.0);
    let (large, small) = (freed(many, 200, true)?, freed(many / 4, 200, true)?);
    show(&format!("{many} free of 200 B, at random"), &large, 250.0);
    for (what, large, small) in
        [("pause", &large.pause_ms, &small.pause_ms), ("time", &large.whole_ms, &small.whole_ms)]
    {
        let ratio = large.median() / small.median();
        verdict(
            &format!("{what} for 4 times the free chunks"),
            format!("{ratio:.1}x"),
            "4x, and a quarter for noise",
            ratio <= 5.0,
        );
    }
    Ok(())
}
