//! From measurements of memory to what they mean. A trace's answer, `why` and `arenas` all come from here.

use std::cmp::Reverse;

use crate::reading::Readings;
use crate::{Kind, MemoryChange, MemoryPoint};

/// A smaller change may be noise.
pub const NOTICEABLE: u64 = 256 << 10;
/// From this much on, a kind of a steady process is worth a next step.
pub const MUCH: u64 = 8 << 20;
/// The probes' own work adds nothing to these, so a small rise is the program's.
const OWN_KINDS: [Kind; 5] = [Kind::Stacks, Kind::Shared, Kind::Mapped, Kind::RuntimeHeap, Kind::InUse];

#[derive(Clone, Debug, Default)]
pub struct Measurements {
    pub memory: MemoryChange,
    /// The memory at each full reading of a watch, from the first to the last.
    pub history: Vec<MemoryPoint>,
    pub counts: Vec<Count>,
    /// The bytes of each traced caller that keeps more and more blocks.
    pub growing_callers: Vec<u64>,
    /// What all the sites of a trace can account for. `None` if it was told to leave some out.
    pub traced_bytes: Option<u64>,
}

/// Of what processes can pile up while their resident memory stands still.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// The verdict, if this is what grew.
    pub kind: Kind,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Course {
    Grows,
    /// The total stands still, but the program uses more of it.
    FillsFreeMemory,
    GrowsSlowly,
    Steady,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    pub kind: Kind,
    pub course: Course,
    /// The kinds that grew most, with their growth. Of a steady process the largest, with their sizes.
    pub parts: Vec<(Kind, u64)>,
    /// Those that rose.
    pub counts: Vec<Count>,
    /// The kind that lost most, if the whole shrank.
    pub shrank: Option<Kind>,
    /// The growth that is an answer by its size alone.
    pub least: u64,
    /// The growth is far beyond all that was traced.
    pub is_unexplained: bool,
}

pub fn diagnose(measured: &Measurements) -> Diagnosis {
    let memory = &measured.memory;
    let ([start, end], growth) = (memory.total(), memory.growth());
    // A watch must allow for its probes' own pages, and finds less than this by its steadiness.
    let least = if measured.history.is_empty() { NOTICEABLE } else { (2 * NOTICEABLE).max(end / 2000) };
    let grown = |kind: Kind| (kind, memory.growth_of(kind));
    let (course, parts) = if growth >= least {
        let all: Vec<_> = memory.end.keys().copied().map(grown).collect();
        let most = all.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        (Course::Grows, largest(all, 3, (most / 8).max(least).min(most)))
    } else if memory.growth_of(Kind::InUse) >= least {
        (Course::FillsFreeMemory, vec![grown(Kind::InUse)])
    } else if let Some(kind) = measured.slow_growth() {
        (Course::GrowsSlowly, vec![grown(kind)])
    } else {
        (Course::Steady, largest(Vec::from_iter(memory.end.clone()), 2, end / 9))
    };
    let has_risen = |count: &&Count| match count.kind {
        // Pages that only moved to swap are no growth.
        Kind::Swap => count.end >= count.start + start.saturating_sub(end) + 2 * NOTICEABLE,
        // Fewer more may be requests that are under way.
        _ => count.end >= count.start + (count.start / 10).max(10),
    };
    let counts: Vec<Count> = measured.counts.iter().filter(has_risen).copied().collect();
    let kind = match (course, counts.first(), parts.first()) {
        (Course::GrowsSlowly | Course::Steady, Some(count), _) => count.kind,
        (Course::Steady, _, Some((Kind::HeldFree, MUCH..))) => Kind::HeldFree,
        (Course::Steady, ..) | (.., None) => Kind::Steady,
        (.., Some((kind, _))) => *kind,
    };
    // No call of an allocator brings in a file's pages, so they are no sign that the trace has missed any.
    let without_files = growth.saturating_sub(memory.growth_of(Kind::Files));
    let is_unexplained = measured.traced_bytes.is_some_and(|traced| without_files / 2 >= traced.max(2 << 20));
    let has_shrunk = start.saturating_sub(end) > (2 * NOTICEABLE).max(start / 50);
    let loss = |kind: &Kind| memory.of(*kind)[0].saturating_sub(memory.of(*kind)[1]);
    let shrank = memory.start.keys().copied().max_by_key(loss).filter(|_| has_shrunk);
    Diagnosis { kind, course, parts, counts, shrank, least, is_unexplained }
}

fn largest(mut kinds: Vec<(Kind, u64)>, most: usize, least: u64) -> Vec<(Kind, u64)> {
    kinds.retain(|(_, bytes)| *bytes >= least);
    kinds.sort_by_key(|(_, bytes)| Reverse(*bytes));
    kinds.truncate(most);
    kinds
}

impl Count {
    /// Those that are known of every process, at the start and at the end.
    pub fn all(start: &Readings, end: &Readings) -> Vec<Self> {
        let count = |kind| {
            let sum = |readings: &Readings| readings.values().map(|it| it.count(kind)).sum::<Option<u64>>();
            Some(Self { kind, start: sum(start)?, end: sum(end)? })
        };
        let kinds = [Kind::Processes, Kind::Sockets, Kind::Kernel, Kind::Stacks, Kind::Swap];
        kinds.into_iter().filter_map(count).collect()
    }
}

