//! `cargo xtask bench`: one file for each benchmark, listed in [`BENCHMARKS`].
//!
//! A benchmark starts programs with the test harness, whose `Finished` has the elapsed time, the
//! CPU time and the peak resident size. It fails when a run is not valid. A missed target is printed.

mod arenas;
mod census;
mod fast;
mod footprint;
mod go;
mod holders;
mod jvm;
mod ledger;
mod log;
mod managed;
mod overhead;
mod overnight;
mod paired;
mod peers;
mod preload;
mod python;
mod reports;
mod samples;
mod traced;
mod why;
mod workload;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use samples::Samples;

use crate::shell::{note, say};

struct Benchmark {
    name: &'static str,
    about: &'static str,
    /// Whether it runs when no benchmark is named.
    by_default: bool,
    run: fn(&Bench) -> Result<()>,
}

const BENCHMARKS: &[Benchmark] = &[
    Benchmark {
        name: "fast",
        about: "the slowdown of redis-server and python3 under --fast, beside jemalloc's profiler and other tracers",
        by_default: true,
        run: fast::on_programs,
    },
    Benchmark {
        name: "small-costs",
        about: "what --fast and why cost redis-server and python3 while an untraced twin shares their CPU",
        by_default: true,
        run: paired::run,
    },
    Benchmark {
        name: "fast-pairs",
        about: "what --fast adds to a malloc/free pair, on one core and on all",
        by_default: true,
        run: fast::on_the_loop,
    },
    Benchmark {
        name: "preload",
        about: "the cost of exact tracing through the preloaded library, beside heaptrack",
        by_default: true,
        run: preload::run_exact,
    },
    Benchmark {
        name: "library",
        about: "the cost of the preloaded library while it waits and while it samples, beside --fast",
        by_default: true,
        run: preload::run_light,
    },
    Benchmark {
        name: "patch",
        about: "how long --fast stops a process, and the memory that it adds",
        by_default: true,
        run: fast::footprint,
    },
    Benchmark {
        name: "python",
        about: "the cost of Python's frames, and of --fast with its small objects, beside memray",
        by_default: true,
        run: python::run,
    },
    Benchmark {
        name: "jvm",
        about: "the time to attach to a JVM, and its slowdown under --fast",
        by_default: true,
        run: jvm::run,
    },
    Benchmark {
        name: "why",
        about: "the slowdown of redis-server under `why` and --resident, and of a loop that only faults",
        by_default: true,
        run: why::run,
    },
    Benchmark {
        name: "pairs",
        about: "the cost of tracing a malloc/free pair, beside other tracers",
        by_default: true,
        run: overhead::pairs,
    },
    Benchmark {
        name: "exits",
        about: "the same by links and through tracefs, beside the build that HEAPTRACE_BASE names",
        by_default: true,
        run: overhead::exits,
    },
    Benchmark {
        name: "programs",
        about: "the slowdown of python3 and redis-server, beside other tracers",
        by_default: true,
        run: overhead::programs,
    },
    Benchmark {
        name: "arenas",
        about: "how long `arenas` stops a process",
        by_default: true,
        run: arenas::run,
    },
    Benchmark { name: "growth", about: "the cost of --growth", by_default: true, run: overhead::growth },
    Benchmark {
        name: "ledger",
        about: "the collector's bookkeeping, on replayed events",
        by_default: true,
        run: ledger::run,
    },
    Benchmark {
        name: "footprint",
        about: "the tracer's time to start and to report, and its memory",
        by_default: true,
        run: footprint::run,
    },
    Benchmark {
        name: "steady",
        about: "the tracer's memory over ten minutes",
        by_default: false,
        run: footprint::steady,
    },
    Benchmark {
        name: "overnight",
        about: "the CPU time and memory of a `why` that is left running for 21 minutes, beside top",
        by_default: false,
        run: overnight::run,
    },
    Benchmark {
        name: "log",
        about: "whether `log` keeps up with a thread that only allocates",
        by_default: true,
        run: log::run,
    },
    Benchmark {
        name: "reports",
        about: "time and memory to render 100,000 sites in each format",
        by_default: true,
        run: reports::run,
    },
    Benchmark {
        name: "scan",
        about: "scan on a 2 GiB core, beside sorting its words",
        by_default: true,
        run: census::scan,
    },
    Benchmark {
        name: "objects",
        about: "objects on 10 million blocks, beside reading the core",
        by_default: true,
        run: census::objects,
    },
    Benchmark {
        name: "holders",
        about: "the time and memory to find the holders of 10 million objects, beside guppy3, and the target's slowdown",
        by_default: true,
        run: holders::run,
    },
    Benchmark {
        name: "go",
        about: "the time to read the lines, the goroutines and the holders of Go, beside one of its own collections",
        by_default: true,
        run: go::run,
    },
    Benchmark {
        name: "managed",
        about: "the time to find the holders of Java and Node.js, beside that of a heap dump and of a heap snapshot",
        by_default: true,
        run: managed::run,
    },
    Benchmark {
        name: "pause",
        about: "how long `objects -p` stops 2 GiB of small blocks, beside reading them in place",
        by_default: true,
        run: census::pause,
    },
];

