//! What grew from one profile to another.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::group::Group;
use crate::{Capture, Estimate, GroupBy, Metric, Note, Profile, Site, Totals};

impl Profile {
    /// Fails when the figures of `base` do not mean what this profile's do.
    pub fn check_base(&self, base: &Self) -> Result<()> {
        ensure!(
            self.view.base.is_none() && base.view.base.is_none(),
            "one of them is already a difference; compare two recordings"
        );
        ensure!(
            self.measure() == base.measure(),
            "only one was recorded with --growth or --resident; record both alike"
        );
        ensure!(
            base.method.tracked_frees || !self.method.tracked_frees,
            "the base has no live figures; record it with --track-free too"
        );
        Ok(())
    }

    /// Readies the header of `now` for sites that are growth. It loses what cannot be subtracted.
    pub(super) fn begin_difference(&mut self, now: &Self, base: &Self) {
        self.view.base = Some(*base.totals);
        self.view.omitted.clear();
        self.method.gaps = Some([now.all_gaps(), base.all_gaps()].concat());
        (self.resident, self.runtime_heaps, self.memory, self.verdict) = Default::default();
        (self.view.highlights, self.memory_history) = Default::default();
        self.totals = Totals::zero(self.method.tracked_frees).into();
        (self.estimate, self.history, self.peak, self.sizes) = (None, None, None, Vec::new());
        self.method.capture.sampling = self.method.capture.sampling.or(base.method.capture.sampling);
        if base.view.group_by == GroupBy::Caller {
            self.view.group_by = GroupBy::Caller;
        }

        self.notes.extend(now.notes_on(base));
    }

    /// What a difference from `base` hides, and what in it may only look like growth.
    fn notes_on(&self, base: &Self) -> Vec<Note> {
        let peaks = base.peak.zip(self.peak).map(|(was, is)| (was.bytes, is.bytes));
        let peaks = peaks.filter(|(was, is)| is.abs_diff(*was) > (was / 10).max(1 << 20));
        let leaks = base.totals.checked.unreachable_bytes.zip(self.totals.checked.unreachable_bytes);
        let mut names = BTreeSet::new();
        let [then, now] = [base, self].map(|profile| &profile.method.capture);
        let limits = |it: &Capture| (it.min_size, it.max_size, it.min_age_ms, it.stack_depth);
        let [was, is] = [then, now].map(|capture| Duration::from_millis(capture.duration_ms));
        let lengths_differ = is.abs_diff(was) > is.max(was) / 10 && !is.min(was).is_zero();
        let notes = [
            peaks.map(|(was, is)| Note::PeakChanged(was, is)),
            leaks.map(|(was, is)| Note::LeaksChanged(was, is)),
            (!self.processes.iter().all(|it| names.insert(&it.name))).then_some(Note::ProgramsSummed),
            Note::unless_zero(Note::BaseLostEvents, base.method.lost.events),
            (!base.view.omitted.is_empty()).then_some(Note::BaseLacksSites),
            (!self.view.omitted.is_empty()).then_some(Note::ProfileLacksSites),
            (limits(now) != limits(then)).then_some(Note::OtherLimits),
            (lengths_differ && !self.is_same_trace(base)).then_some(Note::OtherLength(was, is)),
        ];
        let stem = |module: &str| module.replace(|letter: char| letter.is_ascii_digit() || letter == '.', "");
        let (builds, stems): (BTreeSet<_>, BTreeSet<_>) =
            base.builds().into_iter().map(|(build, module)| (build, stem(module))).unzip();
        let is_rebuilt =
            |(build, module): &(&str, &str)| !builds.contains(build) && stems.contains(&stem(module));
        let rebuilt = self.builds().into_iter().filter(is_rebuilt);
        notes
            .into_iter()
            .flatten()
            .chain(rebuilt.map(|(_, module)| Note::OtherBuild(module.into())))
            .collect()
    }

    /// The earlier figures of a report that has every stack and its change. `None` if it has no changes.
    pub fn previous(&self) -> Option<Self> {
        let (totals, mut previous) = (self.totals.before(&self.view.change?), self.clone());
        previous.totals = totals.into();
        for site in &mut previous.sites {
            site.totals = site.totals.before(&site.change.take().unwrap_or_default());
        }
        Some(previous)
    }

