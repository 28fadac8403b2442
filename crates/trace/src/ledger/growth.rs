//! Keeps the ledger of `--growth`. A live "block" is a range that is still mapped, in whole pages.

use std::ops::Range;

use heaptrace_common::event::{Call, flag, kind};

use super::Settings;
use super::process::ProcessLedger;
use super::ranges::{Owner, Piece};
use super::weight::Amount;

impl ProcessLedger {
    pub(super) fn apply_system_call(&mut self, call: &Call, settings: &Settings) {
        let round = |address: u64| address.checked_next_multiple_of(settings.page_bytes).unwrap_or(u64::MAX);
        // A break need not be aligned, and the page that holds it is already mapped.
        let range = round(call.address)..round(call.address.saturating_add(call.size));
        let tid = call.header.tid;
        match call.header.kind {
            kind::UNMAPPING => {
                let pieces = self.cut(&range, |_| true);
                self.restore_pieces(tid);
                self.unmapping.insert(tid, pieces);
            }
            kind::FAILED => self.restore_pieces(tid),
            kind::RELEASED => {
                let pieces = self.unmapping.remove(&tid).unwrap_or_default();
                self.release_pieces(pieces);
            }
            kind::MOVED => self.moved(call, range, round(call.count), settings),
            kind::OPENED => self.open(call, &range, settings),
            kind::CLOSED => self.close(&range),
            // Allocators map over their own memory to purge it, or to commit it and give it up.
            kind::MAPPED | kind::RESERVED if call.header.flags & flag::REPLACES != 0 => {
                self.ranges.gaps(&range).into_iter().for_each(|gap| self.ranges.insert(gap, Owner::Reserved));
                if call.header.kind == kind::MAPPED {
                    self.open(call, &range, settings)
                } else {
                    self.close(&range)
                }
            }
            _ => {
                self.clear_range(&range);
                match call.header.kind {
                    kind::MAPPED => self.grow(call, vec![range], settings),
                    kind::RESERVED => self.ranges.insert(range, Owner::Reserved),
                    _ => {}
                }
            }
        }
    }

    /// Only what was not usable, now or when the trace began, is growth.
    fn open(&mut self, call: &Call, range: &Range<u64>, settings: &Settings) {
        for (reopened, _) in self.cut(range, |owner| owner == Owner::Closed) {
            self.account(&reopened, Owner::Unlisted, true);
            self.ranges.insert(reopened, Owner::Unlisted);
        }
        let opened = self.cut(range, |owner| owner == Owner::Reserved);
        self.grow(call, opened.into_iter().map(|(range, _)| range).collect(), settings);
    }

    fn close(&mut self, range: &Range<u64>) {
        for (closed, owner) in self.cut(range, Owner::is_usable) {
            self.account(&closed, owner, false);
            self.ranges
                .insert(closed, if owner == Owner::Unlisted { Owner::Closed } else { Owner::Reserved });
        }
    }

    /// What was there keeps its owner. Only the added length is growth, at the stack of the `mremap`.
    fn moved(&mut self, call: &Call, range: Range<u64>, old_length: u64, settings: &Settings) {
        let pieces = self.unmapping.remove(&call.header.tid).unwrap_or_default();
        let last = pieces.last().map(|(_, owner)| *owner);
        self.clear_range(&range);
        let shifted =
            |address: u64| address.wrapping_sub(call.old_address).saturating_add(range.start).min(range.end);
        for (old, owner) in pieces {
            self.ranges.insert(shifted(old.start)..shifted(old.end), owner);
            self.account(&(shifted(old.start)..shifted(old.end)), owner, true);
            self.account(&old, owner, false);
        }
        let added = range.start.saturating_add(old_length)..range.end;
        match last {
            // With no pieces, the mapping is a file's.
            None => {}
            Some(Owner::Reserved | Owner::Closed) => self.ranges.insert(added, Owner::Reserved),
            Some(_) => self.grow(call, vec![added], settings),
        }
    }

    fn grow(&mut self, call: &Call, ranges: Vec<Range<u64>>, settings: &Settings) {
        let bytes = ranges.iter().map(|range| range.end.saturating_sub(range.start)).sum();
        if bytes == 0 {
            return;
        }
        let mut owner = Owner::Unlisted;
        if settings.sizes.contains(&bytes) && self.has_stack(call) {
            let site = self.record(call, bytes, settings);
            owner = Owner::Site { site, born_ms: settings.millisecond(call.header.time_ns) };
        }
        for range in ranges {
            self.account(&range, owner, true);
            self.ranges.insert(range, owner);
        }
    }

    /// Takes out the parts within `range` of the chosen pieces. They count as live until released.
    fn cut(&mut self, range: &Range<u64>, chosen: impl Fn(Owner) -> bool) -> Vec<Piece> {
        let mut taken = Vec::new();
        for (whole, owner) in self.ranges.overlapping(range).into_iter().filter(|(_, owner)| chosen(*owner)) {
            let inside = whole.start.max(range.start)..whole.end.min(range.end);
            self.ranges.remove(whole.start);
            self.account(&whole, owner, false);
            for rest in [whole.start..inside.start, inside.end..whole.end] {
                self.account(&rest, owner, true);
                self.ranges.insert(rest, owner);
            }
            self.account(&inside, owner, true);
            taken.push((inside, owner));
        }
        taken
    }

    pub(super) fn clear_range(&mut self, range: &Range<u64>) {
        let replaced = self.cut(range, |_| true);
        self.release_pieces(replaced);
    }

    fn release_pieces(&mut self, pieces: Vec<Piece>) {
        pieces.iter().for_each(|(range, owner)| self.account(range, *owner, false));
    }

    fn restore_pieces(&mut self, tid: u32) {
        for (range, owner) in self.unmapping.remove(&tid).unwrap_or_default() {
            if self.ranges.overlapping(&range).is_empty() {
                self.ranges.insert(range, owner);
            } else {
                self.account(&range, owner, false);
            }
        }
    }

    pub(super) fn account(&mut self, range: &Range<u64>, owner: Owner, is_live: bool) {
        let bytes = range.end.saturating_sub(range.start);
        match owner {
            Owner::Site { site, .. } if bytes > 0 && is_live => self.add_live(site, Amount::one(bytes)),
            Owner::Site { site, .. } if bytes > 0 => self.remove_live(site, Amount::one(bytes)),
            Owner::Unlisted => self.unlisted_change += if is_live { bytes as i64 } else { -(bytes as i64) },
            _ => {}
        }
    }
}
