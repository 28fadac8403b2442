//! What the processes of a service have open. Listing that opens nothing.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use foldhash::HashMap;
use heaptrace_profile::service::Incomplete;

use super::cached::Stat;
use super::members::Members;
use crate::procfs::Proc;

const MOST_SOCKETS: usize = 1 << 19;
const MOST_FILES: usize = 1 << 14;
const MOST_USERS: usize = 3;

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub pid: u32,
    pub fd: u32,
}

pub struct OpenFile {
    /// It leads to the file, also to a deleted one.
    pub link: PathBuf,
    pub path: PathBuf,
    pub stat: Stat,
    /// Some of the processes, each with whether it may write.
    pub users: Vec<(u32, bool)>,
}

#[derive(Default)]
pub struct Descriptors {
    /// By inode, like the next.
    pub sockets: HashMap<u64, Descriptor>,
    pub pipes: HashMap<u64, Descriptor>,
    /// By device and inode.
    pub files: BTreeMap<(u64, u64), OpenFile>,
    unlisted: u64,
}

impl Descriptors {
    pub fn read(members: &Members, with_files: bool, deadline: Instant) -> Self {
        let mut all = Self::default();
        for (pid, proc) in members.pids().filter_map(|pid| Some((pid, Proc::live(pid)?))) {
            all.unlisted +=
                u64::from(all.add(pid, &proc, with_files, deadline).is_none() && Proc::live(pid).is_some());
        }
        all
    }

    /// `None` unless all were listed.
    fn add(&mut self, pid: u32, proc: &Proc, with_files: bool, deadline: Instant) -> Option<()> {
        (Instant::now() < deadline).then_some(())?;
        for fd in proc.descriptors().ok()? {
            let has_room =
                self.sockets.len() + self.pipes.len() < MOST_SOCKETS && self.files.len() < MOST_FILES;
            (has_room && Instant::now() < deadline).then_some(())?;
            let link = proc.descriptor(fd);
            let path = match link.read_link() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                path => path.ok()?,
            };
            let inode = |kind| path.to_str()?.strip_prefix(kind)?.strip_suffix(']')?.parse().ok();
            if let Some(inode) = inode("socket:[") {
                self.sockets.entry(inode).or_insert(Descriptor { pid, fd });
            } else if let Some(inode) = inode("pipe:[") {
                self.pipes.entry(inode).or_insert(Descriptor { pid, fd });
            } else if let Some(stat) = (with_files && path.is_absolute()).then(|| Stat::of(&link)).flatten() {
                // The link's own mode tells how the file was opened.
                let may_write = link.symlink_metadata().is_ok_and(|it| it.mode() & 0o200 != 0);
                let file =
                    self.files.entry(stat.id).or_insert(OpenFile { link, path, stat, users: Vec::new() });
                if file.users.iter().filter(|it| it.1 == may_write).count() < MOST_USERS {
                    file.users.push((pid, may_write));
                }
            }
        }
        Some(())
    }

    pub fn incomplete(&self) -> Option<Incomplete> {
        (self.unlisted > 0).then_some(Incomplete::Descriptors { processes: self.unlisted })
    }
}
