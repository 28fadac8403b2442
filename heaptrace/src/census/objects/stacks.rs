//! Tells the live parts of thread stacks from the dead ones, whose old pointers would hide leaks.
//! Memory that is not surely dead stays a root.

use std::ops::Range;

use crate::memory::{Cpu, Memory};
use crate::target::maps::Mapping;

/// How far below the end of a stack its thread descriptor is looked for. On arm it lies under the
/// thread-local storage.
const SEARCHED: u64 = 64 << 10;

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

/// The bottom of the stack that ends a mapping, and about where its `struct pthread` starts.
///
/// The descriptor is known by three neighbouring fields: the stack's address, its size, and the size
/// of its guard. It is still in use after its thread has ended.
fn descriptor(memory: &dyn Memory, mapping: &Mapping) -> Option<(u64, u64)> {
    let machine = memory.machine();
    let window =
        memory.touched(mapping.end.saturating_sub(SEARCHED).max(mapping.start)..mapping.end).pop()?;
    let start = window.start & !(machine.word_size as u64 - 1);
    let words: Vec<u64> = machine.words(&memory.bytes(start, (window.end - start) as usize)?).collect();
    let index = words.windows(3).rposition(|fields| {
        let &[address, size, guard] = fields else { return false };
        address.checked_add(size) == Some(mapping.end)
            && guard < size
            && (address | guard).is_multiple_of(machine.page_size)
            && address + guard >= mapping.start
            // Without a guard, the fields could be any program's record of a buffer.
            && guard > 0
            && (address + guard == mapping.start || address == mapping.start)
    })?;
    // The fields before these, with a margin. x86 has a large header among them.
    let before = if matches!(machine.cpu, Cpu::X86_64 | Cpu::X86) { 216 } else { 160 };
    let descriptor =
        (start + (index * machine.word_size) as u64).saturating_sub(before * machine.word_size as u64);
    Some((words[index] + words[index + 2], descriptor))
}
