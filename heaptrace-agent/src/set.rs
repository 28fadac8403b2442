//! The recorded blocks, where not all are. Only their frees are sent.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heaptrace_common::preload::{Channel, SET_BUCKETS};

/// Way by way, so that a few blocks touch few pages.
pub type Ways = [[AtomicU64; SET_BUCKETS]; 32];

#[inline(always)]
fn bucket(block: usize) -> usize {
    const SPREAD: usize = (0x9e37_79b9_7f4a_7c15_u64 >> (64 - usize::BITS)) as usize;
    block.wrapping_mul(SPREAD) >> (usize::BITS - SET_BUCKETS.trailing_zeros())
}

#[inline(always)]
pub fn may_hold(channel: &Channel, block: usize) -> bool {
    channel.set_masks[bucket(block)].load(Relaxed) != 0
}

/// Once a bucket has overflowed, every bucket looks full.
pub fn insert(channel: &Channel, slots: &Ways, block: usize) {
    let bucket = bucket(block);
    match channel.set_masks[bucket]
        .try_update(Acquire, Relaxed, |mask| mask.checked_add(1).map(|it| it | mask))
    {
        // The complement is no pointer to the block.
        Ok(mask) => slots[mask.trailing_ones() as usize % 32][bucket].store(!block as u64, Relaxed),
        Err(_) => {
            channel.all_frees.store(1, Relaxed);
            channel.set_masks.iter().for_each(|mask| mask.store(!0, Relaxed));
        }
    }
}

/// Whether the collector should hear that the block is going.
pub fn remove(channel: &Channel, slots: &Ways, block: usize) -> bool {
    if channel.all_frees.load(Relaxed) != 0 {
        return true;
    }
    let bucket = bucket(block);
    let mut ways = channel.set_masks[bucket].load(Relaxed);
    while ways != 0 {
        let way = ways.trailing_zeros() as usize;
        if slots[way][bucket].load(Relaxed) == !block as u64 {
            slots[way][bucket].store(0, Relaxed);
            channel.set_masks[bucket].fetch_and(!(1 << way), Release);
            return true;
        }
        ways &= ways - 1;
    }
    false
}
