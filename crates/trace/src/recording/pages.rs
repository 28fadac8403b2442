//! Keeps the ledger of `--resident` in step with the pages that processes have.

use std::time::{Duration, Instant};

use heaptrace_os::memory::pages::{self, Pagemap};
use heaptrace_os::procfs::Proc;
use heaptrace_profile::measure::Measure;

use super::{Process, Recording};
use crate::ledger::{ProcessLedger, SPAN};

/// Past this, the rest of a process's mappings are taken to be wholly absent, which only blurs who brought in a page's neighbours.
const LONGEST_LOOK: Duration = Duration::from_secs(1);

/// Notes what is resident already.
pub(super) fn add_earlier(pid: u32, ledger: &mut ProcessLedger) -> Option<()> {
    const STEP: u64 = 1 << 30;
    let (pagemap, usage) = (Pagemap::of_pid(pid)?, pages::usage_under(&Proc::live(pid)?).ok()?);
    let begun = Instant::now();
    for usage in usage.iter().filter(|usage| usage.resident > 0) {
        let mapping = &usage.mapping;
        for start in
            (mapping.start..mapping.end).step_by(STEP as usize).take_while(|_| begun.elapsed() < LONGEST_LOOK)
        {
            let part = start..mapping.end.min(start + STEP);
            let resident = pagemap.resident(part.clone()).ok()?;
            // A write to a private mapping of a file makes a copy too.
            let is_files = mapping.inode != 0 && !mapping.shared && mapping.writable && usage.anonymous == 0;
            if usage.shared && usage.anonymous > 0 {
                pagemap.inherited(part).ok()?.into_iter().for_each(|run| ledger.add_earlier_pages(run, true));
            }
            resident.into_iter().for_each(|run| ledger.add_earlier_pages(run, is_files));
        }
    }
    Some(())
}

impl Recording {
    /// Drops the pages that have left, and adds those that came with another's fault.
    pub fn settle_pages(&mut self, now_ns: u64) {
        if self.settings.measure != Measure::Pages || self.stopwatch.is_stopped() {
            return;
        }
        for (&pid, Process { ledger, .. }) in &mut self.processes {
            let spans = ledger.spans_in_use();
            let Some(pagemap) = (!spans.is_empty()).then(|| Pagemap::of_pid(pid)).flatten() else { continue };
            for start in spans {
                let Ok(resident) = pagemap.resident_together(start..start + SPAN) else { break };
                self.ledger.change(ledger, now_ns, |ledger, _| ledger.settle(start, &resident));
            }
        }
    }

    /// A forked child no longer has its parent's pages.
    pub(super) fn stop_sharing(&mut self, pid: u32) {
        let parent = self.processes.get_mut(&pid).and_then(|process| process.shares_with.take());
        if let Some(parent) = parent.and_then(|parent| self.processes.get_mut(&parent)) {
            parent.ledger.lose_sharer();
        }
    }
}
