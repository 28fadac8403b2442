//! How a process ended, and how far it is from being killed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    pub pid: u32,
    pub name: String,
    /// This or the signal is known, if a probe saw the end.
    pub status: Option<u8>,
    pub signal: Option<u8>,
    pub out_of_memory: bool,
    /// At the last look, a moment before.
    pub resident_bytes: Option<u64>,
}

/// The tightest limit among the targets' cgroups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryLimit {
    pub bytes: u64,
    /// By the whole group, less the cached files that the kernel would drop.
    pub used_bytes: u64,
    /// At the group's rate of growth since the start. `None` if it has not grown.
    pub seconds_away: Option<f64>,
}
