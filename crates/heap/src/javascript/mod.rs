//! The heap of one isolate of V8, for the census. An object's size is the one that a heap snapshot gives it.

mod build;
mod modules;
mod pages;
mod references;
mod roots;
mod shapes;
mod values;

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use foldhash::HashMap;
use heaptrace_profile::Heap as RuntimeHeap;
use heaptrace_profile::census::Kind;
use heaptrace_profile::collector::Collector;

pub(crate) use self::build::Build;
use self::modules::Modules;
use self::pages::Pages;
pub(crate) use self::pages::{Isolate, isolates};
use self::references::Fields;
use self::shapes::{Builtin, Form, Metadata, Shapes};
use self::values::{ITEMS, LENGTH, Scope, Value, small_integer};
use crate::bitmap::{Bitmap, Marks};
use crate::census::{
    Breadth, Claim, Context, Disturbance, Heap, Hint, Labels, MOVING, MovingHeap, Object, Root, Segment,
    Step, TypeId, Visitor,
};
use crate::reader::{CollectorState, Reader};

/// An array of this size is read with the bulk.
const LARGE_ARRAY: u64 = 8 << 10;

mod rank {
    /// With the global variables.
    pub const OWN_MODULES: u32 = 0;
    pub const OWN_LOCALS: u32 = 1;
    pub const PACKAGES: u32 = 2;
    pub const NODE: u32 = 3;
    pub const HANDLES: u32 = 4;
    pub const SYSTEM: u32 = 5;
    pub const WEAK_VALUES: u32 = 6;
}

/// What an object is to the slot that leads to it.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Plain,
    /// The slot may have something else that looks like a pointer.
    Maybe,
    /// The arrays of an object's properties, of its elements, and of a `Map`'s or a `WeakMap`'s entries.
    Properties,
    Dictionary,
    Globals,
    Elements,
    Pairs,
    WeakPairs,
    /// It is kept only if its key is, which is in the slot before.
    WeakValue,
    /// The slot may have the map of a function's objects instead.
    Prototype,
    /// The slot is the start of a function.
    ModuleOfFunction,
    /// The slot's own address is the object's. A root's has its turn.
    Itself,
    Root,
    /// What the object before this address has outside the heap.
    Outside,
}

impl Target {
    const BITS: u32 = 4;

    /// `shape` is that of the object with these properties.
    #[inline(always)]
    fn hint(self, shape: u32) -> Hint {
        shape << Self::BITS | self as Hint
    }

    #[inline(always)]
    fn of(hint: Hint) -> Self {
        use Target::*;
        const ALL: [Target; 16] = [
            Plain,
            Maybe,
            Properties,
            Dictionary,
            Globals,
            Elements,
            Pairs,
            WeakPairs,
            WeakValue,
            Prototype,
            ModuleOfFunction,
            Itself,
            Root,
            Outside,
            Plain,
            Plain,
        ];
        ALL[hint as usize & 15]
    }
}

/// Those that many objects have.
struct Steps {
    closure: Step,
    prototype: Step,
    global: Step,
    system: Step,
    /// Node.js links the timers of one delay by these properties.
    timer_links: [Step; 2],
    timer: Step,
}

impl Steps {
    fn new(labels: &mut Labels) -> Self {
        let [closure, prototype, next, previous] =
            ["<closure>", "prototype", "_idleNext", "_idlePrev"].map(|it| labels.attribute(Step::SAME, it));
        let [global, timers] =
            ["globalThis", "<pending timers>"].map(|it| labels.step(Segment::Frame(it.into())));
        let (system, timer) = (
            labels.step(Segment::Place("V8's code and metadata".into())),
            labels.then(timers, Segment::Element),
        );
        Self { closure, prototype, global, system, timer_links: [next, previous], timer }
    }
}

pub(crate) struct JavaScriptHeap<'b> {
    build: &'b Build,
    isolate: Isolate,
    pages: Pages,
    shapes: Shapes,
    has_vocabulary: bool,
    has_missed_modules: bool,
    /// The shapes whose maps have been followed.
    followed: Bitmap,
    modules: Modules,
    /// By the address of a scope, and of what a function's closures share.
    variables: HashMap<u64, (Rc<[Step]>, u64)>,
    locals: HashMap<u64, (Step, u32)>,
    function_types: HashMap<u64, TypeId>,
    /// The collector's counts when the roots were listed.
    collections: (u8, u32),
    full_collections: u32,
    steps: Steps,
    /// The starts of the memory of buffers and of external strings.
    pub buffers: Marks,
}

impl<'b> JavaScriptHeap<'b> {
    pub fn new(build: &'b Build, isolate: Isolate, context: &mut Context) -> Result<Self> {
        let (
            shapes,
            followed,
            modules,
            variables,
            locals,
            function_types,
            collections,
            full_collections,
            buffers,
        ) = Default::default();
        let (pages, steps) = (Pages::new(isolate.heap, true), Steps::new(&mut context.labels));
        let mut heap = Self {
            build,
            isolate,
            pages,
            shapes,
            has_vocabulary: false,
            has_missed_modules: false,
            followed,
            modules,
            variables,
            locals,
            function_types,
            collections,
            full_collections,
            steps,
            buffers,
        };
        heap.handles(context).context("the handles of its V8 cannot be found")?;
        Ok(heap)
    }

