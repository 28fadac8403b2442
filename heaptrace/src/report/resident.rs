//! The part of a trace's report that sets the sites beside the growth of resident memory.

use super::summary::{share, signed};
use crate::measure::Measure;
use crate::profile::{Metric, Profile, Resident, ResidentChange, python};
use crate::units::bytes;

/// Less growth than this needs no explanation.
const NOTICEABLE: u64 = 256 << 10;

type Part = fn(&Resident) -> Option<u64>;

const ALL: Part = |resident| Some(resident.bytes);
const IN_USE: Part = |resident| resident.in_use_bytes;
const HELD_FREE: Part = |resident| resident.held_free_bytes;
const IN_MALLOC: Part = |resident| resident.bytes.checked_sub(resident.outside_malloc_bytes?);
const OUTSIDE: Part = |resident| resident.outside_malloc_bytes;
const ANONYMOUS: Part = |resident| resident.bytes.checked_sub(resident.file_bytes);
const FILES: Part = |resident| Some(resident.file_bytes);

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

pub(super) fn lines(profile: &Profile, change: &ResidentChange) -> Vec<String> {
    let row = |label: &str, cells: [&str; 3]| {
        format!("{label:<26}{}", cells.map(|cell| format!("{cell:>13}")).concat())
    };
    let title = if profile.processes.len() > 1 {
        format!("Resident memory [{}]", change.pid)
    } else {
        "Resident memory".into()
    };
    let rough = if change.start.approximate || change.end.approximate { "~" } else { "" };
    let mut lines = vec![row(&title, ["start", "end", "change"])];
    for (label, part) in [("Total", ALL)].iter().chain(parts(change)) {
        let (start, end) = (part(&change.start).unwrap_or(0), part(&change.end).unwrap_or(0));
        let shown = [bytes(start), bytes(end)].map(|size| format!("{rough}{size}"));
        let moved = signed(Metric::LiveBytes, (end as i64).wrapping_sub(start as i64));
        lines.push(row(&format!("  {label}"), [&shown[0], &shown[1], &moved]));
    }
    lines.extend(explanation(profile, change));
    lines
}

fn growth(change: &ResidentChange, part: Part) -> u64 {
    part(&change.end).zip(part(&change.start)).map_or(0, |(end, start)| end.saturating_sub(start))
}

/// For the answer of a report that has nothing to show: the greatest growth, if any is noticeable.
pub(super) fn any_growth(profile: &Profile) -> Option<String> {
    let change = profile.resident.iter().max_by_key(|change| growth(change, ALL))?;
    (growth(change, ALL) >= NOTICEABLE).then(|| describe(profile, change))
}

/// For the answer of a report that has sites: growth that is far beyond all of them.
pub(super) fn unexplained_growth(profile: &Profile) -> Option<String> {
    const LEAST: u64 = 4 << 20;
    const TIMES: u64 = 4;
    let capture = &profile.capture;
    let was_off = capture.last_on_ms.is_some();
    let is_filtered = capture.min_size.or(capture.max_size).is_some() || capture.min_age_ms > 0 || was_off;
    let traced = profile.totals.live_bytes.unwrap_or(profile.totals.alloc_bytes);
    let change = profile.resident.iter().max_by_key(|change| growth(change, ANONYMOUS))?;
    let grown = growth(change, ANONYMOUS).min(growth(change, ALL));
    (!is_filtered && grown >= LEAST.max(traced.saturating_mul(TIMES))).then(|| describe(profile, change))
}

/// It goes after "resident memory".
fn describe(profile: &Profile, change: &ResidentChange) -> String {
    let (pid, grown) = (change.pid, growth(change, ALL));
    let is_mostly = |part| growth(change, part) > grown / 2;
    let cause = if is_mostly(FILES) {
        ", mostly in mapped files or shared memory.".into()
    } else if is_mostly(HELD_FREE) {
        format!(", mostly in freed memory that malloc holds; see heaptrace arenas -p {pid}.")
    } else if is_mostly(IN_MALLOC) {
        format!(", mostly inside malloc's heap; see heaptrace objects -p {pid}.")
    } else if profile.capture.measure() == Measure::AddressSpace {
        "; pages of older mappings become resident with no call.".into()
    } else if is_mostly(OUTSIDE) {
        ", mostly outside glibc's malloc; --growth shows who maps memory.".into()
    } else {
        "; --growth shows who maps memory.".into()
    };
    let whose = if profile.processes.len() > 1 { format!("of process {pid} ") } else { String::new() };
    format!("{whose}grew by {}{cause}", bytes(grown))
}

fn explanation(profile: &Profile, change: &ResidentChange) -> Vec<String> {
    let growth = |part| growth(change, part);
    let grown = growth(ALL);
    if grown < NOTICEABLE {
        return Vec::new();
    }
    let Some(listed) = change.listed_live_bytes else {
        return vec!["Add --track-free to see how much of the growth the sites explain.".into()];
    };
    let own = profile.processes.iter().find(|process| process.pid == change.pid);
    let sees_outside = own.is_some_and(|process| process.allocators.iter().any(|name| name == python::POOLS));
    // Blocks that are not resident, or that replaced older ones, explain nothing.
    let ceiling = match parts(change)[0] {
        _ if profile.capture.measure() == Measure::AddressSpace => grown,
        (_, first_part) if sees_outside => (growth(first_part) + growth(OUTSIDE)).min(grown),
        (_, first_part) => growth(first_part).min(grown),
    };
    let explained = listed.min(ceiling);
    let most = if listed > ceiling + ceiling / 10 { "at most " } else { "" };
    let mut lines = vec![format!(
        "The listed sites hold {} and explain {most}{} of the growth of {}.",
        bytes(listed),
        share(explained, grown),
        bytes(grown)
    )];
    let pid = change.pid;
    let is_large = |part: u64| part >= (grown / 10).max(NOTICEABLE);
    if profile.capture.measure() == Measure::AddressSpace {
        if is_large(grown - explained) {
            lines.push(format!(
                "Pages of older mappings become resident with no call; see heaptrace arenas -p {pid}."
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
    if is_large(growth(OUTSIDE)) && !is_explained {
        lines.push(format!(
            "{} grew outside glibc's malloc; --growth shows who maps memory.",
            bytes(growth(OUTSIDE))
        ));
    }
    lines
}
