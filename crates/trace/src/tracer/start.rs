//! Checks a trace's targets, and attaches to them.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use heaptrace_binary::probe::ReturnProbe;
use heaptrace_os::descriptors;
use heaptrace_os::target::module::NATIVE;
use heaptrace_os::target::process;
use heaptrace_profile::Sampling;
use heaptrace_profile::caveat::Caveat;
use heaptrace_profile::measure::Measure;
use tokio::sync::mpsc::UnboundedReceiver;

use super::collector::{Collector, Request};
use super::{Options, Scope, room};
use crate::gate::data::Draws;
use crate::gate::{self};
use crate::recording::{Process, Recording};
use crate::source::bpf::host::{self, Unavailable};
use crate::source::bpf::{Bpf, Markers, Rings};
use crate::source::drain::{Drain, Message};
use crate::source::gates::{Gates, Whom};
use crate::source::host_events::{HostEvents, Watched};
use crate::source::preload::{self, Lobby};
use crate::source::uprobes::attach::Method;
use crate::source::uprobes::selection::Selection;
use crate::source::uprobes::{self, Cover, Uprobes};
use crate::source::{OffSwitch, Opened, Source};

pub struct Started {
    pub collector: Collector,
    pub drain: Drain<Request>,
    pub messages: UnboundedReceiver<Message<Request>>,
    pub off_switch: OffSwitch,
    /// Why each target that is left out cannot be traced.
    pub rejected: Vec<String>,
}

pub fn start(mut options: Options, scope: &Scope) -> Result<Started> {
    descriptors::raise_limit();
    descriptors::check()?;
    options.track_free = options.tracks_frees();
    options.follow_forks |= scope.is_system_wide() || options.tree;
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
    let pids: Vec<u32> = targets.iter().map(|target| target.pid).collect();
    choose_source(&mut options, scope, &pids)?;
    let reduced = room::fit(&mut options, scope, &pids)?;

    let Opened { source, feed, off_switch } = open_source(&options, scope, &targets, cgroup.as_ref())?;
    let (drain, messages) = Drain::start(feed)?;
    let mut collector = Collector::new(options.clone(), source, Recording::new(options.settings(scope)));
    collector.note(reduced);
    let mut expected = Vec::new();
    match scope {
        Scope::Processes(_) => {
            let check = |process: &Process| {
                check_traceable(process, &options)?;
                if options.is_gated() || options.preload {
                    return Ok(());
                }
                if options.measure() == Measure::Blocks {
                    clear_gates(process.pid)?;
                }
                uprobes::check_code(process)
            };
            rejections.sift(targets.iter().map(|target| collector.adopt(target.pid, true, check)))?;
            match options.tree {
                true => adopt_descendants(&mut collector, &pids, check),
                false => collector.note(Caveat::unless_zero(
                    Caveat::RunningChildren,
                    process::descendants(&pids).len() as u64,
                )),
            }
        }
        Scope::Launched { pid, command, files } => expected = collector.expect(*pid, command, files)?,
        Scope::Host { .. } => adopt_everyone(&mut collector),
    }
    collector.start(&expected)?;
    descriptors::check()?;
    collector.note(rejections.0.iter().map(|reason| Caveat::LeftOut { reason: reason.clone() }));
    Ok(Started { collector, drain, messages, off_switch, rejected: rejections.0 })
}

/// A library that waits in the running `targets` is woken only where that is asked for, or where no probe can load.
pub fn choose_source(options: &mut Options, scope: &Scope, targets: &[u32]) -> Result<()> {
    let Some(Unavailable(problem)) = (!options.preload).then(host::check).and_then(Result::err) else {
        return Ok(());
    };
    ensure!(matches!(scope, Scope::Processes(_)) && options.suits_library(), Unavailable(problem));
    if let Err(error) = targets.iter().try_for_each(|pid| preload::check_waiting(*pid)) {
        let other_way = match targets.iter().any(|pid| preload::is_loaded(*pid) == Some(true)) {
            true => format!("{error:#}"),
            false => "a process that was started with LD_PRELOAD=$(heaptrace library) needs no probes".into(),
        };
        bail!(Unavailable(format!("{problem}; {other_way}")));
    }
    options.preload = true;
    Ok(())
}

