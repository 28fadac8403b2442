//! Plans the jumps that lead from an allocator's functions into a gate.
//!
//! A jump replaces whole instructions near a function's start, which every call passes once. The gate
//! runs a copy of them, and for a call that it looks at, it first undoes the instructions before them.

pub mod arm64;
#[cfg(test)]
mod tests;
pub mod x86;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use heaptrace_binary::code::{Code, Text};
use heaptrace_binary::symbols::demangle;
use heaptrace_binary::unwind::Table;
use heaptrace_common::probe::{Cookie, Role};
use heaptrace_os::elf::Module;
use object::Architecture;

use super::allocator::{Allocator, Function};
use super::placement;

/// Addresses are as the file's symbols count them.
#[derive(Clone, Debug)]
pub struct Patch {
    pub name: String,
    pub cookie: Cookie,
    /// The function's code, from its start to the end of what is replaced.
    pub code: Range<u64>,
    pub prologue: Prologue,
    /// Its block may come from another patched function, which must then not count the call again.
    pub nests: bool,
    /// For a function that may throw, one that does the same but returns null instead. The target's
    /// unwinder does not know the gate, so no exception may meet a frame of it.
    pub twin: Option<u64>,
    /// For a patch that changes a pointer to the function, and no code: the function. `code` is the pointer.
    pub pointed_to: Option<u64>,
    /// The function passes larger requests, and empty ones, to another that is patched.
    pub largest: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum Prologue {
    X86(x86::Prologue),
    Arm64(arm64::Prologue),
}

impl Patch {
    /// Points the word at `slot`, which has pointed to `function`, to the gate.
    pub fn of_pointer(
        architecture: Architecture,
        name: String,
        cookie: Cookie,
        slot: u64,
        function: u64,
    ) -> Self {
        let prologue = match architecture {
            Architecture::X86_64 => Prologue::X86(x86::Prologue::of_jump(slot, function)),
            _ => Prologue::Arm64(arm64::Prologue {
                signing: None,
                replaced: arm64::Replaced::Branch { word: None, target: function },
            }),
        };
        let (code, nests) = (slot..slot + 8, !cookie.is(Role::Free));
        Self { name, cookie, code, prologue, nests, twin: None, pointed_to: Some(function), largest: None }
    }

    /// Where the jump goes.
    pub fn address(&self) -> u64 {
        match &self.prologue {
            _ if self.pointed_to.is_some() => self.code.start,
            Prologue::X86(prologue) => prologue.steps[prologue.replaced].address,
            Prologue::Arm64(_) => self.code.end - 4,
        }
    }

    pub fn describe(&self) -> String {
        let draws = match (self.cookie.is(Role::Free), self.nests) {
            (true, _) => "",
            (false, true) => "; every call passes through a frame of the sampling code",
            (false, false) => "; sampled calls pass through a frame of the sampling code",
        };
        if self.pointed_to.is_some() {
            return format!("{}: its table points to the sampling code{draws}", self.name);
        }
        let (distance, length) = (self.address() - self.code.start, self.code.end - self.address());
        format!("{}+{distance}: {length} bytes run in the sampling code{draws}", self.name)
    }
}

/// The patches of a known allocator, or why one of its functions cannot have one.
pub fn plan(module: &Module, table: &Table, allocator: &Allocator) -> Result<Vec<Patch>> {
    let functions = &allocator.functions;
    let table = || table;
    let code = Code::new(module, &table, functions.iter().map(|it| it.range.start).collect());
    let probed: Vec<u64> = allocator.probes().filter_map(|probe| module.address_of(probe.offset)).collect();
    let allocates_at = |at| functions.iter().any(|it| it.range.start == at && !it.cookie.is(Role::Free));
    let mut patches = Vec::new();
    // A gate passes on only blocks, so the end of a heap goes unseen.
    let of_blocks = functions.iter().filter(|it| it.cookie.heap_ending().is_none());
    for function in of_blocks.filter(|it| !placement::only_forwards(&code, it.range.clone())) {
        let (name, cookie, range) =
            (demangle(&function.names[0]).to_string(), function.cookie, &function.range);
        let nests = !cookie.is(Role::Free)
            && !cookie.has(Cookie::LEAF)
            && (cookie.block().index().is_some()
                || cookie.has(Cookie::STRING)
                || placement::may_reach(&code, range.clone(), allocates_at));
        let throws = cookie.is(Role::AllocUntilExit)
            && !function.names.iter().all(|name| name.to_ascii_lowercase().contains("nothrow"));
        let twin = throws.then(|| twin(function, allocator)).flatten();
        ensure!(!throws || twin.is_some(), "{name} may throw, and has no form that does not");
        let found = match module.architecture {
            Architecture::X86_64 => x86::choose(&code, range.clone(), cookie, &probed),
            _ => arm64::choose(&code, range.clone()),
        };
        let (prologue, end) =
            found.with_context(|| format!("{name} has no room for a jump near its start"))?;
        patches.push(Patch {
            name,
            cookie,
            code: range.start..end,
            prologue,
            nests,
            twin,
            pointed_to: None,
            largest: None,
        });
    }
    Ok(patches)
}

fn twin(function: &Function, allocator: &Allocator) -> Option<u64> {
    // tcmalloc can tell a block of `malloc` from one of `new`, and may abort when they are mixed.
    let may_use_malloc = !allocator.names.contains(&"tcmalloc");
    let mut names: Vec<_> = function.names.iter().flat_map(|name| twin_names(name, may_use_malloc)).collect();
    names.sort_by_key(|name| !name.contains("malloc"));
    let mut found =
        names.iter().filter_map(|name| allocator.functions.iter().find(|it| it.names.contains(name)));
    found.find(|twin| twin.range != function.range).map(|twin| twin.range.start)
}

/// Functions that take the same leading arguments. One like `malloc` is best: it calls no `new_handler`.
fn twin_names(name: &str, may_use_malloc: bool) -> Vec<String> {
    let hints = ["N8tcmalloc10hot_cold_tE", "12__hot_cold_t", "_hot_cold", "HotCold"];
    let name = hints.iter().find_map(|hint| name.strip_suffix(hint)).unwrap_or(name);
    let name = name.replace("__size_returning_new", "tcmalloc_size_returning_operator_new");
    let mut names: Vec<_> =
        ["RKSt9nothrow_t", "_nothrow", "Nothrow"].map(|end| format!("{name}{end}")).into();
    if name.starts_with("mi_") {
        let name = name.replace("alloc_new", "new");
        names.extend(
            ["mallocn", "calloc"].map(|counted| name.replace("new_n", counted).replace("new", "malloc")),
        );
    }
    if may_use_malloc && matches!(&name[..], "_Znwm" | "_Znam") {
        names.extend(["je_malloc", "mi_malloc", "malloc"].map(String::from));
    }
    names
}

/// The start of a function, which is all that a patch is chosen from.
fn first_bytes(text: &impl Text, function: &Range<u64>) -> Option<Vec<u8>> {
    const MOST: u64 = 96;
    text.bytes(function.start..function.end.min(function.start + MOST))
}
