//! Only the blocks that nothing points to. Nothing is named, so no file is read and a small heap takes no time.

use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_profile::units;

use super::Reading;
use super::blocks::Blocks;
use super::graph::Edge;
use crate::census::Progress;

/// The unreachable blocks of one process.
#[derive(Default)]
pub struct Leaks {
    /// In order.
    pub addresses: Vec<u64>,
    /// The pointers from one of them to another, as indexes into `addresses`.
    pub pointers: Vec<[u32; 2]>,
    /// A sentence on why the list may be wrong.
    pub doubt: Option<String>,
    /// The process can have made no block since.
    pub is_final: bool,
    searched: Blocks,
}

impl Leaks {
    /// The start of the block, reachable or not, that holds an address. `None` if the search knew of no such block.
    pub fn block_at(&self, address: u64) -> Option<u64> {
        Some(self.searched.range(self.searched.find(address)?.block()).start)
    }
}

impl Reading {
    /// For an allocator whose heap cannot be walked: the blocks, in order, are those that a trace has seen. Any mapping
    /// may be that allocator's, with the old pointers of freed blocks, so only globals and threads are roots. A block that
    /// they reach is no leak, and nothing is known of the others.
    pub fn of_listed(memory: &dyn Memory, listed: &[Range<u64>]) -> Result<Self> {
        let mut blocks = Blocks::default();
        let refused = listed.iter().filter(|it| !blocks.push(it.start, (it.end - it.start).max(1))).count();
        anyhow::ensure!(refused == 0, "some of its blocks overlap, so a free was missed");
        let mut reading = Self::of_blocks(memory, blocks, &[], Vec::new(), &Progress::default())?;
        reading.roots.drop_mappings();
        Ok(reading)
    }

    /// A pointer into the middle of a block keeps it, as it does for LeakSanitizer.
    pub fn leaks(self) -> Leaks {
        let (nodes, lists) = (&self.contents.nodes, &self.contents.lists);
        let (mut is_reached, mut pending) = (vec![false; nodes.len()], Vec::new());
        let mut reach = |edge: Edge, pending: &mut Vec<u32>| {
            if !std::mem::replace(&mut is_reached[edge.block()], true) {
                pending.push(edge.block() as u32);
            }
        };
        self.roots.edges().for_each(|edge| reach(edge, &mut pending));
        while let Some(block) = pending.pop() {
            lists.follow(block as usize, nodes[block as usize], |edge| reach(edge, &mut pending));
        }

        let (mut leaks, mut numbers) = (Leaks::default(), Vec::new());
        self.blocks.each(0..nodes.len(), |number, block| {
            if !is_reached[number] {
                numbers.push(number);
                leaks.addresses.push(block.start);
            }
        });
        for (from, &number) in (0..).zip(&numbers) {
            lists.follow(number, nodes[number], |edge| {
                leaks.pointers.extend(numbers.binary_search(&edge.block()).map(|to| [from, to as u32]));
            });
        }
        let unread = self.contents.unread + self.roots.unread;
        leaks.doubt = self.faults.into_iter().next().or_else(|| (unread > 0).then(|| unread_warning(unread)));
        Leaks { searched: self.blocks, ..leaks }
    }
}

pub(super) fn unread_warning(bytes: u64) -> String {
    format!("{} of memory could not be read, so what it points to looks unreachable.", units::bytes(bytes))
}
