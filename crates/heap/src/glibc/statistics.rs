//! The figures of one reading. Their JSON form is what `arenas --format json` writes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::memory::{LiveProcess, Memory, written};
use heaptrace_profile::Heaps;
use serde::Serialize;

use super::arena::{Arena, total};
use super::find::Allocator;
use super::other::Jemalloc;
use super::resident::Resident;
use super::snapshot::Snapshot;
use super::tcache::Tcaches;

/// How long the search for mmapped chunks may take. The process runs meanwhile.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
const LONGEST_READING: Duration = Duration::from_secs(60);
const SHORTEST_SEARCH: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub stop: bool,
    /// Where the user says that `mp_` is.
    pub params_offset: Option<u64>,
    /// Past this, walks and searches give what they have.
    pub deadline: Option<Instant>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Statistics {
    pub command: String,
    pub pid: Option<u32>,
    pub threads: usize,
    /// Every arena was read while no thread was changing it. If not, `doubts` says why.
    pub exact: bool,
    pub doubts: Vec<String>,
    pub total_bytes: u64,
    pub avail_bytes: u64,
    pub used_bytes: u64,
    pub mallinfo: Mallinfo,
    pub trim_threshold: u64,
    pub mmap_threshold: u64,
    pub top_pad: u64,
    /// The thresholds were set, so glibc no longer raises them by itself.
    pub fixed_thresholds: bool,
    pub arena_max: Option<u64>,
    /// What `malloc_trim(0)` would take off the main arena's top.
    pub releasable_top_bytes: u64,
    /// `None` where no thread has one.
    pub tcache: Option<Tcache>,
    pub arenas: Vec<ArenaFigures>,
    pub free_by_size: Vec<SizeClass>,
    /// A core does not record it.
    pub resident: Option<Resident>,
    /// The part of that which a runtime manages. Only a [`Watch`](super::Watch) measures it.
    #[serde(skip_serializing_if = "Heaps::is_empty")]
    pub runtime_heaps: Heaps,
    /// Only for a core: an estimate of the anonymous memory in use that is neither malloc's nor a stack.
    pub outside_malloc_bytes: Option<u64>,
    /// The length of each stop.
    pub pauses_ms: Vec<f64>,
    pub found: Found,
    /// If that is the allocator, glibc's own fields are zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jemalloc: Option<Jemalloc>,
    /// It has a jemalloc that could not be read, whose heap may be any of the anonymous memory outside malloc.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_unread_jemalloc: bool,
    pub notes: Vec<String>,
}

/// As `mallinfo2` would give them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Mallinfo {
    pub arena: u64,
    pub ordblks: u64,
    pub smblks: u64,
    pub hblks: u64,
    pub hblkhd: u64,
    /// glibc has this field but never sets it.
    pub usmblks: u64,
    pub fsmblks: u64,
    pub uordblks: u64,
    pub fordblks: u64,
    pub keepcost: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Tcache {
    pub threads: usize,
    pub chunks: u64,
    pub bytes: u64,
    /// Every list was whole.
    pub exact: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ArenaFigures {
    pub address: u64,
    pub exact: bool,
    /// Every list was read to its end.
    pub whole: bool,
    /// Threads that allocate from it. glibc counts them from 2.23.
    pub threads: Option<u64>,
    pub system_bytes: u64,
    pub peak_bytes: u64,
    pub used_bytes: u64,
    /// In its bins, its fast bins and its top.
    pub free_bytes: u64,
    /// Those in the bins, and the top.
    pub free_chunks: u64,
    pub fast_chunks: u64,
    pub fast_bytes: u64,
    pub top_bytes: u64,
    pub resident_bytes: Option<u64>,
    pub free_resident_bytes: Option<u64>,
}

/// The chunks in bins and fast bins that are larger than a quarter of `up_to`, and no larger than it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SizeClass {
    pub up_to: u64,
    pub chunks: u64,
    pub bytes: u64,
}

/// Where the allocator was found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Found {
    pub file: String,
    /// The releases of glibc that have the layout that was recognised.
    pub layout: &'static str,
    pub word_size: usize,
    pub main_arena: u64,
    pub mp: u64,
}

impl Statistics {
    pub fn of_core(memory: &dyn Memory, params_offset: Option<u64>) -> Result<Self> {
        let snapshot = Snapshot::of_core(memory, Allocator::find(memory, params_offset)?)?;
        let statistics = Self::new(memory, &snapshot);
        let outside = written::anonymous_bytes(memory).saturating_sub(statistics.total_bytes);
        Ok(Self { outside_malloc_bytes: Some(outside), ..statistics }.noting_jemalloc(memory))
    }

