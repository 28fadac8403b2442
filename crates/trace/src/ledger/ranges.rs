//! The memory of one process, for `--growth` and `--resident`. Unlike a block, a range can be given back in part.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// Address space with no access, which is not growth until it is opened.
    Reserved,
    /// It was [`Owner::Unlisted`] until it lost its access, and opening it makes it so again.
    Closed,
    /// Usable, but from before the trace or the fork, or outside the size filter.
    Unlisted,
    /// Resident from before, and shared with another process until one of them writes to it.
    Inherited,
    Site {
        site: u32,
        born_ms: u64,
    },
}

impl Owner {
    pub fn is_usable(self) -> bool {
        !matches!(self, Self::Reserved | Self::Closed)
    }
}

pub type Piece = (Range<u64>, Owner);

/// Pieces never overlap.
#[derive(Clone, Debug, Default)]
pub struct Ranges(BTreeMap<u64, (u64, Owner)>);

impl Ranges {
    /// The range must be free. Neighbours that belong to no site are merged, to keep the map small.
    pub fn insert(&mut self, mut range: Range<u64>, owner: Owner) {
        if range.is_empty() {
            return;
        }
        if !matches!(owner, Owner::Site { .. }) {
            if let Some((&start, _)) =
                self.0.range(..range.start).next_back().filter(|(_, before)| **before == (range.start, owner))
            {
                range.start = start;
            }
            if let Some(&(end, _)) = self.0.get(&range.end).filter(|(_, after)| *after == owner) {
                self.0.remove(&range.end);
                range.end = end;
            }
        }
        self.0.insert(range.start, (range.end, owner));
    }

    /// The pieces that overlap `range`, whole, in order.
    pub fn overlapping(&self, range: &Range<u64>) -> Vec<Piece> {
        let before_end = self
            .0
            .range(..range.end)
            .rev()
            .take_while(|(_, (end, _))| *end > range.start && !range.is_empty());
        let mut pieces: Vec<Piece> = before_end.map(|(&start, &(end, owner))| (start..end, owner)).collect();
        pieces.reverse();
        pieces
    }

    /// The parts of `range` that no piece covers.
    pub fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let pieces = self.overlapping(range);
        let starts = std::iter::once(range.start).chain(pieces.iter().map(|(piece, _)| piece.end));
        let ends = pieces.iter().map(|(piece, _)| piece.start).chain([range.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
    }

    /// The piece that ends at `address`.
    pub fn ending_at(&self, address: u64) -> Option<Piece> {
        let (&start, &(end, owner)) = self.0.range(..address).next_back()?;
        (end == address).then_some((start..end, owner))
    }

    pub fn starting_at(&self, address: u64) -> Option<Piece> {
        self.0.get(&address).map(|&(end, owner)| (address..end, owner))
    }

    pub fn remove(&mut self, start: u64) {
        self.0.remove(&start);
    }

    pub fn iter(&self) -> impl Iterator<Item = Piece> {
        self.0.iter().map(|(&start, &(end, owner))| (start..end, owner))
    }
}
