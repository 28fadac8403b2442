//! The part of a trace's report that sets the sites beside the growth of resident memory.

use super::summary::{share, signed};
use crate::profile::{Metric, Profile, Resident, ResidentChange};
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

fn explanation(profile: &Profile, change: &ResidentChange) -> Vec<String> {
    let growth = |part: Part| {
        part(&change.end).zip(part(&change.start)).map_or(0, |(end, start)| end.saturating_sub(start))
    };
    let grown = growth(ALL);
    if grown < NOTICEABLE {
        return Vec::new();
    }
    let Some(listed) = change.listed_live_bytes else {
        return vec!["Add --track-free to see how much of the growth the sites explain.".into()];
    };
    // Blocks that are not resident, or that replaced older ones, explain nothing.
    let ceiling = match parts(change)[0] {
        _ if profile.capture.growth => grown,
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
    if profile.capture.growth {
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
    if is_large(growth(OUTSIDE)) {
        lines.push(format!(
            "{} grew outside glibc's malloc; --growth shows who maps memory.",
            bytes(growth(OUTSIDE))
        ));
    }
    lines
}
