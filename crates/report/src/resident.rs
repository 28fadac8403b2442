//! The part of a trace's report that sets the sites beside the growth of resident memory.

use heaptrace_profile::diagnosis::{Course, Diagnosis, Measurements, NOTICEABLE, diagnose};
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Heap, Kind, MemoryChange, Process, Profile, ResidentChange, python};

use crate::kinds::{Named, tool};
use crate::table::MemoryTable;
use crate::words::share;

/// About what the loader and the zeroed data of a program take.
const STARTUP: u64 = 512 << 10;

/// With more processes than this, only their sum gets a table.
const FEW: usize = 2;
const MOST_TABLES: usize = 10;

/// One for `why` or several processes together, and one for each of a few.
pub(super) fn tables(profile: &Profile) -> Vec<MemoryTable> {
    let is_why = profile.verdict.is_some();
    let together = profile.memory.iter().filter(|memory| memory.processes > u64::from(!is_why));
    let has_own = !is_why && (profile.resident.len() <= FEW || profile.memory.is_none());
    let own = profile.resident.iter().filter(|_| has_own).take(MOST_TABLES).map(|change| {
        let mark = if change.start.approximate || change.end.approximate { "~" } else { "" };
        let heaps = Vec::from_iter(profile.heaps(change.pid));
        let mut table = MemoryTable::of_change(&profile.memory_of(change), &heaps, mark);
        if profile.processes.len() > 1 {
            table.title += &format!(" [{}]", change.pid);
        }
        table.remarks.extend(Growth::of(profile, change).iter().flat_map(Growth::explanation));
        table
    });
    together.map(|memory| MemoryTable::of_change(memory, &[], "")).chain(own).collect()
}

/// For the answer of a report that has nothing to show: the greatest growth, if any is noticeable.
pub(super) fn any_growth(profile: &Profile) -> Option<String> {
    Growth::greatest(profile).map(|growth| growth.describe())
}

/// For the answer of a report that has nothing to show and no growth: a heap that can fill up unseen.
pub(super) fn unseen_heap(profile: &Profile) -> Option<String> {
    let pid = profile.resident.first()?.pid;
    let (heap, _) = profile.heaps(pid).find(|(heap, _)| *heap == Heap::Java)?;
    let (name, tool) = (heap.meaning(), tool(heap, pid));
    Some(format!(". A leak within the resident part of {name} would not show; see {tool}."))
}

/// To lead the answer of a report that has sites: growth that is far beyond all of them, or that is mostly a runtime's
/// own and more than any one holds.
pub(super) fn unexplained_growth(profile: &Profile) -> Option<String> {
    let (growth, capture) = (Growth::greatest(profile)?, &profile.method.capture);
    // Whoever asks for some sizes, or for the busiest sites, is not asking what grew.
    let is_asked = capture.min_size.or(capture.max_size).is_none()
        && profile.method.tracked_frees
        && !profile.method.first_touch;
    // `--growth` counts a runtime's mappings, which says nothing of what is in them.
    let largest =
        if capture.growth { Some(0) } else { profile.sites.first().and_then(|it| it.totals.live_bytes) };
    let heap = growth.heap().filter(|_| is_asked && growth.diagnosis.kind == Kind::RuntimeHeap);
    let passes_sites = heap.zip(largest).is_some_and(|((_, grown), largest)| grown > largest.max(1 << 20));
    (passes_sites || growth.diagnosis.is_unexplained).then(|| growth.describe())
}

struct Growth<'a> {
    profile: &'a Profile,
    change: &'a ResidentChange,
    memory: MemoryChange,
    diagnosis: Diagnosis,
}

impl<'a> Growth<'a> {
    /// That of the process that grew most, unless that of all together is of a kind which only their sum tells apart.
    fn greatest(profile: &'a Profile) -> Option<Self> {
        use Kind::*;
        let change = profile.resident.iter().max_by_key(|it| it.end.bytes.saturating_sub(it.start.bytes))?;
        let together = profile.memory.clone().and_then(|memory| Self::new(profile, change, memory));
        let together =
            together.filter(|it| matches!(it.diagnosis.kind, Shared | CopyOnWrite | Reclaimable | Stacks));
        together.or_else(|| Self::of(profile, change))
    }

