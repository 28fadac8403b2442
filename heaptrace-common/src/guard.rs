//! What the probes need in order to keep a target alive.

use bytemuck::{Pod, Zeroable};

/// Where the running kernel keeps a thread's parent, its signal stack, its code, its files and its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct GuardOffsets {
    pub task_parent: u32,
    pub task_signal_stack: u32,
    pub task_signal_stack_size: u32,
    pub mm_probe_area: u32,
    pub probe_area_address: u32,
    pub mm_start_code: u32,
    pub mm_end_code: u32,
    pub mm_flags: u32,
    pub file_inode: u32,
    pub inode_number: u32,
    pub task_files: u32,
    pub files_table: u32,
    pub table_files: u32,
    pub inode_device: u32,
    pub inode_super_block: u32,
    pub super_block_magic: u32,
    pub mm_total_vm: u32,
    pub task_exit_code: u32,
    pub signal_exit_code: u32,
    pub signal_oom_mm: u32,
}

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
