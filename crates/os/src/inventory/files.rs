//! Finds the files behind a cgroup's page cache and its tmpfs.
//!
//! The kernel keeps no list of them. Open files come first. If those explain too little, directories are searched.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use heaptrace_profile::Kind;
use heaptrace_profile::service::{Files, Incomplete};

use super::LIMIT;
use super::cached::{PageCache, Stat};
use super::descriptors::{Descriptors, OpenFile};
use super::members::Members;
use super::walk::Walk;
use crate::files::root::locate;
use crate::procfs::{self, Proc};
use crate::resident::is_memfd;

const MOST_IN_TMPFS: u64 = 1_000_000;
/// Looking at a file on a disk brings its inode into memory, which heaptrace's cgroup is charged for.
const MOST_ON_DISK: u64 = 50_000;
const MOST_ON_DISK_FROM_INSIDE: u64 = 5_000;
const MOST_NAMESPACES: usize = 16;
/// Where services write, besides the directories that their processes use.
const USUAL: [&str; 7] = ["/var/log", "/tmp", "/var/tmp", "/var/cache", "/var/spool", "/var/lib", "/srv"];
/// No file is opened on any other, since its server could hang or a pseudo file could act.
const LOCAL: [&str; 10] =
    ["ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "overlay", "erofs", "squashfs"];
const IN_MEMORY: [&str; 3] = ["tmpfs", "devtmpfs", "rootfs"];

pub struct Wanted {
    pub kind: Kind,
    /// What the cgroup has of it.
    pub bytes: u64,
    /// The files are ranked by growth if it has grown.
    pub grown: Option<u64>,
    /// heaptrace is in the cgroup.
    pub is_inside: bool,
}

pub struct FileSearch {
    groups: Vec<u64>,
    since: SystemTime,
    /// The bytes in memory of the files that were open at the start.
    first: BTreeMap<(u64, u64), u64>,
}

/// The file systems that the processes see.
#[derive(Default)]
struct Mounts {
    roots: Vec<File>,
    /// By the index of a root and the mount point: the type, and whether it can be written to.
    types: BTreeMap<(usize, PathBuf), (String, bool)>,
    /// The index of each process's root.
    of_process: BTreeMap<u32, usize>,
}

impl Mounts {
    fn of(pids: impl Iterator<Item = u32>) -> Self {
        let (mut mounts, mut namespaces) = (Self::default(), BTreeMap::new());
        for (pid, proc) in pids.filter_map(|pid| Some((pid, Proc::live(pid)?))) {
            let (namespace, next) = (proc.namespace("mnt"), mounts.roots.len());
            if !namespaces.contains_key(&namespace) && next < MOST_NAMESPACES {
                let Some(root) = locate(None, &proc.root()) else { continue };
                mounts.roots.push(root);
                namespaces.insert(namespace, next);
                for mount in proc.mounts() {
                    let point = crate::cgroup::unescape(&mount.mount_point.to_string_lossy());
                    mounts
                        .types
                        .insert((next, point), (mount.fs_type, mount.mount_options.contains_key("rw")));
                }
            }
            mounts.of_process.extend(namespaces.get(&namespace).map(|root| (pid, *root)));
        }
        mounts
    }

    fn type_at(&self, root: usize, path: &Path) -> &str {
        path.ancestors().find_map(|it| self.types.get(&(root, it.into()))).map_or("", |(name, _)| name)
    }

    fn type_of(&self, file: &OpenFile) -> &str {
        let root = file.users.first().and_then(|(pid, _)| self.of_process.get(pid));
        if is_memfd(&file.path) { "tmpfs" } else { root.map_or("", |root| self.type_at(*root, &file.path)) }
    }
}

impl FileSearch {
    pub fn new(groups: Vec<u64>, start: SystemTime) -> Self {
        // The times of files come from a coarser clock.
        Self { groups, since: start - Duration::from_millis(20), first: BTreeMap::new() }
    }

    pub fn remember(&mut self, open: &BTreeMap<(u64, u64), OpenFile>) {
        let mounts = Mounts::of(BTreeSet::from_iter(open.values().map(|it| it.users[0].0)).into_iter());
        let (cache, deadline) = (PageCache::new(self.groups.clone()), Instant::now() + LIMIT);
        for (id, file) in open {
            let file_system = if Instant::now() < deadline { mounts.type_of(file) } else { "" };
            self.first.insert(*id, measure(&cache, file_system, None, &file.link, &file.stat).0);
        }
    }

    pub fn find(
        &self,
        wanted: &Wanted,
        open: &Descriptors,
        members: &Members,
        incomplete: &mut BTreeSet<Incomplete>,
    ) -> Vec<Files> {
        let (is_tmpfs, by_growth) = (wanted.kind == Kind::Tmpfs, wanted.grown.is_some());
        // What an empty cgroup has left behind is looked for where heaptrace runs.
        let mounts = Mounts::of(members.pids().chain(members.pids().next().is_none().then(std::process::id)));
        let (cache, mut found) = (PageCache::new(self.groups.clone()), Vec::new());
        let deadline = Instant::now() + LIMIT;
        let mut files = Vec::from_iter(
            open.files.values().filter(|it| IN_MEMORY.contains(&mounts.type_of(it)) == is_tmpfs),
        );
        files.sort_by_key(|it| std::cmp::Reverse(it.stat.allocated));
        for file in files {
            let file_system = if is_tmpfs || Instant::now() < deadline { mounts.type_of(file) } else { "" };
            let (bytes, certainty) = measure(&cache, file_system, None, &file.link, &file.stat);
            let users = |writes| {
                file.users.iter().filter(|it| it.1 == writes).map(|it| members.owner(it.0)).collect()
            };
            let path = file.path.to_string_lossy();
            let path = path.strip_suffix(" (deleted)").filter(|_| file.stat.is_deleted).unwrap_or(&path);
            let path = path.strip_prefix("/memfd:").map_or(path.into(), |it| format!("memfd:{it}"));
            let entry = self.entry(path, &file.stat, bytes, wanted);
            let is_size = certainty == Certainty::Size;
            found.push(Files { writers: users(true), readers: users(false), is_size, ..entry });
        }
        if is_tmpfs {
            found.extend(segments(members, self.since, wanted));
        }
        let is_enough = |found: &[Files]| {
            found.iter().map(|it| it.figure(by_growth)).sum::<u64>()
                >= wanted.grown.unwrap_or(wanted.bytes) / 10 * 8
        };
        let most = match (is_tmpfs, wanted.is_inside) {
            (true, _) => MOST_IN_TMPFS,
            (false, false) => MOST_ON_DISK,
            (false, true) => MOST_ON_DISK_FROM_INSIDE,
        };
        let (mut walk, deadline) =
            (Walk::new(self.since, most, Instant::now() + LIMIT), Instant::now() + 2 * LIMIT);
        for tops in places(is_tmpfs, &mounts, open) {
            if is_enough(&found) {
                break;
            }
            walk.run(&mounts.roots, tops, |stat| stat.allocated > 0 && !open.files.contains_key(&stat.id));
            for (file, weight) in walk.take() {
                if Instant::now() > deadline {
                    walk.is_cut_short = true;
                    break;
                }
                let (file_system, root) =
                    (mounts.type_at(file.root, &file.path), Some(&mounts.roots[file.root]));
                let (bytes, certainty) = measure(&cache, file_system, root, &file.path, &file.stat);
                // Where the kernel does not say whose pages they are, only what its users own or have just used counts.
                let is_used = file.stat.written.max(file.stat.accessed) >= self.since;
                let is_own = certainty == Certainty::Charged || is_used || members.has_user(file.stat.uid);
                if is_own && (certainty != Certainty::Size || is_used) {
                    let entry = self.entry(
                        file.path.to_string_lossy().into(),
                        &file.stat,
                        (bytes as f64 * weight) as u64,
                        wanted,
                    );
                    let (is_estimate, is_size) = (weight > 1.0, certainty == Certainty::Size);
                    // Nothing is known of most closed files at the start, so all of one that was used since is growth.
                    let has_grown = if is_tmpfs { file.stat.written >= self.since } else { is_used };
                    let (count, growth_bytes) =
                        (weight.round() as u64, if has_grown { entry.growth_bytes } else { 0 });
                    found.push(Files { count, growth_bytes, is_estimate, is_size, ..entry });
                }
            }
        }
        if !is_enough(&found) {
            incomplete.extend(
                walk.is_cut_short.then_some(Incomplete::Files { kind: wanted.kind, seen: walk.seen }),
            );
            incomplete.extend((walk.refused > 0).then_some(Incomplete::Directories { count: walk.refused }));
        }
        Files::summarize(found, by_growth)
    }

    fn entry(&self, path: String, stat: &Stat, bytes: u64, wanted: &Wanted) -> Files {
        // A new file can have the inode of one that has been deleted.
        let is_new = stat.created.is_some_and(|it| it >= self.since);
        let before = self.first.get(&stat.id).filter(|_| !is_new).copied().unwrap_or(0);
        let bytes = bytes.min(wanted.bytes);
        let growth_bytes = bytes.saturating_sub(before).min(wanted.grown.unwrap_or(0));
        Files { path, count: 1, bytes, growth_bytes, is_deleted: stat.is_deleted, ..Files::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Certainty {
    /// The cgroup is charged for so many bytes.
    Charged,
    /// So many are in memory.
    Cached,
    /// It is not known how many of them are.
    Size,
}

fn measure(
    cache: &PageCache,
    file_system: &str,
    root: Option<&File>,
    path: &Path,
    stat: &Stat,
) -> (u64, Certainty) {
    let is_in_memory = IN_MEMORY.contains(&file_system);
    let cached = (is_in_memory || LOCAL.contains(&file_system)).then(|| cache.of(root, path, stat)).flatten();
    // A page of tmpfs that was allocated and never written does not show as cached.
    let bytes = cached.as_ref().filter(|_| !is_in_memory).map_or(stat.allocated, |it| it.bytes);
    match cached.as_ref().and_then(|it| it.own_share) {
        Some(share) => ((bytes as f64 * share) as u64, Certainty::Charged),
        None if is_in_memory || cached.is_some() => (bytes, Certainty::Cached),
        None => (bytes, Certainty::Size),
    }
}

/// The directories to search, in rounds from the likeliest on.
fn places(is_tmpfs: bool, mounts: &Mounts, open: &Descriptors) -> Vec<Vec<(usize, PathBuf)>> {
    let beside =
        |file: &OpenFile| Some((*mounts.of_process.get(&file.users[0].0)?, file.path.parent()?.into()));
    let working = |(pid, root): (&u32, &usize)| Some((*root, Proc::of(*pid).path("cwd").read_link().ok()?));
    let used = open.files.values().filter_map(beside).chain(mounts.of_process.iter().filter_map(working));
    let points = || {
        mounts
            .types
            .iter()
            .filter(|(_, (_, is_writable))| *is_writable || !is_tmpfs)
            .map(|(it, _)| it.clone())
    };
    let usual = (0..mounts.roots.len()).flat_map(|root| USUAL.map(|it| (root, PathBuf::from(it))));
    let is_below_root = |(_, path): &(usize, PathBuf)| path.parent().is_some();
    let rounds: [BTreeSet<_>; 3] = [
        used.filter(is_below_root).collect(),
        usual.chain(points().filter(is_below_root)).collect(),
        points().collect(),
    ];
    let types = if is_tmpfs { &IN_MEMORY[..] } else { &LOCAL };
    let has_type = |(root, path): &(usize, PathBuf)| types.contains(&mounts.type_at(*root, path));
    rounds.into_iter().map(|round| round.into_iter().filter(has_type).collect()).collect()
}

/// The System V segments that a process of the service made or used last, and that nothing has attached now.
fn segments(members: &Members, since: SystemTime, wanted: &Wanted) -> Vec<Files> {
    let since = since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let pids = BTreeSet::from_iter(members.pids().map(u64::from));
    let segment = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace().map(|it| it.parse::<u64>().unwrap_or(0)));
        let [_, _, _, _, creator, last, 0, _, _, _, _, _, detached, _, resident, ..] = fields[..] else {
            return None;
        };
        let user = [last, creator].into_iter().find(|pid| pids.contains(pid))?;
        let growth_bytes = if detached >= since { resident.min(wanted.grown.unwrap_or(0)) } else { 0 };
        let writers = [members.owner(user as u32)].into();
        Some(Files {
            path: "System V shared memory".into(),
            count: 1,
            bytes: resident,
            growth_bytes,
            writers,
            ..Files::default()
        })
    };
    procfs::shared_segments().lines().skip(1).filter_map(segment).collect()
}
