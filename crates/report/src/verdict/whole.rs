//! Puts the verdict on resident memory in its place among the other parts of a service.

use heaptrace_profile::diagnosis::{Course, Diagnosis};
use heaptrace_profile::service::{Charge, Incomplete, Ranking, Service, growth};
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Kind, Verdict};

use super::Evidence;
use super::service::{Finding, finding, omission, population, who_has_sockets};

impl Evidence<'_> {
    /// The growth of resident memory, unless it is noise.
    fn resident_growth(&self, diagnosis: &Diagnosis) -> u64 {
        match diagnosis.course {
            Course::Grows => self.memory.growth(),
            Course::FillsFreeMemory | Course::GrowsSlowly => {
                diagnosis.parts.iter().map(|(_, bytes)| bytes).sum()
            }
            Course::Steady => 0,
        }
    }

    pub(super) fn ranking(&self, diagnosis: &Diagnosis) -> Ranking {
        self.service.map(|it| it.rank(self.resident_growth(diagnosis))).unwrap_or_default()
    }

    /// `verdict` is that of resident memory.
    pub(super) fn widen(&self, verdict: &mut Verdict, service: &Service, diagnosis: &Diagnosis) {
        let Ranking { mut parts, by_growth } = self.ranking(diagnosis);
        let mut own = Finding {
            sentences: vec![std::mem::take(&mut verdict.summary)],
            steps: std::mem::take(&mut verdict.next_steps),
        };
        let is_crowded = self.add_populations(&mut own, &mut verdict.kind, service, diagnosis);
        // With nothing else growing, what a holder has gained since a base or within a heap is still the answer.
        let has_news = is_crowded
            || diagnosis.course != Course::Steady
            || !diagnosis.counts.is_empty()
            || self.has_base
            || (verdict.kind == Kind::RuntimeHeap);
        let leads =
            if by_growth { self.has_base } else { has_news || service.name.is_none() || parts.is_empty() };
        let at = parts.iter().position(|(kind, _)| *kind == Kind::Anonymous);
        if !self.end.is_empty() && (leads || (at.is_none() && has_news && parts[0].0 != Kind::Sockets)) {
            let part = at.map_or((Kind::Anonymous, 0), |at| parts.remove(at));
            parts.insert(if leads { 0 } else { parts.len() }, part);
        }
        let (mut own, mut all) = (Some(own), Vec::new());
        for &(kind, amount) in &parts {
            // The cgroup's processes can grow while those that were watched do not.
            let is_of_others = by_growth
                && !is_crowded
                && self.resident_growth(diagnosis) < amount / 4
                && diagnosis.counts.is_empty();
            if kind == Kind::Anonymous && !self.end.is_empty() {
                all.extend(is_of_others.then(|| finding(service, kind, amount, true)));
                all.extend(own.take());
            } else if kind != Kind::Anonymous {
                all.push(finding(service, kind, amount, by_growth));
            }
        }
        if let Some((kind, _)) =
            parts.first().filter(|(kind, _)| ![Kind::Anonymous, Kind::Unexplained].contains(kind))
        {
            verdict.kind = *kind;
            let quiet =
                format!("No growth stood out in {}.", crate::words::time(self.elapsed.as_millis() as u64));
            all[0].sentences.extend((!by_growth).then_some(quiet));
        }
        if all.is_empty() {
            let size = bytes(service.cgroup.as_ref().map_or(0, |it| it.end.bytes));
            all.push(Finding {
                sentences: vec![format!("It has no process, and is charged for only {size}.")],
                steps: Vec::new(),
            });
        }
        let dropped = service
            .cgroup
            .iter()
            .map(|it| it.of(Kind::PageCache))
            .map(|[start, end]| growth([end, start]))
            .sum::<u64>();
        if by_growth && dropped >= (parts[0].1 / 2).max(1 << 20) {
            all[0].sentences.push(format!(
                "The total does not show all of that, since the page cache has shrunk by {}.",
                bytes(dropped)
            ));
        }
        let is_cut_short =
            |it: &&Incomplete| matches!(it, Incomplete::Files { kind, .. } if *kind == verdict.kind);
        all[0].sentences.extend(service.incomplete.iter().filter(is_cut_short).map(omission));
        verdict.summary = Vec::from_iter(all.iter().flat_map(|it| it.sentences.clone())).join(" ");
        for step in all.into_iter().flat_map(|it| it.steps) {
            verdict.next_steps.extend((!verdict.next_steps.contains(&step)).then_some(step));
        }
        verdict.service = service.clone();
    }

    /// Names the processes, threads and sockets that pile up. True if processes are the answer.
    fn add_populations(
        &self,
        own: &mut Finding,
        kind: &mut Kind,
        service: &Service,
        diagnosis: &Diagnosis,
    ) -> bool {
        let has_risen = |kind| diagnosis.counts.iter().any(|it| it.kind == kind);
        let of_old = self.end.iter().filter_map(|(pid, now)| {
            Some(growth([self.first.get(pid)?, now].map(|it| it.counters.anonymous + it.counters.shared)))
        });
        let grown = if diagnosis.course == Course::Grows { self.memory.growth() } else { 0 };
        let crowd = service.crowd().filter(|_| service.name.is_some() && diagnosis.course == Course::Steady);
        if let Some(pile) = service.pile(grown, of_old.sum()).or(crowd) {
            let Finding { mut sentences, steps } = population(pile, "processes");
            // New processes map the same files as the old ones.
            let charged =
                service.cgroup.as_ref().map(|it| growth([&it.start, &it.end].map(Charge::needed_bytes)));
            let grown = charged.unwrap_or(grown.saturating_sub(self.memory.growth_of(Kind::Files)));
            sentences.extend((grown > 0 && pile.gain() > 0).then(|| {
                format!(
                    "With them came {}, about {} for each.",
                    bytes(grown),
                    bytes(grown / pile.gain().max(1))
                )
            }));
            // What each of them holds is no cause, and a count of all processes adds nothing.
            (*own, *kind) = (Finding { sentences, steps }, Kind::Processes);
            return true;
        }
        let threads = service.threads.first().filter(|it| has_risen(Kind::Stacks) && it.gain() > 0);
        let processes = service.processes.first().filter(|it| has_risen(Kind::Processes) && it.gain() > 0);
        for (found, what) in [(threads, "threads"), (processes, "processes")] {
            own.sentences.extend(found.into_iter().flat_map(|it| population(it, what).sentences));
        }
        if let Some((who, step)) = who_has_sockets(service).filter(|_| has_risen(Kind::Sockets)) {
            own.sentences.push(format!("Now {who}."));
            own.steps.extend((!step.contains("/fd")).then_some(step));
        }
        false
    }
}
