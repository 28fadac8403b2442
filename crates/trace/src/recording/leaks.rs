//! What `--check-leaks` found, or why it found nothing, for each process.

use std::collections::BTreeMap;
use std::ops::Range;

use heaptrace_profile::{Checked, Leaks, LostBlock, LostBlocks, Note};

use super::Recording;
use crate::ledger::Amount;

/// It keeps no address of a block in its own globals or thread-local storage, where one would pass for the program's.
const CHECKED_BY_THE_LEDGER: &str = "mimalloc";

/// By pid, why a process could not be held at its exit.
pub type UncheckedReasons = BTreeMap<u32, String>;

#[derive(Default)]
pub enum LeakCheck {
    #[default]
    NotMade,
    Failed(String),
    Made(Unreachable),
}

/// The blocks of a process that nothing points to.
pub struct Unreachable {
    /// `None` for one that is not in the ledger. It may still point to one that is.
    blocks: Vec<Option<Lost>>,
    pointers: Vec<[u32; 2]>,
    doubt: Option<String>,
    /// The live blocks of which the search could not tell.
    unchecked: Vec<Lost>,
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
        let sites = live.count();
        let sum = |blocks: &mut dyn Iterator<Item = &Lost>| {
            let mut sums = vec![Amount::default(); sites];
            blocks
                .filter(|it| Some(it.born_ms) <= born_by_ms)
                .for_each(|it| sums[it.site as usize] += it.amount);
            sums
        };
        let figures = |(lost, unchecked): (Amount, Amount)| Checked {
            unchecked_bytes: Some(unchecked.bytes.max(unchecked.count())).filter(|bytes| *bytes > 0),
            ..Checked::unreachable(lost.count(), lost.bytes)
        };
        let lost = sum(&mut found.blocks.iter().flatten());
        lost.into_iter().zip(sum(&mut found.unchecked.iter())).map(figures).collect()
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
        let unchecked = self.processes.values().filter(|it| matches!(it.leaks, LeakCheck::NotMade));
        let mut pids: Vec<u32> =
            unchecked.filter(|it| it.is_target || it.has_live_blocks()).map(|it| it.pid).collect();
        pids.sort_unstable();
        pids
    }

    /// The name of the process's allocator, unless the census can walk its heap.
    pub fn other_allocator(&self, pid: u32) -> Option<&'static str> {
        let has_own_heap = |name: &&str| {
            ["jemalloc", "tcmalloc", "mimalloc", "musl", "tbb"]
                .iter()
                .any(|it| name.to_lowercase().contains(it))
        };
        // One that rules out any check comes first.
        let names = self.processes.get(&pid)?.allocators.iter().copied();
        names.filter(has_own_heap).min_by_key(|name| *name == CHECKED_BY_THE_LEDGER)
    }

    /// The live blocks in order, for a process whose check goes by the ledger.
    pub fn blocks_to_check(&self, pid: u32) -> Option<Vec<Range<u64>>> {
        self.other_allocator(pid).filter(|name| *name == CHECKED_BY_THE_LEDGER)?;
        let placed = self.processes.get(&pid)?.ledger.placed_blocks();
        let mut blocks: Vec<_> =
            placed.map(|(start, block)| start..start.saturating_add(block.size())).collect();
        blocks.sort_unstable_by_key(|block| block.start);
        Some(blocks)
    }

    /// Every call that the process made before the census must be in the ledger.
    pub fn add_leak_check(&mut self, pid: u32, leaks: anyhow::Result<Leaks>) {
        let other = self.other_allocator(pid);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.leaks = match (other.filter(|name| *name != CHECKED_BY_THE_LEDGER), leaks) {
            // A block that the ledger has for live may have been freed since, and its address taken by another.
            _ if self.stopwatch.is_stopped() => LeakCheck::Failed("the trace had ended early".into()),
            (Some(name), _) => {
                LeakCheck::Failed(format!("it uses {name}, and the check needs glibc's malloc"))
            }
            (None, Err(error)) => LeakCheck::Failed(format!("{error:#}")),
            (None, Ok(leaks)) => {
                let (mut blocks, mut unchecked) = (vec![None; leaks.addresses.len()], Vec::new());
                for (address, block) in process.ledger.placed_blocks() {
                    let amount = Amount::of(block.size(), self.settings.sampling);
                    let lost = Lost { site: block.site, born_ms: block.born_ms(), amount };
                    match (leaks.block_at)(address).map(|start| leaks.addresses.binary_search(&start)) {
                        Some(Ok(index)) if other.is_none() => blocks[index] = Some(lost),
                        Some(Ok(_)) => unchecked.push(lost),
                        None if leaks.is_final => unchecked.push(lost),
                        _ => {}
                    }
                }
                LeakCheck::Made(Unreachable {
                    blocks,
                    pointers: leaks.pointers,
                    doubt: leaks.doubt,
                    unchecked,
                })
            }
        };
    }

    /// Names the first few processes whose check is missing or in doubt, and counts the rest.
    pub(super) fn leak_caveats(&self, known_reasons: &UncheckedReasons) -> Vec<Note> {
        const MOST_NAMED: usize = 5;
        let (mut known_reasons, mut reasons, mut doubts) = (known_reasons.clone(), Vec::new(), Vec::new());
        let mut unexplained = self.exited.folded.unchecked;
        for process in self.all_processes() {
            let (pid, known_reason) = (process.pid, known_reasons.remove(&process.pid));
            match &process.leaks {
                LeakCheck::NotMade if known_reason.is_some() => {
                    reasons.extend(known_reason.map(|reason| (pid, reason)))
                }
                LeakCheck::Failed(reason) if process.is_target || process.has_live_blocks() => {
                    reasons.push((pid, reason.clone()));
                }
                _ if !process.has_live_blocks() => {}
                LeakCheck::Made(found) if !found.unchecked.is_empty() => {
                    let reason =
                        "some are not in a heap of glibc's that could be walked, nor known to be reachable";
                    reasons.push((pid, reason.into()));
                }
                LeakCheck::Made(found) => {
                    doubts.extend(found.doubt.clone().map(|warning| Note::CheckInDoubt { pid, warning }));
                }
                _ => unexplained += 1,
            }
        }
        // No call of these was seen, which need not mean that they made none.
        reasons.extend(known_reasons);
        unexplained += reasons.len().saturating_sub(MOST_NAMED) as u64;
        let more_doubts = doubts.len().saturating_sub(MOST_NAMED) as u64;
        let named =
            reasons.into_iter().take(MOST_NAMED).map(|(pid, reason)| Note::NotChecked { pid, reason });
        named
            .chain(Note::unless_zero(Note::ExitedUnchecked, unexplained))
            .chain(doubts.into_iter().take(MOST_NAMED))
            .chain(Note::unless_zero(|more| Note::More(Some(more)), more_doubts))
            .collect()
    }
}
