//! Which pages of a live process are in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{LiveProcess, Memory};
use crate::target::maps::{self, Mapping};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
/// Mapped only here. Linux has this bit from 4.2.
const EXCLUSIVE: u64 = 1 << 56;
const PAGES_AT_ONCE: u64 = 8192;

/// `/proc/PID/pagemap`, which holds eight bytes for each page.
pub(crate) struct Pagemap {
    file: File,
    page_size: u64,
}

impl Pagemap {
    pub fn open(live: &LiveProcess) -> io::Result<Self> {
        Ok(Self { file: File::open(live.directory().join("pagemap"))?, page_size: live.machine().page_size })
    }

    /// The parts of `range` that are in memory or in swap.
    pub fn touched(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.runs(range, PRESENT | SWAPPED)
    }

    /// The parts of `range` that are in memory. A page that was read but never written is the kernel's
    /// one page of zeros, and is not resident. Those are left out of an `unshared` range.
    pub fn present(&self, range: Range<u64>, unshared: bool) -> io::Result<Vec<Range<u64>>> {
        let own = if unshared { self.runs(range.clone(), EXCLUSIVE)? } else { Vec::new() };
        if own.is_empty() { self.runs(range, PRESENT) } else { Ok(own) }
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

/// A mapping's entry in `/proc/PID/smaps`, in bytes.
#[derive(Default)]
pub(crate) struct Usage {
    pub mapping: Mapping,
    pub resident: u64,
    /// Of `resident`. In a file's mapping, these are the private copies of pages that were written.
    pub anonymous: u64,
    pub swapped: u64,
    /// Another process maps some of its pages too, as after a fork.
    pub shared: bool,
    /// `MADV_DONTFORK` and `MAP_NORESERVE`.
    pub is_not_forked: bool,
    pub is_unreserved: bool,
}

pub(crate) fn usage(live: &LiveProcess) -> io::Result<Vec<Usage>> {
    parse_usage(BufReader::with_capacity(64 << 10, File::open(live.directory().join("smaps"))?))
}

fn parse_usage(smaps: impl BufRead) -> io::Result<Vec<Usage>> {
    let mut entries: Vec<Usage> = Vec::new();
    for line in smaps.split(b'\n') {
        let line = line?;
        let (name, rest) = line.split_at(line.iter().position(|byte| *byte == b' ').unwrap_or(0));
        let bytes =
            || Some(str::from_utf8(rest).ok()?.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10);
        match (name, entries.last_mut()) {
            (b"Rss:", Some(entry)) => entry.resident = bytes().unwrap_or(0),
            (b"Anonymous:", Some(entry)) => entry.anonymous = bytes().unwrap_or(0),
            (b"Swap:", Some(entry)) => entry.swapped = bytes().unwrap_or(0),
            (b"Shared_Clean:" | b"Shared_Dirty:", Some(entry)) => entry.shared |= bytes() > Some(0),
            (b"VmFlags:", Some(entry)) => {
                let has = |wanted: &[u8]| rest.split(|byte| *byte == b' ').any(|flag| flag == wanted);
                (entry.is_not_forked, entry.is_unreserved) = (has(b"dc"), has(b"nr"));
            }
            _ if name.is_empty() || name.ends_with(b":") || name.contains(&b'\t') => {}
            _ => {
                let mapping = maps::parse_line(&line)?;
                // The file is read in pieces, and a mapping that grew in between is listed again.
                entries.pop_if(|last| last.mapping.end > mapping.start);
                entries.push(Usage { mapping, ..Usage::default() });
            }
        }
    }
    Ok(entries)
}
