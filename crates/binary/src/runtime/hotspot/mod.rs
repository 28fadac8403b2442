//! HotSpot's frames: interpreted, compiled, and those of its own stubs.

mod areas;
mod blob;
mod classes;
mod layout;
mod method;
mod packed;
mod source_map;
mod stack;

use heaptrace_common::runtime::{from, role};
use heaptrace_os::elf::Module;
use heaptrace_profile::Frame;

pub use self::areas::areas;
use self::blob::Blob;
use self::classes::Classes;
pub use self::layout::{Described, Layout};
use self::method::{Method, SourceMaps};
pub use self::packed::Packed;
pub use self::stack::{Stacks, Variable};
use super::jit::{Reader, Reads, Shape};
use super::peek::Peek;
use crate::unwind::Key;

pub const MARK: &str = "gHotSpotVMStructs";
const INTERPRETER: &str = "Interpreter";

/// What an interpreted frame keeps below its frame pointer. HotSpot's tables do not say.
const CALLER_SP_AT: i64 = -8;
const METHOD_AT: i64 = -24;
const BYTECODE_AT: i64 = if cfg!(target_arch = "aarch64") { -72 } else { -64 };

pub struct HotSpot {
    layout: Layout,
    classes: Classes,
    source_maps: SourceMaps,
}

/// The field that tells a blob from an earlier one at its address.
fn mark_field(blob: &Blob, layout: &Layout) -> u64 {
    if blob.is_method() { layout.compiled_id } else { layout.blob_bytes }
}

impl HotSpot {
    /// `None` if the process cannot be read yet, or any more. The error names the build.
    pub fn new(module: &Module, shift: u64, memory: &Peek) -> Option<Result<Self, String>> {
        let described = Described::read(module, shift, memory).filter(|it| it.has_started(memory))?;
        Some(Layout::new(&described, memory).map(|layout| Self {
            classes: Classes::list(&layout, memory),
            layout,
            source_maps: SourceMaps::default(),
        }))
    }

    fn name_interpreted(
        &mut self,
        memory: &Peek,
        method: u64,
        bytecode: u64,
        identity: [u64; 2],
    ) -> Option<Vec<Frame>> {
        let method =
            Method::at(method, &self.layout, memory).filter(|method| method.has_identity(identity))?;
        match method.code()? {
            (_, 0) => Some(vec![method.frame(None)?]),
            (start, length) => method
                .frames(bytecode.checked_sub(start).filter(|it| *it < length)? as u32, &mut self.source_maps),
        }
    }
}

impl Reader for HotSpot {
    fn shape(&mut self, memory: &Peek, pc: u64, is_in_file: bool) -> Option<Shape> {
        let layout = &self.layout;
        let blob = (!is_in_file).then(|| Blob::holding(pc, layout, memory))??;
        let mut reads = Reads::default();
        if blob.name == INTERPRETER {
            // A compiled caller's stack pointer is above where the arguments were spread out.
            reads.add(from::FP, CALLER_SP_AT, Reads::WORD, role::CALLER_SP);
            let method = reads.add(from::FP, METHOD_AT, Reads::WORD, role::KEY);
            reads.add(from::FP, BYTECODE_AT, Reads::WORD, role::KEY);
            method::add_identity(&mut reads, layout, method);
            return Some(Shape::Keyed { reads: reads.0, frame_words: 0, header: pc });
        }
        reads.add(from::HEADER, layout.block_is_used as i64, 0xff, role::CHECK);
        reads.add(
            from::HEADER,
            (layout.block_bytes + mark_field(&blob, layout)) as i64,
            Reads::INT,
            role::CHECK | role::KEY,
        );
        if blob.is_method() && blob.is_deopt_handler(pc) {
            reads.add(from::SP, blob.int(layout.compiled_original_pc)?.into(), Reads::WORD, role::KEY);
        }
        // A stub that gives no size keeps a frame pointer.
        let frame_words = blob.int(layout.blob_frame_words)?.try_into().unwrap_or(0);
        Some(Shape::Keyed { reads: reads.0, frame_words, header: blob.block })
    }

    fn was_there(&mut self, memory: &Peek, pc: u64, key: &Key, time_ns: u64) -> Option<bool> {
        let method = match key.words[..] {
            [method, _, _, _] => method,
            _ => match Blob::holding(pc, &self.layout, memory)? {
                blob if blob.is_method() => blob.method()?,
                _ => return Some(true),
            },
        };
        self.classes.had(Method::at(method, &self.layout, memory)?.class, time_ns, &self.layout, memory)
    }

    fn name(&mut self, memory: &Peek, pc: u64, key: &Key) -> Option<Vec<Frame>> {
        let (mark, real_pc) = match key.words[..] {
            [method, bytecode, a, b] => {
                return self.name_interpreted(memory, method, bytecode, [a, b]);
            }
            [mark] => (mark, pc),
            [mark, real_pc] => (mark, real_pc),
            _ => return None,
        };
        let layout = &self.layout;
        let same_blob = || {
            Blob::holding(pc, layout, memory).filter(|it| it.int(mark_field(it, layout)) == Some(mark as i32))
        };
        let blob = same_blob()?;
        if !blob.is_method() {
            return Some(vec![Frame { function: Some(blob.name), ..Frame::default() }]);
        }
        // It may have been freed while it was read.
        blob.frames(real_pc, &mut self.source_maps).filter(|_| same_blob().is_some())
    }
}
