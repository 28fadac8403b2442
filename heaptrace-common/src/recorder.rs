//! What a gate needs to record its calls with no kernel: the preloaded library's code, put into a running process.
//!
//! It writes to a [`Channel`] that the process shares with its forked children. heaptrace reads that from outside.

use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use bytemuck::{Pod, Zeroable};

use crate::preload::{CacheAligned, Channel, ControlBlock};

/// The library's symbol for the function that a gate calls, with a block, a note and the [`Setup`].
pub const ENTRY: &str = "heaptrace_record";

/// In place of a segment's id: heaptrace shows that it runs by its heartbeat alone.
pub const NO_LIVENESS: i32 = -1;

/// A call stops waiting for room when heaptrace's heartbeat has paused for so long.
pub const LONGEST_SILENCE_NS: u64 = 100_000_000;

/// The recorder makes its gate idle when heaptrace's heartbeat has paused for so long.
pub const ABANDONED_AFTER_NS: u64 = 3_000_000_000;

/// Each process has its own, in its gate's data. The fields up to `shared` must keep their meaning in later versions.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Setup {
    /// The address of [`ENTRY`], or zero.
    pub entry: u64,
    /// That of the trace, or zero while there is none. It is written last.
    pub token: u64,
    /// A hash of the library's file.
    pub version: u64,
    /// The address of the control block, the channel and the ring.
    pub shared: u64,
    /// What rules are filed under. It changes with the process's code.
    pub space: u64,
    /// The address of the [`Locks`].
    pub locks: u64,
    /// The kernel's `clock_gettime`, or zero.
    pub clock: u64,
    /// The addresses that the first thread's stack may grow to.
    pub first_stack: [u64; 2],
    /// Zeros at these addresses make the gate choose no call.
    pub choosers: [u64; 2],
}

/// So many calls of one process can be recorded at once.
pub const SLOTS: usize = 1024;

/// A fork wipes it.
#[repr(C)]
pub struct Locks {
    pub pid: CacheAligned<AtomicU32>,
    /// When the process first recorded, which tells it from a later one with its pid.
    pub since_ns: AtomicU64,
    /// Not zero while a call has the slot.
    pub slots: [CacheAligned<AtomicUsize>; SLOTS],
}

/// Offsets from [`Setup::shared`].
pub const CHANNEL: u64 = 64 << 10;
pub const RING: u64 = (CHANNEL + size_of::<Channel>() as u64).next_multiple_of(64 << 10);
pub const RING_WORDS: usize = 1 << 17;
/// It is known by this size, which is odd for that reason.
pub const SHARED_BYTES: u64 = RING + 8 * RING_WORDS as u64 + 7 * PAGE;
/// The largest that the kernel may have.
pub const PAGE: u64 = if cfg!(target_arch = "aarch64") { 64 << 10 } else { 4096 };

const _: () = assert!(size_of::<ControlBlock>() as u64 <= CHANNEL);
