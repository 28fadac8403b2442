//! The blocks in use, numbered in address order, and the way from a pointer to its block.

use std::ops::Range;

/// A larger gap between two blocks starts a new span, so that no index covers it.
const WIDEST_GAP: u64 = 1 << 20;

/// A pointer into a block: the block's number, and whether it points past the block's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Edge(u32);

impl Edge {
    #[inline]
    pub fn block(self) -> usize {
        (self.0 >> 1) as usize
    }

    #[inline]
    pub fn is_interior(self) -> bool {
        self.0 & 1 != 0
    }
}

/// Eight bytes a block, and at most four more for the index.
#[derive(Default)]
pub(super) struct Blocks {
    spans: Vec<Span>,
    slots: Vec<Slot>,
}

/// Blocks that lie close together, within 4 GiB; or one larger block.
struct Span {
    start: u64,
    end: u64,
    first: usize,
    /// For each stretch of `1 << shift` bytes, and one more: the last block that starts at or before it.
    index: Vec<u32>,
    shift: u32,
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
    /// Adds a block above all the others. Refuses one that is not, and any beyond the 2^31st.
    #[inline]
    pub fn push(&mut self, start: u64, size: u64) -> bool {
        let Some(end) = start.checked_add(size).filter(|_| size > 0 && self.slots.len() < 1 << 31) else {
            return false;
        };
        let offset = match self.spans.last_mut() {
            Some(span) if start < span.end => return false,
            Some(span) if start - span.end < WIDEST_GAP && end - span.start < u32::MAX.into() => {
                span.end = end;
                (start - span.start) as u32
            }
            _ => {
                self.spans.push(Span { start, end, first: self.slots.len(), index: Vec::new(), shift: 0 });
                0
            }
        };
        self.slots.push(Slot { offset, size: size.try_into().unwrap_or(u32::MAX) });
        true
    }

    /// Builds the index that [`Blocks::find`] needs, after the last `push`.
    pub fn seal(&mut self) {
        let mut next = self.slots.len();
        for span in self.spans.iter_mut().rev() {
            let slots = &self.slots[span.first..std::mem::replace(&mut next, span.first)];
            let length = span.end - span.start;
            span.shift = ((length / slots.len() as u64).max(1).ilog2() + 1).min(63);
            let mut last = 0;
            let entry = |stretch: u64| {
                let start = stretch.saturating_mul(1 << span.shift);
                while slots.get(last + 1).is_some_and(|slot| u64::from(slot.offset) <= start) {
                    last += 1;
                }
                (span.first + last) as u32
            };
            span.index = (0..(length >> span.shift) + 2).map(entry).collect();
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// The usable bytes of some blocks.
    pub fn ranges(&self, blocks: Range<usize>) -> impl Iterator<Item = Range<u64>> {
        let mut span = self.spans.partition_point(|span| span.first <= blocks.start).saturating_sub(1);
        blocks.map(move |block| {
            span += usize::from(self.spans.get(span + 1).is_some_and(|next| next.first == block));
            self.spans[span].range(self.slots[block])
        })
    }

    #[inline]
    fn span(&self, address: u64) -> Option<&Span> {
        // Most words are not addresses at all.
        if address < self.spans.first()?.start || address >= self.spans.last()?.end {
            return None;
        }
        let span = &self.spans[self.spans.partition_point(|span| span.end <= address)];
        (span.start <= address).then_some(span)
    }

    /// The address is in a block, or in the free space between two.
    pub fn is_near(&self, address: u64) -> bool {
        self.span(address).is_some()
    }

    #[inline]
    pub fn find(&self, address: u64) -> Option<Edge> {
        let span = self.span(address)?;
        let offset = address - span.start;
        let stretch = (offset >> span.shift) as usize;
        let (low, high) = (span.index[stretch] as usize, span.index[stretch + 1] as usize);
        let block =
            low + self.slots[low + 1..high + 1].partition_point(|slot| u64::from(slot.offset) <= offset);
        let range = span.range(self.slots[block]);
        (address < range.end).then_some(Edge((block as u32) << 1 | u32::from(address != range.start)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::memory::core::sample::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn the_index_agrees_with_a_linear_search(
            layout in prop::collection::vec((
                prop_oneof![8 => 0..64u64, 1 => 0..3u64 << 20],
                prop_oneof![20 => 1..200u64, 2 => 1..1u64 << 31, 1 => (1u64 << 32) - 2..(1 << 32) + 2, 1 => 1..1u64 << 40],
            ), 1..80),
        ) {
            let (mut blocks, mut ranges, mut end) = (Blocks::default(), Vec::new(), 16);
            for (gap, size) in layout {
                prop_assert!(blocks.push(end + gap, size));
                ranges.push(end + gap..end + gap + size);
                end += gap + size;
            }
            prop_assert!(!blocks.push(end - 1, 8));
            blocks.seal();
            let half = ranges.len() / 2;
            prop_assert_eq!(&blocks.ranges(half..ranges.len()).collect::<Vec<_>>(), &ranges[half..]);
            for address in ranges.iter().flat_map(|r| [r.start - 1, r.start, r.start.midpoint(r.end), r.end - 1, r.end]) {
                let expected = ranges.iter().position(|range| range.contains(&address));
                let found = blocks.find(address).map(|edge| (edge.block(), edge.is_interior()));
                prop_assert_eq!(found, expected.map(|block| (block, ranges[block].start != address)));
            }
        }
    }
}
