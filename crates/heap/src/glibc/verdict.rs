//! Is it a leak, or memory that malloc holds? The answer in a few sentences, with the next step.

use heaptrace_profile::units::bytes;
use heaptrace_profile::{Access, Heaps};
use serde::Serialize;

use super::resident::{Kind, Outside, Resident};
use super::statistics::Statistics;
use super::steps::steps;

/// A change smaller than this may be noise.
const NOTICEABLE: i64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    InUse,
    HeldFree,
    Files,
    Stacks,
    Anonymous,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// The largest part, or the one that grew most. `None` if nothing grew.
    pub part: Option<Part>,
    pub summary: String,
    pub next_steps: Vec<String>,
}

/// The change in resident memory between two readings.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Growth {
    pub bytes: i64,
    pub in_use_bytes: i64,
    pub held_free_bytes: i64,
    pub file_bytes: i64,
    pub stack_bytes: i64,
    pub anonymous_bytes: i64,
    /// The mappings outside malloc that grew most. Here `bytes` is their growth.
    pub mappings: Vec<Outside>,
    #[serde(skip_serializing_if = "Heaps::is_empty")]
    pub runtime_heaps: Heaps,
}

impl Growth {
    pub fn between(before: &Resident, now: &Resident) -> Self {
        let change = |field: fn(&Resident) -> u64| field(now) as i64 - field(before) as i64;
        // The kernel merges neighbours, so a mapping is known by its name and by what it overlaps.
        let grown = |outside: &Outside| {
            let same = |old: &&Outside| {
                old.name == outside.name
                    && (old.kind == Kind::File) == (outside.kind == Kind::File)
                    && (old.kind == Kind::File || (old.start < outside.end && outside.start < old.end))
            };
            let was = before.outside.iter().filter(same).map(|old| old.bytes).sum();
            Outside { bytes: outside.bytes.saturating_sub(was), ..outside.clone() }
        };
        let noticeable = |outside: &Outside| outside.bytes >= NOTICEABLE as u64;
        let mut mappings: Vec<_> =
            now.outside.iter().filter(|o| noticeable(o)).map(grown).filter(noticeable).collect();
        mappings.sort_by_key(|outside| std::cmp::Reverse(outside.bytes));
        mappings.truncate(3);
        Self {
            bytes: change(|split| split.bytes),
            in_use_bytes: change(|split| split.in_use_bytes),
            held_free_bytes: change(|split| split.held_free_bytes),
            file_bytes: change(|split| split.file_bytes),
            stack_bytes: change(|split| split.stack_bytes),
            anonymous_bytes: change(|split| split.anonymous_bytes),
            mappings,
            runtime_heaps: Heaps::new(),
        }
    }

    pub fn outside_bytes(&self) -> i64 {
        self.file_bytes + self.stack_bytes + self.anonymous_bytes
    }

    fn largest(&self) -> (Part, i64) {
        let parts = [
            (Part::Files, self.file_bytes),
            (Part::Stacks, self.stack_bytes),
            (Part::Anonymous, self.anonymous_bytes),
            (Part::HeldFree, self.held_free_bytes),
            (Part::InUse, self.in_use_bytes),
        ];
        parts.into_iter().max_by_key(|(_, bytes)| *bytes).unwrap_or((Part::InUse, 0))
    }
}

impl Part {
    fn meaning(self, statistics: &Statistics) -> &'static str {
        match self {
            Self::InUse => "in use: the program has not freed it",
            Self::HeldFree => "held free by malloc: the program freed it, so it is not a leak",
            Self::Files => "in mapped files or shared memory, not in the heap",
            Self::Stacks => "in thread stacks, not in the heap",
            Self::Anonymous if statistics.has_unread_jemalloc => {
                "in direct mappings or the heap of a jemalloc that heaptrace cannot read, in use or free"
            }
            Self::Anonymous => "in anonymous mappings that the program's malloc did not make",
        }
    }
}

