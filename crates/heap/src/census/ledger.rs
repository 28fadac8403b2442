//! Keeps account of the objects that have been reached, by path and by type.

use foldhash::{HashMap, HashSet};
use heaptrace_os::memory::Memory;
use heaptrace_profile::census::{EXAMPLES, Example, Group};

use super::paths::{Credit, NodeId, Paths};
use super::{Collection, Object, Step};
use crate::bitmap::{Bitmap, Marks};
use crate::reader::{MAY_BE_UNTOUCHED, PAGE};

pub(super) struct Ledger<'a> {
    memory: &'a dyn Memory,
    counted_pages: Bitmap,
    wanted: &'a HashSet<u64>,
    pub marks: Marks,

    pub paths: Paths,
    /// By type.
    pub groups: Vec<Group>,
    /// The longest at each place, and the sum of all their lengths.
    pub collections: HashMap<(NodeId, Step), (Collection, u64)>,
    /// The address and the size of each wanted block that was met.
    pub blocks: Vec<(u64, u64, NodeId)>,
    pub collectable_bytes: u64,
}

/// The memory of one object, with its parts.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub bytes: u64,
    untouched: u64,
}

impl<'a> Ledger<'a> {
    pub fn new(memory: &'a dyn Memory, counted_pages: Bitmap, wanted: &'a HashSet<u64>) -> Self {
        let (marks, groups, collections, blocks, collectable_bytes) = Default::default();
        Self {
            memory,
            counted_pages,
            wanted,
            marks,
            paths: Paths::new(),
            groups,
            collections,
            blocks,
            collectable_bytes,
        }
    }

    /// Adds a piece of an object to its size.
    #[inline]
    pub fn measure(&mut self, size: &mut Size, start: u64, bytes: u64, node: NodeId) {
        if !self.wanted.is_empty() && self.wanted.contains(&start) {
            self.blocks.push((start, bytes, node));
        }
        if bytes >= MAY_BE_UNTOUCHED {
            self.measure_pages(size, start, bytes);
        } else if self.counted_pages.is_empty() || !self.counted_pages.contains(start / PAGE) {
            size.bytes += bytes;
        }
    }

    #[cold]
    fn measure_pages(&mut self, size: &mut Size, start: u64, bytes: u64) {
        let runs = self.memory.touched(start..start.saturating_add(bytes));
        let touched: u64 = runs.iter().map(|run| run.end - run.start).sum();
        // The spare half of a vector that has just doubled counts, as it does for every allocator's own figures.
        let mut counted = if touched + PAGE >= bytes / 2 { bytes } else { touched };
        size.untouched += bytes - counted;
        if !self.counted_pages.is_empty() {
            let pages = runs.into_iter().flat_map(|run| run.start / PAGE..run.end.div_ceil(PAGE));
            let (all, shared) = pages.fold((0, 0), |(all, shared), it| {
                (all + 1, shared + u64::from(self.counted_pages.contains(it)))
            });
            counted -= (u128::from(counted) * u128::from(shared) / u128::from(all.max(1u64))) as u64;
        }
        size.bytes += counted;
    }

    #[inline]
    pub fn count(&mut self, object: &Object, size: Size, credit: Credit, is_reached: bool) {
        let node = &mut self.paths.nodes[credit.node as usize];
        node.untouched += size.untouched;
        if size.bytes == 0 {
            return;
        }
        node.bytes += size.bytes;
        self.collectable_bytes += if object.is_collectable { size.bytes } else { 0 };
        if !credit.is_inside {
            (node.count, node.largest) = (node.count + 1, node.largest.max(size.bytes));
        }
        let index = object.type_id.0 as usize;
        if index >= self.groups.len() {
            self.groups.resize(index + 1, Group { min_size: u64::MAX, ..Group::default() });
        }
        let group = &mut self.groups[index];
        (group.tally.count, group.tally.bytes) = (group.tally.count + 1, group.tally.bytes + size.bytes);
        (group.min_size, group.max_size) = (group.min_size.min(size.bytes), group.max_size.max(size.bytes));
        if group.examples.len() < EXAMPLES {
            group.examples.push(Example { address: object.start, text: None });
        }
        if !is_reached {
            group.tally.unreachable_count += 1;
            group.tally.unreachable_bytes += size.bytes;
            let examples = &mut group.unreachable_examples;
            examples.extend((examples.len() < EXAMPLES).then_some(object.start));
        }
    }

    pub fn add_collection(&mut self, node: NodeId, step: Step, collection: Collection) {
        let known = self.collections.entry((node, step)).or_insert((collection, 0));
        add_lengths(known, (collection, collection.length.unwrap_or(0)));
    }
}

/// Each is the longest of some collections, and the sum of their lengths.
pub(super) fn add_lengths((longest, sum): &mut (Collection, u64), (other, more): (Collection, u64)) {
    *sum = sum.saturating_add(more);
    if other.length > longest.length {
        *longest = other;
    }
}
