//! A buffer for the kernel to copy into.

/// The processor's unit of caching.
const LINE: usize = 64;

/// It lines each copy up with its source. On AMD's Zen 3 the kernel's copy is five times slower when its
/// destination is up to 31 bytes further into a page than its source, as the start of a large `Vec` is.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    /// Room for `length` bytes that come from this address or offset.
    pub fn room(&mut self, source: u64, length: usize) -> &mut [u8] {
        self.bytes.resize(self.bytes.len().max(length + LINE), 0);
        self.start = (source as usize).wrapping_sub(self.bytes.as_ptr().addr()) % LINE;
        &mut self.bytes[self.start..][..length]
    }

    /// The first `length` bytes of the latest room.
    #[inline]
    pub fn filled(&self, length: usize) -> &[u8] {
        &self.bytes[self.start..][..length]
    }
}
