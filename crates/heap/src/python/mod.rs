//! The heap of CPython, for the census.
//!
//! An object's size is what `sys.getsizeof` gives. The built-in types are read by their layouts, and an extension's as
//! native memory is: any word that points to an object or into a block is a reference.

mod classes;
mod dicts;
mod frames;
mod pools;
mod references;
mod roots;

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use foldhash::{HashMap, HashSet};
use heaptrace_binary::runtime::python::{CopiedVariables, ObjectLayout, Python};
use heaptrace_common::python::{Interpreter, Layout};
use heaptrace_os::memory::Memory;
use heaptrace_profile::Note;
use heaptrace_profile::census::Kind;
use heaptrace_profile::python::is_interpreter;

use self::classes::{Base, Class, Classes, Dict};
use self::frames::Code;
use self::pools::Pools;
use self::references::{LENGTH, LONGEST};
use crate::Names;
use crate::allocator::Allocator;
use crate::bitmap::Marks;
use crate::census::{
    Breadth, Claim, Context, Heap, Hint, LISTED, Object, Reference, Root, SegmentId, Step, TypeId, Visitor,
};
use crate::native::{Native, UNKNOWN};
use crate::reader::PAGE;

/// The hints from here on are Python's, and the others the native heap's.
const OBJECT: Hint = 1 << 31;
/// An object, or a block that an extension has taken.
const ANY: Hint = OBJECT + 1;
/// A dictionary of attributes.
const NAMESPACE: Hint = OBJECT + 2;
const MODULE: Hint = OBJECT + 3;
/// Of a function that runs. From 3.11 it is no object.
const FRAME: Hint = OBJECT + 4;
/// An object's own hint is this, and twice the index of its class, and one if it is a dictionary of attributes.
const FIRST_CLASS: Hint = OBJECT + 8;

/// A collection of this length is read with the bulk of the heap.
const MANY: u64 = 512;
/// In the bulk, only a collection of this length is worth describing.
const LONG: u64 = 16;
/// A size is checked against its block from here on.
const LARGE: u64 = 128 << 10;

/// An interpreter in a process.
pub(crate) struct Found {
    interpreter: Interpreter,
    layout: ObjectLayout,
}

impl Found {
    /// `None` if the process has none. It fails for one whose objects are not known.
    pub fn in_process(names: &Names) -> Option<Result<Self>> {
        let may_have_it = |path: &std::path::Path| {
            !heaptrace_os::elf::is_library(path) || is_interpreter(&path.to_string_lossy())
        };
        let copied = || {
            let mut programs = names.modules.iter().filter(|it| !heaptrace_os::elf::is_library(it.path()));
            programs.find_map(|it| Some(CopiedVariables::find(&names.open(it)?)?.loaded(it.bias)))
        };
        names.modules.iter().filter(|it| may_have_it(it.path())).find_map(|loaded| {
            let module = names.open(loaded)?;
            Some(match Python::find(&module)? {
                Ok(python) => Ok(Self {
                    interpreter: python.loaded(&module, loaded.bias, copied().unwrap_or_default(), 0),
                    layout: python.object_layout(),
                }),
                Err(note) => {
                    let build =
                        if let Note::UnknownPython { build, .. } = note { build } else { "unknown".into() };
                    Err(anyhow!(
                        "its Python is {build}, and heaptrace reads the usual 64-bit builds of 3.9 to 3.14"
                    ))
                }
            })
        })
    }

    /// `others` is the memory of the other allocators, in order.
    pub fn pools(&self, memory: &dyn Memory, others: &[Range<u64>]) -> Box<dyn Allocator> {
        Box::new(Pools::find(memory, self.layout.minor, others))
    }
}

pub(crate) struct PythonHeap<'a> {
    native: Native<'a>,
    module_ranges: &'a Names<'a>,
    interpreters: u64,
    layout: ObjectLayout,
    offsets: Layout,
    classes: Classes,
    /// The type that a dictionary of attributes is listed under.
    namespace: TypeId,
    met_classes: HashSet<u64>,
    knows_malloc: bool,
    /// The modules that are roots, and their dictionaries. No path leads through another.
    modules: HashSet<u64>,
    /// By their dictionaries.
    module_names: HashMap<u64, String>,
    /// By the address of the string.
    names: HashMap<u64, SegmentId>,
    shared_keys: HashMap<u64, Rc<[Step]>>,
    codes: HashMap<u64, Rc<Code>>,
    roots: Vec<Root>,
}

