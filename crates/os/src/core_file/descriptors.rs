//! Finds the threads' descriptors in cores that record no thread pointer, as those of 32-bit arm.
//!
//! glibc's `struct pthread` has the thread's id, and within a few words the head of its list of
//! robust mutexes, which points at itself while the thread holds none.

use std::collections::HashMap;

use crate::memory::Memory;

/// A descriptor is at the end of its thread's stack, or for the main thread in a small mapping of
/// the loader's or at the start of a static program's heap.
const EDGE: u64 = 256 << 10;

/// The address of the list's head, by thread id.
pub(super) fn robust_lists(memory: &dyn Memory) -> HashMap<u32, u64> {
    let machine = memory.machine();
    let mut found: HashMap<u32, Option<u64>> =
        memory.threads().iter().map(|thread| (thread.tid, None)).collect();
    for mapping in memory.mappings().iter().filter(|mapping| mapping.writable && mapping.inode == 0) {
        let middle = mapping.start.saturating_add(EDGE).min(mapping.end);
        let edges = [mapping.start..middle, mapping.end.saturating_sub(EDGE).max(middle)..mapping.end];
        for part in edges.into_iter().flat_map(|edge| memory.touched(edge)) {
            let start = part.start & !(machine.word_size as u64 - 1);
            let Some(bytes) = memory.bytes(start, (part.end - start) as usize) else { continue };
            for (index, word) in machine.words(&bytes).enumerate() {
                let at = index * machine.word_size;
                if word != start + at as u64 {
                    continue;
                }
                let before = bytes[at.saturating_sub(2 * machine.word_size)..at].chunks_exact(4);
                for tid in before.filter_map(|id| machine.u32(id)) {
                    found.entry(tid).and_modify(|head| *head = head.or(Some(word)));
                }
            }
        }
    }
    found.into_iter().filter_map(|(tid, head)| Some((tid, head?))).collect()
}
