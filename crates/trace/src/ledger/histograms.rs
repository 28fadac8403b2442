//! Blocks by size and by age.

use heaptrace_profile::{Bucket, age_bucket, size_bucket};

use super::Settings;
use super::process::ProcessLedger;
use super::weight::Amount;

/// Amounts by where their bucket starts, in order.
#[derive(Clone, Debug, Default)]
pub(super) struct Histogram(Vec<(u64, Amount)>);

impl Histogram {
    fn add(&mut self, from: u64, amount: Amount) {
        match self.0.binary_search_by_key(&from, |(from, _)| *from) {
            Ok(at) => self.0[at].1 += amount,
            Err(at) => self.0.insert(at, (from, amount)),
        }
    }

    /// For a histogram that only ever gets sizes this way: each has its place, so nothing is searched.
    #[inline]
    pub fn add_size(&mut self, size: u64, amount: Amount) {
        let at = (u64::BITS - size.leading_zeros()) as usize;
        if at >= self.0.len() {
            self.0.resize(at + 1, Default::default());
        }
        self.0[at].0 = size_bucket(size).start;
        self.0[at].1 += amount;
    }

    pub fn buckets(&self) -> Vec<Bucket> {
        let used = self.0.iter().filter(|(_, amount)| *amount != Amount::default());
        used.map(|&(from, amount)| Bucket { from, count: amount.count(), bytes: amount.bytes }).collect()
    }
}

/// The live blocks of one site.
#[derive(Clone, Debug, Default)]
pub struct SiteHistograms {
    sizes: Histogram,
    ages: Histogram,
}

impl SiteHistograms {
    pub fn describe(&self, site: &mut heaptrace_profile::Site) {
        site.live_sizes = self.sizes.buckets();
        if let Some(ages) = &mut site.ages {
            ages.buckets = self.ages.buckets();
        }
    }
}

impl ProcessLedger {
    /// For each site, its live blocks that were born by `born_by_ms`, with their ages at `now_ms`.
    pub fn spreads(&self, now_ms: u64, born_by_ms: Option<u64>, settings: &Settings) -> Vec<SiteHistograms> {
        let mut spreads = vec![SiteHistograms::default(); self.sites().len()];
        for block in self.live_blocks().filter(|block| Some(block.born_ms()) <= born_by_ms) {
            let (spread, amount) =
                (&mut spreads[block.site as usize], Amount::of(block.size(), settings.sampling));
            spread.sizes.add(size_bucket(block.size()).start, amount);
            spread.ages.add(age_bucket(now_ms.saturating_sub(block.born_ms())).start, amount);
        }
        spreads
    }
}
