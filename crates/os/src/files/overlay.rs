//! Files on overlayfs. A change to one, even to its mode or its times, copies it to the upper layer. A process that has
//! it mapped keeps the lower layer's file, yet every path opens the copy, with the same device and inode.

use std::fs::File;

use super::ReadAt;
use crate::procfs::Proc;
use crate::procfs::maps::Mapping;

pub fn is_on_overlay(file: &File) -> bool {
    rustix::fs::fstatfs(file)
        .is_ok_and(|system| system.f_type == libc::OVERLAYFS_SUPER_MAGIC as rustix::fs::FsWord)
}

/// Whether `file` is no longer the ELF file whose `code` a process runs. The headers and the build id tell.
pub fn is_rewritten(file: &File, code: &Mapping, mappings: &[Mapping], proc: &Proc) -> bool {
    const HEADERS_BYTES: usize = 1 << 10;
    let differs = || {
        let is_start = |it: &&Mapping| {
            (it.device, it.inode, it.offset) == (code.device, code.inode, 0) && it.start <= code.start
        };
        // Code can share the first page, and may have been patched.
        let start = mappings.iter().rfind(is_start).filter(|it| it.readable && !it.writable)?;
        let length = if start.executable {
            size_of::<object::elf::FileHeader32<object::Endianness>>()
        } else {
            HEADERS_BYTES
        };
        Some(proc.memory().ok()?.bytes_at(start.start, length).ok()? != file.bytes_at(0, length).ok()?)
    };
    is_on_overlay(file) && differs() == Some(true)
}
