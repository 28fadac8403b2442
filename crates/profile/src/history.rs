//! Memory over time, and what its shape says: a leak keeps growing, a cache levels off.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{Estimate, Profile, Site, Totals};

/// A shorter history has no shape worth naming.
const FEWEST_POINTS: usize = 10;
const SHORTEST_MS: u64 = 1000;

/// Live bytes over time, or the bytes allocated so far when frees were not tracked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub step_ms: u64,
    /// Point `i` is at `i * step_ms`, but the last one is at the end of the trace.
    pub bytes: Vec<u64>,
    /// The part of each point that processes still had when they exited. Empty when there is none. The process whose exit
    /// ended the trace is not counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_behind: Vec<u64>,
}

impl History {
    /// What running processes held at each point. The peak is the most of that.
    pub fn of_running(&self) -> Vec<u64> {
        let left = |point: usize| self.left_behind.get(point).copied().unwrap_or(0);
        self.bytes.iter().enumerate().map(|(point, bytes)| bytes.saturating_sub(left(point))).collect()
    }

    /// Takes a site's part out of every point.
    pub(super) fn remove(&mut self, site: &Site) {
        for (all, part) in self.bytes.iter_mut().zip(&site.history) {
            *all = all.saturating_sub(*part);
        }
        for (point, all) in self.left_behind.iter_mut().enumerate() {
            *all = all.saturating_sub(site.left_behind_at(point));
        }
    }
}

/// What a site still had when its process exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftBehind {
    /// The first point of the history after the exit.
    pub point: usize,
    pub bytes: u64,
}

impl Site {
    fn left_behind_at(&self, point: usize) -> u64 {
        let earlier = self.left_behind.iter().filter(|it| it.point <= point);
        earlier.fold(0, |sum, it| sum.saturating_add(it.bytes))
    }

    /// Its part of [`History::of_running`].
    pub fn history_of_running(&self) -> Vec<u64> {
        let points = self.history.iter().enumerate();
        points.map(|(point, bytes)| bytes.saturating_sub(self.left_behind_at(point))).collect()
    }

    pub(super) fn absorb_history(&mut self, other: &Self) {
        self.history.resize(self.history.len().max(other.history.len()), 0);
        for (ours, theirs) in self.history.iter_mut().zip(&other.history) {
            *ours = ours.saturating_add(*theirs);
        }
        for theirs in &other.left_behind {
            match self.left_behind.iter_mut().find(|ours| ours.point == theirs.point) {
                Some(ours) => ours.bytes = ours.bytes.saturating_add(theirs.bytes),
                None => self.left_behind.push(*theirs),
            }
        }
    }
}

/// The moment when most bytes were live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    pub at_ms: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Trend {
    /// Still reaching new highs at the end. The rate is that of the second half of its rise.
    Growing {
        bytes_per_second: f64,
    },
    /// Within a tenth of its last value from this moment on.
    Levelled {
        since_ms: u64,
    },
    /// Gave most of its memory back, and stayed low.
    Fell,
    Fluctuating,
    /// It would be growing, but its processes have exited.
    Grew {
        bytes_per_second: f64,
    },
}

impl Trend {
    fn at_exit(self) -> Self {
        if let Self::Growing { bytes_per_second } = self { Self::Grew { bytes_per_second } } else { self }
    }
}

/// The pids of a profile under which nothing runs any more.
pub(super) struct Exited(HashSet<u32>);

impl Exited {
    pub fn of(profile: &Profile) -> Self {
        let pids = |exited| profile.processes.iter().filter(move |it| it.exited == exited).map(|it| it.pid);
        Self(&pids(true).collect::<HashSet<_>>() - &pids(false).collect())
    }

    pub fn has(&self, pid: u32) -> bool {
        self.0.contains(&pid)
    }
}

impl Profile {
    pub(crate) fn has_exited(&self) -> bool {
        !self.processes.is_empty() && self.processes.iter().all(|process| process.exited)
    }

    /// What the shape of `points`, such as the total's history, says.
    pub fn trend_of(&self, points: &[u64]) -> Option<Trend> {
        self.shape_of(points).map(|trend| if self.has_exited() { trend.at_exit() } else { trend })
    }

