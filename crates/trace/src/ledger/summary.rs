//! The live blocks of each site: their sum, their sizes and their ages.

use heaptrace_profile::{Ages, Bucket, age_bucket, size_bucket};

use super::Settings;
use super::process::ProcessLedger;
use super::weight::{Amount, Variance};

/// Amounts by where their bucket starts, in order.
#[derive(Clone, Debug, Default)]
pub struct Histogram(Vec<(u64, Amount)>);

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

/// What a pass over the live blocks tells about one site.
#[derive(Clone, Debug, Default)]
pub struct LiveSummary {
    pub amount: Amount,
    pub variance: Variance,
    pub sizes: Histogram,
    pub by_age: Histogram,
    /// The ages of the oldest and the newest.
    pub ages_ms: Option<(u64, u64)>,
}

impl LiveSummary {
    pub fn ages(&self) -> Option<Ages> {
        self.ages_ms.map(|(oldest_ms, newest_ms)| Ages {
            oldest_ms,
            newest_ms,
            buckets: self.by_age.buckets(),
        })
    }
}

impl ProcessLedger {
    /// For each site, its live blocks that were born by `born_by_ms`, with their ages at `now_ms`.
    pub fn summarize(&self, now_ms: u64, born_by_ms: Option<u64>, settings: &Settings) -> Vec<LiveSummary> {
        let mut summaries = vec![LiveSummary::default(); self.sites().len()];
        for block in self.live_blocks().filter(|block| Some(block.born_ms()) <= born_by_ms) {
            let live = &mut summaries[block.site as usize];
            let (amount, age) =
                (Amount::of(block.size(), settings.sampling), now_ms.saturating_sub(block.born_ms()));
            live.amount += amount;
            live.sizes.add(size_bucket(block.size()).start, amount);
            live.by_age.add(age_bucket(age).start, amount);
            live.ages_ms =
                Some(live.ages_ms.map_or((age, age), |(oldest, newest)| (oldest.max(age), newest.min(age))));
            if let Some(sampling) = settings.sampling {
                live.variance.add(block.size(), sampling);
            }
        }
        summaries
    }
}
