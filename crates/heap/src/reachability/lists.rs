//! The pointers between blocks. A block has a link of four bytes: no edge, its only edge, or where its list of edges is.

/// A pointer: the number of its block, and whether it points past the block's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Edge(u32);

impl Edge {
    #[inline]
    pub fn new(object: usize, interior: bool) -> Self {
        Self((object as u32) << 1 | u32::from(interior))
    }

    #[inline]
    pub fn object(self) -> usize {
        (self.0 >> 1) as usize
    }

    #[inline]
    pub fn is_interior(self) -> bool {
        self.0 & 1 != 0
    }
}

/// The blocks whose longer lists of edges are stored together.
pub(super) const PART: usize = 1024;
/// In a link: the other bits are the offset of a list. In a list: more edges follow.
const MORE: u32 = 1 << 31;
pub(super) const NO_EDGE: u32 = MORE - 1;

/// The lists of one part, as they are written.
#[derive(Default)]
pub(super) struct ListWriter {
    entries: Vec<u32>,
    /// Where the current block's list starts.
    open: usize,
}

impl ListWriter {
    /// Adds an edge to the current block, unless it repeats the one before.
    #[inline]
    pub fn push(&mut self, edge: Edge) {
        if self.entries[self.open..].last() != Some(&(MORE | edge.0)) {
            self.entries.push(MORE | edge.0);
        }
    }

    #[inline]
    pub fn has_edges(&self) -> bool {
        self.entries.len() > self.open
    }

    /// Ends the current block, and gives its link. Fails if the part has more edges than a link can count.
    #[inline]
    pub fn close(&mut self) -> Option<u32> {
        Some(match &mut self.entries[self.open..] {
            [] => NO_EDGE,
            [_] => self.entries.pop()? & !MORE,
            [.., last] => {
                *last &= !MORE;
                let start = std::mem::replace(&mut self.open, self.entries.len());
                MORE | u32::try_from(start).ok().filter(|start| *start < MORE)?
            }
        })
    }

    /// Ends the part.
    pub fn finish(&mut self) -> Box<[u32]> {
        self.open = 0;
        // Copying a long list would hold it twice.
        if self.entries.len() > 1 << 16 {
            return std::mem::take(&mut self.entries).into();
        }
        self.entries.drain(..).as_slice().into()
    }
}

/// The lists of every part.
pub(super) struct Lists(pub Vec<Box<[u32]>>);

impl Lists {
    /// Calls `each` with every edge of a block.
    #[inline(always)]
    pub fn follow(&self, block: usize, link: u32, mut each: impl FnMut(Edge)) {
        if link < NO_EDGE {
            each(Edge(link));
        } else if link > NO_EDGE {
            for entry in &self.0[block / PART][(link & !MORE) as usize..] {
                each(Edge(entry & !MORE));
                if entry & MORE == 0 {
                    break;
                }
            }
        }
    }

    /// Fetches the start of a block's list, or any word if it has none, without a branch to mispredict.
    #[inline(always)]
    pub fn prefetch(&self, block: usize, link: u32) {
        let start = (block / PART, (link & !MORE) as usize);
        let (part, start) = std::hint::select_unpredictable(link > NO_EDGE, start, (0, 0));
        heaptrace_os::own::cache::prefetch(self.0[part].as_ptr().wrapping_add(start));
    }
}
