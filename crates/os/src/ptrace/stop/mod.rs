//! The one way to stop a process. The process cannot tell, but for the time that passes.
//!
//! A thread that stays asleep in the kernel changes no memory, so one that would notice a stop is spared, and
//! its counts of context switches show that it slept on. The others are stopped with ptrace, and their calls then go on.
//!
//! The kernel does not drop a signal that a traced thread ignores, and wakes another thread for it if that one is
//! stopped. So the spared threads are traced too, and the call of one that wakes is repaired like any other.
//!
//! If heaptrace is killed, the kernel lets every thread go. Stops are never collected with `wait`, so a signal that one
//! holds back stays with its thread, and a process that was stopped stays stopped.

mod activity;
mod bpf_registers;
mod effect;
mod limited;
mod stopped;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CapabilitySet;

pub(crate) use self::activity::{Activity, ThreadState};
pub use self::effect::Effect;
pub(crate) use self::limited::LimitedStop;
pub use self::limited::{Need, StopOutcome};
pub(super) use self::stopped::Stopped;
use super::{OPTIONS, Tracee};
use crate::elf::headers::machine_of;
use crate::own::privilege;
use crate::own::scheduling;
use crate::process::{Status, Waiting};
use crate::procfs::Proc;
use crate::ptrace::Busy;
/// How long stopped threads are kept waiting for one that is in the middle of a transfer to fall asleep.
const TRANSFER_WAIT: Duration = Duration::from_millis(10);
pub(super) const POLL: Duration = Duration::from_micros(20);

/// Threads that run are stopped, and so are those that have just run and will again. This chooses among the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    /// Stop the sleepers on which that has this effect at worst.
    pub sleepers: Option<Effect>,
    /// About how long the stop will last.
    pub expected: Duration,
    /// Give up if the threads have not stopped by then.
    pub limit: Option<Duration>,
}

/// It belongs to the thread that made it, which [`as_tracer`](super::as_tracer) provides. Dropping it lets the threads go.
#[derive(Default)]
pub(super) struct Stop {
    pid: u32,
    pub plan: Plan,
    pub threads: Vec<Stopped>,
    /// Each as it was last seen.
    pub spared: BTreeMap<u32, ThreadState>,
    /// Interrupted, and not yet known to have stopped.
    pending: Vec<ThreadState>,
    /// What [`Stop::prepare`] saw.
    states: BTreeMap<u32, ThreadState>,
    activity: Activity,
    /// A thread that was being traced before, and is left stopped at the end.
    held: Option<Tracee>,
    /// When the first thread was interrupted.
    since: Option<Instant>,
}

impl Stop {
    /// Watches the threads for a moment, and stops none.
    pub fn prepare(pid: u32, plan: Plan, activity: Activity) -> Result<Self> {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        let (tids, mut stop) = (list(pid)?, Self::new(pid, plan, activity));
        stop.activity.cpu = tids.iter().find_map(|tid| machine_of(*tid).ok()).unwrap_or_default().cpu;
        stop.states = stop.activity.observe(&tids, plan)?;
        Ok(stop)
    }

    /// Stops every thread of a process that is starting, of which this thread holds one already.
    pub fn around(held: Tracee) -> Result<Self> {
        let mut stop = Self::new(held.0, Plan::default(), Activity::default());
        stop.held = Some(held);
        stop.hold().map(|()| stop)
    }

