//! Sums and differences of a profile's figures. All of them saturate, since a file can hold anything.

use serde::{Deserialize, Serialize};

use super::{Bucket, Estimate, Profile, Share, Site, Totals};

/// One of the four figures that a site has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    LiveBytes,
    LiveCount,
    #[default]
    AllocBytes,
    AllocCount,
}

impl Metric {
    pub fn new(live: bool, by_count: bool) -> Self {
        match (live, by_count) {
            (true, false) => Self::LiveBytes,
            (true, true) => Self::LiveCount,
            (false, false) => Self::AllocBytes,
            (false, true) => Self::AllocCount,
        }
    }

    pub fn is_live(self) -> bool {
        matches!(self, Self::LiveBytes | Self::LiveCount)
    }

    pub fn is_count(self) -> bool {
        matches!(self, Self::LiveCount | Self::AllocCount)
    }

    /// Orders by this figure, and breaks ties with the others.
    pub fn rank(self, totals: &Totals) -> [u64; 4] {
        let (live, count) = (self.is_live(), self.is_count());
        [(live, count), (live, !count), (!live, count), (!live, !count)]
            .map(|(live, count)| totals.get(Self::new(live, count)))
    }
}

/// A later [`Totals`] less an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub alloc_count: i64,
    pub alloc_bytes: i64,
    pub live_count: Option<i64>,
    pub live_bytes: Option<i64>,
}

impl Change {
    pub fn get(&self, metric: Metric) -> i64 {
        match metric {
            Metric::LiveBytes => self.live_bytes.unwrap_or(0),
            Metric::LiveCount => self.live_count.unwrap_or(0),
            Metric::AllocBytes => self.alloc_bytes,
            Metric::AllocCount => self.alloc_count,
        }
    }

    /// Of two sites together.
    pub fn plus(self, other: Self) -> Self {
        let live = |a: Option<i64>, b: Option<i64>| a.zip(b).map(|(a, b)| a.saturating_add(b));
        Self {
            alloc_count: self.alloc_count.saturating_add(other.alloc_count),
            alloc_bytes: self.alloc_bytes.saturating_add(other.alloc_bytes),
            live_count: live(self.live_count, other.live_count),
            live_bytes: live(self.live_bytes, other.live_bytes),
        }
    }

    /// The figures that rose. Those that fell are zero.
    pub(super) fn growth(&self) -> Totals {
        let rise = |change: i64| change.max(0).unsigned_abs();
        Totals {
            alloc_count: rise(self.alloc_count),
            alloc_bytes: rise(self.alloc_bytes),
            live_count: self.live_count.map(rise),
            live_bytes: self.live_bytes.map(rise),
        }
    }
}

/// Adds two figures, of which either may not have been measured.
pub(super) fn sum(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    b.map(|b| b.saturating_add(a.unwrap_or(0))).or(a)
}

/// Takes a part from a figure, if that was measured.
pub(super) fn less(whole: Option<u64>, part: Option<u64>) -> Option<u64> {
    whole.map(|whole| whole.saturating_sub(part.unwrap_or(0)))
}

impl Totals {
    pub fn sum<'a>(tracked_frees: bool, parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::zero(tracked_frees);
        parts.into_iter().for_each(|part| sum.absorb(part));
        sum
    }

    pub fn zero(tracked_frees: bool) -> Self {
        let live = tracked_frees.then_some(0);
        Self { live_count: live, live_bytes: live, ..Self::default() }
    }

    /// A live figure that was not tracked is zero.
    pub fn get(&self, metric: Metric) -> u64 {
        match metric {
            Metric::LiveBytes => self.live_bytes.unwrap_or(0),
            Metric::LiveCount => self.live_count.unwrap_or(0),
            Metric::AllocBytes => self.alloc_bytes,
            Metric::AllocCount => self.alloc_count,
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        self.alloc_count = self.alloc_count.saturating_add(other.alloc_count);
        self.alloc_bytes = self.alloc_bytes.saturating_add(other.alloc_bytes);
        self.live_count = sum(self.live_count, other.live_count);
        self.live_bytes = sum(self.live_bytes, other.live_bytes);
    }

    pub(super) fn remove(&mut self, part: &Self) {
        self.alloc_count = self.alloc_count.saturating_sub(part.alloc_count);
        self.alloc_bytes = self.alloc_bytes.saturating_sub(part.alloc_bytes);
        self.live_count = less(self.live_count, part.live_count);
        self.live_bytes = less(self.live_bytes, part.live_bytes);
    }

    /// What they were before `change`.
    pub(super) fn before(&self, change: &Change) -> Self {
        let undo = |now: u64, change: i64| now.saturating_add_signed(change.saturating_neg());
        Self {
            alloc_count: undo(self.alloc_count, change.alloc_count),
            alloc_bytes: undo(self.alloc_bytes, change.alloc_bytes),
            live_count: self.live_count.map(|now| undo(now, change.live_count.unwrap_or(0))),
            live_bytes: self.live_bytes.map(|now| undo(now, change.live_bytes.unwrap_or(0))),
        }
    }

    pub fn since(&self, earlier: &Self) -> Change {
        let less = |now: u64, then: u64| {
            (i128::from(now) - i128::from(then)).clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64
        };
        Change {
            alloc_count: less(self.alloc_count, earlier.alloc_count),
            alloc_bytes: less(self.alloc_bytes, earlier.alloc_bytes),
            live_count: self.live_count.map(|now| less(now, earlier.live_count.unwrap_or(0))),
            live_bytes: self.live_bytes.map(|now| less(now, earlier.live_bytes.unwrap_or(0))),
        }
    }
}

