//! Follows the references from the roots, in the order that decides which path gets the credit.
//!
//! The objects near the roots go breadth first, which gives each the shortest name. The bulk follows: large collections,
//! then lists and trees, then whatever hangs on a pointer that has changed meanwhile, then the weaker claims.

use std::mem::take;
use std::time::Instant;

use anyhow::{Result, ensure};
use foldhash::HashSet;

use super::frontier::{Frontier, Item};
use super::ledger::{Ledger, Size};
use super::paths::{Credit, NodeId, Paths};
use super::{
    Breadth, Claim, Collection, Context, Heap, LISTED, Object, Options, OutOfTime, Owner, Reference, Root,
    Step,
};
use crate::Progress;
use crate::bitmap::Marks;

/// So many objects of each rank count as near its roots.
const NEAR_OBJECTS: usize = 1 << 16;
/// With so many doubtful references waiting, further ones are followed at once.
const MOST_DOUBTFUL: usize = 1 << 17;
/// Of a pointer that keeps changing.
const TRIES: usize = 6;
const MOST_CHANGING: usize = 512;
/// From such a pointer, so many objects are read again though they are marked. Their memory may have been reused.
const REVISITS: usize = 64;
/// An object with no references that is smaller than this gets no path of its own.
const SMALL: u64 = 1 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Near,
    Bulk,
    /// Only notes what the unreached objects refer to.
    Survey,
    /// Follows nothing.
    Rest,
}

/// What a heap tells of one object.
pub(crate) struct Visitor<'a> {
    ledger: Ledger<'a>,
    stage: Stage,
    /// The object's.
    credit: Credit,
    size: Size,
    next_level: Vec<Item>,
    frontier: Frontier,
    doubtful: Vec<Item>,
    revisited: Option<HashSet<u64>>,
    referred_to: Marks,
}

impl Visitor<'_> {
    /// Near the roots, even an offset is worth a step of the path.
    pub fn is_near(&self) -> bool {
        self.stage == Stage::Near
    }

    #[inline]
    pub fn reference(&mut self, reference: Reference) {
        if let Some(item) = self.item(reference) {
            match self.stage {
                Stage::Near => self.next_level.push(item),
                _ => self.frontier.push(item),
            }
        }
    }

    /// It gets only what no better reference reaches.
    pub fn doubtful_reference(&mut self, reference: Reference) {
        if let Some(item) = self.item(reference)
            && !self.postpone(item)
        {
            self.reference(reference);
        }
    }

    /// Memory that the object owns outside itself, such as a list's array.
    #[inline]
    pub fn part(&mut self, start: u64, bytes: u64) {
        if self.stage == Stage::Survey {
            self.referred_to.insert(start);
        } else if bytes > 0 && self.ledger.marks.insert(start) {
            self.ledger.measure(&mut self.size, start, bytes, self.credit.node);
        }
    }

    /// The object is a collection, or has one at `step`.
    pub fn collection(&mut self, step: Step, collection: Collection) {
        if matches!(self.stage, Stage::Near | Stage::Bulk) && !self.credit.is_inside {
            self.ledger.add_collection(self.credit.node, step, collection);
        }
    }

    /// `None` if there is no need to follow it.
    #[inline]
    fn item(&mut self, mut reference: Reference) -> Option<Item> {
        if self.stage == Stage::Survey {
            self.referred_to.insert(reference.address);
        }
        if self.credit.is_inside {
            reference.step = Step::INSIDE;
        }
        let is_new = self.revisited.is_some() || !self.ledger.marks.contains(reference.address);
        let is_followed = matches!(self.stage, Stage::Near | Stage::Bulk);
        (is_new && is_followed).then_some(Item { reference, parent: self.credit.node })
    }

    fn postpone(&mut self, item: Item) -> bool {
        let has_room = self.doubtful.len() < MOST_DOUBTFUL;
        self.doubtful.extend(has_room.then_some(item));
        has_room
    }

    /// Tells whether a marked object is to be read again.
    fn revisits(&mut self, object: &Object) -> bool {
        let is_first = self.revisited.as_mut().is_some_and(|seen| seen.insert(object.start));
        self.revisited.take_if(|seen| seen.len() >= REVISITS);
        is_first && object.breadth == Breadth::Few
    }
}

struct Walk<'a, 'b, 'c, H> {
    heap: H,
    context: &'c mut Context<'b>,
    visitor: Visitor<'a>,
    /// References with a weaker claim than this wait.
    weakest: Claim,
    is_reached: bool,
    steps: u64,
    deadline: Option<Instant>,
    progress: &'c Progress,
}

/// What the walk near the roots has left for the bulk, in the order in which it is followed.
#[derive(Default)]
struct Left {
    large: Vec<Item>,
    linked: Vec<Item>,
    changing: Vec<Item>,
    interior: Vec<Item>,
}

