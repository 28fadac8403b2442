//! The runtime's own profile of its heap. It has a bucket for each stack and size that was sampled.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use heaptrace_profile::{Estimate, Frame, Heap, Site, Totals};

use super::process::Process;
use super::word;
use crate::reader::Reader;

const MOST_BUCKETS: usize = 1 << 20;
const DEEPEST: u64 = 1024;
/// The offsets in a bucket. Its stack follows, and then its counts.
const NEXT: u64 = 8;
const KIND: u64 = 16;
const SIZE: u64 = 32;
const DEPTH: u64 = 40;
const STACK: u64 = 48;
const OF_MEMORY: u64 = 1;

/// Which of a bucket's counts are taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Figures {
    /// Those that `go tool pprof` gets. They can be two collections old.
    Published,
    /// All so far. A block that is garbage and has not been swept still counts as live.
    Latest,
}

/// How many blocks were allocated and freed, in each of four cycles of the collector.
type Cycles = [[u64; 2]; 4];

/// The samples that there were when heaptrace had turned the sampling on. Some of them were not taken by chance.
pub(super) struct Earlier {
    /// By bucket.
    allocated: HashMap<u64, u64>,
    /// The bucket and the address of each that was live.
    blocks: HashSet<(u64, u64)>,
}

impl Process {
    /// The address of `runtime.MemProfileRate`. It is the only variable that both these functions use.
    pub(super) fn rate_variable(&self) -> Option<u64> {
        let [first, second] = ["runtime.profilealloc", "runtime.allocmcache"]
            .map(|it| BTreeSet::from_iter(self.image.variables(&[it])));
        let mut both = first.intersection(&second);
        both.next().copied().filter(|_| both.next().is_none())
    }

    /// Something in it can ask for a profile. If not, the linker has turned the sampling off.
    pub(super) fn has_profile(&self) -> bool {
        ["runtime.MemProfile", "runtime.memProfileInternal"]
            .iter()
            .any(|it| self.image.program.function(it).is_some())
    }

    /// The words to write so that each processor's next sample comes after `distance()` bytes. Otherwise the runtime samples
    /// its first allocation after a change of the rate, however small.
    pub(super) fn fair_start(
        &self,
        reader: &mut Reader,
        rate: u64,
        mut distance: impl FnMut() -> u64,
    ) -> Vec<(u64, u64)> {
        let Some(place) = self.processor.field("mcache") else { return Vec::new() };
        let caches =
            self.processors.iter().filter_map(|it| word(reader, it + place.offset).filter(|it| *it != 0));
        let words = |cache: u64| {
            let values = [("nextSample", distance()), ("memProfRate", rate)].into_iter();
            values.filter_map(move |(name, value)| Some((cache + self.cache.field(name)?.offset, value)))
        };
        caches.flat_map(words).collect()
    }

    pub(super) fn samples_so_far(&mut self, reader: &mut Reader) -> Option<Earlier> {
        let total = |cycles: Cycles| cycles.iter().fold(0u64, |sum, it| sum.saturating_add(it[0]));
        let allocated =
            self.buckets(reader)?.into_iter().map(|(at, _, cycles)| (at, total(cycles))).collect();
        let blocks = self
            .specials(reader)
            .into_iter()
            .filter_map(|(after, address)| Some((word(reader, after)?, address)));
        Some(Earlier { allocated, blocks: blocks.collect() })
    }

    /// The address and the depth of each.
    fn buckets(&self, reader: &mut Reader) -> Option<Vec<(u64, u64, Cycles)>> {
        let is_bucket = |reader: &mut Reader, it: u64| {
            it < 1 << 48
                && word(reader, it + KIND) == Some(OF_MEMORY)
                && word(reader, it + DEPTH) <= Some(DEEPEST)
        };
        let mut heads = self.image.variables(&["runtime.stkbucket"]);
        let mut next = heads.find_map(|it| word(reader, it).filter(|it| is_bucket(reader, *it))).unwrap_or(0);
        drop(heads);
        let mut buckets = Vec::new();
        while next != 0 {
            (is_bucket(reader, next) && buckets.len() < MOST_BUCKETS).then_some(())?;
            let (depth, mut cycles) = (word(reader, next + DEPTH)?, [[0; 2]; 4]);
            for (counts, at) in cycles.iter_mut().zip((next + STACK + 8 * depth..).step_by(32)) {
                *counts = [word(reader, at)?, word(reader, at + 8)?];
            }
            buckets.push((next, depth, cycles));
            next = word(reader, next + NEXT)?;
        }
        Some(buckets)
    }

