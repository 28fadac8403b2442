//! Finds the memory cgroups around a process, and reads their figures.
//!
//! The kernel writes a process's cgroup, and the root of each mount, as paths from the reader's cgroup namespace. They
//! start with `..` where they lie outside it. A mount shows a group only if its root leads to that group.

mod containers;
mod figures;
mod services;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use procfs_core::process::MountInfo;

pub use self::figures::members;
pub use self::services::{Manager, Service};
use crate::files::root::locate;
use crate::procfs::{Proc, fd_path, number_after, text};

/// What a version of cgroups calls its figures.
#[derive(Debug)]
struct Controller {
    file_system: &'static str,
    /// At the first a process is killed.
    limits: &'static [&'static str],
    /// It has the line `oom_kill`.
    events: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for what the kernel can drop. It gives up the first before the rest.
    caches: &'static [&'static str],
    /// The limit on swap, and its use. Version 1 counts memory in both.
    swap: [&'static str; 2],
}

const V1: Controller = Controller {
    file_system: "cgroup",
    limits: &["memory.limit_in_bytes"],
    events: "memory.oom_control",
    usage: "memory.usage_in_bytes",
    caches: &["total_inactive_file", "total_active_file"],
    swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
};
const V1_KERNEL: &str = "memory.kmem.usage_in_bytes";
const V2: Controller = Controller {
    file_system: "cgroup2",
    limits: &["memory.max", "memory.high"],
    events: "memory.events",
    usage: "memory.current",
    caches: &["inactive_file", "active_file", "slab_reclaimable"],
    swap: ["memory.swap.max", "memory.swap.current"],
};

/// One memory cgroup. It is held open, since the mount that led to it may end with the process.
#[derive(Clone, Debug)]
pub struct Group {
    controller: &'static Controller,
    directory: Arc<File>,
    /// The mount shows none around it.
    is_outermost: bool,
    /// The same through every mount.
    pub id: u64,
}

/// A cgroup whose processes are killed at a limit.
#[derive(Clone, Copy, Debug)]
pub struct Limited {
    pub id: u64,
    pub limit: u64,
    /// Less the caches, which the kernel drops first.
    pub used: u64,
    /// The part of that which may or may not be cache: version 1 has one figure for all kernel memory.
    pub unsplit: u64,
    knows_caches: bool,
}

impl Limited {
    fn room(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }
}

impl Group {
    fn file(&self, name: &str) -> PathBuf {
        fd_path(&*self.directory).join(name)
    }

    fn number(&self, name: &str) -> Option<u64> {
        fs::read_to_string(self.file(name)).ok()?.trim().parse().ok()
    }

    /// The lowest of these `limits`. `None` for a group with no limit.
    fn limit(&self, limits: &[&str]) -> Option<u64> {
        /// Version 1 writes no limit as a number near 2^63.
        const NONE_FROM: u64 = 1 << 60;
        let own = limits.iter().filter_map(|name| self.number(name)).min()?;
        // Version 1 also tells of a limit further out than the mount shows.
        let outer = (self.is_outermost && self.version() == 1 && !self.is_root())
            .then(|| number_after(&text(&self.file("memory.stat")), "hierarchical_memory_limit"));
        Some(own.min(outer.flatten().unwrap_or(u64::MAX))).filter(|limit| *limit < NONE_FROM)
    }

    /// Its use less these `caches`, against the lowest of these `limits`.
    fn against(&self, limits: &[&str], caches: &[&str]) -> Option<Limited> {
        let (limit, statistics) = (self.limit(limits)?, text(&self.file("memory.stat")));
        let cached = caches.iter().filter_map(|name| number_after(&statistics, name)).sum();
        let used = self.number(self.controller.usage)?.saturating_sub(cached);
        let unsplit = if self.version() == 1 { self.number(V1_KERNEL).unwrap_or(0) } else { 0 };
        Some(Limited { id: self.id, limit, used, unsplit, knows_caches: !statistics.is_empty() })
    }

    fn limited(&self) -> Option<Limited> {
        self.against(&self.controller.limits[..1], self.controller.caches)
    }

    /// What it can take before a process is killed, once the kernel has dropped its caches. `None` for a group with no
    /// limit, or if a figure cannot be read.
    pub fn room(&self) -> Option<u64> {
        // Without the statistics, a group that is full of caches would seem about to kill.
        self.limited().filter(|it| it.knows_caches).map(Limited::room)
    }

    /// The same before it is throttled, or loses a cache that is in use.
    pub(crate) fn room_before_pressure(&self) -> Option<u64> {
        self.against(self.controller.limits, &self.controller.caches[..1]).map(Limited::room)
    }

