//! Only the blocks that nothing points to. Nothing is named, so no file is read and a small heap takes no time.

use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_profile::units;

use super::Reading;
use super::blocks::Blocks;
use super::contents::Contents;
use super::graph::Graph;
use crate::Progress;
use crate::census::{self, Unreachable};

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
        Some(self.searched.range(self.searched.find(address)?.object()).start)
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

    pub fn leaks(self) -> Leaks {
        let Self { blocks, contents: Contents { objects, lists, .. }, roots, faults, .. } = self;
        let Unreachable { addresses, references, unread } =
            census::unreachable(Graph { roots: roots.unnamed(), objects, blocks: &blocks, lists });
        let doubt = faults.into_iter().next().or_else(|| {
            let unread = (unread > 0).then(|| units::bytes(unread))?;
            Some(format!("{unread} of memory could not be read, so what it points to looks unreachable."))
        });
        Leaks { addresses, pointers: references, doubt, is_final: false, searched: blocks }
    }
}
