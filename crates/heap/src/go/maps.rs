//! Maps of both layouts: buckets up to Go 1.23, and from Go 1.24 on a directory of tables of groups.
//!
//! A map's arrays count as its parts, and are read with it. So they are read as they are at one time, though it grows.

use super::descriptors::Shape;
use super::guess::Origin;
use super::layouts::Target;
use super::objects::LARGE;
use super::spans::Block;
use super::{GoHeap, word};
use crate::census::{Collection, Context, Hint, Reference, Step, Visitor};
use crate::reader::Reader;

/// The size of a map's header, which has its length first.
pub(super) const HEADER: u64 = 48;
/// The offset of the pointer to its buckets, or to its directory.
pub(super) const CONTENTS: u64 = 16;
/// In the older layout, those of the buckets that it is moving out of, and of its list of further buckets.
const OLD_BUCKETS: u64 = 24;
const EXTRA: u64 = 40;
/// In the newer layout, those of the directory's length and of a table's groups.
const TABLES: u64 = 24;
const GROUPS: u64 = 16;
const TRIES: usize = 4;

impl GoHeap<'_> {
    /// If a map's header is at this address: its first array, and how many buckets or groups that has.
    pub(super) fn first_array(&mut self, reader: &mut Reader, map: u64) -> Option<(Block, u64)> {
        let (length, contents) =
            (word(reader, map).filter(|it| (1..1 << 36).contains(it))?, word(reader, map + CONTENTS)?);
        let is_newer = self.process.has_swiss_maps;
        let mut at_start = |reader: &mut Reader, address| {
            self.process.spans.find(reader, address).filter(|block| block.data == address)
        };
        let contents = at_start(reader, contents)?;
        if !is_newer {
            let [_, power @ ..36] = reader.array(map + 8)? else { return None };
            return (length <= 8 << power && contents.size >= 16 << power).then_some((contents, 1 << power));
        }
        let [depth @ ..36, shift] = reader.array(map + 32)? else { return None };
        match word(reader, map + TABLES)? {
            0 => (length <= 8 && depth == 0 && word(reader, map + 8)? >> 32 != 0).then_some((contents, 1)),
            tables if tables == 1 << depth && shift == 64 - depth => {
                let table = word(reader, contents.data)?.checked_add(GROUPS)?;
                let (groups, count) =
                    (word(reader, table)?, word(reader, table.checked_add(8)?)?.checked_add(1)?);
                Some((at_start(reader, groups)?, count))
            }
            _ => None,
        }
    }

    pub(super) fn of_map(
        &mut self,
        context: &mut Context,
        map: u64,
        hint: Hint,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let (Target::Map(descriptor), element) =
            (self.layouts.get(hint).target, self.layouts.get(hint).element)
        else {
            return None;
        };
        let length = word(&mut context.reader, map)?;
        if visitor.is_near() || length >= 16 {
            visitor.collection(Step::SAME, Collection { type_id: self.map, element, length: Some(length) });
        }
        let buckets = match self
            .process
            .descriptors
            .get(&mut context.reader, descriptor)
            .as_deref()
            .map(|it| &it.shape)
        {
            Some(Shape::Map { bucket, .. }) => Some(self.hint(context, Target::Elements(*bucket))),
            _ => None,
        };
        if self.process.has_swiss_maps {
            return self.of_directory(context, map, buckets, visitor);
        }
        // An entry moves from the old buckets to the new ones, and is then cleared. So the old ones are read first.
        let mut arrays = [None; 2];
        for _ in 0..TRIES {
            let now = [OLD_BUCKETS, CONTENTS].map(|offset| word(&mut context.reader, map + offset));
            let now = now.map(|address| self.array_at(context, address?));
            let start = |block: Option<Block>| block.map(|it| it.start);
            if start(now[1]) == start(arrays[1]) {
                break;
            }
            arrays = now;
            arrays.iter().flatten().for_each(|array| self.of_array(context, array, buckets, visitor));
            if arrays[1].is_some_and(|it| it.size >= LARGE) {
                context.reader.forget_page(map + CONTENTS);
            }
        }
        arrays.iter().flatten().for_each(|array| visitor.part(0, array.start, array.size));
        // A bucket with no pointers has none to the next either, which only this list keeps.
        if buckets.is_none_or(|it| !self.layouts.get(it).has_pointers) {
            let (address, hint) = (
                word(&mut context.reader, map + EXTRA)?,
                self.hint(context, Target::Unknown(Origin::INTERNAL)),
            );
            self.refer(visitor, Reference { slot: 0, address, hint, step: Step::INSIDE });
        } else if let Some(extra) =
            word(&mut context.reader, map + EXTRA).and_then(|it| self.array_at(context, it))
        {
            visitor.part(0, extra.start, extra.size);
        }
        Some(())
    }

    /// A table that is split stays as it was, so a directory that is out of date still leads to every older entry.
    fn of_directory(
        &mut self,
        context: &mut Context,
        map: u64,
        groups: Option<Hint>,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let (contents, tables) =
            (word(&mut context.reader, map + CONTENTS)?, word(&mut context.reader, map + TABLES)?);
        let Some(contents) = self.array_at(context, contents) else {
            return self.on_a_stack(context, contents, groups, visitor);
        };
        visitor.part(0, contents.start, contents.size);
        if tables == 0 {
            self.of_array(context, &contents, groups, visitor);
        }
        let mut last = 0;
        for slot in (contents.data..contents.end()).step_by(8).take(tables as usize) {
            let table = word(&mut context.reader, slot)
                .filter(|table| std::mem::replace(&mut last, *table) != *table);
            let Some(table) = table.and_then(|table| self.array_at(context, table)) else { continue };
            visitor.part(0, table.start, table.size);
            if let Some(array) =
                word(&mut context.reader, table.data + GROUPS).and_then(|it| self.array_at(context, it))
            {
                visitor.part(0, array.start, array.size);
                self.of_array(context, &array, groups, visitor);
            }
        }
        Some(())
    }

    /// The one group of a small map that does not leave its function.
    fn on_a_stack(
        &mut self,
        context: &mut Context,
        group: u64,
        hint: Option<Hint>,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let hint = hint.filter(|_| self.process.spans.is_stack(&mut context.reader, group))?;
        self.of_elements(context, group..group + self.layouts.get(hint).size, hint, visitor);
        Some(())
    }

    /// The block that starts there. It may be newer than what is known of its span.
    pub(super) fn array_at(&mut self, context: &mut Context, address: u64) -> Option<Block> {
        let (spans, reader) = (&mut self.process.spans, &mut context.reader);
        let is_it = |block: &Block| block.data == address;
        spans.find(reader, address).filter(is_it).or_else(|| {
            (spans.may_have(address) && spans.renew(reader, address))
                .then(|| spans.find(reader, address))?
                .filter(is_it)
        })
    }

    fn of_array(
        &mut self,
        context: &mut Context,
        array: &Block,
        buckets: Option<Hint>,
        visitor: &mut Visitor,
    ) {
        match buckets.or_else(|| self.by_header(context, array)) {
            _ if !array.has_pointers => {}
            Some(hint) => self.of_elements(context, array.data..array.end(), hint, visitor),
            None => {
                self.of_words(context, array.data..array.end(), Origin::ANY, |_, _| Step::ELEMENT, visitor)
            }
        }
    }
}
