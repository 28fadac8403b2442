//! Splits a live process's resident memory into in use, held free by malloc, and outside malloc.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result};
use heaptrace_os::memory::pages::{self, Pagemap, Usage};
use heaptrace_os::memory::pthread::descriptor;
use heaptrace_os::memory::{LiveProcess, Memory};
use serde::Serialize;

use super::arena::{Arena, Free};
use super::regions::Search;
use super::snapshot::Snapshot;

/// The parts add up to `bytes`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Resident {
    pub bytes: u64,
    /// malloc's own headers count here too.
    pub in_use_bytes: u64,
    /// In bins, tops and tcaches.
    pub held_free_bytes: u64,
    /// Mapped files, and shared memory.
    pub file_bytes: u64,
    /// The part of that which is locked in memory.
    pub locked_file_bytes: u64,
    pub stack_bytes: u64,
    /// The stacks whose threads have ended.
    pub ended_stacks: usize,
    /// Anonymous memory that is neither malloc's nor a stack, with the written pages of private file mappings.
    pub anonymous_bytes: u64,
    /// The part of `held_free_bytes` that `malloc_trim(0)` would give back.
    pub trimmable_bytes: u64,
    /// Not resident, and so not in `bytes`.
    pub swapped_bytes: u64,
    /// malloc's, but not found. What is resident of it counts as outside malloc.
    pub unlocated_bytes: u64,
    /// The mappings outside malloc, the largest first.
    #[serde(skip)]
    pub outside: Vec<Outside>,
    /// For each arena: its resident bytes, and those of them that are in its bins and its top.
    #[serde(skip)]
    pub arenas: Vec<(u64, u64)>,
    /// Some of malloc's pages are locked, and the kernel refuses to take those out of a mapping.
    #[serde(skip)]
    pub is_heap_locked: bool,
    /// What malloc owns, in order.
    #[serde(skip)]
    pub owned: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    Stack,
    Anonymous,
}

/// An anonymous mapping, or all the mappings of a file.
#[derive(Clone, Debug, Serialize)]
pub struct Outside {
    pub kind: Kind,
    /// A path or a label. Empty for plain anonymous memory.
    pub name: String,
    pub start: u64,
    pub end: u64,
    pub bytes: u64,
}

/// Sorted ranges, and how many bytes come before each.
pub(super) struct Runs(Vec<(Range<u64>, u64)>);

impl Runs {
    fn below(&self, address: u64) -> u64 {
        let last = self.0[..self.0.partition_point(|(run, _)| run.start < address)].last();
        last.map_or(0, |(run, before)| before + run.end.min(address) - run.start)
    }

    pub fn within(&self, range: Range<u64>) -> u64 {
        self.below(range.end).saturating_sub(self.below(range.start))
    }

    fn of_chunks(&self, chunks: &[Free]) -> u64 {
        chunks.iter().map(|chunk| self.within(chunk.address..chunk.address + chunk.size)).sum()
    }
}

impl Resident {
    pub fn outside_bytes(&self) -> u64 {
        self.file_bytes + self.stack_bytes + self.anonymous_bytes
    }

    /// Never stops the process. The notes name memory of malloc's that had to count as outside it.
    pub(super) fn measure(
        live: &LiveProcess,
        snapshot: &Snapshot,
        deadline: Instant,
    ) -> Result<(Self, Vec<String>)> {
        let pagemap = Pagemap::open(live).context("cannot open its pagemap")?;
        let (layout, params) = (&snapshot.allocator.layout, &snapshot.allocator.params(live)?);
        let arenas: Vec<&Arena> = snapshot.arenas.iter().map(|(arena, _)| arena).collect();
        // Reading a page that is in swap would bring it back.
        let worth_reading = &|range| pagemap.present(range, false).unwrap_or_default();
        let search =
            Search { memory: live, layout, params, arenas: &arenas, worth_reading, deadline: Some(deadline) };
        let (regions, notes) = search.run();

        let located: u64 = regions.iter().map(|region| region.range.end - region.range.start).sum();
        let taken = params.mmapped_bytes + arenas.iter().map(|arena| arena.system_bytes).sum::<u64>();
        let mut split = Self { unlocated_bytes: taken.saturating_sub(located), ..Self::default() };
        split.owned = regions.iter().map(|region| region.range.clone()).collect();
        let runs = split.share_out(live, &pagemap, deadline).context("cannot read its smaps and pagemap")?;
        for (index, arena) in arenas.iter().enumerate() {
            let own = regions.iter().filter(|region| region.arena == Some(index));
            let free = runs.of_chunks(&arena.free) + runs.within(arena.top.clone());
            split.arenas.push((own.map(|region| runs.within(region.range.clone())).sum(), free));
            split.held_free_bytes += free;
            if !split.is_heap_locked {
                split.trimmable_bytes += trimmable(arena, layout.machine.page_size, &runs);
            }
        }
        split.trimmable_bytes += runs.within(snapshot.releasable_top());
        split.held_free_bytes += snapshot.tcaches.as_ref().map_or(0, |caches| runs.of_chunks(&caches.chunks));
        split.held_free_bytes = split.held_free_bytes.min(split.in_use_bytes);
        split.trimmable_bytes = split.trimmable_bytes.min(split.held_free_bytes);
        split.in_use_bytes -= split.held_free_bytes;
        Ok((split, notes))
    }

