//! Checks a trace's targets, and attaches to them.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use heaptrace_common::rule::rule_space;
use heaptrace_common::state::recording;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

use super::collector::{Collector, Request};
use super::files::{Files, Known};
use super::probes::{Cover, Probes};
use super::process::Process;
use super::{Options, Scope, Status, verify};
use crate::descriptors;
use crate::ledger::{Ledger, Settings};
use crate::probe::ReturnProbe;
use crate::probe::allocator::NATIVE;
use crate::probe::attach::{Attacher, Method};
use crate::probe::cost::{Prices, time_system_call};
use crate::probe::drain::{Drain, Message};
use crate::probe::host::{self, Unavailable};
use crate::probe::programs::Programs;
use crate::probe::sideband::Sideband;
use crate::target::process;

/// Rules for the calls in this much code are installed before a trace begins, so that its first burst
/// needs no help from a collector that may be waiting for a CPU. They fill about a third of the table.
const PRELOADED_CODE_BYTES: u64 = 8 << 20;

pub struct Started {
    pub collector: Collector,
    pub drain: Drain<Request>,
    pub messages: UnboundedReceiver<Message<Request>>,
    /// Why each target that is left out cannot be traced.
    pub rejected: Vec<String>,
}

pub fn start(mut options: Options, scope: &Scope) -> Result<Started> {
    descriptors::raise_limit();
    descriptors::check()?;
    options.track_free |= options.growth;
    options.follow_forks |= scope.is_system_wide();
    if !host::has_own_proc() {
        host::check()?;
    }
    let mut rejections = Rejections::default();
    let mut targets = match scope {
        Scope::Processes(pids) => rejections.sift(pids.iter().map(|pid| find(*pid)))?,
        Scope::Launched { pid, .. } => vec![find(*pid)?],
        Scope::Host { .. } => Vec::new(),
    };
    targets.sort_by_key(|target| target.pid);
    targets.dedup_by_key(|target| target.pid);
    let cgroup = match scope {
        Scope::Host { cgroup: Some(path), .. } => Some(open_cgroup(path)?),
        _ => None,
    };
    host::check()?;

    let cover = match scope {
        Scope::Host { .. } => Cover::Everyone,
        _ if options.follow_forks => Cover::Families,
        _ => Cover::Processes,
    };
    let method = Method::choose(cover == Cover::Families || targets.iter().any(|target| target.dead));
    let return_probes = choose_return_probes(&options, method, &targets);
    let mut config = options.config(scope);
    config.sessions = (method == Method::Sessions).into();
    // Notices come first, so that no mapping falls between them and a look at `/proc`.
    let sideband = Sideband::open()?;
    let (mut programs, ring) = Programs::load(config, options.buffer_bytes)?;
    let (drain, messages) = Drain::start(ring, sideband, programs.switches.clone())?;
    cgroup.map_or(Ok(()), |cgroup| programs.set_cgroup(&cgroup))?;
    let attacher = (!options.growth).then(|| Attacher::new(method, &programs));

    let mut collector = Collector {
        system_wide: scope.is_system_wide(),
        probes: attacher
            .transpose()?
            .map(|attacher| Probes::new(attacher, cover, return_probes, options.track_free)),
        programs,
        files: Files::new((!options.growth).then(|| options.pool.clone())),
        ledger: Ledger::new(Settings {
            track_free: options.track_free,
            growth: options.growth,
            sampling: options.sampling,
            sizes: config.min_size..=config.max_size,
            page_bytes: rustix::param::page_size() as u64,
            origin_ns: 0,
        }),
        processes: Default::default(),
        exited: Default::default(),
        notices: Default::default(),
        pages: Default::default(),
        meter: Default::default(),
        tally: Default::default(),
        tap: None,
        status: watch::Sender::new(Status::default()),
        options,
    };
    match scope {
        Scope::Processes(_) => {
            drop(rejections.sift(targets.iter().map(|target| collector.adopt_target(target.pid)))?)
        }
        Scope::Launched { pid, command, files } => collector.await_command(*pid, command, files)?,
        Scope::Host { .. } => collector.adopt_everyone(),
    }
    collector.attach()?;
    descriptors::check()?;
    rejections.0.iter().for_each(|reason| collector.note(format!("Left out: {reason}.")));
    collector.start_clock();
    collector.programs.switches.recording().store(recording::ALL, Relaxed);
    Ok(Started { collector, drain, messages, rejected: rejections.0 })
}

