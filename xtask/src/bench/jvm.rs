//! How soon a JVM is traced, and what `--fast` costs one that does little but call zlib.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::fast::{under_gate, window};
use super::traced::Mode;
use super::workload::Workload;
use super::{Bench, verdict};

pub fn run(bench: &Bench) -> Result<()> {
    let mut target = Workload::Zlib.start()?;
    target.warm_up(Duration::from_secs(3))?;
    let modes = [Mode::Exact, Mode::Fast];
    let times = bench.compare(&modes, |mode| {
        let begun = Instant::now();
        let trace = mode.attach(bench, &target)?;
        let seconds = begun.elapsed().as_secs_f64();
        window(bench, &mut target)?;
        ensure!(trace.stop()?.success()?.stdout.contains("Zlib.roundTrip"), "no stack has the Java method");
        Ok(seconds)
    })?;
    for (mode, time) in modes.iter().zip(&times) {
        let label = format!("seconds to Tracing with {}", mode.flags().join(" "));
        verdict(&label, time, "under 2", time.median() < 2.0);
    }
    let pairs = under_gate(bench, target)?;
    verdict(
        "--fast, on a round trip through zlib",
        pairs.describe(),
        "under 3%",
        pairs.percent().median() < 3.0,
    );
    Ok(())
}
