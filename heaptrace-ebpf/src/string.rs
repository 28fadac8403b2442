//! Measures a string in the target, for functions whose arguments do not give the size of their block.

use crate::kernel;
use crate::thread::{Thread, WINDOW_WORDS};

/// What one read covers. The helper keeps the last byte for a terminator.
const STRIDE: u64 = WINDOW_WORDS as u64 * 8 - 1;
/// About 16 MiB, which bounds the time that a probe takes.
const MOST_READS: u32 = 1 << 15;

/// The size of the string at `address`, with its terminator. It overwrites the thread's event and window.
#[inline(never)]
pub fn size(mut thread: &mut Thread, address: u64) -> Option<u64> {
    (thread.event.address, thread.event.size) = (address, 0);
    kernel::repeat(MOST_READS, read_on, &mut thread);
    (thread.event.size != 0).then(|| thread.event.address - address + thread.event.size)
}

/// Moves the event's address along the string. Its size is that of the rest, once the end is in sight.
#[inline(always)]
fn read_on(_: u32, thread: &mut &mut Thread) -> i64 {
    let Some(copied) = kernel::read_user_string(&mut thread.window, thread.event.address) else { return 1 };
    if copied <= STRIDE {
        thread.event.size = copied;
        return 1;
    }
    thread.event.address += STRIDE;
    0
}
