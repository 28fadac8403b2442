//! Finds the type of a block that no declaration leads to, as from a stripped program's variable or from a closure.
//!
//! The candidates are the types that the code names. One is taken only if it has the block's size and pointers, if what
//! those point to bears it out, and if no other does so as well. Among equals, the code near the pointer decides.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::descriptors::{Descriptors, MAP, STRUCT, Shape};
use super::layouts::{Slot, SlotKind, Target, is_internal};
use super::objects::Doubts;
use super::references::LARGEST_STRUCT;
use super::spans::Block;
use super::{GoHeap, maps, word};
use crate::census::{Context, Hint, Step};

/// From this many targets on, pointers with no type are no longer told apart.
const MOST_TARGETS: usize = 1 << 16;
const MOST_REMEMBERED: usize = 1 << 16;
/// So many pointers are followed to try one candidate.
const EFFORT: u32 = 48;
const DEPTH: u32 = 2;
const MOST_FUNCTIONS: usize = 16;

/// Where a pointer with no declared type was found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    /// The number of the functions that it comes from, or zero.
    code: u32,
    /// The size of the block that has it, and its offset there.
    place: [u16; 2],
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Plain,
    Slice,
    /// It is within a collection of the standard library, and adds no step to a path.
    Internal,
}

/// Some functions, and once they are needed, the types that they name.
struct Code(Vec<u64>, Option<Rc<HashSet<u64>>>);

#[derive(Default)]
pub(super) struct Guesses {
    code: Vec<Code>,
    /// The structures with their sizes, in that order, and the maps.
    candidates: Option<Rc<Candidates>>,
    /// By the origin, the block's size and its pointers.
    remembered: HashMap<(Origin, u64, u64), Option<Hint>>,
    /// The step to what a closure has captured, by its function.
    pub closures: HashMap<u64, (Step, Origin)>,
    pub doubts: Doubts,
    effort: u32,
}

type Candidates = (Vec<(u64, u64)>, Vec<u64>);

impl Origin {
    pub const ANY: Self = Self { code: 0, place: [0; 2], role: Role::Plain };
    pub const INTERNAL: Self = Self { role: Role::Internal, ..Self::ANY };

    pub fn of_slice(self) -> Self {
        Self { role: Role::Slice, ..self }
    }

    /// For a pointer within the block that this one points to.
    pub fn within(self, size: u64, offset: u64) -> Self {
        let place = if self.role == Role::Slice || size > LARGEST_STRUCT {
            [0, 1]
        } else {
            [size as u16, offset as u16]
        };
        if self.role == Role::Internal { self } else { Self { place, role: Role::Plain, ..self } }
    }
}

