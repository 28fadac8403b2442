//! The memory that the gates of one process share: their settings, their random numbers and their blocks.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use heaptrace_common::gate::rate;
use heaptrace_common::recorder::Setup;
use heaptrace_os::files::ReadAt;
use heaptrace_profile::Sampling;

/// Gates share their data only if this is the same in both.
pub const LAYOUT: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Settings {
    pub min_size: u64,
    pub max_size: u64,
    /// One if sampled blocks go into the set.
    pub keeps_blocks: u64,
    /// One if every block counts as being in the set, which then stays empty. Only a recorder's gate heeds it.
    pub has_all_blocks: u64,
}

/// Where a recorder's [`Setup`] is.
pub const SETUP: u64 = 128;

/// A byte for each of [`LEVELS`], which is one once a block has gone there.
pub const USED: u64 = 64;

/// A running process has no thread-local storage to spare, so a hash of the thread pointer picks one of
/// these. Each call has a draw of its own, which stays fair when two threads share a slot.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Slot {
    /// Odd. Each call multiplies it by [`MULTIPLIER`], and takes the upper half as its draw.
    pub random: u64,
    pub calls: u64,
    /// A call is chosen if its draw is below `size * rate + base`.
    pub rate: u64,
    pub base: u64,
    /// In the first slot: the calls for small objects that are to pass before the next one has a draw.
    pub skips: i64,
    rest_of_cache_line: [u64; 3],
}

pub const SLOTS: u64 = 4096;
pub const SLOT_BITS: u32 = 10;
/// From Steele and Vigna, "Computationally easy, spectrally good multipliers".
pub const MULTIPLIER: u64 = 0xf135_7aea_2e62_a9c5;
/// For hashing: 2^64 over the golden ratio.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// For each value of bits 4 to 19 of an address, a byte that counts such blocks in the set. It sticks at 255.
/// Most frees look no further, and those of neighbouring blocks look at one cache line.
pub const FILTER: u64 = SLOTS + ((size_of::<Slot>() as u64) << SLOT_BITS);

/// A hash table of the set. A block goes into the first that has room in its bucket, so a small heap
/// touches few pages. Addresses are stored inverted, or a search for leaks would take them for pointers.
pub struct Level {
    pub offset: u64,
    pub bucket_bits: u32,
    /// The logarithm of a bucket's size in bytes.
    pub size_bits: u32,
}

const SET: u64 = FILTER + (1 << 16);
pub const LEVELS: [Level; 3] = [
    Level { offset: SET, bucket_bits: 10, size_bits: 6 },
    Level { offset: SET + (64 << 10), bucket_bits: 13, size_bits: 6 },
    Level { offset: SET + (576 << 10), bucket_bits: 13, size_bits: 8 },
];
pub const BYTES: u64 = (SET + (2624 << 10)).next_multiple_of(64 << 10);

/// Which calls a gate chooses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draws {
    None,
    Some(Sampling),
    All,
}

/// The data of one process. It is tied to the image that the process had when `memory` was opened.
pub struct Data {
    pub memory: File,
    pub address: u64,
}

impl Data {
    fn slots(&self) -> io::Result<Vec<Slot>> {
        let mut slots = vec![Slot::default(); 1 << SLOT_BITS];
        self.memory.read_exact_at(bytemuck::cast_slice_mut(&mut slots), self.address + SLOTS).map(|()| slots)
    }

    pub fn configure(&self, settings: Settings) -> io::Result<()> {
        self.memory.write_all_at(bytemuck::bytes_of(&settings), self.address)
    }

    pub fn setup(&self) -> io::Result<Setup> {
        self.memory.value_at(self.address + SETUP)
    }

    pub fn set_up(&self, setup: Setup) -> io::Result<()> {
        self.memory.write_all_at(bytemuck::bytes_of(&setup), self.address + SETUP)
    }

    /// Has every free look further.
    pub fn fill_filter(&self) -> io::Result<()> {
        self.memory.write_all_at(&[u8::MAX; (SET - FILTER) as usize], self.address + FILTER)
    }

    /// Also gives every slot a new random number.
    pub fn set_draws(&self, draws: Draws) -> io::Result<()> {
        /// With a shorter distance the product could overflow, and most calls are chosen anyway.
        const SHORTEST: u64 = 256;
        let (rate, base) = match draws {
            Draws::None => (0, 0),
            Draws::Some(Sampling::SampleBytes(mean @ SHORTEST..)) => (rate(mean), rate(mean)),
            Draws::Some(Sampling::OnlyNth(n)) => (0, ((1 << 32) + n / 2) / n.max(1)),
            Draws::Some(_) | Draws::All => (0, 1 << 32),
        };
        let (mut slots, seed) = (self.slots()?, RandomState::new().hash_one(()));
        for (index, slot) in (0..).zip(&mut slots) {
            let random = heaptrace_common::mix(heaptrace_common::mix(seed, index), seed) | 1;
            *slot = Slot { random, rate, base, ..*slot };
        }
        self.memory.write_all_at(bytemuck::cast_slice(&slots), self.address + SLOTS)
    }

    /// The allocations that have passed through the gates, but for a few that threads raced to count.
    pub fn calls(&self) -> io::Result<u64> {
        Ok(self.slots()?.iter().fold(0, |sum, slot| sum.wrapping_add(slot.calls)))
    }

    /// For gates that no call reaches. Pages that hold nothing stay untouched.
    pub fn forget_blocks(&self) -> io::Result<()> {
        const PAGE: usize = 4096;
        let used: [u8; LEVELS.len()] = self.memory.value_at(self.address + USED)?;
        let end =
            LEVELS.iter().zip(used).find(|(_, used)| *used == 0).map_or(BYTES, |(level, _)| level.offset);
        let bytes = self.memory.bytes_at(self.address + FILTER, (end - FILTER) as usize)?;
        for (page, address) in bytes.chunks(PAGE).zip((self.address + FILTER..).step_by(PAGE)) {
            if page != [0; PAGE] {
                self.memory.write_all_at(&[0; PAGE], address)?;
            }
        }
        self.memory.write_all_at(&[0; LEVELS.len()], self.address + USED)
    }
}

/// Offsets for the code generators.
pub mod at {
    use heaptrace_common::gate::Note;

    use super::*;

    macro_rules! offsets {
        ($type:ty: $($name:ident $field:ident),*) => {$(pub const $name: u32 = offset_of!($type, $field) as u32;)*};
    }
    offsets!(Settings: MIN_SIZE min_size, MAX_SIZE max_size, KEEPS_BLOCKS keeps_blocks, HAS_ALL_BLOCKS has_all_blocks);
    offsets!(Slot: RANDOM random, CALLS calls, RATE rate, BASE base, SKIPS skips);
    offsets!(Note: MARK mark, STATE state, COOKIE cookie, SIZE size, DRAW draw, BLOCK block, OUT out, ADDRESS address, FP fp);
}
