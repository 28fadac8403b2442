//! From the readings and the traces to the answer, and the next step.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::causes::{self, Found};
use crate::inspect::{Reading, Readings};
use crate::model::{Heap, Kind, MemoryChange, Profile, Site, Verdict};
use crate::ptmalloc::{self, Part, own_statistics};
use crate::report::summary::{processes, share};
use crate::units::bytes;

/// Less growth than this may be the probes' own pages, or noise.
const NOTICEABLE: u64 = 512 << 10;
/// From this much on, free memory that is most of a steady process is the answer.
const MUCH_FREE: u64 = 8 << 20;

pub struct Evidence<'a> {
    /// The first process that was named.
    pub pid: u32,
    pub first: &'a Readings,
    pub end: &'a Readings,
    pub memory: &'a MemoryChange,
    pub pages: Option<&'a Profile>,
    pub blocks: Option<&'a Profile>,
}

impl Evidence<'_> {
    /// Also says whether the allocator's trace is the one that shows the answer.
    pub fn verdict(&self, elapsed: Duration) -> (Verdict, bool) {
        let ([_, total], growth) = (self.memory.total(), self.memory.growth());
        let least = NOTICEABLE.max(total / 2000);
        let mut grown: Vec<(Kind, u64)> =
            self.memory.end.keys().map(|kind| (*kind, self.memory.growth_of(*kind))).collect();
        // Memory that only went from one kind to another matters if the program now uses it.
        grown.retain(|(kind, bytes)| *bytes >= least && (growth >= least || *kind == Kind::InUse));
        grown.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let Some(&(kind, most)) = grown.first() else { return (self.steady(), false) };
        grown.retain(|(_, bytes)| *bytes >= most / 8);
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
        let bytes_per_second = if growth >= least { growth as f64 / elapsed.as_secs_f64() } else { 0.0 };
        (
            Verdict {
                pid: self.pid,
                kind,
                summary: sentences.join(" "),
                next_steps,
                bytes_per_second,
                causes,
            },
            is_of_blocks,
        )
    }

    fn steady(&self) -> Verdict {
        let [start, total] = self.memory.total();
        let mut kinds: Vec<(Kind, u64)> =
            self.memory.end.iter().map(|(kind, bytes)| (*kind, *bytes)).collect();
        kinds.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let kinds: Vec<_> = kinds.into_iter().take(2).filter(|(_, bytes)| *bytes >= total / 8).collect();
        let parts: Vec<String> =
            kinds.iter().map(|(kind, size)| format!("{} is {}", bytes(*size), self.meaning(*kind))).collect();
        let lost = |kind: &&Kind| self.memory.of(**kind)[0].saturating_sub(self.memory.of(**kind)[1]);
        let state = match self.memory.start.keys().max_by_key(lost) {
            Some(kind) if start.saturating_sub(total) > NOTICEABLE.max(start / 50) => {
                format!("It shrank, mostly in {}. Now", kind.meaning())
            }
            _ => "It is steady:".into(),
        };
        let mut summary = format!("{state} {}.", parts.join(", and "));
        let mut next_steps = Vec::new();
        for &(kind, _) in kinds.iter().filter(|(_, size)| *size >= MUCH_FREE) {
            next_steps.extend(match kind {
                Kind::InUse if self.has_glibc() => {
                    vec![format!("See what the blocks are: heaptrace objects -p {}", self.largest(kind).0)]
                }
                Kind::InUse if !self.memory.unsplit => Vec::new(),
                _ => self.steps(kind, None),
            });
        }
        let (mut slow, _) =
            self.blocks.map(|blocks| causes::of(blocks, Kind::InUse, |_| true)).unwrap_or_default();
        slow.retain(|it| it.is_growing);
        summary.extend(
            slow.first().map(|it| {
                format!(" But {} more is in use{}.", bytes(it.cause.bytes), by(it, it.cause.bytes))
            }),
        );
        next_steps
            .push(format!("For slow growth, watch for longer: heaptrace why -p {} --duration 10m", self.pid));
        let is_free = kinds.first().is_some_and(|&(kind, size)| kind == Kind::HeldFree && size >= MUCH_FREE);
        let (kind, causes) = (
            if is_free { Kind::HeldFree } else { Kind::Steady },
            slow.into_iter().map(|it| it.cause).collect(),
        );
        Verdict { pid: self.pid, kind, summary, next_steps, bytes_per_second: 0.0, causes }
    }

    fn causes(&self, kind: Kind, amount: u64) -> Vec<Found> {
        let counts = |site: &Site| self.end.contains_key(&site.pid);
        // With `--fast`, the blocks include Python's small objects.
        let is_pools = kind == Kind::RuntimeHeap && self.heap().is_some_and(|(_, heap)| heap == Heap::Python);
        if let Some(blocks) = self.blocks.filter(|it| {
            (kind == Kind::InUse || (is_pools && it.capture.sampling.is_some())) && it.lost.events == 0
        }) {
            let (found, all) = causes::of(blocks, kind, counts);
            let overhead = blocks.totals.live_count.unwrap_or(0) * 16;
            if all + overhead >= amount / 2
                && !blocks.notes.iter().any(|note| crate::caveat::Severity::is_wrong(note))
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
    fn largest(&self, kind: Kind) -> (u32, Option<&Reading>) {
        let size = |(pid, reading): &(&u32, &Reading)| {
            let before = self.first.get(pid).filter(|_| self.memory.growth_of(kind) >= NOTICEABLE);
            reading.bytes_of(kind).saturating_sub(before.map_or(0, |it| it.bytes_of(kind)))
        };
        self.end.iter().max_by_key(size).map_or((self.pid, None), |(pid, reading)| (*pid, Some(reading)))
    }

    fn has_glibc(&self) -> bool {
        self.largest(Kind::InUse)
            .1
            .and_then(|it| it.statistics.as_ref())
            .is_some_and(|it| !it.arenas.is_empty())
    }

    /// The runtime's heap that grew most, or else the largest, with its process.
    fn heap(&self) -> Option<(u32, Heap)> {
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
    fn meaning(&self, kind: Kind) -> String {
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
            Kind::Shared | Kind::Files => format!(
                "{}{}",
                kind.meaning(),
                self.main_file(kind).map(|file| format!(" ({file})")).unwrap_or_default()
            ),
            _ => kind.meaning().into(),
        }
    }

    fn steps(&self, kind: Kind, found: Option<&Found>) -> Vec<String> {
        let (pid, reading) = self.largest(kind);
        let of_allocator = |part| {
            reading
                .and_then(|it| it.statistics.as_ref())
                .map(|it| ptmalloc::steps(part, it))
                .unwrap_or_default()
        };
        let stacks = found.map(|_| {
            format!(
                "See the whole stacks: heaptrace -p {} --resident{}",
                self.pid,
                if self.end.len() > 1 { " --tree" } else { "" }
            )
        });
        let step = |text: &str| std::iter::once(text.to_owned()).chain(stacks.clone()).collect();
        match kind {
            Kind::InUse => {
                let mut steps = Vec::new();
                if found.is_none_or(|it| it.cause.first_touch) {
                    steps.push(format!(
                        "See who keeps it, with a small patch in the process: heaptrace why -p {} --fast",
                        self.pid
                    ));
                }
                steps.push(match self.has_glibc() {
                    true => {
                        format!("Tell a leak from a cache: heaptrace -p {pid} --track-free --check-leaks")
                    }
                    false => format!("See the whole stacks: heaptrace -p {pid} --track-free"),
                });
                let own = reading
                    .filter(|it| !it.has_allocator)
                    .and_then(Reading::allocator)
                    .and_then(|name| Some((name, own_statistics(name)?)));
                steps.extend(
                    own.map(|(name, how)| format!("The statistics of {name} tell in use from free: {how}")),
                );
                steps
            }
            Kind::HeldFree => of_allocator(Part::HeldFree),
            Kind::Stacks => [of_allocator(Part::Stacks), Vec::from_iter(stacks)].concat(),
            Kind::RuntimeHeap => Vec::from_iter(
                self.heap().map(|(pid, heap)| format!("See what fills {}: {}", heap.name(), heap.tool(pid))),
            ),
            Kind::Mapped => {
                step(&format!("See who maps it, if the mappings are new: heaptrace -p {pid} --growth"))
            }
            Kind::Shared => step(
                "It stays until its last mapping, descriptor and name are gone: see ipcs -m and /dev/shm.",
            ),
            Kind::CopyOnWrite => step(
                "The copies last until one side of the fork ends: end it sooner, or write less to older memory (in Python, gc.freeze()).",
            ),
            Kind::Reclaimable => {
                step("Nothing needs doing: the kernel takes these pages when memory is short.")
            }
            Kind::Files | Kind::Steady => {
                step("The kernel drops a file's pages when memory is short, so this causes no kill.")
            }
        }
    }
}

/// The end of a sentence on `amount` bytes.
fn by(found: &Found, amount: u64) -> String {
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
