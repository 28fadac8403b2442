//! The native roots: global, thread-local and local variables, and then all other memory that may hold pointers.

use std::ops::Range;

use heaptrace_binary::symbols::demangle;
use heaptrace_binary::symbols::elf::Kind;
use heaptrace_binary::types::Place;
use heaptrace_os::elf::Module;
use heaptrace_os::memory::pthread::descriptor;
use heaptrace_os::memory::{Cpu, Thread};
use heaptrace_profile::holders::Runtime;
use heaptrace_profile::unread_runtimes::UnreadRuntime;
use object::read::elf::{ElfFile64, ProgramHeader};

use super::containers::source_name;
use super::files::is_system;
use super::frames::Unwinder;
use super::layouts::{LayoutId, TypeRef};
use super::{Native, REGION};
use crate::bitmap::Bitmap;
use crate::census::{Context, Owner, Root, Segment};
use crate::names::Loaded;
use crate::reachability::{Origin, kernel_pointers, places};

/// A region stands in the census under an address from here on, where no object can lie.
pub(super) const REGION_ADDRESSES: u64 = 1 << 62;

/// The ranks. A runtime's own roots have those below.
const VARIABLES: u32 = 1000;
/// One more for each frame inward.
const LOCALS: u32 = 2000;
const LIBRARY_LOCALS: u32 = 3000;
const SYSTEM_VARIABLES: u32 = 4000;
const PLACES: u32 = 5000;

/// Memory outside the heap that holds pointers into it.
pub(super) struct Region {
    pub range: Range<u64>,
    pub contents: Contents,
}

pub(super) enum Contents {
    /// A part of the value that would start at this address.
    Typed(LayoutId, u64),
    /// The word at this offset of a value, which is in a register.
    Register(LayoutId, u64, u64),
    /// A variable whose type is not known. Its words are named by their offsets.
    Untyped,
    /// Variables with no names. Their words are named by their addresses, less this.
    Stripped(u64),
    Anything,
    Words(Vec<u64>),
}

struct Finder<'a, 'b, 'c, 'd> {
    heap: &'a mut Native<'b>,
    context: &'c mut Context<'d>,
    roots: Vec<Root>,
    /// The index among the files with types of each module, by its start.
    files: foldhash::HashMap<u64, Option<usize>>,
}

pub(super) fn find(heap: &mut Native, context: &mut Context) -> Vec<Root> {
    let (memory, names) = (context.reader.memory, heap.names);
    let owned = Vec::from_iter(heap.allocators.iter().flat_map(|it| it.owned()));
    let places = places(memory, names, &owned);
    let mut finder = Finder { heap, context, roots: Vec::new(), files: Default::default() };
    for module in &names.modules {
        let globals = places
            .iter()
            .filter(|(origin, range)| *origin == Origin::Global && module.range.contains(&range.start));
        finder.add_globals(module, Vec::from_iter(globals.map(|(_, range)| range.clone())));
    }
    let mut stacks = Vec::new();
    for (origin, range) in places {
        let thread = |tid| memory.threads().iter().find(|thread| thread.tid == tid);
        let (rank, name) = match origin {
            Origin::Global => continue,
            Origin::ThreadLocal(_) | Origin::EndedThread => (0, "thread-local storage"),
            Origin::Stack(tid) => {
                stacks.push((
                    range.start..memory.mapping_at(range.start).map_or(range.end, |it| it.end),
                    thread(tid),
                ));
                (1, "the stacks of threads")
            }
            Origin::Mapping(index) => match &memory.mappings()[index] {
                it if it.inode != 0 => (3, "mapped files and shared memory"),
                it if it.path.as_os_str() == "[stack]" || descriptor(memory, it).is_some() => {
                    stacks.push((range.clone(), None));
                    (1, "the stacks of threads")
                }
                _ => (3, "anonymous mappings"),
            },
            Origin::Registers(_) | Origin::Kernel => continue,
        };
        finder.add(
            Segment::Place(name.into()),
            PLACES + rank,
            Region { range, contents: Contents::Anything },
        );
    }
    let registers =
        memory.threads().iter().flat_map(|it| it.registers.iter().chain(&it.thread_pointer)).copied();
    let with_kernel =
        memory.pid().filter(|_| finder.context.reader.is_live).map(heaptrace_os::procfs::Proc::of);
    let words = [
        ("the registers of threads", registers.collect()),
        ("data left with the kernel", with_kernel.iter().flat_map(kernel_pointers).collect()),
    ];
    for (name, words) in words {
        finder.add(
            Segment::Place(name.into()),
            PLACES + 2,
            Region { range: 0..0, contents: Contents::Words(words) },
        );
    }
    finder.add_locals(&stacks);
    finder.roots
}

