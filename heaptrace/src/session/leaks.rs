//! Finds the blocks that nothing points to, for `--check-leaks`: the one place where a trace meets the census.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use heaptrace_heap::Progress;
use heaptrace_heap::reachability::{ExitFrames, Options, ProcessCensus, Reading, kernel_pointers};
use heaptrace_os::memory::{LiveProcess, Memory, Thread};
use heaptrace_os::process;
use heaptrace_os::ptrace::remote::Exiting;
use heaptrace_profile::{Leaks, units};

use crate::say;

/// Whoever kills a larger process may need its memory at once, as the kernel does.
const MOST_WHEN_KILLED: u64 = 64 << 20;

/// The process is stopped while its memory is copied, and the user is told of that beforehand.
pub fn while_running(pid: u32) -> Result<Leaks> {
    let progress = Progress::default();
    let census =
        ProcessCensus::prepare(pid, Options { max_pause: None, most_copied: Some(u64::MAX) }, &progress)?;
    census.announcement().inspect(|sentence| say(sentence));
    census.take_leaks(&progress)
}

/// What checks each process as it exits.
pub fn at_exit() -> impl Fn(Exiting, Option<Vec<Range<u64>>>) -> Result<Leaks> + Send + Sync {
    let frames = ExitFrames::default();
    move |exiting, listed| of_exiting(exiting, &frames, listed)
}

/// `listed` are the blocks of a heap that cannot be walked.
fn of_exiting(
    Exiting { pid, mut threads, was_killed }: Exiting,
    frames: &ExitFrames,
    listed: Option<Vec<Range<u64>>>,
) -> Result<Leaks> {
    let stat = process::stat(threads[0].tid).context("it was gone too soon")?;
    let resident = stat.rss * rustix::param::page_size() as u64;
    ensure!(
        !was_killed || resident <= MOST_WHEN_KILLED,
        "it was killed, and its {} were not to be held up",
        units::bytes(resident)
    );
    ensure!(!process::share_memory(pid, stat.ppid as u32), "it shared its parent's memory, as after vfork");
    let ended_main =
        threads.iter().all(|thread| thread.tid != pid).then(|| Thread { tid: pid, ..Thread::default() });
    threads.extend(ended_main.clone());
    let mut process = LiveProcess::at_exit(pid, threads)?;
    // Of its stack, only the arguments and the environment outlive it.
    if let Some(main) = ended_main {
        process.replace_thread(ExitFrames::live_from(&process, &main, stat.startstack, Vec::new()));
    }
    if let Some(thread) = frames.without(&process, &process.threads()[0], stat.startstack) {
        process.replace_thread(thread);
    }
    let reading = match listed {
        Some(blocks) => Reading::of_listed(&process, &blocks)?,
        None => Reading::take(&process, &Progress::default())?,
    };
    Ok(reading.with_kernel_pointers(&kernel_pointers(&process.proc())).leaks(true))
}
