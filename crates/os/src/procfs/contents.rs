//! Whether output may quote a program's data: its memory, and the arguments of its command line.
//!
//! Whatever reads such data asks here, so that no report, page or message can have it otherwise.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static ARE_SHOWN: AtomicBool = AtomicBool::new(false);

/// For `--show-contents`. It holds for the rest of the process.
pub fn show() {
    ARE_SHOWN.store(true, Relaxed);
}

pub fn are_shown() -> bool {
    ARE_SHOWN.load(Relaxed)
}
