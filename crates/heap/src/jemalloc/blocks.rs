//! Finds the block that holds an address as jemalloc itself does, through its tree. So new blocks are found too.

use std::collections::BTreeMap;
use std::ops::Range;

use super::extents::{Block, Decoder};
use super::tree::Leaf;
use super::{Heap, State};
use crate::allocator::Allocator;
use crate::bitmap::Marks;
use crate::reader::Reader;

/// Where a slab's descriptor has a bit for each free slot.
const FREE_SLOTS_AT: u64 = 64;
const MOST_SLOTS: u64 = 1 << 13;

pub(crate) struct Blocks {
    decoder: Decoder,
    /// By the first page that each covers.
    leaves: BTreeMap<u64, Leaf>,
    /// The pages of the extents that were in use at the start.
    active: Vec<u64>,
    owned: Vec<Range<u64>>,
    /// Only a large extent's first and last page are in the tree. For a page that a search back has ended at, this
    /// has how far on no other follows.
    large: BTreeMap<u64, u64>,
}

impl Blocks {
    pub fn new(heap: Heap) -> Self {
        let active = heap.extents.iter().filter(|it| matches!(it.state, State::Active { .. }));
        let active = active.map(|it| it.range.start).collect();
        let mut owned = Vec::from_iter(heap.extents.into_iter().map(|extent| extent.range));
        owned.dedup_by(|next, merged| (merged.end == next.start).then(|| merged.end = next.end).is_some());
        owned.shrink_to_fit();
        Self { decoder: heap.decoder, leaves: heap.leaves, active, owned, large: BTreeMap::new() }
    }

    /// The address of the descriptor that the tree has for this address's page, and what that says. `Err` if the
    /// address is beyond the tree.
    #[inline]
    fn extent(&self, reader: &mut Reader, address: u64) -> Result<Option<(u64, Option<Block>)>, ()> {
        let page = address >> self.decoder.page_bits;
        let (first, leaf) = self.leaves.range(..=page).next_back().ok_or(())?;
        let found = leaf.descriptor(reader, page - first)?;
        Ok(found.map(|(at, descriptor)| (at, self.decoder.blocks(&descriptor))))
    }

    fn containing(&mut self, reader: &mut Reader, address: u64) -> Option<(u64, Block)> {
        let page = 1 << self.decoder.page_bits;
        if let Some((at, block)) = self.extent(reader, address).ok()? {
            return Some((at, block?));
        }
        let (known, searched) =
            self.large.range(..=address).next_back().map_or((0, 0), |(start, end)| (*start, *end));
        let mut before = (searched / page..address / page).rev().map(|number| number * page);
        let start = before.find(|start| !matches!(self.extent(reader, *start), Ok(None))).unwrap_or(known);
        self.large.insert(start, address.max(searched));
        let (at, block) = self.extent(reader, start).ok()??;
        Some((at, block?))
    }
}

fn is_free(reader: &mut Reader, descriptor: u64, block: &Block, slot: u64) -> bool {
    let bits = (block.free > 0).then(|| reader.word(descriptor + FREE_SLOTS_AT + slot / 64 * 8)).flatten();
    bits.is_some_and(|bits| bits >> (slot % 64) & 1 != 0)
}

impl Allocator for Blocks {
    fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        let (at, block) = self.containing(reader, address).filter(|(_, it)| it.range.contains(&address))?;
        let slot = (address - block.range.start) / block.size;
        let start = block.range.start + slot * block.size;
        (!is_free(reader, at, &block, slot)).then_some(start..start + block.size)
    }

    fn owned(&self) -> Vec<Range<u64>> {
        self.owned.clone()
    }

    /// A descriptor's second word is the address of its extent.
    fn is_record(&mut self, reader: &mut Reader, slot: u64, pointer: u64) -> bool {
        matches!(self.extent(reader, pointer), Ok(Some((at, _))) if at + 8 == slot)
    }

    fn batches(&self) -> usize {
        self.active.len()
    }

    fn unmarked(&mut self, reader: &mut Reader, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>) {
        let Ok(Some((at, Some(block)))) = self.extent(reader, self.active[batch]) else { return };
        for slot in 0..((block.range.end - block.range.start) / block.size).min(MOST_SLOTS) {
            let start = block.range.start + slot * block.size;
            starts.extend((!marks.contains(start) && !is_free(reader, at, &block, slot)).then_some(start));
        }
    }
}
