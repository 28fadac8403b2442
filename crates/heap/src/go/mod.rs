//! The heap of Go, for the census, and the samples that its runtime keeps.
//!
//! An object's size is that of its block, as `runtime.MemStats` counts it. A pointer's declared type says what its object
//! is, once the block has borne that out. Where no type is declared, the collector's own bits say which words are pointers.

mod collector;
mod descriptors;
mod finalizers;
mod globals;
mod goroutines;
mod guess;
mod layouts;
mod locals;
mod maps;
mod objects;
mod process;
mod references;
mod samples;
mod sampling;
mod spans;
mod stacks;
mod variables;

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context as _, Result};
use foldhash::HashMap;
use heaptrace_binary::runtime::go::short_name;
use heaptrace_binary::types::Types;
use heaptrace_profile::census::Kind;

use self::collector::Controller;
use self::globals::Variable;
use self::guess::Guesses;
use self::layouts::{Layouts, Target};
use self::locals::Stacks;
pub(crate) use self::process::Process;
pub use self::samples::Figures;
pub use self::sampling::{Sampler, Samples};
use self::stacks::Unwinder;
use crate::bitmap::Marks;
use crate::census::{Context, Heap, Hint, LISTED, Object, Outcome, Root, TypeId, Visitor};
use crate::native::Native;
use crate::reader::Reader;

/// The hints from here on are Go's, and the others the native heap's.
const FIRST_HINT: Hint = 1 << 31;

/// The ranks of the roots. The native ones come later.
mod rank {
    pub const OWN_VARIABLES: u32 = 0;
    /// With the variables of other people's packages.
    pub const OWN_GOROUTINES: u32 = 1;
    pub const STANDARD_LIBRARY: u32 = 2;
    /// They get only what nothing else keeps, which is what they cost.
    pub const PILES: u32 = 3;
    /// With the goroutines that have ended.
    pub const TIMERS: u32 = 4;
    pub const RUNTIME: u32 = 5;
    pub const FINALIZERS: u32 = 6;
}

pub(crate) struct GoHeap<'a> {
    process: Process,
    /// What cgo's calls have allocated, if that is much.
    native: Option<Native<'a>>,
    types: Option<Rc<Types>>,
    /// The variables that have pointers.
    data: [Range<u64>; 2],
    layouts: Layouts,
    guesses: Guesses,
    variables: Vec<Variable>,
    stacks: Stacks,
    controller: Option<Controller>,
    /// By the first word of an interface: what its second points to, and the descriptor of the interface or zero.
    dynamic: HashMap<u64, Option<(Hint, u64)>>,
    /// What a report calls those collections.
    slice: TypeId,
    map: TypeId,
}

#[inline(always)]
fn word(reader: &mut Reader, address: u64) -> Option<u64> {
    reader.array(address).map(u64::from_le_bytes)
}

impl<'a> GoHeap<'a> {
    pub fn new(
        mut process: Process,
        types: Option<Rc<Types>>,
        native: Option<Native<'a>>,
        context: &mut Context,
    ) -> Result<Self> {
        let data =
            process.image.program.functions.sections.pointers.each_ref().map(|it| process.image.loaded(it));
        let [slice, map] = ["slice", "map"].map(|name| context.labels.type_named(name, Kind::Class));
        let (layouts, guesses, variables, dynamic) = Default::default();
        let stacks = Stacks::new(
            Unwinder::new(&mut process, &mut context.reader).context("its goroutines have unknown fields")?,
        );
        let controller = process.controller(&mut context.reader);
        Ok(Self {
            process,
            native,
            types,
            data,
            layouts,
            guesses,
            variables,
            stacks,
            controller,
            dynamic,
            slice,
            map,
        })
    }

    /// Adds the goroutines and the state of the collector.
    pub fn complete(&mut self, context: &mut Context, outcome: &mut Outcome) {
        outcome.holdings.goroutines = self.stacks.groups(&outcome.roots);
        outcome.holdings.collector =
            self.process.collector(&mut context.reader, &outcome.holdings, outcome.collectable_bytes);
    }

    /// Of the function that has this address.
    fn function_name(&self, address: u64) -> &str {
        let image = &self.process.image;
        image.program.functions.at(address.wrapping_sub(image.bias)).map_or("?", |(name, _)| short_name(name))
    }
}

impl Heap for GoHeap<'_> {
    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        let mut roots = self.roots_of_globals(context);
        roots.extend(self.roots_of_goroutines(context));
        roots.extend(self.native.iter_mut().flat_map(|native| native.roots(context)));
        roots
    }

    #[inline]
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        match hint {
            LISTED if let Some(block) = self.process.spans.find(&mut context.reader, address) => {
                Some(self.garbage(context, &block))
            }
            FIRST_HINT..LISTED => self.go_object(context, address, hint),
            _ => self.native.as_mut()?.object(context, address, hint),
        }
    }

    #[inline]
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        if object.hint < FIRST_HINT {
            return self.native.iter_mut().for_each(|native| native.references(context, object, visitor));
        }
        let range = object.address..object.start + object.bytes;
        match self.layouts.get(object.hint).target {
            Target::Value(_) | Target::Declared(_) => self.of_value(context, range, object.hint, visitor),
            Target::Elements(_) => self.of_elements(context, range, object.hint, visitor),
            Target::Unknown(origin) => self.of_untyped(context, range, origin, visitor),
            Target::Map(_) => _ = self.of_map(context, object.address, object.hint, visitor),
            Target::Channel => _ = self.of_channel(context, object, visitor),
            Target::Closure(code) => self.of_closure(context, range, code, visitor),
            Target::Goroutine => _ = self.of_goroutine(context, object.address, visitor),
            Target::Variable => self.of_variable(context, object.address, visitor),
            Target::Text => {}
        }
    }

    fn last_collection(&mut self, context: &mut Context) -> u64 {
        self.controller.as_ref().and_then(|it| context.reader.memory.word(it.marked_at)).unwrap_or(0)
    }

    fn unmarked(
        &mut self,
        context: &mut Context,
        batch: usize,
        marks: &mut Marks,
        starts: &mut Vec<u64>,
    ) -> bool {
        let Some(later) = batch.checked_sub(self.process.spans.batches()) else {
            self.process.spans.unmarked(&mut context.reader, batch, marks, starts);
            return true;
        };
        self.native.as_mut().is_some_and(|native| native.unmarked(context, later, marks, starts))
    }
}
