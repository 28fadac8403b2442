//! The code that a process has mapped.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use heaptrace_binary::runtime::jit;
use heaptrace_binary::runtime::python::Python;
use heaptrace_binary::unwind;
use heaptrace_common::python::Interpreter;
use heaptrace_common::rule::Rule;
use heaptrace_os::elf::{FileId, Module};
use heaptrace_os::process::maps::Mapping;

use super::copies::Placed;
use super::files::{Backing, MappedFile};

#[derive(Clone)]
struct Region {
    end: u64,
    /// Added to an address, it gives the offset in the file.
    bias: u64,
    backing: Backing,
    /// The file's code is here as a copy, in memory that the file does not back.
    moved: bool,
    /// The file whose code belongs here, with its bias, until the bytes show whether this is a copy.
    suspect: Option<(Arc<MappedFile>, u64)>,
}

impl Region {
    /// The file whose code is here, or may be.
    fn origin(&self) -> Option<(Arc<MappedFile>, u64)> {
        match &self.backing {
            Backing::File(mapped) => Some((mapped.clone(), self.bias)),
            _ => self.suspect.clone(),
        }
    }
}

/// The kernel gives no notice of unmapping, so a region stays until another is mapped over it. No
/// stack can point into it meanwhile.
#[derive(Clone, Default)]
pub struct CodeMap {
    regions: BTreeMap<u64, Region>,
    /// The one file that is never unloaded.
    pub program: Option<FileId>,
    /// No other state of any map has had it.
    pub version: u64,
}

impl CodeMap {
    pub fn map(&mut self, mapping: &Mapping, backing: Backing) {
        let mut replaced = Vec::new();
        match &backing {
            // `exec` maps the program first.
            Backing::File(mapped) if self.regions.is_empty() => self.program = Some(mapped.module.id),
            Backing::File(_) => {}
            _ => replaced.extend(self.within(mapping.start..mapping.end).filter_map(|(range, region)| {
                region.origin().map(|(mapped, bias)| Placed { mapped, range, bias })
            })),
        }
        let bias = mapping.offset.wrapping_sub(mapping.start);
        self.insert(mapping.start, Region { end: mapping.end, bias, backing, moved: false, suspect: None });
        replaced.iter().for_each(|placed| self.suspect(placed));
    }

