//! HotSpot's heap, for the census. An object's size is the one that `jcmd GC.class_histogram` counts.

mod classes;
mod fields;
mod loaders;
mod references;
mod roots;
mod spaces;
mod vm;

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use foldhash::{HashMap, HashSet};
use heaptrace_profile::census::{Kind, Source};
use heaptrace_profile::collector::{Collector, Loaders};
use heaptrace_profile::{Heap as RuntimeHeap, JavaAuthor};

use self::classes::{Classes, Role, Shape};
use self::loaders::Loader;
use self::spaces::Spaces;
pub(crate) use self::vm::Vm;
use crate::bitmap::Marks;
use crate::census::{
    Breadth, Claim, Context, Disturbance, Heap, Hint, MOVING, MovingHeap, NOWHERE, Object, Outcome, Root,
    Step, Visitor,
};
use crate::reader::Reader;

/// An array of so many references is read with the bulk, and a hash table of the second length is watched.
const LARGE_ARRAY: u64 = 1 << 10;
const LARGE_TABLE: u64 = 1 << 14;
const METASPACE: &str = "metaspace of ";

mod rank {
    pub const OWN_FIELDS: u32 = 0;
    pub const THREAD_LOCALS: u32 = 1;
    pub const OWN_LOCALS: u32 = 2;
    pub const LIBRARIES: u32 = 3;
    pub const JDK: u32 = 4;
    /// Their other fields.
    pub const THREADS: u32 = 5;
    pub const LIBRARY_LOCALS: u32 = 5;
    pub const LOADERS: u32 = 5;
    pub const HANDLES: u32 = 6;
    pub const SYSTEM: u32 = 6;
    pub const STACKS: u32 = 7;
    pub const SOFT: u32 = 8;
    pub const UNUSED_BUFFERS: u32 = 9;
}

/// A reference's hint.
#[derive(Clone, Copy)]
struct Way {
    slot: Slot,
    target: Target,
}

/// How a slot has its pointer.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Field,
    Wide,
    /// As on a stack, where a word may only look like one.
    MaybeField,
    MaybeWide,
    /// Its own address stands for the target.
    Itself,
}

/// What an object is to the one that refers to it.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Plain,
    Part(Part),
    /// A class, a loader or a thread, at its own turn.
    Root,
    /// What the object before this address has outside the heap.
    Buffer,
    Metaspace,
}

/// Of a collection.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Nodes,
    NodesOfSet,
    Elements,
}

impl Way {
    const SLOTS: [Slot; 5] = [Slot::Field, Slot::Wide, Slot::MaybeField, Slot::MaybeWide, Slot::Itself];
    const TARGETS: [Target; 7] = [
        Target::Plain,
        Target::Part(Part::Nodes),
        Target::Part(Part::NodesOfSet),
        Target::Part(Part::Elements),
        Target::Root,
        Target::Buffer,
        Target::Metaspace,
    ];
    /// An object's hint has its class above these.
    const BITS: u32 = 6;

    fn field(target: Target) -> Self {
        Self { slot: Slot::Field, target }
    }

    fn handle(target: Target) -> Self {
        Self { slot: Slot::Wide, target }
    }

    #[inline(always)]
    fn of(hint: Hint) -> Self {
        Self { slot: Self::SLOTS[hint as usize >> 3 & 7], target: Self::TARGETS[hint as usize & 7] }
    }
}

impl From<Way> for Hint {
    #[inline(always)]
    fn from(way: Way) -> Self {
        (way.slot as Self) << 3 | Way::TARGETS.iter().position(|it| *it == way.target).unwrap_or(0) as Self
    }
}

/// A large hash table, as it was read.
struct Table {
    elements: Range<u64>,
    filled: u64,
}

pub(crate) struct JavaHeap {
    vm: Vm,
    spaces: Spaces,
    classes: Classes,
    /// The loaders whose static fields are roots, and the others, by their `ClassLoaderData`.
    current: HashSet<u64>,
    disposable: HashMap<u64, Rc<Loader>>,
    /// By its hash: the path of a thread-local, and who declared it.
    thread_locals: HashMap<u32, (Step, JavaAuthor)>,
    /// By class and name: the offset of a field, and whether it is a `long`.
    primitives: HashMap<(u64, &'static str), Option<(u64, bool)>>,
    tables: HashMap<u64, Table>,
    /// The starts of the direct buffers' memory.
    pub buffers: Marks,
}

impl JavaHeap {
    pub fn new(vm: Vm, reader: &mut Reader) -> Result<Self> {
        let (spaces, mut classes) = (Spaces::new(&vm, reader)?, Classes::default());
        let first = reader.long(vm.layout.first_loader, 0);
        let any_class = reader
            .linked(first, vm.layout.loader_next)
            .into_iter()
            .rev()
            .find_map(|it| reader.long(it, vm.layout.loader_classes).filter(|it| *it != 0));
        classes.object = any_class
            .and_then(|it| reader.long(it, vm.offsets.class_first_super))
            .context("its JVM's classes cannot be read")?;
        let (current, disposable, thread_locals, primitives, tables, buffers) = Default::default();
        Ok(Self { vm, spaces, classes, current, disposable, thread_locals, primitives, tables, buffers })
    }

