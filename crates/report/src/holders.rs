//! The sentences and the table on what holds a heap's memory.

use std::sync::Arc;
use std::time::Duration;

use heaptrace_profile::holders::{Amount, Coverage, Holder, Holdings, Leader, Runtime};
use heaptrace_profile::units::{bytes, count, counted, duration};
use heaptrace_profile::unread_runtimes::UnreadRuntime;
use heaptrace_profile::{Frame, Heap, Metric, Process, Profile, Site, Totals};

use crate::describe::{describe, type_name};
use crate::listing::{Entry, Listing};
use crate::words::{processes, signed};
use crate::{collector, goroutines};

/// What was not read puts an answer in doubt from this part of its figure on.
const DOUBT: u64 = 20;
/// Less than this is no reason for doubt. Every process has some blocks that only its allocator knows of.
const NEGLIGIBLE: u64 = 256 << 10;

fn largest_type(amount: &Amount) -> String {
    amount.types.first().map(|it| format!(" (mostly {})", type_name(&it.name, it.count))).unwrap_or_default()
}

/// It goes after "is".
fn fate(holdings: &Holdings, leader: Leader) -> String {
    match leader {
        Leader::Holder(holder) => format!("held by {}", describe(holder)),
        Leader::Garbage if holdings.collector.as_ref().is_some_and(|it| it.heap == Heap::V8) => {
            "garbage or free".into()
        }
        Leader::Garbage if holdings.collector.is_some() => "garbage that waits for the collector".into(),
        Leader::Garbage => {
            format!("garbage{}: cycles that wait for the collector", largest_type(&holdings.garbage))
        }
        Leader::Unreached if holdings.reading.ran || holdings.reading.swapped_bytes > 0 => format!(
            "not reached from any variable{}: it is leaked, or the way to it could not be read",
            largest_type(&holdings.unreached)
        ),
        Leader::Unreached => format!("leaked{}: nothing points to it", largest_type(&holdings.unreached)),
    }
}

/// What holds most, or what grew most, with all that could change that answer. `None` if there is no such thing.
pub fn finding(holdings: &Holdings, by_growth: bool) -> Option<String> {
    if let Some(outrun) = outrun(holdings, by_growth) {
        return Some(outrun);
    }
    let (leader, amount) = holdings.leader(by_growth)?;
    let (figure, more) = (amount.figure(by_growth), if by_growth { " more" } else { "" });
    let what = match leader {
        // What the path mostly has need not be what has grown.
        Leader::Holder(holder @ Holder { is_several: true, .. })
            if let Some(grown) = amount.growth_type.as_ref().filter(|_| by_growth)
                && amount.types.first().is_some_and(|it| it.name != *grown) =>
        {
            let keys = if holder.runtime == Runtime::Python { "; --show-contents shows its key" } else { "" };
            format!("held by one of {}, mostly as {}{keys}", holder.path, type_name(grown, 2))
        }
        _ => fate(holdings, leader),
    };
    let matters = |size: u64| size >= NEGLIGIBLE.max(figure / DOUBT);
    let mut sentences = vec![format!("{}{more} is {what}.", bytes(figure))];
    let others = holdings.holders.iter().map(|it| (Leader::Holder(it), &it.amount));
    let others =
        others.chain([(Leader::Garbage, &holdings.garbage), (Leader::Unreached, &holdings.unreached)]);
    let is_notable = |(other, amount): &(Leader, &Amount)| match other {
        _ if *other == leader => false,
        Leader::Garbage if by_growth && holdings.collector.is_some() => false,
        Leader::Unreached if holdings.reading.ran => matters(amount.figure(by_growth)),
        _ => amount.figure(by_growth) >= NEGLIGIBLE.max(figure / 2),
    };
    let (unreached, notable): (Vec<_>, Vec<_>) =
        others.filter(is_notable).partition(|(it, _)| *it == Leader::Unreached);
    for (other, amount) in
        notable.into_iter().max_by_key(|(_, it)| it.figure(by_growth)).into_iter().chain(unreached)
    {
        sentences.push(format!("Another {} is {}.", bytes(amount.figure(by_growth)), fate(holdings, other)));
    }
    let Coverage { swapped_bytes, unread_bytes, changed_count, ref skipped, .. } = holdings.reading;
    let mut missing =
        Vec::from_iter(matters(swapped_bytes).then(|| format!("{} is in swap", bytes(swapped_bytes))));
    missing.extend(matters(unread_bytes).then(|| format!("{} could not be read", bytes(unread_bytes))));
    let has_changed = changed_count >= (amount.count / DOUBT).max(1000);
    missing.extend(
        has_changed.then(|| format!("{} changed as they were read", counted(changed_count, "object"))),
    );
    let large = skipped.iter().filter(|it| matters(it.anonymous_bytes)).count() as u64;
    missing.extend((large > 0).then(|| format!("{} could not be read", processes(large))));
    if let Some(base) = holdings.reading.base.as_ref().filter(|_| by_growth) {
        let skipped = base.skipped.iter().map(|it| it.anonymous_bytes);
        let unseen = skipped.chain([base.swapped_bytes, base.unread_bytes]).fold(0, u64::saturating_add);
        missing.extend(matters(unseen).then(|| format!("{} was not read the first time", bytes(unseen))));
        let all = holdings.reading.heap_bytes.saturating_sub(base.heap_bytes);
        let net = if holdings.collector.is_some() { holdings.live_growth().max(0) as u64 } else { all };
        let now = holdings.reading.processes;
        sentences.extend((net < figure / 2 && base.processes == now).then(|| {
            format!(
                "All the objects together grew by only {}, so it may have moved from another holder.",
                bytes(net)
            )
        }));
        missing.extend(
            (base.processes != now)
                .then(|| format!("the first reading was of {}, not {now}", processes(base.processes))),
        );
    }
    sentences.extend(
        (!missing.is_empty()).then(|| format!("But {}, which could change this.", missing.join(", and "))),
    );
    Some(sentences.join(" "))
}

