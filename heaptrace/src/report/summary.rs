//! The sentences that every format shares: the answer, what puts it in doubt, and what is left out.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{ending, resident, verdict};
use crate::caveat::{self, Caveat, Severity};
use crate::measure::{Measure, Words};
use crate::model::frame::file_name;
use crate::model::{
    Change, Estimate, Frame, Highlight, Incomplete, Kind, Metric, Profile, Reason, Sampling, Share, Site,
    Totals, Trend, doubling,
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

/// The mark of an estimate, if the figures are estimates.
pub fn about(profile: &Profile) -> &'static str {
    if profile.capture.sampling.is_some() { "~" } else { "" }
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
        let Words { live: state, unit: noun, .. } = self.profile.measure().words();
        format!(
            "{} {state} in {}",
            self.one(Metric::LiveBytes, None),
            self.one(Metric::LiveCount, Some(noun))
        )
    }

    /// `2.0 MiB allocated in 400 calls`.
    pub fn allocated(&self) -> String {
        let Words { allocated: verb, event, .. } = self.profile.measure().words();
        let calls = self.one(Metric::AllocCount, Some(event));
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
        several => some_processes(several.iter().map(|process| process.pid)),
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
    let line =
        profile.verdict.as_ref().map_or_else(|| amount_traced(profile), |it| verdict::headline(profile, it));
    with_ending(profile, line)
}

/// Adds a bad end of the targets to a headline.
pub fn with_ending(profile: &Profile, headline: String) -> String {
    headline + &ending::urgent(profile).map(|sentence| format!(" {sentence}")).unwrap_or_default()
}

fn amount_traced(profile: &Profile) -> String {
    let when = match profile.capture.duration_ms {
        _ if profile.view.base.is_some() => " since the base".into(),
        0 => String::new(),
        ms => format!(" after {} of tracing", time(ms)),
    };
    format!("{}: {}{when}.", subject(profile), Figures::whole(profile).ranked())
}

/// Who holds most of it, or why nobody does, or why the figures cannot tell.
pub fn answer(profile: &Profile) -> String {
    qualified(profile, finding(profile))
}

/// The finding with the note that limits it, or what takes its place.
pub fn qualified(profile: &Profile, finding: String) -> String {
    match (&profile.verdict, profile.notes.iter().find(|note| Severity::is_wrong(note))) {
        (Some(verdict), _) => verdict.summary.clone(),
        (None, Some(note)) => note.clone(),
        (None, None) => {
            let left_out = profile
                .notes
                .iter()
                .find(|note| caveat::qualifies_the_answer(note) && !finding.contains(*note));
            finding + &left_out.map(|note| format!(" {note}")).unwrap_or_default()
        }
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
            if let Some(how) =
                resident::runtime_growth(profile).or_else(|| resident::unexplained_growth(profile))
            {
                let leaks = leaks(profile, top).map(|leaks| format!(" {leaks}"));
                let rest = leaks.unwrap_or_else(|| {
                    format!(
                        " Of what was traced, {part} comes from {}{}.",
                        whence(top),
                        outlook(profile, top)
                    )
                });
                return format!("Resident memory {how}{rest}");
            }
            if let Some(leaks) = leaks(profile, top) {
                return leaks;
            }
            let kind = top
                .kind
                .filter(|kind| *kind != Kind::InUse)
                .map(|kind| format!(" It is {}.", kind.meaning()));
            let largest = format!(
                "{part} {what} from {}{}.{}",
                whence(top),
                outlook(profile, top),
                kind.unwrap_or_default()
            );
            let Some(resident) = untouched(top).filter(|_| metric == Metric::LiveBytes) else {
                return largest;
            };
            let of = |site: &Site| site.checked.resident_bytes.unwrap_or(0);
            match profile
                .sites
                .iter()
                .max_by_key(|site| of(site))
                .filter(|site| of(site) > resident.max(1 << 20))
            {
                Some(site) => format!(
                    "Most of what is resident, {}, comes from {}{}. A larger site, #1, was hardly touched: only {} of its {} is resident.",
                    bytes(of(site)),
                    whence(site),
                    outlook(profile, site),
                    bytes(resident),
                    bytes(top.totals.get(metric))
                ),
                None => format!("{largest} But only {} of that is resident.", bytes(resident)),
            }
        }
        None if omitted(Reason::Filter) && whole > 0 => {
            "No stack with anything to show has a function that matches --filter.".into()
        }
        _ if whole > 0 => "The report options leave no site to show.".into(),
        _ if profile.view.base.is_some() => "No site grew.".into(),
        _ => why_nothing(profile),
    }
}

/// `3 processes`.
pub fn processes(number: u64) -> String {
    format!("{} process{}", count(number), if number == 1 { "" } else { "es" })
}

/// Pid 0 stands for many.
pub fn some_processes(pids: impl Iterator<Item = u32> + Clone) -> String {
    let listed = processes(pids.clone().filter(|pid| *pid != 0).count() as u64);
    if pids.into_iter().any(|pid| pid == 0) { format!("over {listed}") } else { listed }
}

