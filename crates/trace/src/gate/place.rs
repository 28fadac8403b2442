//! Finds room for a gate within a jump's reach of an allocator.

use std::ops::Range;
use std::path::Path;

pub const ALIGNMENT: u64 = 64 << 10;
/// A margin is left for the data that displaced instructions refer to.
const REACH: u64 = if cfg!(target_arch = "aarch64") { 127 << 20 } else { 1 << 30 };
/// What the `brk` heap keeps free above it.
const HEAP_ROOM: u64 = 1 << 30;
/// The kernel leaves the main stack its limit and a random amount more, and 128 MiB at least. A gate above
/// the libraries takes from the far end of that.
const STACK_ROOM: u64 = 100 << 20;

/// The process's next mappings go to the end of a gap, and may come before the gate does.
const BUSY_ROOM: u64 = 32 << 20;

/// `taken` is in order, with each mapping's label. Below `code` comes first, where `mmap` would go on.
pub fn find_room(
    taken: &[(Range<u64>, &Path)],
    code: &Range<u64>,
    bytes: u64,
    is_program: bool,
) -> Option<u64> {
    let floor = (0..ALIGNMENT, Path::new(""));
    let neighbours = std::iter::once(&floor).chain(taken).zip(taken);
    let gaps = neighbours.map(|((lower, lower_label), (upper, upper_label))| {
        let room = |label: &Path, name: &str, room| if label == Path::new(name) { room } else { 0 };
        let start =
            lower.end.saturating_add(room(lower_label, "[heap]", HEAP_ROOM)).next_multiple_of(ALIGNMENT);
        start..upper.start.saturating_sub(room(upper_label, "[stack]", STACK_ROOM)) / ALIGNMENT * ALIGNMENT
    });
    let gaps: Vec<_> = gaps.filter(|gap| gap.end.saturating_sub(gap.start) >= bytes).collect();
    let below = |spare: u64| {
        let gap = gaps.iter().rfind(|gap| gap.end <= code.start && gap.end - gap.start >= bytes + spare)?;
        Some(gap.end - spare - bytes).filter(|at| code.end - at < REACH)
    };
    // Above a program is where its heap will be.
    let above = gaps.iter().find(|gap| gap.start >= code.end && !is_program).map(|gap| gap.start);
    below(BUSY_ROOM).or(below(0)).or(above.filter(|at| at + bytes - code.start < REACH))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const MIB: u64 = 1 << 20;

    #[test]
    fn room_is_near_and_leaves_the_stack_and_the_heap_theirs() {
        let code = 100 * GIB..100 * GIB + MIB;
        let room = |below: (Range<u64>, &str), stack: u64, is_program| {
            let label = Path::new;
            let taken = [
                (below.0, label(below.1)),
                (code.clone(), label("libc")),
                (stack..stack + MIB, label("[stack]")),
            ];
            find_room(&taken, &code, 2 * MIB, is_program)
        };
        assert_eq!(room((GIB..2 * GIB, "[heap]"), 110 * GIB, false), Some(code.start - 34 * MIB));
        assert_eq!(room((GIB..code.start - 9 * MIB, ""), 110 * GIB, false), Some(code.start - 2 * MIB));
        assert_eq!(room((GIB..code.start - 9 * MIB, "[heap]"), 110 * GIB, false), Some(code.end));
        assert_eq!(room((GIB..code.start - MIB, ""), 110 * GIB, false), Some(code.end));
        assert_eq!(room((GIB..code.start - MIB, ""), 110 * GIB, true), None);
        assert_eq!(room((GIB..code.start - MIB, ""), code.end + 64 * MIB, false), None);
    }
}
