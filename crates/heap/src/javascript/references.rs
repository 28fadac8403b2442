//! The references of each form of object.

use std::ops::Range;
use std::rc::Rc;

use heaptrace_os::process::contents;
use heaptrace_profile::holders::Runtime;

use super::modules::{PREVIOUS, SCOPE, kind};
use super::shapes::{Builtin, Form, Metadata, Shape};
use super::values::{FIRST_NON_STRING, ITEMS, LENGTH, Scope, Value};
use super::{JavaScriptHeap, Target, rank};
use crate::census::{Collection, Context, Hint, MOVING, Object, Owner, Reference, Segment, Step, Visitor};

const PROPERTIES: u64 = 8;
const ELEMENTS: u64 = 16;
/// Of what a built-in kind of object has, such as a `Map`'s table or an `Array`'s length.
const FIRST_FIELD: u64 = 24;
/// A table with more keys than this is data, whatever they are.
const MOST_KEYS: u64 = 256;

/// Reads one object.
pub(super) struct Fields<'h, 'b, 'c, 'm, 'v, 'l> {
    pub heap: &'h mut JavaScriptHeap<'b>,
    pub context: &'c mut Context<'m>,
    pub visitor: &'v mut Visitor<'l>,
    pub object: Object,
    pub value: Value,
}

impl Fields<'_, '_, '_, '_, '_, '_> {
    #[inline(always)]
    fn at(&mut self, offset: u64, step: Step, hint: Hint) -> Option<Reference> {
        let slot = self.object.start + offset;
        let address = self.heap.load(self.context, slot, Target::of(hint)).filter(|it| *it != 0)?;
        Some(Reference { slot, address, hint, step })
    }

    #[inline(always)]
    fn follow(&mut self, offset: u64, step: Step, target: Target) {
        if let Some(reference) = self.at(offset, step, target.hint(0)) {
            self.visitor.reference(reference);
        }
    }

    #[inline(always)]
    fn follow_all(&mut self, offsets: Range<u64>, step: Step, target: Target) {
        offsets.step_by(8).for_each(|offset| self.follow(offset, step, target));
    }

    /// What it leads to is of V8, or of the program's code, and so no holder's.
    fn follow_last(&mut self, offset: u64, target: Target) {
        if let Some(reference) = self.at(offset, self.heap.steps.system, target.hint(0)) {
            self.as_root(rank::SYSTEM, reference);
        }
    }

    fn as_root(&mut self, rank: u32, reference: Reference) {
        self.visitor.later_as_root(rank, (Runtime::JavaScript, Owner::Library), reference);
    }

    fn named(&mut self, text: &str) -> Step {
        self.context.labels.step(Segment::Field(text.into()))
    }

    fn integer(&mut self, offset: u64) -> Option<u64> {
        self.value.integer(&mut self.context.reader, offset)
    }

    fn field(&mut self, offset: u64) -> Option<Value> {
        self.value.field(&mut self.context.reader, offset)
    }

    fn is_collection(&mut self, length: Option<u64>) {
        self.visitor
            .collection(Step::SAME, Collection { type_id: self.object.type_id, element: None, length });
    }

    /// Memory outside the heap stands in the census under an address within its owner.
    fn outside(&mut self) {
        let address = self.object.start + 8;
        self.visitor.reference(Reference {
            slot: 0,
            address,
            hint: Target::Outside.hint(0),
            step: Step::CUT,
        });
    }

    #[inline]
    pub fn all(&mut self, shape: &Shape, index: u32) {
        let (bytes, target) = (self.object.bytes, Target::of(self.object.hint));
        match shape.form {
            Form::Object(builtin) => self.of_object(shape, index, builtin),
            Form::Rope => self.follow_all(16..bytes, Step::CUT, Target::Plain),
            Form::External { .. } => self.outside(),
            Form::Array => self.of_array(target),
            Form::Properties => {
                let owner = self
                    .heap
                    .shapes
                    .all
                    .get(index as usize)
                    .filter(|_| target == Target::Properties)
                    .cloned();
                let steps =
                    owner.as_ref().and_then(|it| it.properties.get(((it.bytes - it.header) / 8) as usize..));
                self.of_properties(ITEMS..bytes, steps.unwrap_or_default());
            }
            Form::Context => self.of_context(),
            Form::Cell(offset) => self.follow(offset, Step::SAME, Target::Plain),
            Form::Module => _ = self.of_module(),
            Form::Reaction => {
                for offset in (8..bytes).step_by(8) {
                    let is_handler =
                        self.field(offset).is_some_and(|it| self.heap.build.is_function(it.kind));
                    let step = if is_handler { Step::ELEMENT } else { Step::SAME };
                    self.follow(offset, step, Target::Plain);
                }
            }
            Form::Metadata(Metadata::Scope) => {}
            Form::Metadata(Metadata::Bytecode) => {
                self.follow_all(16..self.heap.build.bytecode_header & !7, Step::CUT, Target::Maybe)
            }
            Form::Metadata(Metadata::Feedback) => {
                self.follow_all(16..bytes.saturating_sub(8), Step::CUT, Target::Maybe)
            }
            Form::Metadata(_) => self.follow_all(8..bytes, Step::CUT, Target::Maybe),
            Form::Accessors => {
                (8..bytes).step_by(8).for_each(|offset| self.follow_last(offset, Target::Maybe))
            }
            Form::Other => self.follow_all(8..bytes, Step::SAME, Target::Maybe),
            Form::Characters { .. } | Form::Data { .. } | Form::BigInt | Form::Leaf => {}
        }
    }

