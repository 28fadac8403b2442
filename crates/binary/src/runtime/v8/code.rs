//! V8's compiled code: which object holds an address, and which functions a call lies in.

use heaptrace_profile::Frame;

use super::deopt::Safepoints;
use super::function::{Function, Lines};
use super::heap::Object;
use super::layout::{CODE_START, CODE_STREAM, ITEMS, Layout, STREAM_CODE};
use super::positions::baseline_bytecode;
use crate::runtime::peek::Peek;

pub struct Code<'a> {
    layout: &'a Layout,
    /// The address of the object that holds the instructions.
    pub stream: u64,
    code: Object<'a>,
    memory: &'a Peek<'a>,
    /// Of the return address that it was found by.
    offset: u64,
}

impl<'a> Code<'a> {
    /// Instructions follow an aligned header, which points at an object that points back.
    pub fn holding(pc: u64, layout: &'a Layout, memory: &'a Peek) -> Option<Self> {
        const PAGE: u64 = 4096;
        const MOST_PAGES: u64 = 256;
        const ALIGNMENT: usize = 16;
        let is_pointer = |word: &[u8]| word[0] & 7 == 1 && word[6..8] == [0, 0];
        let code_of = |stream: u64| {
            let code = Object::at(stream + 1, memory)?.of(layout.types.stream)?.field(STREAM_CODE)?;
            code.of(layout.types.code).filter(|code| code.word(CODE_STREAM) == Some(stream + 1))
        };
        for page in (0..MOST_PAGES).map_while(|back| (pc / PAGE).checked_sub(back)).map(|page| page * PAGE) {
            let bytes = memory.bytes(page, PAGE.min(pc - page))?;
            let mut headers = (bytes.chunks_exact(ALIGNMENT).enumerate().rev())
                .filter(|(_, header)| header[0] & 7 == 1 && is_pointer(&header[8..]))
                .map(|(index, _)| page + (index * ALIGNMENT) as u64);
            if let Some((stream, code)) = headers.find_map(|stream| Some((stream, code_of(stream)?))) {
                let offset = pc.checked_sub(code.word(CODE_START)?)?;
                return (offset <= code.int(layout.code_bytes)?.into()).then_some(Self {
                    layout,
                    stream,
                    code,
                    memory,
                    offset,
                });
            }
        }
        None
    }

    fn data(&self) -> Option<Object<'a>> {
        self.code.field(self.layout.code_data)
    }

    /// The bytecode that it was made from, if it is baseline code.
    pub fn bytecode(&self) -> Option<Object<'a>> {
        let (data, bytecode) = (self.data()?, self.layout.types.bytecode);
        data.of(bytecode).or_else(|| data.field(8)?.of(bytecode))
    }

    /// The word that no other optimized code of its isolate has.
    pub fn optimization_id(&self) -> Option<u64> {
        let data = self.data()?.of(self.layout.types.deopt_data)?;
        data.word(data.item(self.layout.deopt_id)?)
    }

    pub fn baseline_offset(&self) -> Option<i64> {
        let bytecodes = self.bytecode()?.bytes(self.layout.bytecode_start)?;
        let lengths = self.code.field(self.layout.baseline_lengths)?.bytes(ITEMS)?;
        baseline_bytecode(&lengths, &bytecodes, &self.layout.bytecode_sizes, self.offset)
    }

    /// The table of safepoints follows the instructions, and the size of all such tables follows theirs.
    fn deopt_index(&self) -> Option<u64> {
        let layout = self.layout;
        let is_maglev =
            layout.maglev.is_some_and(|(flags, kind)| self.code.int(flags).is_some_and(|it| it & 15 == kind));
        let start = self.code.word(CODE_START)?.checked_add(self.code.int(layout.code_bytes)?.into())?;
        let bytes = self.memory.bytes(start, self.code.int(layout.code_bytes + 4)?.into())?;
        let skipped = layout.safepoints_skipped as usize;
        let header_bytes = if is_maglev { 16 - skipped } else { 8 };
        Safepoints { bytes: bytes.get(skipped..)?, header_bytes, more_entry_bytes: is_maglev.into() }
            .deopt_index(self.offset)
    }

    /// Of optimized code: the function, after those that were inlined into it at this call.
    pub fn frames(&self, lines: &mut Lines) -> Option<Vec<Frame>> {
        let (layout, data) = (self.layout, self.data()?);
        let part = |index| data.field(data.item(index)?);
        // A call that runs no JavaScript, as one to the collector, need not say where it is.
        let Some(index) = self.deopt_index() else {
            let outer = part(layout.deopt_shared)?;
            let outer = Function::of(outer, layout).or_else(|| Function::of(outer.field(8)?, layout))?;
            return Some(vec![outer.frame(None, lines)?]);
        };
        let start = data.integer(data.item(layout.deopt_entries + 3 * index + 1)?)?.try_into().ok()?;
        let (frames, literals) =
            (layout.opcodes.frames_at(&part(0)?.bytes(ITEMS)?, start)?, part(layout.deopt_literals)?);
        let named = |(offset, literal)| {
            Function::of(literals.field(literals.item(literal)?)?, layout)?.frame(Some(offset), lines)
        };
        frames.into_iter().rev().map(named).collect()
    }
}
