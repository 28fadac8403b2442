//! Keeps account of the objects that have been reached, by path and by type.

use foldhash::{HashMap, HashSet};
use heaptrace_os::memory::Memory;
use heaptrace_profile::census::{EXAMPLES, Example, Group};

use super::paths::{Credit, NodeId, Paths};
use super::{Collection, MOVING, NOWHERE, Object, Step, TypeId};
use crate::bitmap::{Bitmap, Marks};
use crate::reader::{MAY_BE_UNTOUCHED, PAGE};

/// Each pass reads the provisional objects anew, so the old ones among them must be few and small.
const MOST_HELD_BY_MOVING: usize = 1 << 12;
const LARGEST_PROVISIONAL: u64 = 1 << 10;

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
    /// The old objects that moving ones have led to, each with whether it was counted as provisional.
    held_by_moving: HashMap<u64, bool>,
    /// What the provisional objects have added to all that. It is taken back after a collection.
    moving: HashMap<(NodeId, TypeId), Share>,
    moving_collections: HashMap<(NodeId, Step), (Collection, u64)>,
    pub is_outrun: bool,
    pub lost_elements: u64,
}

#[derive(Default)]
struct Share {
    count: u64,
    /// Of those that are no part of another.
    whole_count: u64,
    size: Size,
    collectable_bytes: u64,
}

/// The memory of one object, with its parts.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub bytes: u64,
    untouched: u64,
    /// It counts only until the next collection.
    pub is_provisional: bool,
}

impl<'a> Ledger<'a> {
    pub fn new(
        memory: &'a dyn Memory,
        counted_pages: Bitmap,
        wanted: &'a HashSet<u64>,
        marks: Marks,
    ) -> Self {
        let (groups, collections, blocks, collectable_bytes, moving, moving_collections) = Default::default();
        Self {
            held_by_moving: HashMap::default(),
            moving,
            moving_collections,
            is_outrun: false,
            lost_elements: 0,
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
    #[inline(always)]
    pub fn measure(&mut self, size: &mut Size, start: u64, bytes: u64, node: NodeId) {
        let start = start & !MOVING;
        if !self.wanted.is_empty() && self.wanted.contains(&start) {
            self.blocks.push((start, bytes, node));
        }
        if bytes >= MAY_BE_UNTOUCHED && start & NOWHERE == 0 {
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

    #[inline(always)]
    pub fn count(&mut self, object: &Object, size: Size, credit: Credit, is_reached: bool) {
        let node = &mut self.paths.nodes[credit.node as usize];
        node.untouched += size.untouched;
        if size.is_provisional {
            let share = self.moving.entry((credit.node, object.type_id)).or_default();
            share.size.bytes += size.bytes;
            share.size.untouched += size.untouched;
            share.count += u64::from(size.bytes > 0);
            share.whole_count += u64::from(size.bytes > 0 && !credit.is_inside);
            share.collectable_bytes += if object.is_collectable { size.bytes } else { 0 };
        }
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
            group.examples.push(Example { address: object.start & !MOVING, text: None });
        }
        if !is_reached {
            group.tally.unreachable_count += 1;
            group.tally.unreachable_bytes += size.bytes;
            let examples = &mut group.unreachable_examples;
            examples.extend((examples.len() < EXAMPLES).then_some(object.start));
        }
    }

    /// An old object that only a young one holds dies with that, though it stays where it is.
    #[inline(never)]
    pub fn note_held_by_moving(&mut self, address: u64) {
        if self.held_by_moving.len() < MOST_HELD_BY_MOVING && !self.marks.contains(address) {
            self.held_by_moving.entry(address).or_default();
        }
    }

    /// The empty size of an object that is about to be read. It settles whether the object is provisional.
    #[inline(always)]
    pub fn begin(&mut self, object: &Object) -> Size {
        let mut is_provisional = object.start & MOVING != 0;
        if !is_provisional
            && !self.held_by_moving.is_empty()
            && object.bytes <= LARGEST_PROVISIONAL
            && let Some(is_counted) = self.held_by_moving.get_mut(&object.start)
        {
            (*is_counted, is_provisional) = (true, true);
        }
        Size { is_provisional, ..Size::default() }
    }

    pub fn add_collection(&mut self, place: (NodeId, Step), collection: Collection, is_provisional: bool) {
        let all = if is_provisional { &mut self.moving_collections } else { &mut self.collections };
        add_lengths(
            all.entry(place).or_insert((collection, 0)),
            (collection, collection.length.unwrap_or(0)),
        );
    }

    /// As if no provisional object had been met.
    pub fn forget_moving(&mut self) {
        for ((node, type_id), share) in self.moving.drain() {
            let node = &mut self.paths.nodes[node as usize];
            (node.count, node.bytes) = (node.count - share.whole_count, node.bytes - share.size.bytes);
            node.untouched -= share.size.untouched;
            self.collectable_bytes -= share.collectable_bytes;
            if let Some(Group { tally, .. }) = self.groups.get_mut(type_id.0 as usize) {
                (tally.count, tally.bytes) = (tally.count - share.count, tally.bytes - share.size.bytes);
            }
        }
        self.moving_collections.clear();
        self.marks.clear_from(MOVING);
        for (address, _) in self.held_by_moving.drain().filter(|(_, is_counted)| *is_counted) {
            self.marks.remove(address);
        }
    }

    pub fn keep_moving(&mut self) {
        for (place, found) in self.moving_collections.drain() {
            add_lengths(self.collections.entry(place).or_insert((found.0, 0)), found);
        }
    }
}

/// Each is the longest of some collections, and the sum of their lengths.
pub(super) fn add_lengths((longest, sum): &mut (Collection, u64), (other, more): (Collection, u64)) {
    *sum = sum.saturating_add(more);
    if other.length > longest.length {
        *longest = other;
    }
}
