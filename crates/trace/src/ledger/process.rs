//! The ledger of one process: its sites, and the blocks that are live.

use std::ops::Range;

use foldhash::HashMap;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::probe::Function;
use heaptrace_profile::measure::Measure;
use smart_default::SmartDefault;

use super::Settings;
use super::blocks::Block;
use super::heap::{Eviction, Heap, OldBlock};
use super::owners::Owners;
use super::pages::Touches;
use super::ranges::{Owner, Piece, Ranges};
use super::timeline::{Recorder, SiteHistory};
use super::weight::{Amount, Variance};

/// The site of calls whose stack never arrived.
pub const NO_STACK: u32 = 0;

#[derive(Clone, Debug, SmartDefault)]
pub struct Site {
    pub allocated: Amount,
    pub live: Amount,
    #[default(u64::MAX)]
    pub min_size: u64,
    pub max_size: u64,
    /// Of `allocated`, under sampling.
    pub variance: Variance,
    pub trail: SiteHistory,
}

impl Site {
    pub fn merge(&mut self, other: &Self) {
        self.allocated += other.allocated;
        self.live += other.live;
        self.min_size = self.min_size.min(other.min_size);
        self.max_size = self.max_size.max(other.max_size);
        self.variance.merge(other.variance);
    }
}

#[derive(SmartDefault)]
pub struct ProcessLedger {
    #[default(vec![Site::default()])]
    pub(super) sites: Vec<Site>,
    /// For each site, the [`Function`] of its latest call.
    functions: Vec<u8>,
    by_hash: HashMap<u64, u32>,
    /// The hashes before the last [`ProcessLedger::retire_hashes`], for calls that were under way.
    by_old_hash: HashMap<u64, u32>,
    /// For each thread, the site of the stack that the collector last finished for it.
    finished: HashMap<u32, u32>,
    pub(super) heap: Heap<Block>,
    pub(super) owners: Owners,
    pub(super) ranges: Ranges,
    pub(super) unmapping: HashMap<u32, Vec<Piece>>,
    pub(super) recorder: Recorder,
    pub(super) touches: Touches,
    pub failed_allocs: u64,
    /// Frees of blocks that were not seen allocated.
    pub unknown_frees: u64,
    /// Blocks whose address was handed out again with no free seen in between.
    pub missed_frees: u64,
    /// Under `--growth`, how the usable bytes that belong to no site have changed.
    pub unlisted_change: i64,
}

impl ProcessLedger {
    /// By their numbers.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// What a site calls. `None` for the one with no stack, and where sites are not allocator calls.
    pub fn function_of(&self, site: usize) -> Option<Function> {
        Function::from_byte(*self.functions.get(site).filter(|_| site != NO_STACK as usize)?)
    }

    #[cold]
    fn note_function(&mut self, site: usize, call: &Call) {
        self.functions.resize(self.sites.len(), u8::MAX);
        self.functions[site] = call.header.function;
    }

    /// All the sites as one.
    pub fn sum(&self) -> Site {
        let mut sum = Site::default();
        self.sites.iter().for_each(|site| sum.merge(site));
        sum
    }

    pub fn add_site(&mut self) -> u32 {
        self.sites.push(Site::default());
        self.sites.len() as u32 - 1
    }

    /// Calls with this stack hash belong to `site`. Several hashes can lead to one site.
    pub fn name_hash(&mut self, hash: u64, site: u32) {
        self.by_hash.insert(hash, site);
    }

    /// The thread's next call with an unfinished stack belongs to `site`.
    pub fn name_next_call(&mut self, tid: u32, site: u32) {
        self.finished.insert(tid, site);
    }

    /// The address space changed, so the hashes so far will soon be out of use.
    pub fn retire_hashes(&mut self) {
        const WORTH_DROPPING: usize = 1 << 14;
        if self.by_hash.len() > WORTH_DROPPING.max(2 * self.sites.len()) {
            self.by_old_hash = std::mem::take(&mut self.by_hash);
        }
    }

    #[inline(always)]
    pub fn apply(&mut self, call: &Call, settings: &Settings) {
        if settings.measure != Measure::Blocks {
            return match call.header.kind {
                kind::TOUCHED => self.touch(call, settings),
                _ => self.apply_system_call(call, settings),
            };
        }
        let Self { heap, recorder, sites, .. } = self;
        match heap.give_up(call, |block| release(block, recorder, sites, settings)) {
            // Half of all records, which need not wait for the second match.
            OldBlock::Freed(block) if call.header.kind == kind::FREE => {
                return release(block, recorder, sites, settings);
            }
            OldBlock::Freed(block) => release(block, recorder, sites, settings),
            OldBlock::Unknown { .. } if call.header.kind != kind::FAILED => {
                self.unknown_frees += u64::from(call.header.flags & flag::REPEATED == 0);
            }
            _ => {}
        }
        match call.header.kind {
            kind::ALLOC => self.allocate(call, settings),
            kind::FAILED => self.failed_allocs += 1,
            _ => {}
        }
    }

