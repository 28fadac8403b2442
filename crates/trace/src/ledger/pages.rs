//! Keeps the ledger of `--resident`. A live "block" is a run of pages that one site touched, and that are still resident.
//!
//! A fault tells of one page, though it may bring in its neighbours too, and nothing tells when pages leave. So the
//! ledger is settled from time to time against what is resident.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;
use heaptrace_common::event::Call;

use super::Settings;
use super::process::ProcessLedger;
use super::ranges::Owner;

/// One fault brings in pages only within this aligned span: a huge page, or the cached pages of a file.
pub const SPAN: u64 = 2 << 20;
/// Neighbouring pages of one site become one range if they came within this long of each other.
const SAME_AGE_MS: u64 = 100;

#[derive(Default)]
pub(super) struct Touches {
    /// The starts of the spans that have had a fault since the ledger was last settled.
    pub spans: BTreeSet<u64>,
    /// By site, the bytes that were copied on write.
    pub copied: HashMap<u32, u64>,
    /// The forked children that still have this process's pages.
    sharers: u32,
}

impl ProcessLedger {
    pub(super) fn touch(&mut self, call: &Call, settings: &Settings) {
        let start = call.address - call.address % settings.page_bytes;
        let page = start..start.saturating_add(settings.page_bytes);
        let now_ms = settings.millisecond(call.header.time_ns);
        let owner = self.ranges.overlapping(&page).first().map(|(_, owner)| *owner);
        let is_copy = match owner {
            // The kernel also faults to notice a write or an access, which takes no memory.
            Some(Owner::Unlisted) if self.touches.sharers == 0 => return,
            Some(Owner::Unlisted | Owner::Inherited) => true,
            // The ledger was settled while this record waited, and took the page for its neighbour's.
            Some(Owner::Site { site, born_ms }) if born_ms > now_ms => {
                let allocated = &mut self.sites[site as usize].allocated.bytes;
                *allocated = allocated.saturating_sub(settings.page_bytes);
                false
            }
            _ => false,
        };
        let site = self.record(call, settings.page_bytes, settings);
        if is_copy {
            *self.touches.copied.entry(site).or_default() += settings.page_bytes;
        }
        self.clear_range(&page);
        self.add_pages(page, site, now_ms);
        self.touches.spans.insert(start - start % SPAN);
    }

    fn add_pages(&mut self, mut range: Range<u64>, site: u32, mut born_ms: u64) {
        for (other, owner) in
            [self.ranges.ending_at(range.start), self.ranges.starting_at(range.end)].into_iter().flatten()
        {
            if let Owner::Site { site: same, born_ms: then } = owner
                && same == site
                && born_ms.checked_sub(then).is_some_and(|age| age < SAME_AGE_MS)
            {
                self.ranges.remove(other.start);
                self.account(&other, owner, false);
                (range, born_ms) =
                    (range.start.min(other.start)..range.end.max(other.end), born_ms.min(then));
            }
        }
        self.account(&range, Owner::Site { site, born_ms }, true);
        self.ranges.insert(range, Owner::Site { site, born_ms });
    }

    /// Tells of pages that were resident before the trace.
    pub fn add_earlier_pages(&mut self, range: Range<u64>, is_shared: bool) {
        for gap in self.ranges.gaps(&range) {
            self.ranges.insert(gap, if is_shared { Owner::Inherited } else { Owner::Unlisted });
        }
    }

    /// The ledger of a forked child, which shares every page with this process from now on.
    pub fn share_pages(&mut self) -> Self {
        let mut child = Self::default();
        self.ranges.iter().for_each(|(range, _)| child.ranges.insert(range, Owner::Inherited));
        self.touches.sharers += 1;
        child
    }

    /// Such a child has run another program, or has exited.
    pub fn lose_sharer(&mut self) {
        self.touches.sharers = self.touches.sharers.saturating_sub(1);
    }

    pub fn copied_bytes(&self, site: u32) -> u64 {
        self.touches.copied.get(&site).copied().unwrap_or(0)
    }

    /// The starts of the spans in which sites have pages.
    pub fn spans_in_use(&self) -> BTreeSet<u64> {
        let spans = |(start, block): (u64, super::Block)| {
            (start / SPAN..(start + block.size()).div_ceil(SPAN)).map(|span| span * SPAN)
        };
        self.placed_blocks().flat_map(spans).collect()
    }