impl Estimate {
    /// Half the width of the figure's 95% confidence interval.
    pub fn margin(&self, metric: Metric) -> f64 {
        1.96 * match metric {
            Metric::LiveBytes => self.live_bytes_error,
            Metric::LiveCount => self.live_count_error,
            Metric::AllocBytes => self.alloc_bytes_error,
            Metric::AllocCount => self.alloc_count_error,
        }
    }

    /// The errors of a sum, or of a difference, of independent estimates.
    pub fn combine(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        let (Some(a), Some(b)) = (a, b) else { return a.or(b) };
        let both = |a: f64, b: f64| a.hypot(b).min(f64::MAX);
        Some(Self {
            samples: a.samples.saturating_add(b.samples),
            alloc_count_error: both(a.alloc_count_error, b.alloc_count_error),
            alloc_bytes_error: both(a.alloc_bytes_error, b.alloc_bytes_error),
            live_count_error: both(a.live_count_error, b.live_count_error),
            live_bytes_error: both(a.live_bytes_error, b.live_bytes_error),
        })
    }
}

impl Site {
    /// How many stacks the site sums.
    pub fn stacks(&self) -> u64 {
        self.merged.map_or(1, |merged| merged.stacks)
    }

    /// Its frames are the steps of a holder's path.
    pub fn is_holder(&self) -> bool {
        self.heap.is_some() && self.estimate.is_none()
    }

    /// The part of each process.
    pub(crate) fn shares(&self) -> impl Iterator<Item = Share> {
        let whole = self.by_process.is_empty().then_some(Share { pid: self.pid, totals: self.totals });
        self.by_process.iter().copied().chain(whole)
    }

    /// [`Self::absorb`] for sites that may have been compared with earlier ones.
    pub fn add(&mut self, other: &Self) {
        self.absorb(other);
        // A change that was saved is that of one stack, not of the sum.
        self.change = None;
        self.base.iter_mut().zip(&other.base).for_each(|(ours, theirs)| ours.absorb(theirs));
    }

    /// Adds another site's figures, and keeps this one's stack.
    pub(super) fn absorb(&mut self, other: &Self) {
        let mut merged =
            self.merged.unwrap_or(super::Merged { stacks: 1, heaviest: self.totals, call_percent: None });
        merged.stacks = merged.stacks.saturating_add(other.stacks());
        self.merged = Some(merged);
        self.totals.absorb(&other.totals);
        self.checked.absorb(&other.checked);
        self.min_size = self.min_size.min(other.min_size);
        self.max_size = self.max_size.max(other.max_size);
        self.estimate = Estimate::combine(self.estimate, other.estimate);
        self.bytes_at_peak = self.bytes_at_peak.saturating_add(other.bytes_at_peak);
        self.most_bytes =
            self.most_bytes.zip(other.most_bytes).map(|(ours, theirs)| ours.saturating_add(theirs));
        self.temporary_count = self.temporary_count.saturating_add(other.temporary_count);
        Bucket::add_all(&mut self.live_sizes, &other.live_sizes);
        self.absorb_history(other);
        match (&mut self.ages, &other.ages) {
            (Some(ours), Some(theirs)) => {
                ours.oldest_ms = ours.oldest_ms.max(theirs.oldest_ms);
                ours.newest_ms = ours.newest_ms.min(theirs.newest_ms);
                Bucket::add_all(&mut ours.buckets, &theirs.buckets);
            }
            (None, theirs) => self.ages = theirs.clone(),
            (_, None) => {}
        }
    }
}

impl Profile {
    /// Everything but the sites.
    pub fn header(&self) -> Self {
        let (method, measured) = (self.method.clone(), self.measured.clone());
        let (view, notes) = (self.view.clone(), self.notes.clone());
        Self { method, measured, view, notes, lost_blocks: None, sites: Vec::new(), ..*self }
    }
}
