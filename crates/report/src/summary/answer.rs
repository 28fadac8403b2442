//! A report's first two lines: how much memory there is, and who holds it.

use heaptrace_profile::goroutines::PILE;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{bytes, counted};
use heaptrace_profile::{Highlights, Kind, Metric, Note, Profile, Reason, Severity, Site, Trend};

use super::site::untouched;
use crate::kinds::Named;
use crate::words::{Figures, about, caller, origin_with_processes, rate, share, subject, time, trend_of};
use crate::{ending, goroutines, holders, notes, resident, verdict};

/// How much memory there is.
pub fn headline(profile: &Profile) -> String {
    if let Some([headline, _]) = of_census(profile) {
        return headline;
    }
    let line =
        profile.verdict.as_ref().map_or_else(|| amount_traced(profile), |it| verdict::headline(profile, it));
    with_ending(profile, line)
}

/// Adds a bad end of the targets to a headline.
pub fn with_ending(profile: &Profile, headline: String) -> String {
    headline + &ending::urgent(profile).map(|sentence| format!(" {sentence}")).unwrap_or_default()
}

fn amount_traced(profile: &Profile) -> String {
    let reaches_back =
        profile.notes.iter().any(|it| matches!(it, Note::GoSamples { is_from_start: true, .. }));
    let when = match profile.method.capture.duration_ms {
        _ if profile.view.base.is_some() => " since the base".into(),
        0 if reaches_back => " since the process started, by Go's own samples".into(),
        0 => String::new(),
        ms if reaches_back => {
            format!(" after {} of tracing, with Go's own samples since the process started", time(ms))
        }
        ms => format!(" after {} of tracing", time(ms)),
    };
    format!("{}: {}{when}.", subject(profile), Figures::whole(profile).ranked())
}

/// Who holds most of it, or why nobody does, or why the figures cannot tell.
pub fn answer(profile: &Profile) -> String {
    of_census(profile).map_or_else(|| qualified(profile, finding(profile)), |[_, answer]| answer)
}

fn of_census(profile: &Profile) -> Option<[String; 2]> {
    Some(holders::opening(
        profile.census.as_ref()?,
        profile.processes.first().map(|it| it.pid).filter(|pid| *pid != 0),
    ))
}

/// The finding with the note that limits it, or what takes its place.
pub fn qualified(profile: &Profile, finding: String) -> String {
    match (&profile.verdict, profile.notes.iter().find(|note| note.severity() == Severity::Wrong)) {
        (Some(verdict), _) => verdict.summary.clone(),
        (None, Some(note)) => notes::sentence(note),
        (None, None) => {
            // The finding of an empty report already ends with the first note.
            let qualifying = profile.notes.iter().filter(|note| note.qualifies_the_answer());
            let left_out = qualifying.map(notes::sentence).find(|note| !finding.contains(note));
            finding + &left_out.map(|note| format!(" {note}")).unwrap_or_default()
        }
    }
}

