//! What tracing costs the target, beside bcc's memleak, bpftrace and heaptrack.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use heaptrace_tests::counted::Attach;

use super::traced::Mode;
use super::workload::{Target, Workload};
use super::{Bench, Samples, peers, row, verdict};
use crate::setup::{self, Job};
use crate::shell::say;

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Untraced,
    Heaptrace(Mode),
    Memleak,
    Bpftrace,
    Heaptrack,
}

const TOOLS: [Tool; 6] = [
    Tool::Untraced,
    Tool::Heaptrace(Mode::Exact),
    Tool::Heaptrace(Mode::Sampled),
    Tool::Memleak,
    Tool::Bpftrace,
    Tool::Heaptrack,
];

impl Tool {
    fn name(self) -> String {
        match self {
            Self::Untraced => "untraced".into(),
            Self::Heaptrace(mode) => format!("heaptrace {}", mode.flags().join(" ")),
            Self::Memleak => "bcc memleak".into(),
            Self::Bpftrace => "bpftrace (counts malloc only)".into(),
            Self::Heaptrack => "heaptrack (starts the program)".into(),
        }
    }

    /// The nanoseconds for one operation, in a new process under this tool.
    fn measure(self, bench: &Bench, workload: Workload) -> Result<f64> {
        let work = |target: &mut Target| {
            target.warm_up(Duration::from_millis(200))?;
            target.work(period(bench))
        };
        let outcome = match self {
            Self::Untraced => work(&mut workload.start()?),
            Self::Heaptrace(mode) => under_heaptrace(bench.heaptrace(), mode, workload, work),
            Self::Memleak => peers::memleak(workload, work),
            Self::Bpftrace => peers::bpftrace(workload, work),
            Self::Heaptrack => peers::heaptrack(workload, work),
        };
        outcome.with_context(|| self.name())
    }
}

fn period(bench: &Bench) -> Duration {
    Duration::from_millis(bench.size(1000, 250))
}

fn under_heaptrace(
    heaptrace: Command,
    mode: Mode,
    workload: Workload,
    work: impl FnOnce(&mut Target) -> Result<f64>,
) -> Result<f64> {
    let mut target = workload.start()?;
    let trace = mode.attach_with(heaptrace, &target)?;
    let time = work(&mut target)?;
    mode.check(&trace.stop()?.success()?.json()?, workload, target.operations)?;
    Ok(time)
}

/// The `malloc`/`free` loop, with and without frame pointers, on one thread and on all cores.
pub fn pairs(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let mut thread_counts = vec![1, std::thread::available_parallelism()?.get()];
    thread_counts.dedup();
    for threads in thread_counts {
        let contenders =
            [true, false].map(|frame_pointers| TOOLS.map(|tool| (frame_pointers, tool))).concat();
        let times = bench.compare(&contenders, |&(frame_pointers, tool)| {
            tool.measure(bench, Workload::Loop { frame_pointers, threads })
        })?;
        let (with, without) = times.split_at(TOOLS.len());
        // Only with frame pointers does memleak walk the stack, so that is the run to compare with.
        let memleak = added(with, Tool::Memleak);
        for (build, times) in [("with", with), ("without", without)] {
            say(format!(" {threads} thread(s), {build} frame pointers: ns per pair and thread"));
            for (tool, time) in TOOLS.iter().zip(times) {
                row(&tool.name(), format!("{time:.0}"));
            }
            for (label, mode, required) in [("exact", Mode::Exact, 2.5), ("sampled", Mode::Sampled, 5.0)] {
                let ratio = memleak / added(times, Tool::Heaptrace(mode));
                let label = format!("memleak's added time over heaptrace's, {label}");
                verdict(&label, format!("{ratio:.2}"), &format!("at least {required}"), ratio >= required);
            }
        }
    }
    Ok(())
}

