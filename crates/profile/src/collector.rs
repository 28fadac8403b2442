//! A heap with a tracing collector: how much of it is live, and how large it may get.

use serde::{Deserialize, Serialize};

/// Of Go's heap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Collector {
    /// With the stacks of goroutines.
    pub live_bytes: u64,
    pub garbage_bytes: u64,
    /// Resident, and in no object. Zero for a core.
    pub free_bytes: u64,
    /// At least so much of the objects was never written to, and so is not resident.
    pub untouched_bytes: u64,
    /// What the last collection found live, without stacks.
    pub marked_bytes: u64,
    /// The size by which the next collection is to end. `None` if none is planned.
    pub goal_bytes: Option<u64>,
    /// Each is `None` if it is off.
    pub gogc: Option<u32>,
    pub gomemlimit: Option<u64>,
    pub cgroup_limit: Option<u64>,
}

impl Collector {
    pub fn resident_bytes(&self) -> u64 {
        self.live_bytes.saturating_add(self.garbage_bytes).saturating_add(self.free_bytes)
    }

    /// The limit of its cgroup, if the collector would let the heap pass that.
    pub fn limit_in_the_way(&self) -> Option<u64> {
        self.cgroup_limit.filter(|limit| self.goal_bytes.is_none_or(|goal| goal > *limit))
    }
}
