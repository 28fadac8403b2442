//! Tells whether a function such as `operator new` is an allocator or only a way to one, by following
//! every path from its entry to a return.

mod decode;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use heaptrace_os::elf::Module;
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, Relocation,
    RelocationTarget,
};

use self::decode::{Step, Target};
use super::functions;
use crate::unwind::Table;

/// Limits that keep a strange file from taking long. Code beyond them is [`Passed::Unknown`].
const MOST_FUNCTIONS: usize = 200;
const MOST_STEPS: usize = 2000;

/// A path that calls one of these ends: they never return, or mean that memory has run out.
const ENDS: &[&str] = &[
    "abort",
    "exit",
    "_exit",
    "__assert_fail",
    "__stack_chk_fail",
    "__cxa_throw",
    "__cxa_rethrow",
    "_Unwind_Resume",
    "_ZSt9terminatev",
    "_ZSt17__throw_bad_allocv",
    NEW_HANDLER,
];
pub const NEW_HANDLER: &str = "_ZSt15get_new_handlerv";

/// The starts of the names of library functions that give their caller no block.
const HARMLESS: &[&str] = &[
    "mmap",
    "munmap",
    "mremap",
    "mprotect",
    "madvise",
    "sbrk",
    "syscall",
    "sysconf",
    "getpagesize",
    "memset",
    "memcpy",
    "memmove",
    "pthread_",
    "sched_",
    "__tls_get_addr",
    "__errno_location",
    "__cxa_guard_",
];

/// The most telling call on a path so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Passed {
    Nothing,
    /// Code that cannot be followed, as through a pointer or in another file.
    Unknown,
    Free,
    Allocator,
    /// Both of those, so the block may have been only for the function's own use.
    Scratch,
}

impl Passed {
    fn and(self, other: Self) -> Self {
        let is_both = matches!((self, other), (Self::Free, Self::Allocator) | (Self::Allocator, Self::Free));
        if is_both { Self::Scratch } else { self.max(other) }
    }
}

/// What the paths that return have passed.
type Outcomes = BTreeSet<Passed>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every path calls an allocator's function, whose own probe sees the block.
    Forwards,
    /// No path does.
    Independent,
    Unclear,
}

/// What the loader writes into a slot of the offset table.
#[derive(Clone, Default)]
struct Linked {
    name: String,
    /// If the file defines it.
    address: Option<u64>,
}

pub struct Paths<'a, 'table> {
    module: &'a Module,
    table: &'a dyn Fn() -> &'table Table,
    /// By the address of a function.
    outcomes: HashMap<u64, Outcomes>,
    followed: usize,
    slots: OnceCell<HashMap<u64, Linked>>,
}

impl<'a, 'table> Paths<'a, 'table> {
    /// `allocators` holds the addresses of the file's own functions whose blocks are seen.
    pub fn new(
        module: &'a Module,
        table: &'a dyn Fn() -> &'table Table,
        allocators: impl Iterator<Item = u64>,
        new_handler: Option<u64>,
    ) -> Self {
        let mut outcomes: HashMap<_, _> = allocators.map(|at| (at, [Passed::Allocator].into())).collect();
        outcomes.extend(new_handler.map(|at| (at, Outcomes::new())));
        Self { module, table, outcomes, followed: 0, slots: OnceCell::new() }
    }

    pub fn judge(&mut self, function: Range<u64>) -> Verdict {
        self.followed = 0;
        match Vec::from_iter(self.walk(function))[..] {
            [] | [Passed::Allocator] | [Passed::Free] | [Passed::Free, Passed::Allocator] => {
                Verdict::Forwards
            }
            [Passed::Nothing] => Verdict::Independent,
            _ => Verdict::Unclear,
        }
    }

