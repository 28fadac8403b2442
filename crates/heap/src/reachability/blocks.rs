//! The blocks in use, numbered in address order, and the way from a pointer to its block.

use std::ops::Range;

use heaptrace_os::own::cache::{prefer_huge_pages, prefetch};

use super::lists::Edge;

/// An edge has 30 bits for its block.
const MOST_OBJECTS: usize = (1 << 30) - 1;
/// A larger gap between two blocks starts a new span, so that no index covers it.
const WIDEST_GAP: u64 = 1 << 20;

/// Eight bytes a block, and at most eight more for the index.
#[derive(Default)]
pub(super) struct Blocks {
    spans: Vec<Span>,
    slots: Vec<Slot>,
}

/// Blocks that lie close together, within 4 GiB; or one larger block.
struct Span {
    start: u64,
    end: u64,
    blocks: Range<usize>,
    /// Every block starts at a multiple of `1 << shift` from the span's start.
    shift: u32,
    /// For each 32 such places: a bit for each where a block starts, and how many blocks start
    /// before them. Empty where blocks are so large that a binary search is cheap beside reading them.
    index: Vec<[u32; 2]>,
}

#[derive(Clone, Copy)]
struct Slot {
    offset: u32,
    /// `u32::MAX` for a block that fills its span.
    size: u32,
}

impl Span {
    #[inline]
    fn range(&self, slot: Slot) -> Range<u64> {
        let start = self.start + u64::from(slot.offset);
        start..if slot.size == u32::MAX { self.end } else { start + u64::from(slot.size) }
    }
}

impl Blocks {
    /// Reserves address space for a heap of this size. Only what is used becomes memory.
    pub fn for_heap(bytes: u64) -> Self {
        let mut blocks = Self::default();
        if blocks.slots.try_reserve_exact((bytes / 32).min(1 << 27) as usize).is_ok() {
            prefer_huge_pages(&mut blocks.slots);
        }
        blocks
    }

    /// Adds a block above all the others. Refuses one that is not, or that is one too many.
    #[inline(always)]
    pub fn push(&mut self, start: u64, size: u64) -> bool {
        let number = self.slots.len();
        let Some(end) = start.checked_add(size).filter(|_| size > 0 && number < MOST_OBJECTS) else {
            return false;
        };
        let offset = match self.spans.last_mut() {
            Some(span) if start < span.end => return false,
            Some(span) if start - span.end < WIDEST_GAP && end - span.start < u32::MAX.into() => {
                let offset = (start - span.start) as u32;
                (span.end, span.blocks.end, span.shift) =
                    (end, number + 1, span.shift.min(offset.trailing_zeros()));
                offset
            }
            _ => {
                self.spans.push(Span {
                    start,
                    end,
                    blocks: number..number + 1,
                    shift: 12,
                    index: Vec::new(),
                });
                0
            }
        };
        self.slots.push(Slot { offset, size: size.try_into().unwrap_or(u32::MAX) });
        true
    }

