//! V8's frames: interpreted, baseline and optimized. All keep a frame pointer.

mod code;
mod collector;
mod constants;
mod deopt;
mod function;
mod generated;
mod heap;
mod layout;
mod positions;
mod source_map;

use std::fs::File;

use heaptrace_common::rule::{Base, Rule};
use heaptrace_common::runtime::{HEADER_ALIGNMENT, from, role};
use heaptrace_os::elf::Module;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Frame, Note};

use self::code::Code;
pub use self::collector::Collector;
pub use self::constants::Constants;
use self::function::{Function, Lines};
use self::heap::{Object, small_integer};
use self::layout::{CODE_START, ITEMS, Layout, SCRIPT_ID, STREAM_CODE};
use super::jit::{Reader, Reads, Shape};
use super::peek::Peek;
use crate::unwind::Key;

pub const MARK: &str = "v8dbg_SmiTag";

const CONTEXT_AT: i64 = -8;

pub struct V8 {
    layout: Layout,
    lines: Lines,
}

/// From a pointer to an object.
fn field(offset: u64) -> i64 {
    offset as i64 - 1
}

impl V8 {
    /// The error names the build.
    pub fn new(module: &Module, pid: u32) -> Result<Self, String> {
        let root = Proc::live(pid).and_then(|proc| File::open(proc.root()).ok());
        Ok(Self { layout: Layout::new(module)?, lines: Lines::new(root) })
    }

    /// The interpreter calls each handler from one place, which is known by its code even in a copy.
    fn is_interpreter(&self, memory: &Peek, pc: u64) -> bool {
        // call *%rcx; mov BYTECODE(%rbp), %r12
        memory.get(pc.wrapping_sub(2), 0)
            == Some([0xff, 0xd1, 0x4c, 0x8b, 0x65, self.layout.frame_bytecode as u8])
    }

    /// Closures are many and move often, so the key has what they share, with its identity.
    fn add_function(&self, reads: &mut Reads) {
        let closure = reads.add(from::FP, self.layout.frame_function, Reads::WORD, 0);
        let shared = reads.add(closure, field(self.layout.function_shared), Reads::WORD, role::KEY);
        reads.add(shared, field(self.layout.shared_number), Reads::INT, role::KEY);
        let script = reads.add(shared, field(self.layout.shared_script), Reads::WORD, 0);
        reads.add(script, field(SCRIPT_ID), Reads::WORD, role::KEY);
    }
}

impl Reader for V8 {
    fn shape(&mut self, memory: &Peek, pc: u64, is_in_file: bool) -> Option<Shape> {
        let (layout, mut reads) = (&self.layout, Reads::default());
        if self.is_interpreter(memory, pc) {
            self.add_function(&mut reads);
            reads.add(from::FP, layout.frame_bytecode, Reads::WORD, role::KEY);
            reads.add(from::FP, layout.frame_bytecode_offset, Reads::WORD, role::KEY);
            return Some(Shape::Keyed { reads: reads.0, frame_words: 0, header: pc });
        }
        if is_in_file {
            return Some(Shape::Plain(Rule::new(Base::Fp, 16, -8, -16)));
        }
        let is_javascript = |code: &Code| code.optimization_id().is_some() || code.bytecode().is_some();
        let Some(found) = Code::holding(pc, layout, memory).filter(is_javascript) else {
            // It is WebAssembly, a regular expression, or code that has already gone. The frame itself tells
            // whether it is a function's: any other has a number in place of a context.
            reads.add(from::HEADER, 0, Reads::WORD, role::CHECK);
            self.add_function(&mut reads);
            reads.add(from::FP, CONTEXT_AT, 1, role::KEY);
            return Some(Shape::Doubtful(reads.0));
        };
        // Code that is moved leaves its old header behind, and that leads to the new place.
        let stream = found.stream % HEADER_ALIGNMENT;
        reads.add(from::HEADER, stream as i64, Reads::WORD, role::CHECK);
        let code = reads.add(from::HEADER, (stream + STREAM_CODE) as i64, Reads::WORD, 0);
        reads.add(code, field(CODE_START), Reads::WORD, role::CHECK);
        if found.optimization_id().is_some() {
            let data = reads.add(code, field(layout.code_data), Reads::WORD, 0);
            reads.add(data, field(ITEMS + 8 * layout.deopt_id), Reads::WORD, role::CHECK | role::KEY);
        } else {
            reads.add(code, field(layout.code_data), Reads::WORD, role::CHECK);
            self.add_function(&mut reads);
        }
        Some(Shape::Keyed { reads: reads.0, frame_words: 0, header: found.stream })
    }

    fn take_caveats(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.lines.generated.caveats)
    }

    fn name(&mut self, memory: &Peek, pc: u64, key: &Key) -> Option<Vec<Frame>> {
        let layout = &self.layout;
        let (shared, identity, rest) = match key.words[..] {
            [id] => {
                return Code::holding(pc, layout, memory)
                    .filter(|it| it.optimization_id() == Some(id))?
                    .frames(&mut self.lines);
            }
            [_, _, _, 0] => return Some(Vec::new()),
            [shared, number, script, ref rest @ ..] => (shared, [number, script], rest),
            _ => return None,
        };
        let function =
            Function::of(Object::at(shared, memory)?, layout).filter(|it| it.identity() == Some(identity))?;
        let (bytecode, offset) = match *rest {
            [bytecode, offset] => {
                (Some(bytecode), small_integer(offset).map(|it| i64::from(it) - field(layout.bytecode_start)))
            }
            [_] => (None, None),
            _ => Code::holding(pc, layout, memory)
                .map_or((None, None), |code| (code.bytecode().map(|it| it.pointer), code.baseline_offset())),
        };
        // A closure that was read late may be another's by now. The bytecode is the frame's own.
        let is_proven = bytecode.is_some() && function.bytecode().map(|it| it.pointer) == bytecode;
        if key.late_since_ns.is_some() && !is_proven {
            return None;
        }
        let offset = offset.filter(|_| is_proven || !rest.is_empty());
        Some(vec![function.frame(offset, &mut self.lines)?])
    }
}
