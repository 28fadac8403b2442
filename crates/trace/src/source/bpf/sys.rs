//! The system calls and shared memory that aya has no interface for.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use aya_obj::generated::{bpf_attr, bpf_cmd, perf_event_attr};
use heaptrace_common::shared::Shared;
use memmap2::{MmapOptions, MmapRaw};

pub const PERF_TYPE_SOFTWARE: u32 = 1;
pub const PERF_TYPE_TRACEPOINT: u32 = 2;
pub const PERF_COUNT_SW_DUMMY: u64 = 9;

/// Runs a `bpf` command that makes a descriptor.
///
/// # Safety
/// Every address that `fill` stores must be valid for what the command does with it.
pub unsafe fn bpf_create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the union is plain integers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the caller vouches for the addresses, and the result is a new descriptor.
    unsafe {
        descriptor(libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>()))
    }
}

/// Opens a perf event on one thread, or else on one CPU.
pub fn perf_event_open(
    kind: u32,
    config: u64,
    (tid, cpu): (i32, i32),
    fill: impl FnOnce(&mut perf_event_attr),
) -> io::Result<OwnedFd> {
    const CLOSE_ON_EXEC: libc::c_ulong = 8;
    // SAFETY: the structure is plain integers.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    attributes.size = size_of::<perf_event_attr>() as u32;
    attributes.type_ = kind;
    attributes.config = config;
    fill(&mut attributes);
    // SAFETY: these kinds of event hold no addresses, and the result is a new descriptor.
    unsafe {
        descriptor(libc::syscall(libc::SYS_perf_event_open, &raw mut attributes, tid, cpu, -1, CLOSE_ON_EXEC))
    }
}

/// # Safety
/// `result` is negative, or a descriptor that nothing else owns.
unsafe fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: see above.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Memory that the kernel reads and writes while we do, and so is reached only as atomic words.
pub struct SharedSlice<T = AtomicU64>(MmapRaw, PhantomData<T>);

impl<T> SharedSlice<T> {
    pub fn writable(fd: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(bytes).map_raw(fd.as_raw_fd())?, PhantomData))
    }

    /// Only relaxed loads, and fences, may be used on these.
    pub fn read_only(fd: BorrowedFd<'_>, offset: usize, bytes: usize) -> io::Result<Self> {
        let mapping =
            MmapOptions::new().offset(offset as u64).len(bytes).map_raw_read_only(fd.as_raw_fd())?;
        Ok(Self(mapping, PhantomData))
    }
}

impl<T: Shared> std::ops::Deref for SharedSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<T>()) }
    }
}
