//! The sentences that every format shares: the answer, what puts it in doubt, and what is left out.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::resident;
use crate::caveat::Severity;
use crate::measure::{Measure, Words};
use crate::profile::frame::file_name;
use crate::profile::{
    Change, Estimate, Frame, Highlight, Incomplete, Metric, Profile, Reason, Sampling, Site, Totals, Trend,
};
pub(crate) use crate::units::counted;
use crate::units::{bytes, count, duration};

pub fn time(ms: u64) -> String {
    duration(Duration::from_millis(ms))
}

pub fn amount(metric: Metric, value: u64) -> String {
    if metric.is_count() { count(value) } else { bytes(value) }
}

/// Never rounds a part up to the whole, or down to nothing.
pub fn share(part: u64, whole: u64) -> String {
    match part as f64 * 100.0 / whole.max(1) as f64 {
        _ if part == 0 => "0%".into(),
        _ if part >= whole => "100%".into(),
        ..0.1 => "<0.1%".into(),
        percent => format!("{:.1}%", percent.min(99.9)),
    }
}

pub fn signed(metric: Metric, change: i64) -> String {
    format!("{}{}", if change < 0 { '-' } else { '+' }, amount(metric, change.unsigned_abs()))
}

/// Figures as they are read out: `~1.5 MiB ±4% (+200 B)`.
pub struct Figures<'a> {
    profile: &'a Profile,
    totals: &'a Totals,
    estimate: Option<Estimate>,
    change: Option<Change>,
}

impl<'a> Figures<'a> {
    pub fn plain(profile: &'a Profile, totals: &'a Totals) -> Self {
        Self { profile, totals, estimate: None, change: None }
    }

    pub fn whole(profile: &'a Profile) -> Self {
        Self { profile, totals: &profile.totals, estimate: profile.estimate, change: profile.view.change }
    }

    pub fn of(profile: &'a Profile, site: &'a Site) -> Self {
        Self { profile, totals: &site.totals, estimate: site.estimate, change: site.change }
    }

    fn one(&self, metric: Metric, noun: Option<&str>) -> String {
        let value = self.totals.get(metric);
        let mut text = noun.map_or_else(|| amount(metric, value), |noun| counted(value, noun));
        if self.profile.capture.sampling.is_some() {
            text.insert(0, '~');
        }
        if let Some(estimate) = self.estimate.filter(|_| value > 0 && metric == self.profile.view.ranked_by) {
            text += &format!(" ±{:.0}%", (estimate.margin(metric) * 100.0 / value as f64).ceil());
        }
        match self.change {
            _ if self.profile.view.base.is_some() => format!("+{text}"),
            Some(change) => format!("{text} ({})", signed(metric, change.get(metric))),
            None => text,
        }
    }

    /// `1.5 MiB live in 300 blocks`.
    pub fn live(&self) -> String {
        let Words { live: state, unit: noun, .. } = self.profile.capture.measure().words();
        format!(
            "{} {state} in {}",
            self.one(Metric::LiveBytes, None),
            self.one(Metric::LiveCount, Some(noun))
        )
    }

    /// `2.0 MiB allocated in 400 calls`.
    pub fn allocated(&self) -> String {
        let verb = self.profile.capture.measure().words().allocated;
        let calls = self.one(Metric::AllocCount, Some("call"));
        format!("{} {verb} in {calls}", self.one(Metric::AllocBytes, None))
    }

    /// The figures that the report ranks by.
    pub fn ranked(&self) -> String {
        if self.profile.tracked_frees { self.live() } else { self.allocated() }
    }
}

/// `app (pid 12)`, or `3 processes`.
pub fn subject(profile: &Profile) -> String {
    match &profile.processes[..] {
        [] => "heaptrace".into(),
        [only] => format!("{} (pid {})", only.name, only.pid),
        several => format!("{} processes", count(several.len() as u64)),
    }
}

