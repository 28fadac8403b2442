//! What crosses the boundary between heaptrace and its probes, and the logic that both sides run.

#![cfg_attr(not(test), no_std)]

pub mod event;
pub mod exit;
pub mod functions;
pub mod gate;
pub mod guard;
pub mod offsets;
#[cfg(not(target_arch = "bpf"))]
pub mod preload;
pub mod probe;
pub mod python;
#[cfg(not(target_arch = "bpf"))]
pub mod recorder;
pub mod rule;
pub mod runtime;
pub mod sampling;
pub mod shared;
pub mod state;

/// The most frames that one stack can keep.
pub const MAX_FRAMES: usize = 512;

/// The most turns that a loop in the probes may take.
pub const MOST_REPEATS: u32 = 1 << 17;

/// Spreads the bits of `value` over a running hash. For a given hash, no two values collide.
#[inline(always)]
pub const fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}
