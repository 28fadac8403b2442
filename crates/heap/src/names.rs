//! Names for addresses in the executable and its libraries: from symbol tables, and from the
//! run-time type information of the Itanium C++ ABI, which stripping leaves in place.

use std::ops::Range;

use heaptrace_binary::debug_files;
use heaptrace_binary::symbols::demangle;
use heaptrace_binary::symbols::elf::{Entry, Kind, NamesWanted, Table, walk};
use heaptrace_os::elf::Module;
use heaptrace_os::elf::headers::Image;
use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;
use object::elf;

/// An executable or a library, as it is loaded.
pub(crate) struct Loaded<'a> {
    /// With its `.bss`.
    pub range: Range<u64>,
    mapping: &'a Mapping,
    /// What to add to its file's addresses.
    pub bias: u64,
    image: Image,
}

/// The symbol that covers an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Symbol {
    pub name: String,
    pub start: u64,
}

/// What the words around an address say about it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Vtable {
    No,
    /// It is shaped like one, but the class's name was not compiled in, or cannot be read.
    Nameless,
    Of(String),
}

pub struct Names<'a> {
    memory: &'a dyn Memory,
    /// In address order, without overlap.
    pub(crate) modules: Vec<Loaded<'a>>,
}

impl<'a> Names<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        let mut modules: Vec<Loaded> = Vec::new();
        for mapping in memory.mappings() {
            let may_start_one = mapping.offset == 0 && mapping.readable && !mapping.shared;
            let is_data = mapping.path.starts_with("/dev") || (mapping.inode == 0 && mapping.writable);
            let repeats =
                |last: &Loaded| last.mapping.inode == mapping.inode && last.range.contains(&mapping.start);
            if !may_start_one || is_data || modules.last().is_some_and(repeats) {
                continue;
            }
            if let Some(loaded) = Loaded::at(memory, mapping) {
                if let Some(last) = modules.last_mut() {
                    last.range.end = last.range.end.min(mapping.start);
                }
                modules.push(loaded);
            }
        }
        Self { memory, modules }
    }

    /// What each word points at, as in `vtable for Session` or `main_arena+96`.
    pub fn describe(&self, words: &[u64]) -> Vec<Option<String>> {
        let describe = |(&word, symbol): (&u64, Option<Symbol>)| match symbol {
            Some(Symbol { name, start }) if start == word || name.starts_with("vtable for ") => Some(name),
            Some(Symbol { name, start }) => Some(format!("{name}+{}", word - start)),
            None => match self.vtable(word) {
                Vtable::Of(class) => Some(format!("vtable for {class}")),
                _ => self.place(word),
            },
        };
        words.iter().zip(self.symbols(words)).map(describe).collect()
    }

    /// About how much thread-local storage each thread has, with room for alignment.
    pub(crate) fn thread_local_size(&self) -> u64 {
        let sizes = self.modules.iter().map(|module| module.image.thread_local_size).filter(|size| *size > 0);
        sizes.map(|size| size.min(1 << 30).next_multiple_of(64)).sum()
    }

    #[inline]
    pub(crate) fn module_at(&self, address: u64) -> Option<&Loaded<'a>> {
        let module = self.modules.get(self.modules.partition_point(|module| module.range.end <= address));
        module.filter(|module| module.range.start <= address)
    }

    /// As in `libfoo.so+0x1f30`, with the address that the file's own symbols would have.
    pub(crate) fn place(&self, address: u64) -> Option<String> {
        let module = self.module_at(address)?;
        let name = module.mapping.path.file_name()?.to_string_lossy();
        Some(format!("{name}+{:#x}", address.wrapping_sub(module.bias)))
    }

    /// An object's vtable pointer has the distance to the object's top and the address of a
    /// `type_info` before it, and virtual functions from it on.
    pub(crate) fn vtable(&self, pointer: u64) -> Vtable {
        self.read_vtable(pointer).unwrap_or(Vtable::No)
    }

    fn read_vtable(&self, pointer: u64) -> Option<Vtable> {
        let (memory, machine) = (self.memory, self.memory.machine());
        let word = machine.word_size as u64;
        self.module_at(pointer).filter(|_| pointer.is_multiple_of(word))?;
        let head = memory.bytes(pointer.checked_sub(2 * word)?, 3 * machine.word_size)?;
        let mut head = machine.words(&head);
        let (to_top, type_info, function) = (head.next()?, head.next()?, head.next()?);
        if to_top != 0 {
            return None;
        }
        if type_info == 0 {
            return self.module_at(function)?.is_code(function).then_some(Vtable::Nameless);
        }
        // A `type_info` is itself an object with a vtable, followed by the address of its name.
        self.module_at(type_info)?;
        let (own_vtable, name) = (memory.word(type_info)?, memory.word(type_info.checked_add(word)?)?);
        self.module_at(name).filter(|_| own_vtable != 0)?;
        let Some(mangled) = self.string(name) else {
            let to_top = memory.word(own_vtable.checked_sub(2 * word)?);
            let is_vtable = to_top.map_or(memory.mapping_at(own_vtable).is_some(), |distance| distance == 0);
            return is_vtable.then_some(Vtable::Nameless);
        };
        // GCC puts a star before the names of classes that are local to one source file.
        let mangled = str::from_utf8(&mangled).ok()?.trim_start_matches('*');
        let is_class = mangled.starts_with(|c: char| c.is_ascii_digit() || "NSZ".contains(c));
        let symbol = is_class.then(|| format!("_ZTV{mangled}"))?;
        Some(
            demangle(&symbol)
                .strip_prefix("vtable for ")
                .map_or(Vtable::Nameless, |class| Vtable::Of(class.into())),
        )
    }

    fn string(&self, address: u64) -> Option<Vec<u8>> {
        [256, 16 << 10].into_iter().find_map(|size| {
            let mut bytes = vec![0; size];
            let length = self.memory.read(address, &mut bytes);
            bytes.truncate(memchr::memchr(0, &bytes[..length])?);
            Some(bytes)
        })
    }

    /// The symbol that covers each address. A file is opened only if an address lies in it.
    pub(crate) fn symbols(&self, addresses: &[u64]) -> Vec<Option<Symbol>> {
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let mut found = vec![None; sorted.len()];
        for module in &self.modules {
            let inside = within(&sorted, module.range.clone());
            if !inside.is_empty() {
                self.look_up(module, &sorted[inside.clone()], &mut found[inside]);
            }
        }
        addresses.iter().map(|address| found[sorted.binary_search(address).ok()?].clone()).collect()
    }

    /// The name of a class that has no run-time type information. `None` if a symbol shows that this is no vtable.
    pub(crate) fn nameless_class(&self, vtable: u64) -> Option<String> {
        match self.symbols(&[vtable]).pop()? {
            Some(symbol) => symbol.name.strip_prefix("vtable for ").map(Into::into),
            None => Some(format!("class with its vtable at {}", self.place(vtable)?)),
        }
    }

    pub(crate) fn open(&self, loaded: &Loaded) -> Option<Module> {
        Module::new(self.memory.open(loaded.mapping).ok()?, loaded.mapping.path.clone(), self.memory.root())
            .ok()
    }

    fn look_up(&self, loaded: &Loaded, addresses: &[u64], found: &mut [Option<Symbol>]) -> Option<()> {
        each_symbol(&self.open(loaded)?, |symbol| {
            if symbol.kind == Kind::Other {
                return;
            }
            let start = symbol.value.wrapping_add(loaded.bias);
            let mut name = None;
            let covered = within(addresses, start..start.saturating_add(symbol.size));
            for slot in found[covered].iter_mut().filter(|slot| slot.is_none()) {
                let name = name.get_or_insert_with(|| symbol.name().map(|name| demangle(name).into_owned()));
                *slot = name.clone().map(|name| Symbol { name, start });
            }
        });
        Some(())
    }
}

