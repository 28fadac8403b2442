//! What the threads of a process have been seen to do, which decides whether each may be stopped.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Effect, Plan};
use crate::memory::{Cpu, Thread};
use crate::process::tasks::{self, Status, Waiting};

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
pub struct Look {
    pub tid: u32,
    status: Status,
    /// `None` while it runs, or waits for a CPU.
    pub waiting: Option<Waiting>,
    pub effect: Effect,
}

impl Look {
    /// `None` if it has exited.
    pub fn of(pid: u32, cpu: Cpu, tid: u32) -> Result<Option<Self>> {
        let status = Status::read(pid, tid).context("the state of its threads cannot be read")?;
        Ok(status.map(|status| {
            let waiting = Waiting::of(pid, tid);
            let effect =
                waiting.map_or(Effect::Unseen, |waiting| Effect::of(pid, tid, cpu, &status, &waiting));
            Self { tid, status, waiting, effect }
        }))
    }

    /// What `/proc` tells of its registers.
    pub fn thread(&self) -> Thread {
        let (stack_pointer, program_counter) =
            self.waiting.map(|at| (at.stack_pointer, at.program_counter)).unzip();
        Thread { tid: self.tid, stack_pointer, program_counter, ..Thread::default() }
    }

    /// It was asleep then, and has not run since.
    pub fn has_slept(&self, pid: u32) -> bool {
        self.waiting.is_some()
            && Status::of(pid, self.tid).is_some_and(|now| now.has_slept_since(&self.status))
    }
}

#[derive(Default)]
pub struct Activity(BTreeMap<u32, Seen>);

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
    pub(super) fn look(&mut self, pid: u32, cpu: Cpu, tid: u32) -> Result<Option<Look>> {
        let at = Instant::now();
        let Some(look) = Look::of(pid, cpu, tid)? else { return Ok(None) };
        let sleeps = look.status.sleeps;
        let new = Seen { at, sleeps, asleep_after: None, in_transfer: None, cleared: None };
        let seen = self.0.entry(tid).or_insert(new);
        if sleeps > seen.sleeps {
            (seen.asleep_after, seen.sleeps) = (Some(seen.at), sleeps);
        }
        if look.effect == Effect::CutShort && look.status.state != 'D' {
            seen.in_transfer = Some(at);
        }
        seen.at = at;
        Ok(Some(look))
    }

    /// Looks at each thread, and again at those of which one look says too little.
    pub(super) fn observe(
        &mut self,
        pid: u32,
        cpu: Cpu,
        tids: &[u32],
        plan: Plan,
    ) -> Result<BTreeMap<u32, Look>> {
        let listed: std::collections::BTreeSet<_> = tids.iter().collect();
        self.0.retain(|tid, _| listed.contains(tid));
        let (begun, mut looks) = (Instant::now(), BTreeMap::new());
        self.update(pid, cpu, tids, &mut looks)?;

        // The kernel does not tell which call a running thread is in. One that writes much is soon seen asleep in one.
        let is_unknown = |look: &&Look| {
            look.waiting.is_none()
                && !self.is_transferring(look.tid)
                && !is_within(self.0[&look.tid].cleared, REMEMBERED)
        };
        let mut running: Vec<_> = looks
            .values()
            .filter(is_unknown)
            .map(|look| (look.tid, tasks::cpu_time(pid, look.tid), 0))
            .collect();
        while !running.is_empty() {
            const ENOUGH_SLEEPS: u32 = 8;
            std::thread::sleep(BETWEEN_LOOKS);
            self.update(pid, cpu, &running.iter().map(|(tid, ..)| *tid).collect::<Vec<_>>(), &mut looks)?;
            running.retain_mut(|(tid, before, times_asleep)| {
                let Some(look) = looks.get(tid).filter(|_| !self.is_transferring(*tid)) else { return false };
                *times_asleep += u32::from(look.waiting.is_some());
                let is_cleared = *times_asleep >= ENOUGH_SLEEPS
                    || tasks::cpu_time(pid, *tid).saturating_sub(*before) >= WATCHED_ON_CPU
                    || begun.elapsed() >= LONGEST_WATCH;
                self.0.entry(*tid).and_modify(|seen| seen.cleared = is_cleared.then(Instant::now));
                !is_cleared
            });
        }

        // A thread that wakes within the length of the stop would probably wake during it too.
        let is_doubtful = |look: &&Look| look.effect != Effect::CutShort && !self.may_stop(look, plan);
        let sleepers: Vec<u32> = looks.values().filter(is_doubtful).map(|look| look.tid).collect();
        if !sleepers.is_empty() && !plan.expected.is_zero() {
            std::thread::sleep(plan.expected.min(REMEMBERED).saturating_sub(begun.elapsed()));
            self.update(pid, cpu, &sleepers, &mut looks)?;
        }
        Ok(looks)
    }

    fn update(&mut self, pid: u32, cpu: Cpu, tids: &[u32], looks: &mut BTreeMap<u32, Look>) -> Result<()> {
        for &tid in tids {
            match self.look(pid, cpu, tid)? {
                Some(look) => looks.insert(tid, look),
                None => looks.remove(&tid),
            };
        }
        Ok(())
    }

    /// It has lately been in a call that a stop would cut short, so it may be in one whenever it runs.
    pub(super) fn is_transferring(&self, tid: u32) -> bool {
        self.0.get(&tid).is_some_and(|seen| is_within(seen.in_transfer, REMEMBERED))
    }

    pub(super) fn may_stop(&self, look: &Look, plan: Plan) -> bool {
        let recent = RECENT + 2 * plan.expected;
        let has_just_run = || self.0.get(&look.tid).is_some_and(|seen| is_within(seen.asleep_after, recent));
        match (look.waiting, look.effect) {
            (None, _) => !self.is_transferring(look.tid),
            (_, Effect::CutShort) => false,
            (_, effect) => Some(effect) <= plan.sleepers || has_just_run(),
        }
    }

    /// A stop is a sleep, and so is the call that goes on after it. If they counted as signs of life, one stop after
    /// another could keep a time limit from ever running out.
    pub(super) fn discount_stop(&mut self, tid: u32) {
        self.0.entry(tid).and_modify(|seen| seen.sleeps += 2);
    }
}
