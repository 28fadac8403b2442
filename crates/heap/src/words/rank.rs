//! The most frequent values, with exact counts, in bounded memory.
//!
//! A sample picks the values that look frequent. One pass counts those exactly, and counts all the
//! others only by hash bucket. A bucket's total bounds the count of any value in it, so usually every
//! bucket is then ruled out. The rest are gathered and counted, the fullest first, in as many
//! more passes as the memory budget demands. The sample and the hash affect the time, never the answer.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use foldhash::HashMap;
use heaptrace_os::memory::Buffer;
use heaptrace_os::own::cache::{prefer_huge_pages, prefetch};

use super::source::{BATCH, Values};
use crate::work::{Progress, each_chosen, in_parallel, lock};

const CANDIDATE_BITS: u32 = 12;
const CANDIDATES: usize = 1 << CANDIDATE_BITS;
const BUCKET_BITS: u32 = 16;
const BUCKETS: usize = 1 << BUCKET_BITS;
/// How many values a thread holds back for each bin, so that it seldom takes the bin's lock.
const STAGED: usize = 256;
/// Each thread has about 2 MiB of tables, and this many already saturate the memory bus.
const MOST_THREADS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// The values gathered in one pass.
    pub pass: usize,
    /// The values of one bin, which should fit the processor's cache.
    pub bin: usize,
    /// The bytes sampled from one piece.
    pub sample: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { pass: 96 << 20, bin: 256 << 10, sample: 512 }
    }
}

/// The `size` best so far. Of equal counts, the lower value wins.
struct Best {
    size: usize,
    /// The worst is on top.
    heap: BinaryHeap<(Reverse<u64>, u64)>,
}

impl Best {
    /// What a new entry must sort before.
    fn threshold(&self) -> (Reverse<u64>, u64) {
        self.heap.peek().copied().filter(|_| self.heap.len() == self.size).unwrap_or((Reverse(0), 0))
    }

    fn offer(&mut self, value: u64, count: u64) {
        if (Reverse(count), value) < self.threshold() {
            self.heap.push((Reverse(count), value));
            if self.heap.len() > self.size {
                self.heap.pop();
            }
        }
    }
}

/// Seeded anew for each run, so that no file can be made to crowd one bucket.
#[derive(Clone, Copy)]
struct Hash(u64);

impl Hash {
    #[inline(always)]
    fn of(self, value: u64) -> u64 {
        (value ^ value >> 29).wrapping_mul(self.0)
    }

    #[inline(always)]
    fn slot(self, value: u64) -> usize {
        (self.of(value) >> (64 - CANDIDATE_BITS)) as usize
    }

    #[inline(always)]
    fn bucket(self, value: u64) -> usize {
        (self.of(value) >> (64 - BUCKET_BITS)) as usize
    }
}

/// The values of some buckets. Those beyond its room are repeats, and go into `counted`.
struct Bin<'a> {
    room: &'a mut [u64],
    used: usize,
    counted: HashMap<u64, u64>,
}

impl Bin<'_> {
    fn add(&mut self, values: &[u64]) {
        for values in values.chunks(self.room.len()) {
            if self.used + values.len() > self.room.len() {
                self.fold();
            }
            self.room[self.used..][..values.len()].copy_from_slice(values);
            self.used += values.len();
        }
    }

    fn fold(&mut self) {
        for run in self.room[..std::mem::take(&mut self.used)].chunk_by(|a, b| a == b) {
            *self.counted.entry(run[0]).or_default() += run.len() as u64;
        }
    }

    /// Offers every value that could win.
    fn offer_all(&mut self, hash: Hash, filter: &mut Vec<u8>, best: &Mutex<Best>) {
        if !self.counted.is_empty() {
            self.fold();
            let mut best = lock(best);
            std::mem::take(&mut self.counted).into_iter().for_each(|(value, count)| best.offer(value, count));
            return;
        }
        let threshold = lock(best).threshold();
        // Two small filters leave fewer than one large one, and each stays in the cache.
        let kept = prefilter(&self.room[..self.used], hash, filter, threshold);
        let mut kept = prefilter(&kept, Hash(hash.0.rotate_left(32) | 1), filter, threshold);
        kept.sort_unstable();
        let mut best = lock(best);
        kept.chunk_by(|a, b| a == b).for_each(|run| best.offer(run[0], run.len() as u64));
    }
}

