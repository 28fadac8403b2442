//! One pass over the DWARF, for what is later looked up by address or by name.

use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Instant;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use gimli::{AttributeValue, Operation, UnitRef};

use super::{Bytes, Die, Entry, Types, die_at};

/// The namespaces whose types are means of holding things. Their fields say nothing of the program.
const LIBRARIES: &str = "std __gnu_cxx absl core alloc hashbrown tokio futures_util parking_lot lock_api once_cell \
                         lazy_static dashmap indexmap crossbeam_utils arc_swap";
/// The pages of the file are let go after so many bytes of entries.
const BYTES_BETWEEN_RELEASES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Index {
    /// In order, like the next two.
    units: Vec<Die>,
    functions: Vec<(u64, Die)>,
    libraries: Vec<Range<Die>>,
    pub variables: HashMap<u64, Die>,
    pub thread_locals: Vec<(u64, Die)>,
    /// By the hash of its name, each structure with its size. `None` where several differ.
    records: HashMap<u64, Option<(Die, u32)>>,
    /// The declarations within a class. Their names, such as `Impl`, say too little to find their definitions by.
    pub nested: HashSet<Die>,
    /// The state of each of Rust's `async` functions and blocks, with the function's name.
    pub futures: HashMap<Die, String>,
}

impl Index {
    /// `None` if the time runs out. A damaged unit is left out from the damage on.
    pub fn of(types: &Types, deadline: Option<Instant>) -> Option<Self> {
        let mut index = Self::default();
        let mut unreleased = 0;
        for (file, dwarf) in
            [0, Die::SHARED].into_iter().filter_map(|file| Some((file, types.dwarf_of(file)?)))
        {
            let mut headers = dwarf.units();
            while let Ok(Some(header)) = headers.next() {
                let Ok(unit) = dwarf.unit(header) else { continue };
                index.units.push(die_at(&unit, file, gimli::UnitOffset(0)));
                let _ = index.add_unit(unit.unit_ref(dwarf), file, |bytes| {
                    unreleased += bytes;
                    if unreleased > BYTES_BETWEEN_RELEASES {
                        types.release_pages();
                        unreleased = 0;
                    }
                });
                deadline.is_none_or(|end| Instant::now() < end).then_some(())?;
            }
        }
        index.functions.sort_unstable();
        Some(index)
    }

    fn add_unit(
        &mut self,
        unit: UnitRef<Bytes>,
        file: u64,
        mut advance: impl FnMut(usize),
    ) -> gimli::Result<()> {
        let (mut entries, mut namespaces) = (unit.entries_raw(None)?, Vec::<(isize, Bytes)>::new());
        let mut library = None;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let die = die_at(&unit, file, offset);
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            entries.skip_attributes(abbreviation.attributes())?;
            advance(entries.next_offset().0 - offset.0);
            namespaces.truncate(namespaces.partition_point(|(outer, _)| *outer < depth));
            self.libraries.extend(library.take_if(|_| depth <= 1).map(|start| start..die));
            let has = |name| abbreviation.attributes().iter().any(|it| it.name() == name);
            let name = |entry: &Entry| unit.attr_string(entry.attr_value(gimli::DW_AT_name)?).ok();
            match abbreviation.tag() {
                gimli::DW_TAG_namespace => {
                    let Some(name) = name(&unit.entry(offset)?) else { continue };
                    if depth == 1 && LIBRARIES.split_whitespace().any(|it| it.as_bytes() == name.slice()) {
                        library = Some(die);
                    }
                    namespaces.push((depth, name));
                }
                gimli::DW_TAG_variable if has(gimli::DW_AT_location) => {
                    self.add_variable(unit, &unit.entry(offset)?, die)
                }
                gimli::DW_TAG_subprogram if has(gimli::DW_AT_low_pc) || has(gimli::DW_AT_ranges) => {
                    let mut ranges = unit.die_ranges(&unit.entry(offset)?)?;
                    while let Some(range) = ranges.next()? {
                        self.functions.extend((range.begin > 0).then_some((range.begin, die)));
                    }
                }
                gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type
                    if !has(gimli::DW_AT_byte_size)
                        && depth > 1 + namespaces.len() as isize
                        && library.is_none() =>
                {
                    self.nested.insert(die);
                }
                gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type if has(gimli::DW_AT_byte_size) => {
                    let entry = unit.entry(offset)?;
                    let size = entry.attr_value(gimli::DW_AT_byte_size).and_then(|size| size.udata_value());
                    let Some((name, size)) = name(&entry).zip(size) else { continue };
                    let known = self.records.entry(hash(name.slice())).or_insert(Some((die, size as u32)));
                    known.take_if(|(_, other)| *other != size as u32);
                    if name.starts_with(b"{async_") {
                        let named = namespaces
                            .iter()
                            .map(|(_, it)| it.to_string_lossy())
                            .filter(|it| !it.starts_with('{'));
                        self.futures.insert(die, Vec::from_iter(named).join("::"));
                    }
                }
                _ => {}
            }
        }
        self.libraries.extend(library.map(|start| start..die_at(&unit, file, entries.next_offset())));
        Ok(())
    }

    fn add_variable(&mut self, unit: UnitRef<Bytes>, entry: &Entry, die: Die) {
        let Some(AttributeValue::Exprloc(location)) = entry.attr_value(gimli::DW_AT_location) else { return };
        let mut operations = location.operations(unit.encoding());
        match [(); 2].map(|()| operations.next().ok().flatten()) {
            [Some(Operation::Address { address }), None] => _ = self.variables.insert(address, die),
            [Some(Operation::AddressIndex { index }), None] => {
                self.variables.extend(unit.address(index).map(|at| (at, die)))
            }
            [Some(Operation::UnsignedConstant { value }), Some(Operation::TLS)] => {
                self.thread_locals.push((value, die))
            }
            _ => {}
        }
    }

    /// The start of the unit that has the entry.
    pub fn unit(&self, die: Die) -> Option<Die> {
        self.units.get(self.units.partition_point(|start| *start <= die).checked_sub(1)?).copied()
    }

    /// The last function that starts at or before the address.
    pub fn function(&self, address: u64) -> Option<Die> {
        Some(self.functions[self.functions.partition_point(|(start, _)| *start <= address).checked_sub(1)?].1)
    }

    pub fn record(&self, name: &[u8]) -> Option<Die> {
        self.records.get(&hash(name))?.map(|(die, _)| die)
    }

    pub fn is_in_library(&self, die: Die) -> bool {
        self.libraries
            .get(self.libraries.partition_point(|it| it.end <= die))
            .is_some_and(|it| it.start <= die)
    }
}

fn hash(name: &[u8]) -> u64 {
    FixedState::default().hash_one(name)
}
