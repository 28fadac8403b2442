//! One arena: its fields, its heaps and its lists of free chunks.

use std::collections::BTreeSet;
use std::ops::Range;

use heaptrace_os::memory::Memory;

use super::Fault;
use super::find::Allocator;
use super::headers::Headers;
use super::layout::{BINS, FLAGS, IS_MMAPPED, Layout};
use super::params::Params;

const WILD: &str = "has a wild pointer";
const NONCONTIGUOUS: u32 = 2;
const SMALL_BINS: Range<u64> = 2..64;

/// A copy of a `malloc_state`.
pub(super) struct Fields {
    pub address: u64,
    layout: Layout,
    bytes: Vec<u8>,
}

impl Fields {
    pub fn read(memory: &dyn Memory, layout: &Layout, address: u64) -> Result<Self, Fault> {
        let bytes = memory.bytes(address, layout.arena_size() as usize);
        let bytes = bytes.ok_or_else(|| format!("the arena at {address:#x} cannot be read"))?;
        Ok(Self { address, layout: *layout, bytes })
    }

    fn word(&self, offset: u64) -> u64 {
        self.layout.machine.word(&self.bytes[offset as usize..]).unwrap_or(0)
    }

    pub fn is_locked(&self) -> bool {
        self.bytes[..4] != [0; 4]
    }

    pub fn is_contiguous(&self) -> bool {
        self.layout.machine.u32(&self.bytes[4..]).unwrap_or(0) & NONCONTIGUOUS == 0
    }

    pub fn top(&self) -> u64 {
        self.word(self.layout.top_at())
    }

    pub fn system_mem(&self) -> u64 {
        self.word(self.layout.system_mem_at())
    }

    /// A bin's first and last chunk.
    fn bin(&self, bin: u64) -> (u64, u64) {
        let at = self.layout.bin_at(bin);
        (self.word(at), self.word(at + self.layout.word()))
    }
}

/// The arenas from the oldest on, as far as their ring is sound.
pub(super) fn ring(memory: &dyn Memory, layout: &Layout, main_arena: u64) -> (Vec<u64>, Option<Fault>) {
    let (mut arenas, mut seen) = (vec![main_arena], BTreeSet::new());
    let mut at = main_arena;
    let fault = loop {
        let next = memory.word(at + layout.next_at()).unwrap_or(0);
        if next == main_arena {
            break None;
        }
        // Such an arena follows the header of its first heap, which points back at it.
        let last_bin = next.wrapping_add(layout.bin_at(BINS));
        let is_arena = (4096..1 << 60).contains(&next)
            && next % 4096 <= 64
            && memory.word(next - next % 4096) == Some(next)
            && memory.word(last_bin) == Some(last_bin - layout.header());
        if !is_arena || !seen.insert(next) {
            let what =
                if is_arena { "an earlier arena, so they form a loop" } else { "where no arena can be read" };
            break Some(format!("the arena at {at:#x} names the next as {next:#x}, {what}"));
        }
        arenas.push(next);
        at = next;
    };
    // glibc puts a new arena right after the main one.
    arenas[1..].reverse();
    (arenas, fault)
}

/// A free chunk, from its header on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Free {
    pub address: u64,
    pub size: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Arena {
    pub address: u64,
    pub system_bytes: u64,
    pub peak_bytes: u64,
    pub threads: Option<u64>,
    /// Empty until the arena has memory.
    pub top: Range<u64>,
    /// Its memory, headers and all. Empty for a main arena that is in pieces, which no list records.
    pub heaps: Vec<Range<u64>>,
    /// The chunks of the fast bins, then those of the other bins.
    pub free: Vec<Free>,
    pub fast_chunks: usize,
    /// The first thing found wrong. The figures then hold only what could be read.
    pub fault: Option<Fault>,
}

impl Arena {
    /// Reads all but the lists.
    pub fn outline(memory: &dyn Memory, allocator: &Allocator, params: &Params, fields: &Fields) -> Self {
        let layout = &allocator.layout;
        let mut arena = Self {
            address: fields.address,
            system_bytes: fields.system_mem(),
            peak_bytes: fields.word(layout.system_mem_at() + layout.word()),
            threads: layout.counts_threads.then(|| fields.word(layout.system_mem_at() - layout.word())),
            ..Self::default()
        };
        if arena.system_bytes > 0 {
            let extent = arena.read_extent(memory, allocator, params, fields);
            arena.note(extent);
        }
        arena
    }

