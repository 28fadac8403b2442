//! Holds a profile against `--max-leaked` and `--max-peak`, and words the outcome.

use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{bytes, count, counted, exact_bytes};
use heaptrace_profile::{
    Baseline, Checked, GroupBy, Metric, Note, PeakBounds, Profile, Sampling, Selection, Site, Totals,
};

use super::notes;
use super::summary::{self, Words};

const SITES_SHOWN: usize = 3;
const NOTES_SHOWN: usize = 6;

#[derive(Clone, Debug, Default)]
pub struct Budget {
    pub max_leaked: Option<u64>,
    pub max_peak: Option<u64>,
    /// For naming the callers.
    pub wrappers: Vec<String>,
}

/// The graver is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    #[default]
    Within,
    /// The figure is missing, or the true one may be over.
    Unknown,
    Over,
}

#[derive(Debug, Default)]
pub struct Judgement {
    pub outcome: Outcome,
    pub account: Vec<String>,
}

/// What is held against one limit.
struct Figure {
    bytes: u64,
    /// It completes "5 bytes".
    meaning: String,
    /// Bytes that may belong to it too.
    unchecked: u64,
    /// Why they may, to complete "5 bytes more".
    doubt: &'static str,
    /// One standard error, for an estimate.
    error: f64,
    of_site: fn(&Site) -> u64,
}

impl Budget {
    pub fn is_set(&self) -> bool {
        self.max_leaked.or(self.max_peak).is_some()
    }

    /// For a trace that ended before its last report.
    pub fn cut_short(&self) -> Judgement {
        let account = vec!["Cannot tell whether the budget is met: the trace was cut short.".into()];
        if self.is_set() { Judgement { outcome: Outcome::Unknown, account } } else { Judgement::default() }
    }

    /// What a report leaves out by `--filter` and the like still counts.
    pub fn judge(&self, profile: &Profile, baseline: Baseline) -> Judgement {
        let mut judgement = Judgement::default();
        if !self.is_set() {
            return judgement;
        }
        let by_caller =
            Selection { group_by: GroupBy::Caller, wrappers: self.wrappers.clone(), ..Default::default() };
        let all = by_caller.select_by(profile, baseline, true, true);
        let base = if let Baseline::Base(base) = baseline { Some(base) } else { None };
        let flaw = [profile].into_iter().chain(base).find_map(flaw);
        let limits = [
            ("--max-leaked", self.max_leaked, leaked(&all, empty_blocks(profile, &all))),
            ("--max-peak", self.max_peak, peak(&all)),
        ];
        for (option, limit, figure) in limits {
            let Some(limit) = limit else { continue };
            let (outcome, lines) = match missing(&all).map_or(figure, Err) {
                Ok(figure) => figure.against(option, limit, flaw.as_deref(), &all),
                Err(reason) => {
                    (Outcome::Unknown, vec![format!("Cannot tell whether {option} is met: {reason}.")])
                }
            };
            judgement.outcome = judgement.outcome.max(outcome);
            judgement.account.extend(lines);
        }
        judgement.account.extend(qualifications(&all));
        judgement
    }
}

/// Why the profile has no live figures at all.
fn missing(profile: &Profile) -> Option<&'static str> {
    let saw_no_allocator = profile.measure() == Measure::Blocks
        && profile.totals.alloc_count == 0
        && !profile.has_suppressed()
        && profile.view.base.is_none()
        && profile.processes.iter().all(|process| process.allocators.is_empty());
    if !profile.method.tracked_frees {
        Some("frees were not tracked; record with --track-free")
    } else if profile.verdict.is_some() && profile.history.is_none() && profile.view.base.is_none() {
        Some("nothing could be traced")
    } else {
        saw_no_allocator.then_some("no allocator was seen")
    }
}

/// Why the figures may be off by any amount.
fn flaw(profile: &Profile) -> Option<String> {
    match profile.method.lost.events {
        0 => profile.all_gaps().first().map(notes::gap),
        _ => Some("events were lost".into()),
    }
}

/// The blocks and the bytes that are held against `--max-leaked`.
fn lost(totals: &Totals, checked: &Checked) -> (u64, u64) {
    let live = (totals.get(Metric::LiveCount), totals.get(Metric::LiveBytes));
    checked.unreachable_count.zip(checked.unreachable_bytes).unwrap_or(live)
}

/// At least so many of those blocks have no bytes. `shown` is what was selected from `stacks`.
fn empty_blocks(stacks: &Profile, shown: &Profile) -> u64 {
    let excess = |(blocks, bytes): (u64, u64)| blocks.saturating_sub(bytes);
    let sum = |sites: &mut dyn Iterator<Item = &Site>| {
        sites.map(|site| excess(lost(&site.totals, &site.checked))).fold(0, u64::saturating_add)
    };
    match shown.view.base {
        // More blocks need not have more bytes.
        Some(_) => sum(&mut shown.sites.iter().filter(|site| site.max_size == 0)),
        None => sum(&mut stacks.sites.iter()).max(excess(lost(&shown.totals, &shown.totals.checked))),
    }
}

