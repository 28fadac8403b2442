//! The code objects that the probes have described, and the names of their frames.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use heaptrace_common::python::{self, ABSENT, Code, FILE_BYTES, LINES_BYTES, NAME_BYTES, ObjectHead, Part};
use heaptrace_os::elf::Module;
use heaptrace_os::files::ReadAt;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Frame, Language};

use super::{Python, lines, read_static};

/// A program can make code without end.
const MOST_BYTES: usize = 64 << 20;

/// By id, which is a hash of the contents, and so serves every process.
#[derive(Default)]
pub struct CodeObjects {
    by_id: HashMap<u64, CodeObject>,
    bytes: usize,
    /// Those that there was no room for.
    pub dropped: u64,
}

struct CodeObject {
    name: Option<String>,
    file: Option<String>,
    first_line: i32,
    first_traceable: i32,
    lines: Option<Vec<u8>>,
    /// By the minor version and the instruction.
    frames: HashMap<(u8, i32), Option<Arc<Frame>>>,
}

static UNKNOWN: LazyLock<Arc<Frame>> = LazyLock::new(|| {
    Arc::new(Frame { module: Language::Python.module().map(Into::into), ..Frame::default() })
});

/// The frames that one call of the evaluator runs, innermost first.
pub type Group = Vec<Arc<Frame>>;

fn text(bytes: &[u8], width: u32) -> String {
    let character =
        |unit: &[u8]| char::from_u32(unit.iter().rev().fold(0, |code, byte| code << 8 | u32::from(*byte)));
    bytes
        .chunks_exact(width as usize)
        .map(|unit| character(unit).unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect()
}

/// The code of frozen modules lies in the interpreter's file, on pages that a probe cannot fault in.
fn from_file(python: &Python, module: &Module, address: u64, is_text: bool) -> Option<(Vec<u8>, u32)> {
    let mut head = ObjectHead::default();
    read_static(module, address, bytemuck::bytes_of_mut(&mut head))?;
    let (start, Part { bytes, width, .. }) = python.layout.contents(address, &head, is_text);
    let mut contents = vec![0; (bytes as usize).min(1 << 20)];
    read_static(module, start, &mut contents)
        .filter(|()| matches!(width, 1 | 2 | 4))
        .map(|()| (contents, width))
}

/// The whole of a table of lines, if the object is still what the probe copied the start of.
fn from_process(pid: u32, part: Part, start: &[u8]) -> Option<Vec<u8>> {
    const HEADER: usize = 32;
    let length = HEADER + (part.bytes as usize).min(MOST_BYTES / 16);
    let mut object = Proc::of(pid).memory().ok()?.bytes_at(part.object, length).ok()?;
    let [references, _, length, _] = bytemuck::pod_read_unaligned::<[u64; 4]>(&object[..HEADER]);
    (references != 0 && length == u64::from(part.bytes) && object[HEADER..].starts_with(start))
        .then(|| object.split_off(HEADER))
}

impl CodeObjects {
    /// `shift` turns the addresses of the interpreter's file into those of the process.
    pub fn add(&mut self, code: &Code, contents: &[u8], python: &Python, module: &Module, shift: u64) {
        if self.by_id.contains_key(&code.id) {
            return;
        }
        if self.bytes > MOST_BYTES {
            self.dropped += 1;
            return;
        }
        let part = |index: usize, start: usize, room: usize| match code.parts[index] {
            Part { width: width @ (1 | 2 | 4), bytes, .. } => {
                Some((contents.get(start..start + room.min(bytes as usize))?.to_vec(), width))
            }
            Part { object, .. } => from_file(python, module, object.wrapping_sub(shift), index < 2),
        };
        let named = |index: usize, start, room| {
            let is_cut = code.parts[index].bytes as usize > room;
            part(index, start, room)
                .map(|(bytes, width)| text(&bytes, width) + if is_cut { "…" } else { "" })
        };
        let lines = part(2, NAME_BYTES + FILE_BYTES, LINES_BYTES).and_then(|(start, _)| {
            if start.len() >= code.parts[2].bytes as usize {
                return Some(start);
            }
            // The oldest format does not show where it was cut.
            from_process(code.header.pid, code.parts[2], &start).or((python.minor > 9).then_some(start))
        });
        let (name, file) = (named(0, 0, NAME_BYTES), named(1, NAME_BYTES, FILE_BYTES));
        self.bytes +=
            size_of::<CodeObject>() + [&name, &file].into_iter().flatten().map(String::len).sum::<usize>();
        self.bytes += lines.as_ref().map_or(0, Vec::len);
        let (first_line, first_traceable) = (code.first_line, code.first_traceable);
        self.by_id.insert(
            code.id,
            CodeObject { name, file, first_line, first_traceable, lines, frames: HashMap::default() },
        );
    }

    /// Names a thread's frames, with a group for each call of the evaluator.
    pub fn groups(&mut self, python: &Python, frames: &[python::Frame]) -> Vec<Group> {
        let mut name = |frame: &python::Frame| {
            let Some(code) = self.by_id.get_mut(&frame.code) else { return Some(UNKNOWN.clone()) };
            let key = (python.minor, frame.instruction);
            code.frames.get(&key).cloned().unwrap_or_else(|| {
                let named = code.name(python, frame.instruction).map(Arc::new);
                code.frames.insert(key, named.clone());
                named
            })
        };
        let named = |group: &[python::Frame]| {
            group.iter().filter(|frame| frame.code != 0).filter_map(&mut name).collect()
        };
        frames.split_inclusive(|frame| frame.is_entry != 0).map(named).collect()
    }
}

impl CodeObject {
    /// `None` for a frame that is still being set up, which Python's own tracebacks leave out too.
    fn name(&self, python: &Python, instruction: i32) -> Option<Frame> {
        let offset = match python.layout.code_instructions {
            ABSENT if python.minor == 9 => instruction,
            ABSENT => instruction.saturating_mul(2),
            start => instruction.saturating_sub(start as i32),
        };
        if python.layout.code_first_traceable != ABSENT && offset < self.first_traceable.saturating_mul(2) {
            return None;
        }
        let line = match u32::try_from(offset) {
            Ok(offset) => {
                self.lines.as_ref().and_then(|it| lines::line_at(python.minor, it, self.first_line, offset))
            }
            Err(_) => self.first_line.try_into().ok(),
        };
        Some(Frame { function: self.name.clone(), file: self.file.clone(), line, ..Frame::clone(&UNKNOWN) })
    }
}
