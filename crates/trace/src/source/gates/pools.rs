//! Puts the gate before pymalloc, which serves Python's small objects with no `malloc`.

use heaptrace_binary::runtime::python::{CopiedVariables, chosen_allocator};
use heaptrace_common::probe::{Cookie, Function, Role};

use crate::gate::{Allocator, Survey};
use crate::probe::patch::Patch;
use crate::recording::MappedFile;

/// pymalloc passes larger requests to `malloc`, whose own gate draws for them. Its arenas are mapped, and
/// so are never counted beside their objects.
const LARGEST: u32 = 512;

/// Each takes a context first.
const FUNCTIONS: [(&str, Cookie); 4] = [
    ("Malloc", Cookie::new(Role::Alloc, Function::Malloc).with_size(1)),
    ("Calloc", Cookie::new(Role::Alloc, Function::Calloc).with_count(1).with_size(2)),
    ("Realloc", Cookie::new(Role::Alloc, Function::Realloc).with_block(1).with_size(2)),
    ("Free", Cookie::new(Role::Free, Function::Free).with_block(1)),
];

pub enum Pools {
    Patchable(Allocator),
    /// Every object comes from `malloc`.
    Unused,
    /// The tables may still change. The word at this address is zero until they are set.
    Starting(u64),
    Unknown,
}

/// `shift` turns the addresses of the interpreter's file into the process's.
pub fn plan(file: &MappedFile, survey: &Survey, shift: u64, copied: CopiedVariables) -> Pools {
    let (Some(python), module) = (file.known_python(), &file.module) else { return Pools::Unknown };
    let loaded = python.loaded(module, shift, copied, 0);
    if survey.own_word(loaded.interpreters).unwrap_or(0) == 0 {
        return Pools::Starting(loaded.interpreters);
    }
    let Some(tables) = python.allocator_tables(module.architecture, &survey.memory, shift) else {
        return Pools::Unknown;
    };
    // CPython's own mimalloc keeps large blocks too.
    let is_mimalloc = chosen_allocator(survey.pid) == b"mimalloc";
    let mut patches = Vec::new();
    for table in tables {
        for (slot, (name, cookie)) in table.slots.into_iter().zip(FUNCTIONS) {
            // Another profiler's function may be out of reach, or be unloaded.
            let Some(function) = survey.own_word(slot).filter(|at| (loaded.start..loaded.end).contains(at))
            else {
                return Pools::Unknown;
            };
            let name = format!("{}{name}", table.domain);
            let mut patch = Patch::of_pointer(module.architecture, name, cookie, slot, function);
            if !table.is_hooked && !is_mimalloc && cookie.block().index().is_none() {
                (patch.nests, patch.largest) = (false, Some(LARGEST));
            }
            patches.push(patch);
        }
    }
    if patches.is_empty() {
        return Pools::Unused;
    }
    Pools::Patchable(Allocator { module: module.clone(), patches: patches.into(), probed: vec![], shift: 0 })
}
