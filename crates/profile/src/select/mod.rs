//! From all that a trace saw to what a report shows: filtered, grouped, ranked and cut.

mod compare;
mod group;
mod highlights;
mod peak;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::compare::Shares;
pub use self::compare::WholeCaller;
use self::group::group;
pub use self::highlights::{Highlight, Highlights};
use crate::history::Exited;
use crate::{Change, Estimate, Incomplete, Metric, Profile, Site, Totals};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum GroupBy {
    /// One entry for each call stack
    #[default]
    Stack,
    /// One entry for the stacks that share their first frame outside allocator wrappers
    Caller,
}

/// Which sites to show, and in what order. The default keeps every stack.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub group_by: GroupBy,
    pub sort_by_count: bool,
    /// Keep the stacks in which a function's name contains this.
    pub filter: Option<String>,
    /// Keep the top sites that together make up this share of those that pass the filter.
    pub percentage: Option<f64>,
    pub max_entries: Option<usize>,
    /// Leave out the sites with no live block, when frees were tracked.
    pub only_live: bool,
    /// More wrappers: functions, `module+0xOFFSET` or modules, where `*` stands for any text.
    pub wrappers: Vec<String>,
    pub internal_stats: bool,
}

/// The earlier profile that changes are measured from.
#[derive(Clone, Copy, Default)]
pub enum Baseline<'a> {
    #[default]
    None,
    /// An earlier report of the same trace. Sites keep their figures and gain a `change`.
    Previous(&'a Profile),
    /// A profile of any run. The figures become what grew since.
    Base(&'a Profile),
}

/// How a profile was selected.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct View {
    pub ranked_by: Metric,
    pub group_by: GroupBy,
    /// With the sites, these add up to the profile's totals.
    pub omitted: Vec<Omitted>,
    /// The allocations whose stack is not complete, by cause, omitted sites included.
    pub incomplete: BTreeMap<Incomplete, u64>,
    pub highlights: Highlights,
    /// The few sites that held most at the peak. They need not be among the profile's.
    #[serde(skip)]
    pub peak_sites: Vec<Site>,
    /// The net change of the totals since the previous report or the base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    /// Present in a difference: the totals of the base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<Totals>,
}

/// Sites that were left out for one reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Omitted {
    pub reason: Reason,
    pub sites: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Filter,
    NothingLive,
    NoGrowth,
    Percentage,
    MaxEntries,
}

impl View {
    pub fn is_filtered(&self) -> bool {
        self.omitted.iter().any(|omitted| omitted.reason == Reason::Filter)
    }

    fn omit(&mut self, reason: Reason, totals: &Totals) {
        match self.omitted.iter_mut().find(|omitted| omitted.reason == reason) {
            Some(omitted) => {
                omitted.sites = omitted.sites.saturating_add(1);
                omitted.totals.absorb(totals);
            }
            None => self.omitted.push(Omitted { reason, sites: 1, totals: *totals }),
        }
    }

    fn cut(&mut self, sites: &mut Vec<Site>, keep: usize, reason: Reason) {
        for site in sites.drain(keep.min(sites.len())..) {
            self.omit(reason, &site.totals);
        }
    }
}

impl Selection {
    /// The profile that a report shows: processes and sites in rank order, and `view` filled.
    pub fn select(&self, profile: &Profile, baseline: Baseline) -> Profile {
        self.select_by(profile, baseline, false, false)
    }

    /// The same, but a caller is one site for all the processes of a program.
    pub fn select_across_processes(&self, profile: &Profile, baseline: Baseline) -> Profile {
        self.select_by(profile, baseline, self.group_by == GroupBy::Caller, false)
    }