    fn of(profile: &'a Profile, change: &'a ResidentChange) -> Option<Self> {
        Self::new(profile, change, profile.memory_of(change))
    }

    /// `None` if it is not noticeable.
    fn new(profile: &'a Profile, change: &'a ResidentChange, mut memory: MemoryChange) -> Option<Self> {
        // A launched program's own code and data are no growth.
        if change.start.bytes == 0 {
            memory.end.remove(&Kind::Files);
        }
        // A heap whose blocks are traced is like malloc's.
        let pools = profile.heaps(change.pid).find(|(heap, _)| is_traced(profile, change.pid, *heap));
        for (kinds, pools) in
            [&mut memory.start, &mut memory.end].into_iter().zip(pools.map_or([0; 2], |it| it.1))
        {
            heaptrace_profile::carve(kinds, Kind::InUse, pools, &[Kind::RuntimeHeap]);
        }
        let measured =
            Measurements { memory, traced_bytes: profile.traced_bytes(), ..Measurements::default() };
        let diagnosis = diagnose(&measured);
        (diagnosis.course == Course::Grows).then_some(Self {
            profile,
            change,
            memory: measured.memory,
            diagnosis,
        })
    }

    /// The runtime's heap that grew most, of those that the sites cannot explain.
    fn heap(&self) -> Option<(Heap, u64)> {
        let pid = self.change.pid;
        let unseen = self.profile.heaps(pid).filter(|(heap, _)| !is_traced(self.profile, pid, *heap));
        unseen.map(|(heap, [start, end])| (heap, end.saturating_sub(start))).max_by_key(|(_, grown)| *grown)
    }

    /// It goes after "resident memory".
    fn describe(&self) -> String {
        let (pid, kind, grown) = (self.change.pid, self.diagnosis.kind, self.memory.growth());
        let is_one_of_many = self.profile.processes.len() > 1 && self.memory.processes <= 1;
        let whose = if is_one_of_many { format!("of process {pid} ") } else { String::new() };
        let amount =
            self.heap().filter(|_| kind == Kind::RuntimeHeap).map_or(self.memory.growth_of(kind), |it| it.1);
        let much = if amount > grown / 2 { "mostly".into() } else { format!("{} of it", bytes(amount)) };
        let place = self.place(kind).map(|place| format!(", {much} {place}")).unwrap_or_default();
        format!("{whose}grew by {}{place}{}.", bytes(grown), self.advice(kind))
    }

    fn allocators(&self) -> impl Iterator<Item = &str> {
        process(self.profile, self.change.pid).into_iter().flat_map(|it| &it.allocators).map(String::as_str)
    }

    /// One that is traced beside glibc's or jemalloc. Its heap is not read, and so counts as mappings.
    fn mapped_allocator(&self) -> Option<&str> {
        let is_unread = |name: &&str| ["mimalloc", "tcmalloc", "tbbmalloc"].contains(name);
        self.allocators().find(is_unread).filter(|_| self.memory.knows_malloc())
    }

    /// It goes after "grew".
    fn place(&self, kind: Kind) -> Option<String> {
        let has = |allocator: &str| self.allocators().any(|name| name == allocator);
        Some(match kind {
            Kind::InUse if !self.memory.knows_malloc() => return None,
            Kind::InUse => "inside malloc's heap".into(),
            Kind::Mapped if let Some(name) = self.mapped_allocator() => {
                format!("in {name}'s heap or other mappings")
            }
            Kind::Mapped if has("jemalloc") => "outside jemalloc".into(),
            Kind::Mapped => "outside glibc's malloc".into(),
            Kind::Reclaimable => format!("in memory that is {}", kind.meaning()),
            Kind::RuntimeHeap => format!("in {}", self.heap()?.0.meaning()),
            _ => format!("in {}", kind.meaning()),
        })
    }

