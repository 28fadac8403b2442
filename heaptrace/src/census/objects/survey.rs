//! Reads every block once, for what it looks like and what it points to. All that follows works on
//! the resulting graph, so a live process need not stay stopped for it.

use std::ops::Range;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::blocks::{Blocks, Edge};
use super::report::{Example, Kind};
use crate::census::Names;
use crate::census::work::{PIECE, Progress, each_word, spread};
use crate::memory::{Cpu, Machine, Memory};

/// The blocks of one [`Part`].
const PART: usize = 1024;
pub(super) const EXAMPLES: usize = 3;

/// What can be told about a block without looking anything up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Look {
    /// What may be a vtable pointer, or zero.
    pub vtable: u64,
    /// It follows the element count that `new[]` stores, and the second element has it too.
    pub array: bool,
    pub size: u64,
    pub content: Kind,
}

/// The blocks of one look that one thread met.
pub(super) struct Sighting {
    pub look: Look,
    pub count: u64,
    pub examples: Vec<Example>,
}

#[derive(Clone, Copy)]
pub(super) struct Node {
    /// First the block's sighting, then its group, and once it is marked its path.
    pub tag: u32,
    /// Where its edges end in its part.
    end: u32,
}

struct Part {
    nodes: Box<[Node]>,
    edges: Box<[Edge]>,
}

/// Eight bytes a block, and four for each pointer between blocks.
pub(super) struct Graph {
    nodes: Vec<Box<[Node]>>,
    edges: Vec<Box<[Edge]>>,
}

impl Graph {
    #[inline]
    pub fn tag(&self, block: usize) -> u32 {
        self.nodes[block / PART][block % PART].tag
    }

    #[inline]
    pub fn set_tag(&mut self, block: usize, tag: u32) {
        self.nodes[block / PART][block % PART].tag = tag;
    }

    pub fn tags(&mut self) -> impl Iterator<Item = &mut u32> {
        self.nodes.iter_mut().flatten().map(|node| &mut node.tag)
    }

    /// Calls `each` with every edge of a block, and the tag of the block that it leads to.
    #[inline]
    pub fn follow(&mut self, block: usize, mut each: impl FnMut(Edge, &mut u32)) {
        let (nodes, index) = (&self.nodes[block / PART], block % PART);
        let start = index.checked_sub(1).map_or(0, |previous| nodes[previous].end);
        for edge in &self.edges[block / PART][start as usize..nodes[index].end as usize] {
            each(*edge, &mut self.nodes[edge.block() / PART][edge.block() % PART].tag);
        }
    }
}

pub(super) struct Survey {
    pub graph: Graph,
    pub sightings: Vec<Sighting>,
    /// Bytes of blocks that could not be read.
    pub unread: u64,
}

pub(super) fn survey(
    memory: &dyn Memory,
    names: &Names,
    blocks: &Blocks,
    progress: &Progress,
) -> Result<Survey> {
    let count = blocks.len().div_ceil(PART);
    progress.begin("reading blocks", count as u64);
    let new_state = || (Reader::new(memory, names, blocks), Vec::new(), Vec::new());
    let states = spread(count, 64, new_state, |(reader, buffer, parts), index| {
        progress.advance(1);
        parts.push((index, reader.part(index * PART..blocks.len().min((index + 1) * PART), buffer)?));
        Ok(())
    })?;
    let (mut sightings, mut parts, mut unread) = (Vec::new(), Vec::new(), 0);
    for (mut reader, _, mut own) in states {
        own.iter_mut()
            .flat_map(|(_, part)| &mut part.nodes)
            .for_each(|node| node.tag += sightings.len() as u32);
        sightings.append(&mut reader.sightings);
        parts.append(&mut own);
        unread += reader.unread;
    }
    parts.sort_unstable_by_key(|(index, _)| *index);
    let (nodes, edges) = parts.into_iter().map(|(_, part)| (part.nodes, part.edges)).unzip();
    Ok(Survey { graph: Graph { nodes, edges }, sightings, unread })
}

