//! What the page is given: the largest sites whole and the rest merged, within a fixed size.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use crate::model::{
    Baseline, Bucket, Frame, GroupBy, History, Metric, Peak, Profile, Selection, Site, Totals, Trend,
    age_bucket, has_enough_samples, size_bucket,
};
use crate::report::summary::{self, counted};
use crate::report::text::shorten;
use crate::text::printable;
use crate::units::count;

/// How many rows each list may have, and how many bytes of JSON they may add with their names.
const STACKS: (usize, usize) = (20_000, 10 << 20);
const CALLERS: (usize, usize) = (5_000, 4 << 20);
const MERGED: (usize, usize) = (5_000, 2 << 20);
const PROCESSES: usize = 200;
const SENTENCES: usize = 100;
/// Characters kept of any one name, path or sentence.
const LONGEST: usize = 1000;
const METRICS: [Metric; 4] = [Metric::LiveBytes, Metric::LiveCount, Metric::AllocBytes, Metric::AllocCount];

#[derive(Serialize)]
pub struct Page<'a> {
    subject: String,
    headline: String,
    answer: String,
    warnings: Vec<String>,
    remarks: Vec<String>,
    findings: Vec<(String, Vec<(String, String)>)>,
    internal: Vec<String>,
    tracked: bool,
    sampled: bool,
    difference: bool,
    /// An index into each `figures`.
    metric: usize,
    figures: [u64; 4],
    started_ms: u64,
    duration_ms: u64,
    history: &'a Option<History>,
    trend: Option<(&'static str, String)>,
    peak: Option<Peak>,
    sizes: Bars,
    live_sizes: Bars,
    ages: Bars,
    process_count: usize,
    /// Pid, name, command line and figures.
    processes: Vec<(u32, String, String, [u64; 4])>,
    stacks: Vec<Row>,
    callers: Vec<Row>,
    /// The stacks that did not fit, each row the sum for one caller or, with no frame, for the rest.
    merged: Vec<Row>,
    /// Indexes into `strings`: short name, whole name, source, module.
    frames: Vec<[u32; 4]>,
    strings: Vec<String>,
}

/// From, to, count and bytes.
type Bars = Vec<[u64; 4]>;

#[derive(Default, Serialize)]
struct Row {
    pid: u32,
    figures: [u64; 4],
    frames: Vec<u32>,
    caller: usize,
    stacks: u64,
    size: [u64; 2],
    temporary: u64,
    /// How many processes it sums, if several.
    #[serde(skip_serializing_if = "Option::is_none")]
    processes: Option<usize>,
    /// What a look into the target found, and the split by process.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    facts: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    margins: Option<[u64; 4]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trend: Option<(&'static str, String)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    history: Vec<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sizes: Bars,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ages: Bars,
}

