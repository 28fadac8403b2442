//! How the memory of a family of processes has changed. A page that they share counts once.
//!
//! At the start each process counts with its share of each page. From there, what a process gains is its own. A page
//! that is copied on write changes no process's resident size, so that growth shows only as pages that stop being shared.

use std::collections::BTreeMap;

use heaptrace_profile::{Kind, Kinds, MemoryChange};

use super::mappings::{Mappings, Part};
use super::{Reading, Readings};

pub fn between(start: &Readings, end: &Readings) -> MemoryChange {
    let is_alone = start.keys().chain(end.keys()).all(|pid| Some(pid) == start.keys().next());
    let weighed = |reading: &Reading, kinds: Kinds| {
        let weigh = |(kind, bytes)| (kind, bytes as f64 * if is_alone { 1.0 } else { reading.weight(kind) });
        kinds.into_iter().filter(|(kind, _)| is_anonymous(*kind)).map(weigh).collect::<Vec<_>>()
    };
    let (mut before, mut gained) = (Sums::default(), Sums::default());
    let (mut unsplit, mut by_shares, mut by_faults) = (false, 0.0, 0.0);
    for (pid, old) in start {
        let Some(new) = end.get(pid) else {
            let kinds = weighed(old, old.kinds(old.knows_free()));
            // Its share of what it shared passes to the others.
            let (own, share) = (figure(old, private), figure(old, |it| it.anonymous.share));
            gained.add(&kinds, if share > 0.0 { -own / share } else { -1.0 });
            before.add(&kinds, 1.0);
            by_shares -= share - own;
            continue;
        };
        let (old, new) = (old.like(new), new.like(old));
        let tells_free = old.knows_free() && new.knows_free();
        unsplit |= !tells_free;
        before.add(&weighed(&old, old.kinds(tells_free)), 1.0);
        gained.add(&anonymous(new.kinds(tells_free)), 1.0);
        gained.add(&anonymous(old.kinds(tells_free)), -1.0);
        let change = |of: fn(&Mappings) -> u64| figure(&new, of) - figure(&old, of);
        let grown = change(|it| it.anonymous.bytes);
        by_shares += change(|it| it.anonymous.share) - grown;
        let faulted = new.faults.saturating_sub(old.faults) as f64 * rustix::param::page_size() as f64;
        by_faults += (-change(|it| it.inherited)).min(faulted - grown.max(0.0)).max(0.0);
    }
    for (_, new) in end.iter().filter(|(pid, _)| !start.contains_key(pid)) {
        unsplit |= !new.knows_free();
        let Some(parent) = new.forked_from.and_then(|parent| start.get(&parent).or(end.get(&parent))) else {
            gained.add(&weighed(new, new.kinds(new.knows_free())), 1.0);
            continue;
        };
        let tells_free = new.knows_free() && parent.knows_free();
        let inherited = parent.like(new).kinds(tells_free);
        let mut own = new.like(parent).kinds(tells_free);
        own.iter_mut()
            .for_each(|(kind, bytes)| *bytes = bytes.saturating_sub(*inherited.get(kind).unwrap_or(&0)));
        let own = anonymous(own);
        let sum: f64 = own.iter().map(|(_, bytes)| bytes).sum();
        let most = if new.mappings.is_some() { sum.min(figure(new, private)) } else { sum };
        gained.add(&own, most / sum.max(1.0));
        by_shares += figure(new, |it| it.anonymous.share.max(private(it))) - most;
    }
    // Shares also change when a process outside the family lets go of a page.
    let has_parent = start
        .values()
        .chain(end.values())
        .any(|it| it.forked_from.is_some_and(|parent| start.contains_key(&parent)));
    gained.add(&[(Kind::CopyOnWrite, if has_parent { by_shares.max(0.0) } else { by_faults })], 1.0);
    let mut change = MemoryChange {
        processes: end.len() as u64,
        start: before.rounded(),
        unsplit,
        swapped_bytes: end.values().map(|reading| reading.counters.swapped).sum(),
        ..MemoryChange::default()
    };
    before.add(&Vec::from_iter(gained.0), 1.0);
    change.end = before.rounded();
    for (kinds, readings, others) in [(&mut change.start, start, end), (&mut change.end, end, start)] {
        let alike = |(pid, reading): (&u32, &Reading)| {
            others.get(pid).map_or_else(|| reading.clone(), |other| reading.like(other))
        };
        let readings: Vec<Reading> = readings.iter().map(alike).collect();
        kinds.insert(Kind::Files, once(&readings, Kind::Files, |it| it.files));
        kinds.insert(Kind::Shared, once(&readings, Kind::Shared, |it| it.shared));
        kinds.retain(|_, bytes| *bytes > 0);
    }
    add_unmapped_growth(&mut change, start, end);
    change
}

/// Shared memory also grows through `write`, and by processes that have gone again.
fn add_unmapped_growth(change: &mut MemoryChange, start: &Readings, end: &Readings) {
    let [before, after] = [start, end].map(|readings| {
        let all =
            readings.values().flat_map(|reading| &reading.mappings).flat_map(|mappings| &mappings.segments);
        all.map(|(id, bytes)| (*id, *bytes)).collect::<BTreeMap<_, _>>()
    });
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
    fn add(&mut self, kinds: &[(Kind, f64)], factor: f64) {
        kinds.iter().for_each(|(kind, bytes)| *self.0.entry(*kind).or_default() += bytes * factor);
    }

    /// A sum below zero becomes zero.
    fn rounded(&self) -> Kinds {
        self.0.iter().map(|(kind, bytes)| (*kind, bytes.round() as u64)).collect()
    }
}

fn is_anonymous(kind: Kind) -> bool {
    !matches!(kind, Kind::Files | Kind::Shared)
}

fn anonymous(kinds: Kinds) -> Vec<(Kind, f64)> {
    kinds
        .into_iter()
        .filter(|(kind, _)| is_anonymous(*kind))
        .map(|(kind, bytes)| (kind, bytes as f64))
        .collect()
}

fn figure(reading: &Reading, of: impl Fn(&Mappings) -> u64) -> f64 {
    reading.mappings.as_deref().map_or(0, of) as f64
}

fn private(mappings: &Mappings) -> u64 {
    mappings.anonymous.bytes - mappings.inherited
}

/// The pages of files or of shared memory that any of them maps: no fewer than one has, nor than all their shares.
fn once(readings: &[Reading], kind: Kind, part: fn(&Mappings) -> Part) -> u64 {
    let whole = |reading: &Reading| reading.kinds(false).get(&kind).copied().unwrap_or(0);
    let share = |reading: &Reading| {
        let Part { bytes, share } = part(reading.mappings.as_ref()?);
        Some(whole(reading).saturating_sub(bytes.saturating_sub(share)))
    };
    readings.iter().map(whole).max().unwrap_or(0).max(readings.iter().filter_map(share).sum())
}
