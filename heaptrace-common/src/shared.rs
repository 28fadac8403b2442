//! Memory that another thread, another process or the kernel may change at any time.

use core::sync::atomic::{AtomicU64, Ordering};

/// # Safety
/// The type has only atomic integers, so any bits are valid in it, and may change at any time.
pub unsafe trait Shared: Sync {}

// SAFETY: it is one.
unsafe impl Shared for AtomicU64 {}

/// A read that the compiler keeps, and assumes nothing about.
#[inline(always)]
pub fn volatile<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(place) }
}

/// BPF has no atomic loads and stores on the oldest kernels, so there these two are plain ones.
#[inline(always)]
pub fn load(word: &AtomicU64, order: Ordering) -> u64 {
    // SAFETY: the word is aligned, so a race gives the old value or the new.
    if cfg!(target_arch = "bpf") { unsafe { word.as_ptr().read_volatile() } } else { word.load(order) }
}

#[inline(always)]
pub fn store(word: &AtomicU64, value: u64, order: Ordering) {
    if cfg!(target_arch = "bpf") {
        // SAFETY: likewise.
        unsafe { word.as_ptr().write_volatile(value) }
    } else {
        word.store(value, order)
    }
}
