//! Keeps the probes of `--comm` and `--cgroup` in the processes that those select, and out of all others.
//!
//! Each selected process gets anchors, which its children inherit, so those are traced from their first instruction.
//! Any other process is probed when it is heard of. An inherited anchor cannot be closed by itself. So when a child
//! turns out not to be selected, all who are get new anchors, and then the old ones are closed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::own::pace::Pace;
use heaptrace_os::process;
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::Note;

use super::probes::Probes;
use super::selection::Selection;
use crate::recording::Processes;

/// A child copies the anchors early in `fork`, and is reported at its end.
const LONGEST_FORK_NS: u64 = 500_000_000;
/// The anchors of a process that has exited stay open for its descendants' sake. So many call for new ones.
const MOST_EXITED: usize = 16;

/// A process that is selected, or has anchors.
#[derive(Clone, Copy, Default)]
struct Member {
    /// It stays so until its next `exec`.
    is_selected: bool,
    /// Since when it has had an anchor for every probe.
    covered_ns: Option<u64>,
    has_own_anchors: bool,
    /// Probes could harm its present program.
    is_refused: bool,
}

pub struct Selected {
    selection: Selection,
    members: HashMap<u32, Member>,
    /// Those that need anchors, each with the time since which its calls are missed, if any are known to be.
    waiting: BTreeMap<u32, Option<u64>>,
    /// When anchors were last opened.
    anchored_ns: u64,
    exited_with_anchors: usize,
    /// Opening anchors holds up `fork` for a moment, so a storm of short commands gets a round now and then.
    anchoring: Pace,
    renewing: Pace,
    listed_ns: u64,
    next_listing: Instant,
    probed_late: u64,
    longest_gap_ns: u64,
    exited_first: u64,
}

impl Selected {
    pub fn new(selection: Selection) -> Self {
        Self {
            selection,
            members: HashMap::new(),
            waiting: BTreeMap::new(),
            anchored_ns: 0,
            exited_with_anchors: 0,
            anchoring: Pace::new(Duration::ZERO),
            renewing: Pace::new(Duration::from_millis(400)),
            listed_ns: 0,
            next_listing: Instant::now(),
            probed_late: 0,
            longest_gap_ns: 0,
            exited_first: 0,
        }
    }

    /// The process is selected, and has the probes.
    pub fn covers(&self, pid: u32) -> bool {
        self.members.get(&pid).is_some_and(|member| member.is_selected && member.covered_ns.is_some())
    }

    pub fn has_anchors(&self, pid: u32) -> bool {
        self.members.get(&pid).is_some_and(|member| member.covered_ns.is_some())
    }

    /// Before any file is probed: takes those of `processes` that are selected now.
    pub fn begin(&mut self, processes: &Processes) {
        self.listed_ns = monotonic_ns();
        let pids = self.selection.among(processes.keys().copied());
        self.note_anchored(&pids);
    }

    /// Another file has been probed, in the processes that were known then.
    pub fn file_added(&mut self) {
        self.anchored_ns = monotonic_ns();
    }

    fn note_anchored(&mut self, pids: &[u32]) {
        self.anchored_ns = monotonic_ns();
        for pid in pids {
            let member = self.members.entry(*pid).or_default();
            (member.is_selected, member.has_own_anchors) = (true, true);
            member.covered_ns.get_or_insert(self.anchored_ns);
            self.waiting.remove(pid);
        }
    }

    /// A process whose calls have been missed since `since_ns` now has its probes.
    pub fn end_gap(&mut self, since_ns: u64) {
        self.probed_late += 1;
        self.longest_gap_ns = self.longest_gap_ns.max(monotonic_ns().saturating_sub(since_ns));
    }

    pub fn forked(&mut self, pid: u32, parent: u32, time_ns: u64) {
        let Some(parent) = self.members.get(&parent).copied() else { return };
        let covered_ns = parent.covered_ns.filter(|covered_ns| *covered_ns < time_ns);
        self.members.entry(pid).or_insert(Member { covered_ns, ..Member::default() });
        if covered_ns.is_some() && time_ns < self.anchored_ns + LONGEST_FORK_NS {
            self.waiting.entry(pid).or_default();
        }
    }

    pub fn executed(&mut self, pid: u32) {
        if let Some(member) = self.members.get_mut(&pid) {
            (member.is_selected, member.is_refused) = (false, false);
            // The kernel takes perf events from a process that gains privileges.
            member.covered_ns.take_if(|_| process::gained_privileges(pid));
        }
    }

