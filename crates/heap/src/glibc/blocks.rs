//! Finds the chunk that holds an address, in a heap that may be changing.
//!
//! One walk notes where the chunks start. An address that it does not explain is found by walking on from the nearest
//! start, over the headers as they are now.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_profile::census::TcacheBlocks;

use super::layout::{FLAGS, IS_MMAPPED, Layout, PREV_INUSE};
use super::{Heap, State};
use crate::Progress;
use crate::allocator::Allocator;
use crate::bitmap::{Bitmap, Marks};
use crate::reader::{PAGE, Reader};

/// How far the main arena may have grown since the walk.
const MOST_GROWTH: u64 = 4 << 30;
/// So many pages are looked at in all, for the headers of new mmapped chunks that are pointed into.
const MOST_SEARCHED: u64 = 1 << 20;
const LARGE: u64 = 64 << 10;

pub(crate) struct Blocks {
    layout: Layout,
    owned: Vec<Range<u64>>,
    /// The end that each heap of an arena can grow to, by its first block.
    heaps: BTreeMap<u64, u64>,
    /// The heap that the last address was in.
    last_heap: Range<u64>,
    arenas: Vec<u64>,
    /// Like the next two, it has the addresses that `malloc` returns, over the alignment.
    starts: Bitmap,
    used: Bitmap,
    /// In a fast bin or a tcache, where they look used to their neighbours.
    cached: Bitmap,
    /// The blocks that hold the tcaches themselves.
    tcaches: BTreeSet<u64>,
    /// The end of each mmapped chunk, by its block.
    mmapped: BTreeMap<u64, u64>,
    batches: Vec<u64>,
    searched: u64,
    masks_links: bool,
    pub tcache_blocks: TcacheBlocks,
    /// Whole sentences on what is wrong with the heap.
    pub faults: Vec<String>,
}

impl Blocks {
    pub fn read(memory: &dyn Memory, progress: &Progress) -> Result<Self> {
        progress.begin("walking the heap", 0);
        let mut heap = Heap::read(memory).or_else(|error| Heap::salvage(memory).ok_or(error))?;
        let (layout, (mut starts, mut used, mut cached)) =
            (heap.layout, <(Bitmap, Bitmap, Bitmap)>::default());
        let (mut mmapped, mut tcaches, mut tcache_blocks) =
            (BTreeMap::new(), BTreeSet::new(), TcacheBlocks::default());
        let shift = layout.align.ilog2();
        heap.resumes = true;
        let skipped = heap.walk(memory, |chunk| {
            let number = chunk.address >> shift;
            if chunk.mmapped {
                mmapped.insert(chunk.address, chunk.address + chunk.size);
            } else {
                starts.insert(number);
            }
            match chunk.state {
                State::InUse => _ = used.insert(number),
                State::Cached => _ = cached.insert(number),
                State::Internal => {
                    tcaches.insert(chunk.address);
                    (tcache_blocks.count, tcache_blocks.bytes) =
                        (tcache_blocks.count + 1, tcache_blocks.bytes + chunk.size);
                }
                State::Free => {}
            }
        });
        let heaps = heap.regions.iter().filter_map(|region| {
            let end = match region.arena? {
                0 if region.range.contains(&heap.arenas[0].top.start) || heap.arenas[0].top.is_empty() => {
                    let next = memory
                        .mappings()
                        .iter()
                        .find(|it| it.start >= region.range.end && it.path.as_os_str() != "[heap]");
                    next.map_or(u64::MAX, |it| it.start).min(region.range.end + MOST_GROWTH)
                }
                0 => region.range.end,
                _ => region.range.end.next_multiple_of(layout.heap_limit()),
            };
            Some((region.first_chunk + layout.header(), end))
        });
        let (heaps, arenas) = (heaps.collect(), heap.arenas.iter().map(|arena| arena.address).collect());
        let (owned, batches, faults) = (heap.owned(), used.firsts(), [heap.warnings, skipped].concat());
        Ok(Self {
            layout,
            owned,
            heaps,
            last_heap: 0..0,
            arenas,
            starts,
            used,
            cached,
            tcaches,
            mmapped,
            batches,
            searched: 0,
            masks_links: heap.masks_links,
            tcache_blocks,
            faults,
        })
    }