    #[inline(always)]
    fn of_properties(&mut self, offsets: Range<u64>, steps: &[Step]) {
        for (index, offset) in offsets.step_by(8).enumerate() {
            match steps.get(index).copied().unwrap_or(Step::ELEMENT) {
                // A variable that has one timer does not keep the others.
                link if self.heap.steps.timer_links.contains(&link) => {
                    self.at(offset, self.heap.steps.timer, Target::Plain.hint(0))
                        .into_iter()
                        .for_each(|it| self.as_root(rank::NODE, it));
                }
                step => self.follow(offset, step, Target::Plain),
            }
        }
    }

    #[inline]
    fn of_object(&mut self, shape: &Shape, index: u32, builtin: Builtin) {
        if self.heap.is_new_shape(index) {
            self.follow_map();
        }
        if builtin == Builtin::Proxy {
            let steps = [".<target>", ".<handler>"].map(|it| self.named(it));
            return self.of_properties(16..32, &steps);
        }
        let table = if builtin == Builtin::Global { Target::Globals } else { Target::Dictionary };
        if let Some(reference) = self.at(
            PROPERTIES,
            Step::SAME,
            if shape.is_dictionary { table.hint(0) } else { Target::Properties.hint(index) },
        ) {
            self.visitor.reference(reference);
            let length = shape
                .is_dictionary
                .then(|| self.field(PROPERTIES)?.integer(&mut self.context.reader, ITEMS))
                .flatten();
            if builtin == Builtin::Plain && length > Some(MOST_KEYS) {
                self.is_collection(length);
            }
        }
        self.follow(ELEMENTS, Step::SAME, Target::Elements);
        self.of_properties(shape.header..shape.bytes, &shape.properties);
        if shape.header > FIRST_FIELD {
            self.of_builtin(builtin, FIRST_FIELD..shape.header);
        }
    }

    /// Once for each map, which leads to the prototype. Maps are old.
    #[cold]
    fn follow_map(&mut self) {
        if let Some(Reference { address, step, .. }) =
            self.at(0, self.heap.steps.system, Target::Plain.hint(0))
        {
            self.as_root(
                rank::SYSTEM,
                Reference { slot: address, address, hint: Target::Itself.hint(0), step },
            );
        }
    }

    fn of_builtin(&mut self, builtin: Builtin, fields: Range<u64>) {
        match builtin {
            Builtin::Array => {
                let length = self.integer(FIRST_FIELD);
                self.is_collection(length);
            }
            Builtin::Map | Builtin::Set => {
                let length =
                    self.field(FIRST_FIELD).and_then(|it| it.integer(&mut self.context.reader, ITEMS));
                self.is_collection(length);
                self.follow(
                    FIRST_FIELD,
                    Step::SAME,
                    if builtin == Builtin::Map { Target::Pairs } else { Target::Elements },
                );
            }
            Builtin::WeakMap => self.follow(FIRST_FIELD, Step::SAME, Target::WeakPairs),
            Builtin::Weak => {}
            Builtin::Function => self.of_function(fields),
            Builtin::BoundFunction => {
                let [function, this, arguments] =
                    [".<function>", ".<this>", ".<arguments>"].map(|it| self.named(it));
                self.of_properties(FIRST_FIELD..FIRST_FIELD + 16, &[function, this]);
                self.follow(FIRST_FIELD + 16, arguments, Target::Elements);
            }
            Builtin::Generator => self.of_generator(fields),
            Builtin::Promise => {
                const PENDING: u64 = 0;
                let is_pending = self.integer(FIRST_FIELD + 8).is_some_and(|flags| flags & 3 == PENDING);
                let step = if is_pending { Step::SAME } else { self.named(".<result>") };
                self.follow(FIRST_FIELD, step, Target::Plain);
            }
            Builtin::Buffer => self.outside(),
            Builtin::View => {
                self.follow_all(fields.start..fields.end.min(FIRST_FIELD + 16), Step::CUT, Target::Maybe)
            }
            Builtin::Global => fields.step_by(8).for_each(|offset| self.follow_last(offset, Target::Maybe)),
            Builtin::Plain | Builtin::Proxy => self.follow_all(fields, Step::SAME, Target::Maybe),
        }
    }

