//! What the census needs of an allocator.

use std::ops::Range;

use crate::bitmap::Marks;
use crate::reader::Reader;

pub(crate) trait Allocator {
    /// The usable bytes of the block in use that holds `address`. In a running process it may be newer than the
    /// reading's start.
    fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>>;

    /// Its own memory, in which no pointer is a root.
    fn owned(&self) -> Vec<Range<u64>>;

    /// The pointer at `slot` is its own record of a block, outside [`Allocator::owned`].
    fn is_record(&mut self, _reader: &mut Reader, _slot: u64, _pointer: u64) -> bool {
        false
    }

    /// How many batches the blocks come in that were in use at the start.
    fn batches(&self) -> usize;

    /// Adds the starts of those of one batch that are not marked.
    fn unmarked(&mut self, reader: &mut Reader, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>);
}