struct Reader<'a> {
    memory: &'a dyn Memory,
    machine: Machine,
    names: &'a Names<'a>,
    blocks: &'a Blocks,
    sightings: Vec<Sighting>,
    by_look: HashMap<Look, u32>,
    last: u32,
    ranges: Vec<Range<u64>>,
    edges: Vec<Edge>,
    unread: u64,
}

impl<'a> Reader<'a> {
    fn new(memory: &'a dyn Memory, names: &'a Names, blocks: &'a Blocks) -> Self {
        let (machine, by_look) = (memory.machine(), HashMap::default());
        let (sightings, ranges, edges) = (Vec::new(), Vec::new(), Vec::new());
        Self { memory, machine, names, blocks, sightings, by_look, last: 0, ranges, edges, unread: 0 }
    }

    fn part(&mut self, numbers: Range<usize>, buffer: &mut Vec<u8>) -> Result<Part> {
        buffer.resize(PIECE as usize, 0);
        let mut ranges = std::mem::take(&mut self.ranges);
        ranges.clear();
        ranges.extend(self.blocks.ranges(numbers));
        let mut nodes = Vec::with_capacity(ranges.len());
        // The memory that `buffer` holds.
        let mut window = 0..0;
        for (index, block) in ranges.iter().enumerate() {
            let first_edge = self.edges.len();
            if block.end > window.end {
                let fitting = ranges[index..].partition_point(|next| next.end - block.start <= PIECE);
                let wanted = ranges[index..][..fitting].last().map_or(4096, |last| last.end - block.start);
                let length = self.memory.read(block.start, &mut buffer[..wanted as usize]);
                window = block.start..block.start + length as u64;
            }
            let held =
                (block.start - window.start) as usize..(block.end.min(window.end) - window.start) as usize;
            let head = &buffer[held];
            let mut bits = self.note_edges(block, head);
            if block.end > window.end {
                bits |= self.read_rest(block, window.end);
            }
            let look = self.look(block, head, bits, self.edges.len() > first_edge);
            let tag = self.count(look, block.start, head);
            let end = self.edges.len().try_into().ok().context("a block holds over four billion pointers")?;
            nodes.push(Node { tag, end });
        }
        self.ranges = ranges;
        // Copying many edges would hold them twice.
        let edges =
            if self.edges.len() > 1 << 16 { std::mem::take(&mut self.edges) } else { self.edges.clone() };
        self.edges.clear();
        Ok(Part { nodes: nodes.into(), edges: edges.into() })
    }

    /// Returns all the words ORed together.
    #[inline(always)]
    fn note_edges(&mut self, block: &Range<u64>, bytes: &[u8]) -> u64 {
        let (mut bits, mut previous) = (0, None);
        each_word(
            self.machine,
            bytes,
            #[inline(always)]
            |_, word| {
                bits |= word;
                if let Some(edge) = self.blocks.find(word)
                    && !block.contains(&word)
                    && previous.replace(edge) != Some(edge)
                {
                    self.edges.push(edge);
                }
            },
        );
        bits
    }

    #[cold]
    fn read_rest(&mut self, block: &Range<u64>, from: u64) -> u64 {
        let (memory, mut bits) = (self.memory, 0);
        self.unread += memory.absent(from..block.end);
        self.unread +=
            read_touched(memory, from..block.end, |_, bytes| bits |= self.note_edges(block, bytes));
        bits
    }

    #[inline(always)]
    fn look(&self, block: &Range<u64>, head: &[u8], bits: u64, has_pointers: bool) -> Look {
        let (size, first) = (block.end - block.start, self.machine.word(head).unwrap_or(0));
        let (vtable, array) = match self.names.module_at(first) {
            Some(_) => (first, false),
            None => self.array_element(size, head).map_or((0, false), |word| (word, true)),
        };
        let content = if bits == 0 {
            Kind::Zeros
        } else if vtable == 0 && starts_with_text(head) && !self.blocks.is_near(first) {
            Kind::Text
        } else if has_pointers {
            Kind::Pointers
        } else {
            Kind::Data
        };
        Look { vtable, array, size, content }
    }