    /// Its module's variables start paths of their own.
    fn of_function(&mut self, fields: Range<u64>) {
        let build = self.heap.build;
        let module = self.heap.module_of(self.context, self.value);
        if let Some((_, script)) = &module
            && let Some(reference) = self.at(0, script.step, Target::ModuleOfFunction.hint(0))
            && !self.heap.is_root(&self.context.reader, reference.address)
        {
            let is_missed = script.rank == rank::OWN_MODULES && reference.address & MOVING == 0;
            self.heap
                .modules
                .missed
                .extend(is_missed.then_some((reference.address, (script.step, script.rank))));
            self.as_root(script.rank, reference);
        }
        for offset in fields.step_by(8) {
            if offset == build.function_context {
                self.follow_inner_context(offset, self.heap.steps.closure);
            } else if offset == build.function_prototype {
                self.follow(offset, self.heap.steps.prototype, Target::Prototype);
            } else {
                self.follow_last(offset, Target::Maybe);
            }
        }
    }

    /// Unless it is a module's context, or the native one around those.
    fn follow_inner_context(&mut self, offset: u64, step: Step) {
        match self.field(offset) {
            Some(native) if native.kind == self.heap.build.first_context + kind::NATIVE => {
                self.follow_last(offset, Target::Plain)
            }
            Some(module) if self.heap.is_module(&mut self.context.reader, module) == Some(true) => {
                self.follow_last(offset, Target::Plain)
            }
            _ => self.follow(offset, step, Target::Plain),
        }
    }

    /// It has its function, its context and its receiver, and further on an array with its other variables.
    fn of_generator(&mut self, fields: Range<u64>) {
        const VARIABLES: u64 = FIRST_FIELD + 48;
        let locals = self
            .field(FIRST_FIELD)
            .and_then(|it| self.heap.locals_of(self.context, it))
            .map_or(Step::SAME, |(step, _)| step);
        for offset in fields.step_by(8) {
            match offset - FIRST_FIELD {
                8 => self.follow_inner_context(offset, locals),
                _ if offset == VARIABLES => self.follow(offset, locals, Target::Elements),
                16 => {
                    let this = self.context.labels.attribute(locals, "this");
                    self.follow(offset, this, Target::Plain);
                }
                _ => self.follow(offset, Step::SAME, Target::Plain),
            }
        }
    }

    fn of_context(&mut self) {
        let (build, bytes) = (self.heap.build, self.object.bytes);
        if self.value.kind == build.first_context + kind::NATIVE {
            // Each links to the next, which it does not keep.
            for offset in (16..bytes).step_by(8) {
                match self.field(offset).filter(|it| it.kind != self.value.kind) {
                    Some(it) if build.classes.get(&it.kind).is_some_and(|it| &**it == "JSGlobalObject") => {
                        self.follow(offset, self.heap.steps.global, Target::Plain);
                    }
                    Some(_) => self.follow(offset, Step::CUT, Target::Maybe),
                    None => {}
                }
            }
            return;
        }
        let (steps, spare) = self.variables().unwrap_or_default();
        let first = bytes.saturating_sub(8 * (steps.len() as u64 + spare)).max(PREVIOUS + 8);
        self.follow_last(SCOPE, Target::Plain);
        self.follow_inner_context(PREVIOUS, Step::SAME);
        // What the handlers of `await` and of a promise keep has no names.
        self.follow_all(PREVIOUS + 8..first, Step::SAME, Target::Plain);
        self.of_properties(first..bytes, &steps);
    }

    /// The steps of a context's variables, and how many slots follow them.
    fn variables(&mut self) -> Option<(Rc<[Step]>, u64)> {
        let info = self.field(SCOPE)?;
        if let Some(known) = self.heap.variables.get(&info.start) {
            return Some(known.clone());
        }
        let Context { reader, labels, .. } = &mut *self.context;
        let scope =
            Scope::new(self.heap.build, reader, info).filter(|it| 8 * it.count < self.object.bytes)?;
        let mark = if self.heap.is_module(reader, self.value) == Some(true)
            || Target::of(self.object.hint) == Target::Root
        {
            ':'
        } else {
            '.'
        };
        let step = |name: Option<String>| {
            name.map_or(Step::ELEMENT, |name| labels.step(Segment::Field(format!("{mark}{name}").into())))
        };
        let steps = scope.names(reader).into_iter().map(step).collect();
        Some(
            self.heap
                .variables
                .entry(info.start)
                .or_insert((steps, scope.has_own_name_in_context().into()))
                .clone(),
        )
    }

