//! Reads chunk headers with few system calls.

use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use heaptrace_os::memory::{Buffer, Machine, Memory};
use heaptrace_os::own::cache::{prefer_huge_pages, prefetch};

use crate::work::{PROCESSORS, in_parallel, lock};

const PAGE: u64 = 4096;
const LARGEST_WINDOW: usize = 256 << 10;
/// Copying this much between two headers costs about as much as asking for another piece.
const LARGEST_GAP: u64 = 1024;
const MOST_PIECES: usize = 1024;
/// Fewer headers than this are not worth another thread.
const HEADERS_PER_THREAD: usize = 2048;
/// How many headers a thread takes at a time.
const SHARE: usize = 1024;
/// How many steps ahead of a walk its headers are fetched into the cache.
const AHEAD: usize = 16;

/// A buffer over the target's memory. It reads further ahead for as long as it is moved forward.
pub(super) struct Window<'a> {
    memory: &'a dyn Memory,
    machine: Machine,
    start: u64,
    length: usize,
    bytes: Buffer,
    largest: usize,
    reads: u64,
}

impl<'a> Window<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        let (machine, bytes) = (memory.machine(), Buffer::default());
        Self { memory, machine, start: 0, length: 0, bytes, largest: LARGEST_WINDOW, reads: 0 }
    }

    #[inline]
    pub fn words<const N: usize>(&mut self, address: u64) -> Option<[u64; N]> {
        let size = N * self.machine.word_size;
        if address.wrapping_sub(self.start) > self.length.saturating_sub(size) as u64 || self.length < size {
            self.move_to(address, size);
        }
        decode(self.machine, self.bytes.filled(self.length).get((address - self.start) as usize..)?)
    }

    #[cold]
    fn move_to(&mut self, address: u64, size: usize) {
        let onward = address.wrapping_sub(self.start) < self.length as u64 + PAGE;
        let ahead = if onward { (2 * self.length).min(self.largest) } else { 0 };
        self.start = address - address % PAGE;
        let needed = ((address % PAGE) as usize + size).next_multiple_of(PAGE as usize);
        let wanted = needed.max(ahead);
        self.length = self.memory.read(self.start, self.bytes.room(self.start, wanted));
        self.reads += 1;
    }
}

#[inline]
fn decode<const N: usize>(machine: Machine, bytes: &[u8]) -> Option<[u64; N]> {
    let mut words = [0; N];
    for (index, word) in words.iter_mut().enumerate() {
        *word = machine.word(bytes.get(index * machine.word_size..)?)?;
    }
    Some(words)
}

/// A free chunk's size field and its two links.
pub(super) type Header = [u64; 3];

/// The chunks that a walk is expected to meet.
///
/// Following a list costs a system call for each link, since each read gives the next address. So
/// the lists are first followed while the target runs. Once it is stopped, the headers at those
/// addresses are read again in bulk, and the walk that counts reads only what has changed.
#[derive(Default)]
pub(super) struct Expected {
    /// In the order of the walk: an address and its index in `sorted`.
    order: Vec<(u64, usize)>,
    /// By address: an address and its index in `order`.
    sorted: Vec<(u64, usize)>,
    /// As in `sorted`. A size of zero means that the header was not read.
    headers: Vec<Header>,
}

impl Expected {
    pub fn new(addresses: impl Iterator<Item = u64>) -> Self {
        let mut order: Vec<(u64, usize)> = addresses.enumerate().map(|(step, at)| (at, step)).collect();
        let mut sorted = order.clone();
        sorted.sort_unstable();
        for (rank, (_, step)) in sorted.iter().enumerate() {
            order[*step].1 = rank;
        }
        LazyLock::force(&PROCESSORS);
        // Not zeros, so that the pages are in place before the target is stopped.
        let mut headers = Vec::with_capacity(sorted.len());
        prefer_huge_pages(&mut headers);
        headers.resize(sorted.len(), [0, 1, 1]);
        Self { order, sorted, headers }
    }