/// Those of its separate debug file too.
pub(crate) fn each_symbol(module: &Module, mut each: impl FnMut(Entry)) {
    let separate = debug_files::find(module).map(|found| found.file);
    for file in [&module.file].into_iter().chain(&separate) {
        walk(file, Table::Dynamic, NamesWanted::Few, &mut each);
        walk(file, Table::Full, NamesWanted::Few, &mut each);
    }
}

impl<'a> Loaded<'a> {
    fn at(memory: &dyn Memory, mapping: &'a Mapping) -> Option<Self> {
        if mapping.inode == 0 && memory.touched(mapping.start..mapping.start + 1).is_empty() {
            return None;
        }
        let mut head = [0; Image::HEAD];
        let length = memory.read(mapping.start, &mut head);
        let image = Image::parse(&head[..length])?;
        let bias = image.bias(mapping.start)?;
        let end = image.segments.iter().map(|part| part.address.saturating_add(part.memory_size)).max()?;
        let range = mapping.start..end.wrapping_add(bias).max(mapping.start);
        Some(Self { range, mapping, bias, image })
    }

    /// The parts with this permission, of `PF_W` and `PF_X`.
    pub fn parts(&self, flag: u32) -> impl Iterator<Item = Range<u64>> {
        self.image.segments.iter().filter(move |part| part.flags & flag != 0).map(|part| {
            let start = part.address.wrapping_add(self.bias);
            start..start.saturating_add(part.memory_size)
        })
    }

    pub fn path(&self) -> &std::path::Path {
        &self.mapping.path
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.parts(elf::PF_X).any(|part| part.contains(&address))
    }
}

fn within(sorted: &[u64], range: Range<u64>) -> Range<usize> {
    sorted.partition_point(|at| *at < range.start)..sorted.partition_point(|at| *at < range.end)
}
