//! Opens what the user named as something that can be read at any offset.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use heaptrace_profile::units;

/// Unpacking stops before it leaves less than this on the disk.
const DISK_RESERVE: u64 = 512 << 20;

/// A regular file or a disk; or an unnamed temporary copy of a pipe or of a zstd file's contents.
#[derive(Debug)]
pub struct Input {
    file: File,
    size: u64,
    pub path: PathBuf,
    pub warnings: Vec<String>,
}

impl Input {
    /// Unpacks zstd, and refuses other compression with the command that undoes it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_raw(path, None)?.unpacked()
    }

    pub fn unpacked(self) -> Result<Self> {
        let (path, mut input) = (&self.path.clone(), self);
        let head = input.part(0, 6)?;
        let tool = match head[..] {
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
            [0x04, 0x22, 0x4d, 0x18, ..] => "lz4",
            [0xfd, b'7', b'z', b'X', b'Z', 0] => "xz",
            [0x1f, 0x8b, 0x08, ..] => "gzip",
            _ => return Ok(input),
        };
        let quoted = path.to_string_lossy().replace('\'', r"'\''");
        let remedy = format!("unpack it with `{tool} -dc < '{quoted}' > unpacked.core`");
        ensure!(tool == "zstd", "{} is compressed; {remedy}", path.display());
        input.file.rewind()?;
        let unpacked = zstd::Decoder::new(&input.file).map_err(Into::into).and_then(|z| Self::copy(path, z));
        unpacked.with_context(|| format!("cannot read {} as it is; {remedy}", path.display()))
    }

    /// Takes the bytes as they are. Of a stream, which may have no end, it keeps `wanted` bytes.
    pub fn open_raw(path: &Path, wanted: Option<u64>) -> Result<Self> {
        let mut file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let stat = file.metadata()?;
        ensure!(!stat.is_dir(), "{} is a directory; name a file", path.display());
        if stat.file_type().is_char_device() && wanted.is_none() {
            bail!("{} is a device that may never end; copy a part of it with `head -c SIZE`", path.display());
        }
        let size = if stat.file_type().is_block_device() { file.seek(SeekFrom::End(0))? } else { stat.len() };
        if size == 0 {
            // Pipes, and the files of /proc, have contents but no size.
            return Self::copy(path, file.take(wanted.unwrap_or(u64::MAX)));
        }
        Ok(Self { file, size, path: path.into(), warnings: Vec::new() })
    }

    /// Copies into a sparse file that vanishes when it is closed.
    fn copy(path: &Path, mut source: impl Read) -> Result<Self> {
        // /tmp is often memory, which a host with a leak has little of.
        let folder = std::env::var_os("TMPDIR").map_or(PathBuf::from("/var/tmp"), PathBuf::from);
        let no_room = || format!("cannot keep a copy in {}; set TMPDIR to a roomier place", folder.display());
        let file = tempfile::tempfile_in(&folder).with_context(no_room)?;
        let (mut size, mut warnings, mut block) = (0, Vec::new(), Vec::new());
        loop {
            block.clear();
            let result = source.by_ref().take(1 << 18).read_to_end(&mut block);
            if block.iter().fold(0, |any, byte| any | byte) != 0 {
                let disk = rustix::fs::fstatvfs(&file)?;
                ensure!(size == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) > DISK_RESERVE, no_room());
                file.write_all_at(&block, size).with_context(no_room)?;
            }
            size += block.len() as u64;
            match result {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) if size == 0 => {
                    return Err(error).context(format!("cannot read {}", path.display()));
                }
                Err(error) => {
                    let (path, size) = (path.display(), units::bytes(size));
                    warnings.push(format!("{path} breaks off after {size} of contents: {error}"));
                    break;
                }
            }
        }
        file.set_len(size).with_context(no_room)?;
        Ok(Self { file, size, path: path.into(), warnings })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    /// `length` bytes, or fewer where the file ends.
    pub fn part(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(length.min(self.size.saturating_sub(offset)))?];
        self.read(offset.min(self.size), &mut bytes)
            .with_context(|| format!("cannot read {}", self.path.display()))?;
        Ok(bytes)
    }

    /// The parts of `range` that are worth reading, in order. The rest is holes, which hold zeros.
    pub fn data(&self, range: Range<u64>) -> Vec<Range<u64>> {
        use rustix::fs::{SeekFrom, seek};
        /// Reading a smaller hole costs less than stepping over it.
        const SMALLEST_HOLE: u64 = 1 << 16;
        let mut parts = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let start = match seek(&self.file, SeekFrom::Data(at)) {
                Ok(start) if start < range.end => start.max(at),
                Ok(_) | Err(rustix::io::Errno::NXIO) => break,
                Err(_) => at,
            };
            let hole = seek(&self.file, SeekFrom::Hole(start)).unwrap_or(u64::MAX);
            let end = hole.max(start.saturating_add(SMALLEST_HOLE)).min(range.end);
            match parts.last_mut() {
                Some(Range { end: last, .. }) if start - *last < SMALLEST_HOLE => *last = end,
                _ => parts.push(start..end),
            }
            at = end;
        }
        parts
    }
}
