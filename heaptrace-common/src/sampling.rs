//! The arithmetic of sampling by bytes, in integers, as BPF has no floating point.

/// The largest mean distance between samples that the arithmetic can hold.
pub const MAX_SAMPLE_BYTES: u64 = 1 << 30;

/// Prepares a mean distance for [`next_distance`]: `mean * ln 2`, with 8 bits of fraction.
pub const fn scale(mean: u64) -> u64 {
    (mean as f64 * core::f64::consts::LN_2 * 256.0 + 0.5) as u64
}

/// Turns a uniform `random` into the number of bytes up to and including the next sampled one.
/// The distances are exponential, so a block of `size` holds a sample with the probability
/// `1 - exp(-size / mean)`, whatever came before it.
#[inline(always)]
pub fn next_distance(scale: u64, random: u32) -> u64 {
    const FRACTION_BITS: u32 = 20;
    let zeros = (random | 1).leading_zeros();
    // A number in [1, 2) with 31 bits of fraction. Each squaring yields one bit of its logarithm.
    let mut mantissa = u64::from((random | 1) << zeros);
    let mut log = 0;
    for _ in 0..FRACTION_BITS {
        mantissa = (mantissa * mantissa) >> 31;
        let bit = mantissa >> 32;
        mantissa >>= bit;
        log = log << 1 | bit;
    }
    let negative_log = (u64::from(zeros + 1) << FRACTION_BITS) - log;
    ((scale * negative_log) >> (FRACTION_BITS + 8)) + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_follow_the_logarithm() {
        for mean in [64, 512 << 10, MAX_SAMPLE_BYTES] {
            for random in (0..=u32::MAX).step_by(1_000_003).chain([u32::MAX]) {
                let exact = -(f64::from(random | 1) / 2f64.powi(32)).ln() * mean as f64;
                let error = (next_distance(scale(mean), random) as f64 - exact).abs();
                assert!(error <= 1.1 + exact * 1e-4 + mean as f64 * 1e-6, "{mean} {random} {error}");
            }
        }
    }
}