/// An empty block counts as a byte, as it does for LeakSanitizer, since it takes memory all the same.
fn leaked(profile: &Profile, empty: u64) -> Result<Figure, &'static str> {
    let (checked, live) = (profile.totals.checked, Words::of(profile.measure()).live);
    let meaning = match (checked.unreachable_bytes, checked.unchecked_bytes, profile.view.base) {
        (Some(_), ..) => "leaked".into(),
        (None, Some(_), _) => {
            return Err("no process could be checked for leaks; without --check-leaks it counts live bytes");
        }
        (None, None, Some(_)) => format!("more {live} than in the base"),
        (None, None, None) => format!("still {live}"),
    };
    let with = (empty > 0).then(|| format!(", with a byte for each of {}", counted(empty, "empty block")));
    let of_site = |site: &Site| match lost(&site.totals, &site.checked) {
        _ if site.checked.unreachable_bytes.is_none() && site.checked.unchecked_bytes.is_some() => 0,
        (blocks, 0) if site.min_size == 0 => blocks,
        (_, bytes) => bytes,
    };
    Ok(Figure {
        bytes: checked
            .unreachable_bytes
            .unwrap_or(profile.totals.get(Metric::LiveBytes))
            .saturating_add(empty),
        meaning: meaning + &with.unwrap_or_default(),
        unchecked: checked.unchecked_bytes.unwrap_or(0),
        doubt: "could not be checked",
        error: profile.estimate.map_or(0.0, |estimate| estimate.live_bytes_error),
        of_site,
    })
}

fn peak(profile: &Profile) -> Result<Figure, &'static str> {
    let PeakBounds { at_least: bytes, at_most } =
        profile.peak_bounds().ok_or("the profile does not record its peak")?;
    // Only the variance of what is live at the end is kept, so that of the peak follows from the rate.
    let largest = || profile.sites.iter().map(|site| site.max_size).max().unwrap_or(0);
    let per_sample = profile.method.capture.sampling.map_or(0, |sampling| match sampling {
        Sampling::SampleBytes(mean) => mean,
        Sampling::OnlyNth(nth) => nth.saturating_mul(largest()),
    });
    let is_of_rest = profile.has_suppressed();
    Ok(Figure {
        bytes,
        meaning: format!(
            "held at the peak{}",
            if is_of_rest { " without the suppressed stacks" } else { "" }
        ),
        unchecked: at_most.saturating_sub(bytes),
        doubt: "may have been held at another moment; give --suppress and --max-peak to the trace itself",
        error: (at_most as f64 * per_sample as f64).sqrt(),
        of_site: match is_of_rest {
            true => |site| site.most_bytes.unwrap_or(site.bytes_at_peak),
            false => |site| site.bytes_at_peak,
        },
    })
}

impl Figure {
    fn against(
        &self,
        option: &str,
        limit: u64,
        flaw: Option<&str>,
        profile: &Profile,
    ) -> (Outcome, Vec<String>) {
        let about = summary::about(profile);
        let figure = format!("{about}{} {}", exact_bytes(self.bytes), self.meaning);
        let allowed = format!("{option} allows {}", exact_bytes(limit));
        if self.bytes > limit {
            let headline = format!("Over budget: {figure}, and {allowed}.");
            return (
                Outcome::Over,
                [headline].into_iter().chain(top_sites(profile, self.of_site, about)).collect(),
            );
        }
        let (room, margin) = (limit - self.bytes, self.margin(profile));
        let (doubt, sites) = if self.unchecked > room {
            let flaw = flaw.map(|flaw| format!("{flaw}. Also, ")).unwrap_or_default();
            let doubt = format!("{flaw}{about}{} more {}", exact_bytes(self.unchecked), self.doubt);
            (doubt, top_sites(profile, |site| site.checked.unchecked_bytes.unwrap_or(0), about))
        } else if let Some(flaw) = flaw {
            (flaw.into(), Vec::new())
        } else if margin > room - self.unchecked {
            (format!("the estimate may be {} too low; sample more often", bytes(margin)), Vec::new())
        } else {
            return (Outcome::Within, vec![format!("Within budget: {figure}, and {allowed}.")]);
        };
        let headline =
            format!("Cannot tell whether the budget is met: {figure}, and {allowed}, but {doubt}.");
        (Outcome::Unknown, [headline].into_iter().chain(sites).collect())
    }

    /// With 95% confidence. Even with no sample at all, three samples' worth may have been missed.
    fn margin(&self, profile: &Profile) -> u64 {
        let least = profile.method.capture.sampling.map_or(0, |sampling| match sampling {
            Sampling::SampleBytes(mean) => mean,
            Sampling::OnlyNth(nth) => {
                let mean_size = profile.totals.alloc_bytes / profile.totals.alloc_count.max(1);
                nth.saturating_mul(mean_size.max(1))
            }
        });
        least.saturating_mul(3).max((1.96 * self.error) as u64)
    }
}