/// The answer, if a collector has outrun a reading that counts.
pub(crate) fn outrun(holdings: &Holdings, by_growth: bool) -> Option<String> {
    let (reading, cause) = (&holdings.reading, "The collector moved objects faster than they could be read");
    let largest = holdings.holders.iter().max_by_key(|it| it.amount.bytes);
    let largest = |verb: &str| {
        largest
            .map(|it| format!(" {} {verb} held by {}.", bytes(it.amount.bytes), describe(it)))
            .unwrap_or_default()
    };
    match reading.base.as_ref().is_some_and(|it| by_growth && it.is_outrun) {
        _ if reading.is_outrun => {
            let unreached = holdings.collector.as_ref().map_or(0, |it| it.unsplit_bytes);
            let unreached =
                (unreached >= NEGLIGIBLE).then(|| format!(", and {} was not reached", bytes(unreached)));
            Some(format!(
                "{cause}, so no figure is sure{}.{}",
                unreached.unwrap_or_default(),
                largest("seems to be")
            ))
        }
        true => Some(format!("{cause} the first time, so the growth is not known.{}", largest("is now"))),
        false => None,
    }
}

/// The same, since the base.
pub fn since_base(reading: &Coverage, finding: Option<String>) -> String {
    let base = reading.base.clone().unwrap_or_default();
    let age = duration(Duration::from_millis(reading.unix_ms.saturating_sub(base.unix_ms)));
    let before = Some(base.resident_bytes).filter(|before| *before > 0 && reading.resident_bytes > 0);
    let resident = before.map(|it| match reading.processes {
        now if now != base.processes => {
            format!(", but the base is of {}, not {now}", processes(base.processes))
        }
        _ => format!(", and resident memory went from {} to {}", bytes(it), bytes(reading.resident_bytes)),
    });
    let finding = finding.unwrap_or(format!("no holder has grown much{}.", resident.unwrap_or_default()));
    format!("Since the base of {age} ago, {finding}")
}

/// Growth since a base is an answer from this size on.
pub fn is_growth(holdings: &Holdings) -> bool {
    let resident = holdings
        .reading
        .resident_bytes
        .saturating_sub(holdings.reading.base.as_ref().map_or(0, |it| it.resident_bytes));
    holdings.leader(true).is_some_and(|(_, it)| it.figure(true) >= (16 << 10).max(resident / 10))
}

/// Says that the program is written for this runtime.
pub(crate) fn runs(runtime: &UnreadRuntime) -> String {
    format!("It runs {}, whose variables and lines heaptrace cannot name yet.", runtime.name)
}

/// The one that the program is written for, unless a variable of native code has most, or has gained most.
pub(crate) fn unread_runtime(
    holdings: &Holdings,
    by_growth: bool,
    whole: u64,
) -> Option<&'static UnreadRuntime> {
    let is_native = matches!(holdings.leader(by_growth), Some((Leader::Holder(it), amount)) if !it.is_unnamed && amount.figure(by_growth) > whole / 3);
    UnreadRuntime::named(holdings.reading.unread_runtime.as_ref().filter(|_| !is_native)?)
}

