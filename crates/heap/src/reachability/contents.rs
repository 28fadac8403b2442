//! Reads every block once, for what it looks like and what it points to. All that follows works on
//! the resulting graph, so a live process need not stay stopped for it.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;

use anyhow::{Context, Result};
use heaptrace_os::memory::{Buffer, Machine, Memory};
use heaptrace_os::own::cache::prefer_huge_pages;
use heaptrace_profile::census::Kind;

use super::blocks::Blocks;
use super::graph::{Object, Objects};
use super::lists::{Edge, ListWriter, Lists, PART};
use super::signature::{Bucket, Classifier};
use crate::Names;
use crate::work::{PIECE, Progress, each_chosen, each_word, in_parallel, lock};

pub(super) struct Contents {
    /// Their tags are indexes into `buckets`. They have no types yet.
    pub objects: Objects,
    pub lists: Lists,
    pub buckets: Vec<Bucket>,
}

pub(super) fn read(
    memory: &dyn Memory,
    names: &Names,
    blocks: &Blocks,
    progress: &Progress,
) -> Result<Contents> {
    // SAFETY: an object is two numbers, and zero is valid for both. The threads fault in the pages as they fill them.
    let mut table = unsafe { Box::<[Object]>::new_zeroed_slice(blocks.len()).assume_init() }.into_vec();
    prefer_huge_pages(&mut table);
    let parts: Vec<_> = table.chunks_mut(PART).map(|table| Mutex::new((table, Box::default()))).collect();
    progress.begin("reading blocks", parts.len() as u64);
    let numbered = &AtomicU32::new(0);
    let new_state =
        || (Reader::new(memory, blocks), Classifier::new(memory.machine(), names, blocks, numbered));
    let states = in_parallel(parts.len(), 64, new_state, |(reader, classifier), index| {
        let (table, list) = &mut *lock(&parts[index]);
        reader.read(index * PART, table, classifier).context("some blocks hold over two billion pointers")?;
        *list = reader.lists.finish();
        progress.advance(1);
        Ok(())
    })?;
    let lists = Lists(parts.into_iter().map(|part| std::mem::take(&mut lock(&part).1)).collect());
    let unread = states.iter().map(|(reader, _)| reader.unread).sum();
    let mut buckets: Vec<_> = states.into_iter().flat_map(|(_, classifier)| classifier.buckets).collect();
    buckets.sort_unstable_by_key(|bucket| bucket.number);
    Ok(Contents { objects: Objects { table, unread, ..Objects::default() }, lists, buckets })
}

/// Finds the pointers in a piece of memory.
pub(super) struct PointerFinder<'a> {
    machine: Machine,
    blocks: &'a Blocks,
    candidates: Vec<(u64, u32)>,
    found: Vec<(u32, Edge)>,
}

impl<'a> PointerFinder<'a> {
    pub fn new(machine: Machine, blocks: &'a Blocks) -> Self {
        Self { machine, blocks, candidates: Vec::new(), found: Vec::new() }
    }

    /// Each pointer with its offset in `bytes`. Two short loops let the processor wait for many cache
    /// misses at once.
    pub fn find(&mut self, bytes: &[u8]) -> &[(u32, Edge)] {
        const BATCH: usize = 512;
        let (Range { start, end }, word_size) = (self.blocks.extent(), self.machine.word_size);
        let mut batch = [0; BATCH];
        self.candidates.clear();
        for (number, bytes) in bytes.chunks(BATCH * word_size).enumerate() {
            let words = &mut batch[..bytes.len() / word_size];
            each_word(self.machine, bytes, |index, word| words[index] = word);
            each_chosen(
                words,
                |word| word.wrapping_sub(start) < end - start,
                |index, word| {
                    self.blocks.prefetch(word);
                    self.candidates.push((word, (number * BATCH + index) as u32));
                },
            );
        }
        self.found.clear();
        for &(word, index) in &self.candidates {
            if let Some(edge) = self.blocks.find(word) {
                self.found.push((index * word_size as u32, edge));
            }
        }
        &self.found
    }
}

struct Reader<'a> {
    memory: &'a dyn Memory,
    blocks: &'a Blocks,
    finder: PointerFinder<'a>,
    ranges: Vec<Range<u64>>,
    buffer: Buffer,
    lists: ListWriter,
    unread: u64,
}