fn open_source(
    options: &Options,
    scope: &Scope,
    targets: &[process::Status],
    cgroup: Option<&File>,
) -> Result<Opened> {
    if options.preload {
        let command = if let Scope::Launched { pid, .. } = scope { Some(*pid) } else { None };
        let lobby = options.lobby.clone().map_or_else(Lobby::create, Ok)?;
        return preload::open(lobby, &options.config(scope), options.buffer_bytes, command);
    }
    let selection = selection(scope, cgroup)?;
    let cover = match scope {
        Scope::Host { .. } if selection.is_some() => Cover::Selected,
        Scope::Host { .. } => Cover::Everyone,
        _ if options.follow_forks => Cover::Families,
        _ => Cover::Processes,
    };
    let by_thread =
        matches!(cover, Cover::Families | Cover::Selected) || targets.iter().any(|target| target.dead);
    let method = Method::choose(by_thread && !options.is_gated());
    let config = options.config(scope);
    let sample_bytes = if let Some(Sampling::SampleBytes(mean)) = options.sampling { mean } else { 0 };
    let markers = options.is_gated().then_some(Markers { sample_bytes });
    let (bpf, ring) = Bpf::open(config, markers, options.buffer_bytes, cgroup)?;
    let (off_switch, switches) = (bpf.off_switch(), bpf.switches());
    let source: Box<dyn Source> = match options.measure() {
        Measure::Blocks if options.fast => {
            let draws = options.sampling.map_or(Draws::All, Draws::Some);
            Box::new(Gates::new(bpf, method, whom_to_patch(scope, selection)?, draws)?)
        }
        Measure::Blocks => {
            let wanted = if options.unsafe_probes { ReturnProbe::OnRequest } else { ReturnProbe::Needed };
            Box::new(Uprobes::new(bpf, method, (cover, selection), (!options.auxiliary).then_some(wanted))?)
        }
        Measure::AddressSpace => Box::new(HostEvents::new(bpf, Watched::SystemCalls)),
        Measure::Pages => Box::new(HostEvents::new(bpf, Watched::Faults)),
    };
    Ok(Opened { source, feed: Box::new(Rings::open(ring, switches)?), off_switch })
}

/// `None` unless a name or a cgroup says whom to trace.
fn selection(scope: &Scope, cgroup: Option<&File>) -> Result<Option<Selection>> {
    let Scope::Host { name, .. } = scope else { return Ok(None) };
    let name = name.as_ref().map(|name| name.as_encoded_bytes().iter().copied().take(15).collect());
    let cgroup = cgroup.map(File::try_clone).transpose()?;
    Ok((name.is_some() || cgroup.is_some()).then_some(Selection { cgroup, name }))
}

fn whom_to_patch(scope: &Scope, selection: Option<Selection>) -> Result<Whom> {
    Ok(match scope {
        Scope::Processes(_) => Whom::Followed,
        Scope::Launched { pid, .. } => Whom::Launched(*pid),
        Scope::Host { .. } => Whom::Selected(
            selection.context("--fast would patch every process; choose some with --cgroup or --comm")?,
        ),
    })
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
            if let Err(error) = collector.adopt(pid, true, check)
                && find(pid).is_ok()
            {
                collector.note([Caveat::LeftOut { reason: format!("{error:#}") }]);
            }
        }
        if seen.len() == before {
            return;
        }
    }
}

fn adopt_everyone(collector: &mut Collector) {
    // A process that forks meanwhile is reported by the source, and one that exits is no loss.
    for pid in process::all().into_iter().filter(|pid| find(*pid).is_ok()) {
        if let Err(error) = collector.adopt(pid, false, |_| Ok(()))
            && find(pid).is_ok()
        {
            collector.note([Caveat::LeftOut { reason: format!("{error:#}") }]);
        }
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
    ensure!(
        process::live_directory(pid).is_some(),
        "process {pid} has exited; give the pid of one that is running"
    );
    Ok(status)
}

/// Refuses a process whose report could only be empty.
pub fn check_traceable(process: &Process, options: &Options) -> Result<()> {
    let (pid, pool) = (process.pid, &options.pool);
    if process.code.files().any(|file| file.module.architecture != NATIVE) {
        bail!(Unavailable(format!(
            "process {pid} is not a native 64-bit program, which the probes need; use `heaptrace arenas`"
        )));
    }
    let found: Vec<&String> = process.code.files().flat_map(|file| &file.allocator.pool_functions).collect();
    if let Some(missing) =
        pool.allocate.iter().chain(&pool.free).find(|function| !found.contains(&&function.name))
    {
        bail!(
            "process {pid} has no function named {}; check the name with `nm -C`, and that it is not inlined",
            missing.name
        );
    }
    ensure!(
        options.measure() != Measure::Blocks || !process.allocators.is_empty() || process.code.is_loading(),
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
