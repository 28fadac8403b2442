//! The bytes of Go's table, which can be tens of megabytes.

use std::ops::{Deref, Range};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use heaptrace_os::elf::Module;
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

/// Each brings in some hundred kilobytes.
const LOOKUPS_BETWEEN_RELEASES: u32 = 32;

pub(super) enum Table {
    Read(Vec<u8>),
    /// With the number of lookups.
    Mapped(Mmap, AtomicU32),
}

impl Table {
    /// Only for the executable of a process or a core.
    pub fn map(module: &Module, range: &Range<u64>) -> Option<Self> {
        let (start, size) = (module.offset_of(range.start)?, range.end.checked_sub(range.start)?);
        (start.checked_add(size)? <= module.file.metadata().ok()?.len()).then_some(())?;
        // SAFETY: the range lies within the file, and nothing writes to a program that runs.
        let map = unsafe { MmapOptions::new().offset(start).len(size as usize).map(&module.file) }.ok()?;
        Some(Self::Mapped(map, AtomicU32::new(1)))
    }

    /// The pages of the file would otherwise pile up as heaptrace's own memory.
    pub fn count_lookup(&self) {
        if let Self::Mapped(map, lookups) = self
            && lookups.fetch_add(1, Relaxed).is_multiple_of(LOOKUPS_BETWEEN_RELEASES)
        {
            // SAFETY: the mapping is a read-only one of a file, so its pages come back with the same bytes.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}

impl Deref for Table {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Read(bytes) => bytes,
            Self::Mapped(map, _) => map,
        }
    }
}
