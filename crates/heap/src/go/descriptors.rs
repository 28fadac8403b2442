//! Go's own descriptions of its types, which stripping leaves, with the names of their fields.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::word;
use crate::reader::Reader;

const LONGEST_NAME: usize = 1000;
const MOST_FIELDS: u64 = 10_000;
const MOST_KNOWN: usize = 1 << 16;
pub(super) const MAP: u8 = 21;
pub(super) const STRUCT: u8 = 25;

pub(super) struct Type {
    pub address: u64,
    /// With the last part of its package's path, as in `*tsdb.Head`.
    pub name: String,
    pub size: u64,
    pub has_pointers: bool,
    /// An interface holds the value itself, and no pointer to it.
    pub is_direct: bool,
    pub shape: Shape,
}

/// Other types are given by the addresses of their descriptors.
pub(super) enum Shape {
    Plain,
    Array(u64, u64),
    Channel,
    Function,
    Interface,
    /// A bucket is called a group from Go 1.24 on.
    Map {
        key: u64,
        value: u64,
        bucket: u64,
    },
    Pointer(u64),
    Slice(u64),
    Text,
    Struct(Vec<Field>),
    UnsafePointer,
}

pub(super) struct Field {
    pub name: String,
    pub offset: u64,
    pub descriptor: u64,
    pub is_embedded: bool,
}

pub(super) struct Descriptors {
    pub range: Range<u64>,
    minor: u32,
    known: HashMap<u64, Option<Rc<Type>>>,
}

impl Type {
    pub fn fields(&self) -> &[Field] {
        if let Shape::Struct(fields) = &self.shape { fields } else { &[] }
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields().iter().find(|field| field.name == name)
    }
}

impl Descriptors {
    pub fn new(range: Range<u64>, minor: u32) -> Self {
        Self { range, minor, known: HashMap::default() }
    }

    /// `None` unless a descriptor is there. Those that `reflect` makes as the program runs are not read.
    pub fn get(&mut self, reader: &mut Reader, address: u64) -> Option<Rc<Type>> {
        if let Some(known) = self.known.get(&address) {
            return known.clone();
        }
        let found = self.range.contains(&address).then(|| self.read(reader, address))?.map(Rc::new);
        if found.is_some() || self.known.len() < MOST_KNOWN {
            self.known.insert(address, found.clone());
        }
        found
    }

    /// The size and the kind of a type that has pointers, at less cost than all of it.
    pub fn outline(reader: &mut Reader, address: u64) -> Option<(u64, u8)> {
        let (size, pointer_bytes) = (word(reader, address)?, word(reader, address + 8)?);
        (1..=size).contains(&pointer_bytes).then_some((size, reader.array::<1>(address + 23)?[0] & 31))
    }

    /// The type that a field has, points to, or has an array of.
    pub fn behind(&mut self, reader: &mut Reader, owner: &Type, field: &str) -> Option<Rc<Type>> {
        let mut found = self.get(reader, owner.field(field)?.descriptor)?;
        for _ in 0..2 {
            if let Shape::Pointer(inner) | Shape::Array(inner, _) = found.shape {
                found = self.get(reader, inner)?;
            }
        }
        Some(found)
    }

    fn read(&self, reader: &mut Reader, address: u64) -> Option<Type> {
        const HAS_EXTRA_STAR: u8 = 2;
        const IS_DIRECT: u8 = 32;
        let (size, pointer_bytes) = (word(reader, address)?, word(reader, address + 8)?);
        let [flags, align, _, kind] = reader.array(address + 20)?;
        let is_sane = address.is_multiple_of(8) && size < 1 << 40 && pointer_bytes <= size;
        (is_sane && [1, 2, 4, 8].contains(&align)).then_some(())?;
        let name_at = self.range.start + u64::from(u32::from_le_bytes(reader.array(address + 40)?));
        let (own_name, _) = self.name(reader, name_at)?;
        let mut at = |offset| word(reader, address + offset);
        let shape = match kind & 31 {
            1..=16 => Shape::Plain,
            17 => Shape::Array(at(48)?, at(64)?),
            18 => Shape::Channel,
            19 => Shape::Function,
            20 => Shape::Interface,
            MAP => Shape::Map { key: at(48)?, value: at(56)?, bucket: at(64)? },
            22 => Shape::Pointer(at(48)?),
            23 => Shape::Slice(at(48)?),
            24 => Shape::Text,
            STRUCT => {
                let (first, count) = (at(56)?, at(64).filter(|count| *count <= MOST_FIELDS)?);
                let field = |index: u64| {
                    let at = first.checked_add(24 * index).filter(|it| self.range.contains(it))?;
                    let [name, descriptor, offset] = [0, 8, 16].map(|it| word(reader, at + it));
                    let (name, is_embedded) = self.name(reader, name?)?;
                    Some(Field {
                        name,
                        offset: offset.filter(|it| *it <= size)?,
                        descriptor: descriptor?,
                        is_embedded,
                    })
                };
                Shape::Struct((0..count).map(field).collect::<Option<_>>()?)
            }
            26 => Shape::UnsafePointer,
            _ => return None,
        };
        let name = if flags & HAS_EXTRA_STAR != 0 { own_name.strip_prefix('*')?.into() } else { own_name };
        let is_direct = if self.minor >= 26 { flags } else { kind } & IS_DIRECT != 0;
        Some(Type { address, name, size, has_pointers: pointer_bytes > 0, is_direct, shape })
    }

    /// It has flags and its length before it. Also tells whether it is that of an embedded field.
    fn name(&self, reader: &mut Reader, address: u64) -> Option<(String, bool)> {
        let head = self.range.contains(&address).then(|| reader.bytes(address, 3))?;
        let [flags @ ..16, low, high] = *head.first_chunk()? else { return None };
        let (skipped, length) = if low < 128 {
            (2, usize::from(low))
        } else {
            (3, usize::from(low & 127) | usize::from(high) << 7)
        };
        let text = reader.bytes(address + skipped, length.min(LONGEST_NAME));
        Some((String::from_utf8_lossy(&text).into(), flags & 8 != 0))
    }
}
