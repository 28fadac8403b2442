//! Traces the programs that keep their own counts (`programs/counted.h`), and compares.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::kernel::{self, Link};
use crate::profile::{Profile, Site, Totals};
use crate::user::ONLY_PTRACE;
use crate::{Process, Program, Trace, copy_executable, heaptrace};

/// How heaptrace attaches its probes.
#[derive(Clone, Copy, Debug)]
pub enum Attach {
    /// The best way that the kernel has.
    Best,
    /// The way of older kernels.
    Tracefs,
    /// Through a gate that passes every call, so that the counts are still exact.
    Gate,
    /// The same with no probes, by a heaptrace that has no capability but `CAP_SYS_PTRACE`.
    Recorder,
}

/// Makes two tests of each function that takes an [`Attach`].
#[macro_export]
macro_rules! both_ways {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn best() -> anyhow::Result<()> {
                super::$name($crate::counted::Attach::Best)
            }

            #[test]
            fn tracefs() -> anyhow::Result<()> {
                super::$name($crate::counted::Attach::Tracefs)
            }
        }
    )*};
}

impl Attach {
    pub fn apply(self, mut heaptrace: Command) -> Command {
        match self {
            Self::Best => heaptrace.env_remove("HEAPTRACE_ATTACH"),
            Self::Gate => heaptrace.env("HEAPTRACE_ATTACH", "probes"),
            Self::Recorder => {
                let mut confined = Command::new(ONLY_PTRACE[0]);
                confined.arg(ONLY_PTRACE[1]).arg(heaptrace.get_program()).args(heaptrace.get_args());
                return confined;
            }
            Self::Tracefs => heaptrace.env("HEAPTRACE_ATTACH", "tracefs"),
        };
        heaptrace
    }

    /// `heaptrace -p PID ARGS`.
    pub fn command(self, pid: u32, args: &[&str]) -> Result<Command> {
        let mut command = self.apply(heaptrace()?);
        command.arg("-p").arg(pid.to_string()).args(args);
        if self.is_gated() && !args.contains(&"--fast") {
            command.args(["--fast", "--sample-bytes", "0"]);
        }
        Ok(command)
    }

    pub fn is_gated(self) -> bool {
        matches!(self, Self::Gate | Self::Recorder)
    }

    /// The links that a trace of one whole process should have on this kernel.
    pub fn link(self) -> Link {
        match self {
            Self::Best | Self::Gate | Self::Recorder => kernel::best_link(),
            Self::Tracefs => Link::Tracefs,
        }
    }

    /// Starts a trace that will report in JSON, and checks that it attached in no other way than this.
    pub fn trace(self, target: &Process, args: &[&str]) -> Result<Trace> {
        let has_no_main_thread = fs::read_to_string(format!("/proc/{}/stat", target.pid()))?.contains(") Z ");
        let by_thread = has_no_main_thread || args.contains(&"--follow-forks");
        let is_gated = self.is_gated() || args.contains(&"--fast");
        let expected = if by_thread && !is_gated { Link::Tracefs } else { self.link() };
        let trace = Trace::start(self.command(target.pid(), args)?.args(["--format", "json"]))?;
        let links = kernel::links(trace.pid());
        ensure!(links.iter().all(|link| *link == expected), "attached by {links:?}, not {expected:?}");
        ensure!(links.is_empty() || !matches!(self, Self::Recorder), "attached by {links:?}");
        Ok(trace)
    }

    /// Traces a target that is ready, from the line that starts it until it has printed its counts.
    pub fn watch(self, target: &mut Process, args: &[&str]) -> Result<(Counts, Profile)> {
        let trace = self.trace(target, args)?;
        let counts = Counts::after_work(target)?;
        Ok((counts, Profile::of(trace.stop()?)?))
    }

    /// Plays a scenario under `--track-free`, and checks every figure.
    pub fn check_exact(self, source: &str, scenario: &[&str]) -> Result<Profile> {
        let mut target = start(source, scenario)?;
        let (counts, profile) = self.watch(&mut target, &["--track-free"])?;
        counts.check(&profile)?;
        if !self.is_gated() {
            counts.check_uncounted(&profile)?;
        }
        target.finish()?.success()?;
        Ok(profile)
    }
}