impl<'a> PythonHeap<'a> {
    pub fn new(
        found: Found,
        native: Native<'a>,
        names: &'a Names<'a>,
        context: &mut Context,
    ) -> Result<Self> {
        let Found { interpreter, layout } = found;
        let type_type = context.reader.field(interpreter.code_type, 8).unwrap_or(0);
        let (met_classes, modules, module_names, known_names, shared_keys, codes, roots) = Default::default();
        let mut heap = Self {
            knows_malloc: native.allocator_count() > 1,
            native,
            module_ranges: names,
            interpreters: interpreter.interpreters,
            layout,
            offsets: interpreter.layout,
            classes: Classes::new(layout, type_type),
            namespace: context.labels.type_named("__dict__", Kind::Class),
            met_classes,
            modules,
            module_names,
            names: known_names,
            shared_keys,
            codes,
            roots,
        };
        heap.roots = heap.python_roots(context);
        let has_started = context.reader.word(interpreter.interpreters) != Some(0);
        ensure!(
            !has_started || !heap.modules.is_empty(),
            "Python's modules cannot be found: its heap is damaged or in swap, or it is starting or ending"
        );
        Ok(heap)
    }

    #[inline]
    fn class(&mut self, context: &mut Context, address: u64) -> Option<Rc<Class>> {
        self.classes.of(context, address).map(|index| self.classes.all[index as usize].clone())
    }

    fn is(&mut self, context: &mut Context, address: u64, base: Base) -> bool {
        self.class(context, address).is_some_and(|class| class.base == base)
    }

    #[inline]
    fn is_static(&self, address: u64) -> bool {
        self.module_ranges.module_at(address).is_some()
    }

    #[inline]
    fn python_object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        let index = self.classes.of(context, address)?;
        let class = self.classes.all[index as usize].clone();
        let (size, length) = self.size(context, address, &class)?;
        let is_static = self.is_static(address);
        let (start, bytes) =
            if is_static { (address, 0) } else { (address.checked_sub(class.header)?, class.header + size) };
        (bytes < LARGE || self.fits(context, start, bytes)).then_some(())?;
        let is_namespace = hint == NAMESPACE && class.base == Base::Dict;
        let is_plain = class.dict == Dict::None && class.fields.is_empty();
        let breadth = match class.base {
            // A large module has too many variables to be read any later than the others.
            _ if (length >= MANY && !(is_namespace && self.modules.contains(&address)))
                || bytes >= 16 * MANY =>
            {
                Breadth::Many
            }
            Base::Bytes | Base::Int | Base::Float if is_plain => Breadth::None,
            Base::Str
                if is_plain
                    && context.reader.array(address + 32).is_some_and(|[state]| state & 0x60 == 0x60) =>
            {
                Breadth::None
            }
            _ => Breadth::Few,
        };
        let is_others_root =
            matches!((class.base, hint), (Base::Module, ..MODULE) | (Base::Dict, ..NAMESPACE))
                && self.modules.contains(&address);
        let type_id = match class.base {
            Base::Generator => self.name_of_generator(context, address, &class).unwrap_or(class.name),
            _ if is_namespace => self.namespace,
            _ => class.name,
        };
        let (hint, claim) = (
            FIRST_CLASS + 2 * index + u32::from(is_namespace),
            if is_others_root { Claim::None } else { Claim::Sure },
        );
        Some(Object {
            address,
            start,
            bytes,
            type_id,
            hint,
            breadth,
            claim,
            is_collectable: class.is_collected,
        })
    }

    /// A size that is damaged, or was read as it changed, would take in all the memory that follows.
    #[cold]
    fn fits(&mut self, context: &mut Context, start: u64, bytes: u64) -> bool {
        let end = start.saturating_add(bytes);
        let is_mapped =
            |memory: &dyn Memory| memory.mapping_at(start).is_none() || memory.mapping_at(end - 1).is_some();
        // The block may have grown since its header was read.
        context.reader.forget_page(start.wrapping_sub(8));
        let block = self.native.find(&mut context.reader, start);
        block.map_or_else(|| bytes < LONGEST && is_mapped(context.reader.memory), |block| end <= block.end)
    }

    /// Memory that an object owns outside itself. `slot` points to it, or is zero.
    #[inline]
    fn own(
        &mut self,
        context: &mut Context,
        visitor: &mut Visitor,
        slot: u64,
        start: u64,
        bytes: u64,
    ) -> Option<()> {
        if bytes >= LARGE && !self.fits(context, start, bytes) {
            (context.changed, context.unread) = (context.changed + 1, context.unread + LARGE);
            return None;
        }
        visitor.part(slot, start, bytes);
        Some(())
    }

    /// Without its header and its parts. Also gives a collection's length.
    #[inline]
    fn size(&mut self, context: &mut Context, address: u64, class: &Class) -> Option<(u64, u64)> {
        let reader = &mut context.reader;
        let mut length = || reader.field(address, LENGTH).filter(|it| *it < LONGEST);
        let (items, length) = match class.base {
            Base::Str => {
                let (length, [state]) = (length()?, reader.array(address + 32)?);
                let start =
                    if state & 0x40 != 0 { self.offsets.ascii_bytes } else { self.offsets.unicode_bytes };
                let whole = u64::from(start) + (length + 1) * u64::from(state >> 2 & 7);
                return Some((if state & 0x20 != 0 { whole } else { class.size }, 0));
            }
            Base::Int if self.layout.minor >= 12 => ((length()? >> 3).max(1), 0),
            Base::Int => (
                reader
                    .field(address, LENGTH)?
                    .cast_signed()
                    .unsigned_abs()
                    .clamp((class.dict == Dict::None).into(), LONGEST),
                0,
            ),
            Base::Dict | Base::List | Base::Deque => (0, length()?),
            Base::Set => (0, reader.field(address, 32)?),
            // Its data may be replaced, or may be objects.
            Base::NumpyArray => (0, if reader.field(address, 48) == Some(0) { MANY } else { 0 }),
            Base::Generator | Base::Frame if self.layout.minor >= 11 => {
                let frame = match class.base {
                    Base::Frame => self.frame_of_object(context, address, class.size + 8),
                    _ => self.frame_of_generator(context, address),
                };
                (frame.and_then(|frame| self.code_of(context, frame)).map_or(0, |code| code.slots()), 0)
            }
            _ if class.item_size > 0 => (length().unwrap_or(0), 0),
            _ => (0, 0),
        };
        let inline = match class.dict {
            Dict::Managed { has_inline_values: true } => context
                .reader
                .array(address + class.size)
                .map_or(0, |[capacity]| dicts::inline_size(capacity)),
            _ => 0,
        };
        Some((class.size + items * class.item_size + inline, length))
    }

    /// As in `coroutine app.serve`.
    fn name_of_generator(&mut self, context: &mut Context, address: u64, class: &Class) -> Option<TypeId> {
        let frame = self.frame_of_generator(context, address)?;
        let name = format!(
            "{} {}",
            context.labels.type_name(class.name).to_owned(),
            self.code_of(context, frame)?.name
        );
        Some(context.labels.type_named(&name, Kind::Class))
    }

    /// The object that fills a block, if one does.
    fn object_in(&mut self, context: &mut Context, block: &Range<u64>) -> Option<Object> {
        let addresses =
            [0, 16, 32].map(|header| block.start + header).into_iter().filter(|at| at + 16 <= block.end);
        addresses
            .filter_map(|at| self.python_object(context, at, OBJECT))
            .find(|it| it.start == block.start && it.start + it.bytes <= block.end + 8)
    }
}

