//! How a CPython's frames are found, and what is sent of them.

pub mod caller;
pub mod walk;

use bytemuck::{Pod, Zeroable};

use crate::MAX_FRAMES;
use crate::event::Header;

/// A [`Frames`] record. It comes just before the stack that it belongs to, and has that stack's time.
pub const FRAMES: u8 = 21;
/// A [`Code`] record. It comes before the first frame that has its id.
pub const CODE: u8 = 22;

/// An offset of a field that this version does not have.
pub const ABSENT: u32 = !0;

/// The least of the owners that the evaluator's own frames have. It keeps those on the stack.
pub const EVALUATOR_OWNS: u8 = 3;

/// The interpreter of one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Interpreter {
    /// Of the image that these addresses are in.
    pub seed: u64,
    /// Where the file that holds it begins and ends.
    pub start: u64,
    pub end: u64,
    /// Where the pointer to the first `PyInterpreterState` is.
    pub interpreters: u64,
    /// `PyCode_Type`.
    pub code_type: u64,
    pub layout: Layout,
}

/// Offsets in CPython's structures.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Layout {
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    pub thread_id: u32,
    /// Of the pointer to the `_PyCFrame` that the evaluator keeps on the stack, from 3.10 to 3.12.
    pub thread_cframe: u32,
    /// Of the running frame, or of the `_PyCFrame` that has it at `cframe_frame`.
    pub thread_frame: u32,
    pub cframe_frame: u32,
    pub frame_bytes: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// Of a pointer into the code object, or of an index where that has no `code_instructions`.
    pub frame_instruction: u32,
    /// Of the flag that the evaluator was entered with this frame.
    pub frame_is_entry: u32,
    /// Of the byte by which the evaluator's own frames are known. With neither, every frame is an entry.
    pub frame_owner: u32,
    pub code_bytes: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    pub code_first_traceable: u32,
    pub code_instructions: u32,
    /// The headers of a string of ASCII, and of any other.
    pub ascii_bytes: u32,
    pub unicode_bytes: u32,
}

/// The interpreter's own frames do not count towards the depth, so more native frames are walked.
#[inline(always)]
pub fn native_depth(stack_depth: u32) -> u32 {
    (stack_depth * 5 + 16).min(MAX_FRAMES as u32)
}

/// The head of a thread's frames. `Frame`s follow it, innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Frames {
    pub header: Header,
    /// One of [`ending`](crate::event::ending).
    pub ending: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Frame {
    /// Zero for a frame of the evaluator's own.
    pub code: u64,
    /// The instruction's index or its distance from the code object, as the version has it.
    pub instruction: i32,
    /// One if it is the outermost that one call of the evaluator runs.
    pub is_entry: u32,
}

pub const NAME_BYTES: usize = 256;
pub const FILE_BYTES: usize = 1024;
pub const LINES_BYTES: usize = 16 << 10;
pub const PART_BYTES: [usize; 3] = [NAME_BYTES, FILE_BYTES, LINES_BYTES];

/// A copy of what names a code object's frames, since it may be gone by the time that they are read.
/// The contents of its three parts follow it, at the most that each may take.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Code {
    pub header: Header,
    /// A hash of the rest.
    pub id: u64,
    pub first_line: i32,
    /// The frame is not yet set up while it is at an instruction before this one.
    pub first_traceable: i32,
    /// The name, the file and the table of lines.
    pub parts: [Part; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Part {
    /// The address of the `str` or the `bytes`.
    pub object: u64,
    /// Of its whole contents.
    pub bytes: u32,
    /// The bytes of each character. Zero if the object could not be read.
    pub width: u32,
}

/// What a `str` or a `bytes` begins with.
pub type ObjectHead = [u64; 5];

impl Layout {
    /// Where the contents of a `str` or a `bytes` begin, and what they are.
    #[inline(always)]
    pub fn contents(&self, object: u64, head: &ObjectHead, is_text: bool) -> (u64, Part) {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        let (length, state) = (head[2].min(1 << 28) as u32, head[4]);
        let (offset, width) = match is_text {
            false => (32, 1),
            true if state & COMPACT == 0 => (0, 0),
            true if state & ASCII != 0 => (self.ascii_bytes, 1),
            true => (self.unicode_bytes, (state >> 2) as u32 & 7),
        };
        (object + u64::from(offset), Part { object, bytes: length * width, width })
    }
}
