//! The sentences on a collected heap: how much of it is live, and how large its runtime lets it get.

use heaptrace_profile::collector::{Collector, Loaders};
use heaptrace_profile::diagnosis::MUCH;
use heaptrace_profile::explanation::Explanation;
use heaptrace_profile::holders::{Holdings, Leader};
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Heap, Kind, Metric};

use crate::describe::describe;
use crate::goroutines::pile;
use crate::kinds::Named;
use crate::listing::{Entry, Listing};
use crate::words::signed;

/// Fewer class loaders than this are no pile, unless they keep this much.
const MANY_LOADERS: u64 = 100;
const MUCH_METASPACE: u64 = 256 << 10;

/// So many of Node's workers are more than a pool usually has.
const MANY_WORKERS: u64 = 4;

/// The sentence and the step for a heap whose live data has come near its limit.
pub(crate) fn fullness(collector: &Collector) -> Option<(String, String)> {
    let (most, live) = (bytes(collector.limit_reached()?), bytes(collector.live_bytes));
    let flag = if collector.heap == Heap::V8 { "--max-old-space-size" } else { "-Xmx" };
    Some((
        format!("Its heap is nearly full: {live} is live, of the {most} that {flag} allows."),
        format!("It fails when the heap is full. To gain time, restart it with a larger {flag}."),
    ))
}

/// What the settings allow.
fn allowance(collector: &Collector) -> String {
    let allows = match (collector.heap, collector.goal_bytes.map(bytes)) {
        (Heap::Go, _) => allowance_of_go(collector),
        (Heap::V8, Some(most)) => format!("V8 lets its heap reach {most}, which --max-old-space-size sets"),
        (Heap::V8, None) => return "--max-old-space-size sets how large V8 lets its heap get.".into(),
        (_, Some(most)) => format!("The JVM lets its heap reach {most}, which -Xmx sets"),
        (_, None) => return "-Xmx sets how large the JVM lets its heap get.".into(),
    };
    match (collector.limit_in_the_way(), collector.cgroup_limit) {
        (Some(limit), _) if collector.goal_bytes.is_some_and(|goal| goal <= limit) => format!(
            "{allows}, so with the {} beside that it can pass its cgroup's limit of {} and be killed.",
            bytes(collector.other_bytes),
            bytes(limit)
        ),
        (Some(limit), _) => {
            format!("{allows}, so it can pass its cgroup's limit of {} and be killed.", bytes(limit))
        }
        (None, Some(limit)) => format!("{allows}, within its cgroup's limit of {}.", bytes(limit)),
        (None, None) => format!("{allows}."),
    }
}

fn allowance_of_go(collector: &Collector) -> String {
    let gogc = collector.gogc.map_or("GOGC=off".into(), |percent| format!("GOGC={percent}"));
    match (collector.goal_bytes, collector.gomemlimit) {
        (None, _) => format!("With {gogc} and no GOMEMLIMIT, the collector never runs by itself"),
        (Some(goal), Some(limit)) if goal == limit => {
            format!("GOMEMLIMIT lets Go use {} before it collects ({gogc})", bytes(goal))
        }
        (Some(goal), limit) => {
            let limit =
                limit.map_or("GOMEMLIMIT is not set".into(), |it| format!("GOMEMLIMIT is {}", bytes(it)));
            format!("{gogc} lets the heap reach {} before the next collection ({limit})", bytes(goal))
        }
    }
}

