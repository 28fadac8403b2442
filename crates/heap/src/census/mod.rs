//! The census of any heap: which variables hold its memory, and its objects by type.
//!
//! A [`Heap`] gives roots, objects and references. The census follows them while the target runs, credits each object
//! once to the first path that reaches it, and counts what it could not read. It knows no allocator and no runtime. It
//! keeps a bit for each object and a figure for each path, but no reference. `docs/internals/heaps.md` has the method.

mod frontier;
mod holders;
mod labels;
mod ledger;
mod moving;
mod paths;
mod places;
#[cfg(test)]
mod tests;
mod tries;
mod visitor;
mod walk;

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use heaptrace_profile::census::Group;
use heaptrace_profile::holders::{Holdings, Runtime};

pub(crate) use self::labels::{Labels, Segment, SegmentId, Step, TypeId};
pub(crate) use self::moving::MOVING;
pub(crate) use self::tries::{Disturbance, MovingHeap, take_moving};
pub(crate) use self::visitor::Visitor;
use crate::Progress;
use crate::bitmap::{Bitmap, Marks};
use crate::reader::{MAY_BE_UNTOUCHED, Reader};

/// What a heap knows of an object from the reference to it, such as its type. Only the heap gives it a meaning.
pub(crate) type Hint = u32;
/// The address is one that [`Heap::unmarked`] gave.
pub(crate) const LISTED: Hint = Hint::MAX;

/// The start of an object has this bit if its bytes do not lie there.
pub(crate) const NOWHERE: u64 = 1 << 59;

pub(crate) trait Heap {
    /// Its collector moves objects, as [`moving`] describes. Then a root's address is that of its slot.
    const MOVES: bool = false;

    fn roots(&mut self, context: &mut Context) -> Vec<Root>;

    /// `None` unless an object is there now.
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object>;

    /// Tells `visitor` of every reference that the object holds, and of the memory that it owns outside itself.
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor);

    /// The address that a reference's slot has now.
    fn reload(&mut self, context: &mut Context, _marks: &mut Marks, slot: u64, _hint: Hint) -> Option<u64> {
        // The lowest bit can be a tag.
        context.reader.word(slot).map(|word| word & !1)
    }

    /// Adds the unmarked blocks of one batch, of those that were in use at the start. `false` after the last batch.
    fn unmarked(&mut self, _: &mut Context, _batch: usize, _: &mut Marks, _starts: &mut Vec<u64>) -> bool {
        false
    }

    /// It changes with each collection, if that frees objects and moves none.
    fn last_collection(&mut self, _: &mut Context) -> u64 {
        0
    }

    /// It frees an object with its last reference. So one that nothing refers to was leaked, and only cycles are garbage.
    fn counts_references(&self) -> bool {
        false
    }
}

/// What the census and its heap both use.
pub(crate) struct Context<'a> {
    pub reader: Reader<'a>,
    pub labels: Labels,
    /// References that were surely to an object, and led to none.
    pub changed: u64,
    /// The bytes that may hold references, and could not be read.
    pub unread: u64,
}

impl Context<'_> {
    /// Calls `each` for the parts that may hold anything but zeros.
    #[inline(always)]
    pub fn each_run(&mut self, range: Range<u64>, mut each: impl FnMut(&mut Self, Range<u64>)) {
        if range.end.saturating_sub(range.start) < MAY_BE_UNTOUCHED {
            return each(self, range);
        }
        self.reader.memory.touched(range).into_iter().for_each(|run| each(self, run));
    }
}

pub(crate) struct Root {
    pub step: Step,
    pub address: u64,
    pub hint: Hint,
    pub runtime: Runtime,
    /// The roots of a lower rank get the credit for all that they reach. Among equals, the nearest does.
    pub rank: u32,
    pub owner: Owner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    #[default]
    User,
    /// A suspended function that it leads to, as an event loop does, is named by itself.
    Library,
    /// It is a place with no variables, where a word may only look like a pointer.
    Nobody,
    /// What it leads to is freed when memory is short.
    Soft,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Object {
    /// As it was referred to.
    pub address: u64,
    /// Of its memory.
    pub start: u64,
    /// Zero if it is not in the heap.
    pub bytes: u64,
    pub type_id: TypeId,
    /// For [`Heap::references`].
    pub hint: Hint,
    pub breadth: Breadth,
    pub claim: Claim,
    /// A collector frees it once no root leads to it.
    pub is_collectable: bool,
}

/// How many references an object may have.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Breadth {
    None,
    #[default]
    Few,
    /// Or it is so large that it matters if it is replaced while it is read.
    Many,
}

/// How good a reference's claim to its object is. The weaker ones wait for the others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claim {
    #[default]
    Sure,
    /// It points into the middle of a block.
    Interior,
    /// It may be stale, or no pointer at all.
    Doubtful,
    /// The object is a root of its own.
    None,
}

#[derive(Clone, Copy)]
pub(crate) struct Reference {
    /// Where the pointer lies, or zero. It is read again to see whether it has changed.
    pub slot: u64,
    pub address: u64,
    pub hint: Hint,
    pub step: Step,
}

/// A collection, as a report describes it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Collection {
    pub type_id: TypeId,
    /// If its declaration tells. Otherwise its elements do.
    pub element: Option<TypeId>,
    pub length: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    /// The pages that another process shares, and has been credited with.
    pub counted_pages: &'a Bitmap,
    /// The blocks whose holders are wanted.
    pub blocks: &'a HashSet<u64>,
    pub deadline: Option<Instant>,
}

pub(crate) struct Outcome {
    pub holdings: Holdings,
    pub types: Vec<Group>,
    /// For each of [`Options::blocks`] that was reached: its address, its size, and the index of its holder if that is listed.
    pub blocks: Vec<(u64, u64, Option<usize>)>,
    /// The bytes that were credited to the roots with each step.
    pub roots: HashMap<Step, u64>,
    /// Of the objects that are collectable, reached or not.
    pub collectable_bytes: u64,
    /// The collector never left the time to read all the objects that it moves.
    pub is_outrun: bool,
    /// The elements of large tables that were replaced and collected before they could be counted.
    pub lost_elements: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("the time for reading heaps ran out")]
pub struct OutOfTime;

/// Fails if the time runs out, since half a census would name the wrong holder. What is `counted` already is left out.
pub(crate) fn take(
    heap: &mut impl Heap,
    context: &mut Context,
    options: Options,
    counted: Marks,
    progress: &Progress,
) -> Result<Outcome> {
    let ledger = walk::walk(heap, context, options, counted, progress)?;
    let mut outcome = holders::list(ledger, context);
    let reading = &mut outcome.holdings.reading;
    (reading.processes, reading.changed_count, reading.unread_bytes) =
        (1, context.changed + outcome.lost_elements, context.unread);
    Ok(outcome)
}