/// A return probe is cheaper than probes on a function's exits, but it is safe only where each call can
/// decline it, as in a session. On arm64 it is no cheaper.
fn choose_return_probes(
    options: &Options,
    method: Method,
    targets: &[process::Status],
) -> Option<ReturnProbe> {
    if options.unsafe_probes {
        return Some(ReturnProbe::Risky);
    }
    let is_allowed = |target| host::check_return_probes(target).is_ok();
    let is_safe = cfg!(target_arch = "x86_64")
        && method == Method::Sessions
        && is_allowed(None)
        && targets.iter().map(Some).all(is_allowed);
    is_safe.then_some(ReturnProbe::Safe)
}

/// One bad target among several is reported, and the rest go on.
#[derive(Default)]
struct Rejections(Vec<String>);

impl Rejections {
    fn sift<T>(&mut self, outcomes: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
        let (mut good, mut last) = (Vec::new(), None);
        for outcome in outcomes {
            match outcome {
                Ok(value) => good.push(value),
                Err(error) => self.0.push(format!("{:#}", last.insert(error))),
            }
        }
        match last {
            Some(error) if good.is_empty() && self.0.len() == 1 => Err(error),
            Some(_) if good.is_empty() => bail!("{}", self.0.join("; and ")),
            _ => Ok(good),
        }
    }
}

/// The status of the main thread of the process that `id`, a pid or a thread id, belongs to.
pub fn find(id: u32) -> Result<process::Status> {
    let Ok(status) = process::Status::read(id).and_then(|thread| process::Status::read(thread.pid)) else {
        bail!(
            "there is no process {id}; find the pid with `ps`, outside the container if the target is in one"
        );
    };
    let pid = status.pid;
    ensure!(pid != std::process::id(), "process {pid} is heaptrace itself; give the pid of another");
    ensure!(
        !status.kernel_thread,
        "process {pid} is a kernel thread, which has no heap; give the pid of a program"
    );
    ensure!(
        process::live_directory(pid).is_some(),
        "process {pid} has exited; give the pid of one that is running"
    );
    Ok(status)
}

/// Refuses a process whose report could only be empty.
pub fn check_traceable(process: &Process, options: &Options) -> Result<()> {
    let (pid, pool) = (process.pid, &options.pool);
    if process.code.files().any(|known| known.module.architecture != NATIVE) {
        bail!(Unavailable(format!(
            "process {pid} is not a native 64-bit program, which the probes need; use `heaptrace arenas`"
        )));
    }
    let found: Vec<&String> =
        process.code.files().flat_map(|known| &known.allocator.pool_functions).collect();
    if let Some(missing) =
        pool.allocate.iter().chain(&pool.free).find(|function| !found.contains(&&function.name))
    {
        bail!(
            "process {pid} has no function named {}; check the name with `nm -C`, and that it is not inlined",
            missing.name
        );
    }
    ensure!(
        options.growth || !process.allocators.is_empty() || process.code.is_loading(),
        "no allocator can be seen in process {pid} ({}), as in a static binary with no symbols; \
         install its debug symbols, or use --growth, which needs none",
        process.name
    );
    Ok(())
}

/// Takes a directory, or a path as `/proc/PID/cgroup` writes it.
fn open_cgroup(path: &Path) -> Result<File> {
    const CGROUP2: u64 = 0x6367_7270;
    let relative = path.strip_prefix("/").unwrap_or(path);
    let candidates = [
        path.to_owned(),
        Path::new("/sys/fs/cgroup").join(relative),
        Path::new("/sys/fs/cgroup/unified").join(relative),
    ];
    let is_cgroup =
        |file: &File| rustix::fs::fstatfs(file).is_ok_and(|stat| u64::try_from(stat.f_type) == Ok(CGROUP2));
    let mut directories =
        candidates.iter().filter(|path| path.is_dir()).filter_map(|path| File::open(path).ok());
    directories.find(is_cgroup).with_context(|| {
        format!(
            "{} is not a version 2 cgroup; give the path that follows `0::` in /proc/PID/cgroup",
            path.display()
        )
    })
}