    /// `function` may be empty, if its end is not known.
    fn walk(&mut self, function: Range<u64>) -> Outcomes {
        let (mut outcomes, mut visited) = (Outcomes::new(), HashSet::new());
        let mut waiting = vec![(function.start, Passed::Nothing)];
        while let Some((address, passed)) = waiting.pop() {
            let adds_nothing = passed == Passed::Allocator && outcomes.contains(&passed);
            if adds_nothing || !visited.insert((address, passed)) {
                continue;
            }
            let decoded = self.decode(address).filter(|_| visited.len() <= MOST_STEPS);
            let (step, length) = decoded.unwrap_or((Step::Jump(Target::Unknown), 0));
            let next = address.wrapping_add(length);
            let after = |callee: Outcomes| callee.into_iter().map(move |inner| inner.and(passed));
            match step {
                Step::Next => waiting.push((next, passed)),
                Step::Return => _ = outcomes.insert(passed),
                Step::Trap => {}
                // A call that ends a function does not return.
                Step::Call(_) if self.end(&function, address).is_some_and(|end| next >= end) => {}
                Step::Call(target) => waiting.extend(after(self.call(target)).map(|passed| (next, passed))),
                Step::Branch(to) | Step::Jump(Target::Address(to)) => {
                    match self.outcomes.get(&to).filter(|_| to != function.start) {
                        Some(known) => outcomes.extend(after(known.clone())),
                        None => waiting.push((to, passed)),
                    }
                    waiting.extend(matches!(step, Step::Branch(_)).then_some((next, passed)));
                }
                Step::Jump(target) => outcomes.extend(after(self.call(target))),
            }
        }
        outcomes
    }

    fn call(&mut self, target: Target) -> Outcomes {
        let address = match target {
            Target::Address(address) => Some(address),
            Target::Slot(slot) => {
                let slots = self.slots.get_or_init(|| read_slots(&self.module.file).unwrap_or_default());
                let Linked { name, address } = slots.get(&slot).cloned().unwrap_or_default();
                if let Some(outcomes) = by_name(&name) {
                    return outcomes;
                }
                address
            }
            Target::Unknown => None,
        };
        match address.map(|address| (address, self.outcomes.get(&address))) {
            Some((_, Some(known))) => known.clone(),
            Some((address, None)) if self.followed < MOST_FUNCTIONS => {
                self.followed += 1;
                // A function that calls itself returns by one of its other paths in the end.
                self.outcomes.insert(address, Outcomes::new());
                let outcomes = self.walk(address..address);
                self.outcomes.insert(address, outcomes.clone());
                outcomes
            }
            _ => [Passed::Unknown].into(),
        }
    }

    /// The end of the function around `address`. The symbol spares reading the unwind table.
    fn end(&self, symbol: &Range<u64>, address: u64) -> Option<u64> {
        match symbol.contains(&address) {
            true => Some(symbol.end),
            false => Some((self.table)().function_at(address)?.end),
        }
    }

    fn decode(&self, address: u64) -> Option<(Step, u64)> {
        let mut bytes = [0; decode::BYTES];
        let read = self.module.file.read_at(&mut bytes, self.module.offset_of(address)?).ok()?;
        match self.module.architecture {
            Architecture::X86_64 => Some(decode::x86(&bytes[..read], address)),
            Architecture::Aarch64 => Some(decode::arm64(&bytes[..read], address)),
            _ => None,
        }
    }
}

fn by_name(name: &str) -> Option<Outcomes> {
    if name == "free" {
        Some([Passed::Free].into())
    } else if functions::of_any_allocator(name) {
        Some([Passed::Allocator].into())
    } else if HARMLESS.iter().any(|start| name.starts_with(start)) {
        Some([Passed::Nothing].into())
    } else {
        ENDS.contains(&name).then(Outcomes::new)
    }
}

/// Only the offset table is read: the program may change any other pointer to a function.
fn read_slots(file: &File) -> Option<HashMap<u64, Linked>> {
    let cache = ReadCache::new(file);
    let elf = object::File::parse(&cache).ok()?;
    let tables = [".got", ".got.plt"].iter().filter_map(|name| elf.section_by_name(name));
    let tables: Vec<_> = tables.map(|table| (table.address(), table.size())).collect();
    let symbols = elf.dynamic_symbol_table();
    let linked = |(slot, relocation): (u64, Relocation)| {
        tables.iter().find(|(start, size)| slot.wrapping_sub(*start) < *size)?;
        let RelocationTarget::Symbol(index) = relocation.target() else {
            return Some((slot, Linked { name: String::new(), address: Some(relocation.addend() as u64) }));
        };
        let symbol = symbols.as_ref()?.symbol_by_index(index).ok()?;
        let address = symbol.is_definition().then(|| symbol.address());
        Some((slot, Linked { name: symbol.name().ok()?.into(), address }))
    };
    Some(elf.dynamic_relocations()?.filter_map(linked).collect())
}
