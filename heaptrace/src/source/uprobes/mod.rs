//! Records allocator calls by uprobes.

pub mod attach;
pub mod calibrate;
mod moves;
mod probes;
mod read_back;
mod verify;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use heaptrace_common::rule::Rule;

use self::attach::{Attacher, Method, keep_apart};
pub use self::probes::Cover;
use self::probes::Probes;
pub use self::verify::check_code;
use super::bpf::{Bpf, features, host};
use super::{Control, Source};
use crate::caveat::Caveat;
use crate::clock::monotonic_ns;
use crate::probe::ReturnProbe;
use crate::recording::{Event, Feedback, MappedFile, Processes, SourceReport};
use crate::target::process;

/// A child that has run no other program after this long is likely to stay.
const SWEEP_AFTER_NS: u64 = 500_000_000;

/// With these, a signal handler that interrupts an allocator can change stacks or unwind through the
/// call. A pending return probe survives neither.
const UNSAFE_IN_HANDLERS: [&str; 8] = [
    "sigaltstack",
    "swapcontext",
    "setcontext",
    "jump_fcontext",
    "backtrace",
    "pthread_exit",
    "pthread_setcanceltype",
    "_ULx86_64_step",
];

pub struct Uprobes {
    /// Before `bpf`, so that it is dropped first.
    probes: Probes,
    bpf: Bpf,
    /// Where the probes sat, once they are on their way out.
    last_places: Option<Arc<[String]>>,
    /// Children that are not followed and have not run another program, with the time of their fork.
    ignored_children: Vec<(u32, u64)>,
    swept_ns: u64,
    /// By pid; see [`keep_apart`].
    kept_apart: HashMap<u32, OwnedFd>,
    next_read_back: Instant,
}

/// A return probe is cheaper than probes on a function's exits, but it is safe only where each call can
/// decline it, as in a session. One process's session would ask for it in the others, and on arm64 it is
/// no cheaper.
pub fn safe_return_probes(method: Method, targets: &[process::Status]) -> Option<ReturnProbe> {
    let is_allowed = |target| host::check_return_probes(target).is_ok();
    let is_safe = cfg!(target_arch = "x86_64")
        && method == Method::Sessions
        && targets.len() <= 1
        && is_allowed(None)
        && targets.iter().map(Some).all(is_allowed);
    is_safe.then_some(ReturnProbe::Safe)
}

fn pids(processes: &Processes) -> Vec<u32> {
    processes.keys().copied().collect()
}

/// Rounded up, for a caveat on how long calls may have been missed.
fn time_since(time_ns: u64) -> Duration {
    Duration::from_millis(monotonic_ns().saturating_sub(time_ns) / 1_000_000 + 1)
}

fn not_traced(file: &MappedFile, error: &anyhow::Error) -> Caveat {
    let (allocator, path) = (file.allocator.names.join(" and "), file.module.path.clone());
    Caveat::AllocatorNotTraced { allocator, file: path, error: format!("{error:#}") }
}

impl Uprobes {
    /// The functions up to `return_probes` get one.
    pub fn new(bpf: Bpf, method: Method, cover: Cover, return_probes: Option<ReturnProbe>) -> Result<Self> {
        let attacher = Attacher::new(method, &bpf.programs)?;
        let probes = Probes::new(attacher, cover, return_probes, bpf.config.track_free != 0);
        let (last_places, ignored_children, swept_ns, kept_apart) = Default::default();
        Ok(Self {
            probes,
            bpf,
            last_places,
            ignored_children,
            swept_ns,
            kept_apart,
            next_read_back: Instant::now(),
        })
    }

    fn is_system_wide(&self) -> bool {
        self.bpf.config.system_wide != 0
    }

    fn attach(&mut self, expected: &[Arc<MappedFile>], processes: &Processes) -> Result<Vec<Caveat>> {
        let (attacher, prices) = (self.probes.attacher.clone(), self.bpf.meter.prices.clone());
        self.probes.detacher.spawn(move || calibrate::measure_into(&attacher, &prices));
        let files = || processes.values().flat_map(|process| process.code.files()).chain(expected);
        let is_at_risk = |file: &Arc<MappedFile>| {
            // The C library defines these functions, up to glibc 2.33 partly in a file of their own.
            let name = file.module.path.file_name().unwrap_or_default().as_encoded_bytes();
            let is_libc = name.starts_with(b"libpthread") || !file.allocator.names.is_empty();
            (file.module.is_program() || !is_libc) && file.module.links_to(&UNSAFE_IN_HANDLERS)
        };
        if !self.is_system_wide() && files().any(is_at_risk) {
            self.probes.avoid_return_probes();
        }
        let mut caveats = Vec::new();
        for file in files() {
            match self.probe_file(file, processes) {
                Err(error) if self.is_system_wide() => caveats.push(not_traced(file, &error)),
                outcome => drop(outcome?),
            }
        }
        let faults = verify::faults(&self.probes, processes);
        let is_spoilt = |pid: &u32| faults.iter().any(|(faulty, _)| faulty == pid);
        if let Some((_, fault)) =
            faults.first().filter(|_| !self.is_system_wide() && processes.keys().all(is_spoilt))
        {
            return Err(anyhow!(fault.reason()));
        }
        caveats.extend(faults.into_iter().map(|(_, fault)| fault));
        Ok(caveats)
    }

