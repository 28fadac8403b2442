//! Where heaptrace asks a process to join a trace. Forked processes share one.

use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use heaptrace_common::preload::{AttachRequests, REQUESTS_KEY, VERSION};

use crate::linux::{self, seccomp};
use crate::switches::{CURRENT, IDLE_AT, REQUEST_COUNT};

static REQUESTS: AtomicPtr<AttachRequests> = AtomicPtr::new(null_mut());
/// It holds the pid, or zero after a fork that libc did not make.
static OWN_PID: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());

/// For the start of a program only: later it may have a seccomp filter that kills for this.
pub fn create(own_pid: &'static AtomicU32) {
    if linux::is_privileged() {
        return;
    }
    let tested_filters = seccomp::test_filters();
    // SAFETY: the kernel chooses the place.
    let Some((_, at)) = (unsafe { linux::create(REQUESTS_KEY, size_of::<AttachRequests>(), 0) }) else {
        return;
    };
    OWN_PID.store(from_ref(own_pid).cast_mut(), Relaxed);
    REQUESTS.store(at as *mut AttachRequests, Release);
    if let Some(requests) = get() {
        requests.tested_filters.store(tested_filters, Relaxed);
        requests.version.store(VERSION, Release);
    }
}

pub fn get() -> Option<&'static AttachRequests> {
    // SAFETY: the segment is never detached, and any bits are valid in it.
    unsafe { REQUESTS.load(Acquire).as_ref() }
}

/// Whether the new requests are all for other processes, in which case this one goes back to waiting.
/// It makes no system call, since heaptrace has not looked at this process's filters.
#[cold]
pub fn was_asked_of_another() -> bool {
    let Some(requests) = get().filter(|_| CURRENT.load(Relaxed).is_null()) else { return false };
    // SAFETY: the word is never unmapped.
    let pid = unsafe { OWN_PID.load(Relaxed).as_ref() }.map_or(0, |pid| pid.load(Relaxed));
    let count = requests.count.load(Acquire);
    let is_for_another = pid != 0
        && core::ptr::eq(REQUEST_COUNT.load(Acquire), &requests.count)
        && requests.slots.iter().all(|request| request.load(Acquire) >> 32 != u64::from(pid));
    if is_for_another {
        IDLE_AT.store(count, Relaxed);
    }
    is_for_another
}
