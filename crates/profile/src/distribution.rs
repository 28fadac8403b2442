//! Blocks by size and by age, and `--min-age` on a saved profile.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::figures::less;
use super::{Note, Profile, Site, Totals};
use crate::units::duration;

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Where the age buckets start: the times that people type after `--min-age`.
#[rustfmt::skip]
const AGES_MS: &[u64] = &[
    0, 100, 200, 500, SECOND, 2 * SECOND, 3 * SECOND, 5 * SECOND, 10 * SECOND, 15 * SECOND, 20 * SECOND, 30 * SECOND,
    MINUTE, 2 * MINUTE, 3 * MINUTE, 5 * MINUTE, 10 * MINUTE, 15 * MINUTE, 20 * MINUTE, 30 * MINUTE,
    HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY,
];

/// The blocks whose size or age is at least `from`, and less than where the next bucket would start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub from: u64,
    pub count: u64,
    pub bytes: u64,
}

impl Bucket {
    /// Adds to a list that is ordered by `from`.
    pub fn add_all(list: &mut Vec<Self>, more: &[Self]) {
        for bucket in more {
            match list.binary_search_by_key(&bucket.from, |known| known.from) {
                Ok(at) => {
                    list[at].count = list[at].count.saturating_add(bucket.count);
                    list[at].bytes = list[at].bytes.saturating_add(bucket.bytes);
                }
                Err(at) => list.insert(at, *bucket),
            }
        }
    }
}

/// From one power of two to the next. Zero has a bucket of its own.
#[inline]
pub fn size_bucket(size: u64) -> Range<u64> {
    size.checked_ilog2().map_or(0..1, |log| 1 << log..(1u64 << log).saturating_mul(2))
}

pub fn age_bucket(age_ms: u64) -> Range<u64> {
    let next = AGES_MS.partition_point(|from| *from <= age_ms);
    AGES_MS[next - 1]..AGES_MS.get(next).copied().unwrap_or(u64::MAX)
}

impl Profile {
    /// Takes the blocks that are not known to be `min_age` old out of the live figures. A note says
    /// how much the recorded buckets left in doubt.
    pub fn keep_older_than(&mut self, min_age: Duration) -> Result<()> {
        let limit = u64::try_from(min_age.as_millis()).unwrap_or(u64::MAX);
        let saved = self.method.capture.min_age_ms;
        ensure!(self.method.tracked_frees, "it has no live blocks, so no ages; record with --track-free");
        ensure!(
            limit >= saved,
            "it was saved without the blocks younger than {}; ask for at least that",
            duration(Duration::from_millis(saved))
        );
        if limit == saved {
            return Ok(());
        }
        ensure!(
            self.view.base.is_none(),
            "it is a difference, which has no ages; use the two profiles with --base"
        );
        let omitted_live = self.view.omitted.iter().any(|omitted| omitted.totals.live_count != Some(0));
        ensure!(!omitted_live, "it was saved without some sites, whose ages are unknown; save all of them");

        let has_ages = |site: &Site| site.ages.as_ref().is_some_and(|ages| !ages.buckets.is_empty());
        // Pid 0, the sum of the processes that are no longer listed, has a note that it has no ages.
        let mut with_blocks =
            self.sites.iter().filter(|site| site.pid != 0 && site.totals.live_count != Some(0));
        ensure!(with_blocks.all(has_ages), "it does not record the ages of its blocks; trace with --min-age");

        let mut young = HashMap::<u32, Totals>::default();
        let mut in_doubt = 0u64;
        for site in self.sites.iter_mut().filter(|site| has_ages(site)) {
            let mut ages = site.ages.take().unwrap_or_default();
            if ages.newest_ms >= limit {
                site.ages = Some(ages);
                continue;
            }
            for bucket in ages.buckets.extract_if(.., |bucket| bucket.from < limit) {
                if age_bucket(bucket.from).end > limit && ages.oldest_ms >= limit {
                    in_doubt = in_doubt.saturating_add(bucket.bytes);
                }
            }
            // Buckets of estimates are rounded one by one, so their sum can pass the site's figure.
            let sum = |of: fn(&Bucket) -> u64| ages.buckets.iter().map(of).fold(0, u64::saturating_add);
            let mut gone = Totals { alloc_count: 0, alloc_bytes: 0, ..site.totals };
            gone.live_count = less(gone.live_count, Some(sum(|bucket| bucket.count)));
            gone.live_bytes = less(gone.live_bytes, Some(sum(|bucket| bucket.bytes)));
            young.entry(site.pid).or_default().absorb(&gone);
            site.totals.remove(&gone);
            self.measured.totals.remove(&gone);
            (site.change, site.live_sizes) = (None, Vec::new());
            if let Some(newest) = ages.buckets.first() {
                ages.newest_ms = newest.from;
                site.ages = Some(ages);
            }
        }
        for process in &mut self.processes {
            process.totals.remove(&young.remove(&process.pid).unwrap_or_default());
        }
        // These were not saved by age.
        if self.totals.checked.unreachable_bytes.is_some() {
            self.notes.push(Note::LeaksHaveNoAges);
        }
        self.totals.checked = Default::default();
        self.sites.iter_mut().for_each(|site| site.checked = Default::default());
        (self.method.capture.min_age_ms, self.view.change) = (limit, None);
        if in_doubt > 0 {
            let exact = Duration::from_millis(age_bucket(limit).start);
            self.notes.push(Note::AgesInRanges(in_doubt, min_age, exact));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Ages;
    use crate::testing::{profile, site};

    fn aged(seconds: &[u64]) -> Site {
        let mut ages = Ages {
            newest_ms: seconds[0] * 1000,
            oldest_ms: seconds[seconds.len() - 1] * 1000,
            buckets: Vec::new(),
        };
        for age in seconds {
            Bucket::add_all(
                &mut ages.buckets,
                &[Bucket { from: age_bucket(age * 1000).start, count: 1, bytes: 100 }],
            );
        }
        Site { ages: Some(ages), ..site(seconds.len() as u64, "f:1") }
    }

    fn older_than(seconds: u64) -> Profile {
        let mut saved = profile([aged(&[1, 35, 50, 70]), aged(&[45, 55]), aged(&[31, 32])]);
        saved.keep_older_than(Duration::from_secs(seconds)).unwrap();
        saved
    }

    #[test]
    fn a_bucket_boundary_is_exact() {
        let kept = older_than(30);
        assert_eq!((kept.totals.live_count, kept.processes[0].totals.live_bytes), (Some(7), Some(700)));
        assert!(kept.notes.is_empty());
    }

    #[test]
    fn between_boundaries_only_sure_blocks_count_and_the_doubt_is_stated() {
        let kept = older_than(40);
        let live: Vec<_> = kept.sites.iter().map(|site| site.totals.live_count.unwrap()).collect();
        assert_eq!(live, [1, 2, 0]);
        assert_eq!(kept.notes, [Note::AgesInRanges(200, Duration::from_secs(40), Duration::from_secs(30))]);
    }

    #[test]
    fn what_was_not_saved_is_refused() {
        assert!(older_than(30).keep_older_than(Duration::from_secs(5)).is_err());
        assert!(profile([site(1, "f:1")]).keep_older_than(Duration::from_secs(5)).is_err());
    }

    #[test]
    fn buckets_cover_every_value() {
        assert_eq!([0, 1, 4095, u64::MAX].map(size_bucket), [0..1, 1..2, 2048..4096, 1 << 63..u64::MAX]);
        assert_eq!([0, 1000, u64::MAX].map(age_bucket), [0..100, 1000..2000, 7 * DAY..u64::MAX]);
    }
}