/// Live data, garbage and free memory, and the settings.
pub(crate) fn listing(collector: &Collector) -> Listing {
    let parts = [
        (
            collector.live_bytes,
            if collector.heap == Heap::Go { "live, with the stacks of goroutines" } else { "live" },
        ),
        (collector.soft_bytes, "softly held: the JVM frees it before it runs out of memory"),
        (collector.unsplit_bytes, "live or garbage, which could not be told apart"),
        (
            collector.garbage_bytes,
            if collector.heap == Heap::V8 {
                "garbage, or free"
            } else {
                "garbage that waits for the collector"
            },
        ),
        (collector.free_bytes, "free, and not yet given back"),
    ];
    let parts =
        parts.into_iter().filter(|(size, _)| *size > 0).map(|(size, what)| Entry::new(bytes(size), what));
    let untouched = (collector.untouched_bytes > collector.live_bytes / 5).then(|| {
        format!("{} of that was never written to, and is not resident.", bytes(collector.untouched_bytes))
    });
    let remarks = untouched.into_iter().chain([allowance(collector)]).chain(piles(collector).map(loaders));
    Listing {
        title: title(collector),
        about: "Live data is what the program can still reach. Only the rest can be collected.",
        is_of_counts: false,
        entries: parts.collect(),
        remarks: remarks.collect(),
    }
}

fn title(collector: &Collector) -> String {
    collector.heap.label().to_owned()
        + &collector.name.as_ref().map(|it| format!(" ({it})")).unwrap_or_default()
}

fn piles(collector: &Collector) -> impl Iterator<Item = &Loaders> {
    collector
        .loaders
        .iter()
        .filter(|it| it.count >= MANY_LOADERS || it.metaspace_bytes >= MUCH_METASPACE)
        .take(3)
}

fn loaders(Loaders { type_name, count: number, metaspace_bytes, held_by }: &Loaders) -> String {
    let held_by = held_by.as_ref().map(|it| format!(", most of them by {it}")).unwrap_or_default();
    format!(
        "Class loaders pile up: {} {type_name} are still held{held_by}, and keep at least {} of metaspace.",
        count(*number),
        bytes(*metaspace_bytes)
    )
}

/// Of a heap whose objects could not be read.
pub(crate) fn unsplit(collector: &Collector) -> String {
    let used = (collector.unsplit_bytes > 0).then(|| {
        format!(
            "{} of {} is in use, live or garbage. ",
            bytes(collector.unsplit_bytes),
            collector.heap.meaning()
        )
    });
    used.unwrap_or_default() + &allowance(collector)
}

/// The answer, where a collected heap gives it. `finding` is what the holders say.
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
    let [live, garbage, free] =
        [*live_bytes, garbage_bytes.saturating_add(holdings.unused_buffer_bytes()), *free_bytes].map(bytes);
    let only = format!("only {live} of {} is live", collector.heap.meaning());
    let change = signed(Metric::LiveBytes, holdings.live_growth());
    Some(match explanation {
        Explanation::Goroutines(group) => pile(group, by_growth) + &danger,
        Explanation::LiveData => {
            let is_its = |it: &&Loaders| matches!(holdings.leader(by_growth), Some((Leader::Holder(holder), _)) if it.held_by.as_ref() == Some(&holder.path));
            let pile = collector
                .loaders
                .iter()
                .filter(|it| it.count > 1)
                .find(is_its)
                .map(|it| format!(" {}", loaders(&Loaders { held_by: None, ..it.clone() })));
            let is_runtimes =
                matches!(holdings.leader(by_growth), Some((Leader::Holder(holder), _)) if holder.is_unnamed);
            let workers = (is_runtimes && collector.workers >= MANY_WORKERS).then(|| {
                format!("It has {} workers, each with a heap and code of its own, which last until it is terminated. ", count(collector.workers))
            });
            workers.unwrap_or_default() + &finding? + &pile.unwrap_or_default() + &danger
        }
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
        Explanation::NotLive(_) => {
            let what = if collector.soft_bytes > garbage_bytes.saturating_add(*free_bytes) {
                "softly held"
            } else {
                "garbage"
            };
            let answer = match by_growth {
                true => format!("The growth is {what}, not a leak: {only} ({change})."),
                // A leak can be young, and small beside the garbage.
                false
                    if let Some(largest) =
                        holdings.holders.iter().max_by_key(|it| it.amount.bytes).filter(|it| {
                            collector.heap != Heap::Go
                                && !it.is_unnamed
                                && it.amount.bytes > MUCH.max(live_bytes / 5)
                        }) =>
                {
                    format!(
                        "Most of it is {what}: {only}, and {} is held by {}.",
                        bytes(largest.amount.bytes),
                        describe(largest)
                    )
                }
                false => format!("Most of it is {what}, not a leak: {only}."),
            };
            let rest = match (collector.heap, collector.soft_bytes) {
                (Heap::V8, _) => format!("{garbage} waits for the collector or is free."),
                (_, soft @ MUCH..) => format!(
                    "Soft references keep {} until memory is short, {garbage} waits for the collector, and {free} is free.",
                    bytes(soft)
                ),
                _ => format!("{garbage} waits for the collector, and {free} is free."),
            };
            match collector.limit_in_the_way().filter(|_| collector.heap != Heap::Go) {
                Some(_) => format!("{} {answer} {rest}", allowance(collector)),
                None => format!("{answer} {rest} {}", allowance(collector)),
            }
        }
    })
}

