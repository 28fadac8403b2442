//! Tells whether a function such as `operator new` is an allocator or only a way to one, by following
//! every path from its entry to a return.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use heaptrace_binary::code::{Code, Flow, Target, Text, stub_slot};
use heaptrace_binary::unwind::Table;
use heaptrace_os::elf::Module;

use super::functions;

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

pub struct Paths<'a, 'table> {
    code: Code<'a, 'table>,
    /// By the address of a function.
    outcomes: HashMap<u64, Outcomes>,
    followed: usize,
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
        Self { code: Code::new(module, table, Vec::new()), outcomes, followed: 0 }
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
            let (step, next) = decoded.unwrap_or((Flow::Jump(Target::Unknown), address));
            let after = |callee: Outcomes| callee.into_iter().map(move |inner| inner.and(passed));
            match step {
                Flow::Next | Flow::SystemCall => waiting.push((next, passed)),
                Flow::Return => _ = outcomes.insert(passed),
                Flow::Trap => {}
                // A call that ends a function does not return.
                Flow::Call(_) if self.end(&function, address).is_some_and(|end| next >= end) => {}
                Flow::Call(target) => waiting.extend(after(self.call(target)).map(|passed| (next, passed))),
                Flow::Branch(to) | Flow::Jump(Target::Address(to)) => {
                    match self.outcomes.get(&to).filter(|_| to != function.start) {
                        Some(known) => outcomes.extend(after(known.clone())),
                        None => waiting.push((to, passed)),
                    }
                    waiting.extend(matches!(step, Flow::Branch(_)).then_some((next, passed)));
                }
                Flow::Jump(target) => outcomes.extend(after(self.call(target))),
            }
        }
        outcomes
    }

    fn call(&mut self, target: Target) -> Outcomes {
        let address = match target {
            Target::Address(address) => Some(address),
            Target::Slot(slot) => {
                let slot = self.code.slot(slot);
                if let Some(outcomes) = slot.and_then(|slot| by_name(&slot.name)) {
                    return outcomes;
                }
                slot.and_then(|slot| slot.address)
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
            false => Some(self.code.function_at(address)?.end),
        }
    }

    /// Also gives the next address. A linker's stub counts as one jump.
    fn decode(&self, address: u64) -> Option<(Flow, u64)> {
        let instruction = self.code.instruction(address)?;
        let flow =
            stub_slot(&self.code, address).map_or(instruction.flow, |slot| Flow::Jump(Target::Slot(slot)));
        Some((flow, instruction.end))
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
