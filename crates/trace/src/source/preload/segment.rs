//! System V shared memory. Unlike a file, a segment cannot be cut short under whoever has it attached.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use heaptrace_common::preload::SESSION_KEY;
use heaptrace_common::shared::Shared;

/// It is attached until it is dropped, and begins with a `T`.
pub struct Segment<T> {
    pub id: i32,
    /// As heaptrace's pid namespace sees it.
    pub creator: u32,
    address: usize,
    bytes: usize,
    contents: PhantomData<fn() -> T>,
}

fn state(id: i32) -> io::Result<libc::shmid_ds> {
    // SAFETY: the structure has only numbers, and the call gets a valid pointer to it.
    unsafe {
        let mut state = std::mem::zeroed();
        if libc::shmctl(id, libc::IPC_STAT, &raw mut state) == 0 {
            Ok(state)
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

pub fn exists(id: i32) -> bool {
    state(id).err().is_none_or(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Changes a segment's owner, which lets that user attach it. Its creator has the same rights as before.
pub fn give(id: i32, uid: u32) -> io::Result<()> {
    let mut state = state(id)?;
    state.shm_perm.uid = uid;
    // SAFETY: the call gets a valid pointer.
    let outcome = unsafe { libc::shmctl(id, libc::IPC_SET, &raw mut state) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl<T: Shared> Segment<T> {
    /// It is for this user alone, and lasts as long as any process has it attached.
    pub fn create() -> io::Result<Self> {
        for low in 0.. {
            // SAFETY: the call takes no address.
            let id = unsafe {
                libc::shmget(SESSION_KEY | low, size_of::<T>(), libc::IPC_CREAT | libc::IPC_EXCL | 0o600)
            };
            if id >= 0 {
                let segment = Self::attach(id);
                // SAFETY: this order reads no structure.
                unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
                return segment;
            }
            if low == 0xff || io::Error::last_os_error().kind() != io::ErrorKind::AlreadyExists {
                break;
            }
        }
        Err(io::Error::last_os_error())
    }

    pub fn attach(id: i32) -> io::Result<Self> {
        // SAFETY: the kernel chooses the place.
        let address = unsafe { libc::shmat(id, std::ptr::null(), 0) }.expose_provenance();
        if address == usize::MAX {
            return Err(io::Error::last_os_error());
        }
        let mut segment = Self { id, creator: 0, address, bytes: 0, contents: PhantomData };
        let state = state(id)?;
        (segment.creator, segment.bytes) = (state.shm_cpid as u32, state.shm_segsz);
        if segment.bytes < size_of::<T>() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(segment) }
    }

    /// No other process has it attached.
    pub fn is_detached(&self) -> bool {
        state(self.id).is_ok_and(|state| state.shm_nattch <= 1)
    }

    /// What follows the `T`.
    pub fn rest(&self) -> &[AtomicU64] {
        let start = std::ptr::with_exposed_provenance(self.address + size_of::<T>());
        // SAFETY: the words are within the segment, and every `T` has a size that keeps them aligned.
        unsafe { std::slice::from_raw_parts(start, (self.bytes - size_of::<T>()) / 8) }
    }
}

impl<T: Shared> Deref for Segment<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the segment is large enough, begins on a page, and may hold anything by `Shared`.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }
}

impl<T> Drop for Segment<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into it has borrowed `self`.
        unsafe { libc::shmdt(std::ptr::with_exposed_provenance(self.address)) };
    }
}
