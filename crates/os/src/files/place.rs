//! Resolves a path one name at a time, and refuses what another user has planted on the way.
//!
//! The kernel's `protected_symlinks` is no substitute: it can be off, and covers only the last name in a
//! sticky directory.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;

use super::{open_in, stat_in};

/// The kernel's own limit on the symbolic links in a path.
const MAX_LINKS: usize = 40;
const PROC_ROOT_INODE: u64 = 1;

/// Where a path leads.
pub struct Place {
    /// The last directory on the way that exists, opened with `O_PATH`.
    pub directory: File,
    pub end: End,
}

pub enum End {
    /// The directory itself.
    Directory,
    /// The names below the directory, of which the first does not exist.
    Missing(Vec<OsString>),
    /// An entry that is neither a directory nor a link.
    Entry(OsString, Metadata),
    /// A link in `/proc` that stands for an open file, and that file.
    Descriptor(OsString, Metadata),
}

impl Place {
    /// Follows the links of root and of this user. It follows those of `sudo_user`, a uid and a gid, only to
    /// a place where that user may write.
    pub fn find(path: &Path, sudo_user: Option<(u32, u32)>) -> io::Result<Self> {
        Self::find_from(open_followed(CWD, if path.has_root() { "/" } else { "." })?, path, sudo_user)
    }

    /// The same, for a path that starts at `directory`.
    pub fn find_from(directory: File, path: &Path, sudo_user: Option<(u32, u32)>) -> io::Result<Self> {
        let mut walk = Walk { directory, sudo_user, sudo_link: None, links: 0, has_other_root: false };
        let end = walk.along(path)?;
        let place = Self { directory: walk.directory, end };
        match walk.sudo_link.zip(sudo_user) {
            Some((link, user)) if !place.is_writable_by(user)? => Err(refusal(
                &link,
                &format!("is a symbolic link of user {} to where it may not write", user.0),
            )),
            _ => Ok(place),
        }
    }

    /// Goes by the owner, the main group and the mode, so it can err only toward no.
    fn is_writable_by(&self, (uid, gid): (u32, u32)) -> io::Result<bool> {
        let allows = |stat: &Metadata| {
            stat.uid() == uid || stat.mode() & if stat.gid() == gid { 0o020 } else { 0o002 } != 0
        };
        let directory = self.directory.metadata()?;
        Ok(match &self.end {
            End::Directory | End::Missing(_) => allows(&directory),
            End::Entry(_, stat) if stat.is_file() => {
                directory.uid() == uid || (allows(&directory) && stat.uid() == uid)
            }
            End::Entry(_, stat) | End::Descriptor(_, stat) => allows(stat),
        })
    }

    /// The directory that the path names, if it exists.
    pub fn into_directory(self) -> io::Result<File> {
        match self.end {
            End::Directory => Ok(self.directory),
            End::Missing(_) => Err(Errno::NOENT.into()),
            End::Entry(..) | End::Descriptor(..) => Err(Errno::NOTDIR.into()),
        }
    }

    /// The same, after making those that are missing. They get `mode`, whatever the umask.
    pub fn create_directory(self, mode: u32) -> io::Result<File> {
        let End::Missing(names) = &self.end else { return self.into_directory() };
        names.iter().try_fold(self.directory, |parent, name| {
            let is_new = match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(mode)) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            let directory = open_in(&parent, name, OFlags::DIRECTORY)?;
            if is_new {
                directory.set_permissions(Permissions::from_mode(mode))?;
            }
            Ok(directory)
        })
    }

    /// The directory and the name of a file, which need not exist.
    pub fn into_file(self) -> io::Result<(File, OsString)> {
        match self.end {
            End::Entry(name, _) | End::Descriptor(name, _) => Ok((self.directory, name)),
            End::Missing(mut names) if names.len() == 1 => Ok((self.directory, names.remove(0))),
            End::Missing(_) => Err(Errno::NOENT.into()),
            End::Directory => Err(Errno::ISDIR.into()),
        }
    }
}

struct Walk {
    directory: File,
    sudo_user: Option<(u32, u32)>,
    /// A link of that user that was followed.
    sudo_link: Option<OsString>,
    links: usize,
    /// The way led through a link such as `/proc/PID/root`. A container's root is not to be trusted as ours is.
    has_other_root: bool,
}

