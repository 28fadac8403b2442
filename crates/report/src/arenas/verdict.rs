//! The diagnosis of one reading, or of the change since the first, in a few sentences with the next step.

use heaptrace_profile::Kind;
use heaptrace_profile::diagnosis::{Course, MUCH, Measurements, diagnose};
use heaptrace_profile::units::bytes;
use serde::Serialize;

use super::Report;
use crate::verdict::Evidence;

#[derive(Serialize)]
pub(super) struct Verdict {
    /// The field of `resident` that has the largest kind, or the one that grew most. `None` if nothing grew.
    part: Option<&'static str>,
    summary: String,
    next_steps: Vec<String>,
}

impl Verdict {
    pub fn lines(&self) -> Vec<String> {
        let steps = self.next_steps.iter().map(|step| format!("  {step}"));
        [format!("Verdict: {}", self.summary)].into_iter().chain(steps).collect()
    }
}

impl Report {
    pub(super) fn verdict(&self) -> Verdict {
        let (statistics, ([first, end], memory)) = (&self.statistics, self.readings());
        let (pid, elapsed, access) = (statistics.pid.unwrap_or(0), self.elapsed(), &self.access);
        let target = format!("-p {pid}");
        let evidence = Evidence {
            service: None,
            target: &target,
            pid,
            first: &first,
            end: &end,
            memory: &memory,
            elapsed,
            access,
            pages: None,
            blocks: None,
            samples: None,
            holdings: None,
            has_base: false,
            is_patched: false,
        };
        let diagnosis = diagnose(&Measurements { memory: memory.clone(), ..Measurements::default() });
        let is = |(kind, amount): (Kind, u64), more: &str| match (kind, bytes(amount) + more) {
            (Kind::InUse, size) => format!("{size} is in use: the program has not freed it."),
            (Kind::RuntimeHeap, size) => format!("{size} is in {}.", evidence.meaning(kind)),
            (_, size) => format!("{size} is {}.", evidence.meaning(kind)),
        };
        let (whole, growth) = (memory.total()[1], memory.growth());
        let mut main = diagnosis.parts.first().copied().unwrap_or((Kind::InUse, 0));
        let too_little = match growth {
            0 => "Resident memory did not grow.".into(),
            _ => format!(
                "Resident memory grew by only {}, which is too little to judge; watch for longer.",
                bytes(growth)
            ),
        };
        let mut summary = match (diagnosis.course, statistics.outside_malloc_bytes) {
            (Course::Grows, _) => {
                format!("Resident memory grew by {}, and {}", bytes(growth), is(main, " more"))
            }
            (Course::FillsFreeMemory, _) => format!(
                "{too_little} But {} more of it is in use, as with a leak that fills free chunks.",
                bytes(main.1)
            ),
            _ if self.splits().is_some() => {
                return Verdict { part: None, summary: too_little, next_steps: Vec::new() };
            }
            (_, Some(outside)) if outside > whole => {
                main = (Kind::Mapped, outside);
                format!("malloc took only {}. Roughly {}", bytes(whole), is(main, " more"))
            }
            _ if statistics.resident.is_none() => {
                format!("Of the {} that malloc took, {}", bytes(whole), is(main, ""))
            }
            _ => format!("Of the {} resident, {}", bytes(whole), is(main, "")),
        };
        let mut next_steps = match (main.0, &statistics.resident) {
            (Kind::Mapped, None) => vec!["See what fills them: heaptrace scan CORE".into()],
            (Kind::InUse, None) => vec!["See what the blocks are: heaptrace objects CORE".into()],
            (kind, _) => evidence.steps(kind, None),
        };
        if main.0 == Kind::InUse && statistics.resident.is_some() {
            next_steps.extend(evidence.objects().filter(|step| !next_steps.contains(step)));
        }
        if statistics.total_bytes == 0 && statistics.jemalloc.is_none() {
            summary +=
                " glibc's malloc holds nothing: the program has not allocated yet, or has its own allocator.";
        }
        if let Some(&free @ (Kind::HeldFree, MUCH..)) = diagnosis.parts.get(1) {
            summary += &format!(" Another {}", is(free, ""));
            next_steps.extend(evidence.steps(Kind::HeldFree, None));
        }
        next_steps.dedup();
        let part = match main.0 {
            Kind::InUse => "in_use",
            kind if evidence.is_allocators_free(kind) => "held_free",
            Kind::Files | Kind::Shared => "files",
            Kind::Stacks => "stacks",
            _ => "anonymous",
        };
        Verdict { part: Some(part), summary, next_steps }
    }
}
