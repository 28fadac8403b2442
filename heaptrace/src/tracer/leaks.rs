//! Finds the blocks that nothing points to, for `--check-leaks`.
//!
//! Such a block can never be freed. So a census that is taken while the trace still runs holds at its end too.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use crate::caveat::Caveat;
use crate::census::Progress;
use crate::census::objects::{Census, Options, ProcessCensus, Reading};
use crate::memory::LiveProcess;
use crate::model::Profile;
use crate::recording::Unreachable;
use crate::remote;
use crate::target::module::Module;

#[derive(Clone, Default)]
pub(crate) struct LeakCheck {
    pub found: Unreachable,
    pub caveats: Vec<Caveat>,
}

impl LeakCheck {
    /// Stops the process while its memory is copied. `announce` is told of that beforehand.
    pub fn add_running(&mut self, pid: u32, announce: impl Fn(&str)) {
        let progress = Progress::default();
        let census =
            ProcessCensus::prepare(pid, Options { stop: true, max_pause: None, copy: true }, &progress);
        self.add(
            pid,
            census.and_then(|census| {
                census.announcement().inspect(|sentence| announce(sentence));
                census.take_with_unreachable(&progress)
            }),
        );
    }

    fn add(&mut self, pid: u32, census: Result<(Census, Vec<u64>)>) {
        match census {
            Ok((census, addresses)) => {
                self.found.insert(pid, addresses);
                let warning = census.warnings.into_iter().next().filter(|_| !census.reachability_complete);
                self.caveats.extend(warning.map(|warning| Caveat::CheckInDoubt { pid, warning }));
            }
            Err(error) => self.caveats.push(Caveat::NotChecked { pid, reason: format!("{error:#}") }),
        }
    }

    /// Says so, if processes have exited with live blocks that were never looked at.
    pub fn note_unchecked(profile: &mut Profile) {
        let unchecked = profile
            .sites
            .iter()
            .filter(|site| site.totals.live_count > Some(0) && site.checked.unreachable_count.is_none());
        let pids: foldhash::HashSet<u32> = unchecked.map(|site| site.pid).collect();
        let exited = profile
            .processes
            .iter()
            .filter(|process| {
                process.exited
                    && pids.contains(&process.pid)
                    && !profile
                        .notes
                        .iter()
                        .any(|note| note.contains(&format!("of process {} were not", process.pid)))
            })
            .count();
        profile.notes.extend(
            Caveat::unless_zero(Caveat::ExitedUnchecked, exited as u64).map(|caveat| caveat.to_string()),
        );
    }
}

/// Checks a launched command as it exits.
pub(crate) struct ExitWatch {
    cancelled: Arc<AtomicBool>,
    thread: JoinHandle<LeakCheck>,
}

impl ExitWatch {
    /// The process is held from when this returns. `files` are those that it will map.
    pub fn start(pid: u32, files: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| Module::new(File::open(path).ok()?, path.clone(), None).ok();
        let is_sanitized =
            files.iter().filter_map(open).any(|module| module.links_to(&["__asan_init", "__lsan_init"]));
        let (cancelled, (ready, held)) = (Arc::new(AtomicBool::new(false)), std::sync::mpsc::channel::<()>());
        let flag = cancelled.clone();
        let watch = move || {
            let mut check = LeakCheck::default();
            if is_sanitized {
                check.add(pid, Err(anyhow!("its sanitizer needs ptrace for a check of its own")));
                return check;
            }
            let at_exit = || check.add(pid, census_at_exit(pid));
            if let Err(error) = remote::at_exit(pid, || drop(ready), || flag.load(Relaxed), at_exit) {
                check.add(pid, Err(error));
            }
            check
        };
        let thread = std::thread::Builder::new().name("exit watch".into()).spawn(watch)?;
        let _ = held.recv();
        Ok(Self { cancelled, thread })
    }

    /// Lets go of the process if it still runs.
    pub fn finish(self) -> LeakCheck {
        self.cancelled.store(true, Relaxed);
        self.thread.join().unwrap_or_default()
    }
}

fn census_at_exit(pid: u32) -> Result<(Census, Vec<u64>)> {
    let (mut process, progress) = (LiveProcess::open(pid)?, Progress::default());
    process.find_stack_pointers();
    process.assume_another_thread();
    let (mut census, addresses) =
        Reading::take(&process, &progress)?.census_with_unreachable(&process, &progress);
    // The registers of a thread in `exit` point to nothing that it will use.
    census.reachability_complete = census.heap_complete;
    Ok((census, addresses))
}
