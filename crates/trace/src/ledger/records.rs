//! Records from the ring, copied back to back.

use bytemuck::Pod;
use heaptrace_common::event::{Call, Header, kind};

/// Each record is its length in words, then its words.
#[derive(Debug, Default)]
pub struct Records(Vec<u64>);

impl Records {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes / 8))
    }

    /// Adds the first `bytes` of a call, as a probe would.
    pub fn push(&mut self, call: &Call, bytes: usize) {
        self.push_words(bytemuck::cast_slice(&bytemuck::bytes_of(call)[..bytes]).iter().copied());
    }

    pub fn push_words(&mut self, words: impl ExactSizeIterator<Item = u64>) {
        self.0.push(words.len() as u64);
        self.0.extend(words);
    }

    /// It stores whole words, one at a time. A wider load of what has just been stored would wait for every earlier store.
    #[inline(always)]
    pub fn push_record(&mut self, header: Header, rest: &[u64]) {
        let header: [u64; 3] = bytemuck::cast(header);
        self.0.extend([(header.len() + rest.len()) as u64, header[0], header[1], header[2]]);
        rest.iter().for_each(|word| self.0.push(*word));
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len() * 8
    }

    pub fn iter(&self) -> Cursor<'_> {
        Cursor(&self.0)
    }
}

#[derive(Clone)]
pub struct Cursor<'a>(&'a [u64]);

impl Cursor<'_> {
    /// Takes the next record, if it is a call by this process.
    #[inline]
    pub fn next_call_of(&mut self, pid: u32) -> Option<Call> {
        let mut rest = self.clone();
        let record =
            rest.next().filter(|record| record.header().pid == pid && is_call(record.header().kind))?;
        *self = rest;
        Some(record.call())
    }
}

impl<'a> Iterator for Cursor<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (length, rest) = self.0.split_first()?;
        let (record, rest) = rest.split_at_checked(*length as usize)?;
        self.0 = rest;
        Some(Record(record))
    }
}

#[derive(Clone, Copy)]
pub struct Record<'a>(&'a [u64]);

impl<'a> Record<'a> {
    #[inline]
    pub fn header(self) -> Header {
        bytemuck::cast(self.words::<3>())
    }

    #[inline]
    pub fn call(self) -> Call {
        bytemuck::cast(self.words::<9>())
    }

    /// A record of another type, and the words after it.
    pub fn split<T: Pod>(self) -> Option<(&'a T, &'a [u64])> {
        let (head, rest) = self.0.split_at_checked(size_of::<T>() / 8)?;
        Some((bytemuck::from_bytes(bytemuck::cast_slice(head)), rest))
    }

    /// Words that the probe left off are zero.
    #[inline]
    fn words<const N: usize>(self) -> [u64; N] {
        std::array::from_fn(|index| self.0.get(index).copied().unwrap_or(0))
    }
}

/// Whether a record of this kind is a [`Call`].
#[inline]
pub fn is_call(kind: u8) -> bool {
    matches!(kind, kind::ALLOC..=kind::FAILED | kind::MAPPED..=kind::MOVED | kind::TOUCHED)
}
