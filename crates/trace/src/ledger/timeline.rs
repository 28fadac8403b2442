//! Memory over time and at its peak, in total and for each site.
//!
//! Nothing here visits all sites. A site catches up only when it is about to change: its value has
//! been the same since its last change, so that is its value at every point and peak in between.

use heaptrace_profile::{Bucket, History, LeftBehind, Peak};

use super::Settings;
use super::process::{ProcessLedger, Site};
use super::summary::Histogram;
use super::weight::Amount;

/// With the one at the end of the trace. When they run out, every other one is dropped.
const MOST_POINTS: u64 = 64;
/// A block is temporary if it is freed by this tick of the millisecond clock after its own.
const TEMPORARY_MS: u64 = 1;

/// A site's label, and how much more it holds.
pub type Change = (u32, i64);

/// Where the trace stands.
#[derive(Clone, Copy, Debug, Default)]
struct Moment {
    now_ms: u64,
    /// Points are `1 << shift` milliseconds apart.
    shift: u32,
    /// The time of the latest point.
    point_ms: u64,
    /// How often the peak has risen.
    peaks: u64,
}

impl Moment {
    /// Events of different threads can be a little out of order, and time does not follow them back.
    #[inline]
    fn advance(&mut self, now_ms: u64) {
        if now_ms > self.now_ms {
            while now_ms >> self.shift >= MOST_POINTS - 1 {
                self.shift += 1;
            }
            (self.now_ms, self.point_ms) = (now_ms, now_ms >> self.shift << self.shift);
        }
    }

    fn points_by(&self, time_ms: u64) -> usize {
        (time_ms >> self.shift) as usize + 1
    }
}

/// The past of one figure.
#[derive(Clone, Debug, Default)]
pub struct SiteHistory {
    /// The moment that it last caught up with.
    point_ms: u64,
    peaks: u64,
    shift: u32,
    /// Its process has exited, so it is no part of a later peak.
    has_exited: bool,
    at_peak: u64,
    most: u64,
    /// What [`Timeline::changes`] knows the site by. Zero unless it has been given one.
    label: u32,
    /// Those up to `point_ms`, less the zeros at their end.
    points: Vec<u64>,
    temporary: Amount,
}

impl SiteHistory {
    pub fn label(&self) -> u32 {
        self.label
    }

    fn fall(&self, bytes: u64) -> Change {
        (self.label, (bytes as i64).wrapping_neg())
    }

    /// `value` is the figure before it changes.
    #[inline]
    fn catch_up(&mut self, value: u64, moment: &Moment) {
        if self.peaks != moment.peaks {
            (self.peaks, self.at_peak) = (moment.peaks, if self.has_exited { 0 } else { value });
        }
        if self.point_ms < moment.point_ms {
            self.fill(value, moment);
        }
    }

    #[cold]
    fn fill(&mut self, value: u64, moment: &Moment) {
        let (stride, mut indexes) = (1u64 << moment.shift.saturating_sub(self.shift), 0..);
        self.points.retain(|_| indexes.next().is_some_and(|index| index % stride == 0));
        if value != 0 {
            let length = moment.points_by(moment.point_ms);
            self.points.reserve_exact(length.next_power_of_two().saturating_sub(self.points.len()));
            self.points.resize(moment.points_by(self.point_ms), 0);
            self.points.resize(length, value);
        }
        (self.point_ms, self.shift) = (moment.point_ms, moment.shift);
    }

    /// Every point, then `value`, which is the figure now; and the figure at the peak.
    fn read(&self, value: u64, moment: &Moment) -> (Vec<u64>, u64) {
        let mut trail = self.clone();
        trail.catch_up(value, moment);
        trail.fill(value, moment);
        trail.points.resize(moment.points_by(moment.point_ms), 0);
        trail.points.push(value);
        (trail.points, trail.at_peak)
    }
}

/// Carries the timeline's moment to one process's sites, and their changes back.
#[derive(Default)]
pub(super) struct Recorder {
    moment: Moment,
    added: u64,
    removed: u64,
    changes: Option<Vec<Change>>,
    /// The size of the latest allocation, and what it stands for.
    allocated: Option<(u64, Amount)>,
    /// Its place among the processes that have exited, from 1.
    exit: Option<u64>,
}

