//! heaptrace's own time and memory.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heaptrace_tests::Trace;

use super::traced::Mode;
use super::workload::Workload;
use super::{Bench, Samples, row, verdict};

const MIB: f64 = (1 << 20) as f64;

pub fn run(bench: &Bench) -> Result<()> {
    on_python(bench)?;
    per_live_block(bench)
}

/// As a user would: attach to a busy `python3`, wait, press Ctrl-C and read the text report.
fn on_python(bench: &Bench) -> Result<()> {
    let runs = bench.interleave(&[()], |()| {
        let mut target = Workload::Python.start()?;
        let pid = target.process.pid().to_string();
        target.process.send("run 600000")?;
        let start = Instant::now();
        let trace = Trace::start(bench.heaptrace().args(["-p", &pid, "--track-free"]))?;
        let ready = start.elapsed();
        std::thread::sleep(Duration::from_secs(bench.size(5, 1)));
        let start = Instant::now();
        let report = trace.stop()?.success()?;
        let reported = start.elapsed();
        ensure!(
            report.stdout.contains("_PyEval_EvalFrameDefault"),
            "no stack of python3:\n{}",
            report.stdout
        );
        Ok([ready.as_secs_f64(), reported.as_secs_f64(), report.peak_rss as f64 / MIB])
    })?;
    let limits =
        [("seconds until `Tracing`", 1.0), ("seconds from SIGINT to exit", 2.0), ("peak resident MiB", 64.0)];
    for (index, (label, limit)) in limits.into_iter().enumerate() {
        let figure: Samples = runs[0].iter().map(|run| run[index]).collect();
        verdict(
            &format!("python3: {label}"),
            format!("{figure:.2}"),
            &format!("under {limit}"),
            figure.median() < limit,
        );
    }
    Ok(())
}

/// A table that doubles is dearest just after it has grown, so the sizes span a doubling.
fn per_live_block(bench: &Bench) -> Result<()> {
    let sizes: &[u64] = bench.size(&[0, 2_500_000, 3_200_000, 4_000_000, 5_000_000], &[0, 1_000_000]);
    let peaks = bench.compare(sizes, |&blocks| {
        let mut target = Workload::PLAIN_LOOP.start()?;
        let trace = Mode::Exact.attach(bench, &target)?;
        // Sends events through the ring, so that its pages count in the run with no blocks too.
        target.warm_up(Duration::from_secs(1))?;
        if blocks > 0 {
            target.order(&format!("hold {blocks}"))?;
        }
        let report = trace.stop()?.success()?;
        let profile = report.json()?;
        Mode::Exact.check(&profile, target.workload, target.operations)?;
        ensure!(
            profile["totals"]["live_count"].as_u64() >= Some(blocks),
            "too few live: {}",
            profile["totals"]
        );
        Ok(report.peak_rss as f64)
    })?;
    let base = peaks[0].median();
    row("loop: peak resident MiB with no live block", format!("{:.1}", base / MIB));
    for (blocks, peak) in sizes.iter().zip(&peaks).skip(1) {
        let each = (peak.median() - base) / *blocks as f64;
        verdict(
            &format!("peak bytes for each of {blocks} live blocks"),
            format!("{each:.1}"),
            "at most 64",
            each <= 64.0,
        );
    }
    Ok(())
}

/// Ten minutes on a `python3` whose heap does not grow.
pub fn steady(bench: &Bench) -> Result<()> {
    let step = Duration::from_secs(bench.size(60, 1));
    let mut target = Workload::Python.start()?;
    let trace = Mode::Exact.attach(bench, &target)?;
    let mut resident = Vec::new();
    for steps in 1..=10 {
        target.work(step)?;
        let now = trace.memory("VmRSS")? as f64 / MIB;
        row(&format!("resident MiB after {:?}", step * steps), format!("{now:.1}"));
        resident.push(now);
    }
    Mode::Exact.check(&trace.stop()?.success()?.json()?, target.workload, target.operations)?;
    let growth = resident.iter().copied().collect::<Samples>().max() - resident[0];
    verdict("most MiB above the first reading", format!("{growth:.2}"), "flat, under 1", growth < 1.0);
    Ok(())
}