pub(crate) fn steps(collector: &Collector, explanation: Explanation) -> Vec<String> {
    let room = collector.limit_in_the_way().map(|limit| limit.saturating_sub(collector.other_bytes) / 10 * 9);
    let room = room.filter(|room| *room > collector.live_bytes);
    let limit = room.filter(|room| collector.gomemlimit.is_none_or(|limit| limit > *room)).map(|room| {
        let setting = match collector.heap {
            Heap::Go => format!("GOMEMLIMIT={}MiB", room >> 20),
            // The young generation has three halves of that size.
            Heap::V8 => format!(
                "--max-old-space-size={} --max-semi-space-size={}",
                (room / 16 * 13) >> 20,
                (room >> 24).clamp(1, 64)
            ),
            _ => format!("-Xmx{}m", room >> 20),
        };
        format!("Have the collector run before the cgroup's limit is reached: start it with {setting}")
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
        Explanation::NotLive(_) if collector.heap == Heap::V8 => {
            "For a smaller heap, at the cost of more collections, lower --max-old-space-size and --max-semi-space-size."
        }
        Explanation::NotLive(_) if collector.heap != Heap::Go => {
            "For a smaller heap, at the cost of more collections, lower -Xmx."
        }
        Explanation::NotLive(_) => {
            "For a smaller heap, at the cost of more collections, lower GOGC or set GOMEMLIMIT."
        }
    };
    limit.into_iter().chain([own.into()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heap_that_may_outgrow_its_cgroup_says_so_first_and_gets_a_size_that_fits() {
        for (heap, setting) in
            [(Heap::Java, "-Xmx405m"), (Heap::V8, "--max-old-space-size=329 --max-semi-space-size=25")]
        {
            let collector = |limit: u64| Collector {
                heap,
                live_bytes: 20 << 20,
                garbage_bytes: 200 << 20,
                other_bytes: 50 << 20,
                goal_bytes: Some(1 << 30),
                cgroup_limit: Some(limit << 20),
                ..Collector::default()
            };
            let garbage = Explanation::NotLive(Kind::Garbage);
            let first_sentence = |limit| {
                let holdings = Holdings { collector: Some(collector(limit)), ..Holdings::default() };
                explanation(&holdings, garbage, true, None).unwrap().split(". ").next().unwrap().to_owned()
            };
            assert!(first_sentence(500).ends_with("can pass its cgroup's limit of 500.0 MiB and be killed"));
            assert!(first_sentence(1050).contains("with the 50.0 MiB beside that"));
            assert!(first_sentence(2000).starts_with("The growth is garbage"));
            assert!(
                steps(&collector(500), garbage)[0].ends_with(setting),
                "{:?}",
                steps(&collector(500), garbage)
            );
        }
    }
}
