//! The threads' stacks, as the probes last copied them.

use std::ops::Range;

use foldhash::HashMap;
use heaptrace_common::event::{Header, PAGE_BYTES, PAGE_LIFE_BITS, SHORT_COPY_BYTES, flag};

/// Stands for each word of a page that holds no address. Zero would pass for the end of a stack.
const NO_ADDRESS: u64 = 1;
/// After this many long copies that a short one would have served, the probes make short ones.
const MOST_WASTED: i32 = 32;
/// How many more are put up with once a long one was needed.
const EARNED_BY_NEED: i32 = 1024;

struct Page {
    /// The period in which it was sent.
    sent: u64,
    /// `None` if it holds no address.
    words: Option<Box<[u64]>>,
}

#[derive(Default)]
pub struct Pages {
    /// By thread and address.
    pages: HashMap<(u32, u64), Page>,
    /// By thread, what the copy that it is sending leaves out.
    skipped: HashMap<u32, Range<u64>>,
    period: u64,
    wasted: i32,
}

impl Pages {
    /// Takes a [`Page`](heaptrace_common::event::Page), whose bytes may have been left off.
    pub fn add(&mut self, header: &Header, address: u64, words: &[u64]) {
        self.expire(header.time_ns);
        let (key, sent) = ((header.tid, address), header.time_ns >> PAGE_LIFE_BITS);
        if let (&[end], flag::SKIPPED) = (words, header.flags) {
            self.skipped.insert(header.tid, address..end);
        } else if words.len() == PAGE_BYTES / 8 {
            self.pages.insert(key, Page { sent, words: Some(words.into()) });
        } else if header.flags & flag::NO_ADDRESSES != 0 {
            self.pages.insert(key, Page { sent, words: None });
        } else {
            self.pages.remove(&key);
        }
    }

    /// Ends the thread's copy, and gives the part that it left out as the inside of a large frame.
    pub fn take_skipped(&mut self, tid: u32) -> Range<u64> {
        self.skipped.remove(&tid).unwrap_or_default()
    }

    /// Drops the pages that the probes no longer count on. It allows for a thread that was held up
    /// in the middle of a copy.
    pub fn expire(&mut self, time_ns: u64) {
        let period = time_ns >> PAGE_LIFE_BITS;
        if period > self.period {
            self.period = period;
            self.pages.retain(|_, page| page.sent + 4 >= period);
            self.pages.shrink_to_fit();
        }
    }

    /// A word of the thread's latest copy, which spans `copied`. Other pages may be out of date.
    pub fn word(&self, tid: u32, copied: &Range<u64>, address: u64) -> Option<u64> {
        let within = address % PAGE_BYTES as u64;
        let is_copied = copied.contains(&address) && within.is_multiple_of(size_of::<usize>() as u64);
        let Page { words, .. } = self.pages.get(&(tid, address - within)).filter(|_| is_copied)?;
        Some(
            words
                .as_ref()
                .map_or(NO_ADDRESS, |words| (words[within as usize / 8] >> (within % 8 * 8)) as usize as u64),
        )
    }

    /// Notes how many bytes a copy spanned and how many its walk wanted, and says whether copies should
    /// be short. Only large frames need long ones, which a deep recursion or a coroutine would pay for.
    pub fn prefers_short(&mut self, spanned: u64, wanted: u64) -> bool {
        if wanted >= SHORT_COPY_BYTES {
            self.wasted = -EARNED_BY_NEED;
        } else if spanned > SHORT_COPY_BYTES {
            self.wasted = self.wasted.saturating_add(1);
        }
        self.wasted >= MOST_WASTED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_holds_until_it_is_replaced_or_old() {
        let (mut pages, all) = (Pages::default(), 0..u64::MAX);
        let header = Header { tid: 7, ..Header::default() };
        for address in [0x400, 0x800, 0xc00] {
            pages.add(&header, address, &[address; PAGE_BYTES / 8]);
        }
        pages.add(&Header { flags: flag::NO_ADDRESSES, ..header }, 0x800, &[]);
        pages.add(&header, 0xc00, &[]);
        let words = [0x408, 0x409, 0x808, 0xc08].map(|address| pages.word(7, &all, address));
        assert_eq!(words, [Some(0x400), None, Some(NO_ADDRESS), None]);
        assert_eq!((pages.word(8, &all, 0x408), pages.word(7, &(0..0x400), 0x408)), (None, None));
        pages.expire(10_000_000_000);
        assert_eq!(pages.word(7, &all, 0x408), None);
    }

    #[test]
    fn copies_are_short_from_when_long_ones_are_wasted_until_one_is_needed() {
        let mut pages = Pages::default();
        assert!((0..100).all(|_| !pages.prefers_short(4096, 100)));
        assert_eq!((1..100).find(|_| pages.prefers_short(8 << 20, 100)), Some(MOST_WASTED));
        assert!(!pages.prefers_short(SHORT_COPY_BYTES, 1 << 20) && !pages.prefers_short(8 << 20, 100));
    }
}
