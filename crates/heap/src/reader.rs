//! Reads words of a target through a small cache of pages.

use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::memory::{Machine, Memory};
use heaptrace_os::own::available::room;
use memmap2::MmapMut;

pub(crate) const PAGE: u64 = 4096;
/// From this size on a range may be a reservation, so it is asked which of its pages were ever used.
pub(crate) const MAY_BE_UNTOUCHED: u64 = 128 << 10;
const MOST_LINES: usize = 2048;
const FEWEST_LINES: usize = 64;
/// The most pages that one read brings. The kernel holds the target's map of its memory meanwhile.
const LONGEST_RUN: u8 = 32;
/// A run that ended longer ago, in misses, is not continued.
const RECENT: u32 = 64;

pub(crate) struct Reader<'a> {
    pub memory: &'a dyn Memory,
    pub machine: Machine,
    /// The target may be running.
    pub is_live: bool,
    bytes: MmapMut,
    /// Their number is a power of two.
    lines: Box<[Line]>,
    /// Lines of an earlier epoch are out of date.
    epoch: u32,
    misses: u32,
    /// It is looked at after each read, so all that was read before it changed is from between two collections.
    collector: Option<CollectorState>,
    /// What that was found to be, last time.
    collections: (u8, u32),
    /// A collection has run since [`Self::await_collector`], so objects may be elsewhere.
    pub has_moved: bool,
}

/// Where a collector that moves objects tells what it does.
#[derive(Clone, Copy)]
pub(crate) struct CollectorState {
    /// Of a byte that is not zero during a collection.
    pub is_active: u64,
    /// Of the 32-bit count of collections, which is less than 60 bytes further on.
    pub count: u64,
}

#[derive(Clone, Copy, Default)]
struct Line {
    page: u64,
    epoch: u32,
    miss: u32,
    /// How many pages came with it.
    run: u8,
    is_readable: bool,
}

impl<'a> Reader<'a> {
    pub fn new(memory: &'a dyn Memory, is_live: bool) -> Result<Self> {
        // Under a tight limit, the cache takes an eighth of what is left.
        let count = 1 << (room() / 8 / PAGE).clamp(FEWEST_LINES as u64, MOST_LINES as u64).ilog2();
        let (bytes, lines) = (MmapMut::map_anon(count * PAGE as usize)?, vec![Line::default(); count].into());
        let (machine, (collector, collections, has_moved)) = (memory.machine(), Default::default());
        Ok(Self {
            memory,
            machine,
            is_live,
            bytes,
            lines,
            epoch: 1,
            misses: RECENT,
            collector,
            collections,
            has_moved,
        })
    }

    pub fn watch_collector(&mut self, collector: Option<CollectorState>) {
        (self.collector, self.has_moved) = (collector.filter(|_| self.is_live), false);
    }

    /// It changes when a collection begins and when it ends.
    #[inline(always)]
    pub fn collections(&self) -> (u8, u32) {
        self.collections
    }

    fn look_at_collector(&mut self) {
        let Some(CollectorState { is_active, count }) = self.collector else { return };
        let mut bytes = [0; 64];
        let bytes = &mut bytes[..count.wrapping_sub(is_active).min(60) as usize + 4];
        self.memory.read(is_active, bytes);
        let now = (bytes[0], bytes.last_chunk().copied().map_or(0, u32::from_le_bytes));
        self.has_moved |= std::mem::replace(&mut self.collections, now) != now;
    }

    /// Waits until no collection runs, and forgets what was read. `false` if one still runs at the `limit`.
    pub fn await_collector(&mut self, limit: Instant) -> bool {
        self.look_at_collector();
        while self.collections.0 != 0 && self.collector.is_some() && Instant::now() < limit {
            std::thread::sleep(Duration::from_micros(200));
            self.look_at_collector();
        }
        self.forget();
        self.has_moved = self.collections.0 != 0 && self.collector.is_some();
        !self.has_moved
    }

    /// All that is read from now on is at least as new as this moment.
    pub fn forget(&mut self) {
        self.epoch += u32::from(self.is_live);
    }

    /// It changes with each [`Self::forget`], and is never zero.
    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Lets the target finish a change, for twice as long with each try.
    pub fn wait(&mut self, tries: usize) {
        if self.is_live && self.memory.has_run() {
            std::thread::sleep(Duration::from_micros(500 << tries));
        }
    }

    #[inline(always)]
    fn line_of(&self, page: u64) -> usize {
        page as usize & (self.lines.len() - 1)
    }

    /// Forgets one page.
    pub fn forget_page(&mut self, address: u64) {
        if self.is_live {
            self.lines[self.line_of(address / PAGE)].epoch = 0;
        }
    }