impl Walk {
    fn along(&mut self, path: &Path) -> io::Result<End> {
        let reversed = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
        let mut names = reversed(path);
        while let Some(name) = names.pop() {
            let entry = match open_in(&self.directory, &name, OFlags::PATH) {
                Err(error) if error.kind() == ErrorKind::NotFound && !names.iter().any(|it| it == "..") => {
                    return Ok(End::Missing([name].into_iter().chain(names.into_iter().rev()).collect()));
                }
                entry => entry?,
            };
            let stat = entry.metadata()?;
            let end = if stat.is_dir() {
                self.directory = entry;
                continue;
            } else if !stat.is_symlink() {
                self.check_entry(&name, &stat)?;
                End::Entry(name, stat)
            } else if self.is_among_descriptors()? {
                let target = open_followed(&self.directory, &name)?;
                let target_stat = target.metadata()?;
                if target_stat.is_dir() {
                    (self.directory, self.has_other_root) = (target, true);
                    continue;
                }
                self.check_link(&name, &stat)?;
                End::Descriptor(name, target_stat)
            } else {
                self.check_link(&name, &stat)?;
                let target = rustix::fs::readlinkat(&entry, "", Vec::new())?;
                names.extend(reversed(&PathBuf::from(OsString::from_vec(target.into_bytes()))));
                continue;
            };
            return if names.is_empty() { Ok(end) } else { Err(Errno::NOTDIR.into()) };
        }
        Ok(End::Directory)
    }

    /// Below the top of `/proc`, a link's text is no path: only the kernel can follow it.
    fn is_among_descriptors(&self) -> io::Result<bool> {
        let is_proc = rustix::fs::fstatfs(&self.directory)?.f_type == PROC_SUPER_MAGIC;
        Ok(is_proc && self.directory.metadata()?.ino() != PROC_ROOT_INODE)
    }

    fn check_link(&mut self, name: &OsStr, stat: &Metadata) -> io::Result<()> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        } else if self.has_other_root {
            return Err(refusal(name, "is a symbolic link among another process's files"));
        } else if self.is_sudo_user(stat.uid()) {
            self.sudo_link = Some(name.into());
        } else if !self.is_trusted(stat.uid())? {
            return Err(refusal(name, &format!("is a symbolic link of another user (uid {})", stat.uid())));
        }
        self.check_names(name, stat)
    }

    /// A regular file is only ever replaced, so whose it is does not matter. Anything else is written to.
    fn check_entry(&self, name: &OsStr, stat: &Metadata) -> io::Result<()> {
        if stat.file_type().is_fifo() && !self.is_sudo_user(stat.uid()) && !self.is_trusted(stat.uid())? {
            return Err(refusal(name, &format!("is a FIFO of another user (uid {})", stat.uid())));
        }
        if stat.is_file() { Ok(()) } else { self.check_names(name, stat) }
    }

    /// A hard link has the owner of the original, whoever made it.
    fn check_names(&self, name: &OsStr, stat: &Metadata) -> io::Result<()> {
        if stat.nlink() > 1 {
            let directory = self.directory.metadata()?;
            if directory.mode() & 0o022 != 0 || !self.is_trusted(directory.uid())? {
                return Err(refusal(name, "is a hard link that another user may have made"));
            }
        }
        Ok(())
    }

    fn is_sudo_user(&self, uid: u32) -> bool {
        self.sudo_user.is_some_and(|(user, _)| user == uid)
    }

    /// In a user namespace the host's root has another uid, which is that of `/`.
    fn is_trusted(&self, uid: u32) -> io::Result<bool> {
        Ok(uid == 0
            || uid == rustix::process::geteuid().as_raw()
            || uid == stat_in(&self.directory, "/")?.uid())
    }
}

fn open_followed(directory: impl std::os::fd::AsFd, name: impl AsRef<OsStr>) -> io::Result<File> {
    Ok(rustix::fs::openat(directory, name.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn refusal(name: &OsStr, what: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, format!("`{}` {what}", name.display()))
}
