//! Tells the live parts of thread stacks from the dead ones, whose old pointers would hide leaks.
//! Memory that is not surely dead stays a root.

use std::ops::Range;

use crate::memory::pthread::descriptor;
use crate::memory::{Cpu, Memory};

#[derive(Default)]
pub(super) struct Stacks {
    /// With the id of the thread.
    pub live: Vec<(u32, Range<u64>)>,
    pub dead: Vec<Range<u64>>,
    /// The descriptors and thread-local storage that threads left behind.
    pub ended: Vec<Range<u64>>,
}

/// `storage` is the size of a thread's thread-local storage.
pub(super) fn find(memory: &dyn Memory, storage: u64) -> Stacks {
    let machine = memory.machine();
    let red_zone = if machine.cpu == Cpu::X86_64 { 128 } else { 0 };
    let below = if matches!(machine.cpu, Cpu::X86_64 | Cpu::X86) { storage } else { 0 };
    let mut pointers: Vec<_> =
        memory.threads().iter().filter_map(|t| Some((t.stack_pointer?, t.tid))).collect();
    pointers.sort_unstable();
    let (mut stacks, mut idle, mut at_home) = (Stacks::default(), Vec::new(), 0);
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
                at_home += 1;
            }
            None => {
                idle.extend(descriptor.map(|at| (bottom, at.saturating_sub(below).max(bottom), mapping.end)))
            }
        }
    }
    // glibc keeps the stacks of threads that have ended. But while a thread runs elsewhere, on a
    // coroutine's stack or a signal stack, its own looks just the same.
    if at_home == memory.threads().len() && at_home > 0 {
        for (bottom, top, end) in idle {
            stacks.dead.push(bottom..top);
            stacks.ended.push(top..end);
        }
    }
    stacks
}