    pub(super) fn is_same_trace(&self, other: &Self) -> bool {
        self.method.capture.started_unix_ms != 0
            && self.method.capture.started_unix_ms == other.method.capture.started_unix_ms
    }

    pub(super) fn builds_shared_with<'a>(&'a self, other: &Self) -> BTreeSet<&'a str> {
        let theirs: BTreeSet<&str> = other.builds().into_iter().map(|(build, _)| build).collect();
        self.builds().into_iter().map(|(build, _)| build).filter(|build| theirs.contains(build)).collect()
    }

    /// Each build id, with the name of its module.
    fn builds(&self) -> BTreeSet<(&str, &str)> {
        let mut seen = foldhash::HashSet::default();
        let frames = self.sites.iter().flat_map(|site| &site.frames);
        let distinct = frames.filter(|frame| seen.insert(Arc::as_ptr(frame)));
        let mut builds = BTreeSet::new();
        builds.extend(distinct.filter_map(|frame| frame.build_id.as_deref().zip(frame.module_name())));
        builds
    }
}

/// All the stacks of one caller in a difference, with those that shrank or are gone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WholeCaller {
    pub number: usize,
    pub base: Totals,
    pub growth: Totals,
    pub estimate: Option<Estimate>,
}

/// Memory that only moved from one of a caller's stacks to another is no growth. So each caller's net growth is
/// shared among its groups, by how much each grew, and every way to sum them gives the same figures.
pub(super) struct Shares(Vec<Sharing>);

struct Sharing {
    caller: Arc<WholeCaller>,
    /// What is still to be given out, and the growth of the groups that are still to get a share.
    left: Totals,
    gross: Totals,
}

impl Shares {
    pub fn new(groups: &[Group], tracked_frees: bool) -> Self {
        let zero = Totals::zero(tracked_frees);
        let callers = groups.iter().map(|group| group.whole_caller + 1).max().unwrap_or(0);
        let mut sums = vec![([zero; 3], None); callers];
        for group in groups {
            let ([now, base, gross], estimate) = &mut sums[group.whole_caller];
            let (mut totals, mut error) = (zero, group.earlier_estimate);
            for site in group.sites() {
                totals.absorb(&site.totals);
                error = Estimate::combine(error, site.estimate);
            }
            now.absorb(&totals);
            base.absorb(&group.earlier);
            gross.absorb(&totals.since(&group.earlier).growth());
            *estimate = Estimate::combine(*estimate, error);
        }
        let sharing = |(number, ([now, base, gross], estimate)): (usize, ([Totals; 3], _))| {
            let growth = now.since(&base).growth();
            Sharing { caller: Arc::new(WholeCaller { number, base, growth, estimate }), left: growth, gross }
        };
        Self(sums.into_iter().enumerate().map(sharing).collect())
    }

    /// Turns the figures of `site`, which sums `group`, into its share.
    pub fn give(&mut self, group: &Group, site: &mut Site) {
        let Sharing { caller, left, gross } = &mut self.0[group.whole_caller];
        let own = site.totals.since(&group.earlier).growth();
        let share = |metric| {
            let part = u128::from(left.get(metric)) * u128::from(own.get(metric));
            (part / u128::from(gross.get(metric).max(1))) as u64
        };
        site.totals = Totals {
            alloc_count: share(Metric::AllocCount),
            alloc_bytes: share(Metric::AllocBytes),
            live_count: own.live_count.map(|_| share(Metric::LiveCount)),
            live_bytes: own.live_bytes.map(|_| share(Metric::LiveBytes)),
        };
        left.remove(&site.totals);
        gross.remove(&own);
        (site.base, site.whole_caller) = (Some(group.earlier), Some(caller.clone()));
        site.estimate = Estimate::combine(site.estimate, group.earlier_estimate);
        (site.ages, site.history, site.left_behind, site.live_sizes) = Default::default();
        (site.bytes_at_peak, site.most_bytes, site.temporary_count, site.checked, site.by_process) =
            Default::default();
    }
}

impl Site {
    /// For a site of a difference: whether it has a share in any figure of a caller that grew in `metric` or, with
    /// `any_figure`, in another.
    pub(super) fn grew(&self, metric: Metric, any_figure: bool) -> bool {
        let caller_grew = self.whole_caller.as_ref().is_some_and(|caller| caller.growth.get(metric) > 0);
        metric.rank(&self.totals) != [0; 4] && (any_figure || caller_grew)
    }
}