    /// With all that is resident as unsplit.
    pub fn collector(&self, reader: &mut Reader) -> Collector {
        let goal_bytes =
            self.build.collector.limit(self.isolate.heap, |address, size| reader.number(address, size));
        Collector {
            heap: RuntimeHeap::V8,
            unsplit_bytes: self.isolate.resident_bytes,
            goal_bytes,
            ..Collector::default()
        }
    }

    fn full_collections(&self, reader: &mut Reader) -> u32 {
        reader.int(self.isolate.heap, self.build.collector.full_count).unwrap_or(0)
    }

    #[inline(always)]
    fn is_new_shape(&mut self, index: u32) -> bool {
        self.followed.insert(index.into())
    }

    /// A young root is lost with the next collection, and is then found as any other object is.
    fn is_root(&self, reader: &Reader, address: u64) -> bool {
        self.modules.roots.contains_key(&address)
            && (address & MOVING == 0 || self.collections == reader.collections())
    }

    /// The tagged address that a slot leads to. Zero for none.
    #[inline(always)]
    fn load(&mut self, context: &mut Context, slot: u64, target: Target) -> Option<u64> {
        let word = match target {
            Target::Itself => return Some(slot),
            Target::Root => return Some(if self.is_root(&context.reader, slot) { slot } else { 0 }),
            Target::Prototype | Target::ModuleOfFunction => {
                self.load_indirectly(context, slot & !MOVING, target).map_or(0, |it| it.start + 1)
            }
            _ => context.reader.long(slot & !MOVING, 0)?,
        };
        let address = self.pages.tag(&mut context.reader, word);
        (slot & MOVING == 0 || !context.reader.has_moved).then_some(address)
    }

    fn load_indirectly(&mut self, context: &mut Context, slot: u64, target: Target) -> Option<Value> {
        let reader = &mut context.reader;
        if target == Target::ModuleOfFunction {
            let function = Value::at(reader, slot + 1)?;
            return self.module_of(context, function).map(|(module, _)| module);
        }
        let value = reader.long(slot, 0).and_then(|it| Value::at(reader, it))?;
        if value.kind == self.build.map { value.field(reader, 24) } else { Some(value) }
    }

    /// The index of an object's shape, and its size.
    #[inline(always)]
    fn measure(&mut self, context: &mut Context, start: u64) -> Option<(u32, u64)> {
        let index =
            context.reader.long(start, 0).and_then(|map| self.shapes.find(self.build, context, map))?;
        let (shape, reader) = (&self.shapes.all[index as usize], &mut context.reader);
        if shape.bytes > 0 {
            return Some((index, shape.bytes));
        }
        let word = reader.long(start, LENGTH)?;
        let bytes = match shape.form {
            Form::Characters { width } => ITEMS + (word >> 32) * width,
            Form::Data { header, unit } => header + small_integer(word)? * unit,
            // Its hash is in the same number.
            Form::Properties => ITEMS + 8 * (small_integer(word)? & 1023),
            Form::BigInt => ITEMS + 8 * (word >> 1 & 0xff_ffff),
            Form::Metadata(Metadata::Descriptors) => self.build.descriptors_header + 24 * (word & 0xffff),
            Form::Metadata(Metadata::Feedback) => 56 + 8 * (word & 0xff_ffff),
            Form::Metadata(Metadata::Bytecode) => self.build.bytecode_header + small_integer(word)?,
            Form::Metadata(Metadata::Scope) => {
                Scope::new(self.build, reader, Value { start, kind: shape.kind })?.bytes()
            }
            // A few small kinds of metadata have their sizes in ways of their own.
            _ => ITEMS + 8 * small_integer(word).filter(|it| *it <= 1 << 27).unwrap_or(0),
        };
        Some((index, bytes.next_multiple_of(8)))
    }

