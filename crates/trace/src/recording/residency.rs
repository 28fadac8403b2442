//! Looks at which pages the live blocks lie on.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use heaptrace_os::memory::pages::Pagemap;
use heaptrace_profile::Site;
use heaptrace_profile::measure::Measure;

use super::{Process, Recording, UncheckedReasons};
use crate::ledger::{Amount, SPAN};

/// For all processes together. One that it does not suffice for gets no resident figures.
const LONGEST_LOOK: Duration = Duration::from_secs(2);

/// What a profile is to have besides the figures of the ledger.
#[derive(Default)]
pub struct Checks {
    pub resident: bool,
    /// Some live blocks of each site, by which to find their holder.
    pub samples: bool,
    /// With `--check-leaks`.
    pub leaks: Option<UncheckedReasons>,
}

/// Gives each of `sites`, by their numbers, an even choice of its blocks that were born by `born_by_ms`.
pub(super) fn sample_blocks(process: &Process, born_by_ms: Option<u64>, sites: &mut [Site]) {
    const SAMPLES: u64 = 32;
    let mut seen = vec![0; sites.len()];
    for (start, block) in
        process.ledger.placed_blocks().filter(|(_, block)| Some(block.born_ms()) <= born_by_ms)
    {
        let (site, seen) = (&mut sites[block.site as usize], &mut seen[block.site as usize]);
        let is_chosen = *seen % site.totals.live_count.unwrap_or(0).div_ceil(SAMPLES).max(1) == 0;
        site.samples.extend(is_chosen.then(|| start..start.saturating_add(block.size())));
        *seen += 1;
    }
}

impl Recording {
    /// Tells each of `sites`, by their numbers, where its blocks that were born by `born_by_ms` lie.
    pub(super) fn check_residency(
        &self,
        process: &Process,
        born_by_ms: Option<u64>,
        begun: Instant,
        sites: &mut [Site],
    ) {
        let blocks = process.ledger.placed_blocks().filter(|(_, block)| Some(block.born_ms()) <= born_by_ms);
        if self.settings.measure == Measure::Pages {
            return blocks.for_each(|(start, block)| {
                sites[block.site as usize].extents.push(start..start + block.size())
            });
        }
        let Some(pagemap) = process.exited_ns.is_none().then(|| Pagemap::of_pid(process.pid)).flatten()
        else {
            return;
        };
        let (mut spans, mut sums) = (HashMap::default(), vec![0; sites.len()]);
        for (start, block) in blocks {
            let (end, mut resident) = (start.saturating_add(block.size()), 0);
            for span in start / SPAN..end.div_ceil(SPAN) {
                let read = || {
                    (begun.elapsed() < LONGEST_LOOK)
                        .then(|| pagemap.resident(span * SPAN..(span + 1) * SPAN).ok())
                        .flatten()
                };
                let Some(runs) = spans.entry(span).or_insert_with(read) else { return };
                let overlapping = runs[runs.partition_point(|run| run.end <= start)..]
                    .iter()
                    .take_while(|run| run.start < end);
                resident += overlapping.map(|run| run.end.min(end) - run.start.max(start)).sum::<u64>();
            }
            let stands_for = u128::from(Amount::of(block.size(), self.settings.sampling).bytes);
            sums[block.site as usize] +=
                (stands_for * u128::from(resident) / u128::from(block.size().max(1))) as u64;
        }
        sites.iter_mut().zip(sums).for_each(|(site, sum)| site.checked.resident_bytes = Some(sum));
    }
}