#[derive(clap::Args)]
pub struct Args {
    /// The benchmarks to run [default: all but the long ones]
    names: Vec<String>,
    /// List the benchmarks
    #[arg(long)]
    list: bool,
    /// Use small workloads: shows that a benchmark works, but gives no figure worth quoting
    #[arg(long)]
    quick: bool,
    /// How often to measure each contender [default: 5, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

/// What every benchmark is given.
pub struct Bench {
    /// The release build, or `$HEAPTRACE_BIN`.
    pub binary: PathBuf,
    pub quick: bool,
    pub rounds: u32,
}

impl Bench {
    pub fn heaptrace(&self) -> Command {
        Command::new(&self.binary)
    }

    /// The size of a workload: `full`, or `quick` under `--quick`.
    pub fn size<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// Measures every contender once a round, so that a drift in the machine's speed meets them
    /// all alike. Returns each contender's results, in the order of `contenders`.
    pub fn interleave<C, T>(
        &self,
        contenders: &[C],
        mut measure: impl FnMut(&C) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds as usize {
            // Each round starts with another contender, so that none is always first.
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                results[index].push(measure(&contenders[index])?);
            }
        }
        Ok(results)
    }

    /// [`Self::interleave`], for a measurement that is one number.
    pub fn compare<C>(
        &self,
        contenders: &[C],
        measure: impl FnMut(&C) -> Result<f64>,
    ) -> Result<Vec<Samples>> {
        Ok(self.interleave(contenders, measure)?.into_iter().map(Samples::from_iter).collect())
    }
}

/// The CPU time that a process has used, with its threads that have ended.
fn cpu_ns(pid: u32) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(is_read, "process {pid} has ended");
    Ok(time.tv_sec as f64 * 1e9 + time.tv_nsec as f64)
}

/// Prints one figure.
pub fn row(label: &str, figure: impl std::fmt::Display) {
    say(format!("  {label:<52} {figure}"));
}

/// Prints one figure beside its target.
pub fn verdict(label: &str, figure: impl std::fmt::Display, target: &str, met: bool) {
    row(label, format!("{figure}  [{target}: {}]", if met { "met" } else { "MISSED" }));
}

pub fn run(args: Args) -> Result<()> {
    if args.list {
        for Benchmark { name, about, by_default, .. } in BENCHMARKS {
            say(format!("{name:<12} {about}{}", if *by_default { "" } else { " (only when named)" }));
        }
        return Ok(());
    }
    let mut chosen = Vec::new();
    for name in &args.names {
        let known = BENCHMARKS.iter().find(|benchmark| benchmark.name == name);
        chosen.push(known.with_context(|| format!("no benchmark is named {name}: see --list"))?);
    }
    if chosen.is_empty() {
        chosen.extend(BENCHMARKS.iter().filter(|benchmark| benchmark.by_default));
    }
    let rounds = args.rounds.unwrap_or(if args.quick { 1 } else { 5 });
    let bench = Bench { binary: crate::cargo::release_binary()?, quick: args.quick, rounds };
    say(format!("Each figure is a median (least to greatest); rounds: {rounds}."));
    let mut failed = Vec::new();
    for benchmark in chosen {
        say(format!("\n{}: {}", benchmark.name, benchmark.about));
        if let Err(error) = (benchmark.run)(&bench) {
            note(format!("{} failed: {error:#}", benchmark.name));
            failed.push(benchmark.name);
        }
    }
    ensure!(failed.is_empty(), "no valid result from: {}", failed.join(", "));
    Ok(())
}