    /// Builds the index that speeds up [`Blocks::find`], after the last `push`.
    pub fn seal(&mut self) {
        for span in &mut self.spans {
            let cells = ((span.end - span.start) >> span.shift) / 32 + 1;
            if cells > span.blocks.len() as u64 {
                continue;
            }
            span.index = vec![[0; 2]; cells as usize];
            prefer_huge_pages(&mut span.index);
            for slot in &self.slots[span.blocks.clone()] {
                let place = slot.offset >> span.shift;
                span.index[place as usize / 32][0] |= 1 << (place % 32);
            }
            let mut before = span.blocks.start as u32;
            for [starts, count] in &mut span.index {
                *count = before;
                before += starts.count_ones();
            }
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// From the first block's start to the last one's end.
    pub fn extent(&self) -> Range<u64> {
        self.spans.first().zip(self.spans.last()).map_or(0..0, |(first, last)| first.start..last.end)
    }

    /// Calls `each` with the number and the usable bytes of some blocks.
    #[inline(always)]
    pub fn each(&self, numbers: Range<usize>, mut each: impl FnMut(usize, Range<u64>)) {
        let first = self.spans.partition_point(|span| span.blocks.end <= numbers.start);
        for span in self.spans[first..].iter().take_while(|span| span.blocks.start < numbers.end) {
            let inside = span.blocks.start.max(numbers.start)..span.blocks.end.min(numbers.end);
            for (number, slot) in inside.clone().zip(&self.slots[inside]) {
                each(number, span.range(*slot));
            }
        }
    }

    /// The usable bytes of one block.
    pub fn range(&self, number: usize) -> Range<u64> {
        self.spans[self.spans.partition_point(|span| span.blocks.end <= number)].range(self.slots[number])
    }

    #[inline(always)]
    fn span(&self, address: u64) -> Option<&Span> {
        let span = self.spans.get(self.spans.partition_point(|span| span.end <= address))?;
        (span.start <= address).then_some(span)
    }

    /// The address is in a block, or in the free space between two.
    #[inline]
    pub fn is_near(&self, address: u64) -> bool {
        self.span(address).is_some()
    }

    /// Starts to fetch what [`Blocks::find`] will need.
    #[inline(always)]
    pub fn prefetch(&self, address: u64) {
        if let Some(span) = self.span(address) {
            prefetch(
                span.index.as_ptr().wrapping_add((((address - span.start) >> span.shift) / 32) as usize),
            );
        }
    }

    #[inline(always)]
    pub fn find(&self, address: u64) -> Option<Edge> {
        let span = self.span(address)?;
        let offset = address - span.start;
        let place = offset >> span.shift;
        let block = if span.index.is_empty() {
            let slots = &self.slots[span.blocks.clone()];
            span.blocks.start + slots.partition_point(|slot| u64::from(slot.offset) <= offset) - 1
        } else {
            let [starts, before] = span.index[(place / 32) as usize];
            let so_far = starts << (31 - place % 32);
            let block = (before + so_far.count_ones() - 1) as usize;
            // The usual pointer needs no look at the slots, which are far larger than the index.
            if so_far >> 31 != 0 && place << span.shift == offset {
                return Some(Edge::new(block, false));
            }
            block
        };
        let range = span.range(self.slots[block]);
        (address < range.end).then(|| Edge::new(block, address != range.start))
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn the_index_agrees_with_a_linear_search(
            layout in prop::collection::vec((
                prop_oneof![8 => 0..64u64, 1 => 0..3u64 << 20],
                prop_oneof![20 => 1..200u64, 2 => 1..1u64 << 31, 1 => (1u64 << 32) - 2..(1 << 32) + 2, 1 => 1..1u64 << 40],
            ), 1..80),
            dense: bool,
        ) {
            let (mut blocks, mut ranges, mut end) = (Blocks::default(), Vec::new(), 16u64);
            for (gap, size) in layout {
                let (gap, size) = if dense { (end.next_multiple_of(16) - end + gap % 3 * 16, size % 300 + 1) } else { (gap, size) };
                prop_assert!(blocks.push(end + gap, size));
                ranges.push(end + gap..end + gap + size);
                end += gap + size;
            }
            prop_assert!(!blocks.push(end - 1, 8));
            blocks.seal();
            let half = ranges.len() / 2;
            let mut listed = Vec::new();
            blocks.each(half..ranges.len(), |_, range| listed.push(range));
            prop_assert_eq!(&listed, &ranges[half..]);
            for address in ranges.iter().flat_map(|r| [r.start - 1, r.start, r.start.midpoint(r.end), r.end - 1, r.end]) {
                let expected = ranges.iter().position(|range| range.contains(&address));
                let found = blocks.find(address).map(|edge| (edge.object(), edge.is_interior()));
                prop_assert_eq!(found, expected.map(|block| (block, ranges[block].start != address)));
            }
        }
    }
}