    /// For another allocator: all that is resident of `owned` counts as in use.
    pub(super) fn around(
        live: &LiveProcess,
        owned: Vec<Range<u64>>,
        deadline: Instant,
    ) -> std::io::Result<(Self, Runs)> {
        let mut split = Self { owned, ..Self::default() };
        split.share_out(live, &Pagemap::open(live)?, deadline).map(|runs| (split, runs))
    }

    /// For an allocator that cannot be read.
    pub fn without_malloc(live: &LiveProcess, deadline: Instant) -> Option<Self> {
        Self::around(live, Vec::new(), deadline).ok().map(|(split, _)| split)
    }

    /// Counts all of malloc's pages as in use, and gives them.
    fn share_out(
        &mut self,
        live: &LiveProcess,
        pagemap: &Pagemap,
        deadline: Instant,
    ) -> std::io::Result<Runs> {
        let (mut runs, mut total) = (Vec::new(), 0);
        let mut files: BTreeMap<String, Outside> = BTreeMap::new();
        let (stacks, page) = (stack_anchors(live), live.machine().page_size);
        let mut guard_end = None;
        for Usage { mapping, resident, anonymous, shared, swapped, is_locked, .. } in pages::usage(live)? {
            let is_guarded = guard_end == Some(mapping.start);
            guard_end = (!mapping.readable && mapping.inode == 0).then_some(mapping.end);
            let before = total;
            let first = self.owned.partition_point(|region| region.end <= mapping.start);
            for region in self.owned[first..].iter().take_while(|region| region.start < mapping.end) {
                let part = region.start.max(mapping.start)..region.end.min(mapping.end);
                for run in pagemap.present(part, !shared)? {
                    runs.push((run.clone(), total));
                    total += run.end - run.start;
                }
            }
            let bytes = resident.saturating_sub(total - before);
            self.bytes += resident;
            self.swapped_bytes += swapped;
            self.in_use_bytes += resident - bytes;
            self.is_heap_locked |= is_locked && resident > bytes;

            let name = mapping.path.to_string_lossy().into_owned();
            let mut outside =
                Outside { kind: Kind::Anonymous, name, start: mapping.start, end: mapping.end, bytes };
            if mapping.inode != 0 {
                let copied = anonymous.min(bytes);
                let bytes = bytes - copied;
                self.file_bytes += bytes;
                self.locked_file_bytes += if is_locked { bytes } else { 0 };
                self.anonymous_bytes += copied;
                self.outside.push(Outside { bytes: copied, ..outside.clone() });
                let file = files.entry(outside.name.clone()).or_insert(Outside {
                    kind: Kind::File,
                    bytes: 0,
                    ..outside
                });
                (file.end, file.bytes) = (mapping.end, file.bytes + bytes);
                continue;
            }
            // On older kernels a thread's stack merges with an anonymous mapping above it.
            let highest = stacks[..stacks.partition_point(|top| *top < mapping.end)].last();
            let top =
                highest.filter(|top| **top >= mapping.start).map(|top| (top + page).next_multiple_of(page));
            let may_be_ended = top.is_none() && is_guarded && bytes > 0 && swapped == 0;
            let has_ended = may_be_ended && Instant::now() < deadline && descriptor(live, &mapping).is_some();
            self.ended_stacks += usize::from(has_ended);
            if let Some(top) = top.or((outside.name == "[stack]" || has_ended).then_some(mapping.end)) {
                let end = top.min(mapping.end);
                let mut stack = Outside { kind: Kind::Stack, end, ..outside.clone() };
                if end < mapping.end {
                    let pages = pagemap.present(mapping.start..end, !shared)?;
                    stack.bytes = bytes.min(pages.iter().map(|run| run.end - run.start).sum());
                }
                (outside.start, outside.bytes) = (end, bytes - stack.bytes);
                self.stack_bytes += stack.bytes;
                self.outside.push(stack);
            }
            self.anonymous_bytes += outside.bytes;
            self.outside.push(outside);
        }
        self.outside.extend(files.into_values());
        self.outside.retain(|outside| outside.bytes > 0);
        self.outside.sort_by_key(|outside| std::cmp::Reverse(outside.bytes));
        Ok(Runs(runs))
    }
}

/// An address in the stack of each thread but the main one: glibc keeps a thread's record at the top.
fn stack_anchors(live: &LiveProcess) -> Vec<u64> {
    let others = live.threads().iter().filter(|thread| Some(thread.tid) != live.pid());
    let mut anchors: Vec<u64> =
        others.filter_map(|thread| thread.robust_list.or(thread.stack_pointer)).collect();
    anchors.sort_unstable();
    anchors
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