    /// Stops the threads that the plan names.
    pub fn hold(&mut self) -> Result<()> {
        let (mut known, begun) = (BTreeSet::new(), Instant::now());
        let is_chosen = |stop: &Self, tid: &u32| {
            stop.states.get(tid).is_none_or(|look| stop.activity.may_stop(look, stop.plan))
        };
        let stops_any = self.since.is_some() || self.states.keys().any(|tid| is_chosen(self, tid));
        if stops_any {
            // To these a stop does less than a signal that wakes them may.
            self.plan.sleepers = self.plan.sleepers.max(Some(Effect::Repaired));
        }
        // A thread may start another before it stops, so go on until a listing shows no new one.
        loop {
            let (mut tids, before) = (list(self.pid)?, known.len());
            known.extend(tids.iter().copied());
            let (activity, spared) = (&self.activity, self.spared.len());
            if begun.elapsed() < TRANSFER_WAIT {
                self.spared.retain(|tid, look| !activity.is_transferring(*tid) || look.has_slept());
            }
            if known.len() == before {
                if self.spared.len() == spared {
                    break;
                }
                std::thread::sleep(POLL);
            }
            ensure!(!self.is_overdue(), Busy("its threads do not stop in the time that is allowed"));
            let stopped: BTreeSet<u32> = self.threads.iter().map(|thread| thread.tracee.0).collect();
            tids.retain(|tid| !stopped.contains(tid) && !self.spared.contains_key(tid));
            tids.sort_by_cached_key(|tid| is_chosen(self, tid));
            for tid in tids {
                self.stop_or_spare(tid)?;
                if stops_any && self.spared.get(&tid).is_some_and(|look| look.effect == Effect::Delayed) {
                    let _ = Tracee(tid).seize(OPTIONS);
                }
            }
            self.settle()?;
        }
        Ok(())
    }

    /// Stops the spared threads that have woken, or spares them again. False if there were none.
    pub fn hold_woken(&mut self) -> Result<bool> {
        let before = self.spared.len();
        self.spared.retain(|_, look| look.has_slept());
        if self.spared.len() == before { Ok(false) } else { self.hold().map(|()| true) }
    }

    /// Stops the one spared thread that would notice least, if that has this effect at `worst`.
    pub fn hold_one_more(&mut self, worst: Effect) -> Result<()> {
        let sleepers = self.spared.values().filter(|look| look.waiting.is_some());
        let Some(tid) = sleepers.min_by_key(|look| look.effect).map(|look| look.tid) else { return Ok(()) };
        self.spared.remove(&tid);
        let usual = self.plan.sleepers.replace(worst);
        let outcome = self.stop_or_spare(tid).and_then(|()| self.settle());
        self.plan.sleepers = usual;
        outcome
    }

