//! What `--fast` costs, beside jemalloc's profiler, heaptrack and memleak.
//!
//! A few percent is less than two processes differ by, so traced and untraced windows of one process take turns.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::Trace;
use heaptrace_tests::counted::{self, Counts};

use super::traced::Mode;
use super::workload::{Target, Workload};
use super::{Bench, Samples, peers, row, verdict};
use crate::setup::{self, Job};
use crate::shell::say;

/// Nanoseconds for an operation in neighbouring windows: without a tool, and with it.
pub struct Pairs(Vec<(f64, f64)>);

impl Pairs {
    pub fn measure(bench: &Bench, mut window: impl FnMut(bool) -> Result<f64>) -> Result<Self> {
        let bench = Bench { binary: bench.binary.clone(), rounds: bench.rounds * 6, ..*bench };
        let times = bench.interleave(&[false, true], |with_tool| window(*with_tool))?;
        Ok(Self(times[0].iter().copied().zip(times[1].iter().copied()).collect()))
    }

    fn added(&self) -> Samples {
        self.0.iter().map(|(plain, traced)| traced - plain).collect()
    }

    pub fn percent(&self) -> Samples {
        self.0.iter().map(|(plain, traced)| (traced / plain - 1.0) * 100.0).collect()
    }

    pub fn describe(&self) -> String {
        let plain: Samples = self.0.iter().map(|(plain, _)| *plain).collect();
        let (percent, [low, high]) = (self.percent(), self.percent().middle_half());
        format!(
            "{:+.1}% (middle half {low:.1} to {high:.1}); {:.1} ns added to {:.1}",
            percent.median(),
            self.added().median(),
            plain.median()
        )
    }
}

pub fn window(bench: &Bench, target: &mut Target) -> Result<f64> {
    target.warm_up(Duration::from_millis(50))?;
    target.work(Duration::from_millis(bench.size(300, 100)))
}

pub fn under_gate(bench: &Bench, target: Target) -> Result<Pairs> {
    in_turns(bench, Mode::Fast, target)
}

pub fn in_turns(bench: &Bench, mode: Mode, mut target: Target) -> Result<Pairs> {
    let pairs = Pairs::measure(bench, |is_traced| {
        let (trace, before) =
            (is_traced.then(|| mode.attach(bench, &target)).transpose()?, target.operations);
        let time = window(bench, &mut target)?;
        if let Some(trace) = trace {
            mode.check(&trace.stop()?.success()?.json()?, target.workload, target.operations - before)?;
        }
        Ok(time)
    })?;
    target.end().map(|_| pairs)
}

fn on_jemalloc(workload: Workload, settings: &str) -> Result<Target> {
    let words = ["LD_PRELOAD=libjemalloc.so.2".to_owned(), format!("MALLOC_CONF={settings}")];
    workload.start_under(|_| words.map(PathBuf::from).into())
}

/// It can be switched on only at the start, so here the windows are of two processes.
fn under_jemallocs_profiler(bench: &Bench, workload: Workload) -> Result<Pairs> {
    let scratch = tempfile::tempdir()?;
    let profiling = format!("prof:true,prof_final:true,prof_prefix:{}/heap", scratch.path().display());
    let mut targets = [on_jemalloc(workload, "")?, on_jemalloc(workload, &profiling)?];
    let pairs = Pairs::measure(bench, |is_profiled| window(bench, &mut targets[usize::from(is_profiled)]))?;
    targets.into_iter().try_for_each(|target| target.end().map(drop))?;
    ensure!(fs::read_dir(scratch.path())?.next().is_some(), "jemalloc wrote no profile");
    Ok(pairs)
}

