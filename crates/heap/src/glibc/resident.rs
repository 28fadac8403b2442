//! Which of the resident pages of glibc's malloc are in use, and which it holds free.

use std::time::Instant;

use anyhow::{Context, Result};
use heaptrace_os::memory::pages::Pagemap;
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::resident::{self, Runs};
use heaptrace_profile::arenas::Statistics;

use super::arena::{Arena, Free};
use super::regions::Search;
use super::snapshot::Snapshot;

impl Snapshot {
    /// Never stops the process. New notes name memory of malloc's that had to count as outside it.
    pub(super) fn add_resident(
        &self,
        live: &LiveProcess,
        [deadline, for_stacks]: [Instant; 2],
        to: &mut Statistics,
    ) -> Result<()> {
        let pagemap = Pagemap::open(live).context("cannot open its pagemap")?;
        let (layout, params) = (&self.allocator.layout, &self.allocator.params(live)?);
        let arenas: Vec<&Arena> = self.arenas.iter().map(|(arena, _)| arena).collect();
        // Reading a page that is in swap would bring it back.
        let worth_reading = &|range| pagemap.present(range, false).unwrap_or_default();
        let search =
            Search { memory: live, layout, params, arenas: &arenas, worth_reading, deadline: Some(deadline) };
        let (regions, notes) = search.run();

        let owned = regions.iter().map(|region| region.range.clone()).collect();
        let (mut split, runs) =
            resident::split(live.pid().unwrap_or_default(), Some(live), owned, for_stacks)
                .context("cannot read its smaps and pagemap")?;
        let located: u64 = split.owned.iter().map(|range| range.end - range.start).sum();
        let taken = params.mmapped_bytes + arenas.iter().map(|arena| arena.system_bytes).sum::<u64>();
        split.unlocated_bytes = taken.saturating_sub(located);
        let within =
            |chunks: &[Free]| chunks.iter().map(|it| runs.within(it.address..it.address + it.size)).sum();
        let mut held_free: u64 = self.tcaches.as_ref().map_or(0, |caches| within(&caches.chunks));
        for (index, (arena, figures)) in arenas.iter().zip(&mut to.arenas).enumerate() {
            let own = regions.iter().filter(|region| region.arena == Some(index));
            let free = within(&arena.free) + runs.within(arena.top.clone());
            figures.resident_bytes = Some(own.map(|region| runs.within(region.range.clone())).sum());
            figures.free_resident_bytes = Some(free);
            held_free += free;
        }
        split.set_held_free(held_free);
        let unlocked = if split.is_heap_locked() { &[] } else { &arenas[..] };
        let in_bins: u64 =
            unlocked.iter().map(|arena| trimmable(arena, layout.machine.page_size, &runs)).sum();
        split.trimmable_bytes = (in_bins + runs.within(self.releasable_top())).min(split.held_free_bytes);
        to.resident = Some(split.into());
        to.notes.extend(
            notes.iter().map(|note| format!("{note} What is resident of that counts as outside malloc.")),
        );
        Ok(())
    }
}

/// `malloc_trim` merges the fast chunks with their neighbours, then drops the whole pages inside each chunk.
fn trimmable(arena: &Arena, page: u64, runs: &Runs) -> u64 {
    /// The header and the four links, which stay.
    const KEPT: u64 = 48;
    let mut chunks = arena.free.clone();
    if arena.fast_chunks > 0 {
        chunks.sort_unstable_by_key(|chunk| chunk.address);
        chunks.dedup_by(|next, merged| {
            let touches = merged.address + merged.size == next.address;
            merged.size += if touches { next.size } else { 0 };
            touches
        });
    }
    let pages = |chunk: &Free| {
        (chunk.address + KEPT).next_multiple_of(page)..(chunk.address + chunk.size) / page * page
    };
    chunks.iter().filter(|chunk| chunk.size > page).map(|chunk| runs.within(pages(chunk))).sum()
}
