//! Reads a heap whose collector moves the young objects, perhaps many times a second.
//!
//! The heap sets [`MOVING`] in the address of each object that the next collection may move. Such an address is good until
//! that collection, which the reader notices. What stays good is the slot that had it, if that is in an old object or
//! outside the heap. So those slots are kept. After a collection, all that the moving objects added to the ledger is taken
//! back, and they are followed again from the slots. So are a few small old objects that they led to. The other old
//! objects keep their marks, so each pass has less to do, until one fits between two collections.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use roaring::RoaringTreemap;

use super::frontier::{Item, Kind};
use super::visitor::Stage;
use super::walk::Walk;
use super::{Heap, Reference, Root};

pub(crate) const MOVING: u64 = 1 << 60;

/// The collector has outrun the reading when so many passes, and this much time, have found next to no old objects.
const FRUITLESS_PASSES: usize = 12;
const FRUITLESS_TIME: Duration = Duration::from_millis(1500);
const FREE_REPEATS: usize = 3;
/// A kind of reference with more slots than this is a part of the bulk.
const FEW_SLOTS: u64 = 256;
/// So many are read at a time. The slots lie in order and what they lead to does not, so each gets pages of its own.
const BATCH: usize = 1 << 12;

/// The references that are read from their slots when their rank has its turn.
#[derive(Default)]
pub(super) struct Slots {
    /// That whose turn it is.
    pub rank: u32,
    /// In units of four bytes.
    by_rank: BTreeMap<u32, BTreeMap<Kind, RoaringTreemap>>,
}

impl Slots {
    #[inline(always)]
    pub fn add(&mut self, rank: u32, Item { reference, parent }: Item) {
        self.insert(rank, (parent, reference.step, reference.hint), reference.slot);
    }

    #[inline(never)]
    fn insert(&mut self, rank: u32, kind: Kind, slot: u64) {
        self.by_rank.entry(rank).or_default().entry(kind).or_default().insert(slot >> 2);
    }

    /// Keeps it for the next pass, if it leads from what stays to what moves.
    #[inline(always)]
    pub fn remember(&mut self, item: Item) {
        let Reference { slot, address, .. } = item.reference;
        if address & !slot & MOVING != 0 && slot != 0 {
            self.add(self.rank, item);
        }
    }

    fn forget_moving(&mut self) {
        for kinds in self.by_rank.values_mut() {
            kinds.retain(|_, slots| {
                slots.remove_range(MOVING >> 2..);
                !slots.is_empty()
            });
        }
    }

    fn rank_from(&self, first: u32) -> Option<u32> {
        self.by_rank.range(first..).next().map(|(rank, _)| *rank)
    }
}

impl<H: Heap> Walk<'_, '_, '_, H> {
    pub(super) fn follow_moving(&mut self, roots: &[Root]) -> Result<()> {
        self.visitor.ledger.paths.free_repeats = FREE_REPEATS;
        for root in roots {
            let item = self.item_of(root);
            self.visitor.slots.add(
                root.rank,
                Item { reference: Reference { slot: root.address, ..item.reference }, ..item },
            );
        }
        self.context.reader.await_collector(Instant::now() + FRUITLESS_TIME);
        let mut next = 0;
        while let Some(rank) = self.visitor.slots.rank_from(next) {
            self.follow_slots(rank, true)?;
            self.catch_up(rank)?;
            next = rank + 1;
        }
        self.visitor.ledger.keep_moving();
        Ok(())
    }

    /// Follows the ranks up to `last` again, until no collection comes in between.
    fn catch_up(&mut self, last: u32) -> Result<()> {
        let (mut passes, mut since, mut known) = (0, Instant::now(), 0);
        while self.context.reader.has_moved && !self.visitor.ledger.is_outrun {
            let is_last = passes >= FRUITLESS_PASSES && since.elapsed() >= FRUITLESS_TIME;
            if is_last || !self.context.reader.await_collector(Instant::now() + 4 * FRUITLESS_TIME) {
                self.visitor.ledger.is_outrun = true;
                break;
            }
            self.visitor.ledger.forget_moving();
            self.visitor.slots.forget_moving();
            let old = self.visitor.ledger.collectable_bytes;
            passes += 1;
            if old > known + known / 50 {
                (passes, since, known) = (0, Instant::now(), old);
            }
            let mut next = 0;
            while let Some(rank) =
                self.visitor.slots.rank_from(next).filter(|it| *it <= last && !self.context.reader.has_moved)
            {
                self.follow_slots(rank, false)?;
                next = rank + 1;
            }
        }
        Ok(())
    }

    fn follow_slots(&mut self, rank: u32, is_first: bool) -> Result<()> {
        self.visitor.slots.rank = rank;
        let kinds = self.visitor.slots.by_rank.remove(&rank).unwrap_or_default();
        let (few, many): (Vec<_>, Vec<_>) =
            kinds.into_iter().partition(|(_, slots)| slots.len() <= FEW_SLOTS);
        let mut level = Vec::new();
        for (kind, slots) in few {
            level.extend(slots.into_iter().filter_map(|slot| self.read_slot(kind, slot << 2)));
        }
        self.follow_level(level, is_first)?;
        self.visitor.stage = Stage::Bulk;
        for (kind, slots) in many {
            for (index, slot) in slots.into_iter().enumerate() {
                self.read_slot(kind, slot << 2).into_iter().for_each(|item| self.visitor.frontier.push(item));
                if index % BATCH == BATCH - 1 {
                    self.drain()?;
                }
            }
            self.drain()?;
        }
        Ok(())
    }

    fn read_slot(&mut self, (parent, step, hint): Kind, slot: u64) -> Option<Item> {
        let address = self.heap.reload(self.context, &mut self.visitor.ledger.marks, slot, hint);
        // What is read during a collection says nothing of what the slot will have.
        let is_unsure = self.context.reader.has_moved;
        let item = Item { reference: Reference { slot, address: address.unwrap_or(0), hint, step }, parent };
        if is_unsure {
            self.visitor.slots.add(self.visitor.slots.rank, item);
        } else {
            self.visitor.slots.remember(item);
        }
        (item.reference.address != 0).then_some(item)
    }
}
