//! What one recorded block stands for.

use std::ops::{AddAssign, SubAssign};

use heaptrace_profile::Sampling;

/// Blocks and bytes. A sample stands for a fractional number of blocks, which is kept in fixed point
/// so that a free takes away exactly what its allocation added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    scaled_count: u64,
    pub bytes: u64,
}

const ONE: u64 = 1 << 12;

impl Amount {
    #[inline]
    pub fn one(size: u64) -> Self {
        Self { scaled_count: ONE, bytes: size }
    }

    /// Each sample is weighed by its own size, never by its site's average.
    #[inline]
    pub fn of(size: u64, sampling: Option<Sampling>) -> Self {
        let Some(sampling) = sampling else { return Self::one(size) };
        let weight = weight(size, sampling);
        Self {
            scaled_count: (weight * ONE as f64).round() as u64,
            bytes: (weight * size as f64).round() as u64,
        }
    }

    pub fn count(self) -> u64 {
        self.scaled_count.saturating_add(ONE / 2) / ONE
    }
}

impl AddAssign for Amount {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.scaled_count = self.scaled_count.saturating_add(more.scaled_count);
        self.bytes = self.bytes.saturating_add(more.bytes);
    }
}

impl SubAssign for Amount {
    #[inline]
    fn sub_assign(&mut self, less: Self) {
        self.scaled_count = self.scaled_count.saturating_sub(less.scaled_count);
        self.bytes = self.bytes.saturating_sub(less.bytes);
    }
}

/// One over the chance that a block of this size is sampled.
fn weight(size: u64, sampling: Sampling) -> f64 {
    match sampling {
        Sampling::OnlyNth(n) => n as f64,
        // The probes treat an empty block as one byte.
        Sampling::SampleBytes(mean) => -1.0 / (-(size.max(1) as f64) / mean as f64).exp_m1(),
    }
}

/// The Horvitz-Thompson estimate of the variance of a sum of samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variance {
    pub samples: u64,
    pub count: f64,
    pub bytes: f64,
}

impl Variance {
    pub fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.count += other.count;
        self.bytes += other.bytes;
    }

    pub fn add(&mut self, size: u64, sampling: Sampling) {
        let weight = weight(size, sampling);
        self.samples += 1;
        self.count += weight * (weight - 1.0);
        self.bytes += weight * (weight - 1.0) * (size as f64).powi(2);
    }
}
