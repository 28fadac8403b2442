//! The figures of glibc's malloc at one reading.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::memory::{LiveProcess, Memory, written};
use heaptrace_profile::arenas::{ArenaFigures, Found, Mallinfo, SizeClass, Statistics, Tcache};

use super::arena::{Arena, total};
use super::find::Allocator;
use super::snapshot::Snapshot;
use super::tcache::Tcaches;

/// How long the search for mmapped chunks may take. The process runs meanwhile.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
const SHORTEST_SEARCH: Duration = Duration::from_millis(50);
const TIME_FOR_STACKS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub stop: bool,
    /// Where the user says that `mp_` is.
    pub params_offset: Option<u64>,
    /// Past this, walks and searches give what they have.
    pub deadline: Option<Instant>,
}

pub fn of_core(memory: &dyn Memory, params_offset: Option<u64>) -> Result<Statistics> {
    let statistics = statistics(memory, &Snapshot::of_core(memory, Allocator::find(memory, params_offset)?)?);
    let outside = written::anonymous_bytes(memory).saturating_sub(statistics.total_bytes);
    Ok(Statistics { outside_malloc_bytes: Some(outside), ..statistics })
}

pub fn of_process(live: &mut LiveProcess, options: Options) -> Result<Statistics> {
    let find =
        |live: &mut LiveProcess| live.refresh().and_then(|()| Allocator::find(live, options.params_offset));
    // The search reads a running process, whose heap may move under it.
    let allocator = find(live).or_else(|_| find(live))?;
    let snapshot = Snapshot::of_process(live, allocator, options.stop, options.deadline)?;
    let mut statistics = statistics(live, &snapshot);
    let deadline = options
        .deadline
        .map_or(Instant::now() + LONGEST_SEARCH, |end| end.max(Instant::now() + SHORTEST_SEARCH));
    // The search for blocks says so if it is cut short. Stacks that were passed over would count as other memory.
    let deadlines =
        [deadline, if options.deadline.is_some() { deadline } else { deadline + TIME_FOR_STACKS }];
    if let Err(error) = live.refresh().and_then(|()| snapshot.add_resident(live, deadlines, &mut statistics))
    {
        statistics.notes.push(format!("Resident memory is not known: {error:#}."));
    }
    Ok(statistics)
}

fn statistics(memory: &dyn Memory, snapshot: &Snapshot) -> Statistics {
    let Snapshot { allocator, params, tcaches, .. } = snapshot;
    let arenas: Vec<_> = snapshot.arenas.iter().map(|(arena, exact)| figures(arena, *exact)).collect();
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
        notes
            .push(format!("The tcache figures may be too low: a list was changing, or is corrupt: {fault}."));
    }
    notes.extend(Tcaches::missing(tcaches.as_ref(), &allocator.layout, params));
    let releasable = snapshot.releasable_top();
    Statistics {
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
        pauses_ms: snapshot.pauses.iter().map(|pause| pause.as_micros() as f64 / 1000.0).collect(),
        found: Found {
            file: allocator.data.path.to_string_lossy().into_owned(),
            layout: allocator.releases(),
            word_size: allocator.layout.machine.word_size,
            main_arena: allocator.main_arena,
            mp: allocator.params_at,
        },
        notes,
        ..Statistics::default()
    }
}

fn figures(arena: &Arena, exact: bool) -> ArenaFigures {
    let free_bytes = arena.free_bytes().min(arena.system_bytes);
    ArenaFigures {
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
        ..ArenaFigures::default()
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
