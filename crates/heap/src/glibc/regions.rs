//! The stretches of memory that malloc owns.
//!
//! glibc lists neither its mmapped chunks nor the pieces of a main arena that `brk` could not
//! extend. They are found by their headers, and checked against the totals that it does keep.

use std::ops::Range;
use std::time::Instant;

use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;
use heaptrace_profile::units;

use super::arena::Arena;
use super::headers::Window;
use super::layout::{FLAGS, IS_MMAPPED, Layout, PREV_INUSE};
use super::params::Params;

/// The fenceposts that close a piece of an arena lie within this distance of its end.
pub(super) const FENCE: u64 = 64;
/// How many false starts are followed in the search for the chunks after the program's own `sbrk`.
const MOST_FALSE_STARTS: usize = 1 << 16;
const PAGES_AT_ONCE: u64 = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub range: Range<u64>,
    pub first_chunk: u64,
    /// An index into the arenas, or `None` for one mmapped chunk.
    pub arena: Option<usize>,
}

pub(super) struct Search<'a> {
    pub memory: &'a dyn Memory,
    pub layout: &'a Layout,
    pub params: &'a Params,
    pub arenas: &'a [&'a Arena],
    /// The parts of a range in which a header is worth looking for.
    pub worth_reading: &'a dyn Fn(Range<u64>) -> Vec<Range<u64>>,
    pub deadline: Option<Instant>,
}

/// The bytes that are still to be found.
struct Missing {
    main: u64,
    mmapped: u64,
}