/// The caller, and in how many processes.
pub fn whence(site: &Site) -> String {
    match site.by_process.len() {
        0 => origin(site),
        _ => {
            format!("{}, in {}", origin(site), some_processes(site.by_process.iter().map(|share| share.pid)))
        }
    }
}

/// The resident bytes of a site of which much was never touched.
fn untouched(site: &Site) -> Option<u64> {
    let live = site.totals.live_bytes?;
    site.checked.resident_bytes.filter(|resident| *resident < live / 2 && live - resident >= 1 << 20)
}

/// What a look into the target found of a site.
pub fn checks(site: &Site) -> Option<String> {
    let mut facts =
        Vec::from_iter(untouched(site).map(|resident| format!("only {} of it is resident", bytes(resident))));
    facts.extend(
        site.kind.filter(|kind| *kind != Kind::InUse).map(|kind| format!("it is {}", kind.meaning())),
    );
    facts.extend(site.checked.unreachable_count.zip(site.checked.unreachable_bytes).map(|figures| {
        match figures {
            (0, _) => "something still points to every block".into(),
            (blocks, size) => {
                format!("leaked: nothing points to {} in {}", bytes(size), counted(blocks, "block"))
            }
        }
    }));
    (!facts.is_empty()).then(|| facts.join("; "))
}

/// The part of each process, for a site that sums several.
pub fn split(site: &Site, metric: Metric) -> Option<String> {
    const SHOWN: usize = 8;
    let part = |share: &Share| format!("{} in {}", amount(metric, share.totals.get(metric)), share.pid);
    let mut parts: Vec<String> = site.by_process.iter().take(SHOWN).map(part).collect();
    parts.extend(site.by_process.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1)));
    (!parts.is_empty()).then(|| format!("by pid: {}", parts.join(", ")))
}

/// The answer of `--check-leaks`.
fn leaks(profile: &Profile, top: &Site) -> Option<String> {
    let (lost, of) = (profile.totals.checked.unreachable_bytes?, |site: &Site| {
        site.checked.unreachable_bytes.unwrap_or(0)
    });
    let about = about(profile);
    Some(match profile.sites.iter().rev().max_by_key(|site| of(site)).filter(|site| of(site) > 0) {
        Some(worst) => format!(
            "{about}{} is leaked, as nothing points to it: {} of that comes from {}.",
            if about.is_empty() { crate::units::exact_bytes(lost) } else { bytes(lost) },
            share(of(worst), lost),
            whence(worst)
        ),
        None if lost > 0 => format!(
            "{about}{} is leaked, as nothing points to it, all at sites that are not shown; {}.",
            bytes(lost),
            if profile.view.is_filtered() { "leave out --filter" } else { "add --max-entries 0" }
        ),
        None => {
            top.checked.unreachable_bytes?;
            format!(
                "Something still points to every block that was checked{}, as in a cache. Most comes from {}{}.",
                if profile.suppressed.as_ref().is_some_and(|gone| gone.stacks > 0) {
                    " and not suppressed"
                } else {
                    ""
                },
                whence(top),
                outlook(profile, top)
            )
        }
    })
}

/// The largest site may be a cache, and the leak a smaller one.
fn outlook(profile: &Profile, top: &Site) -> String {
    let own = top.trend.map(|own| format!(" ({})", trend_of(top, own))).unwrap_or_default();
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
        _ if profile.suppressed.as_ref().is_some_and(|gone| gone.stacks > 0) => {
            ("Nothing is left beside the suppressed stacks", ".")
        }
        0 if capture.system_wide && profile.processes.is_empty() => (
            "No matching process allocated during the trace",
            ". Check the name or the cgroup, or trace for longer.",
        ),
        0 if profile.measure() == Measure::AddressSpace => (
            "No call that grows the address space was seen",
            ". Trace for longer, or use --track-free to look inside the heap.",
        ),
        0 if profile.first_touch => ("No page was touched for the first time", ". Trace for longer."),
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
        _ if profile.first_touch => ("No page that the trace saw touched is still resident", "."),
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
    omissions_of(profile, "site")
}