/// `leak at app.c:12`, or as near to that as is known.
pub fn caller(frame: Option<&Frame>) -> String {
    let Some(frame) = frame else { return "an unknown stack".into() };
    let name = super::text::shorten(&frame.label()).into_owned();
    match (&frame.file, frame.line, frame.module_name()) {
        (Some(file), Some(line), _) if file.starts_with("node:") => format!("{name} at {file}:{line}"),
        (Some(file), Some(line), _) => format!("{name} at {}:{line}", file_name(file)),
        (Some(file), None, _) if frame.runtime().is_some() => format!("{name} in {}", file_name(file)),
        (_, _, Some(module)) if frame.function.is_none() && frame.runtime().is_some() => {
            format!("a frame of {module} that could not be named")
        }
        (_, _, Some(module)) if frame.function.is_some() => match frame.function_offset {
            Some(offset) => format!("{name}+{offset:#x} in {module}"),
            None => format!("{name} in {module}"),
        },
        _ => name,
    }
}

/// The site's caller. One with no name is placed by the nearest function that has one, unless other
/// stacks were merged in, which may have come another way.
pub fn origin(site: &Site) -> String {
    let text = caller(site.caller_frame());
    if let Some(call) = site.library_call(super::text::shorten) {
        return format!("{text}, calling {call}");
    }
    let mut outward = site.frames.iter().skip(site.caller).take(3).map(|frame| frame.function.as_deref());
    match (outward.next(), outward.flatten().next()) {
        (Some(None), Some(named)) if site.merged.is_none() => {
            format!("{text} under {}", super::text::shorten(named))
        }
        _ => text,
    }
}

/// How much memory there is.
pub fn headline(profile: &Profile) -> String {
    let when = match profile.capture.duration_ms {
        _ if profile.view.base.is_some() => " since the base".into(),
        0 => String::new(),
        ms => format!(" after {} of tracing", time(ms)),
    };
    format!("{}: {}{when}.", subject(profile), Figures::whole(profile).ranked())
}

/// Who holds most of it, or why nobody does, or why the figures cannot tell.
pub fn answer(profile: &Profile) -> String {
    match profile.notes.iter().find(|note| Severity::is_wrong(note)) {
        Some(note) => note.clone(),
        None => finding(profile),
    }
}

fn finding(profile: &Profile) -> String {
    let metric = profile.view.ranked_by;
    let omitted = |reason| profile.view.omitted.iter().any(|omitted| omitted.reason == reason);
    let whole = profile.totals.get(metric);
    match profile.sites.first() {
        Some(top) if top.totals.get(metric) > 0 => {
            let what = if metric.is_count() { "of the blocks come" } else { "of it comes" };
            let part = share(top.totals.get(metric), whole);
            if let Some(how) = resident::runtime_growth(profile) {
                return format!(
                    "Resident memory {how} Of what was traced, {part} comes from {}.",
                    origin(top)
                );
            }
            let beyond =
                resident::unexplained_growth(profile).map(|how| format!(" But resident memory {how}"));
            if let Some(shared) = across_processes(profile, what) {
                return shared + &beyond.unwrap_or_default();
            }
            format!(
                "{part} {what} from {}{}.{}",
                origin(top),
                outlook(profile, top),
                beyond.unwrap_or_default()
            )
        }
        None if omitted(Reason::Filter) && whole > 0 => {
            "No stack with anything to show has a function that matches --filter.".into()
        }
        _ if whole > 0 => "The report options leave no site to show.".into(),
        _ if profile.view.base.is_some() => "No site grew.".into(),
        _ => why_nothing(profile),
    }
}

