//! The records in the ring. One ring carries them all, so their order is the order of cause and
//! effect: a stack precedes its first use, and an allocation precedes its free.

use bytemuck::{Pod, Zeroable};

use crate::rule::Registers;

/// The values of [`Header::kind`].
pub mod kind {
    /// A [`Call`](super::Call) that returned a block.
    pub const ALLOC: u8 = 1;
    /// A call that is about to free `address`.
    pub const FREE: u8 = 2;
    /// A call that is about to resize `address`. From here on another thread may get that address.
    pub const SET_ASIDE: u8 = 3;
    /// A resize that gave up the block set aside, and whose new block, if any, is not recorded.
    pub const RELEASED: u8 = 4;
    /// A call that returned no block. A block set aside stays live.
    pub const FAILED: u8 = 5;
    /// A [`Stack`](super::Stack), followed by its frames.
    pub const STACK: u8 = 6;
    /// A [`Page`](super::Page).
    pub const PAGE: u8 = 7;

    /// A [`ProcessEvent`](super::ProcessEvent) for a new process.
    pub const FORK: u8 = 8;
    /// A new process that is not followed.
    pub const FORK_IGNORED: u8 = 9;
    pub const EXEC: u8 = 10;
    pub const EXIT: u8 = 11;
    /// The main thread ended, and the process goes on.
    pub const LEADER_EXIT: u8 = 12;

    /// A `Call` for `size` bytes at `address` that are now anonymous, usable memory.
    pub const MAPPED: u8 = 13;
    /// The range is now anonymous memory with no access.
    pub const RESERVED: u8 = 14;
    /// The range now maps a file, or nothing.
    pub const UNMAPPED: u8 = 15;
    /// The range was made writable.
    pub const OPENED: u8 = 16;
    /// The range lost all access.
    pub const CLOSED: u8 = 17;
    /// The range is about to be unmapped or moved; `RELEASED`, `FAILED` or `MOVED` follows.
    pub const UNMAPPING: u8 = 18;
    /// `count` bytes at `old_address` became `size` bytes at `address`.
    pub const MOVED: u8 = 19;

    /// A `Call` for a page fault at `address`, which has been served.
    pub const TOUCHED: u8 = 23;
    /// A `Call` that attached System V segment `count` at `address`. `size` is the pages by which the whole
    /// address space grew meanwhile, which other threads may have added to.
    pub const ATTACHED: u8 = 24;
    /// The segment at `address` was detached. `size` is the pages by which it shrank.
    pub const DETACHED: u8 = 25;

    /// A `Call` that follows a block's `ALLOC`: the block at `size` is in the allocator's heap at `address`.
    pub const IN_HEAP: u8 = 32;
    /// That heap is about to be freed with all its blocks.
    pub const HEAP_DESTROYED: u8 = 33;
    /// It is about to be freed, and its blocks live on.
    pub const HEAP_DELETED: u8 = 34;
}

/// The bits of [`Header::flags`].
pub mod flag {
    /// The call ends a resize whose block, `old_address`, was set aside.
    pub const SETTLES: u16 = 1;
    /// The stack is the one that this thread last sent unfinished, not the one under `stack`.
    pub const UNFINISHED_STACK: u16 = 2;
    /// The thread's last free had this address too, so one function may be forwarding to another.
    pub const REPEATED: u16 = 4;
    /// The mapping takes the place of whatever was at its address.
    pub const REPLACES: u16 = 8;
    /// The kernel chose the process to be killed for memory.
    pub const OUT_OF_MEMORY: u16 = 16;
    /// How the process ended is not known.
    pub const NO_STATUS: u16 = 32;
    /// The process passes the trace's filter by name or cgroup.
    pub const SELECTED: u16 = 64;
    /// No word of this page of stack can be an address.
    pub const NO_ADDRESSES: u16 = 1 << 15;
    /// In place of a page: this copy leaves out the stack from here to the address that follows.
    pub const SKIPPED: u16 = 1 << 14;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Header {
    pub kind: u8,
    /// A [`Function`](crate::probe::Function).
    pub function: u8,
    pub flags: u16,
    /// Both ids are as heaptrace's pid namespace sees them.
    pub pid: u32,
    pub tid: u32,
    /// The low bits of the number of events lost so far, which places each loss in the stream.
    pub lost: u32,
    /// `CLOCK_MONOTONIC`, at the start of the call.
    pub time_ns: u64,
}

/// A call. The ring carries only the fields that matter; the rest read as zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Call {
    pub header: Header,
    pub address: u64,
    /// Requested bytes.
    pub size: u64,
    /// The hash of the stack.
    pub stack: u64,
    /// The block that a resize was given.
    pub old_address: u64,
    /// The number of elements, for functions that take one.
    pub count: u64,
    /// What `malloc_usable_size` would say, or zero where that is unknown.
    pub usable: u64,
}

impl Call {
    pub const UP_TO_ADDRESS: usize = core::mem::offset_of!(Call, size);
    pub const UP_TO_STACK: usize = core::mem::offset_of!(Call, old_address);
    pub const WHOLE: usize = size_of::<Call>();
}

/// The values of [`Stack::ending`].
pub mod ending {
    /// At the thread's first frame.
    pub const ROOT: u32 = 1;
    /// At the depth limit.
    pub const DEPTH: u32 = 2;
    /// At a frame that could not be unwound.
    pub const STUCK: u32 = 3;
    /// At a frame with no rule yet. The thread's pages came before, for the collector to go on.
    pub const UNFINISHED: u32 = 4;
    /// Likewise, but the ring had no room for the pages.
    pub const LOST: u32 = 5;
}

/// The head of a stack. `depth` words follow it: return addresses, each with its frame's key if it has one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Stack {
    pub header: Header,
    /// Of an unfinished stack, the address at which its copy ends, plus [`CUT_SHORT`] if that applies.
    pub hash: u64,
    /// The key under which the walk looked for rules.
    pub space: u64,
    /// The registers in the last frame.
    pub registers: Registers,
    pub depth: u32,
    pub ending: u32,
    /// Not zero if a step relied on a frame pointer for want of a table.
    pub guessed: u64,
}

/// Smaller than the processor's pages, because most stacks are.
pub const PAGE_BYTES: usize = 1024;

/// What a copy of a stack spans when the collector has asked for short ones.
pub const SHORT_COPY_BYTES: u64 = 256 << 10;
/// The copy would have gone on, had the collector not asked for short ones.
pub const CUT_SHORT: u64 = 1;
/// A page that has not changed is sent again once the bits of the time above these have.
pub const PAGE_LIFE_BITS: u32 = 29;

/// A copy of one aligned piece of a thread's stack. It holds for that thread's later copies too, until
/// it is sent again. Its time is that of the copy. One that has [`flag::NO_ADDRESSES`] or could not be
/// read comes without its bytes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Page {
    pub header: Header,
    pub address: u64,
    pub bytes: [u8; PAGE_BYTES],
}

/// The start of the process `header.pid`, its `exec`, or its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProcessEvent {
    pub header: Header,
    /// The [`seed`](crate::state::Process::seed) from here on. At the end, the status as `wait` gives it.
    pub seed: u64,
    pub parent: u64,
    /// The process's name: bytes, padded with zeros.
    pub name: [u64; 2],
}