    /// Its table has the names of all its exports, with those that it passes on from other modules.
    fn of_module(&mut self) -> Option<()> {
        let bytes = self.object.bytes;
        (8..bytes).step_by(8).for_each(|offset| self.follow_last(offset, Target::Maybe));
        let (_, own) = self.heap.code_of_module(self.context, self.value, bytes)?;
        let (own, table) = (self.field(own)?, self.field(8)?);
        let reader = &mut self.context.reader;
        let cells = Vec::from_iter(
            (0..own.integer(reader, LENGTH)?.min(1 << 16))
                .filter_map(|it| reader.long(own.start, ITEMS + 8 * it)),
        );
        for key in (3..table.integer(reader, LENGTH)?.min(1 << 18)).step_by(2).map(|it| ITEMS + 8 * it) {
            let reader = &mut self.context.reader;
            let cell = reader.long(table.start, key + 8).filter(|it| cells.contains(it));
            if let Some((cell, name)) = cell.zip(table.field(reader, key).and_then(|it| it.text(reader))) {
                // Cells are old.
                let (address, step) = (self.heap.pages.tag(reader, cell), self.named(&format!(":{name}")));
                self.visitor.reference(Reference { slot: 0, address, hint: Target::Plain.hint(0), step });
            }
        }
        Some(())
    }

    fn of_array(&mut self, target: Target) {
        let end = self.object.bytes;
        match target {
            Target::Elements => self.follow_all(ITEMS..end, Step::ELEMENT, Target::Plain),
            // After three counts and the buckets, each entry has a key, a value and a link.
            Target::Pairs => {
                let first = ITEMS + 8 * (3 + self.integer(ITEMS + 16).unwrap_or(0));
                let shows_keys =
                    contents::are_shown() && self.visitor.is_near() && self.integer(ITEMS) <= Some(MOST_KEYS);
                for key in (first..end.saturating_sub(16)).step_by(24) {
                    let text = shows_keys
                        .then(|| {
                            self.field(key)
                                .filter(|it| it.kind < FIRST_NON_STRING)?
                                .text(&mut self.context.reader)
                        })
                        .flatten();
                    let step = text.map_or(Step::ELEMENT, |it| self.named(&format!(".get({it:?})")));
                    self.follow(key, Step::KEY, Target::Plain);
                    self.follow(key + 8, step, Target::Plain);
                }
            }
            Target::WeakPairs => {
                let step =
                    self.context.labels.step(Segment::Place("the WeakMap entries of live keys".into()));
                for value in (ITEMS + 32..end).step_by(16) {
                    // A value can be the key of another entry.
                    for rank in [rank::WEAK_VALUES, rank::WEAK_VALUES + 1] {
                        self.at(value, step, Target::WeakValue.hint(0))
                            .into_iter()
                            .for_each(|it| self.as_root(rank, it));
                    }
                }
            }
            Target::Dictionary => {
                let has_names = self.integer(ITEMS) <= Some(MOST_KEYS);
                for key in
                    (ITEMS + 8 * (3 + self.heap.build.dictionary_prefix)..end.saturating_sub(16)).step_by(24)
                {
                    self.follow(key, Step::CUT, Target::Plain);
                    if let Some(value) = self.at(key + 8, Step::ELEMENT, Target::Plain.hint(0)) {
                        let step = has_names
                            .then(|| self.field(key))
                            .flatten()
                            .map_or(Step::ELEMENT, |it| self.heap.shapes.step_of(self.context, it));
                        self.visitor.reference(Reference { step, ..value });
                    }
                }
            }
            // Each has a cell, which has its name.
            Target::Globals => {
                for offset in (ITEMS..end).step_by(8) {
                    if let Some(cell) = self.at(offset, Step::ELEMENT, Target::Plain.hint(0)) {
                        let name = self.field(offset).and_then(|it| it.field(&mut self.context.reader, 8));
                        let step =
                            name.map_or(Step::ELEMENT, |it| self.heap.shapes.step_of(self.context, it));
                        self.visitor.reference(Reference { step, ..cell });
                    }
                }
            }
            _ => self.follow_all(ITEMS..end, Step::SAME, Target::Maybe),
        }
    }
}
