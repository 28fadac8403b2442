//! The figures of a process whose heap is jemalloc's, in the form that glibc's have.

use std::time::Instant;

use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_profile::units::{bytes, count};
use serde::Serialize;

use super::resident::Resident;
use super::statistics::Statistics;
use crate::jemalloc::{Extent, Heap, State};

/// The first five are address space, as `mallctl` counts it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Jemalloc {
    pub releases: &'static str,
    /// With the blocks in threads' caches.
    pub allocated_bytes: u64,
    /// The free slots of slabs that have blocks in use.
    pub slab_waste_bytes: u64,
    pub dirty_bytes: u64,
    pub muzzy_bytes: u64,
    pub retained_bytes: u64,
    /// What is resident of the last four.
    pub free_resident_bytes: [u64; 4],
    /// The environment variable that this build reads. `None` if its file does not tell.
    pub settings_variable: Option<String>,
}

impl Statistics {
    pub(super) fn of_jemalloc(live: &LiveProcess, heap: &Heap, deadline: Instant) -> anyhow::Result<Self> {
        let mut ranges: Vec<_> = heap.extents.iter().map(|extent| extent.range.clone()).collect();
        ranges.dedup_by(|next, merged| (merged.end == next.start).then(|| merged.end = next.end).is_some());
        let (mut resident, runs) = Resident::around(live, ranges, deadline)?;
        let (mut allocated_bytes, mut free, mut free_resident_bytes) = (0, [0; 4], [0; 4]);
        for Extent { range, state } in &heap.extents {
            let (part, used) = match *state {
                State::Active { used, is_slab } => {
                    allocated_bytes += used;
                    if is_slab { (0, used) } else { continue }
                }
                State::Dirty => (1, 0),
                State::Muzzy => (2, 0),
                State::Retained => (3, 0),
            };
            free[part] += range.end - range.start - used;
            free_resident_bytes[part] += runs.within(range.clone()).saturating_sub(used);
        }
        resident.held_free_bytes = free_resident_bytes.iter().sum::<u64>().min(resident.in_use_bytes);
        resident.in_use_bytes -= resident.held_free_bytes;
        let [slab_waste_bytes, dirty_bytes, muzzy_bytes, retained_bytes] = free;
        let avail_bytes = slab_waste_bytes + dirty_bytes + muzzy_bytes;
        let mut doubts = vec![
            "jemalloc is read while the process runs, so a busy one's figures are of no one moment."
                .to_owned(),
        ];
        if heap.unsettled > 0 {
            doubts.push(format!(
                "{} extents were changing, and count as outside malloc.",
                count(heap.unsettled)
            ));
        }
        anyhow::ensure!(heap.is_whole, "jemalloc has too many extents to read in time");
        Ok(Self {
            command: live.command(),
            pid: live.pid(),
            threads: live.threads().len(),
            doubts,
            total_bytes: allocated_bytes + avail_bytes,
            avail_bytes,
            used_bytes: allocated_bytes,
            resident: Some(resident),
            jemalloc: Some(Jemalloc {
                releases: heap.releases,
                allocated_bytes,
                slab_waste_bytes,
                dirty_bytes,
                muzzy_bytes,
                retained_bytes,
                free_resident_bytes,
                settings_variable: crate::jemalloc::settings_variable(live),
            }),
            ..Self::default()
        })
    }
}

impl Jemalloc {
    /// What would give its free memory back, the most effective first.
    pub(super) fn steps(&self, command: &str) -> Vec<String> {
        let [waste, dirty, muzzy, _] = self.free_resident_bytes;
        let is_redis = ["redis", "valkey"]
            .iter()
            .any(|name| command.split(' ').next().is_some_and(|it| it.contains(name)));
        let start_with = |setting: &str| match &self.settings_variable {
            Some(variable) => format!("start it with {variable}={setting}"),
            None => {
                format!("start it with {setting} in MALLOC_CONF, whose name may have a prefix in this build")
            }
        };
        // redis starts and stops the background threads by its own setting, whatever the environment says.
        let (defragment, purge) = match is_redis {
            true => (
                "CONFIG SET activedefrag yes moves the rest together, if the build has it, and takes CPU time from \
                 requests; else restart",
                "send MEMORY PURGE, during which requests wait, or CONFIG SET jemalloc-bg-thread yes".into(),
            ),
            false => (
                "jemalloc reuses them for blocks of the same size, and only a restart gives them back",
                format!("call mallctl(\"arena.4096.purge\"), or {}", start_with("background_thread:true")),
            ),
        };
        let mut steps = [
            (
                waste,
                format!(
                    "{} is free slots in slabs that still have blocks in use: {defragment}.",
                    bytes(waste)
                ),
            ),
            (dirty, format!("{} is dirty pages, which an idle jemalloc keeps: {purge}.", bytes(dirty))),
            (
                muzzy,
                format!(
                    "{} is muzzy pages, which the kernel can take: to drop them at once, {}.",
                    bytes(muzzy),
                    start_with("muzzy_decay_ms:0")
                ),
            ),
        ];
        steps.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
        steps
            .into_iter()
            .filter(|(size, _)| *size > (waste + dirty + muzzy) / 10)
            .map(|(_, step)| step)
            .collect()
    }
}