    /// The process has been selected since `time_ns` at the earliest. True if its calls are being missed.
    pub fn select(&mut self, pid: u32, time_ns: u64) -> bool {
        let member = self.members.entry(pid).or_default();
        member.is_selected = true;
        let is_missed = member.covered_ns.is_none() && !member.is_refused;
        if is_missed {
            self.waiting.entry(pid).or_default().get_or_insert(time_ns);
        }
        is_missed
    }

    pub fn exited(&mut self, pid: u32) {
        self.exited_with_anchors +=
            usize::from(self.members.remove(&pid).is_some_and(|it| it.has_own_anchors));
        self.exited_first += u64::from(self.waiting.remove(&pid).flatten().is_some());
    }

    /// A process can change its name or its cgroup with no event. Gives those that have, with the earliest time.
    pub fn look_for_more(&mut self, processes: &Processes) -> Vec<(u32, u64)> {
        /// The rest after a listing, as a multiple of the time that it took.
        const REST_FACTOR: u32 = 50;
        let started = Instant::now();
        if started < self.next_listing {
            return Vec::new();
        }
        let before_ns = std::mem::replace(&mut self.listed_ns, monotonic_ns());
        let is_known = |pid: &u32| self.members.get(pid).is_some_and(|member| member.is_selected);
        let found = self.selection.among(processes.keys().copied().filter(|pid| !is_known(pid)));
        self.next_listing = started + started.elapsed() * REST_FACTOR;
        found.into_iter().map(|pid| (pid, before_ns)).collect()
    }

    pub fn missed_since(&self, pid: u32) -> Option<u64> {
        *self.waiting.get(&pid)?
    }

    /// Those that should get anchors now. Each must then be [admitted](Self::admit) or [refused](Self::refuse).
    pub fn due(&self) -> Vec<u32> {
        let is_due =
            |pid: &u32| self.members.get(pid).is_some_and(|it| it.is_selected) && Proc::live(*pid).is_some();
        match self.anchoring.wait(Instant::now()).is_zero() {
            true => self.waiting.keys().copied().filter(is_due).collect(),
            false => Vec::new(),
        }
    }

    pub fn admit(&mut self, pids: &[u32], probes: &mut Probes) -> Result<()> {
        let started = Instant::now();
        self.anchoring.start_round(started);
        // Anchors that are only there to be sure must not keep the time of doubt open.
        let (anchored_ns, is_new) = (self.anchored_ns, pids.iter().any(|pid| !self.covers(*pid)));
        let outcome = probes.extend(pids);
        self.note_anchored(pids);
        self.anchored_ns = if is_new { self.anchored_ns } else { anchored_ns };
        self.anchoring.charge(started.elapsed());
        outcome
    }

    /// It is not tried again until its next `exec`.
    pub fn refuse(&mut self, pid: u32) {
        self.waiting.remove(&pid);
        self.members.entry(pid).or_default().is_refused = true;
    }

    /// Takes the probes out of the processes that have inherited them and are not selected.
    pub fn renew(&mut self, probes: &mut Probes) -> Result<()> {
        const LISTINGS: usize = 3;
        let started = Instant::now();
        let is_needed =
            self.exited_with_anchors > MOST_EXITED || self.members.values().any(|it| !it.is_selected);
        if !is_needed || !self.renewing.wait(started).is_zero() {
            return Ok(());
        }
        self.renewing.start_round(started);
        let old = probes.take_anchors();
        let mut fresh: Vec<u32> = self.members.keys().copied().filter(|pid| self.covers(*pid)).collect();
        let mut done = HashSet::new();
        // A child that is forked meanwhile has its parent's new anchors, or shows in the next listing.
        for _ in 0..LISTINGS {
            probes.extend(&fresh)?;
            done.extend(fresh);
            let unheard_of = |pid: &u32| !done.contains(pid) && !self.members.contains_key(pid);
            fresh = self.selection.among(procfs::pids().into_iter().filter(unheard_of));
        }
        drop(old);
        self.members.retain(|_, member| member.is_selected);
        self.members.values_mut().for_each(|member| member.has_own_anchors = true);
        (self.exited_with_anchors, self.anchored_ns) = (0, monotonic_ns());
        self.renewing.charge(started.elapsed());
        Ok(())
    }

    /// The gaps so far.
    pub fn caveats(&self) -> impl Iterator<Item = Note> {
        let longest = Duration::from_millis(self.longest_gap_ns.div_ceil(1_000_000));
        let late =
            (self.probed_late > 0).then_some(Note::ProbedLate { processes: self.probed_late, longest });
        let unprobed = self.exited_first + self.waiting.values().flatten().count() as u64;
        late.into_iter().chain(Note::unless_zero(Note::NeverProbed, unprobed))
    }
}
