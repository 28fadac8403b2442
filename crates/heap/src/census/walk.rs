//! Follows the references from the roots, in the order that decides which path gets the credit.
//!
//! The objects near the roots go breadth first, which gives each the shortest name. The bulk follows: large collections,
//! then lists and trees, then whatever hangs on a pointer that has changed meanwhile, then the weaker claims.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Instant;

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use roaring::RoaringTreemap;

use super::frontier::{Item, Kind};
use super::ledger::{Ledger, Size};
use super::paths::{Credit, NodeId, Paths};
use super::visitor::{LARGE_ARRAY, Stage, Visitor};
use super::{
    Breadth, Claim, Context, Heap, LISTED, MOVING, Object, Options, OutOfTime, Owner, Reference, Root, Step,
};
use crate::Progress;
use crate::bitmap::Marks;

/// So many objects of each rank count as near its roots.
const NEAR_OBJECTS: usize = 1 << 16;
/// Of an array that keeps being replaced, and of a pointer to objects that live for a microsecond.
const TRIES: usize = 6;
const TRIES_OF_A_POINTER: usize = 64;
/// A pointer that goes back and forth between a few addresses can seem to stand still. Those nearest to the roots are
/// looked at so many times.
const LOOKS: usize = 12;
const LOOKED_AT_OFTEN: usize = 4096;
/// The last few of those come after a wait, if the roots lead to this many objects.
const SLOW_LOOKS: usize = 4;
const WORTH_WAITING: usize = 64;
const FIRST_WORDS: usize = 4;
const MOST_CHANGING: usize = 256;
const MOST_INTERIOR: usize = 1 << 14;
/// An object with no references that is smaller than this gets no path of its own.
const SMALL: u64 = 1 << 10;
/// In a process that runs, an object of this size is read twice. The links of a structure of so many objects are read
/// until few more turn up.
const WORTH_TWO_READINGS: u64 = 64 << 10;
const WORTH_MORE_READINGS: u64 = 1000;
/// A table may lose one of so many elements.
const FEW_LOST: u64 = 50;

type Found = (Object, Size, Credit);

pub(super) struct Walk<'a, 'b, 'c, H> {
    pub heap: &'c mut H,
    pub context: &'c mut Context<'b>,
    pub visitor: Visitor<'a>,
    /// References with a weaker claim than this wait.
    weakest: Claim,
    /// Those into the middle of a block wait only for the sure ones of their rank.
    interior: Vec<Item>,
    is_reached: bool,
    /// The objects of lists and trees that have been met since the last were read again.
    linked: BTreeMap<Kind, RoaringTreemap>,
    has_run: bool,
    /// What one try of a changing pointer has found, for as long as that is little.
    held_back: Option<Vec<Found>>,
    steps: u64,
    deadline: Option<Instant>,
    progress: &'c Progress,
}

/// What the walk near the roots has left for the bulk, in the order in which it is followed.
#[derive(Default)]
struct Left {
    large: Vec<Item>,
    /// And all that the walk had no room for.
    linked: Vec<Item>,
    changing: Vec<Item>,
    weak: Vec<Item>,
}

pub(super) fn walk<'a, 'b: 'a, H: Heap>(
    heap: &mut H,
    context: &mut Context<'b>,
    options: Options<'a>,
    counted: Marks,
    progress: &Progress,
) -> Result<Ledger<'a>> {
    progress.begin("finding the variables", 0);
    let mut roots = heap.roots(context);
    roots.sort_by_key(|root| root.rank);
    let visitor = Visitor::new(Ledger::new(
        context.reader.memory,
        options.counted_pages.clone(),
        options.blocks,
        counted,
    ));
    let (weakest, deadline) = (Claim::Interior, options.deadline);
    let mut walk = Walk {
        heap,
        context,
        visitor,
        weakest,
        interior: Vec::new(),
        is_reached: true,
        linked: BTreeMap::new(),
        has_run: false,
        held_back: None,
        steps: 0,
        deadline,
        progress,
    };
    progress.begin("following references", 0);
    if H::MOVES {
        walk.follow_moving(&roots)?;
        return Ok(walk.visitor.ledger);
    }
    for rank in roots.chunk_by(|a, b| a.rank == b.rank) {
        if rank[0].owner == Owner::Nobody {
            walk.follow_doubtful()?;
        }
        let level = rank.iter().map(|root| walk.item_of(root)).collect();
        walk.follow_level(level, true)?;
    }
    walk.follow_doubtful()?;
    progress.begin("counting what was not reached", 0);
    walk.count_unreached()?;
    Ok(walk.visitor.ledger)
}

