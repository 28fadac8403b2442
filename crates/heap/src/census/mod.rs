//! The census of any heap: its objects by type, and the roots that hold them.
//!
//! A [`Heap`] is a graph. The census marks it, credits each object to the first root that reaches it, and counts what
//! could not be read. It knows no allocator and no runtime.

mod holders;
mod mark;
mod paths;
#[cfg(test)]
mod tests;
mod unreachable;

use std::hash::Hash;
use std::ops::Range;

use heaptrace_profile::census::{Census, Group, Warning};

pub use self::unreachable::{Unreachable, unreachable};
use crate::Progress;

/// An edge has 30 bits for its object.
pub const MOST_OBJECTS: usize = (1 << 30) - 1;
/// How many objects of a type are shown.
pub const EXAMPLES: usize = 3;

/// Roots, objects and references. Objects are numbered from zero.
pub trait Heap {
    /// What finds an object's references, beside its number. It is kept next to the mark, to spare a cache miss.
    type Handle: Copy;
    /// A place in an object that holds references.
    type Field: Copy + Default + Eq + Hash;

    /// In order of rank.
    fn roots(&self) -> &[Root];

    /// Asked once: the census keeps its marks in this table.
    fn objects(&mut self) -> Objects<Self::Handle>;

    /// Calls `each` with the number and the bytes of every object, in order.
    fn extents(&self, each: impl FnMut(usize, Range<u64>));

    /// Calls `each` with every reference that an object holds. Returns how many of its bytes could not be read.
    fn references(&self, object: usize, handle: Self::Handle, each: impl FnMut(Edge, Self::Field)) -> u64;

    fn field_name(&self, field: Self::Field) -> Option<String>;

    /// A shortcut: the object surely holds no reference.
    fn is_leaf(_handle: Self::Handle) -> bool {
        false
    }

    /// A hint: the object's references will soon be asked for.
    fn prefetch(&self, _object: usize, _handle: Self::Handle) {}
}

pub struct Root {
    pub name: String,
    /// The roots of a lower rank get the credit for all that they reach. Among equals, the nearest does.
    pub rank: u8,
    pub edges: Vec<Edge>,
}

#[derive(Default)]
pub struct Objects<Handle> {
    /// By number.
    pub table: Vec<Object<Handle>>,
    /// The census fills in their tallies and holders.
    pub types: Vec<Group>,
    /// For each tag, an index into `types`.
    pub type_of: Vec<u32>,
    /// The bytes that may hold roots or references, and are already known to be unreadable.
    pub unread: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Object<Handle> {
    /// Tells its type. Several tags may stand for one.
    pub tag: u32,
    pub handle: Handle,
}

/// A reference: the number of its object, and whether it points past the object's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge(pub(crate) u32);

impl Edge {
    #[inline]
    pub fn new(object: usize, interior: bool) -> Self {
        Self((object as u32) << 1 | u32::from(interior))
    }

    #[inline]
    pub fn object(self) -> usize {
        (self.0 >> 1) as usize
    }

    #[inline]
    pub fn is_interior(self) -> bool {
        self.0 & 1 != 0
    }
}

/// The caller adds what it knows of the process, and its own doubts.
pub fn take(mut heap: impl Heap, progress: &Progress) -> Census {
    let Objects { mut table, types, type_of, unread } = heap.objects();
    let (paths, unread_references) = mark::mark(&heap, &mut table, &type_of, progress);
    let unread = unread + unread_references;
    let mut census = Census {
        format_version: 1,
        heap_complete: true,
        reachability_complete: unread == 0,
        types,
        warnings: Vec::from_iter((unread > 0).then_some(Warning::Unread(unread))),
        ..Census::default()
    };
    holders::add_up(&mut census, &heap, &table, &paths);
    census.rank(Default::default());
    census
}
