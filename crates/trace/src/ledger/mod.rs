//! Turns calls into live blocks and per-site totals. It touches nothing outside itself, so tests and
//! benchmarks can drive it without a kernel.

mod blocks;
mod growth;
mod heap;
mod owners;
mod pages;
mod process;
mod ranges;
mod records;
mod summary;
#[cfg(test)]
mod tests;
mod timeline;
mod weight;

use std::ops::RangeInclusive;

pub use blocks::Block;
pub use heap::{Eviction, Heap, OldBlock};
use heaptrace_profile::Sampling;
use heaptrace_profile::measure::Measure;
pub use pages::SPAN;
pub use process::{NO_STACK, ProcessLedger, Site};
pub use records::{Cursor, Record, Records, is_call};
use smart_default::SmartDefault;
pub use summary::LiveSummary;
pub use timeline::Timeline;
pub use weight::{Amount, Variance};

#[derive(Clone, Debug, SmartDefault)]
pub struct Settings {
    #[default(true)]
    pub track_free: bool,
    #[default(Measure::Blocks)]
    pub measure: Measure,
    pub sampling: Option<Sampling>,
    /// Applies to system calls; the probes filter allocator calls themselves.
    #[default(0..=u64::MAX)]
    pub sizes: RangeInclusive<u64>,
    #[default(4096)]
    pub page_bytes: u64,
    /// When the trace began, by the clock of the events.
    pub origin_ns: u64,
}

impl Settings {
    /// Since the trace began.
    #[inline]
    pub fn millisecond(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.origin_ns) / 1_000_000
    }
}

/// What the ledgers of all processes share.
#[derive(Default)]
pub struct Ledger {
    pub settings: Settings,
    pub calls: u64,
    pub timeline: Timeline,
}

/// How many records ahead to start fetching table slots.
const LOOKAHEAD: usize = 16;
/// A smaller table stays in the cache by itself.
const CACHED_BYTES: usize = 2 << 20;

impl Ledger {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Every change to a process's figures must be made within this, to be seen at its proper time.
    #[inline(always)]
    pub fn change(
        &mut self,
        process: &mut ProcessLedger,
        time_ns: u64,
        change: impl FnOnce(&mut ProcessLedger, &Settings),
    ) {
        let settings = &self.settings;
        self.timeline.watch(
            process,
            settings.millisecond(time_ns),
            #[inline(always)]
            |process| change(process, settings),
        );
    }

    /// Applies the calls of the process `pid` that come next, up to the first other record.
    pub fn apply_calls(&mut self, pid: u32, process: &mut ProcessLedger, records: &mut Cursor<'_>) {
        let mut ahead = records.clone();
        let (mut lead, is_large) = (0, process.heap.table().table_bytes() > CACHED_BYTES);
        while let Some(call) = records.next_call_of(pid) {
            // Gains on the cursor a step at a time, which wastes little when runs are short.
            for _ in 0..usize::from(is_large) * if lead < LOOKAHEAD { 2 } else { 1 } {
                ahead.next().inspect(|later| process.heap.table().prefetch(later.call().address));
            }
            lead += 1;
            self.change(
                process,
                call.header.time_ns,
                #[inline(always)]
                |process, settings| process.apply(&call, settings),
            );
            self.calls += 1;
        }
    }
}
