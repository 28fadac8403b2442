//! A lock for what is rare. It is taken with signals blocked, and a forked child finds it free.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::linux;

pub struct Lock<T> {
    /// The pid of the process in which it was taken, or zero.
    holder: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { holder: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    pub fn try_lock(&self, pid: u32) -> Option<Guard<'_, T>> {
        self.holder
            .try_update(Acquire, Relaxed, |holder| (holder != pid).then_some(pid))
            .ok()
            .map(|_| Guard(self))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let pid = linux::pid();
        loop {
            match self.try_lock(pid) {
                Some(guard) => return guard,
                None => linux::nap(),
            }
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the holder.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the holder.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.holder.store(0, Release);
    }
}