    /// The size field of the chunk whose block is at `block`, if it can be that of a chunk in an arena.
    #[inline]
    fn size_field(&self, reader: &mut Reader, block: u64) -> Option<u64> {
        let field = reader.word(block - self.layout.word())?;
        let fits =
            block.saturating_add(field & !FLAGS) <= self.last_heap.end.saturating_add(self.layout.header());
        (self.layout.is_chunk_size(field & !FLAGS) && field & IS_MMAPPED == 0 && fits).then_some(field)
    }

    #[inline]
    fn in_arena(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        let (shift, word) = (self.layout.align.ilog2(), self.layout.word());
        let block = self.starts.floor(address >> shift)? << shift;
        if block >= self.last_heap.start
            && self.used.contains(block >> shift)
            && let Some(field) = self.size_field(reader, block)
            && address < block + (field & !FLAGS) - word
            // A small block that has been freed since is soon in use again, and is as good as the one that was.
            && (field < LARGE || !self.is_freed(reader, block))
        {
            return Some(block..block + (field & !FLAGS) - word);
        }
        reader.is_live.then(|| self.newer(reader, address))?
    }

    /// It was in an arena and in use, and has been freed since. Its header may then be any data of another block.
    fn is_freed(&self, reader: &mut Reader, block: u64) -> bool {
        if !reader.is_live || self.mmapped.contains_key(&block) {
            return false;
        }
        let mut field = |block: u64| reader.word(block.wrapping_sub(self.layout.word()));
        let next = field(block).and_then(|own| field(block.wrapping_add(own & !FLAGS)));
        next.is_none_or(|next| next & (PREV_INUSE | IS_MMAPPED) != PREV_INUSE)
    }

    /// Its size is no longer what the walk found, so the program still uses it, or has freed it.
    fn has_grown(&mut self, reader: &mut Reader, block: u64) -> bool {
        let (shift, field) = (self.layout.align.ilog2(), reader.word(block - self.layout.word()));
        let end = field
            .filter(|_| reader.is_live && !self.mmapped.contains_key(&block))
            .map(|it| block.saturating_add(it & !FLAGS));
        end.is_some_and(|end| end <= block || self.used.floor((end >> shift) - 1) != Some(block >> shift))
    }

    #[cold]
    fn newer(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        const MOST_STALE: usize = 8;
        let (shift, word) = (self.layout.align.ilog2(), self.layout.word());
        let mut stale = 0;
        let (block, size) = loop {
            let block = (self.starts.floor(address >> shift)? << shift).max(self.last_heap.start);
            reader.rest_of_page(block - word)?;
            match self.size_field(reader, block).map(|field| field & !FLAGS) {
                Some(size) if address < block + size => break (block, size),
                Some(size) => _ = self.starts.insert((block + size) >> shift),
                // A larger block has taken its place.
                None if stale < MOST_STALE && block > self.last_heap.start => {
                    self.starts.remove(block >> shift);
                    stale += 1;
                }
                None => return None,
            }
        };
        let is_used =
            self.size_field(reader, block + size)? & PREV_INUSE != 0 && !self.tcaches.contains(&block);
        (is_used && address < block + size - word && !self.is_still_cached(reader, block))
            .then_some(block..block + size - word)
    }

    /// It was in a fast bin or a tcache, and still starts with a link of such a list.
    fn is_still_cached(&mut self, reader: &mut Reader, block: u64) -> bool {
        let (shift, header) = (self.layout.align.ilog2(), self.layout.header());
        let Some(first) = self.cached.contains(block >> shift).then(|| reader.word(block)).flatten() else {
            return false;
        };
        let unmasked = first ^ (block >> 12);
        let link = if self.masks_links { unmasked } else { first };
        let links = [link, link.wrapping_add(header)];
        link == 0 || links.into_iter().any(|link| self.cached.contains(link >> shift))
    }