    /// Of glibc's malloc or of jemalloc, whichever holds more.
    pub fn of_process(live: &mut LiveProcess, options: Options) -> Result<Self> {
        let deadline = || options.deadline.unwrap_or(Instant::now() + LONGEST_READING);
        let Some(heap) = live.refresh().ok().and_then(|()| crate::jemalloc::read(live, deadline())) else {
            return Ok(Self::of_glibc(live, options)?.noting_jemalloc(live));
        };
        let jemallocs = Self::of_jemalloc(live, &heap, deadline())?;
        match Self::of_glibc(live, Options { stop: false, ..options }) {
            Ok(glibcs) if glibcs.total_bytes > jemallocs.total_bytes => Self::of_glibc(live, options),
            _ => Ok(jemallocs),
        }
    }

    /// For when no jemalloc was read. The search reads files, so it waits until there is memory to explain.
    fn noting_jemalloc(self, memory: &dyn Memory) -> Self {
        const NOTICEABLE: u64 = 1 << 20;
        let outside = self.outside_malloc_bytes.or(self.resident.as_ref().map(|it| it.anonymous_bytes));
        let has_unread_jemalloc =
            outside > Some(NOTICEABLE) && crate::jemalloc::settings_variable(memory).is_some();
        Self { has_unread_jemalloc, ..self }
    }

    fn of_glibc(live: &mut LiveProcess, options: Options) -> Result<Self> {
        let find = |live: &mut LiveProcess| {
            live.refresh().and_then(|()| Allocator::find(live, options.params_offset))
        };
        // The search reads a running process, whose heap may move under it.
        let allocator = find(live).or_else(|_| find(live))?;
        let snapshot = Snapshot::of_process(live, allocator, options.stop, options.deadline)?;
        let mut statistics = Self::new(live, &snapshot);
        let deadline = options
            .deadline
            .map_or(Instant::now() + LONGEST_SEARCH, |end| end.max(Instant::now() + SHORTEST_SEARCH));
        match live.refresh().and_then(|()| Resident::measure(live, &snapshot, deadline)) {
            Ok((resident, notes)) => {
                for (arena, (all, free)) in statistics.arenas.iter_mut().zip(&resident.arenas) {
                    (arena.resident_bytes, arena.free_resident_bytes) = (Some(*all), Some(*free));
                }
                let counted = |note| format!("{note} What is resident of that counts as outside malloc.");
                statistics.notes.extend(notes.iter().map(counted));
                statistics.resident = Some(resident);
            }
            Err(error) => statistics.notes.push(format!("Resident memory is not known: {error:#}.")),
        }
        Ok(statistics)
    }

    fn new(memory: &dyn Memory, snapshot: &Snapshot) -> Self {
        let Snapshot { allocator, params, tcaches, .. } = snapshot;
        let arenas: Vec<_> =
            snapshot.arenas.iter().map(|(arena, exact)| ArenaFigures::new(arena, *exact)).collect();
        let sum = |field: fn(&ArenaFigures) -> u64| arenas.iter().map(field).fold(0, u64::saturating_add);
        let mallinfo = Mallinfo {
            arena: sum(|arena| arena.system_bytes),
            ordblks: sum(|arena| arena.free_chunks),
            smblks: sum(|arena| arena.fast_chunks),
            hblks: params.mmapped_chunks,
            hblkhd: params.mmapped_bytes,
            usmblks: 0,
            fsmblks: sum(|arena| arena.fast_bytes),
            uordblks: sum(|arena| arena.used_bytes),
            fordblks: sum(|arena| arena.free_bytes),
            keepcost: arenas.first().map_or(0, |main| main.top_bytes),
        };
        let total_bytes = mallinfo.arena.saturating_add(mallinfo.hblkhd);
        let mut notes = allocator.notes.clone();
        if let Some(fault) = tcaches.as_ref().and_then(|caches| caches.fault.as_ref()) {
            notes.push(format!(
                "The tcache figures may be too low: a list was changing, or is corrupt: {fault}."
            ));
        }
        notes.extend(Tcaches::missing(tcaches.as_ref(), &allocator.layout, params));
        let releasable = snapshot.releasable_top();
        Self {
            command: memory.command(),
            pid: memory.pid(),
            threads: memory.threads().len(),
            exact: arenas.iter().all(|arena| arena.exact),
            doubts: snapshot.doubts(),
            total_bytes,
            avail_bytes: mallinfo.fordblks,
            used_bytes: total_bytes.saturating_sub(mallinfo.fordblks),
            mallinfo,
            trim_threshold: params.trim_threshold,
            mmap_threshold: params.mmap_threshold,
            top_pad: params.top_pad,
            fixed_thresholds: params.fixed_thresholds,
            arena_max: Some(params.arena_max).filter(|limit| *limit > 0),
            releasable_top_bytes: releasable.end - releasable.start,
            tcache: tcaches.as_ref().map(|caches| Tcache {
                threads: caches.blocks.len(),
                chunks: caches.chunks.len() as u64,
                bytes: total(&caches.chunks),
                exact: caches.fault.is_none() && !snapshot.ran,
            }),
            arenas,
            free_by_size: snapshot.size_classes(),
            resident: None,
            runtime_heaps: Heaps::new(),
            outside_malloc_bytes: None,
            pauses_ms: snapshot.pauses.iter().map(|pause| pause.as_micros() as f64 / 1000.0).collect(),
            found: Found {
                file: allocator.data.path.to_string_lossy().into_owned(),
                layout: allocator.releases(),
                word_size: allocator.layout.machine.word_size,
                main_arena: allocator.main_arena,
                mp: allocator.params_at,
            },
            jemalloc: None,
            has_unread_jemalloc: false,
            notes,
        }
    }
}

