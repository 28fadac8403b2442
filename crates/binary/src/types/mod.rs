//! The types of a program's variables, from its DWARF.
//!
//! The file is mapped, and only an index of it is kept. A type is read when it is asked for.

mod index;
mod locals;
mod shapes;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use foldhash::HashMap;
use gimli::{AttributeValue, DwAt, DwarfSections, EndianSlice, RunTimeEndian, SectionId, UnitSectionOffset};
use heaptrace_os::elf::Module;
use heaptrace_os::own::available::room;
use memmap2::{Mmap, UncheckedAdvice};
use object::{CompressedData, CompressionFormat, Object, ObjectSection};

use self::index::Index;
pub use self::locals::{Frame, Local, Place};
pub use self::shapes::{Member, Record, Shape, Type, Variants};
use crate::contents::{decompressor, has_section};
use crate::debug_files::{self, DebugFile, Reach};

type Bytes = EndianSlice<'static, RunTimeEndian>;
type Dwarf = gimli::Dwarf<Bytes>;
type Entry = gimli::DebuggingInformationEntry<Bytes>;

/// An entry refers to its declaration, and that perhaps to another. Only damage goes on for long.
const MOST_REFERENCES: usize = 16;
const MOST_UNITS: usize = 32;

/// Where an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Die(u64);

impl Die {
    /// It is in the file that `dwz` made.
    const SHARED: u64 = 1 << 63;
}

pub struct Types {
    dwarf: Dwarf,
    files: Vec<&'static Mmap>,
    index: Index,
    units: RefCell<HashMap<Die, Rc<gimli::Unit<Bytes>>>>,
    reads: std::cell::Cell<u32>,
    pub pointer_size: u64,
}

/// An entry, with what is needed to read its attributes.
#[derive(Clone)]
struct Node<'a> {
    types: &'a Types,
    unit: Rc<gimli::Unit<Bytes>>,
    /// [`Die::SHARED`] or zero.
    file: u64,
    entry: Entry,
}

impl Types {
    /// `None` if the module has no debug information on this machine, or none that there is room and time for. What
    /// is mapped or unpacked for it stays until heaptrace exits, so open a module only once.
    pub fn open(module: &Module, deadline: Option<Instant>) -> Option<Self> {
        let own = || Some(DebugFile { file: module.file.try_clone().ok()?, path: module.path.clone() });
        let source =
            if has_section(&module.file, ".debug_info") { own() } else { debug_files::find(module) }?;
        let mut files = Vec::new();
        let (mut dwarf, elf) = load(&source.file, &mut files)?;
        if let Some((link, id)) = elf.gnu_debugaltlink().ok()? {
            let link = Path::new(OsStr::from_bytes(link));
            let shared = debug_files::dwz_file(module, &source, link, &hex::encode(id), Reach::Disk)?;
            dwarf.set_sup(load(&shared, &mut files)?.0);
        }
        let (index, units, reads, pointer_size) =
            (Index::default(), RefCell::default(), Default::default(), if elf.is_64() { 8 } else { 4 });
        let mut types = Self { dwarf, files, index, units, reads, pointer_size };
        types.index = Index::of(&types, deadline)?;
        types.release_pages();
        Some(types)
    }

    /// The pages of the files would otherwise count as heaptrace's own memory.
    fn release_pages(&self) {
        for file in &self.files {
            // SAFETY: the mapping is a read-only one of a file, so its pages come back with the same bytes.
            let _ = unsafe { file.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    /// The type of the global variable that starts at this address of the file.
    pub fn variable(&self, address: u64) -> Option<Die> {
        self.node(*self.index.variables.get(&address)?)?.type_of()
    }

    /// The offset, the name and the type of each thread-local variable.
    pub fn thread_locals(&self) -> Vec<(u64, String, Die)> {
        let variable = |(offset, die): &(u64, Die)| {
            let node = self.node(*die)?;
            Some((*offset, node.full_name()?, node.type_of()?))
        };
        self.index.thread_locals.iter().filter_map(variable).collect()
    }

    /// The type that a vtable of Rust's at this address is for.
    pub fn type_of_vtable(&self, address: u64) -> Option<Die> {
        self.node(self.variable(address)?)?.refers_to(gimli::DW_AT_containing_type)
    }

    /// Go's own descriptor of a type, if the linker has kept one: its address, or its offset among the descriptors.
    pub fn go_descriptor(&self, die: Die) -> Option<u64> {
        const RUNTIME_TYPE: DwAt = DwAt(0x2904);
        let aliased =
            |node: &Node| self.node(node.type_of().filter(|_| node.entry.tag() == gimli::DW_TAG_typedef)?);
        let mut nodes = std::iter::successors(self.node(die), aliased).take(MOST_REFERENCES);
        match nodes.find_map(|node| node.entry.attr_value(RUNTIME_TYPE))? {
            AttributeValue::Addr(address @ 1..) => Some(address),
            _ => None,
        }
    }

    /// The structure with this name, less its namespaces. `None` too if there are several that differ.
    pub fn named(&self, name: &str) -> Option<Die> {
        self.index.record(name.as_bytes())
    }

    /// The name of the function that has this address, with its generic arguments and without its namespaces.
    pub fn function_name(&self, address: u64) -> Option<String> {
        self.node(self.index.function(address)?)?.name()
    }

    fn dwarf_of(&self, file: u64) -> Option<&Dwarf> {
        if file == 0 { Some(&self.dwarf) } else { self.dwarf.sup() }
    }

    fn node(&self, die: Die) -> Option<Node<'_>> {
        const READS_BETWEEN_RELEASES: u32 = 256;
        self.reads.set(self.reads.get().wrapping_add(1));
        if self.reads.get().is_multiple_of(READS_BETWEEN_RELEASES) {
            self.release_pages();
        }
        let (file, start) = (die.0 & Die::SHARED, self.index.unit(die)?);
        let mut units = self.units.borrow_mut();
        if !units.contains_key(&start) {
            let dwarf = self.dwarf_of(file)?;
            let header = dwarf
                .debug_info
                .header_from_offset(gimli::DebugInfoOffset((start.0 - file) as usize))
                .ok()?;
            let unit = dwarf.unit(header).ok()?;
            if units.len() >= MOST_UNITS {
                units.clear();
            }
            units.insert(start, unit.into());
        }
        let unit = units.get(&start)?.clone();
        let entry = unit.entry(gimli::UnitOffset((die.0 - start.0) as usize)).ok()?;
        Some(Node { types: self, unit, file, entry })
    }
}

impl<'a> Node<'a> {
    fn die(&self) -> Die {
        die_at(&self.unit, self.file, self.entry.offset())
    }

    fn unit(&self) -> Option<gimli::UnitRef<'_, Bytes>> {
        Some(self.unit.unit_ref(self.types.dwarf_of(self.file)?))
    }

    fn number(&self, name: DwAt) -> Option<u64> {
        self.entry.attr_value(name)?.udata_value()
    }

    fn text(&self, value: AttributeValue<Bytes>) -> Option<String> {
        Some(self.unit()?.attr_string(value).ok()?.to_string_lossy().into_owned())
    }

    fn refers_to(&self, name: DwAt) -> Option<Die> {
        match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(offset) => Some(die_at(&self.unit, self.file, offset)),
            AttributeValue::DebugInfoRef(offset) => Some(Die(offset.0 as u64 | self.file)),
            AttributeValue::DebugInfoRefSup(offset) => Some(Die(offset.0 as u64 | Die::SHARED)),
            _ => None,
        }
    }

