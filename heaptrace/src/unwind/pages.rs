//! The pages of one thread's stack, as they were during one call.

use heaptrace_common::event::PAGE_BYTES;

#[derive(Default)]
pub struct Pages {
    call_time_ns: u64,
    addresses: Vec<u64>,
    bytes: Vec<u8>,
}

impl Pages {
    /// The time tells one call from the next, whose pages replace these.
    pub fn add(&mut self, call_time_ns: u64, address: u64, page: &[u8]) {
        if !self.are_of(call_time_ns) {
            *self = Self { call_time_ns, ..Self::default() };
        }
        if page.len() == PAGE_BYTES {
            self.addresses.push(address);
            self.bytes.extend_from_slice(page);
        }
    }

    pub fn are_of(&self, call_time_ns: u64) -> bool {
        self.call_time_ns == call_time_ns
    }

    pub fn are_older_than(&self, time_ns: u64) -> bool {
        self.call_time_ns < time_ns
    }

    pub(super) fn word(&self, address: u64) -> Option<u64> {
        let within = address % PAGE_BYTES as u64;
        let index =
            self.addresses.binary_search(&(address - within)).ok().filter(|_| within.is_multiple_of(8))?;
        Some(u64::from_ne_bytes(*self.bytes[index * PAGE_BYTES + within as usize..].first_chunk()?))
    }
}
