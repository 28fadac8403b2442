//! What to do next about each part of a process's memory.

use heaptrace_profile::Access;
use heaptrace_profile::units::bytes;

use super::find::own_statistics;
use super::statistics::Statistics;
use super::verdict::Part;

/// glibc keeps up to 40 MiB of the stacks of joined threads, and a stack is usually 8 MiB.
const CACHED_STACKS: usize = 5;

pub fn objects_step(pid: u32) -> String {
    format!("See what the blocks are (this pauses it): heaptrace objects -p {pid}")
}

pub fn locked_step(locked: u64) -> String {
    format!(
        "{} of it is locked (mlock), so the kernel cannot drop it: lock less, or allow for it.",
        bytes(locked)
    )
}

pub fn steps(part: Part, statistics: &Statistics, access: &Access) -> Vec<String> {
    let live = statistics.pid.filter(|_| statistics.resident.is_some());
    let trace = |purpose, flag| {
        access.step(purpose, &format!("-p {} {flag}", live.map_or("PID".into(), |pid| pid.to_string())))
    };
    let mut steps = match part {
        Part::InUse => match live {
            Some(pid) => std::iter::once(trace("If it keeps growing, trace it", "--track-free"))
                .chain(statistics.jemalloc.is_none().then(|| objects_step(pid)))
                .collect(),
            None => vec!["See what the blocks are: heaptrace objects CORE".into()],
        },
        Part::HeldFree => steps_for_free_memory(statistics),
        Part::Files => vec![match &statistics.resident {
            Some(it) if it.locked_file_bytes > it.file_bytes / 10 => locked_step(it.locked_file_bytes),
            _ => "The kernel can reclaim the pages of files, but not those of shared memory or tmpfs.".into(),
        }],
        Part::Stacks => {
            vec![match statistics.resident.as_ref().map_or(0, |resident| resident.ended_stacks) {
                ended if ended > CACHED_STACKS.max(statistics.threads) => {
                    format!(
                        "Look for threads that are never joined or detached: {ended} have ended and left their stacks."
                    )
                }
                _ => format!("Look for threads that never end: there are {}.", statistics.threads),
            }]
        }
        Part::Anonymous if statistics.has_unread_jemalloc => {
            let own = own_statistics("jemalloc")
                .map(|how| format!("Its own statistics tell in use from free: {how}"));
            own.into_iter().chain([trace("If it keeps growing, trace it", "--track-free")]).collect()
        }
        Part::Anonymous => {
            vec![trace("See who maps it", "--growth"), trace("See who touches it", "--resident")]
        }
    };
    steps.dedup();
    steps
}

fn steps_for_free_memory(statistics: &Statistics) -> Vec<String> {
    if let Some(jemalloc) = &statistics.jemalloc {
        return jemalloc.steps(&statistics.command);
    }
    let mut steps = Vec::new();
    match &statistics.resident {
        Some(resident) if resident.trimmable_bytes >= resident.held_free_bytes / 4 => {
            steps.push(format!("Have the program call malloc_trim(0): it would give back about {}.", bytes(resident.trimmable_bytes)));
        }
        Some(resident) if resident.is_heap_locked => steps.push(format!(
            "malloc_trim(0) would give back only about {}, since the heap is locked (mlock). malloc will reuse it.",
            bytes(resident.trimmable_bytes)
        )),
        Some(resident) => steps.push(format!(
            "malloc_trim(0) would give back only about {}: the rest shares its pages with blocks in use, or is in \
             a thread's cache or arena top. malloc will reuse it.",
            bytes(resident.trimmable_bytes)
        )),
        None => steps.push("Have the program call malloc_trim(0), which gives back the whole pages in free chunks.".into()),
    }
    let free =
        |arena: &super::statistics::ArenaFigures| arena.free_resident_bytes.unwrap_or(arena.free_bytes);
    let most = statistics.arenas.iter().map(free).max().unwrap_or(0);
    if statistics.arenas.len() > 2
        && statistics.arenas.iter().map(free).fold(0, u64::saturating_add) / 2 > most
    {
        steps.push(format!(
            "It is spread over {} arenas, which cannot lend to one another: restart with MALLOC_ARENA_MAX=2.",
            statistics.arenas.len()
        ));
    }
    steps
}