    /// How many of its processes were killed for memory.
    pub fn kills(&self) -> Option<u64> {
        number_after(&text(&self.file(self.controller.events)), "oom_kill ")
    }
}

/// The memory cgroups around a process, as far as its mounts or heaptrace's show them.
#[derive(Clone, Debug, Default)]
pub struct Groups {
    /// The text of `/proc/PID/cgroup`.
    membership: String,
    /// Innermost first.
    pub all: Vec<Group>,
}

impl Groups {
    pub fn around(pid: u32) -> Self {
        Self::seen_by(&Proc::own(), &Proc::of(pid), pid)
    }

    /// Finding them reads whole tables of mounts, so it is done again only for a process that is in other groups.
    pub fn follow(&mut self, pid: u32) {
        if self.membership != Proc::of(pid).text("cgroup") {
            *self = Self::around(pid);
        }
    }

    /// The one with least left.
    pub fn tightest(&self) -> Option<Limited> {
        self.all.iter().filter_map(Group::limited).min_by_key(|group| group.room())
    }

    /// How much more of the process may be swapped out, if the host has the swap.
    pub fn swap_room(&self) -> u64 {
        let of = |group: &Group| {
            let [limit, usage] = group.controller.swap.map(|name| group.number(name));
            let left = limit.map_or(u64::MAX, |limit| limit.saturating_sub(usage.unwrap_or(0)));
            if group.number("memory.swappiness") == Some(0) { 0 } else { left }
        };
        self.all.iter().map(of).min().unwrap_or(u64::MAX)
    }

    fn seen_by(own: &Proc, process: &Proc, pid: u32) -> Self {
        let membership = process.text("cgroup");
        let path_for = |name| path_for(&membership, name);
        let found = path_for("memory").map(|path| (&V1, path)).or_else(|| Some((&V2, path_for("")?)));
        let Some((controller, path)) = found else { return Self { membership, all: Vec::new() } };
        let through = |viewer: &Proc| {
            let root = locate(None, &viewer.root());
            (viewer.mounts().into_iter())
                .filter(|mount| mount.fs_type == controller.file_system)
                .filter(|mount| mount.fs_type == V2.file_system || mount.super_options.contains_key("memory"))
                .filter_map(|mount| shown_by(root.as_ref()?, &mount, controller, path, pid))
                .max_by_key(Vec::len)
        };
        let all = through(own).or_else(|| through(process));
        Self { all: all.unwrap_or_default(), membership }
    }
}

/// Where the text of `/proc/PID/cgroup` puts a process for this controller. Version 2 has an empty name.
fn path_for<'a>(membership: &'a str, controller: &str) -> Option<&'a Path> {
    membership.lines().find_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(':')?;
        names.split(',').any(|it| it == controller).then(|| Path::new(path))
    })
}

/// The group at `path`, and those around it up to the root of the mount. `None` if the mount does not have it.
fn shown_by(
    root: &File,
    mount: &MountInfo,
    controller: &'static Controller,
    path: &Path,
    pid: u32,
) -> Option<Vec<Group>> {
    let mounted = locate(Some(root), &unescape(&mount.mount_point.to_string_lossy()))?;
    let device = mounted.metadata().ok()?.dev();
    // Another mount may cover this one.
    if mount.majmin != format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)) {
        return None;
    }
    let top = fd_path(&mounted);
    let ((mount_ups, mount_names), (ups, names)) = (split(&unescape(&mount.root)), split(path));
    let inside = match mount_ups.checked_sub(ups)? {
        0 => names.strip_prefix(mount_names).ok()?.to_owned(),
        _ if mount_names.components().next().is_some() => return None,
        // The mount is older than the namespace, and the kernel does not name the groups between their roots.
        unnamed => {
            let has_process = |group: &PathBuf| {
                text(&group.join("cgroup.procs")).lines().any(|line| line.parse() == Ok(pid))
            };
            let starts = (0..unnamed)
                .fold(vec![top.clone()], |level, _| level.iter().flat_map(|it| children(it)).collect());
            starts
                .iter()
                .map(|start| start.join(&names))
                .find(has_process)?
                .strip_prefix(&top)
                .ok()?
                .to_owned()
        }
    };
    let open = |group: &Path| {
        let directory = locate(None, &top.join(group))?;
        let status = directory.metadata().ok().filter(|status| status.dev() == device)?;
        let is_outermost = group.as_os_str().is_empty();
        Some(Group { controller, directory: directory.into(), is_outermost, id: status.ino() })
    };
    inside.ancestors().map(open).collect()
}

