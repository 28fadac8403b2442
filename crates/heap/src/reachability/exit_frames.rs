//! The frames of `exit` lie where earlier calls had theirs, and their unused slots still have what those left behind, as
//! do the scratch registers. Such an address would hide a leak. So a thread is taken as it was when it called `exit`.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use heaptrace_binary::symbols::elf::{self, NamesWanted};
use heaptrace_binary::unwind::Table;
use heaptrace_common::rule::{Registers, Step};
use heaptrace_os::elf::{FileId, Module};
use heaptrace_os::memory::{Cpu, Memory, Thread};
use heaptrace_os::process::maps::Mapping;

use super::stacks::red_zone;
use crate::work::lock;

const MOST_FRAMES: usize = 16;
/// The most that `_start` puts on the stack.
const FIRST_FRAME_BYTES: u64 = 32;
const MOST_LIBRARIES: usize = 8;
const EXITS: [&str; 4] = ["exit", "_exit", "_Exit", "quick_exit"];

/// The C libraries that have been met, and the static programs.
#[derive(Default)]
pub struct ExitFrames(Mutex<HashMap<FileId, Option<Arc<Library>>>>);

struct Library {
    module: Module,
    table: Table,
    /// The code of [`EXITS`].
    exits: Vec<Range<u64>>,
}

impl ExitFrames {
    /// The thread with only the frames of `exit`'s callers, and the registers that a call preserves. Once `main` has
    /// returned it has neither. `None` if it is not in `exit`.
    pub fn without(&self, memory: &dyn Memory, thread: &Thread, stack_start: u64) -> Option<Thread> {
        let register = |index: usize| thread.registers.get(index).copied();
        // Each preserved register's DWARF number, and its place among the thread's.
        let (fp, lr, places): (_, _, Vec<(u16, usize)>) = match memory.machine().cpu {
            Cpu::X86_64 => (register(4)?, 0, vec![(3, 5), (6, 4), (12, 3), (13, 2), (14, 1), (15, 0)]),
            Cpu::Aarch64 => (register(29)?, register(30)?, (19..=29).zip(19..).collect()),
            _ => return None,
        };
        let mut preserved: Vec<u64> =
            places.iter().map(|(_, place)| register(*place)).collect::<Option<_>>()?;
        let mut at = Registers { pc: thread.program_counter?, sp: thread.stack_pointer?, fp, lr };
        let code = memory.mapping_at(at.pc)?;
        let Library { module, table, exits } = &*self.library(memory, code)?;
        let mut caller = None;
        for _ in 0..MOST_FRAMES {
            if !(code.start..code.end).contains(&at.pc) {
                let is_first = at.sp.abs_diff(stack_start) <= FIRST_FRAME_BYTES;
                caller = is_first.then(|| Self::live_from(memory, thread, at.sp, Vec::new())).or(caller);
                break;
            }
            let Some(address) = module.address_of(at.pc - code.start + code.offset) else { break };
            let Some((rule, saved)) = table.rule(address).zip(table.saved_registers(address)) else { break };
            if rule.step(&mut at, |address| memory.word(address)) != Step::Caller {
                break;
            }
            for (number, offset) in saved {
                if let Some(index) = places.iter().position(|(known, _)| *known == number) {
                    preserved[index] = memory.word(at.sp.wrapping_add_signed(offset))?;
                }
            }
            if exits.iter().any(|exit| exit.contains(&(address - 1))) {
                caller = Some(Self::live_from(memory, thread, at.sp, preserved.clone()));
            }
        }
        caller
    }

    /// A thread whose stack is live from `bottom` up, and not in the red zone below.
    pub fn live_from(memory: &dyn Memory, thread: &Thread, bottom: u64, registers: Vec<u64>) -> Thread {
        Thread { registers, stack_pointer: Some(bottom + red_zone(memory.machine().cpu)), ..*thread }
    }

    fn library(&self, memory: &dyn Memory, code: &Mapping) -> Option<Arc<Library>> {
        let file = memory.open(code).ok()?;
        let (id, mut known) = (FileId::of(&file).ok()?, lock(&self.0));
        if !known.contains_key(&id) && known.len() >= MOST_LIBRARIES {
            known.clear();
        }
        let read = || {
            let mut exits = Vec::new();
            let mut note = |symbol: elf::Entry| {
                exits.extend(symbol.name().filter(|name| EXITS.contains(name)).map(|_| symbol.range()));
            };
            if !elf::walk(&file, elf::Table::Dynamic, NamesWanted::Most, &mut note) {
                elf::walk(&file, elf::Table::Full, NamesWanted::Most, &mut note);
            }
            exits.first()?;
            let module = Module::new(file, code.path.clone(), None).ok()?;
            Some(Arc::new(Library { table: Table::read(&module), module, exits }))
        };
        known.entry(id).or_insert_with(read).clone()
    }
}
