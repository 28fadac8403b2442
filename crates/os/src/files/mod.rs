//! Creates files where another user cannot redirect them. Every file that heaptrace leaves behind is made here.
//!
//! A path is resolved once, by [`Place::find`], and all later work goes through the open directory.

mod draft;
pub mod overlay;
mod place;
pub mod root;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use bytemuck::Pod;
use rustix::fs::{Mode, OFlags};

pub use self::draft::Draft;
pub use self::place::{End, Place};

/// The mode of a file that only its owner can read.
pub const PRIVATE: u32 = 0o600;

/// Opens one entry of a directory, and never what it links to. A new file is [`PRIVATE`].
pub fn open_in(directory: &File, name: impl AsRef<OsStr>, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name.as_ref(), flags, Mode::from_raw_mode(PRIVATE))?.into())
}

/// Describes one entry of a directory, and never what it links to.
pub fn stat_in(directory: &File, name: impl AsRef<OsStr>) -> io::Result<Metadata> {
    open_in(directory, name, OFlags::PATH)?.metadata()
}

pub fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Whole reads from a file, or from the memory of a process.
pub trait ReadAt: FileExt {
    fn bytes_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    fn value_at<T: Pod>(&self, offset: u64) -> io::Result<T> {
        let mut value = T::zeroed();
        self.read_exact_at(bytemuck::bytes_of_mut(&mut value), offset).map(|()| value)
    }
}

impl ReadAt for File {}
