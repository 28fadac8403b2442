//! Records allocator calls by uprobes.

pub mod attach;
pub mod calibrate;
mod moves;
mod probes;
mod read_back;
mod return_probes;
mod selected;
pub mod selection;
mod swaps;
mod verify;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_common::rule::Rule;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::process;
use heaptrace_profile::Note;

use self::attach::{Attacher, Method};
pub use self::probes::Cover;
use self::probes::Probes;
use self::selected::Selected;
use self::selection::Selection;
use self::swaps::Swaps;
pub use self::verify::check_code;
use super::bpf::{Bpf, features};
use super::{Control, Source};
use crate::probe::ReturnProbe;
use crate::recording::{Event, Feedback, MappedFile, Process, Processes, SourceReport};

/// A child that has run no other program after this long is likely to stay.
const SWEEP_AFTER_NS: u64 = 500_000_000;

pub struct Uprobes {
    /// Before `bpf`, so that it is dropped first.
    probes: Probes,
    bpf: Bpf,
    /// The functions up to this kind get one, where [`return_probes`] allows it.
    return_probes: Option<ReturnProbe>,
    /// `None` unless a name or a cgroup says whom to probe.
    selected: Option<Selected>,
    /// Where the probes sat, once they are on their way out.
    last_places: Option<Arc<[String]>>,
    /// Children that are not followed and have not run another program, with the time of their fork.
    ignored_children: Vec<(u32, u64)>,
    swept_ns: u64,
    /// `None` unless children inherit the probes, and the kernel may swap them.
    swaps: Option<Swaps>,
    next_read_back: Instant,
}

fn pids(processes: &[&Process]) -> Vec<u32> {
    processes.iter().map(|process| process.pid).collect()
}

/// Rounded up, for a caveat on how long calls may have been missed.
fn time_since(time_ns: u64) -> Duration {
    Duration::from_millis(monotonic_ns().saturating_sub(time_ns) / 1_000_000 + 1)
}

fn not_traced(file: &MappedFile, error: &anyhow::Error) -> Note {
    let (allocator, path) = (file.allocator.names.join(" and "), file.module.path.clone());
    Note::AllocatorNotTraced { allocator, file: path, error: format!("{error:#}") }
}

fn not_covered(error: anyhow::Error) -> Note {
    Note::LeftOut { reason: format!("some of the selected processes could not be probed: {error:#}") }
}

impl Uprobes {
    /// `selection` goes with [`Cover::Selected`].
    pub fn new(
        bpf: Bpf,
        method: Method,
        (cover, selection): (Cover, Option<Selection>),
        return_probes: Option<ReturnProbe>,
    ) -> Result<Self> {
        let attacher = Attacher::new(method, &bpf.programs)?;
        let probes = Probes::new(attacher, cover, bpf.config.track_free != 0);
        let may_swap = probes.are_inherited() && features::sample_type_against_swaps().is_none();
        let swaps = may_swap.then(Swaps::watch).transpose()?;
        let (last_places, ignored_children, swept_ns) = Default::default();
        Ok(Self {
            probes,
            bpf,
            return_probes,
            selected: selection.map(Selected::new),
            last_places,
            ignored_children,
            swept_ns,
            swaps,
            next_read_back: Instant::now(),
        })
    }

    fn is_system_wide(&self) -> bool {
        self.bpf.config.system_wide != 0
    }

    /// The process should have the probes.
    fn covers(&self, pid: u32) -> bool {
        self.selected.as_ref().is_none_or(|selected| selected.covers(pid))
    }