/// The loop under each way of attaching, and under `$HEAPTRACE_BASE` if that names another build.
pub fn exits(bench: &Bench) -> Result<()> {
    let base = std::env::var_os("HEAPTRACE_BASE");
    let builds =
        [Some(("this build", bench.binary.clone().into_os_string())), base.map(|it| ("the base", it))];
    let ways = [("links", Attach::Best), ("tracefs", Attach::Tracefs)];
    let contenders: Vec<_> = builds.iter().flatten().flat_map(|build| ways.map(|way| (build, way))).collect();
    let bench = &Bench { binary: bench.binary.clone(), rounds: bench.rounds * 2, ..*bench };
    for mode in [Mode::Exact, Mode::Sampled] {
        let times = bench.compare(&contenders, |((build, binary), (way, attach))| {
            under_heaptrace(attach.apply(Command::new(binary)), mode, Workload::PLAIN_LOOP, |target| {
                target.warm_up(Duration::from_millis(100))?;
                target.work(period(bench) / 2)
            })
            .with_context(|| format!("{build}, {way}"))
        })?;
        say(format!(" {}: ns per pair", mode.flags().join(" ")));
        for (((build, _), (way, _)), time) in contenders.iter().zip(&times) {
            row(&format!("{build}, {way}"), format!("{time:.0}  x{:.2}", time.median() / times[0].median()));
        }
    }
    Ok(())
}

/// A tool's median less the untraced median. `times` follows [`TOOLS`].
fn added(times: &[Samples], tool: Tool) -> f64 {
    let median =
        |tool| TOOLS.iter().zip(times).find(|(known, _)| **known == tool).map(|(_, time)| time.median());
    median(tool).zip(median(Tool::Untraced)).map_or(f64::NAN, |(traced, untraced)| traced - untraced)
}

/// Debian's `python3` and `redis-server`.
pub fn programs(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let mut tools = TOOLS.to_vec();
    tools.insert(3, Tool::Heaptrace(Mode::Growth));
    for (workload, heading) in [
        (Workload::Python, "python3: µs per batch of records"),
        (Workload::Redis, "redis-server: µs per SET"),
    ] {
        let times = bench.compare(&tools, |tool| Ok(tool.measure(bench, workload)? / 1000.0))?;
        say(format!(" {heading}"));
        for (tool, time) in tools.iter().zip(&times) {
            row(&tool.name(), format!("{time:.2}  x{:.2}", time.median() / times[0].median()));
        }
    }
    Ok(())
}

/// `--growth`: its cost to the loop, and to the system calls of a process that is not traced.
pub fn growth(bench: &Bench) -> Result<()> {
    // A difference of 1% needs more rounds, and one process for both sides.
    let bench = &Bench { binary: bench.binary.clone(), rounds: bench.rounds * 4, ..*bench };
    let (mut target, mut bystander) = (Workload::PLAIN_LOOP.start()?, Workload::PLAIN_LOOP.start()?);
    let results = bench.interleave(&[false, true], |&traced| {
        let trace = traced.then(|| Mode::Growth.attach(bench, &target)).transpose()?;
        target.warm_up(period(bench) / 10)?;
        let pair = target.work(period(bench) / 2)?;
        let call = bystander.order(&format!("syscall {}", period(bench).as_millis() / 5))?;
        if let Some(trace) = trace {
            Mode::Growth.check(&trace.stop()?.success()?.json()?, target.workload, target.operations)?;
        }
        Ok([pair, call])
    })?;
    let column =
        |side: usize, index: usize| results[side].iter().map(|result| result[index]).collect::<Samples>();
    row("ns per pair, untraced", format!("{:.2}", column(0, 0)));
    row("ns per pair, under --growth", format!("{:.2}", column(1, 0)));
    let rounds = results[0].iter().zip(&results[1]);
    let slowdown: Samples =
        rounds.map(|(untraced, traced)| (traced[0] / untraced[0] - 1.0) * 100.0).collect();
    verdict("slowdown within a round, %", &slowdown, "under 2", slowdown.median() < 2.0);
    row("another process's getppid, ns, with no trace", column(0, 1));
    row("another process's getppid, ns, during the trace", column(1, 1));
    Ok(())
}
