//! Makes sure that probes can go in, that they did, and that they stay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::collector::Collector;
use super::files::Known;
use super::process::Process;
use crate::probe::Probe;
use crate::probe::moves::Move;
use crate::probe::read_back::{Fault, ProcessCode};
use crate::target::module::Module;

/// The first of `probes`, all in `file`, that cannot see the process's calls.
fn find_fault<'a>(
    process: &Process,
    file: &Module,
    probes: impl Iterator<Item = &'a Probe>,
    are_attached: bool,
) -> Option<Fault> {
    let mut places = probes
        .flat_map(|probe| process.code.addresses_of(file, probe.offset).map(move |at| (probe, at)))
        .peekable();
    places.peek()?;
    let code = ProcessCode::open(process.pid)?;
    places.find_map(|(probe, address)| code.check(file, probe, address, are_attached))
}

/// Refuses a process whose allocator is not as its file has it. Call it before any probe is attached.
pub fn check_code(process: &Process) -> Result<()> {
    let memory = std::fs::File::open(format!("/proc/{}/mem", process.pid));
    anyhow::ensure!(
        !memory.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied),
        "cannot read the code of process {}; run heaptrace as root, or give it CAP_SYS_PTRACE and CAP_DAC_OVERRIDE",
        process.pid
    );
    process.code.files().try_for_each(|known| {
        let fault = find_fault(process, &known.module, known.allocator.probes(), false);
        fault.map_or(Ok(()), |fault| Err(refusal(&fault, process.pid, &known.module)))
    })
}

fn refusal(fault: &Fault, pid: u32, file: &Module) -> anyhow::Error {
    anyhow!("{}; {REMEDY}", explain(fault, pid, file))
}

const REMEDY: &str = "--growth needs no probe there";

fn explain(fault: &Fault, pid: u32, file: &Module) -> String {
    let path = file.path.display();
    match fault {
        Fault::Moved => format!(
            "process {pid} has moved the allocator in {path} to huge pages or other memory of its own, \
             which probes cannot reach"
        ),
        Fault::Patched(place) => format!(
            "the code of process {pid} differs from {path} at {place}, as when another tool has hooked the allocator"
        ),
        Fault::NotPlaced(place) => format!(
            "the kernel has not placed the probe at {place} of {path} in process {pid}, as when that code is writable"
        ),
    }
}

fn consequence(fault: &Fault, pid: u32, file: &Module) -> String {
    format!("Calls are missing, so these figures are wrong: {}; {REMEDY}.", explain(fault, pid, file))
}

impl Collector {
    /// Probes a file's allocator in every process. False if it has none, or is probed already.
    pub fn probe_file(&mut self, known: &Arc<Known>) -> Result<bool> {
        let Some(probes) = self.probes.as_mut().filter(|probes| probes.lacks(known)) else {
            return Ok(false);
        };
        for process in self.processes.values() {
            // A breakpoint over another tool's jump would corrupt it.
            let fault = find_fault(process, &known.module, known.allocator.probes(), false);
            if let Some(fault @ Fault::Patched(_)) = fault {
                return Err(refusal(&fault, process.pid, &known.module));
            }
        }
        let pids: Vec<u32> = self.processes.keys().copied().collect();
        probes.add(known, &pids, &mut self.programs).map(|()| true)
    }

    /// What keeps each process's probes from working.
    fn faults(&self) -> impl Iterator<Item = (Fault, u32, &Module)> {
        let attached = self.probes.iter().flat_map(|probes| probes.attached());
        attached.flat_map(move |(file, probes)| {
            let in_one = move |process: &Process| {
                Some((find_fault(process, file, probes.clone(), true)?, process.pid, file))
            };
            self.processes.values().filter_map(in_one)
        })
    }

    /// Fails if no target's probes are all in place.
    pub fn check_attached(&self) -> Result<()> {
        let faults: Vec<_> = self.faults().collect();
        let is_spoilt = |pid: &u32| faults.iter().any(|(_, faulty, _)| faulty == pid);
        match faults.first().filter(|_| !self.system_wide && self.processes.keys().all(is_spoilt)) {
            Some((fault, pid, file)) => Err(refusal(fault, *pid, file)),
            None => Ok(()),
        }
    }

    /// Notes the probes that have stopped working.
    pub fn read_back(&mut self) {
        /// The rest after a round, as a multiple of the time that it took.
        const REST_FACTOR: u32 = 200;
        let started = Instant::now();
        let describe = |Move { pid, program, outcome }| match outcome {
            Ok(()) => consequence(&Fault::Moved, pid, &program),
            Err(error) => {
                format!("Process {pid} copied its code with breakpoints, and may die of them: {error:#}.")
            }
        };
        let mut notes: Vec<_> = self.probes.iter().flat_map(|probes| probes.moves()).map(describe).collect();
        notes.extend(self.faults().map(|(fault, pid, file)| consequence(&fault, pid, file)));
        notes.into_iter().for_each(|note| self.note(note));
        self.tally.read_back_at = Some(started + Duration::from_secs(1).max(started.elapsed() * REST_FACTOR));
    }
}
