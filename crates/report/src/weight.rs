//! Which sites matter most, for a format that shows every figure and has no room for every site.

use std::cmp::Reverse;

use heaptrace_profile::{Metric, Site};

/// The four figures that every site has, in the order of [`figures`].
pub const METRICS: [Metric; 4] =
    [Metric::LiveBytes, Metric::LiveCount, Metric::AllocBytes, Metric::AllocCount];

/// Those of [`METRICS`], then the bytes at the peak and the unreachable bytes.
pub type Figures = [u64; 6];

pub fn figures(site: &Site) -> Figures {
    let [a, b, c, d] = METRICS.map(|metric| site.totals.get(metric));
    [a, b, c, d, site.bytes_at_peak, site.checked.unreachable_bytes.unwrap_or(0)]
}

pub fn add(sum: Figures, part: Figures) -> Figures {
    std::array::from_fn(|at| sum[at].saturating_add(part[at]))
}

/// Sorts by the greatest share that an item has of any figure.
pub fn sort<T>(items: &mut [T], figures: impl Fn(&T) -> Figures) {
    let whole = items.iter().map(&figures).fold(Figures::default(), add);
    items.sort_by_cached_key(|item| {
        let share = |(part, whole): (u64, u64)| (u128::from(part) << 40) / u128::from(whole.max(1));
        Reverse(figures(item).into_iter().zip(whole).map(share).max())
    });
}
