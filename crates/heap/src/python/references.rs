//! The references in each kind of object, and the memory that it owns outside itself.

use super::classes::{Base, Class, OBJECT_HEADER};
use super::{ANY, LONG, MANY, OBJECT, PythonHeap, refer};
use crate::census::{Collection, Context, Object, Reference, Step, Visitor};

pub(super) const LENGTH: u64 = 16;
/// No collection is longer, unless it is damaged or was read as it changed.
pub(super) const LONGEST: u64 = 1 << 34;
/// Of an array that keeps being replaced.
const TRIES: usize = 8;

impl PythonHeap<'_> {
    #[inline]
    pub(super) fn of_object(
        &mut self,
        context: &mut Context,
        object: &Object,
        class: &Class,
        is_namespace: bool,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let (address, end) = (object.address, object.start + object.bytes);
        self.of_attributes(context, object, class, visitor);
        for field in &class.fields {
            self.of_word(context, address + field.offset, field.is_object, field.step, visitor);
        }
        // A class that no variable names lives as long as its objects.
        if class.is_heap_type && self.met_classes.insert(class.address) {
            visitor.doubtful_reference(Reference {
                slot: 0,
                address: class.address,
                hint: OBJECT,
                step: Step::INSIDE,
            });
        }
        let own = address + OBJECT_HEADER..address + class.base_size;
        match class.base {
            Base::Other if class.item_size > 0 => {
                self.of_words(context, address + class.size..end, Step::ELEMENT, visitor)
            }
            Base::Dict => self.of_dict(context, object, is_namespace, visitor)?,
            Base::List | Base::Set => self.of_array(context, object, class.base, visitor)?,
            Base::Tuple => {
                let length = context.reader.field(address, LENGTH)?;
                self.of_items(context, own.end, length.min(object.bytes / 8), 8, visitor);
                note_length(visitor, object, length);
            }
            Base::Deque => self.of_deque(context, object, visitor)?,
            Base::Str => self.of_string(context, address, visitor)?,
            Base::Other | Base::Bytes | Base::Int | Base::Float => {}
            Base::ByteArray => {
                let [_, room, start] = self.words(context, address + LENGTH)?;
                self.own(context, visitor, 0, start, room.min(LONGEST << 6));
            }
            Base::Array => {
                let [_, start, room, kind] = self.words(context, address + LENGTH)?;
                let bytes = room.min(LONGEST) * context.reader.number(kind.wrapping_add(4), 4)?.min(16);
                self.own(context, visitor, 0, start, bytes);
            }
            Base::NumpyArray => self.of_numpy_array(context, object, visitor)?,
            Base::Function => {
                self.of_closure(context, address, visitor);
                for (offset, name) in [(0, "__defaults__"), (8, "__kwdefaults__")] {
                    let step = context.labels.attribute(Step::SAME, name);
                    self.of_word(
                        context,
                        address + self.layout.function_defaults + offset,
                        true,
                        step,
                        visitor,
                    );
                }
                self.of_inside(context, own, visitor);
            }
            Base::Code | Base::Module => self.of_inside(context, own, visitor),
            Base::Cell => self.of_cell(context, address, Step::SAME, visitor)?,
            Base::Generator => {
                match self.frame_of_generator(context, address) {
                    Some(frame) if self.layout.minor <= 10 => refer(visitor, 0, frame, OBJECT, Step::SAME),
                    Some(frame) => _ = self.of_frame(context, frame, visitor),
                    None => {}
                }
                let name = address + self.layout.generator_name;
                self.of_inside(context, name - 8..name + 16, visitor);
            }
            Base::Frame => {
                let frame = self.frame_of_object(context, address, class.size + 8)?;
                self.of_frame(context, frame, visitor);
                // The caller's, which is a root of its own while it runs.
                let caller = context.reader.field(address, if self.layout.minor <= 10 { 24 } else { 16 })?;
                if caller != 0 {
                    visitor.doubtful_reference(Reference {
                        slot: 0,
                        address: caller,
                        hint: OBJECT,
                        step: Step::SAME,
                    });
                }
            }
            Base::Type => self.of_type(context, object, visitor)?,
            // Only its callback is held.
            Base::Weak => self.of_word(context, address + 24, true, Step::SAME, visitor)?,
        }
        Some(())
    }

    pub(super) fn words<const N: usize>(&self, context: &mut Context, first: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        (0..N).try_for_each(|index| {
            context.reader.field(first, 8 * index as u64).map(|word| words[index] = word)
        })?;
        Some(words)
    }

    #[inline]
    fn of_word(
        &mut self,
        context: &mut Context,
        slot: u64,
        is_object: bool,
        step: Step,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let address = context.reader.word(slot)?;
        if is_object || self.native.zones.contains(address) {
            refer(visitor, slot, address, if is_object { OBJECT } else { ANY }, step);
        }
        Some(())
    }

    /// An extension's words. Those that point to an object or into a block are references.
    #[inline]
    fn of_words(
        &mut self,
        context: &mut Context,
        range: std::ops::Range<u64>,
        step: Step,
        visitor: &mut Visitor,
    ) {
        self.native
            .zones
            .each_pointer(context, range, |_, slot, address| refer(visitor, slot, address, ANY, step));
    }

    /// What a function, a class or a module needs for itself. It gets only what no variable leads to.
    fn of_inside(&mut self, context: &mut Context, range: std::ops::Range<u64>, visitor: &mut Visitor) {
        self.native.zones.each_pointer(context, range, |_, _, address| {
            if !self.modules.contains(&address) {
                visitor.doubtful_reference(Reference { slot: 0, address, hint: ANY, step: Step::INSIDE });
            }
        });
    }

    /// Returns how many were set.
    fn of_items(
        &mut self,
        context: &mut Context,
        first: u64,
        count: u64,
        stride: u64,
        visitor: &mut Visitor,
    ) -> u64 {
        let mut found = 0;
        let (mut slot, end) = (first, first.saturating_add(count * stride));
        while slot < end {
            let Some(item) = context.reader.word(slot) else {
                // A long array that is gone would take a call for each of its pages.
                let is_mapped = context.reader.memory.mapping_at(slot).is_some();
                let next =
                    if is_mapped { (slot | 4095).saturating_add(1 + slot % stride).min(end) } else { end };
                (context.unread, slot) = (context.unread + (next - slot), next);
                continue;
            };
            refer(visitor, slot, item, OBJECT, Step::ELEMENT);
            (slot, found) = (slot.saturating_add(stride), found + u64::from(item != 0));
        }
        found
    }

    /// A list or a set. Its array is replaced as it fills up, and the old one is freed at once.
    fn of_array(
        &mut self,
        context: &mut Context,
        object: &Object,
        base: Base,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let fields = object.address + LENGTH;
        let read = |this: &Self, context: &mut Context| match base {
            Base::List => this
                .words(context, fields)
                .map(|[length, array, room]| [length, array, length.min(room), room]),
            _ => this
                .words(context, fields + 8)
                .map(|[length, mask, table]| [length, table, mask.wrapping_add(1), mask.wrapping_add(1)]),
        };
        let stride = if base == Base::List { 8 } else { 16 };
        for tries_left in (0..TRIES).rev() {
            let [length, array, used, room] = read(self, context).filter(|[.., room]| *room < LONGEST)?;
            // A set's new table is in place before it is filled.
            if self.of_items(context, array, used, stride, visitor) < length / 8 * 7
                && base == Base::Set
                && length >= MANY
                && tries_left > 0
            {
                context.reader.wait(TRIES - tries_left);
                context.reader.forget();
                continue;
            }
            if used >= MANY {
                context.reader.forget_page(fields + 8);
            }
            if tries_left == 0 || read(self, context).is_some_and(|[_, now, ..]| now == array) {
                // A small set's table lies in the object.
                let is_apart = !(object.start..object.start + object.bytes).contains(&array);
                let slot = fields + if base == Base::List { 8 } else { 24 };
                self.own(context, visitor, slot, array, if is_apart { stride * room } else { 0 });
                note_length(visitor, object, length);
                break;
            }
            context.reader.forget();
        }
        Some(())
    }

    /// From its right end, since a queue's left blocks are the first to be freed.
    fn of_deque(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) -> Option<()> {
        const ITEMS: u64 = 64;
        let [length, _, mut block, _, last] =
            self.words(context, object.address + LENGTH).filter(|it: &[u64; 5]| it[0] < LONGEST)?;
        let (mut left, mut end, mut seen) =
            (length, last.wrapping_add(1).min(ITEMS), crate::bitmap::Marks::default());
        note_length(visitor, object, length);
        loop {
            let count = left.min(end);
            self.own(context, visitor, 0, block, 8 * (ITEMS + 2));
            self.of_items(context, block.wrapping_add(8 * (1 + end - count)), count, 8, visitor);
            (left, end) = (left - count, ITEMS);
            if left == 0 {
                return Some(());
            }
            let Some(next) = context.reader.word(block).filter(|next| *next != 0 && seen.insert(*next))
            else {
                context.changed += left;
                return None;
            };
            block = next;
        }
    }

    /// A string that is not compact has its characters apart, and one that is not ASCII may have a copy in UTF-8.
    fn of_string(&mut self, context: &mut Context, address: u64, visitor: &mut Visitor) -> Option<()> {
        let ([state], length) = (context.reader.array(address + 32)?, context.reader.field(address, LENGTH)?);
        if state & 0x20 == 0 {
            let characters = context.reader.field(address, self.offsets.unicode_bytes.into())?;
            self.own(context, visitor, 0, characters, (length.min(LONGEST) + 1) * u64::from(state >> 2 & 7));
        }
        if state & 0x40 == 0 {
            let [length, copy] = self.words(context, address + u64::from(self.offsets.ascii_bytes))?;
            self.own(context, visitor, 0, copy, if copy == 0 { 0 } else { length.min(LONGEST) + 1 });
        }
        Some(())
    }

    /// A view holds its base. An array that owns its data has that as a part, whichever allocator it came from.
    fn of_numpy_array(
        &mut self,
        context: &mut Context,
        object: &Object,
        visitor: &mut Visitor,
    ) -> Option<()> {
        const OWNS_DATA: u64 = 4;
        const MOST_DIMENSIONS: u64 = 64;
        let [data, rank, lengths, strides, _, kind, flags] = self.words(context, object.address + LENGTH)?;
        let rank = (rank & 0xffff_ffff).min(MOST_DIMENSIONS);
        self.of_word(context, object.address + 48, true, Step::SAME, visitor);
        refer(visitor, 0, kind, OBJECT, Step::INSIDE);
        self.own(context, visitor, 0, lengths, 16 * rank);
        let extent = |at: u64| {
            context.reader.field(lengths, 8 * at)?.checked_mul(context.reader.field(strides, 8 * at)?)
        };
        let extents = (0..rank).map(extent).collect::<Option<Vec<_>>>().filter(|_| flags & OWNS_DATA != 0)?;
        let bytes = extents.iter().copied().max().filter(|it| !extents.contains(&0) && *it < LONGEST << 6)?;
        self.own(context, visitor, 0, data, bytes)?;
        if context.reader.array(kind.wrapping_add(24)) == Some(*b"O") {
            self.of_items(context, data, bytes / 8, 8, visitor);
            note_length(visitor, object, bytes / 8);
        }
        Some(())
    }

    fn of_type(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) -> Option<()> {
        const BASES: u64 = 336;
        let address = object.address;
        let step = context.labels.attribute(Step::SAME, "__bases__");
        refer(visitor, 0, context.reader.field(address, BASES)?, OBJECT, step);
        self.of_inside(
            context,
            address + OBJECT_HEADER..(object.start + object.bytes).max(address + BASES + 32),
            visitor,
        );
        Some(())
    }
}

#[inline]
pub(super) fn note_length(visitor: &mut Visitor, object: &Object, length: u64) {
    if length >= LONG || (length > 0 && visitor.is_near()) {
        visitor.collection(
            Step::SAME,
            Collection { type_id: object.type_id, element: None, length: Some(length) },
        );
    }
}
