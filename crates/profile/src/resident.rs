//! A process's resident memory at the start of a trace and at its end.

use serde::{Deserialize, Serialize};

use crate::{Kind, Kinds, MemoryChange, carve};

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
    /// One process's memory by kind. Of one among several, shared memory counts as files and stacks as mapped.
    pub fn memory_of(&self, change: &ResidentChange) -> MemoryChange {
        use Kind::*;
        if let Some(memory) = self.memory.as_ref().filter(|_| self.processes.len() == 1) {
            return memory.clone();
        }
        let ends = [change.start, change.end];
        let both = |part: fn(&Resident) -> Option<u64>| Some([part(&ends[0])?, part(&ends[1])?]);
        let (outside, free) = (both(|it| it.outside_malloc_bytes), both(|it| it.held_free_bytes));
        let [start, end] = [0, 1].map(|at| {
            let mut kinds = Kinds::from([(InUse, ends[at].bytes)]);
            carve(&mut kinds, Mapped, outside.map_or(0, |it| it[at]), &[InUse]);
            carve(&mut kinds, HeldFree, free.map_or(0, |it| it[at]), &[InUse]);
            carve(&mut kinds, Files, ends[at].file_bytes, &[Mapped, InUse]);
            let rest = if outside.is_some() { Mapped } else { InUse };
            self.heaps(change.pid)
                .for_each(|(_, sizes)| carve(&mut kinds, RuntimeHeap, sizes[at], &[rest, Files]));
            kinds
        });
        MemoryChange { processes: 1, start, end, unsplit: free.is_none(), ..MemoryChange::default() }
    }

    /// The resident memory that all the sites can account for. `None` if the trace was told to leave some out.
    pub fn traced_bytes(&self) -> Option<u64> {
        /// Each block takes some more than was asked for.
        const BLOCK_OVERHEAD: u64 = 24;
        let (capture, totals) = (&self.method.capture, &self.totals);
        let was_off = capture.last_on_ms.is_some();
        let is_filtered =
            capture.min_size.or(capture.max_size).is_some() || capture.min_age_ms > 0 || was_off;
        let parts = [
            totals.checked.resident_bytes.or(totals.live_bytes).or(Some(totals.alloc_bytes)),
            self.suppressed.as_ref().and_then(|gone| gone.totals.live_bytes),
            totals.live_count.map(|blocks| blocks.saturating_mul(BLOCK_OVERHEAD)),
        ];
        (!is_filtered).then(|| parts.into_iter().flatten().fold(0, u64::saturating_add))
    }

    pub(super) fn sum_listed_sites(&mut self) {
        let mut live: foldhash::HashMap<u32, u64> =
            self.resident.iter().map(|change| (change.pid, 0)).collect();
        for site in &self.sites {
            for share in site.shares() {
                live.entry(share.pid)
                    .and_modify(|sum| *sum = sum.saturating_add(share.totals.live_bytes.unwrap_or(0)));
            }
        }
        for change in &mut self.measured.resident {
            change.listed_live_bytes = self.method.tracked_frees.then(|| live[&change.pid]);
        }
    }
}