/// Built as distributions build, and with every allocator call left as it is written.
pub fn program(source: &str) -> Program {
    Program::c(source).flags(["-O2", "-g", "-fomit-frame-pointer", "-fno-builtin"]).with_chosen_glibc()
}

/// A directory for `LD_LIBRARY_PATH` with a copy of libc, which keeps the probes of other tests out.
pub fn private_libc() -> Result<tempfile::TempDir> {
    let (directory, maps) = (tempfile::tempdir()?, fs::read_to_string("/proc/self/maps")?);
    let libc =
        maps.split_whitespace().find(|word| word.ends_with("/libc.so.6")).context("no libc is mapped")?;
    copy_executable(libc.as_ref(), &directory.path().join("libc.so.6"))?;
    Ok(directory)
}

/// Starts a scenario, and waits until it is ready.
pub fn start(source: &str, scenario: &[&str]) -> Result<Process> {
    ready(program(source).command()?.args(scenario))
}

/// Starts any program that says `ready`.
pub fn ready(command: &mut Command) -> Result<Process> {
    let mut target = Process::spawn(command)?;
    target.stdout.wait_for("ready")?;
    Ok(target)
}

/// The figures of a function that calls an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub totals: Totals,
    pub min_size: u64,
    pub max_size: u64,
}

/// What a program says that it did.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub sites: BTreeMap<String, Entry>,
    pub failed_allocs: u64,
    pub earlier_frees: u64,
}

impl Counts {
    /// Sets a target that is ready to work, and reads its counts.
    pub fn after_work(target: &mut Process) -> Result<Self> {
        target.send("")?;
        Self::read(target)
    }

    pub fn read(target: &mut Process) -> Result<Self> {
        let mut sites = BTreeMap::new();
        loop {
            let line = target.stdout.line()?;
            let words: Vec<&str> = line.split(' ').collect();
            let numbers: Vec<u64> = words.iter().filter_map(|word| word.parse().ok()).collect();
            match (words[0], &numbers[..]) {
                ("site", &[count, bytes, live_count, live_bytes, min_size, max_size]) => {
                    let totals =
                        Totals { count, bytes, live_count: Some(live_count), live_bytes: Some(live_bytes) };
                    sites.insert(words[1].to_owned(), Entry { totals, min_size, max_size });
                }
                ("done", &[failed_allocs, earlier_frees]) => {
                    return Ok(Self { sites, failed_allocs, earlier_frees });
                }
                _ => bail!("the target said: {line}"),
            }
        }
    }

    pub fn totals(&self) -> Totals {
        self.sites.values().map(|entry| entry.totals).sum()
    }

    /// Gives every site this live count and these live bytes.
    pub fn with_live(mut self, live: Option<u64>) -> Self {
        for entry in self.sites.values_mut() {
            (entry.totals.live_count, entry.totals.live_bytes) = (live, live);
        }
        self
    }

    /// Nothing is lost, and the profile has these sites and totals and no others.
    pub fn check(&self, profile: &Profile) -> Result<()> {
        let check = || {
            ensure!(!self.sites.is_empty(), "the program counted nothing");
            ensure!(profile.lost_events == 0, "events were lost");
            self.check_sites(&profile.sites)?;
            ensure!(profile.totals == self.totals(), "the totals should be {:?}", self.totals());
            Ok(())
        };
        check().with_context(|| format!("{profile}"))
    }

