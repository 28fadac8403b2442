//! Fits a trace into the memory that is left to heaptrace and to its targets, and tells when that runs out.

use anyhow::{Result, ensure};
use heaptrace_common::preload::{Channel, SET_BUCKETS};
use heaptrace_common::recorder::SHARED_BYTES;
use heaptrace_os::cgroup::Groups;
use heaptrace_os::own::available;
use heaptrace_os::{process, procfs};
use heaptrace_profile::units::bytes;
use heaptrace_profile::{MemoryLimit, Note};

use super::{CallSource, Children, Mode, Plan};

/// What a trace takes to start, but for its buffer. The probes' share is their maps, the kernel's BTF and, for a moment,
/// the verifier's memory, which Linux 6.18 charges to heaptrace.
const TO_LOAD_PROBES: u64 = 64 << 20;
const TO_SERVE_LIBRARY: u64 = 8 << 20;
const LEAST_BUFFER: u64 = 256 << 10;
/// The pages of code that a process copies for its breakpoints.
const BREAKPOINTS: u64 = 128 << 10;

/// The most that each process is charged for, with a buffer of this size.
fn in_target(mode: &Mode, buffer_bytes: u64) -> u64 {
    let Mode::Calls { source, .. } = mode else { return 0 };
    match source {
        // The set of sampled blocks is sparse, and seldom has more than a few ways in use.
        CallSource::Library(_) => (size_of::<Channel>() + 4 * SET_BUCKETS * 8) as u64 + buffer_bytes / 4,
        CallSource::Gate => crate::gate::data::BYTES + BREAKPOINTS,
        CallSource::Recorder => crate::gate::data::BYTES + BREAKPOINTS + SHARED_BYTES,
        CallSource::Probes { .. } => BREAKPOINTS,
    }
}

/// Makes the buffer smaller where it has to be, and refuses if that is not enough.
pub fn fit(plan: &mut Plan, targets: &[u32]) -> Result<Option<Note>> {
    let asked = u64::from(plan.buffer_bytes);
    let sizes =
        || std::iter::successors(Some(asked), |size| Some(size / 2).filter(|half| *half >= LEAST_BUFFER));
    let to_start = if plan.mode.needs_probes() { TO_LOAD_PROBES } else { TO_SERVE_LIBRARY };
    // The rest is for the ledger.
    let for_buffer = available::require(to_start + LEAST_BUFFER, "a trace")? / 4;
    let mut buffer = sizes().find(|size| *size <= for_buffer).unwrap_or(asked.min(LEAST_BUFFER));

    let descendants =
        if plan.scope.children() == Children::All { process::descendants(targets) } else { Vec::new() };
    for (pid, left, processes) in limited_groups(&[targets, &descendants].concat()) {
        let needed = |size| processes * in_target(&plan.mode, size);
        // The target needs room to grow, and to fork.
        let fitting = sizes().find(|size| *size <= buffer && needed(*size) <= left / 3);
        ensure!(
            fitting.is_some(),
            "process {pid} is within {} of its memory limit, and this trace would take up to {} of that; \
             raise the limit, or use --resident or --growth, which take none",
            bytes(left),
            bytes(needed(buffer.min(LEAST_BUFFER)))
        );
        buffer = fitting.unwrap_or(buffer);
    }
    plan.buffer_bytes = buffer as u32;
    Ok((buffer < asked).then_some(Note::BufferReduced(buffer)))
}

/// For each limited cgroup around the processes: one of them, the bytes that it has left, and how many it has.
fn limited_groups(pids: &[u32]) -> Vec<(u32, u64, u64)> {
    let (mut groups, mut limited) = (Groups::default(), foldhash::HashMap::default());
    let free_swap = procfs::host_memory("SwapFree:").unwrap_or(0);
    for &pid in pids {
        groups.follow(pid);
        // A service that is at its limit and swaps is in no danger from a few more pages.
        let swap = groups.swap_room().min(free_swap);
        for group in &groups.all {
            limited
                .entry(group.id)
                .or_insert_with(|| (pid, group.room().map(|room| room.saturating_add(swap)), 0))
                .2 += 1;
        }
    }
    limited.into_values().filter_map(|(pid, left, processes)| Some((pid, left?, processes))).collect()
}

/// The bytes that are left, if they are so few that the trace must end. The library gives back its share then.
pub fn shortage(plan: &Plan, targets: Option<MemoryLimit>) -> Option<u64> {
    let of_targets =
        targets.filter(|_| plan.mode.is_preloaded()).map(|it| it.bytes.saturating_sub(it.used_bytes));
    available::shortage()
        .or(of_targets.filter(|left| *left < in_target(&plan.mode, plan.buffer_bytes.into())))
}
