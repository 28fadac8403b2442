//! Recognizes code that a process has copied out of its file, as loaders of huge pages do.
//!
//! Such code refers to its data by distance, so the copy takes the place of the original. The place
//! names the file and the offset, and the bytes prove it.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use heaptrace_os::process::maps::{self, Mapping};
use heaptrace_os::procfs::Proc;
use object::{Object, ReadCache};

use super::files::{Backing, Files, MappedFile};

const PAGE: usize = 4096;

/// The addresses at which some of a file's code lies, or would.
#[derive(Clone)]
pub struct Placed {
    pub mapped: Arc<MappedFile>,
    pub range: Range<u64>,
    /// Added to an address, with wrapping, it gives the offset in the file.
    pub bias: u64,
}

impl Placed {
    /// The code of a file whose symbols are `shift` bytes from their addresses in the process.
    fn segments(mapped: &Arc<MappedFile>, shift: u64) -> impl Iterator<Item = Self> {
        mapped.module.segments().iter().filter(|segment| segment.executable).map(move |segment| {
            let start = segment.address.wrapping_add(shift);
            let range = start..start.saturating_add(segment.size);
            Self { mapped: mapped.clone(), range, bias: segment.offset.wrapping_sub(start) }
        })
    }

    /// The runs of pages in which `memory` holds the file's bytes. `None` if it cannot be read.
    pub fn copied_parts(&self, memory: &File) -> Option<Vec<Range<u64>>> {
        const CHUNK: u64 = 128 << 10;
        let (mut held, mut stored) = (vec![0; CHUNK as usize], vec![0; CHUNK as usize]);
        let mut parts: Vec<Range<u64>> = Vec::new();
        let first_page = self.range.start & !(PAGE as u64 - 1);
        for start in (first_page..self.range.end).step_by(CHUNK as usize) {
            let length = (self.range.end - start).min(CHUNK) as usize;
            memory.read_exact_at(&mut held[..length], start).ok()?;
            let in_file =
                self.mapped.module.file.read_at(&mut stored[..length], start.wrapping_add(self.bias));
            let pages = held[..length].chunks(PAGE).zip(stored[..in_file.unwrap_or(0)].chunks(PAGE));
            for (at, (held, stored)) in (start..).step_by(PAGE).zip(pages) {
                let end = self.range.end.min(at + PAGE as u64);
                match parts.last_mut() {
                    _ if !is_copy(held, stored) => {}
                    Some(last) if last.end == at => last.end = end,
                    _ => parts.push(at.max(self.range.start)..end),
                }
            }
        }
        Some(parts)
    }

    /// It is half of the file's code, or a whole huge page of it.
    pub fn is_large(&self) -> bool {
        let code: u64 = Self::segments(&self.mapped, 0).map(|all| all.range.end - all.range.start).sum();
        self.range.end - self.range.start >= (code / 2).min(2 << 20)
    }
}

/// Breakpoints and relocations change a few bytes. Zeros are everywhere, and prove nothing.
fn is_copy(held: &[u8], stored: &[u8]) -> bool {
    if held == stored {
        return true;
    }
    let pairs = || held.iter().zip(stored);
    pairs().filter(|(held, stored)| held != stored).count() * 8
        <= pairs().filter(|(_, stored)| **stored != 0).count()
}

/// The code of the process's program, by the entry point that the kernel gave it.
pub fn program(proc: &Proc, files: &mut Files, root: Option<&Arc<File>>) -> Option<Vec<Placed>> {
    let link = proc.executable();
    let (path, _) = maps::split_deleted(fs::read_link(&link).ok()?.as_os_str().as_encoded_bytes());
    let mapped = files.add(File::open(link).ok()?, path, root)?;
    let entry = proc.auxiliary_value(libc::AT_ENTRY)?;
    let stated = object::File::parse(&ReadCache::new(&mapped.module.file)).ok()?.entry();
    Some(Placed::segments(&mapped, entry.wrapping_sub(stated)).collect())
}

/// Where the code of the file behind `mapping`, which may hold its headers or its data, could be.
pub fn beside(mapping: &Mapping, backing: &Backing) -> Vec<Placed> {
    let Backing::File(mapped) = backing else { return Vec::new() };
    // Two segments can share a page of the file, so an offset may leave a choice.
    let holding = mapped.module.segments().iter().filter(|segment| {
        segment.offset < mapping.offset.saturating_add(mapping.end - mapping.start)
            && mapping.offset < segment.offset.saturating_add(segment.size)
    });
    let shifts = holding.map(|segment| {
        mapping.start.wrapping_sub(mapping.offset).wrapping_add(segment.offset).wrapping_sub(segment.address)
    });
    shifts.flat_map(|shift| Placed::segments(mapped, shift)).collect()
}

#[cfg(test)]
mod tests {
    use super::is_copy;

    #[test]
    fn a_copy_may_have_breakpoints_but_shared_zeros_make_none() {
        let mut stored = [0; 4096];
        stored.iter_mut().zip(1..=200).for_each(|(byte, value)| *byte = value);
        let mut held = stored;
        held[..5].fill(0xcc);
        assert!(is_copy(&held, &stored));
        held[..100].fill(0x90);
        assert!(!is_copy(&held, &stored) && !is_copy(&[0; 4096], &stored));
    }
}
