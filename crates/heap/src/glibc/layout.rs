//! Where the fields of `malloc_state` and of a chunk lie. The source is glibc's `malloc/malloc.c`.

use heaptrace_os::memory::{Cpu, Machine};

pub(super) const PREV_INUSE: u64 = 1;
pub(super) const IS_MMAPPED: u64 = 2;
pub(super) const FLAGS: u64 = 7;

/// The unsorted bin, 62 small and 63 large ones, and a last one that is never used.
pub(super) const BINS: u64 = 127;
const BINMAP_BYTES: u64 = 16;

/// What comes before `top` in `malloc_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Head {
    /// Up to 2.26: the lock, the flags and the fast bins.
    Until26,
    /// 2.27 to 2.42: `have_fastchunks` as well.
    From27,
    /// From 2.43: no fast bins.
    From43,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub machine: Machine,
    pub head: Head,
    /// `MALLOC_ALIGNMENT`.
    pub align: u64,
    /// There is an `attached_threads`: from 2.23, and in Red Hat's 2.17.
    pub counts_threads: bool,
}

impl Layout {
    /// Every layout that the machine can have. No two put `top` at the same offset.
    pub fn candidates(machine: Machine) -> Vec<Self> {
        use Head::{From27, From43, Until26};
        let heads: &[_] = match (machine.word_size, machine.cpu) {
            (8, _) => &[(Until26, 16), (From27, 16), (From43, 16)],
            // The alignment on 32-bit x86 rose in 2.26.
            (_, Cpu::X86) => &[(Until26, 8), (Until26, 16), (From27, 16), (From43, 16)],
            _ => &[(Until26, 8), (From27, 8), (From27, 16), (From43, 8)],
        };
        heads.iter().map(|&(head, align)| Self { machine, head, align, counts_threads: true }).collect()
    }

    #[inline]
    pub fn word(&self) -> u64 {
        self.machine.word_size as u64
    }

    /// The distance from a chunk to the memory that the program sees.
    #[inline]
    pub fn header(&self) -> u64 {
        2 * self.word()
    }

    #[inline]
    pub fn min_chunk(&self) -> u64 {
        4 * self.word()
    }

    /// A chunk can start here. Sums of such an address and a checked size cannot overflow.
    #[inline]
    pub fn is_chunk_address(&self, address: u64) -> bool {
        (4096..1 << 60).contains(&address) && (address + self.header()) & (self.align - 1) == 0
    }

    #[inline]
    pub fn is_chunk_size(&self, size: u64) -> bool {
        (self.min_chunk()..1 << 60).contains(&size) && size & (self.align - 1) == 0
    }

    /// The first place for a chunk from `address` on.
    pub fn first_chunk(&self, address: u64) -> u64 {
        (address + self.header()).next_multiple_of(self.align) - self.header()
    }

    pub fn fast_bins(&self) -> u64 {
        match self.head {
            Head::From43 => 0,
            _ if self.align > self.header() => 11,
            _ => 10,
        }
    }

    pub fn fast_bins_at(&self) -> u64 {
        if self.head == Head::From27 { 12u64.next_multiple_of(self.word()) } else { 8 }
    }

    pub fn top_at(&self) -> u64 {
        self.fast_bins_at() + self.fast_bins() * self.word()
    }

    /// The offset of a bin's two links. Bins count from 1.
    pub fn bin_at(&self, bin: u64) -> u64 {
        self.top_at() + 2 * bin * self.word()
    }

    pub fn next_at(&self) -> u64 {
        self.bin_at(BINS + 1) + BINMAP_BYTES
    }

    pub fn system_mem_at(&self) -> u64 {
        self.next_at() + (2 + u64::from(self.counts_threads)) * self.word()
    }

    pub fn arena_size(&self) -> u64 {
        self.system_mem_at() + 2 * self.word()
    }

    /// `HEAP_MAX_SIZE`, to which the heaps of other arenas than the main one are aligned.
    pub fn heap_limit(&self) -> u64 {
        if self.word() == 8 { 64 << 20 } else { 1 << 20 }
    }
}
