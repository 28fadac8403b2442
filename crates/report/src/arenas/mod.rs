//! The report of `arenas`: is it a leak, or memory that malloc holds?

mod text;
mod verdict;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use heaptrace_profile::arenas::Statistics;
use heaptrace_profile::diagnosis::NOTICEABLE;
use heaptrace_profile::reading::{Area, Backing, Reading, Readings, Split, between};
use heaptrace_profile::{Access, Heaps, Kind, Kinds, MemoryChange};
use serde::Serialize;
use serde_json::{Value, json};

use self::verdict::Verdict;

const FORMAT_VERSION: u32 = 1;
/// How many of the mappings outside malloc are named, and how many of those that grew.
const LARGEST: usize = 5;
const MOST_GROWN: usize = 3;

/// One reading.
#[derive(Clone)]
pub struct Report {
    pub statistics: Arc<Statistics>,
    /// In a watch, the first reading and the time since.
    pub since: Option<(Arc<Statistics>, Duration)>,
    pub access: Access,
}

impl Report {
    pub fn new(statistics: Statistics, access: Access) -> Self {
        Self { statistics: statistics.into(), since: None, access }
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Json<'a> {
            format_version: u32,
            elapsed_ms: u64,
            #[serde(flatten)]
            statistics: &'a Statistics,
            largest_outside_malloc: Vec<Area>,
            growth: Option<Value>,
            verdict: Verdict,
        }
        let json = Json {
            format_version: FORMAT_VERSION,
            elapsed_ms: self.elapsed().as_millis() as u64,
            statistics: &self.statistics,
            largest_outside_malloc: self.largest_areas(),
            growth: self.growth(),
            verdict: self.verdict(),
        };
        serde_json::to_writer(&mut *out, &json)?;
        writeln!(out)
    }

    fn elapsed(&self) -> Duration {
        self.since.as_ref().map_or(Duration::ZERO, |(_, elapsed)| *elapsed)
    }

    /// At the first reading and at this one, if it is a later one and both have them.
    fn splits(&self) -> Option<[&Split; 2]> {
        Some([self.since.as_ref()?.0.resident.as_ref()?, self.statistics.resident.as_ref()?])
    }

    fn growth(&self) -> Option<Value> {
        let ([before, now], (first, _)) = (self.splits()?, self.since.as_ref()?);
        let change = |field: fn(&Split) -> u64| field(now) as i64 - field(before) as i64;
        let mut heaps: Heaps = self.statistics.runtime_heaps.clone();
        heaps
            .iter_mut()
            .for_each(|(heap, now)| *now -= *first.runtime_heaps.get(heap).unwrap_or(&0).min(now));
        Some(json!({
            "bytes": change(|it| it.bytes),
            "in_use_bytes": change(|it| it.in_use_bytes),
            "held_free_bytes": change(|it| it.held_free_bytes),
            "file_bytes": change(|it| it.file_bytes),
            "stack_bytes": change(|it| it.stack_bytes),
            "anonymous_bytes": change(|it| it.anonymous_bytes),
            "mappings": self.grown_areas(),
            "runtime_heaps": heaps,
        }))
    }

    fn largest_areas(&self) -> Vec<Area> {
        self.statistics.resident.iter().flat_map(|split| split.outside()).take(LARGEST).collect()
    }

    /// Those outside malloc that grew most. Here `bytes` is their growth.
    fn grown_areas(&self) -> Vec<Area> {
        let [before, mut now] = self.splits().map(|splits| splits.map(Split::outside)).unwrap_or_default();
        now.retain_mut(|area| {
            // The kernel merges neighbours, so a mapping is known by its name and by what it overlaps.
            let is_same = |old: &&Area| match [old.backing, area.backing].map(|it| it == Backing::File) {
                [false, false] => old.name == area.name && old.start < area.end && area.start < old.end,
                are_files => are_files == [true; 2] && old.name == area.name,
            };
            if area.bytes >= NOTICEABLE {
                area.bytes =
                    area.bytes.saturating_sub(before.iter().filter(is_same).map(|old| old.bytes).sum());
            }
            area.bytes >= NOTICEABLE
        });
        now.sort_by_key(|area| std::cmp::Reverse(area.bytes));
        now.truncate(MOST_GROWN);
        now
    }

    /// With only one reading, that is both the start and the end.
    fn readings(&self) -> ([Readings; 2], MemoryChange) {
        let now = &self.statistics;
        let first = self.since.as_ref().filter(|_| self.splits().is_some()).map_or(now, |(first, _)| first);
        let readings =
            [first, now].map(|it| Readings::from([(now.pid.unwrap_or(0), Reading::of_allocator(it))]));
        if now.resident.is_some() {
            let memory = between(&readings[0], &readings[1]);
            return (readings, memory);
        }
        let in_use = now.used_bytes.saturating_sub(now.tcache.as_ref().map_or(0, |tcache| tcache.bytes));
        let kinds = Kinds::from([(Kind::InUse, in_use), (Kind::HeldFree, now.total_bytes - in_use)]);
        (readings, MemoryChange { start: kinds.clone(), end: kinds, ..MemoryChange::default() })
    }
}
