//! Finds the references in a block or a variable, and names each.

use std::ops::Range;

use super::containers::Storage;
use super::fields::{Lookup, MOST_STEPS, Mark, Target, Trail, Word};
use super::layouts::{LayoutId, Shape};
use super::roots::Contents;
use super::{Native, Targets, UNKNOWN};
use crate::census::{Context, Object, Reference, Segment, Step, Visitor};

/// Untyped memory of up to this size is taken for a structure, and more for an array: a block, and a variable.
const LARGEST_STRUCTURE: u64 = 1 << 10;
const LARGEST_VARIABLE: u64 = 16 << 10;
/// Of the variables with no names in one stretch of data.
const MOST_NAMELESS: usize = 4096;
/// No memory is there, so a value in a register has no other fields to read.
const NOWHERE: u64 = 1 << 63;

/// What a word of a block belongs to.
enum Slot {
    /// A value of this layout at this address.
    In(LayoutId, u64, Trail),
    Link(Target),
    Untyped(Step),
    /// Room that is not in use, with whatever was there before.
    Spare,
}

impl Native<'_> {
    pub(super) fn of_block(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        let (&Object { address, start, bytes, .. }, target) = (object, self.targets.get(object.hint));
        let (range, inline) = (start..start + bytes, Trail::new(Step::SAME, Mark::Dot));
        match target {
            Target::Text => {}
            Target::Unknown => {
                let class =
                    self.class_at(context, start).map(|(name, _)| context.labels.type_name(name).to_owned());
                let (is_structure, is_near) =
                    (bytes <= LARGEST_STRUCTURE || class.is_some(), visitor.is_near());
                let class = class.unwrap_or_default();
                self.scan(context, range, visitor, |context, slot| match (is_structure, is_near) {
                    (false, _) => Slot::Untyped(Step::ELEMENT),
                    (true, false) => Slot::Untyped(Step::SAME),
                    (true, true) => Slot::Untyped(field(context, format!("->{class}+{:#x}", slot - start))),
                });
            }
            Target::Value(layout) if address == start && self.is_array(layout, bytes) => {
                let (size, trail) = (self.layouts.size(layout), Trail::new(Step::ELEMENT, Mark::Dot));
                self.scan(context, range, visitor, |_, slot| {
                    Slot::In(layout, slot - (slot - start) % size, trail)
                });
            }
            Target::Value(layout) => {
                let value = self.layouts.get(layout);
                let record = if let Shape::Record(record) = &value.shape { Some(record) } else { None };
                let end = if record.is_some_and(|it| it.is_open) { range.end } else { address + value.size };
                let has_links = record.is_some_and(|it| it.storage == Storage::TreeNode);
                self.scan(context, range, visitor, |_, slot| match slot {
                    _ if (address..end).contains(&slot) => {
                        Slot::In(layout, address, Trail::new(Step::SAME, Mark::Arrow))
                    }
                    _ if has_links => Slot::Link(target),
                    // What follows a whole value may be the allocator's rounding.
                    _ if address == start && start + bytes - end < 32 => Slot::Spare,
                    _ => Slot::Untyped(Step::SAME),
                });
            }
            Target::Elements(layout, limit) => {
                let size = self.layouts.size(layout).max(1);
                self.scan(context, range, visitor, |_, slot| match (slot - start) / size {
                    index if index >= limit.unwrap_or(bytes / size) => Slot::Spare,
                    index => Slot::In(layout, start + index * size, inline),
                });
            }
            Target::Node(layout, offset) => {
                let value = start + offset..(start + offset).saturating_add(self.layouts.size(layout));
                self.scan(context, range, visitor, |_, slot| match slot {
                    _ if slot < value.start => Slot::Link(target),
                    _ if slot < value.end => Slot::In(layout, value.start, inline),
                    _ => Slot::Spare,
                });
            }
            Target::Buckets(layout, offset) => {
                self.scan(context, range, visitor, |_, _| Slot::Link(Target::Node(layout, offset)))
            }
            Target::SwissTable(layout) => {
                const NOT_FULL: u8 = 0x80;
                let size = self.layouts.size(layout).max(1);
                self.scan(context, start..address, visitor, |context, slot| {
                    let index = (address - slot - 1) / size;
                    match context.reader.array(address + index) {
                        Some([..NOT_FULL]) if (index + 1) * size <= address - start => {
                            Slot::In(layout, address - (index + 1) * size, inline)
                        }
                        _ => Slot::Spare,
                    }
                });
            }
        }
    }

    pub(super) fn of_region(&mut self, context: &mut Context, index: usize, visitor: &mut Visitor) {
        let (range, trail) = (self.regions[index].range.clone(), Trail::new(Step::SAME, Mark::Dot));
        let start = range.start;
        match self.regions[index].contents {
            Contents::Typed(layout, base) => {
                self.scan(context, range, visitor, |_, _| Slot::In(layout, base, trail))
            }
            Contents::Register(layout, offset, address) if self.zones.contains(address) => {
                let mut lookup = Lookup {
                    layouts: &mut self.layouts,
                    context,
                    visitor,
                    slot: NOWHERE + offset % NOWHERE,
                    last_collection: 0,
                    steps_left: MOST_STEPS,
                };
                let (word, step) = lookup.word(layout, NOWHERE, trail);
                tell(&mut self.targets, visitor, word, Reference { slot: 0, address, hint: UNKNOWN, step });
            }
            Contents::Register(..) => {}
            Contents::Untyped => {
                let is_structure = range.end - start <= LARGEST_VARIABLE;
                self.scan(context, range, visitor, |context, slot| match slot - start {
                    _ if !is_structure => Slot::Untyped(Step::ELEMENT),
                    0 => Slot::Untyped(Step::SAME),
                    offset => Slot::Untyped(field(context, format!("+{offset:#x}"))),
                });
            }
            Contents::Stripped(bias) => {
                let mut named = 0..MOST_NAMELESS;
                self.scan(context, range, visitor, |context, slot| match named.next() {
                    Some(_) => Slot::Untyped(field(context, format!("+{:#x}", slot.wrapping_sub(bias)))),
                    None => Slot::Untyped(Step::ELEMENT),
                });
            }
            Contents::Anything => self.zones.each_pointer(context, range, |context, slot, address| {
                if !self.allocators.iter_mut().any(|it| it.is_record(&mut context.reader, slot, address)) {
                    visitor.reference(Reference { slot: 0, address, hint: UNKNOWN, step: Step::CUT });
                }
            }),
            Contents::Words(ref words) => {
                let pointers = words.iter().filter(|word| self.zones.contains(**word));
                pointers.for_each(|&address| {
                    visitor.reference(Reference { slot: 0, address, hint: UNKNOWN, step: Step::CUT })
                });
            }
        }
    }

    #[inline]
    fn scan(
        &mut self,
        context: &mut Context,
        range: Range<u64>,
        visitor: &mut Visitor,
        mut place: impl FnMut(&mut Context, u64) -> Slot,
    ) {
        let (Self { zones, layouts, targets, .. }, mut last_collection) = (self, 0);
        zones.each_pointer(context, range, |context, slot, address| {
            let (word, step) = match place(context, slot) {
                Slot::In(layout, base, trail) => {
                    let mut lookup =
                        Lookup { layouts, context, visitor, slot, last_collection, steps_left: MOST_STEPS };
                    let found = lookup.word(layout, base, trail);
                    last_collection = lookup.last_collection;
                    found
                }
                Slot::Link(target) => (Word::Pointer(target), Step::SAME),
                Slot::Untyped(step) => (Word::Pointer(Target::Unknown), step),
                Slot::Spare => (Word::Other, Step::SAME),
            };
            tell(targets, visitor, word, Reference { slot, address, hint: UNKNOWN, step });
        });
    }
}

#[inline]
fn tell(targets: &mut Targets, visitor: &mut Visitor, word: Word, reference: Reference) {
    match word {
        Word::Pointer(target) => visitor.reference(Reference { hint: targets.hint(target), ..reference }),
        Word::Other => visitor.doubtful_reference(reference),
        Word::Weak => {}
    }
}

fn field(context: &mut Context, name: String) -> Step {
    context.labels.step(Segment::Field(name.into()))
}
