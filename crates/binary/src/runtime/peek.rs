//! Reads small things from a running process.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use heaptrace_os::procfs::Proc;

/// The target goes on changing its memory, so any length that was read may be nonsense.
const MOST_BYTES: u64 = 16 << 20;

pub struct Peek(File);

impl Peek {
    pub fn open(pid: u32) -> Option<Self> {
        Proc::live(pid)?.memory().ok().map(Self)
    }

    pub fn get<T: Pod>(&self, base: u64, offset: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.0.read_exact_at(bytemuck::bytes_of_mut(&mut value), base.wrapping_add(offset)).ok()?;
        Some(value)
    }

    pub fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.get(base, offset)
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= MOST_BYTES).then_some(length as usize)?];
        self.0.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    /// A short string that ends with a zero byte.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let mut bytes = [0; 128];
        let length = self.0.read_at(&mut bytes, address).ok()?;
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_string_lossy().into_owned())
    }
}
