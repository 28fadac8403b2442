//! Reads a process without bringing in any page: none from swap, none that it has never touched, and none of a file.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Memory;
use super::pages::{Pagemap, State};
use crate::process::maps::Mapping;

/// So many pages are asked about at a time.
const GROUP: u64 = 64;
/// A page may go to swap at any moment, so it is asked about again after this long.
const TRUSTED: Duration = Duration::from_millis(500);

pub(super) struct Presence {
    pub pagemap: Pagemap,
    known: Mutex<Known>,
}

struct Known {
    since: Instant,
    /// For each group, a bit for each page that is in memory.
    present: HashMap<u64, u64>,
    /// The file that was last read, by the start of its mapping.
    file: Option<(u64, File)>,
}

impl Presence {
    pub fn new(pagemap: Pagemap) -> Self {
        Self {
            pagemap,
            known: Mutex::new(Known { since: Instant::now(), present: HashMap::new(), file: None }),
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.since.elapsed() > TRUSTED {
            (known.since, known.present) = (Instant::now(), HashMap::new());
        }
        known
    }

    /// The state of the page at `address`, and how many of the next `length` bytes have it too.
    pub fn state(&self, address: u64, length: usize, page_size: u64) -> (State, usize) {
        let (page, mut known) = (address / page_size, self.known());
        let (group, index) = (page / GROUP, (page % GROUP) as usize);
        let present = known.present.entry(group).or_default();
        let (state, pages) = match (*present >> index).trailing_ones() {
            0 => {
                let states = self.pagemap.states::<{ GROUP as usize }>(group * GROUP);
                *present =
                    states.iter().rev().fold(0, |bits, it| bits << 1 | u64::from(*it == State::Present));
                (states[index], states[index..].iter().take_while(|it| **it == states[index]).count() as u64)
            }
            pages => (State::Present, pages.into()),
        };
        (state, (pages * page_size - address % page_size).min(length as u64) as usize)
    }

    /// What the process would find on pages that it has not touched. Returns how many bytes are known.
    pub fn untouched(&self, memory: &dyn Memory, address: u64, buffer: &mut [u8]) -> usize {
        let is_plain = |it: &&Mapping| it.readable && !it.shared && !it.path.starts_with("/dev");
        let Some(mapping) = memory.mapping_at(address).filter(is_plain) else { return 0 };
        let length = (mapping.end - address).min(buffer.len() as u64) as usize;
        if mapping.inode == 0 {
            buffer[..length].fill(0);
            return length;
        }
        let mut known = self.known();
        if known.file.as_ref().is_none_or(|(start, _)| *start != mapping.start) {
            known.file = memory.open(mapping).ok().map(|file| (mapping.start, file));
        }
        let offset = mapping.offset + (address - mapping.start);
        known
            .file
            .as_ref()
            .and_then(|(_, file)| file.read_at(&mut buffer[..length], offset).ok())
            .unwrap_or(0)
    }
}
