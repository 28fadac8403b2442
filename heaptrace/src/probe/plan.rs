//! Plans the probes of an allocator's functions.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use heaptrace_common::probe::{Cookie, Role};
use object::{
    Architecture, Object, ObjectSymbol, ObjectSymbolTable, ReadCache, Relocation, RelocationTarget,
};

use super::Probe;
use super::allocator::Allocator;
use super::placement::{self, Place, Text};
use crate::symbols::demangle;
use crate::target::module::Module;
use crate::unwind::Table;

impl Allocator {
    pub(super) fn place(&mut self, code: &Code, name: &str, mut function: Range<u64>, cookie: Cookie) {
        if function.is_empty() {
            function = code
                .function_at(function.start)
                .filter(|known| known.start == function.start)
                .unwrap_or(function);
        }
        let name = demangle(name);
        let mut places = vec![placement::entry(code, function.clone(), cookie)];
        if cookie.is(Role::AllocUntilExit) {
            // A pool's own function may change the size on the way, and the first is the one asked for.
            if self.pool_functions.is_empty() && placement::only_forwards(code, function.clone()) {
                return;
            }
            let Some(exits) = placement::exits(code, function.clone()) else {
                let path = code.module.path.display();
                return self.blind_spots.push(format!(
                    "The code of {name} in {path} could not be decoded, so it is not traced."
                ));
            };
            places.extend(exits);
        }
        let probes =
            if cookie.block().index().is_some() { &mut self.releasing } else { &mut self.allocating };
        for Place { address, emulated, reason, cookie } in places {
            let Some(offset) =
                code.module.offset_of(address).filter(|at| probes.iter().all(|probe| probe.offset != *at))
            else {
                continue;
            };
            let distance = address.wrapping_sub(function.start) as i64;
            let how = if emulated { "emulated" } else { "single-stepped" };
            probes.push(Probe {
                offset,
                cookie: if emulated { cookie } else { cookie.with(Cookie::STEPPED) },
                description: format!("{name}{distance:+} in {}: {how}; {reason}", code.module.path.display()),
            });
        }
    }
}

pub(super) struct Code<'a, 'table> {
    module: &'a Module,
    table: &'a dyn Fn() -> &'table Table,
    probed: Vec<u64>,
    slots: OnceCell<HashMap<u64, u64>>,
}

impl<'a, 'table> Code<'a, 'table> {
    /// `probed` holds the start of every function that will be traced.
    pub fn new(module: &'a Module, table: &'a dyn Fn() -> &'table Table, probed: Vec<u64>) -> Self {
        Self { module, table, probed, slots: OnceCell::new() }
    }
}

/// The slots of the offset table whose symbols the file itself defines, with their addresses.
fn read_slots(file: &File) -> Option<HashMap<u64, u64>> {
    let cache = ReadCache::new(file);
    let elf = object::File::parse(&cache).ok()?;
    let symbols = elf.dynamic_symbol_table()?;
    let defined = |(slot, relocation): (u64, Relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        Some((slot, symbols.symbol_by_index(index).ok().filter(|symbol| symbol.is_definition())?.address()))
    };
    Some(elf.dynamic_relocations()?.filter_map(defined).collect())
}

impl Text for Code<'_, '_> {
    fn architecture(&self) -> Architecture {
        self.module.architecture
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        (self.table)().function_at(address)
    }

    fn linked_at(&self, slot: u64) -> Option<u64> {
        self.slots.get_or_init(|| read_slots(&self.module.file).unwrap_or_default()).get(&slot).copied()
    }

    fn is_probed(&self, address: u64) -> bool {
        self.probed.contains(&address)
    }

    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.module.file.read_exact_at(&mut bytes, self.module.offset_of(range.start)?).ok().map(|()| bytes)
    }
}