impl ArenaFigures {
    fn new(arena: &Arena, exact: bool) -> Self {
        let free_bytes = arena.free_bytes().min(arena.system_bytes);
        Self {
            address: arena.address,
            exact,
            whole: arena.fault.is_none(),
            threads: arena.threads,
            system_bytes: arena.system_bytes,
            peak_bytes: arena.peak_bytes,
            used_bytes: arena.system_bytes - free_bytes,
            free_bytes,
            free_chunks: (arena.free.len() - arena.fast_chunks) as u64 + 1,
            fast_chunks: arena.fast_chunks as u64,
            fast_bytes: total(&arena.free[..arena.fast_chunks]),
            top_bytes: arena.top.end - arena.top.start,
            ..Self::default()
        }
    }
}

impl Snapshot {
    /// glibc shrinks only the main arena's top on request, and only if `brk` gave it.
    pub(super) fn releasable_top(&self) -> Range<u64> {
        let layout = &self.allocator.layout;
        let Some((main, _)) = self.arenas.first().filter(|(main, _)| !main.heaps.is_empty()) else {
            return 0..0;
        };
        let spare = (main.top.end - main.top.start).saturating_sub(layout.min_chunk() + 1);
        main.top.end - (spare - spare % layout.machine.page_size)..main.top.end
    }

    fn size_classes(&self) -> Vec<SizeClass> {
        let mut classes: BTreeMap<u64, SizeClass> = BTreeMap::new();
        for chunk in self.arenas.iter().flat_map(|(arena, _)| &arena.free) {
            let up_to = 1 << chunk.size.max(64).next_power_of_two().ilog2().next_multiple_of(2);
            let class = classes.entry(up_to).or_insert(SizeClass { up_to, chunks: 0, bytes: 0 });
            class.chunks += 1;
            class.bytes = class.bytes.saturating_add(chunk.size);
        }
        classes.into_values().collect()
    }

    fn doubts(&self) -> Vec<String> {
        let unsettled = self.arenas.iter().filter(|(_, settled)| !settled).count();
        let mut doubts = Vec::new();
        if unsettled > 0 {
            let which = format!("{unsettled} of {} arenas", self.arenas.len());
            doubts.push(match (self.ran, self.pauses.len()) {
                (true, _) => {
                    "The process ran while it was read, so chunks may be missed or counted twice.".into()
                }
                (_, 0) => format!("A thread was changing {which}, so chunks may be missed."),
                (_, stops) => format!(
                    "A thread was changing {which} at each of {stops} stops, so chunks may be missed."
                ),
            });
        }
        let mut faults = self.arenas.iter().filter_map(|(arena, _)| arena.fault.as_ref());
        if let Some(fault) = faults.next() {
            let more = match faults.count() {
                0 => String::new(),
                count => format!(" The same goes for {count} more arenas."),
            };
            doubts.push(format!(
                "The free figures are too low, as a list was changing or is corrupt: {fault}.{more}"
            ));
        }
        doubts
    }
}
