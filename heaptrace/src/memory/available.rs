//! How much more memory heaptrace can take before something is swapped out, throttled or killed.

use std::path::Path;

use super::cgroup::{Group, Groups, field};

/// The least of what the host and each cgroup around heaptrace have left. Zero if the host does not tell.
pub(crate) fn available_bytes() -> u64 {
    let on_host = field(Path::new("/proc/meminfo"), "MemAvailable:").unwrap_or(0) << 10;
    Groups::around(std::process::id()).all.iter().filter_map(Group::left).fold(on_host, u64::min)
}

/// If memory runs out all the same, the kernel should kill heaptrace, though its target is larger.
pub(crate) fn prefer_self_as_oom_victim() {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}