impl Verdict {
    /// On one reading.
    pub fn of(statistics: &Statistics, access: &Access) -> Self {
        let cached = statistics.tcache.as_ref().map_or(0, |tcache| tcache.bytes);
        let (whole, split) = match &statistics.resident {
            Some(resident) => ("resident", resident.clone()),
            None => {
                let in_use_bytes = statistics.used_bytes.saturating_sub(cached);
                let (bytes, held_free_bytes) =
                    (statistics.total_bytes, statistics.total_bytes - in_use_bytes);
                ("that malloc took", Resident { bytes, in_use_bytes, held_free_bytes, ..Resident::default() })
            }
        };
        if let Some(outside) = statistics.outside_malloc_bytes.filter(|outside| *outside > split.bytes) {
            let summary = format!(
                "malloc took only {}. Roughly {} more is {}.",
                bytes(split.bytes),
                bytes(outside),
                Part::Anonymous.meaning(statistics)
            );
            let next_steps = vec!["See what fills them: heaptrace scan CORE".into()];
            return Self { part: Some(Part::Anonymous), summary, next_steps };
        }
        let (part, amount) = Growth::between(&Resident::default(), &split).largest();
        let mut summary = format!(
            "Of the {} {whole}, {} is {}.",
            bytes(split.bytes),
            bytes(amount as u64),
            part.meaning(statistics)
        );
        if statistics.total_bytes == 0 && statistics.jemalloc.is_none() {
            summary +=
                " glibc's malloc holds nothing: the program has not allocated yet, or has its own allocator.";
        }
        let mut next_steps = steps(part, statistics, access);
        if part != Part::HeldFree && split.held_free_bytes > (split.bytes / 4).max(4 << 20) {
            summary += &format!(
                " Another {} is {}.",
                bytes(split.held_free_bytes),
                Part::HeldFree.meaning(statistics)
            );
            next_steps.extend(steps(Part::HeldFree, statistics, access));
        }
        Self { part: Some(part), summary, next_steps }.with_runtime(
            &statistics.runtime_heaps,
            amount,
            statistics,
            access,
        )
    }

    /// On the change since an earlier reading.
    pub fn of_growth(statistics: &Statistics, growth: &Growth, access: &Access) -> Self {
        let (part, amount) = growth.largest();
        if growth.bytes < NOTICEABLE {
            let mut summary = match u64::try_from(growth.bytes) {
                Ok(grown @ 1..) => {
                    format!(
                        "Resident memory grew by only {}, which is too little to judge; watch for longer.",
                        bytes(grown)
                    )
                }
                _ => "Resident memory did not grow.".to_owned(),
            };
            if growth.in_use_bytes < NOTICEABLE {
                return Self { part: None, summary, next_steps: Vec::new() };
            }
            summary += &format!(
                " But {} more of it is in use, as with a leak that fills free chunks.",
                bytes(growth.in_use_bytes as u64)
            );
            return Self {
                part: Some(Part::InUse),
                summary,
                next_steps: steps(Part::InUse, statistics, access),
            };
        }
        let (grown, more) = (bytes(growth.bytes as u64), bytes(amount as u64));
        let summary =
            format!("Resident memory grew by {grown}, and {more} more is {}.", part.meaning(statistics));
        Self { part: Some(part), summary, next_steps: steps(part, statistics, access) }.with_runtime(
            &growth.runtime_heaps,
            amount,
            statistics,
            access,
        )
    }

    /// If runtimes' `heaps` are most of the `amount` outside malloc, they are the answer.
    fn with_runtime(mut self, heaps: &Heaps, amount: i64, statistics: &Statistics, access: &Access) -> Self {
        let is_most = heaps.values().sum::<u64>() > amount as u64 / 2
            && matches!(self.part, Some(Part::Anonymous | Part::Files));
        let Some(pid) = statistics.pid.filter(|_| is_most) else { return self };
        let mut large: Vec<_> = heaps.iter().filter(|(_, size)| **size > amount as u64 / 10).collect();
        large.sort_by_key(|(_, size)| std::cmp::Reverse(**size));
        self.summary
            .extend(large.iter().map(|(heap, size)| format!(" {} is in {}.", bytes(**size), heap.name())));
        self.next_steps.splice(..1, large.iter().map(|(heap, _)| heap.step(pid, 0, access)));
        self.next_steps.dedup();
        self
    }
}