impl GoHeap<'_> {
    /// For the pointers that the functions with these addresses use.
    pub(super) fn origin_in(&mut self, addresses: &[u64]) -> Origin {
        self.guesses.code.push(Code(addresses.iter().copied().take(MOST_FUNCTIONS).collect(), None));
        Origin { code: self.guesses.code.len() as u32, ..Origin::ANY }
    }

    pub(super) fn hint_of(&mut self, context: &mut Context, origin: Origin) -> Hint {
        let vague = Origin { role: origin.role, ..Origin::ANY };
        self.hint(context, Target::Unknown(if self.layouts.len() < MOST_TARGETS { origin } else { vague }))
    }

    pub(super) fn guess(&mut self, context: &mut Context, block: &Block, origin: Origin) -> Option<Hint> {
        let (image, first) = (&self.process.image, word(&mut context.reader, block.data)?);
        let code = first.wrapping_sub(image.bias);
        if image.program.functions.code().contains(&code)
            && (self.layouts.has(Target::Closure(first))
                || image.program.functions.at(code).is_some_and(|(_, function)| function.start == code))
        {
            return Some(self.hint(context, Target::Closure(first)));
        }
        if block.size == maps::HEADER
            && let Some(map) = self.guess_map(context, block.data, origin)
        {
            return Some(map);
        }
        if self.is_channel(context, block) {
            return Some(self.hint(context, Target::Channel));
        }
        let bits = self.process.spans.pointer_bits(&mut context.reader, block).filter(|bits| *bits != 0)?;
        self.remembering((origin, block.size, bits), |heap| match origin.role {
            Role::Internal => None,
            Role::Slice => heap.guess_elements(context, block, bits, origin),
            Role::Plain => heap.guess_value(context, block, bits, origin),
        })
    }

    fn remembering(
        &mut self,
        key: (Origin, u64, u64),
        find: impl FnOnce(&mut Self) -> Option<Hint>,
    ) -> Option<Hint> {
        if let Some(known) = self.guesses.remembered.get(&key) {
            return *known;
        }
        let found = (self.guesses.remembered.len() < MOST_REMEMBERED).then(|| find(self))?;
        *self.guesses.remembered.entry(key).or_insert(found)
    }

    fn is_channel(&mut self, context: &mut Context, block: &Block) -> bool {
        let channel = self.process.channel.clone();
        let mut field = |name| word(&mut context.reader, block.data + channel.field(name)?.offset);
        let Some((element, size)) =
            block.suits(channel.size).then(|| field("elemtype").zip(field("elemsize"))).flatten()
        else {
            return false;
        };
        field("qcount") <= field("dataqsiz")
            && self
                .process
                .descriptors
                .get(&mut context.reader, element)
                .is_some_and(|it| it.size == size & 0xffff)
    }

    /// `None` unless a map's header is at this address.
    pub(super) fn guess_map(&mut self, context: &mut Context, address: u64, origin: Origin) -> Option<Hint> {
        let (array, count) = self.first_array(&mut context.reader, address)?;
        let shape = match array.header {
            0 => self.process.spans.pointer_bits(&mut context.reader, &array)?,
            header => word(&mut context.reader, header)?,
        };
        let found = self.remembering((origin, array.size / count, !shape), |heap| {
            let mut scores = Vec::new();
            for &map in &heap.candidates(context).1 {
                let found = heap.process.descriptors.get(&mut context.reader, map);
                let Some(Shape::Map { bucket, .. }) = found.as_ref().map(|it| &it.shape) else { continue };
                let buckets = heap.hint(context, Target::Elements(*bucket));
                // The older layout allocates a sixteenth more.
                let size = heap.layouts.get(buckets).size.saturating_mul(count);
                let suits = array.suits(size) || (count >= 16 && array.suits(size.saturating_add(size / 16)));
                if suits && heap.fits(context, array.data, &array, buckets) {
                    scores.extend(heap.score(context, &array, buckets).map(|score| (score, map)));
                }
            }
            heap.best(context, scores, origin).map(|map| heap.hint(context, Target::Map(map)))
        });
        Some(found.unwrap_or_else(|| self.hint(context, Target::Map(0))))
    }

    fn guess_value(
        &mut self,
        context: &mut Context,
        block: &Block,
        bits: u64,
        origin: Origin,
    ) -> Option<Hint> {
        let (candidates, mut scores) = (self.candidates(context), Vec::new());
        let no_larger = &candidates.0[..candidates.0.partition_point(|(size, _)| *size <= block.room())];
        for &(_, descriptor) in no_larger.iter().rev().take_while(|(size, _)| block.suits(*size)) {
            let hint = self.hint(context, Target::Value(descriptor));
            if self.slots(context, hint).1 == bits {
                scores.extend(self.score(context, block, hint).map(|score| (score, descriptor)));
            }
        }
        self.best(context, scores, origin).map(|descriptor| self.hint(context, Target::Value(descriptor)))
    }

    /// Only the code nearby is asked, since any array of pointers looks like any other.
    fn guess_elements(
        &mut self,
        context: &mut Context,
        block: &Block,
        bits: u64,
        origin: Origin,
    ) -> Option<Hint> {
        let mut scores = Vec::new();
        for &descriptor in self.types_near(origin).iter() {
            let hint = self.hint(context, Target::Elements(descriptor));
            if self.tiled(context, hint) & bits == bits && self.fits(context, block.data, block, hint) {
                scores.extend(
                    self.score(context, block, hint).filter(|it| *it > 0).map(|score| (score, descriptor)),
                );
            }
        }
        self.best(context, scores, origin).map(|descriptor| self.hint(context, Target::Elements(descriptor)))
    }

    /// `scores` has a descriptor with each.
    fn best(&mut self, context: &mut Context, mut scores: Vec<(u32, u64)>, origin: Origin) -> Option<u64> {
        let (most, _) = scores.iter().copied().max()?;
        scores.retain(|(score, _)| *score == most);
        // Which of the instances of a collection it is makes no difference to a path.
        let generic = |(_, descriptor): &(u32, u64)| {
            let found = self.process.descriptors.get(&mut context.reader, *descriptor)?;
            Some(found.name.split_once('[').filter(|_| is_internal(&found.name))?.0.to_owned())
        };
        if let [Some(_)] = Vec::from_iter(HashSet::from_iter(scores.iter().map(generic)))[..] {
            scores.truncate(1);
        }
        let (near, functions) =
            (self.types_near(origin), self.guesses.code.get((origin.code as usize).wrapping_sub(1)));
        let names = Vec::from_iter(
            functions.iter().flat_map(|it| &it.0).map(|it| self.function_name(*it).to_owned()),
        );
        let is_near = |(_, descriptor): &(u32, u64)| {
            let found = self.process.descriptors.get(&mut context.reader, *descriptor);
            let method = found.and_then(|it| {
                it.name.split_once('.').map(|(package, name)| format!("{package}.(*{name})."))
            });
            near.contains(descriptor)
                || method.is_some_and(|start| names.iter().any(|name| name.starts_with(&start)))
        };
        // With nothing to bear it out, even the only candidate may be a slice's array of another type.
        if scores.len() > 1 || most == 0 {
            scores.retain(is_near);
        }
        (scores.len() == 1).then(|| scores[0].1)
    }

    fn types_near(&mut self, origin: Origin) -> Rc<HashSet<u64>> {
        let Some(Code(functions, types)) = self.guesses.code.get_mut((origin.code as usize).wrapping_sub(1))
        else {
            return Rc::default();
        };
        let (image, range) = (&self.process.image, &self.process.descriptors.range);
        let find = || {
            let code =
                functions.iter().filter_map(|it| image.program.functions.at(it.wrapping_sub(image.bias)));
            let operands = code.flat_map(|(_, code)| image.operands(code));
            Rc::new(operands.filter(|it| range.contains(it) && it.is_multiple_of(8)).collect())
        };
        types.get_or_insert_with(find).clone()
    }

    fn candidates(&mut self, context: &mut Context) -> Rc<Candidates> {
        let (image, range) = (&self.process.image, &self.process.descriptors.range);
        let find = || {
            let (mut structures, mut maps) = (Vec::new(), Vec::new());
            for address in image
                .program
                .uses()
                .map(|(it, _)| it.wrapping_add(image.bias))
                .filter(|it| range.contains(it))
            {
                match Descriptors::outline(&mut context.reader, address) {
                    Some((size, STRUCT)) => structures.push((size, address)),
                    Some((8, MAP)) => maps.push(address),
                    _ => {}
                }
            }
            structures.sort_unstable();
            Rc::new((structures, maps))
        };
        self.guesses.candidates.get_or_insert_with(find).clone()
    }

    /// How much bears out that the block is a value or an array of this type. `None` if something rules that out.
    fn score(&mut self, context: &mut Context, block: &Block, hint: Hint) -> Option<u32> {
        self.guesses.effort = 0;
        self.score_block(context, block, hint, DEPTH)
    }

    fn score_block(&mut self, context: &mut Context, block: &Block, hint: Hint, depth: u32) -> Option<u32> {
        const ELEMENTS: u64 = 4;
        let (size, (slots, _)) = (self.layouts.get(hint).size, self.slots(context, hint));
        let count = block.room().checked_div(size)?.clamp(1, ELEMENTS);
        (0..count).map(|index| self.score_slots(context, block.data + index * size, &slots, depth)).sum()
    }

    fn score_slots(&mut self, context: &mut Context, base: u64, slots: &[Slot], depth: u32) -> Option<u32> {
        let mut score = 0;
        for Slot { offset, kind, .. } in slots {
            let [first, second, third] =
                [0, 8, 16].map(|it| word(&mut context.reader, base + offset + it).unwrap_or(0));
            score += match *kind {
                SlotKind::Array { stride, count, ref slots } => {
                    let starts = (0..count.min(8)).map(|index| base + offset + index * stride);
                    starts.map(|start| self.score_slots(context, start, slots, depth)).sum::<Option<u32>>()?
                }
                SlotKind::Collection(..) => 0,
                SlotKind::Interface(_) if first == 0 => (second == 0).then_some(0)?,
                SlotKind::Interface(declared) => match self.dynamic_type(context, first) {
                    Some((_, 0)) => 1,
                    Some((_, actual)) => (actual == declared).then_some(4)?,
                    None => self.process.spans.may_have(first).then_some(0)?,
                },
                SlotKind::Slice(_) if second > third || (first == 0 && third != 0) => return None,
                SlotKind::Slice(hint) => self.score_pointer(
                    context,
                    first,
                    hint,
                    third.checked_mul(self.layouts.get(hint).size)?,
                    depth,
                )?,
                SlotKind::Pointer(hint) if self.layouts.get(hint).target == Target::Text => {
                    (second < 1 << 36 && (first != 0 || second == 0)).then_some(())?;
                    self.score_pointer(context, first, hint, second, depth)?
                }
                SlotKind::Pointer(hint) => {
                    self.score_pointer(context, first, hint, self.layouts.get(hint).size, depth)?
                }
            };
        }
        Some(score)
    }

    /// It is declared to point to so many `bytes`.
    fn score_pointer(
        &mut self,
        context: &mut Context,
        address: u64,
        hint: Hint,
        bytes: u64,
        depth: u32,
    ) -> Option<u32> {
        let Some(block) = self.process.spans.find(&mut context.reader, address) else { return Some(0) };
        let (target, has_pointers) = (self.layouts.get(hint).target, self.layouts.get(hint).has_pointers);
        (bytes <= block.end() - address && (block.has_pointers || !has_pointers || bytes == 0))
            .then_some(())?;
        let fits = self.fits(context, address, &block, hint);
        self.guesses.effort += 1;
        Some(match target {
            Target::Map(descriptor) => {
                let found = self.process.descriptors.get(&mut context.reader, descriptor).filter(|_| fits)?;
                let (&Shape::Map { bucket, .. }, Some((array, _))) =
                    (&found.shape, self.first_array(&mut context.reader, address))
                else {
                    return Some(1);
                };
                let buckets = self.hint(context, Target::Elements(bucket));
                self.fits(context, array.data, &array, buckets).then_some(3)?
            }
            Target::Channel => fits.then_some(1)?,
            Target::Unknown(_) | Target::Closure(_) => 0,
            _ if !fits || !block.suits(bytes) => 0,
            Target::Value(_)
                if self
                    .process
                    .spans
                    .pointer_bits(&mut context.reader, &block)
                    .is_some_and(|it| it != self.slots(context, hint).1) =>
            {
                0
            }
            _ if has_pointers && depth > 0 && self.guesses.effort < EFFORT => {
                1 + self.score_block(context, &block, hint, depth - 1)?
            }
            _ => 1,
        })
    }
}
