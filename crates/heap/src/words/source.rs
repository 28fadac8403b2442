//! The words of a file or of a core's segments, in pieces that threads can read side by side.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use heaptrace_os::core_file::{Core, Input};
use heaptrace_os::memory::{Buffer, Cpu, Machine, Memory};

use crate::work::each_word;

/// How much is read at a time: little enough to leave the cache to the tables.
const PIECE: u64 = 64 << 10;

/// The most values that [`Values::visit_batches`] gives at a time.
pub(super) const BATCH: usize = 512;

/// What part of the file to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    /// The first byte, counted in the file.
    pub offset: u64,
    /// The most words to read.
    pub limit: Option<u64>,
}

/// A field of the objects that start with a given word.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub first_word: u64,
    pub offset: u64,
    /// 1, 2, 4 or 8 bytes.
    pub size: usize,
}

/// The words of a core, in its own size and byte order, or the 64-bit little-endian words of any file.
pub struct Words<'a> {
    input: &'a Input,
    core: Option<&'a Core>,
    pub(super) machine: Machine,
    pub(super) pieces: Vec<Piece>,
    /// The words in the holes of a sparse file, which are zero and never read.
    pub(super) in_holes: u64,
    /// Bytes after the last whole word of the file or of a segment.
    pub left_over: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Piece {
    offset: u64,
    /// In memory for a core; the same as `offset` for another file.
    pub address: u64,
    pub length: usize,
}

impl<'a> Words<'a> {
    pub fn of_file(input: &'a Input, window: Window) -> Self {
        let machine = Machine { cpu: Cpu::Other, word_size: 8, big_endian: false, page_size: 4096 };
        let start = window.offset.min(input.size());
        Self::new(input, None, machine, vec![(start..input.size(), start)], window.limit)
    }

    /// Words are aligned as they were in memory, wherever the file has put their segment.
    pub fn of_core(core: &'a Core, window: Window) -> Self {
        let word = core.machine().word_size as u64;
        let mut spans = Vec::new();
        for segment in core.segments() {
            let skip = window.offset.saturating_sub(segment.offset).min(segment.present);
            let skip = skip + (segment.address + skip).wrapping_neg() % word;
            if skip < segment.present {
                spans.push((segment.offset + skip..segment.offset + segment.present, segment.address + skip));
            }
        }
        spans.sort_by_key(|(span, _)| span.start);
        Self::new(core.input(), Some(core), core.machine(), spans, window.limit)
    }

    fn new(
        input: &'a Input,
        core: Option<&'a Core>,
        machine: Machine,
        spans: Vec<(Range<u64>, u64)>,
        limit: Option<u64>,
    ) -> Self {
        let word = machine.word_size as u64;
        let mut words = Self { input, core, machine, pieces: Vec::new(), in_holes: 0, left_over: 0 };
        let mut allowed = limit.unwrap_or(u64::MAX);
        for (span, address) in spans {
            let size = span.end - span.start;
            let count = (size / word).min(allowed);
            allowed -= count;
            words.in_holes += count;
            words.left_over += if allowed > 0 { size % word } else { 0 };
            let mut done = 0;
            for data in input.data(span.start..span.start + count * word) {
                let start = ((data.start - span.start) / word * word).max(done);
                done = (data.end - span.start).next_multiple_of(word);
                words.in_holes -= (done - start) / word;
                words.pieces.extend((start..done).step_by(PIECE as usize).map(|at| Piece {
                    offset: span.start + at,
                    address: address + at,
                    length: (done - at).min(PIECE) as usize,
                }));
            }
        }
        words
    }

    pub fn word_size(&self) -> usize {
        self.machine.word_size
    }

    /// Whether a word of a core looks like a piece of a string. A byte that only repeats is taken for filling.
    pub fn is_text(&self, word: u64) -> bool {
        let bytes = &word.to_le_bytes()[..self.word_size()];
        let printable = bytes.iter().filter(|byte| matches!(byte, b' '..=b'~')).count();
        // A 64-bit pointer has six bytes that can be anything.
        printable >= bytes.len().min(7)
            && bytes.iter().any(|byte| *byte != bytes[0])
            && self.core.is_some_and(|core| core.mapping_at(word).is_none())
    }

