//! The one walk over an ELF file's symbol tables.

use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{Endianness, FileKind, ReadCache, ReadRef, elf};

use crate::contents::reader;

/// `ReadCache` gives up on a string after 4 KiB, and the names of C++ templates run longer.
const MAX_NAME: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// `.dynsym`: what the file exports.
    Dynamic,
    /// `.symtab`, which stripping removes.
    Full,
}

/// How many names the caller will ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamesWanted {
    /// Each is read by itself, which takes little memory.
    Few,
    /// They are read all at once, which takes little time.
    Most,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Function,
    /// An indirect function: its code picks the implementation at load time.
    Resolver,
    Data,
    Other,
}

/// A symbol that the file defines.
pub struct Entry<'a> {
    /// As a pointer to it would be. On 32-bit arm the lowest bit says that a function is Thumb code.
    pub value: u64,
    /// Of its first byte.
    pub address: u64,
    pub size: u64,
    pub kind: Kind,
    pub is_local: bool,
    name: &'a dyn Fn() -> Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    pub fn is_code(&self) -> bool {
        matches!(self.kind, Kind::Function | Kind::Resolver)
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    pub fn name_bytes(&self) -> Option<&'a [u8]> {
        (self.name)()
    }

    pub fn name(&self) -> Option<&'a str> {
        str::from_utf8(self.name_bytes()?).ok()
    }
}

/// Calls `visit` with each symbol that a table defines. Tells whether the file has that table, readable and not empty.
pub fn walk(file: &File, table: Table, names: NamesWanted, mut visit: impl FnMut(Entry)) -> bool {
    let walked = reader(file).and_then(|cache| match FileKind::parse(&cache).ok()? {
        FileKind::Elf32 => walk_class::<elf::FileHeader32<Endianness>>(&cache, table, names, &mut visit),
        FileKind::Elf64 => walk_class::<elf::FileHeader64<Endianness>>(&cache, table, names, &mut visit),
        _ => None,
    });
    walked.is_some()
}

fn walk_class<Header: FileHeader>(
    cache: &ReadCache<File>,
    table: Table,
    names: NamesWanted,
    visit: &mut dyn FnMut(Entry),
) -> Option<()> {
    let header = Header::parse(cache).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, cache).ok()?;
    let kind = if table == Table::Full { elf::SHT_SYMTAB } else { elf::SHT_DYNSYM };
    // The first entry is always null.
    let symbols = sections.symbols(endian, cache, kind).ok().filter(|symbols| symbols.len() > 1)?;
    let (start, size) = sections.section(symbols.string_section()).ok()?.file_range(endian)?;
    let all_names = LazyCell::new(|| cache.read_bytes_at(start, size).ok());
    let name_at = |offset: u64| {
        let left = size.checked_sub(offset)?;
        let bytes = match names {
            NamesWanted::Most => (*all_names)?.get(offset as usize..)?,
            NamesWanted::Few => {
                let at = start.checked_add(offset)?;
                match cache.read_bytes_at_until(at..at.checked_add(left)?, 0) {
                    Ok(name) => return Some(name),
                    Err(()) => cache.read_bytes_at(at, left.min(MAX_NAME)).ok()?,
                }
            }
        };
        memchr::memchr(0, bytes).map(|length| &bytes[..length])
    };
    let is_arm = header.e_machine(endian) == elf::EM_ARM;
    for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(endian)) {
        let kind = match symbol.st_type() {
            elf::STT_FUNC => Kind::Function,
            elf::STT_GNU_IFUNC => Kind::Resolver,
            elf::STT_OBJECT | elf::STT_COMMON => Kind::Data,
            _ => Kind::Other,
        };
        let value: u64 = symbol.st_value(endian).into();
        let address =
            if is_arm && matches!(kind, Kind::Function | Kind::Resolver) { value & !1 } else { value };
        let (size, is_local) = (symbol.st_size(endian).into(), symbol.st_bind() == elf::STB_LOCAL);
        visit(Entry {
            value,
            address,
            size,
            kind,
            is_local,
            name: &|| name_at(symbol.st_name(endian).into()),
        });
    }
    Some(())
}