/// The answer, if the heaviest caller is one that several processes of a program have, as workers do.
fn across_processes(profile: &Profile, what: &str) -> Option<String> {
    let metric = profile.view.ranked_by;
    let names: HashMap<u32, &str> =
        profile.processes.iter().map(|process| (process.pid, &*process.name)).collect();
    let mut callers = HashMap::<_, Vec<&Site>>::new();
    for site in &profile.sites {
        if let Some(frame) = site.caller_frame().filter(|frame| frame.module.is_some()) {
            callers.entry((names.get(&site.pid), frame.place())).or_default().push(site);
        }
    }
    let weight =
        |sites: &[&Site]| sites.iter().fold(0u64, |sum, site| sum.saturating_add(site.totals.get(metric)));
    let ((name, _), sites) = callers.iter().max_by_key(|(_, sites)| (weight(sites), origin(sites[0])))?;
    let processes = sites.iter().map(|site| site.pid).collect::<BTreeSet<_>>().len();
    if processes < 2 || weight(sites) <= profile.sites[0].totals.get(metric) {
        return None;
    }
    let is_cut =
        profile.view.omitted.iter().any(|it| matches!(it.reason, Reason::MaxEntries | Reason::Percentage));
    let may_be_more =
        is_cut && names.values().filter(|other| Some(other) == name.as_ref()).count() > processes;
    let rates = sites.iter().filter_map(|site| match site.trend? {
        Trend::Growing { bytes_per_second } => Some(bytes_per_second),
        _ => None,
    });
    let outlook = match rates.reduce(|sum, more| sum + more) {
        Some(bytes_per_second) => format!(" ({})", trend(Trend::Growing { bytes_per_second })),
        None => outlook(profile, sites[0]),
    };
    let (least, part) =
        (if may_be_more { "At least " } else { "" }, share(weight(sites), profile.totals.get(metric)));
    Some(format!("{least}{part} {what} from {}, in {processes} processes{outlook}.", origin(sites[0])))
}

/// The largest site may be a cache, and the leak a smaller one.
fn outlook(profile: &Profile, top: &Site) -> String {
    let own = top.trend.map(|own| format!(" ({})", trend(own))).unwrap_or_default();
    match profile.view.highlights.growing.first() {
        Some(fastest) if !matches!(top.trend, Some(Trend::Growing { .. })) => {
            format!("{own}. Still growing by {}: {}", rate(fastest.value), caller(fastest.caller.as_deref()))
        }
        _ => own,
    }
}

/// That the trace has nothing to show does not mean that nothing happened: resident memory may have
/// grown, and a note may tell of calls that could not be seen.
fn why_nothing(profile: &Profile) -> String {
    let (finding, advice) = nothing_seen(profile);
    let note = match &profile.notes[..] {
        [] => String::new(),
        [only] => format!(" Note: {only}"),
        [first, rest @ ..] => format!(" Note: {first} See {}.", counted(rest.len() as u64, "more note")),
    };
    match resident::any_growth(profile) {
        Some(how) => format!("{finding}, but resident memory {how}{note}"),
        None if note.is_empty() => {
            format!("{finding}{}", resident::unseen_heap(profile).as_deref().unwrap_or(advice))
        }
        None => format!("{finding}.{note}"),
    }
}

/// What the trace found, and how that sentence ends if nothing puts it in doubt.
fn nothing_seen(profile: &Profile) -> (String, &'static str) {
    let capture = &profile.capture;
    let has_sizes = capture.min_size.or(capture.max_size).is_some();
    let was_measured = !profile.resident.is_empty() && profile.resident.len() == profile.processes.len();
    let (finding, advice) = match profile.totals.alloc_count {
        0 if capture.system_wide && profile.processes.is_empty() => (
            "No matching process allocated during the trace",
            ". Check the name or the cgroup, or trace for longer.",
        ),
        0 if capture.measure() == Measure::AddressSpace => (
            "No call that grows the address space was seen",
            ". Trace for longer, or use --track-free to look inside the heap.",
        ),
        0 if has_sizes => (
            "No allocation of the chosen sizes was seen",
            ". Widen --min-size and --max-size, or trace for longer.",
        ),
        0 if capture.sampling.is_some() => {
            ("No allocation was sampled", ". Sample more often, or trace for longer.")
        }
        0 if was_measured && profile.lost.events == 0 => (
            "No allocation was seen",
            ", and resident memory did not grow: the process seems idle. Trace for longer.",
        ),
        0 => (
            "No allocation was seen",
            ". Trace for longer, or try --growth for memory that is taken some other way.",
        ),
        _ if profile.totals.get(Metric::new(profile.view.ranked_by.is_live(), true)) > 0 => {
            ("Every block is empty", ".")
        }
        _ if capture.min_age_ms > 0 => {
            let finding = format!("No live block is older than {}", time(capture.min_age_ms));
            return (finding, "; trace for longer or lower --min-age.");
        }
        _ if capture.sampling.is_some() => ("No sampled block is still live", "."),
        _ if has_sizes => ("No block of the chosen sizes is still live", "."),
        _ => ("No block that the trace saw is still live", "."),
    };
    (finding.into(), advice)
}

