//! The blocks of glibc's heap by type, and what points to them.
//!
//! [`Reading::take`] needs memory that holds still, and reads each byte of it once. [`Reading::census`]
//! then needs only what never changes, so a live process can run again between the two.

mod blocks;
mod contents;
mod copy;
mod ended;
mod exit_frames;
mod graph;
mod groups;
mod holders;
mod kernel;
mod leaks;
mod mark;
mod process;
mod report;
mod roots;
mod signature;
mod stacks;
#[cfg(test)]
mod tests;
mod text;

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::Memory;
use heaptrace_os::memory::core::Core;
use heaptrace_profile::units;

use self::blocks::Blocks;
use self::contents::Contents;
pub use self::exit_frames::ExitFrames;
pub use self::kernel::kernel_pointers;
pub use self::leaks::Leaks;
pub use self::process::{Options, ProcessCensus};
pub use self::report::{Census, Example, Group, Holder, Kind, Order, Tally, TcacheBlocks};
use self::roots::Roots;
use super::{Names, Progress};
use crate::glibc::{Heap, State};

/// The loader and libc have less anonymous memory than this.
const NOTICEABLE: u64 = 256 << 10;

impl Census {
    /// What the core lacks comes first among the warnings.
    pub fn of_core(core: &Core, progress: &Progress) -> Result<Self> {
        let mut census = Reading::take(core, progress)?.census(core, progress);
        census.warnings.splice(..0, core.warnings());
        Ok(census)
    }
}

/// The blocks in use and the pointers to them, at one moment.
pub struct Reading {
    blocks: Blocks,
    contents: Contents,
    roots: Roots,
    /// What is wrong with the heap.
    faults: Vec<String>,
    tcache_blocks: TcacheBlocks,
    /// The memory did not hold still.
    approximate: bool,
}

impl Reading {
    /// Fails if there is no glibc heap to read. The memory need not hold still for this.
    pub fn check(memory: &dyn Memory) -> Result<()> {
        Heap::check(memory)
    }

    pub fn take(memory: &dyn Memory, progress: &Progress) -> Result<Self> {
        progress.begin("finding the arenas", 0);
        let heap = Heap::read(memory).or_else(|error| Heap::salvage(memory).ok_or(error))?;
        let (own, mut faults) = (heap.owned(), heap.warnings().to_vec());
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
        roots.dead_blocks.iter().for_each(|block| graph::make_leaf(&mut contents.nodes[*block]));
        Ok(Self {
            blocks,
            contents,
            roots,
            faults,
            tcache_blocks: TcacheBlocks::default(),
            approximate: false,
        })
    }

    /// Names the types and follows the pointers. `memory` is the one that was read.
    pub fn census(self, memory: &dyn Memory, progress: &Progress) -> Census {
        let (heap_complete, mut warnings) = (self.faults.is_empty(), self.faults);
        if self.approximate {
            warnings
                .iter_mut()
                .for_each(|fault| fault.insert_str(0, "Probably because the process ran on: "));
        }
        let Contents { mut nodes, lists, buckets, unread } = self.contents;
        let unread = unread + self.roots.unread;
        if unread > 0 {
            warnings.push(leaks::unread_warning(unread));
        }
        if self.roots.left_out > 0 {
            warnings.push(format!(
                "The core leaves out {} of writable memory. That is harmless if it was never used; if it \
                 was marked MADV_DONTDUMP, what it points to looks unreachable.",
                units::bytes(self.roots.left_out)
            ));
        }
        let threads = memory.threads();
        let has_registers = !threads.is_empty() && threads.iter().all(|thread| !thread.registers.is_empty());
        if self.approximate {
            let warning = "The process was not stopped, so every figure is approximate: blocks that changed \
                           meanwhile can be missed, look unreachable or look like damage, and registers were not read.";
            warnings.insert(0, warning.into());
        } else if !has_registers {
            warnings.push("Registers are missing, so what only they point to looks unreachable.".into());
        }

        let foreign = self.roots.foreign;
        progress.begin("naming types and globals", 0);
        let names = Names::new(memory);
        let (mut types, group_of) = groups::group(&names, buckets);
        let roots = self.roots.named(memory, &names, |block| group_of[nodes[block][graph::TAG] as usize]);
        let paths = mark::mark(&mut nodes, &lists, &group_of, &roots, progress);
        holders::add_up(&mut types, &self.blocks, &nodes, &paths, &roots);
        types.sort_by_key(|group| Reverse(group.tally.bytes));

        let sum = |figure: fn(&Tally) -> u64| types.iter().map(|group| figure(&group.tally)).sum();
        let totals = Tally {
            count: sum(|tally| tally.count),
            bytes: sum(|tally| tally.bytes),
            unreachable_count: sum(|tally| tally.unreachable_count),
            unreachable_bytes: sum(|tally| tally.unreachable_bytes),
            interior_count: sum(|tally| tally.interior_count),
            interior_bytes: sum(|tally| tally.interior_bytes),
        };
        if foreign > totals.bytes.max(NOTICEABLE) {
            warnings.push(format!(
                "{} is in anonymous mappings that glibc's malloc did not make, as another allocator or a runtime \
                 does, and is not listed here; `heaptrace scan` on a core shows what fills it.",
                units::bytes(foreign)
            ));
        }
        Census {
            format_version: 1,
            pid: memory.pid(),
            command: memory.command(),
            threads: threads.len(),
            approximate: self.approximate,
            expected_pause: None,
            pause: None,
            heap_complete,
            reachability_complete: heap_complete && unread == 0 && has_registers,
            totals,
            tcache_blocks: self.tcache_blocks,
            types,
            warnings,
        }
    }
}
