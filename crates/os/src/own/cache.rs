//! Hints that keep the processor's caches useful for large tables that are reached at random.

/// Asks for huge pages under a table that has not been written yet. With small pages nearly every
/// access would miss the TLB.
pub fn prefer_huge_pages<T>(table: &mut Vec<T>) {
    const HUGE: usize = 2 << 20;
    let (start, size) = (table.as_mut_ptr().cast::<u8>(), table.capacity() * size_of::<T>());
    let skipped = start.align_offset(HUGE);
    if let Some(length) = size.checked_sub(skipped) {
        let (start, advice) = (start.wrapping_add(skipped).cast(), rustix::mm::Advice::LinuxHugepage);
        // SAFETY: the range lies within the table, and this advice does not change its contents.
        let _ = unsafe { rustix::mm::madvise(start, length / HUGE * HUGE, advice) };
    }
}

/// Starts to bring the line at `_address` into the cache. It need not be valid.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch is a hint, and is harmless at any address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