/// If most of the objects could not be read: why, and what is known of their heap.
pub(crate) fn unknown(holdings: &Holdings) -> Option<String> {
    let reading = &holdings.reading;
    let first = reading.skipped.first().filter(|it| {
        reading.processes == 0 || (holdings.collector.is_some() && it.anonymous_bytes > reading.heap_bytes)
    })?;
    let split = holdings
        .collector
        .as_ref()
        .filter(|it| it.live_bytes == 0)
        .map(|it| format!(" {}", collector::unsplit(it)));
    Some(format!("Its holders are not known: {}.{}", first.reason, split.unwrap_or_default()))
}

/// The first two lines of `objects`. `pid` is the first process.
pub fn opening(holdings: &Holdings, pid: Option<u32>) -> [String; 2] {
    /// Below this, the interpreter and the libraries can be most of it.
    const MUCH_ELSEWHERE: u64 = 16 << 20;
    let reading = &holdings.reading;
    let all = reading.processes + reading.skipped.len() as u64;
    let subject = match (&*reading.name, pid) {
        (name, _) if all > 1 => format!("{name} ({})", processes(all)),
        (name, Some(pid)) => format!("{name} (pid {pid})"),
        (name, None) => name.into(),
    };
    let mut headline = match reading.resident_bytes {
        0 => format!("{subject}: {} in objects.", bytes(reading.heap_bytes)),
        resident => format!("{subject}: {} resident.", bytes(resident)),
    };
    if reading.descendants_bytes > reading.anonymous_bytes / 2 {
        headline += &format!(
            " Its descendants have {} more; --tree reads them too.",
            bytes(reading.descendants_bytes)
        );
    }
    let free = holdings.collector.as_ref().map_or(0, |it| it.free_bytes);
    let elsewhere = reading.anonymous_bytes.saturating_sub(reading.heap_bytes).saturating_sub(free);
    let largest = finding(holdings, false);
    let found = holdings
        .explain_size()
        .and_then(|it| collector::explanation(holdings, it, false, largest.clone()))
        .or(largest);
    let answer = match &reading.skipped[..] {
        _ if let Some(unknown) = unknown(holdings) => unknown,
        _ if let Some(runtime) =
            unread_runtime(holdings, false, reading.anonymous_bytes.max(reading.heap_bytes)) =>
        {
            format!("{} To look inside its heap, use {}.", runs(runtime), runtime.tool)
        }
        _ if let Some(outrun) = outrun(holdings, true) => outrun,
        _ if reading.base.is_some() => since_base(
            reading,
            match holdings.explain_growth(0, u64::MAX) {
                Some(pile) => collector::explanation(holdings, pile, true, None),
                None => finding(holdings, true).filter(|_| is_growth(holdings)),
            },
        ),
        [] if elsewhere > (2 * (reading.heap_bytes + free)).max(MUCH_ELSEWHERE)
            && !reading.leaves_out_malloc =>
        {
            format!(
                "Most of it, {}, is in no object: it is free memory, or a heap that heaptrace cannot list; `heaptrace why` tells which.{}",
                bytes(elsewhere),
                found.map(|it| format!(" Of the rest, {it}")).unwrap_or_default()
            )
        }
        _ => found.unwrap_or("Its heap is empty.".into()),
    };
    [headline, answer]
}

/// The text of [`listings`], each with its title.
pub fn tables(holdings: &Holdings, most: usize) -> Vec<Vec<String>> {
    listings(holdings, most).into_iter().map(|it| [vec![it.title.clone()], it.lines()].concat()).collect()
}

/// The first `most` holders, and what a collected heap adds.
pub(crate) fn listings(holdings: &Holdings, most: usize) -> Vec<Listing> {
    let holders = Listing {
        title: "Holders".into(),
        about: "The variables that keep heap memory alive. Each object counts for one of them.",
        entries: entries(holdings, most),
        ..Listing::default()
    };
    let all = [holders, goroutines::listing(&holdings.goroutines, most)].into_iter();
    all.chain(holdings.collector.as_ref().map(collector::listing)).filter(|it| !it.is_empty()).collect()
}