    /// Each has the blocks that were sampled and are not yet freed. `None` if the list could not be read to its end.
    pub(super) fn sites(
        &mut self,
        reader: &mut Reader,
        pid: u32,
        rate: u64,
        figures: Figures,
        earlier: Option<&Earlier>,
    ) -> Option<Vec<Site>> {
        let buckets = self.buckets(reader)?;
        // Before the first collection, the runtime too gives all that it has.
        let is_published =
            figures == Figures::Published && buckets.iter().any(|(.., cycles)| cycles[0] != [0; 2]);
        let (mut sites, mut indexes, mut frames) =
            (Vec::new(), HashMap::default(), HashMap::<u64, Arc<Frame>>::default());
        for (bucket, depth, cycles) in buckets {
            let cycles = &cycles[..if is_published { 1 } else { 4 }];
            let [allocated, freed] =
                [0, 1].map(|at| cycles.iter().fold(0u64, |sum, it| sum.saturating_add(it[at])));
            let allocated =
                allocated.saturating_sub(*earlier.and_then(|it| it.allocated.get(&bucket)).unwrap_or(&0));
            if allocated == 0 {
                continue;
            }
            // An inlined call has an address of its own here.
            let mut frame = |at: u64| {
                let address = word(reader, bucket + STACK + 8 * at)?;
                Some(
                    frames
                        .entry(address)
                        .or_insert_with(|| self.image.frames(address).swap_remove(0).into())
                        .clone(),
                )
            };
            let mut stack = (0..depth).map(&mut frame).collect::<Option<Vec<_>>>()?;
            let is_runtimes = |it: &Arc<Frame>| {
                ["runtime.", "internal/runtime/"].iter().any(|start| it.label().starts_with(start))
            };
            stack.drain(..stack.iter().position(|it| !is_runtimes(it)).unwrap_or(0));
            indexes.insert(bucket, sites.len());
            let size = word(reader, bucket + SIZE)?;
            let mut site = Site {
                pid,
                heap: Some(Heap::Go),
                min_size: size,
                max_size: size,
                complete: true,
                frames: stack,
                ..Site::default()
            };
            scale(&mut site, rate, allocated, allocated.saturating_sub(freed));
            sites.push(site);
        }
        // The special record of a sampled block ends with its bucket.
        for (after, address) in self.specials(reader) {
            let is_new = |bucket: &u64| earlier.is_none_or(|it| !it.blocks.contains(&(*bucket, address)));
            let index = word(reader, after).filter(is_new).and_then(|bucket| indexes.get(&bucket));
            if let Some((index, block)) = index.and_then(|it| Some((*it, self.spans.find(reader, address)?)))
            {
                sites[index].samples.push(block.start..block.end());
            }
        }
        // Its count of frees includes those of earlier blocks.
        sites.iter_mut().filter(|_| earlier.is_some()).for_each(|site| recount(site, rate));
        Some(sites)
    }
}

/// Counts as live only the sampled blocks that the site lists.
pub(super) fn recount(site: &mut Site, rate: u64) {
    scale(site, rate, site.estimate.map_or(0, |it| it.samples), site.samples.len() as u64);
}

/// Gives a site its figures from its numbers of samples. It rounds as `go tool pprof` gets them.
fn scale(site: &mut Site, rate: u64, allocated: u64, live: u64) {
    let size = site.max_size;
    let chance = if rate <= 1 || size == 0 { 1.0 } else { 1.0 - (-(size as f64) / rate as f64).exp() };
    let scaled =
        |samples: u64| [samples, samples.saturating_mul(size)].map(|it| (it as f64 * (1.0 / chance)) as u64);
    let ([alloc_count, alloc_bytes], [live_count, live_bytes]) = (scaled(allocated), scaled(live));
    site.totals =
        Totals { alloc_count, alloc_bytes, live_count: Some(live_count), live_bytes: Some(live_bytes) };
    let [alloc_count_error, live_count_error] =
        [allocated, live].map(|it| (it as f64 * (1.0 - chance)).sqrt() / chance);
    let [alloc_bytes_error, live_bytes_error] =
        [alloc_count_error, live_count_error].map(|it| it * size as f64);
    site.estimate = Some(Estimate {
        samples: allocated,
        alloc_count_error,
        alloc_bytes_error,
        live_count_error,
        live_bytes_error,
    });
}