pub(super) fn walk<'a, 'b: 'a>(
    mut heap: impl Heap,
    context: &mut Context<'b>,
    options: Options<'a>,
    progress: &Progress,
) -> Result<Ledger<'a>> {
    progress.begin("finding the variables", 0);
    let mut roots = heap.roots(context);
    roots.sort_by_key(|root| root.rank);
    let (credit, size, next_level, doubtful, revisited, referred_to) = Default::default();
    let ledger = Ledger::new(context.reader.memory, options.counted_pages, options.blocks);
    let (stage, frontier) = (Stage::Near, Frontier::new());
    let visitor =
        Visitor { ledger, stage, credit, size, next_level, frontier, doubtful, revisited, referred_to };
    let (weakest, deadline) = (Claim::Interior, options.deadline);
    let mut walk = Walk { heap, context, visitor, weakest, is_reached: true, steps: 0, deadline, progress };
    progress.begin("following references", 0);
    for rank in roots.chunk_by(|a, b| a.rank == b.rank) {
        if rank[0].owner == Owner::Nobody {
            walk.follow_doubtful()?;
        }
        walk.follow_roots(rank)?;
    }
    walk.follow_doubtful()?;
    progress.begin("counting what was not reached", 0);
    walk.count_unreached()?;
    Ok(walk.visitor.ledger)
}

