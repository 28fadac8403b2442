//! Turns calls into live blocks and per-site totals. It touches nothing outside itself, so tests and
//! benchmarks can drive it without a kernel.

mod blocks;
mod growth;
mod heap;
mod histograms;
mod owners;
mod pages;
mod process;
mod ranges;
mod records;
#[cfg(test)]
mod tests;
mod timeline;
mod weight;

use std::ops::RangeInclusive;

pub use blocks::Block;
use foldhash::HashMap;
pub use heap::{Eviction, Heap, OldBlock};
use heaptrace_common::event::{Call, kind};
use heaptrace_profile::Sampling;
pub use pages::SPAN;
/// Another name for [`LiveSummary`].
pub use process::LiveSummary as Live;
/// Another name for [`ProcessLedger`].
pub use process::ProcessLedger as Books;
pub use process::{LiveSummary, NO_STACK, ProcessLedger, Site};
pub use records::{Cursor, Record, Records};
pub use timeline::Timeline;
pub use weight::{Amount, Variance};

#[derive(Clone, Debug)]
pub struct Settings {
    pub track_free: bool,
    /// The calls are system calls or page faults.
    pub growth: bool,
    pub sampling: Option<Sampling>,
    /// Applies to `growth`; the probes filter allocator calls themselves.
    pub sizes: RangeInclusive<u64>,
    pub page_bytes: u64,
    /// When the trace began, by the clock of the events.
    pub origin_ns: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            track_free: true,
            growth: false,
            sampling: None,
            sizes: 0..=u64::MAX,
            page_bytes: 4096,
            origin_ns: 0,
        }
    }
}

impl Settings {
    /// Since the trace began.
    #[inline]
    pub fn millisecond(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.origin_ns) / 1_000_000
    }
}

/// A ledger for each running process.
#[derive(Default)]
pub struct Ledger {
    pub settings: Settings,
    /// By pid.
    pub books: HashMap<u32, ProcessLedger>,
    pub calls: u64,
    pub timeline: Timeline,
}

/// How many records ahead to start fetching table slots.
const LOOKAHEAD: usize = 16;

impl Ledger {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// For a record that is about one of an allocator's heaps.
    pub fn apply_to_heap(&mut self, call: &Call) {
        let Some(books) = self.books.get_mut(&call.header.pid) else { return };
        let now_ms = self.settings.millisecond(call.header.time_ns);
        self.timeline.watch(books, now_ms, |books| books.apply_to_heap(call, &self.settings));
    }

    /// Applies calls, and returns the first record that needs more than that: one that is no call, or
    /// whose process has no books.
    pub fn apply_calls<'a>(&mut self, records: &mut Cursor<'a>) -> Option<Record<'a>> {
        let mut ahead = records.clone();
        let mut lead = 0;
        let mut record = records.next()?;
        loop {
            let pid = record.header().pid;
            let Some(books) = self.books.get_mut(&pid) else { return Some(record) };
            while record.header().pid == pid {
                if !is_call(record.header().kind) {
                    return Some(record);
                }
                // Gains on the cursor a step at a time, which wastes little when runs are short.
                for _ in 0..if lead < LOOKAHEAD { 2 } else { 1 } {
                    ahead.next().inspect(|later| books.heap.table().prefetch(later.call().address));
                }
                lead += 1;
                let call = record.call();
                let now_ms = self.settings.millisecond(call.header.time_ns);
                self.timeline.watch(books, now_ms, |books| books.apply(&call, &self.settings));
                self.calls += 1;
                record = records.next()?;
            }
        }
    }
}

/// Whether a record of this kind is a [`Call`].
#[inline]
pub fn is_call(kind: u8) -> bool {
    matches!(kind, kind::ALLOC..=kind::FAILED | kind::MAPPED..=kind::MOVED | kind::TOUCHED)
}
