//! The references that are still to be followed in the bulk of a heap.
//!
//! Each page that is read out of turn costs a system call. So references that lead here and there, as from a hash table,
//! wait in a compressed set for their path, and are then followed in the order of their addresses.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use super::paths::NodeId;
use super::{Hint, Reference, Step};

/// A reference to somewhere nearer than this to the last of its kind is followed at once.
const NEAR: u64 = 64 << 10;
/// So is one to somewhere nearer than this to its own slot.
const BESIDE: u64 = 4 << 10;
/// A set costs some hundred bytes, so only a kind of reference that has come so often gets one.
const FREQUENT: u32 = 64;
const SHORT_STACK: usize = 1 << 12;
const LONGEST_STACK: usize = 1 << 17;
/// The reader's cache holds this much, so all the paths that lead into it are followed together.
const STRETCH: u64 = 4 << 20;
const AT_A_TIME: usize = 64;
const RECENT: usize = 1 << 10;

/// A reference, and the path of the object that holds it.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub reference: Reference,
    pub parent: NodeId,
}

/// What alike references share.
pub(super) type Kind = (NodeId, Step, Hint);

#[derive(Clone, Copy, Default)]
struct Recent {
    kind: Kind,
    last: u64,
    times: u32,
}

pub(super) struct Frontier {
    stack: Vec<(u64, Kind)>,
    /// By the stretch of memory that they point into, in words from its start.
    waiting: BTreeMap<(u64, Kind), RoaringBitmap>,
    /// The set that is being followed, and the stretch that it is of.
    sweep: Option<(Kind, roaring::bitmap::IntoIter)>,
    stretch: u64,
    recent: Box<[Recent; RECENT]>,
}

impl Frontier {
    pub fn new() -> Self {
        let recent = Box::new([Recent::default(); RECENT]);
        Self { stack: Vec::new(), waiting: BTreeMap::new(), sweep: None, stretch: 0, recent }
    }

    #[inline(always)]
    pub fn push(&mut self, Item { reference: Reference { slot, address, hint, step }, parent }: Item) {
        // Most objects lie beside the one that refers to them.
        if slot.abs_diff(address) < BESIDE && self.stack.len() < SHORT_STACK {
            self.stack.push((address, (parent, step, hint)));
        } else {
            self.push_further(address, parent, step, hint);
        }
    }

    fn push_further(&mut self, address: u64, parent: NodeId, step: Step, hint: Hint) {
        let kind = (parent, step, hint);
        let index = (parent ^ step.0 << 10 ^ hint << 20).wrapping_mul(0x9e37_79b9) >> 16;
        let recent = &mut self.recent[index as usize % RECENT];
        if recent.kind != kind {
            *recent = Recent { kind, last: address, times: 0 };
        }
        let is_far = std::mem::replace(&mut recent.last, address).abs_diff(address) > NEAR;
        recent.times = recent.times.saturating_add(1);
        // One long list gives nothing to put in order.
        let is_alone = self.stack.is_empty() && self.sweep.is_none() && self.waiting.is_empty();
        let may_wait = recent.times > FREQUENT && !is_alone && (is_far || self.stack.len() >= SHORT_STACK);
        if may_wait || self.stack.len() >= LONGEST_STACK {
            self.waiting.entry((address / STRETCH, kind)).or_default().insert((address % STRETCH / 8) as u32);
        } else {
            self.stack.push((address, kind));
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Item> {
        if self.stack.is_empty() {
            self.take_waiting();
        }
        let (address, (parent, step, hint)) = self.stack.pop()?;
        Some(Item { reference: Reference { slot: 0, address, hint, step }, parent })
    }

    /// Moves the next few to the stack, the lowest address on top.
    fn take_waiting(&mut self) {
        while self.stack.is_empty() {
            if let Some((kind, addresses)) = &mut self.sweep {
                self.stack.extend(
                    addresses.take(AT_A_TIME).map(|it| (self.stretch * STRETCH + 8 * u64::from(it), *kind)),
                );
                self.stack.reverse();
            }
            if self.stack.is_empty() {
                self.sweep = None;
                let onward = self.waiting.range((self.stretch, Kind::default())..).next();
                let Some((&key @ (stretch, kind), _)) = onward.or(self.waiting.first_key_value()) else {
                    return;
                };
                (self.stretch, self.sweep) =
                    (stretch, self.waiting.remove(&key).map(|it| (kind, it.into_iter())));
            }
        }
    }
}
