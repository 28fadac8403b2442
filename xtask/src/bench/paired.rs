//! Small costs, measured while a traced and an untraced process share one CPU. Whatever slows the machine slows both.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::Attach;
use heaptrace_tests::{Trace, run as run_command};

use super::workload::{Target, Workload};
use super::{Bench, cpu_ns, row, verdict};
use crate::setup::{self, Job};
use crate::shell::say;

type Tool<'a> = &'a dyn Fn(u32) -> Result<Option<Trace>>;

struct Cost {
    /// The geometric mean of the ratios, and its standard error, as percentages.
    percent: f64,
    error: f64,
    /// heaptrace's own time, in percent of the target's.
    collector: f64,
}

impl std::fmt::Display for Cost {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:+.1}% ± {:.1}; collector {:.1}%", self.percent, self.error, self.collector)
    }
}

/// Each one's CPU time for an operation, and in all.
fn work_together(targets: &mut [Target; 2], time: Duration) -> Result<[[f64; 2]; 2]> {
    let work = |target: &mut Target| {
        let (before, operations) = (cpu_ns(target.process.pid())?, target.operations);
        target.work(time)?;
        let used = cpu_ns(target.process.pid())? - before;
        anyhow::Ok([used / (target.operations - operations) as f64, used])
    };
    let [first, second] = targets;
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(second));
        Ok([work(first)?, other.join().ok().context("a workload has failed")??])
    })
}

fn pair(workload: Workload, variables: [&[&str]; 2]) -> Result<[Target; 2]> {
    let start = |variables: &[&str]| {
        let words = variables.iter().chain(&["taskset", "-c", "0"]).map(PathBuf::from);
        workload.start_under(|_| words.collect())
    };
    Ok([start(variables[0])?, start(variables[1])?])
}

/// With `swaps` each has the tool in turn, so that what the two differ by cancels. Otherwise the second has its own.
fn measure(bench: &Bench, targets: &mut [Target; 2], tool: Tool, swaps: bool) -> Result<Cost> {
    let (mut logs, mut collector, mut used) = (Vec::new(), 0.0, 0.0);
    for _ in 0..2 * bench.rounds {
        let mut sum = 0.0;
        for traced in if swaps { [0, 1] } else { [1, 1] } {
            let trace = tool(targets[traced].process.pid())?;
            work_together(targets, Duration::from_millis(150))?;
            let own = || trace.as_ref().map_or(Ok(0.0), |trace| cpu_ns(trace.pid()));
            let (before, times) =
                (own()?, work_together(targets, Duration::from_millis(bench.size(500, 100)))?);
            (collector, used) = (collector + own()? - before, used + times[traced][1]);
            sum += (times[traced][0] / times[1 - traced][0]).ln();
            if let Some(trace) = trace {
                let report = trace.stop()?.success()?.json()?;
                ensure!(report["lost"]["events"].as_u64().unwrap_or(0) == 0, "events were lost");
            }
        }
        logs.push(sum / 2.0);
    }
    let count = logs.len() as f64;
    let mean = logs.iter().sum::<f64>() / count;
    let variance = logs.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let error = 100.0 * mean.exp() * (variance / count).sqrt();
    Ok(Cost { percent: 100.0 * mean.exp_m1(), error, collector: 100.0 * collector / used })
}

pub fn run(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let start = |mut command: Command, pid: u32, words: &str| {
        command.args(words.split(' ')).args(["-p", &pid.to_string(), "--format", "json"]);
        let trace = Trace::start(&mut command)?;
        run_command(Command::new("taskset").args(["-apc", "1", &trace.pid().to_string()]))?;
        Ok(Some(trace))
    };
    let fast: Tool = &|pid| start(bench.heaptrace(), pid, "--fast --track-free");
    let confined = || Attach::Recorder.apply(bench.heaptrace());
    let no_probes: Tool = &|pid| start(confined(), pid, "--fast --track-free");
    let exact: Tool = &|pid| start(confined(), pid, "--fast --track-free --sample-bytes 0");
    let why: Tool = &|pid| start(bench.heaptrace(), pid, "why");
    let scratch = tempfile::tempdir()?;
    let profiling = format!("MALLOC_CONF=prof:true,prof_prefix:{}/heap", scratch.path().display());
    const JEMALLOC: &str = "LD_PRELOAD=libjemalloc.so.2";

    for (workload, heading, default, most) in [
        (Workload::Redis, "redis-server, for a SET pipelined 16 deep", JEMALLOC, 2.0),
        (
            Workload::Python,
            "python3 with its default allocator, for a batch of records",
            "PYTHONMALLOC=pymalloc",
            5.0,
        ),
    ] {
        say(format!(" {heading}"));
        let targets = &mut pair(workload, [&[default]; 2])?;
        row("control, with no trace", measure(bench, targets, &|_| Ok(None), true)?.to_string());
        let mut tools = vec![("--fast", fast, most), ("--fast with no probes", no_probes, most)];
        if workload == Workload::Redis {
            tools.extend([("why", why, 3.0), ("exact, attached", exact, 120.0)]);
        }
        for (name, tool, most) in tools {
            let cost = measure(bench, targets, tool, true)?;
            verdict(name, &cost, &format!("under {most}%"), cost.percent < most);
        }
        if workload == Workload::Redis {
            let profiled = &mut pair(workload, [&[JEMALLOC], &[JEMALLOC, &profiling]])?;
            row("jemalloc's profiler", measure(bench, profiled, &|_| Ok(None), false)?.to_string());
        }
    }
    Ok(())
}
