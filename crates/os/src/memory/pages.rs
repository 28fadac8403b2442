//! Which pages of a live process are in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use memmap2::Advice;

use super::LiveProcess;
use crate::files::ReadAt;
use crate::process::maps::{self, Mapping};
use crate::procfs::Proc;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
/// By `MADV_GUARD_INSTALL`, as between stacks since glibc 2.42. Such a page shows as swapped, and cannot be read.
const GUARD: u64 = 1 << 58;
/// Mapped only here. Linux has this bit from 4.2.
const EXCLUSIVE: u64 = 1 << 56;
const FILE_OR_SHARED: u64 = 1 << 61;
/// Zero for a reader without `CAP_SYS_ADMIN`.
const FRAME_NUMBER: u64 = (1 << 55) - 1;
const PAGES_AT_ONCE: u64 = 8192;

/// The frames of the kernel's small and huge pages of zeros, found by reading memory that was never written.
static ZERO_FRAMES: LazyLock<Vec<Range<u64>>> = LazyLock::new(|| {
    const HUGE: usize = 2 << 20;
    let frames = |advice| {
        let (page, unwritten) = (rustix::param::page_size(), memmap2::MmapMut::map_anon(2 * HUGE).ok()?);
        unwritten.advise(advice).ok().or((advice == Advice::NoHugePage).then_some(()))?;
        let first = unwritten.as_ptr().align_offset(HUGE);
        let frame_at = |offset: usize| {
            std::hint::black_box(std::hint::black_box(&unwritten[..])[offset]);
            let entry =
                Pagemap::under(&Proc::own()).ok()?.entry((unwritten.as_ptr().addr() + offset) as u64)?;
            // Where a read gets a huge page of its own, there is no shared one.
            (entry & EXCLUSIVE == 0).then_some(entry & FRAME_NUMBER)
        };
        let (start, last) = (frame_at(first)?, frame_at(first + HUGE - page)?);
        (start != 0).then_some(start..last + 1)
    };
    [Advice::NoHugePage, Advice::HugePage].into_iter().filter_map(frames).collect()
});

