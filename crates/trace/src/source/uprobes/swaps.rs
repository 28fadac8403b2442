//! Keeps followed children probed on kernels that swap inherited perf events, as those before Linux 6.12 do.
//!
//! A task whose events were all inherited passes them on as a clone of its own set, and the scheduler exchanges two
//! clones when it switches from one to the other (`context_equiv` in kernel/events/core.c). The first of the two tasks
//! to exit then closes the other's anchors, and that one's breakpoints go at their next hit.
//!
//! So each child is *secured* as soon as its fork is heard of: it gets anchors of its own, which stay with it and
//! make its set no clone. Nothing can make the child wait for that. The kernel's records of every task's start and
//! exit tell in which processes an exit may have come first, and the report names those.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_profile::Note;

use super::probes::Probes;
use crate::source::bpf::sideband::{Sideband, TaskChange, TaskEvent};

/// The kernel writes a record a little after it has copied or closed the events.
const RECORD_DELAY_NS: u64 = 2_000_000;

pub struct Swaps {
    sideband: Sideband,
    /// Records so new that an earlier one, of another CPU, may not have been read yet.
    unsettled: Vec<TaskEvent>,
    family: Family,
}

impl Swaps {
    pub fn watch() -> Result<Self> {
        Ok(Self { sideband: Sideband::of_tasks()?, unsettled: Vec::new(), family: Family::default() })
    }

    /// `has_anchors` knows the processes that have the probes, as far as their forks have been heard of.
    pub fn read(&mut self, has_anchors: impl Fn(u32) -> bool) {
        let now_ns = monotonic_ns();
        self.unsettled.extend(self.sideband.tasks());
        self.unsettled.sort_by_key(|event| event.time_ns);
        let settled = self.unsettled.partition_point(|event| event.time_ns <= now_ns);
        self.unsettled.drain(..settled).for_each(|event| self.family.take(event, &has_anchors));
    }

    /// For a child whose start has been [read](Self::read).
    pub fn secure(&mut self, pid: u32, forked_ns: u64, probes: &mut Probes) {
        let secured_ns = probes.secure(pid).then(monotonic_ns);
        self.family.heard_of(pid, forked_ns, secured_ns);
    }

    /// The process was there when the probes were attached, which gave it anchors of its own.
    pub fn attached(&mut self, pid: u32) {
        self.family.members.remove(&pid);
    }

    pub fn caveat(&self) -> Option<Note> {
        const MOST_NAMED: usize = 16;
        let in_doubt = &self.family.in_doubt;
        let pids = in_doubt.iter().take(MOST_NAMED).copied().collect();
        (!in_doubt.is_empty()).then_some(Note::ProbesSwapped { pids, has_more: in_doubt.len() > MOST_NAMED })
    }
}

/// A process that was forked during the trace. Any other was secured before it began.
struct Member {
    born_ns: u64,
    secured_ns: Option<u64>,
    tasks: u32,
    /// The process whose set of events this one's may be a clone of, which can be itself.
    origin: Option<u32>,
}

impl Member {
    fn was_secure_at(&self, time_ns: u64) -> bool {
        self.secured_ns.is_some_and(|secured_ns| secured_ns < time_ns)
    }
}

#[derive(Default)]
struct Family {
    members: HashMap<u32, Member>,
    in_doubt: BTreeSet<u32>,
    /// Records from before this time may be missing.
    lost_ns: u64,
}

impl Family {
    fn take(&mut self, TaskEvent { time_ns, change }: TaskEvent, has_anchors: impl Fn(u32) -> bool) {
        match change {
            TaskChange::Started { pid, parent, by_main_thread } => {
                if self.members.contains_key(&parent) || has_anchors(parent) {
                    self.start(pid, parent, by_main_thread, time_ns);
                }
            }
            TaskChange::Exited { pid } => self.exit(pid, time_ns),
            TaskChange::Lost => {
                self.lost_ns = time_ns;
                let exposed = self.members.iter().filter(|(_, it)| it.secured_ns.is_none());
                self.in_doubt.extend(exposed.map(|(pid, _)| pid));
                self.members.retain(|pid, _| has_anchors(*pid));
            }
        }
    }

    /// A thread has its own process as `parent`.
    fn start(&mut self, pid: u32, parent: u32, by_main_thread: bool, time_ns: u64) {
        let mut origin = (!by_main_thread).then_some(parent);
        if let Some(member) = self.members.get_mut(&parent) {
            member.tasks += u32::from(pid == parent);
            let delay_ns = if member.origin.is_some() { RECORD_DELAY_NS } else { 0 };
            if !member.was_secure_at(time_ns.saturating_sub(delay_ns)) {
                origin = Some(*member.origin.get_or_insert(parent));
                // The child copies the code, with whatever breakpoints are left in it.
                if self.in_doubt.contains(&parent) {
                    self.in_doubt.insert(pid);
                }
            }
        }
        if pid != parent {
            self.members.insert(pid, Member { born_ns: time_ns, secured_ns: None, tasks: 1, origin });
        }
    }