    /// Why its objects cannot be read, if so.
    pub fn obstacle(&self) -> Option<String> {
        let name = self.spaces.name;
        self.spaces.is_concurrent().then(|| {
            format!("{name} moves objects while the program runs, so they cannot be followed from outside")
        })
    }

    /// With all that is in use as unsplit.
    pub fn collector(&self, reader: &mut Reader) -> Collector {
        reader.await_collector(Instant::now() + Duration::from_millis(200));

        Collector {
            heap: RuntimeHeap::Java,
            name: Some(self.spaces.name.into()),
            unsplit_bytes: self.spaces.used(&self.vm, reader).unwrap_or(0),
            goal_bytes: self.vm.largest_heap(reader),
            ..Collector::default()
        }
    }

    /// Those that should have gone and were reached.
    pub fn loaders(outcome: &Outcome) -> Vec<Loaders> {
        let loaders = outcome.types.iter().filter_map(|group| {
            let held_by = group
                .holders
                .first()
                .and_then(|it| if let Source::Root(path) = &it.root { Some(path.clone()) } else { None });
            Some(Loaders {
                type_name: group.description.strip_prefix(METASPACE)?.into(),
                count: group.tally.count,
                metaspace_bytes: group.tally.bytes,
                held_by,
            })
        });
        let mut loaders = Vec::from_iter(loaders);
        loaders.sort_by_key(|it| std::cmp::Reverse(it.metaspace_bytes));
        loaders
    }

    /// The tagged address that a slot has. Zero for none.
    #[inline(always)]
    fn load(&mut self, reader: &mut Reader, slot: u64, way: Way) -> Option<u64> {
        let address = match way.slot {
            Slot::Field | Slot::MaybeField => self.vm.pointer(reader, slot & !MOVING, 0)?,
            Slot::Wide | Slot::MaybeWide => reader.long(slot & !MOVING, 0)?,
            Slot::Itself => return Some(slot),
        };
        self.spaces.keep_up(&self.vm, reader);
        let is_object = self.vm.reserved.contains(&address) && address & (self.vm.alignment - 1) == 0;
        (slot & MOVING == 0 || !reader.has_moved)
            .then(|| if is_object { self.spaces.tag(address) } else { 0 })
    }

    #[inline(always)]
    fn read_object(&mut self, context: &mut Context, address: u64, way: Way) -> Option<Object> {
        let start = address & !MOVING;
        let index = self
            .vm
            .class_of(&mut context.reader, start)
            .and_then(|it| self.classes.find(&self.vm, context, it))?;
        let (class, reader, mut claim) =
            (&self.classes.all[index as usize], &mut context.reader, Claim::Sure);
        let (bytes, breadth) = match class.shape {
            Shape::Array { header, element_bits, has_references } => {
                let length = self.vm.length_of(reader, start)?;
                let breadth = if length >= LARGE_ARRAY { Breadth::Many } else { Breadth::Few };
                (header + (length << element_bits), if has_references { breadth } else { Breadth::None })
            }
            Shape::Instance { bytes } if class.role == Role::Plain => {
                let is_leaf = class.fields.is_empty() && !self.disposable.contains_key(&class.loader);
                (bytes, if is_leaf { Breadth::None } else { Breadth::Few })
            }
            Shape::Instance { bytes } => {
                let (is_root, bytes) = match class.role {
                    Role::Mirror => {
                        let loader = reader
                            .long(start, self.vm.mirror_class)
                            .and_then(|it| reader.long(it, self.vm.layout.class_loader));
                        (
                            loader.is_some_and(|it| self.current.contains(&it)),
                            8 * u64::from(reader.int(start, self.vm.mirror_words)?),
                        )
                    }
                    Role::Loader => (
                        self.data_of(reader, start, bytes).is_some_and(|it| self.current.contains(&it)),
                        bytes,
                    ),
                    Role::Thread { native } => (reader.long(start, native)? != 0, bytes),
                    // A bit for each place of a pointer follows the frames.
                    Role::Stack { words, .. } => {
                        let frames = 8 * u64::from(reader.int(start, words)?);
                        (false, bytes + frames + 8 * (frames / self.vm.pointer_bytes()).div_ceil(64))
                    }
                    _ => (false, bytes),
                };
                claim = if is_root && way.target != Target::Root { Claim::None } else { Claim::Sure };
                (bytes, Breadth::Few)
            }
        };
        let (bytes, hint) = (
            (bytes + self.vm.alignment - 1) & !(self.vm.alignment - 1),
            index << Way::BITS | Hint::from(way),
        );
        let object = Object {
            address,
            start: address,
            bytes,
            type_id: class.type_id,
            hint,
            breadth,
            claim,
            is_collectable: true,
        };
        (bytes <= self.vm.reserved.end.saturating_sub(start)).then_some(object)
    }

