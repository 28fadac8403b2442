//! Finds Go's table in a file, by the record of the module that points to it.

use std::collections::HashMap;
use std::ops::Range;

use heaptrace_os::elf::Module;
use object::{Object, ObjectSection, ReadCache, RelocationTarget, SectionKind};

use crate::contents::bytes_at;

const OLDER: [u8; 6] = [0xf0, 0xff, 0xff, 0xff, 0, 0];
const NEWER: [u8; 6] = [0xf1, 0xff, 0xff, 0xff, 0, 0];

/// The indices of words in `runtime.moduledata`.
const NAMES: u64 = 1;
const FUNCTIONS: u64 = 13;
const TEXT: u64 = 22;
const DATA: u64 = 24;

/// Where the parts of a Go program are, as the file's symbols count addresses.
#[derive(Clone)]
pub struct Sections {
    /// The variables that have pointers, and those that have none. Each pair has the initialized ones first.
    pub pointers: [Range<u64>; 2],
    pub plain: [Range<u64>; 2],
    pub types: Range<u64>,
}

pub struct Found {
    pub table: Range<u64>,
    pub sections: Sections,
    pub is_newer: bool,
    /// The addresses from which code and the trees of inlined calls are counted.
    pub text: u64,
    pub trees: u64,
}

pub fn find(module: &Module) -> Option<Found> {
    let cache = ReadCache::new(&module.file);
    let elf = object::File::parse(&cache).ok().filter(|elf| elf.is_64() && elf.is_little_endian())?;
    elf.section_by_name(".go.buildinfo")?;
    // In a file that can be loaded anywhere, a pointer may be in its relocation alone.
    let relocated: HashMap<u64, u64> = (elf.dynamic_relocations().into_iter().flatten())
        .filter(|(_, relocation)| relocation.target() == RelocationTarget::Absolute)
        .map(|(address, relocation)| (address, relocation.addend() as u64))
        .collect();
    let read = |address, size| bytes_at(module, address, size);
    let names = [".go.module", ".noptrdata", ".data"];
    let sections =
        names.iter().filter_map(|name| elf.section_by_name(name)).filter(|it| it.kind() == SectionKind::Data);
    sections.into_iter().find_map(|section| {
        let bytes = read(section.address(), section.size())?;
        let words = bytes.as_chunks::<8>().0;
        let word = |index: u64| match relocated.get(&section.address().wrapping_add(8 * index)) {
            Some(pointer) => Some(*pointer),
            None => words.get(index as usize).copied().map(u64::from_le_bytes),
        };
        (0..words.len() as u64).find_map(|record| {
            // The names follow the table's header at once.
            let start = word(record)?;
            word(record + NAMES)?.checked_sub(start).filter(|distance| (72..=128).contains(distance))?;
            let magic = read(start, OLDER.len() as u64).filter(|magic| *magic == OLDER || *magic == NEWER)?;
            let end = word(record + FUNCTIONS)?.checked_add(word(record + FUNCTIONS + 1)?)?;
            let is_newer = magic == NEWER;
            let trees = word(record + if is_newer { 40 } else { 38 })?;
            let range = |at| Some(word(record + at)?..word(record + at + 1)?);
            let sections = Sections {
                pointers: [range(DATA + 2)?, range(DATA + 4)?],
                plain: [range(DATA)?, range(DATA + 6)?],
                types: range(if is_newer { 37 } else { 35 })?,
            };
            Some(Found { table: start..end, sections, is_newer, text: word(record + TEXT)?, trees })
        })
    })
}