    /// From `address` to the end of its page.
    #[inline(always)]
    pub fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let (page, index) = (address / PAGE, self.line_of(address / PAGE));
        if (self.lines[index].page, self.lines[index].epoch) != (page, self.epoch) {
            self.load(page);
        }
        let line = index * PAGE as usize;
        self.lines[index]
            .is_readable
            .then(|| &self.bytes[line + (address % PAGE) as usize..line + PAGE as usize])
    }

    /// It reads further ahead, or further back, for as long as the misses go that way.
    #[cold]
    fn load(&mut self, page: u64) {
        let index = self.line_of(page);
        self.misses = self.misses.wrapping_add(1);
        let run_from = |neighbour: u64| {
            let line = self.lines[self.line_of(neighbour)];
            let continues = line.page == neighbour && self.misses.wrapping_sub(line.miss) < RECENT;
            (continues && line.is_readable).then(|| usize::from((2 * line.run).min(LONGEST_RUN)))
        };
        let (before, run) = match (run_from(page.wrapping_sub(1)), run_from(page + 1)) {
            (Some(run), _) => (0, run.min(self.lines.len() - index)),
            (_, Some(run)) => (run.min(index + 1) - 1, run.min(index + 1)),
            _ => (0, 1),
        };
        let has_it = self.fill(page - before as u64, run) > before || (before > 0 && self.fill(page, 1) == 1);
        if !has_it {
            self.lines[index] = Line { page, epoch: self.epoch, ..Line::default() };
        }
    }

    /// Returns how many of the pages could be read.
    fn fill(&mut self, first: u64, run: usize) -> usize {
        let index = self.line_of(first);
        let room = &mut self.bytes[index * PAGE as usize..][..run * PAGE as usize];
        let length = self.memory.read(first * PAGE, room);
        let pages = length.div_ceil(PAGE as usize);
        // A file, or a segment of a core, can end within a page.
        room[length..pages * PAGE as usize].fill(0);
        for (line, page) in self.lines[index..][..pages].iter_mut().zip(first..) {
            *line = Line { page, epoch: self.epoch, miss: self.misses, run: run as u8, is_readable: true };
        }
        self.look_at_collector();
        pages
    }

    /// They must not cross the end of a page, which an aligned value never does.
    #[inline(always)]
    pub fn array<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        self.rest_of_page(address)?.first_chunk().copied()
    }

    #[inline(always)]
    pub fn word(&mut self, address: u64) -> Option<u64> {
        let machine = self.machine;
        machine.word(self.rest_of_page(address)?)
    }

    /// The word at `base + offset`, whatever nonsense `base` is.
    #[inline(always)]
    pub fn field(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.word(base.wrapping_add(offset))
    }

    /// Little-endian, as the runtimes are whose heaps are read.
    #[inline(always)]
    pub fn long(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.array(base.wrapping_add(offset)).map(u64::from_le_bytes)
    }

    #[inline(always)]
    pub fn int(&mut self, base: u64, offset: u64) -> Option<u32> {
        self.array(base.wrapping_add(offset)).map(u32::from_le_bytes)
    }

    #[inline(always)]
    pub fn short(&mut self, base: u64, offset: u64) -> Option<u16> {
        self.array(base.wrapping_add(offset)).map(u16::from_le_bytes)
    }

    #[inline(always)]
    pub fn byte(&mut self, base: u64, offset: u64) -> Option<u8> {
        self.array(base.wrapping_add(offset)).map(u8::from_le_bytes)
    }

    /// An unsigned number of up to eight bytes.
    #[inline]
    pub fn number(&mut self, address: u64, size: usize) -> Option<u64> {
        let (is_big_endian, bytes) =
            (self.machine.big_endian, self.rest_of_page(address)?.get(..size.min(8))?);
        let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        Some(if is_big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rev().fold(0, append) })
    }

    /// It may be of a block that an allocator has made, and is not of a file.
    pub fn is_anonymous(&self, address: u64) -> bool {
        (1..1 << 56).contains(&address) && self.memory.mapping_at(address).is_none_or(|it| it.inode == 0)
    }

    /// A list that is linked by the field at `next`. One that changes may lead in a circle.
    pub fn linked(&mut self, first: Option<u64>, next: u64) -> Vec<u64> {
        let mut seen = foldhash::HashSet::default();
        let all = std::iter::successors(first, |it| self.long(*it, next));
        all.take_while(|it| *it != 0 && seen.insert(*it)).collect()
    }

    /// As many of `length` bytes as can be read.
    pub fn bytes(&mut self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < length
            && let Some(part) = self.rest_of_page(address.wrapping_add(bytes.len() as u64))
        {
            bytes.extend(&part[..part.len().min(length - bytes.len())]);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_os::core_file::sample::Sample;
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn any_order_of_reading_gives_what_the_memory_has() {
        let mut sample = Sample::new(8, false);
        let segment = |first: u64, pages: u64| {
            (first * PAGE, sample.words(&Vec::from_iter((first * PAGE..(first + pages) * PAGE).step_by(8))))
        };
        sample.segments = vec![segment(2, 100), segment(103, 20), segment(MOST_LINES as u64 - 40, 200)];
        let core = sample.core();
        let sweep =
            (prop_oneof![0..130i64, MOST_LINES as i64 - 50..MOST_LINES as i64 + 170], -1..=1i64, 1..90i64);
        proptest!(seeded(50), |(sweeps in prop::collection::vec(sweep, 1..12))| {
            let mut reader = Reader::new(&core, true).unwrap();
            for (first, direction, pages) in sweeps {
                for address in (0..pages).map(|step| (first + direction * step).max(0) as u64 * PAGE + 24) {
                    prop_assert_eq!(reader.word(address), core.word(address));
                }
            }
        });
    }
}
