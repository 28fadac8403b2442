//! Takes what a heap tells of one object: its references, its parts, and whether it is a collection.

use foldhash::HashSet;
use heaptrace_profile::holders::Runtime;

use super::frontier::{Frontier, Item};
use super::ledger::{Ledger, Size};
use super::moving::Slots;
use super::paths::{Credit, Paths};
use super::{Breadth, Collection, MOVING, Object, Owner, Reference, Step};
use crate::bitmap::Marks;

/// With so many doubtful references waiting, further ones are followed at once.
const MOST_DOUBTFUL: usize = 1 << 17;
/// From such a pointer, so many objects are read again though they are marked. Their memory may have been reused.
const REVISITS: usize = 64;
/// So many arrays of this size or more are watched, so that one does not count again at its next address.
const MOST_ARRAYS: usize = 32;
pub(super) const LARGE_ARRAY: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Near,
    Bulk,
    /// Gathers the references of an object in the bulk, for a closer look.
    Links,
    /// Only notes what the unreached objects refer to.
    Survey,
    /// Follows nothing.
    Rest,
}

/// What a heap tells of one object.
pub(crate) struct Visitor<'a> {
    pub(super) ledger: Ledger<'a>,
    pub(super) stage: Stage,
    /// The object's.
    pub(super) credit: Credit,
    pub(super) size: Size,
    /// Several references of one level may have led to it.
    pub(super) is_new: bool,
    pub(super) next_level: Vec<Item>,
    pub(super) frontier: Frontier,
    pub(super) doubtful: Vec<Item>,
    pub(super) revisited: Option<HashSet<u64>>,
    pub(super) referred_to: Marks,
    /// It has been counted, and is read again for the references that were missed.
    pub(super) is_second_reading: bool,
    /// The size and the slot of the largest arrays that have been counted.
    pub(super) arrays: Vec<(u64, u64)>,
    pub(super) slots: Slots,
    /// How many references have been taken to be followed.
    pub(super) taken: u64,
}

impl<'a> Visitor<'a> {
    pub(super) fn new(ledger: Ledger<'a>) -> Self {
        let (credit, size, next_level, doubtful, revisited, referred_to, is_second_reading, arrays) =
            Default::default();
        let (stage, frontier) = (Stage::Near, Frontier::new());
        Self {
            is_new: true,
            slots: Slots::default(),
            taken: 0,
            ledger,
            stage,
            credit,
            size,
            next_level,
            frontier,
            doubtful,
            revisited,
            referred_to,
            is_second_reading,
            arrays,
        }
    }

    /// Near the roots, even an offset is worth a step of the path.
    pub fn is_near(&self) -> bool {
        self.stage == Stage::Near
    }

    #[inline(always)]
    pub fn reference(&mut self, reference: Reference) {
        if let Some(item) = self.item(reference) {
            self.push(item);
        }
    }

    /// In a heap that moves: it has its turn with the roots of `rank`.
    #[inline(always)]
    pub fn later(&mut self, rank: u32, reference: Reference) {
        self.put_off(rank, Item { reference, parent: self.credit.node });
    }

    /// The same, and its path starts anew.
    #[inline(always)]
    pub fn later_as_root(&mut self, rank: u32, (runtime, owner): (Runtime, Owner), reference: Reference) {
        let parent = self.ledger.paths.top(runtime, owner);
        self.put_off(rank, Item { reference, parent });
    }

    /// The same, and what only it leads to is garbage.
    pub fn later_as_garbage(&mut self, rank: u32, reference: Reference) {
        self.put_off(
            rank,
            Item { reference: Reference { step: Step::CUT, ..reference }, parent: Paths::GARBAGE },
        );
    }

    fn put_off(&mut self, rank: u32, item: Item) {
        if rank <= self.slots.rank {
            self.slots.remember(item);
            self.push(item);
        } else if item.reference.address & MOVING != 0 || !self.ledger.marks.contains(item.reference.address)
        {
            self.slots.add(rank, item);
        }
    }

    #[inline(always)]
    fn push(&mut self, item: Item) {
        self.taken += 1;
        match self.stage {
            Stage::Near | Stage::Links => {
                std::hint::cold_path();
                self.next_level.push(item)
            }
            _ => self.frontier.push(item),
        }
    }

    /// It gets only what no better reference reaches.
    pub fn doubtful_reference(&mut self, reference: Reference) {
        if let Some(item) = self.item(reference).filter(|_| !self.is_second_reading)
            && !self.postpone(item)
        {
            self.reference(reference);
        }
    }

    /// Memory that the object owns outside itself, such as a list's array. `slot` is zero, or points to it and may change.
    #[inline]
    pub fn part(&mut self, slot: u64, start: u64, bytes: u64) {
        self.note_array(slot, bytes);
        if self.stage == Stage::Survey {
            self.referred_to.insert(start);
        } else if bytes > 0 && self.ledger.marks.insert(start) {
            self.ledger.measure(&mut self.size, start, bytes, self.credit.node);
        }
    }

    pub(super) fn note_array(&mut self, slot: u64, bytes: u64) {
        if bytes >= LARGE_ARRAY && slot != 0 && !self.is_second_reading {
            self.arrays.insert(self.arrays.partition_point(|(larger, _)| *larger > bytes), (bytes, slot));
            self.arrays.truncate(MOST_ARRAYS);
        }
    }

    /// The object is a collection, or has one at `step`.
    pub fn collection(&mut self, step: Step, collection: Collection) {
        if matches!(self.stage, Stage::Near | Stage::Bulk)
            && !self.credit.is_inside
            && !self.is_second_reading
            && self.is_new
        {
            self.ledger.add_collection((self.credit.node, step), collection, self.size.is_provisional);
        }
    }

    /// `None` if there is no need to follow it.
    #[inline(always)]
    fn item(&mut self, mut reference: Reference) -> Option<Item> {
        if self.stage == Stage::Survey {
            self.referred_to.insert(reference.address);
        }
        if self.credit.is_inside {
            reference.step = Step::INSIDE;
        }
        self.slots.remember(Item { reference, parent: self.credit.node });
        if reference.slot & !reference.address & MOVING != 0 {
            self.ledger.note_held_by_moving(reference.address);
        }
        let is_new = self.revisited.is_some()
            || self.stage == Stage::Links
            || !self.ledger.marks.contains(reference.address);
        let is_followed = matches!(self.stage, Stage::Near | Stage::Bulk | Stage::Links);
        (is_new && is_followed).then_some(Item { reference, parent: self.credit.node })
    }

    pub(super) fn postpone(&mut self, item: Item) -> bool {
        let has_room = self.doubtful.len() < MOST_DOUBTFUL;
        self.doubtful.extend(has_room.then_some(item));
        has_room
    }

    /// Tells whether a marked object is to be read again.
    pub(super) fn revisits(&mut self, object: &Object) -> bool {
        let is_first = self.revisited.as_mut().is_some_and(|seen| seen.insert(object.start));
        self.revisited.take_if(|seen| seen.len() >= REVISITS);
        is_first && object.breadth == Breadth::Few
    }
}
