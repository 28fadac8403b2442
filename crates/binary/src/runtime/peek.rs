//! Reads small things from a process or a core.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use heaptrace_os::memory::Memory;
use heaptrace_os::procfs::Proc;

/// The target goes on changing its memory, so any length that was read may be nonsense.
const MOST_BYTES: u64 = 16 << 20;

pub enum Peek<'a> {
    Process(File),
    Memory(&'a dyn Memory),
}

impl Peek<'_> {
    pub fn open(pid: u32) -> Option<Self> {
        Proc::live(pid)?.memory().ok().map(Self::Process)
    }

    /// Returns how many bytes it could fill.
    fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        match self {
            Self::Process(file) => file.read_at(bytes, address).unwrap_or(0),
            Self::Memory(memory) => memory.read(address, bytes),
        }
    }

    pub fn get<T: Pod>(&self, base: u64, offset: u64) -> Option<T> {
        let mut value = T::zeroed();
        (self.read(base.wrapping_add(offset), bytemuck::bytes_of_mut(&mut value)) == size_of::<T>())
            .then_some(value)
    }

    pub fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.get(base, offset)
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= MOST_BYTES).then_some(length as usize)?];
        (self.read(address, &mut bytes) == bytes.len()).then_some(bytes)
    }

    /// A short string that ends with a zero byte.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let mut bytes = [0; 128];
        let length = self.read(address, &mut bytes);
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_string_lossy().into_owned())
    }
}
