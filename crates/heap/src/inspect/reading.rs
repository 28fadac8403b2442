//! One process at one moment, in as much detail as there was time and permission for.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use heaptrace_os::memory::{LiveProcess, pages};
use heaptrace_os::target::process::{self, live_directory};
use heaptrace_profile::units::parse_size;
use heaptrace_profile::{Heap, Heaps, Kind, Kinds, Resident};

use super::mappings::Mappings;
use crate::glibc::{self, Options, Statistics};

/// What anyone may read of any process, at next to no cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    pub swapped: u64,
}

impl Counters {
    pub fn read(pid: u32) -> Option<Self> {
        let status = std::fs::read(live_directory(pid)?.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| parse_size(status.lines().find_map(|line| line.strip_prefix(name))?).ok();
        let (anonymous, files, shared) = (field("RssAnon:")?, field("RssFile:")?, field("RssShmem:")?);
        let shared = if shared == 0 { 0 } else { shared.saturating_sub(pages::agent_bytes(pid)?) };
        Some(Self { anonymous, files, shared, swapped: field("VmSwap:")? }).filter(|it| it.bytes() > 0)
    }

    pub fn bytes(&self) -> u64 {
        self.anonymous + self.files + self.shared
    }
}

/// What is open holds memory in the kernel, which is no part of the process's own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Descriptors {
    pub sockets: u64,
    pub others: u64,
}

impl Descriptors {
    pub(super) fn count(pid: u32) -> Option<Self> {
        let mut counted = Self::default();
        for entry in std::fs::read_dir(live_directory(pid)?.join("fd")).ok()? {
            match entry.ok()?.path().read_link() {
                Ok(to) if to.as_os_str().as_encoded_bytes().starts_with(b"socket:") => counted.sockets += 1,
                Ok(_) => counted.others += 1,
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(_) => return None,
            }
        }
        Some(counted)
    }
}

#[derive(Clone, Default)]
pub struct Reading {
    pub counters: Counters,
    pub faults: u64,
    /// The process that it is a fork of, if it has run no program since.
    pub forked_from: Option<u32>,
    pub mappings: Option<Arc<Mappings>>,
    /// Its `resident` is known. With no arenas and no jemalloc, only the stacks are.
    pub statistics: Option<Arc<Statistics>>,
    pub has_allocator: bool,
    /// One is linked in, and its layout is not known.
    pub has_unread_jemalloc: bool,
    /// `None` if they may not be listed, or there was no time.
    pub descriptors: Option<Descriptors>,
    pub threads: u64,
    /// `None` if they were not asked for, and an error if they came too late.
    pub heaps: Option<Result<Heaps, ()>>,
    /// What it grew by after it was last read in full.
    pub later: Kinds,
}

impl Reading {
    /// A process that has yet to start.
    pub fn nothing() -> Self {
        let statistics =
            Statistics { resident: Some(Default::default()), exact: true, ..Statistics::default() };
        Self {
            mappings: Some(Arc::default()),
            statistics: Some(statistics.into()),
            has_allocator: true,
            heaps: Some(Ok(Heaps::new())),
            ..Self::default()
        }
    }

    pub(super) fn of_kernel(pid: u32) -> Option<Self> {
        let (counters, stat) = (Counters::read(pid)?, process::stat(pid)?);
        let forked_from = process::is_unchanged_fork(pid).then_some(stat.ppid as u32);
        Some(Self {
            counters,
            faults: stat.minflt + stat.majflt,
            forked_from,
            threads: stat.num_threads as u64,
            ..Self::default()
        })
    }

    pub(super) fn add_mappings(&mut self, pid: u32) {
        self.mappings = live_directory(pid).and_then(|directory| Mappings::read(&directory)).map(Arc::new);
    }