fn is_resident(entry: u64) -> bool {
    entry & PRESENT != 0 && !ZERO_FRAMES.iter().any(|frames| frames.contains(&(entry & FRAME_NUMBER)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Present,
    /// In swap, or a guard page.
    Away,
    Untouched,
}

/// `/proc/PID/pagemap`, which holds eight bytes for each page.
pub struct Pagemap {
    file: File,
    page_size: u64,
}

impl Pagemap {
    pub fn open(live: &LiveProcess) -> io::Result<Self> {
        Self::under(&live.proc())
    }

    pub fn of_pid(pid: u32) -> Option<Self> {
        Self::under(&Proc::live(pid)?).ok()
    }

    fn under(proc: &Proc) -> io::Result<Self> {
        let page_size = rustix::param::page_size() as u64;
        Ok(Self { file: File::open(proc.path("pagemap"))?, page_size })
    }

    fn entry(&self, address: u64) -> Option<u64> {
        self.file.value_at(address / self.page_size * 8).ok()
    }

    /// Of the pages from this number on.
    pub(super) fn states<const N: usize>(&self, first: u64) -> [State; N] {
        let mut entries = [0u64; N];
        if self.file.read_exact_at(bytemuck::cast_slice_mut(&mut entries), first * 8).is_err() {
            return [State::Away; N];
        }
        entries.map(|entry| match entry {
            _ if entry & PRESENT != 0 => State::Present,
            _ if entry & SWAPPED != 0 => State::Away,
            _ => State::Untouched,
        })
    }

    /// The parts of `range` that are resident, shared or not. Pages of zeros count only for a reader that cannot tell them.
    pub fn resident(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.runs_where(range, is_resident)
    }

    /// The same, but one run has only pages that one fault can have brought in: a file's, or neighbours in physical memory.
    pub fn resident_together(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let frame = |entry: u64| entry & FRAME_NUMBER;
        let continues = |last: u64, next: u64| {
            last & next & FILE_OR_SHARED != 0 || frame(next) == 0 || frame(next) == frame(last) + 1
        };
        self.runs_apart(range, is_resident, continues)
    }

    /// The page has been given back with `MADV_FREE`. `flags` is `/proc/kpageflags`.
    pub fn is_reclaimable(&self, address: u64, flags: &File) -> Option<bool> {
        const ANONYMOUS: u64 = 1 << 12;
        const SWAP_BACKED: u64 = 1 << 14;
        let frame = self.entry(address).filter(|entry| entry & PRESENT != 0)? & FRAME_NUMBER;
        (frame != 0)
            .then_some(flags.value_at::<u64>(frame * 8).ok()? & (ANONYMOUS | SWAP_BACKED) == ANONYMOUS)
    }

    /// The parts of `range` that a write would copy, because a fork has shared them.
    pub fn inherited(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.runs_where(range, |entry| entry & (PRESENT | EXCLUSIVE | FILE_OR_SHARED) == PRESENT)
    }

    /// The parts of `range` that are in memory or in swap.
    pub fn touched(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.runs_where(range, |entry| entry & (PRESENT | SWAPPED) != 0 && entry & GUARD == 0)
    }

    /// The parts of `range` that are in memory. A page that was read but never written is the kernel's
    /// one page of zeros, and is not resident. Those are left out of an `unshared` range.
    pub fn present(&self, range: Range<u64>, unshared: bool) -> io::Result<Vec<Range<u64>>> {
        let own = if unshared { self.runs(range.clone(), EXCLUSIVE)? } else { Vec::new() };
        if own.is_empty() { self.runs(range, PRESENT) } else { Ok(own) }
    }

    fn runs(&self, range: Range<u64>, wanted: u64) -> io::Result<Vec<Range<u64>>> {
        self.runs_where(range, |entry| entry & wanted != 0)
    }

    fn runs_where(&self, range: Range<u64>, is_wanted: impl Fn(u64) -> bool) -> io::Result<Vec<Range<u64>>> {
        self.runs_apart(range, is_wanted, |_, _| true)
    }

    fn runs_apart(
        &self,
        range: Range<u64>,
        is_wanted: impl Fn(u64) -> bool,
        continues: impl Fn(u64, u64) -> bool,
    ) -> io::Result<Vec<Range<u64>>> {
        let mut last = 0;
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
                    _ if !is_wanted(*entry) => {}
                    Some(run) if run.end == start && continues(last, *entry) => run.end = end,
                    _ => runs.push(start..end),
                }
                last = *entry;
            }
            if page < end && entries.iter().all(|entry| entry & (PRESENT | SWAPPED) == 0) {
                page = self.first_touched(page..end).unwrap_or(page);
            }
        }
        Ok(runs)
    }

    /// The number of the first of these pages that is in memory or in swap, or else their end. To read the entries of an
    /// unused reservation takes seconds for each TiB. `None` before Linux 6.7, which has no other way.
    fn first_touched(&self, pages: Range<u64>) -> Option<u64> {
        const PAGEMAP_SCAN: u32 = 0xc060_6610;
        const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
        #[repr(C)]
        #[derive(Default)]
        struct Scan {
            size: u64,
            flags: u64,
            start: u64,
            end: u64,
            walk_end: u64,
            vec: u64,
            vec_len: u64,
            max_pages: u64,
            category_inverted: u64,
            category_mask: u64,
            category_anyof_mask: u64,
            return_mask: u64,
        }
        let (start, end) = (pages.start * self.page_size, pages.end.checked_mul(self.page_size)?);
        // Its start, its end and its categories.
        let mut region = [end, 0, 0];
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            start,
            end,
            vec: region.as_mut_ptr().expose_provenance() as u64,
            vec_len: 1,
            max_pages: 1,
            category_anyof_mask: PRESENT_OR_SWAPPED,
            ..Scan::default()
        };
        // SAFETY: the kernel writes only to `scan` and to the one region. With no flags it changes nothing in the process.
        let found = unsafe { libc::ioctl(self.file.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut scan) };
        (found >= 0).then_some(region[0] / self.page_size)
    }
}

/// A mapping's entry in `/proc/PID/smaps`, in bytes.
#[derive(Default)]
pub struct Usage {
    pub mapping: Mapping,
    pub resident: u64,
    /// Of `resident`. In a file's mapping, these are the private copies of pages that were written.
    pub anonymous: u64,
    pub swapped: u64,
    /// Of `anonymous`, what `MADV_FREE` has given back.
    pub reclaimable: u64,
    /// Another process maps some of its pages too, as after a fork.
    pub shared: bool,
    /// `resident`, with each page divided by the processes that map it.
    pub proportional: u64,
    pub shared_clean: u64,
    pub shared_dirty: u64,
    /// `MADV_DONTFORK` and `MAP_NORESERVE`.
    pub is_not_forked: bool,
    pub is_unreserved: bool,
    /// By `mlock`, so the kernel can neither drop its pages nor swap them out.
    pub is_locked: bool,
}

pub fn usage(live: &LiveProcess) -> io::Result<Vec<Usage>> {
    usage_under(&live.proc())
}

/// What the process shares with heaptrace is no memory of its own.
pub fn usage_under(proc: &Proc) -> io::Result<Vec<Usage>> {
    let mut usage = parse_usage(BufReader::with_capacity(64 << 10, File::open(proc.path("smaps"))?))?;
    usage.retain(|it| !it.mapping.is_heaptraces());
    count_views_once(&mut usage, proc);
    Ok(usage)
}

