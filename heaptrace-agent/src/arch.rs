//! The few instructions that each processor needs.

use core::arch::asm;

use heaptrace_common::rule::{ADDRESS_BITS, Registers};

pub const THUNKS: usize = 256;
const THUNK_BYTES: usize = if cfg!(target_arch = "x86_64") { 16 } else { 8 };

pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// What a thunk saves. The caller's stack begins where it ends.
#[repr(C)]
pub struct Frame {
    pub arguments: [usize; 6],
    fp: usize,
    pub return_address: usize,
}

impl Frame {
    #[cfg(not(target_arch = "arm"))]
    pub const NONE: Self = Self { arguments: [0; _], fp: 0, return_address: 0 };

    #[inline(always)]
    pub fn caller(&self) -> Registers {
        let sp = (&raw const *self).addr() + size_of::<Self>();
        Registers { pc: self.return_address as u64 & ADDRESS_BITS, sp: sp as u64, fp: self.fp as u64, lr: 0 }
    }
}

unsafe extern "C" {
    fn heaptrace_thunks();
}

/// The address of a function that passes its [`Frame`] and `index` to the handler that [`define_thunks`] was given.
#[inline(always)]
pub fn thunk(index: usize) -> usize {
    (heaptrace_thunks as *const ()).addr() + index * THUNK_BYTES
}

macro_rules! define_thunks {
    ($handler:ident) => {
        #[cfg(target_arch = "x86_64")]
        core::arch::global_asm!(
            ".text; .balign 16; .globl heaptrace_thunks; .hidden heaptrace_thunks",
            "heaptrace_thunks: .cfi_startproc",
            ".set index, 0; .rept {thunks}; .balign 16; mov $index, %r11d; jmp 2f; .set index, index + 1; .endr",
            "2: .irp register, rbp, r9, r8, rcx, rdx, rsi, rdi; push %\\register; .cfi_adjust_cfa_offset 8; .endr",
            ".cfi_offset rbp, -16; lea 48(%rsp), %rbp; mov %rsp, %rdi; mov %r11d, %esi; call {handle}",
            "leave; .cfi_def_cfa_offset 8; .cfi_restore rbp; ret; .cfi_endproc",
            thunks = const $crate::arch::THUNKS,
            handle = sym $handler,
            options(att_syntax),
        );

        #[cfg(target_arch = "aarch64")]
        core::arch::global_asm!(
            ".text; .balign 8; .globl heaptrace_thunks; .hidden heaptrace_thunks",
            "heaptrace_thunks: .cfi_startproc",
            ".set index, 0; .rept {thunks}; mov w17, #index; b 2f; .set index, index + 1; .endr",
            "2: stp x0, x1, [sp, #-64]!; .cfi_def_cfa_offset 64",
            "stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]; stp x29, x30, [sp, #48]; .cfi_offset x30, -8",
            ".cfi_offset x29, -16; add x29, sp, #48; mov x0, sp; mov w1, w17; bl {handle}",
            "ldp x29, x30, [sp, #48]; add sp, sp, #64; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
            "ret; .cfi_endproc",
            thunks = const $crate::arch::THUNKS,
            handle = sym $handler,
        );

        // Thumb code keeps its frame pointer in r7. The last lines are the function that finds a thread's variables, which
        // also stands for personality routines that are named and never called.
        #[cfg(target_arch = "arm")]
        core::arch::global_asm!(
            ".text; .arm; .balign 8; .globl heaptrace_thunks; .hidden heaptrace_thunks",
            ".type heaptrace_thunks, %function; heaptrace_thunks: .fnstart",
            ".set index, 0; .rept {thunks}; mov r12, #index; b 2f; .set index, index + 1; .endr",
            "2: .save {{r7, lr}}; push {{r7, lr}}; .pad #24; sub sp, sp, #24; stm sp, {{r0-r3}}",
            "ldrd r0, r1, [sp, #32]; strd r0, r1, [sp, #16]; mov r0, sp; mov r1, r12; bl {handle}",
            "add sp, sp, #24; pop {{r7, pc}}; .fnend",
            ".irp name, __aeabi_unwind_cpp_pr0, __aeabi_unwind_cpp_pr1, rust_eh_personality, __aeabi_read_tp",
            ".globl \\name; .hidden \\name; .type \\name, %function; \\name:",
            ".endr",
            "mrc p15, 0, r0, c13, c0, 3; bx lr",
            thunks = const $crate::arch::THUNKS,
            handle = sym $handler,
        );
    };
}
pub(crate) use define_thunks;

pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: every thread of a C library has one, and this only reads it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem));
        #[cfg(target_arch = "arm")]
        asm!("mrc p15, 0, {}, c13, c0, 3", out(reg) pointer, options(nostack, nomem));
    }
    pointer
}

/// Asks for a cache line that is about to be written.
#[inline(always)]
pub fn prefetch<T>(place: &T) {
    // SAFETY: a hint reads and writes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "arm")]
        asm!("pld [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
    }
}

pub fn trap() -> ! {
    // SAFETY: the instruction only raises a signal.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ud2", options(noreturn));
        #[cfg(not(target_arch = "x86_64"))]
        asm!("udf #0", options(noreturn));
    }
}