fn top_sites(profile: &Profile, figure: fn(&Site) -> u64, about: &str) -> Vec<String> {
    let mut sites: Vec<&Site> = profile.sites.iter().filter(|site| figure(site) > 0).collect();
    sites.sort_by_key(|site| std::cmp::Reverse(figure(site)));
    let line = |site: &&Site| {
        let process = profile.processes.iter().find(|it| it.pid == site.pid).map(|it| it.name.as_str());
        let program = site.program.as_deref().or(process).filter(|_| profile.processes.len() > 1);
        let program = program.map(|name| format!(", in {name}")).unwrap_or_default();
        format!("  {about}{} from {}{program}", bytes(figure(site)), summary::origin(site))
    };
    let more = sites.len().saturating_sub(SITES_SHOWN);
    let more = (more > 0).then(|| format!("  and {} more", count(more as u64)));
    sites.iter().take(SITES_SHOWN).map(line).chain(more).collect()
}

/// What the figures leave out. A job's log may be all that is read.
fn qualifications(profile: &Profile) -> Vec<String> {
    let is_on_names = |note: &Note| matches!(note, Note::Stripped(_)) || note.is_on_fetching();
    let notes = profile.notes.iter().filter(|note| !is_on_names(note)).map(notes::sentence);
    let mut lines: Vec<String> =
        [summary::warnings(profile), summary::limits(profile), notes.collect()].concat();
    if lines.len() > NOTES_SHOWN + 1 {
        let more = lines.split_off(NOTES_SHOWN).len();
        lines.push(format!("The report has {more} more notes."));
    }
    lines.into_iter().map(|line| format!("Note: {line}")).collect()
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::Peak;
    use heaptrace_profile::testing::{profile, site};

    use super::*;

    /// For 300 live bytes, and a peak of 500.
    fn outcomes(change: impl Fn(&mut Profile), limits: [u64; 3]) -> [Outcome; 3] {
        let mut profile = profile([site(3, "keep:1")]);
        profile.peak = Some(Peak { at_ms: 1, bytes: 500 });
        change(&mut profile);
        let judge =
            |limit| Budget { max_leaked: Some(limit), ..Budget::default() }.judge(&profile, Baseline::None);
        limits.map(|limit| judge(limit).outcome)
    }

    #[test]
    fn only_a_figure_that_is_sure_to_fit_passes() {
        use Outcome::*;
        assert_eq!(outcomes(|_| {}, [0, 299, 300]), [Over, Over, Within]);
        assert_eq!(outcomes(|it| it.method.lost.events = 1, [299, 300, u64::MAX]), [Over, Unknown, Unknown]);
        assert_eq!(outcomes(|it| it.method.tracked_frees = false, [0, 300, u64::MAX]), [Unknown; 3]);
        assert_eq!(outcomes(|it| it.notes.push(Note::GateFull(1)), [0, 300, 999]), [Over, Unknown, Unknown]);
        let sampled = |it: &mut Profile| it.method.capture.sampling = Some(Sampling::SampleBytes(100));
        assert_eq!(outcomes(sampled, [299, 599, 600]), [Over, Unknown, Within]);
        let partly = Checked { unchecked_bytes: Some(50), ..Checked::unreachable(1, 100) };
        assert_eq!(outcomes(|it| it.totals.checked = partly, [99, 149, 150]), [Over, Unknown, Within]);
        assert_eq!(outcomes(|it| it.totals.checked.unchecked_bytes = Some(0), [0, 300, 999]), [Unknown; 3]);
        assert_eq!(
            outcomes(|it| it.totals.checked = Checked::unreachable(2, 0), [0, 1, 2]),
            [Over, Over, Within]
        );
    }

    #[test]
    fn a_gap_is_known_by_its_data_and_a_note_with_no_data_may_be_one() {
        use Outcome::*;
        let (limits, unsure) = ([299, 300, u64::MAX], [Over, Unknown, Unknown]);
        assert_eq!(outcomes(|it| it.add_gap(heaptrace_profile::GapKind::CutShort), limits), unsure);
        let killed = heaptrace_profile::Ending { signal: Some(9), ..Default::default() };
        assert_eq!(outcomes(|it| it.endings.push(killed.clone()), limits), unsure);
        let later = r#"[{"kind": "of_a_later_release"}]"#;
        assert_eq!(outcomes(|it| it.method.gaps = serde_json::from_str(later).unwrap(), limits), unsure);
        for note in [
            "The trace ended early: it cost 60.0% of a CPU, and --max-overhead allows 50%.",
            "Python keeps objects of up to 512 bytes in pools of its own, which do not show here",
            "The log has no FINI record, so it is cut off: blocks listed as live may have been freed later.",
        ] {
            let note = Note::Text(note.into(), heaptrace_profile::Severity::Unknown);
            assert_eq!(outcomes(|it| it.notes.push(note.clone()), limits), unsure);
        }
        assert_eq!(outcomes(|it| it.notes.push(Note::MappingsLost), limits), [Over, Within, Within]);
    }
}
