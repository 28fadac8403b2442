//! What is left of a thread that has ended, on the stack that glibc keeps for the next.
//!
//! Its argument and its thread-local variables are out of the program's reach, and so is its result once it has been
//! joined. Only its table of thread-local blocks is still glibc's, which frees that with the stack.

use std::ops::Range;

use heaptrace_os::memory::Memory;

use super::blocks::Blocks;

/// No `struct pthread` is longer, with the table's address, which follows it on arm.
const MOST_WORDS: u64 = 384;
/// From the head of the robust list to `cancelhandling`, and two of that field's bits (nptl/descr.h).
const WORDS_TO_STATE: u64 = 5;
const EXITING: u32 = 0x10;
const TERMINATED: u32 = 0x20;

pub(super) struct EndedThread {
    /// The parts of its descriptor that still count.
    pub roots: Vec<Range<u64>>,
    /// The thread-local storage of libraries that were loaded later. glibc keeps these blocks, but not what is in them.
    pub storage: Vec<usize>,
}

impl EndedThread {
    /// `place` runs from about the descriptor's start to the stack's end. `None` unless the thread has surely ended.
    pub fn read(memory: &dyn Memory, blocks: &Blocks, place: Range<u64>) -> Option<Self> {
        let machine = memory.machine();
        let word = machine.word_size as u64;
        let bytes = memory.bytes(place.start, (place.end - place.start).min(MOST_WORDS * word) as usize)?;
        let fields: Vec<(u64, u64)> =
            (place.start..).step_by(machine.word_size).zip(machine.words(&bytes)).collect();
        // An empty robust list points to itself, and a small negative offset follows.
        let is_head = |pair: &[(u64, u64)]| pair[0].0 == pair[0].1 && (-64..0).contains(&(pair[1].1 as i32));
        let rest = &fields[fields.windows(2).position(is_head)?..];
        let head = rest[0].0;
        let state = machine.u32(&memory.bytes(head + WORDS_TO_STATE * word, 4)?)?;
        if state & (EXITING | TERMINATED) == 0 {
            return None;
        }
        let mut ended = Self { roots: Vec::new(), storage: Vec::new() };
        for &(address, value) in &fields {
            let Some(entries) = table_entries(memory, blocks, value) else { continue };
            ended.roots.push(address..address + word);
            ended.storage.extend(entries.into_iter().filter_map(|it| Some(blocks.find(it)?.object())));
        }
        ended.roots.first()?;
        if state & TERMINATED == 0 {
            // A join can still fetch the result. It lies before the thread's function, and the argument after that.
            let is_code = |value| memory.mapping_at(value).is_some_and(|mapping| mapping.executable);
            let function = rest.iter().find(|(_, value)| is_code(*value)).or(rest.last())?;
            ended.roots.push(head..function.0);
        }
        Some(ended)
    }
}

/// If `pointer` is to a table of thread-local blocks, their addresses. Entries have two words. The pointer is to the
/// second, and the first has the number of those that follow it (sysdeps/generic/dl-dtv.h).
fn table_entries(memory: &dyn Memory, blocks: &Blocks, pointer: u64) -> Option<Vec<u64>> {
    const FEWEST: u64 = 14;
    let machine = memory.machine();
    let entry = 2 * machine.word_size as u64;
    let start = pointer.checked_sub(entry)?;
    let block = blocks.find(start).filter(|edge| !edge.is_interior())?.object();
    let size = blocks.range(block).end - start;
    let count = memory.word(start).filter(|count| *count >= FEWEST)?;
    let spare = size.checked_sub(count.checked_add(2)?.checked_mul(entry)?)?;
    let table = (spare <= 4 * entry).then(|| memory.bytes(pointer + entry, (count * entry) as usize))??;
    Some(machine.words(&table).step_by(2).collect())
}
