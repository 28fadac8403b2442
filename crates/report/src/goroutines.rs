//! The sentences and the table on goroutines.

use heaptrace_profile::Metric;
use heaptrace_profile::goroutines::{Goroutines, PILE};
use heaptrace_profile::units::{bytes, count, counted};

use crate::listing::{Entry, Listing};
use crate::words::{caller, signed};

/// `started by main.serve at app.go:30, that wait in main.handle at app.go:42 (chan receive)`.
fn places(group: &Goroutines) -> String {
    let started = group.started_at.as_ref().map(|it| format!(", started by {}", caller(Some(it))));
    let (one, state) = (group.count == 1, &group.state);
    let doing = match &group.waits_at {
        Some(frame) => {
            format!("that wait{} in {} ({state})", if one { "s" } else { "" }, caller(Some(frame)))
        }
        None => format!("that {} {state}", if one { "is" } else { "are" }),
    };
    format!("{}, {doing}", started.unwrap_or_default())
}

pub(crate) fn pile(group: &Goroutines, by_growth: bool) -> String {
    let (all, places) = (counted(group.count, "goroutine"), places(group));
    match group.growth_count.zip(group.growth_bytes).filter(|_| by_growth) {
        Some((more, size)) => format!(
            "{} more is held by goroutines that pile up: {} more, and now {all}{places}.",
            bytes(size.unsigned_abs()),
            count(more.unsigned_abs())
        ),
        None if group.growth_count == Some(0) => {
            format!("{} is held by {all}{places}. Their number has not changed.", bytes(group.bytes))
        }
        None => format!("{} is held by {all}{places}.", bytes(group.bytes)),
    }
}

/// A table of the largest groups, if one of them is a pile or there are many in all.
pub(crate) fn listing(groups: &[Goroutines], most: usize) -> Listing {
    let all = groups.iter().fold(0u64, |sum, it| sum.saturating_add(it.count));
    let entry = |group: &Goroutines| {
        let kept =
            Some(group.bytes.saturating_sub(group.stack_bytes)).filter(|it| *it > group.stack_bytes / 4);
        let kept = kept.map(|it| format!("; they keep {} more", bytes(it))).unwrap_or_default();
        Entry {
            figure: count(group.count),
            change: group.growth_count.map(|it| signed(Metric::LiveCount, it)),
            what: places(group).trim_start_matches(", ").into(),
            detail: Some(format!("{} of stacks{kept}", bytes(group.stack_bytes))),
        }
    };
    let shown =
        Vec::from_iter(groups.iter().take(most).filter(|it| all >= PILE && it.count >= groups[0].count / 20));
    let rest = all.saturating_sub(shown.iter().fold(0, |sum, it| sum.saturating_add(it.count)));
    let others = (rest > 0 && !shown.is_empty()).then(|| Entry::new(count(rest), "in all the other groups"));
    Listing {
        title: "Goroutines".into(),
        about: "They are grouped by where they were started and where they wait.",
        is_of_counts: true,
        entries: shown.into_iter().map(entry).chain(others).collect(),
        remarks: Vec::new(),
    }
}
