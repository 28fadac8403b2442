//! Go's allocator. Its heap is arenas, their pages belong to spans, and the blocks of a span have one size.

use std::ops::Range;

use heaptrace_binary::runtime::go::Program;

use super::descriptors::{Descriptors, Type};
use super::word;
use crate::bitmap::Marks;
use crate::reader::Reader;

const ARENA: u64 = 64 << 20;
const PAGE: u64 = 8 << 10;
const PAGES: usize = (ARENA / PAGE) as usize;
/// The heap grows upward. So much of that is allowed for during a reading.
const MARGIN: u64 = 64 << 30;
const PAGES_OF_A_BATCH: usize = 32;
/// From Go 1.22 on, a larger block that has pointers starts with its type.
const LARGEST_WITH_BITS: u64 = 512;
const IN_USE: u8 = 1;
const STACKS: u8 = 2;

/// The offsets in a `runtime.mspan`.
#[derive(Clone, Copy)]
pub(super) struct SpanFields {
    start: u64,
    block_size: u64,
    pages: u64,
    class: u64,
    state: u64,
    count: u64,
    /// With its size.
    first_free: (u64, usize),
    allocated: u64,
    specials: u64,
    large_type: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Span {
    /// Of its `runtime.mspan`.
    record: u64,
    start: u64,
    block_size: u64,
    /// The reader's, when it was read.
    epoch: u32,
    count: u16,
    /// Twice the class of its size, which is zero for a large block, and one if it has no pointers.
    class: u8,
    state: u8,
}

struct Arena {
    number: u64,
    record: u64,
    /// For each page.
    spans: Vec<Span>,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub start: u64,
    pub size: u64,
    /// Where the program's value starts.
    pub data: u64,
    pub has_pointers: bool,
    /// The word that has its type, or zero.
    pub header: u64,
}

pub(super) struct Spans {
    /// The address of the entry for the arena at address zero, in the runtime's table.
    table: u64,
    fields: SpanFields,
    minor: u32,
    /// The collector of Go 1.25 and later can keep its marks at the end of a span.
    has_inline_marks: bool,
    /// In order.
    arenas: Vec<Arena>,
    extent: Range<u64>,
}

impl SpanFields {
    pub fn new(reader: &mut Reader, descriptors: &mut Descriptors, span: &Type) -> Option<Self> {
        let at = |name| span.field(name).map(|it| it.offset);
        Some(Self {
            start: at("startAddr")?,
            block_size: at("elemsize")?,
            pages: at("npages")?,
            class: at("spanclass")?,
            state: at("state")?,
            count: at("nelems")?,
            first_free: (at("freeindex")?, descriptors.behind(reader, span, "freeindex")?.size as usize),
            allocated: at("allocBits")?,
            specials: at("specials")?,
            large_type: at("largeType"),
        })
    }
}

impl Block {
    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    /// The bytes that the value may have.
    pub fn room(&self) -> u64 {
        self.end() - self.data
    }

    /// A value of this size would get such a block.
    #[inline]
    pub fn suits(&self, size: u64) -> bool {
        let slack = if self.size > 32 << 10 { PAGE } else { (self.size / 5).max(16) };
        size <= self.room() && self.room() - size < slack
    }
}

impl Spans {
    pub fn new(program: &Program, table: u64, fields: SpanFields) -> Self {
        // On x86 the table starts with the kernel's half of the addresses.
        let table = table.wrapping_add(if program.is_arm64() { 0 } else { 8 << 21 });
        let has_inline_marks = program.minor >= 25 && program.function("runtime.scanObjectsSmall").is_some();
        Self { table, fields, minor: program.minor, has_inline_marks, arenas: Vec::new(), extent: 0..0 }
    }

    /// Adds the arena of an address, if it is in one.
    pub fn has_arena(&mut self, reader: &mut Reader, address: u64) -> bool {
        let number = address / ARENA;
        let Err(index) = self.arenas.binary_search_by_key(&number, |it| it.number) else { return true };
        let record = (address < 1 << 48).then(|| word(reader, self.table.wrapping_add(8 * number))).flatten();
        let Some(record @ 1..0x1_0000_0000_0000) = record else { return false };
        self.arenas.insert(index, Arena { number, record, spans: Vec::new() });
        self.extent =
            self.arenas[0].number * ARENA..self.arenas[self.arenas.len() - 1].number * ARENA + MARGIN;
        true
    }