    /// A list that changes while it is read gets another try, if there is time.
    pub(super) fn add_allocator(&mut self, pid: u32, deadline: Instant) {
        const TRIES: usize = 3;
        let Ok(mut live) = LiveProcess::open(pid) else { return };
        let options = Options { stop: false, params_offset: None, deadline: Some(deadline) };
        let is_replaced = self.mappings.as_ref().is_some_and(|mappings| mappings.allocator.is_some());
        // What was not located would pass for memory outside malloc.
        let is_usable = |it: &Statistics| {
            let is_located =
                it.resident.as_ref().is_some_and(|split| split.unlocated_bytes <= split.bytes / 100);
            is_located && !it.has_unread_jemalloc && (it.jemalloc.is_some() || !is_replaced)
        };
        for _ in 0..TRIES {
            let Ok(statistics) = Statistics::of_process(&mut live, options) else { break };
            self.has_unread_jemalloc = statistics.has_unread_jemalloc;
            if is_usable(&statistics) {
                (self.statistics, self.has_allocator) = (Some(statistics.into()), true);
            }
            if self.knows_free() || is_replaced || self.has_unread_jemalloc || Instant::now() >= deadline {
                break;
            }
        }
        if !self.has_allocator {
            let statistics = |split| Statistics {
                resident: Some(split),
                threads: process::threads(pid).len(),
                ..Statistics::default()
            };
            self.statistics = glibc::Resident::without_malloc(&live, deadline).map(statistics).map(Arc::new);
        }
    }

    fn split(&self) -> Option<&glibc::Resident> {
        self.statistics.as_ref()?.resident.as_ref()
    }

    pub fn knows_free(&self) -> bool {
        self.has_allocator
            && self.statistics.as_ref().is_some_and(|it| it.arenas.iter().all(|arena| arena.whole))
    }

    /// In the form of a profile's `resident`.
    pub fn resident(&self) -> Resident {
        // glibc's malloc is there but idle, so the program has another.
        let is_idle =
            |it: &Statistics, split: &glibc::Resident| it.total_bytes == 0 && split.anonymous_bytes > 1 << 20;
        match self
            .statistics
            .as_ref()
            .zip(self.split())
            .filter(|(it, split)| self.has_allocator && !is_idle(it, split))
        {
            Some((statistics, split)) => Resident {
                bytes: split.bytes,
                file_bytes: split.file_bytes,
                outside_malloc_bytes: Some(split.outside_bytes()),
                in_use_bytes: self.knows_free().then_some(split.in_use_bytes),
                held_free_bytes: self.knows_free().then_some(split.held_free_bytes),
                approximate: !statistics.exact,
            },
            None => Resident {
                bytes: self.counters.bytes(),
                file_bytes: self.counters.files + self.counters.shared,
                ..Resident::default()
            },
        }
    }

    /// It keeps only the detail that `other` has too, so that the two can be compared.
    pub(super) fn like(&self, other: &Self) -> Self {
        Self {
            mappings: self.mappings.clone().filter(|_| other.mappings.is_some()),
            statistics: self.statistics.clone().filter(|_| other.statistics.is_some()),
            has_allocator: self.has_allocator && other.has_allocator,
            heaps: self.heaps.clone().filter(|_| matches!(other.heaps, Some(Ok(_)))),
            ..self.clone()
        }
    }

    /// All of its resident bytes. Without `tells_free`, what is held free counts as in use.
    pub(super) fn kinds(&self, tells_free: bool) -> Kinds {
        use Kind::*;
        let Counters { anonymous, files, shared, .. } = self.counters;
        let Some(mappings) = &self.mappings else {
            return [(InUse, anonymous), (Files, files), (Shared, shared)].into();
        };
        let mut kinds = Kinds::from([(Files, mappings.files.bytes), (Shared, mappings.shared.bytes)]);
        let rest = if self.has_allocator { Mapped } else { InUse };
        match self.split() {
            Some(split) => {
                kinds.extend([(InUse, split.in_use_bytes), (Stacks, split.stack_bytes)]);
                *kinds.entry(rest).or_default() += split.anonymous_bytes;
                *kinds.entry(if tells_free && self.has_allocator { HeldFree } else { InUse }).or_default() +=
                    split.held_free_bytes;
            }
            None => kinds.extend([
                (InUse, mappings.anonymous.bytes.saturating_sub(mappings.main_stack)),
                (Stacks, mappings.main_stack),
            ]),
        }
        let mut carve = |kind: Kind, mut bytes: u64, sources: &[Kind]| {
            for source in sources {
                let taken = bytes.min(*kinds.entry(*source).or_default());
                *kinds.entry(*source).or_default() -= taken;
                *kinds.entry(kind).or_default() += taken;
                bytes -= taken;
            }
        };
        carve(Files, mappings.program_data, &[rest]);
        carve(CopyOnWrite, mappings.copied, &[rest]);
        let muzzy = self
            .statistics
            .as_ref()
            .and_then(|it| it.jemalloc.as_ref())
            .map_or(0, |it| it.free_resident_bytes[2]);
        carve(Reclaimable, mappings.reclaimable.min(muzzy), &[HeldFree, InUse]);
        carve(Reclaimable, mappings.reclaimable.saturating_sub(muzzy), &[rest, HeldFree, InUse]);
        let heaps: u64 = self.heaps.iter().flatten().flat_map(Heaps::values).sum();
        // It was measured apart from the heaps, so the two figures for it differ while it grows.
        let java = self.heaps.iter().flatten().find_map(|it| it.get(&Heap::Java).copied());
        carve(RuntimeHeap, mappings.heap_file, &[Shared]);
        carve(RuntimeHeap, heaps - java.filter(|_| mappings.heap_file > 0).unwrap_or(0), &[rest, Shared]);
        self.later.iter().for_each(|(kind, bytes)| *kinds.entry(*kind).or_default() += bytes);
        kinds
    }