    fn covered<'a>(&self, processes: &'a Processes) -> Vec<&'a Process> {
        processes.values().filter(|process| self.covers(process.pid)).collect()
    }

    fn attach(&mut self, expected: &[Arc<MappedFile>], processes: &Processes) -> Result<Vec<Note>> {
        let (attacher, prices) = (self.probes.attacher.clone(), self.bpf.meter.prices.clone());
        self.probes.detacher.spawn(move || calibrate::measure_into(&attacher, &prices));
        self.selected.iter_mut().for_each(|selected| selected.begin(processes));
        let (covered, mut caveats) = (self.covered(processes), Vec::new());
        for file in covered.iter().flat_map(|process| process.code.files()).chain(expected) {
            match self.probe_file(file, processes) {
                Err(error) if self.is_system_wide() => caveats.push(not_traced(file, &error)),
                outcome => caveats.extend(outcome?.into_iter().flatten()),
            }
        }
        self.guard_against_swaps(None, processes);
        self.swaps.iter_mut().for_each(|swaps| covered.iter().for_each(|it| swaps.attached(it.pid)));
        let faults = verify::faults(&self.probes, &covered);
        let is_spoilt = |pid: &u32| faults.iter().any(|(faulty, _)| faulty == pid);
        if let Some((_, fault)) =
            faults.first().filter(|_| !self.is_system_wide() && processes.keys().all(is_spoilt))
        {
            return Err(verify::refusal(fault));
        }
        caveats.extend(faults.into_iter().map(|(_, fault)| fault));
        Ok(caveats)
    }

    /// Probes a file's allocator in every process that the trace covers, and tells what that leaves out.
    /// `None` if it has no allocator, or is probed already.
    fn probe_file(&mut self, file: &MappedFile, processes: &Processes) -> Result<Option<Vec<Note>>> {
        if !self.probes.lacks(file) {
            return Ok(None);
        }
        let (covered, way) = (self.covered(processes), (self.probes.attacher.method(), self.probes.cover));
        verify::check_unpatched(file, &covered)?;
        let return_probes = return_probes::allowed(self.return_probes, way, file, &covered);
        self.probes.add(file, &pids(&covered), return_probes, &mut self.bpf.programs)?;
        self.selected.iter_mut().for_each(Selected::file_added);
        let left_out = file.allocator.undecodable.iter().filter(|_| return_probes.is_none());
        let caveat =
            |name: &String| Note::Undecodable { function: name.clone(), file: file.module.path.clone() };
        Ok(Some(left_out.map(caveat).collect()))
    }

    fn probe_late(&mut self, file: &MappedFile, mapped_ns: u64, processes: &Processes) -> Vec<Note> {
        match self.probe_file(file, processes) {
            Ok(None) => Vec::new(),
            Ok(Some(mut caveats)) => {
                let (allocator, file) = (file.allocator.names.join(" and "), file.module.path.clone());
                caveats.push(Note::LateAllocator { allocator, file, gap: time_since(mapped_ns) });
                caveats
            }
            Err(error) => vec![not_traced(file, &error)],
        }
    }

    /// Probes the processes that have been selected, and have not inherited the probes.
    fn admit_selected(&mut self, processes: &Processes) -> Vec<Note> {
        let Some(selected) = &mut self.selected else { return Vec::new() };
        let (mut admitted, mut caveats) = (Vec::new(), Vec::new());
        for process in selected.due().iter().filter_map(|pid| processes.get(pid)) {
            match process.code.files().try_for_each(|file| verify::check_unpatched(file, &[process])) {
                Ok(()) => admitted.push((process, selected.missed_since(process.pid))),
                Err(error) => {
                    selected.refuse(process.pid);
                    caveats.push(Note::LeftOut { reason: format!("{error:#}") });
                }
            }
        }
        let pids: Vec<u32> = admitted.iter().map(|(process, _)| process.pid).collect();
        if !pids.is_empty() {
            caveats.extend(selected.admit(&pids, &mut self.probes).err().map(not_covered));
        }
        for (process, since_ns) in admitted {
            caveats.extend(self.probe_files_of(process, since_ns.unwrap_or_else(monotonic_ns), processes));
            self.selected
                .iter_mut()
                .zip(since_ns)
                .for_each(|(selected, since_ns)| selected.end_gap(since_ns));
        }
        caveats
    }

    fn probe_files_of(&mut self, process: &Process, since_ns: u64, processes: &Processes) -> Vec<Note> {
        process.code.files().flat_map(|file| self.probe_late(file, since_ns, processes)).collect()
    }

    fn select(&mut self, pid: u32, time_ns: u64, processes: &Processes) -> Vec<Note> {
        if self.selected.as_mut().is_some_and(|selected| selected.select(pid, time_ns)) {
            return self.admit_selected(processes);
        }
        // It has inherited the probes, but may run a program with an allocator of its own.
        let process = processes.get(&pid).filter(|_| self.covers(pid));
        process.map(|process| self.probe_files_of(process, time_ns, processes)).unwrap_or_default()
    }

    fn tend_selected(&mut self, is_idle: bool, processes: &Processes) -> Vec<Note> {
        let Some(selected) = self.selected.as_mut().filter(|_| self.last_places.is_none()) else {
            return Vec::new();
        };
        let mut caveats = Vec::new();
        // While records wait, a fork may be among them.
        if is_idle {
            let found = selected.look_for_more(processes);
            caveats.extend(selected.renew(&mut self.probes).err().map(not_covered));
            found
                .into_iter()
                .for_each(|(pid, since_ns)| caveats.extend(self.select(pid, since_ns, processes)));
        }
        [caveats, self.admit_selected(processes)].concat()
    }

    /// Catches up on the tasks that have started and exited, and secures a new child that has the probes.
    fn guard_against_swaps(&mut self, fork: Option<(u32, u64)>, processes: &Processes) {
        let Some(swaps) = self.swaps.as_mut().filter(|_| self.last_places.is_none()) else { return };
        let selected = self.selected.as_ref();
        let has_anchors = |pid| processes.contains_key(&pid) && selected.is_none_or(|it| it.has_anchors(pid));
        swaps.read(has_anchors);
        if let Some((child, time_ns)) = fork.filter(|(pid, _)| has_anchors(*pid)) {
            swaps.secure(child, time_ns, &mut self.probes);
        }
    }

    fn after_exec(&mut self, pid: u32) -> Option<Note> {
        // The kernel takes perf events from a process that gains privileges.
        let has_lost_events = || !self.probes.are_linked_by_process() && process::gained_privileges(pid);
        (!self.is_system_wide() && (self.probes.is_held(pid) || has_lost_events())).then(|| {
            Note::GapAfterExec { pid, error: self.probes.extend(&[pid]).err().map(|it| format!("{it:#}")) }
        })
    }

    /// Takes the breakpoints out of children that are not followed, and have stayed.
    fn sweep(&mut self, now_ns: u64) {
        if now_ns - self.swept_ns > SWEEP_AFTER_NS {
            let due =
                self.ignored_children.extract_if(.., |(_, forked_ns)| now_ns - *forked_ns > SWEEP_AFTER_NS);
            if due.filter(|(pid, _)| process::is_unchanged_fork(*pid)).count() > 0 {
                self.probes.sweep();
            }
            self.swept_ns = now_ns;
        }
    }

    /// Tells of the probes that have stopped working.
    fn read_back(&mut self, processes: &Processes) -> Vec<Note> {
        /// The rest after a round, as a multiple of the time that it took.
        const REST_FACTOR: u32 = 200;
        let started = Instant::now();
        let faults =
            verify::faults(&self.probes, &self.covered(processes)).into_iter().map(|(_, fault)| fault);
        let caveats = self.probes.moves().chain(faults).collect();
        self.next_read_back = started + Duration::from_secs(1).max(started.elapsed() * REST_FACTOR);
        caveats
    }
}