    pub fn list_arenas(&mut self, reader: &mut Reader) {
        for mapping in reader.memory.mappings().iter().filter(|it| it.inode == 0 && it.writable) {
            let numbers = (mapping.start / ARENA..mapping.end.div_ceil(ARENA)).take(1 << 16);
            numbers.for_each(|number| _ = self.has_arena(reader, number * ARENA));
        }
    }

    pub fn arenas(&self) -> impl Iterator<Item = Range<u64>> {
        self.arenas.iter().map(|it| it.number * ARENA..(it.number + 1) * ARENA)
    }

    /// A quick test, which some other words pass too.
    #[inline(always)]
    pub fn may_have(&self, address: u64) -> bool {
        self.extent.contains(&address)
    }

    #[inline(always)]
    fn arena(&mut self, reader: &mut Reader, address: u64) -> Option<&mut Arena> {
        let number = address / ARENA;
        // They usually have no gaps.
        let mut index = number.wrapping_sub(self.extent.start / ARENA) as usize;
        if self.arenas.get(index).is_none_or(|it| it.number != number) {
            (self.may_have(address) && self.has_arena(reader, address)).then_some(())?;
            index = self.arenas.partition_point(|it| it.number < number);
        }
        self.arenas.get_mut(index)
    }

    #[inline(always)]
    fn span(&mut self, reader: &mut Reader, address: u64) -> Option<Span> {
        let known = self.arena(reader, address)?.spans.get((address % ARENA / PAGE) as usize);
        known.copied().filter(|it| it.epoch == reader.epoch()).or_else(|| self.read(reader, address, false))
    }

    /// Reads the span of an address anew, since it may have been freed and made again. Tells whether it had changed.
    #[cold]
    pub fn renew(&mut self, reader: &mut Reader, address: u64) -> bool {
        let outline = |span: Option<Span>| span.map(|it| (it.start, it.block_size, it.class, it.state));
        reader.is_live && outline(self.span(reader, address)) != outline(self.read(reader, address, true))
    }

    #[cold]
    fn read(&mut self, reader: &mut Reader, address: u64, is_fresh: bool) -> Option<Span> {
        // An arena's record has the bitmap of its pointers first, up to Go 1.21.
        let offset = match self.minor {
            ..20 => ARENA / 32,
            20 | 21 => ARENA / 64 + ARENA / 4096,
            _ => 0,
        };
        let (fields, page, arena) = (self.fields, address % ARENA / PAGE, self.arena(reader, address)?);
        let mut read = || {
            let slot = arena.record + offset + 8 * page;
            is_fresh.then(|| reader.forget_page(slot));
            let record = word(reader, slot).filter(|it| (1..1 << 48).contains(it))?;
            is_fresh.then(|| [fields.start, fields.block_size].map(|it| reader.forget_page(record + it)));
            let (start, pages) = (word(reader, record + fields.start)?, word(reader, record + fields.pages)?);
            let ([class], [state]) =
                (reader.array(record + fields.class)?, reader.array(record + fields.state)?);
            let count = u16::from_le_bytes(reader.array(record + fields.count)?);
            let (block_size, size) = (word(reader, record + fields.block_size)?, pages.min(1 << 27) * PAGE);
            let is_whole = state == STACKS || (1..=size).contains(&block_size.saturating_mul(count.into()));
            (address.checked_sub(start)? < size
                && is_whole
                && start.is_multiple_of(PAGE)
                && block_size.is_multiple_of(8))
            .then_some(Span { record, start, block_size, epoch: 0, count, class, state })
        };
        let span = read().unwrap_or_default();
        arena.spans.resize(PAGES, Span::default());
        arena.spans[page as usize] = Span { epoch: reader.epoch(), ..span };
        Some(span)
    }

    /// The block that has this address. It may be free.
    #[inline(always)]
    pub fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Block> {
        let span = self.span(reader, address).filter(|it| it.state == IN_USE)?;
        let (is_large, has_pointers, size) = (span.class < 2, span.class & 1 == 0, span.block_size);
        let index = if is_large { 0 } else { ((address - span.start) as u32).checked_div(size as u32)? };
        let start = (index < span.count.into()).then_some(span.start + u64::from(index) * size)?;
        let (header, data) = match self.fields.large_type {
            Some(offset) if has_pointers && is_large => (span.record + offset, start),
            Some(_) if has_pointers && size > LARGEST_WITH_BITS => (start, start + 8),
            _ => (0, start),
        };
        Some(Block { start, size, data, has_pointers, header })
    }

