//! Resident memory by kind.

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
    /// Only a verdict has this one, and those that follow.
    Steady,
    Sockets,
    /// The kernel's own memory for a cgroup, or descriptors other than sockets.
    Kernel,
    Processes,
    Swap,
    /// A runtime's heap is large or growing, and its live data is not.
    Garbage,
    Goroutines,
    /// Of files that are not mapped, like the next.
    PageCache,
    Tmpfs,
    /// Only a cgroup's charge has this one, and those that follow.
    Anonymous,
    /// heaptrace's own memory, if it runs in the cgroup.
    Heaptrace,
    Unexplained,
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

    /// Without that, `in_use` is all the anonymous memory that has no other kind.
    pub fn knows_malloc(&self) -> bool {
        !self.unsplit || self.end.contains_key(&Kind::Mapped)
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

/// Gives a kind so many bytes of the `sources`, from the first on, as far as they have them.
pub fn carve(kinds: &mut Kinds, kind: Kind, mut bytes: u64, sources: &[Kind]) {
    for source in sources {
        let taken = bytes.min(*kinds.entry(*source).or_default());
        *kinds.entry(*source).or_default() -= taken;
        kinds.insert(kind, kinds.get(&kind).unwrap_or(&0).saturating_add(taken));
        bytes -= taken;
    }
    kinds.retain(|_, bytes| *bytes > 0);
}

pub(super) fn total(kinds: &Kinds) -> u64 {
    kinds.values().fold(0, |sum, bytes| sum.saturating_add(*bytes))
}