fn finding(profile: &Profile) -> String {
    let metric = profile.view.ranked_by;
    let omitted = |reason| profile.view.omitted.iter().any(|omitted| omitted.reason == reason);
    let whole = profile.totals.get(metric);
    let most = profile.sites.first().map_or(0, |top| top.totals.get(metric));
    let piles = profile.goroutines.iter().filter(|it| it.count >= PILE && it.bytes >= most.max(1 << 20));
    if let Some(group) =
        piles.max_by_key(|it| it.bytes).filter(|_| metric == Metric::LiveBytes && profile.view.base.is_none())
    {
        return goroutines::pile(group, false);
    }
    match profile.sites.first() {
        Some(top) if top.totals.get(metric) > 0 => {
            let what = if metric.is_count() { "of the blocks come" } else { "of it comes" };
            let part = share(top.totals.get(metric), whole);
            if top.is_holder() {
                return format!("{part} of it is held by {}.", caller(top.frames.first().map(|it| &**it)));
            }
            if let Some(how) = resident::unexplained_growth(profile) {
                let leaks = leaks(profile, top).map(|leaks| format!(" {leaks}"));
                let rest = leaks.unwrap_or_else(|| {
                    format!(
                        " Of what was traced, {part} comes from {}{}.",
                        origin_with_processes(top),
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
            let kind = kind.or(top.held_by.as_ref().map(|path| format!(" It is held by {path}.")));
            let largest = format!(
                "{part} {what} from {}{}{}.{}",
                origin_with_processes(top),
                process_on_host(profile, top),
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
                    origin_with_processes(site),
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

/// On a whole host the first question is which process, and the headline names that only if it is the only one.
fn process_on_host(profile: &Profile, site: &Site) -> String {
    let is_unnamed =
        profile.method.capture.system_wide && profile.processes.len() > 1 && site.by_process.is_empty();
    let process = profile.processes.iter().find(|it| is_unnamed && it.pid == site.pid && it.pid != 0);
    process.map(|it| format!(", in {} (pid {})", it.name, it.pid)).unwrap_or_default()
}

/// The answer of `--check-leaks`.
fn leaks(profile: &Profile, top: &Site) -> Option<String> {
    let (lost, of) = (profile.totals.checked.unreachable_bytes?, |site: &Site| {
        site.checked.unreachable_bytes.unwrap_or(0)
    });
    let about = about(profile);
    let empty = profile.totals.checked.unreachable_count.filter(|blocks| lost == 0 && *blocks > 0);
    if let Some(blocks) = empty {
        let worst = profile.sites.iter().find(|site| site.checked.unreachable_count > Some(0));
        let from = worst.map(|site| format!(", as from {}", origin_with_processes(site))).unwrap_or_default();
        return Some(format!("Nothing points to {about}{}{from}.", counted(blocks, "empty block")));
    }
    Some(match profile.sites.iter().rev().max_by_key(|site| of(site)).filter(|site| of(site) > 0) {
        Some(worst) => format!(
            "{about}{} is leaked, as nothing points to it: {} of that comes from {}.",
            if about.is_empty() { heaptrace_profile::units::exact_bytes(lost) } else { bytes(lost) },
            share(of(worst), lost),
            origin_with_processes(worst)
        ),
        None if lost > 0 => format!(
            "{about}{} is leaked, as nothing points to it, all at sites that are not shown; {}.",
            bytes(lost),
            if profile.view.is_filtered() { "leave out --filter" } else { "add --max-entries 0" }
        ),
        None => {
            top.checked.unreachable_bytes?;
            format!(
                "Something still points to every block that was checked{}, as in a cache. Most comes from {}{}{}.",
                if profile.suppressed.as_ref().is_some_and(|gone| gone.stacks > 0) {
                    " and not suppressed"
                } else {
                    ""
                },
                origin_with_processes(top),
                outlook(profile, top),
                top.held_by.as_ref().map(|path| format!(", and is held by {path}")).unwrap_or_default()
            )
        }
    })
}

/// The largest site may be a cache, and the leak a smaller one.
fn outlook(profile: &Profile, top: &Site) -> String {
    let own = top.trend.map(|own| format!(" ({})", trend_of(top, own))).unwrap_or_default();
    let Highlights { growing, grew, .. } = &profile.view.highlights;
    let (verb, fastest) = match top.trend {
        Some(Trend::Growing { .. }) => return own,
        Some(Trend::Grew { .. }) if growing.is_empty() => return own,
        _ if growing.is_empty() => ("Grew until exit", grew.first()),
        _ => ("Still growing", growing.first()),
    };
    match fastest {
        Some(it) => format!("{own}. {verb} by {}: {}", rate(it.value), caller(it.caller.as_deref())),
        None => own,
    }
}

/// That the trace has nothing to show does not mean that nothing happened: resident memory may have
/// grown, and a note may tell of calls that could not be seen.
fn why_nothing(profile: &Profile) -> String {
    let (finding, advice) = nothing_seen(profile);
    let note = match &notes::sentences(profile)[..] {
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
    let capture = &profile.method.capture;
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
        0 if profile.method.first_touch => ("No page was touched for the first time", ". Trace for longer."),
        0 if has_sizes => (
            "No allocation of the chosen sizes was seen",
            ". Widen --min-size and --max-size, or trace for longer.",
        ),
        0 if capture.sampling.is_some() => {
            ("No allocation was sampled", ". Sample more often, or trace for longer.")
        }
        0 if was_measured && profile.method.lost.events == 0 => (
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
        _ if profile.method.first_touch => ("No page that the trace saw touched is still resident", "."),
        _ if capture.sampling.is_some() => ("No sampled block is still live", "."),
        _ if has_sizes => ("No block of the chosen sizes is still live", "."),
        _ => ("No block that the trace saw is still live", "."),
    };
    (finding.into(), advice)
}
