//! The gates of a trace: which processes have them, and the probes on their markers.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use heaptrace_common::probe::{Cookie, Function, Role};
use heaptrace_common::state::recording;
use heaptrace_os::elf::Module;
use heaptrace_os::files::ReadAt;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::ptrace::Busy;
use heaptrace_os::ptrace::remote::Halted;
use heaptrace_os::{process, procfs};
use heaptrace_profile::Note;

use super::plans::{Code, Found, Plans};
use crate::gate::data::{Draws, Settings};
use crate::gate::{self, Claim, Claimed, Gate, Installation, Sink, Survey};
use crate::probe::{Probe, ReturnProbe};
use crate::recording::Processes;
use crate::source::recorder;
use crate::source::uprobes::attach::{Attacher, Attachment, Detacher, Reach};

/// How the chosen calls get to heaptrace.
#[derive(Clone)]
pub enum Outlet {
    Probes(Attacher),
    Recorder(Arc<recorder::Shared>),
}

pub struct Patcher {
    pub outlet: Outlet,
    pub detacher: Detacher,
    pub plans: Plans,
    settings: Settings,
    draws: Draws,
    /// By the inode of the gate's file, which a process shares with its children.
    markers: HashMap<u64, Marker>,
    gated: HashMap<u32, Gated>,
    /// The allocations that have passed through gates.
    pub calls: u64,
    pub longest_pause: Duration,
}

struct Marker {
    /// Every claim is made through it.
    file: Arc<File>,
    /// Once it is probed.
    probed: Option<(Mapping, Attachment)>,
}

#[derive(Default)]
struct Gated {
    claims: HashMap<u64, Claim>,
    /// A child that has its parent's gates may not have been looked at yet.
    installation: Option<Installation>,
    calls_seen: u64,
}

#[derive(Default)]
pub struct Outcome {
    /// Code was written, so calls before now were not seen.
    pub is_new: bool,
    pub is_gone: bool,
    /// See [`Found::awaited`].
    pub awaited: Option<u64>,
    pub caveats: Vec<Note>,
}

impl Patcher {
    pub fn new(outlet: Outlet, settings: Settings, draws: Draws) -> Self {
        let (detacher, plans, markers, gated, calls, longest_pause) = Default::default();
        Self { outlet, detacher, plans, settings, draws, markers, gated, calls, longest_pause }
    }

    /// Makes sure that each allocator of the process has a working gate. Call it as the process's tracer.
    pub fn patch(&mut self, pid: u32, code: &Code, halted: Option<&mut Halted>) -> Result<Outcome> {
        if code.is_empty() {
            return Ok(Outcome::default());
        }
        let gone = || Outcome { is_gone: true, ..Outcome::default() };
        let Some(survey) = Survey::of(pid)? else { return Ok(gone()) };
        let memory = survey.memory.try_clone()?;
        let address =
            survey.mappings.iter().find(|mapping| mapping.executable).map_or(0, |mapping| mapping.start);
        match self.install(survey, code, halted) {
            // It has exited, or has run another program, of which an event will tell.
            Err(_) if memory.value_at::<u8>(address).is_err() => Ok(gone()),
            Err(error) if gate::is_of_exit(&error) => Err(Busy("it is exiting").into()),
            outcome => outcome,
        }
    }

    fn install(&mut self, survey: Survey, code: &Code, halted: Option<&mut Halted>) -> Result<Outcome> {
        let (pid, Found { allocators, caveats, awaited }) =
            (survey.pid, self.plans.allocators(code, &survey)?);
        if allocators.is_empty() {
            return Ok(Outcome { caveats, awaited, ..Outcome::default() });
        }
        let mut claim = |file: &File| {
            let (inode, file) = (file.metadata()?.ino(), Arc::new(file.try_clone()?));
            let marker = self.markers.entry(inode).or_insert(Marker { file, probed: None });
            if !self.gated.get(&pid).is_some_and(|gated| gated.claims.contains_key(&inode)) {
                let claim = Claim::take(marker.file.clone(), pid)?;
                self.gated.entry(pid).or_default().claims.insert(inode, claim);
            }
            Ok(())
        };
        let sink = match &self.outlet {
            Outlet::Probes(_) => Sink::Probe(&mut claim),
            Outlet::Recorder(shared) => Sink::Recorder(&shared.library, shared.token),
        };
        let mut installation =
            Installation::new(survey, &allocators, self.settings.keeps_blocks != 0, halted, sink)?;
        self.longest_pause = self.longest_pause.max(installation.pause);
        std::mem::take(&mut installation.gates).into_iter().try_for_each(|gate| self.probe(gate))?;
        // From here on its code is restored at the end, whatever fails.
        let (gated, is_new) = (self.gated.entry(pid).or_default(), installation.is_new);
        if let (Outlet::Recorder(shared), Some(mappings)) = (&self.outlet, installation.new_recorder.take()) {
            shared.enter(pid, &installation.data, &mappings)?;
        }
        installation.data.configure(self.settings)?;
        if self.settings.has_all_blocks != 0 {
            installation.data.fill_filter()?;
        }
        installation.data.set_draws(self.draws)?;
        (gated.calls_seen, gated.installation) = (installation.data.calls()?, Some(installation));
        Ok(Outcome { is_new, is_gone: false, caveats, awaited })
    }

