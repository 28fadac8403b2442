//! Overlapping traces of every mode start and are killed at random, beside targets that fork, exec and exit.
//! `cargo xtask soak` runs this for long, and its guest fails on any fault that the kernel reports.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use heaptrace_tests::{Process, Program, heaptrace, require_guest, run, wait_until};

const TRACES_AT_ONCE: usize = 3;
const WORKLOADS: [&str; 4] = ["threads", "forks", "execs", "handler"];
const CGROUP: &str = "/sys/fs/cgroup/soak";

/// `PID` stands for any target, `WAITING` for the one that has the library, and `COMMAND` for a new one.
const MODES: [&str; 24] = [
    "-p PID",
    "-p PID --track-free",
    "-p PID --track-free --sample-bytes 64k",
    "-p PID --track-free --tree",
    "-p PID --track-free --unsafe-probes",
    "-p PID --track-free --fast",
    "-p PID --track-free --fast --follow-forks",
    "-p PID --check-leaks",
    "-p PID --growth",
    "-p PID --resident",
    "-p WAITING --track-free --preload",
    "--all --track-free",
    "--comm soak --track-free",
    "--comm soak --track-free --fast",
    "--cgroup /soak --track-free",
    "--track-free -- COMMAND",
    "--check-leaks -- COMMAND",
    "--track-free --fast -- COMMAND",
    "--track-free --preload -- COMMAND",
    "log -p PID -o /dev/null",
    "why -p PID",
    "objects -p PID",
    "arenas -p PID",
    "doctor -p PID",
];

#[derive(Default)]
struct Counts {
    started: u32,
    /// It printed its `Tracing` line, or succeeded with none.
    worked: u32,
    /// As when a process is already patched, or has exited.
    refused: u32,
    killed: u32,
}

struct Soak {
    program: PathBuf,
    library: String,
    /// One for each workload, and then the one with the library.
    pids: Mutex<Vec<u32>>,
    counts: Mutex<BTreeMap<&'static str, Counts>>,
    is_over: AtomicBool,
}

impl Soak {
    fn start_target(&self, slot: usize, rng: &mut Rng) -> Result<Process> {
        let mut command = Command::new(&self.program);
        match WORKLOADS.get(slot) {
            Some(workload) => command.arg(workload),
            None => command.arg(WORKLOADS[rng.usize(..2)]).env("LD_PRELOAD", &self.library),
        };
        let mut target = Process::spawn(&mut command)?;
        target.stdout.wait_for("ready")?;
        fs::write(Path::new(CGROUP).join("cgroup.procs"), target.pid().to_string())?;
        Ok(target)
    }

    /// Replaces a target now and then, until the time is up and every mode has worked. Returns how many there were.
    fn keep_targets(&self, mut targets: Vec<Process>, end: Instant, rng: &mut Rng) -> Result<usize> {
        let mut started = targets.len();
        while !self.is_over.load(Relaxed) && (Instant::now() < end || !self.untried().is_empty()) {
            thread::sleep(Duration::from_secs(1));
            for (slot, target) in targets.iter_mut().enumerate() {
                if !target.is_running()? || rng.u32(..60) == 0 {
                    let old = std::mem::replace(target, self.start_target(slot, rng)?);
                    self.pids.lock().unwrap()[slot] = target.pid();
                    started += 1;
                    end_target(old)?;
                }
            }
        }
        targets.into_iter().try_for_each(end_target).map(|()| started)
    }

