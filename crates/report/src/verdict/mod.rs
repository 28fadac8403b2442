//! Words a diagnosis: what the memory is, which code made it, and what to do next.

mod causes;
mod collected;
mod lists;
mod screen;
mod service;
mod steps;
mod summary;
mod variables;
mod whole;

use std::collections::BTreeMap;
use std::time::Duration;

use heaptrace_profile::diagnosis::NOTICEABLE;
use heaptrace_profile::holders::Holdings;
use heaptrace_profile::reading::{Backing, Known, Reading, Readings};
use heaptrace_profile::service::Service;
use heaptrace_profile::{Access, Heap, Kind, MemoryChange, Profile};

pub(crate) use self::lists::{lists, omissions};
pub(crate) use self::screen::{cause, headline, lines, shown_cgroup};
pub use self::service::add_restarts;
use crate::kinds::Named;

/// All that is known of some processes.
pub struct Evidence<'a> {
    /// The first process that was named.
    pub pid: u32,
    pub first: &'a Readings,
    pub end: &'a Readings,
    pub memory: &'a MemoryChange,
    pub elapsed: Duration,
    pub access: &'a Access,
    pub pages: Option<&'a Profile>,
    pub blocks: Option<&'a Profile>,
    /// Those were traced with `--fast`.
    pub is_patched: bool,
    /// The sites of Go's own samples. Their `change` is over the watch.
    pub samples: Option<&'a Profile>,
    pub holdings: Option<&'a Holdings>,
    /// Their growth is since an earlier report, and not over the watch.
    pub has_base: bool,
    /// What they hold besides resident memory.
    pub service: Option<&'a Service>,
    /// The arguments of `why` that choose them.
    pub target: &'a str,
}

impl Evidence<'_> {
    /// What a process had at first, if the question on this kind is what grew and not what is large.
    fn before(&self, kind: Kind, pid: u32) -> Option<&Reading> {
        self.first.get(&pid).filter(|_| self.memory.growth_of(kind) >= NOTICEABLE)
    }

    /// The process that has most of a kind, or has gained most.
    fn largest(&self, kind: Kind) -> (u32, Option<&Reading>) {
        let size = |(pid, reading): &(&u32, &Reading)| {
            reading.bytes_of(kind).saturating_sub(self.before(kind, **pid).map_or(0, |it| it.bytes_of(kind)))
        };
        self.end.iter().max_by_key(size).map_or((self.pid, None), |(pid, reading)| (*pid, Some(reading)))
    }

    /// The named parts of a kind in that process, each with its growth or else its size.
    fn parts<T: Ord>(&self, kind: Kind, of: impl Fn(&Reading) -> Vec<(T, u64)>) -> BTreeMap<T, i64> {
        let ((pid, reading), mut sizes) = (self.largest(kind), BTreeMap::new());
        for (reading, sign) in [(reading, 1), (self.before(kind, pid), -1)] {
            for (part, size) in reading.into_iter().flat_map(&of) {
                *sizes.entry(part).or_default() += sign * size as i64;
            }
        }
        sizes
    }

    /// The runtime's heap that grew most, or else the largest.
    fn heap(&self) -> Option<Heap> {
        let heaps = self.parts(Kind::RuntimeHeap, |it| it.runtime_heaps().collect());
        heaps.into_iter().max_by_key(|(_, size)| *size).map(|(heap, _)| heap)
    }

    /// The bytes of files that are locked, and of those others that have no copy on a disk.
    fn kept_files(&self) -> Option<[u64; 2]> {
        let split = &self.largest(Kind::Files).1.filter(|it| it.known > Known::Counters)?.split;
        let [locked, _] = split.sum(|it| it.kind == Kind::Files && it.is_locked);
        let [unbacked, _] =
            split.sum(|it| it.kind == Kind::Files && (it.is_in_tmpfs || it.backing != Backing::File));
        Some([locked, unbacked])
    }

    /// It goes after "is".
    pub(crate) fn meaning(&self, kind: Kind) -> String {
        let Some(reading) = self.largest(kind).1 else { return kind.meaning().into() };
        match (kind, reading.allocator) {
            (Kind::InUse, Some(allocator)) if reading.known < Known::Malloc => {
                format!("the heap of {allocator}, in use or free, or direct mappings")
            }
            (Kind::InUse, None) if reading.known < Known::Malloc => {
                "anonymous memory: a heap, in use or free, or direct mappings".into()
            }
            (Kind::InUse, _) if reading.known < Known::FreeMemory => "malloc's heap, in use or free".into(),
            (Kind::Mapped, _) if has_unread_jemalloc(reading) => {
                "direct mappings or the heap of a jemalloc that heaptrace cannot read, in use or free".into()
            }
            (Kind::RuntimeHeap, _) => self.heap().map_or(kind.meaning(), Named::meaning).into(),
            (Kind::Shared | Kind::Files, _) => {
                let is_most = |[locked, _]: [u64; 2]| locked > self.memory.of(kind)[1] / 2;
                let is_locked = kind == Kind::Files && self.kept_files().is_some_and(is_most);
                let files = self.parts(kind, |reading| {
                    let areas = reading.split.areas.iter().filter(|area| area.kind == kind);
                    areas.map(|area| (area.name.clone(), area.bytes)).collect()
                });
                let all: i64 = files.values().sum();
                let main = files.into_iter().find(|(_, size)| 2 * size > all && all > 0);
                let locked = if is_locked { " that are locked in memory" } else { "" };
                format!(
                    "{}{locked}{}",
                    kind.meaning(),
                    main.map(|(name, _)| format!(" ({name})")).unwrap_or_default()
                )
            }
            _ => kind.meaning().into(),
        }
    }
}

fn has_unread_jemalloc(reading: &Reading) -> bool {
    reading.statistics.as_ref().is_some_and(|it| it.has_unread_jemalloc)
}
