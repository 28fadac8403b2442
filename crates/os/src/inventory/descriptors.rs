//! What the processes of a service have open. Listing that opens nothing.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use foldhash::HashMap;
use heaptrace_profile::service::Incomplete;

use super::cached::Stat;
use super::members::Members;
use crate::procfs::Proc;

/// Of all the processes, and of each whatever the time.
const MOST_DESCRIPTORS: f64 = 131_072.0;
const LEAST_DESCRIPTORS: usize = 128;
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
    /// By pid, for a process whose descriptors were sampled: how many each stands for.
    pub weights: BTreeMap<u32, f64>,
    unlisted: u64,
}

impl Descriptors {
    /// Each process gets its share of the time and of the room.
    pub fn read(members: &Members, with_files: bool, deadline: Instant) -> Self {
        let (mut all, mut lists) = (Self::default(), Vec::new());
        for (pid, proc) in members.pids().filter_map(|pid| Some((pid, Proc::live(pid)?))) {
            lists.push((pid, proc.descriptors(), proc));
        }
        let total = lists.iter().flat_map(|(_, fds, _)| fds).map(Vec::len).sum::<usize>().max(1) as f64;
        let time = deadline.saturating_duration_since(Instant::now());
        for (pid, fds, proc) in lists {
            let listed = fds.ok().and_then(|mut fds| {
                // In this order, those that there is time for are a fair sample.
                fds.sort_by_cached_key(|fd| foldhash::quality::FixedState::default().hash_one(fd));
                let share = fds.len() as f64 / total;
                let (end, most) =
                    (Instant::now() + time.mul_f64(share), (MOST_DESCRIPTORS * share).ceil() as usize);
                for (seen, fd) in fds.iter().enumerate() {
                    if seen >= LEAST_DESCRIPTORS && (seen >= most || Instant::now() > end) {
                        all.weights.insert(pid, fds.len() as f64 / seen as f64);
                        break;
                    }
                    all.add(Descriptor { pid, fd: *fd }, &proc, with_files)?;
                }
                Some(())
            });
            all.unlisted += u64::from(listed.is_none() && Proc::live(pid).is_some());
        }
        all
    }

    /// `None` if that is not permitted.
    fn add(&mut self, Descriptor { pid, fd }: Descriptor, proc: &Proc, with_files: bool) -> Option<()> {
        let link = proc.descriptor(fd);
        let path = match link.read_link() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Some(()),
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
            let file = self.files.entry(stat.id).or_insert(OpenFile { link, path, stat, users: Vec::new() });
            if file.users.iter().filter(|it| it.1 == may_write).count() < MOST_USERS {
                file.users.push((pid, may_write));
            }
        }
        Some(())
    }

    pub fn incomplete(&self) -> impl Iterator<Item = Incomplete> {
        let unlisted = (self.unlisted > 0).then_some(Incomplete::Descriptors { processes: self.unlisted });
        unlisted.into_iter().chain((!self.weights.is_empty()).then_some(Incomplete::SampledDescriptors))
    }
}