    #[inline(always)]
    fn read_object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        let (mut start, target) = (address & !MOVING, Target::of(hint));
        let (mut index, mut bytes) = self.measure(context, start)?;
        // `shift()` moves the start of an array, and leaves a filler of one word behind.
        while bytes == 8 && target == Target::Elements {
            start += 8;
            (index, bytes) = self.measure(context, start)?;
        }
        let shape = &self.shapes.all[index as usize];
        let (mut type_id, mut claim, value) = (shape.type_id, Claim::Sure, Value { start, kind: shape.kind });
        let breadth = match shape.form {
            Form::Characters { .. } | Form::Data { .. } | Form::BigInt | Form::Leaf => Breadth::None,
            Form::Array if bytes >= LARGE_ARRAY => Breadth::Many,
            Form::Context | Form::Module | Form::Object(Builtin::Global)
                if target != Target::Root && self.is_root(&context.reader, address) =>
            {
                claim = Claim::None;
                Breadth::Few
            }
            Form::Object(Builtin::Function) => {
                type_id = self.function_type(context, value).unwrap_or(type_id);
                Breadth::Few
            }
            _ => Breadth::Few,
        };
        let start = start | address & MOVING;
        Some(Object { address: start, start, bytes, type_id, hint, breadth, claim, is_collectable: true })
    }

    /// Closures go by their function's name.
    fn function_type(&mut self, context: &mut Context, function: Value) -> Option<TypeId> {
        const MOST_NAMED: usize = 1 << 16;
        let shared = self.build.shared_of(&mut context.reader, function)?;
        self.function_types.get(&shared.start).copied().or_else(|| {
            let name =
                (self.function_types.len() < MOST_NAMED).then(|| self.describe_function(context, shared))?;
            let type_id = context.labels.type_named(&name, Kind::Class);
            Some(*self.function_types.entry(shared.start).or_insert(type_id))
        })
    }

    #[cold]
    fn outside(&mut self, context: &mut Context, address: u64) -> Option<Object> {
        let owner = (address & !MOVING).checked_sub(8)?;
        let shape = self.measure(context, owner).map(|(index, _)| &self.shapes.all[index as usize])?;
        let (start, bytes, name) = match shape.form {
            Form::External { width } => {
                let (start, length, _) =
                    Value { start: owner, kind: shape.kind }.characters(&mut context.reader)?;
                (Some(start).filter(|_| shape.bytes > 24)?, length * width, "external string data")
            }
            _ => (
                context.reader.long(owner, self.build.buffer_start)?,
                context.reader.long(owner, self.build.buffer_bytes)?,
                "ArrayBuffer data",
            ),
        };
        // Node's own sources are a part of its file.
        (context.reader.is_anonymous(start) && bytes < 1 << 44).then_some(())?;
        self.buffers.insert(start);
        let (start, type_id) = (start | address & MOVING, context.labels.type_named(name, Kind::Class));
        Some(Object { address: start, start, bytes, type_id, breadth: Breadth::None, ..Object::default() })
    }
}

impl Heap for JavaScriptHeap<'_> {
    const MOVES: bool = true;

    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        self.all_roots(context)
    }

    #[inline(always)]
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        let (target, is_moving) = (Target::of(hint), address & MOVING != 0);
        if address == 0 || (is_moving && context.reader.has_moved) {
            return None;
        }
        let object = if target == Target::Outside {
            self.outside(context, address)
        } else {
            self.read_object(context, address, hint)
        };
        if is_moving && context.reader.has_moved {
            return None;
        }
        context.changed += u64::from(object.is_none() && !matches!(target, Target::Maybe | Target::Outside));
        object
    }

    #[inline]
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        let start = object.start & !MOVING;
        let Some(index) =
            context.reader.long(start, 0).and_then(|map| self.shapes.find(self.build, context, map))
        else {
            return;
        };
        let shape = self.shapes.all[index as usize].clone();
        let index = if shape.form == Form::Properties { object.hint >> Target::BITS } else { index };
        Fields { heap: self, context, visitor, object: *object, value: Value { start, kind: shape.kind } }
            .all(&shape, index);
    }

    fn reload(&mut self, context: &mut Context, marks: &mut Marks, slot: u64, hint: Hint) -> Option<u64> {
        let target = Target::of(hint);
        if target == Target::WeakValue && !marks.contains(self.load(context, slot - 8, Target::Plain)?) {
            return Some(0);
        }
        self.load(context, slot, target)
    }
}

impl MovingHeap for JavaScriptHeap<'_> {
    fn begin(&mut self, Context { reader, .. }: &mut Context, is_blind: bool) {
        let [is_active, count] = [self.build.collector.state, self.build.collector.full_count + 4]
            .map(|it| self.isolate.heap + it);
        reader.watch_collector(Some(CollectorState { is_active, count }).filter(|_| !is_blind));
        reader.await_collector(Instant::now() + Duration::from_secs(2));
        let full_collections = self.full_collections(reader);
        let mut roots = std::mem::take(&mut self.modules.missed);
        roots.retain(|_, _| full_collections == self.full_collections);
        (self.collections, self.full_collections) = (reader.collections(), full_collections);
        self.pages = Pages::new(self.isolate.heap, is_blind || !reader.is_live);
        self.shapes.forget();
        (self.followed, self.modules, self.variables, self.locals, self.function_types) = Default::default();
        self.modules.roots = roots;
    }

    /// A full collection empties only a few pages.
    fn disturbance(&mut self, Context { reader, .. }: &mut Context) -> Disturbance {
        reader.forget();
        // Other paths may have taken what a missed module has. The next reading begins with it.
        if !self.modules.missed.is_empty() && !std::mem::replace(&mut self.has_missed_modules, true) {
            return Disturbance::All;
        }
        let has_lost_root = self
            .modules
            .roots
            .iter()
            .any(|(it, (_, rank))| *rank == rank::OWN_MODULES && !self.is_root(reader, *it));
        if self.full_collections(reader) != self.full_collections || has_lost_root {
            Disturbance::Some
        } else {
            Disturbance::None
        }
    }
}
