//! What the probes need in order to keep a target alive.

use bytemuck::{Pod, Zeroable};

/// The size of the ring that names stopped threads: a page on any machine.
pub const STOPPED_RING_BYTES: u32 = 1 << 16;

/// Every page size is a multiple of this.
pub const PAGE_BYTES: u64 = 4096;

/// A search for probed code in a process's memory looks at one page in so many bytes.
pub const STRIDE_BYTES: u64 = 16 * PAGE_BYTES;

/// The first words of a page, by which it is known wherever it has been copied to.
pub type PageStart = [u64; 4];

/// Where a page of a probed file has breakpoints nearby.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct NearProbes {
    /// From the start of the page.
    pub distances: [i32; 8],
    /// The offset in the file at which its last page of code ends.
    pub code_end: u64,
}