/// Each is called before the site's figures change.
impl Recorder {
    #[inline]
    pub fn allocating(&mut self, site: &mut Site, size: u64, amount: Amount, settings: &Settings) {
        self.allocated = Some((size, amount));
        if !settings.track_free {
            site.trail.catch_up(site.allocated.bytes, &self.moment);
            self.added = self.added.wrapping_add(amount.bytes);
        }
    }

    pub fn now_ms(&self) -> u64 {
        self.moment.now_ms
    }

    #[inline]
    pub fn adding(&mut self, site: &mut Site, amount: Amount) {
        site.trail.catch_up(site.live.bytes, &self.moment);
        self.added = self.added.wrapping_add(amount.bytes);
        site.trail.most = site.trail.most.max(site.live.bytes.saturating_add(amount.bytes));
        self.changes.iter_mut().for_each(|changes| changes.push((site.trail.label, amount.bytes as i64)));
    }

    #[inline]
    pub fn removing(&mut self, site: &mut Site, amount: Amount) {
        if amount.bytes > 0 {
            site.trail.catch_up(site.live.bytes, &self.moment);
            self.removed = self.removed.wrapping_add(amount.bytes);
            self.changes.iter_mut().for_each(|changes| changes.push(site.trail.fall(amount.bytes)));
        }
    }

    #[inline]
    pub fn freeing(&self, site: &mut Site, born_ms: u64, amount: Amount) {
        if self.moment.now_ms <= born_ms + TEMPORARY_MS {
            site.trail.temporary += amount;
        }
    }
}

/// Live bytes over all processes, or the bytes allocated so far when frees are not tracked.
#[derive(Default)]
pub struct Timeline {
    moment: Moment,
    bytes: u64,
    /// The part that processes had when they exited. It stays listed as live, but nobody holds it.
    left_behind: u64,
    /// The same, before the latest exit.
    left_before: u64,
    left_trail: SiteHistory,
    exits: u64,
    trail: SiteHistory,
    peak: Peak,
    /// If they are wanted: the changes in what running processes hold, in order, until someone takes them.
    pub changes: Option<Vec<Change>>,
    sizes: Histogram,
}

impl Timeline {
    #[inline(always)]
    pub(super) fn watch(
        &mut self,
        process: &mut ProcessLedger,
        now_ms: u64,
        change: impl FnOnce(&mut ProcessLedger),
    ) {
        self.moment.advance(now_ms);
        let recorder = &mut process.recorder;
        (recorder.moment, recorder.added, recorder.removed, recorder.allocated) = (self.moment, 0, 0, None);
        let known = self.changes.as_ref().map(Vec::len);
        if known.is_some() {
            recorder.changes = self.changes.take();
        }
        change(process);
        if let Some(known) = known {
            self.changes = process.recorder.changes.take();
            // They are one step, so no rise may come before a fall.
            self.changes
                .iter_mut()
                .for_each(|changes| changes[known..].sort_unstable_by_key(|(_, bytes)| *bytes));
        }
        if let Some((size, amount)) = process.recorder.allocated {
            self.sizes.add_size(size, amount);
        }
        if self.trail.point_ms < self.moment.point_ms {
            self.trail.fill(self.bytes, &self.moment);
        }
        self.bytes =
            self.bytes.saturating_add(process.recorder.added).saturating_sub(process.recorder.removed);
        let held = self.held();
        if held > self.peak.bytes {
            self.peak = Peak { at_ms: self.moment.now_ms, bytes: held };
            self.moment.peaks += 1;
        }
    }