    /// The sites, taken together by their first frame, are those of the counts.
    pub fn check_sites<'a>(&self, sites: impl IntoIterator<Item = &'a Site>) -> Result<()> {
        let mut seen = BTreeMap::<String, Entry>::new();
        for &Site { totals, min_size, max_size, ref functions, .. } in sites {
            (seen.entry(functions.first().cloned().unwrap_or_default()))
                .and_modify(|entry| {
                    entry.totals = [entry.totals, totals].into_iter().sum();
                    entry.min_size = entry.min_size.min(min_size);
                    entry.max_size = entry.max_size.max(max_size);
                })
                .or_insert(Entry { totals, min_size, max_size });
        }
        for name in self.sites.keys().chain(seen.keys()) {
            let (counted, traced) = (self.sites.get(name), seen.get(name));
            ensure!(counted == traced, "{name}:\ncounted {counted:?}\n traced {traced:?}");
        }
        Ok(())
    }

    /// Every estimate is near the truth, by its own stated error, and that error is small.
    pub fn check_estimates(&self, profile: &Profile) -> Result<()> {
        ensure!(profile.lost_events == 0 && profile.json["capture"]["sampling"].is_object(), "{profile}");
        for (name, entry) in &self.sites {
            let (truth, estimate) = (entry.totals, profile.totals_through(name));
            let error = |field: &str| {
                let errors = profile.through(name).flat_map(|site| site.json["estimate"][field].as_f64());
                errors.map(|error| error * error).sum::<f64>().sqrt()
            };
            for (field, truth, estimate) in [
                ("alloc_bytes_error", truth.bytes, estimate.bytes),
                ("alloc_count_error", truth.count, estimate.count),
                ("live_bytes_error", truth.live_bytes.unwrap_or(0), estimate.live_bytes.unwrap_or(0)),
                ("live_count_error", truth.live_count.unwrap_or(0), estimate.live_count.unwrap_or(0)),
            ] {
                let (miss, error, allowed) =
                    (truth.abs_diff(estimate) as f64, error(field), truth as f64 * 0.15);
                let is_near = miss <= 6.0 * error + 1.0 && error <= allowed / 2.0 && miss <= allowed;
                ensure!(is_near, "{name}: {estimate} for {truth}, with {field} {error}\n{profile}");
            }
        }
        Ok(())
    }

    /// Failed allocations and frees of earlier blocks are counted apart.
    pub fn check_uncounted(&self, profile: &Profile) -> Result<()> {
        let process = &profile.json["processes"][0];
        let (failed, earlier) = (self.failed_allocs, self.earlier_frees);
        ensure!(
            process["failed_allocs"] == failed && process["earlier_frees"] == earlier,
            "the program counted {failed} failed allocations and {earlier} frees of earlier blocks: {process}"
        );
        Ok(())
    }
}

/// The file offsets at which a process's libc code differs from its file: that is, where probes sit.
pub fn patched_libc_offsets(pid: u32) -> Result<Vec<u64>> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let memory = File::open(format!("/proc/{pid}/mem"))?;
    let line = maps.lines().find(|line| line.contains(" r-xp ") && line.contains("/libc.so"));
    let fields: Vec<&str> = line.context("no libc is mapped")?.split_whitespace().collect();
    let hex = |digits| u64::from_str_radix(digits, 16);
    let (start, end) = fields[0].split_once('-').context("a mapping has no range")?;
    let (start, end, offset) = (hex(start)?, hex(end)?, hex(fields[2])?);
    let mut mapped = vec![0; usize::try_from(end - start)?];
    memory.read_exact_at(&mut mapped, start)?;
    let file = fs::read(fields[5])?;
    let pairs = mapped.iter().zip(&file[usize::try_from(offset)?..]);
    Ok((offset..).zip(pairs).filter(|(_, (mapped, stored))| mapped != stored).map(|(at, _)| at).collect())
}

/// How many gates of a process have a probe on their marker, if its gates choose calls at all.
pub fn armed_gates(pid: u32) -> Result<usize> {
    const MANIFEST: usize = 128 << 10;
    /// Where the first thread slot has the constant part of its chance.
    const BASE: u64 = 4096 + 24;
    let (maps, memory) =
        (fs::read_to_string(format!("/proc/{pid}/maps"))?, File::open(format!("/proc/{pid}/mem"))?);
    let is_armed = |line: &str| -> Option<bool> {
        let range = line.split(' ').next()?;
        let file = fs::read(format!("/proc/{pid}/map_files/{range}")).ok()?;
        let manifest: serde_json::Value = serde_json::from_slice(file.get(MANIFEST..)?).ok()?;
        let (start, marker) =
            (u64::from_str_radix(range.split('-').next()?, 16).ok()?, manifest["marker"].as_u64()?);
        let (mut code, mut base) = ([0], [0; 8]);
        memory.read_exact_at(&mut code, start + marker).ok()?;
        memory.read_exact_at(&mut base, manifest["data"].as_u64()? + BASE).ok()?;
        Some(code[0] != file[marker as usize] && base != [0; 8])
    };
    Ok(maps.lines().filter(|line| line.contains("heaptrace-gate") && is_armed(line) == Some(true)).count())
}