/// The values that could pass `threshold`. Counting by a finer hash, in two bits a cell,
/// spares the sort nearly all the values that occur once.
#[inline(never)]
fn prefilter(values: &[u64], hash: Hash, filter: &mut Vec<u8>, threshold: (Reverse<u64>, u64)) -> Vec<u64> {
    const CELL_BITS: u32 = 20;
    filter.clear();
    filter.resize((values.len() * 4).next_power_of_two().min(1 << CELL_BITS >> 2), 0);
    let (mask, filter) = (filter.len() - 1, &mut filter[..]);
    let cell = |value: u64| (hash.of(value) >> (64 - BUCKET_BITS - CELL_BITS)) as usize;
    let place = |cell: usize| (cell >> 2 & mask, cell % 4 * 2);
    // The low bit says "seen", the high one "seen again".
    let mut cells = [0; BATCH];
    for values in values.chunks(BATCH) {
        cells.iter_mut().zip(values).for_each(|(slot, value)| *slot = cell(*value) as u32);
        for (byte, shift) in cells[..values.len()].iter().map(|cell| place(*cell as usize)) {
            filter[byte] |= 1 << shift | (filter[byte] & 1 << shift) << 1;
        }
    }
    let lowest_single = match threshold {
        (Reverse(0), _) => return values.to_vec(),
        (Reverse(1), last) => last,
        _ => 0,
    };
    let mut kept = Vec::new();
    let could_pass = |value| {
        let (byte, shift) = place(cell(value));
        (filter[byte] & 2 << shift != 0) | (value < lowest_single)
    };
    each_chosen(values, could_pass, |_, value| kept.push(value));
    kept
}

struct Counter<'a> {
    values: &'a Values<'a>,
    progress: &'a Progress,
    hash: Hash,
    /// The value that each slot counts exactly.
    candidates: Box<[u64; CANDIDATES]>,
}

/// The `size` most frequent values with their counts, best first, and the number of all values.
pub(super) fn rank(
    values: &Values,
    size: usize,
    budget: Budget,
    progress: &Progress,
) -> Result<(Vec<(u64, u64)>, u64)> {
    let hash = Hash(RandomState::new().hash_one(0) | 1);
    let mut counter = Counter { values, progress, hash, candidates: Box::new([0; CANDIDATES]) };
    counter.pick_candidates(budget.sample)?;
    values.unreadable.store(0, Relaxed);
    let mut counts = counter.count()?;
    let unreadable = values.unreadable.load(Relaxed);
    if values.member.is_none() {
        counts[hash.slot(0)] += values.words.in_holes;
    }
    let total = counts.iter().sum();
    let (exact, totals) = counts.split_at(CANDIDATES);
    let mut best = Best { size, heap: BinaryHeap::new() };
    counter.candidates.iter().zip(exact).for_each(|(value, count)| best.offer(*value, *count));

    let mut waiting: Vec<usize> = (0..BUCKETS).filter(|bucket| totals[*bucket] > 0).collect();
    waiting.sort_unstable_by_key(|bucket| totals[*bucket]);
    // Any bucket's distinct values fit a bin several times over.
    let capacity = budget.bin.max((4 * totals.iter().sum::<u64>() / BUCKETS as u64) as usize);
    let (best, mut store) = (Mutex::new(best), Vec::new());
    for pass in 2.. {
        let Reverse(least) = lock(&best).threshold().0;
        waiting.retain(|bucket| totals[*bucket] >= least);
        if waiting.is_empty() || size == 0 {
            break;
        }
        let (routes, loads) = plan(&mut waiting, totals, capacity, budget.pass);
        let bins = make_bins(&mut store, &loads, capacity);
        progress.begin(format!("counting rarer words, pass {pass}"), values.words.pieces.len() as u64);
        counter.gather(&routes, &bins)?;
        in_parallel(bins.len(), MOST_THREADS, Vec::new, |filter, index| {
            lock(&bins[index]).offer_all(hash, filter, &best);
            Ok(())
        })?;
    }
    values.unreadable.store(unreadable, Relaxed);
    let ranked = std::mem::take(&mut lock(&best).heap).into_sorted_vec();
    Ok((ranked.into_iter().map(|(Reverse(count), value)| (value, count)).collect(), total))
}

/// Divides `store`, which serves every pass.
fn make_bins<'a>(store: &'a mut Vec<u64>, loads: &[usize], capacity: usize) -> Vec<Mutex<Bin<'a>>> {
    let rooms = loads.iter().map(|load| capacity.min(*load));
    if rooms.clone().sum::<usize>() > store.len() {
        // The old one goes first, so that the two are never held at once.
        *store = Vec::new();
        *store = vec![0; rooms.clone().sum()];
        prefer_huge_pages(store);
    }
    let mut rest = &mut store[..];
    let bin = |room| Mutex::new(Bin { room, used: 0, counted: HashMap::default() });
    rooms.filter_map(|room| rest.split_off_mut(..room)).map(bin).collect()
}

/// Takes the fullest buckets that one pass has room for. Returns each bucket's bin, counted from 1,
/// and each bin's load.
fn plan(waiting: &mut Vec<usize>, totals: &[u64], capacity: usize, room: usize) -> (Vec<u16>, Vec<usize>) {
    let (mut routes, mut loads, mut spent) = (vec![0; BUCKETS], Vec::<usize>::new(), 0);
    while let Some(&bucket) = waiting.last() {
        let total = usize::try_from(totals[bucket]).unwrap_or(usize::MAX);
        match loads.last_mut() {
            Some(load) if load.saturating_add(total) <= capacity => *load += total,
            _ if spent >= room => break,
            _ => {
                // A bin that overflows keeps a hash table too.
                spent += if total > capacity { 3 * capacity } else { capacity };
                loads.push(total);
            }
        }
        routes[bucket] = loads.len() as u16;
        waiting.pop();
    }
    (routes, loads)
}

