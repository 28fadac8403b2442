//! If memory runs out, the kernel should kill heaptrace, though its target is larger.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::procfs::Proc;

/// The file of the score, and what heaptrace was started with.
static INHERITED: OnceLock<(PathBuf, String)> = OnceLock::new();

pub fn raise() {
    let file = Proc::own().path("oom_score_adj");
    if let Ok(score) = fs::read_to_string(&file)
        && fs::write(&file, "1000").is_ok()
    {
        INHERITED.get_or_init(|| (file, score));
    }
}

/// For a forked child: takes the score that it would have had without heaptrace. It makes only system calls.
pub fn restore() {
    if let Some((file, score)) = INHERITED.get() {
        let _ = fs::write(file, score);
    }
}
