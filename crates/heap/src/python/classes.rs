//! Python's types: how large their objects are, and where those keep their references.

use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_binary::runtime::python::ObjectLayout;
use heaptrace_profile::census::Kind;

use crate::census::{Context, Step, TypeId};
use crate::reader::Reader;

// The fields of a `PyTypeObject`.
const NAME: u64 = 24;
const BASIC_SIZE: u64 = 32;
const ITEM_SIZE: u64 = 40;
const FLAGS: u64 = 168;
const WEAK_LIST_OFFSET: u64 = 208;
const MEMBERS: u64 = 240;
const BASE: u64 = 256;
const DICT_OFFSET: u64 = 288;

// Its flags.
const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_WEAK_LIST: u64 = 1 << 3;
const MANAGED_DICT: u64 = 1 << 4;
const HEAP_TYPE: u64 = 1 << 9;

const COLLECTED: u64 = 1 << 14;
const SUBCLASS_OF_TYPE: u64 = 1 << 31;

/// Every object starts with its count of references and its type.
pub(super) const OBJECT_HEADER: u64 = 16;
const LARGEST_BASIC_SIZE: u64 = 1 << 16;
const MOST_BASES: usize = 64;
const MOST_MEMBERS: u64 = 1024;
const RECENT: usize = 256;

/// The built-in type whose layout an object starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    /// `object`, or an extension's type.
    Other,
    Dict,
    List,
    Tuple,
    Set,
    Deque,
    Str,
    Bytes,
    Int,
    Float,
    ByteArray,
    /// Of the module `array`.
    Array,
    NumpyArray,
    Function,
    Code,
    Cell,
    Generator,
    Frame,
    Module,
    Type,
    Weak,
}

const BASES: [(&str, Base); 21] = [
    ("dict", Base::Dict),
    ("list", Base::List),
    ("tuple", Base::Tuple),
    ("set frozenset", Base::Set),
    ("collections.deque", Base::Deque),
    ("str", Base::Str),
    ("bytes", Base::Bytes),
    ("int", Base::Int),
    ("float complex", Base::Float),
    ("bytearray", Base::ByteArray),
    ("array.array", Base::Array),
    ("numpy.ndarray", Base::NumpyArray),
    ("function", Base::Function),
    ("code", Base::Code),
    ("cell", Base::Cell),
    ("generator coroutine async_generator", Base::Generator),
    ("frame", Base::Frame),
    ("module", Base::Module),
    ("type", Base::Type),
    ("weakref weakproxy weakcallableproxy", Base::Weak),
    ("weakref.ReferenceType weakref.ProxyType weakref.CallableProxyType", Base::Weak),
];

pub(super) struct Class {
    pub address: u64,
    pub name: TypeId,
    pub base: Base,
    /// The size of that built-in type, where a tuple's items start.
    pub base_size: u64,
    pub size: u64,
    pub item_size: u64,
    /// The bytes before the object's address.
    pub header: u64,
    pub is_collected: bool,
    pub dict: Dict,
    /// The other words that may be references, where `base` does not say.
    pub fields: Vec<Field>,
    /// It was made at run time.
    pub is_heap_type: bool,
}

/// Where an object has its attributes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dict {
    None,
    /// From the end, if it is negative.
    At(i64),
    /// Before the object, in the way of its version.
    Managed {
        has_inline_values: bool,
    },
}

pub(super) struct Field {
    pub offset: u64,
    pub step: Step,
    /// It is known to be an object or null.
    pub is_object: bool,
}

pub(super) struct Classes {
    layout: ObjectLayout,
    type_type: u64,
    pub all: Vec<Rc<Class>>,
    by_address: HashMap<u64, u32>,
    recent: [(u64, u32); RECENT],
}

impl Classes {
    pub fn new(layout: ObjectLayout, type_type: u64) -> Self {
        Self { layout, type_type, all: Vec::new(), by_address: HashMap::default(), recent: [(1, 0); RECENT] }
    }

    /// The index of the class of the living object at `address`, if one is there.
    #[inline]
    pub fn of(&mut self, context: &mut Context, address: u64) -> Option<u32> {
        let (count, class) = (context.reader.word(address)?, context.reader.field(address, 8)?);
        // A free block starts with a link or with zero. An old extension can carry an immortal object's count past 32 bits,
        // and from 3.14 that has flags in the highest ones.
        let is_alive = count as u32 != 0 && (count >> 32 <= 1 || (count >> 31) & 0x1_ffff == 1);
        (is_alive && address.is_multiple_of(8) && class.is_multiple_of(8)).then_some(())?;
        let index = (class >> 4) as usize % RECENT;
        if self.recent[index].0 != class {
            self.recent[index] =
                (class, self.by_address.get(&class).copied().or_else(|| self.read(context, class))?);
        }
        Some(self.recent[index].1)
    }

