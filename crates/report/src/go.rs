//! The sentences on goroutines, and on what Go's collector lets its heap be.

use heaptrace_profile::collector::Collector;
use heaptrace_profile::explanation::Explanation;
use heaptrace_profile::goroutines::{Goroutines, PILE};
use heaptrace_profile::holders::Holdings;
use heaptrace_profile::units::{bytes, count, counted};
use heaptrace_profile::{Kind, Metric};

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
pub(crate) fn lines(groups: &[Goroutines], most: usize) -> Vec<String> {
    let all = groups.iter().fold(0u64, |sum, it| sum.saturating_add(it.count));
    let row = |group: &Goroutines| {
        let growth =
            group.growth_count.map(|it| format!(" ({})", signed(Metric::LiveCount, it))).unwrap_or_default();
        let kept =
            Some(group.bytes.saturating_sub(group.stack_bytes)).filter(|it| *it > group.stack_bytes / 4);
        let kept = kept.map(|it| format!("; they keep {} more", bytes(it))).unwrap_or_default();
        [
            format!("{:>12}{growth}  {}", count(group.count), places(group).trim_start_matches(", ")),
            format!("{:16}{} of stacks{kept}", "", bytes(group.stack_bytes)),
        ]
    };
    let shown =
        Vec::from_iter(groups.iter().take(most).filter(|it| all >= PILE && it.count >= groups[0].count / 20));
    let rest = all.saturating_sub(shown.iter().fold(0, |sum, it| sum.saturating_add(it.count)));
    let others =
        (rest > 0 && !shown.is_empty()).then(|| format!("{:>12}  in all the other groups", count(rest)));
    shown.into_iter().flat_map(row).chain(others).collect()
}

/// What the settings allow.
fn allowance(collector: &Collector) -> String {
    let gogc = collector.gogc.map_or("GOGC=off".into(), |percent| format!("GOGC={percent}"));
    let allows = match (collector.goal_bytes, collector.gomemlimit) {
        (None, _) => format!("With {gogc} and no GOMEMLIMIT, the collector never runs by itself"),
        (Some(goal), Some(limit)) if goal == limit => {
            format!("GOMEMLIMIT lets Go use {} before it collects ({gogc})", bytes(goal))
        }
        (Some(goal), limit) => {
            let limit =
                limit.map_or("GOMEMLIMIT is not set".into(), |it| format!("GOMEMLIMIT is {}", bytes(it)));
            format!("{gogc} lets the heap reach {} before the next collection ({limit})", bytes(goal))
        }
    };
    match (collector.limit_in_the_way(), collector.cgroup_limit) {
        (Some(limit), _) => {
            format!("{allows}, so it can pass its cgroup's limit of {} and be killed.", bytes(limit))
        }
        (None, Some(limit)) => format!("{allows}, within its cgroup's limit of {}.", bytes(limit)),
        (None, None) => format!("{allows}."),
    }
}

/// Live data, garbage and free memory, and the settings.
pub(crate) fn heap(collector: &Collector) -> Vec<String> {
    let parts = [
        (collector.live_bytes, "live, with the stacks of goroutines"),
        (collector.garbage_bytes, "garbage that waits for the collector"),
        (collector.free_bytes, "free, and not yet given back"),
    ];
    let parts = parts
        .into_iter()
        .filter(|(size, _)| *size > 0)
        .map(|(size, what)| format!("{:>12}  {what}", bytes(size)));
    let untouched = (collector.untouched_bytes > collector.live_bytes / 5).then(|| {
        format!("  {} of that was never written to, and is not resident.", bytes(collector.untouched_bytes))
    });
    parts.chain(untouched).chain([format!("  {}", allowance(collector))]).collect()
}

/// The answer, where a Go heap gives it. `finding` is what the holders say.
pub(crate) fn explanation(
    holdings: &Holdings,
    explanation: Explanation,
    by_growth: bool,
    finding: Option<String>,
) -> Option<String> {
    let collector @ Collector { live_bytes, garbage_bytes, free_bytes, marked_bytes, .. } =
        holdings.collector.as_ref()?;
    let danger =
        collector.limit_in_the_way().map(|_| format!(" {}", allowance(collector))).unwrap_or_default();
    let [live, garbage, free] = [live_bytes, garbage_bytes, free_bytes].map(|it| bytes(*it));
    let only = format!("only {live} of Go's heap is live");
    let change = signed(Metric::LiveBytes, holdings.live_growth());
    Some(match explanation {
        Explanation::Goroutines(group) => pile(group, by_growth) + &danger,
        Explanation::LiveData => finding? + &danger,
        // The collector is the better witness, though it may be out of date.
        Explanation::NotLive(_) if marked_bytes / 2 > *live_bytes + (4 << 20) => format!(
            "Most of it seems to have become garbage: variables lead to only {live}, but the last collection found {} live. Look again after the next, which comes within two minutes unless GOGC is off. {}",
            bytes(*marked_bytes),
            allowance(collector)
        ),
        Explanation::NotLive(Kind::HeldFree) => {
            format!(
                "{free} is free memory that Go has not yet given back, not a leak: {only}. {}",
                allowance(collector)
            )
        }
        Explanation::NotLive(_) if by_growth => format!(
            "The growth is garbage, not a leak: {only} ({change}). {garbage} waits for the collector, and {free} is free. {}",
            allowance(collector)
        ),
        Explanation::NotLive(_) => format!(
            "Most of it is garbage, not a leak: {only}. {garbage} waits for the collector, and {free} is free. {}",
            allowance(collector)
        ),
    })
}

pub(crate) fn steps(collector: &Collector, explanation: Explanation) -> Vec<String> {
    let room =
        collector.limit_in_the_way().map(|limit| limit / 10 * 9).filter(|room| *room > collector.live_bytes);
    let limit = room.filter(|room| collector.gomemlimit.is_none_or(|limit| limit > *room)).map(|room| {
        format!(
            "Have the collector run before the cgroup's limit is reached: start it with GOMEMLIMIT={}MiB",
            room >> 20
        )
    });
    let own = match explanation {
        Explanation::Goroutines(group)
            if group.frames.iter().any(|it| it.label().starts_with("net/http.(*persistConn).")) =>
        {
            "Each serves a connection of an HTTP client. Close the Body of every response, and share one Transport."
        }
        Explanation::Goroutines(_) => {
            "Unless they are a pool that is meant to wait, see that each can end: close or drain its channel, or give it a context that is cancelled, or a timeout."
        }
        Explanation::LiveData => return limit.into_iter().collect(),
        Explanation::NotLive(Kind::HeldFree) => {
            "Go gives it back over some minutes. debug.FreeOSMemory() does so at once, and a GOMEMLIMIT as the heap comes near that."
        }
        Explanation::NotLive(_) => {
            "For a smaller heap, at the cost of more collections, lower GOGC or set GOMEMLIMIT."
        }
    };
    limit.into_iter().chain([own.into()]).collect()
}
