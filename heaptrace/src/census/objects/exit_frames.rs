//! Once `main` has returned, the frames of `exit` lie where its callees' were, and their unused slots still have what
//! those left behind. Such an address would hide a leak, and nothing in those frames is the program's.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use heaptrace_common::rule::{Registers, Step};

use crate::census::work::lock;
use crate::memory::{Cpu, Memory, Thread};
use crate::target::maps::Mapping;
use crate::target::module::{FileId, Module};
use crate::unwind::Table;

const MOST_FRAMES: usize = 16;
/// The most that `_start` puts on the stack.
const FIRST_FRAME_BYTES: u64 = 32;
const MOST_LIBRARIES: usize = 8;

/// The unwind tables of the C libraries that have been met.
#[derive(Default)]
pub(crate) struct ExitFrames(Mutex<HashMap<FileId, Arc<(Module, Table)>>>);

impl ExitFrames {
    /// The thread without its registers and frames, if all are the C library's up to where the kernel began its stack.
    pub fn without(&self, memory: &dyn Memory, thread: &Thread, stack_start: u64) -> Option<Thread> {
        let register = |index: usize| thread.registers.get(index).copied();
        let (fp, lr) = match memory.machine().cpu {
            Cpu::X86_64 => (register(4)?, 0),
            Cpu::Aarch64 => (register(29)?, register(30)?),
            _ => return None,
        };
        let mut at = Registers { pc: thread.program_counter?, sp: thread.stack_pointer?, fp, lr };
        let code = memory.mapping_at(at.pc)?;
        let (module, table) = &*self.library(memory, code)?;
        for _ in 0..MOST_FRAMES {
            if !(code.start..code.end).contains(&at.pc) {
                let is_first = at.sp.abs_diff(stack_start) <= FIRST_FRAME_BYTES;
                return is_first.then(|| Thread {
                    registers: Vec::new(),
                    stack_pointer: Some(at.sp),
                    ..*thread
                });
            }
            let rule = table.rule(module.address_of(at.pc - code.start + code.offset)?)?;
            if rule.step(&mut at, |address| memory.word(address)) != Step::Caller {
                break;
            }
        }
        None
    }

    fn library(&self, memory: &dyn Memory, code: &Mapping) -> Option<Arc<(Module, Table)>> {
        let name = code.path.file_name()?.to_string_lossy();
        let file = ["libc.", "libc-"]
            .iter()
            .find(|start| name.starts_with(*start))
            .and_then(|_| memory.open(code).ok())?;
        let (id, mut known) = (FileId::of(&file).ok()?, lock(&self.0));
        if !known.contains_key(&id) && known.len() < MOST_LIBRARIES {
            let module = Module::new(file, code.path.clone(), None).ok()?;
            let table = Table::read(&module);
            known.insert(id, Arc::new((module, table)));
        }
        known.get(&id).cloned()
    }
}