    /// Only the process and its descendants have the file, so the probe need not know who they are.
    fn probe(&mut self, gate: Gate) -> Result<()> {
        let (marker, offset) =
            (self.markers.get_mut(&gate.mapping.inode).filter(|it| it.probed.is_none()), gate.marker());
        let (Some(marker), Some(file), Outlet::Probes(attacher)) = (marker, gate.file, &self.outlet) else {
            return Ok(());
        };
        let probe = Probe {
            offset,
            cookie: Cookie::new(Role::Free, Function::Free),
            lead: 0,
            return_probe: ReturnProbe::Never,
            description: String::new(),
        };
        let module = Module::new(file, "the sampling code".into(), None)?;
        marker.probed = Some((gate.mapping, attacher.attach(&module, &[probe], Reach::Everyone)?));
        Ok(())
    }

    /// A child works with its parent's gates from its first instruction. The parent gets new random
    /// numbers, or its next child would choose the same calls.
    pub fn inherit(&mut self, pid: u32, parent: u32) {
        if let Some(parent) = self.gated.get(&parent) {
            parent.installation.iter().for_each(|it| drop(it.data.set_draws(self.draws)));
            self.gated.entry(pid).or_default();
        }
    }

    /// True if the process had gates.
    pub fn forget(&mut self, pid: u32) -> bool {
        self.gated.remove(&pid).is_some()
    }

    /// News of an `exec` can come after the new program has been patched.
    pub fn forget_unless_gated(&mut self, pid: u32) {
        let mut inodes = self.gated.get(&pid).into_iter().flat_map(|gated| gated.claims.keys());
        let has_marker =
            inodes.any(|inode| self.markers.get(inode).is_some_and(|marker| marker.is_mapped_by(pid)));
        if !has_marker && !self.has_recorder(pid) {
            self.forget(pid);
        }
    }

    fn has_recorder(&self, pid: u32) -> bool {
        matches!(&self.outlet, Outlet::Recorder(shared) if shared.is_mapped_by(pid))
    }

    pub fn set_draws(&mut self, draws: Draws) {
        self.draws = draws;
        let installations = self.gated.values().flat_map(|gated| &gated.installation);
        installations.for_each(|it| drop(it.data.set_draws(draws)));
    }

    /// For a child that is not followed. Its code is restored at the end.
    pub fn idle(&self, pid: u32) {
        if self.markers.values().any(|marker| marker.is_mapped_by(pid))
            && !self.gated.keys().any(|traced| process::share_memory(*traced, pid))
            && let Ok(Some(survey)) = Survey::of(pid)
            && let Ok(_claims) = survey.claim_all()
        {
            let _ = survey.idle();
        }
    }

    /// Counts the calls, and tells of the jumps that have been written over.
    pub fn read_back(&mut self) -> Vec<Note> {
        let mut caveats = Vec::new();
        for (&pid, Gated { installation, calls_seen, .. }) in &mut self.gated {
            let Some(installation) = installation else { continue };
            let Ok(calls) = installation.data.calls() else { continue };
            self.calls += calls.saturating_sub(std::mem::replace(calls_seen, calls));
            caveats.extend(installation.is_damaged(pid).then_some(Note::GateBypassed { pid }));
        }
        caveats
    }

    /// For a trace that follows every child, and so knows who has each gate.
    pub fn drop_unused_markers(&mut self, processes: &Processes) {
        let unclaimed = self.markers.iter().filter(|(_, marker)| Arc::strong_count(&marker.file) == 1);
        let mut unused: HashSet<u64> = unclaimed.map(|(inode, _)| *inode).collect();
        if !unused.is_empty() {
            for file in processes.values().flat_map(|process| process.code.files()) {
                unused.remove(&file.module.id.inode);
            }
            let dropped = self.markers.extract_if(|inode, _| unused.contains(inode));
            self.detacher.detach(dropped.filter_map(|(_, marker)| Some(marker.probed?.1)));
        }
    }

    /// Restores the code of the targets, and of every child that has a copy of it.
    pub fn unpatch_all(&mut self) -> Vec<Note> {
        /// A child may fork again before its turn.
        const MOST_ROUNDS: usize = 20;
        let mut pids: Vec<u32> = std::mem::take(&mut self.gated).into_keys().collect();
        let may_have_children = !self.markers.is_empty() || matches!(self.outlet, Outlet::Recorder(_));
        if let Outlet::Recorder(shared) = &self.outlet {
            // That ends its claims.
            shared.record(recording::NOTHING);
        }
        let (mut caveats, mut seen) = (Vec::new(), HashSet::new());
        for _ in 0..MOST_ROUNDS {
            for pid in pids.into_iter().filter(|pid| seen.insert(*pid)) {
                match gate::remove_abandoned(pid) {
                    Err(error) if !error.is::<Claimed>() && !gate::is_of_exit(&error) => {
                        caveats.push(Note::StillPatched { pid, error: format!("{error:#}") })
                    }
                    _ => {}
                }
            }
            let has_gate = |pid: &u32| {
                process::is_unchanged_fork(*pid)
                    && (self.markers.values().any(|it| it.is_mapped_by(*pid)) || self.has_recorder(*pid))
            };
            pids = if may_have_children { procfs::pids() } else { Vec::new() };
            pids.retain(|pid| !seen.contains(pid) && has_gate(pid));
            if pids.is_empty() {
                break;
            }
        }
        self.detacher.detach(self.markers.drain().filter_map(|(_, marker)| Some(marker.probed?.1)));
        caveats
    }
}

impl Marker {
    fn is_mapped_by(&self, pid: u32) -> bool {
        self.probed.as_ref().is_some_and(|(mapping, _)| Gate::is_mapped_by(mapping, pid))
    }
}
