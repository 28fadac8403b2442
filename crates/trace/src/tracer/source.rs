//! Chooses the source of a trace, and opens it.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use heaptrace_common::state::Config;
use heaptrace_os::own::say;
use heaptrace_os::own::user::User;
use heaptrace_os::process;
use heaptrace_os::process::launch::Launched;
use heaptrace_profile::Sampling;

use super::plan::{CallSource, Children, Mode, Plan, Scope, kernel_name};
use crate::gate::data::Draws;
use crate::gate::recorder::IS_SUPPORTED;
use crate::source::bpf::host::{self, Unavailable};
use crate::source::bpf::{Bpf, Markers, Rings};
use crate::source::gates::{Gates, PatchTargets};
use crate::source::host_events::{HostEvents, Watched};
use crate::source::preload::{self, ControlSegment, library};
use crate::source::uprobes::attach::Method;
use crate::source::uprobes::selection::Selection;
use crate::source::uprobes::{Cover, Uprobes};
use crate::source::{Opened, Source, recorder};

impl Mode {
    /// Why it cannot run on this machine, if it needs probes and none can load.
    pub fn obstacle(&self) -> Option<String> {
        self.needs_probes().then(host::check)?.err().map(|Unavailable(problem)| problem)
    }

    /// Its source, if the preloaded library would see the same calls.
    fn replaceable_source(&mut self) -> Option<&mut CallSource> {
        let is_malloc = self.pool().is_none();
        if let Self::Calls { source, .. } = self { is_malloc.then_some(source) } else { None }
    }

    /// Forks a command, and holds it until it is released. It gets the library if that is asked for or no probe can
    /// load, and then also `streams` in place of the three standard ones.
    pub fn launch(&mut self, command: &[OsString], streams: Option<[&File; 3]>) -> Result<Launched> {
        let obstacle = self.obstacle();
        let needs_library = self.is_preloaded() || obstacle.is_some();
        let Some(source) = self.replaceable_source().filter(|_| needs_library) else {
            return Launched::start(command);
        };
        library::check_command(command).map_err(|error| match &obstacle {
            Some(problem) => anyhow!("{problem}; and {error}"),
            None => error,
        })?;
        if let Some(cause) = obstacle.as_ref().and_then(|problem| problem.split(';').next()) {
            say(&format!("No probe can load here, so heaptrace uses --preload: {cause}."));
        }
        let control = ControlSegment::create()?;
        let child = Launched::start_with(command, User::invoking(), control.variables()?, streams)?;
        *source = CallSource::Library(Some(control));
        Ok(child)
    }
}

impl Plan {
    /// A recorder costs less than a trap, so gates have one wherever that serves as well.
    pub fn choose_source(&mut self, targets: &[u32]) -> Result<()> {
        if let Some(problem) = self.mode.obstacle() {
            return self.do_without_probes(problem, targets);
        }
        if self.mode.is_gated()
            && self.can_record()
            && self.scope.children() == Children::None
            && targets.iter().all(|pid| suits_recorder(*pid))
        {
            self.mode.replaceable_source().into_iter().for_each(|source| *source = CallSource::Recorder);
        }
        Ok(())
    }

    fn can_record(&self) -> bool {
        IS_SUPPORTED && matches!(self.scope, Scope::Processes(_)) && !self.mode.is_log()
    }

    /// A library that waits in the running `targets` is woken only where that is asked for, or where no probe can load.
    pub(super) fn do_without_probes(&mut self, problem: String, targets: &[u32]) -> Result<()> {
        let (can_patch, may_patch) = (self.can_record(), self.mode.is_gated());
        let (Scope::Processes(_), Some(source)) = (&self.scope, self.mode.replaceable_source()) else {
            bail!(Unavailable(problem))
        };
        if can_patch && may_patch {
            *source = CallSource::Recorder;
            return Ok(());
        }
        if let Err(error) = targets.iter().try_for_each(|pid| preload::check_waiting(*pid)) {
            let other_way = match targets.iter().any(|pid| preload::is_loaded(*pid) == Some(true)) {
                true => format!("{error:#}"),
                false if can_patch => "--fast needs no probes, since it patches the process, and nor does a process that was started with LD_PRELOAD=$(heaptrace library)".into(),
                false => {
                    "a process that was started with LD_PRELOAD=$(heaptrace library) needs no probes".into()
                }
            };
            bail!(Unavailable(format!("{problem}; {other_way}")));
        }
        *source = CallSource::Library(None);
        Ok(())
    }