fn children(group: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// How many steps up a path takes, and the names that follow.
fn split(path: &Path) -> (usize, PathBuf) {
    let ups = path.components().filter(|part| *part == Component::ParentDir).count();
    (ups, path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// A table of mounts has these four characters in octal. The names of systemd's groups often have a backslash.
pub(crate) fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The groups around process 7, where `viewer` has mounted the group `root` at `/c g`.
    fn groups(
        viewer: &str,
        root: &str,
        membership: &str,
        files: &[(&str, &str)],
    ) -> (Groups, impl Sized + use<>) {
        let proc = tempfile::tempdir().unwrap();
        let device = proc.path().metadata().unwrap().dev();
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let mounts = ["cgroup cgroup rw,cpu", "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"]
            .map(|kind| format!("2 1 {major}:{minor} {root} /c\\040g rw - {kind}\n"));
        let own = [("7/cgroup".to_owned(), membership), (format!("{viewer}/mountinfo"), &mounts.concat())];
        let files = files.iter().map(|(name, text)| (format!("{viewer}/root/c g/{name}"), *text));
        for (name, text) in files.chain(own) {
            let path = proc.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        (Groups::seen_by(&Proc(proc.path().join("self")), &Proc(proc.path().join("7")), 7), proc)
    }

    #[test]
    fn only_a_mount_that_leads_to_the_group_is_read() {
        let files = [
            ("memory.max", "1"),
            ("a/memory.max", "2"),
            ("a/b/memory.max", "3"),
            ("a/b/cgroup.procs", "6\n7\n"),
            ("z/b/memory.max", "4"),
            ("z/b/cgroup.procs", "77\n"),
        ];
        let cases: [(&str, &str, &[u64]); 12] = [
            ("/", "/a/b", &[3, 2, 1]),
            ("/", "/", &[1]),
            ("/", "/..", &[]),
            ("/", "/../a", &[]),
            ("/", "/gone", &[]),
            (r"/x\134x2dy", r"/x\x2dy/a", &[2, 1]),
            ("/docker/1f", "/docker/2e", &[]),
            ("/../pod", "/../pod/a", &[2, 1]),
            ("/../pod", "/", &[]),
            ("/..", "/../a", &[2, 1]),
            ("/../..", "/", &[3, 2, 1]),
            ("/../..", "/../b", &[3, 2, 1]),
        ];
        for viewer in ["self", "7"] {
            for (root, path, limits) in cases {
                let (groups, _files) = groups(viewer, root, &format!("0::{path}\n"), &files);
                let found: Vec<u64> = groups.all.iter().filter_map(|it| it.number("memory.max")).collect();
                assert_eq!(found, limits, "{path} through {root}");
            }
        }
    }

    #[test]
    fn the_room_before_a_kill_counts_every_cache_and_a_limit_out_of_sight() {
        let room = |membership, files: &[_]| {
            let (groups, _files) = groups("self", "/", membership, files);
            groups.all[0].room()
        };
        let new = [
            ("memory.max", "5000"),
            ("memory.high", "1"),
            ("memory.current", "4900"),
            ("memory.stat", "active_file 1\ninactive_file 2\nslab_reclaimable 4\nshmem 8\n"),
        ];
        assert_eq!([room("0::/\n", &new), room("0::/\n", &new[..3])], [Some(107), None]);
        let old = [
            ("memory.limit_in_bytes", "9000"),
            ("memory.usage_in_bytes", "1900"),
            ("memory.stat", "hierarchical_memory_limit 2000\ntotal_active_file 5\n"),
        ];
        assert_eq!(room("4:memory:/\n", &old), Some(105));
    }

    #[test]
    fn the_strictest_group_decides_on_swap() {
        let files = [("a/memory.swap.max", "max"), ("memory.swap.max", "90"), ("memory.swap.current", "20")];
        let (groups, _files) = groups("self", "/", "0::/a\n", &files);
        assert_eq!(groups.swap_room(), 70);
    }

    #[test]
    fn the_lower_limit_and_the_cache_count_in_either_version() {
        let left = |membership, files| {
            let (groups, _files) = groups("self", "/", membership, files);
            groups.all.iter().map(Group::room_before_pressure).collect::<Vec<_>>()
        };
        let nested = [
            ("app/memory.max", "max\n"),
            ("app/memory.current", "100\n"),
            ("memory.max", "5000\n"),
            ("memory.high", "4000\n"),
            ("memory.current", "3000\n"),
            ("memory.stat", "active_file 7\ninactive_file 500\n"),
        ];
        assert_eq!(left("0::/app\n", &nested[..]), [None, Some(1500)]);
        let old = [
            ("memory.limit_in_bytes", "2000\n"),
            ("memory.usage_in_bytes", "1900\n"),
            ("memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(left("5:cpu:/other\n4:memory:/\n0::/unified\n", &old[..]), [Some(300)]);
    }
}
