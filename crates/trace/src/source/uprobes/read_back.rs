//! Compares a process's code with its file, around each probe.
//!
//! The kernel accepts a probe whatever the process has at that place. Over another tool's jump it
//! may place the breakpoint, and so corrupt the jump, or leave it out without a word.

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use heaptrace_os::elf::Module;
use heaptrace_os::files::overlay::is_on_overlay;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::Fault;

use crate::probe::Probe;

/// The bytes that a breakpoint replaces.
pub const UNIT: usize = if cfg!(target_arch = "aarch64") { 4 } else { 1 };

/// What the kernel puts in their place.
pub const BREAKPOINT: &[u8] = if UNIT == 4 { &0xd420_00a0_u32.to_le_bytes() } else { &[0xcc] };

/// Anyone's: `brk` with any number, or `int3`.
pub fn is_breakpoint(unit: &[u8]) -> bool {
    match *unit {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]) & 0xffe0_001f == 0xd420_0000,
        _ => unit == [0xcc],
    }
}

/// Breakpoints aside, the two are the same code.
pub fn is_same_code(memory: &[u8], file: &[u8]) -> bool {
    memory.chunks(UNIT).zip(file.chunks(UNIT)).all(|(found, stored)| found == stored || is_breakpoint(found))
}

pub struct ProcessCode {
    memory: File,
    proc: Proc,
    mappings: OnceCell<Vec<Mapping>>,
}

impl ProcessCode {
    /// `None` if the process is gone.
    pub fn open(pid: u32) -> Option<Self> {
        let proc = Proc::live(pid)?;
        Some(Self { memory: proc.memory().ok()?, proc, mappings: OnceCell::new() })
    }

    /// Looks at a probe of `module` that the process had at `address`, and may have unmapped since.
    pub fn check(&self, module: &Module, probe: &Probe, address: u64, is_attached: bool) -> Option<Fault> {
        /// Far enough to take in the rest of a jump that begins at the probe.
        const AFTER: usize = if UNIT == 1 { 5 } else { UNIT };
        let lead = probe.lead as usize;
        let (mut found, mut stored) = (vec![0; lead + AFTER], vec![0; lead + AFTER]);
        self.memory.read_exact_at(&mut found, address.checked_sub(probe.lead)?).ok()?;
        module.file.read_exact_at(&mut stored, probe.offset.checked_sub(probe.lead)?).ok()?;
        let is_same = is_same_code(&found, &stored);
        if is_same && is_attached && is_breakpoint(&found[lead..][..UNIT]) {
            return None;
        }
        let mappings = self.mappings.get_or_init(|| self.proc.mappings().unwrap_or_default());
        let mapping = mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&address))?;
        // An overlay may put a layer's number in the high bits.
        let is_the_file = mapping.inode as u32 == module.id.inode as u32
            && mapping.offset + (address - mapping.start) == probe.offset;
        let place =
            || probe.description.split(' ').take_while(|word| *word != "in").collect::<Vec<_>>().join(" ");
        match (is_the_file, is_same) {
            _ if !mapping.executable => None,
            // The kernel leaves out only mappings that can be written or shared, and those of another inode.
            (true, true) if !mapping.writable && !mapping.shared && is_on_overlay(&module.file) => {
                is_attached.then_some(Fault::CopiedUp)
            }
            (true, true) => is_attached.then(|| Fault::NotPlaced(place())),
            (true, false) => Some(Fault::Patched(place())),
            (false, true) => Some(Fault::Moved),
            (false, false) => None,
        }
    }
}
