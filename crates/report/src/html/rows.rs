//! The page's sites: the largest stacks whole and the rest merged, within a fixed size.
//!
//! The graph and the table are both sums of `stacks` and `merged`, so they cannot disagree.

use std::ops::Range;

use foldhash::HashMap;
use heaptrace_profile::units::count;
use heaptrace_profile::{
    Bucket, GroupBy, Highlight, Profile, Selection, Site, Totals, Trend, age_bucket, size_bucket,
};
use serde::Serialize;

use super::alike;
use super::names::{Names, json_size};
use crate::summary;
use crate::weight::{self, Figures, METRICS};

/// How many rows each list may have, and how many bytes of JSON they may add with their names.
const STACKS: (usize, usize) = (20_000, 11 << 20);
const CALLERS: (usize, usize) = (5_000, 3 << 20);
const MERGED: (usize, usize) = (5_000, 2 << 20);

/// From, to, count and bytes.
pub type Bars = Vec<[u64; 4]>;
/// A class, and the words.
pub type Badge = (&'static str, String);
/// With the number of its caller's entry.
type Member<'a> = (&'a Site, usize);

#[derive(Serialize)]
pub struct Rows {
    stacks: Vec<Row>,
    /// The stacks that did not fit, each row the sum for one caller or, with no frame, for the rest.
    merged: Vec<Row>,
    /// What holds for all of a caller's stacks together.
    callers: Vec<Row>,
    #[serde(flatten)]
    names: Names,
}

#[derive(Default, Serialize)]
struct Row {
    /// The rows of one caller have the same number.
    entry: Option<usize>,
    pid: u32,
    figures: Figures,
    frames: Vec<u32>,
    caller: usize,
    stacks: u64,
    /// What a report says after the caller's name and place, as an index into the strings.
    #[serde(skip_serializing_if = "Option::is_none")]
    calling: Option<u32>,
    /// It was saved as the sum for a caller, and only its heaviest stack has `frames`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    summed: bool,
    /// Indexes into the strings.
    facts: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base: Option<[u64; 4]>,
    /// Since the previous report.
    #[serde(skip_serializing_if = "Option::is_none")]
    change: Option<[i64; 4]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    margins: Option<[u64; 4]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trend: Option<Badge>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    history: Vec<u64>,
    /// Of a caller: its history without what exited processes left behind, where that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    running: Option<Vec<u64>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sizes: Bars,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ages: Bars,
}

/// A profile's stacks, grouped as the text report groups them.
pub struct Entries<'a> {
    profile: &'a Profile,
    entries: Vec<(Site, Vec<&'a Site>)>,
}

impl<'a> Entries<'a> {
    pub fn new(profile: &'a Profile, by_caller: &'a Selection) -> Self {
        Self { profile, entries: by_caller.entries(profile) }
    }

    /// The number of the entry that has this caller.
    pub fn find(&self, highlight: &Highlight) -> Option<usize> {
        let place = highlight.caller.as_ref().map(|frame| frame.place());
        self.entries.iter().position(|(sum, stacks)| {
            sum.caller_frame().map(|frame| frame.place()) == place
                && stacks.iter().any(|stack| stack.pid == highlight.pid)
        })
    }

    /// The rows, and a sentence if some stacks did not fit.
    pub fn rows(&self, full_stacks: bool) -> (Rows, Option<String>) {
        let mut writer = Writer { profile: self.profile, full_stacks, names: Names::default() };
        let sums = self.entries.iter().map(|(sum, _)| sum).zip(0..);
        let (callers, _) = writer.fit(sums.collect(), CALLERS, |writer, site| writer.row(site, false));
        let members = self.entries.iter().zip(0..);
        let members =
            members.flat_map(|((_, stacks), entry)| stacks.iter().map(move |stack| (*stack, entry)));
        let distinct = alike::sum(self.profile, members, full_stacks);
        let members = distinct.iter().map(|(site, entry)| (&**site, *entry));
        let (stacks, small) = writer.fit(members.collect(), STACKS, |writer, site| writer.row(site, true));

        let sums = sum_by_caller(&small);
        let sums = sums.iter().map(|(sum, entry)| (sum, *entry)).collect();
        let (mut merged, smallest) = writer.fit(sums, MERGED, Writer::figures_row);
        if let Some(((first, _), others)) = smallest.split_first() {
            let mut rest = Site { frames: Vec::new(), ..(*first).clone() };
            others.iter().for_each(|(site, _)| rest.add(site));
            merged.push(writer.figures_row(&rest));
        }

        let totals =
            Totals::sum(self.profile.method.tracked_frees, small.iter().map(|(site, _)| &site.totals));
        let warning = (!small.is_empty()).then(|| {
            let (number, figures) =
                (count(small.len() as u64), summary::Figures::plain(self.profile, &totals).ranked());
            let what = match self.profile.census {
                Some(_) => format!("holders ({figures}) lack the steps of their paths or are merged"),
                None => format!("stacks ({figures}) are merged by caller"),
            };
            format!(
                "To keep this page small, the {number} smallest {what}, and a search sees no more of them. \
                 The JSON profile has them all."
            )
        });
        (Rows { stacks, merged, callers, names: writer.names }, warning)
    }
}