    /// Makes the ledger of one span agree with `resident`, its runs of resident pages in order.
    pub fn settle(&mut self, start: u64, resident: &[Range<u64>]) {
        let starts = std::iter::once(start).chain(resident.iter().map(|run| run.end));
        let ends = resident.iter().map(|run| run.start).chain([start + SPAN]);
        starts.zip(ends).filter(|(from, to)| from < to).for_each(|(from, to)| self.clear_range(&(from..to)));
        if !self.touches.spans.remove(&start) {
            return;
        }
        // Pages with no fault of their own came with that of a page beside them.
        let born_ms = self.recorder.now_ms() + 1;
        for run in resident {
            for gap in self.ranges.gaps(run) {
                let before = self.ranges.ending_at(gap.start).filter(|_| gap.start > run.start);
                let after = self.ranges.starting_at(gap.end).filter(|_| gap.end < run.end);
                let site = [before, after].into_iter().flatten().find_map(|(_, owner)| match owner {
                    Owner::Site { site, .. } => Some(site),
                    _ => None,
                });
                if let Some(site) = site {
                    self.sites[site as usize].allocated.bytes += gap.end - gap.start;
                    // It stays a range apart, whose time tells a record that still waits that it was counted.
                    self.account(&gap, Owner::Site { site, born_ms }, true);
                    self.ranges.insert(gap, Owner::Site { site, born_ms });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_common::event::kind;
    use heaptrace_profile::measure::Measure;
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    const PAGE: u64 = 4096;

    fn three_sites() -> ProcessLedger {
        let mut ledger = ProcessLedger::default();
        (1..=3).for_each(|hash| {
            let site = ledger.add_site();
            ledger.name_hash(hash, site);
        });
        ledger
    }

    fn touch(ledger: &mut ProcessLedger, page: u64, site: u64) {
        let mut call = Call { address: SPAN + page * PAGE + 9, stack: site, ..Call::default() };
        call.header.kind = kind::TOUCHED;
        ledger.apply(&call, &Settings { measure: Measure::Pages, ..Settings::default() });
    }

    fn live(ledger: &ProcessLedger) -> Vec<u64> {
        ledger.sites()[1..].iter().map(|site| site.live.bytes / PAGE).collect()
    }

    #[test]
    fn a_huge_page_is_its_touchers_and_older_pages_are_nobodys() {
        let mut ledger = three_sites();
        ledger.add_earlier_pages(SPAN..SPAN + 12 * PAGE, false);
        touch(&mut ledger, 3, 1);
        touch(&mut ledger, 100, 2);
        ledger.settle(SPAN, std::slice::from_ref(&(SPAN..2 * SPAN)));
        assert_eq!(live(&ledger), [0, 500, 0]);

        let mut child = ledger.share_pages();
        let site = child.add_site();
        child.name_hash(1, site);
        touch(&mut child, 3, 1);
        touch(&mut ledger, 3, 3);
        assert_eq!((child.copied_bytes(1), ledger.copied_bytes(3), ledger.copied_bytes(2)), (PAGE, PAGE, 0));
    }

    #[test]
    fn pages_whose_records_were_still_waiting_count_once() {
        let mut ledger = three_sites();
        touch(&mut ledger, 0, 1);
        ledger.settle(SPAN, std::slice::from_ref(&(SPAN..SPAN + 9 * PAGE)));
        (1..9).for_each(|page| touch(&mut ledger, page, 1));
        assert_eq!((live(&ledger), ledger.sum().allocated.bytes), (vec![9, 0, 0], 9 * PAGE));
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn each_resident_page_is_its_last_touchers(steps in prop::collection::vec((0..40u64, 0..4u64), 0..200)) {
            let (mut ledger, mut owners) = (three_sites(), [0; 40]);
            for (page, site) in steps {
                owners[page as usize] = site;
                if site != 0 {
                    touch(&mut ledger, page, site);
                    continue;
                }
                let resident = (0..40).filter(|page| owners[*page as usize] != 0);
                let runs: Vec<_> = resident.map(|page| SPAN + page * PAGE..SPAN + (page + 1) * PAGE).collect();
                ledger.settle(SPAN, &runs);
            }
            let expected: Vec<u64> = (1..=3).map(|site| owners.iter().filter(|it| **it == site).count() as u64).collect();
            prop_assert_eq!(live(&ledger), expected);
            prop_assert_eq!(ledger.sum().live.count(), ledger.live_blocks().count() as u64);
        }
    }
}