impl Finder<'_, '_, '_, '_> {
    fn add(&mut self, name: Segment, rank: u32, region: Region) {
        let owner = if rank >= PLACES { Owner::Nobody } else { Owner::Library };
        let (index, step) = (self.heap.regions.len() as u64, self.context.labels.step(name));
        self.heap.regions.push(region);
        let address = REGION_ADDRESSES + 16 * index;
        self.roots.push(Root { step, address, hint: REGION, runtime: Runtime::Native, rank, owner });
    }

    /// The module's index among the files with types.
    fn file(&mut self, loaded: &Loaded, module: Option<&Module>) -> Option<usize> {
        *self.files.entry(loaded.range.start).or_insert_with(|| {
            let types = match module {
                Some(module) => self.heap.files.types(module),
                None => self.heap.files.types(&self.heap.names.open(loaded)?),
            }?;
            self.heap.layouts.files.push((types, loaded.bias));
            Some(self.heap.layouts.files.len() - 1)
        })
    }

    fn layout(&mut self, file: usize, die: heaptrace_binary::types::Die) -> LayoutId {
        self.heap.layouts.id(&mut self.context.labels, TypeRef(file, die))
    }

    fn add_globals(&mut self, loaded: &Loaded, data: Vec<Range<u64>>) {
        if let Some(runtime) = loaded.path().file_name().and_then(|it| UnreadRuntime::of_file(it.to_str()?)) {
            let region = |range| Region { range, contents: Contents::Anything };
            return data.into_iter().for_each(|it| {
                self.add(Segment::Place(runtime.title().into()), SYSTEM_VARIABLES, region(it))
            });
        }
        let (mut pointers, word) = (Bitmap::default(), self.context.reader.machine.word_size as u64);
        for range in &data {
            self.heap
                .zones
                .each_pointer(self.context, range.clone(), |_, slot, _| _ = pointers.insert(slot / word));
        }
        let is_program = !heaptrace_os::elf::is_library(loaded.path());
        let module = (is_program || !pointers.is_empty()).then(|| self.heap.names.open(loaded)).flatten();
        let mut has_pointer = |range: &Range<u64>| {
            !range.is_empty()
                && pointers.floor((range.end - 1) / word).is_some_and(|last| last * word >= range.start)
        };
        let mut variables = Vec::new();
        if let Some(module) = &module {
            crate::names::each_symbol(module, |symbol| {
                let start = symbol.value.wrapping_add(loaded.bias);
                let range = start..start.saturating_add(symbol.size);
                if symbol.kind == Kind::Data && has_pointer(&range) {
                    variables.extend(symbol.name().map(|name| (range, source_name(&demangle(name)))));
                }
            });
        }
        variables.sort_by_key(|(range, name)| (range.start, std::cmp::Reverse(range.end), name.len()));
        variables.dedup_by(|(next, _), (kept, _)| next.start < kept.end);
        let file = module.as_ref().and_then(|module| self.file(loaded, Some(module)));
        let rank = if module.as_ref().is_some_and(is_system) { SYSTEM_VARIABLES } else { VARIABLES };
        for range in data {
            let inside =
                variables.iter().map(|(it, _)| it).filter(|it| it.start < range.end && it.end > range.start);
            let starts = [range.start].into_iter().chain(inside.clone().map(|it| it.end));
            for gap in starts.zip(inside.map(|it| it.start).chain([range.end])).map(|(start, end)| start..end)
            {
                if has_pointer(&gap) {
                    let name = loaded.path().file_name().unwrap_or_default().to_string_lossy();
                    self.add(
                        Segment::Field(name.into()),
                        rank,
                        Region { range: gap, contents: Contents::Stripped(loaded.bias) },
                    );
                }
            }
        }
        // The allocator's own variables are not among the data.
        let owned = Vec::from_iter(
            self.heap
                .allocators
                .iter()
                .flat_map(|it| it.owned())
                .filter(|it| loaded.range.contains(&it.start)),
        );
        for (range, name) in
            variables.into_iter().filter(|(range, _)| !owned.iter().any(|it| it.contains(&range.start)))
        {
            let die = file.and_then(|file| {
                Some((file, self.heap.layouts.files[file].0.variable(range.start.wrapping_sub(loaded.bias))?))
            });
            let contents = die.map_or(Contents::Untyped, |(file, die)| {
                Contents::Typed(self.layout(file, die), range.start)
            });
            // Beside typed variables, one with no type is a library's, and any word of it may be stale.
            self.add(
                Segment::Field(name.into()),
                if file.is_some() && die.is_none() { SYSTEM_VARIABLES } else { rank },
                Region { range, contents },
            );
        }
        if let Some((file, module)) = file.zip(module).filter(|_| is_program) {
            self.add_thread_locals(file, &module);
        }
    }

