//! Every chunk of every arena, and the mmapped ones, in address order.

use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_profile::units;

use super::Fault;
use super::arena::{self, Arena, Fields};
use super::find::Allocator;
use super::headers::{Headers, Window};
use super::layout::{FLAGS, IS_MMAPPED, Layout, PREV_INUSE};
use super::regions::{FENCE, Region, Search, after_foreign, fence_end, next_sound_chunk};
use super::tcache::{Slot, Tcaches};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The program has not freed it.
    InUse,
    /// In a bin, or the top of an arena.
    Free,
    /// Freed into a fast bin or a tcache.
    Cached,
    /// malloc's own: a thread's tcache.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// What `malloc` returned.
    pub address: u64,
    /// What `malloc_usable_size` would give. The last word is the first of the next chunk's header.
    pub size: u64,
    pub state: State,
    pub mmapped: bool,
}

/// glibc's heap in a core, or in a process that is stopped.
pub struct Heap {
    pub(super) layout: Layout,
    pub(super) main_arena: u64,
    pub(super) arenas: Vec<Arena>,
    pub(super) regions: Vec<Region>,
    /// The chunks that look used to their neighbours but are not the program's, by address.
    pub(super) not_in_use: Vec<(u64, State)>,
    /// A walk that meets nonsense looks for sound chunks further on, as it must in a heap that changes.
    pub(super) resumes: bool,
    /// The links of its fast bins and tcaches are masked, as from glibc 2.32.
    pub(super) masks_links: bool,
    /// Whole sentences on what could not be read.
    pub warnings: Vec<String>,
}

impl Heap {
    /// Fails if the target has no glibc malloc of a known layout. Damage only gives warnings.
    pub fn read(memory: &dyn Memory) -> Result<Self> {
        let allocator = Allocator::find(memory, None)?;
        let (layout, params) = (&allocator.layout, allocator.params(memory)?);
        let (ring, fault) = arena::ring(memory, layout, allocator.main_arena);
        let mut faults: Vec<Fault> = fault.into_iter().collect();
        let mut warnings = allocator.notes.clone();
        let (mut arenas, mut not_in_use) = (Vec::new(), Vec::new());
        let mut headers = Headers::new(memory);
        for &address in &ring {
            let fields = Fields::read(memory, layout, address);
            let Ok(fields) = fields.map_err(|fault| faults.push(fault)) else { continue };
            let mut arena = Arena::outline(memory, &allocator, &params, &fields);
            arena.read_fast_bins(&allocator, &fields, &mut headers);
            not_in_use
                .extend(std::mem::take(&mut arena.free).iter().map(|chunk| (chunk.address, State::Cached)));
            if fields.is_locked() {
                warnings.push(format!(
                    "A thread was changing the arena at {address:#x}, so a block may be misread."
                ));
            }
            faults.extend(arena.fault.take());
            arenas.push(arena);
        }
        let caches = Slot::find(memory, layout, &params, &ring)
            .map(|slot| slot.read(memory, &allocator, &params, &mut headers));
        warnings.extend(Tcaches::missing(caches.as_ref(), layout, &params));
        if let Some(caches) = caches {
            not_in_use.extend(caches.chunks.iter().map(|chunk| (chunk.address, State::Cached)));
            not_in_use.extend(caches.blocks.iter().map(|block| (block - layout.header(), State::Internal)));
            faults.extend(caches.fault);
        }
        not_in_use.sort_unstable_by_key(|(address, _)| *address);

        let listed: Vec<&Arena> = arenas.iter().collect();
        let worth_reading = &|range| memory.touched(range);
        let (regions, notes) =
            Search { memory, layout, params: &params, arenas: &listed, worth_reading, deadline: None }.run();
        warnings.extend(faults.iter().map(|fault| format!("The heap is damaged or incomplete: {fault}.")));
        warnings.extend(notes);
        Ok(Self {
            layout: *layout,
            main_arena: allocator.main_arena,
            arenas,
            regions,
            not_in_use,
            resumes: false,
            masks_links: allocator.seen_masked.get().or(allocator.masks().first()) != Some(&false),
            warnings,
        })
    }

    /// Fails as [`Heap::read`] would, but needs no stop and reads little.
    pub fn check(memory: &dyn Memory) -> Result<()> {
        Allocator::find(memory, None).map(drop)
    }

