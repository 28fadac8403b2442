//! What puts the figures in doubt, what is left out, and what the trace cost.

use std::collections::BTreeSet;

use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{bytes, count, counted};
use heaptrace_profile::{Note, Profile, Reason, Sampling};

use super::answer::answer;
use super::site::why_incomplete;
use crate::words::{Figures, Words, amount, share, signed, time};
use crate::{ending, notes, resident};

/// What a reader must know before trusting any figure.
pub fn warnings(profile: &Profile) -> Vec<String> {
    let mut lines = Vec::new();
    if profile.method.lost.events > 0 {
        let effect = if profile.method.tracked_frees {
            "the live figures are uncertain: a lost free looks like a leak"
        } else {
            "the figures are too low"
        };
        lines.push(format!(
            "Lost {}, so {effect}. Use --sample-bytes to send fewer.",
            counted(profile.method.lost.events, "event")
        ));
    }
    if let Some(sampling) = profile.method.capture.sampling {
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
    let line = |omitted: &heaptrace_profile::Omitted| {
        let (sites, figures) = (counted(omitted.sites, noun), Figures::plain(profile, &omitted.totals));
        let which = match omitted.reason {
            Reason::Filter => format!("outside --filter, with {}", figures.ranked()),
            Reason::Percentage => format!("beyond --percentage, with {}", figures.ranked()),
            Reason::MaxEntries => format!("beyond --max-entries, with {}", figures.ranked()),
            Reason::NothingLive => format!("with nothing live, after {}", figures.allocated()),
            Reason::NoGrowth => "that did not grow".into(),
        };
        format!("Not shown: {sites} {which}.")
    };
    profile.view.omitted.iter().map(line).collect()
}

/// What the trace was told to leave out.
pub fn limits(profile: &Profile) -> Vec<String> {
    let (capture, mut lines) = (&profile.method.capture, Vec::new());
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
        .chain(notes::sentences(profile))
        .collect()
}

/// What the figures mean, what the trace could not see, and what it cost.
pub fn remarks(profile: &Profile) -> Vec<String> {
    if let Some(holdings) = &profile.census {
        let what = if holdings.reading.base.is_some() { "growth, since the base," } else { "size" };
        let meaning = format!(
            "A holder is a variable, or a path from one, that keeps objects alive. Its figure is the {what} of those \
             objects, and each object counts for one holder. Of the small holders only the bytes are known, not the \
             number of objects."
        );
        return [vec![meaning], crate::holders::omissions(&holdings.reading)].concat();
    }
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
        let what = if profile.method.first_touch { "faults" } else { "allocations" };
        lines.push(format!("{part} of {what} have an incomplete stack: {}.", why_incomplete(*cause)));
    }
    if profile.method.lost.stacks > 0 {
        let stacks = counted(profile.method.lost.stacks, "stack");
        lines.push(format!("{stacks} lost frames to a full buffer; their bytes are still counted."));
    }
    let sum = |of: fn(&heaptrace_profile::Process) -> u64| {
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
    if let Some((blocks, size)) =
        profile.totals.checked.unreachable_count.zip(profile.totals.checked.unreachable_bytes)
    {
        lines.push(format!("Unreachable: {} in {}.", bytes(size), counted(blocks, "block")));
    }
    lines.extend(limits(profile));
    lines.extend(notes::sentences(profile));
    lines.push(match profile.sites.iter().any(|site| site.heap.is_some()) {
        true => "Bytes are those of blocks, not resident memory.".into(),
        false => Words::of(profile.measure()).meaning.into(),
    });
    if !profile.method.tracked_frees && profile.measure() == Measure::Blocks {
        lines.push(
            "Frees were not followed, so these are busy sites, not leaks. Add --track-free to find leaks."
                .into(),
        );
    }
    lines.extend(cost(profile));
    lines.extend(profile.method.overhead.as_ref().and_then(|overhead| overhead.advice.clone()));
    lines
}

/// `None` if a note has given the cost already.
pub fn cost(profile: &Profile) -> Option<String> {
    if profile.notes.iter().any(|note| matches!(note, Note::TooCostly { .. })) {
        return None;
    }
    let work = if profile.verdict.is_some() { "Watching" } else { "Tracing" };
    Some(format!(
        "{work} cost the target about {:.1}% of one CPU.",
        profile.method.overhead.as_ref()?.percent
    ))
}

/// Every figure of the whole trace, and its losses.
pub fn total(profile: &Profile) -> String {
    if let Some(holdings) = &profile.census {
        return format!("Total: {} in objects.", bytes(holdings.reading.heap_bytes));
    }
    let figures = Figures::whole(profile);
    let live = if profile.method.tracked_frees { format!("{}; ", figures.live()) } else { String::new() };
    let (events, stacks) =
        (counted(profile.method.lost.events, "event"), counted(profile.method.lost.stacks, "stack"));
    format!("Total: {live}{}. Lost: {events}, {stacks}.", figures.allocated())
}

/// Names the files whose frames have no names, unless a note does.
pub fn nameless(profile: &Profile) -> Option<String> {
    let frames = profile.sites.iter().flat_map(|site| &site.frames);
    let files: BTreeSet<_> = frames
        .filter(|frame| frame.function.is_none() && frame.build_id.is_some())
        .filter_map(|frame| frame.module.as_deref())
        .collect();
    (!files.is_empty() && !profile.notes.iter().any(|note| matches!(note, Note::Stripped(_))))
        .then(|| notes::sentence(&Note::Nameless(files.into_iter().map(Into::into).collect())))
}