impl<H: Heap> Walk<'_, '_, '_, H> {
    pub fn item_of(&mut self, &Root { step, address, hint, runtime, owner, .. }: &Root) -> Item {
        let parent = self.visitor.ledger.paths.top(runtime, owner);
        Item { reference: Reference { slot: 0, address, hint, step }, parent }
    }

    /// An object may be freed, and its memory used again, while it is read.
    fn may_be_reused(&self) -> bool {
        self.has_run && !H::MOVES
    }

    /// Without `has_time` it does not wait to see which pointers change.
    pub fn follow_level(&mut self, first_level: Vec<Item>, has_time: bool) -> Result<()> {
        let Left { large, linked, changing, weak } = self.follow_near(first_level, has_time)?;
        self.visitor.stage = Stage::Bulk;

        // A stray word in the bulk must not take a list from the variable whose turn comes later.
        self.weakest = Claim::Sure;
        large.into_iter().try_for_each(|item| self.follow_latest(item))?;
        for items in self.by_structure(linked) {
            self.context.reader.forget();
            items.into_iter().rev().for_each(|item| self.visitor.frontier.push(item));
            self.drain()?;
            self.follow_links_again()?;
        }
        changing.into_iter().take(MOST_CHANGING).try_for_each(|item| self.follow_changing(item))?;
        self.weakest = Claim::Interior;
        weak.into_iter().try_for_each(|item| self.follow_latest(item))?;
        while let Some(item) = self.interior.pop() {
            self.visitor.frontier.push(item);
            self.drain()?;
        }
        self.follow_links_again()
    }

    /// The ways into one list or tree are followed together, which reads each page fewer times.
    fn by_structure(&self, items: Vec<Item>) -> Vec<Vec<Item>> {
        let (structure_of, mut groups, mut indexes) =
            (self.visitor.ledger.paths.structures(), Vec::<Vec<Item>>::new(), HashMap::default());
        for item in items {
            let first = structure_of(item.parent);
            let index = *indexes.entry(first.unwrap_or(item.parent as usize)).or_insert(groups.len());
            groups.resize_with(groups.len().max(index + 1), Vec::new);
            groups[index].push(item);
        }
        groups
    }

    fn follow_near(&mut self, mut level: Vec<Item>, has_time: bool) -> Result<Left> {
        let (mut left, mut followed, mut first_words) = (Left::default(), Vec::new(), Vec::new());
        self.visitor.stage = Stage::Near;
        while !level.is_empty() {
            // So no object is read from an older copy of its page than the pointer to it was.
            self.context.reader.forget();
            for item in level {
                self.tick()?;
                let found = self.resolve(item);
                if item.reference.slot != 0
                    && first_words.len() < LOOKED_AT_OFTEN
                    && self.context.reader.is_live
                    && !H::MOVES
                {
                    first_words.push((item, self.first_words(item)));
                }
                let Some((object, credit)) = found else {
                    followed.push((item, None));
                    continue;
                };
                let is_spent = followed.len() + self.visitor.next_level.len() >= NEAR_OBJECTS;
                match object.breadth {
                    _ if object.claim == Claim::Interior => left.weak.push(item),
                    Breadth::Many => left.large.push(item),
                    Breadth::Few if credit.repeats || is_spent => left.linked.push(item),
                    Breadth::Few => {
                        self.visit(&object, credit);
                        followed.push((item, Some(credit.node)));
                    }
                    Breadth::None => self.visit(&object, credit),
                }
            }
            level = take(&mut self.visitor.next_level);
        }
        self.has_run = self.has_run || (!followed.is_empty() && self.context.reader.memory.has_run());
        // All the ways into a list or a tree can go stale together, so it is entered again from its start.
        let parents = left.linked.iter().map(|item| item.parent).take(MOST_CHANGING).filter(|_| self.has_run);
        let starts: HashSet<_> = if self.may_be_reused() {
            parents.flat_map(|parent| self.visitor.ledger.paths.alike(parent)).collect()
        } else {
            // Replaced objects still lead on, and a newer first object would count beside the old one.
            parents.collect()
        };
        let mut changes = vec![false; followed.len()];
        for look in 0..if self.has_run && has_time { LOOKS } else { 0 } {
            // On a busy machine the target can be off its processor for all the quick looks.
            if let Some(tries) =
                (look + SLOW_LOOKS).checked_sub(LOOKS).filter(|_| followed.len() >= WORTH_WAITING)
            {
                self.context.reader.wait(tries);
            }
            self.context.reader.forget();
            let looked_at =
                changes.iter_mut().zip(&followed).take(if look == 0 { usize::MAX } else { LOOKED_AT_OFTEN });
            looked_at.for_each(|(changes, (item, _))| *changes |= self.latest(*item).is_some());
        }
        let is_start = |node: &Option<NodeId>| node.is_some_and(|it| starts.contains(&it));
        let changing =
            followed.iter().zip(&changes).filter(|((_, node), changes)| **changes || is_start(node));
        left.changing = changing.map(|((item, _), _)| *item).collect();
        // A pointer can be back at a block that was free or half made when it was read. Small differences are of counts.
        let is_reused = |(item, words): &(Item, [u64; FIRST_WORDS])| {
            self.has_run
                && self.first_words(*item).iter().zip(words).any(|(now, word)| (now ^ word) >> 16 != 0)
        };
        left.changing.extend(first_words.into_iter().filter(is_reused).map(|(item, _)| item));
        // What hangs on a pointer that has changed may have been freed, and now be a part of something else.
        let stale = HashSet::from_iter(
            followed.iter().zip(changes).filter_map(|((_, node), changes)| node.filter(|_| changes)),
        );
        let is_stale = |item: &mut Item| {
            self.visitor.ledger.paths.ancestors(item.parent).any(|it| stale.contains(&(it as NodeId)))
        };
        left.weak.splice(..0, left.linked.extract_if(.., is_stale));
        Ok(left)
    }

    fn first_words(&mut self, item: Item) -> [u64; FIRST_WORDS] {
        let (reader, address) = (&mut self.context.reader, item.reference.address);
        std::array::from_fn(|index| {
            reader.field(address, (index * reader.machine.word_size) as u64).unwrap_or(0)
        })
    }

    /// The reference that the item's slot has now, if that is another.
    fn latest(&mut self, item: Item) -> Option<Item> {
        let (Reference { slot, address, hint, .. }, reader) = (item.reference, &self.context.reader);
        if slot == 0 || !reader.is_live || (slot & MOVING != 0 && reader.has_moved) {
            return None;
        }
        let now = self.heap.reload(self.context, &mut self.visitor.ledger.marks, slot, hint)?;
        let latest = Item { reference: Reference { address: now, ..item.reference }, ..item };
        self.visitor.slots.remember(latest);
        (now != address & !1).then_some(latest)
    }

    /// A large array is replaced as it grows. Only the one that was still in place after it was read counts.
    fn follow_latest(&mut self, mut item: Item) -> Result<()> {
        self.context.reader.forget_page(item.reference.slot & !MOVING);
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
            let (collection, taken) = (self.heap.last_collection(self.context), self.visitor.taken);
            self.read(&object, credit);
            self.context.reader.forget_page(item.reference.slot & !MOVING);
            let is_replaced = self.latest(item).is_some_and(|latest| self.resolve(latest).is_some());
            if !is_replaced || tries_left == 0 {
                self.visitor.ledger.count(&object, self.visitor.size, credit, self.is_reached);
                self.visitor.note_array(item.reference.slot, object.bytes);
                // An element can move from where the reading has yet to come to where it has been.
                // But where garbage stays as it was, an element would count beside the one that has replaced it.
                let lingers = object.is_collectable && !self.heap.counts_references();
                if lingers {
                    self.follow_elements(&object, credit, self.visitor.taken - taken, collection)?;
                } else if self.has_run && self.visitor.size.bytes >= WORTH_TWO_READINGS {
                    self.context.reader.forget();
                    self.read_again(&object, credit);
                }
                break;
            }
        }
        self.drain()?;
        self.follow_links_again()
    }

    /// Follows the `count` references of a table that was read after that `collection`, and notes how many were lost.
    ///
    /// After the next collection, the memory of an element that was replaced can be free, or be that of a later element.
    /// Elements can also be alike by design, so only as many count as lost as have been replaced.
    fn follow_elements(&mut self, table: &Object, credit: Credit, count: u64, collection: u64) -> Result<()> {
        let (missed, few) = (count.saturating_sub(self.drain_counting(credit.node)?), count / FEW_LOST);
        if missed <= few || self.heap.last_collection(self.context) == collection {
            return Ok(());
        }
        self.context.reader.forget();
        self.read_again(table, credit);
        let mut replaced = 0;
        while let Some(Item { reference, .. }) = self.visitor.frontier.pop() {
            self.tick()?;
            let object = self.heap.object(self.context, reference.address, reference.hint);
            let marks = &mut self.visitor.ledger.marks;
            replaced +=
                u64::from(object.is_some_and(|it| it.claim == Claim::Sure && !marks.contains(it.start)));
        }
        self.visitor.ledger.lost_elements += if replaced > few { missed.min(replaced) } else { 0 };
        Ok(())
    }

    fn read_again(&mut self, object: &Object, credit: Credit) {
        (self.visitor.credit, self.visitor.is_second_reading) = (credit, true);
        self.heap.references(self.context, object, &mut self.visitor);
        self.visitor.is_second_reading = false;
    }

    /// A list or a tree that is rearranged while it is read hides parts of itself, which its other objects lead to later.
    fn follow_links_again(&mut self) -> Result<()> {
        let mut all = take(&mut self.linked);
        all.retain(|_, addresses| addresses.len() >= WORTH_MORE_READINGS);
        for (key, mut addresses) in all {
            for _ in 0..TRIES {
                let before = addresses.len();
                self.context.reader.forget();
                for address in addresses.clone() {
                    self.follow_links(key, address << 3, &mut addresses)?;
                }
                addresses |= take(&mut self.linked).remove(&key).unwrap_or_default();
                if addresses.len() - before < before / 200 {
                    break;
                }
            }
        }
        Ok(())
    }

    /// It goes on through objects that are marked but not `known`: their memory was another's when that was counted.
    fn follow_links(
        &mut self,
        (node, step, hint): Kind,
        first: u64,
        known: &mut RoaringTreemap,
    ) -> Result<()> {
        let (mut pending, type_id) = (vec![first], self.visitor.ledger.paths.nodes[node as usize].type_id);
        while let Some(address) = pending.pop() {
            self.tick()?;
            let Some(object) =
                self.heap.object(self.context, address, hint).filter(|it| it.type_id == type_id)
            else {
                continue;
            };
            self.visitor.stage = Stage::Links;
            self.read_again(&object, Credit { node, ..Credit::default() });
            self.visitor.stage = Stage::Bulk;
            // What its other references lead to has taken the place of what was counted.
            while let Some(item @ Item { reference, .. }) = self.visitor.next_level.pop() {
                if let Some((object, credit)) = self.resolve(item).filter(|(_, credit)| credit.repeats) {
                    self.visit(&object, credit);
                    self.drain()?;
                } else if (reference.step, reference.hint) == (step, hint)
                    && known.insert(reference.address >> 3)
                {
                    pending.push(reference.address);
                }
            }
        }
        Ok(())
    }

    /// It is where an array that has been counted has moved to.
    #[cold]
    fn is_replacement(&mut self, object: &Object) -> bool {
        self.visitor.arrays.iter().any(|&(_, slot)| {
            self.context.reader.forget_page(slot);
            self.context
                .reader
                .word(slot)
                .is_some_and(|it| (object.start..object.start + object.bytes).contains(&it))
        })
    }

    /// The way to old data can lead through new objects, as in a list that grows at its head.
    fn follow_changing(&mut self, item: Item) -> Result<()> {
        let (mut best, mut deep_tries) = (Vec::new(), 0);
        for _ in 0..if H::MOVES { TRIES } else { TRIES_OF_A_POINTER } {
            self.context.reader.forget();
            (self.visitor.revisited, self.held_back) = (Some(HashSet::default()), Some(Vec::new()));
            let latest = self.latest(item).unwrap_or(item);
            self.visitor.frontier.push(latest);
            self.drain()?;
            deep_tries += usize::from(self.visitor.revisited.take().is_none() || self.held_back.is_none());
            // A variable that only ever has something small and new has one of those, not all that were seen.
            let bytes = |found: &[Found]| found.iter().map(|(_, size, _)| size.bytes).sum::<u64>();
            best = self.held_back.take().filter(|it| bytes(it) > bytes(&best)).unwrap_or(best);
            if deep_tries == 2 {
                break;
            }
        }
        self.count_all(best);
        self.follow_links_again()
    }

    fn count_all(&mut self, found: Vec<Found>) {
        found.into_iter().for_each(|(object, size, credit)| {
            self.visitor.ledger.count(&object, size, credit, self.is_reached)
        });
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

    pub fn drain(&mut self) -> Result<()> {
        self.drain_counting(NodeId::MAX).map(drop)
    }

    /// Returns how many new objects the references from `parent` have led to.
    fn drain_counting(&mut self, parent: NodeId) -> Result<u64> {
        let mut found = 0;
        while let Some(item) = self.visitor.frontier.pop() {
            self.tick()?;
            if let Some((object, credit)) = self.resolve_inline(item) {
                found += u64::from(item.parent == parent);
                self.visit(&object, credit);
            }
        }
        Ok(found)
    }

    /// `None` if there is no new object, or if the reference has to wait.
    #[inline(never)]
    fn resolve(&mut self, item: Item) -> Option<(Object, Credit)> {
        self.resolve_inline(item)
    }

    #[inline(always)]
    fn resolve_inline(&mut self, item: Item) -> Option<(Object, Credit)> {
        let (Reference { address, hint, step, .. }, visitor) = (item.reference, &mut self.visitor);
        if visitor.revisited.is_none() && visitor.ledger.marks.contains(address) {
            return None;
        }
        let object = self.heap.object(self.context, address, hint)?;
        let is_new = (object.start == address && visitor.revisited.is_none())
            || !visitor.ledger.marks.contains(object.start);
        if object.claim == Claim::None || !(is_new || visitor.revisits(&object)) {
            return None;
        }
        if (object.claim, self.weakest) == (Claim::Interior, Claim::Sure) {
            // A stray word is likeliest to land in a large block, so such a one waits for every rank.
            if object.bytes >= WORTH_TWO_READINGS && visitor.postpone(item) {
                return None;
            }
            // One that leads no further can take little.
            if object.breadth != Breadth::None && self.interior.len() < MOST_INTERIOR {
                self.interior.push(item);
                return None;
            }
        } else if object.claim > self.weakest && visitor.postpone(item) {
            return None;
        }
        let may_be_reused = self.may_be_reused();
        if object.bytes >= LARGE_ARRAY && may_be_reused && self.is_replacement(&object) {
            return None;
        }
        let visitor = &mut self.visitor;
        let is_small = object.breadth == Breadth::None && object.bytes < SMALL;
        let step = if is_small && step.is_named() && step != Step::ELEMENT { Step::CUT } else { step };
        let credit = visitor.ledger.paths.credit(item.parent, step, object.type_id, !visitor.is_near());
        if credit.repeats && may_be_reused && self.is_reached && object.breadth == Breadth::Few {
            self.linked.entry((credit.node, step, hint)).or_default().insert(address >> 3);
        }
        Some((object, credit))
    }

    #[inline(always)]
    fn visit(&mut self, object: &Object, credit: Credit) {
        if !self.read(object, credit) {
            return;
        }
        match &mut self.held_back {
            Some(found) => found.push((*object, self.visitor.size, credit)),
            None => self.visitor.ledger.count(object, self.visitor.size, credit, self.is_reached),
        }
        if let Some(found) = self.held_back.take_if(|found| found.len() as u64 > WORTH_MORE_READINGS) {
            self.count_all(found);
        }
    }

    /// Marks it, measures it and takes its references. Tells whether it was new.
    #[inline(always)]
    fn read(&mut self, object: &Object, credit: Credit) -> bool {
        let visitor = &mut self.visitor;
        (visitor.credit, visitor.size) = (credit, visitor.ledger.begin(object));
        let is_new = visitor.ledger.marks.insert(object.start);
        visitor.is_new = is_new;
        // Then later references to it need no look at the object.
        if object.address != object.start && object.address.is_multiple_of(16) {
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

    /// Where references are counted, an object that nothing refers to was leaked, and so was all that it holds. What is left of the
    /// collectable ones is cycles.
    fn count_unreached(&mut self) -> Result<()> {
        (self.is_reached, self.weakest) = (false, Claim::Doubtful);
        self.context.reader.forget();
        if self.heap.counts_references() {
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
        self.each_unmarked(|_, object| {
            Some(if object.is_collectable { Paths::GARBAGE } else { Paths::UNREACHED })
        })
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
                if object.bytes >= LARGE_ARRAY && self.has_run && self.is_replacement(&object) {
                    continue;
                }
                if let Some(parent) = choose(self, &object) {
                    let credit = self.visitor.ledger.paths.credit(parent, Step::CUT, object.type_id, true);
                    let is_leaf = self.visitor.stage == Stage::Rest && !self.heap.counts_references();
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
