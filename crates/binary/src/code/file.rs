//! The code of an ELF file, and what the loader would link it to.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use heaptrace_os::elf::Module;
use object::read::elf::{ElfFile64, Rela, SectionHeader};
use object::{
    Architecture, Endianness, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, elf,
};

use super::{Instruction, Linked, Text};
use crate::unwind::Table;

pub struct Code<'a, 'table> {
    pub module: &'a Module,
    table: &'a dyn Fn() -> &'table Table,
    probed: Vec<u64>,
    linkage: OnceCell<Linkage>,
}

impl<'a, 'table> Code<'a, 'table> {
    /// `probed` holds the start of every function that will be traced.
    pub fn new(module: &'a Module, table: &'a dyn Fn() -> &'table Table, probed: Vec<u64>) -> Self {
        Self { module, table, probed, linkage: OnceCell::new() }
    }

    /// A symbol may have no size.
    pub fn extent(&self, symbol: Range<u64>) -> Range<u64> {
        let known = symbol.is_empty().then(|| self.function_at(symbol.start)).flatten();
        known.filter(|known| known.start == symbol.start).unwrap_or(symbol)
    }

    /// Only a slot of the offset table: the program may change any other pointer to a function.
    pub fn slot(&self, address: u64) -> Option<&Slot> {
        self.linkage().slots.get(&address).filter(|slot| slot.is_in_offset_table)
    }

    /// The instruction at `address`.
    pub fn instruction(&self, address: u64) -> Option<Instruction> {
        let mut bytes = [0; 16];
        let read = self.module.file.read_at(&mut bytes, self.module.offset_of(address)?).ok()?;
        super::decode_on(self, &bytes[..read], address).next()?
    }

    fn linkage(&self) -> &Linkage {
        self.linkage.get_or_init(|| Linkage::read(&self.module.file).unwrap_or_default())
    }
}

/// A word that the loader writes.
#[derive(Default)]
pub struct Slot {
    /// Empty if it has no symbol.
    pub name: String,
    /// If the file defines it.
    pub address: Option<u64>,
    /// The loader picks the function by the processor.
    is_indirect: bool,
    is_in_offset_table: bool,
}

#[derive(Default)]
struct Linkage {
    slots: HashMap<u64, Slot>,
    has_restartable_sequences: bool,
}

impl Linkage {
    fn read(file: &File) -> Option<Self> {
        let cache = ReadCache::new(file);
        let elf = ElfFile64::<Endianness, _>::parse(&cache).ok()?;
        let endian = elf.endian();
        let symbols = elf.dynamic_symbol_table();
        let tables: Vec<_> =
            [".got", ".got.plt"].iter().filter_map(|name| elf.section_by_name(name)).collect();
        let slot = |relocation: &elf::Rela64<Endianness>| {
            let (at, kind) = (relocation.r_offset(endian), relocation.r_type(endian, false));
            let mut slot = Slot {
                is_indirect: matches!(kind, elf::R_X86_64_IRELATIVE | elf::R_AARCH64_IRELATIVE),
                is_in_offset_table: tables
                    .iter()
                    .any(|table| at.wrapping_sub(table.address()) < table.size()),
                ..Slot::default()
            };
            match relocation.symbol(endian, false) {
                Some(index) => {
                    let symbol = symbols.as_ref()?.symbol_by_index(index).ok()?;
                    (slot.name, slot.address) =
                        (symbol.name().ok()?.into(), symbol.is_definition().then(|| symbol.address()));
                }
                None if slot.is_in_offset_table => slot.address = Some(relocation.r_addend(endian) as u64),
                None if slot.is_indirect => {}
                None => return None,
            }
            Some((at, slot))
        };
        let sections = elf.elf_section_table().iter();
        let loaded = sections.filter(|section| section.sh_flags(endian) & u64::from(elf::SHF_ALLOC) != 0);
        let relocations =
            loaded.filter_map(|section| section.rela(endian, &cache).ok()?).flat_map(|(all, _)| all);
        Some(Self {
            slots: relocations.filter_map(slot).collect(),
            has_restartable_sequences: elf.section_by_name("__rseq_cs").is_some(),
        })
    }
}

impl Text for Code<'_, '_> {
    fn architecture(&self) -> Architecture {
        self.module.architecture
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        (self.table)().function_at(address)
    }

    fn linked_at(&self, slot: u64) -> Option<Linked> {
        let Slot { name, address, is_indirect, .. } = self.linkage().slots.get(&slot)?;
        match address {
            // Of the functions that the loader picks, only the copiers return a block.
            _ if *is_indirect => Some(Linked::Copier),
            Some(address) => (!name.is_empty()).then_some(Linked::Function(*address)),
            None => ["memset", "memcpy", "memmove"].contains(&&**name).then_some(Linked::Copier),
        }
    }

    fn has_restartable_sequences(&self) -> bool {
        self.linkage().has_restartable_sequences
    }

    fn is_probed(&self, address: u64) -> bool {
        self.probed.contains(&address)
    }

    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.module.file.read_exact_at(&mut bytes, self.module.offset_of(range.start)?).ok().map(|()| bytes)
    }
}
