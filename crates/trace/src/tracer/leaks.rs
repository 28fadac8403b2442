//! Finds the blocks that nothing points to, for `--check-leaks`.
//!
//! Such a block can never be freed. So a census that is taken while the trace still runs holds at its end too.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use heaptrace_heap::Progress;
use heaptrace_heap::native::{ExitFrames, Leaks, Options, ProcessCensus, Reading, kernel_pointers};
use heaptrace_os::memory::{LiveProcess, Memory, Thread};
use heaptrace_os::remote::{Exiting, Exits};
use heaptrace_os::target::process;
use heaptrace_profile::caveat::Caveat;
use heaptrace_profile::units;

use super::Tracer;
use crate::recording::Excuses;
use crate::source::preload;

/// Whoever kills a larger process may need its memory at once, as the kernel does.
const MOST_WHEN_KILLED: u64 = 64 << 20;

/// Checks a launched command and its descendants as they exit. It needs no privilege.
pub struct ExitWatch {
    pid: u32,
    exits: Result<Exits>,
}

impl ExitWatch {
    /// `pid` is a child that has yet to run its command.
    pub fn start(tracer: &Tracer, pid: u32) -> Self {
        let watch = || {
            ensure!(
                !tracer.options().fast,
                "--fast needs ptrace for itself, so it cannot be held at its exit"
            );
            let (tracer, frames) = (tracer.clone(), ExitFrames::default());
            Exits::watch(pid, move |exiting| {
                // A program can come and go between two of the source's looks.
                if tracer.options().preload && preload::is_loaded(exiting.pid) == Some(false) {
                    let program = process::stat(exiting.pid).map(|stat| stat.comm).unwrap_or_default();
                    let ignored = Caveat::LibraryIgnored { program, is_target: exiting.pid == pid };
                    let _ = tracer.request(move |it| it.note([ignored])).blocking_recv();
                    return;
                }
                let pid = exiting.pid;
                let listed =
                    || tracer.request(move |it| it.recording().blocks_to_check(pid)).blocking_recv().ok()?;
                let leaks = leaks_at_exit(exiting, &frames, listed());
                // The books must have this before they hear of the exit.
                let _ = tracer.request(move |it| it.add_leak_check(pid, leaks)).blocking_recv();
            })
        };
        Self { pid, exits: watch() }
    }

    fn finish(self) -> Excuses {
        self.exits.map_or_else(|error| [(self.pid, format!("{error:#}"))].into(), Exits::finish)
    }
}

impl Tracer {
    /// Ends the watch, and checks the processes that still run. Each is stopped while its memory is copied, and
    /// `announce` is told of that beforehand.
    pub async fn finish_leak_checks(
        &self,
        watch: Option<ExitWatch>,
        announce: impl Fn(&str),
    ) -> Result<Excuses> {
        self.note_what_outlasts();
        let excuses = watch.map(ExitWatch::finish).unwrap_or_default();
        for pid in self.ask(|collector| collector.recording().unchecked()).await? {
            let has_ended = self.status().borrow().ended.is_some();
            let leaks = match self.ask(move |collector| collector.recording().other_allocator(pid)).await? {
                _ if has_ended => Err(anyhow!("the trace has ended")),
                Some(name) => {
                    Err(anyhow!("it uses {name}, and the check of a running process needs glibc's malloc"))
                }
                None => leaks_now(pid, &announce),
            };
            self.ask(move |collector| collector.add_leak_check(pid, leaks)).await?;
        }
        Ok(excuses)
    }
}

fn leaks_now(pid: u32, announce: impl Fn(&str)) -> Result<Leaks> {
    let progress = Progress::default();
    let census = ProcessCensus::prepare(pid, Options { stop: true, max_pause: None, copy: true }, &progress)?;
    census.announcement().inspect(|sentence| announce(sentence));
    census.take_leaks(&progress)
}

/// `listed` are the blocks of a heap that cannot be walked.
fn leaks_at_exit(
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
    let mut leaks = reading.with_kernel_pointers(&kernel_pointers(&process.directory())).leaks();
    leaks.is_final = true;
    Ok(leaks)
}
