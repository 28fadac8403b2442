//! An ELF file, held open so that it outlives its name on disk and the process that mapped it.

pub mod constants;
pub mod headers;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use object::{Architecture, Object, ObjectSection, ObjectSegment, ReadCache};

use crate::files::ReadAt;
pub use crate::procfs::fd_path;

/// That of the programs that heaptrace can trace.
pub const NATIVE: Architecture = cfg_select! {
    target_arch = "aarch64" => Architecture::Aarch64,
    target_arch = "arm" => Architecture::Arm,
    _ => Architecture::X86_64,
};

#[cfg(target_pointer_width = "64")]
pub type NativeHeader = object::elf::FileHeader64<object::Endianness>;
#[cfg(target_pointer_width = "32")]
pub type NativeHeader = object::elf::FileHeader32<object::Endianness>;

/// Tells files apart, and a file from its own later contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl FileId {
    pub fn of(file: &File) -> std::io::Result<Self> {
        let stat = file.metadata()?;
        Ok(Self {
            device: stat.dev(),
            inode: stat.ino(),
            size: stat.size(),
            modified: (stat.mtime(), stat.mtime_nsec()),
        })
    }
}

#[derive(Debug)]
pub struct Module {
    pub id: FileId,
    /// The path that the target saw. It is for showing; [`Module::open_path`] is for opening.
    pub path: PathBuf,
    /// In lower-case hex.
    pub build_id: Option<String>,
    pub architecture: Architecture,
    /// The root directory of a process that mapped the file, where its debug files would be.
    pub root: Option<Arc<File>>,
    pub file: File,
    segments: Vec<Segment>,
}

#[derive(Debug)]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub executable: bool,
}

impl Module {
    pub fn new(file: File, path: PathBuf, root: Option<Arc<File>>) -> Result<Self> {
        let cache = ReadCache::new(&file);
        let elf = object::File::parse(&cache)
            .with_context(|| format!("{} is not a readable ELF file", path.display()))?;
        let build_id = elf.build_id().ok().flatten();
        let segments = elf.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            Segment {
                address: segment.address(),
                offset,
                size,
                executable: segment.permissions().executable(),
            }
        });
        Ok(Self {
            id: FileId::of(&file)?,
            build_id: build_id.map(|id| id.iter().map(|byte| format!("{byte:02x}")).collect()),
            architecture: elf.architecture(),
            segments: segments.collect(),
            path,
            root,
            file,
        })
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// A path that opens the held file, with a read position of its own.
    pub fn open_path(&self) -> PathBuf {
        fd_path(&self.file)
    }

    /// By its name: it is an executable, and no library.
    pub fn is_program(&self) -> bool {
        !is_library(&self.path)
    }

    /// Its table of dynamic symbols has one of these names, as when it calls that function of a library.
    pub fn links_to(&self, functions: &[&str]) -> bool {
        let cache = ReadCache::new(&self.file);
        let names =
            object::File::parse(&cache).ok().and_then(|elf| elf.section_by_name(".dynstr")?.data().ok());
        // The linker stores a name that ends another only once.
        let has = |names, function| memchr::memmem::find(names, format!("{function}\0").as_bytes()).is_some();
        names.is_some_and(|names| functions.iter().any(|function| has(names, function)))
    }

    /// The file still has the contents that it had when it was opened.
    pub fn unchanged(&self) -> bool {
        FileId::of(&self.file).is_ok_and(|now| now == self.id)
    }

    /// The address that the file's symbols give to the byte at `offset`.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|s| offset.wrapping_sub(s.offset) < s.size)?;
        segment.address.checked_add(offset - segment.offset)
    }

    /// What the file has at the addresses that its symbols use.
    pub fn bytes_at(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.file.bytes_at(self.offset_of(address)?, length).ok()
    }

    /// The inverse of [`Module::address_of`].
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|s| address.wrapping_sub(s.address) < s.size)?;
        segment.offset.checked_add(address - segment.address)
    }
}

pub fn is_library(path: &std::path::Path) -> bool {
    path.file_name().unwrap_or_default().to_string_lossy().contains(".so")
}

/// By its name, it is the library that heaptrace preloads.
pub fn is_agent(path: &std::path::Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libheaptrace"))
}
