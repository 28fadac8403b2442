//! A heap with a tracing collector: how much of it is live, and how large it may get.

use serde::{Deserialize, Serialize};

use crate::Heap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Collector {
    pub heap: Heap,
    /// Of a JVM's collector, such as `G1`.
    pub name: Option<String>,
    /// With the stacks of goroutines, and without the buffers that lie outside the heap.
    pub live_bytes: u64,
    /// In V8's heap, with what is free.
    pub garbage_bytes: u64,
    /// What only soft references lead to.
    pub soft_bytes: u64,
    /// Live or garbage: the objects could not be read.
    pub unsplit_bytes: u64,
    /// Resident, and in no object. Zero for a core.
    pub free_bytes: u64,
    /// At least so much of the objects was never written to, and so is not resident.
    pub untouched_bytes: u64,
    /// What Go's last collection found live, without stacks.
    pub marked_bytes: u64,
    /// How large the heap may get: in Go, the size by which the next collection is to end. `None` if there is no limit.
    pub goal_bytes: Option<u64>,
    /// Each is `None` if it is off.
    pub gogc: Option<u32>,
    pub gomemlimit: Option<u64>,
    pub cgroup_limit: Option<u64>,
    /// The anonymous memory that a JVM or Node.js has beside its heap.
    pub other_bytes: u64,
    /// Node's, each of which has a heap of its own.
    pub workers: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub loaders: Vec<Loaders>,
}

/// Class loaders of one type that are still reached, though they have been replaced or are very many.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loaders {
    #[serde(rename = "type")]
    pub type_name: String,
    pub count: u64,
    pub metaspace_bytes: u64,
    /// The holder of most of them.
    pub held_by: Option<String>,
}

impl Collector {
    pub fn resident_bytes(&self) -> u64 {
        let parts =
            [self.live_bytes, self.garbage_bytes, self.soft_bytes, self.unsplit_bytes, self.free_bytes];
        parts.into_iter().fold(0, u64::saturating_add)
    }

    /// The limit of a JVM's or V8's heap, if the live data has come near it. A collector needs some room to work in.
    pub fn limit_reached(&self) -> Option<u64> {
        self.goal_bytes
            .filter(|most| self.heap != Heap::Go && self.workers == 0 && self.live_bytes >= most / 5 * 4)
    }

    /// The limit of its cgroup, if the collector would let the heap pass that.
    pub fn limit_in_the_way(&self) -> Option<u64> {
        self.cgroup_limit
            .filter(|limit| self.goal_bytes.is_none_or(|goal| goal.saturating_add(self.other_bytes) > *limit))
    }
}
