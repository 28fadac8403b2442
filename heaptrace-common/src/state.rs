//! The settings and state that heaptrace shares with its probes.

use bytemuck::{Pod, Zeroable};

/// Fixed before the programs load, so that the verifier drops the code that is switched off.
/// Switches are zero or one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Config {
    pub min_size: u64,
    pub max_size: u64,
    /// See [`scale`](crate::sampling::scale). Zero turns sampling by bytes off.
    pub sample_scale: u64,
    /// A call is recorded when a random number is below this. Zero records every call.
    pub sample_below: u64,
    /// Pages of stack may fill the ring up to this many bytes. The rest is kept for calls.
    pub page_room: u64,
    /// Only processes with this name are recorded, unless it is all zero.
    pub name: [u64; 2],
    pub stack_depth: u32,
    pub track_free: u32,
    /// Some blocks go unrecorded, so only the frees of recorded ones are sent.
    pub selective: u32,
    /// Calls are sent whole, and frees have stacks.
    pub detailed: u32,
    /// Always zero.
    pub sessions: u32,
    pub follow_forks: u32,
    /// Every new process is followed, whatever its parent.
    pub system_wide: u32,
    /// Only processes in the cgroup are recorded.
    pub by_cgroup: u32,
    /// The inode of heaptrace's pid namespace, or zero for the host's.
    pub pid_namespace: u32,
    /// The probes are on a custom pool.
    pub pool: u32,
    pub debug: u32,
    pub offsets: Offsets,
}

/// Where the running kernel keeps the fields that the probes read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Offsets {
    pub task_pid: u32,
    pub task_leader: u32,
    pub task_thread_pid: u32,
    pub task_signal: u32,
    pub task_mm: u32,
    pub task_comm: u32,
    pub task_thread_pointer: u32,
    pub signal_live: u32,
    pub signal_flags: u32,
    pub mm_exec_vm: u32,
    pub mm_start_stack: u32,
    pub mm_brk: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub namespace_inode: u32,
}

/// The values of [`Control::recording`].
pub mod recording {
    pub const NOTHING: u64 = 0;
    pub const FREES: u64 = 1;
    pub const ALL: u64 = 2;
}

/// Changes while the probes run. Both sides map it, and every field is one word.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Control {
    pub recording: u64,
    /// Changes whenever the probes may have missed calls. That voids pending calls and rules.
    pub generation: u64,
    pub lost_events: u64,
    /// The table of recorded blocks overflowed, so every free is sent.
    pub all_frees: u64,
    /// The collector is behind, and wants no pages.
    pub no_pages: u64,
}

/// One for each CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counters {
    pub emulated_hits: u64,
    pub stepped_hits: u64,
    pub return_hits: u64,
    /// By any process, while `--growth` watches. Under `--resident`, page faults.
    pub system_calls: u64,
    /// An estimate of the time spent in the programs.
    pub busy_ns: u64,
    /// Calls whose result was never seen.
    pub unfinished_calls: u64,
    /// Processes that the table had no room for.
    pub lost_processes: u64,
}

/// A followed process, under its pid in heaptrace's namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Process {
    /// A random number that stands for this program image. It salts stack hashes and block keys.
    pub seed: u64,
    /// A random number that stands for the layout of its code. It keys the unwind rules.
    pub space: u64,
    /// The pages of code that it had when last looked at.
    pub code_pages: u64,
    /// `space` is still its parent's, which saves a forked child the warm-up.
    pub borrowed_space: u32,
    /// It has passed the filter by name or cgroup.
    pub matched: u32,
}
