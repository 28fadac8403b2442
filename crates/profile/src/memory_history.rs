//! Resident memory over time.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::memory::{Kind, Kinds, total};

const MOST_POINTS: usize = 96;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryHistory {
    /// How many of the points are full readings, between which the others are estimates. With none, the points are
    /// sums of the kernel's counters: `in_use` is all anonymous memory, and a page counts in each process that has it.
    pub readings: u64,
    /// The most processes that one point sums.
    pub processes: u64,
    /// The most whose counters one point leaves out, as there were too many.
    pub unread_processes: u64,
    pub points: Vec<MemoryPoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPoint {
    pub at_ms: u64,
    pub bytes: Kinds,
}

impl MemoryPoint {
    pub fn of(&self, kind: Kind) -> u64 {
        self.bytes.get(&kind).copied().unwrap_or(0)
    }
}

impl MemoryHistory {
    /// When the points run out, only the first, the last and the highest of each stretch of time stay.
    pub fn add(&mut self, at_ms: u64, bytes: Kinds) {
        if self.points.len() >= MOST_POINTS {
            // Each stretch must hold whole earlier ones, or what stays would drift toward the higher end.
            let stretch_ms = (at_ms / (MOST_POINTS as u64 * 2 / 3) + 1).next_power_of_two();
            let later = self.points.split_off(1);
            let stretches = later.chunk_by(|a, b| a.at_ms / stretch_ms == b.at_ms / stretch_ms);
            let highest =
                stretches.filter_map(|points| points.iter().max_by_key(|point| total(&point.bytes)));
            self.points.extend(highest.cloned());
        }
        self.points.push(MemoryPoint { at_ms, bytes });
    }

    /// Makes a history of counters one of every kind. Full readings are few, and straight lines between them would
    /// draw a step as a steady rise, so the counters say when the change came.
    pub fn split_by(&mut self, readings: &[MemoryPoint]) {
        let mut points = Vec::new();
        for (from, to) in readings.iter().zip(readings.iter().skip(1)) {
            points.push(from.clone());
            let between =
                self.points.iter().filter(|point| from.at_ms < point.at_ms && point.at_ms < to.at_ms);
            points.extend(between.map(|counters| self.estimate(counters, [from, to])));
        }
        points.extend(readings.last().cloned());
        (self.readings, self.points) = (readings.len() as u64, points);
    }

    fn estimate(&self, counters: &MemoryPoint, [from, to]: [&MemoryPoint; 2]) -> MemoryPoint {
        let nearest =
            |at_ms: u64| self.points.iter().min_by_key(|it| it.at_ms.abs_diff(at_ms)).unwrap_or(counters);
        let (first, last) = (nearest(from.at_ms), nearest(to.at_ms));
        let by_time = (counters.at_ms - from.at_ms) as f64 / (to.at_ms - from.at_ms) as f64;
        let estimate = |kind: Kind| {
            let counter = if matches!(kind, Kind::Files | Kind::Shared) { kind } else { Kind::InUse };
            let [start, now, end] = [first, counters, last].map(|point| point.of(counter) as f64);
            let change = to.of(kind) as f64 - from.of(kind) as f64;
            // The counters miss some changes, such as a copy on write.
            let is_seen = (end - start).abs() > change.abs() / 2.0;
            let progress = if is_seen { ((now - start) / (end - start)).clamp(0.0, 1.0) } else { by_time };
            // A fork doubles the counters and takes no memory, so only one process's can show a passing spike.
            let expected = start + progress * (end - start);
            let scale = if self.processes == 1 && expected > 0.0 { now / expected } else { 1.0 };
            (kind, ((from.of(kind) as f64 + progress * change) * scale).round() as u64)
        };
        let kinds = BTreeSet::from_iter(from.bytes.keys().chain(to.bytes.keys()).copied());
        MemoryPoint { at_ms: counters.at_ms, bytes: kinds.into_iter().map(estimate).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_short_and_keeps_its_ends_and_its_spike() {
        let mut history = MemoryHistory::default();
        for tick in 0..100_000 {
            history.add(tick * 200, [(Kind::InUse, if tick == 777 { 1 << 30 } else { tick })].into());
        }
        let times: Vec<u64> = history.points.iter().map(|point| point.at_ms / 200).collect();
        assert!(times.len() <= MOST_POINTS && times.is_sorted(), "{times:?}");
        assert!([0, 777, 99_999].iter().all(|tick| times.contains(tick)), "{times:?}");
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 6000), "{times:?}");
    }

    /// The bytes of `kind` at each second, if it goes from 100 to 500 while the anonymous counter is as given.
    fn split(processes: u64, kind: Kind, anonymous: [u64; 5]) -> Vec<u64> {
        let mut history = MemoryHistory { processes, ..MemoryHistory::default() };
        (0..).zip(anonymous).for_each(|(at, bytes)| history.add(at * 1000, [(Kind::InUse, bytes)].into()));
        let reading = |(at_ms, bytes)| MemoryPoint { at_ms, bytes: [(kind, bytes)].into() };
        history.split_by(&[(0, 100), (4000, 500)].map(reading));
        history.points.iter().map(|point| point.of(kind)).collect()
    }

    #[test]
    fn between_readings_the_counters_give_the_shape() {
        assert_eq!(split(1, Kind::Mapped, [100, 100, 500, 500, 500]), [100, 100, 500, 500, 500]);
        assert_eq!(split(1, Kind::Mapped, [100, 900, 300, 500, 500]), [100, 900, 300, 500, 500]);
        assert_eq!(split(4, Kind::Mapped, [400, 600, 9000, 800, 800]), [100, 300, 500, 500, 500]);
        assert_eq!(split(4, Kind::CopyOnWrite, [800; 5]), [100, 200, 300, 400, 500]);
    }
}
