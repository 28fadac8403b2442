//! The types of a program, in the form in which a block's words are looked up in them.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use heaptrace_binary::types::{self, Die, Types};
use heaptrace_profile::census::Kind;

use super::containers::{self, Storage};
use crate::census::{Labels, Segment, SegmentId, TypeId};

/// Types nest by value no deeper than this, unless they are damaged.
const DEEPEST: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LayoutId(u32);

/// An entry of one of the files.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TypeRef(pub usize, pub Die);

#[derive(Default)]
pub(super) struct Layout {
    /// As the file has it.
    pub full_name: String,
    pub name: TypeId,
    /// Zero if it is not known.
    pub size: u64,
    pub shape: Shape,
    /// Some part of it is a pointer.
    pub has_pointers: bool,
}

#[derive(Default)]
pub(super) enum Shape {
    #[default]
    Plain,
    Pointer(Option<TypeRef>),
    Array(LayoutId),
    Record(Record),
}

pub(super) struct Record {
    /// In the order of their offsets.
    pub members: Vec<Member>,
    pub variants: Option<Variants>,
    pub is_union: bool,
    pub is_rust: bool,
    /// Its members add nothing to a path.
    pub is_library: bool,
    /// It ends with an array that runs on to the end of its block.
    pub is_open: bool,
    pub storage: Storage,
    /// The parameter that its storage speaks of.
    pub stored: Option<TypeRef>,
    pub collection: Option<Collection>,
    /// It is the state of a suspended function.
    pub frame: Option<SegmentId>,
    /// It is a pointer with a vtable of Rust's, and this is the file that has the vtable.
    pub trait_object: Option<usize>,
}

pub(super) struct Member {
    pub offset: u64,
    pub size: u64,
    pub layout: LayoutId,
    /// After an object, after a pointer to one, and after a function.
    pub names: Option<[SegmentId; 3]>,
    pub role: Role,
}

/// Of a member of a library's type.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    Cursor,
    Buckets,
    Counts,
}

pub(super) struct Variants {
    /// Its offset and size.
    pub tag: Option<(u64, usize)>,
    pub cases: Vec<(Option<u64>, Member)>,
}

pub(super) struct Collection {
    pub type_id: TypeId,
    pub element: TypeId,
    pub length: Option<Length>,
    /// Its elements are the first of its array.
    pub is_vector: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Length {
    /// The offset of the word that has it.
    At(u64),
    /// The offset of the pointer to the start, which that to the end follows, and the size of an element.
    Between(u64, TypeRef),
    /// The same of a deque, whose ends each have four pointers: to the element, its block's start and end, and that
    /// block's slot.
    InBlocks(u64, TypeRef),
}

#[derive(Default)]
pub(super) struct Layouts {
    /// Each with what to add to its addresses.
    pub files: Vec<(Rc<Types>, u64)>,
    all: Vec<Rc<Layout>>,
    ids: HashMap<TypeRef, LayoutId>,
    begun: HashSet<TypeRef>,
    /// For each layout, where the first member with a telling name lies in it, by value.
    marks: Vec<Marks>,
}

#[derive(Clone, Copy, Default)]
struct Marks {
    length: Option<u64>,
    start: Option<(u64, TypeRef)>,
}

impl Layouts {
    #[inline]
    pub fn get(&self, id: LayoutId) -> Rc<Layout> {
        self.all[id.0 as usize].clone()
    }

    #[inline]
    pub fn size(&self, id: LayoutId) -> u64 {
        self.all[id.0 as usize].size
    }

    #[inline]
    pub fn id(&mut self, labels: &mut Labels, of: TypeRef) -> LayoutId {
        self.ids.get(&of).copied().unwrap_or_else(|| self.read(labels, of, DEEPEST))
    }

    /// Of the structure with this name in any of the files.
    pub fn named(&mut self, labels: &mut Labels, name: &str) -> Option<LayoutId> {
        let found = self
            .files
            .iter()
            .enumerate()
            .find_map(|(file, (types, _))| Some(TypeRef(file, types.named(name)?)))?;
        Some(self.id(labels, found))
    }

    #[cold]
    fn read(&mut self, labels: &mut Labels, of: TypeRef, depth: usize) -> LayoutId {
        if let Some(known) = self.ids.get(&of) {
            return *known;
        }
        // Only damage puts a type inside itself.
        let is_sound = depth > 0 && self.begun.insert(of);
        let types::Type { name, mut size, shape } =
            if is_sound { self.files[of.0].0.describe(of.1) } else { types::Type::default() };
        let (mut short, mut marks) = (containers::short_name(&name), Marks::default());
        let (shape, has_pointers) = match shape {
            types::Shape::Plain => (Shape::Plain, false),
            types::Shape::Pointer(to) => {
                let target = to.map(|die| self.files[of.0].0.describe(die).name).unwrap_or("void".into());
                short = format!("{}*", containers::short_name(&target));
                (Shape::Pointer(to.map(|die| TypeRef(of.0, die))), true)
            }
            types::Shape::Array(element, count) => {
                let id = self.read(labels, TypeRef(of.0, element), depth - 1);
                let element = self.get(id);
                (size, short) = (
                    element.size.saturating_mul(count.unwrap_or(0)),
                    format!("{}[]", labels.type_name(element.name)),
                );
                (Shape::Array(id), element.has_pointers)
            }
            types::Shape::Record(record) => {
                let record = self.record(labels, of.0, &name, record, depth - 1, &mut marks);
                let cases = record.variants.iter().flat_map(|it| &it.cases).map(|(_, member)| member);
                let has_pointers =
                    record.members.iter().chain(cases).any(|it| self.get(it.layout).has_pointers);
                (Shape::Record(record), has_pointers)
            }
        };
        let id = LayoutId(self.all.len() as u32);
        self.all.push(
            Layout {
                full_name: name,
                name: labels.type_named(&short, Kind::Class),
                size,
                shape,
                has_pointers,
            }
            .into(),
        );
        self.marks.push(marks);
        self.ids.insert(of, id);
        id
    }

