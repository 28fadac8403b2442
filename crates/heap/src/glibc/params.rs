//! `mp_`, glibc's `malloc_par`: the thresholds, and the count of mmapped chunks.

use heaptrace_os::memory::Memory;

use super::layout::{Head, Layout};

/// Enough for the longest form.
pub(super) const MOST_BYTES: usize = 20 * 8;
const DEFAULT_THRESHOLD: u64 = 128 << 10;
const DEFAULT_MMAP_MAX: u64 = 65536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// Up to 2.23: with `max_total_mem`, which stays zero.
    Until23,
    /// 2.24 to 2.34.
    From24,
    /// 2.35 to 2.42: with huge page sizes.
    From35,
    /// From 2.43: with `thp_mode` before those.
    From43,
}

impl Form {
    pub fn candidates(head: Head) -> &'static [Self] {
        match head {
            Head::Until26 => &[Self::Until23, Self::From24],
            Head::From27 => &[Self::From24, Self::From35],
            Head::From43 => &[Self::From43],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Params {
    pub trim_threshold: u64,
    pub top_pad: u64,
    pub mmap_threshold: u64,
    /// The thresholds were set, so glibc no longer raises them by itself.
    pub fixed_thresholds: bool,
    /// Zero leaves the limit to glibc.
    pub arena_max: u64,
    pub huge_page_size: u64,
    pub mmapped_chunks: u64,
    pub mmapped_bytes: u64,
    /// Where the main arena's first memory starts.
    pub sbrk_base: u64,
    /// Means nothing before 2.26.
    pub tcache_count: u64,
}

impl Params {
    pub fn read(memory: &dyn Memory, layout: &Layout, form: Form, address: u64) -> Option<Self> {
        let mut bytes = [0; MOST_BYTES];
        let length = memory.read(address, &mut bytes);
        Self::parse(&bytes[..length], layout, form)
    }

    /// `None` unless the bytes keep the rules that glibc keeps, whatever the program has tuned.
    pub fn parse(bytes: &[u8], layout: &Layout, form: Form) -> Option<Self> {
        let (machine, w) = (layout.machine, layout.machine.word_size);
        let word = |at: usize| machine.word(bytes.get(at..)?);
        let int = |at: usize| machine.u32(bytes.get(at..)?).map(u64::from);

        let (arena_test, arena_max) = (word(3 * w)?, word(4 * w)?);
        if !(1..1 << 31).contains(&arena_test) || arena_max >= 1 << 31 {
            return None;
        }
        let (page_sizes, counts) = match form {
            Form::Until23 | Form::From24 => ([0, 0], 5 * w),
            Form::From35 => ([word(5 * w)?, word(6 * w)?], 7 * w + 4),
            Form::From43 => ([word(6 * w)?, word(7 * w)?], 8 * w + 4),
        };
        let (mmap_max, most_chunks, fixed) = (int(counts + 4)?, int(counts + 8)?, int(counts + 12)?);
        let sums = (counts + 16).next_multiple_of(w);
        let most_bytes = word(sums + w)?;
        let base = sums + if form == Form::Until23 { 3 * w } else { 2 * w };
        let params = Self {
            trim_threshold: word(0)?,
            top_pad: word(w)?,
            mmap_threshold: word(2 * w)?,
            fixed_thresholds: fixed == 1,
            arena_max,
            huge_page_size: page_sizes[1],
            mmapped_chunks: int(counts)?,
            mmapped_bytes: word(sums)?,
            sbrk_base: word(base)?,
            tcache_count: word(base + 3 * w).unwrap_or(0),
        };
        let untuned = mmap_max == DEFAULT_MMAP_MAX
            && params.mmap_threshold >= DEFAULT_THRESHOLD
            && params.trim_threshold >= DEFAULT_THRESHOLD;
        let is_page_size =
            |size: &u64| *size == 0 || (size.is_power_of_two() && (1 << 14..1 << 40).contains(size));
        // A count is raised a moment before its maximum is, so the two are not compared.
        let sound = (fixed == 1 || (fixed == 0 && untuned))
            && (form != Form::Until23 || word(base - w)? == 0)
            && page_sizes.iter().all(is_page_size)
            && (params.mmapped_bytes | most_bytes).is_multiple_of(4096)
            && (params.mmapped_bytes | most_bytes | params.sbrk_base) < 1 << 60
            && (params.mmapped_chunks | most_chunks) < 1 << 31;
        sound.then_some(params)
    }
}
