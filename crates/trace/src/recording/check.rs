//! Looks at which pages the live blocks lie on.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use heaptrace_os::memory::pages::Pagemap;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Checked, Kind, Site};

use super::{Excuses, Process, Recording};
use crate::ledger::{Amount, ProcessLedger, SPAN};

/// For all processes together. One that it does not suffice for gets no resident figures.
const LONGEST_LOOK: Duration = Duration::from_secs(2);

/// What a profile is to have besides the figures of the books.
#[derive(Default)]
pub struct Checks {
    pub resident: bool,
    /// With `--check-leaks`.
    pub leaks: Option<Excuses>,
}

/// What was found for each site of a process, by its number.
pub(super) struct Findings {
    checked: Vec<Checked>,
    extents: Vec<Vec<std::ops::Range<u64>>>,
}

impl Recording {
    pub(super) fn check(
        &self,
        process: &Process,
        books: &ProcessLedger,
        born_by_ms: Option<u64>,
        checks: &Checks,
        begun: Instant,
    ) -> Findings {
        let (sites, sampling) = (books.sites().len(), self.settings.sampling);
        let mut findings = Findings { checked: vec![Checked::default(); sites], extents: Vec::new() };
        let blocks = || books.placed_blocks().filter(|(_, block)| Some(block.born_ms()) <= born_by_ms);
        if !checks.resident || !self.settings.track_free {
            return findings;
        }
        if self.settings.measure == Measure::Pages {
            findings.extents.resize(sites, Vec::new());
            blocks().for_each(|(start, block)| {
                findings.extents[block.site as usize].push(start..start + block.size())
            });
            return findings;
        }
        let Some(pagemap) = process.exited_ns.is_none().then(|| Pagemap::of_pid(process.pid)).flatten()
        else {
            return findings;
        };
        let (mut spans, mut sums) = (HashMap::default(), vec![0; sites]);
        for (start, block) in blocks() {
            let (end, mut resident) = (start.saturating_add(block.size()), 0);
            for span in start / SPAN..end.div_ceil(SPAN) {
                let read = || {
                    (begun.elapsed() < LONGEST_LOOK)
                        .then(|| pagemap.resident(span * SPAN..(span + 1) * SPAN).ok())
                        .flatten()
                };
                let Some(runs) = spans.entry(span).or_insert_with(read) else { return findings };
                let overlapping = runs[runs.partition_point(|run| run.end <= start)..]
                    .iter()
                    .take_while(|run| run.start < end);
                resident += overlapping.map(|run| run.end.min(end) - run.start.max(start)).sum::<u64>();
            }
            let stands_for = u128::from(Amount::of(block.size(), sampling).bytes);
            sums[block.site as usize] +=
                (stands_for * u128::from(resident) / u128::from(block.size().max(1))) as u64;
        }
        findings.checked.iter_mut().zip(sums).for_each(|(checked, sum)| checked.resident_bytes = Some(sum));
        findings
    }
}

impl Findings {
    pub fn describe(&mut self, number: usize, books: &ProcessLedger, site: &mut Site) {
        site.checked = self.checked[number];
        site.extents = self.extents.get_mut(number).map(std::mem::take).unwrap_or_default();
        site.kind =
            (books.copied_bytes(number as u32) > site.totals.alloc_bytes / 2).then_some(Kind::CopyOnWrite);
    }
}
