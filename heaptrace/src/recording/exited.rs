//! The processes that have exited. The heaviest keep their stacks and the rest only their sums, so
//! that memory stays bounded however many come and go.

use super::process::Process;
use crate::ledger::{Amount, ProcessLedger};

const MOST_PROCESSES: usize = 1000;
const MOST_SITES: usize = 100_000;
const MOST_BLOCKS: usize = 4_000_000;
/// These are kept however large they are.
const ALWAYS_KEPT: usize = 8;

struct Entry {
    process: Process,
    books: ProcessLedger,
    /// Live bytes, then bytes allocated.
    weight: (u64, u64),
}

#[derive(Default)]
pub struct Exited {
    /// Heaviest first.
    kept: Vec<Entry>,
    pub folded: Folded,
    /// Over `kept` and `folded`.
    pub allocated: Amount,
    pub live: Amount,
}

/// The sums of the processes that are no longer listed.
#[derive(Default)]
pub struct Folded {
    pub processes: u64,
    pub site: crate::ledger::Site,
}

impl Exited {
    pub fn add(&mut self, process: Process, books: ProcessLedger) {
        let sum = books.sum();
        if sum.allocated == Amount::default() && !process.is_target {
            return;
        }
        self.allocated += sum.allocated;
        self.live += sum.live;
        let weight = if process.is_target { (u64::MAX, 0) } else { (sum.live.bytes, sum.allocated.bytes) };
        let place = self.kept.partition_point(|entry| entry.weight >= weight);
        self.kept.insert(place, Entry { process, books, weight });
        while self.is_over_budget()
            && let Some(lightest) = self.kept.pop_if(|entry| !entry.process.is_target)
        {
            self.folded.processes += 1;
            self.folded.site.merge(&lightest.books.sum());
        }
    }

    fn is_over_budget(&self) -> bool {
        let rest = || self.kept.iter().skip(ALWAYS_KEPT).map(|entry| &entry.books);
        self.kept.len() > MOST_PROCESSES
            || rest().map(|books| books.sites().len()).sum::<usize>() > MOST_SITES
            || rest().map(|books| books.table_size().0).sum::<usize>() > MOST_BLOCKS
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Process, &ProcessLedger)> {
        self.kept.iter().map(|entry| (&entry.process, &entry.books))
    }
}
