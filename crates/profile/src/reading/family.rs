//! How the memory of a family of processes has changed. A page that they share counts once.
//!
//! At the start each process counts with its share of each page. From there, what a process gains is its own. A page
//! that is copied on write changes no process's resident size, so that growth shows only as pages that stop being shared.

use std::collections::BTreeMap;

use super::{Backing, Known, Reading, Readings};
use crate::{Kind, Kinds, MemoryChange};

pub fn between(start: &Readings, end: &Readings) -> MemoryChange {
    let is_alone = start.keys().chain(end.keys()).all(|pid| Some(pid) == start.keys().next());
    let weighed = |reading: &Reading| {
        let weigh = |(kind, bytes)| (kind, bytes * if is_alone { 1.0 } else { weight(reading, kind) });
        Sums(anonymous_kinds(reading).0.into_iter().map(weigh).collect())
    };
    let (mut before, mut gained) = (Sums::default(), Sums::default());
    let (mut unsplit, mut by_shares, mut by_faults) = (false, 0.0, 0.0);
    for (pid, old) in start {
        let Some(new) = end.get(pid) else {
            // Its share of what it shared passes to the others.
            let (kinds, Anonymous { own, share, .. }) = (weighed(old), Anonymous::of(old));
            gained.add(&kinds, if share > 0.0 { -own / share } else { -1.0 });
            before.add(&kinds, 1.0);
            by_shares -= share - own;
            continue;
        };
        let (old, new) = (old.like(new), new.like(old));
        unsplit |= new.known < Known::FreeMemory;
        before.add(&weighed(&old), 1.0);
        gained.add(&anonymous_kinds(&new), 1.0);
        gained.add(&anonymous_kinds(&old), -1.0);
        let (was, is) = (Anonymous::of(&old), Anonymous::of(&new));
        let grown = is.bytes - was.bytes;
        by_shares += is.share - was.share - grown;
        let faulted = new.faulted_bytes.saturating_sub(old.faulted_bytes) as f64;
        by_faults += (is.own - was.own - grown).min(faulted - grown.max(0.0)).max(0.0);
    }
    for (_, new) in end.iter().filter(|(pid, _)| !start.contains_key(pid)) {
        unsplit |= new.known < Known::FreeMemory;
        let Some(parent) = new.forked_from.and_then(|parent| start.get(&parent).or(end.get(&parent))) else {
            gained.add(&weighed(new), 1.0);
            continue;
        };
        let mut added = anonymous_kinds(&new.like(parent));
        added.add(&anonymous_kinds(&parent.like(new)), -1.0);
        added.0.retain(|_, bytes| *bytes > 0.0);
        let (sum, Anonymous { own, share, .. }) = (added.0.values().sum::<f64>(), Anonymous::of(new));
        let most = if new.known > Known::Counters { sum.min(own) } else { sum };
        gained.add(&added, most / sum.max(1.0));
        by_shares += share.max(own) - most;
    }
    // Shares also change when a process outside the family lets go of a page.
    let mut parents = start.values().chain(end.values()).filter_map(|it| it.forked_from);
    let has_parent = parents.any(|parent| start.contains_key(&parent));
    *gained.0.entry(Kind::CopyOnWrite).or_default() +=
        if has_parent { by_shares.max(0.0) } else { by_faults };
    gained.add(&before, 1.0);
    let mut change = MemoryChange {
        processes: end.len() as u64,
        start: before.with_files(start, end),
        end: gained.with_files(end, start),
        unsplit,
        swapped_bytes: end.values().map(|reading| reading.counters.swapped).sum(),
        new_shared_bytes: None,
    };
    add_unmapped_growth(&mut change, start, end);
    change
}

/// Shared memory also grows through `write`, and by processes that have gone again.
fn add_unmapped_growth(change: &mut MemoryChange, start: &Readings, end: &Readings) {
    let [before, after] =
        [start, end].map(|it| BTreeMap::from_iter(it.values().flat_map(|it| it.segments.clone())));
    let grown = |(id, bytes): (&(u64, u64), &u64)| bytes.saturating_sub(*before.get(id).unwrap_or(&0));
    change.new_shared_bytes = (!after.is_empty()).then(|| after.iter().map(grown).sum());
    // One that is new to them may be old on the host.
    let of_old: u64 = after.iter().filter(|(id, _)| before.contains_key(id)).map(grown).sum();
    if of_old > change.growth_of(Kind::Shared) {
        change.end.insert(Kind::Shared, change.of(Kind::Shared)[0] + of_old);
    }
}

#[derive(Default)]
struct Sums(BTreeMap<Kind, f64>);

impl Sums {
    fn add(&mut self, other: &Self, factor: f64) {
        other.0.iter().for_each(|(kind, bytes)| *self.0.entry(*kind).or_default() += bytes * factor);
    }

    /// Adds the pages of files and of shared memory that any of the `readings` has: no fewer than one has, nor than
    /// all their shares. A sum below zero is left out.
    fn with_files(self, readings: &Readings, others: &Readings) -> Kinds {
        let mut kinds: Kinds = self.0.into_iter().map(|(kind, bytes)| (kind, bytes.round() as u64)).collect();
        for kind in [Kind::Files, Kind::Shared] {
            let (mut most, mut shares) = (0, 0);
            for (pid, reading) in readings {
                let reading = reading.like(others.get(pid).unwrap_or(reading));
                let whole = reading.bytes_of(kind);
                most = whole.max(most);
                if reading.known > Known::Counters {
                    let [bytes, share] =
                        reading.split.sum(|it| it.kind == kind && it.backing == Backing::File);
                    shares += whole.saturating_sub(bytes.saturating_sub(share));
                }
            }
            kinds.insert(kind, most.max(shares));
        }
        kinds.retain(|_, bytes| *bytes > 0);
        kinds
    }
}

fn anonymous_kinds(reading: &Reading) -> Sums {
    let kinds = reading.kinds().into_iter().filter(|(kind, _)| !matches!(kind, Kind::Files | Kind::Shared));
    Sums(kinds.map(|(kind, bytes)| (kind, bytes as f64)).collect())
}

/// All of a process's anonymous pages, its share of them, and those that no other has.
struct Anonymous {
    bytes: f64,
    share: f64,
    own: f64,
}

impl Anonymous {
    fn of(reading: &Reading) -> Self {
        let [bytes, share] = reading.split.sum(|area| area.backing != Backing::File).map(|it| it as f64);
        Self { bytes, share, own: bytes - reading.split.inherited_bytes as f64 }
    }
}

/// The part of an anonymous kind's bytes that falls to this process.
fn weight(reading: &Reading, kind: Kind) -> f64 {
    let is_mallocs = |kind| reading.known < Known::Malloc || matches!(kind, Kind::InUse | Kind::HeldFree);
    match reading.split.sum(|it| it.backing != Backing::File && is_mallocs(it.kind) == is_mallocs(kind)) {
        [0, _] => 1.0,
        [bytes, share] => share as f64 / bytes as f64,
    }
}
