//! The part of a trace's report that sets the sites beside the growth of resident memory.

use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Heap, Kind, Profile, Resident, ResidentChange, python};

use super::summary::share;
use super::table::MemoryTable;
use super::verdict;

/// Less growth than this needs no explanation.
const NOTICEABLE: u64 = 256 << 10;

/// About what the loader and the zeroed data of a program take.
const STARTUP: u64 = 512 << 10;

/// With more processes than this, only their sum gets a table.
const FEW: usize = 2;
const MOST_TABLES: usize = 10;

type Part = fn(&Resident) -> Option<u64>;

const ALL: Part = |resident| Some(resident.bytes);
const IN_USE: Part = |resident| resident.in_use_bytes;
const HELD_FREE: Part = |resident| resident.held_free_bytes;
const IN_MALLOC: Part = |resident| resident.bytes.checked_sub(resident.outside_malloc_bytes?);
const OUTSIDE: Part = |resident| resident.outside_malloc_bytes;
const ANONYMOUS: Part = |resident| resident.bytes.checked_sub(resident.file_bytes);
const FILES: Part = |resident| Some(resident.file_bytes);

/// The kinds that the table has no row for.
const SPECIAL: [Kind; 4] = [Kind::Shared, Kind::CopyOnWrite, Kind::Reclaimable, Kind::Stacks];

/// The memory by kind, if it is that of one process.
fn alone(profile: &Profile) -> Option<&heaptrace_profile::MemoryChange> {
    profile.memory.as_ref().filter(|_| profile.resident.len() == 1)
}

/// It goes after "resident memory": growth of at least `least` that is mostly of a kind which no allocator call makes.
fn special_growth(profile: &Profile, least: u64) -> Option<String> {
    let memory = profile.memory.as_ref().filter(|memory| memory.growth() >= least)?;
    let kind = SPECIAL.into_iter().find(|kind| memory.growth_of(*kind) > memory.growth() / 2)?;
    let step = if kind == Kind::Reclaimable || profile.first_touch {
        ""
    } else {
        "; --resident shows who touches it"
    };
    Some(format!("grew by {}, and most of that is {}{step}.", bytes(memory.growth()), kind.meaning()))
}

/// A launched program's own code, data and stack are no growth.
fn is_launched(change: &ResidentChange) -> bool {
    change.start.bytes == 0
}

/// The finest split that is known at both ends.
fn parts(change: &ResidentChange) -> &'static [(&'static str, Part)] {
    let known = |part: Part| part(&change.start).and(part(&change.end)).is_some();
    if known(IN_USE) {
        &[("In use", IN_USE), ("Held free by malloc", HELD_FREE), ("Outside malloc", OUTSIDE)]
    } else if known(OUTSIDE) {
        &[("In malloc, used or free", IN_MALLOC), ("Outside malloc", OUTSIDE)]
    } else {
        &[("Anonymous", ANONYMOUS), ("Files", FILES)]
    }
}

/// A table by kind for `why` or several processes, and one for each of a few.
pub(super) fn tables(profile: &Profile) -> Vec<MemoryTable> {
    let is_why = profile.verdict.is_some();
    let together = profile.memory.iter().filter(|memory| is_why || memory.processes > 1);
    let has_own = !is_why && (profile.resident.len() <= FEW || profile.memory.is_none());
    let own = profile.resident.iter().filter(|_| has_own).take(MOST_TABLES);
    together.map(verdict::table).chain(own.map(|change| table(profile, change))).collect()
}

fn table(profile: &Profile, change: &ResidentChange) -> MemoryTable {
    let title = if profile.processes.len() > 1 {
        format!("Resident memory [{}]", change.pid)
    } else {
        "Resident memory".into()
    };
    let rough = if change.start.approximate || change.end.approximate { "~" } else { "" };
    let figures = |part: Part| [&change.start, &change.end].map(|resident| part(resident).unwrap_or(0));
    let mut rows: Vec<_> = [("Total", ALL)]
        .iter()
        .chain(parts(change))
        .map(|(label, part)| (*label, false, figures(*part)))
        .collect();
    // They are part of the last row, unless that is of files.
    let after = rows.len()
        - usize::from(change.start.outside_malloc_bytes.and(change.end.outside_malloc_bytes).is_none());
    rows.splice(after..after, profile.heaps(change.pid).map(|(heap, figures)| (heap.label(), true, figures)));
    let mut table = MemoryTable::new(title, 26);
    rows.into_iter().for_each(|(label, nested, figures)| table.add(label, nested, rough, figures));
    for (kind, [start, end]) in
        alone(profile).into_iter().flat_map(|it| SPECIAL.map(|kind| (kind, it.of(kind))))
    {
        if end >= start.saturating_add(NOTICEABLE) {
            table.remarks.push(format!("{} of the growth is {}.", bytes(end - start), kind.meaning()));
        }
    }
    table.remarks.extend(explanation(profile, change));
    table
}

