//! One process at one moment, in as much detail as there was time and permission for.

mod family;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::family::between;
use crate::arenas::Statistics;
pub use crate::split::{Area, Backing, Split};
use crate::{Heap, Heaps, Kind, Kinds, Resident, carve};

/// By pid.
pub type Readings = BTreeMap<u32, Reading>;

/// What anyone may read of any process, at next to no cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    pub swapped: u64,
}

impl Counters {
    pub fn bytes(&self) -> u64 {
        self.anonymous + self.files + self.shared
    }

    pub fn kinds(&self) -> Kinds {
        [(Kind::InUse, self.anonymous), (Kind::Files, self.files), (Kind::Shared, self.shared)].into()
    }
}

/// What is open holds memory in the kernel, which is no part of the process's own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Descriptors {
    pub sockets: u64,
    pub others: u64,
}

/// What a reading tells apart; each also tells those before it. Other anonymous memory counts as in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    #[default]
    Counters,
    Mappings,
    ThreadStacks,
    Malloc,
    FreeMemory,
}

#[derive(Clone, Default)]
pub struct Reading {
    pub counters: Counters,
    /// A page for each of its faults.
    pub faulted_bytes: u64,
    pub threads: u64,
    /// The process that it is a fork of, if it has run no program since.
    pub forked_from: Option<u32>,
    pub known: Known,
    pub split: Arc<Split>,
    pub statistics: Option<Arc<Statistics>>,
    /// One that it has in place of glibc's.
    pub allocator: Option<&'static str>,
    /// `None` if they may not be listed, or there was no time.
    pub descriptors: Option<Descriptors>,
    /// The pages of each piece of shared memory that it maps or has open, whether they are mapped here or not.
    pub segments: BTreeMap<(u64, u64), u64>,
    /// `None` if they were not asked for, and an error if they came too late.
    pub heaps: Option<Result<Heaps, ()>>,
    /// What it grew by after it was last read in full.
    pub later: Kinds,
}

impl Reading {
    /// A process that has yet to start.
    pub fn nothing() -> Self {
        Self { known: Known::FreeMemory, heaps: Some(Ok(Heaps::new())), ..Self::default() }
    }

    /// With no more than the allocator's statistics have.
    pub fn of_allocator(statistics: &Arc<Statistics>) -> Self {
        let split = statistics.resident.clone().unwrap_or_default();
        Self {
            counters: Counters { swapped: split.swapped_bytes, ..Counters::default() },
            threads: statistics.threads as u64,
            split,
            statistics: Some(statistics.clone()),
            allocator: statistics.has_unread_jemalloc.then_some("jemalloc"),
            heaps: Some(Ok(statistics.runtime_heaps.clone())),
            ..Self::nothing()
        }
    }

    /// In the form of a profile's `resident`.
    pub fn resident(&self) -> Resident {
        let (split, statistics) = (&self.split, self.statistics.as_ref());
        // glibc's malloc is there but idle, so the program has another.
        let is_idle = statistics.is_some_and(|it| it.total_bytes == 0) && split.anonymous_bytes > 1 << 20;
        if self.known < Known::Malloc || is_idle {
            let file_bytes = self.counters.files + self.counters.shared;
            return Resident { bytes: self.counters.bytes(), file_bytes, ..Resident::default() };
        }
        let knows_free = self.known == Known::FreeMemory;
        Resident {
            bytes: split.bytes,
            file_bytes: split.file_bytes,
            outside_malloc_bytes: Some(split.outside_bytes()),
            in_use_bytes: knows_free.then_some(split.in_use_bytes),
            held_free_bytes: knows_free.then_some(split.held_free_bytes),
            approximate: statistics.is_some_and(|it| !it.exact),
        }
    }

    /// It keeps only the detail that `other` has too, so that the two can be compared.
    fn like(&self, other: &Self) -> Self {
        Self {
            known: self.known.min(other.known),
            split: if other.known == Known::Counters { Arc::default() } else { self.split.clone() },
            heaps: self.heaps.clone().filter(|_| matches!(other.heaps, Some(Ok(_)))),
            ..self.clone()
        }
    }