    pub fn bytes_of(&self, kind: Kind) -> u64 {
        self.kinds(self.knows_free()).get(&kind).copied().unwrap_or(0)
    }

    /// One that it has in place of glibc's.
    pub fn allocator(&self) -> Option<&'static str> {
        self.mappings.as_ref()?.allocator.or(self.has_unread_jemalloc.then_some("jemalloc"))
    }

    fn is_mallocs(&self, range: &Range<u64>) -> bool {
        let owned = self.split().map_or(&[][..], |split| &split.owned);
        owned.get(owned.partition_point(|it| it.end <= range.start)).is_some_and(|it| it.start < range.end)
    }

    /// The part of an anonymous kind's bytes that falls to this process.
    pub(super) fn weight(&self, kind: Kind) -> f64 {
        let is_mallocs = matches!(kind, Kind::InUse | Kind::HeldFree);
        let entries = self.mappings.iter().flat_map(|mappings| &mappings.entries);
        let alike =
            entries.filter(|entry| !self.has_allocator || self.is_mallocs(&entry.range) == is_mallocs);
        match alike
            .fold((0, 0), |(bytes, share), it| (bytes + it.anonymous.bytes, share + it.anonymous.share))
        {
            (0, _) => 1.0,
            (bytes, share) => share as f64 / bytes as f64,
        }
    }

    /// All of malloc's memory counts as in use, and a runtime's as mapped.
    pub(super) fn kind_at(&self, address: u64) -> Option<Kind> {
        let entry = self.mappings.as_ref()?.at(address)?;
        let is_stack =
            |it: &glibc::Outside| it.kind == glibc::Kind::Stack && (it.start..it.end).contains(&address);
        entry.kind.or_else(|| match self.split()?.outside.iter().any(is_stack) {
            true => Some(Kind::Stacks),
            false if self.is_mallocs(&(address..address + 1)) => Some(Kind::InUse),
            false => self.has_allocator.then_some(Kind::Mapped),
        })
    }

    /// For a process that has ended: adds what `last` shows it to have grown by since this reading. Anonymous
    /// memory is taken to have gone on as it did since `first`.
    pub fn extend_to(&mut self, last: Counters, first: &Self) {
        let (before, now) = (first.like(self).kinds(true), self.like(first).kinds(true));
        let grown = |kind: &Kind| now.get(kind).unwrap_or(&0).saturating_sub(*before.get(kind).unwrap_or(&0));
        let anonymous =
            [Kind::HeldFree, Kind::RuntimeHeap, Kind::Mapped, Kind::Reclaimable, Kind::Stacks, Kind::InUse];
        let kind = anonymous.into_iter().max_by_key(grown).unwrap_or(Kind::InUse);
        let old = std::mem::replace(&mut self.counters, last);
        let parts = [
            (kind, last.anonymous, old.anonymous),
            (Kind::Files, last.files, old.files),
            (Kind::Shared, last.shared, old.shared),
        ];
        self.later = parts.map(|(kind, last, old)| (kind, last.saturating_sub(old))).into();
    }

    /// The resident bytes of each file or segment of one kind.
    pub fn by_name(&self, kind: Kind) -> impl Iterator<Item = (&std::path::Path, u64)> {
        let entries = self.mappings.iter().flat_map(|mappings| &mappings.entries);
        entries.filter(move |entry| entry.kind == Some(kind)).map(|entry| (&*entry.path, entry.resident))
    }
}
