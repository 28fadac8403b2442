//! What a log says, before it has a format.

use std::sync::{Arc, OnceLock};

use heaptrace_common::probe::Function;
use heaptrace_profile::Incomplete;

use crate::recording::Position;

/// In the order of [`Function`].
pub const FUNCTIONS: [&str; 7] = Function::NAMES;

pub enum Entry {
    Call(Line),
    /// The rest are rare, and should not make the queue's slots larger.
    Event(Box<Event>),
    /// Entries that the queue had no room for.
    Dropped(u64),
}

pub struct Line {
    pub pid: u32,
    pub tid: u32,
    pub time_ns: u64,
    pub effect: Effect,
    /// The line of `/proc/PID/statm`.
    pub statm: Arc<str>,
    pub stack: Option<Arc<Stack>>,
}

/// A call, and what it did to the heap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effect {
    pub function: Function,
    pub mark: Option<Mark>,
    /// The result, or the block given to `free`.
    pub address: u64,
    pub size: u64,
    /// The block given to `realloc`.
    pub old_address: u64,
    pub old_size: u64,
    /// Of `calloc`'s elements.
    pub count: u64,
    /// In the requested bytes that are live, by this call alone.
    pub change: i64,
    pub live: LiveBytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// The block that was given up was not seen allocated.
    Foreign,
    /// It had been freed already.
    DoubleFree,
    /// The new size is outside the filter, so the block is no longer followed.
    Filtered,
}

/// Bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LiveBytes {
    pub requested: u64,
    pub usable: u64,
}

pub enum Event {
    Init {
        pid: u32,
        name: String,
        stack_depth: usize,
    },
    Exec {
        pid: u32,
        name: String,
    },
    Fini {
        pid: u32,
        live: LiveBytes,
        calls: [u64; FUNCTIONS.len()],
    },
    /// The stacks are those of the allocation, the first free and the second.
    DoubleFree {
        pid: u32,
        address: u64,
        size: Option<u64>,
        stacks: [Option<Arc<Stack>>; 3],
    },
    /// Events that the kernel's ring had no room for.
    Lost(u64),
    Note(heaptrace_profile::SavedNote),
}

impl From<Event> for Entry {
    fn from(event: Event) -> Self {
        Self::Event(Box::new(event))
    }
}

pub struct Stack {
    pub addresses: Vec<Arc<ReturnAddress>>,
    pub incomplete: Option<Incomplete>,
}

/// A return address. The writer names and formats it once.
pub struct ReturnAddress {
    pub position: Position,
    pub text: OnceLock<Box<[u8]>>,
}

impl ReturnAddress {
    pub fn text(&self) -> &[u8] {
        self.text.get().map_or(&[], |text| text)
    }
}
