//! What a core's notes say about the process: its threads, its files and its name.

use object::elf;

use crate::elf::headers::notes;
use crate::memory::{Cpu, Machine, Thread};
use crate::process::maps::{Mapping, split_deleted};

#[derive(Default)]
pub(super) struct Notes {
    pub pid: Option<u32>,
    pub command: String,
    pub threads: Vec<Thread>,
    pub files: Vec<Mapping>,
    pub page_size: Option<u64>,
    /// An address in the executable.
    pub entry: Option<u64>,
    /// An address in the main thread's stack.
    pub stack: Option<u64>,
    pub vdso: Option<u64>,
}

impl Notes {
    pub fn add(&mut self, machine: Machine, segment: &[u8]) {
        for (owner, kind, body) in notes(machine, segment) {
            // A note that is too short to decode is left out; `Core` warns about what is then absent.
            let _ = match (owner, kind) {
                (b"CORE", elf::NT_PRSTATUS) => self.thread(machine, body),
                (b"CORE", elf::NT_PRPSINFO) => self.process(machine, body),
                (b"CORE", elf::NT_AUXV) => self.auxiliary_vector(machine, body),
                (b"CORE", elf::NT_FILE) => self.mapped_files(machine, body),
                (b"LINUX", elf::NT_ARM_TLS) => self.thread_pointer(machine, body),
                _ => None,
            };
        }
    }

    /// `elf_prstatus`: 16 bytes of signal, two masks, four ids, four times, the registers, a flag.
    fn thread(&mut self, machine: Machine, body: &[u8]) -> Option<()> {
        let word = machine.word_size;
        let tid = machine.u32(body.get(16 + 2 * word..)?)?;
        let registers = body.get(32 + 10 * word..body.len() - word)?;
        self.threads.push(Thread::from_registers(machine.cpu, tid, machine.words(registers).collect()));
        Some(())
    }

    /// It follows the status note of its thread.
    fn thread_pointer(&mut self, machine: Machine, body: &[u8]) -> Option<()> {
        let thread = self.threads.last_mut().filter(|_| matches!(machine.cpu, Cpu::Aarch64 | Cpu::Arm))?;
        thread.thread_pointer = machine.word(body);
        Some(())
    }

    /// `elf_prpsinfo` starts differently on each machine, but ends with four ids, a name of
    /// 16 bytes and 80 bytes of the command line.
    fn process(&mut self, machine: Machine, body: &[u8]) -> Option<()> {
        let tail = body.last_chunk::<112>()?;
        self.pid = machine.u32(tail);
        let command = tail[32..].split(|byte| *byte == 0).next()?;
        self.command = String::from_utf8_lossy(command.trim_ascii_end()).into_owned();
        Some(())
    }

    fn auxiliary_vector(&mut self, machine: Machine, body: &[u8]) -> Option<()> {
        use libc::{AT_ENTRY, AT_PAGESZ, AT_RANDOM, AT_SYSINFO_EHDR};
        let mut words = machine.words(body);
        loop {
            match (words.next()? as libc::c_ulong, words.next()?) {
                (0, _) => return Some(()),
                (AT_PAGESZ, size @ 4096..=0x10_0000) if size.is_power_of_two() => self.page_size = Some(size),
                (AT_ENTRY, address) => self.entry = Some(address),
                (AT_RANDOM, address) => self.stack = Some(address),
                (AT_SYSINFO_EHDR, address) => self.vdso = Some(address),
                _ => {}
            }
        }
    }

    /// A count, the unit of the offsets, a start, end and offset for each mapping, then the paths.
    fn mapped_files(&mut self, machine: Machine, body: &[u8]) -> Option<()> {
        let word = machine.word_size;
        let count = usize::try_from(machine.word(body)?).ok()?;
        let unit = machine.word(body.get(word..)?)?;
        let (table, paths) = body.get(2 * word..)?.split_at_checked(count.checked_mul(3 * word)?)?;
        let entries = table.chunks_exact(3 * word).zip(paths.split(|byte| *byte == 0));
        // A damaged list runs out of names, and a file without one can be neither found nor reported.
        for (entry, path) in entries.filter(|(_, path)| !path.is_empty()) {
            let mut words = machine.words(entry);
            let (start, end, offset) = (words.next()?, words.next()?, words.next()?.checked_mul(unit)?);
            let (path, deleted) = split_deleted(path);
            let file = Mapping { start, end, offset, path, deleted, readable: true, ..Mapping::default() };
            self.files.push(file);
        }
        Some(())
    }
}
