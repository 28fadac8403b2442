//! What the page is given. Its sentences and tables are those of the text report.

use foldhash::HashSet;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::count;
use heaptrace_profile::{
    Baseline, Bucket, GroupBy, Kind, Metric, Peak, Profile, Selection, age_bucket, size_bucket,
};
use serde::Serialize;

use super::names::{sentence, text};
use super::panels::{Panel, panels};
use super::processes::Processes;
use super::rows::{Badge, Bars, Entries, Rows, bars};
use super::timeline::Timeline;
use crate::kinds::Named;
use crate::summary::{self, Topic, Words};
use crate::weight::METRICS;
use crate::{Style, ending, holders, notes, peak, resident};

const SENTENCES: usize = 100;
/// Indexes into a row's figures.
const LIVE_BYTES: usize = 0;
const LIVE_BLOCKS: usize = 1;
const ALLOCATIONS: usize = 3;
const AT_PEAK: usize = 4;
const UNREACHABLE: usize = 5;

#[derive(Serialize)]
pub struct Page {
    subject: String,
    headline: String,
    answer: String,
    /// Only the page of `why` has one.
    verdict: Option<Badge>,
    warnings: Vec<String>,
    omissions: Vec<String>,
    remarks: Vec<String>,
    trace_remarks: Vec<String>,
    findings: Vec<Finding>,
    internal: Vec<String>,
    tracked: bool,
    sampled: bool,
    difference: bool,
    /// The stacks are the paths of holders.
    of_holders: bool,
    /// What a site's bytes come in: block, region or range.
    unit: &'static str,
    /// The figures that can be chosen: the index into a row's, the label, and that of the whole trace.
    metrics: Vec<(usize, &'static str, u64)>,
    /// The one that is chosen at first.
    metric: usize,
    started_ms: u64,
    duration_ms: u64,
    history: Option<Timeline>,
    sizes: Bars,
    live_sizes: Bars,
    ages: Bars,
    panels: Vec<Panel>,
    /// The answer is about them, so they come before the sites.
    panels_lead: bool,
    #[serde(flatten)]
    processes: Processes,
    #[serde(flatten)]
    rows: Rows,
}

#[derive(Serialize)]
struct Finding {
    title: String,
    /// The figure under which its callers are best seen.
    metric: usize,
    /// The figure, the caller, and the number of its entry.
    rows: Vec<(String, String, Option<usize>)>,
}

impl Page {
    pub fn new(profile: &Profile, style: &Style) -> Self {
        let selection = Selection {
            group_by: GroupBy::Caller,
            sort_by_count: profile.view.ranked_by.is_count(),
            wrappers: style.selection.wrappers.clone(),
            ..Selection::default()
        };
        let by_caller = selection.select_across_processes(profile, Baseline::None);
        let ([headline, answer], findings) = (peak::opening(&by_caller), summary::findings(&by_caller));
        let metric = first_metric(&by_caller);
        drop(by_caller);
        let entries = Entries::new(profile, &selection);
        let (rows, merging) = entries.rows(style.full_stacks);

        let noun = match profile.view.group_by {
            _ if profile.census.is_some() => "holder",
            GroupBy::Caller => "caller",
            GroupBy::Stack => "stack",
        };
        let [remarks, trace_remarks] = remarks(profile).map(sentences);
        let class = |kind| if kind == Kind::Steady { "levelled" } else { "growing" };
        let internal = profile.method.internal.iter().flat_map(|internal| {
            let counters = internal.counters.iter().map(|(name, value)| format!("{name}: {}", count(*value)));
            counters.chain(internal.probes.iter().cloned())
        });
        let (live_sizes, ages) = live_buckets(profile);
        Self {
            subject: text(&summary::subject(profile)),
            headline: sentence(&headline),
            answer: sentence(&answer),
            verdict: profile.verdict.as_ref().map(|it| (class(it.kind), it.kind.label().into())),
            warnings: sentences(summary::warnings(profile).into_iter().chain(merging).collect()),
            omissions: sentences(summary::omissions_of(profile, noun)),
            remarks,
            trace_remarks,
            findings: findings.into_iter().map(|found| Finding::new(found, &entries)).collect(),
            internal: sentences(internal.collect()),
            tracked: profile.method.tracked_frees,
            sampled: profile.has_estimates(),
            difference: profile.view.base.is_some(),
            of_holders: profile.census.is_some(),
            unit: Words::of(profile.measure()).unit,
            metrics: metrics(profile),
            metric,
            started_ms: profile.method.capture.started_unix_ms,
            duration_ms: profile.method.capture.duration_ms,
            history: Timeline::new(profile),
            sizes: bars(&profile.sizes, size_bucket),
            live_sizes: bars(&live_sizes, size_bucket),
            ages: bars(&ages, age_bucket),
            panels: panels(profile),
            panels_lead: profile.verdict.is_some() || resident::unexplained_growth(profile).is_some(),
            processes: Processes::new(profile),
            rows,
        }
    }
}

impl Finding {
    fn new(found: summary::Finding, entries: &Entries) -> Self {
        let metric = match found.topic {
            Topic::Growth => LIVE_BYTES,
            Topic::Peak => AT_PEAK,
            Topic::Temporary => ALLOCATIONS,
        };
        let rows =
            found.rows.into_iter().map(|(figure, name, it)| (figure, sentence(&name), entries.find(&it)));
        Self { title: found.title, metric, rows: rows.collect() }
    }
}

/// Those on the whole page and, under a verdict, those that hold for its trace alone.
fn remarks(profile: &Profile) -> [Vec<String>; 2] {
    let all = [summary::total(profile)]
        .into_iter()
        .chain(summary::remarks(profile))
        .chain(summary::nameless(profile));
    let Some(verdict) = &profile.verdict else { return [all.collect(), Vec::new()] };
    let mut own =
        [holders::omissions(&verdict.holdings.reading), ending::remarks(profile), notes::sentences(profile)]
            .concat();
    own.extend(summary::cost(profile));
    let known: HashSet<&String> = own.iter().collect();
    let of_trace = all.filter(|remark| !known.contains(remark)).collect();
    [own, of_trace]
}

fn metrics(profile: &Profile) -> Vec<(usize, &'static str, u64)> {
    if let Some(holdings) = &profile.census {
        let figure = |at: usize, label| (at, label, profile.totals.get(METRICS[at]));
        return match holdings.reading.base {
            Some(_) => vec![figure(LIVE_BYTES, "Growth")],
            None => vec![figure(LIVE_BYTES, "Bytes held"), figure(LIVE_BLOCKS, "Objects")],
        };
    }
    let labels = match profile.measure() {
        Measure::Blocks => ["Live bytes", "Live blocks", "Allocated bytes", "Allocations"],
        Measure::AddressSpace => ["Bytes still mapped", "Regions", "Mapped bytes", "Calls"],
        Measure::Pages => ["Resident bytes", "Ranges", "Touched bytes", "Faults"],
    };
    let measured = (0..4).filter(|at| profile.method.tracked_frees || !METRICS[*at].is_live());
    let usual = measured.map(|at| (at, labels[at], profile.totals.get(METRICS[at])));
    usual
        .chain(known_peak(profile).map(|peak| (AT_PEAK, "At the peak", peak.bytes)))
        .chain(profile.totals.checked.unreachable_bytes.map(|bytes| (UNREACHABLE, "Unreachable", bytes)))
        .collect()
}

/// The peak, if a site on the page had a part in it.
fn known_peak(profile: &Profile) -> Option<Peak> {
    profile.peak.filter(|_| profile.sites.iter().any(|site| site.bytes_at_peak > 0))
}

/// The figure that the answer speaks of.
fn first_metric(profile: &Profile) -> usize {
    let ranked_by = profile.view.ranked_by;
    if profile.leading_peak().and(known_peak(profile)).is_some() {
        AT_PEAK
    } else if ranked_by == Metric::LiveBytes && profile.totals.checked.unreachable_bytes > Some(0) {
        UNREACHABLE
    } else {
        METRICS.iter().position(|metric| *metric == ranked_by).unwrap_or(LIVE_BYTES)
    }
}

/// The live blocks by size, unless some site lacks them, and by age.
fn live_buckets(profile: &Profile) -> (Vec<Bucket>, Vec<Bucket>) {
    let (mut sizes, mut ages) = (Vec::new(), Vec::new());
    for site in &profile.sites {
        Bucket::add_all(&mut sizes, &site.live_sizes);
        Bucket::add_all(&mut ages, site.ages.as_ref().map_or(&[], |ages| &ages.buckets));
    }
    if profile.sites.iter().any(|site| site.totals.get(Metric::LiveCount) > 0 && site.live_sizes.is_empty()) {
        sizes.clear();
    }
    (sizes, ages)
}

fn sentences(all: Vec<String>) -> Vec<String> {
    let more =
        (all.len() > SENTENCES).then(|| format!("The JSON profile has {} more.", all.len() - SENTENCES));
    all.iter().take(SENTENCES).map(|sentence| text(sentence)).chain(more).collect()
}
