//! Figures, callers and trends as a report words them.

use std::borrow::Cow;
use std::time::Duration;

use heaptrace_profile::frame::file_name;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{bytes, count, counted, duration};
use heaptrace_profile::unread_runtimes::UnreadRuntime;
use heaptrace_profile::{Change, Estimate, Frame, Metric, Profile, Site, Totals, Trend, doubling};

/// A longer name loses its template arguments and parameters.
pub(crate) const LONG_NAME: usize = 72;

/// How reports speak of a measure.
pub struct Words {
    /// What is counted, in the singular.
    pub unit: &'static str,
    pub event: &'static str,
    pub live: &'static str,
    pub allocated: &'static str,
    /// A sentence on what the bytes are.
    pub meaning: &'static str,
    /// The label in metrics.
    pub mode: &'static str,
}

impl Words {
    pub fn of(measure: Measure) -> Self {
        match measure {
            Measure::Blocks => Self {
                unit: "block",
                event: "call",
                live: "live",
                allocated: "allocated",
                meaning: "Bytes are those requested during the trace, not resident memory.",
                mode: "allocator",
            },
            Measure::AddressSpace => Self {
                unit: "region",
                event: "call",
                live: "still mapped",
                allocated: "mapped",
                meaning: "Bytes are address space, not resident memory. The call that grows a heap is not \
                          always the one that leaks.",
                mode: "growth",
            },
            Measure::Pages => Self {
                unit: "range",
                event: "fault",
                live: "still resident",
                allocated: "touched",
                meaning: "Bytes are pages that became resident during the trace. The code that first touches a page \
                          is not always the code that keeps it.",
                mode: "resident",
            },
        }
    }
}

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
    if profile.has_estimates() { "~" } else { "" }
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
    about: &'static str,
}

impl<'a> Figures<'a> {
    pub fn plain(profile: &'a Profile, totals: &'a Totals) -> Self {
        Self { profile, totals, estimate: None, change: None, about: about(profile) }
    }

    pub fn whole(profile: &'a Profile) -> Self {
        Self {
            profile,
            totals: &profile.totals,
            estimate: profile.estimate,
            change: profile.view.change,
            about: about(profile),
        }
    }

    pub fn of(profile: &'a Profile, site: &'a Site) -> Self {
        let about =
            if profile.method.capture.sampling.is_some() || site.estimate.is_some() { "~" } else { "" };
        Self { profile, totals: &site.totals, estimate: site.estimate, change: site.change, about }
    }

    fn one(&self, metric: Metric, noun: Option<&str>) -> String {
        let value = self.totals.get(metric);
        let mut text = noun.map_or_else(|| amount(metric, value), |noun| counted(value, noun));
        text.insert_str(0, self.about);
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
        let Words { live: state, unit: noun, .. } = Words::of(self.profile.measure());
        format!(
            "{} {state} in {}",
            self.one(Metric::LiveBytes, None),
            self.one(Metric::LiveCount, Some(noun))
        )
    }

    /// `2.0 MiB allocated in 400 calls`.
    pub fn allocated(&self) -> String {
        let Words { allocated: verb, event, .. } = Words::of(self.profile.measure());
        let calls = self.one(Metric::AllocCount, Some(event));
        format!("{} {verb} in {calls}", self.one(Metric::AllocBytes, None))
    }

    /// The figures that the report ranks by.
    pub fn ranked(&self) -> String {
        if self.profile.method.tracked_frees { self.live() } else { self.allocated() }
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
    let name = shorten(&frame.label()).into_owned();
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
    if let Some(call) = site.library_call(shorten) {
        // `callOf` in the page's script has the same limits.
        let extent = match site.merged.and_then(|merged| merged.call_percent) {
            None | Some(90..) => "",
            Some(51..) => "mostly ",
            Some(_) => "partly ",
        };
        return format!("{text}, {extent}calling {call}");
    }
    let mut outward = site.frames.iter().skip(site.caller).take(3).map(|frame| frame.function.as_deref());
    match (outward.next(), outward.flatten().next()) {
        (Some(None), Some(named)) if site.merged.is_none() => {
            format!("{text} under {}", shorten(named))
        }
        _ => text,
    }
}

/// The runtime whose own function the site's caller is, if heaptrace cannot see the script behind that.
pub fn unread_runtime(site: &Site) -> Option<&'static UnreadRuntime> {
    UnreadRuntime::of_file(site.caller_frame()?.module_name()?)
}

/// The site's caller, as an answer has it.
pub fn culprit(site: &Site) -> String {
    unread_runtime(site)
        .map_or_else(|| origin(site), |it| format!("{}, for code that heaptrace cannot name yet", it.title()))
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
pub fn origin_with_processes(site: &Site) -> String {
    match site.by_process.len() {
        0 => culprit(site),
        _ => {
            format!("{}, in {}", culprit(site), some_processes(site.by_process.iter().map(|share| share.pid)))
        }
    }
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
        Trend::Grew { bytes_per_second } => format!("grew until exit, {}", rate(bytes_per_second)),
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

/// A long name without what is nested in its brackets.
pub fn shorten(name: &str) -> Cow<'_, str> {
    if name.len() <= LONG_NAME {
        return name.into();
    }
    // Rust's `<Type as Trait>::method` keeps its outer brackets.
    let kept = usize::from(name.starts_with('<'));
    let mut short = String::from(&name[..kept]);
    let mut depth = 0usize;
    for c in name[kept..].chars() {
        let in_operator = short.trim_end_matches('<').ends_with("operator");
        match c {
            '<' | '(' if depth > 0 => depth += 1,
            '<' | '(' if !in_operator => {
                depth = 1;
                short.extend([c, '…']);
            }
            '>' | ')' if depth > 1 => depth -= 1,
            '>' | ')' if depth == 1 => {
                depth = 0;
                short.push(c);
            }
            _ if depth == 0 => short.push(c),
            _ => {}
        }
    }
    if depth == 0 { short.into() } else { name.into() }
}
