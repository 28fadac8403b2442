//! How much more memory a process can take before something is swapped out, throttled or killed.

use std::fs;
use std::path::{Path, PathBuf};

/// Where a version of cgroups is mounted, and what it calls its figures.
struct Controller {
    mount: &'static str,
    /// At the first a process is killed.
    limits: &'static [&'static str],
    /// It has the line `oom_kill`.
    events: &'static str,
    usage: &'static str,
    /// The line of `memory.stat` for the page cache that is given up first.
    reclaimable: &'static str,
    /// And the line for the rest of it.
    active: &'static str,
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    events: "memory.oom_control",
    usage: "memory.usage_in_bytes",
    reclaimable: "total_inactive_file",
    active: "total_active_file",
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    events: "memory.events",
    usage: "memory.current",
    reclaimable: "inactive_file",
    active: "active_file",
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
    let on_host = field(&root.join("proc/meminfo"), "MemAvailable:").unwrap_or(0) << 10;
    groups(root, "self")
        .iter()
        .filter_map(|(controller, group)| controller.left(group))
        .fold(on_host, u64::min)
}

/// The memory cgroups around a process, innermost first.
fn groups(root: &Path, process: &str) -> Vec<(&'static Controller, PathBuf)> {
    let mut groups = Vec::new();
    for line in fs::read_to_string(root.join(format!("proc/{process}/cgroup"))).unwrap_or_default().lines() {
        let (controller, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (&V2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (&V1, path),
            _ => continue,
        };
        // A container may have its own group mounted as the root, and the longer paths then lead nowhere.
        let around = Path::new(path.trim_start_matches('/')).ancestors();
        groups.extend(around.map(|group| (controller, root.join(controller.mount).join(group))));
    }
    groups
}

/// A cgroup whose processes are killed at a limit.
#[derive(Clone, Debug)]
pub(crate) struct Limited {
    pub directory: PathBuf,
    pub limit: u64,
    /// Less the cached files, which the kernel drops first.
    pub used: u64,
}

impl Limited {
    /// Of those around a process, the one with least left.
    pub fn around(pid: u32) -> Option<Self> {
        /// Version 1 writes no limit as a number near 2^63.
        const NONE_FROM: u64 = 1 << 60;
        let read = |(controller, directory): (&Controller, PathBuf)| {
            let limit = number(&directory.join(controller.limits[0])).filter(|limit| *limit < NONE_FROM)?;
            let cached = [controller.reclaimable, controller.active]
                .map(|name| field(&directory.join("memory.stat"), name));
            let used =
                number(&directory.join(controller.usage))?.saturating_sub(cached.into_iter().flatten().sum());
            Some(Self { directory, limit, used })
        };
        let limited = groups(Path::new("/"), &pid.to_string()).into_iter().filter_map(read);
        limited.min_by_key(|group| group.limit.saturating_sub(group.used))
    }
}

/// Counts the processes of a cgroup that were killed for memory.
#[derive(Clone)]
pub(crate) struct Kills(PathBuf);

impl Kills {
    pub fn around(pid: u32) -> Option<Self> {
        let files = groups(Path::new("/"), &pid.to_string()).into_iter();
        files
            .map(|(controller, group)| Self(group.join(controller.events)))
            .find(|kills| kills.count().is_some())
    }

    pub fn count(&self) -> Option<u64> {
        field(&self.0, "oom_kill ")
    }
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl Controller {
    /// `None` for a group with no limit.
    fn left(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| number(&group.join(name));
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