    fn note(&mut self, outcome: Result<(), Fault>) {
        if let (Err(fault), None) = (outcome, &self.fault) {
            self.fault = Some(format!("in the arena at {:#x}, {fault}", self.address));
        }
    }

    fn read_extent(
        &mut self,
        memory: &dyn Memory,
        allocator: &Allocator,
        params: &Params,
        fields: &Fields,
    ) -> Result<(), Fault> {
        let (layout, top, total) = (&allocator.layout, fields.top(), self.system_bytes);
        if total >= 1 << 48 {
            self.system_bytes = 0;
            return Err(format!("the size is an impossible {total:#x}"));
        }
        let is_main = self.address == allocator.main_arena;
        if is_main && fields.is_contiguous() {
            self.heaps.push(params.sbrk_base..params.sbrk_base + total);
        } else if !is_main {
            self.read_heaps(memory, layout, params, top)?;
        }
        let size = layout.is_chunk_address(top).then(|| memory.word(top + layout.word())).flatten();
        let size =
            size.ok_or_else(|| format!("the top chunk is at {top:#x}, where no chunk can be read"))? & !FLAGS;
        let ends_right = |heap: &Range<u64>| heap.end == top + size;
        if size > total || !self.heaps.first().is_none_or(ends_right) {
            return Err(format!(
                "the top chunk at {top:#x} has a size of {size:#x}, which does not end at its heap's end"
            ));
        }
        self.top = top..top + size;
        Ok(())
    }

    /// Follows the `heap_info` headers from the newest heap, which holds the top, to the arena's own.
    fn read_heaps(
        &mut self,
        memory: &dyn Memory,
        layout: &Layout,
        params: &Params,
        top: u64,
    ) -> Result<(), Fault> {
        let limits = [layout.heap_limit(), 4 * params.huge_page_size];
        let mut starts = limits.into_iter().filter(|limit| *limit > 0).map(|limit| top - top % limit);
        let newest = starts.find(|start| memory.word(*start) == Some(self.address));
        let mut heap = newest.ok_or_else(|| format!("the top chunk is at {top:#x}, outside its heaps"))?;
        let (mut total, mut seen) = (0, BTreeSet::new());
        while heap != 0 {
            let field = |index: u64| memory.word(heap.saturating_add(index * layout.word()));
            let size = field(2).filter(|size| (4096..=self.system_bytes - total).contains(size));
            let sound = heap < 1 << 60 && field(0) == Some(self.address) && seen.insert(heap);
            let size =
                size.filter(|_| sound).ok_or_else(|| format!("the heap at {heap:#x} has a bad header"))?;
            self.heaps.push(heap..heap + size);
            total += size;
            heap = field(1).unwrap_or(0);
        }
        if total != self.system_bytes {
            return Err(format!("the heaps add up to {total} bytes, not {}", self.system_bytes));
        }
        Ok(())
    }

    pub fn read_fast_bins(&mut self, allocator: &Allocator, fields: &Fields, headers: &mut Headers) {
        let layout = &allocator.layout;
        for bin in 0..layout.fast_bins() {
            let first = fields.word(layout.fast_bins_at() + bin * layout.word());
            let size = Some((bin + 2) * layout.header());
            let list = follow(allocator, headers, List { first, bias: 0, size }, &mut self.free);
            self.note(list.map_err(|fault| format!("fast bin {bin} {fault}")));
        }
        self.fast_chunks = self.free.len();
    }

    /// Reads every list. A broken one keeps the chunks before the break.
    pub fn read_lists(&mut self, allocator: &Allocator, fields: &Fields, headers: &mut Headers) {
        if self.system_bytes == 0 {
            return;
        }
        self.read_fast_bins(allocator, fields, headers);
        for bin in 1..=BINS {
            let list = self.read_bin(&allocator.layout, fields, bin, headers);
            let name = || if bin == 1 { "the unsorted bin".into() } else { format!("bin {bin}") };
            self.note(list.map_err(|fault| format!("{} {fault}", name())));
        }
        if self.free_bytes() > self.system_bytes {
            self.note(Err(format!("the free chunks add up to more than its {} bytes", self.system_bytes)));
        }
    }