impl Collector {
    fn adopt_target(&mut self, pid: u32) -> Result<()> {
        self.adopt(pid, true)?;
        let verdict = self.processes.get(&pid).map_or(Ok(()), |process| {
            check_traceable(process, &self.options).and_then(|()| verify::check_code(process))
        });
        if verdict.is_err() {
            self.programs.unfollow(pid);
            self.processes.remove(&pid);
            self.ledger.books.remove(&pid);
        }
        verdict
    }

    /// The child is still a copy of heaptrace, so its mappings say nothing.
    fn await_command(&mut self, pid: u32, command: &str, files: &[std::path::PathBuf]) -> Result<()> {
        let seed = self.programs.follow(pid)?.context("the command is traced already")?;
        let mut process = Process::new(pid, seed);
        (process.is_target, process.command) = (true, command.into());
        process.root = self.files.root(Path::new("/proc/self"));
        let mut expected = Vec::new();
        for path in files.iter().filter_map(|path| path.canonicalize().ok()) {
            let known =
                File::open(&path).ok().and_then(|file| self.files.add(file, path, process.root.as_ref()));
            expected.extend(known);
        }
        self.enter(process, Default::default());
        expected.iter().try_for_each(|known| self.probe_file(known).map(drop))
    }

    fn adopt_everyone(&mut self) {
        // A process that forks meanwhile is reported by the probes, and one that exits is no loss.
        for pid in process::all().into_iter().filter(|pid| find(*pid).is_ok()) {
            if let Err(error) = self.adopt(pid, false)
                && find(pid).is_ok()
            {
                self.note(format!("Left out: {error:#}."));
            }
        }
    }

    fn attach(&mut self) -> Result<()> {
        let files: Vec<_> =
            self.processes.values().flat_map(|process| process.code.files()).cloned().collect();
        if !self.system_wide {
            // Nearly every stack passes through these, and the first calls should not wait for them.
            let busy =
                files.iter().filter(|known| known.module.is_program() || !known.allocator.names.is_empty());
            busy.for_each(|known| _ = known.table());
            let mut budget = PRELOADED_CODE_BYTES;
            for process in self.processes.values() {
                let space = rule_space(process.seed, 0);
                process.code.each_call(&mut budget, |pc, rule| self.programs.install_rule(space, pc, rule));
            }
        }
        let prices = self.meter.prices.clone();
        let Some(probes) = &mut self.probes else {
            let before = time_system_call();
            self.programs.watch_system_calls()?;
            // The difference is too small to trust when it comes out lower still.
            let added = (time_system_call() - before).max(10.0);
            prices.lock().into_iter().for_each(|mut prices| prices.system_call = added);
            return Ok(());
        };
        let attacher = probes.attacher.clone();
        probes.detacher.spawn(move || {
            if let Ok((measured, _probes)) = Prices::measure(&attacher) {
                prices.lock().into_iter().for_each(|mut prices| *prices = measured);
            }
        });
        // A child that is not followed gets return probes with no say of ours, until they are swept out.
        let may_have_signal_stack = |known: &Arc<Known>| {
            (known.module.is_program() || known.allocator.names.is_empty())
                && known.module.links_to("sigaltstack")
        };
        if !self.system_wide && files.iter().any(may_have_signal_stack) {
            probes.avoid_return_probes();
        }
        let failures: Vec<_> = files.iter().filter_map(|known| self.probe_file(known).err()).collect();
        for error in failures {
            if !self.system_wide {
                return Err(error);
            }
            self.note(format!("An allocator is not traced: {error:#}."));
        }
        self.check_attached()
    }
}
