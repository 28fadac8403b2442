//! Shows that the seccomp filters which a program starts with let it be traced.
//!
//! Only root can read a filter. But the library needs shared memory from the start, so it makes the other calls of a
//! trace then too. A filter that kills for one does so at once, and not when somebody attaches to a service.

use core::sync::atomic::AtomicU32;

use heaptrace_common::preload::SESSION_KEY;

use super::{PAGE, SEGMENT_ALIGNMENT, clock};

/// Gives the number of filters that the calls have passed. It is for the start of a program only, when the loader
/// has just opened files too.
#[inline(never)]
pub fn test_filters() -> u32 {
    count_filters().filter(|count| *count > 0 && make_every_call().is_some()).unwrap_or(0)
}

/// `None` before Linux 5.9.
fn count_filters() -> Option<u32> {
    let mut buffer = [0; PAGE];
    let mut lines = super::read(c"/proc/thread-self/status", &mut buffer)?.split(|byte| *byte == b'\n');
    core::str::from_utf8(lines.find_map(|line| line.strip_prefix(b"Seccomp_filters:\t"))?).ok()?.parse().ok()
}

/// With the flags that a trace gives them. Its caller has blocked signals and asked for the pid.
fn make_every_call() -> Option<()> {
    let word = AtomicU32::new(0);
    super::wait(&word, 1, 1);
    super::wake(&word);
    super::is_readable(super::address(&word));
    core::hint::black_box((super::tid(), clock::now_ns(), clock::tick()));
    let room = super::allocate(2 * SEGMENT_ALIGNMENT)?;
    let at = room.next_multiple_of(SEGMENT_ALIGNMENT);
    // SAFETY: the room was mapped just now, and nothing else knows of it.
    unsafe {
        let created = super::create(SESSION_KEY, PAGE, at).map(|(id, _)| super::segment(id));
        super::map_zeros(at, PAGE);
        super::unmap(room, 2 * SEGMENT_ALIGNMENT);
        created.map(drop)
    }
}
