//! Finds the blocks that nothing points to, for `--check-leaks`.
//!
//! Such a block can never be freed. So a census that is taken while the trace still runs holds at its end too.

use anyhow::{Context, Result, anyhow, ensure};

use super::Tracer;
use crate::caveat::Caveat;
use crate::census::Progress;
use crate::census::objects::{ExitFrames, Leaks, Options, ProcessCensus, Reading};
use crate::memory::{LiveProcess, Memory};
use crate::recording::Excuses;
use crate::remote::{Exiting, Exits};
use crate::source::preload;
use crate::target::process;
use crate::units;

/// Whoever kills a larger process may need its memory at once, as the kernel does.
const MOST_WHEN_KILLED: u64 = 64 << 20;

/// Checks a launched command and its descendants as they exit. It needs no privilege.
pub(crate) struct ExitWatch {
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
                let (pid, leaks) = (exiting.pid, leaks_at_exit(exiting, &frames));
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
    pub(crate) async fn finish_leak_checks(
        &self,
        watch: Option<ExitWatch>,
        announce: impl Fn(&str),
    ) -> Result<Excuses> {
        let excuses = watch.map(ExitWatch::finish).unwrap_or_default();
        for pid in self.ask(|collector| collector.recording().unchecked()).await? {
            let has_ended = self.status().borrow().ended.is_some();
            let leaks =
                if has_ended { Err(anyhow!("the trace has ended")) } else { leaks_now(pid, &announce) };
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

fn leaks_at_exit(Exiting { pid, threads, was_killed }: Exiting, frames: &ExitFrames) -> Result<Leaks> {
    let stat = process::stat(threads[0].tid).context("it was gone too soon")?;
    let resident = stat.rss * rustix::param::page_size() as u64;
    ensure!(
        !was_killed || resident <= MOST_WHEN_KILLED,
        "it was killed, and its {} were not to be held up",
        units::bytes(resident)
    );
    ensure!(!process::share_memory(pid, stat.ppid as u32), "it shared its parent's memory, as after vfork");
    let mut process = LiveProcess::at_exit(pid, threads)?;
    if let Some(thread) = frames.without(&process, &process.threads()[0], stat.startstack) {
        process.replace_thread(thread);
    }
    Ok(Reading::take(&process, &Progress::default())?.leaks())
}
