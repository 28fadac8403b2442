//! What `--check-leaks` found, or why it found nothing, for each process.

use std::collections::BTreeMap;

use super::{Process, Recording};
use crate::caveat::Caveat;
use crate::census::objects::Leaks;
use crate::ledger::{Amount, ProcessLedger};
use crate::model::{Checked, LostBlock, LostBlocks};

/// By pid, why a process could not be held at its exit.
pub type Excuses = BTreeMap<u32, String>;

#[derive(Default)]
pub enum LeakCheck {
    #[default]
    NotMade,
    Failed(String),
    Made(Unreachable),
}

/// The blocks of a process that nothing points to.
pub struct Unreachable {
    /// `None` for one that is not in the books. It may still point to one that is.
    blocks: Vec<Option<Lost>>,
    pointers: Vec<[u32; 2]>,
    doubt: Option<String>,
}

#[derive(Clone, Copy)]
struct Lost {
    site: u32,
    born_ms: u64,
    amount: Amount,
}

impl LeakCheck {
    fn made(&self) -> Option<&Unreachable> {
        if let Self::Made(found) = self { Some(found) } else { None }
    }

    pub(super) fn is_made(&self) -> bool {
        self.made().is_some()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.made().iter().flat_map(|found| found.blocks.iter().flatten()).map(|it| it.amount.bytes).sum()
    }

    /// The figures of each site, given its live bytes. Only blocks that were born by `born_by_ms` count.
    pub(super) fn by_site(&self, live: impl Iterator<Item = u64>, born_by_ms: Option<u64>) -> Vec<Checked> {
        let Some(found) = self.made() else {
            return live
                .map(|bytes| Checked { unchecked_bytes: Some(bytes), ..Checked::default() })
                .collect();
        };
        let mut sums = vec![Amount::default(); live.count()];
        for block in found.blocks.iter().flatten().filter(|block| Some(block.born_ms) <= born_by_ms) {
            sums[block.site as usize] += block.amount;
        }
        sums.into_iter().map(|sum| Checked::unreachable(sum.count(), sum.bytes)).collect()
    }

    /// `None` if no lost block points to another. `listed` has each site's place in the profile.
    pub(super) fn graph(&self, listed: &[Option<u32>], born_by_ms: Option<u64>) -> Option<LostBlocks> {
        let found = self.made().filter(|found| !found.pointers.is_empty())?;
        let block = |block: &Option<Lost>| {
            let Lost { site, born_ms, amount } = (*block)?;
            let amount = if Some(born_ms) <= born_by_ms { amount } else { Amount::default() };
            Some(LostBlock { site: listed[site as usize]?, count: amount.count(), bytes: amount.bytes })
        };
        Some(LostBlocks {
            blocks: found.blocks.iter().map(block).collect(),
            pointers: found.pointers.clone(),
        })
    }
}

impl Recording {
    /// The running processes that have live blocks or are targets, and have had no check, in order.
    pub fn unchecked(&self) -> Vec<u32> {
        let has_blocks = |pid| self.ledger.books.get(&pid).is_some_and(has_live_blocks);
        let unchecked = self.processes.values().filter(|it| matches!(it.leaks, LeakCheck::NotMade));
        let mut pids: Vec<u32> =
            unchecked.filter(|it| it.is_target || has_blocks(it.pid)).map(|it| it.pid).collect();
        pids.sort_unstable();
        pids
    }

    /// Every call that the process made before the census must be in the books.
    pub fn add_leak_check(&mut self, pid: u32, leaks: anyhow::Result<Leaks>) {
        let (Some(process), Some(books)) = (self.processes.get_mut(&pid), self.ledger.books.get(&pid)) else {
            return;
        };
        process.leaks = match (other_allocator(process), leaks) {
            // A block that the books have for live may have been freed since, and its address taken by another.
            _ if self.stopwatch.is_stopped() => LeakCheck::Failed("the trace had ended early".into()),
            (Some(name), _) => {
                LeakCheck::Failed(format!("it uses {name}, and the check needs glibc's malloc"))
            }
            (None, Err(error)) => LeakCheck::Failed(format!("{error:#}")),
            (None, Ok(Leaks { addresses, pointers, doubt })) => {
                let mut blocks = vec![None; addresses.len()];
                for (address, block) in books.placed_blocks() {
                    if let Ok(index) = addresses.binary_search(&address) {
                        let amount = Amount::of(block.size(), self.settings.sampling);
                        blocks[index] = Some(Lost { site: block.site, born_ms: block.born_ms(), amount });
                    }
                }
                LeakCheck::Made(Unreachable { blocks, pointers, doubt })
            }
        };
    }

    /// Names the first few processes whose check is missing or in doubt, and counts the rest.
    pub(super) fn leak_caveats(&self, excuses: &Excuses) -> Vec<Caveat> {
        const MOST_NAMED: usize = 5;
        let (mut excuses, mut reasons, mut doubts) = (excuses.clone(), Vec::new(), Vec::new());
        let mut unexplained = self.exited.folded.unchecked;
        for (process, books) in self.all_books() {
            let (pid, excuse) = (process.pid, excuses.remove(&process.pid));
            match &process.leaks {
                LeakCheck::NotMade if excuse.is_some() => reasons.extend(excuse.map(|reason| (pid, reason))),
                LeakCheck::Failed(reason) if process.is_target || has_live_blocks(books) => {
                    reasons.push((pid, reason.clone()));
                }
                _ if !has_live_blocks(books) => {}
                LeakCheck::Made(found) => {
                    doubts.extend(found.doubt.clone().map(|warning| Caveat::CheckInDoubt { pid, warning }));
                }
                _ => unexplained += 1,
            }
        }
        // No call of these was seen, which need not mean that they made none.
        reasons.extend(excuses);
        unexplained += reasons.len().saturating_sub(MOST_NAMED) as u64;
        let more_doubts = doubts.len().saturating_sub(MOST_NAMED) as u64;
        let named =
            reasons.into_iter().take(MOST_NAMED).map(|(pid, reason)| Caveat::NotChecked { pid, reason });
        named
            .chain(Caveat::unless_zero(Caveat::ExitedUnchecked, unexplained))
            .chain(doubts.into_iter().take(MOST_NAMED))
            .chain(Caveat::unless_zero(|more| Caveat::More(Some(more)), more_doubts))
            .collect()
    }
}

pub(super) fn has_live_blocks(books: &ProcessLedger) -> bool {
    books.sites().iter().any(|site| site.live != Amount::default())
}

/// The census knows only glibc's blocks.
fn other_allocator(process: &Process) -> Option<&'static str> {
    let has_own_heap = |name: &&str| {
        ["jemalloc", "tcmalloc", "mimalloc", "musl", "tbb"].iter().any(|it| name.to_lowercase().contains(it))
    };
    process.allocators.iter().copied().find(has_own_heap)
}