    /// Reads the headers of every walk, on several processors: each page costs the kernel a cache miss.
    pub fn read_all<'a>(memory: &dyn Memory, walks: impl Iterator<Item = &'a mut Self>) {
        let shares = |walk: &'a mut Self| walk.sorted.chunks(SHARE).zip(walk.headers.chunks_mut(SHARE));
        let shares: Vec<_> = walks.flat_map(shares).collect();
        let headers: usize = shares.iter().map(|(addresses, _)| addresses.len()).sum();
        let shares: Vec<_> = shares.into_iter().map(Mutex::new).collect();
        let _ =
            in_parallel(shares.len(), (headers / HEADERS_PER_THREAD).min(8), Vec::new, |buffer, index| {
                let (addresses, headers) = &mut *lock(&shares[index]);
                read_sorted(memory, addresses, headers, buffer);
                Ok(())
            });
    }
}

fn read_sorted(
    memory: &dyn Memory,
    addresses: &[(u64, usize)],
    headers: &mut [Header],
    buffer: &mut Vec<u8>,
) {
    let machine = memory.machine();
    let (word, size) = (machine.word_size as u64, 3 * machine.word_size);
    let (mut pieces, mut places) = (Vec::<(u64, usize)>::new(), Vec::new());
    let mut done = 0;
    while done < addresses.len() {
        let mut total = 0;
        for start in addresses[done..].iter().map(|(address, _)| address + word) {
            if total >= LARGEST_WINDOW || pieces.len() == MOST_PIECES {
                break;
            }
            match pieces.last_mut() {
                Some((first, length)) if start <= *first + *length as u64 + LARGEST_GAP => {
                    let grown = (start - *first) as usize + size;
                    total += grown - std::mem::replace(length, grown);
                }
                _ => {
                    pieces.push((start, size));
                    total += size;
                }
            }
            places.push((pieces.len() - 1, total - size));
        }
        buffer.resize(buffer.len().max(total), 0);
        let whole = memory.read_pieces(&pieces, &mut buffer[..total]);
        // The piece that failed is skipped, and those after it go into the next batch.
        for (piece, offset) in places.drain(..).take_while(|(piece, _)| *piece <= whole) {
            headers[done] = decode(machine, &buffer[offset..]).filter(|_| piece < whole).unwrap_or_default();
            done += 1;
        }
        pieces.clear();
    }
}

/// The headers of free chunks, as a walk asks for them.
pub(super) struct Headers<'a> {
    window: Window<'a>,
    expected: Option<&'a Expected>,
    step: usize,
    deadline: Option<Instant>,
    /// The deadline ended the walk.
    pub gave_up: bool,
}

impl<'a> Headers<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        // Lists jump about, and the pages between free chunks may never have been touched.
        let window = Window { largest: 0, ..Window::new(memory) };
        Self { window, expected: None, step: 0, deadline: None, gave_up: false }
    }

    /// `expected` must have been read since the target last ran.
    pub fn expecting(memory: &'a dyn Memory, expected: Option<&'a Expected>) -> Self {
        Self { expected, ..Self::new(memory) }
    }

    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    #[inline]
    pub fn get(&mut self, chunk: u64) -> Option<Header> {
        if let Some(expected) = self.expected {
            if let Some(&(_, rank)) = expected.order.get(self.step + AHEAD) {
                prefetch(&expected.headers[rank][0]);
                prefetch(&expected.headers[rank][2]);
            }
            let place = match expected.order.get(self.step) {
                Some(&(address, rank)) if address == chunk => Some((rank, self.step)),
                _ => {
                    let rank = expected.sorted.binary_search_by_key(&chunk, |(address, _)| *address).ok();
                    rank.map(|rank| (rank, expected.sorted[rank].1))
                }
            };
            if let Some((rank, step)) = place.filter(|(rank, _)| expected.headers[*rank][0] != 0) {
                self.step = step + 1;
                return Some(expected.headers[rank]);
            }
        }
        if self.window.reads >= 1024 {
            self.window.reads = 0;
            self.gave_up = self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        }
        if self.gave_up { None } else { self.window.words(chunk + self.window.machine.word_size as u64) }
    }
}
