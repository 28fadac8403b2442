//! Registers and signal frames on aarch64.
//!
//! Here the kernel prepares to restart a system call before a thread stops, and keeps the rest of what it
//! knows to itself. So where heaptrace has meddled with a call, it does the rest by hand.

use std::fs::File;

use anyhow::{Context, Result, ensure};

use super::Gadgets;
use crate::files::ReadAt;
use crate::machine::Register::{Number, Pc};
use crate::ptrace::stop::Stopped;
use crate::ptrace::{Busy, Registers, Tracee};

pub const ALIGNMENT: usize = 4;
pub const RED_ZONE: u64 = 0;
pub const SYSTEM_CALL_BYTES: u64 = 4;
pub const SYSTEM_CALL_AND_RETURN: &[u8] = &[0x01, 0, 0, 0xd4, 0xc0, 0x03, 0x5f, 0xd6];
/// `mov x8, #139; svc #0`, which the vDSO has.
pub const TO_SIGNAL_RETURN: [&[u8]; 1] = [&[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4]];

const NT_ARM_SVE: u32 = 0x405;
const NT_ARM_SSVE: u32 = 0x40b;
const NT_ARM_ZA: u32 = 0x40c;
const NT_ARM_GCS: u32 = 0x410;

/// Sets what is particular to this processor, for a thread that is about to make a call.
pub fn prepare_call(registers: &mut Registers, number: u64, gadgets: Gadgets) {
    const LINK: usize = 30;
    const STATE: usize = 33;
    /// They would demand a landing pad at the next instruction.
    const BRANCH_TYPE: u64 = 3 << 10;
    registers[Number] = number;
    registers.words[LINK] = gadgets.to_signal_return.0;
    registers.words[STATE] &= !BRANCH_TYPE;
}

pub fn sets_thread_pointer(_number: u64, _first: u64) -> bool {
    false
}

pub fn has_shadow_stack(tracee: Tracee) -> bool {
    let set = tracee.register_set(NT_ARM_GCS, 24).unwrap_or_default();
    set.first_chunk().is_some_and(|features| u64::from_ne_bytes(*features) != 0)
}

/// It is in SME's streaming mode, which any system call ends, or has the ZA array on, which the frame does not hold.
pub fn has_matrix_state(tracee: Tracee) -> bool {
    const HEADER_BYTES: usize = 16;
    let header = |kind| tracee.register_set(kind, HEADER_BYTES).ok().filter(|it| it.len() == HEADER_BYTES);
    header(NT_ARM_SSVE).is_some_and(|header| header[12] & 1 != 0)
        || header(NT_ARM_ZA)
            .is_some_and(|header| bytemuck::pod_read_unaligned::<u32>(&header[..4]) as usize > HEADER_BYTES)
}

pub struct Saved {
    /// Of the call that the thread is in. `rt_sigreturn` makes the kernel forget how to go on with a sleep.
    number: u64,
    /// `struct user_fpsimd_state`.
    fpsimd: Vec<u8>,
    /// The scalable registers under their header, if they are in use. Any system call discards them.
    scalable: Option<Vec<u8>>,
}

pub fn save(thread: &mut Stopped, memory: &File) -> Result<Saved> {
    let (tracee, mut number) = (thread.tracee, thread.registers[Number]);
    let is_at_call = |thread: &Stopped| {
        memory.bytes_at(thread.registers[Pc], 4).is_ok_and(|code| code == SYSTEM_CALL_AND_RETURN[..4])
    };
    // Only by entering the call again does a sleep show that it goes on as `restart_syscall`.
    if is_at_call(thread) && !thread.is_rewound {
        let waiting = thread.enter_call()?;
        *thread = Stopped::settle(tracee, waiting, None)?.context(Busy("it is exiting"))?;
        thread.is_rewound = is_at_call(thread);
        number = if thread.is_rewound { number } else { thread.registers[Number] };
    }
    let is_in_use = |set: &Vec<u8>| set.get(12).is_some_and(|flags| flags & 1 != 0);
    let scalable = tracee.register_set(NT_ARM_SVE, 16 << 10).ok().filter(is_in_use);
    let scalable = scalable.filter(|_| !thread.is_rewound).map(|mut set| {
        set.truncate(bytemuck::pod_read_unaligned::<u32>(&set[..4]) as usize);
        set
    });
    Ok(Saved { number, fpsimd: tracee.register_set(object::elf::NT_FPREGSET, 528)?, scalable })
}

pub fn restore(tracee: Tracee, saved: &Saved) -> Result<()> {
    Ok(saved.scalable.iter().try_for_each(|set| tracee.set_register_set(NT_ARM_SVE, set))?)
}

/// What `rt_sigreturn` takes to these registers, and its address, below `top`.
pub fn signal_frame(
    registers: &Registers,
    saved: &Saved,
    mask: u64,
    _gadgets: Gadgets,
    top: u64,
) -> Result<(u64, Vec<u8>)> {
    const RECORDS_BYTES: usize = 4096;
    const FPSIMD_MAGIC: u32 = 0x4650_8001;
    const SVE_MAGIC: u32 = 0x5356_4501;
    /// With no valid flags, the thread's signal stack stays as it is.
    const SIGNAL_STACK: [u64; 3] = [0, 0x7777, 0];
    let mut registers = registers.clone();
    registers[Number] = saved.number;
    // `siginfo_t`, then `ucontext_t` up to the fault's address.
    let mut words = vec![0u64; 16 + 2];
    words.extend(SIGNAL_STACK.into_iter().chain([mask]).chain([0; 17]));
    let mut frame =
        [bytemuck::cast_slice(&words), bytemuck::cast_slice(&registers.words), &[0u8; 8]].concat();
    let end = frame.len() + RECORDS_BYTES;
    let mut record = |magic: u32, parts: [&[u8]; 2]| {
        let size = (8 + parts[0].len() + parts[1].len()).next_multiple_of(16);
        let next = frame.len() + size;
        frame.extend([bytemuck::bytes_of(&[magic, size as u32]), parts[0], parts[1]].concat());
        frame.resize(next, 0);
    };
    record(FPSIMD_MAGIC, [&saved.fpsimd[512..520], &saved.fpsimd[..512]]);
    if let Some(set) = &saved.scalable {
        let length = usize::from(u16::from_ne_bytes([set[8], set[9]]));
        record(SVE_MAGIC, [&[set[8], set[9], 0, 0, 0, 0, 0, 0], &set[16..][..32 * length + 17 * length / 8]]);
    }
    ensure!(frame.len() + 16 <= end, Busy("its threads are in the middle of work on long vectors"));
    frame.resize(end, 0);
    Ok((top - end as u64, frame))
}
