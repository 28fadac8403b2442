//! Resident memory by kind, and what `why` makes of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    InUse,
    HeldFree,
    RuntimeHeap,
    Mapped,
    Shared,
    CopyOnWrite,
    Reclaimable,
    Files,
    Stacks,
    /// Only a verdict has this one.
    Steady,
}

impl Kind {
    /// Its row in a table, and the words that follow "it is".
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::InUse => ["In use", "heap memory in use"],
            Self::HeldFree => ["Held free", "freed memory that the allocator holds"],
            Self::RuntimeHeap => ["Runtime's heap", "a runtime's own heap"],
            Self::Mapped => ["Direct mappings", "memory mapped outside malloc"],
            Self::Shared => ["Shared memory", "shared memory"],
            Self::CopyOnWrite => ["Copied on write", "private copies of shared pages (copy-on-write)"],
            Self::Reclaimable => {
                ["Reclaimable", "reclaimable: given back with MADV_FREE, for the kernel to take"]
            }
            Self::Files => ["Files", "mapped files"],
            Self::Stacks => ["Stacks", "thread stacks"],
            Self::Steady => ["Steady", "steady"],
        }
    }

    pub fn label(self) -> &'static str {
        self.words()[0]
    }

    pub fn meaning(self) -> &'static str {
        self.words()[1]
    }
}

/// The resident bytes of each.
pub type Kinds = BTreeMap<Kind, u64>;

/// The memory of some processes together. A page that they share counts once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryChange {
    pub processes: u64,
    pub start: Kinds,
    pub end: Kinds,
    /// An allocator could not be read, so `in_use` also has memory that is held free or mapped directly.
    pub unsplit: bool,
    /// Not resident, and so in no kind.
    pub swapped_bytes: u64,
    /// How much the shared memory that they use has itself grown by, where that is known.
    pub new_shared_bytes: Option<u64>,
}

impl MemoryChange {
    pub fn of(&self, kind: Kind) -> [u64; 2] {
        [&self.start, &self.end].map(|kinds| kinds.get(&kind).copied().unwrap_or(0))
    }

    /// The name of a kind's row.
    pub fn label(&self, kind: Kind) -> &'static str {
        if kind == Kind::InUse && self.unsplit { "Heap, in use or free" } else { kind.label() }
    }

    pub fn total(&self) -> [u64; 2] {
        [&self.start, &self.end].map(total)
    }

    /// Zero if it shrank.
    pub fn growth_of(&self, kind: Kind) -> u64 {
        let [start, end] = self.of(kind);
        end.saturating_sub(start)
    }

    pub fn growth(&self) -> u64 {
        let [start, end] = self.total();
        end.saturating_sub(start)
    }
}

/// Resident memory over time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryHistory {
    /// The points are sums of the kernel's counters: `in_use` is all anonymous memory, and a page counts in each
    /// process that has it.
    pub from_counters: bool,
    /// The most processes that one point sums.
    pub processes: u64,
    /// The most that one point leaves out, as there were too many.
    pub unread_processes: u64,
    pub points: Vec<MemoryPoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPoint {
    pub at_ms: u64,
    pub bytes: Kinds,
}

impl MemoryHistory {
    const MOST_POINTS: usize = 96;

    /// When the points run out, only the first, the last and the highest of each stretch of time stay.
    pub fn add(&mut self, at_ms: u64, bytes: Kinds) {
        if self.points.len() >= Self::MOST_POINTS {
            let stretch_ms = at_ms / (Self::MOST_POINTS as u64 * 2 / 3) + 1;
            let later = self.points.split_off(1);
            let stretches = later.chunk_by(|a, b| a.at_ms / stretch_ms == b.at_ms / stretch_ms);
            let highest =
                stretches.filter_map(|points| points.iter().max_by_key(|point| total(&point.bytes)));
            self.points.extend(highest.cloned());
        }
        self.points.push(MemoryPoint { at_ms, bytes });
    }
}

fn total(kinds: &Kinds) -> u64 {
    kinds.values().fold(0, |sum, bytes| sum.saturating_add(*bytes))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The first process that was named.
    #[serde(default)]
    pub pid: u32,
    pub kind: Kind,
    pub summary: String,
    pub next_steps: Vec<String>,
    /// Of resident memory, over the whole watch.
    #[serde(default)]
    pub bytes_per_second: f64,
    /// The callers behind each kind that grew, largest first.
    #[serde(default)]
    pub causes: Vec<Cause>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: Kind,
    pub bytes: u64,
    /// As a report names it.
    pub caller: String,
    /// The caller first touched the pages. If not, it allocated the blocks.
    pub first_touch: bool,
    pub processes: u64,
    /// The frames outward from the caller, as a report names them.
    pub callers: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_short_and_keeps_its_ends_and_its_spike() {
        let mut history = MemoryHistory::default();
        for tick in 0..100_000 {
            history.add(tick * 200, [(Kind::InUse, if tick == 777 { 1 << 30 } else { tick })].into());
        }
        let times: Vec<u64> = history.points.iter().map(|point| point.at_ms / 200).collect();
        assert!(times.len() <= MemoryHistory::MOST_POINTS && times.is_sorted(), "{times:?}");
        assert!([0, 777, 99_999].iter().all(|tick| times.contains(tick)), "{times:?}");
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 5000), "{times:?}");
    }
}
