//! The processes and threads of a service: what they are, and who started them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use heaptrace_profile::service::{Estimates, Owner, Population, growth};

use super::cached::Stat;
use crate::process::{self, Status};
use crate::procfs::{self, Proc, number_after};

const KERNEL_STACK: u64 = if cfg!(target_pointer_width = "64") { 16 << 10 } else { 8 << 10 };
const MOST_ENTRIES: usize = 10;
/// The threads of a process with fewer are not listed.
const FEW_THREADS: u64 = 10;

struct Member {
    status: Status,
    parent: u32,
    threads: u64,
    /// From disks and to them.
    transfers: [u64; 2],
    /// By name, with no number at its end.
    thread_names: BTreeMap<String, u64>,
}

/// By pid, with the children that have ended and were not waited for.
#[derive(Default)]
pub struct Members(BTreeMap<u32, Member>);

impl Members {
    pub fn read(pids: &[u32], deadline: Instant) -> Self {
        let read = |pid: u32| {
            let (proc, stat) = (Proc::live(pid).unwrap_or(Proc::of(pid)), process::stat(pid)?);
            let (transfers, threads) = (proc.text("io"), stat.num_threads as u64);
            let mut thread_names = BTreeMap::new();
            let listed = if threads >= FEW_THREADS { process::threads(pid) } else { Vec::new() };
            let in_time = listed.into_iter().take_while(|_| Instant::now() < deadline);
            for name in in_time.filter_map(|tid| Proc::of(pid).thread(tid).name()) {
                let name = String::from_utf8_lossy(&name);
                *thread_names
                    .entry(name.trim_end_matches(|it: char| !it.is_alphabetic()).into())
                    .or_default() += 1;
            }
            let transfers =
                ["read_bytes:", "write_bytes:"].map(|name| number_after(&transfers, name).unwrap_or(0));
            Some((
                pid,
                Member {
                    status: proc.status().ok()?,
                    parent: stat.ppid as u32,
                    threads,
                    transfers,
                    thread_names,
                },
            ))
        };
        let mut members = BTreeMap::from_iter(pids.iter().copied().filter_map(read));
        let is_zombie = |pid: &u32| {
            process::stat(*pid).is_some_and(|it| it.state == 'Z' && members.contains_key(&(it.ppid as u32)))
        };
        let zombies = Vec::from_iter(procfs::pids().into_iter().filter(is_zombie).filter_map(read));
        members.extend(zombies);
        Self(members)
    }

    /// Those that run.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter(|(_, it)| !it.status.dead).map(|(pid, _)| *pid)
    }

    pub fn has_user(&self, uid: u32) -> bool {
        self.0.values().any(|it| it.status.uid == uid)
    }

    pub fn owner(&self, pid: u32) -> Owner {
        Owner { pid, name: self.0.get(&pid).map(|it| it.status.name.clone()).unwrap_or_default() }
    }

    /// The bytes of the shared memory that they map. Only root may follow a mapping to its file.
    fn segments(&self, deadline: Instant) -> u64 {
        let mut segments = BTreeMap::new();
        let users = self.0.iter().filter(|(_, it)| it.status.sizes.shared > 0);
        for proc in users.take_while(|_| Instant::now() < deadline).filter_map(|(pid, _)| Proc::live(*pid)) {
            let mut own = BTreeMap::<_, (u64, u64)>::new();
            for mapping in proc.mappings().into_iter().flatten().filter(|it| it.is_shared_memory()) {
                if let Some(stat) = Stat::of(&proc.mapped_file(mapping.range())) {
                    own.entry(stat.id).or_insert((stat.allocated, 0)).1 += mapping.end - mapping.start;
                }
            }
            for (id, (allocated, mapped)) in own {
                let most = segments.entry(id).or_insert(0);
                *most = allocated.min(mapped).max(*most);
            }
        }
        segments.values().sum()
    }

    pub fn estimates(&self, deadline: Instant) -> Estimates {
        let sum = |figure: fn(&Member) -> u64| self.0.values().map(figure).sum::<u64>();
        Estimates {
            mapped_shmem: sum(|it| it.status.sizes.shared),
            segments: self.segments(deadline),
            page_tables: sum(|it| it.status.sizes.page_tables),
            stacks: sum(|it| it.threads) * KERNEL_STACK,
            ..Estimates::default()
        }
    }

    fn most(&self, figure: impl Fn(u32, &Member) -> u64) -> Option<(Owner, u64)> {
        let (bytes, pid) = self.0.iter().map(|(pid, it)| (figure(*pid, it), *pid)).max()?;
        (bytes > 0).then(|| (self.owner(pid), bytes))
    }

    /// Who read most, and who wrote most.
    pub fn busiest_since(&self, first: &Self) -> [Option<(Owner, u64)>; 2] {
        [0, 1].map(|at| {
            self.most(|pid, it| {
                growth([first.0.get(&pid).map_or(0, |it| it.transfers[at]), it.transfers[at]])
            })
        })
    }

    pub fn largest_page_tables(&self) -> Option<(Owner, u64)> {
        self.most(|_, it| it.status.sizes.page_tables)
    }

    pub fn programs_since(&self, first: &Self) -> Vec<Population> {
        let mut all = BTreeMap::<_, (Population, BTreeMap<u32, u64>)>::new();
        for (at, members) in [first, self].into_iter().enumerate() {
            for (pid, Member { status, parent, .. }) in &members.0 {
                let parents_name = members.0.get(parent).map(|it| &it.status.name);
                let (population, parents) = all.entry((&status.name, parents_name)).or_default();
                population.count[at] += 1;
                population.bytes[at] += status.sizes.anonymous;
                if at == 1 {
                    population.zombies += u64::from(status.dead);
                    if population.name.is_empty() {
                        let command = Proc::of(*pid).command_line().filter(|it| it.contains(' '));
                        population.name = command.unwrap_or(status.name.clone());
                    }
                    if parents_name.is_some() {
                        *parents.entry(*parent).or_default() += 1;
                    }
                }
            }
        }
        ranked(all.into_values().map(|(population, parents)| Population {
            started_by: parents.into_iter().max_by_key(|(_, count)| *count).map(|(pid, _)| self.owner(pid)),
            ..population
        }))
    }

    pub fn threads_since(&self, first: &Self) -> Vec<Population> {
        let before = |pid, name: &String| match first.0.get(pid) {
            // Its few threads were not listed.
            Some(it) if it.thread_names.is_empty() && it.status.name.starts_with(name.as_str()) => it.threads,
            Some(it) => it.thread_names.get(name).copied().unwrap_or(0),
            None => 0,
        };
        let old = self.0.iter().filter(|(pid, _)| first.0.contains_key(pid));
        ranked(old.flat_map(|(pid, member)| {
            member.thread_names.iter().map(move |(name, count)| Population {
                name: name.clone(),
                started_by: Some(self.owner(*pid)),
                count: [before(pid, name), *count],
                ..Population::default()
            })
        }))
    }
}

fn ranked(all: impl Iterator<Item = Population>) -> Vec<Population> {
    let mut all = Vec::from_iter(all.filter(|it| it.count[1] > 0));
    all.sort_by_key(|it| Reverse((it.gain(), it.count[1])));
    all.truncate(MOST_ENTRIES);
    all
}