#[inline]
fn refer(visitor: &mut Visitor, slot: u64, address: u64, hint: Hint, step: Step) {
    if address != 0 {
        visitor.reference(Reference { slot, address, hint, step });
    }
}

impl Heap for PythonHeap<'_> {
    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        let mut roots = std::mem::take(&mut self.roots);
        roots.extend(self.native.roots(context));
        roots
    }

    #[inline]
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        match hint {
            OBJECT | NAMESPACE | MODULE => self.python_object(context, address, hint).or_else(|| {
                // The copy of its page may be older than the object.
                context.reader.forget_page(address);
                let object = self.python_object(context, address, hint);
                context.changed += u64::from(object.is_none());
                object
            }),
            FRAME if self.layout.minor <= 10 => self.python_object(context, address, OBJECT),
            FRAME => Some(Object { address, start: address, hint, ..Object::default() }),
            _ if Native::is_region(hint) => self.native.object(context, address, hint),
            _ => {
                let object = match self.native.find(&mut context.reader, address) {
                    Some(block) => match self.object_in(context, &block) {
                        // Any other pointer into an object is the collector's link, or is to data that a reference keeps.
                        Some(object) => Some(object).filter(|it| it.address == address || hint == LISTED),
                        None => {
                            return Some(self.native.block(
                                context,
                                address,
                                block,
                                if hint < OBJECT { hint } else { UNKNOWN },
                            ));
                        }
                    },
                    // It may be in a new pool, or in a heap that cannot be listed. Nothing then vouches for its size.
                    None => self
                        .python_object(context, address, OBJECT)
                        .filter(|it| it.bytes < PAGE || !self.knows_malloc),
                }?;
                // Native memory has borrowed and stale pointers too.
                let claim = if hint == ANY || hint == LISTED { Claim::Sure } else { Claim::Doubtful };
                Some(Object { claim: object.claim.max(claim), ..object })
            }
        }
    }

    #[inline]
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        match object.hint.checked_sub(FIRST_CLASS) {
            Some(index) => {
                let class = self.classes.all[index as usize / 2].clone();
                self.of_object(context, object, &class, index % 2 == 1, visitor);
            }
            None if object.hint == FRAME => _ = self.of_frame(context, object.address, visitor),
            None => self.native.references(context, object, visitor),
        }
    }

    fn unmarked(
        &mut self,
        context: &mut Context,
        batch: usize,
        marks: &mut Marks,
        starts: &mut Vec<u64>,
    ) -> bool {
        self.native.unmarked(context, batch, marks, starts)
    }

    fn counts_references(&self) -> bool {
        true
    }
}
