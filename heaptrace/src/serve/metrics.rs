//! A profile in Prometheus's text format, with a bounded number of series.

use std::fmt::{Display, Write};

use foldhash::HashMap;
use heaptrace_profile::frame::file_name;
use heaptrace_profile::text::printable;
use heaptrace_profile::{Baseline, Frame, GroupBy, Method, Metric, Profile, Sampling, Selection, Totals};
use heaptrace_report::words::shorten;
use heaptrace_trace::tracer::Status;

const MOST_PROCESSES: usize = 20;
const MOST_SITES: usize = 50;
const LONGEST_LABEL: usize = 200;

const FIGURES: [(Metric, &str, &str); 4] = [
    (Metric::LiveBytes, "live_bytes", "Requested bytes that were allocated during the trace and not freed"),
    (Metric::LiveCount, "live_blocks", "Blocks that were allocated during the trace and not freed"),
    (Metric::AllocBytes, "allocated_bytes_total", "Bytes requested during the trace"),
    (Metric::AllocCount, "allocations_total", "Allocations during the trace"),
];

/// Each series's labels, as they are written, and its figures.
type Series = Vec<(String, Totals)>;

/// `snapshots` counts the profiles that were taken for clients, this one included.
pub fn render(profile: &Profile, selection: Selection, status: &Status, snapshots: u64) -> String {
    let shown = Selection { group_by: GroupBy::Caller, ..selection }.select(profile, Baseline::None);
    // Processes come and go without end, so only those that run get series.
    let running = || shown.processes.iter().filter(|process| !process.exited);
    let owners: HashMap<u32, String> =
        running().map(|p| (p.pid, format!("pid=\"{}\",process=\"{}\"", p.pid, label(&p.name)))).collect();
    let processes = running().map(|process| (owners[&process.pid].clone(), process.totals));
    let sites = shown.sites.iter().filter_map(|site| {
        Some((format!("{},{}", owners.get(&site.pid)?, caller_labels(site.caller_frame())), site.totals))
    });

    let mut page = Page { text: String::new(), profile: &shown };
    page.figures("", "in all", &vec![(String::new(), *shown.totals)]);
    page.heaviest("process", "processes", processes, MOST_PROCESSES);
    page.heaviest("site", "sites", sites, MOST_SITES);
    page.trace(status, snapshots);
    page.text
}

fn caller_labels(frame: Option<&Frame>) -> String {
    let function = frame.map_or("unknown".into(), Frame::label);
    let location = frame.and_then(|frame| match (&frame.file, frame.line) {
        (Some(file), Some(line)) => Some(format!("{}:{line}", file_name(file))),
        _ => frame.module_name().map(Into::into),
    });
    format!(
        "function=\"{}\",location=\"{}\"",
        label(&shorten(&function)),
        label(&location.unwrap_or_default())
    )
}

/// A label's value, ready to stand between quotes.
pub(super) fn label(text: &str) -> String {
    let mut value = String::new();
    for (index, c) in printable(text).chars().enumerate() {
        match c {
            _ if index == LONGEST_LABEL => return value + "…",
            '\\' | '"' => value.extend(['\\', c]),
            _ => value.push(c),
        }
    }
    value
}

/// Adds a metric with its series, each with its labels as they are written.
pub(super) fn family<'a, T: Display>(
    page: &mut String,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (&'a str, T)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = writeln!(page, "# HELP heaptrace_{name} {help}.\n# TYPE heaptrace_{name} {kind}");
    for (labels, value) in series {
        let _ = match labels {
            "" => writeln!(page, "heaptrace_{name} {value}"),
            _ => writeln!(page, "heaptrace_{name}{{{labels}}} {value}"),
        };
    }
}

struct Page<'a> {
    text: String,
    profile: &'a Profile,
}

