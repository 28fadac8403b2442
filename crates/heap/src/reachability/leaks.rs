//! Only the blocks that nothing points to. Nothing is named, so no file is read and a small heap takes no time.

use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_profile::{Leaks, units};

use super::Reading;
use super::blocks::Blocks;
use super::contents::Contents;
use super::graph::Graph;
use super::unreachable::unreachable;
use crate::Progress;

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

    /// `is_final` says that the process can make no more blocks.
    pub fn leaks(self, is_final: bool) -> Leaks {
        let Self { blocks, contents: Contents { objects, lists, .. }, roots, faults, .. } = self;
        let graph = Graph { roots: roots.unnamed(), blocks: &blocks, lists };
        let ((addresses, pointers), unread) = (unreachable(&graph, &objects.table), objects.unread);
        let doubt = faults.into_iter().next().or_else(|| {
            let unread = (unread > 0).then(|| units::bytes(unread))?;
            Some(format!("{unread} of memory could not be read, so what it points to looks unreachable."))
        });
        let block_at = Box::new(move |address| Some(blocks.range(blocks.find(address)?.object()).start));
        Leaks { addresses, pointers, doubt, is_final, block_at }
    }
}
