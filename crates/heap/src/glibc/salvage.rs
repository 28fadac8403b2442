//! The heaps of a core that was cut short. A core is written in address order, so the heaps are
//! often there when libc's data, and with it every arena and list, is not.

use std::ops::Range;

use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;

use super::arena::Arena;
use super::headers::Window;
use super::heap::{Heap, State};
use super::layout::{FLAGS, Head, IS_MMAPPED, Layout, PREV_INUSE};
use super::params::Params;
use super::regions::{Region, Search};

/// So many sound headers in a row are no accident.
const PROOF: usize = 8;
/// The largest chunk that a tcache or a fast bin takes by default.
const LARGEST_CACHED: u64 = 1040;

impl Heap {
    /// Finds heaps by their chunks alone. `None` if the memory is whole, or nothing looks like one.
    pub fn salvage(memory: &dyn Memory) -> Option<Self> {
        let layouts = (memory.cut(0..u64::MAX) > 0).then(|| Layout::candidates(memory.machine()))?;
        let layout = layouts.into_iter().find(|layout| layout.head == Head::From27)?;
        let mut window = Window::new(memory);
        let (mut regions, mut arenas) = (Vec::new(), Vec::new());
        for mapping in memory.mappings().iter().filter(|m| m.writable && m.inode == 0 && m.end < 1 << 60) {
            if let Some(first_chunk) = first_chunk(memory, &layout, &mut window, mapping) {
                let arena = Some(arenas.len());
                regions.push(Region { range: mapping.start..mapping.end, first_chunk, arena });
                arenas.push(Arena::default());
            }
        }
        regions.first()?;
        let params = &Params { mmapped_bytes: 1 << 48, ..Params::default() };
        let worth_reading = &|range: Range<u64>| match regions.iter().any(|r| r.range.contains(&range.start))
        {
            true => Vec::new(),
            false => memory.touched(range),
        };
        let (mmapped, _) =
            Search { memory, layout: &layout, params, arenas: &[], worth_reading, deadline: None }.run();
        regions.extend(mmapped);
        regions.sort_by_key(|region| region.range.start);
        regions.dedup_by(|later, kept| later.range.start < kept.range.end);

        let warning = "malloc's arenas are not in the core, so the heaps were found by their chunks. Heaps \
                       may be missing, and blocks freed into a tcache or a fast bin may count as in use.";
        let mut heap = Self {
            layout,
            main_arena: 0,
            arenas,
            regions,
            not_in_use: Vec::new(),
            resumes: false,
            masks_links: true,
            warnings: vec![warning.into()],
        };
        heap.guess_lists(memory);
        Some(heap)
    }

    /// Takes the last chunk of each heap for its top. A block that starts with a link masked as glibc
    /// masks them from 2.32 is taken for freed.
    fn guess_lists(&mut self, memory: &dyn Memory) {
        let (layout, mut window) = (self.layout, Window::new(memory));
        let (mut cached, mut ends) = (Vec::new(), Vec::new());
        self.walk(memory, |chunk| {
            let is_link = |[word]: [u64; 1]| {
                let next = word ^ (chunk.address >> 12);
                // An ordinary pointer would still point somewhere.
                let is_masked = || memory.mapping_at(word).is_none() || !word.is_multiple_of(layout.word());
                next == 0
                    || (next.is_multiple_of(layout.align) && memory.mapping_at(next).is_some() && is_masked())
            };
            if chunk.state == State::InUse
                && chunk.size <= LARGEST_CACHED
                && window.words(chunk.address).is_some_and(is_link)
            {
                cached.push((chunk.address - layout.header(), State::Cached));
            }
            let end = chunk.address + chunk.size - layout.word();
            match ends.last_mut() {
                Some(last) if *last + layout.header() == chunk.address => *last = end,
                _ => ends.push(end),
            }
        });
        self.not_in_use = cached;
        for end in ends {
            let size = memory.word(end + layout.word()).unwrap_or(0) & !FLAGS;
            let region = self.regions.get(self.regions.partition_point(|region| region.range.end <= end));
            if let Some(Region { range, arena: Some(arena), .. }) = region
                && size == range.end - end
            {
                self.arenas[*arena].top = end..range.end;
            }
        }
    }
}

/// The main heap starts with a chunk; another has a header and perhaps an arena first.
fn first_chunk(memory: &dyn Memory, layout: &Layout, window: &mut Window, mapping: &Mapping) -> Option<u64> {
    memory.touched(mapping.start..mapping.start + 1).first()?;
    let has_header = mapping.start.is_multiple_of(layout.heap_limit()) && memory.word(mapping.start)? != 0;
    let first = layout.first_chunk(mapping.start);
    let last = if has_header { first + layout.arena_size() + 128 } else { first };
    (first..=last).step_by(layout.align as usize).find(|&start| {
        let mut at = start;
        (0..PROOF).all(|step| {
            let Some([field]) = window.words(at + layout.word()).filter(|_| at < mapping.end) else {
                return step > 1;
            };
            let size = field & !FLAGS;
            let sound = layout.is_chunk_size(size) && size <= mapping.end - at && field & IS_MMAPPED == 0;
            at += if sound { size } else { 0 };
            sound && (step > 0 || field & PREV_INUSE != 0)
        })
    })
}