/// What a reader must know before trusting any figure.
pub fn warnings(profile: &Profile) -> Vec<String> {
    let mut lines = Vec::new();
    if profile.lost.events > 0 {
        let effect = if profile.tracked_frees {
            "the live figures are uncertain: a lost free looks like a leak"
        } else {
            "the figures are too low"
        };
        lines.push(format!(
            "Lost {}, so {effect}. Use --sample-bytes to send fewer.",
            counted(profile.lost.events, "event")
        ));
    }
    if let Some(sampling) = profile.capture.sampling {
        let rate = match sampling {
            Sampling::OnlyNth(nth) => format!("one allocation in {}", count(nth)),
            Sampling::SampleBytes(size) => format!("one allocation per {}", bytes(size)),
        };
        let samples =
            profile.estimate.map(|e| format!(", {}", counted(e.samples, "sample"))).unwrap_or_default();
        lines.push(format!(
            "Figures are estimates (sampled {rate}{samples}); ± is the 95% confidence interval."
        ));
    }
    lines
}

/// A sentence for each kind of site that the report leaves out.
pub fn omissions(profile: &Profile) -> Vec<String> {
    let line = |omitted: &crate::profile::Omitted| {
        let (sites, figures) = (counted(omitted.sites, "site"), Figures::plain(profile, &omitted.totals));
        match omitted.reason {
            Reason::Filter => format!("Not shown: {sites} outside --filter, with {}.", figures.ranked()),
            Reason::Percentage => {
                format!("Not shown: {sites} beyond --percentage, with {}.", figures.ranked())
            }
            Reason::MaxEntries => {
                format!("Not shown: {sites} beyond --max-entries, with {}.", figures.ranked())
            }
            Reason::NothingLive => {
                format!("Not shown: {sites} with nothing live, after {}.", figures.allocated())
            }
            Reason::NoGrowth => format!("Not shown: {sites} that did not grow."),
        }
    };
    profile.view.omitted.iter().map(line).collect()
}

/// What the trace was told to leave out.
pub fn limits(profile: &Profile) -> Vec<String> {
    let (capture, mut lines) = (&profile.capture, Vec::new());
    match (capture.min_size.map(bytes), capture.max_size.map(bytes)) {
        (Some(min), Some(max)) => lines.push(format!("Only sizes from {min} to {max} were recorded.")),
        (Some(min), None) => lines.push(format!("Only sizes of {min} and more were recorded.")),
        (None, Some(max)) => lines.push(format!("Only sizes up to {max} were recorded.")),
        (None, None) => {}
    }
    if capture.min_age_ms > 0 {
        lines.push(format!("Only blocks older than {} count as live.", time(capture.min_age_ms)));
    }
    lines
}

/// All that a format with no room for sentences must still say somewhere.
pub fn caveats(profile: &Profile) -> Vec<String> {
    let empty = profile.sites.first().is_none_or(|top| top.totals.get(profile.view.ranked_by) == 0);
    let surprise = (empty || resident::unexplained_growth(profile).is_some()).then(|| answer(profile));
    surprise
        .into_iter()
        .chain(warnings(profile))
        .chain(omissions(profile))
        .chain(limits(profile))
        .chain(profile.notes.clone())
        .collect()
}

/// `1.5 MiB/s`, or by the minute or hour when that is slow.
pub fn rate(bytes_per_second: f64) -> String {
    let (scale, unit) = match bytes_per_second {
        10.0.. => (1.0, "s"),
        0.2.. => (60.0, "min"),
        _ => (3600.0, "h"),
    };
    format!("{}/{unit}", bytes((bytes_per_second * scale).round() as u64))
}

pub fn trend(trend: Trend) -> String {
    match trend {
        Trend::Growing { bytes_per_second } => format!("still growing, {}", rate(bytes_per_second)),
        Trend::Levelled { since_ms } => format!("levelled off after {}", time(since_ms)),
        Trend::Fell => "fell from its high".into(),
        Trend::Fluctuating => "rises and falls".into(),
    }
}

