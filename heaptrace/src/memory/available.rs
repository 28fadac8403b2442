//! How much more memory heaptrace itself can take before something is swapped out, throttled or killed.

use std::fs;
use std::path::Path;

/// Where a version of cgroups is mounted, and what it calls its figures.
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The line of `memory.stat` for the page cache that is given up first.
    reclaimable: &'static str,
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: "total_inactive_file",
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: "inactive_file",
};

/// The least of what the host and each cgroup around heaptrace have left. Zero if the host does not tell.
pub(crate) fn available_bytes() -> u64 {
    available_under(Path::new("/"))
}

/// If memory runs out all the same, the kernel should kill heaptrace, though its target is larger.
pub(crate) fn prefer_self_as_oom_victim() {
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
}

fn available_under(root: &Path) -> u64 {
    let mut least = field(&root.join("proc/meminfo"), "MemAvailable:").unwrap_or(0) << 10;
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (controller, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (V2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (V1, path),
            _ => continue,
        };
        // A container may have its own group mounted as the root, and the longer paths then lead nowhere.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        let left = groups.filter_map(|group| controller.left(&root.join(controller.mount).join(group)));
        least = left.fold(least, u64::min);
    }
    least
}

impl Controller {
    /// `None` for a group with no limit.
    fn left(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let reclaimable = field(&group.join("memory.stat"), self.reclaimable).unwrap_or(0);
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(reclaimable)))
    }
}

/// The number that follows `name` at the start of a line.
fn field(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_limit_counts() {
        assert_eq!(available(&[]), 8192);
        assert_eq!(available(&[("proc/meminfo", "")]), 0);
        let nested = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "100\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.high", "4000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 7\ninactive_file 500\n"),
        ];
        assert_eq!(available(&nested), 1500);
        let container = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(available(&container), 300);
    }
}
