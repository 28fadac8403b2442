//! What a recording tells the source of its records.

use std::sync::Arc;

use heaptrace_common::rule::Rule;
use heaptrace_common::runtime::Recipe;
use heaptrace_os::elf::FileId;
use heaptrace_profile::Note;

use super::{MappedFile, Processes};
use crate::ledger::ProcessLedger;

/// In place of a rule that the source should not keep.
pub const NO_RULE: Rule = Rule(0);

pub trait Feedback {
    /// The unwind rule that the source has for a return address. If it has none, it learns `find`'s.
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule;

    /// Gives what the event keeps the source from seeing.
    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note>;
}

/// Something that a source may have to act on.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// A process has had this file's code since `time_ns`.
    FileMapped {
        pid: u32,
        file: &'a Arc<MappedFile>,
        time_ns: u64,
    },
    /// No process maps these any more.
    FilesDropped(&'a [FileId]),
    Forked {
        pid: u32,
        parent: u32,
        time_ns: u64,
    },
    /// The process passed the filter by name or cgroup as it was forked, ran a program or exited.
    Selected {
        pid: u32,
        time_ns: u64,
    },
    /// A child that is not followed.
    ChildLeftOut {
        pid: u32,
        time_ns: u64,
    },
    Executed {
        pid: u32,
    },
    MainThreadExited {
        pid: u32,
        time_ns: u64,
    },
    /// These blocks will never be freed. `seed` stands for the image that had them.
    HeapEnded {
        seed: u64,
        ledger: &'a ProcessLedger,
    },
    Exited {
        pid: u32,
    },
    /// The source has seen no exit, but the process is no longer wanted, or gone.
    Dropped {
        pid: u32,
    },
    /// The recording has the code that the process had when it sent this ticket.
    CodeRead {
        pid: u32,
        ticket: u64,
    },
    /// Rules may name it by this index.
    NewRecipe {
        index: u32,
        recipe: &'a Recipe,
    },
    RuleReplaced {
        space: u64,
        pc: u64,
        rule: Rule,
    },
    /// Whether recent walks have needed only the start of their copy of the stack.
    ShortCopiesSuffice(bool),
}