/// The first `most` holders, and what has none.
fn entries(holdings: &Holdings, most: usize) -> Vec<Entry> {
    const TYPES: usize = 3;
    let row = |amount: &Amount, what: String| {
        let share = |it: &heaptrace_profile::holders::TypeShare| {
            format!("{} in {} {}", bytes(it.bytes), count(it.count), type_name(&it.name, it.count))
        };
        let mut types = Vec::from_iter(
            amount.types.iter().filter(|it| it.bytes >= amount.bytes / DOUBT).take(TYPES).map(share),
        );
        types.extend(
            (amount.untouched_bytes > amount.bytes / 4)
                .then(|| format!("{} more was never touched", bytes(amount.untouched_bytes))),
        );
        Entry {
            figure: bytes(amount.bytes),
            change: amount.growth_bytes.map(|it| signed(Metric::LiveBytes, it)),
            what,
            detail: (!types.is_empty()).then(|| types.join("; ")),
        }
    };
    let shown = &holdings.holders[..most.min(holdings.holders.len())];
    let mut lines = Vec::from_iter(shown.iter().map(|holder| row(&holder.amount, describe(holder))));
    let mut rest = holdings
        .reading
        .heap_bytes
        .saturating_sub(shown.iter().map(|it| it.amount.bytes).fold(0, u64::saturating_add));
    let least =
        shown.last().map_or(0, |last| last.amount.bytes).min(holdings.reading.heap_bytes / 100).max(1);
    for (amount, what) in [
        (&holdings.garbage, "garbage that waits for the collector"),
        (&holdings.softly_held, "softly held"),
        (&holdings.unreached, "not reached from any variable"),
    ] {
        if amount.bytes >= least {
            lines.push(row(amount, format!("({what})")));
            rest = rest.saturating_sub(amount.bytes);
        }
    }
    lines.extend((rest > 0 && !lines.is_empty()).then(|| Entry::new(bytes(rest), "in all the others")));
    lines
}

/// A sentence on each thing that was not read.
pub fn omissions(reading: &Coverage) -> Vec<String> {
    const MOST_NAMED: usize = 3;
    let named = reading.skipped.iter().take(MOST_NAMED);
    let mut lines = Vec::from_iter(
        named.map(|it| format!("The holders of process {} are not known: {}.", it.pid, it.reason)),
    );
    let more = reading.skipped.len().saturating_sub(MOST_NAMED) as u64;
    lines.extend((more > 0).then(|| format!("Nor are those of {} more.", count(more))));
    let missing = [
        (reading.swapped_bytes > 0).then(|| format!("{} in swap", bytes(reading.swapped_bytes))),
        (reading.unread_bytes > 0).then(|| format!("{} that could not be read", bytes(reading.unread_bytes))),
        (reading.changed_count > 0)
            .then(|| format!("{} that led to no object", counted(reading.changed_count, "reference"))),
    ];
    let missing = Vec::from_iter(missing.into_iter().flatten());
    lines.extend((!missing.is_empty()).then(|| format!("Not searched for holders: {}.", missing.join(", "))));
    lines
}

/// Its frames are the steps of the holder's path. `None` if it has nothing.
pub fn site(holder: &Holder, pid: u32, by_growth: bool) -> Option<Site> {
    let frame =
        |end: &usize| Arc::new(Frame { function: Some(holder.path[..*end].into()), ..Frame::default() });
    let (size, blocks) = (holder.amount.figure(by_growth), if by_growth { 0 } else { holder.amount.count });
    let totals =
        Totals { alloc_count: blocks, alloc_bytes: size, live_count: Some(blocks), live_bytes: Some(size) };
    let frames = holder.steps.iter().rev().map(frame).collect();
    (size > 0).then(|| Site { pid, totals, complete: true, frames, ..Site::default() })
}

/// The holders as the sites of a profile. With a base, its figures are growth.
pub fn profile(holdings: &Holdings, pid: Option<u32>) -> Profile {
    let (mut profile, by_growth) = (Profile::new(true), holdings.reading.base.is_some());
    profile.sites.extend(holdings.holders.iter().filter_map(|it| site(it, pid.unwrap_or(0), by_growth)));
    let mut add = |name: &str, amount: &Amount| {
        let holder = Holder {
            path: name.into(),
            steps: vec![name.len()],
            amount: amount.clone(),
            ..Holder::default()
        };
        profile.sites.extend(site(&holder, pid.unwrap_or(0), by_growth));
    };
    add("(garbage)", &holdings.garbage);
    add("(softly held)", &holdings.softly_held);
    add("(not reached)", &holdings.unreached);
    let listed = holdings.holders.iter().map(|it| &it.amount).chain([
        &holdings.garbage,
        &holdings.softly_held,
        &holdings.unreached,
    ]);
    let rest = holdings.reading.heap_bytes.saturating_sub(listed.map(|it| it.bytes).sum());
    add("(small holders)", &Amount { bytes: rest, ..Amount::default() });
    let totals = Totals::sum(true, profile.sites.iter().map(|site| &site.totals));
    profile.processes = vec![Process {
        pid: pid.unwrap_or(0),
        name: holdings.reading.name.clone(),
        totals,
        ..Process::default()
    }];
    profile.method.capture.started_unix_ms = holdings.reading.unix_ms;
    (profile.totals, profile.census) = (totals.into(), Some(holdings.clone().into()));
    profile
}
