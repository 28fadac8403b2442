//! The memory that heaptrace shares with its preloaded library, as three kinds of System V segment.
//!
//! Each is marked for removal as soon as it is made, so none outlives its users, and none needs a descriptor.
//! Either side may find anything in them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use crate::python::Interpreter;
use crate::python::walk::KnownCode;
use crate::rule::Bucket;
use crate::shared::Shared;
use crate::state::Config;

/// Changes with every layout here. A library may outlast the heaptrace that it came with, so both sides compare it.
pub const VERSION: u32 = 4;

/// Its value is the id of a command's [`ControlBlock`], a colon, and [`Settings::token`]. A heaptrace that can admit other
/// users adds a colon and [`Settings::liveness`].
pub const SESSION_VARIABLE: &str = "HEAPTRACE_SESSION";

/// A program whose user may not attach the control block asks for that by holding a segment of this size.
pub const ADMISSION_BYTES: usize = 0x687;

/// Where log-malloc2 writes.
pub const LOG_DESCRIPTOR: i32 = 1022;

/// A segment's key stays in the name of its mapping. The low byte is whichever was free.
pub const REQUESTS_KEY: i32 = 0x6874_6400;
pub const SESSION_KEY: i32 = 0x6874_7300;

/// A [`Header`](crate::event::Header) and a ticket. The process may have other code than before, and waits
/// until [`Channel::acknowledged`] has reached the ticket.
pub const CODE_CHANGED: u8 = 26;

/// Where heaptrace asks a process to join a trace. A waiting library makes one, and its forked children share it.
#[repr(C)]
pub struct AttachRequests {
    /// Every allocator call looks whether this has changed.
    pub count: AtomicU32,
    pub version: AtomicU32,
    /// Under so many seccomp filters the library has made every system call of a trace, and lived. A thread's
    /// filters are only ever added to, so one that has as many has the same.
    pub tested_filters: AtomicU32,
    /// A pid in the high half, as that process sees it, and the id of its [`ControlBlock`] in the low half.
    pub slots: [AtomicU64; 510],
}

/// heaptrace is taken to be stopped when its heartbeat has paused for so long.
pub const LONGEST_SILENCE_NS: u64 = 2_000_000_000;

/// The library sets this in a request whose control block it cannot enter.
pub const REFUSED: u64 = 1 << 63;

/// Fixed for a trace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    /// Tells this control block from a later segment with its id.
    pub token: u64,
    /// The longest that a call waits for heaptrace.
    pub timeout_ns: u64,
    pub version: u32,
    /// A segment that only heaptrace has attached, and that so ends with it.
    pub liveness: i32,
    /// The command's own process.
    pub first_pid: u32,
    /// The size of each ring: a power of two.
    pub ring_words: u32,
    pub config: Config,
}

/// Where the processes of a trace read its settings, and announce their channels. heaptrace makes one for each trace.
#[repr(C)]
pub struct ControlBlock {
    pub settings: [AtomicU64; size_of::<Settings>() / 8],
    /// One of [`recording`](crate::state::recording). With `NOTHING` the trace is over for good.
    pub recording: AtomicU64,
    pub children_left_out: AtomicU32,
    /// Processes that could not make a channel.
    pub failures: AtomicU32,
    pub wakeup: CacheAligned<Wakeup>,
    /// The ids of new channels, plus one.
    pub new_channels: [AtomicU32; 2048],
}

#[repr(C)]
pub struct Wakeup {
    /// A futex.
    pub calls: AtomicU32,
    /// heaptrace has been called, and has not looked since.
    pub is_due: AtomicU32,
    /// It grows while heaptrace runs, however busy that is.
    pub heartbeat: AtomicU32,
    /// A call has waited in vain since heaptrace last looked, so others need not.
    pub is_stalled: AtomicU32,
}

/// On a cache line of its own.
#[repr(C, align(64))]
pub struct CacheAligned<T>(pub T);

pub const RULE_BUCKETS: usize = 1 << 14;
pub const SET_BUCKETS: usize = 1 << 14;

/// In [`Channel::is_closed`]: the library has found no heaptrace behind the control block.
pub const LEFT: u32 = 0x7466_656c;

/// Each image of a process makes one. Its ring follows it, and in a selective trace the ways of its set.
#[repr(C)]
pub struct Channel {
    /// The end of what is reserved, in words since the start.
    pub head: CacheAligned<AtomicU64>,
    /// The end of what may be written again.
    pub tail: CacheAligned<AtomicU64>,
    /// A record that begins before this and is not filled yet will never be read.
    pub given_up: AtomicU64,
    pub lost_events: AtomicU64,
    /// A futex.
    pub acknowledged: AtomicU32,
    /// The image is a copy of its parent's, and not that of an `exec`.
    pub is_forked: AtomicU32,
    /// heaptrace reads no more of it.
    pub is_closed: AtomicU32,
    /// A stack has led outside all known code.
    pub wants_code: AtomicU32,
    pub short_copies: AtomicU32,
    /// The set has overflowed, so every free is sent.
    pub all_frees: AtomicU32,
    /// Its seed is written last, and is zero while there is none.
    pub interpreter: [AtomicU64; size_of::<Interpreter>() / 8],
    /// An address in each allocator whose functions the library has taken over.
    pub allocators: [AtomicU64; 8],
    /// The `malloc` that the program finds first.
    pub first_malloc: AtomicU64,
    /// An estimate of the time that calls have spent in the library.
    pub busy_ns: CacheAligned<AtomicU64>,
    pub rules: [CacheAligned<Bucket>; RULE_BUCKETS],
    /// The rest is the library's own. It is here so that each trace starts with none of it.
    pub sent: [AtomicU64; 1 << 16],
    pub copied: [AtomicU64; 1 << 13],
    pub known_code: [KnownCode; 1 << 12],
    pub walks: [WalkEntry; 1 << 11],
    /// The recorded blocks, where not all are: the ways of each bucket that are taken.
    pub set_masks: [AtomicU32; SET_BUCKETS],
}

