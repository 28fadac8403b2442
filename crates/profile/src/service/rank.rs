//! Which part of a service's memory is the answer, and which service of a host to examine.

use std::cmp::Reverse;

use serde::Serialize;

use super::{Charge, Incomplete, KernelPart, Population, Service, growth};
use crate::Kind;
use crate::diagnosis::MUCH;

/// The kernel keeps a cgroup's figures in batches for each CPU, so a smaller change may be none.
const LEAST: u64 = 2 << 20;
/// From so many on, processes of one program are an answer though no more come.
const CROWD: u64 = 100;
/// What a process or a thread takes in the kernel at most, beyond its stack and its page tables.
const TASK_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// The answer comes first. [`Kind::Anonymous`] stands for all the resident memory of processes.
    pub parts: Vec<(Kind, u64)>,
    /// The figures are growth, and not sizes.
    pub by_growth: bool,
}

impl Service {
    /// `resident` is how much the watched processes have grown, if that is more than noise.
    pub fn rank(&self, resident: u64) -> Ranking {
        let total = self.cgroup.as_ref().map_or(0, |it| it.end.bytes);
        // Version 1 does not charge for the buffers of TCP.
        let has_all_sockets = self.cgroup.as_ref().is_some_and(|it| it.version == 2);
        let figures = |figure: fn([u64; 2]) -> u64, resident: u64, tasks: u64| {
            let of = |kind| self.cgroup.as_ref().map_or(0, |it| figure(it.of(kind)));
            let charged =
                self.cgroup.iter().map(|it| figure([&it.start, &it.end].map(Charge::resident_bytes)));
            // What new processes and threads take in the kernel counts with them.
            let of_tasks = self.cgroup.as_ref().filter(|_| tasks > 0).map_or(0, |group| {
                let part =
                    |part| figure([&group.start, &group.end].map(|it| *it.kernel.get(&part).unwrap_or(&0)));
                let known = part(KernelPart::PageTables).saturating_add(part(KernelPart::Stacks));
                known.saturating_add(tasks.saturating_mul(TASK_BYTES)).min(of(Kind::Kernel))
            });
            vec![
                (Kind::Anonymous, charged.fold(resident, u64::max).saturating_add(of_tasks)),
                (Kind::PageCache, of(Kind::PageCache)),
                (Kind::Tmpfs, of(Kind::Tmpfs)),
                (
                    Kind::Sockets,
                    of(Kind::Sockets).max(if has_all_sockets { 0 } else { figure(self.socket_bytes) }),
                ),
                (Kind::Kernel, of(Kind::Kernel) - of_tasks),
                (Kind::Unexplained, of(Kind::Unexplained)),
            ]
        };
        let piles = [self.processes.first(), self.threads.first()].into_iter().flatten();
        let mut parts = figures(growth, resident, piles.map(Population::gain).filter(|it| *it >= 10).sum());
        // The kernel's batches show as unexplained, and there is one for each CPU.
        let is_sampled = self.incomplete.contains(&Incomplete::SampledDescriptors);
        let is_noise = |kind, bytes| match kind {
            Kind::Unexplained => bytes < MUCH.max(total / 33),
            Kind::Sockets | Kind::Kernel => is_sampled && bytes < self.socket_bytes[1] / 20,
            _ => false,
        };
        parts.retain(|&(kind, bytes)| {
            (kind == Kind::Anonymous && resident > 0)
                || (bytes >= LEAST.max(total / 1000) && !is_noise(kind, bytes))
        });
        let by_growth = !parts.is_empty();
        if !by_growth && self.cgroup.is_some() {
            parts = figures(|[_, end]| end, 0, self.crowd().map_or(0, |it| it.count[1]));
            parts.retain(|&(kind, bytes)| kind == Kind::Anonymous || bytes >= MUCH);
        }
        parts.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let least = parts.first().map_or(0, |(_, most)| most / if by_growth { 8 } else { 4 });
        // Caches come and go in bulk, and must not hide what the kernel cannot take back.
        let is_led_by_cache = by_growth && parts[0].0 == Kind::PageCache;
        parts.retain(|(_, bytes)| *bytes >= least || is_led_by_cache);
        // What could cause a kill comes first, unless it is small beside the cache. Files bring kernel memory with them.
        let is_urgent = |&(kind, bytes): &(Kind, u64)| {
            [Kind::Anonymous, Kind::Tmpfs, Kind::Sockets].contains(&kind) && bytes >= least.max(LEAST)
        };
        if let Some(at) = parts.iter().position(is_urgent).filter(|_| is_led_by_cache) {
            parts[..=at].rotate_right(1);
        }
        parts.truncate(3);
        Ranking { parts, by_growth }
    }

