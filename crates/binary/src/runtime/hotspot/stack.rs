//! Which method and which variable each word of a thread's stack belongs to.
//!
//! The thread may be running, so there is no sure place to unwind from. Each frame is known by its own look instead: an
//! interpreted one has a method and one of its bytecodes, and a compiled one lies above an address in its code.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::blob::Blob;
use super::layout::Layout;
use super::method::Method;
use super::{BYTECODE_AT, CALLER_SP_AT, METHOD_AT};
use crate::runtime::peek::Peek;

/// Where an interpreted frame keeps the place of its first variable.
const LOCALS_AT: i64 = BYTECODE_AT + 8;

#[derive(Clone)]
pub struct Variable {
    /// With its class.
    pub method: Rc<str>,
    pub name: Option<Rc<str>>,
    /// Then the word may hold compressed pointers.
    pub is_compiled: bool,
}

pub struct Stacks<'a> {
    layout: &'a Layout,
    memory: &'a Peek<'a>,
    code: Range<u64>,
    /// By return address: the method, and the words of its frame.
    compiled: HashMap<u64, Option<(Rc<str>, usize)>>,
    /// By method and bytecode: its variables, from the first on.
    interpreted: HashMap<(u64, u64), Option<Vec<Variable>>>,
}

impl<'a> Stacks<'a> {
    pub fn new(layout: &'a Layout, memory: &'a Peek) -> Self {
        let [start, end] = [layout.code_start, layout.code_end].map(|it| memory.word(it, 0).unwrap_or(0));
        Self {
            layout,
            memory,
            code: start..end,
            compiled: HashMap::default(),
            interpreted: HashMap::default(),
        }
    }

    /// For each of the `words` of a stack, which begin at `start`. An outer frame has the last word on what is its own.
    pub fn variables(&mut self, start: u64, words: &[u64]) -> Vec<Option<Variable>> {
        let mut variables = vec![None; words.len()];
        for index in (0..words.len()).filter(|it| self.code.contains(&words[*it])).collect::<Vec<_>>() {
            if let Some((method, size)) = self.compiled(words[index]) {
                let variable = Variable { method, name: None, is_compiled: true };
                variables[index + 1..words.len().min(index + size.max(1))].fill(Some(variable));
            }
            if let Some((first, locals)) =
                index.checked_sub(1).and_then(|fp| self.interpreted(start, words, fp))
            {
                for (variable, local) in variables[..=first].iter_mut().rev().zip(locals) {
                    *variable = Some(local.clone());
                }
            }
        }
        variables
    }

    fn compiled(&mut self, pc: u64) -> Option<(Rc<str>, usize)> {
        let (layout, memory) = (self.layout, self.memory);
        let read = || {
            let blob = Blob::holding(pc, layout, memory).filter(Blob::is_method)?;
            let method = Method::at(blob.method()?, layout, memory)?.frame(None)?.function?;
            Some((method.into(), blob.int(layout.blob_frame_words)?.try_into().ok()?))
        };
        self.compiled.entry(pc).or_insert_with(read).clone()
    }

    /// If a frame pointer is at the word `fp`: the word of its first variable, below which the others lie.
    fn interpreted(&mut self, start: u64, words: &[u64], fp: usize) -> Option<(usize, &[Variable])> {
        let field = |offset: i64| words.get(fp.checked_add_signed(offset as isize / 8)?).copied();
        let above = |address: u64| {
            Some((address.checked_sub(start)? / 8) as usize).filter(|it| (fp..=words.len()).contains(it))
        };
        above(field(CALLER_SP_AT)?)?;
        // From JDK 21 on it is a count of words.
        let locals = field(LOCALS_AT)?;
        let first =
            if self.layout.format.version >= 21 { fp.checked_add(locals as usize)? } else { above(locals)? };
        let (address, bytecode) = (field(METHOD_AT)?, field(BYTECODE_AT)?);
        let (layout, memory) = (self.layout, self.memory);
        let read = || {
            let found = Method::at(address, layout, memory)?;
            let (code, length) = found.code()?;
            let names =
                found.locals(bytecode.checked_sub(code).filter(|it| *it < length)?).unwrap_or_default();
            let method: Rc<str> = found.frame(None)?.function?.into();
            let name = |number| names.iter().find(|it| it.number == number).map(|it| it.name.as_str().into());
            let variable =
                |number| Variable { method: method.clone(), name: name(number), is_compiled: false };
            Some((0..found.local_count()?).map(variable).collect())
        };
        let variables = self.interpreted.entry((address, bytecode)).or_insert_with(read).as_deref()?;
        (first < words.len()).then_some((first, variables))
    }
}