/// The kernel counts a page in each mapping that has it, and ZGC maps its heap three times. Here each page of a shared
/// file counts in one of them.
fn count_views_once(usage: &mut [Usage], proc: &Proc) {
    let mut views: Vec<&mut Usage> =
        usage.iter_mut().filter(|it| it.mapping.shared && it.mapping.inode != 0 && it.resident > 0).collect();
    let file_of = |it: &Usage| (it.mapping.device, it.mapping.inode);
    views.sort_by_key(|it| (file_of(it), it.mapping.offset));
    for views in views.chunk_by_mut(|a, b| file_of(a) == file_of(b)) {
        let overlap =
            |[a, b]: &[&mut Usage; 2]| b.mapping.offset - a.mapping.offset < a.mapping.end - a.mapping.start;
        let pagemap = views.array_windows().any(overlap).then(|| Pagemap::under(proc));
        let Some(Ok(pagemap)) = pagemap else { continue };
        let mut runs = Vec::new();
        for (index, view) in views.iter_mut().enumerate() {
            let Mapping { start, end, offset, .. } = view.mapping;
            let Ok(present) = pagemap.runs(start..end, PRESENT) else { continue };
            runs.extend(
                present.iter().map(|run| (run.start - start + offset, run.end - start + offset, index)),
            );
            view.resident = 0;
        }
        runs.sort_unstable();
        let mut counted_to = 0;
        for (start, end, index) in runs {
            views[index].resident += end.saturating_sub(start.max(counted_to));
            counted_to = end.max(counted_to);
        }
    }
}

/// The resident bytes that a process shares with heaptrace, as far as this user may know. `None` if it is exiting.
pub fn agent_bytes(pid: u32) -> Option<u64> {
    let Ok(mut mappings) = Proc::live(pid)?.mappings() else { return Some(0) };
    mappings.first()?;
    mappings.retain(|it| it.is_heaptraces());
    let resident = |it: &Mapping| Pagemap::of_pid(pid)?.resident(it.start..it.end).ok();
    let runs: Vec<_> = mappings.iter().map(resident).collect::<Option<_>>()?;
    Some(runs.iter().flatten().map(|run| run.end - run.start).sum())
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
            (b"LazyFree:", Some(entry)) => entry.reclaimable = bytes().unwrap_or(0),
            (b"Swap:", Some(entry)) => entry.swapped = bytes().unwrap_or(0),
            (b"Pss:", Some(entry)) => entry.proportional = bytes().unwrap_or(0),
            (b"Shared_Clean:", Some(entry)) => entry.shared_clean = bytes().unwrap_or(0),
            (b"Shared_Dirty:", Some(entry)) => {
                entry.shared_dirty = bytes().unwrap_or(0);
                entry.shared = entry.shared_clean + entry.shared_dirty > 0;
            }
            (b"VmFlags:", Some(entry)) => {
                let has = |wanted: &[u8]| rest.split(|byte| *byte == b' ').any(|flag| flag == wanted);
                (entry.is_not_forked, entry.is_unreserved, entry.is_locked) =
                    (has(b"dc"), has(b"nr"), has(b"lo"));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_page_is_not_touched_memory() {
        const MADV_GUARD_INSTALL: i32 = 102;
        let page = rustix::param::page_size();
        let mut stack = memmap2::MmapMut::map_anon(2 * page).unwrap();
        stack[page] = 1;
        // SAFETY: the page is this test's own, and is never used. Before Linux 6.13 it just stays untouched.
        unsafe { libc::madvise(stack.as_mut_ptr().cast(), page, MADV_GUARD_INSTALL) };
        let [guard, used, end] = [0, 1, 2].map(|index| (stack.as_ptr().addr() + index * page) as u64);
        let touched = Pagemap::of_pid(std::process::id()).unwrap().touched(guard..end).unwrap();
        assert_eq!(touched, vec![used..end]);
    }

    #[test]
    fn pages_far_apart_are_all_found() {
        let (page, batch) = (rustix::param::page_size(), PAGES_AT_ONCE as usize);
        let mut sparse =
            memmap2::MmapOptions::new().len(16 * batch * page).no_reserve_swap().map_anon().unwrap();
        let _ = sparse.advise(Advice::NoHugePage);
        let written = [0, 2 * batch, 4 * batch + 7, 9 * batch - 1, 12 * batch].map(|number| number * page);
        written.iter().for_each(|offset| sparse[*offset] = 1);
        let at = |offset: usize| (std::hint::black_box(sparse.as_ptr()).addr() + offset) as u64;
        let touched = Pagemap::of_pid(std::process::id()).unwrap().touched(at(0)..at(sparse.len())).unwrap();
        assert_eq!(touched, written.map(|offset| at(offset)..at(offset + page)));
    }
}
