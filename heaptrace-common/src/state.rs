//! The settings and state that heaptrace shares with its probes.

use core::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

use crate::shared::Shared;

/// Fixed before the programs load, so that the verifier drops the code that is switched off.
/// Switches are zero or one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Config {
    pub min_size: u64,
    pub max_size: u64,
    /// See [`scale`](crate::sampling::scale). Zero turns sampling by bytes off.
    pub sample_scale: u64,
    /// On markers, the mean distance between samples, or zero if they do not go by bytes.
    pub sample_bytes: u64,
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
    /// The probes are on the markers of gates, and not in allocators.
    pub on_markers: u32,
    /// The kernel has no `bpf_loop`.
    pub loops_over_map: u32,
}

/// The values of [`Control::recording`].
pub mod recording {
    pub const NOTHING: u64 = 0;
    pub const FREES: u64 = 1;
    pub const ALL: u64 = 2;
}

/// Changes while the probes run. Both sides map it, and heaptrace's words are atomic.
#[repr(C)]
pub struct Control<Word = u64> {
    pub recording: Word,
    /// Changes whenever the probes may have missed calls. That voids pending calls and rules.
    pub generation: Word,
    pub lost_events: Word,
    /// The table of recorded blocks overflowed, so every free is sent.
    pub all_frees: Word,
    /// The collector is behind, and wants no pages.
    pub no_pages: Word,
    /// The far parts of copied stacks have been of no use.
    pub short_copies: Word,
    /// Some process runs Python. Other traces look up no interpreter.
    pub any_interpreter: Word,
    /// A longer range is too large to be a probed file's code, and is not searched.
    pub longest_code: Word,
}

// SAFETY: see its fields.
unsafe impl Shared for Control<AtomicU64> {}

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
    /// The samples that were dropped because a gate had no room for their blocks.
    pub unkept_samples: u64,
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
