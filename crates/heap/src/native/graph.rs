//! The blocks as the census sees them. A pointer is any word that looks like one, so fields have no names.

use std::ops::Range;

use super::blocks::Blocks;
use super::lists::{Lists, NO_EDGE};
use crate::census::{Edge, Heap, Objects, Root};

pub(super) struct Graph<'a> {
    pub roots: Vec<Root>,
    pub objects: Objects<u32>,
    pub blocks: &'a Blocks,
    pub lists: Lists,
}

impl Heap for Graph<'_> {
    /// The block's link.
    type Handle = u32;
    type Field = ();

    fn roots(&self) -> &[Root] {
        &self.roots
    }

    fn objects(&mut self) -> Objects<u32> {
        std::mem::take(&mut self.objects)
    }

    #[inline(always)]
    fn extents(&self, each: impl FnMut(usize, Range<u64>)) {
        self.blocks.each(0..self.blocks.len(), each);
    }

    #[inline(always)]
    fn references(&self, block: usize, link: u32, mut each: impl FnMut(Edge, ())) -> u64 {
        self.lists.follow(block, link, |edge| each(edge, ()));
        0
    }

    fn field_name(&self, (): ()) -> Option<String> {
        None
    }

    #[inline(always)]
    fn is_leaf(link: u32) -> bool {
        link == NO_EDGE
    }

    #[inline(always)]
    fn prefetch(&self, block: usize, link: u32) {
        self.lists.prefetch(block, link);
    }
}
