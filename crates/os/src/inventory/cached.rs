//! How much of a file is in memory, and whether a cgroup is charged for that. Nothing is read from the file.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use memmap2::{Advice, Mmap, MmapOptions};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, StatxTimestamp};

use crate::files::ReadAt;
use crate::files::root::locate;
use crate::procfs::{Proc, fd_path, host_file, text};

/// A larger file is judged by so many pieces of so many pages, spread evenly.
const PIECES: u64 = 64;
const PIECE_PAGES: u64 = 4096;
/// The cgroup of so many pages of a piece is looked up.
const SAMPLES: usize = 4;

/// Of a regular file.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    /// Its device and its inode.
    pub id: (u64, u64),
    pub length: u64,
    /// On its disk, or in memory for tmpfs.
    pub allocated: u64,
    pub uid: u32,
    pub is_deleted: bool,
    pub created: Option<SystemTime>,
    pub written: SystemTime,
    pub accessed: SystemTime,
}

/// It does not wait for the server of a network file system.
pub fn statx(
    directory: impl rustix::fd::AsFd,
    path: impl rustix::path::Arg,
    flags: AtFlags,
) -> Option<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    rustix::fs::statx(directory, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).ok()
}

pub fn device(stat: &Statx) -> u64 {
    rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor)
}

impl Stat {
    pub fn of(link: &Path) -> Option<Self> {
        Self::new(&statx(rustix::fs::CWD, link, AtFlags::empty())?)
    }

    pub fn new(stat: &Statx) -> Option<Self> {
        let time = |it: StatxTimestamp| {
            UNIX_EPOCH + Duration::new(it.tv_sec.clamp(0, u32::MAX.into()) as u64, it.tv_nsec)
        };
        FileType::from_raw_mode(stat.stx_mode.into()).is_file().then(|| Self {
            id: (device(stat), stat.stx_ino),
            length: stat.stx_size,
            allocated: stat.stx_blocks.saturating_mul(512),
            uid: stat.stx_uid,
            is_deleted: stat.stx_nlink == 0,
            created: (stat.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(stat.stx_btime)),
            written: time(stat.stx_ctime),
            accessed: time(stat.stx_atime),
        })
    }
}

pub struct Cached {
    pub bytes: u64,
    /// The share of them that the cgroup is charged for. Only root can tell.
    pub own_share: Option<f64>,
}

pub struct PageCache {
    /// The ids of the cgroup and of those below it.
    groups: Vec<u64>,
    /// heaptrace's `pagemap`, and the cgroup of each page of the host.
    tables: Option<[File; 2]>,
    /// The inodes of files with a lease. Opening one would send its holder a signal.
    leased: BTreeSet<u64>,
}

impl PageCache {
    pub fn new(groups: Vec<u64>) -> Self {
        let tables =
            File::open(Proc::own().path("pagemap")).ok().zip(File::open(host_file("kpagecgroup")).ok());
        let locks = text(&host_file("locks"));
        let leases = locks.lines().filter(|it| it.contains("LEASE") || it.contains("DELEG"));
        let inode =
            |line: &str| line.split_whitespace().find_map(|it| it.splitn(3, ':').nth(2)?.parse().ok());
        Self { groups, tables: tables.map(Into::into), leased: leases.filter_map(inode).collect() }
    }

    /// `path` is under `root`, or else under heaptrace's own. `None` if the file may not be examined.
    pub fn of(&self, root: Option<&File>, path: &Path, stat: &Stat) -> Option<Cached> {
        let located = locate(root, path).filter(|_| !self.leased.contains(&stat.id.1))?;
        Stat::new(&statx(&located, "", AtFlags::EMPTY_PATH)?).filter(|it| it.id == stat.id)?;
        // Whoever may leave the time of access alone is also told the truth by `mincore`.
        let flags = OFlags::RDONLY | OFlags::NOATIME | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(fd_path(&located), flags, Mode::empty()).ok()?);
        let page = rustix::param::page_size();
        let pages = stat.length.div_ceil(page as u64);
        let (mut seen, mut cached, mut asked, mut own) = (0, 0, 0.0, 0.0);
        for first in (0..pages).step_by(pages.div_ceil(PIECES).max(PIECE_PAGES) as usize) {
            let mut present = vec![0u8; PIECE_PAGES.min(pages - first) as usize];
            let mut options = MmapOptions::new();
            // SAFETY: the mapping is never read, so a change to the file cannot be seen through it.
            let piece =
                unsafe { options.offset(first * page as u64).len(present.len() * page).map(&file) }.ok()?;
            // SAFETY: the range is mapped, and `present` has a byte for each of its pages.
            let status =
                unsafe { libc::mincore(piece.as_ptr().cast_mut().cast(), piece.len(), present.as_mut_ptr()) };
            (status == 0).then_some(())?;
            let offsets =
                Vec::from_iter((0..present.len()).filter(|at| present[*at] & 1 != 0).map(|at| at * page));
            (seen, cached) = (seen + present.len() as u64, cached + offsets.len() as u64);
            for run in offsets.chunks(offsets.len().div_ceil(SAMPLES).max(1)) {
                if let Some(group) = self.group_of(&piece, run[run.len() / 2]) {
                    asked += run.len() as f64;
                    own += if self.groups.contains(&group) { run.len() as f64 } else { 0.0 };
                }
            }
        }
        let bytes = (cached as f64 / seen.max(1) as f64 * pages as f64) as u64 * page as u64;
        Some(Cached { bytes, own_share: (asked > 0.0).then(|| own / asked) })
    }

    /// Of a page that is cached.
    fn group_of(&self, piece: &Mmap, offset: usize) -> Option<u64> {
        const FRAME: u64 = (1 << 55) - 1;
        let ([pagemap, groups], page) = (self.tables.as_ref()?, rustix::param::page_size());
        // The first keeps the kernel from reading ahead. The second fails where a read would end heaptrace with SIGBUS.
        piece
            .advise(Advice::Random)
            .and_then(|()| piece.advise_range(Advice::PopulateRead, offset, page))
            .ok()?;
        let entry: u64 = pagemap.value_at(((piece.as_ptr().addr() + offset) / page) as u64 * 8).ok()?;
        groups.value_at(Some(entry & FRAME).filter(|frame| *frame != 0)? * 8).ok()
    }
}