impl Measurements {
    /// New blocks that take the place of older ones look like growth to a trace that began later.
    pub fn is_net_growth(&self, caller_bytes: u64) -> bool {
        self.memory.unsplit || self.memory.growth_of(Kind::InUse) >= caller_bytes / 2
    }

    /// A kind that rose from reading to reading, or blocks of a caller that still grows.
    fn slow_growth(&self) -> Option<Kind> {
        let has_caller = self.growing_callers.iter().any(|bytes| self.is_net_growth(*bytes));
        let is_rising = |kind: &Kind| self.keeps_rising(*kind) || (*kind == Kind::InUse && has_caller);
        OWN_KINDS.into_iter().filter(is_rising).max_by_key(|kind| self.memory.growth_of(*kind))
    }

    /// It rose between three or more readings, also in the second half of the watch, and fell between none.
    fn keeps_rising(&self, kind: Kind) -> bool {
        const LEAST_RISES: usize = 3;
        let half = self.history.last().map_or(0, |last| last.at_ms / 2);
        let rises = || self.history.array_windows().filter(|[from, to]| to.of(kind) > from.of(kind));
        self.history.is_sorted_by_key(|it| it.of(kind))
            && rises().count() >= LEAST_RISES
            && rises().any(|[_, to]| to.at_ms > half)
    }
}

#[cfg(test)]
mod tests {
    use Course::*;
    use Kind::*;

    use super::*;

    /// Each kind with its MiB at the start and at the end.
    fn measured(kinds: &[(Kind, [u64; 2])]) -> Measurements {
        let [start, end] = [0, 1].map(|at| kinds.iter().map(|(kind, mib)| (*kind, mib[at] << 20)).collect());
        Measurements { memory: MemoryChange { start, end, ..Default::default() }, ..Default::default() }
    }

    fn verdict(measured: &Measurements) -> (Kind, Course, Vec<(Kind, u64)>) {
        let Diagnosis { kind, course, parts, .. } = diagnose(measured);
        (kind, course, parts.into_iter().map(|(kind, bytes)| (kind, bytes >> 20)).collect())
    }

    #[test]
    fn the_answer_is_what_grew_most_and_else_what_is_largest() {
        let grows = measured(&[(InUse, [900, 920]), (Mapped, [0, 80]), (Files, [5, 6])]);
        assert_eq!(verdict(&grows), (Mapped, Grows, vec![(Mapped, 80), (InUse, 20)]));
        let fills = measured(&[(InUse, [10, 30]), (HeldFree, [50, 30])]);
        assert_eq!(verdict(&fills), (InUse, FillsFreeMemory, vec![(InUse, 20)]));
        let frees = measured(&[(InUse, [30, 10]), (HeldFree, [30, 50]), (Files, [2, 2])]);
        assert_eq!(verdict(&frees), (HeldFree, Course::Steady, vec![(HeldFree, 50), (InUse, 10)]));
        assert_eq!(verdict(&measured(&[(InUse, [1, 1]), (HeldFree, [7, 7])])).0, Kind::Steady);
    }

    #[test]
    fn only_a_rise_that_goes_on_counts() {
        let rises = |sizes: [u64; 7]| {
            let point =
                |(s, size): (u64, u64)| MemoryPoint { at_ms: s * 1000, bytes: [(InUse, size)].into() };
            let history = [0, 1, 2, 4, 8, 15, 30].into_iter().zip(sizes).map(point).collect();
            diagnose(&Measurements { history, ..Default::default() }).course == GrowsSlowly
        };
        assert!(rises([0, 1, 2, 4, 8, 15, 30]) && rises([0, 0, 0, 0, 1, 2, 4]));
        assert!(!rises([5; 7]) && !rises([0, 0, 0, 9, 9, 9, 9]), "no growth, and one step");
        assert!(!rises([0, 1, 2, 4, 8, 8, 8]) && !rises([0, 3, 1, 4, 2, 5, 6]), "warming up, and noise");
    }

    #[test]
    fn a_count_is_the_answer_when_it_rose_and_memory_did_not() {
        let kind = |in_use, kind, start, end| {
            verdict(&Measurements {
                counts: vec![Count { kind, start, end }],
                ..measured(&[(InUse, in_use)])
            })
            .0
        };
        assert_eq!([kind([9, 9], Sockets, 5, 15), kind([9, 20], Sockets, 5, 15)], [Sockets, InUse]);
        assert_eq!([kind([9, 9], Sockets, 5, 14), kind([9, 9], Sockets, 500, 540)], [Kind::Steady; 2]);
        assert_eq!([kind([9, 9], Swap, 0, 4 << 20), kind([9, 5], Swap, 0, 4 << 20)], [Swap, Kind::Steady]);
    }

    #[test]
    fn growth_is_unexplained_from_twice_what_was_traced() {
        let is_unexplained = |kind, grown, traced: u64| {
            let traced_bytes = Some(traced << 20);
            diagnose(&Measurements { traced_bytes, ..measured(&[(kind, [0, grown])]) }).is_unexplained
        };
        assert!(is_unexplained(Mapped, 4, 0) && is_unexplained(HeldFree, 20, 10));
        assert!(
            !is_unexplained(Mapped, 3, 0) && !is_unexplained(InUse, 19, 10) && !is_unexplained(Files, 99, 0)
        );
    }
}