impl Search<'_> {
    /// The regions in address order, and a sentence for each kind that was not found in full.
    pub fn run(&self) -> (Vec<Region>, Vec<String>) {
        let mut regions = self.listed();
        let in_pieces = self.arenas.first().filter(|main| main.heaps.is_empty());
        let mut missing = Missing {
            main: in_pieces.map_or(0, |main| main.system_bytes),
            mmapped: self.params.mmapped_bytes,
        };
        if missing.main > 0 {
            self.claim_first_piece(&mut missing, &mut regions);
        }
        // Most regions start a mapping or follow one another. The kernel merges the rest into
        // their neighbours, so those are looked for page by page, in the small mappings first.
        let mut reached = 0;
        for gap in unclaimed(self.memory, &mut regions) {
            reached = self.claim_run(gap.start.max(reached)..gap.end, &mut missing, &mut regions);
        }
        let mut gaps = unclaimed(self.memory, &mut regions);
        gaps.sort_by_key(|gap| gap.end - gap.start);
        for gap in gaps {
            self.scan(gap, &mut missing, &mut regions);
        }
        regions.sort_by_key(|region| region.range.start);
        regions.dedup_by(|later, kept| later.range.start < kept.range.end);

        let kinds = [(missing.main, "the main arena"), (missing.mmapped, "the mmapped chunks")];
        let note = |(bytes, kind)| format!("{} of {kind} could not be located.", units::bytes(bytes));
        (regions, kinds.into_iter().filter(|(bytes, _)| *bytes > 0).map(note).collect())
    }

    fn listed(&self) -> Vec<Region> {
        let mut regions = Vec::new();
        for (index, arena) in self.arenas.iter().enumerate() {
            let heap_header = if index == 0 { 0 } else { arena.address % 4096 };
            for heap in &arena.heaps {
                let fields = if heap.contains(&arena.address) { self.layout.arena_size() } else { 0 };
                let first_chunk = self.layout.first_chunk(heap.start + heap_header + fields);
                regions.push(Region { range: heap.clone(), first_chunk, arena: Some(index) });
            }
        }
        regions
    }

    fn is_over(&self, missing: &Missing) -> bool {
        missing.main | missing.mmapped == 0 || self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }

    /// What `brk` gave before it failed. glibc counts the program's own `sbrk` in there as the arena's.
    fn claim_first_piece(&self, missing: &mut Missing, regions: &mut Vec<Region>) -> Option<()> {
        let (base, top) = (self.params.sbrk_base, &self.arenas.first()?.top);
        self.claim(base, missing, regions)?;
        let (piece, limit) = (&mut regions.last_mut()?.range, self.memory.mapping_at(base)?.end);
        while !self.is_over(missing) {
            let rest = piece.end..limit.min(piece.end + missing.main);
            let next = after_foreign(self.layout, &mut Window::new(self.memory), rest, top)?;
            missing.main = missing.main.saturating_sub(next.end - piece.end);
            piece.end = next.end;
        }
        Some(())
    }

    /// Claims the regions that follow one another from the start of `gap`, and gives their end.
    fn claim_run(&self, gap: Range<u64>, missing: &mut Missing, regions: &mut Vec<Region>) -> u64 {
        let mut at = gap.start;
        while at < gap.end
            && !self.is_over(missing)
            && !(self.worth_reading)(at..at + 1).is_empty()
            && let Some(end) = self.claim(at, missing, regions)
        {
            at = end;
        }
        at
    }

    fn scan(&self, gap: Range<u64>, missing: &mut Missing, regions: &mut Vec<Region>) {
        let (machine, page) = (self.layout.machine, self.layout.machine.page_size);
        let size_at = self.layout.first_chunk(page) - page + self.layout.word();
        let mut at = gap.start;
        while at < gap.end && !self.is_over(missing) {
            let end = gap.end.min(at.saturating_add(PAGES_AT_ONCE.saturating_mul(page)));
            let parts = (self.worth_reading)(at..end).into_iter();
            let pages = parts.flat_map(|part| (part.start / page..part.end.div_ceil(page)).map(|n| n * page));
            let pieces: Vec<(u64, usize)> = pages.map(|start| (start + size_at, machine.word_size)).collect();
            let mut sizes = vec![0; pieces.len() * machine.word_size];
            let read = self.memory.read_pieces(&pieces, &mut sizes);
            for (&(address, _), size) in pieces[..read].iter().zip(machine.words(&sizes)) {
                let start = address - size_at;
                let may_start =
                    size & FLAGS == IS_MMAPPED || (missing.main > 0 && size & FLAGS == PREV_INUSE);
                if start >= at && may_start {
                    at = self.claim_run(start..gap.end, missing, regions);
                }
            }
            at = at.max(end);
            if read == 0 && self.memory.absent(at..gap.end) == gap.end.saturating_sub(at) {
                return;
            }
        }
    }

    /// Claims the region that starts at `start`, if one does, and gives its end.
    fn claim(&self, start: u64, missing: &mut Missing, regions: &mut Vec<Region>) -> Option<u64> {
        let layout = self.layout;
        let first_chunk = layout.first_chunk(start);
        let mut window = Window::new(self.memory);
        let [before, field] = window.words(first_chunk)?;
        let region = if field & FLAGS == IS_MMAPPED {
            let (first_chunk, end) =
                self.mmapped(&mut window, start).filter(|(_, end)| end - start <= missing.mmapped)?;
            missing.mmapped -= end - start;
            Region { range: start..end, first_chunk, arena: None }
        } else if missing.main > 0
            && field & FLAGS == PREV_INUSE
            && (before == 0 || start == self.params.sbrk_base)
        {
            let top = &self.arenas.first()?.top;
            let end = piece_end(layout, &mut window, first_chunk..start + missing.main, top)?;
            missing.main = missing.main.saturating_sub(end - start);
            Region { range: start..end, first_chunk, arena: Some(0) }
        } else {
            return None;
        };
        let end = region.range.end;
        regions.push(region);
        Some(end)
    }

    /// The chunk in the mapping at `start`, and the mapping's end. `memalign` moves a chunk up to its
    /// alignment and leaves the first header behind, which `realloc` then does not update.
    fn mmapped(&self, window: &mut Window, start: u64) -> Option<(u64, u64)> {
        let (layout, page) = (self.layout, self.layout.machine.page_size);
        let mut end_of = |chunk: u64| {
            let [offset, field] = window.words(chunk)?;
            // From 2.43 the lowest bit marks huge pages, and the size leaves out one header.
            let end = chunk.checked_add(field & !FLAGS).filter(|end| *end < 1 << 60)?;
            let end = [end, end + layout.header()].into_iter().find(|end| end.is_multiple_of(page))?;
            let sound =
                field & FLAGS == IS_MMAPPED && offset & !1 == chunk - start && end > chunk + layout.header();
            sound.then_some(end)
        };
        let first = layout.first_chunk(start);
        let plain = (first, end_of(first)?);
        let mut moved = Vec::new();
        for alignment in (4..40).map(|shift| 1u64 << shift).filter(|a| *a > layout.align) {
            let aligned = (first + layout.header()).next_multiple_of(alignment) - layout.header();
            moved
                .extend([aligned, aligned + alignment].into_iter().filter(|at| first < *at && *at < plain.1));
        }
        moved.sort_unstable();
        moved.dedup();
        moved.retain(|at| *at < start + page || !(self.worth_reading)(*at..at + 1).is_empty());
        let (chunk, end) = moved.into_iter().find_map(|at| Some((at, end_of(at)?))).unwrap_or(plain);
        self.memory.mapping_at(end - 1).is_some_and(is_anonymous).then_some((chunk, end))
    }
}