    /// All memory that is malloc's, in address order: its heaps, its mmapped chunks and `main_arena`
    /// itself. A pointer in there is no root.
    pub fn owned(&self) -> Vec<Range<u64>> {
        let main_arena = self.main_arena..self.main_arena + self.layout.arena_size();
        let mut owned: Vec<_> =
            self.regions.iter().map(|region| region.range.clone()).chain([main_arena]).collect();
        owned.sort_by_key(|range| range.start);
        owned
    }

    /// Calls `visit` with each chunk, in address order. Returns a sentence for each part that it skipped.
    pub fn walk(&self, memory: &dyn Memory, mut visit: impl FnMut(Chunk)) -> Vec<String> {
        let layout = &self.layout;
        let mut window = Window::new(memory);
        let mut not_in_use = &self.not_in_use[..];
        // Only an argument may have an attribute.
        let mut visit = std::convert::identity(
            #[inline(always)]
            |at: u64, size: u64, state: State, mmapped: bool| {
                while not_in_use.first().is_some_and(|(address, _)| *address < at) {
                    not_in_use = &not_in_use[1..];
                }
                let state =
                    not_in_use.first().filter(|(address, _)| *address == at).map_or(state, |found| found.1);
                visit(Chunk { address: at + layout.header(), size, state, mmapped });
            },
        );
        let mut skipped = Vec::new();
        for region in &self.regions {
            let Some(arena) = region.arena else {
                let field = memory.word(region.first_chunk + layout.word()).unwrap_or(0) & !FLAGS;
                // From 2.43 the size leaves out a header, and the block is longer than the size by a word less.
                let short = region.first_chunk.saturating_add(field) < region.range.end;
                let unusable = layout.header() + if short { layout.word() } else { 0 };
                let size = (region.range.end - region.first_chunk).saturating_sub(unusable);
                visit(region.first_chunk, size, State::InUse, true);
                continue;
            };
            let mut from = Some(region.first_chunk);
            while let Some(start) = from.take() {
                let top = &self.arenas[arena].top;
                let Err((at, why)) = self.walk_piece(&mut window, start..region.range.end, top, &mut visit)
                else {
                    break;
                };
                if let Some(end) = fence_end(layout, &mut window, at).filter(|_| arena == 0) {
                    from = after_foreign(layout, &mut window, end..region.range.end, top)
                        .map(|piece| piece.start);
                }
                let is_foreign = from.is_some();
                if self.resumes && !is_foreign {
                    from = next_sound_chunk(memory, layout, &mut window, at + layout.align..region.range.end);
                }
                let bytes = units::bytes(from.unwrap_or(region.range.end).saturating_sub(at));
                skipped.push(match from {
                    Some(_) if is_foreign => {
                        format!("{bytes} at {at:#x} was taken with sbrk, not by malloc, and is left out.")
                    }
                    Some(_) => format!("The chunk at {at:#x} {why}; the {bytes} from there on are left out."),
                    None => format!(
                        "The chunk at {at:#x} {why}; the {bytes} from there to its heap's end are left out."
                    ),
                });
            }
        }
        skipped
    }

    /// A chunk is free if the next one says so, which holds even when the bins are corrupt.
    fn walk_piece(
        &self,
        window: &mut Window,
        piece: Range<u64>,
        top: &Range<u64>,
        visit: &mut impl FnMut(u64, u64, State, bool),
    ) -> Result<(), (u64, String)> {
        let layout = &self.layout;
        let unreadable = |at| (at, "cannot be read".to_owned());
        let mut at = piece.start;
        let [mut field] = window.words(at + layout.word()).ok_or_else(|| unreadable(at))?;
        loop {
            let (size, left) = (field & !FLAGS, piece.end.saturating_sub(at));
            if at == top.start {
                visit(at, (top.end - at).saturating_sub(layout.header()), State::Free, false);
                return Ok(());
            }
            if size < layout.min_chunk() && left <= FENCE {
                return Ok(());
            }
            if !layout.is_chunk_size(size) || size + layout.header() > left || field & IS_MMAPPED != 0 {
                return Err((at, format!("has an impossible size of {size:#x}")));
            }
            [field] = window.words(at + size + layout.word()).ok_or_else(|| unreadable(at))?;
            // The last fencepost of a heap has no size, and what is left of the old top leads up to it.
            if field & !FLAGS == 0 && left <= FENCE {
                return Ok(());
            }
            let state = if field & PREV_INUSE == 0 { State::Free } else { State::InUse };
            visit(at, size - layout.word(), state, false);
            at += size;
        }
    }
}