/// The same, with `noun` for a site.
pub fn omissions_of(profile: &Profile, noun: &str) -> Vec<String> {
    let line = |omitted: &crate::model::Omitted| {
        let (sites, figures) = (counted(omitted.sites, noun), Figures::plain(profile, &omitted.totals));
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
        .chain(ending::urgent(profile))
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

/// The same, and whether the site grows by doubling.
pub fn trend_of(site: &Site, of_site: Trend) -> String {
    match of_site {
        Trend::Growing { bytes_per_second } if doubling(&site.history).is_some() => {
            format!("still growing by doubling, {}", rate(bytes_per_second))
        }
        _ => trend(of_site),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Growth,
    Peak,
    Temporary,
}

/// A heading, and under it each figure with its caller, in words and as found.
pub struct Finding {
    pub topic: Topic,
    pub title: String,
    pub rows: Vec<(String, String, Highlight)>,
}

/// What the history shows: who still grows, who made the peak, and who frees at once.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let about = about(profile);
    let finding = |topic, title: String, highlights: &[Highlight], figure: &dyn Fn(f64) -> String| {
        let row = |highlight: &Highlight| {
            let is_of_several = |site: &Site| {
                !site.by_process.is_empty() && site.frames.get(site.caller) == highlight.caller.as_ref()
            };
            let pid = if profile.processes.len() > 1
                && !profile.sites.iter().chain(&profile.peak_sites).any(is_of_several)
            {
                format!(" [{}]", highlight.pid)
            } else {
                String::new()
            };
            let name = caller(highlight.caller.as_deref()) + &pid;
            (format!("{about}{}", figure(highlight.value)), name, highlight.clone())
        };
        Finding { topic, title, rows: highlights.iter().map(row).collect() }
    };
    let highlights = &profile.view.highlights;
    let mut found =
        vec![finding(Topic::Growth, "Still growing at the end".into(), &highlights.growing, &rate)];
    if let Some(peak) = profile.peak {
        let is_passed = profile.totals.live_bytes > Some(peak.bytes);
        let without = if is_passed { ", without what had exited by then" } else { "" };
        let title = format!("Peak: {about}{} after {}{without}", bytes(peak.bytes), time(peak.at_ms));
        found.push(finding(Topic::Peak, title, &highlights.peak, &|held| bytes(held as u64)));
    }
    found.push(finding(Topic::Temporary, "Freed at once".into(), &highlights.temporary, &|blocks| {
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
    let metric = profile.view.ranked_by;
    let mut lines = ending::remarks(profile);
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
        let what = if profile.first_touch { "faults" } else { "allocations" };
        lines.push(format!("{part} of {what} have an incomplete stack: {}.", why_incomplete(*cause)));
    }
    if profile.lost.stacks > 0 {
        let stacks = counted(profile.lost.stacks, "stack");
        lines.push(format!("{stacks} lost frames to a full buffer; their bytes are still counted."));
    }
    let sum =
        |of: fn(&crate::model::Process) -> u64| profile.processes.iter().map(of).fold(0, u64::saturating_add);
    if let failed @ 1.. = sum(|process| process.failed_allocs) {
        lines.push(format!("Not counted: {} that failed.", counted(failed, "allocation")));
    }
    if let earlier @ 1.. = sum(|process| process.earlier_frees.unwrap_or(0)) {
        lines.push(format!(
            "Not counted: {} of blocks that are not on record: older ones, or glibc's own as a thread exits.",
            counted(earlier, "free")
        ));
    }
    if let Some((blocks, size)) =
        profile.totals.checked.unreachable_count.zip(profile.totals.checked.unreachable_bytes)
    {
        lines.push(format!("Unreachable: {} in {}.", bytes(size), counted(blocks, "block")));
    }
    lines.extend(limits(profile));
    lines.extend(profile.notes.iter().cloned());
    lines.push(profile.measure().words().meaning.into());
    if !profile.tracked_frees && profile.measure() == Measure::Blocks {
        lines.push(
            "Frees were not followed, so these are busy sites, not leaks. Add --track-free to find leaks."
                .into(),
        );
    }
    lines.extend(cost(profile));
    lines.extend(profile.overhead.as_ref().and_then(|overhead| overhead.advice.clone()));
    lines
}

pub fn cost(profile: &Profile) -> Option<String> {
    let work = if profile.verdict.is_some() { "Watching" } else { "Tracing" };
    Some(format!("{work} cost the target about {:.1}% of one CPU.", profile.overhead.as_ref()?.percent))
}

/// Every figure of the whole trace, and its losses.
pub fn total(profile: &Profile) -> String {
    let figures = Figures::whole(profile);
    let live = if profile.tracked_frees { format!("{}; ", figures.live()) } else { String::new() };
    let (events, stacks) = (counted(profile.lost.events, "event"), counted(profile.lost.stacks, "stack"));
    format!("Total: {live}{}. Lost: {events}, {stacks}.", figures.allocated())
}

/// Names the files whose frames have no names, unless a note does.
pub fn nameless(profile: &Profile) -> Option<String> {
    let frames = profile.sites.iter().flat_map(|site| &site.frames);
    let files: BTreeSet<_> = frames
        .filter(|frame| frame.function.is_none() && frame.build_id.is_some())
        .filter_map(|frame| frame.module.as_deref())
        .collect();
    (!files.is_empty() && !profile.notes.iter().any(|note| caveat::is_on_stripped_files(note)))
        .then(|| Caveat::Nameless(files.into_iter().map(Into::into).collect()).to_string())
}

/// The sizes and ages of a site's blocks, and how many samples it rests on.
pub fn blocks(site: &Site) -> Vec<String> {
    let mut facts = vec![match (bytes(site.min_size), bytes(site.max_size)) {
        (min, max) if min == max => format!("{min} each"),
        (min, max) => format!("{min} to {max} each"),
    }];
    facts.extend(site.ages.as_ref().map(|ages| match (time(ages.newest_ms), time(ages.oldest_ms)) {
        (newest, oldest) if newest == oldest => format!("{oldest} old"),
        (newest, oldest) => format!("{newest} to {oldest} old"),
    }));
    facts.extend(site.estimate.map(|estimate| counted(estimate.samples, "sample")));
    facts
}