impl<H: Heap> Walk<'_, '_, '_, H> {
    fn follow_roots(&mut self, roots: &[Root]) -> Result<()> {
        let paths = &mut self.visitor.ledger.paths;
        let item = |&Root { step, address, hint, runtime, owner, .. }: &Root| Item {
            reference: Reference { slot: 0, address, hint, step },
            parent: paths.top(runtime, owner),
        };
        let first_level = roots.iter().map(item).collect();
        let Left { large, linked, changing, interior } = self.follow_near(first_level)?;
        self.visitor.stage = Stage::Bulk;
        large.into_iter().chain(linked).try_for_each(|item| self.follow_latest(item))?;
        changing.into_iter().take(MOST_CHANGING).try_for_each(|item| self.follow_changing(item))?;
        interior.into_iter().try_for_each(|item| self.follow_latest(item))
    }

    fn follow_near(&mut self, mut level: Vec<Item>) -> Result<Left> {
        let (mut left, mut followed) = (Left::default(), Vec::new());
        self.visitor.stage = Stage::Near;
        while !level.is_empty() {
            // So no object is read from an older copy of its page than the pointer to it was.
            self.context.reader.forget();
            for item in level {
                self.tick()?;
                let Some((object, credit)) = self.resolve(item) else {
                    followed.push(item);
                    continue;
                };
                let is_spent = followed.len() + self.visitor.next_level.len() >= NEAR_OBJECTS;
                match object.breadth {
                    _ if object.claim == Claim::Interior => left.interior.push(item),
                    Breadth::Many => left.large.push(item),
                    Breadth::Few if credit.repeats => left.linked.push(item),
                    Breadth::Few if is_spent => left.large.push(item),
                    Breadth::Few => {
                        self.visit(&object, credit);
                        followed.push(item);
                    }
                    Breadth::None => self.visit(&object, credit),
                }
            }
            level = take(&mut self.visitor.next_level);
        }
        self.context.reader.forget();
        followed.retain(|item| self.latest(*item).is_some());
        Ok(Left { changing: followed, ..left })
    }

    /// The reference that the item's slot has now, if that is another.
    fn latest(&mut self, item: Item) -> Option<Item> {
        let Reference { slot, address, .. } = item.reference;
        let word = (slot != 0 && self.context.reader.is_live).then(|| self.context.reader.word(slot))??;
        // The lowest bit can be a tag.
        let reference = Reference { address: word & !1, ..item.reference };
        (word | 1 != address | 1).then_some(Item { reference, ..item })
    }

    /// A large array is replaced as it grows. Only the one that was still in place after it was read counts.
    fn follow_latest(&mut self, mut item: Item) -> Result<()> {
        self.context.reader.forget_page(item.reference.slot);
        for tries_left in (0..TRIES).rev() {
            if let Some(latest) = self.latest(item) {
                self.context.reader.forget();
                item = if self.resolve(latest).is_some() { latest } else { item };
            }
            let Some((object, credit)) = self.resolve(item) else { break };
            if object.breadth != Breadth::Many {
                self.visit(&object, credit);
                break;
            }
            self.context.reader.forget();
            self.read(&object, credit);
            self.context.reader.forget_page(item.reference.slot);
            let is_replaced = self.latest(item).is_some_and(|latest| self.resolve(latest).is_some());
            if !is_replaced || tries_left == 0 {
                self.visitor.ledger.count(&object, self.visitor.size, credit, self.is_reached);
                break;
            }
        }
        self.drain()
    }

    /// The way to old data can lead through new objects, as in a list that grows at its head.
    fn follow_changing(&mut self, item: Item) -> Result<()> {
        for _ in 0..TRIES {
            self.context.reader.forget();
            self.visitor.revisited = Some(HashSet::default());
            let latest = self.latest(item).unwrap_or(item);
            self.visitor.frontier.push(latest);
            self.drain()?;
        }
        self.visitor.revisited = None;
        Ok(())
    }

    fn follow_doubtful(&mut self) -> Result<()> {
        (self.visitor.stage, self.weakest) = (Stage::Bulk, Claim::Doubtful);
        self.context.reader.forget();
        while !self.visitor.doubtful.is_empty() {
            for item in take(&mut self.visitor.doubtful) {
                self.visitor.frontier.push(item);
                self.drain()?;
            }
        }
        self.weakest = Claim::Interior;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while let Some(item) = self.visitor.frontier.pop() {
            self.tick()?;
            if let Some((object, credit)) = self.resolve(item) {
                self.visit(&object, credit);
            }
        }
        Ok(())
    }

    /// `None` if there is no new object, or if the reference has to wait.
    #[inline]
    fn resolve(&mut self, item: Item) -> Option<(Object, Credit)> {
        let (Reference { address, hint, step, .. }, visitor) = (item.reference, &mut self.visitor);
        if visitor.revisited.is_none() && visitor.ledger.marks.contains(address) {
            return None;
        }
        let object = self.heap.object(self.context, address, hint)?;
        let is_new = !visitor.ledger.marks.contains(object.start);
        if object.claim == Claim::None || !(is_new || visitor.revisits(&object)) {
            return None;
        }
        if object.claim > self.weakest && visitor.postpone(item) {
            return None;
        }
        let is_small = object.breadth == Breadth::None && object.bytes < SMALL;
        let step = if is_small && step.is_named() && step != Step::ELEMENT { Step::CUT } else { step };
        Some((object, visitor.ledger.paths.credit(item.parent, step, object.type_id, !visitor.is_near())))
    }

    #[inline]
    fn visit(&mut self, object: &Object, credit: Credit) {
        if self.read(object, credit) {
            self.visitor.ledger.count(object, self.visitor.size, credit, self.is_reached);
        }
    }

    /// Marks it, measures it and takes its references. Tells whether it was new.
    #[inline]
    fn read(&mut self, object: &Object, credit: Credit) -> bool {
        let visitor = &mut self.visitor;
        (visitor.credit, visitor.size) = (credit, Size::default());
        let is_new = visitor.ledger.marks.insert(object.start);
        // Then later references to it need no look at the object.
        if object.address.is_multiple_of(16) {
            visitor.ledger.marks.insert(object.address);
        }
        if is_new {
            visitor.ledger.measure(&mut visitor.size, object.start, object.bytes, credit.node);
        }
        if object.breadth != Breadth::None {
            self.heap.references(self.context, object, visitor);
        }
        is_new
    }

    #[inline]
    fn tick(&mut self) -> Result<()> {
        self.steps += 1;
        if self.steps.is_multiple_of(1 << 14) {
            self.progress.advance(1 << 14);
            ensure!(self.deadline.is_none_or(|end| Instant::now() < end), OutOfTime);
        }
        Ok(())
    }

    /// With a collector, an object that nothing refers to was leaked, and so was all that it holds. What is left of the
    /// collectable ones is cycles.
    fn count_unreached(&mut self) -> Result<()> {
        (self.is_reached, self.weakest) = (false, Claim::Doubtful);
        self.context.reader.forget();
        if self.heap.has_collector() {
            self.visitor.stage = Stage::Survey;
            self.each_unmarked(|walk, object| {
                walk.heap.references(walk.context, object, &mut walk.visitor);
                None
            })?;
            self.visitor.stage = Stage::Bulk;
            self.each_unmarked(|walk, object| {
                let referred_to = &mut walk.visitor.referred_to;
                let is_first = !referred_to.contains(object.address) && !referred_to.contains(object.start);
                is_first.then_some(Paths::UNREACHED)
            })?;
            self.each_unmarked(|_, object| object.is_collectable.then_some(Paths::GARBAGE))?;
        }
        self.visitor.stage = Stage::Rest;
        self.each_unmarked(|_, _| Some(Paths::UNREACHED))
    }

    /// `choose` gives the node to credit the object to, with all that it leads to.
    fn each_unmarked(&mut self, choose: impl Fn(&mut Self, &Object) -> Option<NodeId>) -> Result<()> {
        let (mut starts, mut batch) = (Vec::new(), 0);
        while self.heap.unmarked(self.context, batch, &mut self.visitor.ledger.marks, &mut starts) {
            for start in starts.drain(..) {
                self.tick()?;
                let is_new = !self.visitor.ledger.marks.contains(start);
                let Some(object) = is_new.then(|| self.heap.object(self.context, start, LISTED)).flatten()
                else {
                    continue;
                };
                if let Some(parent) = choose(self, &object) {
                    let credit = self.visitor.ledger.paths.credit(parent, Step::CUT, object.type_id, true);
                    let is_leaf = self.visitor.stage == Stage::Rest && !self.heap.has_collector();
                    let breadth = if is_leaf { Breadth::None } else { object.breadth };
                    self.visit(&Object { breadth, ..object }, credit);
                    self.drain()?;
                }
            }
            batch += 1;
        }
        Ok(())
    }
}
