//! The programs that the tracer's benchmarks trace.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::{Compiler, Finished, Process, Program, program_source, run};
use tempfile::TempDir;

use crate::shell::Run;

/// How many of the loop's own functions are on its stack.
pub const LOOP_DEPTH: usize = 20;

/// The size of the blocks in the timed part of the loop.
pub const LOOP_BLOCK: u64 = 64;

/// About what an untraced server answers in a millisecond: it turns a time into a number of requests.
const REQUESTS_PER_MS: u128 = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Loop {
        frame_pointers: bool,
        threads: usize,
    },
    Python,
    /// One `malloc` and one `free` under 30 Python frames.
    DeepPython,
    Redis,
    Zlib,
}

impl Workload {
    pub const PLAIN_LOOP: Self = Self::Loop { frame_pointers: false, threads: 1 };

    pub fn start(self) -> Result<Target> {
        self.start_under(|_| Vec::new())
    }

    /// Starts the program behind the words that `launcher` gives. It is told a scratch directory.
    pub fn start_under(self, launcher: impl FnOnce(&Path) -> Vec<PathBuf>) -> Result<Target> {
        let python = matches!(self, Self::Python | Self::DeepPython).then(|| "/usr/bin/python3".into());
        self.start_with_python(|scratch| launcher(scratch).into_iter().chain(python).collect())
    }

    /// Likewise, but for a script the words end with its interpreter.
    pub fn start_with_python(self, launcher: impl FnOnce(&Path) -> Vec<PathBuf>) -> Result<Target> {
        let scratch = tempfile::tempdir()?;
        // Probes on a private copy of libc can reach no other process, whatever a peer does with a
        // pid. Preloading it also puts redis on glibc's malloc, the only one that every peer traces.
        let libc = scratch.path().join("libc.so.6");
        std::fs::copy(Command::new("gcc").arg("-print-file-name=libc.so.6").read()?, &libc)?;
        let mut command = Command::new("env");
        command.env("LD_PRELOAD", &libc).current_dir(scratch.path()).args(launcher(scratch.path()));
        match self {
            Self::Loop { frame_pointers, threads } => {
                let frames = if frame_pointers { "-fno-omit-frame-pointer" } else { "-fomit-frame-pointer" };
                command
                    .arg(Program::c("bench/loop.c").flags(["-O2", frames]).build()?)
                    .arg(threads.to_string())
            }
            Self::Python => command.env("PYTHONMALLOC", "malloc").arg(program_source("bench/records.py")),
            Self::DeepPython => command.arg(program_source("bench/records.py")).arg("deep"),
            Self::Zlib => command
                .args(["java", "-cp"])
                .arg(Program::new(Compiler::Javac, "bench/Zlib.java").build()?)
                .arg("Zlib"),
            Self::Redis => {
                command.args(["redis-server", "--port", "0", "--unixsocket", "socket", "--save", ""])
            }
        };
        let mut process = Process::spawn(&mut command)?;
        process.stdout.wait_for_text(if self == Self::Redis {
            "eady to accept connections"
        } else {
            "ready"
        })?;
        Ok(Target { workload: self, process, libc, operations: 0, scratch })
    }
}

/// A running workload.
pub struct Target {
    pub workload: Workload,
    pub process: Process,
    /// The C library that this process alone maps.
    pub libc: PathBuf,
    /// How many operations it has done. Each allocates at least once; in the loop, exactly once.
    pub operations: u64,
    scratch: TempDir,
}

impl Target {
    /// Works untimed. The loop's blocks are then smaller than [`LOOP_BLOCK`].
    pub fn warm_up(&mut self, time: Duration) -> Result<()> {
        match self.workload {
            Workload::Loop { .. } => self.order(&format!("warm {}", time.as_millis())).map(drop),
            _ => self.work(time).map(drop),
        }
    }

    /// Works for about this long, and returns the nanoseconds that a thread took for one operation.
    pub fn work(&mut self, time: Duration) -> Result<f64> {
        if self.workload != Workload::Redis {
            return self.order(&format!("run {}", time.as_millis()));
        }
        let requests = time.as_millis() * REQUESTS_PER_MS;
        let mut load = self.redis_client("redis-benchmark");
        load.args(["-q", "-t", "set", "-P", "16", "-r", "1000", "-d", "100", "-n", &requests.to_string()]);
        let elapsed = run(&mut load)?.success()?.elapsed;
        self.operations += requests as u64;
        Ok(elapsed.as_nanos() as f64 / requests as f64)
    }

    /// Sends one of the commands that `loop.c` lists, and returns the nanoseconds for one operation.
    pub fn order(&mut self, command: &str) -> Result<f64> {
        self.process.send(command)?;
        let answer = self.process.stdout.wait_for("done ")?;
        let (operations, nanoseconds) = answer["done ".len()..].split_once(' ').context("a short answer")?;
        let operations: u64 = operations.parse()?;
        ensure!(operations > 0, "the workload did nothing");
        self.operations += operations;
        Ok(nanoseconds.parse::<f64>()? / operations as f64)
    }

    pub fn end(self) -> Result<Finished> {
        if self.workload == Workload::Redis {
            run(self.redis_client("redis-cli").args(["shutdown", "nosave"]))?.success()?;
        }
        self.process.finish()?.success()
    }

    fn redis_client(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-s").arg(self.scratch.path().join("socket"));
        command
    }
}
