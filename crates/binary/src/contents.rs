//! Reads parts of an ELF file. They are not mapped here: that would crash heaptrace if the file were truncated.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;

use anyhow::{Result, bail};
use heaptrace_os::elf::Module;
use heaptrace_os::procfs::fd_path;
use object::{CompressedData, CompressionFormat, Object, ObjectSection, ReadCache};

/// No real table is larger, and a damaged header must not make us allocate more.
pub const LARGEST: u64 = 256 << 20;

/// A view of `file` with a read position of its own.
pub fn reader(file: &File) -> Option<ReadCache<File>> {
    File::open(fd_path(file)).ok().map(ReadCache::new)
}

pub fn with_elf<T>(file: &File, read: impl FnOnce(object::File<&ReadCache<File>>) -> Option<T>) -> Option<T> {
    read(object::File::parse(&reader(file)?).ok()?)
}

/// The file has contents for that section.
pub fn has_section(file: &File, name: &str) -> bool {
    with_elf(file, |elf| elf.section_by_name(name)?.file_range()).is_some()
}

/// `address` is as the module's symbols count it.
pub fn bytes_at(module: &Module, address: u64, size: u64) -> Option<Vec<u8>> {
    module.bytes_at(address, (size <= LARGEST).then_some(size as usize)?)
}

pub fn decompressed(section: CompressedData<'_>) -> Result<Cow<'_, [u8]>> {
    if section.format == CompressionFormat::None {
        return Ok(section.data.into());
    }
    let mut bytes = Vec::new();
    decompressor(section)?.read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

pub fn decompressor(section: CompressedData<'_>) -> Result<impl Read> {
    let decoder: Box<dyn Read> = match section.format {
        CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(section.data)),
        CompressionFormat::Zstandard => Box::new(zstd::Decoder::with_buffer(section.data)?),
        _ => bail!("a section has an unknown compression"),
    };
    Ok(decoder.take(section.uncompressed_size))
}
