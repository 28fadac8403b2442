//! Keeps what a budget must know of the caveats. Notes are cut to a few, and a process's go when it does.

use std::collections::BTreeSet;

use heaptrace_common::event::Header;
use heaptrace_os::target::process;
use heaptrace_profile::caveat::Caveat;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Gap, GapKind};

use super::{Feedback, Process, Recording};

/// Further programs go unnamed, so no suppression excuses them.
const MOST_NAMED: usize = 200;

#[derive(Clone, Default)]
pub(super) struct Gaps(BTreeSet<Gap>);

impl Gaps {
    pub fn extend(&mut self, gaps: impl IntoIterator<Item = Gap>) {
        for gap in gaps {
            let has_room = self.0.len() < MOST_NAMED || self.0.contains(&gap);
            self.0.insert(if has_room { gap } else { gap.kind.into() });
        }
    }

    pub fn is_cut_short(&self) -> bool {
        self.0.contains(&GapKind::CutShort.into())
    }
}

impl Recording {
    /// The target is a command that heaptrace starts, so the trace should last as long as that.
    pub fn note_launch(&mut self) {
        self.is_launch = true;
    }

    /// For a process that is about to be retired.
    pub(super) fn keep_gaps(&mut self, exit: &Header, source: &mut dyn Feedback) {
        self.take_mappings(exit.time_ns, source);
        let gaps = self.processes.get(&exit.pid).map(|process| self.gaps_of(process));
        self.gaps.extend(gaps.unwrap_or_default());
    }

    /// The trace ends before it should.
    pub fn cut_short(&mut self) {
        self.gaps.extend([GapKind::CutShort.into()]);
    }

    /// The trace is about to end. `target_ran` a moment ago.
    pub fn note_what_outlasts(&mut self, target_ran: bool) {
        let runs = |pid: &u32| process::live_directory(*pid).is_some();
        if self.is_launch && !self.stopwatch.is_stopped() && (target_ran || self.processes.keys().any(runs)) {
            self.cut_short();
        }
    }

    fn gaps_of(&self, process: &Process) -> Vec<Gap> {
        if self.settings.measure != Measure::Blocks {
            return Vec::new();
        }
        // A process that ends while it is being loaded has had no allocator yet.
        let is_dynamic = || process.code.files().any(|file| !file.module.is_program());
        let lacks_allocator = process.allocators.is_empty()
            && !self.settings.system_wide
            && (process.is_target || (self.settings.pool.allocate.is_empty() && !is_dynamic()));
        let caveats = process.caveats.iter().filter(|caveat| self.holds_for(process, caveat));
        let program = process.code.files().find(|file| file.module.is_program());
        let gaps = caveats.filter_map(Caveat::gap).chain(lacks_allocator.then(|| GapKind::OwnHeap.into()));
        gaps.map(|gap| gap.of_program(&process.name, program.map(|file| &*file.module.path))).collect()
    }

    /// A gate stands before Python's pools, or its source says that it could not.
    pub(super) fn holds_for(&self, process: &Process, caveat: &Caveat) -> bool {
        !(self.settings.gated && process.has_python && *caveat == Caveat::PythonPools)
    }

    pub(super) fn all_gaps(&self, of_source: &[Caveat]) -> Vec<Gap> {
        let mut gaps = self.gaps.clone();
        gaps.extend((self.is_launch && !self.stopwatch.is_stopped()).then(|| GapKind::CutShort.into()));
        gaps.extend(of_source.iter().filter_map(Caveat::gap));
        gaps.extend(self.processes.values().flat_map(|process| self.gaps_of(process)));
        gaps.0.into_iter().collect()
    }
}
