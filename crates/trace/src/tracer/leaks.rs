//! Has each process searched for blocks that nothing points to, for `--check-leaks`. The caller brings the search.
//!
//! Such a block can never be freed. So a search that is made while the trace still runs holds at its end too.

use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use heaptrace_os::process;
use heaptrace_os::ptrace::remote::{Exiting, Exits};
use heaptrace_profile::{Leaks, Note};

use super::Tracer;
use crate::recording::UncheckedReasons;
use crate::source::preload;

/// Checks a launched command and its descendants as they exit. It needs no privilege.
pub struct ExitWatch {
    pid: u32,
    exits: Result<Exits>,
}

impl ExitWatch {
    /// `pid` is a child that has yet to run its command. `search` also gets the live blocks of a heap that it cannot walk.
    pub fn start(
        tracer: &Tracer,
        pid: u32,
        search: impl Fn(Exiting, Option<Vec<Range<u64>>>) -> Result<Leaks> + Send + Sync + 'static,
    ) -> Self {
        let watch = || {
            ensure!(
                !tracer.plan().mode.is_gated(),
                "--fast needs ptrace for itself, so it cannot be held at its exit"
            );
            let tracer = tracer.clone();
            Exits::watch(pid, move |exiting| {
                // A program can come and go between two of the source's looks.
                if tracer.plan().mode.is_preloaded() && preload::is_loaded(exiting.pid) == Some(false) {
                    let program = process::stat(exiting.pid).map(|stat| stat.comm).unwrap_or_default();
                    let ignored = Note::LibraryIgnored { program, is_target: exiting.pid == pid };
                    let _ = tracer.request(move |it| it.note([ignored])).blocking_recv();
                    return;
                }
                let pid = exiting.pid;
                let listed =
                    || tracer.request(move |it| it.recording.blocks_to_check(pid)).blocking_recv().ok()?;
                let leaks = search(exiting, listed());
                // The recording must have this before it hears of the exit.
                let _ = tracer.request(move |it| it.recording.add_leak_check(pid, leaks)).blocking_recv();
            })
        };
        Self { pid, exits: watch() }
    }

    fn finish(self) -> UncheckedReasons {
        self.exits.map_or_else(|error| [(self.pid, format!("{error:#}"))].into(), Exits::finish)
    }
}

impl Tracer {
    /// Ends the watch, and checks the processes that still run.
    pub async fn finish_leak_checks(
        &self,
        watch: Option<ExitWatch>,
        search: impl Fn(u32) -> Result<Leaks>,
    ) -> Result<UncheckedReasons> {
        self.note_what_outlasts();
        let known_reasons = watch.map(ExitWatch::finish).unwrap_or_default();
        for pid in self.ask(|collector| collector.recording.unchecked()).await? {
            let has_ended = self.status().borrow().ended.is_some();
            let leaks = match self.ask(move |collector| collector.recording.other_allocator(pid)).await? {
                _ if has_ended => Err(anyhow!("the trace has ended")),
                Some(name) => {
                    Err(anyhow!("it uses {name}, and the check of a running process needs glibc's malloc"))
                }
                None => search(pid),
            };
            self.ask(move |collector| collector.recording.add_leak_check(pid, leaks)).await?;
        }
        Ok(known_reasons)
    }
}