/// A heading, and under it each caller with its figure.
pub struct Finding {
    pub title: String,
    pub rows: Vec<(String, String)>,
}

/// What the history shows: who still grows, who made the peak, and who frees at once.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let about = if profile.capture.sampling.is_some() { "~" } else { "" };
    let finding = |title: String, highlights: &[Highlight], figure: &dyn Fn(f64) -> String| {
        let row = |highlight: &Highlight| {
            let pid =
                if profile.processes.len() > 1 { format!(" [{}]", highlight.pid) } else { String::new() };
            (format!("{about}{}", figure(highlight.value)), caller(highlight.caller.as_deref()) + &pid)
        };
        Finding { title, rows: highlights.iter().map(row).collect() }
    };
    let highlights = &profile.view.highlights;
    let mut found = vec![finding("Still growing at the end".into(), &highlights.growing, &rate)];
    if let Some(peak) = profile.peak {
        let title = format!("Peak: {about}{} after {}", bytes(peak.bytes), time(peak.at_ms));
        found.push(finding(title, &highlights.peak, &|held| bytes(held as u64)));
    }
    found.push(finding("Freed at once".into(), &highlights.temporary, &|blocks| {
        counted(blocks as u64, "block")
    }));
    found.retain(|finding| !finding.rows.is_empty());
    found
}

/// For a site that is not complete.
pub fn why_site_incomplete(site: &Site) -> &'static str {
    site.incomplete_cause().map_or("none was recorded", why_incomplete)
}

fn why_incomplete(cause: Incomplete) -> &'static str {
    match cause {
        Incomplete::Depth => "cut at --stack-depth",
        Incomplete::FramePointers => "walked by frame pointers, which can skip a caller",
        Incomplete::Stuck => "stopped at code that could not be unwound",
        Incomplete::Lost => "frames lost to a full buffer",
    }
}

/// What the figures mean, what the trace could not see, and what it cost.
pub fn remarks(profile: &Profile) -> Vec<String> {
    let (capture, metric) = (&profile.capture, profile.view.ranked_by);
    let mut lines = Vec::new();
    let mut calls = profile.totals.alloc_count;
    if let (Some(base), Some(change)) = (profile.view.base, profile.view.change) {
        calls = base.alloc_count.saturating_add_signed(change.alloc_count);
        let (then, net) = (base.get(metric), change.get(metric));
        lines.push(format!(
            "Figures are what grew since the base. With what shrank, the total went from {} to {} ({}).",
            amount(metric, then),
            amount(metric, then.saturating_add_signed(net)),
            signed(metric, net)
        ));
    }
    for (cause, affected) in &profile.view.incomplete {
        let part = share(*affected, calls);
        lines.push(format!("{part} of allocations have an incomplete stack: {}.", why_incomplete(*cause)));
    }
    if profile.lost.stacks > 0 {
        let stacks = counted(profile.lost.stacks, "stack");
        lines.push(format!("{stacks} lost frames to a full buffer; their bytes are still counted."));
    }
    let sum = |of: fn(&crate::profile::Process) -> u64| {
        profile.processes.iter().map(of).fold(0, u64::saturating_add)
    };
    if let failed @ 1.. = sum(|process| process.failed_allocs) {
        lines.push(format!("Not counted: {} that failed.", counted(failed, "allocation")));
    }
    if let earlier @ 1.. = sum(|process| process.earlier_frees.unwrap_or(0)) {
        lines.push(format!(
            "Not counted: {} of blocks that are not on record: older ones, or glibc's own as a thread exits.",
            counted(earlier, "free")
        ));
    }
    lines.extend(limits(profile));
    lines.extend(profile.notes.iter().cloned());
    lines.push(capture.measure().words().meaning.into());
    if !profile.tracked_frees && capture.measure() == Measure::Blocks {
        lines.push(
            "Frees were not followed, so these are busy sites, not leaks. Add --track-free to find leaks."
                .into(),
        );
    }
    if let Some(overhead) = &profile.overhead {
        lines.push(format!("Tracing cost the target about {:.1}% of one CPU.", overhead.percent));
        lines.extend(overhead.advice.clone());
    }
    lines
}
