//! glibc takes a signal for itself when a process starts its first thread. A command should find it as it was.

use std::ptr::{null, null_mut};
use std::sync::OnceLock;

/// glibc's `SIGSETXID`, which its `sigaction` refuses.
const SIGNAL: libc::c_int = 33;
const MASK_BYTES: usize = 8;

/// The kernel's `struct sigaction`, which is no larger on any processor.
static INHERITED: OnceLock<[u64; 4]> = OnceLock::new();

/// Call it before starting any thread.
pub fn remember() {
    let mut action = [0; 4];
    // SAFETY: the call only fills `action`.
    if unsafe { libc::syscall(libc::SYS_rt_sigaction, SIGNAL, null::<u8>(), &raw mut action, MASK_BYTES) }
        == 0
    {
        INHERITED.get_or_init(|| action);
    }
}

/// For a forked child, just before its `exec`.
pub(super) fn restore() {
    if let Some(action) = INHERITED.get() {
        // SAFETY: the call only reads an action that the kernel gave, and that has no handler.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, SIGNAL, action.as_ptr(), null_mut::<u8>(), MASK_BYTES)
        };
    }
}
