//! What the threads of a process have been seen to do, which decides whether each may be stopped.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Effect, Plan};
use crate::machine::{Cpu, Thread};
use crate::process::{Status, Waiting};
use crate::procfs::Proc;

/// A call that began this recently may be made again from its start. It is then no later than a pause can make it.
const RECENT: Duration = Duration::from_millis(250);
/// For so long, what a thread was seen to do is what it is expected to do.
const REMEMBERED: Duration = Duration::from_secs(1);
/// A thread that runs is watched until it has had this much of a CPU, and for that long at most.
const WATCHED_ON_CPU: Duration = Duration::from_millis(2);
const LONGEST_WATCH: Duration = Duration::from_millis(50);
const BETWEEN_LOOKS: Duration = Duration::from_micros(100);

/// A thread at one moment.
#[derive(Clone, Copy)]
pub(crate) struct ThreadState {
    pid: u32,
    pub tid: u32,
    /// These two as in [`Status`].
    state: char,
    switches: [u64; 2],
    /// `None` while it runs, or waits for a CPU.
    pub waiting: Option<Waiting>,
    pub effect: Effect,
}

impl ThreadState {
    /// `None` if it has exited.
    pub fn of(pid: u32, cpu: Cpu, tid: u32) -> Result<Option<Self>> {
        let status = Status::if_alive(pid, tid).context("the state of its threads cannot be read")?;
        Ok(status.map(|status| {
            let waiting = Waiting::of(pid, tid);
            let effect =
                waiting.map_or(Effect::Unseen, |waiting| Effect::of(pid, tid, cpu, &status, &waiting));
            Self { pid, tid, state: status.state, switches: status.switches, waiting, effect }
        }))
    }

    /// What `/proc` tells of its registers.
    pub fn thread(&self) -> Thread {
        let (stack_pointer, program_counter) =
            self.waiting.map(|at| (at.stack_pointer, at.program_counter)).unzip();
        Thread { tid: self.tid, stack_pointer, program_counter, ..Thread::default() }
    }

    /// It was asleep then, and has not run since.
    pub fn has_slept(&self) -> bool {
        // A thread that has run is running still, or has left its CPU once more.
        let is_same =
            |now: Status| now.state != 'R' && (now.state, now.switches) == (self.state, self.switches);
        self.waiting.is_some() && Status::of(self.pid, self.tid).is_some_and(is_same)
    }
}

#[derive(Default)]
pub(crate) struct Activity {
    pub(super) pid: u32,
    pub(super) cpu: Cpu,
    seen: BTreeMap<u32, Seen>,
}

struct Seen {
    at: Instant,
    /// How often it had gone to sleep by then.
    sleeps: u64,
    /// Its latest sleep began after this.
    asleep_after: Option<Instant>,
    /// When it was last in a call that a stop would cut short.
    in_transfer: Option<Instant>,
    /// When it was last watched as it ran, and made no such call.
    cleared: Option<Instant>,
}

fn is_within(time: Option<Instant>, age: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < age)
}

impl Activity {
    /// `None` if the thread has exited.
    pub(super) fn look(&mut self, tid: u32) -> Result<Option<ThreadState>> {
        let at = Instant::now();
        let Some(look) = ThreadState::of(self.pid, self.cpu, tid)? else { return Ok(None) };
        let sleeps = look.switches[0];
        let new = Seen { at, sleeps, asleep_after: None, in_transfer: None, cleared: None };
        let seen = self.seen.entry(tid).or_insert(new);
        if sleeps > seen.sleeps {
            (seen.asleep_after, seen.sleeps) = (Some(seen.at), sleeps);
        }
        if look.effect == Effect::CutShort && look.state != 'D' {
            seen.in_transfer = Some(at);
        }
        seen.at = at;
        Ok(Some(look))
    }

    /// Looks at each thread, and again at those of which one look says too little.
    pub(super) fn observe(&mut self, tids: &[u32], plan: Plan) -> Result<BTreeMap<u32, ThreadState>> {
        let listed: std::collections::BTreeSet<_> = tids.iter().collect();
        self.seen.retain(|tid, _| listed.contains(tid));
        let (begun, mut looks) = (Instant::now(), BTreeMap::new());
        self.update(tids, &mut looks)?;

        // The kernel does not tell which call a running thread is in. One that writes much is soon seen asleep in one.
        let is_unknown = |look: &&ThreadState| {
            look.waiting.is_none()
                && !self.is_transferring(look.tid)
                && !is_within(self.seen[&look.tid].cleared, REMEMBERED)
        };
        let proc = Proc::of(self.pid);
        let cpu_time = |tid| proc.thread(tid).cpu_time();
        let unknown = looks.values().filter(is_unknown);
        let mut running: Vec<_> = unknown.map(|look| (look.tid, cpu_time(look.tid), 0)).collect();
        while !running.is_empty() {
            const ENOUGH_SLEEPS: u32 = 8;
            std::thread::sleep(BETWEEN_LOOKS);
            self.update(&running.iter().map(|(tid, ..)| *tid).collect::<Vec<_>>(), &mut looks)?;
            running.retain_mut(|(tid, before, times_asleep)| {
                let Some(look) = looks.get(tid).filter(|_| !self.is_transferring(*tid)) else { return false };
                *times_asleep += u32::from(look.waiting.is_some());
                let is_cleared = *times_asleep >= ENOUGH_SLEEPS
                    || cpu_time(*tid).saturating_sub(*before) >= WATCHED_ON_CPU
                    || begun.elapsed() >= LONGEST_WATCH;
                self.seen.entry(*tid).and_modify(|seen| seen.cleared = is_cleared.then(Instant::now));
                !is_cleared
            });
        }

        // A thread that wakes within the length of the stop would probably wake during it too.
        let is_doubtful = |look: &&ThreadState| look.effect != Effect::CutShort && !self.may_stop(look, plan);
        let sleepers: Vec<u32> = looks.values().filter(is_doubtful).map(|look| look.tid).collect();
        if !sleepers.is_empty() && !plan.expected.is_zero() {
            std::thread::sleep(plan.expected.min(REMEMBERED).saturating_sub(begun.elapsed()));
            self.update(&sleepers, &mut looks)?;
        }
        Ok(looks)
    }

    fn update(&mut self, tids: &[u32], looks: &mut BTreeMap<u32, ThreadState>) -> Result<()> {
        for &tid in tids {
            match self.look(tid)? {
                Some(look) => looks.insert(tid, look),
                None => looks.remove(&tid),
            };
        }
        Ok(())
    }

    /// It has lately been in a call that a stop would cut short, so it may be in one whenever it runs.
    pub(super) fn is_transferring(&self, tid: u32) -> bool {
        self.seen.get(&tid).is_some_and(|seen| is_within(seen.in_transfer, REMEMBERED))
    }

    pub(super) fn may_stop(&self, look: &ThreadState, plan: Plan) -> bool {
        let recent = RECENT + 2 * plan.expected;
        let has_just_run =
            || self.seen.get(&look.tid).is_some_and(|seen| is_within(seen.asleep_after, recent));
        match (look.waiting, look.effect) {
            (None, _) => !self.is_transferring(look.tid),
            (_, Effect::CutShort) => false,
            (_, effect) => Some(effect) <= plan.sleepers || has_just_run(),
        }
    }

    /// A stop is a sleep, and so is the call that goes on after it. If they counted as signs of life, one stop after
    /// another could keep a time limit from ever running out.
    pub(super) fn discount_stop(&mut self, tid: u32) {
        self.seen.entry(tid).and_modify(|seen| seen.sleeps += 2);
    }
}
