//! Writes small cores for tests.

use object::elf;

use super::{Core, Input, Search};
use crate::memory::{Cpu, Machine};

#[derive(Clone, Debug)]
pub struct Sample {
    pub machine: Machine,
    /// Writable memory, by address.
    pub segments: Vec<(u64, Vec<u8>)>,
    /// The stack pointer of each thread.
    pub threads: Vec<u64>,
    /// Start, end, offset and path.
    pub files: Vec<(u64, u64, u64, String)>,
    /// Bytes put before each segment, which `gcore` does not align.
    pub padding: usize,
}

impl Sample {
    pub fn new(word_size: usize, big_endian: bool) -> Self {
        let cpu = if word_size == 8 { Cpu::Aarch64 } else { Cpu::Arm };
        let machine = Machine { cpu, word_size, big_endian, page_size: 4096 };
        Self { machine, segments: Vec::new(), threads: Vec::new(), files: Vec::new(), padding: 3 }
    }

    fn number(&self, value: u64, size: usize) -> Vec<u8> {
        match self.machine.big_endian {
            true => value.to_be_bytes()[8 - size..].to_vec(),
            false => value.to_le_bytes()[..size].to_vec(),
        }
    }

    pub fn words(&self, words: &[u64]) -> Vec<u8> {
        words.iter().flat_map(|word| self.number(*word, self.machine.word_size)).collect()
    }

    fn note(&self, kind: u32, mut body: Vec<u8>) -> Vec<u8> {
        let head = [5, body.len() as u64, kind.into()].map(|field| self.number(field, 4)).concat();
        body.resize(body.len().next_multiple_of(4), 0);
        [head, b"CORE\0\0\0\0".to_vec(), body].concat()
    }

    fn notes(&self) -> Vec<u8> {
        let wide = self.machine.word_size == 8;
        let mut notes = Vec::new();
        for (index, stack_pointer) in self.threads.iter().enumerate() {
            let (size, tid_at, sp_at) = if wide { (392, 32, 112 + 31 * 8) } else { (148, 24, 72 + 13 * 4) };
            let mut status = vec![0; size];
            status[tid_at..][..4].copy_from_slice(&self.number(100 + index as u64, 4));
            status[sp_at..][..self.machine.word_size].copy_from_slice(&self.words(&[*stack_pointer]));
            notes.extend(self.note(elf::NT_PRSTATUS, status));
        }
        let mut list = self.words(&[self.files.len() as u64, 1]);
        list.extend(self.files.iter().flat_map(|file| self.words(&[file.0, file.1, file.2])));
        list.extend(self.files.iter().flat_map(|file| file.3.bytes().chain([0])));
        notes.extend(self.note(elf::NT_FILE, list));
        notes
    }

    fn program_header(&self, kind: u32, offset: usize, address: u64, size: usize) -> Vec<u8> {
        let (kind, flags) = (self.number(kind.into(), 4), self.number(6, 4));
        let place = self.words(&[offset as u64, address, 0, size as u64, size as u64]);
        match self.machine.word_size {
            8 => [kind, flags, place, self.words(&[1])].concat(),
            _ => [kind, place, flags, self.words(&[1])].concat(),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let Machine { word_size, big_endian, .. } = self.machine;
        let (header_size, entry_size, cpu) =
            if word_size == 8 { (64, 56, elf::EM_AARCH64) } else { (52, 32, elf::EM_ARM) };
        let count = self.segments.len() + 1;
        let mut file =
            [&elf::ELFMAG[..], &[word_size as u8 / 4, 1 + u8::from(big_endian), 1], &[0; 9]].concat();
        file.extend([self.number(4, 2), self.number(cpu.into(), 2), self.number(1, 4)].concat());
        file.extend([self.words(&[0, header_size as u64, 0]), vec![0; 4]].concat());
        file.extend([header_size, entry_size, count, 0, 0, 0].iter().flat_map(|n| self.number(*n as u64, 2)));
        let start = header_size + count * entry_size;
        let mut body = self.notes();
        file.extend(self.program_header(elf::PT_NOTE, start, 0, body.len()));
        for (address, bytes) in &self.segments {
            body.extend(std::iter::repeat_n(0xee, self.padding));
            file.extend(self.program_header(elf::PT_LOAD, start + body.len(), *address, bytes.len()));
            body.extend(bytes);
        }
        [file, body].concat()
    }

    pub fn core(&self) -> Core {
        Core::new(input(&self.bytes()), Search::default()).unwrap()
    }
}

pub fn input(bytes: &[u8]) -> Input {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Input::open_raw(file.path(), None).unwrap()
}
