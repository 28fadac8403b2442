//! What every call reads, to learn whether it can go straight to the allocator.

use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU32};

use heaptrace_common::preload::Channel;

use crate::linux::elf;
use crate::session::Session;
use crate::{set, thread};

pub static NO_REQUESTS: AtomicU32 = AtomicU32::new(1);
/// Calls go straight to the allocator while this count of attach requests equals `IDLE_AT`.
pub static REQUEST_COUNT: AtomicPtr<AtomicU32> = AtomicPtr::new(from_ref(&NO_REQUESTS).cast_mut());
pub static IDLE_AT: AtomicU32 = AtomicU32::new(0);
/// A session is taken to go on while the count equals this.
pub static SERVED_AT: AtomicU32 = AtomicU32::new(1);
pub static CURRENT: AtomicPtr<Session> = AtomicPtr::new(null_mut());
/// The current session's number if it samples by bytes. No thread has this one.
pub static SAMPLING: AtomicU32 = AtomicU32::new(u32::MAX);
/// Its channel, if most frees are of no interest.
pub static FILTER: AtomicPtr<Channel> = AtomicPtr::new(null_mut());

#[inline(always)]
pub fn request_count() -> u32 {
    // SAFETY: the segment of requests is never detached.
    unsafe { (*REQUEST_COUNT.load(Relaxed)).load(Relaxed) }
}

#[inline(always)]
pub fn is_idle(count: u32) -> bool {
    count == IDLE_AT.load(Relaxed)
}

/// Otherwise another heaptrace may be asking, since the session's own has ended or been killed.
#[inline(always)]
pub fn is_undisturbed(count: u32) -> bool {
    count == SERVED_AT.load(Relaxed)
}

#[inline(always)]
pub fn skips_block(size: usize) -> bool {
    let thread = thread::this();
    let (left, size) = (thread.bytes_until_sample.get(), size.max(1));
    let skips = size < left && thread.session.get() == SAMPLING.load(Relaxed) && elf::loader_state() == 0;
    if skips {
        thread.bytes_until_sample.set(left - size);
    }
    skips
}

#[inline(always)]
pub fn skips_free(block: usize) -> bool {
    // SAFETY: see `Session`.
    let filter = unsafe { FILTER.load(Relaxed).as_ref() };
    filter.is_some_and(|channel| !set::may_hold(channel, block)) && elf::loader_state() == 0
}