    fn is_type(&self, reader: &mut Reader, mut address: u64) -> bool {
        const MOST_METACLASSES: usize = 4;
        (0..MOST_METACLASSES).find_map(|_| {
            address = reader.field(address, 8).unwrap_or(0);
            let is_metaclass =
                address >= 4096 && reader.field(address, FLAGS).is_some_and(|it| it & SUBCLASS_OF_TYPE != 0);
            (address == self.type_type || !is_metaclass).then_some(is_metaclass)
        }) == Some(true)
    }

    #[cold]
    fn read(&mut self, context: &mut Context, address: u64) -> Option<u32> {
        let reader = &mut context.reader;
        (address >= 4096 && self.is_type(reader, address)).then_some(())?;
        let [flags, size, item_size, weak_list, dict] =
            [FLAGS, BASIC_SIZE, ITEM_SIZE, WEAK_LIST_OFFSET, DICT_OFFSET].map(|it| reader.field(address, it));
        let flags = flags?;
        let size = size.filter(|it| (OBJECT_HEADER..LARGEST_BASIC_SIZE).contains(it))?;
        let (name, item_size) = (name_of(reader, address)?, item_size.filter(|it| *it < LARGEST_BASIC_SIZE)?);
        let bases = std::iter::successors(Some(address), |at| reader.field(*at, BASE).filter(|it| *it != 0));
        let bases = Vec::from_iter(bases.take(MOST_BASES));
        let built_in = bases.iter().find_map(|&at| {
            let (name, is_static) = (name_of(reader, at)?, reader.field(at, FLAGS)? & HEAP_TYPE == 0);
            let is_it = |it: &str| it == name && (is_static || name.contains('.'));
            Some((
                BASES.iter().find(|(names, _)| names.split(' ').any(is_it))?.1,
                reader.field(at, BASIC_SIZE)?,
            ))
        });
        let (base, base_size) =
            built_in.filter(|(_, base_size)| *base_size <= size).unwrap_or((Base::Other, OBJECT_HEADER));
        let minor = self.layout.minor;
        let is_managed = minor >= 11 && flags & MANAGED_DICT != 0;
        let dict = match dict? as i64 {
            _ if is_managed => Dict::Managed { has_inline_values: minor >= 13 && flags & INLINE_VALUES != 0 },
            0 => Dict::None,
            offset => Dict::At(offset),
        };
        let has_more_header = is_managed || (minor >= 12 && flags & MANAGED_WEAK_LIST != 0);
        let header = 16 * (u64::from(flags & COLLECTED != 0) + u64::from(has_more_header));
        // The items of a tuple, an int or bytes lie where a subclass's fields would.
        let own =
            if base != Base::Other && item_size > 0 { 0..0 } else { base_size.next_multiple_of(8)..size };
        let (members, weak_list) = (members(reader, &bases), weak_list?);
        let offsets =
            own.step_by(8).filter(|at| at + 8 <= size && *at != weak_list && dict != Dict::At(*at as i64));
        let fields = offsets.map(|offset| match members.get(&offset) {
            Some(name) => Field { offset, step: context.labels.attribute(Step::SAME, name), is_object: true },
            None => Field { offset, step: Step::SAME, is_object: false },
        });
        let fields = fields.collect();
        let name = match &*name {
            "functools._lru_cache_wrapper" => "lru_cache",
            "functools._lru_list_elem" => "cached result",
            name => name.rsplit('.').next()?,
        };
        let (name, is_collected, is_heap_type) =
            (context.labels.type_named(name, Kind::Class), flags & COLLECTED != 0, flags & HEAP_TYPE != 0);
        self.all.push(
            Class {
                address,
                name,
                base,
                base_size,
                size,
                item_size,
                header,
                is_collected,
                dict,
                fields,
                is_heap_type,
            }
            .into(),
        );
        self.by_address.insert(address, self.all.len() as u32 - 1);
        Some(self.all.len() as u32 - 1)
    }
}

pub(super) fn name_of(reader: &mut Reader, class: u64) -> Option<String> {
    let name = reader.field(class, NAME)?;
    c_string(reader, name)
}

fn c_string(reader: &mut Reader, address: u64) -> Option<String> {
    const LONGEST: usize = 200;
    let bytes = reader.bytes(address, LONGEST);
    Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().filter(|it| !it.is_empty())?).into())
}

/// The names of the words that are objects, by their offsets: the slots of classes, and what extensions show.
fn members(reader: &mut Reader, classes: &[u64]) -> HashMap<u64, String> {
    const MEMBER_SIZE: u64 = 40;
    const OBJECT_TYPES: [u64; 2] = [6, 16];
    let mut members = HashMap::default();
    for table in
        Vec::from_iter(classes.iter().filter_map(|class| reader.field(*class, MEMBERS).filter(|it| *it != 0)))
    {
        for member in (0..MOST_MEMBERS).map(|index| table.wrapping_add(index * MEMBER_SIZE)) {
            let Some(name) = reader.word(member).filter(|name| *name != 0) else { break };
            if reader.number(member.wrapping_add(8), 4).is_some_and(|it| OBJECT_TYPES.contains(&it)) {
                members.extend(reader.field(member, 16).zip(c_string(reader, name)));
            }
        }
    }
    members
}
