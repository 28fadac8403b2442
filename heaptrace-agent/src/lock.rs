//! A lock for what is rare. It is taken with signals blocked, and a forked child finds it free.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::linux;

pub type Lock<T> = lock_api::Mutex<Holder, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, Holder, T>;

/// The pid of the process in which it was taken, or zero.
pub struct Holder(AtomicU32);

// SAFETY: within a process, only one thread at a time can change the word to that process's pid.
unsafe impl lock_api::RawMutex for Holder {
    const INIT: Self = Self(AtomicU32::new(0));
    type GuardMarker = lock_api::GuardNoSend;

    fn try_lock(&self) -> bool {
        let pid = linux::pid();
        self.0.try_update(Acquire, Relaxed, |holder| (holder != pid).then_some(pid)).is_ok()
    }

    fn lock(&self) {
        while !self.try_lock() {
            linux::back_off(0);
        }
    }

    unsafe fn unlock(&self) {
        self.0.store(0, Release);
    }
}