    /// For a process that has exited, in a trace of frees.
    pub fn retire(&mut self, process: &mut ProcessLedger, now_ms: u64) {
        self.moment.advance(now_ms);
        self.left_trail.catch_up(self.left_behind, &self.moment);
        self.exits += 1;
        (self.left_before, process.recorder.exit) = (self.left_behind, Some(self.exits));
        for site in &mut process.sites {
            site.trail.catch_up(site.live.bytes, &self.moment);
            site.trail.has_exited = true;
            self.left_behind = self.left_behind.saturating_add(site.live.bytes);
            self.changes.iter_mut().for_each(|changes| changes.push(site.trail.fall(site.live.bytes)));
        }
    }

    /// For a site that has no blocks yet.
    pub fn label(process: &mut ProcessLedger, site: usize, label: u32) {
        process.sites[site].trail.label = label;
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak.bytes
    }

    /// By the processes that run.
    pub fn held(&self) -> u64 {
        self.bytes.saturating_sub(self.left_behind)
    }

    fn at(&self, duration_ms: u64) -> Moment {
        let mut moment = self.moment;
        moment.advance(duration_ms);
        moment
    }

    /// The history, the peak and the sizes of a profile.
    pub fn of_all(
        &self,
        duration_ms: u64,
        tracked_frees: bool,
    ) -> (Option<History>, Option<Peak>, Vec<Bucket>) {
        let moment = self.at(duration_ms);
        let bytes = self.trail.read(self.bytes, &moment).0;
        (
            Some(History { step_ms: 1 << moment.shift, bytes, left_behind: Vec::new() }),
            tracked_frees.then_some(self.peak),
            self.sizes.buckets(),
        )
    }

    /// [`History::left_behind`]. If the trace `is_over`, no process runs, and the latest exit is its end.
    pub fn left_by_all(&self, duration_ms: u64, is_over: bool) -> Vec<u64> {
        let most = if is_over { self.left_before } else { self.left_behind };
        let points = self.left_trail.read(self.left_behind, &self.at(duration_ms)).0;
        if most == 0 { Vec::new() } else { points.into_iter().map(|bytes| bytes.min(most)).collect() }
    }

    /// The part of that which a site of this process has.
    pub fn left_by(
        &self,
        process: &ProcessLedger,
        site: &Site,
        duration_ms: u64,
        is_over: bool,
    ) -> Option<LeftBehind> {
        let has_left = process.recorder.exit.is_some_and(|exit| !is_over || exit < self.exits);
        // The site last caught up when its process exited.
        let point = self.at(duration_ms).points_by(site.trail.point_ms);
        (has_left && site.live.bytes > 0).then_some(LeftBehind { point, bytes: site.live.bytes })
    }

