//! A file that takes its name only when it is whole.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{AtFlags, OFlags};

use super::open_in;

/// It is hidden, only its owner can read it, and it is removed if it is dropped.
pub struct Draft<'a> {
    pub file: File,
    directory: &'a File,
    name: String,
}

impl<'a> Draft<'a> {
    pub fn new(directory: &'a File) -> io::Result<Self> {
        let name = format!(".heaptrace-{:016x}", RandomState::new().hash_one(()));
        let file = open_in(directory, &name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        Ok(Self { file, directory, name })
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode))
    }

    /// Takes over the name. What had it is not written to, so other names of that keep their contents.
    pub fn publish(self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.file.sync_all()?;
        let file = self.file.try_clone()?;
        rustix::fs::renameat(self.directory, &self.name, self.directory, name.as_ref())?;
        Ok(file)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.directory, &self.name, AtFlags::empty());
    }
}
