//! Walks directories, and keeps a sample of their files that favours the large ones.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::File;
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use foldhash::HashSet;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, StatxAttributes};

use super::cached::{Stat, statx};
use crate::files::root::locate;
use crate::procfs::fd_path;

const SAMPLES: usize = 1024;
const MOST_DIRECTORIES: usize = 1 << 15;

pub struct Found {
    /// The index of the root that `path` is under.
    pub root: usize,
    pub path: PathBuf,
    pub stat: Stat,
}

/// Priority sampling: a file's priority is its size divided by a random fraction, and the highest stay.
#[derive(Default)]
struct Sample {
    kept: BTreeMap<(u64, (u64, u64)), Found>,
    /// The highest priority that did not stay.
    threshold: u64,
}

impl Sample {
    fn offer(&mut self, stat: &Stat, found: impl FnOnce() -> Found) {
        let random = foldhash::quality::FixedState::default().hash_one(stat.id);
        let priority = (stat.allocated as f64 * (u64::MAX as f64 / random as f64)) as u64;
        if priority > self.threshold {
            self.kept.insert((priority, stat.id), found());
        }
        if self.kept.len() > SAMPLES {
            self.threshold = self.kept.pop_first().map_or(0, |((priority, _), _)| priority);
        }
    }

    /// Each with the number of files that it stands for.
    fn weighted(self) -> impl Iterator<Item = (Found, f64)> {
        let weight = move |it: &Found| (self.threshold as f64 / it.stat.allocated as f64).max(1.0);
        self.kept.into_values().rev().map(move |it| {
            let weight = weight(&it);
            (it, weight)
        })
    }
}

pub struct Walk {
    /// Of the files that were used since this moment, and of the others.
    since: SystemTime,
    samples: [Sample; 2],
    visited: HashSet<(u64, u64)>,
    most: u64,
    deadline: Instant,
    pub seen: u64,
    pub refused: u64,
    pub is_cut_short: bool,
}

impl Walk {
    pub fn new(since: SystemTime, most: u64, deadline: Instant) -> Self {
        let (samples, visited) = Default::default();
        Self { since, samples, visited, most, deadline, seen: 0, refused: 0, is_cut_short: false }
    }

    /// Breadth first from all the `tops` at once. It follows no link, and enters no other mount.
    pub fn run(&mut self, roots: &[File], tops: Vec<(usize, PathBuf)>, is_wanted: impl Fn(&Stat) -> bool) {
        let mut queue = VecDeque::from(tops);
        while let Some((root, path)) = queue.pop_front() {
            let Some(located) = locate(Some(&roots[root]), &path) else { continue };
            let Some(own) = statx(&located, "", AtFlags::EMPTY_PATH) else { continue };
            if !self.visited.insert((super::cached::device(&own), own.stx_ino)) {
                continue;
            }
            let open = |flags| {
                rustix::fs::open(
                    fd_path(&located),
                    flags | OFlags::DIRECTORY | OFlags::CLOEXEC,
                    Mode::empty(),
                )
            };
            let entries = match open(OFlags::NOATIME).or_else(|_| open(OFlags::RDONLY)).and_then(Dir::new) {
                Ok(entries) => entries,
                Err(error) => {
                    self.refused += u64::from(error == rustix::io::Errno::ACCESS);
                    continue;
                }
            };
            for entry in entries.map_while(Result::ok).filter(|it| ![c".", c".."].contains(&it.file_name())) {
                if self.seen >= self.most || Instant::now() > self.deadline {
                    self.is_cut_short = true;
                    return;
                }
                self.seen += 1;
                let path = || path.join(OsStr::from_bytes(entry.file_name().to_bytes()));
                let Some(stat) = statx(&located, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW) else {
                    continue;
                };
                if let Some(stat) = Stat::new(&stat).filter(&is_wanted) {
                    let is_recent = stat.written.max(stat.accessed) >= self.since;
                    self.samples[usize::from(!is_recent)].offer(&stat, || Found { root, path: path(), stat });
                } else if FileType::from_raw_mode(stat.stx_mode.into()).is_dir()
                    && !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
                    && super::cached::device(&stat) == super::cached::device(&own)
                {
                    self.is_cut_short |= queue.len() >= MOST_DIRECTORIES;
                    queue.extend((queue.len() < MOST_DIRECTORIES).then(|| (root, path())));
                }
            }
        }
    }

    /// The files that were used lately come first.
    pub fn take(&mut self) -> impl Iterator<Item = (Found, f64)> + use<> {
        std::mem::take(&mut self.samples).into_iter().flat_map(Sample::weighted)
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn a_sample_keeps_the_large_file_and_the_sum_of_the_small_ones() {
        let mut sample = Sample::default();
        for inode in 0..100_000 {
            let allocated = if inode == 777 { 1 << 30 } else { 4096 * (1 + inode % 3) };
            let (written, accessed) = (UNIX_EPOCH, UNIX_EPOCH);
            let stat = Stat {
                id: (1, inode),
                length: 0,
                allocated,
                uid: 0,
                is_deleted: false,
                created: None,
                written,
                accessed,
            };
            sample.offer(&stat, || Found { root: 0, path: PathBuf::new(), stat });
        }
        let (large, small): (Vec<_>, Vec<_>) = sample.weighted().partition(|(it, _)| it.stat.id.1 == 777);
        let sum: f64 = small.iter().map(|(it, weight)| it.stat.allocated as f64 * weight).sum();
        assert!(large[0].1 == 1.0 && (sum / 819_200_000.0 - 1.0).abs() < 0.1, "{sum}");
    }
}