    /// Fills in the past of `shown`, which is `site` as that profile will list it.
    pub fn of_site(
        &self,
        site: &Site,
        duration_ms: u64,
        tracked_frees: bool,
        shown: &mut heaptrace_profile::Site,
    ) {
        let value = if tracked_frees { site.live.bytes } else { site.allocated.bytes };
        let (history, at_peak) = site.trail.read(value, &self.at(duration_ms));
        if history.iter().any(|bytes| *bytes > 0) {
            shown.history = history;
        }
        if tracked_frees {
            (shown.bytes_at_peak, shown.temporary_count) = (at_peak, site.trail.temporary.count());
            shown.most_bytes = Some(site.trail.most);
        }
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::Profile;
    use proptest::prelude::*;

    use super::*;

    /// When, in which of two processes, at which of its sites, and the site's live bytes after it.
    type Step = (u64, usize, usize, u64);

    fn live_before(steps: &[Step], time_ms: u64) -> [[u64; 3]; 2] {
        let mut live = [[0; 3]; 2];
        steps
            .iter()
            .filter(|step| step.0 < time_ms)
            .for_each(|&(_, pid, site, bytes)| live[pid][site] = bytes);
        live
    }

    #[test]
    fn what_a_process_leaves_behind_is_told_apart_from_its_exit_on() {
        let mut timeline = Timeline::default();
        let mut processes = [(); 3].map(|()| ProcessLedger::default());
        let lives = [(100, 10, 25), (20, 30, 45), (3, 50, 90)];
        for (process, (bytes, born_ms, exit_ms)) in processes.iter_mut().zip(lives) {
            timeline.watch(process, born_ms, |process| process.add_live(0, Amount::one(bytes)));
            timeline.retire(process, exit_ms);
        }
        for is_over in [false, true] {
            // The points were 1 ms apart at the first exits, and are 2 ms apart now.
            let held_at = |ms: u64, (bytes, born_ms, exit_ms): (u64, u64, u64)| {
                if born_ms < ms && (ms <= exit_ms || (is_over && exit_ms == 90)) { bytes } else { 0 }
            };
            let times = || (0..=100).step_by(2).chain([100]);
            let (history, peak, _) = timeline.of_all(100, true);
            let history = History { left_behind: timeline.left_by_all(100, is_over), ..history.unwrap() };
            let expected = times().map(|ms| lives.iter().map(|life| held_at(ms, *life)).sum::<u64>());
            assert_eq!((history.of_running(), peak.unwrap().bytes), (expected.collect(), 100));
            for (process, life) in processes.iter().zip(lives) {
                let (site, mut shown) = (&process.sites()[0], heaptrace_profile::Site::default());
                timeline.of_site(site, 100, true, &mut shown);
                shown.left_behind.extend(timeline.left_by(process, site, 100, is_over));
                assert_eq!(shown.history_of_running(), Vec::from_iter(times().map(|ms| held_at(ms, life))));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn history_and_peak_are_those_of_a_full_replay(
            mut steps in prop::collection::vec(
                (prop_oneof![9 => 0..5u64, 3 => 0..200u64, 1 => 0..100_000u64], 0..2usize, 0..3usize, 0..4u64),
                0..80,
            ),
            idle_ms in prop_oneof![Just(0u64), 0..1000u64, Just(1 << 40)],
        ) {
            let mut timeline = Timeline::default();
            let mut processes = [(); 2].map(|()| ProcessLedger::default());
            processes.iter_mut().for_each(|process| (0..2).for_each(|_| _ = process.add_site()));
            let (mut now_ms, mut live, mut at_peak, mut peak) = (0, [[0; 3]; 2], [[0; 3]; 2], Peak::default());
            for (time_ms, pid, site, bytes) in &mut steps {
                now_ms += *time_ms;
                *time_ms = now_ms;
                timeline.watch(&mut processes[*pid], now_ms, |process| {
                    process.add_live(*site as u32, Amount::one(*bytes));
                    process.remove_live(*site as u32, Amount::one(live[*pid][*site]));
                });
                live[*pid][*site] = *bytes;
                if live.as_flattened().iter().sum::<u64>() > peak.bytes {
                    (at_peak, peak) = (live, Peak { at_ms: now_ms, bytes: live.as_flattened().iter().sum() });
                }
            }

            let mut profile = Profile::new(true);
            profile.method.capture.duration_ms = now_ms + idle_ms;
            (profile.history, profile.peak, profile.sizes) = timeline.of_all(profile.method.capture.duration_ms, true);
            let History { step_ms, bytes, .. } = profile.history.clone().unwrap();
            prop_assert!(bytes.len() as u64 <= MOST_POINTS);
            let times = (0..=profile.method.capture.duration_ms).step_by(step_ms.try_into().unwrap_or(usize::MAX));
            let expected: Vec<_> = times.map(|time| live_before(&steps, time)).chain([live]).collect();
            let totals: Vec<u64> = expected.iter().map(|live| live.as_flattened().iter().sum()).collect();
            prop_assert_eq!((bytes, profile.peak), (totals, Some(peak)));
            for (pid, process) in processes.iter().enumerate() {
                for (number, site) in process.sites().iter().enumerate() {
                    prop_assert!(site.trail.points.capacity() as u64 <= MOST_POINTS);
                    let mut shown = heaptrace_profile::Site { history: vec![0; expected.len()], ..Default::default() };
                    timeline.of_site(site, profile.method.capture.duration_ms, true, &mut shown);
                    let history: Vec<u64> = expected.iter().map(|live| live[pid][number]).collect();
                    prop_assert_eq!((shown.history, shown.bytes_at_peak), (history, at_peak[pid][number]));
                }
            }
        }
    }
}
