//! A process's resident memory at the start of a trace and at its end.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResidentChange {
    pub pid: u32,
    pub start: Resident,
    pub end: Resident,
    /// The live bytes of this process's sites in the profile. [`super::Selection::apply`] fills it.
    pub listed_live_bytes: Option<u64>,
}

/// Pages in memory, not requested bytes. The parts that are known add up to `bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resident {
    pub bytes: u64,
    /// Mapped files and shared memory. They are part of what is outside malloc.
    pub file_bytes: u64,
    /// `None`, like the next two, if the allocator is not glibc's or could not be read in time.
    pub outside_malloc_bytes: Option<u64>,
    /// `None`, like the next, also if the lists of free chunks were too long or kept changing.
    pub in_use_bytes: Option<u64>,
    pub held_free_bytes: Option<u64>,
    /// The process ran while it was read.
    pub approximate: bool,
}

impl super::Profile {
    pub(super) fn sum_listed_sites(&mut self) {
        let mut live: foldhash::HashMap<u32, u64> =
            self.resident.iter().map(|change| (change.pid, 0)).collect();
        for site in &self.sites {
            let whole =
                site.by_process.is_empty().then_some(super::Share { pid: site.pid, totals: site.totals });
            for share in site.by_process.iter().chain(&whole) {
                live.entry(share.pid)
                    .and_modify(|sum| *sum = sum.saturating_add(share.totals.live_bytes.unwrap_or(0)));
            }
        }
        for change in &mut self.resident {
            change.listed_live_bytes = self.tracked_frees.then(|| live[&change.pid]);
        }
    }
}
