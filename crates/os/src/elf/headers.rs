//! ELF headers and notes, of any word size and byte order. Unlike a whole-file parser, these
//! work on what is left of a file that was cut short, and on a file's first page in memory.

use std::fs::File;
use std::io;

use object::read::elf::NoteIterator;
use object::{Endian, Endianness, elf};

use crate::files::ReadAt;
use crate::machine::{Cpu, Machine};
use crate::procfs::Proc;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub machine: Machine,
    pub kind: u16,
    pub table_offset: u64,
    /// `PN_XNUM` stands for a number that is kept in the first section header.
    pub table_count: u16,
    pub sections_offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgramHeader {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (word_size, big_endian) = match bytes.strip_prefix(&elf::ELFMAG)? {
            [class @ (1 | 2), order @ (1 | 2), ..] => (usize::from(*class) * 4, *order == 2),
            _ => return None,
        };
        let bytes = bytes.get(..40 + 3 * word_size)?;
        let mut machine = Machine { cpu: Cpu::Other, word_size, big_endian, page_size: 4096 };
        machine.cpu = Cpu::from_elf(machine.u16(&bytes[18..])?);
        Some(Self {
            machine,
            kind: machine.u16(&bytes[16..])?,
            table_offset: machine.word(&bytes[24 + word_size..])?,
            sections_offset: machine.word(&bytes[24 + 2 * word_size..])?,
            table_count: machine.u16(&bytes[32 + 3 * word_size..])?,
        })
    }

    pub(crate) fn entry_size(&self) -> usize {
        8 + 6 * self.machine.word_size
    }

    /// Decodes every whole entry of `table`.
    pub(crate) fn entries(&self, table: &[u8]) -> Vec<ProgramHeader> {
        let (machine, size) = (self.machine, self.machine.word_size);
        let entry = |bytes: &[u8]| {
            let word = |index: usize| machine.word(&bytes[index * size..]);
            Some(ProgramHeader {
                kind: machine.u32(bytes)?,
                flags: machine.u32(&bytes[if size == 8 { 4 } else { 24 }..])?,
                offset: word(1)?,
                address: word(2)?,
                file_size: word(4)?,
                memory_size: word(5)?,
            })
        };
        table.chunks_exact(self.entry_size()).filter_map(entry).collect()
    }
}

/// The owner, the kind and the body of each note of a segment, up to the first that is not whole.
pub(crate) fn notes(machine: Machine, bytes: &[u8]) -> impl Iterator<Item = (&[u8], u32, &[u8])> {
    let order = Endianness::from_big_endian(machine.big_endian).unwrap_or_default();
    // The header of a note is the same for both word sizes.
    let notes = NoteIterator::<elf::FileHeader32<_>>::new(order, 4, bytes).into_iter().flatten();
    notes.map_while(Result::ok).map(move |note| (note.name(), note.n_type(order), note.desc()))
}

/// What the start of an executable or a library says about it.
#[derive(Clone, Debug)]
pub struct Image {
    pub segments: Vec<ProgramHeader>,
    pub build_id: Option<Vec<u8>>,
    pub thread_local_size: u64,
}

impl Image {
    /// How much of a file's start every core keeps.
    pub const HEAD: usize = 4096;

    pub fn parse(head: &[u8]) -> Option<Self> {
        let header = Header::parse(head)?;
        let part = |offset: u64, length: u64| {
            head.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(length).ok()?)
        };
        let table_size = u64::from(header.table_count) * header.entry_size() as u64;
        let entries = header.entries(part(header.table_offset, table_size)?);
        let build_id = (entries.iter().filter(|entry| entry.kind == elf::PT_NOTE))
            .filter_map(|entry| part(entry.offset, entry.file_size))
            .flat_map(|bytes| notes(header.machine, bytes))
            .find_map(|note| matches!(note, (b"GNU", elf::NT_GNU_BUILD_ID, _)).then(|| note.2.to_vec()));
        let storage = entries.iter().find(|entry| entry.kind == elf::PT_TLS);
        let thread_local_size = storage.map_or(0, |entry| entry.memory_size);
        let segments = entries.into_iter().filter(|entry| entry.kind == elf::PT_LOAD).collect();
        Some(Self { segments, build_id, thread_local_size })
    }

    /// By build id, or for files that have none by the place and size of every segment.
    pub(crate) fn same_build(&self, other: &Self) -> bool {
        self.build_id == other.build_id && (self.build_id.is_some() || self.segments == other.segments)
    }

    /// What to add to the file's own addresses when its first byte is mapped at `base`.
    pub fn bias(&self, base: u64) -> Option<u64> {
        let first = self.segments.first()?;
        Some(base.wrapping_sub(first.address.wrapping_sub(first.offset)))
    }
}

/// By the header of the thread's program.
pub(crate) fn machine_of(tid: u32) -> io::Result<Machine> {
    let header = Header::parse(&File::open(Proc::of(tid).executable())?.bytes_at(0, 64)?);
    let machine = header.ok_or_else(|| io::Error::other("its program is not an ELF file"))?.machine;
    Ok(Machine { page_size: rustix::param::page_size() as u64, ..machine })
}
