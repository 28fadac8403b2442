//! Opens files at paths that a target chose. They may lead to a pipe or a device, or out of a container.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::procfs::fd_path;

/// Finds `path` without opening what is there. Links and `..` stay inside `root`; `None` is our own root.
pub fn locate(root: Option<&File>, path: &Path) -> Option<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let Some(root) = root else {
        return rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from);
    };
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    // The kernel asks for another try when a rename or a mount raced with the lookup.
    let mut tries = (0..16).map(|_| rustix::fs::openat2(root, path, flags, Mode::empty(), inside));
    let settled = |result: &Result<OwnedFd, Errno>| !matches!(result, Err(Errno::AGAIN));
    tries.find(settled)?.ok().map(File::from)
}

/// Opens a located file for reading, if it is a regular one. Those in `/proc` can block, and have no size.
pub fn open_regular(located: &File) -> Option<File> {
    let stat = located.metadata().ok()?;
    (stat.is_file() && stat.len() > 0).then(|| File::open(fd_path(located)).ok())?
}
