//! The functions on bytes that compiled code calls. libc's may be a sanitizer's, which would take this library's
//! memory for the program's. They are hidden, and volatile so that they are not compiled into calls of themselves.

use core::arch::global_asm;

global_asm!(
    ".irp name, memcpy, memmove, memset, memcmp, bcmp, strlen; .globl \\name; .hidden \\name; .endr",
    ".set memcpy, {copy}; .set memmove, {copy}; .set memset, {fill}",
    ".set memcmp, {compare}; .set bcmp, {compare}; .set strlen, {length}",
    copy = sym copy,
    fill = sym fill,
    compare = sym compare,
    length = sym length,
);

unsafe extern "C" fn copy(to: *mut u8, from: *const u8, bytes: usize) -> *mut u8 {
    for step in 0..bytes {
        let at = if to.cast_const() < from { step } else { bytes - 1 - step };
        // SAFETY: the caller has both ranges.
        unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) };
    }
    to
}

unsafe extern "C" fn fill(to: *mut u8, byte: i32, bytes: usize) -> *mut u8 {
    // SAFETY: the caller has the range.
    (0..bytes).for_each(|at| unsafe { to.add(at).write_volatile(byte as u8) });
    to
}

unsafe extern "C" fn compare(left: *const u8, right: *const u8, bytes: usize) -> i32 {
    // SAFETY: the caller has both ranges.
    let difference =
        |at| unsafe { i32::from(left.add(at).read_volatile()) - i32::from(right.add(at).read_volatile()) };
    (0..bytes).map(difference).find(|difference| *difference != 0).unwrap_or(0)
}

unsafe extern "C" fn length(text: *const u8) -> usize {
    // SAFETY: the caller's string ends in a zero.
    (0..).take_while(|at| unsafe { text.add(*at).read_volatile() } != 0).count()
}