impl<'a> Reader<'a> {
    fn new(memory: &'a dyn Memory, blocks: &'a Blocks) -> Self {
        let (finder, buffer) = (PointerFinder::new(memory.machine(), blocks), Buffer::default());
        Self { memory, blocks, finder, ranges: Vec::new(), buffer, lists: ListWriter::default(), unread: 0 }
    }

    /// Fills in the entries of the blocks from number `first` on.
    fn read(&mut self, first: usize, table: &mut [Object], classifier: &mut Classifier) -> Option<()> {
        self.ranges.clear();
        self.blocks.each(first..first + table.len(), |_, range| self.ranges.push(range));
        let mut done = 0;
        while let Some(next) = self.ranges.get(done) {
            let (start, rest) = (next.start, &self.ranges[done..]);
            let fitting = rest.partition_point(|block| block.end - start <= PIECE);
            // Only the first page of a larger block is sure to have been touched.
            let wanted = rest[..fitting].last().map_or(256, |last| last.end - start);
            let length = self.memory.read(start, self.buffer.room(start, wanted as usize));
            let (bytes, end) = (self.buffer.filled(length), start + length as u64);
            let mut pointers = self.finder.find(bytes);
            for block in &rest[..rest.partition_point(|block| block.end <= end).max(1)] {
                let (number, held) =
                    (first + done, (block.start - start) as usize..(block.end.min(end) - start) as usize);
                let mut starts_with_pointer = false;
                while let [(offset, edge), later @ ..] = pointers
                    && (*offset as usize) < held.end
                {
                    if *offset as usize >= held.start && edge.object() != number {
                        self.lists.push(*edge);
                    }
                    starts_with_pointer |= *offset as usize == held.start;
                    pointers = later;
                }
                let head = &bytes[held];
                let mut is_zero = !self.lists.has_edges() && is_zero(head);
                if block.end > end {
                    let mut finder = PointerFinder::new(self.memory.machine(), self.blocks);
                    self.unread += self.memory.absent(end..block.end);
                    self.unread += read_touched(self.memory, end..block.end, |_, bytes| {
                        is_zero = is_zero && self::is_zero(bytes);
                        let edges = finder.find(bytes).iter().filter(|(_, edge)| edge.object() != number);
                        edges.for_each(|(_, edge)| self.lists.push(*edge));
                    });
                }
                let content = match (is_zero, self.lists.has_edges()) {
                    (true, _) => Kind::Zeros,
                    (false, true) => Kind::Pointers,
                    (false, false) => Kind::Data,
                };
                let signature =
                    classifier.classify(block, if starts_with_pointer { &[] } else { head }, content);
                let tag = classifier.count(signature, block.start, head);
                table[done] = Object { tag, link: self.lists.close()? };
                done += 1;
            }
        }
        Some(())
    }
}

#[inline(always)]
pub(super) fn is_zero(bytes: &[u8]) -> bool {
    let (words, rest) = bytes.as_chunks::<16>();
    words.iter().all(|word| *word == [0; 16]) && rest.iter().all(|byte| *byte == 0)
}

/// Gives `each` the address and the bytes of the parts of `range` that may not be zero. Returns how
/// many of those bytes could not be read.
pub(super) fn read_touched(memory: &dyn Memory, range: Range<u64>, mut each: impl FnMut(u64, &[u8])) -> u64 {
    let word = memory.machine().word_size as u64;
    let mut buffer = Buffer::default();
    let mut unread = 0;
    for part in memory.touched(range.clone()) {
        // A hole in a file may end in the middle of a word.
        let start = part.start - (part.start - range.start) % word;
        let end = part.end.saturating_add(word - 1).min(range.end);
        let mut at = start;
        while at < end {
            let wanted = (end - at).min(PIECE);
            let length = memory.read(at, buffer.room(at, wanted as usize));
            each(at, buffer.filled(length));
            let (stop, piece_end) = (at + length as u64, at + wanted);
            // A guard page is a mapping of its own, and what follows it can be read.
            at = memory.mapping_at(stop).map_or(piece_end, |mapping| mapping.end.min(piece_end));
            unread += at.min(part.end).saturating_sub(stop);
        }
    }
    unread
}
