//! What grew from one profile to another.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::group::Group;
use super::{Estimate, GroupBy, Metric, Profile, Site, Totals};
use crate::caveat::Caveat;
use crate::units::{bytes, count, duration};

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
            base.tracked_frees || !self.tracked_frees,
            "the base has no live figures; record it with --track-free too"
        );
        Ok(())
    }

    /// Readies the header of `now` for sites that are growth. It loses what cannot be subtracted.
    pub(super) fn begin_difference(&mut self, now: &Self, base: &Self) {
        self.view.base = Some(*base.totals);
        self.view.omitted.clear();
        self.gaps = Some([now.all_gaps(), base.all_gaps()].concat());
        (self.resident, self.runtime_heaps, self.memory, self.verdict) = Default::default();
        (self.view.highlights, self.memory_history) = Default::default();
        self.totals = Totals::zero(self.tracked_frees).into();
        (self.estimate, self.history, self.peak, self.sizes) = (None, None, None, Vec::new());
        self.capture.sampling = self.capture.sampling.or(base.capture.sampling);
        if base.view.group_by == GroupBy::Caller {
            self.view.group_by = GroupBy::Caller;
        }

        let mut note = |text: &str| self.notes.push(text.into());
        let peaks = base.peak.zip(now.peak).map(|(was, is)| (was.bytes, is.bytes));
        if let Some((was, is)) = peaks.filter(|(was, is)| is.abs_diff(*was) > (was / 10).max(1 << 20)) {
            note(&Caveat::PeakChanged { was, is }.to_string());
        }
        if let Some((was, is)) =
            base.totals.checked.unreachable_bytes.zip(now.totals.checked.unreachable_bytes)
        {
            note(&format!(
                "What nothing points to went from {} to {}; the sites here are by live bytes.",
                bytes(was),
                bytes(is)
            ));
        }
        let mut names = BTreeSet::new();
        if !now.processes.iter().all(|process| names.insert(&process.name)) {
            note("The processes of one program are summed, under the pid of one of them.");
        }
        if base.lost.events > 0 {
            note(&format!(
                "The base lost {} of its events, so the growth is uncertain.",
                count(base.lost.events)
            ));
        }
        if !base.view.omitted.is_empty() {
            note("The base was saved without some of its sites, and those look new here.");
        }
        if !now.view.omitted.is_empty() {
            note("The profile was saved without some of its sites, so their growth is missing.");
        }
        let limits =
            |p: &Self| (p.capture.min_size, p.capture.max_size, p.capture.min_age_ms, p.capture.stack_depth);
        if limits(now) != limits(base) {
            note(
                "The base was recorded with other limits on size, age or stack depth, which can look like growth.",
            );
        }
        let [length, base_length] =
            [now, base].map(|profile| Duration::from_millis(profile.capture.duration_ms));
        let differ = length.abs_diff(base_length) > length.max(base_length) / 10;
        if differ && !length.min(base_length).is_zero() && !now.is_same_trace(base) {
            note(&format!(
                "This trace ran for {} and the base for {}, so a steady leak or load differs by that alone.",
                duration(length),
                duration(base_length)
            ));
        }
        let earlier = base.builds();
        let stem = |module: &str| module.replace(|letter: char| letter.is_ascii_digit() || letter == '.', "");
        let (builds, stems): (BTreeSet<_>, BTreeSet<_>) =
            earlier.into_iter().map(|(build, module)| (build, stem(module))).unzip();
        for (_, module) in now.builds().into_iter().filter(|(build, _)| !builds.contains(build)) {
            if stems.contains(&stem(module)) {
                note(&format!(
                    "{module} is another build than in the base, so its frames are matched by function alone, \
                     and those with no name may look new."
                ));
            }
        }
    }

    /// The earlier figures of a report that has every stack and its change. `None` if it has no changes.
    pub fn previous(&self) -> Option<Self> {
        let mut previous = Self { totals: self.totals.before(&self.view.change?).into(), ..self.clone() };
        for site in &mut previous.sites {
            site.totals = site.totals.before(&site.change.take().unwrap_or_default());
        }
        Some(previous)
    }

    pub(super) fn is_same_trace(&self, other: &Self) -> bool {
        self.capture.started_unix_ms != 0 && self.capture.started_unix_ms == other.capture.started_unix_ms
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
        (site.ages, site.history, site.live_sizes) = (None, Vec::new(), Vec::new());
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