/// The words of a stack that decided an earlier walk, and what came of it.
#[repr(C, align(64))]
pub struct WalkEntry {
    /// A hash of those words and of the rest of this, so a slot that is half written matches no stack.
    pub check: AtomicU64,
    pub hash: AtomicU64,
    /// What it is filed under, and a byte for each of its first words.
    pub key: AtomicU64,
    pub first_words: AtomicU64,
    pub length: AtomicU16,
    /// The register that holds the frame pointer counts as one of the words.
    pub needs_fp: AtomicU16,
    /// From the stack pointer, in words.
    pub places: [AtomicU16; 110],
}

impl Channel {
    /// That of a rule's [key](crate::rule::rule_key).
    #[inline(always)]
    pub fn bucket(&self, key: u64) -> &Bucket {
        &self.rules[(key >> (64 - RULE_BUCKETS.trailing_zeros())) as usize].0
    }

    /// Holds the hash of a stack or a code object that the collector has.
    #[inline(always)]
    pub fn sent(&self, hash: u64) -> &AtomicU64 {
        &self.sent[(hash >> 32) as usize % self.sent.len()]
    }
}

// SAFETY: see their fields.
unsafe impl Shared for Channel {}
// SAFETY: likewise.
unsafe impl Shared for AttachRequests {}
// SAFETY: likewise.
unsafe impl Shared for ControlBlock {}

pub fn store<T: Pod>(words: &[AtomicU64], value: &T) {
    words.iter().zip(bytemuck::cast_slice(bytemuck::bytes_of(value))).rev().for_each(|(to, word)| {
        to.store(*word, Release);
    });
}

pub fn load<T: Pod>(words: &[AtomicU64]) -> T {
    let mut value = T::zeroed();
    let slots: &mut [u64] = bytemuck::cast_slice_mut(bytemuck::bytes_of_mut(&mut value));
    slots.iter_mut().zip(words).for_each(|(to, word)| *to = word.load(Acquire));
    value
}

/// The words of a ring, whose number is a power of two.
///
/// A record begins with a commit word, which is written last and holds the record's length, a tag of its
/// position and a checksum. So a reader clears nothing, can find the record after one that is still unfilled,
/// and knows one that has been written over.
#[derive(Clone, Copy)]
pub struct Ring<'a>(&'a [AtomicU64]);

/// Words are stored with these bits flipped, so that a search for leaks takes none for a pointer.
const XOR_MASK: u64 = 0xa5a5_a5a5_a5a5_a5a5;
const TAG_BITS: u64 = !0 << 36;
const LENGTH_BITS: u64 = (1 << 12) - 1;

#[inline(always)]
fn tag(position: u64) -> u64 {
    (position + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) & TAG_BITS | 1 << 63
}

#[inline(always)]
fn commit_word(position: u64, length: u64, sum: u64) -> u64 {
    tag(position) | sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40 << 12 | length
}

#[inline(always)]
fn add(sum: u64, word: u64) -> u64 {
    sum.rotate_left(7).wrapping_add(word)
}

pub enum Found {
    /// With so many words.
    Record(usize),
    Unfilled,
    Damaged,
}

impl<'a> Ring<'a> {
    pub const LONGEST_RECORD: usize = LENGTH_BITS as usize;
    pub const LEAST_WORDS: u32 = 1 << 13;
    pub const MOST_WORDS: u32 = 1 << 25;

    pub fn new(words: &'a [AtomicU64]) -> Self {
        assert!(words.len().is_power_of_two());
        Self(words)
    }

    #[inline(always)]
    pub fn capacity(self) -> u64 {
        self.0.len() as u64
    }

    #[inline(always)]
    pub fn word(self, position: u64) -> &'a AtomicU64 {
        // SAFETY: the length is a power of two, so the index is below it.
        unsafe { self.0.get_unchecked(position as usize & (self.0.len() - 1)) }
    }

    /// Fills the `length + 1` words that were reserved at `position`.
    #[inline(always)]
    pub fn write(self, position: u64, length: usize, mut word: impl FnMut(usize) -> u64) {
        let mut sum = 0;
        for index in 0..length {
            let word = word(index);
            sum = add(sum, word);
            self.word(position + 1 + index as u64).store(word ^ XOR_MASK, Relaxed);
        }
        self.word(position).store(commit_word(position, length as u64, sum), Release);
    }

    /// Copies the record at `position`, if one is there that ends by `end`.
    #[inline(always)]
    pub fn read(self, position: u64, end: u64, words: &mut [u64; LENGTH_BITS as usize]) -> Found {
        let found = self.word(position).load(Acquire);
        if found & TAG_BITS != tag(position) {
            return Found::Unfilled;
        }
        let (length, mut sum) = (found & LENGTH_BITS, 0);
        for (word, at) in words[..length as usize].iter_mut().zip(position + 1..) {
            *word = self.word(at).load(Relaxed) ^ XOR_MASK;
            sum = add(sum, *word);
        }
        let is_whole = position + length < end && found == commit_word(position, length, sum);
        if is_whole { Found::Record(length as usize) } else { Found::Damaged }
    }
}
