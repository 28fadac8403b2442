//! All that a memory cgroup says of itself.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use heaptrace_profile::service::{Figures, KernelPart};

use super::{Group, V1, V1_KERNEL, V2, children};
use crate::files::root::locate;
use crate::procfs::{fd_path, host_file, number_after, text};

/// No more groups than this are looked for below one.
const MOST_GROUPS: usize = 10_000;

impl Group {
    /// Takes its directory, or a path as `/proc/PID/cgroup` writes it.
    pub fn open(path: &Path) -> Option<Self> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let below = ["/sys/fs/cgroup", "/sys/fs/cgroup/memory"].map(|top| Path::new(top).join(relative));
        [path.to_owned()].iter().chain(&below).find_map(|path| {
            let controller = [&V1, &V2].into_iter().find(|it| path.join(it.usage).exists())?;
            let directory = locate(None, path)?;
            let id = directory.metadata().ok()?.ino();
            Some(Self { controller, directory: directory.into(), is_outermost: false, id })
        })
    }

    pub fn version(&self) -> u8 {
        if self.controller.file_system == V1.file_system { 1 } else { 2 }
    }

    /// It has the whole host. In version 2 that has no figures.
    pub fn is_root(&self) -> bool {
        self.file("release_agent").exists() || self.number(self.controller.usage).is_none()
    }

    /// Also those of the groups below it. heaptrace itself is left out.
    pub fn pids(&self) -> Vec<u32> {
        members(&fd_path(&*self.directory))
    }

    /// Its own, and those of the groups below it.
    pub fn ids(&self) -> Vec<u64> {
        subtree(&fd_path(&*self.directory)).iter().filter_map(|it| Some(it.metadata().ok()?.ino())).collect()
    }

    /// `None` once the group has been removed. The limit is the group's own.
    pub fn figures(&self) -> Option<Figures> {
        let (current, statistics) = (self.number(self.controller.usage)?, text(&self.file("memory.stat")));
        let line = |name: &str| number_after(&statistics, &format!("{name} "));
        let sum = |names: &[&str]| names.iter().filter_map(|name| line(name)).sum::<u64>();
        let entries = text(&host_file("sys/fs/dentry-state"));
        let entry = |at| entries.split_whitespace().nth(at).and_then(|it| it.parse().ok()).unwrap_or(0);
        let limit = self.limit(&self.controller.limits[..1]);
        let common = Figures { current, limit, host_entries: [0, 4].map(entry), ..Figures::default() };
        Some(match self.version() {
            1 => Figures {
                anonymous: line("total_rss")?,
                file: sum(&["total_cache"]),
                shmem: sum(&["total_shmem"]),
                mapped: sum(&["total_mapped_file"]),
                active_file: sum(&["total_active_file"]),
                inactive_file: sum(&["total_inactive_file"]),
                dirty: sum(&["total_dirty", "total_writeback"]),
                kernel: self.number(V1_KERNEL).unwrap_or(0),
                ..common
            },
            _ => Figures {
                anonymous: line("anon")?,
                file: sum(&["file"]),
                shmem: sum(&["shmem"]),
                mapped: sum(&["file_mapped"]),
                active_file: sum(&["active_file"]),
                inactive_file: sum(&["inactive_file"]),
                dirty: sum(&["file_dirty", "file_writeback"]),
                sock: sum(&["sock"]),
                // The sum has a line of its own from Linux 5.18.
                kernel: line("kernel").unwrap_or(sum(&[
                    "slab",
                    "kernel_stack",
                    "pagetables",
                    "percpu",
                    "vmalloc",
                ])),
                kernel_parts: [
                    (KernelPart::DirectoryEntries, "slab_reclaimable"),
                    (KernelPart::PageTables, "pagetables"),
                    (KernelPart::Stacks, "kernel_stack"),
                ]
                .into_iter()
                .filter_map(|(part, name)| Some((part, line(name)?)))
                .collect(),
                ..common
            },
        })
    }
}

/// The processes in a cgroup's directory and below it, but for heaptrace and those outside its pid namespace.
pub fn members(group: &Path) -> Vec<u32> {
    let listed = |group: &PathBuf| {
        Vec::from_iter(text(&group.join("cgroup.procs")).lines().filter_map(|pid| pid.parse::<u32>().ok()))
    };
    subtree(group).iter().flat_map(listed).filter(|pid| ![0, std::process::id()].contains(pid)).collect()
}

fn subtree(top: &Path) -> Vec<PathBuf> {
    let (mut groups, mut next) = (vec![top.to_owned()], 0);
    while let Some(group) = groups.get(next).filter(|_| next < MOST_GROUPS) {
        groups.extend(children(group));
        next += 1;
    }
    groups
}
