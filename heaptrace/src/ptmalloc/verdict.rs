//! Is it a leak, or memory that malloc holds? The answer in a few sentences, with the next step.

use serde::Serialize;

use super::resident::{Kind, Outside, Resident};
use super::statistics::Statistics;
use crate::model::Heaps;
use crate::units::bytes;

/// A change smaller than this may be noise.
const NOTICEABLE: i64 = 256 << 10;
/// glibc keeps up to 40 MiB of the stacks of joined threads, and a stack is usually 8 MiB.
const CACHED_STACKS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    InUse,
    HeldFree,
    Files,
    Stacks,
    Anonymous,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Verdict {
    /// The largest part, or the one that grew most. `None` if nothing grew.
    pub part: Option<Part>,
    pub summary: String,
    pub next_steps: Vec<String>,
}

/// The change in resident memory between two readings.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Growth {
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
    fn meaning(self) -> &'static str {
        match self {
            Self::InUse => "in use: the program has not freed it",
            Self::HeldFree => "held free by malloc: the program freed it, so it is not a leak",
            Self::Files => "in mapped files or shared memory, not in the heap",
            Self::Stacks => "in thread stacks, not in the heap",
            Self::Anonymous => "in anonymous mappings that the program's malloc did not make",
        }
    }
}

impl Verdict {
    /// On one reading.
    pub fn of(statistics: &Statistics) -> Self {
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
                Part::Anonymous.meaning()
            );
            let next_steps = vec!["See what fills them: heaptrace scan CORE".into()];
            return Self { part: Some(Part::Anonymous), summary, next_steps };
        }
        let (part, amount) = Growth::between(&Resident::default(), &split).largest();
        let mut summary =
            format!("Of the {} {whole}, {} is {}.", bytes(split.bytes), bytes(amount as u64), part.meaning());
        if statistics.total_bytes == 0 && statistics.jemalloc.is_none() {
            summary +=
                " glibc's malloc holds nothing: the program has not allocated yet, or has its own allocator.";
        }
        let mut next_steps = steps(part, statistics);
        if part != Part::HeldFree && split.held_free_bytes > (split.bytes / 4).max(4 << 20) {
            summary += &format!(" Another {} is {}.", bytes(split.held_free_bytes), Part::HeldFree.meaning());
            next_steps.extend(steps(Part::HeldFree, statistics));
        }
        Self { part: Some(part), summary, next_steps }.with_runtime(
            &statistics.runtime_heaps,
            amount,
            statistics,
        )
    }

    /// On the change since an earlier reading.
    pub fn of_growth(statistics: &Statistics, growth: &Growth) -> Self {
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
            return Self { part: Some(Part::InUse), summary, next_steps: steps(Part::InUse, statistics) };
        }
        let (grown, more) = (bytes(growth.bytes as u64), bytes(amount as u64));
        let summary = format!("Resident memory grew by {grown}, and {more} more is {}.", part.meaning());
        Self { part: Some(part), summary, next_steps: steps(part, statistics) }.with_runtime(
            &growth.runtime_heaps,
            amount,
            statistics,
        )
    }

    /// If runtimes' `heaps` are most of the `amount` outside malloc, they are the answer.
    fn with_runtime(mut self, heaps: &Heaps, amount: i64, statistics: &Statistics) -> Self {
        let is_most = heaps.values().sum::<u64>() > amount as u64 / 2
            && matches!(self.part, Some(Part::Anonymous | Part::Files));
        let Some(pid) = statistics.pid.filter(|_| is_most) else { return self };
        let mut large: Vec<_> = heaps.iter().filter(|(_, size)| **size > amount as u64 / 10).collect();
        large.sort_by_key(|(_, size)| std::cmp::Reverse(**size));
        self.summary
            .extend(large.iter().map(|(heap, size)| format!(" {} is in {}.", bytes(**size), heap.name())));
        self.next_steps.splice(
            ..1,
            large.iter().map(|(heap, _)| format!("See what fills {}: {}", heap.name(), heap.tool(pid))),
        );
        self
    }
}

pub(crate) fn steps(part: Part, statistics: &Statistics) -> Vec<String> {
    let live = statistics.pid.filter(|_| statistics.resident.is_some());
    let pid = live.map_or("PID".into(), |pid| pid.to_string());
    match part {
        Part::InUse if live.is_none() => vec!["See what the blocks are: heaptrace objects CORE".into()],
        Part::InUse if statistics.jemalloc.is_some() => {
            vec![format!("If it keeps growing, trace it: heaptrace -p {pid} --track-free")]
        }
        Part::InUse => vec![
            format!("If it keeps growing, trace it: heaptrace -p {pid} --track-free"),
            format!("See what the blocks are: heaptrace objects -p {pid}"),
        ],
        Part::HeldFree => steps_for_free_memory(statistics),
        Part::Files => {
            vec!["The kernel can reclaim the pages of files, but not those of shared memory.".into()]
        }
        Part::Stacks => {
            vec![match statistics.resident.as_ref().map_or(0, |resident| resident.ended_stacks) {
                ended if ended > CACHED_STACKS.max(statistics.threads) => {
                    format!(
                        "Look for threads that are never joined or detached: {ended} have ended and left their stacks."
                    )
                }
                _ => format!("Look for threads that never end: there are {}.", statistics.threads),
            }]
        }
        Part::Anonymous => {
            vec![
                format!("See who maps it: heaptrace -p {pid} --growth"),
                format!("See who touches it: heaptrace -p {pid} --resident"),
            ]
        }
    }
}

fn steps_for_free_memory(statistics: &Statistics) -> Vec<String> {
    if let Some(jemalloc) = &statistics.jemalloc {
        return jemalloc.steps(&statistics.command);
    }
    let mut steps = Vec::new();
    match &statistics.resident {
        Some(resident) if resident.trimmable_bytes >= resident.held_free_bytes / 4 => {
            steps.push(format!("Have the program call malloc_trim(0): it would give back about {}.", bytes(resident.trimmable_bytes)));
        }
        Some(resident) => steps.push(format!(
            "malloc_trim(0) would give back only about {}: the rest shares its pages with blocks in use, or is in \
             a thread's cache or arena top. malloc will reuse it.",
            bytes(resident.trimmable_bytes)
        )),
        None => steps.push("Have the program call malloc_trim(0), which gives back the whole pages in free chunks.".into()),
    }
    let free =
        |arena: &super::statistics::ArenaFigures| arena.free_resident_bytes.unwrap_or(arena.free_bytes);
    let most = statistics.arenas.iter().map(free).max().unwrap_or(0);
    if statistics.arenas.len() > 2
        && statistics.arenas.iter().map(free).fold(0, u64::saturating_add) / 2 > most
    {
        steps.push(format!(
            "It is spread over {} arenas, which cannot lend to one another: restart with MALLOC_ARENA_MAX=2.",
            statistics.arenas.len()
        ));
    }
    steps
}
