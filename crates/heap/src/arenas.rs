//! The statistics of whichever allocator a process has.

use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_binary::runtime::heaps;
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::process::{self};
use heaptrace_os::resident::{self, Detail};
use heaptrace_profile::arenas::Statistics;
use heaptrace_profile::reading::{Known, Reading};

pub use crate::glibc::statistics::Options;
use crate::{glibc, jemalloc};

/// A reading of resident memory that walks malloc's arenas, and measures the heaps of runtimes.
pub const FULL: Detail = Detail::Full { allocator: add_allocator, heaps: heaps::measure };

const LONGEST_READING: Duration = Duration::from_secs(60);

pub fn of_core(memory: &dyn Memory, params_offset: Option<u64>) -> Result<Statistics> {
    Ok(noting_jemalloc(glibc::statistics::of_core(memory, params_offset)?, memory))
}

/// Of glibc's malloc or of jemalloc, whichever holds more.
pub fn of_process(live: &mut LiveProcess, options: Options) -> Result<Statistics> {
    use glibc::statistics::of_process as of_glibc;
    let deadline = || options.deadline.unwrap_or(Instant::now() + LONGEST_READING);
    let Some(heap) = live.refresh().ok().and_then(|()| jemalloc::read(live, deadline())) else {
        return Ok(noting_jemalloc(of_glibc(live, options)?, live));
    };
    let jemallocs = jemalloc::statistics(live, &heap, deadline())?;
    match of_glibc(live, Options { stop: false, ..options }) {
        Ok(glibcs) if glibcs.total_bytes > jemallocs.total_bytes => of_glibc(live, options),
        _ => Ok(jemallocs),
    }
}

/// For when no jemalloc was read. The search reads files, so it waits until there is memory to explain.
fn noting_jemalloc(statistics: Statistics, memory: &dyn Memory) -> Statistics {
    let outside =
        statistics.outside_malloc_bytes.or(statistics.resident.as_ref().map(|it| it.anonymous_bytes));
    let has_unread_jemalloc = outside > Some(1 << 20) && jemalloc::settings_variable(memory).is_some();
    Statistics { has_unread_jemalloc, ..statistics }
}

/// A list that changes while it is read gets another try, if there is time.
fn add_allocator(pid: u32, reading: &mut Reading, deadline: Instant) {
    const TRIES: usize = 3;
    let mappings = process::mappings(pid);
    reading.allocator = glibc::other_allocator(mappings.iter().flatten());
    let Ok(mut live) = LiveProcess::open(pid) else { return };
    if live.bring_in_nothing().is_err() && process::Status::read(pid).is_ok_and(|it| it.sizes.swapped > 0) {
        return;
    }
    for _ in 0..TRIES {
        let options = Options { deadline: Some(deadline), ..Options::default() };
        let Ok(statistics) = of_process(&mut live, options) else { break };
        reading.allocator = reading.allocator.or(statistics.has_unread_jemalloc.then_some("jemalloc"));
        // What was not located would pass for memory outside malloc.
        let split = statistics.resident.clone().filter(|it| it.unlocated_bytes <= it.bytes / 100);
        if let Some(split) = split.filter(|_| statistics.jemalloc.is_some() || reading.allocator.is_none()) {
            let is_whole = statistics.arenas.iter().all(|arena| arena.whole);
            reading.known = if is_whole { Known::FreeMemory } else { Known::Malloc };
            (reading.split, reading.statistics) = (split, Some(statistics.into()));
        }
        if reading.known == Known::FreeMemory || reading.allocator.is_some() || Instant::now() >= deadline {
            break;
        }
    }
    if reading.known < Known::Malloc
        && let Ok((split, _)) = resident::split(pid, Some(&live), Vec::new(), deadline)
    {
        (reading.split, reading.known) = (split.into(), Known::ThreadStacks);
    }
}
