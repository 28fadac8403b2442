//! What a gate in the target tells its recorder, or the probe on its marker.
//!
//! The marker gets a block and the address of a [`Note`]. A block alone is about to be freed. With a
//! note, it is about to be resized. A note alone is that of a call which has returned.

use bytemuck::{Pod, Zeroable};

use crate::event::kind;
use crate::probe::Cookie;
use crate::sampling::next_distance;

/// The frame in which the gate waits for an allocator's function. The caller's stack begins where it ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Note {
    /// While the call is under way, [`UNDER_WAY`] xor the note's address.
    pub mark: u64,
    /// The bits of [`state`].
    pub state: u64,
    pub cookie: u64,
    pub size: u64,
    /// The 32 random bits by which the gate chose the call, or all ones if it did not.
    pub draw: u64,
    /// The block to resize.
    pub block: u64,
    /// Where the function stores its block, if it does.
    pub out: u64,
    /// The new block.
    pub address: u64,
    pub fp: u64,
    pub return_address: u64,
}

impl Note {
    /// The call has given a block, and its draw holds. `mean` is zero unless samples go by bytes.
    #[inline(always)]
    pub fn is_chosen(&self, mean: u64, scale: u64) -> bool {
        self.address != 0
            && self.draw >> 32 == 0
            && (mean == 0 || is_sampled(self.draw as u32, self.size, mean, scale))
    }

    /// The kind of record that the call gets, if any, and whether a block is lost because the gate's set was full.
    #[inline(always)]
    pub fn outcome(&self, is_wanted: bool, is_set_aside: bool) -> (Option<u8>, bool) {
        let is_kept = self.address == 0 && self.size != 0 && !Cookie(self.cookie).has(Cookie::ALWAYS_FREES);
        let has_room = self.state & state::NO_ROOM == 0;
        let kind = match has_room {
            true if is_wanted => Some(kind::ALLOC),
            _ if !is_set_aside => None,
            true if is_kept => Some(kind::FAILED),
            _ => Some(kind::RELEASED),
        };
        (kind, !has_room && (is_wanted || (is_kept && is_set_aside)))
    }
}

pub const UNDER_WAY: u64 = 0x6874_6761_7465_a5c3;

/// A call with a mark this near above it is nested in another. A signal's frame is larger.
pub const NESTING_BYTES: u64 = 1024;

pub mod state {
    /// The gate had the block to resize in its set.
    pub const SET_ASIDE: u64 = 1;
    /// The set had no room for a block, so its free would go unseen.
    pub const NO_ROOM: u64 = 2;
}

/// The gate passes a call whose draw is below `(size + 1) * rate(mean)`, which is a few too many.
pub const fn rate(mean: u64) -> u64 {
    (1u64 << 32).div_ceil(mean)
}

/// Keeps those that make the chance `1 - exp(-size / mean)`, as in any other trace. `scale` is the mean's.
#[inline(always)]
fn is_sampled(draw: u32, size: u64, mean: u64, scale: u64) -> bool {
    const ONE: u64 = 1 << 32;
    if size.max(1) >= mean {
        return next_distance(scale, draw) <= size.max(1);
    }
    // The series keeps its precision for small blocks, which the logarithm does not.
    let share = (size.max(1) << 32).checked_div(mean).unwrap_or(0);
    let mut factor = ONE;
    for term in (2..14).rev() {
        factor = ONE - ((share * factor) >> 32) / term;
    }
    u64::from(draw) < (share * factor) >> 32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::{MAX_SAMPLE_BYTES, scale};

    #[test]
    fn the_gate_and_the_probe_together_give_the_chance_of_any_trace() {
        for mean in [256, 100_000, 512 << 10, MAX_SAMPLE_BYTES] {
            for size in [0, 1, 24, 255, 4096, mean / 2, mean - 1, mean, 3 * mean] {
                let passed = ((size + 1) * rate(mean)).min(1 << 32);
                let step = passed.div_ceil(20_000);
                let draws = (0..passed).step_by(step as usize);
                let kept = draws.filter(|draw| is_sampled(*draw as u32, size, mean, scale(mean))).count();
                let wanted = -(-(size.max(1) as f64) / mean as f64).exp_m1() * 2f64.powi(32);
                let error = (kept as f64 * step as f64 - wanted).abs();
                assert!(error <= 1.0 + wanted * 5e-3, "{mean} {size}: {kept} of {passed}");
            }
        }
    }
}
