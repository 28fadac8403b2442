//! The pointers between blocks: eight bytes a block, and four for each pointer of a block that has several.

/// The blocks whose longer lists of edges are stored together.
pub(super) const PART: usize = 1024;
/// An edge has 30 bits for its block.
pub(super) const MOST_BLOCKS: usize = (1 << 30) - 1;
/// In a link: the other bits are the offset of a list. In a list: more edges follow.
const MORE: u32 = 1 << 31;
const NO_EDGE: u32 = MORE - 1;

/// A pointer into a block: the block's number, and whether it points past the block's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Edge(u32);

impl Edge {
    #[inline]
    pub fn new(block: usize, interior: bool) -> Self {
        Self((block as u32) << 1 | u32::from(interior))
    }

    #[inline]
    pub fn block(self) -> usize {
        (self.0 >> 1) as usize
    }

    #[inline]
    pub fn is_interior(self) -> bool {
        self.0 & 1 != 0
    }
}

/// A tag and a link. A vector of plain arrays starts as zeroed pages, which the threads then fill.
pub(super) type Node = [u32; 2];
/// The block's bucket, and once it is marked its path.
pub(super) const TAG: usize = 0;
/// No edge, the only edge, or where the edges are.
const LINK: usize = 1;

#[inline(always)]
pub(super) fn is_leaf(node: Node) -> bool {
    node[LINK] == NO_EDGE
}

/// Takes away a block's edges.
pub(super) fn make_leaf(node: &mut Node) {
    node[LINK] = NO_EDGE;
}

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

    /// Ends the current block. Fails if the part has more edges than a link can count.
    #[inline]
    pub fn close(&mut self, tag: u32) -> Option<Node> {
        let link = match &mut self.entries[self.open..] {
            [] => NO_EDGE,
            [_] => self.entries.pop()? & !MORE,
            [.., last] => {
                *last &= !MORE;
                let start = std::mem::replace(&mut self.open, self.entries.len());
                MORE | u32::try_from(start).ok().filter(|start| *start < MORE)?
            }
        };
        Some([tag, link])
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
    pub fn follow(&self, block: usize, node: Node, mut each: impl FnMut(Edge)) {
        if node[LINK] < NO_EDGE {
            each(Edge(node[LINK]));
        } else if node[LINK] > NO_EDGE {
            for entry in &self.0[block / PART][(node[LINK] & !MORE) as usize..] {
                each(Edge(entry & !MORE));
                if entry & MORE == 0 {
                    break;
                }
            }
        }
    }

    /// Fetches the start of a block's list, or any word if it has none, without a branch to mispredict.
    #[inline(always)]
    pub fn prefetch(&self, block: usize, node: Node) {
        let start = (block / PART, (node[LINK] & !MORE) as usize);
        let (part, start) = std::hint::select_unpredictable(node[LINK] > NO_EDGE, start, (0, 0));
        heaptrace_os::prefetch::prefetch(self.0[part].as_ptr().wrapping_add(start));
    }
}
