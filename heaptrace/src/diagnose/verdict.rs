//! From the readings and the traces to the answer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use heaptrace_heap::inspect::{Reading, Readings};
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Access, Heap, Kind, MemoryChange, MemoryPoint, Profile, Site, Verdict};
use heaptrace_report::summary::{processes, share};

use super::causes::{self, Found};
use super::counts::Count;

/// Less growth than this may be the probes' own pages, or noise.
pub(super) const NOTICEABLE: u64 = 512 << 10;

pub struct Evidence<'a> {
    /// The first process that was named.
    pub pid: u32,
    pub first: &'a Readings,
    pub end: &'a Readings,
    pub memory: &'a MemoryChange,
    /// The memory at each full reading, from the first to the last.
    pub readings: &'a [MemoryPoint],
    pub elapsed: Duration,
    pub access: &'a Access,
    pub pages: Option<&'a Profile>,
    pub blocks: Option<&'a Profile>,
}

impl Evidence<'_> {
    /// Also says whether the allocator's trace is the one that shows the answer.
    pub fn verdict(&self) -> (Verdict, bool) {
        let (mut verdict, is_of_blocks) = self.by_growth();
        let mut seen = BTreeSet::new();
        verdict.next_steps.retain(|step| seen.insert(step.clone()));
        (verdict, is_of_blocks)
    }

    fn by_growth(&self) -> (Verdict, bool) {
        let (least, growth) = (self.least(), self.memory.growth());
        let mut grown: Vec<(Kind, u64)> =
            self.memory.end.keys().map(|kind| (*kind, self.memory.growth_of(*kind))).collect();
        // Memory that only went from one kind to another matters if the program now uses it.
        grown.retain(|(kind, bytes)| {
            (*bytes > 0 && growth >= least) || (*bytes >= least && *kind == Kind::InUse)
        });
        grown.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let Some(&(kind, most)) = grown.first() else {
            let verdict = self.quiet();
            let is_of_blocks = verdict.causes.first().is_some_and(|cause| !cause.first_touch);
            return (verdict, is_of_blocks);
        };
        grown.retain(|(_, bytes)| *bytes >= (most / 8).max(least).min(most));
        grown.truncate(3);

        let (mut sentences, mut next_steps, mut causes) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, &(kind, amount)) in grown.iter().enumerate() {
            let mut found = self.causes(kind, amount);
            found.retain(|it| it.cause.bytes >= amount / 20);
            found.truncate(if rank == 0 { 3 } else { 1 });
            let lead = match rank {
                0 if amount > growth + growth / 10 => format!("{} more is", bytes(amount)),
                0 => format!("{} of the growth is", share(amount, growth)),
                _ => format!("Another {} is", bytes(amount)),
            };
            sentences.push(format!(
                "{lead} {}{}.",
                self.meaning(kind),
                found.first().map(|it| by(it, amount)).unwrap_or_default()
            ));
            if kind == Kind::InUse && found.first().is_some_and(|it| it.cause.first_touch) {
                sentences.push("Other code may be what keeps it; --fast tells.".into());
            }
            let new = self.memory.new_shared_bytes.filter(|new| kind == Kind::Shared && *new < amount / 2);
            sentences.extend(new.map(|new| {
                format!(
                    "Only {} of that is new: the rest was in memory already, and is now mapped here.",
                    bytes(new)
                )
            }));
            next_steps.extend(self.steps(kind, found.first()));
            causes.extend(found.into_iter().map(|it| it.cause));
        }
        let is_touched = |it: &Profile| {
            it.totals
                .checked
                .resident_bytes
                .is_none_or(|resident| resident >= it.totals.live_bytes.unwrap_or(0) / 4 * 3)
        };
        let is_of_blocks = !causes.is_empty()
            && causes.iter().all(|cause| !cause.first_touch)
            && self.blocks.is_some_and(is_touched);
        let others: Vec<Count> = self
            .grown_counts()
            .into_iter()
            .filter(|it| !grown.iter().any(|(kind, _)| *kind == it.kind))
            .collect();
        let changes: Vec<String> = others.iter().map(Count::change).collect();
        sentences
            .extend((!others.is_empty()).then(|| format!("Meanwhile its {}.", changes.join(", and its "))));
        next_steps.extend(others.iter().map(|it| self.step_for(it)));
        let bytes_per_second = if growth >= least { self.per_second(growth) } else { 0.0 };
        let summary = sentences.join(" ");
        (Verdict { summary, next_steps, bytes_per_second, causes, ..self.plain(kind) }, is_of_blocks)
    }

    /// With what every verdict has.
    pub(super) fn plain(&self, kind: Kind) -> Verdict {
        Verdict {
            pid: self.pid,
            kind,
            summary: String::new(),
            next_steps: Vec::new(),
            bytes_per_second: 0.0,
            sure_from_bytes_per_second: self.per_second(self.least()),
            counts: self.counts().iter().map(|it| (it.key.into(), [it.start, it.end])).collect(),
            causes: Vec::new(),
        }
    }

    /// The growth that is an answer by its size alone.
    pub(super) fn least(&self) -> u64 {
        NOTICEABLE.max(self.memory.total()[1] / 2000)
    }

    pub(super) fn per_second(&self, amount: u64) -> f64 {
        amount as f64 / self.elapsed.as_secs_f64()
    }

    pub(super) fn causes(&self, kind: Kind, amount: u64) -> Vec<Found> {
        let counts = |site: &Site| self.end.contains_key(&site.pid);
        // With `--fast`, the blocks include Python's small objects.
        let is_pools = kind == Kind::RuntimeHeap && self.heap().is_some_and(|(_, heap)| heap == Heap::Python);
        if let Some(blocks) = self.blocks.filter(|it| {
            (kind == Kind::InUse || (is_pools && it.capture.sampling.is_some())) && it.lost.events == 0
        }) {
            let (found, all) = causes::of(blocks, kind, counts);
            let overhead = blocks.totals.live_count.unwrap_or(0) * 16;
            if all + overhead >= amount / 2
                && !blocks.notes.iter().any(|note| heaptrace_profile::caveat::Severity::is_wrong(note))
            {
                return found;
            }
        }
        // A page of malloc's may be in use or free, and goes to the kind that grew more.
        let most = |kinds: &[Kind]| kinds.iter().copied().max_by_key(|kind| self.memory.growth_of(*kind));
        let takes = |site: &Site| match site.kind {
            Some(Kind::InUse) => most(&[Kind::HeldFree, Kind::InUse]),
            None => most(&[Kind::Reclaimable, Kind::HeldFree, Kind::RuntimeHeap, Kind::Mapped, Kind::InUse]),
            other => other,
        };
        self.pages
            .map(|pages| causes::of(pages, kind, |site| counts(site) && takes(site) == Some(kind)).0)
            .unwrap_or_default()
    }

    /// The process that has most of a kind, or has gained most.
    pub(super) fn largest(&self, kind: Kind) -> (u32, Option<&Reading>) {
        let size = |(pid, reading): &(&u32, &Reading)| {
            let before = self.first.get(pid).filter(|_| self.memory.growth_of(kind) >= NOTICEABLE);
            reading.bytes_of(kind).saturating_sub(before.map_or(0, |it| it.bytes_of(kind)))
        };
        self.end.iter().max_by_key(size).map_or((self.pid, None), |(pid, reading)| (*pid, Some(reading)))
    }

    /// The runtime's heap that grew most, or else the largest, with its process.
    pub(super) fn heap(&self) -> Option<(u32, Heap)> {
        let (pid, reading) = self.largest(Kind::RuntimeHeap);
        let heaps =
            |reading: Option<&Reading>| reading.and_then(|it| it.heaps.clone()?.ok()).unwrap_or_default();
        let before =
            heaps(self.first.get(&pid).filter(|_| self.memory.growth_of(Kind::RuntimeHeap) >= NOTICEABLE));
        let most = heaps(reading)
            .into_iter()
            .max_by_key(|(heap, size)| size.saturating_sub(*before.get(heap).unwrap_or(&0)));
        most.map(|(heap, _)| (pid, heap))
    }

    /// The file or the segment that is most of a kind's growth, or else of its size.
    fn main_file(&self, kind: Kind) -> Option<String> {
        let (pid, reading) = self.largest(kind);
        let before = self.first.get(&pid).filter(|_| self.memory.growth_of(kind) >= NOTICEABLE);
        let mut sizes = BTreeMap::<_, i64>::new();
        for (reading, sign) in [(reading, 1), (before, -1)] {
            reading
                .into_iter()
                .flat_map(|it| it.by_name(kind))
                .for_each(|(path, size)| *sizes.entry(path).or_default() += sign * size as i64);
        }
        let all: i64 = sizes.values().sum();
        sizes
            .into_iter()
            .find(|(_, size)| 2 * size > all && all > 0)
            .map(|(path, _)| path.display().to_string())
    }

    /// It goes after "is".
    pub(super) fn meaning(&self, kind: Kind) -> String {
        let reading = self.largest(kind).1;
        match kind {
            Kind::InUse if reading.is_some_and(|it| !it.has_allocator) => {
                match reading.and_then(Reading::allocator) {
                    Some(allocator) => format!("the heap of {allocator}, in use or free, or direct mappings"),
                    None => "anonymous memory: a heap, in use or free, or direct mappings".into(),
                }
            }
            Kind::InUse if reading.is_some_and(|it| !it.knows_free()) => {
                "malloc's heap, in use or free".into()
            }
            Kind::HeldFree => {
                let is_jemalloc =
                    reading.and_then(|it| it.statistics.as_ref()).is_some_and(|it| it.jemalloc.is_some());
                format!(
                    "freed memory that {} holds, not a leak",
                    if is_jemalloc { "jemalloc" } else { "malloc" }
                )
            }
            Kind::RuntimeHeap => self.heap().map_or(kind.meaning(), |(_, heap)| heap.name()).into(),
            Kind::Shared | Kind::Files => {
                let is_most = |[locked, _]: [u64; 2]| locked > self.memory.of(kind)[1] / 2;
                let is_locked = kind == Kind::Files && self.kept_files().is_some_and(is_most);
                format!(
                    "{}{}{}",
                    kind.meaning(),
                    if is_locked { " that are locked in memory" } else { "" },
                    self.main_file(kind).map(|file| format!(" ({file})")).unwrap_or_default()
                )
            }
            _ => kind.meaning().into(),
        }
    }
}

/// The end of a sentence on `amount` bytes.
pub(super) fn by(found: &Found, amount: u64) -> String {
    let cause = &found.cause;
    let part = if cause.bytes < amount / 10 * 9 {
        format!("; {} of that was", bytes(cause.bytes))
    } else {
        ",".into()
    };
    let verb = if cause.first_touch { "first touched" } else { "allocated" };
    let many =
        if cause.processes > 1 { format!(", in {}", processes(cause.processes)) } else { String::new() };
    // The first line has the rate.
    let trend = found
        .trend
        .as_ref()
        .filter(|_| !found.is_growing)
        .map(|trend| format!(" ({trend})"))
        .unwrap_or_default();
    format!("{part} {verb} by {}{many}{trend}", cause.caller)
}
