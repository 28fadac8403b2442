//! V8's compiled code: which object holds an address, and which functions a call lies in.

use super::function::{Function, Lines};
use super::heap::Object;
use super::layout::{CODE_START, CODE_STREAM, ITEMS, Layout, STREAM_CODE};
use super::positions::{Position, baseline_bytecode, position_at};
use crate::profile::Frame;
use crate::runtime::peek::Peek;

pub struct Code<'a> {
    layout: &'a Layout,
    /// The address of the object that holds the instructions.
    pub stream: u64,
    code: Object<'a>,
    /// Of the return address that it was found by.
    offset: u64,
}

impl<'a> Code<'a> {
    /// Instructions follow an aligned header, which points at an object that points back.
    pub fn holding(pc: u64, layout: &'a Layout, memory: &'a Peek) -> Option<Self> {
        const PAGE: u64 = 4096;
        const MOST_PAGES: u64 = 256;
        const ALIGNMENT: usize = 32;
        let is_pointer = |word: &[u8]| word[0] & 7 == 1 && word[5] != 0 && word[6..8] == [0, 0];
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
                return (offset <= code.int(layout.code_bytes)?.into()).then_some(Self { layout, stream, code, offset });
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

    fn positions(&self) -> Option<Vec<u8>> {
        self.code.field(self.layout.code_positions)?.bytes(ITEMS)
    }

    pub fn baseline_offset(&self) -> Option<i64> {
        let bytecodes = self.bytecode()?.bytes(self.layout.bytecode_start)?;
        baseline_bytecode(&self.positions()?, &bytecodes, &self.layout.bytecode_sizes, self.offset)
    }

    /// Once the code is thrown away, its frames return to one of the exits at its end. Each has an entry that
    /// keeps the real return address.
    fn real_offset(&self, data: Object) -> Option<i64> {
        const EXIT_BYTES: i64 = 4;
        let integer = |index| data.integer(data.item(index)?).map(i64::from);
        let after_inlinings = |index: u64| self.layout.deopt_inlinings + index;
        match self.offset as i64 - integer(after_inlinings(1))? {
            ..0 => Some(self.offset as i64),
            into_exits => integer(after_inlinings(4) + 3 * (into_exits / EXIT_BYTES) as u64 + 2).filter(|it| *it > 0),
        }
    }

    /// Of optimized code: the function, after those that were inlined into it at this call.
    pub fn frames(&self, lines: &mut Lines) -> Option<Vec<Frame>> {
        /// A position and the index of a function among the literals.
        const INLINING_BYTES: usize = 16;
        let (layout, data) = (self.layout, self.data()?);
        let part = |index| data.field(data.item(index)?);
        let outer = part(layout.deopt_shared)?;
        let outer = Function::of(outer, layout).or_else(|| Function::of(outer.field(8)?, layout))?;
        let table = self.positions()?;
        let mut position = self.real_offset(data).and_then(|it| position_at(&table, layout.position_flag_bits, it - 1));
        let (inlinings, mut frames) = (part(layout.deopt_inlinings)?.bytes(ITEMS)?, Vec::new());
        while let Some(index) = position.and_then(Position::inlining) {
            let inlining = inlinings.chunks_exact(INLINING_BYTES).nth(index).filter(|_| frames.len() < inlinings.len())?;
            let [call, literal] = bytemuck::pod_read_unaligned::<[u64; 2]>(inlining);
            let literals = part(layout.deopt_literals)?;
            let function = match u64::try_from(literal as i32) {
                Ok(literal) => Function::of(literals.field(literals.item(literal)?)?, layout)?,
                Err(_) => outer,
            };
            frames.push(function.frame(position, lines)?);
            position = Some(Position(call));
        }
        frames.push(outer.frame(position, lines)?);
        Some(frames)
    }
}