    fn untried(&self) -> Vec<&'static str> {
        let counts = self.counts.lock().unwrap();
        MODES.into_iter().filter(|mode| counts.get(mode).is_none_or(|counts| counts.worked == 0)).collect()
    }

    fn keep_tracing(&self, mut rng: Rng) -> Result<()> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.is_over.load(Relaxed) {
            let untried = self.untried();
            let mode = rng.choice(untried).filter(|_| rng.bool()).unwrap_or(MODES[rng.usize(..MODES.len())]);
            outcome = self.trace(mode, &mut rng).with_context(|| format!("heaptrace {mode}"));
        }
        self.is_over.store(true, Relaxed);
        outcome
    }

    fn trace(&self, mode: &'static str, rng: &mut Rng) -> Result<()> {
        let (mut command, pids) = (heaptrace()?, self.pids.lock().unwrap().clone());
        for word in mode.split(' ') {
            match word {
                "PID" => command.arg(pids[rng.usize(..pids.len())].to_string()),
                "WAITING" => command.arg(pids[WORKLOADS.len()].to_string()),
                "COMMAND" => command.arg(&self.program).arg(WORKLOADS[rng.usize(..WORKLOADS.len())]),
                word => command.arg(word),
            };
        }
        if rng.u32(..4) == 0 {
            command.env("HEAPTRACE_ATTACH", "tracefs");
        }
        let mut trace = Process::spawn(&mut command)?;
        // Some end at any moment of their start, and the rest once they trace.
        if rng.u32(..4) > 0 {
            wait_until("the trace to start", || {
                Ok((trace.stderr.text().contains("Tracing") || !trace.is_running()?).then_some(()))
            })?;
        }
        for signal in [[libc::SIGKILL, libc::SIGINT, libc::SIGTERM][rng.usize(..3)], libc::SIGKILL] {
            thread::sleep(Duration::from_millis(rng.u64(..4000)));
            if trace.is_running()? {
                trace.signal(signal)?;
            }
            // Some of those that were asked to end are killed while they detach.
            if signal == libc::SIGKILL || rng.u32(..3) > 0 {
                break;
            }
        }
        let ended = trace.finish()?;
        let is_sent = |signal| [libc::SIGKILL, libc::SIGINT, libc::SIGTERM].contains(&signal);
        let is_usual = |code| code <= 1 || is_sent(code - 128);
        ensure!(
            ended.status.signal().is_none_or(is_sent) && ended.status.code().is_none_or(is_usual),
            "{ended:#?}"
        );
        let says = |word| ended.stdout.lines().any(|line| line == word);
        ensure!(!says("ready") || says("done"), "the command died: {ended:#?}");

        let worked = ended.stderr.contains("Tracing") || ended.status.success();
        let mut counts = self.counts.lock().unwrap();
        let counts = counts.entry(mode).or_default();
        counts.started += 1;
        counts.worked += u32::from(worked);
        counts.killed += u32::from(ended.status.signal() == Some(libc::SIGKILL));
        if !worked && ended.status.code() == Some(1) {
            counts.refused += 1;
            println!("{mode}: {}", ended.stderr.lines().next().unwrap_or_default());
        }
        Ok(())
    }
}

/// A target that has died, or was left stopped, does not get to its end.
fn end_target(target: Process) -> Result<()> {
    let ended = target.finish()?.success()?;
    ensure!(ended.stdout.ends_with("done\n"), "a target ended early: {ended:#?}");
    Ok(())
}

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| Ok(text.parse()?))
}

#[test]
#[ignore = "runs in a guest"]
fn overlapping_traces_that_are_killed_harm_no_target() -> Result<()> {
    require_guest()?;
    let (start, mut rng) = (Instant::now(), Rng::with_seed(setting("SOAK_SEED", 1)?));
    let end = start + Duration::from_secs(60 * setting("SOAK_MINUTES", 0)?);
    fs::create_dir_all(CGROUP)?;
    let soak = Soak {
        program: Program::c("soak.c").flags(["-O2", "-g", "-fno-builtin"]).build()?,
        library: run(heaptrace()?.arg("library"))?.success()?.stdout.trim().into(),
        pids: Mutex::default(),
        counts: Mutex::default(),
        is_over: AtomicBool::new(false),
    };
    let targets: Vec<Process> =
        (0..=WORKLOADS.len()).map(|slot| soak.start_target(slot, &mut rng)).collect::<Result<_>>()?;
    soak.pids.lock().unwrap().extend(targets.iter().map(Process::pid));
    let outcome = thread::scope(|scope| {
        let seeds: [Rng; TRACES_AT_ONCE] = std::array::from_fn(|_| rng.fork());
        let tracers = seeds.map(|rng| scope.spawn(|| soak.keep_tracing(rng)));
        let targets = soak.keep_targets(targets, end, &mut rng);
        soak.is_over.store(true, Relaxed);
        tracers.into_iter().try_for_each(|tracer| tracer.join().unwrap()).and(targets)
    });
    println!("started  worked refused  killed");
    for (mode, Counts { started, worked, refused, killed }) in soak.counts.lock().unwrap().iter() {
        println!("{started:7} {worked:7} {refused:7} {killed:7}  heaptrace {mode}");
    }
    println!("All {} targets ran to their end, in {:.0?}.", outcome?, start.elapsed());
    Ok(())
}
