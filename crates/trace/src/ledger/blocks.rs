//! The live blocks of one process, by address.
//!
//! A table of our own, because with millions of blocks every access misses the cache: it can say where
//! an address will fall, so that the line is fetched while earlier events are handled. It takes 40 to
//! 54 bytes a block, and grows one shard at a time, so that growing needs neither a pause nor a
//! second copy.

use heaptrace_os::own::cache::{prefer_huge_pages, prefetch};

/// When a block was made is kept to the millisecond, in the bits that its size leaves free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    size_and_era: u64,
    pub site: u32,
    born_low_ms: u32,
}

impl Block {
    const SIZE_BITS: u32 = 56;

    #[inline]
    pub fn new(size: u64, site: u32, born_ms: u64) -> Self {
        let size_and_era = size.min((1 << Self::SIZE_BITS) - 1) | (born_ms >> 32) << Self::SIZE_BITS;
        Self { size_and_era, site, born_low_ms: born_ms as u32 }
    }

    #[inline]
    pub fn size(self) -> u64 {
        self.size_and_era & ((1 << Self::SIZE_BITS) - 1)
    }

    /// Since the trace began.
    #[inline]
    pub fn born_ms(self) -> u64 {
        (self.size_and_era >> Self::SIZE_BITS) << 32 | u64::from(self.born_low_ms)
    }
}

const SHARD_BITS: u32 = 5;

#[derive(Default)]
pub struct Blocks<B = Block> {
    shards: [Shard<B>; 1 << SHARD_BITS],
}

/// Open addressing with linear probing. The address zero marks a free slot.
#[derive(Default)]
struct Shard<B> {
    slots: Box<[(u64, B)]>,
    used: usize,
}

#[inline]
fn hash(address: u64) -> u64 {
    let once = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (once ^ once >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[inline]
fn shard_of(hash: u64) -> usize {
    (hash >> (64 - SHARD_BITS)) as usize
}

impl<B: Copy + Default> Blocks<B> {
    /// Gives back the block that had this address.
    #[inline]
    pub fn insert(&mut self, address: u64, block: B) -> Option<B> {
        let hash = hash(address);
        let shard = &mut self.shards[shard_of(hash)];
        if shard.used * 5 >= shard.slots.len() * 3 {
            shard.resize((shard.slots.len() * 4 / 3).max(8));
        }
        let index = shard.find(hash, address);
        let (occupant, old) = std::mem::replace(&mut shard.slots[index], (address, block));
        shard.used += usize::from(occupant == 0 && address != 0);
        (occupant != 0).then_some(old)
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<B> {
        let hash = hash(address);
        let shard = &mut self.shards[shard_of(hash)];
        if shard.used == 0 {
            return None;
        }
        let index = shard.find(hash, address);
        let (occupant, block) = shard.slots[index];
        (occupant != 0).then(|| shard.vacate(index)).map(|()| block)
    }

    pub fn get(&self, address: u64) -> Option<B> {
        let hash = hash(address);
        let shard = Some(&self.shards[shard_of(hash)]).filter(|shard| shard.used > 0)?;
        let (occupant, block) = shard.slots[shard.find(hash, address)];
        (occupant != 0).then_some(block)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.get(address).is_some()
    }

    /// Starts to fetch the memory that a later use of `address` will need.
    #[inline]
    pub fn prefetch(&self, address: u64) {
        let hash = hash(address);
        let shard = &self.shards[shard_of(hash)];
        let slot = shard.slots.as_ptr().wrapping_add(shard.home(hash)).cast::<i8>();
        (0..3).for_each(|line| prefetch(slot.wrapping_add(64 * line)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, B)> {
        self.shards.iter().flat_map(|shard| &shard.slots).copied().filter(|(address, _)| *address != 0)
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.used).sum()
    }

    pub fn table_bytes(&self) -> usize {
        self.shards.iter().map(|shard| size_of_val(&*shard.slots)).sum()
    }
}

impl<B: Copy + Default> Shard<B> {
    #[inline]
    fn home(&self, hash: u64) -> usize {
        (((hash << SHARD_BITS >> 32) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn next(&self, index: usize) -> usize {
        if index + 1 == self.slots.len() { 0 } else { index + 1 }
    }

    /// The slot that holds `address`, or the free one where it would go.
    #[inline]
    fn find(&self, hash: u64, address: u64) -> usize {
        let mut index = self.home(hash);
        while self.slots[index].0 != address && self.slots[index].0 != 0 {
            index = self.next(index);
        }
        index
    }

    /// Closes the gap by moving later entries back, so that no tombstones gather.
    #[inline]
    fn vacate(&mut self, mut gap: usize) {
        let mut index = self.next(gap);
        while self.slots[index].0 != 0 {
            let home = self.home(hash(self.slots[index].0));
            // Distances that wrap around come out huge, and still compare rightly.
            if index.wrapping_sub(home) >= index.wrapping_sub(gap) {
                self.slots[gap] = self.slots[index];
                gap = index;
            }
            index = self.next(index);
        }
        self.slots[gap].0 = 0;
        self.used -= 1;
        if self.slots.len() > 4096 && self.used < self.slots.len() / 8 {
            self.resize(self.slots.len() / 4);
        }
    }

    #[cold]
    fn resize(&mut self, slots: usize) {
        let mut new = Vec::with_capacity(slots);
        prefer_huge_pages(&mut new);
        new.resize(slots, Default::default());
        let old = std::mem::replace(&mut self.slots, new.into());
        for &(address, block) in old.iter().filter(|(address, _)| *address != 0) {
            self.slots[self.find(hash(address), address)] = (address, block);
        }
    }
}