fn growth(change: &ResidentChange, part: Part) -> u64 {
    part(&change.end).zip(part(&change.start)).map_or(0, |(end, start)| end.saturating_sub(start))
}

/// All of the growth, but for a launched program's files.
fn grown(profile: &Profile, change: &ResidentChange) -> u64 {
    let files = alone(profile).map_or(growth(change, FILES), |memory| memory.growth_of(Kind::Files));
    growth(change, ALL).saturating_sub(if is_launched(change) { files } else { 0 })
}

fn malloc(profile: &Profile, pid: u32) -> &'static str {
    let own = profile.processes.iter().find(|process| process.pid == pid);
    if own.is_some_and(|it| it.allocators.iter().any(|name| name == "jemalloc")) {
        "jemalloc"
    } else {
        "glibc's malloc"
    }
}

/// The runtimes' heaps whose growth the sites cannot explain, by how much they grew.
fn grown_heaps(profile: &Profile, pid: u32) -> Vec<(Heap, u64)> {
    let unseen = profile.heaps(pid).filter(|(heap, _)| *heap != Heap::Python || !sees_pools(profile, pid));
    let mut grown: Vec<_> = unseen.map(|(heap, [start, end])| (heap, end.saturating_sub(start))).collect();
    grown.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    grown
}

fn sees_pools(profile: &Profile, pid: u32) -> bool {
    let own = profile.processes.iter().find(|process| process.pid == pid);
    own.is_some_and(|process| process.allocators.iter().any(|name| name == python::POOLS))
}

/// For the answer of a report that has nothing to show: the greatest growth, if any is noticeable.
pub(super) fn any_growth(profile: &Profile) -> Option<String> {
    let change = profile.resident.iter().max_by_key(|change| growth(change, ALL))?;
    special_growth(profile, NOTICEABLE)
        .or_else(|| (grown(profile, change) >= NOTICEABLE).then(|| describe(profile, change)))
}

/// For the answer of a report that has nothing to show and no growth: a heap that can fill up unseen.
pub(super) fn unseen_heap(profile: &Profile) -> Option<String> {
    let pid = profile.resident.first()?.pid;
    let (heap, _) = profile.heaps(pid).find(|(heap, _)| *heap == Heap::Java)?;
    Some(format!(
        ". A leak within the resident part of {} would not show; see {}.",
        heap.name(),
        heap.tool(pid)
    ))
}

/// For the answer of a report that has sites: growth that is far beyond all of them.
pub(super) fn unexplained_growth(profile: &Profile) -> Option<String> {
    const LEAST: u64 = 4 << 20;
    const BLOCK_OVERHEAD: u64 = 24;
    const TIMES: u64 = 2;
    let capture = &profile.capture;
    let was_off = capture.last_on_ms.is_some();
    let is_filtered = capture.min_size.or(capture.max_size).is_some() || capture.min_age_ms > 0 || was_off;
    let traced = profile
        .totals
        .checked
        .resident_bytes
        .or(profile.totals.live_bytes)
        .unwrap_or(profile.totals.alloc_bytes);
    let suppressed = profile.suppressed.as_ref().and_then(|gone| gone.totals.live_bytes);
    let traced = traced.saturating_add(suppressed.unwrap_or(0));
    // Each block takes some more than was asked for.
    let traced = traced.saturating_add(profile.totals.live_count.unwrap_or(0).saturating_mul(BLOCK_OVERHEAD));
    let change = profile.resident.iter().max_by_key(|change| growth(change, ANONYMOUS))?;
    let grown = growth(change, ANONYMOUS).min(growth(change, ALL));
    let least = (!is_filtered).then_some(LEAST.max(traced.saturating_mul(TIMES)))?;
    special_growth(profile, least).or_else(|| (grown >= least).then(|| describe(profile, change)))
}

/// To lead the answer: growth that is mostly a runtime's own, and more than any site holds.
pub(super) fn runtime_growth(profile: &Profile) -> Option<String> {
    let capture = &profile.capture;
    // Whoever asks for some sizes, or for the busiest sites, is not asking what grew.
    let is_asked =
        capture.min_size.or(capture.max_size).is_none() && profile.tracked_frees && !profile.first_touch;
    // `--growth` counts a runtime's mappings, which says nothing of what is in them.
    let traced = if capture.growth { 0 } else { profile.sites.first()?.totals.live_bytes? };
    let change = profile.resident.iter().max_by_key(|change| growth(change, ALL))?;
    let (_, grown) = main_heap(profile, change)?;
    (is_asked && grown > traced.max(1 << 20)).then(|| describe(profile, change))
}

/// The heap that grew most, if a runtime's heaps together are most of the growth.
fn main_heap(profile: &Profile, change: &ResidentChange) -> Option<(Heap, u64)> {
    let heaps = grown_heaps(profile, change.pid);
    let sum = heaps.iter().fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes));
    heaps.first().copied().filter(|_| sum > growth(change, ALL) / 2)
}