    /// With `any_figure`, a difference keeps the sites that grew in any figure.
    pub fn select_by(
        &self,
        profile: &Profile,
        baseline: Baseline,
        by_program: bool,
        any_figure: bool,
    ) -> Profile {
        let metric = Metric::new(profile.method.tracked_frees, self.sort_by_count);
        let mut shown = self.header(profile, metric);
        let (earlier, is_difference) = match baseline {
            Baseline::None => (None, false),
            Baseline::Previous(previous) => (Some(previous), false),
            Baseline::Base(base) => (Some(base), true),
        };
        if let Some(earlier) = earlier {
            shown.view.change = Some(profile.totals.since(&earlier.totals));
            if is_difference {
                shown.begin_difference(profile, earlier);
            }
        }

        let mut peak_stacks = Vec::new();
        let groups = group(profile, earlier, is_difference, by_program, self);
        let mut shares = is_difference.then(|| Shares::new(&groups, profile.method.tracked_frees));
        let exited = Exited::of(profile);
        for group in groups {
            let Some(mut site) = group.merge(metric) else { continue };
            if earlier.is_some() {
                let change = site.totals.since(&group.earlier);
                site.change = Some(change);
                if let Some(shares) = &mut shares {
                    shares.give(&group, &mut site);
                    shown.totals.absorb(&site.totals);
                    shown.estimate = Estimate::combine(shown.estimate, site.estimate);
                }
            }
            site.trend = shown.trend_of_site(&site, &exited);
            // Text shows one figure, so a share in another is nothing to list.
            let is_blank = self.only_live && site.totals.get(metric) == 0;
            if !group.wanted {
                shown.view.omit(Reason::Filter, &site.totals);
            } else if is_difference && (is_blank || !site.grew(metric, any_figure)) {
                shown.view.omit(Reason::NoGrowth, &site.totals);
            } else {
                peak_stacks.push(group.heaviest_at_peak().filter(|_| !is_difference));
                shown.sites.push(site);
            }
        }

        // Sites that were cut before the profile was saved are in the saved highlights alone.
        if profile.view.omitted.is_empty() || self.filter.is_some() {
            shown.view.highlights = Highlights::of(&shown.sites);
        } else {
            shown.view.highlights.set_apart(&exited);
        }
        shown.view.peak_sites = highlights::peak_sites(&shown.sites, &peak_stacks);
        if self.only_live {
            let is_empty =
                |site: &mut Site| site.totals.live_count == Some(0) && site.totals.get(metric) == 0;
            for site in shown.sites.extract_if(.., is_empty) {
                shown.view.omit(Reason::NothingLive, &site.totals);
            }
        }
        // A leak comes before any cache, however large.
        let leaked = |site: &Site| match metric.is_count() {
            true => site.checked.unreachable_count.unwrap_or(0),
            false => site.checked.unreachable_bytes.unwrap_or(0),
        };
        let weight = |site: &Site| (leaked(site), metric.rank(&site.totals));
        shown.sites.sort_unstable_by(|a, b| {
            let by_weight = weight(b).cmp(&weight(a));
            by_weight.then(a.pid.cmp(&b.pid)).then_with(|| a.frames.cmp(&b.frames))
        });
        // A cut must not take the stack that the answer names. Text lists the peak's stacks apart.
        let is_cut =
            self.percentage.is_some() || self.max_entries.is_some_and(|most| most < shown.sites.len());
        if is_cut && !self.only_live && shown.leading_peak().is_some() {
            let top = (0..shown.sites.len()).rev().max_by_key(|at| shown.sites[*at].bytes_at_peak);
            top.inspect(|top| shown.sites[..=*top].rotate_right(1));
        }
        if let Some(percentage) = self.percentage {
            let keep = covering(&shown.sites, metric, percentage);
            shown.view.cut(&mut shown.sites, keep, Reason::Percentage);
        }
        shown.view.cut(&mut shown.sites, self.max_entries.unwrap_or(usize::MAX), Reason::MaxEntries);
        shown.sum_listed_sites();
        shown
    }

    /// What holds for the whole trace is summed here once, and then survives every later cut.
    fn header(&self, profile: &Profile, metric: Metric) -> Profile {
        let mut shown = profile.header();
        shown.view.ranked_by = metric;
        if self.group_by == GroupBy::Caller {
            shown.view.group_by = GroupBy::Caller;
        }
        shown.processes.sort_by_key(|process| (Reverse(metric.rank(&process.totals)), process.pid));
        if !self.internal_stats {
            shown.method.internal = None;
        }
        if shown.estimate.is_none() {
            shown.estimate =
                profile.sites.iter().fold(None, |sum, site| Estimate::combine(sum, site.estimate));
        }
        if shown.view.incomplete.is_empty() {
            for site in &profile.sites {
                let Some(cause) = site.incomplete_cause() else { continue };
                let count = shown.view.incomplete.entry(cause).or_default();
                *count = count.saturating_add(site.totals.alloc_count);
            }
        }
        shown
    }
}

/// How many of the ranked sites it takes to make up `percentage` of them all.
fn covering(sites: &[Site], metric: Metric, percentage: f64) -> usize {
    let weights = || sites.iter().map(|site| u128::from(site.totals.get(metric)));
    let goal = weights().sum::<u128>() as f64 * percentage;
    let mut sum = 0;
    weights()
        .take_while(|weight| {
            let short = ((sum * 100) as f64) < goal;
            sum += weight;
            short
        })
        .count()
}

#[cfg(test)]
mod tests;