    pub fn is_stack(&mut self, reader: &mut Reader, address: u64) -> bool {
        self.span(reader, address).is_some_and(|it| it.state == STACKS)
    }

    /// A bit for each of the first 64 words of a block that is a pointer. `None` for a block with a header.
    pub fn pointer_bits(&mut self, reader: &mut Reader, block: &Block) -> Option<u64> {
        let (words, first) = ((block.size / 8).min(64), block.start % ARENA / 8);
        let bits_at = |reader: &mut Reader, bitmap: u64, first: u64| {
            let (at, shift) = (bitmap + first / 64 * 8, first % 64);
            let next = if shift + words > 64 { word(reader, at + 8)? << (64 - shift) } else { 0 };
            Some((word(reader, at)? >> shift | next) & u64::MAX >> (64 - words))
        };
        match self.minor {
            _ if !block.has_pointers => Some(0),
            _ if block.header != 0 => None,
            _ if words == 1 => Some(1),
            // A byte is for four words. Its upper half says which of them are before the last pointer.
            ..20 => {
                let (bitmap, mut bits) = (self.arena(reader, block.start)?.record, 0);
                for index in 0..words {
                    let pair = reader.array::<1>(bitmap + (first + index) / 4)?[0] >> ((first + index) % 4);
                    if pair & 16 == 0 {
                        break;
                    }
                    bits |= u64::from(pair & 1) << index;
                }
                Some(bits)
            }
            20 | 21 => {
                let bitmap = self.arena(reader, block.start)?.record;
                bits_at(reader, bitmap, first)
            }
            _ => {
                let start = block.start - block.start % PAGE;
                bits_at(
                    reader,
                    start + PAGE - if self.has_inline_marks { 256 } else { 128 },
                    first % (PAGE / 8),
                )
            }
        }
    }

    /// Has the next [`Self::pointer_bits`] read them anew.
    pub fn forget_bits(&mut self, reader: &mut Reader, block: &Block) {
        let Some(bitmap) = self.arena(reader, block.start).map(|it| it.record) else { return };
        let (first, end_of_span) = (block.start % ARENA / 8, (block.start | (PAGE - 1)) - 128);
        reader.forget_page(
            [bitmap + first / 4, bitmap + first / 8, end_of_span][(self.minor as usize - 18).min(4) / 2],
        );
    }

    pub fn batches(&self) -> usize {
        self.arenas.len() * PAGES / PAGES_OF_A_BATCH
    }

    /// Those in use that start in the pages of a batch.
    fn of_batch(&mut self, reader: &mut Reader, batch: usize) -> Vec<Span> {
        let first = batch * PAGES_OF_A_BATCH;
        let start = self.arenas[first / PAGES].number * ARENA + (first % PAGES) as u64 * PAGE;
        let pages = (start..).step_by(PAGE as usize).take(PAGES_OF_A_BATCH);
        pages
            .filter_map(|page| self.span(reader, page).filter(|it| it.state == IN_USE && it.start == page))
            .collect()
    }

    /// Adds the blocks of a batch that are allocated and not marked. That includes the dead ones that are not yet swept.
    pub fn unmarked(&mut self, reader: &mut Reader, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>) {
        for span in self.of_batch(reader, batch) {
            let (offset, size) = self.fields.first_free;
            let first_free = reader.number(span.record + offset, size).unwrap_or(0);
            let bits = word(reader, span.record + self.fields.allocated).unwrap_or(0);
            let bits = reader.bytes(bits, usize::from(span.count).div_ceil(8));
            let is_allocated = |index: &u64| {
                *index < first_free
                    || bits.get(*index as usize / 8).is_some_and(|it| it >> (index % 8) & 1 != 0)
            };
            let all =
                (0..span.count.into()).filter(is_allocated).map(|index| span.start + index * span.block_size);
            starts.extend(all.filter(|start| !marks.contains(*start)));
        }
    }

    /// The start of each span that has a list of records on its blocks, and the first of those.
    pub fn specials(&mut self, reader: &mut Reader) -> Vec<(u64, u64)> {
        let mut found = Vec::new();
        for batch in 0..self.batches() {
            for span in self.of_batch(reader, batch) {
                let first = word(reader, span.record + self.fields.specials).filter(|it| *it != 0);
                found.extend(first.map(|first| (span.start, first)));
            }
        }
        found
    }
}
