//! What the probes need in order to keep a target alive.

use bytemuck::{Pod, Zeroable};

/// Where the running kernel keeps a thread's return probes, its signal stack, its program, its files and its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[non_exhaustive]
pub struct GuardOffsets {
    pub task_utask: u32,
    pub task_signal_stack: u32,
    pub task_signal_stack_size: u32,
    pub utask_returns: u32,
    pub return_stack: u32,
    pub return_next: u32,
    pub mm_probe_area: u32,
    pub probe_area_address: u32,
    pub mm_start_code: u32,
    pub mm_end_code: u32,
    pub mm_exe_file: u32,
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

/// The values of the word that says how the results of known allocators are read.
pub mod results {
    pub const BY_RETURN_PROBES: u64 = 0;
    /// Added when a return probe was unsafe, or nearly so, and the collector has been told.
    pub const ASKED: u64 = 1;
    /// From this value up the exits are probed, and no call gets a return probe.
    pub const BY_EXITS: u64 = 1 << 32;
}
