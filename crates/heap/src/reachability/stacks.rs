//! Tells the live parts of thread stacks from the dead ones, whose old pointers would hide leaks.
//! Memory that is not surely dead stays a root.

use std::ops::Range;

use heaptrace_os::memory::pthread::descriptor;
use heaptrace_os::memory::{Cpu, Memory};

use super::blocks::Blocks;
use super::ended::EndedThread;

#[derive(Default)]
pub(super) struct Stacks {
    /// With the id of the thread.
    pub live: Vec<(u32, Range<u64>)>,
    pub dead: Vec<Range<u64>>,
    /// What still counts of the descriptors and thread-local storage that threads left behind. It may lie within `dead`.
    pub ended: Vec<Range<u64>>,
    /// The blocks whose contents are as dead as those stacks.
    pub dead_blocks: Vec<usize>,
}

/// How far below its stack pointer a function that calls no other may keep its variables.
pub(super) fn red_zone(cpu: Cpu) -> u64 {
    if cpu == Cpu::X86_64 { 128 } else { 0 }
}

/// `storage` is the size of a thread's thread-local storage.
pub(super) fn find(memory: &dyn Memory, blocks: &Blocks, storage: u64) -> Stacks {
    let machine = memory.machine();
    let red_zone = red_zone(machine.cpu);
    let below = if matches!(machine.cpu, Cpu::X86_64 | Cpu::X86) { storage } else { 0 };
    let mut pointers: Vec<_> =
        memory.threads().iter().filter_map(|t| Some((t.stack_pointer?, t.tid))).collect();
    pointers.sort_unstable();
    let (mut stacks, mut idle, mut on_own_stack) = (Stacks::default(), Vec::new(), 0);
    for mapping in memory.mappings().iter().filter(|mapping| mapping.writable && mapping.inode == 0) {
        let found = match mapping.path.as_os_str() == "[stack]" {
            true => Some((mapping.start, None)),
            false => descriptor(memory, mapping).map(|(bottom, descriptor)| (bottom, Some(descriptor))),
        };
        let Some((bottom, descriptor)) = found else { continue };
        let lowest = pointers.get(pointers.partition_point(|(pointer, _)| *pointer < bottom));
        match lowest.filter(|(pointer, _)| *pointer < mapping.end) {
            Some(&(pointer, tid)) => {
                let top = (pointer.saturating_sub(red_zone) & !(machine.word_size as u64 - 1)).max(bottom);
                stacks.dead.push(bottom..top);
                stacks.live.push((tid, top..mapping.end));
                on_own_stack += 1;
            }
            None => {
                let Some(at) = descriptor else { continue };
                match EndedThread::read(memory, blocks, at..mapping.end) {
                    Some(EndedThread { roots, storage }) => {
                        stacks.dead.push(bottom..mapping.end);
                        stacks.ended.extend(roots);
                        stacks.dead_blocks.extend(storage);
                    }
                    None => idle.push((bottom, at.saturating_sub(below).max(bottom), mapping.end)),
                }
            }
        }
    }
    // A fork leaves the stacks of the other threads behind. But while a thread runs elsewhere, on a
    // coroutine's stack or a signal stack, its own looks just the same.
    if on_own_stack == memory.threads().len() && on_own_stack > 0 {
        for (bottom, top, end) in idle {
            stacks.dead.push(bottom..top);
            stacks.ended.push(top..end);
        }
    }
    stacks
}
