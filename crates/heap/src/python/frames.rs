//! The variables of Python's functions: those that run, those that are suspended, and the closures of the others.

use std::rc::Rc;

use heaptrace_common::python::ABSENT;

use super::classes::Base;
use super::{ANY, NAMESPACE, OBJECT, PythonHeap, refer};
use crate::census::{Context, Reference, Segment, Step, Visitor};

const MOST_VARIABLES: u64 = 1 << 16;
/// Where a frame has the top of its stack, in each version's way, and up to 3.10 the stack's bottom.
const STACK_TOP: u64 = 64;
const CELL_VALUE: u64 = 16;
const OWNED_BY_C: u8 = 3;

/// What a code object says of its frames.
pub(super) struct Code {
    /// With its module.
    pub name: String,
    pub file: String,
    /// To the frame.
    pub step: Step,
    /// The string that names each variable.
    variables: Vec<u64>,
    stack_size: u64,
}

impl Code {
    pub fn slots(&self) -> u64 {
        self.variables.len() as u64 + self.stack_size
    }
}

impl PythonHeap<'_> {
    /// The items of a tuple that is not long.
    fn items(&mut self, context: &mut Context, tuple: u64) -> Option<Vec<u64>> {
        let class = self.class(context, tuple).filter(|it| it.base == Base::Tuple)?;
        let length = context.reader.field(tuple, 16).filter(|it| *it <= MOST_VARIABLES)?;
        (0..length).map(|index| context.reader.field(tuple, class.base_size + 8 * index)).collect()
    }

    /// The code of a frame, which up to 3.10 is an object too.
    pub(super) fn code_of(&mut self, context: &mut Context, frame: u64) -> Option<Rc<Code>> {
        let code = context.reader.field(frame, self.offsets.frame_code.into())? & !1;
        if let Some(known) = self.codes.get(&code) {
            return Some(known.clone());
        }
        let variables = self.variables(context, code)?;
        let [name, file] = [self.layout.code_name, self.offsets.code_file.into()].map(|offset| {
            let text = context.reader.field(code, offset)?;
            self.text(context, text, 1000)
        });
        let globals = context.reader.field(frame, self.layout.frame_globals)?;
        let module = self.module_names.get(&globals).map(|name| format!("{name}.")).unwrap_or_default();
        let name = module + &name?;
        let step = context.labels.step(Segment::Frame(format!("{name}.<locals>").into()));
        let stack_size = context.reader.number(code + self.layout.code_stack_size, 4)?.min(MOST_VARIABLES);
        let found = Rc::new(Code { name, file: file.unwrap_or_default(), step, variables, stack_size });
        self.codes.insert(code, found.clone());
        Some(found)
    }

    fn variables(&mut self, context: &mut Context, code: u64) -> Option<Vec<u64>> {
        self.is(context, code, Base::Code).then_some(())?;
        let offsets = self.layout.code_variables;
        let names = |offset: &u64| {
            let tuple = context.reader.field(code, *offset)?;
            self.items(context, tuple)
        };
        Some(offsets.iter().map(names).collect::<Option<Vec<_>>>()?.concat())
    }

    /// How much of a frame's stack is known to be in use. Of one that is running, that is nothing.
    fn stack_depth(&self, context: &mut Context, frame: u64, bottom: u64) -> Option<u64> {
        let reader = &mut context.reader;
        let depth = match self.layout.minor {
            ..=9 => reader.field(frame, STACK_TOP + 8)?.checked_sub(bottom)? / 8,
            10 => reader.number(frame + STACK_TOP + 16, 4)?,
            11..=13 => {
                (frame + self.layout.frame_variables + 8 * reader.number(frame + STACK_TOP, 4)?)
                    .checked_sub(bottom)?
                    / 8
            }
            _ => reader.field(frame, STACK_TOP)?.checked_sub(bottom)? / 8,
        };
        (depth <= MOST_VARIABLES).then_some(depth)
    }

    pub(super) fn of_frame(
        &mut self,
        context: &mut Context,
        frame: u64,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let code = self.code_of(context, frame)?;
        let first = frame + self.layout.frame_variables;
        for (slot, name) in (first..).step_by(8).zip(&code.variables) {
            let step = self.attribute(context, code.step, *name).unwrap_or(code.step);
            self.of_variable(context, slot, step, visitor)?;
        }
        let bottom = first + 8 * code.variables.len() as u64;
        let depth = self.stack_depth(context, frame, bottom);
        for slot in (0..depth.unwrap_or(code.stack_size).min(code.stack_size)).map(|index| bottom + 8 * index)
        {
            let address = untagged(context.reader.word(slot)?);
            if depth.is_some() {
                refer(visitor, slot, address, OBJECT, code.step);
            } else if self.native.zones.contains(address) {
                visitor.doubtful_reference(Reference { slot: 0, address, hint: ANY, step: code.step });
            }
        }
        // The globals of code that `exec` runs are no module's. A class's body has its own variables in the next.
        let locals = self.layout.frame_globals + if self.layout.minor >= 11 { 16 } else { 8 };
        for offset in [self.layout.frame_globals, locals] {
            let dict = context.reader.field(frame, offset).filter(|it| !self.modules.contains(it));
            refer(visitor, 0, dict.unwrap_or(0), NAMESPACE, code.step);
        }
        refer(
            visitor,
            0,
            untagged(context.reader.field(frame, self.offsets.frame_code.into())?),
            OBJECT,
            Step::INSIDE,
        );
        Some(())
    }

    /// `None` once it has ended.
    pub(super) fn frame_of_generator(&mut self, context: &mut Context, generator: u64) -> Option<u64> {
        /// From its frame back to its state, which is positive once it is over.
        const TO_STATE: u64 = 5;
        let at = generator + self.layout.generator_frame;
        if self.layout.minor <= 10 {
            return context.reader.word(at).filter(|frame| *frame != 0);
        }
        context.reader.array(at - TO_STATE).filter(|[state]| state.cast_signed() <= 0).map(|_| at)
    }

    /// From 3.11 a frame object has the frame in itself once the call is over, as in a traceback.
    pub(super) fn frame_of_object(&mut self, context: &mut Context, object: u64, size: u64) -> Option<u64> {
        const FRAME: u64 = 24;
        if self.layout.minor <= 10 {
            return Some(object);
        }
        context.reader.field(object, FRAME).filter(|frame| (object..object + size).contains(frame))
    }

    pub(super) fn of_closure(
        &mut self,
        context: &mut Context,
        function: u64,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let closure =
            context.reader.field(function, self.layout.function_defaults + 16).filter(|it| *it != 0)?;
        let (cells, code) =
            (self.items(context, closure)?, context.reader.field(function, self.layout.function_code)?);
        let (names, before) =
            (self.variables(context, code)?, context.labels.attribute(Step::SAME, "<closure>"));
        for (cell, name) in cells.into_iter().rev().zip(names.into_iter().rev()) {
            let step = self.attribute(context, before, name).unwrap_or(before);
            self.of_cell(context, cell, step, visitor);
        }
        refer(visitor, 0, closure, OBJECT, Step::INSIDE);
        Some(())
    }

    pub(super) fn of_cell(
        &mut self,
        context: &mut Context,
        cell: u64,
        step: Step,
        visitor: &mut Visitor,
    ) -> Option<()> {
        refer(visitor, cell.wrapping_add(CELL_VALUE), context.reader.field(cell, CELL_VALUE)?, OBJECT, step);
        refer(visitor, 0, cell, OBJECT, Step::INSIDE);
        Some(())
    }

    /// One that an inner function uses is kept in a cell.
    fn of_variable(
        &mut self,
        context: &mut Context,
        slot: u64,
        step: Step,
        visitor: &mut Visitor,
    ) -> Option<()> {
        match untagged(context.reader.word(slot)?) {
            0 => {}
            cell if self.is(context, cell, Base::Cell) => self.of_cell(context, cell, step, visitor)?,
            value => refer(visitor, slot, value, OBJECT, step),
        }
        Some(())
    }

    /// The frames of a thread, from the outermost. They come and go as they are read, so a chain that makes no sense
    /// is read again.
    pub(super) fn frames_of_thread(&mut self, context: &mut Context, thread: u64) -> Vec<(u64, Rc<Code>)> {
        const TRIES: usize = 20;
        const DEEPEST: usize = 2000;
        let (offsets, mut best) = (self.offsets, Vec::new());
        for _ in 0..TRIES {
            context.reader.forget();
            let mut next = context.reader.field(thread, offsets.thread_frame.into());
            if offsets.cframe_frame != ABSENT {
                next = next.and_then(|it| context.reader.field(it, offsets.cframe_frame.into()));
            }
            let (mut frames, mut steps) = (Vec::new(), 0..DEEPEST);
            while let Some(frame) = next.filter(|it| (1..1 << 60).contains(it) && steps.next().is_some()) {
                // From 3.12 each call from C has a frame of its own, most of which is not set.
                let owner = (offsets.frame_owner != ABSENT)
                    .then(|| context.reader.array(frame + u64::from(offsets.frame_owner)));
                let is_pythons = owner.flatten().is_none_or(|[owner]| owner < OWNED_BY_C);
                frames.extend(
                    is_pythons.then(|| self.code_of(context, frame)).flatten().map(|code| (frame, code)),
                );
                next = context.reader.field(frame, offsets.frame_previous.into());
            }
            // Two walks that end at one frame have both reached the first.
            let agrees = frames.last().map(|it| it.0) == best.last().map(|it: &(u64, _)| it.0);
            if frames.len() >= best.len() {
                best = frames;
            }
            if !context.reader.is_live || (agrees && next == Some(0)) {
                break;
            }
        }
        best.reverse();
        best
    }
}

/// From 3.14 the lowest bit marks a borrowed reference, and the lowest two a small number.
fn untagged(word: u64) -> u64 {
    if word & 3 == 3 { 0 } else { word & !1 }
}
