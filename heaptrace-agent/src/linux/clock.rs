//! The monotonic clock.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::{call, elf, out};

/// The kernel's own `clock_gettime`, or zero.
static VDSO_CLOCK: AtomicUsize = AtomicUsize::new(0);

pub fn find() {
    let found = [c"__vdso_clock_gettime", c"__kernel_clock_gettime"].into_iter().find_map(elf::find_anywhere);
    set(found.unwrap_or(0));
}

pub fn set(function: usize) {
    VDSO_CLOCK.store(function, Relaxed);
}

#[inline(always)]
pub fn now_ns() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// It changes with each of the kernel's ticks, and is far quicker to read than the time.
#[inline(always)]
pub fn tick() -> u32 {
    read_clock(libc::CLOCK_MONOTONIC_COARSE) as u32
}

#[inline(always)]
fn read_clock(clock: libc::clockid_t) -> u64 {
    type GetTime = extern "C" fn(usize, &mut [usize; 2]) -> i32;
    let (mut time, clock) = ([0usize; 2], clock as usize);
    match VDSO_CLOCK.load(Relaxed) {
        0 => drop(call(libc::SYS_clock_gettime, [clock, out(&mut time)])),
        // SAFETY: that function takes a clock and a `timespec`.
        found => drop(unsafe { core::mem::transmute::<usize, GetTime>(found)(clock, &mut time) }),
    }
    time[0] as u64 * 1_000_000_000 + time[1] as u64
}
