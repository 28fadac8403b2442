//! If memory runs out, the kernel should kill heaptrace, though its target is larger.

use std::fs;
use std::sync::OnceLock;

const OWN: &str = "/proc/self/oom_score_adj";

/// What heaptrace was started with.
static INHERITED: OnceLock<String> = OnceLock::new();

pub fn raise() {
    if let Ok(score) = fs::read_to_string(OWN)
        && fs::write(OWN, "1000").is_ok()
    {
        INHERITED.get_or_init(|| score);
    }
}

/// For a forked child: takes the score that it would have had without heaptrace. It makes only system calls.
pub fn restore() {
    if let Some(score) = INHERITED.get() {
        let _ = fs::write(OWN, score);
    }
}
