//! Recognizes the stacks that glibc makes for threads.

use super::{Cpu, Memory};
use crate::process::maps::Mapping;

/// How far below the end of a stack its thread descriptor is looked for. On arm it lies under the
/// thread-local storage.
const SEARCHED: u64 = 64 << 10;

/// The bottom of the stack that ends a mapping, and about where its `struct pthread` starts.
///
/// The descriptor is known by three neighbouring fields: the stack's address, its size, and the size
/// of its guard. It is still in use after its thread has ended.
pub fn descriptor(memory: &dyn Memory, mapping: &Mapping) -> Option<(u64, u64)> {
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
