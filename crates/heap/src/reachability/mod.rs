//! Exactly which of glibc's blocks nothing points to, as valgrind would say. Unlike the census, it keeps every block and
//! every pointer in memory.
//!
//! [`Reading::take`] needs memory that holds still, and reads each byte of it once. [`Reading::census`]
//! then needs only what never changes, so a live process can run again between the two.

mod blocks;
mod chains;
mod contents;
mod copy;
mod ended;
mod exit_frames;
mod graph;
mod groups;
mod kernel;
mod leaks;
mod lists;
mod mark;
mod paths;
mod process;
mod roots;
mod signature;
mod stacks;
#[cfg(test)]
mod tests;
mod unreachable;

use std::ops::Range;

use anyhow::Result;
use heaptrace_os::core_file::Core;
use heaptrace_os::memory::Memory;
use heaptrace_profile::census::{Census, TcacheBlocks, Warning};

use self::blocks::Blocks;
use self::contents::Contents;
pub use self::exit_frames::ExitFrames;
use self::graph::Graph;
pub use self::kernel::kernel_pointers;
pub use self::process::{Options, ProcessCensus};
use self::roots::Roots;
pub(crate) use self::roots::{Origin, places};
use crate::glibc::{Heap, State};
use crate::{Names, Progress};

/// The loader and libc have less anonymous memory than this.
const NOTICEABLE: u64 = 256 << 10;

/// What the core lacks comes first among the warnings.
pub fn census_of_core(core: &Core, progress: &Progress) -> Result<Census> {
    let mut census = Reading::take(core, progress)?.census(core, progress);
    census.warnings.splice(..0, core.warnings().into_iter().map(Warning::Core));
    Ok(census)
}

/// The blocks in use and the pointers to them, at one moment.
pub struct Reading {
    blocks: Blocks,
    contents: Contents,
    roots: Roots,
    /// What is wrong with the heap.
    faults: Vec<String>,
    tcache_blocks: TcacheBlocks,
}

impl Reading {
    pub fn take(memory: &dyn Memory, progress: &Progress) -> Result<Self> {
        progress.begin("finding the arenas", 0);
        let heap = Heap::read(memory).or_else(|error| Heap::salvage(memory).ok_or(error))?;
        let (own, mut faults) = (heap.owned(), heap.warnings.clone());
        let size = own.iter().map(|range| range.end - range.start - memory.absent(range.clone())).sum();
        progress.begin("walking the heap", size >> 20);
        let (mut blocks, mut refused, mut walked) = (Blocks::for_heap(size), 0u64, 0);
        let mut tcache_blocks = TcacheBlocks::default();
        faults.extend(heap.walk(
            memory,
            #[inline(always)]
            |chunk| {
                refused += u64::from(chunk.state == State::InUse && !blocks.push(chunk.address, chunk.size));
                if chunk.state == State::Internal {
                    tcache_blocks.count += 1;
                    tcache_blocks.bytes += chunk.size;
                }
                walked += chunk.size;
                if walked > 1 << 26 {
                    progress.advance(std::mem::take(&mut walked) >> 20);
                }
            },
        ));
        if refused > 0 {
            faults.push(format!(
                "{refused} blocks overlap others, or are too many to number, and are left out."
            ));
        }
        Ok(Self { tcache_blocks, ..Self::of_blocks(memory, blocks, &own, faults, progress)? })
    }

    /// Adds what [`kernel_pointers`] has found to the roots.
    pub fn with_kernel_pointers(mut self, pointers: &[u64]) -> Self {
        self.roots.add_kernel(pointers.iter().filter_map(|pointer| self.blocks.find(*pointer)));
        self
    }

    fn of_blocks(
        memory: &dyn Memory,
        mut blocks: Blocks,
        own: &[Range<u64>],
        faults: Vec<String>,
        progress: &Progress,
    ) -> Result<Self> {
        blocks.seal();
        let names = Names::new(memory);
        let mut contents = contents::read(memory, &names, &blocks, progress)?;
        let roots = roots::find(memory, &names, &blocks, own, progress)?;
        roots.dead_blocks.iter().for_each(|block| contents.objects.table[*block].link = lists::NO_EDGE);
        contents.objects.unread += roots.unread;
        Ok(Self { blocks, contents, roots, faults, tcache_blocks: TcacheBlocks::default() })
    }

    /// Names the types and follows the pointers. `memory` is the one that was read.
    pub fn census(self, memory: &dyn Memory, progress: &Progress) -> Census {
        let Self { blocks, contents: Contents { mut objects, lists, buckets }, roots, faults, tcache_blocks } =
            self;
        progress.begin("naming types and globals", 0);
        let (names, left_out, outside) = (Names::new(memory), roots.left_out, roots.outside_malloc);
        (objects.types, objects.type_of) = groups::group(&names, buckets);
        let roots = roots.named(memory, &names, |block| objects.type_of[objects.table[block].tag as usize]);
        let mut census = Graph { roots, blocks: &blocks, lists }.census(objects, progress);

        let threads = memory.threads();
        let has_registers = !threads.is_empty() && threads.iter().all(|thread| !thread.registers.is_empty());
        census.heap_complete = faults.is_empty();
        census.reachability_complete &= census.heap_complete && has_registers;
        let warnings = &mut census.warnings;
        warnings.splice(..0, faults.into_iter().map(Warning::Heap));
        warnings.extend((left_out > 0).then_some(Warning::LeftOutOfCore(left_out)));
        warnings.extend((!has_registers).then_some(Warning::NoRegisters));
        if outside > census.totals.bytes.max(NOTICEABLE) {
            warnings.push(Warning::OutsideMalloc(outside));
        }
        let (pid, command) = (memory.pid(), memory.command());
        Census { pid, command, threads: threads.len(), tcache_blocks, ..census }
    }
}
