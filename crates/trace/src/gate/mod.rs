//! The gate: code in the target that chooses which calls reach a probe. `docs/internals/fast.md` describes it.
//!
//! Each file with an allocator gets a gate near it. That is a memfd where a probe records the calls, and anonymous memory
//! where a [`recorder`] does. A gate is never unmapped, since a thread may be in it at any time. The next trace finds it by
//! its name or its label, and uses it again.

mod arm64;
pub mod data;
mod image;
mod install;
mod mapping;
mod place;
pub mod recorder;
mod x86;

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use heaptrace_os::files::ReadAt;
use heaptrace_os::own::privilege;
use heaptrace_os::process;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;
use heaptrace_os::ptrace::remote::Halted;
use heaptrace_os::ptrace::retry_while_busy;

use self::image::{Jump, Manifest};
pub use self::install::{Allocator, Installation, Sink, check};

/// It ends like a library's, so that it is not searched as a program is.
const NAME: &std::ffi::CStr = c"heaptrace-gate.so";
const PATH: &str = "/memfd:heaptrace-gate.so";

/// No request so large is granted, so it goes straight to a function that throws, and not first to its twin.
const HOPELESS_SIZE_BITS: u32 = 46;

pub fn is_gate(path: &Path) -> bool {
    path == Path::new(PATH)
}

/// A process loses its memory and its files some time before it shows as dead.
pub fn is_of_exit(error: &anyhow::Error) -> bool {
    let code = error.root_cause().downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    matches!(code, Some(libc::ESRCH | libc::ENOENT))
}

/// A gate that a process has mapped. Its children have the same file.
pub struct Gate {
    pub mapping: Mapping,
    /// `None` for an anonymous one.
    pub file: Option<File>,
    manifest: Manifest,
}

impl Gate {
    /// The offset in the file of the instruction to probe.
    pub fn marker(&self) -> u64 {
        self.manifest.marker
    }

    /// The data of the process's gates follows this one, and is of today's make.
    fn has_data(&self) -> bool {
        self.manifest.layout == data::LAYOUT && self.manifest.data == self.mapping.start + image::BYTES
    }

    pub fn is_mapped_by(mapping: &Mapping, pid: u32) -> bool {
        Proc::of(pid).mapped_file(mapping.range()).metadata().is_ok_and(|file| file.ino() == mapping.inode)
    }
}

/// A process as it is now, with its gates.
pub struct Survey {
    pub pid: u32,
    proc: Proc,
    /// It shows nothing once the process has run another program.
    pub memory: File,
    pub mappings: Vec<Mapping>,
    pub gates: Vec<Gate>,
}

impl Survey {
    /// `None` if the process has exited.
    pub fn of(pid: u32) -> Result<Option<Self>> {
        let Some(proc) = Proc::live(pid) else { return Ok(None) };
        let survey = || {
            let memory = proc.writable_memory().map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    anyhow!("its memory may not be opened: {}", privilege::remedy_for_ptrace())
                }
                _ => error.into(),
            })?;
            let mappings = proc.mappings()?;
            let mut gates = anonymous_gates(&memory, &mappings);
            for mapping in mappings.iter().filter(|it| is_gate(&it.path) && it.offset == 0).cloned() {
                let file =
                    match File::options().read(true).write(true).open(proc.mapped_file(mapping.range())) {
                        // Only root can open it. Any jump into it then counts as another tool's hook.
                        Err(error) if error.kind() == ErrorKind::PermissionDenied => continue,
                        file => file?,
                    };
                gates.extend(Manifest::read(&file).map(|manifest| Gate {
                    mapping,
                    file: Some(file),
                    manifest,
                }));
            }
            Ok(Some(Self { pid, proc, memory, mappings, gates }))
        };
        survey().or_else(|error| if is_of_exit(&error) { Ok(None) } else { Err(error) })
    }

    fn holds(&self, address: u64, code: &[u8]) -> bool {
        self.memory.bytes_at(address, code.len()).is_ok_and(|found| found == code)
    }

    /// The jumps that lead into its gates.
    fn jumps(&self) -> impl Iterator<Item = &Jump> {
        let listed = self.gates.iter().flat_map(|gate| &gate.manifest.jumps);
        listed.filter(|jump| self.holds(jump.address, &jump.patched))
    }

    /// The word at `address`, as it would be with no gate.
    pub fn own_word(&self, address: u64) -> Option<u64> {
        let original = self.jumps().find(|jump| jump.address == address).map(|jump| &jump.original[..]);
        original
            .and_then(|it| bytemuck::try_pod_read_unaligned(it).ok())
            .or(self.memory.value_at(address).ok())
    }

    pub fn is_patched(&self) -> bool {
        self.jumps().next().is_some()
    }

    /// Fails if a running heaptrace, this one included, has a claim.
    pub fn claim_all(&self) -> Result<Vec<Claim>> {
        self.check_recorder(0)?;
        let files = self.gates.iter().flat_map(|gate| &gate.file);
        files.map(|file| Claim::take(Arc::new(file.try_clone()?), self.pid)).collect()
    }

    /// Fails if it records for a running trace other than that of `token`.
    fn check_recorder(&self, token: u64) -> Result<()> {
        for gate in self.gates.iter().filter(|gate| gate.file.is_none() && gate.has_data()) {
            let data = data::Data { address: gate.manifest.data, memory: self.memory.try_clone()? };
            ensure!(
                data.setup().is_ok_and(|it| it.token == token) || !recorder::is_claimed(&data, self.pid),
                Claimed
            );
        }
        Ok(())
    }

    /// Stops its gates from choosing calls, which takes no pause.
    pub fn idle(self) -> Result<()> {
        let is_current =
            |gate: &&Gate| gate.file.is_some() && gate.manifest.layout == data::LAYOUT && self.is_patched();
        let Some(gate) = self.gates.iter().find(is_current) else { return Ok(()) };
        Ok(data::Data { address: gate.manifest.data, memory: self.memory }.set_draws(data::Draws::None)?)
    }

    /// Gives the process its own code back. Call it as its tracer.
    fn unpatch(&self) -> Result<()> {
        let mut halted = Halted::new(self.pid)?;
        // A jump is written whole, so no thread is inside one.
        self.jumps().try_for_each(|jump| halted.write_code(&self.memory, jump.address, &jump.original))
    }
}

