//! Holds the debug sections of files for as long as lookups refer to them.

use std::borrow::Cow;
use std::fs::File;

use anyhow::{Result, ensure};
use gimli::{EndianSlice, RunTimeEndian, SectionId};
use heaptrace_os::files::ReadAt;
use heaptrace_os::own::available::room;
use memmap2::Mmap;
use object::{CompressionFormat, Object, ObjectSection};
use typed_arena::Arena;

use crate::contents::{LARGEST, decompressed};

pub const NO_ROOM: &str = "too little memory is left under heaptrace's limit to read it";

pub type Bytes<'a> = EndianSlice<'a, RunTimeEndian>;
pub type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;

#[derive(Default)]
pub struct Store {
    mapped: Arena<Mmap>,
    copied: Arena<Vec<u8>>,
}

impl Store {
    /// Only the pages that a lookup touches are read.
    pub fn map(&self, file: &File) -> Result<Sections<'_>> {
        // SAFETY: the bytes are only parsed, with every bound checked. The caller discards the result if the file
        // has changed meanwhile.
        self.sections(self.mapped.alloc(unsafe { Mmap::map(file) }?))
    }

    /// For a small file, which a compiler may be about to write again.
    pub fn copy(&self, file: &File) -> Result<Sections<'_>> {
        let length = file.metadata()?.len();
        ensure!(length <= LARGEST.min(room() / 2), NO_ROOM);
        self.sections(self.copied.alloc(file.bytes_at(0, length as usize)?))
    }

    fn sections<'a>(&'a self, contents: &'a [u8]) -> Result<Sections<'a>> {
        let elf = object::File::parse(contents)?;
        ensure!(bytes_to_open(&elf) <= room() / 2, NO_ROOM);
        Ok(Sections { elf, store: self })
    }
}

/// Compressed sections are unpacked whole. The indexes of others take a fraction of their size.
fn bytes_to_open(elf: &object::File) -> u64 {
    let is_debug = |name: &str| name.starts_with(".debug_") || name.starts_with(".zdebug_");
    let sections = elf.sections().filter(|section| section.name().is_ok_and(is_debug));
    let ranges = sections.filter_map(|section| section.compressed_file_range().ok());
    ranges
        .map(|range| range.uncompressed_size / if range.format == CompressionFormat::None { 8 } else { 1 })
        .fold(0, u64::saturating_add)
}

pub struct Sections<'a> {
    pub elf: object::File<'a>,
    store: &'a Store,
}

impl<'a> Sections<'a> {
    pub fn dwarf(&self) -> Result<Dwarf<'a>> {
        Dwarf::load(|id| self.get(id, Some(id.name())))
    }

    /// Of a `.dwo` file.
    pub fn split_dwarf(&self) -> Result<Dwarf<'a>> {
        Dwarf::load(|id| self.get(id, id.dwo_name()))
    }

    /// Of a `.dwp` file.
    pub fn package(&self) -> Result<gimli::DwarfPackage<Bytes<'a>>> {
        let empty = self.bytes(&[]);
        gimli::DwarfPackage::load(|id| self.get(id, id.dwo_name()), empty)
    }

    fn get(&self, id: SectionId, name: Option<&str>) -> Result<Bytes<'a>> {
        use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
        // A package's index points into all of its sections.
        let is_wanted = |name: &&str| {
            name.ends_with(".dwo")
                || !matches!(
                    id,
                    DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
                )
        };
        let old_style = |name: &str| self.elf.section_by_name(&name.replacen('.', ".z", 1));
        let find = |name| self.elf.section_by_name(name).or_else(|| old_style(name));
        let Some(section) = name.filter(is_wanted).and_then(find) else { return Ok(self.bytes(&[])) };
        Ok(self.bytes(match decompressed(section.compressed_data()?)? {
            Cow::Borrowed(contents) => contents,
            Cow::Owned(contents) => self.store.copied.alloc(contents),
        }))
    }

    fn bytes(&self, contents: &'a [u8]) -> Bytes<'a> {
        let endian = if self.elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big };
        Bytes::new(contents, endian)
    }
}