impl Feedback for Uprobes {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.bpf.rule(space, pc, find)
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note> {
        let mut caveats = self.bpf.notify(event, processes);
        let is_by_process = self.probes.are_linked_by_process();
        match (event, &mut self.selected) {
            (Event::Forked { pid, parent, time_ns }, Some(selected)) => selected.forked(pid, parent, time_ns),
            (Event::Executed { pid }, Some(selected)) => selected.executed(pid),
            (Event::Exited { pid }, Some(selected)) => selected.exited(pid),
            _ => {}
        }
        match event {
            _ if self.last_places.is_some() => {}
            Event::Selected { pid, time_ns } => caveats.extend(self.select(pid, time_ns, processes)),
            Event::FileMapped { pid, file, time_ns } if self.covers(pid) => {
                caveats.extend(self.probe_late(file, time_ns, processes))
            }
            Event::FilesDropped(files) => self.probes.forget(files),
            Event::Forked { pid, time_ns, .. } => self.guard_against_swaps(Some((pid, time_ns)), processes),
            Event::ChildLeftOut { pid, time_ns } if is_by_process => {
                self.ignored_children.push((pid, time_ns))
            }
            Event::Executed { pid } => caveats.extend(self.after_exec(pid)),
            Event::MainThreadExited { pid, time_ns } if is_by_process && !self.probes.is_held(pid) => {
                caveats.push(match self.probes.hold(pid) {
                    Ok(()) => Note::MainThreadExited { pid, gap: time_since(time_ns) },
                    Err(error) => Note::MainThreadLost { pid, error: format!("{error:#}") },
                });
            }
            Event::Exited { pid } | Event::Dropped { pid } => self.probes.release(pid),
            _ => {}
        }
        caveats
    }
}

impl Source for Uprobes {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.bpf.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        // No call is recorded before its probes are all in.
        if let Control::Resume = control {
            self.probes.resume(&pids(&self.covered(processes)))?;
        }
        let mut caveats = self.bpf.control(control, processes)?;
        self.guard_against_swaps(None, processes);
        match control {
            Control::Attach(expected) => caveats.extend(self.attach(expected, processes)?),
            Control::Pause => {
                self.probes.pause();
                self.probes.detacher.wait();
            }
            Control::Tick { now_ns, is_idle } => {
                if is_idle {
                    self.sweep(now_ns);
                }
                caveats.extend(self.tend_selected(is_idle, processes));
                if self.next_read_back <= Instant::now() {
                    caveats.extend(self.read_back(processes));
                }
            }
            Control::Verify => caveats.extend(self.read_back(processes)),
            Control::Stop => {
                caveats.extend(self.read_back(processes));
                self.last_places = Some(self.probes.describe().into());
                self.probes.remove(|_| true);
            }
            Control::Close => self.probes.close(),
            Control::Start | Control::RestartMeter { .. } | Control::Resume => {}
        }
        Ok(caveats)
    }

    fn lost_events(&self) -> u64 {
        self.bpf.lost_events()
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.bpf.recent_cost(now_ns)
    }

    fn report(&self) -> SourceReport {
        let probes = self.last_places.clone().unwrap_or_else(|| self.probes.describe().into());
        let mut report = SourceReport { probes, ..self.bpf.report() };
        report.caveats.extend(self.selected.iter().flat_map(Selected::caveats));
        report.caveats.extend(self.swaps.iter().flat_map(Swaps::caveat));
        report
    }
}