fn anonymous_gates(memory: &File, mappings: &[Mapping]) -> Vec<Gate> {
    /// Gates that are neighbours make one mapping.
    const MOST_BYTES: u64 = 16 << 20;
    let may_have = |it: &&Mapping| {
        it.executable && !it.writable && it.path == Path::new("") && it.end - it.start <= MOST_BYTES
    };
    let gate_at = |(mapping, start): (&Mapping, u64)| {
        let manifest = Manifest::in_memory(memory, start)?;
        // Until the data is mapped, the gate's own mapping reaches over its place.
        let end = if manifest.data == start + image::BYTES { mapping.end } else { start + image::BYTES };
        Some(Gate { mapping: Mapping { start, end, ..mapping.clone() }, file: None, manifest })
    };
    let places = |it: &Mapping| {
        (it.start.next_multiple_of(place::ALIGNMENT)..it.end).step_by(place::ALIGNMENT as usize)
    };
    mappings
        .iter()
        .filter(may_have)
        .flat_map(|it| places(it).map(move |at| (it, at)))
        .filter_map(gate_at)
        .collect()
}

/// The process, if it has gates. Of any other, only the mappings are read.
pub fn survey_if_gated(pid: u32) -> Result<Option<Survey>> {
    let has_gate = process::mappings(pid).iter().flatten().any(|it| is_gate(&it.path) || it.is_recorders());
    if has_gate { Survey::of(pid) } else { Ok(None) }
}

/// Shows that a running heaptrace uses a gate in one process. It is a lock on a byte of the gate's file,
/// so it ends with its heaptrace.
pub struct Claim {
    file: Arc<File>,
    byte: i64,
}

impl Claim {
    /// The claims that are made through one `file` do not exclude each other.
    pub fn take(file: Arc<File>, pid: u32) -> Result<Self> {
        // Every heaptrace finds the same numbers, whatever its own namespace.
        let namespace = Proc::of(pid).namespace("pid").unwrap_or(0) as u32;
        let byte = i64::from(namespace) << 22 | i64::from(process::Status::read(pid)?.inner_pid);
        ensure!(lock(&file, byte, libc::F_WRLCK), Claimed);
        Ok(Self { file, byte })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.file, self.byte, libc::F_UNLCK);
    }
}

fn lock(file: &File, byte: i64, kind: i32) -> bool {
    // SAFETY: the structure is plain integers, and is only read.
    unsafe {
        let range = libc::flock { l_type: kind as _, l_start: byte as _, l_len: 1, ..std::mem::zeroed() };
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) == 0
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "another heaptrace is tracing it with --fast; end that first, with `heaptrace stop` if it is in the background"
)]
pub struct Claimed;

/// Takes out the jumps of a process's gates, unless a running heaptrace has a claim on them.
pub fn remove_abandoned(pid: u32) -> Result<()> {
    retry_while_busy(pid, || {
        let Some(survey) = survey_if_gated(pid)? else { return Ok(()) };
        let _claims = survey.claim_all()?;
        if survey.is_patched() { survey.unpatch() } else { Ok(()) }
    })
}
