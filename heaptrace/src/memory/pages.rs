//! Which pages of a live process are in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{Live, Memory};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const PAGES_AT_ONCE: u64 = 8192;

/// `/proc/PID/pagemap`, which holds eight bytes for each page.
pub(crate) struct Pagemap {
    file: File,
    page_size: u64,
}

impl Pagemap {
    pub fn open(live: &Live) -> io::Result<Self> {
        Ok(Self { file: File::open(live.directory().join("pagemap"))?, page_size: live.machine().page_size })
    }

    /// The parts of `range` that are in memory or in swap.
    pub fn touched(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.runs(range, PRESENT | SWAPPED)
    }

    fn runs(&self, range: Range<u64>, wanted: u64) -> io::Result<Vec<Range<u64>>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let (mut page, end) = (range.start / self.page_size, range.end.div_ceil(self.page_size));
        let mut entries = Vec::new();
        while page < end {
            entries.resize((end - page).min(PAGES_AT_ONCE) as usize, 0u64);
            self.file.read_exact_at(bytemuck::cast_slice_mut(&mut entries), page * 8)?;
            for entry in &entries {
                let start = (page * self.page_size).max(range.start);
                page += 1;
                let end = (page * self.page_size).min(range.end);
                match runs.last_mut() {
                    _ if entry & wanted == 0 => {}
                    Some(run) if run.end == start => run.end = end,
                    _ => runs.push(start..end),
                }
            }
        }
        Ok(runs)
    }
}