impl<'a> Page<'a> {
    pub fn new(profile: &'a Profile, wrappers: &[String]) -> Self {
        let sort_by_count = profile.view.ranked_by.is_count();
        let by_caller = Selection {
            group_by: GroupBy::Caller,
            sort_by_count,
            wrappers: wrappers.into(),
            ..Selection::default()
        };
        let by_caller = by_caller.select_across_processes(profile, Baseline::None);
        let mut names = Names { metric: profile.view.ranked_by, ..Names::default() };
        let (callers, unlisted) = names.rows(&by_caller.sites, CALLERS, |site| &site.frames);
        let (stacks, small) =
            names.rows(&profile.sites, STACKS, |site| site.common_frames(profile.view.group_by));
        let sums = sum_by_caller(&small);
        let (mut merged, smallest) = names.rows(&sums, MERGED, |site| &site.frames);
        if !smallest.is_empty() {
            let mut totals = Totals::default();
            smallest.iter().for_each(|site| totals.absorb(&site.totals));
            merged.push(Row { figures: figures(&totals), ..Row::default() });
        }

        let mut warnings = [summary::warnings(profile), summary::omissions(profile)].concat();
        if !small.is_empty() {
            let mut totals = Totals::zero(profile.tracked_frees);
            small.iter().for_each(|site| totals.absorb(&site.totals));
            warnings.push(format!(
                "To keep this page small, the {} smallest stacks ({}) are merged by caller in the flame graph, \
                 and the table leaves out those and {}. The JSON profile has them all.",
                count(small.len() as u64),
                summary::Figures::plain(profile, &totals).ranked(),
                counted(unlisted.len() as u64, "small caller"),
            ));
        }
        let (mut live_sizes, mut ages) = (Vec::new(), Vec::new());
        for site in &profile.sites {
            Bucket::add_all(&mut live_sizes, &site.live_sizes);
            Bucket::add_all(&mut ages, site.ages.as_ref().map_or(&[], |ages| &ages.buckets));
        }
        let live_count = profile.sites.iter().map(|site| site.totals.get(Metric::LiveCount) > 0);
        if live_count.zip(&profile.sites).any(|(live, site)| live && site.live_sizes.is_empty()) {
            live_sizes.clear();
        }
        let finding = |found: summary::Finding| {
            (found.title, found.rows.into_iter().map(|(figure, caller)| (figure, text(&caller))).collect())
        };
        let history =
            profile.history.as_ref().filter(|_| has_enough_samples(profile.estimate, &profile.totals));
        let processes = profile.processes.iter().take(PROCESSES);
        let internal = profile.internal.iter().flat_map(|internal| {
            let counters = internal.counters.iter().map(|(name, value)| format!("{name}: {}", count(*value)));
            counters.chain(internal.probes.iter().cloned())
        });
        Self {
            subject: text(&summary::subject(profile)),
            headline: text(&summary::headline(profile)),
            answer: text(&summary::answer(&by_caller)),
            warnings: sentences(warnings),
            remarks: sentences(
                [
                    profile.verdict.clone().map(|it| it.next_steps).unwrap_or_default(),
                    summary::remarks(profile),
                ]
                .concat(),
            ),
            findings: summary::findings(&by_caller).into_iter().map(finding).collect(),
            internal: sentences(internal.collect()),
            tracked: profile.tracked_frees,
            sampled: profile.capture.sampling.is_some(),
            difference: profile.view.base.is_some(),
            metric: METRICS.iter().position(|metric| *metric == profile.view.ranked_by).unwrap_or(0),
            figures: figures(&profile.totals),
            started_ms: profile.capture.started_unix_ms,
            duration_ms: profile.capture.duration_ms,
            history: &profile.history,
            trend: history.and_then(|history| profile.trend_of(&history.bytes)).map(badge),
            peak: profile.peak,
            sizes: bars(&profile.sizes, size_bucket),
            live_sizes: bars(&live_sizes, size_bucket),
            ages: bars(&ages, age_bucket),
            process_count: profile.processes.len(),
            processes: processes
                .map(|p| (p.pid, text(&p.name), text(&p.command), figures(&p.totals)))
                .collect(),
            stacks,
            callers,
            merged,
            frames: names.frames,
            strings: names.strings,
        }
    }
}

fn sum_by_caller(sites: &[&Site]) -> Vec<Site> {
    let mut index = HashMap::default();
    let mut sums = Vec::new();
    for site in sites {
        let at =
            *index.entry((site.pid, site.caller_frame().map(|frame| frame.place()))).or_insert_with(|| {
                let frames = site.frames.get(site.caller).cloned().into_iter().collect();
                sums.push(Site { pid: site.pid, frames, complete: true, ..Site::default() });
                sums.len() - 1
            });
        sums[at].totals.absorb(&site.totals);
    }
    sums
}

fn figures(totals: &Totals) -> [u64; 4] {
    METRICS.map(|metric| totals.get(metric))
}

fn bars(buckets: &[Bucket], range: fn(u64) -> std::ops::Range<u64>) -> Bars {
    buckets.iter().map(|bucket| [bucket.from, range(bucket.from).end, bucket.count, bucket.bytes]).collect()
}

fn badge(trend: Trend) -> (&'static str, String) {
    let kind = match trend {
        Trend::Growing { .. } => "growing",
        Trend::Levelled { .. } => "levelled",
        Trend::Fell | Trend::Fluctuating => "other",
    };
    (kind, summary::trend(trend))
}

fn text(whole: &str) -> String {
    match whole.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", printable(&whole[..end])),
        None => printable(whole).into(),
    }
}