    #[inline(always)]
    fn allocate(&mut self, call: &Call, settings: &Settings) {
        let site = self.record(call, call.size, settings);
        if self.functions.get(site as usize) != Some(&call.header.function) {
            self.note_function(site as usize, call);
        }
        if !settings.track_free {
            return;
        }
        // Before the new block counts, or the two would make a peak that never was.
        let block = Block::new(call.size, site, settings.millisecond(call.header.time_ns));
        if let Some((evicted, cause)) = self.heap.insert(call.address, block) {
            self.missed_frees += u64::from(cause == Eviction::MissedFree);
            release(evicted, &mut self.recorder, &mut self.sites, settings);
        }
        self.add_live(site, Amount::of(call.size, settings.sampling));
    }

    #[inline]
    pub(super) fn add_live(&mut self, site: u32, amount: Amount) {
        self.recorder.adding(&mut self.sites[site as usize], amount);
        self.sites[site as usize].live += amount;
    }

    #[inline]
    pub(super) fn remove_live(&mut self, site: u32, amount: Amount) {
        self.recorder.removing(&mut self.sites[site as usize], amount);
        self.sites[site as usize].live -= amount;
    }

    /// False for a call made while allocations were not being recorded.
    pub(super) fn has_stack(&self, call: &Call) -> bool {
        call.stack != 0 || call.header.flags & flag::UNFINISHED_STACK != 0
    }

    /// The site of a call that has a stack.
    #[inline(always)]
    pub fn site_of(&self, call: &Call) -> u32 {
        let site = if call.header.flags & flag::UNFINISHED_STACK != 0 {
            self.finished.get(&call.header.tid)
        } else {
            self.by_hash.get(&call.stack).or_else(|| self.by_old_hash.get(&call.stack))
        };
        site.copied().unwrap_or(NO_STACK)
    }

    /// Counts an allocation at its site.
    #[inline]
    pub(super) fn record(&mut self, call: &Call, size: u64, settings: &Settings) -> u32 {
        let number = self.site_of(call);
        if call.header.flags & flag::UNFINISHED_STACK != 0 {
            self.finished.remove(&call.header.tid);
        }
        let site = &mut self.sites[number as usize];
        let amount = Amount::of(size, settings.sampling);
        self.recorder.allocating(site, size, amount, settings);
        site.allocated += amount;
        site.min_size = site.min_size.min(size);
        site.max_size = site.max_size.max(size);
        if let Some(sampling) = settings.sampling {
            site.variance.add(size, sampling);
        }
        number
    }

    /// Every live block, or range under `--growth`.
    pub fn live_blocks(&self) -> impl Iterator<Item = Block> {
        let pieces = self.ranges.iter().chain(self.unmapping.values().flatten().cloned());
        let ranges = pieces.filter_map(|(range, owner)| match owner {
            Owner::Site { site, born_ms } => Some(Block::new(range.end - range.start, site, born_ms)),
            _ => None,
        });
        self.heap.iter().chain(ranges)
    }

    /// Every live block or range that has its place, with its address.
    pub fn placed_blocks(&self) -> impl Iterator<Item = (u64, Block)> {
        let ranges = self.ranges.iter().filter_map(|(range, owner)| match owner {
            Owner::Site { site, born_ms } => {
                Some((range.start, Block::new(range.end - range.start, site, born_ms)))
            }
            _ => None,
        });
        self.heap.table().iter().chain(ranges)
    }

    pub fn live_addresses(&self) -> impl Iterator<Item = u64> {
        self.heap.table().iter().map(|(address, _)| address)
    }

    /// The blocks in the table, and the bytes that it takes.
    pub fn table_size(&self) -> (usize, usize) {
        (self.heap.table().len(), self.heap.table().table_bytes())
    }

    /// Tells `--growth` of anonymous memory that is already there.
    pub fn add_earlier_range(&mut self, range: Range<u64>, usable: bool) {
        if self.ranges.overlapping(&range).is_empty() {
            self.ranges.insert(range, if usable { Owner::Unlisted } else { Owner::Reserved });
        }
    }

    /// The ledger of a forked child. Its parent's blocks stay in its parent's alone.
    pub fn forked(&self) -> Self {
        let mut child = Self::default();
        self.ranges.iter().for_each(|(range, owner)| child.add_earlier_range(range, owner.is_usable()));
        child
    }

    /// The heap is gone, as after `exec`. What was allocated stays counted.
    pub fn drop_heap(&mut self) {
        (self.heap, self.owners, self.ranges) = Default::default();
        (self.unmapping, self.unlisted_change, self.touches.spans) = Default::default();
        (0..self.sites.len()).for_each(|site| self.remove_live(site as u32, self.sites[site].live));
    }

    /// Forgets every figure. Sites keep their numbers.
    pub fn reset(&mut self) {
        let mut ranges = Ranges::default();
        for (range, owner) in self.ranges.iter() {
            ranges.insert(range, if matches!(owner, Owner::Site { .. }) { Owner::Unlisted } else { owner });
        }
        self.drop_heap();
        self.ranges = ranges;
        self.sites.fill(Site::default());
        self.touches.copied.clear();
        (self.failed_allocs, self.unknown_frees, self.missed_frees) = (0, 0, 0);
    }
}

#[inline(always)]
fn release(block: Block, recorder: &mut Recorder, sites: &mut [Site], settings: &Settings) {
    let (site, amount) = (&mut sites[block.site as usize], Amount::of(block.size(), settings.sampling));
    recorder.freeing(site, block.born_ms(), amount);
    recorder.removing(site, amount);
    site.live -= amount;
}