impl Counter<'_> {
    fn pick_candidates(&mut self, sample: usize) -> Result<()> {
        let pieces = self.values.words.pieces.len();
        let (mut seen, mut buffer) = (HashMap::<u64, u32>::default(), Buffer::default());
        for piece in (0..pieces).step_by(pieces / 2048 + 1) {
            let most = sample * (256 / pieces).max(1);
            self.values.visit(piece, most, &mut buffer, |value| *seen.entry(value).or_default() += 1)?;
        }
        let mut seen = Vec::from_iter(seen);
        seen.sort_unstable_by_key(|(_, count)| *count);
        // Zero goes last, to keep its slot: the holes are added there. It also marks unused slots,
        // where no zero can arrive.
        for value in seen.into_iter().map(|(value, _)| value).chain([0]) {
            self.candidates[self.hash.slot(value)] = value;
        }
        Ok(())
    }

    /// The count of each candidate, then the total of each bucket.
    fn count(&self) -> Result<Vec<u64>> {
        let (hash, candidates, pieces) = (self.hash, &*self.candidates, self.values.words.pieces.len());
        self.progress.begin("counting words", pieces as u64);
        let new_state = || (vec![0u64; CANDIDATES + BUCKETS], Buffer::default());
        let states = in_parallel(pieces, MOST_THREADS, new_state, |(counts, buffer), piece| {
            self.progress.advance(1);
            let counts = &mut counts[..CANDIDATES + BUCKETS];
            self.values.visit(piece, usize::MAX, buffer, |value| {
                let (slot, bucket) = (hash.slot(value), CANDIDATES + hash.bucket(value));
                counts[std::hint::select_unpredictable(candidates[slot] == value, slot, bucket)] += 1;
            })
        })?;
        Ok((0..CANDIDATES + BUCKETS).map(|at| states.iter().map(|(counts, _)| counts[at]).sum()).collect())
    }

    /// Puts the values of the routed buckets into their bins.
    fn gather(&self, routes: &[u16], bins: &[Mutex<Bin>]) -> Result<()> {
        let pieces = self.values.words.pieces.len();
        let new_state = || (WriteBuffers::new(self.hash, routes, bins.len()), Buffer::default());
        let states = in_parallel(pieces, MOST_THREADS, new_state, |(pending, buffer), piece| {
            self.progress.advance(1);
            self.values.visit_batches(piece, buffer, |values| pending.take(values, &self.candidates, bins))
        })?;
        for (pending, _) in states {
            for ((bin, values), held) in bins.iter().zip(&pending.values).zip(pending.held) {
                lock(bin).add(&values[..held.into()]);
            }
        }
        Ok(())
    }
}

/// One thread's values on their way to the bins.
struct WriteBuffers<'a> {
    hash: Hash,
    routes: &'a [u16],
    /// A bit for each routed bucket. Unlike `routes`, it fits the fastest cache.
    routed: Box<[u64; BUCKETS / 64]>,
    values: Vec<[u64; STAGED]>,
    held: Vec<u8>,
    /// The routed values of one batch, and their routes.
    chosen: ([u64; BATCH], [u16; BATCH]),
}

impl<'a> WriteBuffers<'a> {
    fn new(hash: Hash, routes: &'a [u16], bins: usize) -> Self {
        let bits =
            |routes: &[u16]| routes.iter().rev().fold(0, |bits, route| bits << 1 | u64::from(*route != 0));
        let routed = Box::new(std::array::from_fn(|index| bits(&routes[index * 64..][..64])));
        Self {
            hash,
            routes,
            routed,
            values: vec![[0; STAGED]; bins],
            held: vec![0; bins],
            chosen: ([0; BATCH], [0; BATCH]),
        }
    }

    #[inline(never)]
    fn take(&mut self, values: &[u64], candidates: &[u64; CANDIDATES], bins: &[Mutex<Bin>]) {
        let (hash, routed, routes) = (self.hash, &*self.routed, &self.routes[..BUCKETS]);
        let is_routed = |value| routed[hash.bucket(value) / 64] >> (hash.bucket(value) % 64) & 1 != 0;
        let ((chosen, chosen_routes), mut count) = (&mut self.chosen, 0);
        each_chosen(values, is_routed, |_, value| {
            chosen[count % BATCH] = value;
            count += 1;
        });
        // Separate loops, because a store whose address takes long to work out holds up the loads after it.
        for (route, &value) in chosen_routes.iter_mut().zip(&chosen[..count]) {
            *route = routes[hash.bucket(value)] * u16::from(candidates[hash.slot(value)] != value);
        }
        let (staged, held) = (&mut self.values[..], &mut self.held[..]);
        for (&value, route) in chosen[..count].iter().zip(&*chosen_routes).filter(|(_, route)| **route != 0) {
            let bin = usize::from(*route) - 1;
            let place = usize::from(held[bin]) % STAGED;
            staged[bin][place] = value;
            prefetch(&staged[bin][(place + 8) % STAGED]);
            held[bin] = ((place + 1) % STAGED) as u8;
            if place == STAGED - 1 {
                lock(&bins[bin]).add(&staged[bin]);
            }
        }
    }
}
