//! Where heaptrace asks a process to join a trace. Forked processes share one.

use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use heaptrace_common::preload::{DOORBELL_KEY, Doorbell, VERSION};

use super::{CURRENT, HEARD, RINGS};
use crate::linux::{self, seccomp};

static DOORBELL: AtomicPtr<Doorbell> = AtomicPtr::new(null_mut());
/// It holds the pid, or zero after a fork that libc did not make.
static OWN_PID: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());

/// For the start of a program only: later it may have a seccomp filter that kills for this.
pub fn create(own_pid: &'static AtomicU32) {
    if linux::is_privileged() {
        return;
    }
    let tested_filters = seccomp::test_filters();
    // SAFETY: the kernel chooses the place.
    let Some((_, at)) = (unsafe { linux::create(DOORBELL_KEY, size_of::<Doorbell>(), 0) }) else { return };
    OWN_PID.store(from_ref(own_pid).cast_mut(), Relaxed);
    DOORBELL.store(at as *mut Doorbell, Release);
    if let Some(doorbell) = get() {
        doorbell.tested_filters.store(tested_filters, Relaxed);
        doorbell.version.store(VERSION, Release);
    }
}

pub fn get() -> Option<&'static Doorbell> {
    // SAFETY: the segment is never detached, and any bits are valid in it.
    unsafe { DOORBELL.load(Acquire).as_ref() }
}

/// Goes back to waiting if so. It makes no system call, since heaptrace has not looked at this process's filters.
#[cold]
pub fn was_rung_for_another() -> bool {
    let Some(doorbell) = get().filter(|_| CURRENT.load(Relaxed).is_null()) else { return false };
    // SAFETY: the word is never unmapped.
    let pid = unsafe { OWN_PID.load(Relaxed).as_ref() }.map_or(0, |pid| pid.load(Relaxed));
    let rings = doorbell.rings.load(Acquire);
    let is_for_another = pid != 0
        && core::ptr::eq(RINGS.load(Acquire), &doorbell.rings)
        && doorbell.requests.iter().all(|request| request.load(Acquire) >> 32 != u64::from(pid));
    if is_for_another {
        HEARD.store(rings, Relaxed);
    }
    is_for_another
}