    /// The program whose processes grow in number and not in size. Of all the resident growth, the processes that were
    /// there from the start have `of_old`.
    pub fn pile(&self, resident: u64, of_old: u64) -> Option<&Population> {
        let most = self.processes.first()?;
        let [before, now] = [0, 1].map(|at| most.bytes[at] / most.count[at].max(1));
        // A few more may be requests that are under way, unless they are like the old ones and make the service grow.
        let are_two_enough = resident <= now.saturating_mul(3);
        let least = if resident > 0 && most.count[0] > 0 { 3 - u64::from(are_two_enough) } else { 10 };
        let has_same_size = most.count[0] == 0 || now <= before.saturating_mul(2).saturating_add(LEAST);
        (most.gain() >= (most.count[0] / 10).max(least)
            && has_same_size
            && (resident == 0 || of_old < resident / 2))
            .then_some(most)
    }

    /// The program that has very many processes, and most of the memory.
    pub fn crowd(&self) -> Option<&Population> {
        let all = self.processes.iter().map(|it| it.bytes[1]).fold(0, u64::saturating_add);
        self.processes.iter().find(|it| it.count[1] >= CROWD && it.bytes[1] >= all / 2)
    }
}

/// One line in the list of a host's services.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub name: String,
    /// The arguments of `why` that choose it.
    pub target: String,
    pub processes: u64,
    pub start: Charge,
    pub end: Charge,
    /// For memory, since its cgroup was made.
    pub kills: u64,
}

impl Summary {
    /// Of what the kernel cannot take back. Zero if it may be noise.
    pub fn growth(&self) -> u64 {
        let grown = growth([&self.start, &self.end].map(Charge::needed_bytes));
        if grown >= LEAST.max(self.end.bytes / 1000) { grown } else { 0 }
    }

    /// Its working set is at four fifths of its limit or more.
    pub fn is_near_limit(&self) -> bool {
        self.end.limit_bytes.is_some_and(|limit| self.end.working_set_bytes >= limit / 5 * 4)
    }

    /// Those near their limits come first, then those that grow, and then the largest.
    pub fn sort(all: &mut [Self]) {
        all.sort_by_key(|it| Reverse((it.is_near_limit(), it.growth(), it.end.working_set_bytes)));
    }
}

#[cfg(test)]
mod tests {
    use Kind::*;

    use super::*;
    use crate::service::Cgroup;

    /// Each part with its MiB at the start and at the end.
    fn ranked(parts: &[(Kind, [u64; 2])], resident: u64) -> (Vec<Kind>, bool) {
        let [start, end] = [0, 1].map(|at| Charge {
            bytes: parts.iter().map(|(_, mib)| mib[at] << 20).sum(),
            parts: parts.iter().map(|(kind, mib)| (*kind, mib[at] << 20)).collect(),
            ..Charge::default()
        });
        let service =
            Service { cgroup: Some(Cgroup { start, end, ..Cgroup::default() }), ..Service::default() };
        let Ranking { parts, by_growth } = service.rank(resident << 20);
        (parts.into_iter().map(|(kind, _)| kind).collect(), by_growth)
    }

    #[test]
    fn what_grew_comes_first_and_else_what_is_largest() {
        assert_eq!(ranked(&[(Anonymous, [900, 901]), (Tmpfs, [0, 40])], 0), (vec![Tmpfs], true));
        assert_eq!(ranked(&[(Anonymous, [10, 50]), (PageCache, [90, 50])], 40), (vec![Anonymous], true));
        assert_eq!(ranked(&[(Anonymous, [9, 9]), (PageCache, [90, 90])], 0), (vec![PageCache], false));
        assert_eq!(ranked(&[(Anonymous, [9, 9]), (Unexplained, [0, 4])], 0), (vec![Anonymous], false));
    }

    #[test]
    fn a_cache_hides_no_leak() {
        assert_eq!(
            ranked(&[(Anonymous, [9, 13]), (PageCache, [0, 24])], 4),
            (vec![Anonymous, PageCache], true)
        );
        assert_eq!(
            ranked(&[(Anonymous, [9, 10]), (PageCache, [0, 900])], 1),
            (vec![PageCache, Anonymous], true)
        );
    }

    #[test]
    fn more_processes_are_the_answer_only_if_they_are_no_larger() {
        let is_pile = |count, mib: [u64; 2], of_old: u64| {
            let processes =
                vec![Population { count, bytes: mib.map(|it| it << 20), ..Population::default() }];
            Service { processes, ..Service::default() }.pile(growth(mib) << 20, of_old << 20).is_some()
        };
        assert!(
            is_pile([4, 16], [40, 160], 0) && is_pile([0, 12], [0, 120], 0) && is_pile([0, 50], [0, 0], 0)
        );
        assert!(is_pile([3, 5], [30, 50], 0));
        assert!(!is_pile([4, 16], [40, 1600], 0), "each is ten times as large");
        assert!(
            !is_pile([4, 8], [40, 100], 40) && !is_pile([0, 4], [0, 64], 0) && !is_pile([4, 5], [40, 50], 0)
        );
    }
}