    /// `None` unless a name or a cgroup says which processes to trace.
    pub(super) fn selection(&self) -> Result<Option<Selection>> {
        let Scope::Host { cgroup, name } = &self.scope else { return Ok(None) };
        let (cgroup, name) =
            (cgroup.as_deref().map(open_cgroup).transpose()?, name.as_ref().map(kernel_name));
        Ok((name.is_some() || cgroup.is_some()).then_some(Selection { cgroup, name }))
    }

    pub(super) fn open_source(
        &self,
        targets: &[process::Status],
        selection: Option<Selection>,
    ) -> Result<Opened> {
        let cgroup = selection.as_ref().and_then(|it| it.cgroup.as_ref()).map(File::try_clone).transpose()?;
        let sampling = self.mode.sampling();
        let sample_bytes = if let Some(Sampling::SampleBytes(mean)) = sampling { mean } else { 0 };
        let draws = sampling.map_or(Draws::All, Draws::Some);
        match &self.mode {
            Mode::Calls { source: CallSource::Library(control), .. } => {
                let control = control.clone().map_or_else(ControlSegment::create, Ok)?;
                preload::open(control, &self.config(), self.buffer_bytes, self.scope.launched_pid())
            }
            Mode::Calls { source: CallSource::Recorder, .. } => {
                recorder::open(Config { sample_bytes, ..self.config() }, |recorder| {
                    Gates::recorded(recorder, draws)
                })
            }
            Mode::Calls { source: CallSource::Gate, .. } => {
                let patched = match self.scope {
                    Scope::Processes(_) => PatchTargets::Followed,
                    Scope::Launched { pid, .. } => PatchTargets::Launched(pid),
                    Scope::Host { .. } => PatchTargets::Selected(selection.context(PATCHES_EVERY_PROCESS)?),
                };
                self.load(Some(Markers { sample_bytes }), cgroup, |bpf| {
                    Gates::probed(bpf, Method::choose(false), patched, draws)
                })
            }
            Mode::Calls { source: CallSource::Probes { return_probes, .. }, .. } => {
                let cover = match self.scope {
                    Scope::Host { .. } if selection.is_some() => Cover::Selected,
                    Scope::Host { .. } => Cover::Everyone,
                    _ if self.scope.children() == Children::None => Cover::Processes,
                    _ => Cover::Families,
                };
                let by_thread = matches!(cover, Cover::Families | Cover::Selected);
                let method = Method::choose(by_thread || targets.iter().any(|target| target.dead));
                self.load(None, cgroup, |bpf| Uprobes::new(bpf, method, (cover, selection), *return_probes))
            }
            Mode::Growth(_) => self.load(None, cgroup, |bpf| Ok(HostEvents::new(bpf, Watched::SystemCalls))),
            Mode::Resident => self.load(None, cgroup, |bpf| Ok(HostEvents::new(bpf, Watched::Faults))),
        }
    }

    /// Loads the probes, and makes a source of them.
    fn load<S: Source + 'static>(
        &self,
        markers: Option<Markers>,
        cgroup: Option<File>,
        source: impl FnOnce(Bpf) -> Result<S>,
    ) -> Result<Opened> {
        let (bpf, ring) = Bpf::open(self.config(), markers, self.buffer_bytes, cgroup.as_ref())?;
        let (off_switch, switches) = (bpf.off_switch(), bpf.switches());
        Ok(Opened {
            source: Box::new(source(bpf)?),
            feed: Box::new(Rings::open(ring, switches)?),
            off_switch,
        })
    }
}

/// Where probes can load too. They need no system call of the process, and follow generated code at far less cost.
fn suits_recorder(pid: u32) -> bool {
    let is_filtered = |tid| process::Status::read(tid).is_ok_and(|status| status.seccomp);
    std::env::var_os("HEAPTRACE_ATTACH").is_none()
        && !process::threads(pid).into_iter().any(is_filtered)
        && !process::mappings(pid).iter().flatten().any(|it| it.executable && it.writable)
}

const PATCHES_EVERY_PROCESS: &str = "--fast would patch every process; choose some with --cgroup or --comm";

/// Takes a directory, or a path as `/proc/PID/cgroup` writes it.
pub fn open_cgroup(path: &Path) -> Result<File> {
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
