//! Some processes and their descendants, or those of a cgroup: which of them run, and how the others ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use heaptrace_os::cgroup::{Group, Groups};
use heaptrace_os::process;
use heaptrace_os::procfs::Proc;
use heaptrace_os::resident::{self, Monitor};
use heaptrace_profile::{Ending, Process, Totals};

use crate::args::target::Target;

pub struct Family {
    /// Those that were named. Of a service, those that it had at first whose parents are outside it.
    pub roots: Vec<u32>,
    /// If there is one, its processes are the members, and not the descendants.
    group: Option<Group>,
    /// Each with its start time, which tells it from a later one with its pid.
    members: BTreeMap<u32, (Process, Option<u64>)>,
    pub monitor: Monitor,
    /// How many had been killed for memory at the start, and in which group.
    kills: Option<(u64, Group)>,
}

impl Family {
    pub fn new(target: &Target) -> Self {
        let (roots, group) = match target {
            Target::Processes(roots) => (roots.clone(), None),
            Target::Service(_, group) => {
                let all = BTreeSet::from_iter(target.pids());
                let is_root =
                    |pid: &u32| process::stat(*pid).is_some_and(|it| !all.contains(&(it.ppid as u32)));
                (all.iter().copied().filter(is_root).collect(), group.clone())
            }
        };
        let around = roots.first().map(|pid| Groups::around(*pid).all).unwrap_or_default();
        let kills = around.into_iter().find_map(|group| Some((group.kills()?, group)));
        let mut family = Self { roots, group, members: BTreeMap::new(), monitor: Monitor::default(), kills };
        family.add(family.roots.clone());
        family.list();
        family
    }

    pub fn is_cgroup(&self) -> bool {
        self.group.is_some()
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.members.values().map(|(process, _)| process)
    }

    pub fn runs(&self, pid: u32) -> bool {
        self.members.get(&pid).is_some_and(|(process, _)| !process.exited)
    }

    /// The roots come first.
    pub fn running(&self) -> Vec<u32> {
        let mut pids: Vec<u32> = self.members.keys().copied().filter(|pid| self.runs(*pid)).collect();
        pids.sort_by_key(|pid| !self.roots.contains(pid));
        pids
    }

    /// Adds the processes that have been started since.
    pub fn list(&mut self) {
        let known = self.running();
        let Some(group) = &self.group else {
            return self.add([process::descendants(&known), known].concat());
        };
        let listed = BTreeSet::from_iter(group.pids());
        // One that has moved to another cgroup is no longer the service's.
        self.members
            .retain(|pid, (it, _)| it.exited || listed.contains(pid) || resident::counters(*pid).is_none());
        self.add(listed.into_iter().collect());
    }

    pub fn add(&mut self, pids: Vec<u32>) {
        for pid in pids {
            let Some((status, live)) = process::Status::read(pid).ok().zip(Proc::live(pid)) else { continue };
            let (name, command) = (status.name, live.command_line().unwrap_or_default());
            let member = Process { pid, name, command, totals: Totals::zero(true), ..Process::default() };
            self.members.insert(pid, (member, process::start_time(pid)));
        }
    }

    /// Forgets the descendants that have exited, but for those that are `wanted`.
    pub fn prune(&mut self, wanted: impl Fn(&u32) -> bool) {
        self.members.retain(|pid, (process, _)| !process.exited || self.roots.contains(pid) || wanted(pid));
    }

    pub fn sample(&mut self) {
        for (member, started) in self.members.values_mut().filter(|(member, _)| !member.exited) {
            member.exited =
                resident::counters(member.pid).is_none() || process::start_time(member.pid) != *started;
        }
        self.monitor.sample(&self.running());
    }

    /// A kill is counted, and a process's memory is gone, before the probes see its exit.
    pub async fn await_exits(&self) {
        const LONGEST: Duration = Duration::from_secs(5);
        let (mut ending, begun) = (Vec::from_iter(self.members.keys().copied()), Instant::now());
        while !ending.is_empty() && begun.elapsed() < LONGEST {
            tokio::time::sleep(Duration::from_millis(5)).await;
            ending.retain(|pid| process::is_ending(*pid));
        }
    }

    /// With no probe, only the cgroup's count tells of a kill. The kernel picks the largest process.
    pub fn endings(&self) -> Vec<Ending> {
        let killed = self.kills.as_ref().and_then(|(before, group)| group.kills()?.checked_sub(*before));
        let mut ended: Vec<_> = self.processes().filter(|process| process.exited).collect();
        ended.sort_by_key(|process| std::cmp::Reverse(self.monitor.last(process.pid).map(|it| it.bytes())));
        let ending = |(rank, process): (u64, &Process)| Ending {
            pid: process.pid,
            name: process.name.clone(),
            out_of_memory: Some(rank) < killed,
            ..Ending::default()
        };
        (0..).zip(ended).map(ending).collect()
    }
}
