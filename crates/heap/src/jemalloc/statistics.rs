//! The figures of a process whose heap is jemalloc's, in the form that glibc's have.

use std::time::Instant;

use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::resident;
use heaptrace_profile::arenas::{Jemalloc, Statistics};
use heaptrace_profile::units::count;

use super::{Extent, Heap, State};

pub fn statistics(live: &LiveProcess, heap: &Heap, deadline: Instant) -> anyhow::Result<Statistics> {
    let mut ranges: Vec<_> = heap.extents.iter().map(|extent| extent.range.clone()).collect();
    ranges.dedup_by(|next, merged| (merged.end == next.start).then(|| merged.end = next.end).is_some());
    let (mut split, runs) = resident::split(live.pid().unwrap_or_default(), Some(live), ranges, deadline)?;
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
    split.set_held_free(free_resident_bytes.iter().sum());
    let [slab_waste_bytes, dirty_bytes, muzzy_bytes, retained_bytes] = free;
    let avail_bytes = slab_waste_bytes + dirty_bytes + muzzy_bytes;
    let mut doubts = vec![
        "jemalloc is read while the process runs, so a busy one's figures are of no one moment.".to_owned(),
    ];
    if heap.unsettled > 0 {
        doubts.push(format!("{} extents were changing, and count as outside malloc.", count(heap.unsettled)));
    }
    anyhow::ensure!(heap.is_whole, "jemalloc has too many extents to read in time");
    Ok(Statistics {
        command: live.command(),
        pid: live.pid(),
        threads: live.threads().len(),
        doubts,
        total_bytes: allocated_bytes + avail_bytes,
        avail_bytes,
        used_bytes: allocated_bytes,
        resident: Some(split.into()),
        jemalloc: Some(Jemalloc {
            releases: heap.releases,
            allocated_bytes,
            slab_waste_bytes,
            dirty_bytes,
            muzzy_bytes,
            retained_bytes,
            free_resident_bytes,
            settings_variable: super::settings_variable(live),
        }),
        ..Statistics::default()
    })
}
