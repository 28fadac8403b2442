//! Registers and signal frames on x86_64.

use std::fs::File;

use anyhow::{Result, ensure};

use super::{Gadgets, Sysno};
use crate::machine::Register::{Number, Pc, Returned};
use crate::process::Status;
use crate::ptrace::stop::Stopped;
use crate::ptrace::{Registers, Tracee};

pub const ALIGNMENT: usize = 1;
pub const RED_ZONE: u64 = 128;
pub const SYSTEM_CALL_BYTES: u64 = 2;
pub const SYSTEM_CALL_AND_RETURN: &[u8] = &[0x0f, 0x05, 0xc3];
/// `mov $15, %rax; syscall`, or else `pop %rax; ret`.
pub const TO_SIGNAL_RETURN: [&[u8]; 2] = [&[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05], &[0x58, 0xc3]];

/// Sets what is particular to this processor, for a thread that is about to make a call.
pub fn prepare_call(registers: &mut Registers, number: u64, _gadgets: Gadgets) {
    const TRAP_FLAG: u64 = 1 << 8;
    (registers[Returned], registers[Number]) = (number, !0);
    registers.words[libc::EFLAGS as usize] &= !TRAP_FLAG;
}

pub fn sets_thread_pointer(number: u64, first: u64) -> bool {
    const ARCH_SET_FS: u64 = 0x1002;
    (number, first) == (libc::SYS_arch_prctl as u64, ARCH_SET_FS)
}

pub fn has_shadow_stack(tracee: Tracee) -> bool {
    Status::read(tracee.0).is_ok_and(|status| status.shadow_stack)
}

/// A system call leaves AMX's tiles alone, and the frame holds them.
pub fn has_matrix_state(_tracee: Tracee) -> bool {
    false
}

/// The floating-point and vector registers, as `xsave` writes them.
pub struct Saved(Vec<u8>);

const LEGACY_BYTES: usize = 512;

pub fn save(thread: &mut Stopped, _memory: &File) -> Result<Saved> {
    let fetch = |kind, most| thread.tracee.register_set(kind, most);
    let extended = fetch(object::elf::NT_X86_XSTATE, 32 << 10);
    Ok(Saved(extended.or_else(|_| fetch(object::elf::NT_FPREGSET, LEGACY_BYTES))?))
}

/// A system call changes none of them.
pub fn restore(_tracee: Tracee, _saved: &Saved) -> Result<()> {
    Ok(())
}

/// `struct _fpstate`, with only the parts that are in use: the kernel refuses those that a process has not asked for.
fn vector_state(Saved(saved): &Saved) -> Result<Vec<u8>> {
    const DESCRIPTION: usize = 464;
    const HEADER_END: usize = 576;
    const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
    let mut state = saved.clone();
    state[DESCRIPTION..LEGACY_BYTES].fill(0);
    let Some(header) = saved.get(LEGACY_BYTES..LEGACY_BYTES + 8) else { return Ok(state) };
    let parts = bytemuck::pod_read_unaligned::<u64>(header) | 3;
    let places =
        (2..64).filter(|part| parts >> part & 1 != 0).map(|part| std::arch::x86_64::__cpuid_count(0xd, part));
    let size = places.map(|place| place.ebx + place.eax).max().unwrap_or(HEADER_END as u32);
    ensure!(size as usize <= saved.len(), "its vector registers are not laid out as this processor says");
    state.truncate(size as usize);
    let description = [MAGIC[0], size + 4, parts as u32, (parts >> 32) as u32, size];
    state[DESCRIPTION..][..20].copy_from_slice(bytemuck::bytes_of(&description));
    // Some kernels look for the second word at `size`. Others look at the end of all the state that the thread may
    // have, which depends on what it has asked for. The parts that would lie here are not read.
    state.extend(MAGIC[1].to_ne_bytes().repeat((saved.len() - size as usize) / 4 + 1));
    Ok(state)
}

/// What a `ret` takes to `rt_sigreturn` and from there to these registers, and its address, below `top`.
pub fn signal_frame(
    registers: &Registers,
    saved: &Saved,
    mask: u64,
    gadgets: Gadgets,
    top: u64,
) -> Result<(u64, Vec<u8>)> {
    use libc::{
        CS, EFLAGS, R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RIP, RSI, RSP, SS,
    };
    const FRAME_BYTES: u64 = 512;
    /// With no valid flags, the thread's signal stack stays as it is.
    const SIGNAL_STACK: [u64; 3] = [0, 0x7777, 0];
    let mut registers = registers.clone();
    if registers.signed(Number) >= 0 && matches!(registers.signed(Returned), -516 | -514..=-512) {
        (registers[Returned], registers[Pc]) = (registers[Number], registers[Pc] - SYSTEM_CALL_BYTES);
    }
    let own = |index: i32| registers.words[index as usize];
    let vectors = vector_state(saved)?;
    let vectors_at = (top - vectors.len() as u64) & !63;
    let mut words = match gadgets.to_signal_return {
        (restorer, 0) => vec![restorer],
        (pop, _) => vec![pop, Sysno::rt_sigreturn as u64, gadgets.system_call],
    };
    words.extend([0, 0].into_iter().chain(SIGNAL_STACK));
    words.extend([R8, R9, R10, R11, R12, R13, R14, R15].map(own));
    words.extend([RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP, EFLAGS].map(own));
    words.extend([own(CS) | own(SS) << 48, 0, 0, 0, 0, vectors_at]);
    words.extend([0; 8].into_iter().chain([mask]));
    words.resize(FRAME_BYTES as usize / 8, 0);
    Ok((vectors_at - FRAME_BYTES, [bytemuck::cast_slice(&words), &vectors[..]].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_magic_word_is_wherever_a_kernel_may_look() {
        // Only the legacy registers are in use, of the state of a processor with AMX.
        let state = vector_state(&Saved(vec![0; 11008])).unwrap();
        for end in [576, 832, 2440, 2696, 2816, 11008] {
            assert_eq!(&state[end..end + 4], b"EXPF", "{end}");
        }
    }
}
