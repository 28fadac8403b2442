//! Makes sure that probes can go in, that they did, and that they stay.

use anyhow::{Result, anyhow, bail};
use heaptrace_os::elf::Module;
use heaptrace_os::own::privilege;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Fault, Note};

use super::probes::Probes;
use super::read_back::ProcessCode;
use crate::gate;
use crate::probe::Probe;
use crate::recording::{MappedFile, Process};

/// The first of `probes`, all in `file`, that cannot see the process's calls.
fn find_fault<'a>(
    process: &Process,
    file: &Module,
    probes: impl Iterator<Item = &'a Probe>,
    are_attached: bool,
) -> Option<Note> {
    let addresses =
        |probe: &'a Probe| process.code.addresses_of(file, probe.offset).map(move |at| (probe, at));
    let mut places = probes.flat_map(addresses).peekable();
    places.peek()?;
    let code = ProcessCode::open(process.pid)?;
    let fault = places.find_map(|(probe, address)| code.check(file, probe, address, are_attached))?;
    Some(Note::ProbeFault { fault, pid: process.pid, file: file.path.clone() })
}

/// The error of a trace that does not start, for what [`find_fault`] found.
pub fn refusal(found: &Note) -> anyhow::Error {
    let Note::ProbeFault { fault, pid, file } = found else { return anyhow!("{found:?}") };
    let file = file.display();
    let cause = match fault {
        Fault::Moved => format!(
            "process {pid} has moved the allocator in {file} to huge pages or other memory of its own, which \
             probes cannot reach"
        ),
        Fault::Patched(place) => format!(
            "the code of process {pid} differs from {file} at {place}, as when another tool has hooked the allocator"
        ),
        Fault::CopiedUp => {
            return anyhow!(
                "overlayfs has copied {file} to its upper layer since process {pid} loaded it, so probes reach only \
                 that copy; use --fast, which needs no probe there, or restart the process"
            );
        }
        Fault::NotPlaced(place) => format!(
            "the kernel has not placed the probe at {place} of {file} in process {pid}, as when that code is writable"
        ),
    };
    anyhow!("{cause}; --growth needs no probe there")
}

/// Refuses a process whose allocator is not as its file has it. Call it before any probe is attached.
pub fn check_code(process: &Process) -> Result<()> {
    let memory = Proc::of(process.pid).memory();
    anyhow::ensure!(
        !memory.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied),
        "cannot read the code of process {}; {}",
        process.pid,
        privilege::remedy("CAP_SYS_PTRACE and CAP_DAC_OVERRIDE")
    );
    match process
        .code
        .files()
        .find_map(|file| find_fault(process, &file.module, file.allocator.probes(), false))
    {
        Some(fault) => Err(refusal(&fault)),
        None => Ok(()),
    }
}

/// Refuses a file that another tool has hooked in any process: a breakpoint would corrupt its jump.
pub fn check_unpatched(file: &MappedFile, processes: &[&Process]) -> Result<()> {
    let has =
        |process: &Process, is_it: &dyn Fn(&Module) -> bool| process.code.files().any(|it| is_it(&it.module));
    for process in processes {
        let is_patched =
            || gate::survey_if_gated(process.pid).is_ok_and(|it| it.is_some_and(|it| it.is_patched()));
        if has(process, &|module| module.id == file.module.id) && is_patched() {
            bail!(
                "--fast has patched it in process {}, where a probe could corrupt a jump; end that trace",
                process.pid
            );
        }
    }
    let mut faults =
        processes.iter().filter_map(|it| find_fault(it, &file.module, file.allocator.probes(), false));
    match faults.find(|fault| matches!(fault, Note::ProbeFault { fault: Fault::Patched(_), .. })) {
        Some(fault) => Err(refusal(&fault)),
        None => Ok(()),
    }
}

/// What keeps attached probes from working, with the pid.
pub fn faults(probes: &Probes, processes: &[&Process]) -> Vec<(u32, Note)> {
    let mut faults = Vec::new();
    for (file, probes) in probes.attached() {
        faults.extend(
            processes.iter().filter_map(|it| Some((it.pid, find_fault(it, file, probes.clone(), true)?))),
        );
    }
    faults
}