impl Page<'_> {
    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        family(&mut self.text, name, help, [("", value)].into_iter());
    }

    /// Live figures that were not measured are absent, not zero.
    fn figures(&mut self, prefix: &str, whose: &str, series: &Series) {
        for (metric, name, help) in FIGURES {
            if self.profile.method.tracked_frees || !metric.is_live() {
                let values = series.iter().map(|(labels, totals)| (labels.as_str(), totals.get(metric)));
                family(&mut self.text, &format!("{prefix}{name}"), &format!("{help}, {whose}"), values);
            }
        }
    }

    /// Series for the `most` heaviest, and an account of the rest.
    fn heaviest(&mut self, one: &str, many: &str, all: impl Iterator<Item = (String, Totals)>, most: usize) {
        // Two entries can read the same, and Prometheus would keep only one of them.
        let mut sums = HashMap::<String, Totals>::default();
        all.for_each(|(labels, totals)| sums.entry(labels).or_default().absorb(&totals));
        let mut series: Series = sums.into_iter().collect();
        let metric = self.profile.view.ranked_by;
        series.sort_unstable_by(|a, b| metric.rank(&b.1).cmp(&metric.rank(&a.1)).then_with(|| a.0.cmp(&b.0)));
        let rest = series.split_off(most.min(series.len()));
        self.figures(&format!("{one}_"), &format!("for the {most} heaviest {many}"), &series);
        self.one(&format!("omitted_{many}"), &format!("The {many} that have no series"), rest.len());
        if self.profile.method.tracked_frees {
            let bytes =
                rest.iter().map(|(_, totals)| totals.get(Metric::LiveBytes)).fold(0, u64::saturating_add);
            let help = format!("Live bytes of the {many} that have no series");
            self.one(&format!("omitted_{one}_live_bytes"), &help, bytes);
        }
    }

    /// What a reader needs to judge the figures.
    fn trace(&mut self, status: &Status, snapshots: u64) {
        let Profile { method: Method { capture, lost, overhead, .. }, notes, .. } = self.profile;
        let sampling = match capture.sampling {
            None => "none".into(),
            Some(Sampling::OnlyNth(n)) => format!("only-nth={n}"),
            Some(Sampling::SampleBytes(mean)) => format!("sample-bytes={mean}"),
        };
        let mode = heaptrace_report::summary::Words::of(self.profile.measure()).mode;
        let info =
            format!("version=\"{}\",mode=\"{mode}\",sampling=\"{sampling}\"", env!("CARGO_PKG_VERSION"));
        family(
            &mut self.text,
            "info",
            "How the trace is taken. Sampled figures are estimates",
            [(&*info, 1)].into_iter(),
        );
        let recording = !status.paused && status.ended.is_none();
        self.one("recording", "Whether allocations are being recorded", u8::from(recording));
        self.one(
            "lost_events_total",
            "Calls that were lost. Any make the live figures uncertain",
            lost.events,
        );
        self.one("lost_stacks_total", "Allocations that are counted, but lost frames", lost.stacks);
        self.one("notes", "Remarks on what the trace cannot see. `pprof -comments` shows them", notes.len());
        let cost = overhead.as_ref().map_or(0.0, |overhead| overhead.cpu_ms / 1000.0);
        self.one("overhead_seconds_total", "Estimated CPU time that the probes took from the targets", cost);
        let seconds = |ms: u64| ms as f64 / 1000.0;
        self.one(
            "start_time_seconds",
            "When the trace started or was reset",
            seconds(capture.started_unix_ms),
        );
        let taken = seconds(capture.started_unix_ms.saturating_add(capture.duration_ms));
        self.one("snapshot_time_seconds", "The moment that these figures describe", taken);
        self.one("snapshots_total", "Profiles taken for clients, who share each for a while", snapshots);
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::testing::{profile, site};
    use proptest::prelude::*;

    use super::*;

    fn page(profile: &Profile) -> String {
        render(profile, Selection::default(), &Status::default(), 1)
    }

    fn values(page: &str, name: &str) -> Vec<u64> {
        let lines = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    #[test]
    fn series_are_bounded_and_add_up() {
        let page = page(&profile((1..=1000).map(|line| site(line, &format!("f:{line}")))));
        let sites = values(&page, "heaptrace_site_live_bytes");
        assert_eq!((sites.len(), sites[0]), (MOST_SITES, 100_000));
        assert_eq!(values(&page, "heaptrace_omitted_sites"), [950]);
        let rest = values(&page, "heaptrace_omitted_site_live_bytes")[0];
        assert_eq!(values(&page, "heaptrace_live_bytes"), [sites.iter().sum::<u64>() + rest]);
    }

    /// The shipped scrape configuration has Prometheus refuse more.
    #[test]
    fn a_whole_host_has_at_most_300_series() {
        let site_of = |pid| heaptrace_profile::Site { pid, ..site(1, "f:1") };
        let mut host = profile((1..=500).map(site_of));
        host.processes =
            (1..=500).map(|pid| heaptrace_profile::Process { pid, ..Default::default() }).collect();
        let page = page(&host);
        assert_eq!(values(&page, "heaptrace_omitted_processes"), [480]);
        assert!(page.lines().filter(|line| !line.starts_with('#')).count() <= 300);
    }

    #[test]
    fn sites_that_read_the_same_are_one_series() {
        let long = "f".repeat(LONGEST_LABEL);
        let page = page(&profile([site(1, &format!("{long}a:1")), site(2, &format!("{long}b:1"))]));
        assert_eq!(values(&page, "heaptrace_site_live_bytes"), [300]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_label_cannot_leave_its_quotes(text in "[\\\\\"\n\r\u{1b}aé]{0,300}") {
            let bare = label(&text).replace("\\\\", "").replace("\\\"", "");
            prop_assert!(!bare.contains(['\\', '"', '\n', '\r', '\u{1b}']), "{bare}");
        }
    }
}