/// It goes after "resident memory".
fn describe(profile: &Profile, change: &ResidentChange) -> String {
    let (pid, grown) = (change.pid, grown(profile, change));
    let is_mostly = |part| growth(change, part) > grown / 2;
    let cause = if let Some((heap, part)) = main_heap(profile, change) {
        let much = if part > grown / 2 { "mostly".into() } else { format!("{} of it", bytes(part)) };
        format!(", {much} in {}; see {}.", heap.name(), heap.tool(pid))
    } else if is_mostly(FILES) && !is_launched(change) {
        ", mostly in mapped files or shared memory.".into()
    } else if is_mostly(HELD_FREE) {
        format!(", mostly in freed memory that malloc holds; see heaptrace arenas -p {pid}.")
    } else if is_mostly(IN_MALLOC) {
        format!(", mostly inside malloc's heap; see heaptrace objects -p {pid}.")
    } else if profile.first_touch {
        "; pages that are populated or locked in advance come with no fault.".into()
    } else if profile.measure() == Measure::AddressSpace {
        "; pages of older mappings become resident with no call, and --resident shows who touches them."
            .into()
    } else if is_mostly(OUTSIDE) {
        format!(
            ", mostly outside {}; --resident shows who touches it, and --growth who maps it.",
            malloc(profile, pid)
        )
    } else {
        "; --resident shows who touches it, and --growth who maps it.".into()
    };
    let whose = if profile.processes.len() > 1 { format!("of process {pid} ") } else { String::new() };
    format!("{whose}grew by {}{cause}", bytes(grown))
}

fn explanation(profile: &Profile, change: &ResidentChange) -> Vec<String> {
    let (grown, growth) = (grown(profile, change), |part| growth(change, part));
    if grown < NOTICEABLE {
        return Vec::new();
    }
    let pid = change.pid;
    let is_large = |part: u64| part >= (grown / 10).max(NOTICEABLE);
    let heaps = grown_heaps(profile, pid);
    let in_heaps = heaps.iter().fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes));
    let mut lines: Vec<_> = (heaps.into_iter().filter(|(_, grown)| is_large(*grown)))
        .map(|(heap, grown)| {
            format!(
                "{} grew in {}, which malloc does not serve; see {}.",
                bytes(grown),
                heap.name(),
                heap.tool(pid)
            )
        })
        .collect();
    let own = profile
        .processes
        .iter()
        .find(|process| process.pid == pid)
        .and_then(|process| process.totals.live_bytes);
    let Some(live) = own.or(change.listed_live_bytes) else {
        lines.push("Add --track-free to see how much of the growth the sites explain.".into());
        return lines;
    };
    let sees_outside = sees_pools(profile, pid);
    // Blocks that are not resident, or that replaced older ones, explain nothing.
    let ceiling = match parts(change)[0] {
        _ if profile.measure() != Measure::Blocks => grown,
        (_, first_part) if sees_outside => (growth(first_part) + growth(OUTSIDE)).min(grown),
        (_, first_part) => growth(first_part).min(grown),
    };
    let resident =
        profile.totals.checked.resident_bytes.filter(|_| profile.processes.len() == 1).unwrap_or(live);
    let explained = resident.min(ceiling);
    let most = if resident > ceiling + ceiling / 10 { "at most " } else { "" };
    let which = if change.listed_live_bytes == Some(live) {
        "The listed sites"
    } else {
        "All the sites, listed or not,"
    };
    lines.insert(
        0,
        format!(
            "{which} hold {} and explain {most}{} of the growth of {}.",
            bytes(live),
            share(explained, grown),
            bytes(grown)
        ),
    );
    if profile.first_touch {
        return lines;
    }
    if profile.measure() == Measure::AddressSpace {
        if is_large((grown - explained).saturating_sub(in_heaps)) {
            lines.push(format!(
                "Pages of older mappings become resident with no call; see heaptrace -p {pid} --resident."
            ));
        }
        return lines;
    }
    if is_large(growth(HELD_FREE)) {
        lines.push(format!(
            "{} was freed and is held by malloc: not a leak; see heaptrace arenas -p {pid}.",
            bytes(growth(HELD_FREE))
        ));
    }
    // Sampled figures may fall short by this much.
    let is_explained = sees_outside && explained >= ceiling / 4 * 3;
    let elsewhere = match alone(profile).filter(|memory| !memory.unsplit) {
        Some(memory) => {
            memory.growth_of(Kind::Mapped).saturating_sub(if is_launched(change) { STARTUP } else { 0 })
        }
        None => growth(OUTSIDE).saturating_sub(in_heaps + growth(FILES)),
    };
    if is_large(elsewhere) && !is_explained {
        lines.push(format!(
            "{} grew outside {}; --resident shows who touches it, and --growth who maps it.",
            bytes(elsewhere),
            malloc(profile, pid)
        ));
    }
    lines
}