    /// Each chunk must link back to the one before it, which also rules out a loop.
    fn read_bin(
        &mut self,
        layout: &Layout,
        fields: &Fields,
        bin: u64,
        headers: &mut Headers,
    ) -> Result<(), Fault> {
        let head = self.address + layout.bin_at(bin) - layout.header();
        let exact = SMALL_BINS.contains(&bin).then(|| layout.min_chunk() + (bin - 2) * layout.align);
        let (mut at, last) = fields.bin(bin);
        let mut from = head;
        while at != head {
            let [size, next, back] = read_header(layout, headers, from, at, exact)?;
            if back != from {
                let seen = self.free.iter().any(|chunk| chunk.address == at);
                let what = if seen { "has a loop" } else { "is broken" };
                return Err(format!(
                    "{what}: {from:#x} links to the chunk at {at:#x}, which links back to {back:#x}"
                ));
            }
            if size > self.system_bytes {
                return Err(format!(
                    "has a chunk at {at:#x} whose size, {size:#x}, is more than the arena's"
                ));
            }
            self.free.push(Free { address: at, size });
            (from, at) = (at, next);
        }
        if from != last {
            return Err(format!("is broken: it ends at {from:#x}, but names {last:#x} as its last chunk"));
        }
        Ok(())
    }

    /// As `mallinfo` counts them: the top and every bin, but no tcache.
    pub fn free_bytes(&self) -> u64 {
        total(&self.free).saturating_add(self.top.end - self.top.start)
    }
}

pub(super) fn total(chunks: &[Free]) -> u64 {
    chunks.iter().fold(0, |sum, chunk| sum.saturating_add(chunk.size))
}

/// The header of the free chunk that `from` links to, with the flags taken off its size.
#[inline]
fn read_header(
    layout: &Layout,
    headers: &mut Headers,
    from: u64,
    at: u64,
    exact: Option<u64>,
) -> Result<[u64; 3], Fault> {
    let Some([field, next, back]) = layout.is_chunk_address(at).then(|| headers.get(at)).flatten() else {
        if headers.gave_up {
            return Err("was too long to read in the time allowed".into());
        }
        let from = if from == 0 { "its head".into() } else { format!("{from:#x}") };
        return Err(format!("{WILD}: {from} links to {at:#x}, where no chunk can be read"));
    };
    let size = field & !FLAGS;
    // The large tcache bins may hold mmapped chunks, whose sizes follow other rules.
    let sized = layout.is_chunk_size(size) || (field & IS_MMAPPED != 0 && (1..1 << 48).contains(&size));
    if !exact.map_or(sized, |exact| exact == size) {
        return Err(format!("has a chunk at {at:#x} whose size, {size:#x}, does not belong there"));
    }
    Ok([size, next, back])
}

/// A fast bin or a tcache bin: linked one way, and ended by null.
#[derive(Clone, Copy)]
pub(super) struct List {
    pub first: u64,
    /// How far into a chunk the links point.
    pub bias: u64,
    pub size: Option<u64>,
}

/// Adds the chunks of `list` to `chunks`, each once, up to the first fault.
pub(super) fn follow(
    allocator: &Allocator,
    headers: &mut Headers,
    list: List,
    chunks: &mut Vec<Free>,
) -> Result<(), Fault> {
    let start = chunks.len();
    let mut failures = Vec::new();
    for &masked in allocator.masks() {
        let Err(fault) = follow_as(&allocator.layout, headers, list, masked, chunks) else {
            if chunks.len() > start {
                allocator.seen_masked.get_or_init(|| masked);
            }
            return Ok(());
        };
        let read = chunks.split_off(start);
        // Read the wrong way, a list goes wild at its first link.
        let likelihood = (allocator.seen_masked.get() == Some(&masked), read.len(), !fault.starts_with(WILD));
        failures.push((likelihood, read, fault));
    }
    let (_, mut read, fault) =
        failures.into_iter().max_by_key(|(likelihood, ..)| *likelihood).unwrap_or_default();
    read.sort_unstable_by_key(|chunk| chunk.address);
    read.dedup();
    chunks.append(&mut read);
    Err(fault)
}

fn follow_as(
    layout: &Layout,
    headers: &mut Headers,
    list: List,
    masked: bool,
    chunks: &mut Vec<Free>,
) -> Result<(), Fault> {
    let (mut link, mut from) = (list.first, 0);
    // Brent's method: a loop comes back to the chunk that was marked at the last power of two.
    let (mut marked, mut steps) = (0, 0u64);
    while link != 0 {
        let at = link.wrapping_sub(list.bias);
        let [size, next, _] = read_header(layout, headers, from, at, list.size)?;
        chunks.push(Free { address: at, size });
        if link == marked {
            return Err(format!("has a loop through the chunk at {at:#x}, as a double free makes"));
        }
        steps += 1;
        if steps.is_power_of_two() {
            marked = link;
        }
        (from, link) = (at, if masked { next ^ ((at + layout.header()) >> 12) } else { next });
    }
    Ok(())
}
