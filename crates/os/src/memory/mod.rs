//! Read-only access to a target's memory, whether it is a live process or a core file.

mod buffer;
mod live;
pub mod pages;
mod presence;
pub mod pthread;
pub mod written;

use std::fs::File;
use std::io;
use std::ops::Range;

pub use buffer::Buffer;
pub use live::LiveProcess;

pub use crate::machine::{Cpu, Machine, Thread};
use crate::process::maps::{self, Mapping};
pub use crate::ptrace::stop::StopOutcome;

/// An address space, with the threads that run in it.
pub trait Memory: Sync {
    fn machine(&self) -> Machine;

    fn pid(&self) -> Option<u32>;

    /// The command line, its words joined by spaces. The target controls this text.
    fn command(&self) -> String;

    /// In address order. A core may list a mapping whose bytes it does not hold.
    fn mappings(&self) -> &[Mapping];

    fn threads(&self) -> &[Thread];

    /// Fills `buffer` up to the first byte that cannot be read, and returns how far that is.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;

    /// Opens the file behind a mapping. Fails rather than open another build of it.
    fn open(&self, mapping: &Mapping) -> io::Result<File>;

    /// The target's root directory, where its debug files would be, if that is not simply ours.
    fn root(&self) -> Option<std::sync::Arc<File>> {
        None
    }

    /// Some thread may have run since the reading began.
    fn has_run(&self) -> bool {
        false
    }

    /// The parts of `range`, in order, that may hold anything but zeros. Reading only these saves
    /// time, and keeps a live process from mapping pages that it never used.
    fn touched(&self, range: Range<u64>) -> Vec<Range<u64>> {
        vec![range]
    }

    /// How many bytes of `range` a core does not hold, because it left them out or was cut short.
    fn absent(&self, _range: Range<u64>) -> u64 {
        0
    }

    /// How many of the absent bytes were lost because the core was cut short.
    fn cut(&self, _range: Range<u64>) -> u64 {
        0
    }

    /// Reads each `(address, length)` into the next `length` bytes of `buffer`. Returns how many
    /// pieces, from the first on, were read whole.
    fn read_pieces(&self, pieces: &[(u64, usize)], buffer: &mut [u8]) -> usize {
        read_each(self, pieces, buffer)
    }

    /// `length` bytes, or `None` if any of them cannot be read.
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.read(address, &mut bytes) == length).then_some(bytes)
    }

    /// One pointer-sized word.
    fn word(&self, address: u64) -> Option<u64> {
        let machine = self.machine();
        let bytes = &mut [0; 8][..machine.word_size];
        (self.read(address, bytes) == bytes.len()).then(|| machine.word(bytes))?
    }

    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        maps::at(self.mappings(), address)
    }
}

fn read_each(memory: &(impl Memory + ?Sized), pieces: &[(u64, usize)], mut buffer: &mut [u8]) -> usize {
    let whole = |&&(address, length): &&(u64, usize)| {
        buffer.split_off_mut(..length).is_some_and(|piece| memory.read(address, piece) == length)
    };
    pieces.iter().take_while(whole).count()
}
