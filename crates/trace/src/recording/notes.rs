//! What a trace could not see. The caveats are cut to a few, and a process's go when it does, so what a budget
//! must know of them is kept apart, as gaps.

use std::collections::BTreeSet;
use std::time::Duration;

use heaptrace_os::procfs::Proc;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Gap, GapKind, Note, Severity};

use super::process::FRAMES_WHEN_FULL;
use super::{Process, Recording};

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

#[derive(Default)]
pub(super) struct Notes {
    /// In the order in which they arose. The list only grows.
    pub caveats: Vec<Note>,
    pub gaps: Gaps,
    /// The target is a command that heaptrace started.
    is_launch: bool,
}

impl Notes {
    /// Adds each caveat once.
    pub fn add(&mut self, caveats: impl IntoIterator<Item = Note>) {
        const MOST_CAVEATS: usize = 40;
        for caveat in caveats {
            self.gaps.extend(caveat.gap());
            // There is room for some of the gravest, however many others came first.
            let most = if caveat.severity() == Severity::Wrong { 2 * MOST_CAVEATS } else { MOST_CAVEATS };
            let caveat = if self.caveats.len() < most { caveat } else { Note::More(None) };
            if !self.caveats.contains(&caveat) {
                self.caveats.push(caveat);
            }
        }
    }
}

impl Recording {
    /// The target is a command that heaptrace starts, so the trace should last as long as that.
    pub fn note_launch(&mut self) {
        self.notes.is_launch = true;
    }

    /// For a process that is about to be retired.
    pub(super) fn keep_gaps(&mut self, pid: u32) {
        let gaps = self.processes.get(&pid).map(|process| self.gaps_of(process));
        self.notes.gaps.extend(gaps.unwrap_or_default());
    }

    /// The trace ends before it should.
    pub fn cut_short(&mut self) {
        self.notes.gaps.extend([GapKind::CutShort.into()]);
    }

    /// The trace is about to end. `target_ran` a moment ago.
    pub fn note_what_outlasts(&mut self, target_ran: bool) {
        let runs = |pid: &u32| Proc::live(*pid).is_some();
        if self.notes.is_launch
            && !self.stopwatch.is_stopped()
            && (target_ran || self.processes.keys().any(runs))
        {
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
        let gaps = caveats.filter_map(Note::gap).chain(lacks_allocator.then(|| GapKind::OwnHeap.into()));
        gaps.map(|gap| gap.of_program(&process.name, program.map(|file| &*file.module.path))).collect()
    }

    /// A gate stands before Python's pools, or its source says that it could not.
    fn holds_for(&self, process: &Process, caveat: &Note) -> bool {
        !(self.settings.gated && process.has_python && *caveat == Note::PythonPools)
    }

    /// Those that arose on the way, those of the processes' files, the source's, and those of the figures.
    pub(super) fn all_caveats(&self, now_ns: u64, of_source: Vec<Note>) -> Vec<Note> {
        const MOST_OF_PROCESSES: usize = 10;
        let settings = &self.settings;
        let lacks_allocator =
            |process: &Process| process.allocators.is_empty() && settings.measure == Measure::Blocks;
        let is_listed = |process: &Process| process.is_target || process.ledger.sites().len() > 1;
        let mut of_processes = BTreeSet::new();
        for process in self.all_processes().filter(|process| is_listed(process) || !settings.system_wide) {
            of_processes.extend(process.caveats.iter().filter(|it| self.holds_for(process, it)).cloned());
            if lacks_allocator(process) {
                let is_pool = !settings.pool.allocate.is_empty();
                of_processes.insert(Note::NoAllocator { process: process.name.clone(), is_pool });
            }
            if process.paths.len() >= settings.most_sites {
                let (pid, most) = (process.pid, settings.most_sites);
                of_processes.insert(Note::TooManySites { pid, most, frames: FRAMES_WHEN_FULL });
            }
        }
        let more = of_processes.len().saturating_sub(MOST_OF_PROCESSES) as u64;
        let unseen =
            self.processes.values().filter(|process| settings.system_wide && lacks_allocator(process));
        let missed_frees = self.all_processes().map(|it| it.ledger.missed_frees).sum();
        let given_back = -self.all_processes().map(|it| it.ledger.unlisted_change).sum::<i64>();
        let counted = [
            Note::unless_zero(|more| Note::More(Some(more)), more),
            Note::unless_zero(Note::ProcessesWithNoAllocator, unseen.count() as u64),
            Note::unless_zero(Note::MissedFrees, missed_frees),
            Note::unless_zero(Note::TooMuchPythonCode, self.stacks.code_objects.dropped),
            Note::unless_zero(Note::NamedTooLate, self.all_processes().map(|it| it.stacks_named_late).sum()),
            Note::unless_zero(
                Note::PythonFramesMissing,
                self.all_processes().map(|it| it.stacks_without_python).sum(),
            ),
            Note::unless_zero(Note::UnknownRecords, self.losses.unknown_records),
            Note::unless_zero(Note::UnlistedShrinkage, given_back.max(0) as u64)
                .filter(|_| settings.measure == Measure::AddressSpace),
            (settings.measure == Measure::Pages && self.exited.live.bytes > 0).then_some(Note::PagesOfExited),
            Note::unless_zero(
                |ns| Note::WasOff(Duration::from_nanos(ns)),
                self.stopwatch.time_off_ns(now_ns),
            ),
        ];
        let of_processes = of_processes.into_iter().take(MOST_OF_PROCESSES);
        self.notes
            .caveats
            .iter()
            .cloned()
            .chain(of_processes)
            .chain(of_source)
            .chain(counted.into_iter().flatten())
            .collect()
    }

    pub(super) fn all_gaps(&self, of_source: &[Note]) -> Vec<Gap> {
        let mut gaps = self.notes.gaps.clone();
        gaps.extend((self.notes.is_launch && !self.stopwatch.is_stopped()).then(|| GapKind::CutShort.into()));
        gaps.extend(of_source.iter().filter_map(Note::gap));
        gaps.extend(self.processes.values().flat_map(|process| self.gaps_of(process)));
        gaps.0.into_iter().collect()
    }
}