    /// How many words there are.
    pub fn count(&self) -> u64 {
        self.in_holes + self.pieces.iter().map(|piece| (piece.length / self.word_size()) as u64).sum::<u64>()
    }

    /// Reads at most `most` bytes from the start of a piece.
    pub(super) fn read<'b>(&self, piece: Piece, most: usize, buffer: &'b mut Buffer) -> Result<&'b [u8]> {
        let bytes = buffer.room(piece.offset, piece.length.min(most));
        (self.input.read(piece.offset, bytes))
            .with_context(|| format!("cannot read {} at byte {}", self.input.path.display(), piece.offset))?;
        Ok(bytes)
    }

    /// The number of `size` bytes at an address, or at an offset if this is not a core.
    pub(super) fn number_at(&self, address: u64, size: usize) -> Option<u64> {
        let bytes = &mut [0; 8][..size];
        let read = match self.core {
            Some(core) => core.read(address, bytes) == size,
            None => self.input.read(address, bytes).is_ok(),
        };
        read.then(|| self.number(bytes))
    }

    fn number(&self, bytes: &[u8]) -> u64 {
        let push = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if self.machine.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
    }
}

/// Numbers to be ranked: the words themselves, or one member of each object.
pub(super) struct Values<'a> {
    pub words: &'a Words<'a>,
    pub member: Option<Member>,
    /// Objects whose member lies beyond what the file holds.
    pub unreadable: AtomicU64,
}

impl Values<'_> {
    /// Calls `each` for the values that the first `most` bytes of a piece give.
    #[inline(always)]
    pub fn visit(
        &self,
        piece: usize,
        most: usize,
        buffer: &mut Buffer,
        mut each: impl FnMut(u64),
    ) -> Result<()> {
        let (words, piece) = (self.words, self.words.pieces[piece]);
        let bytes = words.read(piece, most, buffer)?;
        let Some(member) = self.member else {
            each_word(
                words.machine,
                bytes,
                #[inline(always)]
                |_, word| each(word),
            );
            return Ok(());
        };
        for value in self.members(member, piece, bytes) {
            each(value);
        }
        Ok(())
    }

    /// Gives `each` all the values of a piece, a few at a time.
    pub fn visit_batches(
        &self,
        piece: usize,
        buffer: &mut Buffer,
        mut each: impl FnMut(&[u64]),
    ) -> Result<()> {
        let (words, piece) = (self.words, self.words.pieces[piece]);
        let bytes = words.read(piece, usize::MAX, buffer)?;
        if let Some(member) = self.member {
            self.members(member, piece, bytes).chunks(BATCH).for_each(each);
            return Ok(());
        }
        let mut batch = [0; BATCH];
        for bytes in bytes.chunks(batch.len() * words.word_size()) {
            let batch = &mut batch[..bytes.len() / words.word_size()];
            each_word(words.machine, bytes, |index, word| batch[index] = word);
            each(batch);
        }
        Ok(())
    }

    fn members(&self, member: Member, piece: Piece, bytes: &[u8]) -> Vec<u64> {
        let (words, mut values) = (self.words, Vec::new());
        each_word(words.machine, bytes, |index, word| {
            if word != member.first_word {
                return;
            }
            let at = ((index * words.word_size()) as u64).saturating_add(member.offset);
            let near = usize::try_from(at).ok().and_then(|at| bytes.get(at..)?.get(..member.size));
            let far = || words.number_at(piece.address.checked_add(at)?, member.size);
            match near.map(|bytes| words.number(bytes)).or_else(far) {
                Some(value) => values.push(value),
                None => _ = self.unreadable.fetch_add(1, Relaxed),
            }
        });
        values
    }
}