    /// Zero while no thread has been stopped.
    pub fn pause(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn new(pid: u32, plan: Plan, mut activity: Activity) -> Self {
        activity.pid = pid;
        let mut stop = Self::default();
        (stop.pid, stop.plan, stop.activity) = (pid, plan, activity);
        stop
    }

    fn is_overdue(&self) -> bool {
        self.plan.limit.is_some_and(|limit| self.pause() >= limit)
    }

    fn stop_or_spare(&mut self, tid: u32) -> Result<()> {
        let (pid, tracee) = (self.pid, Tracee(tid));
        let mut seen = match self.states.remove(&tid) {
            Some(look) => Some(look),
            None => self.activity.look(tid)?,
        };
        let is_chosen =
            |stop: &Self, look: &ThreadState| stop.held.is_some() || stop.activity.may_stop(look, stop.plan);
        if let Some(look) = seen.filter(|look| is_chosen(self, look)) {
            ensure!(!self.is_overdue(), Busy("its threads do not stop in the time that is allowed"));
            if self.held != Some(tracee) && !self.seize(tracee)? {
                return Ok(());
            }
            // Otherwise a thread that still runs could take this one's CPU, while the rest wait.
            scheduling::use_realtime_policy();
            // The last thing before the interruption, since it may have entered another call.
            if Waiting::of(pid, tid) != look.waiting {
                seen = self.activity.look(tid)?;
            }
            if let Some(look) = seen.filter(|now| now.waiting == look.waiting || is_chosen(self, now)) {
                self.since.get_or_insert_with(Instant::now);
                // This fails only for a thread that has exited, which the wait for it notices.
                let _ = tracee.interrupt();
                self.activity.discount_stop(tid);
                self.pending.push(look);
                return Ok(());
            }
        }
        self.spared.extend(seen.map(|look| (tid, look)));
        Ok(())
    }

    /// False if the thread has exited.
    fn seize(&self, tracee: Tracee) -> Result<bool> {
        let Err(error) = tracee.seize(OPTIONS) else { return Ok(true) };
        match Status::if_alive(self.pid, tracee.0)?.map(|status| status.tracer) {
            None => Ok(false),
            // Its memory takes the same right. A thread is refused while another runs a new program.
            Some(0) if Proc::of(self.pid).memory().is_ok() && !Proc::own().status()?.seccomp => {
                bail!(Busy("it keeps running other programs"))
            }
            Some(0) if privilege::held().contains(CapabilitySet::SYS_PTRACE) => {
                bail!(Busy(
                    "it keeps running other programs, or a security policy forbids heaptrace to stop it"
                ))
            }
            Some(0) => bail!("it cannot be stopped ({error}); {}", privilege::remedy_for_ptrace()),
            Some(tracer) if tracer == rustix::thread::gettid().as_raw_pid() as u32 => Ok(true),
            Some(_) => bail!(Busy("a debugger or another tracer is attached to it")),
        }
    }

    fn settle(&mut self) -> Result<()> {
        let deadline = self.since.zip(self.plan.limit).and_then(|(since, limit)| since.checked_add(limit));
        self.pending.reverse();
        while let Some(look) = self.pending.last() {
            let stopped = Stopped::settle(Tracee(look.tid), look.waiting, deadline)?;
            self.threads.extend(stopped);
            self.pending.pop();
        }
        Ok(())
    }

    /// Lets the threads go, and tells for how long they were stopped. If the tracer `exits` next, it is left to that,
    /// since the kernel then resumes them all at once.
    pub fn release(&mut self, exits: bool) -> Duration {
        let is_stopped = self.since.is_some();
        self.spared.retain(|_, look| is_stopped && look.effect == Effect::Delayed);
        self.interrupt_woken();
        let detaches = !exits || !self.pending.is_empty() || !self.spared.is_empty();
        for thread in std::mem::take(&mut self.threads) {
            if self.held == Some(thread.tracee) {
                continue;
            }
            thread.prepare_release();
            if detaches {
                thread.tracee.detach();
            }
        }
        let (pause, since) = (self.pause(), Instant::now());
        self.interrupt_woken();
        self.spared.clear();
        // A thread that was interrupted too late must still have its call put right. No other waits for it now.
        while self.pending.iter().any(|look| Tracee(look.tid).may_yet_stop(since.elapsed())) {
            std::thread::sleep(POLL);
            self.detach_arrivals();
        }
        self.pending.clear();
        self.since = None;
        if !exits {
            scheduling::use_normal_policy();
        }
        pause
    }

    /// Another thread may take the signal for which a spared one was woken, and that one would then not stop.
    fn interrupt_woken(&mut self) {
        let (pid, activity) = (self.pid, &self.activity);
        let has_woken = |tid: &u32, _: &mut ThreadState| {
            Tracee(*tid).trap().is_some()
                || (!activity.is_transferring(*tid) && Waiting::of(pid, *tid).is_none())
        };
        let woken = self.spared.extract_if(.., has_woken).map(|(_, look)| look);
        self.pending.extend(
            woken.filter(|look| Tracee(look.tid).trap().is_some() || Tracee(look.tid).interrupt().is_ok()),
        );
    }

    fn detach_arrivals(&mut self) {
        self.pending.retain(|look| {
            Stopped::if_trapped(Tracee(look.tid), look.waiting).map(Stopped::detach).is_none()
        });
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        if self.since.is_some() {
            self.release(false);
        }
    }
}

fn list(pid: u32) -> Result<Vec<u32>> {
    Proc::of(pid).threads().context("its threads cannot be listed")
}
