//! The references of values, arrays, channels and closures, and of blocks with no known type.

use std::ops::Range;

use super::descriptors::Shape;
use super::guess::{Origin, Role};
use super::layouts::{Slot, SlotKind, Target};
use super::objects::LARGE;
use super::{GoHeap, word};
use crate::census::{Collection, Context, Hint, Object, Reference, Segment, Step, Visitor};
use crate::native::UNKNOWN;
use crate::reader::PAGE;

/// A larger block with no known type is taken for an array.
pub(super) const LARGEST_STRUCT: u64 = 512;
const MOST_DYNAMIC: usize = 1 << 16;

/// Zero if it cannot be read, which is counted.
#[inline(always)]
fn pointer_at(context: &mut Context, slot: u64) -> u64 {
    word(&mut context.reader, slot).unwrap_or_else(|| {
        context.unread += 8;
        0
    })
}

impl GoHeap<'_> {
    /// It may point to an object of either heap.
    #[inline(always)]
    pub(super) fn may_be_pointer(&self, value: u64) -> bool {
        self.process.spans.may_have(value) || self.native.as_ref().is_some_and(|it| it.zones.contains(value))
    }

    #[inline(always)]
    pub(super) fn refer(&self, visitor: &mut Visitor, reference: Reference) {
        let address = reference.address;
        if self.process.spans.may_have(address) || self.data.iter().any(|it| it.contains(&address)) {
            visitor.reference(reference);
        } else if address != 0 && self.may_be_pointer(address) {
            visitor.reference(Reference { hint: UNKNOWN, ..reference });
        }
    }

    /// Of the value at `base`.
    #[inline]
    pub(super) fn follow(&mut self, context: &mut Context, base: u64, slots: &[Slot], visitor: &mut Visitor) {
        for Slot { offset, step, kind } in slots {
            let (slot, step) = (base.wrapping_add(*offset), *step);
            match *kind {
                SlotKind::Pointer(hint) => {
                    self.refer(visitor, Reference { slot, address: pointer_at(context, slot), hint, step })
                }
                SlotKind::Slice(hint) => {
                    let (address, expected) = (pointer_at(context, slot), self.layouts.get(hint));
                    let length = word(&mut context.reader, slot.wrapping_add(8));
                    if address != 0
                        && (visitor.is_near()
                            || length.is_some_and(|it| it.saturating_mul(expected.size) >= LARGE))
                    {
                        visitor.collection(
                            step,
                            Collection { type_id: self.slice, element: expected.element, length },
                        );
                    }
                    self.refer(visitor, Reference { slot, address, hint, step });
                }
                _ => self.follow_other(context, slot, step, kind, visitor),
            }
        }
    }

    fn follow_other(
        &mut self,
        context: &mut Context,
        slot: u64,
        step: Step,
        kind: &SlotKind,
        visitor: &mut Visitor,
    ) {
        match *kind {
            SlotKind::Interface(_) => {
                let (data, table) = (slot.wrapping_add(8), pointer_at(context, slot));
                let address = pointer_at(context, data);
                if address != 0 {
                    let hint = self.dynamic_type(context, table).map(|(hint, _)| hint);
                    let hint = hint.unwrap_or_else(|| self.hint(context, Target::Unknown(Origin::ANY)));
                    self.refer(visitor, Reference { slot: data, address, hint, step });
                }
            }
            SlotKind::Array { stride, count, ref slots } => {
                self.follow_each(context, slot..slot.saturating_add(stride * count), stride, slots, visitor)
            }
            SlotKind::Collection(type_id, length) if visitor.is_near() => {
                let length = length.and_then(|offset| word(&mut context.reader, slot.wrapping_add(offset)));
                visitor.collection(step, Collection { type_id, element: None, length });
            }
            _ => {}
        }
    }

    #[inline]
    fn follow_each(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        stride: u64,
        slots: &[Slot],
        visitor: &mut Visitor,
    ) {
        let count = (range.end - range.start).checked_div(stride).unwrap_or(0);
        context.each_run(range.clone(), |context, run| {
            let index = |address: u64| address.saturating_sub(range.start);
            for index in index(run.start) / stride.max(1)..index(run.end).div_ceil(stride.max(1)).min(count) {
                self.follow(context, range.start + index * stride, slots, visitor);
            }
        });
    }

    /// From the first word of an interface: what its second points to, and the interface's descriptor or zero.
    #[inline]
    pub(super) fn dynamic_type(&mut self, context: &mut Context, table: u64) -> Option<(Hint, u64)> {
        if table < 1 << 16
            || table >> 48 != 0
            || !table.is_multiple_of(8)
            || self.process.spans.may_have(table)
        {
            return None;
        }
        if let Some(known) = self.dynamic.get(&table) {
            return *known;
        }
        let found =
            context.reader.memory.mapping_at(table).and_then(|_| self.read_dynamic_type(context, table));
        if found.is_some() || self.dynamic.len() < MOST_DYNAMIC {
            self.dynamic.insert(table, found);
        }
        found
    }

    /// An interface with methods points to a table, which starts with its own type and that of its value.
    fn read_dynamic_type(&mut self, context: &mut Context, table: u64) -> Option<(Hint, u64)> {
        let (reader, descriptors) = (&mut context.reader, &mut self.process.descriptors);
        let (first, second) = (word(reader, table)?, word(reader, table + 8)?);
        let has_methods =
            descriptors.get(reader, first).is_some_and(|it| matches!(it.shape, Shape::Interface));
        let found = descriptors.get(reader, if has_methods { second } else { table })?;
        let mut hint = self.hint(context, Target::Value(found.address));
        if found.is_direct {
            let [Slot { kind: SlotKind::Pointer(inner), .. }] = *self.slots(context, hint).0 else {
                return None;
            };
            hint = inner;
        }
        Some((hint, if has_methods { first } else { 0 }))
    }

    #[inline]
    pub(super) fn of_value(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        hint: Hint,
        visitor: &mut Visitor,
    ) {
        let (slots, _) = self.slots(context, hint);
        self.follow(context, range.start, &slots, visitor);
        // It may be the first field of a slightly larger value.
        let rest = range.start + self.layouts.get(hint).size.next_multiple_of(8)..range.end;
        if !rest.is_empty() {
            self.of_words(context, rest, Origin::ANY, |_, _| Step::SAME, visitor);
        }
    }

    #[inline]
    pub(super) fn of_elements(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        hint: Hint,
        visitor: &mut Visitor,
    ) {
        let (slots, _) = self.slots(context, hint);
        self.follow_each(context, range, self.layouts.get(hint).size, &slots, visitor);
    }

    pub(super) fn of_channel(
        &mut self,
        context: &mut Context,
        object: &Object,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let channel = self.process.channel.clone();
        let mut field = |name| word(&mut context.reader, object.address + channel.field(name)?.offset);
        let (length, buffer, element, timer) =
            (field("qcount"), field("buf")?, field("elemtype")?, field("timer"));
        let hint = self.hint(context, Target::Elements(element));
        let element = self.layouts.get(hint).element;
        visitor.collection(Step::SAME, Collection { type_id: object.type_id, element, length });
        // Elements with no pointers follow it in its own block.
        if let Some(array) = self.array_at(context, buffer).filter(|it| it.start != object.start) {
            visitor.part(0, array.start, array.size);
            self.of_elements(context, array.data..array.end(), hint, visitor);
        }
        let hint = self.hint(context, Target::Unknown(Origin::INTERNAL));
        self.refer(visitor, Reference { slot: 0, address: timer?, hint, step: Step::SAME });
        Some(())
    }

    /// Nothing describes the variables that it has captured.
    pub(super) fn of_closure(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        code: u64,
        visitor: &mut Visitor,
    ) {
        let (step, origin) = self.guesses.closures.get(&code).copied().unwrap_or_else(|| {
            let name = format!("<captured by {}>", self.function_name(code));
            let found = (context.labels.attribute(Step::SAME, &name), self.origin_in(&[code]));
            *self.guesses.closures.entry(code).or_insert(found)
        });
        self.of_words(context, range, origin, |_, _| step, visitor);
    }

    pub(super) fn of_untyped(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        origin: Origin,
        visitor: &mut Visitor,
    ) {
        let (is_array, is_near) =
            (origin.role == Role::Slice || range.end - range.start > LARGEST_STRUCT, visitor.is_near());
        let step = |context: &mut Context, offset: u64| match origin.role {
            Role::Internal => Step::SAME,
            _ if is_array => Step::ELEMENT,
            _ if is_near => context.labels.step(Segment::Field(format!("+{offset:#x}").into())),
            _ => Step::SAME,
        };
        self.of_words(context, range, origin, step, visitor);
    }

    /// Any word may be a pointer. `step` gets its offset.
    #[inline]
    pub(super) fn of_words(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        origin: Origin,
        step: impl Fn(&mut Context, u64) -> Step,
        visitor: &mut Visitor,
    ) {
        let size = range.end - range.start;
        context.each_run(range.clone(), |context, run| {
            let mut slot = run.start;
            while slot + 8 <= run.end {
                let Some(address) = word(&mut context.reader, slot) else {
                    let end = (slot + 1).next_multiple_of(PAGE).min(run.end);
                    (context.unread, slot) = (context.unread + (end - slot), end);
                    continue;
                };
                if self.may_be_pointer(address) && self.may_hold_pointer(context, slot) {
                    let offset = slot - range.start;
                    let (step, origin) = (step(context, offset), origin.within(size, offset));
                    self.of_word(
                        context,
                        Reference { slot, address, hint: UNKNOWN, step },
                        slot,
                        origin,
                        visitor,
                    );
                }
                slot += 8;
            }
        });
    }

    /// The runtime tells which words of a small block are pointers. The others can be numbers, or left from an earlier value.
    fn may_hold_pointer(&mut self, context: &mut Context, slot: u64) -> bool {
        let (spans, reader) = (&mut self.process.spans, &mut context.reader);
        let Some(block) = spans.find(reader, slot).filter(|it| it.size <= LARGEST_STRUCT) else {
            return true;
        };
        let is_set = |bits: Option<u64>| bits.is_none_or(|bits| bits >> ((slot - block.start) / 8) & 1 != 0);
        // The block may be newer than the copy of its bits.
        is_set(spans.pointer_bits(reader, &block))
            || (self.guesses.doubts.is_worth_a_look() && {
                spans.forget_bits(reader, &block);
                self.guesses.doubts.settle(is_set(spans.pointer_bits(reader, &block)))
            })
    }

    /// A pointer at `slot` with no declared type. The words beside it may show it to be an interface's or a slice's.
    pub(super) fn of_word(
        &mut self,
        context: &mut Context,
        reference: Reference,
        slot: u64,
        origin: Origin,
        visitor: &mut Visitor,
    ) {
        let before = word(&mut context.reader, slot - 8).unwrap_or(0);
        if let Some((hint, _)) = self.dynamic_type(context, before) {
            // The entries of a `sync.Map` are of types that only generic code names.
            let is_entry = origin.role == Role::Internal && reference.step == Step::SAME;
            let step = if is_entry { Step::ELEMENT } else { reference.step };
            return self.refer(visitor, Reference { hint, step, ..reference });
        }
        let [length, capacity] = [8, 16].map(|it| word(&mut context.reader, slot + it).unwrap_or(0));
        let room = |heap: &mut Self, context: &mut Context| {
            heap.process
                .spans
                .find(&mut context.reader, reference.address)
                .map(|it| it.end() - reference.address)
        };
        let is_slice = origin.role != Role::Internal
            && (2..=capacity).contains(&length)
            && capacity < 1 << 32
            && room(self, context).is_some_and(|room| room % capacity <= room / 4 && room >= capacity);
        if is_slice && (visitor.is_near() || length >= LARGE) {
            visitor.collection(
                reference.step,
                Collection { type_id: self.slice, element: None, length: Some(length) },
            );
        }
        let hint = self.hint_of(context, if is_slice { origin.of_slice() } else { origin });
        self.refer(visitor, Reference { hint, ..reference });
    }
}
