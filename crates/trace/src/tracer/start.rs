//! Checks a trace's targets, and attaches to them.

use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail, ensure};
use heaptrace_binary::symbols::Symbolizer;
use heaptrace_os::elf::NATIVE;
use heaptrace_os::own::descriptors;
use heaptrace_os::own::scheduling::raise_priority;
use heaptrace_os::process;
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::Note;

use super::collector::Collector;
use super::{CallSource, Children, Detail, Inner, Mode, Plan, Scope, Target, Tracer, resident, room};
use crate::gate;
use crate::recording::{Process, Recording, Tap};
use crate::source::bpf::host::{self, Unavailable};
use crate::source::drain::Drain;
use crate::source::{Opened, uprobes};

impl Tracer {
    /// Every call made after this returns is counted. The error is an [`Unavailable`] if no probe can
    /// run on this machine or in that process.
    pub fn start(plan: Plan) -> Result<Self> {
        Self::start_with(plan, Detail::Totals, None)
    }

    /// `detail` is that of the first reading of resident memory, and `tap` is shown every call.
    pub fn start_with(mut plan: Plan, detail: Detail, tap: Option<Box<dyn Tap>>) -> Result<Self> {
        descriptors::raise_limit();
        descriptors::check()?;
        if !heaptrace_os::procfs::is_of_own_namespace() {
            host::check()?;
        }
        let mut rejections = Rejections::default();
        let mut found = match &plan.scope {
            Scope::Processes(running) => rejections.sift(running.pids.iter().map(|pid| find(*pid)))?,
            Scope::Launched { pid, .. } => vec![find(*pid)?],
            Scope::Host { .. } => Vec::new(),
        };
        found.sort_by_key(|target| target.pid);
        found.dedup_by_key(|target| target.pid);
        let selection = plan.selection()?;
        let pids: Vec<u32> = found.iter().map(|target| target.pid).collect();
        plan.choose_source(&pids)?;
        let mut reduced = room::fit(&mut plan, &pids)?;

        // A sandbox or a security module shows itself only when the probes are loaded.
        let Opened { source, feed, off_switch } = match plan.open_source(&found, selection) {
            Err(error) if error.is::<Unavailable>() => {
                plan.do_without_probes(format!("{error:#}"), &pids)?;
                reduced = room::fit(&mut plan, &pids)?.or(reduced);
                plan.open_source(&found, None)?
            }
            opened => opened?,
        };
        let (drain, messages) = Drain::start(feed)?;
        let mut collector = Collector::new(plan.clone(), source, Recording::new(plan.settings()));
        collector.note(reduced);
        attach(&mut collector, &plan, &pids, &mut rejections)?;
        descriptors::check()?;
        collector.note(rejections.0.iter().map(|reason| Note::LeftOut { reason: reason.clone() }));
        tap.into_iter().for_each(|tap| collector.recording.set_tap(tap));

        let (targets, status) = (targets(&collector.recording), collector.status.subscribe());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        std::thread::Builder::new().name("collector".into()).spawn(move || {
            raise_priority();
            runtime.block_on(collector.run(messages));
        })?;
        Ok(Self(Arc::new(Inner {
            drain,
            off_switch,
            status,
            symbolizer: Arc::new(Mutex::new(Symbolizer::fetching())),
            resident: Mutex::new(resident::Start::read(&plan.scope, &targets, detail)),
            plan,
            targets,
            rejected: rejections.0,
        })))
    }
}

fn attach(collector: &mut Collector, plan: &Plan, pids: &[u32], rejections: &mut Rejections) -> Result<()> {
    let mut expected = Vec::new();
    match &plan.scope {
        Scope::Processes(running) => {
            let check = |process: &Process| check_running(process, &plan.mode);
            rejections.sift(pids.iter().map(|pid| collector.adopt(*pid, true, check)))?;
            if running.children == Children::All {
                adopt_descendants(collector, pids, check);
            } else {
                let left_out = process::descendants(pids).len() as u64;
                collector.note(Note::unless_zero(Note::RunningChildren, left_out));
            }
        }
        Scope::Launched { pid, command, files, .. } => expected = collector.expect(*pid, command, files)?,
        Scope::Host { .. } => {
            // A process that forks meanwhile is reported by the source.
            for pid in procfs::pids().into_iter().filter(|pid| find(*pid).is_ok()) {
                adopt_or_note(collector, pid, false, |_| Ok(()));
            }
        }
    }
    collector.start(&expected)
}