    /// Only the program's own lie at a fixed distance from the thread pointer.
    fn add_thread_locals(&mut self, file: usize, module: &Module) -> Option<()> {
        let (cache, memory) = (object::ReadCache::new(&module.file), self.context.reader.memory);
        let elf: ElfFile64<object::Endianness, _> = ElfFile64::parse(&cache).ok()?;
        let storage =
            elf.elf_program_headers().iter().find(|it| it.p_type(elf.endian()) == object::elf::PT_TLS)?;
        let (size, align) = (storage.p_memsz(elf.endian()), storage.p_align(elf.endian()).max(1));
        let distance = match memory.machine().cpu {
            Cpu::X86_64 => size.checked_next_multiple_of(align)?.wrapping_neg(),
            Cpu::Aarch64 => align.max(16),
            _ => return None,
        };
        for (offset, name, die) in self.heap.layouts.files[file].0.thread_locals() {
            let layout = self.layout(file, die);
            for pointer in memory.threads().iter().filter_map(|thread| thread.thread_pointer) {
                let start = pointer.wrapping_add(distance).wrapping_add(offset);
                let range = start..start.saturating_add(self.heap.layouts.size(layout));
                self.add(
                    Segment::Field(source_name(&name).into()),
                    VARIABLES,
                    Region { range, contents: Contents::Typed(layout, start) },
                );
            }
        }
        Some(())
    }

    fn add_locals(&mut self, stacks: &[(Range<u64>, Option<&Thread>)]) -> Option<()> {
        let (names, reader) = (self.heap.names, &mut self.context.reader);
        let mut unwinder = Unwinder::new(names, self.heap.files, reader.machine.cpu)
            .filter(|_| !self.heap.layouts.files.is_empty())?;
        let stacks = Vec::from_iter(
            stacks.iter().map(|(stack, thread)| unwinder.frames(reader, stack.clone(), *thread)),
        );
        for (depth, mut frame) in stacks.into_iter().flat_map(|frames| (0..).zip(frames)) {
            let Some(loaded) = names.module_at(frame.address) else { continue };
            let Some(file) = self.file(loaded, None) else { continue };
            frame.address = frame.address.wrapping_sub(loaded.bias);
            for local in self.heap.layouts.files[file].0.clone().locals(&frame) {
                let layout = self.layout(file, local.die);
                let size = local.size.unwrap_or(self.heap.layouts.size(layout));
                let region = match local.place {
                    Place::Memory(start) if start >= local.offset => Region {
                        range: start..start.saturating_add(size),
                        contents: Contents::Typed(layout, start - local.offset),
                    },
                    Place::Memory(_) => continue,
                    Place::Register(word) => {
                        Region { range: 0..0, contents: Contents::Register(layout, local.offset, word) }
                    }
                };
                let name = format!("{}::{}", source_name(&local.function), local.name);
                self.add(
                    Segment::Field(name.into()),
                    depth + if local.is_library { LIBRARY_LOCALS } else { LOCALS },
                    region,
                );
            }
        }
        Some(())
    }
}