    /// The regions that overlap `range`, each cut to it.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Region)> {
        let covered = self.regions.range(..range.end).rev();
        (covered.take_while(move |(_, region)| region.end > range.start))
            .map(move |(start, region)| (range.start.max(*start)..range.end.min(region.end), region))
    }

    fn insert(&mut self, start: u64, region: Region) {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        self.version = VERSIONS.fetch_add(1, Relaxed);
        let end = region.end;
        let covered = self.regions.range(..end).rev().take_while(|(_, region)| region.end > start);
        for (old_start, old) in covered.map(|(start, region)| (*start, region.clone())).collect::<Vec<_>>() {
            self.regions.remove(&old_start);
            if old_start < start {
                self.regions.insert(old_start, Region { end: start, ..old.clone() });
            }
            if old.end > end {
                self.regions.insert(end, old);
            }
        }
        self.regions.insert(start, region);
    }

    /// Notes that whatever lies in the place of a file's code, and is no file's, may be a copy of it.
    pub fn suspect(&mut self, placed: &Placed) {
        let foreign = self
            .within(placed.range.clone())
            .filter(|(range, region)| !range.is_empty() && !matches!(region.backing, Backing::File(_)));
        for (range, region) in foreign.map(|(range, region)| (range, region.clone())).collect::<Vec<_>>() {
            let suspect = Some((placed.mapped.clone(), placed.bias));
            self.insert(range.start, Region { end: range.end, suspect, ..region });
        }
    }

    /// The suspected copy that a return address leads into.
    pub fn suspect_at(&self, return_address: u64) -> Option<Placed> {
        let call = return_address.checked_sub(1)?;
        let (start, region) = self.regions.range(..=call).next_back().filter(|(_, at)| call < at.end)?;
        region.suspect.clone().map(|(mapped, bias)| Placed { mapped, range: *start..region.end, bias })
    }

    /// Compares each suspected copy with its file. One that differs may not have been filled yet.
    pub fn confirm_copies(&mut self, memory: &File) {
        let suspects: Vec<_> =
            self.regions.values().filter_map(|region| self.suspect_at(region.end)).collect();
        for placed in suspects {
            self.accept(&placed, placed.copied_parts(memory).unwrap_or_default());
        }
    }

    /// Decides for good about a suspected copy in which code has run. With the process gone, only a
    /// large part of the program counts as one: a JIT can get the addresses of a closed library.
    pub fn settle(&mut self, placed: &Placed, memory: Option<&File>) {
        self.regions.entry(placed.range.start).and_modify(|region| region.suspect = None);
        let is_evident = self.program == Some(placed.mapped.module.id) && placed.is_large();
        let parts = memory.and_then(|memory| placed.copied_parts(memory));
        self.accept(
            placed,
            parts.unwrap_or_else(|| is_evident.then(|| placed.range.clone()).into_iter().collect()),
        );
    }

    fn accept(&mut self, placed: &Placed, parts: Vec<Range<u64>>) {
        for Range { start, end } in parts {
            let backing = Backing::File(placed.mapped.clone());
            self.insert(start, Region { end, bias: placed.bias, backing, moved: true, suspect: None });
        }
    }

    /// Each stretch of a file's code, and whether it is a moved copy, which no uprobe reaches.
    /// [`Process::inspect`](super::process::Process::inspect) brings that up to date: `mremap` moves
    /// code with no notice, and a copy that is noticed counts only once a stack has led into it.
    pub fn placements(&self) -> impl Iterator<Item = (Placed, bool)> {
        self.regions.iter().filter_map(|(start, region)| match &region.backing {
            Backing::File(mapped) => Some((
                Placed { mapped: mapped.clone(), range: *start..region.end, bias: region.bias },
                region.moved,
            )),
            _ => None,
        })
    }

    /// What holds the call before a return address, and where the return address falls in it: for a
    /// file, as its symbols count, and otherwise from the start of the mapping.
    pub fn find(&self, return_address: u64) -> Option<(&Backing, u64)> {
        let call = return_address.checked_sub(1)?;
        let (_, region) = self.regions.range(..=call).next_back().filter(|(_, region)| call < region.end)?;
        let offset = call.wrapping_add(region.bias);
        let within = match &region.backing {
            Backing::File(mapped) => mapped.module.address_of(offset)?,
            _ => offset,
        };
        Some((&region.backing, within.wrapping_add(1)))
    }

    /// `None` if nothing is known to be mapped there.
    pub fn rule(&self, return_address: u64) -> Option<Rule> {
        Some(match self.find(return_address)? {
            _ if self.starts_context(return_address) => Rule::ROOT,
            (Backing::File(mapped), address) => {
                mapped.table().rule(address).unwrap_or_else(unwind::frame_pointer_rule)
            }
            (Backing::Unreadable(path), offset) if **path == *Path::new("[vdso]") => {
                unwind::vdso_rule(offset)
            }
            _ => unwind::frame_pointer_rule(),
        })
    }

    /// The return address is the one that `makecontext` puts under a coroutine's first frame.
    pub fn starts_context(&self, return_address: u64) -> bool {
        let Some((Backing::File(mapped), address)) = self.find(return_address) else { return false };
        let mut code = [0; 12];
        mapped.table().function_at(address).is_some_and(|function| function.start == address)
            && mapped
                .module
                .offset_of(address)
                .is_some_and(|at| mapped.module.file.read_exact_at(&mut code, at).is_ok())
            && unwind::starts_context(&code)
    }

    /// Reads the unwind tables of the program and of its allocators. Nearly every stack passes through those, and the
    /// first calls should not wait for them.
    pub fn read_common_tables(&self) {
        let common = self.files().filter(|it| it.module.is_program() || !it.allocator.names.is_empty());
        common.for_each(|file| _ = file.table());
    }

    /// Gives the rule of every call in as many files as `budget`, in bytes of code, has room for. The
    /// allocator and the program come first, since nearly every stack passes through them.
    pub fn each_call(&self, budget: &mut u64, mut found: impl FnMut(u64, Rule)) {
        let mut regions: Vec<_> = self.placements().map(|(placed, _)| placed).collect();
        regions.sort_by_key(|Placed { mapped, range, .. }| {
            (mapped.allocator.names.is_empty(), !mapped.module.is_program(), range.end - range.start)
        });
        for Placed { mapped, range: Range { start, end }, bias } in regions {
            let (size, offset) = (end - start, start.wrapping_add(bias));
            // A walk that lacks a rule of Go's own has a copy of the goroutine's stack, but one that lacks a rule
            // for the C code has not.
            let of_go =
                mapped.module.is_program().then(|| mapped.table().go.as_ref()).flatten().map(|go| go.code());
            let cost = size.saturating_sub(of_go.map_or(0, |code| code.end.saturating_sub(code.start)));
            let Some(left) = budget.checked_sub(cost) else { continue };
            *budget = left;
            let mut code = vec![0; size as usize];
            let length = mapped.module.file.read_at(&mut code, offset).unwrap_or(0);
            // A mapping can begin with the tail of the segment before, so ask about its middle.
            let middle = length as u64 / 2;
            let Some(first) = mapped.module.address_of(offset + middle).and_then(|at| at.checked_sub(middle))
            else {
                continue;
            };
            mapped
                .table()
                .each_call(&code[..length], first, |address, rule| found(start + (address - first), rule));
        }
    }

    /// Where the byte at `offset` in `file` is, or was before it was unmapped.
    pub fn addresses_of(&self, file: &Module, offset: u64) -> impl Iterator<Item = u64> {
        self.regions.iter().filter_map(move |(start, region)| {
            let (_, bias) = region.origin().filter(|(mapped, _)| mapped.module.id == file.id)?;
            Some(offset.wrapping_sub(bias)).filter(|at| (*start..region.end).contains(at))
        })
    }

    /// The file with a known Python, and what turns its addresses into the process's.
    pub fn python(&self) -> Option<(&Arc<MappedFile>, &Python, u64)> {
        self.files().find_map(|file| {
            let python = file.known_python()?;
            let address =
                self.addresses_of(&file.module, file.module.offset_of(python.landmark())?).next()?;
            Some((file, python, address.wrapping_sub(python.landmark())))
        })
    }

    /// Where that Python has its structures.
    pub fn interpreter(&self, seed: u64) -> Option<Interpreter> {
        let (file, python, shift) = self.python()?;
        let copied =
            self.first_with(|file| file.python_copies).map(|(_, copied, shift)| copied.loaded(shift));
        Some(python.loaded(&file.module, shift, copied.unwrap_or_default(), seed))
    }

    /// The file with a JIT, and what turns its addresses into the process's.
    pub fn jit(&self) -> Option<(&Arc<MappedFile>, jit::Kind, u64)> {
        self.first_with(|file| file.jit)
    }

    /// The first file that has a `part`, with that and what turns its addresses into the process's.
    fn first_with<T>(&self, part: impl Fn(&MappedFile) -> Option<T>) -> Option<(&Arc<MappedFile>, T, u64)> {
        self.regions.iter().find_map(|(start, region)| {
            let Backing::File(file) = &region.backing else { return None };
            let part = part(file)?;
            // A mapping can also have pieces of the segments around its own.
            let offsets = start.wrapping_add(region.bias)..region.end.wrapping_add(region.bias);
            let mut code = file.module.segments().iter().filter(|it| it.executable);
            let code =
                code.find(|it| it.offset < offsets.end && offsets.start < it.offset.saturating_add(it.size))?;
            Some((file, part, code.offset.wrapping_sub(region.bias).wrapping_sub(code.address)))
        })
    }

    /// The process has only just started: it has no code yet, or a loader that has more to map.
    pub fn is_loading(&self) -> bool {
        let is_loader = |mapped: &Arc<MappedFile>| {
            mapped.module.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"))
        };
        self.regions.is_empty() || self.files().any(is_loader)
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.regions.values().filter_map(|region| match &region.backing {
            Backing::File(mapped) => Some(mapped),
            _ => None,
        })
    }
}