    /// Of one of the process's threads.
    fn exit(&mut self, pid: u32, time_ns: u64) {
        self.members.entry(pid).and_modify(|it| it.tasks = it.tasks.saturating_sub(1));
        let exiting = self.members.get(&pid);
        let may_have_swapped = |other: &Member| {
            other.origin == Some(pid)
                || exiting.is_some_and(|it| {
                    it.origin.is_some() && it.origin == other.origin && !it.was_secure_at(other.born_ns)
                })
        };
        let closed_ns = time_ns.saturating_sub(RECORD_DELAY_NS);
        let exposed = self.members.iter().filter(|(_, it)| it.tasks > 0 && !it.was_secure_at(closed_ns));
        self.in_doubt.extend(exposed.filter(|(_, it)| may_have_swapped(it)).map(|(pid, _)| pid));
        if exiting.is_some_and(|it| it.tasks == 0) {
            self.members.remove(&pid);
        }
    }

    fn heard_of(&mut self, pid: u32, forked_ns: u64, secured_ns: Option<u64>) {
        match self.members.get_mut(&pid) {
            Some(member) => member.secured_ns = secured_ns,
            None => self.in_doubt.extend((forked_ns < self.lost_ns).then_some(pid)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum Step {
        Fork(u32, u32),
        ForkInThread(u32, u32),
        Thread(u32),
        Secure(u32),
        Exit(u32),
        Lost,
    }
    use Step::*;

    /// The steps are a second apart. Process 1 is the target.
    fn in_doubt(steps: &[Step]) -> Vec<u32> {
        let mut family = Family::default();
        for (step, time_ns) in steps.iter().zip((1..).map(|second| second * 1_000_000_000)) {
            let change = match *step {
                Fork(parent, pid) => TaskChange::Started { pid, parent, by_main_thread: true },
                ForkInThread(parent, pid) => TaskChange::Started { pid, parent, by_main_thread: false },
                Thread(pid) => TaskChange::Started { pid, parent: pid, by_main_thread: true },
                Exit(pid) => TaskChange::Exited { pid },
                Lost => TaskChange::Lost,
                Secure(pid) => {
                    family.heard_of(pid, 1, Some(time_ns));
                    continue;
                }
            };
            family.take(TaskEvent { time_ns, change }, |pid| pid == 1);
        }
        family.in_doubt.into_iter().collect()
    }

    #[test]
    fn the_children_of_a_secured_process_are_safe_however_brief() {
        assert_eq!(in_doubt(&[Fork(1, 2), Fork(1, 3), Exit(2), Exit(1), Exit(3)]), [0; 0]);
        assert_eq!(in_doubt(&[Fork(1, 2), Secure(2), Fork(2, 3), Fork(2, 4), Exit(3), Exit(2)]), [0; 0]);
    }

    #[test]
    fn an_exit_puts_in_doubt_the_relatives_that_are_not_secured_yet() {
        assert_eq!(in_doubt(&[Fork(1, 2), Fork(2, 3), Fork(1, 4), Exit(3)]), [2]);
        assert_eq!(in_doubt(&[Fork(1, 2), Fork(2, 3), Secure(2), Exit(2)]), [3]);
        assert_eq!(in_doubt(&[Fork(1, 2), Fork(2, 3), Secure(2), Secure(3), Exit(3)]), [0; 0]);
        assert_eq!(in_doubt(&[Fork(1, 2), Fork(2, 3), Exit(3), Fork(2, 4)]), [2, 4]);
    }

    #[test]
    fn threads_swap_too() {
        assert_eq!(in_doubt(&[Fork(1, 2), Thread(2), Exit(2)]), [2]);
        assert_eq!(in_doubt(&[ForkInThread(1, 2), Exit(1)]), [2]);
        assert_eq!(in_doubt(&[ForkInThread(1, 2), Secure(2), ForkInThread(1, 3), Exit(2)]), [0; 0]);
    }

    #[test]
    fn other_processes_are_ignored_and_lost_records_leave_doubt() {
        assert_eq!(in_doubt(&[Fork(7, 8), Fork(8, 9), Exit(9)]), [0; 0]);
        assert_eq!(in_doubt(&[Fork(1, 2), Secure(2), Fork(1, 3), Lost, Secure(4)]), [3, 4]);
    }
}