/// Follows chunks from the start of `within` to the top or to fenceposts, and gives the end of that piece.
fn piece_end(layout: &Layout, window: &mut Window, within: Range<u64>, top: &Range<u64>) -> Option<u64> {
    let mut at = within.start;
    while at < within.end {
        if at == top.start {
            return Some(top.end);
        }
        let [field] = window.words(at + layout.word())?;
        let size = field & !(FLAGS & !IS_MMAPPED);
        if !layout.is_chunk_size(size) {
            return fence_end(layout, window, at).filter(|_| at > within.start);
        }
        at += size;
    }
    None
}

/// The next piece of the main arena after memory that the program took with `sbrk` itself.
pub(super) fn after_foreign(
    layout: &Layout,
    window: &mut Window,
    rest: Range<u64>,
    top: &Range<u64>,
) -> Option<Range<u64>> {
    let (mut at, mut tries) = (layout.first_chunk(rest.start), 0);
    while at < rest.end && tries < MOST_FALSE_STARTS {
        let [field] = window.words(at + layout.word())?;
        if field & FLAGS == PREV_INUSE && (field & !FLAGS) <= rest.end - at {
            if let Some(end) = piece_end(layout, window, at..rest.end, top) {
                return Some(at..end);
            }
            tries += 1;
        }
        at += layout.align;
    }
    None
}

/// The first place from which many chunks follow one another, or from which they reach the end of `rest`.
pub(super) fn next_sound_chunk(
    memory: &dyn Memory,
    layout: &Layout,
    window: &mut Window,
    rest: Range<u64>,
) -> Option<u64> {
    const ENOUGH: usize = 24;
    let size_of =
        |field: u64| Some(field & !(FLAGS & !IS_MMAPPED)).filter(|size| layout.is_chunk_size(*size));
    let leads_on = |first: u64| {
        let mut at = first;
        let mut step = || {
            let size = size_of(memory.word(at + layout.word())?).filter(|size| *size <= rest.end - at)?;
            at += size;
            // A free chunk has its size at its end too.
            let is_sound = || {
                memory.word(at + layout.word()).is_some_and(|it| it & PREV_INUSE != 0)
                    || memory.word(at) == Some(size)
            };
            (at == rest.end || is_sound()).then_some(at == rest.end)
        };
        (0..ENOUGH).map(|_| step()).find(|ended| *ended != Some(false)).unwrap_or(Some(true)).is_some()
    };
    let mut at = layout.first_chunk(rest.start);
    while at < rest.end {
        match window.words(at + layout.word()) {
            Some([field]) if size_of(field).is_some_and(|size| size <= rest.end - at) && leads_on(at) => {
                return Some(at);
            }
            Some(_) => at += layout.align,
            None if memory.absent(at..rest.end) == rest.end - at => break,
            None => {
                at = layout
                    .first_chunk((at + layout.header()).next_multiple_of(layout.machine.page_size))
                    .max(at + layout.align)
            }
        }
    }
    None
}

/// The end of a piece of the main arena, if `at` holds the pair of stunted chunks that close one.
pub(super) fn fence_end(layout: &Layout, window: &mut Window, at: u64) -> Option<u64> {
    let [first, _, second] = window.words(at + layout.word())?;
    let end = (at + 1).checked_next_multiple_of(layout.machine.page_size)?;
    (first & !FLAGS == layout.header() && second == layout.header() | PREV_INUSE && end - at <= FENCE)
        .then_some(end)
}

fn is_anonymous(mapping: &Mapping) -> bool {
    let label = mapping.path.to_string_lossy();
    let unnamed = label.is_empty() || label == "[heap]" || label.starts_with("[anon:");
    !mapping.shared && mapping.end < 1 << 60 && (unnamed || label == "/anon_hugepage")
}

/// The writable anonymous memory outside `regions`, in address order.
fn unclaimed(memory: &dyn Memory, regions: &mut [Region]) -> Vec<Range<u64>> {
    regions.sort_by_key(|region| region.range.start);
    let mut gaps: Vec<Range<u64>> = Vec::new();
    for mapping in memory.mappings().iter().filter(|mapping| mapping.writable && is_anonymous(mapping)) {
        let mut at = mapping.start;
        let first = regions.partition_point(|region| region.range.end <= at);
        for region in regions[first..].iter().take_while(|region| region.range.start < mapping.end) {
            gaps.push(at..region.range.start);
            at = at.max(region.range.end);
        }
        gaps.push(at..mapping.end);
    }
    gaps.retain(|gap| !gap.is_empty());
    gaps
}