    /// Adds the heap that holds `address`, if an arena has made it since the walk.
    fn add_heap(&mut self, reader: &mut Reader, address: u64) -> Option<()> {
        let (layout, start) = (self.layout, address & !(self.layout.heap_limit() - 1));
        let arena = reader.word(start)?;
        let first = match arena.wrapping_sub(start) {
            1..=64 => layout.first_chunk(arena + layout.arena_size()),
            _ if self.arenas.contains(&arena) => layout.first_chunk(start + arena % PAGE),
            _ => return None,
        };
        self.last_heap = first + layout.header()..start + layout.heap_limit();
        self.heaps.insert(self.last_heap.start, self.last_heap.end);
        self.starts.insert(self.last_heap.start / layout.align);
        self.last_heap.contains(&address).then_some(())
    }

    /// The block of an mmapped chunk, by its header as it is now.
    fn mmapped_at(&self, reader: &mut Reader, block: u64) -> Option<Range<u64>> {
        let chunk = block.checked_sub(self.layout.header())?;
        let (offset, field) = (reader.word(chunk)? & !1, reader.word(chunk + self.layout.word())?);
        let end = chunk.checked_add(field & !FLAGS).filter(|end| *end < 1 << 56)?.next_multiple_of(PAGE);
        let is_chunk =
            field & FLAGS == IS_MMAPPED && chunk.wrapping_sub(offset).is_multiple_of(PAGE) && end > block;
        // From glibc 2.43 the size leaves out one header.
        let is_whole = end - (chunk + (field & !FLAGS)) <= self.layout.header();
        (is_chunk && is_whole).then_some(block..end)
    }

    fn outside_arenas(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        let known = self.mmapped.range(..=address).next_back().map(|(start, end)| *start..*end);
        if !reader.is_live {
            return known.filter(|block| block.contains(&address));
        }
        let first_block = self.layout.first_chunk(address & !(PAGE - 1)) + self.layout.header();
        let was_known = known.as_ref().is_some_and(|block| block.contains(&address));
        let near = known.filter(|_| was_known).map(|block| block.start).into_iter().chain([first_block]);
        for block in near {
            if let Some(found) = self.mmapped_at(reader, block).filter(|it| it.contains(&address)) {
                self.mmapped.insert(found.start, found.end);
                return Some(found);
            }
        }
        reader.rest_of_page(address)?;
        if self.add_heap(reader, address).is_some() {
            return self.in_arena(reader, address);
        }
        let is_new = was_known || reader.memory.mapping_at(address).is_none();
        let pages = if is_new { MOST_SEARCHED.saturating_sub(self.searched) } else { 0 };
        let found = (1..pages.min(address / PAGE)).find_map(|back| {
            self.searched += 1;
            self.mmapped_at(reader, first_block - back * PAGE)
        })?;
        self.mmapped.insert(found.start, found.end);
        found.contains(&address).then_some(found)
    }
}

impl Allocator for Blocks {
    #[inline]
    fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        if !self.last_heap.contains(&address) {
            match self.heaps.range(..=address).next_back().filter(|(_, end)| address < **end) {
                Some((start, end)) => self.last_heap = *start..*end,
                None => return self.outside_arenas(reader, address),
            }
        }
        self.in_arena(reader, address)
    }

    fn owned(&self) -> Vec<Range<u64>> {
        self.owned.clone()
    }

    fn batches(&self) -> usize {
        self.batches.len()
    }

    fn unmarked(&mut self, reader: &mut Reader, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>) {
        let blocks = self.used.batch(self.batches[batch]).map(|number| number * self.layout.align);
        starts.extend(blocks.filter(|block| !marks.contains(*block)));
        starts.retain(|block| !self.is_freed(reader, *block) && !self.has_grown(reader, *block));
    }
}
