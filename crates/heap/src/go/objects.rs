//! Tells what a block is, from the pointer to it and from the block itself.

use heaptrace_profile::census::Kind;

use super::guess::Origin;
use super::layouts::{Target, is_internal};
use super::spans::Block;
use super::{GoHeap, word};
use crate::census::{Breadth, Claim, Context, Hint, Object, TypeId};

/// A block of this size is read with the bulk of the heap, and so is a map of this length.
pub(super) const LARGE: u64 = 8 << 10;
const LONG: u64 = 256;

/// How many times in a row something was read anew, and had not changed.
#[derive(Default)]
pub(super) struct Doubts(u32);

impl Doubts {
    /// After many in vain, only a few are.
    pub fn is_worth_a_look(&mut self) -> bool {
        const MANY: u32 = 256;
        self.0 = self.0.wrapping_add(1);
        self.0 < MANY || self.0.is_multiple_of(MANY)
    }

    pub fn settle(&mut self, has_changed: bool) -> bool {
        self.0 *= u32::from(!has_changed);
        has_changed
    }
}

impl GoHeap<'_> {
    #[inline]
    pub(super) fn go_object(
        &mut self,
        context: &mut Context,
        address: u64,
        declared: Hint,
    ) -> Option<Object> {
        let block = self.process.spans.find(&mut context.reader, address);
        let (block, hint) = match block {
            Some(block) if self.fits(context, address, &block, declared) => (block, declared),
            _ => match self.identify(context, address, declared) {
                Some(found) => found,
                None => return self.outside_the_heap(context, address, declared),
            },
        };
        let (target, label) = (self.layouts.get(hint).target, self.layouts.get(hint).label);
        let breadth = match target {
            Target::Channel => Breadth::Few,
            _ if !block.has_pointers => Breadth::None,
            Target::Map(_) if word(&mut context.reader, block.data) >= Some(LONG) => Breadth::Many,
            _ if block.size >= LARGE => Breadth::Many,
            _ => Breadth::Few,
        };
        let is_sliced = matches!(self.layouts.get(declared).target, Target::Elements(_) | Target::Text);
        let claim = match target {
            Target::Goroutine => Claim::Sure,
            _ if self.stacks.is_root(&block) => Claim::None,
            // A timer points to the list of them all, which is a part of the scheduler.
            _ if block.size >= self.process.processor.size
                && self.process.processors.contains(&block.data) =>
            {
                if address == block.data {
                    Claim::Doubtful
                } else {
                    Claim::None
                }
            }
            _ if address > block.data && !is_sliced => Claim::Interior,
            _ => Claim::Sure,
        };
        let type_id = if label == TypeId::default() { untyped_label(context, &block) } else { label };
        let Block { start, size: bytes, data: address, .. } = block;
        Some(Object { address, start, bytes, type_id, hint, breadth, claim, is_collectable: true })
    }

    /// The block is what the pointer is declared to point to.
    #[inline(always)]
    pub(super) fn fits(&mut self, context: &mut Context, address: u64, block: &Block, hint: Hint) -> bool {
        let expected = self.layouts.get(hint);
        let (size, is_alike, is_start) =
            (expected.size, expected.has_pointers == block.has_pointers, address == block.data);
        match expected.target {
            // Small values with no pointers share their blocks.
            Target::Value(_) => is_alike && block.suits(size) && (is_start || block.size == 16),
            Target::Elements(_) if !block.has_pointers => is_alike,
            Target::Elements(_) => is_alike && self.has_elements(context, address, block, hint),
            Target::Text => !block.has_pointers,
            Target::Map(_) => is_start && block.has_pointers && block.size == super::maps::HEADER,
            Target::Channel => is_start && block.room() >= self.process.channel.size,
            Target::Goroutine => is_start,
            Target::Unknown(_) => !block.has_pointers,
            Target::Closure(_) | Target::Declared(_) | Target::Variable => false,
        }
    }

    /// A slice can also be of an array within a structure.
    fn has_elements(&mut self, context: &mut Context, address: u64, block: &Block, hint: Hint) -> bool {
        let (expected, offset) = (self.layouts.get(hint), address.wrapping_sub(block.data));
        match expected.target {
            _ if expected.size > block.room() || !offset.is_multiple_of(expected.size) => false,
            Target::Elements(element) if block.header != 0 => {
                word(&mut context.reader, block.header) == Some(element)
            }
            _ => {
                let (tiled, bits) =
                    (self.tiled(context, hint), self.process.spans.pointer_bits(&mut context.reader, block));
                // The last elements may be beyond the slice's capacity.
                bits.is_some_and(|bits| bits == tiled & u64::MAX.unbounded_shr(bits.leading_zeros()))
            }
        }
    }

    /// The words that are pointers, of the first 64 of an array.
    pub(super) fn tiled(&mut self, context: &mut Context, hint: Hint) -> u64 {
        let (mut bits, mut words) = (self.slots(context, hint).1, (self.layouts.get(hint).size / 8).max(1));
        while words < 64 {
            (bits, words) = (bits | bits << words, 2 * words);
        }
        bits
    }

    /// For a block that is not simply what was declared.
    fn identify(&mut self, context: &mut Context, address: u64, declared: Hint) -> Option<(Block, Hint)> {
        let (target, spans) = (self.layouts.get(declared).target, &mut self.process.spans);
        spans.may_have(address).then_some(())?;
        let is_surprise = !matches!(target, Target::Unknown(_) | Target::Closure(_));
        let mut block = spans.find(&mut context.reader, address);
        if (is_surprise || block.is_none())
            && !spans.is_stack(&mut context.reader, address)
            && self.guesses.doubts.is_worth_a_look()
            && self.guesses.doubts.settle(spans.renew(&mut context.reader, address))
        {
            block = spans.find(&mut context.reader, address);
            context.reader.forget_page(address);
        }
        let block = block?;
        if self.fits(context, address, &block, declared) {
            return Some((block, declared));
        }
        let origin = match target {
            Target::Unknown(origin) => origin,
            // It may point to one element of an array, or to the part that several types start with.
            Target::Value(descriptor) => {
                let elements = self.hint(context, Target::Elements(descriptor));
                let found = self.process.descriptors.get(&mut context.reader, descriptor)?;
                let is_array = found.size.saturating_mul(2) <= block.room()
                    && self.fits(context, address, &block, elements);
                match is_internal(&found.name) {
                    true => Origin::INTERNAL,
                    false if is_array => return Some((block, elements)),
                    false => Origin::ANY,
                }
            }
            _ => Origin::ANY,
        };
        let guessed = self.by_header(context, &block).or_else(|| self.guess(context, &block, origin));
        Some((block, guessed.unwrap_or_else(|| self.hint(context, Target::Unknown(origin)))))
    }

    /// A header has the type of an array's elements.
    pub(super) fn by_header(&mut self, context: &mut Context, block: &Block) -> Option<Hint> {
        let descriptor = (block.header != 0).then(|| word(&mut context.reader, block.header))??;
        let size =
            self.process.descriptors.get(&mut context.reader, descriptor).filter(|it| it.has_pointers)?.size;
        let target =
            if block.suits(size) && size > block.room() / 2 { Target::Value } else { Target::Elements };
        (size <= block.room()).then(|| self.hint(context, target(descriptor)))
    }

    /// A variable, or a value among the variables or on a stack. It has no bytes of its own.
    fn outside_the_heap(&mut self, context: &mut Context, address: u64, declared: Hint) -> Option<Object> {
        let is_there = [address, address.saturating_add(self.layouts.get(declared).size.max(1) - 1)]
            .into_iter()
            .all(|address| {
                self.data.iter().any(|it| it.contains(&address))
                    || self.process.spans.is_stack(&mut context.reader, address)
            });
        let hint = match self.layouts.get(declared).target {
            Target::Variable => return Some(self.variable_as_object(address, declared)),
            Target::Value(_) | Target::Declared(_) | Target::Map(_) if is_there => declared,
            Target::Unknown(origin) if is_there => self.guess_map(context, address, origin)?,
            _ => return None,
        };
        let expected = self.layouts.get(hint);
        let is_large =
            matches!(expected.target, Target::Map(_)) && word(&mut context.reader, address) >= Some(LONG);
        let breadth = if is_large { Breadth::Many } else { Breadth::Few };
        Some(Object { address, start: address, type_id: expected.label, hint, breadth, ..Object::default() })
    }

    /// Nothing declares its type.
    #[inline]
    pub(super) fn garbage(&mut self, context: &mut Context, block: &Block) -> Object {
        let typed = self.by_header(context, block).map(|hint| self.layouts.get(hint).label);
        let type_id = typed.unwrap_or_else(|| untyped_label(context, block));
        let (Block { start, size: bytes, .. }, breadth) = (*block, Breadth::None);
        Object { address: start, start, bytes, type_id, breadth, is_collectable: true, ..Object::default() }
    }
}

#[inline]
fn untyped_label(context: &mut Context, block: &Block) -> TypeId {
    context.labels.untyped(if block.has_pointers { Kind::Pointers } else { Kind::Data }, block.size)
}