fn sentences(all: Vec<String>) -> Vec<String> {
    let more =
        (all.len() > SENTENCES).then(|| format!("The JSON profile has {} more.", all.len() - SENTENCES));
    all.iter().take(SENTENCES).map(|sentence| text(sentence)).chain(more).collect()
}

/// The frames and strings that rows refer to.
#[derive(Default)]
struct Names {
    frames: Vec<[u32; 4]>,
    strings: Vec<String>,
    frame_numbers: HashMap<*const Frame, u32>,
    string_numbers: HashMap<String, u32>,
    metric: Metric,
    /// About the size of the JSON so far.
    bytes: usize,
}

impl Names {
    /// Rows for the sites that matter most under any figure, and the sites that did not fit.
    fn rows<'a>(
        &mut self,
        sites: &'a [Site],
        (most_rows, most_bytes): (usize, usize),
        frames: impl Fn(&'a Site) -> &'a [Arc<Frame>],
    ) -> (Vec<Row>, Vec<&'a Site>) {
        let mut whole = Totals::default();
        sites.iter().for_each(|site| whole.absorb(&site.totals));
        let mut sites: Vec<&Site> = sites.iter().collect();
        sites.sort_by_cached_key(|site| {
            let shares = METRICS.map(|metric| {
                (u128::from(site.totals.get(metric)) << 40) / u128::from(whole.get(metric).max(1))
            });
            Reverse(shares.into_iter().max())
        });
        let limit = self.bytes + most_bytes;
        let mut rows = Vec::new();
        while let Some(site) = sites.get(rows.len()).filter(|_| rows.len() < most_rows && self.bytes < limit)
        {
            let row = self.row(site, frames(site));
            self.bytes += json_size(&row);
            rows.push(row);
        }
        let rest = sites.split_off(rows.len());
        (rows, rest)
    }

    fn row(&mut self, site: &Site, frames: &[Arc<Frame>]) -> Row {
        Row {
            pid: site.pid,
            figures: figures(&site.totals),
            frames: frames.iter().map(|frame| self.frame(frame)).collect(),
            caller: site.caller.min(frames.len().saturating_sub(1)),
            stacks: site.stacks(),
            size: [site.min_size, site.max_size],
            temporary: site.temporary_count,
            processes: Some(site.by_process.len()).filter(|processes| *processes > 0),
            facts: summary::checks(site).into_iter().chain(summary::split(site, self.metric)).collect(),
            margins: site.estimate.map(|estimate| METRICS.map(|metric| estimate.margin(metric) as u64)),
            incomplete: (!site.complete).then(|| summary::why_site_incomplete(site)),
            trend: site.trend.map(badge),
            history: site.history.clone(),
            sizes: bars(&site.live_sizes, size_bucket),
            ages: site.ages.as_ref().map(|ages| bars(&ages.buckets, age_bucket)).unwrap_or_default(),
        }
    }

    fn frame(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some(number) = self.frame_numbers.get(&Arc::as_ptr(frame)) {
            return *number;
        }
        let label = frame.label();
        let offset = || frame.function_offset.map(|at| format!("+{at:#x}"));
        let source = frame.source().or_else(offset).unwrap_or_default();
        let module = match (frame.module_name(), &frame.build_id) {
            (Some(module), Some(id)) if frame.function.is_none() => format!("{module}, build id {id}"),
            (Some(module), _) if frame.inlined => format!("{module}, inlined"),
            (module, _) => module.unwrap_or_default().into(),
        };
        let entry = [&*shorten(&label), &label, &source, &module].map(|part| self.string(part));
        self.bytes += json_size(&entry);
        self.frames.push(entry);
        *self.frame_numbers.entry(Arc::as_ptr(frame)).or_insert(self.frames.len() as u32 - 1)
    }

    fn string(&mut self, whole: &str) -> u32 {
        *self.string_numbers.entry(text(whole)).or_insert_with_key(|text| {
            self.bytes += json_size(text) + text.matches('<').count() * "u003c".len();
            self.strings.push(text.clone());
            self.strings.len() as u32 - 1
        })
    }
}

fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len() + 1)
}