/// Prints what heaptrack and memleak cost, and gives the time that heaptrack adds.
fn other_tracers(bench: &Bench, workload: Workload) -> Result<f64> {
    // heaptrack holds a program up at first, while it reads symbols.
    let work =
        |target: &mut Target| target.warm_up(Duration::from_secs(1)).and_then(|()| window(bench, target));
    let times = bench.compare(&["untraced", "heaptrack", "memleak"], |tool| match *tool {
        "untraced" => work(&mut workload.start()?),
        "heaptrack" => peers::heaptrack(workload, work),
        _ => peers::memleak(workload, work),
    })?;
    let plain = times[0].median();
    for (tool, time) in [("heaptrack", times[1].median()), ("bcc memleak", times[2].median())] {
        row(tool, format!("x{:.2}; {:.0} ns added to {plain:.0}", time / plain, time - plain));
    }
    Ok(times[1].median() - plain)
}

pub fn on_the_loop(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let threads = std::thread::available_parallelism()?.get();
    let alone = under_gate(bench, Workload::PLAIN_LOOP.start()?)?;
    row("--fast, one thread", alone.describe());
    let together = under_gate(bench, Workload::Loop { frame_pointers: false, threads }.start()?)?;
    row(&format!("--fast, {threads} threads"), together.describe());
    let lead = other_tracers(bench, Workload::PLAIN_LOOP)? / alone.added().median();
    verdict("heaptrack's added time over --fast's", format!("{lead:.0}"), "at least 50", lead >= 50.0);
    let scaling = together.added().median() / alone.added().median();
    verdict(
        "added time on every core over that on one",
        format!("{scaling:.2}"),
        "at most 1.5",
        scaling <= 1.5,
    );
    Ok(())
}

pub fn on_programs(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    for (workload, heading, most) in [
        (Workload::Redis, "redis-server, for a SET pipelined 16 deep", 5.0),
        (Workload::Python, "python3 with PYTHONMALLOC=malloc, for a batch of records", 12.0),
    ] {
        say(format!(" {heading}"));
        for (allocator, target) in [("glibc", workload.start()?), ("jemalloc", on_jemalloc(workload, "")?)] {
            let pairs = under_gate(bench, target)?;
            let is_met = pairs.percent().median() < most;
            verdict(&format!("--fast on {allocator}"), pairs.describe(), &format!("under {most}%"), is_met);
        }
        row("jemalloc's profiler", under_jemallocs_profiler(bench, workload)?.describe());
        other_tracers(bench, workload)?;
    }
    Ok(())
}

/// The resident bytes of the gates, of their data, and of the pages of code that have been copied.
fn added_memory(pid: u32) -> Result<u64> {
    let (mut sum, mut field, mut follows_gate) = (0, "", false);
    for line in fs::read_to_string(format!("/proc/{pid}/smaps"))?.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if !words[0].ends_with(':') {
            let is_gate = line.contains("heaptrace-gate");
            let is_code = words[1].contains('x');
            field = if is_gate || follows_gate {
                "Rss:"
            } else if is_code {
                "Anonymous:"
            } else {
                ""
            };
            follows_gate = is_gate;
        } else if words[0] == field {
            sum += words[1].parse::<u64>()? << 10;
        }
    }
    Ok(sum)
}

pub fn footprint(bench: &Bench) -> Result<()> {
    let attach = |pid: u32| {
        Trace::start(
            bench
                .heaptrace()
                .args(["-p", &pid.to_string(), "--format", "json", "--internal-stats"])
                .args(Mode::Fast.flags()),
        )
    };
    let pauses = bench.compare(&[()], |()| {
        let target = counted::start("family.c", &["many-threads", "100"])?;
        let profile = attach(target.pid())?.stop()?.success()?.json()?;
        Ok(profile["internal"]["counters"]["longest_pause_us"].as_f64().context("no pause is reported")?
            / 1000.0)
    })?;
    verdict(
        "pause to map and patch, 100 idle threads, ms",
        &pauses[0],
        "under 20",
        pauses[0].median() < 20.0,
    );
    for gibibytes in [1, bench.size(16, 2)] {
        let mut target = counted::start("sampled.c", &["vast", &(gibibytes << 14).to_string()])?;
        let _trace = attach(target.pid())?;
        Counts::after_work(&mut target)?;
        let added = added_memory(target.pid())? >> 10;
        verdict(
            &format!("KiB added to a target with {gibibytes} GiB live"),
            added,
            "under 4096",
            added < 4096,
        );
    }
    Ok(())
}
