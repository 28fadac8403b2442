//! The consumer of the BPF ring buffer.
//!
//! aya's consumer maps the data twice, which doubles the resident memory, and publishes its position
//! after every record, which takes a cache line from the target each time. The protocol is that of
//! the kernel's kernel/bpf/ringbuf.c.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

use heaptrace_common::MAX_FRAMES;
use heaptrace_common::event::{Page, Stack};

use super::sys::SharedSlice;
use crate::ledger::Records;

const BUSY: u64 = 1 << 31;
const DISCARDED: u64 = 1 << 30;
/// A record that starts at the end runs on into the kernel's second copy of the first pages.
const OVERHANG: usize = size_of::<Page>() + size_of::<Stack>() + 8 * MAX_FRAMES;

pub struct Ring {
    fd: OwnedFd,
    consumer: SharedSlice,
    /// The producers' position on one page, then the data.
    producer: SharedSlice,
    page_words: usize,
    bytes: u64,
}

impl Ring {
    pub fn new(fd: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        Ok(Self {
            consumer: SharedSlice::writable(fd, page)?,
            producer: SharedSlice::read_only(fd, page, page + bytes + OVERHANG)?,
            fd: fd.try_clone_to_owned()?,
            page_words: page / 8,
            bytes: bytes as u64,
        })
    }

    /// The end of everything that has been reserved so far.
    pub fn end(&self) -> u64 {
        let end = self.producer[0].load(Ordering::Relaxed);
        // Pairs with the kernel's release of the position, which follows its write of the header.
        fence(Ordering::Acquire);
        end
    }

    pub fn position(&self) -> u64 {
        self.consumer[0].load(Ordering::Relaxed)
    }

    /// Moves finished records into `records`, until it has `most_bytes`.
    pub fn read(&mut self, records: &mut Records, most_bytes: usize) {
        let data = &self.producer[self.page_words..];
        let (mut position, end) = (self.position(), self.end());
        while position < end && records.bytes() < most_bytes {
            let at = (position % self.bytes / 8) as usize;
            let header = data[at].load(Ordering::Relaxed);
            if header & BUSY != 0 {
                break;
            }
            // Pairs with the exchange by which the producer clears the busy bit.
            fence(Ordering::Acquire);
            let words = (header & (DISCARDED - 1)).div_ceil(8);
            if header & DISCARDED == 0 {
                records.push_words(
                    data[at + 1..][..words as usize].iter().map(|word| word.load(Ordering::Relaxed)),
                );
            }
            position += 8 + words * 8;
        }
        self.consumer[0].store(position, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