    /// All of its resident bytes.
    pub fn kinds(&self) -> Kinds {
        use Kind::*;
        if self.known == Known::Counters {
            return self.counters.kinds();
        }
        let rest = if self.known >= Known::Malloc { Mapped } else { InUse };
        let mut kinds = Kinds::new();
        for area in &self.split.areas {
            let is_unknown_stack = self.known < Known::ThreadStacks && area.name != "[stack]";
            let is_rest = area.kind == Mapped || (area.kind == Stacks && is_unknown_stack);
            *kinds.entry(if is_rest { rest } else { area.kind }).or_default() += area.bytes;
        }
        let has_heap_file = kinds.contains_key(&RuntimeHeap);
        if self.known == Known::FreeMemory {
            carve(&mut kinds, HeldFree, self.split.held_free_bytes, &[InUse]);
        }
        let jemalloc = self.statistics.as_ref().and_then(|it| it.jemalloc.as_ref());
        let muzzy = jemalloc.map_or(0, |it| it.free_resident_bytes[2]).min(self.split.reclaimable_bytes);
        carve(&mut kinds, Reclaimable, muzzy, &[HeldFree, InUse]);
        carve(&mut kinds, Reclaimable, self.split.reclaimable_bytes - muzzy, &[rest, HeldFree, InUse]);
        // A heap's file was measured apart from the heaps, so the two figures for it differ while it grows.
        let heaps = self.runtime_heaps().filter(|(heap, _)| !has_heap_file || *heap != Heap::Java);
        carve(&mut kinds, RuntimeHeap, heaps.map(|(_, bytes)| bytes).sum(), &[rest, Shared]);
        self.later.iter().for_each(|(kind, bytes)| *kinds.entry(*kind).or_default() += bytes);
        kinds
    }

    pub fn bytes_of(&self, kind: Kind) -> u64 {
        self.kinds().get(&kind).copied().unwrap_or(0)
    }

    pub fn runtime_heaps(&self) -> impl Iterator<Item = (Heap, u64)> {
        self.heaps.iter().flatten().flatten().map(|(heap, bytes)| (*heap, *bytes))
    }

    /// Of what a process can pile up while its resident memory stands still. `None` if it is not known.
    pub fn count(&self, kind: Kind) -> Option<u64> {
        match kind {
            Kind::Processes => Some(1),
            Kind::Sockets => Some(self.descriptors?.sockets),
            Kind::Kernel => Some(self.descriptors?.others),
            Kind::Stacks => Some(self.threads),
            Kind::Swap => Some(self.counters.swapped),
            _ => None,
        }
    }

    /// All of malloc's memory counts as in use, and a runtime's as mapped.
    pub fn kind_at(&self, address: u64) -> Option<Kind> {
        self.split.kind_at(address).filter(|kind| *kind != Kind::Mapped || self.known >= Known::Malloc)
    }

    /// For a process that has ended: adds what `last` shows it to have grown by since this reading. Anonymous
    /// memory is taken to have gone on as it did since `first`.
    pub fn extend_to(&mut self, last: Counters, first: &Self) {
        use Kind::*;
        let (before, now) = (first.like(self), self.like(first));
        let grown = |kind: &Kind| now.bytes_of(*kind).saturating_sub(before.bytes_of(*kind));
        let anonymous = [HeldFree, RuntimeHeap, Mapped, Reclaimable, Stacks, InUse];
        let kind = anonymous.into_iter().max_by_key(grown).unwrap_or(InUse);
        let old = std::mem::replace(&mut self.counters, last);
        let parts = [
            (kind, last.anonymous, old.anonymous),
            (Files, last.files, old.files),
            (Shared, last.shared, old.shared),
        ];
        self.later = parts.map(|(kind, last, old)| (kind, last.saturating_sub(old))).into();
    }
}