    /// For sites whose histories have been added to.
    pub fn renew_trends<'a>(&self, sites: impl Iterator<Item = &'a mut Site>) {
        let exited = Exited::of(self);
        sites.for_each(|site| site.trend = self.trend_of_site(site, &exited));
    }

    pub(super) fn trend_of_site(&self, site: &Site, exited: &Exited) -> Option<Trend> {
        let trend =
            self.shape_of(&site.history).filter(|_| has_enough_samples(site.estimate, &site.totals))?;
        let is_over = exited.has(site.pid) && site.by_process.iter().all(|share| exited.has(share.pid));
        Some(if is_over { trend.at_exit() } else { trend })
    }

    fn shape_of(&self, points: &[u64]) -> Option<Trend> {
        let step_ms = self.history.as_ref().filter(|_| self.method.tracked_frees)?.step_ms;
        // While a trace is off its figures stand still, whatever the program does.
        let [from_ms, to_ms] = self.method.capture.last_on_ms.unwrap_or([0, self.method.capture.duration_ms]);
        let index_of = |time_ms: u64| usize::try_from(time_ms.checked_div(step_ms)?).ok();
        let first = index_of(from_ms)? + usize::from(from_ms % step_ms != 0);
        let points = match to_ms < self.method.capture.duration_ms {
            true => points.get(first..=index_of(to_ms)?)?,
            false => points.get(first..)?,
        };
        let (n, high) = (points.len(), *points.iter().max()?);
        let time_of = |index: usize| step_ms.saturating_mul((first + index) as u64).min(to_ms);
        let end_ms = if to_ms < self.method.capture.duration_ms { time_of(n - 1) } else { to_ms };
        if n < FEWEST_POINTS || to_ms.saturating_sub(from_ms) < SHORTEST_MS || high == 0 {
            return None;
        }
        let last = points[n - 1];
        if let Some(bytes_per_point) = doubling(points) {
            return Some(Trend::Growing { bytes_per_second: bytes_per_point * 1000.0 / step_ms as f64 });
        }
        let floor = steady_floor(points);
        if let Some(points) =
            [Some(points), floor.as_deref()].into_iter().flatten().find(|p| keeps_growing(p))
        {
            let from = (points.iter().position(|bytes| *bytes > 0)? + n - 2) / 2;
            let seconds = (end_ms - time_of(from)).max(1) as f64 / 1000.0;
            let bytes_per_second = last.saturating_sub(points[from]) as f64 / seconds;
            if bytes_per_second > 0.0 {
                return Some(Trend::Growing { bytes_per_second });
            }
        }
        let level = points.iter().rev().take_while(|bytes| bytes.abs_diff(last) <= last / 10).count();
        if points[n - n / 5..].iter().all(|bytes| *bytes <= high / 2) {
            Some(Trend::Fell)
        } else if level >= n / 5 && last > 0 {
            Some(Trend::Levelled { since_ms: time_of(n - level) })
        } else if points.is_sorted() {
            // It rose too late, or too seldom, to tell.
            None
        } else {
            Some(Trend::Fluctuating)
        }
    }
}

/// With under about sixteen live samples, the pauses between them pass for a shape.
pub fn has_enough_samples(estimate: Option<Estimate>, totals: &Totals) -> bool {
    estimate.is_none_or(|estimate| estimate.live_bytes_error <= totals.live_bytes.unwrap_or(0) as f64 / 4.0)
}

/// The memory that was never given back after each point, if that rose at most points. It shows a leak
/// that an earlier spike towers over.
fn steady_floor(points: &[u64]) -> Option<Vec<u64>> {
    let mut floor = points.to_vec();
    for at in (1..floor.len()).rev() {
        floor[at - 1] = floor[at - 1].min(floor[at]);
    }
    let rises = floor.windows(2).filter(|pair| pair[0] < pair[1]).count();
    (rises >= points.len() / 2).then_some(floor)
}

/// A vector that is filled steadily doubles ever more seldom. If its next step is not overdue, this gives the bytes
/// that it was filled with at each point.
pub fn doubling(points: &[u64]) -> Option<f64> {
    let mut steps: Vec<(usize, u64)> = Vec::new();
    // The old and the new buffer are both live for a moment, and a large one takes a while to copy.
    let mut floor = u64::MAX;
    for (at, &bytes) in points.iter().enumerate().rev() {
        floor = floor.min(bytes);
        match steps.last_mut() {
            Some((since, level)) if floor >= *level - *level / 10 => *since = at,
            _ => steps.push((at, floor)),
        }
    }
    let &[(fourth, d), (third, c), (second, b), (first, a), ..] = &steps[..] else { return None };
    let multiplies = [(a, b), (b, c), (c, d)]
        .iter()
        .all(|&(old, new)| old > 0 && (1.3..4.5).contains(&(new as f64 / old as f64)));
    let (gap, pause) = (fourth - third, points.len() - 1 - fourth);
    let slows = gap > third - second && gap * 2 > (second - first) * 3;
    (multiplies && slows && pause <= 4 * gap).then(|| (c - b) as f64 / gap as f64)
}

fn keeps_growing(points: &[u64]) -> bool {
    let n = points.len();
    let (mut high, mut new_highs) = (0, Vec::new());
    for (at, &bytes) in points.iter().enumerate() {
        if bytes > high {
            high = bytes;
            new_highs.push(at);
        }
    }
    let [_, _, .., latest] = new_highs[..] else { return false };
    // A leak that comes in steps may pause for as long as it usually does.
    let mut gaps: Vec<usize> = new_highs.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_unstable();
    let allowed_pause = (gaps[gaps.len() / 2] * 3 / 2).clamp(n / 5, n / 3);
    let high_by = |end: usize| points[..end].iter().copied().max().unwrap_or(0);
    let (early, middle) = (high_by(n / 3), high_by(2 * n / 3));
    let not_tailing_off = high - middle > (middle - early) / 3;
    let stays_up = points[n - n.div_ceil(8)..].iter().all(|bytes| *bytes > early);
    n - 1 - latest < allowed_pause && not_tailing_off && stays_up
}