fn targets(recording: &Recording) -> Vec<Target> {
    let describe = |process: &Process| Target {
        pid: process.pid,
        name: if process.name.is_empty() { process.command.clone() } else { process.name.clone() },
        allocators: process.allocators.iter().copied().collect(),
    };
    let mut targets: Vec<_> =
        recording.processes().values().filter(|it| it.is_target).map(describe).collect();
    targets.sort_by_key(|target| target.pid);
    targets
}

fn check_running(process: &Process, mode: &Mode) -> Result<()> {
    check_traceable(process, mode)?;
    match mode {
        Mode::Calls { source: CallSource::Gate | CallSource::Recorder | CallSource::Library(_), .. } => {
            return Ok(());
        }
        Mode::Calls { source: CallSource::Probes { .. }, .. } => clear_gates(process.pid)?,
        Mode::Growth(_) | Mode::Resident => {}
    }
    uprobes::check_code(process)
}

/// A breakpoint must not meet a gate's jump. Those that a killed heaptrace has left are taken out.
fn clear_gates(pid: u32) -> Result<()> {
    gate::remove_abandoned(pid).map_err(|error| match error.is::<gate::Claimed>() {
        true => anyhow!("process {pid} cannot be traced twice: {error}; end that trace, or use --growth"),
        false => anyhow!(
            "process {pid} still has the patches of an earlier --fast, which cannot be removed: {error:#}"
        ),
    })
}

/// Parents come first, so the source reports a child that is forked after its parent's turn. One that was forked
/// before is in the next listing.
fn adopt_descendants(
    collector: &mut Collector,
    roots: &[u32],
    check: impl Fn(&Process) -> Result<()> + Copy,
) {
    const MOST_LISTINGS: usize = 8;
    let mut seen = foldhash::HashSet::default();
    for _ in 0..MOST_LISTINGS {
        let before = seen.len();
        for pid in process::descendants(roots).into_iter().filter(|pid| seen.insert(*pid)) {
            adopt_or_note(collector, pid, true, check);
        }
        if seen.len() == before {
            return;
        }
    }
}

/// One that has exited meanwhile is no loss.
fn adopt_or_note(
    collector: &mut Collector,
    pid: u32,
    is_target: bool,
    check: impl Fn(&Process) -> Result<()>,
) {
    if let Err(error) = collector.adopt(pid, is_target, check)
        && find(pid).is_ok()
    {
        collector.note([Note::LeftOut { reason: format!("{error:#}") }]);
    }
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
    ensure!(Proc::live(pid).is_some(), "process {pid} has exited; give the pid of one that is running");
    Ok(status)
}

/// Refuses a process whose report could only be empty.
pub fn check_traceable(process: &Process, mode: &Mode) -> Result<()> {
    let pid = process.pid;
    // .NET maps assemblies that are marked for another processor.
    let has =
        |is_native: bool| process.code.files().any(|it| (it.module.architecture == NATIVE) == is_native);
    if has(false) && !has(true) {
        bail!(Unavailable(format!(
            "process {pid} is not a native 64-bit program, which the probes need; use `heaptrace arenas`"
        )));
    }
    let found: Vec<&String> = process.code.files().flat_map(|file| &file.allocator.pool_functions).collect();
    let mut named = mode.pool().into_iter().flat_map(|pool| pool.allocate.iter().chain(&pool.free));
    if let Some(missing) = named.find(|function| !found.contains(&&function.name)) {
        bail!(
            "process {pid} has no function named {}; check the name with `nm -C`, and that it is not inlined",
            missing.name
        );
    }
    let has_allocator = !matches!(mode, Mode::Calls { .. }) || !process.allocators.is_empty();
    let rewritten = process.caveats.iter().find(|it| matches!(it, Note::RewrittenOnOverlay { .. }));
    if let Some(Note::RewrittenOnOverlay { file }) = rewritten.filter(|_| !has_allocator) {
        anyhow::bail!(
            "{} was rewritten on overlayfs after process {pid} loaded it, so the allocator that the process runs cannot be \
             found; use --growth, or restart the process",
            file.display()
        );
    }
    ensure!(
        has_allocator || process.code.is_loading(),
        "no allocator can be seen in process {pid} ({}), as in a static binary with no symbols; \
         install its debug symbols, or use --growth, which needs none",
        process.name
    );
    Ok(())
}
