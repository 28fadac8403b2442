//! Searches the constant data of an ELF file, where an allocator with no symbols still has its messages.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::{Object, ObjectSection, ReadCache};

/// The first thing that `look` finds in a piece of `.rodata`. The pieces overlap, so a short string is whole in one.
pub fn find<T>(file: &File, mut look: impl FnMut(&[u8]) -> Option<T>) -> Option<T> {
    const MOST_BYTES: u64 = 16 << 20;
    const PIECE: usize = 256 << 10;
    const OVERLAP: usize = 64;
    let cache = ReadCache::new(file);
    let (start, size) = object::File::parse(&cache).ok()?.section_by_name(".rodata")?.file_range()?;
    let mut piece = vec![0; PIECE + OVERLAP];
    (0..size.min(MOST_BYTES)).step_by(PIECE).find_map(|offset| {
        let read = file.read_at(&mut piece, start + offset).ok()?;
        look(&piece[..read.min((size - offset) as usize)])
    })
}

/// How an allocator's messages begin. It is put together here, or heaptrace's own file would seem to have it.
pub fn mark_of(allocator: &str) -> Vec<u8> {
    [std::hint::black_box(allocator), if allocator == "jemalloc" { ">: " } else { ": " }].concat().into()
}