    fn record(
        &mut self,
        labels: &mut Labels,
        file: usize,
        name: &str,
        read: types::Record,
        depth: usize,
        marks: &mut Marks,
    ) -> Record {
        let (base, _) = containers::split(name);
        // Rust's tuples, slices and boxes are in no namespace.
        let is_library = read.is_library
            || (read.is_rust && name.starts_with(['(', '&', '*']))
            || name.starts_with("alloc::");
        let mut member = |this: &mut Self, it: &types::Member, is_case: bool| {
            let layout = this.read(labels, TypeRef(file, it.die), depth);
            let inner = this.marks[layout.0 as usize];
            let is_length = containers::LENGTHS.contains(&&*it.name)
                && this.size(layout) == this.files[file].0.pointer_size;
            let start = match this.get(layout).shape {
                Shape::Pointer(Some(element)) if ["_M_start", "_M_cur", "__begin_"].contains(&&*it.name) => {
                    Some((0, element))
                }
                _ => inner.start,
            };
            marks.length = marks.length.or(is_length
                .then_some(0)
                .or(inner.length)
                .filter(|_| !is_case)
                .map(|at| at.wrapping_add(it.offset)));
            marks.start = marks.start.or(start.map(|(at, element)| (at.wrapping_add(it.offset), element)));
            // The fields of a tuple have numbers, and an `await` has a field of its own.
            let is_positional = read.is_rust && it.name.starts_with("__");
            let is_named = !(is_library || is_case || is_positional || it.name.is_empty());
            let before = [".", if read.is_rust { "." } else { "->" }, "::"];
            let names = is_named.then(|| {
                before.map(|mark| labels.segment(Segment::Field(format!("{mark}{}", it.name).into())))
            });
            let role = match &*it.name {
                containers::BUCKETS => Role::Buckets,
                containers::COUNTS => Role::Counts,
                name if is_library && containers::is_cursor(name) => Role::Cursor,
                _ => Role::Plain,
            };
            Member { offset: it.offset, size: this.size(layout), layout, names, role }
        };
        let mut members = Vec::from_iter(read.members.iter().map(|it| member(self, it, false)));
        members.sort_by_key(|it| it.offset);
        let variants = read.variants.as_ref().map(|types::Variants { tag, cases }| Variants {
            tag: tag.as_ref().map(|tag| member(self, tag, true)).map(|tag| (tag.offset, tag.size as usize)),
            cases: cases.iter().map(|(value, case)| (*value, member(self, case, true))).collect(),
        });
        let is_open = |last: &&mut Member| matches!(self.get(last.layout).shape, Shape::Array(of) if last.size <= self.size(of));
        let is_open = members
            .last_mut()
            .filter(is_open)
            .filter(|_| !read.is_rust)
            .map(|last| last.size = u64::MAX)
            .is_some();
        let storage = if is_library { containers::storage(base) } else { Storage::Declared };
        let wanted = match storage {
            Storage::Array(parameter) | Storage::Nodes(parameter, _) => parameter,
            _ => "T",
        };
        let is_vector = base == "vector" || base == "Vec";
        let collection = containers::element_name(name).filter(|_| is_library).map(|element| Collection {
            type_id: labels.type_named(base, Kind::Class),
            element: labels.type_named(&element, Kind::Class),
            length: match (base, marks.start) {
                ("vector", Some((at, element))) => Some(Length::Between(at, element)),
                ("deque", Some((at, element))) => Some(Length::InBlocks(at, element)),
                _ => marks.length.filter(|_| base != "array" && !base.starts_with("Dash")).map(Length::At),
            },
            is_vector,
        });
        let is_pair =
            read.is_rust && matches!(&read.members[..], [a, b] if a.name == "pointer" && b.name == "vtable");
        Record {
            members,
            variants,
            is_union: read.is_union,
            is_rust: read.is_rust,
            is_library,
            is_open,
            storage,
            stored: read
                .parameters
                .iter()
                .find(|(name, _)| name == wanted)
                .map(|(_, die)| TypeRef(file, *die)),
            collection,
            frame: read
                .future_of
                .filter(|_| !is_library)
                .map(|function| labels.segment(Segment::Frame(function.into()))),
            trait_object: is_pair.then_some(file),
        }
    }
}