    /// An attribute of its own, or of the declaration that it completes. It comes with the entry that has it.
    fn inherited(&self, name: DwAt) -> Option<(Self, AttributeValue<Bytes>)> {
        let origin = |node: &Self| {
            let origin =
                node.refers_to(gimli::DW_AT_abstract_origin).or(node.refers_to(gimli::DW_AT_specification));
            self.types.node(origin?)
        };
        let mut node = self.clone();
        for _ in 0..MOST_REFERENCES {
            if let Some(value) = node.entry.attr_value(name) {
                return Some((node, value));
            }
            node = origin(&node)?;
        }
        None
    }

    fn name(&self) -> Option<String> {
        self.inherited(gimli::DW_AT_name).and_then(|(node, name)| node.text(name))
    }

    /// With its namespaces, where it has a mangled name.
    fn full_name(&self) -> Option<String> {
        let mangled = self.inherited(gimli::DW_AT_linkage_name).and_then(|(node, name)| node.text(name));
        mangled.map(|name| crate::symbols::demangle(&name).into_owned()).or_else(|| self.name())
    }

    fn type_of(&self) -> Option<Die> {
        self.inherited(gimli::DW_AT_type)?.0.refers_to(gimli::DW_AT_type)
    }

    fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        if let Ok(mut tree) = self.unit.entries_tree(Some(self.entry.offset()))
            && let Ok(mut all) = tree.root().map(|root| root.children())
        {
            while let Ok(Some(child)) = all.next() {
                children.push(Self { entry: child.entry().clone(), unit: self.unit.clone(), ..*self });
            }
        }
        children
    }
}

fn die_at(unit: &gimli::Unit<Bytes>, file: u64, offset: gimli::UnitOffset) -> Die {
    let UnitSectionOffset(start) = unit.header.offset();
    Die((start as u64).wrapping_add(offset.0 as u64) | file)
}

/// Adds what it maps to `files`.
fn load(file: &File, files: &mut Vec<&'static Mmap>) -> Option<(Dwarf, object::File<'static>)> {
    let elf = object::File::parse(map(file, files)?).ok()?;
    let endian = if elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big };
    let section = |id: SectionId| {
        let is_wanted =
            !matches!(id, SectionId::DebugMacro | SectionId::DebugMacinfo | SectionId::DebugAranges);
        let Some(section) = elf.section_by_name(id.name()).filter(|_| is_wanted) else { return Ok(&[][..]) };
        match section.compressed_data().map_err(drop)? {
            stored if stored.format == CompressionFormat::None => Ok(stored.data),
            packed => unpack(packed).and_then(|file| map(&file, files)).ok_or(()),
        }
    };
    let dwarf = DwarfSections::load(section).ok()?.borrow(|bytes| EndianSlice::new(bytes, endian));
    Some((dwarf, elf))
}

fn map(file: &File, files: &mut Vec<&'static Mmap>) -> Option<&'static [u8]> {
    // SAFETY: nothing writes to a program that runs, to its debug file, or to a temporary file that has no name.
    let map: &'static Mmap = Box::leak(unsafe { Mmap::map(file) }.ok()?.into());
    files.push(map);
    Some(map)
}

/// Into a file, whose pages the kernel can take back. That directory may be in memory, so there must be room.
fn unpack(section: CompressedData) -> Option<File> {
    let mut file = (section.uncompressed_size <= room() / 4).then(tempfile::tempfile)?.ok()?;
    std::io::copy(&mut decompressor(section).ok()?, &mut file).ok()?;
    Some(file)
}