#[cfg(test)]
mod tests {
    use super::*;

    type Shape = (&'static str, fn(u64) -> u64);

    /// The trend of a minute in which `bytes` gives the value at each second.
    fn trend(bytes: impl Fn(u64) -> u64) -> Option<Trend> {
        trend_within(None, bytes)
    }

    fn trend_within(last_on_ms: Option<[u64; 2]>, bytes: impl Fn(u64) -> u64) -> Option<Trend> {
        let mut profile = crate::testing::profile([]);
        profile.method.capture.last_on_ms = last_on_ms;
        profile.method.capture.duration_ms = 60_000;
        profile.history = Some(History { step_ms: 1000, ..History::default() });
        profile.trend_of(&(0..=60).map(bytes).collect::<Vec<_>>())
    }

    fn noise(second: u64) -> u64 {
        (second + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(17) % 100
    }

    #[test]
    fn leaks_of_many_shapes_grow() {
        assert_eq!(trend(|t| t * 500), Some(Trend::Growing { bytes_per_second: 500.0 }));
        let shapes: [Shape; 6] = [
            ("after a spike", |t| t * 10 + if (25..35).contains(&t) { 5000 } else { 0 }),
            ("noisy", |t| t * 10 + noise(t)),
            ("in steps", |t| (t + 9) / 14 * 1000),
            ("late", |t| t.saturating_sub(50) * 100),
            ("slow, on top of much", |t| t.min(1) * 1_000_000 + t),
            ("under a collector", |t| t * 50 + t % 10 * 100),
        ];
        for (name, shape) in shapes {
            assert!(matches!(trend(shape), Some(Trend::Growing { .. })), "{name}");
        }
    }

    #[test]
    fn a_vector_that_doubles_grows_until_its_next_step_is_overdue() {
        let capacity = |filled: u64| (filled * 1000).next_power_of_two();
        let Some(Trend::Growing { bytes_per_second }) = trend(|t| capacity(t + 1)) else { panic!() };
        assert!((900.0..1100.0).contains(&bytes_per_second), "{bytes_per_second}");
        assert!(matches!(trend(|t| capacity(t.min(12) + 1)), Some(Trend::Levelled { .. })));
    }

    #[test]
    fn caches_level_off() {
        assert_eq!(trend(|t| t.min(20) * 100), Some(Trend::Levelled { since_ms: 18_000 }));
        let shapes: [Shape; 4] = [
            ("late", |t| t.min(45) * 100),
            ("noisy", |t| t.min(30) * 100 + noise(t)),
            ("ever more slowly", |t| (1e6 * (1.0 - (t as f64 / -10.0).exp())) as u64),
            ("at once", |t| t.min(1) * 4096),
        ];
        for (name, shape) in shapes {
            assert!(matches!(trend(shape), Some(Trend::Levelled { .. })), "{name}");
        }
    }

    #[test]
    fn the_time_that_a_trace_was_off_is_not_judged() {
        let steady = Some(Trend::Growing { bytes_per_second: 500.0 });
        assert_eq!(trend_within(Some([0, 20_400]), |t| (t * 500).min(10_200)), steady);
        assert_eq!(trend_within(Some([39_500, 60_000]), |t| (t * 500).saturating_sub(19_750) + 9000), steady);
        let cache = Some(Trend::Levelled { since_ms: 30_000 });
        assert_eq!(trend_within(Some([30_000, 50_000]), |t| t.min(30) * 500), cache);
        for stretch in [[55_000, 60_000], [0, 0], [9000, 3000], [u64::MAX; 2]] {
            assert_eq!(trend_within(Some(stretch), |t| t * 500), None);
        }
    }

    #[test]
    fn a_few_samples_get_no_verdict() {
        let verdict = |live_bytes_error| {
            let mut sampled = crate::testing::site(10, "leak:1");
            sampled.history = (0..=10).map(|second| second * 100).collect();
            sampled.estimate = Some(Estimate { live_bytes_error, ..Estimate::default() });
            let mut profile = crate::testing::profile([sampled]);
            profile.history = Some(History { step_ms: 1000, ..History::default() });
            crate::Selection::default().select(&profile, Default::default()).sites[0].trend
        };
        assert!(verdict(100.0).is_some() && verdict(500.0).is_none());
    }

    #[test]
    fn other_shapes_are_neither() {
        assert_eq!(trend(|t| if (10..20).contains(&t) { 1000 } else { 5 }), Some(Trend::Fell));
        assert_eq!(trend(|t| t % 8 * 100), Some(Trend::Fluctuating));
        assert_eq!(trend(noise), Some(Trend::Fluctuating));
        assert_eq!(trend(|t| t / 59 * 100), None);
        assert_eq!(trend(|_| 0), None);
    }
}