    /// A word that only looks like a pointer can lead into the middle of an object, where a number may look like a class.
    #[cold]
    fn has_header(&self, reader: &mut Reader, start: u64) -> bool {
        const UNLOCKED: u64 = 1;
        reader.long(start, 0).is_some_and(|mark| match mark & 3 {
            _ if self.vm.has_compact_headers() => mark & 3 != 3 && mark >> 7 & 15 == 0,
            UNLOCKED => mark >> 47 == 0 && mark & 0x80 == 0 || mark & 7 == 5,
            // Then the word may lead to the lock.
            lock => {
                lock != 3
                    && (mark >> 42 == 0 && self.vm.layout.format.version >= 21
                        || reader.long(mark & !7, 0).is_some())
            }
        })
    }

    /// The memory that the object at `owner` has outside the heap.
    #[cold]
    fn outside(&mut self, context: &mut Context, address: u64, target: Target) -> Option<Object> {
        let owner = self.read_object(context, address.checked_sub(8)?, Way::field(Target::Root))?;
        let (class, at, reader) = (
            &self.classes.all[(owner.hint >> Way::BITS) as usize],
            owner.start & !MOVING,
            &mut context.reader,
        );
        let (start, bytes, name) = match (target, class.role) {
            (
                Target::Buffer,
                Role::Buffer { address, capacity, .. } | Role::Deallocator { address, capacity },
            ) => {
                let start = reader.long(at, address).filter(|it| reader.is_anonymous(*it))?;
                self.buffers.insert(start);
                (start, reader.int(at, capacity)?.into(), "direct buffer memory".into())
            }
            _ => {
                let loader = self.disposable.get(&self.data_of(reader, at, owner.bytes)?)?;
                // It lies in many pieces, so it gets an address that no memory has.
                (
                    loader.address | NOWHERE,
                    loader.metaspace(&self.vm, reader),
                    format!("{METASPACE}{}", loader.type_name),
                )
            }
        };
        let (start, type_id) = (start | address & MOVING, context.labels.type_named(&name, Kind::Class));
        Some(Object { address, start, bytes, type_id, breadth: Breadth::None, ..Object::default() })
    }
}

impl Heap for JavaHeap {
    const MOVES: bool = true;

    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        self.all_roots(context)
    }

    #[inline(always)]
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        let (way, is_moving) = (Way::of(hint), address & MOVING != 0);
        if is_moving && context.reader.has_moved {
            return None;
        }
        let object = match way.slot {
            Slot::Field | Slot::Wide => self.read_object(context, address, way),
            Slot::Itself => self.outside(context, address, way.target),
            _ => self
                .has_header(&mut context.reader, address & !MOVING)
                .then(|| self.read_object(context, address, way))?,
        };
        self.spaces.keep_up(&self.vm, &mut context.reader);
        if is_moving && context.reader.has_moved {
            return None;
        }
        let object = object.filter(|_| !self.spaces.is_stale(address));
        context.changed +=
            u64::from(object.is_none() && address != 0 && matches!(way.slot, Slot::Field | Slot::Wide));
        object
    }

    #[inline]
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        let (class, target) =
            (self.classes.all[(object.hint >> Way::BITS) as usize].clone(), Way::of(object.hint).target);
        match class.shape {
            Shape::Instance { .. } => self.of_instance(context, object, &class, target, visitor),
            Shape::Array { .. } => self.of_array(context, object, &class, target, visitor),
        }
    }

    fn reload(&mut self, context: &mut Context, _: &mut Marks, slot: u64, hint: Hint) -> Option<u64> {
        let address = self.load(&mut context.reader, slot, Way::of(hint));
        let is_lost = self.vm.reserved.contains(&slot) && self.spaces.is_stale(slot);
        context.changed += u64::from(is_lost);
        address.filter(|_| !is_lost)
    }
}

impl MovingHeap for JavaHeap {
    fn begin(&mut self, Context { reader, .. }: &mut Context, is_blind: bool) {
        reader.watch_collector(Some(self.spaces.state).filter(|_| !is_blind));
        // The spaces are in order only between two collections.
        for _ in 0..4 {
            reader.await_collector(Instant::now() + Duration::from_secs(2));
            self.spaces.begin(&self.vm, reader, is_blind || !reader.is_live);
            if !reader.has_moved {
                break;
            }
        }
        self.tables.clear();
    }

    /// A hash table that grows moves its nodes to a new array, which is a loss like that from a collection.
    fn disturbance(&mut self, context: &mut Context) -> Disturbance {
        let is_rehashed = |heap: &mut Self, context: &mut Context, table: Table| {
            let (mut filled, room) =
                (0, (table.elements.end - table.elements.start) / heap.vm.pointer_bytes());
            heap.each_element(context, table.elements, 0, |_, _| filled += 1);
            table.filled.abs_diff(filled) > room / 25
        };
        context.reader.await_collector(Instant::now());
        self.spaces.keep_up(&self.vm, &mut context.reader);
        let mut tables = std::mem::take(&mut self.tables).into_values();
        let is_open = self.spaces.disturbance == Disturbance::None && context.reader.is_live;
        if is_open && tables.any(|it| is_rehashed(self, context, it)) {
            Disturbance::Some
        } else {
            self.spaces.disturbance
        }
    }
}