/// One sum for each caller and process, with the caller for its only frame.
fn sum_by_caller(members: &[Member]) -> Vec<(Site, usize)> {
    let (mut index, mut sums) = (HashMap::<_, usize>::default(), Vec::<(Site, usize)>::new());
    for &(site, entry) in members {
        let at = *index.entry((entry, site.pid)).or_insert(sums.len());
        match sums.get_mut(at) {
            Some((sum, _)) => sum.add(site),
            None => {
                let frames = site.frames.get(site.caller).cloned().into_iter().collect();
                sums.push((Site { frames, caller: 0, ..site.clone() }, entry));
            }
        }
        // No merged row has these, and there can be very many sums.
        let sum = &mut sums[at].0;
        (sum.history, sum.left_behind, sum.live_sizes, sum.ages) = Default::default();
    }
    sums
}

struct Writer<'a> {
    profile: &'a Profile,
    full_stacks: bool,
    names: Names,
}

impl Writer<'_> {
    /// Rows for the sites that matter most under any figure, and the sites that did not fit.
    fn fit<'a>(
        &mut self,
        mut members: Vec<Member<'a>>,
        (most_rows, most_bytes): (usize, usize),
        row: impl Fn(&mut Self, &Site) -> Row,
    ) -> (Vec<Row>, Vec<Member<'a>>) {
        weight::sort(&mut members, |(site, _)| weight::figures(site));
        let (limit, mut rows) = (self.names.bytes + most_bytes, Vec::new());
        for &(site, entry) in members.iter().take(most_rows) {
            if self.names.bytes >= limit {
                break;
            }
            let row = Row { entry: Some(entry), ..row(self, site) };
            self.names.bytes += json_size(&row);
            rows.push(row);
        }
        let rest = members.split_off(rows.len());
        (rows, rest)
    }

    /// A row with the caller, and the figures that the page adds up.
    fn figures_row(&mut self, site: &Site) -> Row {
        Row {
            pid: site.pid,
            figures: weight::figures(site),
            frames: site.frames.get(site.caller).map(|frame| self.names.frame(frame)).into_iter().collect(),
            stacks: site.stacks(),
            base: site.base.map(|base| METRICS.map(|metric| base.get(metric))),
            change: site
                .change
                .filter(|_| site.base.is_none())
                .map(|it| METRICS.map(|metric| it.get(metric))),
            margins: site.estimate.map(|estimate| METRICS.map(|metric| estimate.margin(metric) as u64)),
            ..Row::default()
        }
    }

    fn row(&mut self, site: &Site, with_stack: bool) -> Row {
        let temporary = (site.temporary_count > 0).then(|| {
            let blocks = summary::counted(site.temporary_count, "block");
            format!("{}{blocks} freed at once", summary::about(self.profile))
        });
        // The sizes of a holder's objects are not known.
        let blocks = if self.profile.census.is_some() || site.is_holder() {
            Vec::new()
        } else {
            summary::blocks(site)
        };
        let facts = blocks.into_iter().chain(temporary).chain(summary::checks(site));
        let facts = facts.chain(summary::split(site, self.profile.view.ranked_by));
        let mut row = Row {
            facts: facts.map(|fact| self.names.string(&fact)).collect(),
            trend: site.trend.map(|trend| (class_of(trend), summary::trend_of(site, trend))),
            history: site.history.clone(),
            running: (!with_stack && !site.left_behind.is_empty()).then(|| site.history_of_running()),
            sizes: bars(&site.live_sizes, size_bucket),
            ages: site.ages.as_ref().map(|ages| bars(&ages.buckets, age_bucket)).unwrap_or_default(),
            ..self.figures_row(site)
        };
        if with_stack {
            let site = alike::shown_stack(site, self.full_stacks);
            let (origin, caller) = (summary::origin(&site), summary::caller(site.caller_frame()));
            row.calling =
                origin.strip_prefix(&caller).filter(|it| !it.is_empty()).map(|it| self.names.string(it));
            row.frames = site.frames.iter().map(|frame| self.names.frame(frame)).collect();
            row.caller = site.caller.min(site.frames.len().saturating_sub(1));
            row.summed = self.profile.view.group_by == GroupBy::Caller && site.merged.is_some();
            row.incomplete = (!site.complete).then(|| summary::why_site_incomplete(&site));
        }
        row
    }
}

pub fn bars(buckets: &[Bucket], range: fn(u64) -> Range<u64>) -> Bars {
    buckets.iter().map(|bucket| [bucket.from, range(bucket.from).end, bucket.count, bucket.bytes]).collect()
}

pub fn class_of(trend: Trend) -> &'static str {
    match trend {
        Trend::Growing { .. } => "growing",
        Trend::Levelled { .. } => "levelled",
        Trend::Grew { .. } | Trend::Fell | Trend::Fluctuating => "other",
    }
}