    /// The end of a sentence on a kind.
    fn advice(&self, kind: Kind) -> String {
        let pid = self.change.pid;
        match (kind, self.heap(), self.profile.measure()) {
            (Kind::RuntimeHeap, Some((heap, _)), _) => format!("; see {}", tool(heap, pid)),
            (Kind::HeldFree, ..) => format!("; see heaptrace arenas -p {pid}"),
            (Kind::InUse, ..) if self.memory.knows_malloc() => format!("; see heaptrace objects -p {pid}"),
            (Kind::InUse | Kind::Mapped, _, measure) => String::from(match measure {
                Measure::Pages => "; pages that are populated or locked in advance come with no fault",
                Measure::AddressSpace => {
                    "; pages of older mappings become resident with no call, and --resident shows who touches them"
                }
                Measure::Blocks => "; --resident shows who touches it, and --growth who maps it",
            }),
            (Kind::Files | Kind::Reclaimable, ..) | (.., Measure::Pages) => String::new(),
            _ => "; --resident shows who touches it".into(),
        }
    }

    /// How much of it the sites explain, and what the rest is.
    fn explanation(&self) -> Vec<String> {
        let Self { profile, change, memory, diagnosis } = self;
        let (grown, measure) = (memory.growth(), profile.measure());
        let sees_outside = measure != Measure::Blocks
            || is_traced(profile, change.pid, Heap::Python)
            || self.mapped_allocator().is_some();
        // Blocks that are not resident, or that replaced older ones, explain nothing.
        let outside = if sees_outside { memory.growth_of(Kind::Mapped) } else { 0 };
        let of_blocks = memory.growth_of(Kind::InUse).saturating_add(outside);
        let ceiling = if measure == Measure::Blocks { of_blocks.min(grown) } else { grown };
        let live =
            process(profile, change.pid).and_then(|it| it.totals.live_bytes).or(change.listed_live_bytes);
        let checked = profile.totals.checked.resident_bytes.filter(|_| profile.processes.len() == 1);
        let resident = checked.or(live).unwrap_or(0);
        let mut lines = vec![match live {
            Some(live) => format!(
                "{} hold {} and explain {}{} of the growth of {}.",
                if change.listed_live_bytes == Some(live) {
                    "The listed sites"
                } else {
                    "All the sites, listed or not,"
                },
                bytes(live),
                if resident > ceiling.saturating_add(ceiling / 10) { "at most " } else { "" },
                share(resident.min(ceiling), grown),
                bytes(grown)
            ),
            None => "Add --track-free to see how much of the growth the sites explain.".into(),
        }];
        // The sites of a runtime's own heap are not of the same time as the growth.
        lines.retain(|_| profile.sites.iter().all(|site| site.heap.is_none()));
        // Sampled figures may fall short by this much.
        let is_explained = sees_outside && resident >= ceiling / 4 * 3;
        let least_mapped = if change.start.bytes == 0 { STARTUP + NOTICEABLE } else { 0 };
        for &(kind, amount) in &diagnosis.parts {
            let is_news = match kind {
                Kind::InUse => measure == Measure::AddressSpace && !is_explained,
                Kind::Mapped => amount >= least_mapped && !is_explained,
                _ => true,
            };
            let place = self.place(kind).unwrap_or("in anonymous memory".into());
            lines.extend(is_news.then(|| format!("{} grew {place}{}.", bytes(amount), self.advice(kind))));
        }
        lines
    }
}

fn process(profile: &Profile, pid: u32) -> Option<&Process> {
    profile.processes.iter().find(|process| process.pid == pid)
}

fn is_traced(profile: &Profile, pid: u32, heap: Heap) -> bool {
    heap == Heap::Python
        && process(profile, pid).is_some_and(|it| it.allocators.iter().any(|it| it == python::POOLS))
}