    /// The word that starts both the first and the second element of an array from `new[]`. Their
    /// count comes first, and on 32-bit arm their size before that.
    #[inline(always)]
    fn array_element(&self, size: u64, head: &[u8]) -> Option<u64> {
        let word = self.machine.word_size;
        let cookie = if self.machine.cpu == Cpu::Arm { 2 * word } else { word };
        let at = |offset: usize| self.machine.word(head.get(offset..)?);
        let count = at(cookie - word).filter(|count| (2..size / 4).contains(count))?;
        let first = at(cookie).filter(|first| self.names.module_at(*first).is_some())?;
        let widest = usize::try_from((size - cookie as u64) / count).ok()? & !(word - 1);
        let repeats = |stride: usize| stride > 0 && at(cookie + stride) == Some(first);
        (repeats(widest) || repeats(widest.saturating_sub(word))).then_some(first)
    }

    #[inline(always)]
    fn count(&mut self, look: Look, address: u64, head: &[u8]) -> u32 {
        if self.sightings.get(self.last as usize).is_none_or(|last| last.look != look) {
            self.last = *self.by_look.entry(look).or_insert_with(|| {
                self.sightings.push(Sighting { look, count: 0, examples: Vec::new() });
                self.sightings.len() as u32 - 1
            });
        }
        let sighting = &mut self.sightings[self.last as usize];
        sighting.count += 1;
        if sighting.examples.len() < EXAMPLES {
            sighting.examples.push(Example { address, text: excerpt(head, look.content) });
        }
        self.last
    }
}

/// Gives `each` the address and the bytes of the parts of `range` that may not be zero. Returns how
/// many of those bytes could not be read.
pub(super) fn read_touched(memory: &dyn Memory, range: Range<u64>, mut each: impl FnMut(u64, &[u8])) -> u64 {
    let word = memory.machine().word_size as u64;
    let mut buffer = vec![0; (range.end - range.start).min(PIECE) as usize];
    let mut unread = 0;
    for part in memory.touched(range.clone()) {
        // A hole in a file may end in the middle of a word.
        let start = part.start - (part.start - range.start) % word;
        let end = part.end.saturating_add(word - 1).min(range.end);
        for at in (start..end).step_by(PIECE as usize) {
            let length = memory.read(at, &mut buffer[..(end - at).min(PIECE) as usize]);
            unread += part.end.saturating_sub(at).min(PIECE).saturating_sub(length as u64);
            each(at, &buffer[..length]);
        }
    }
    unread
}

/// The printable characters at the start of `bytes`.
fn text_prefix(bytes: &[u8]) -> &str {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    valid.split(|c: char| c.is_control() && !c.is_ascii_whitespace()).next().unwrap_or_default()
}

/// A string of at least five bytes, or sixteen printable ones whatever follows them.
#[inline(always)]
fn starts_with_text(bytes: &[u8]) -> bool {
    let may_print = |byte: &u8| *byte >= b' ' || byte.is_ascii_whitespace();
    bytes.first_chunk::<5>().is_some_and(|start| start.iter().all(may_print)) && {
        let length = text_prefix(&bytes[..bytes.len().min(20)]).len();
        length >= 16 || (length >= 5 && bytes.get(length).is_none_or(|next| *next == 0))
    }
}

/// The first stretch of text near a block's start. Pointers can look like up to six letters.
#[cold]
fn excerpt(head: &[u8], content: Kind) -> Option<String> {
    let head = &head[..head.len().min(256)];
    let least = if content == Kind::Text { 5 } else { 7 };
    let text = (0..head.len()).map(|start| text_prefix(&head[start..])).find(|text| text.len() >= least)?;
    Some(text.chars().take(60).collect())
}