    /// Probes a file's allocator in every process. False if it has none, or is probed already.
    fn probe_file(&mut self, file: &MappedFile, processes: &Processes) -> Result<bool> {
        if !self.probes.lacks(file) {
            return Ok(false);
        }
        verify::check_unpatched(file, processes)?;
        self.probes.add(file, &pids(processes), &mut self.bpf.programs).map(|()| true)
    }

    fn probe_late(&mut self, file: &MappedFile, mapped_ns: u64, processes: &Processes) -> Option<Caveat> {
        match self.probe_file(file, processes) {
            Ok(is_new) => is_new.then(|| Caveat::LateAllocator {
                allocator: file.allocator.names.join(" and "),
                file: file.module.path.clone(),
                gap: time_since(mapped_ns),
            }),
            Err(error) => Some(not_traced(file, &error)),
        }
    }

    fn after_exec(&mut self, pid: u32) -> Option<Caveat> {
        // The kernel takes perf events from a process that gains privileges.
        let has_lost_events = || !self.probes.are_linked_by_process() && process::gained_privileges(pid);
        (!self.is_system_wide() && (self.probes.is_held(pid) || has_lost_events())).then(|| {
            Caveat::GapAfterExec { pid, error: self.probes.renew(pid).err().map(|it| format!("{it:#}")) }
        })
    }

    /// The probes have met calls that need not return in order.
    fn give_up_return_probes(&mut self, processes: &Processes) -> Option<Caveat> {
        let outcome =
            self.probes.probe_exits(&pids(processes)).map(|()| self.bpf.programs.decline_return_probes());
        let error = outcome.err().map(|error| format!("{error:#}"));
        (error.is_some() || self.lost_events() > 0).then_some(Caveat::ReturnProbesGivenUp { error })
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
    fn read_back(&mut self, processes: &Processes) -> Vec<Caveat> {
        /// The rest after a round, as a multiple of the time that it took.
        const REST_FACTOR: u32 = 200;
        let started = Instant::now();
        let faults = verify::faults(&self.probes, processes).into_iter().map(|(_, fault)| fault);
        let caveats = self.probes.moves().chain(faults).collect();
        self.next_read_back = started + Duration::from_secs(1).max(started.elapsed() * REST_FACTOR);
        caveats
    }
}

impl Feedback for Uprobes {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.bpf.rule(space, pc, find)
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Caveat> {
        let mut caveats = self.bpf.notify(event, processes);
        let is_by_process = self.probes.are_linked_by_process();
        match event {
            _ if self.last_places.is_some() => {}
            Event::FileMapped { file, time_ns, .. } => {
                caveats.extend(self.probe_late(file, time_ns, processes))
            }
            Event::FilesDropped(files) => self.probes.remove(|file| files.contains(file)),
            Event::Forked { pid, .. }
                if self.probes.are_inherited() && features::sample_type_against_swaps().is_none() =>
            {
                self.kept_apart.extend(keep_apart(pid).map(|event| (pid, event)))
            }
            Event::ChildLeftOut { pid, time_ns } if is_by_process => {
                self.ignored_children.push((pid, time_ns))
            }
            Event::Executed { pid } => caveats.extend(self.after_exec(pid)),
            Event::MainThreadExited { pid, time_ns } if is_by_process && !self.probes.is_held(pid) => {
                let held = self.probes.hold(pid).map_err(|error| format!("{error:#}"));
                caveats.push(Caveat::MainThreadExited { pid, gap: held.map(|()| time_since(time_ns)) });
            }
            Event::Exited { pid } => drop(self.kept_apart.remove(&pid)),
            Event::ExitProbesWanted => caveats.extend(self.give_up_return_probes(processes)),
            _ => {}
        }
        caveats
    }
}

impl Source for Uprobes {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.bpf.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Caveat>> {
        // No call is recorded before its probes are all in.
        if let Control::Resume = control {
            self.probes.resume(&pids(processes))?;
        }
        let mut caveats = self.bpf.control(control, processes)?;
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
        SourceReport { probes, ..self.bpf.report() }
    }
}
