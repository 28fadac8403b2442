//! Where an instruction goes next.

use iced_x86::{Decoder, DecoderOptions, FlowControl};

use crate::probe::placement::arm64_stub_slot;

/// Enough for the longest instruction of x86_64, and for a linker's stub on aarch64.
pub const BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Address(u64),
    /// The address that is stored at this one.
    Slot(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Next,
    /// To the target, or to the next.
    Branch(u64),
    Jump(Target),
    Call(Target),
    Return,
    Trap,
}

/// The step, and the instruction's length.
pub fn x86(bytes: &[u8], address: u64) -> (Step, u64) {
    let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
    let direct = instruction.near_branch_target();
    let indirect = match instruction.is_ip_rel_memory_operand() {
        true => Target::Slot(instruction.ip_rel_memory_address()),
        false => Target::Unknown,
    };
    let step = match instruction.flow_control() {
        _ if instruction.is_invalid() => Step::Jump(Target::Unknown),
        FlowControl::Call if instruction.is_call_near() => Step::Call(Target::Address(direct)),
        FlowControl::IndirectCall => Step::Call(indirect),
        FlowControl::ConditionalBranch => Step::Branch(direct),
        FlowControl::UnconditionalBranch => Step::Jump(Target::Address(direct)),
        FlowControl::IndirectBranch => Step::Jump(indirect),
        FlowControl::Return => Step::Return,
        FlowControl::Interrupt | FlowControl::Exception => Step::Trap,
        _ => Step::Next,
    };
    (step, instruction.len() as u64)
}

pub fn arm64(bytes: &[u8], address: u64) -> (Step, u64) {
    let word = bytes.first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
    let is = |mask: u32, value: u32| word & mask == value;
    // A signed field of `bits` at `shift`, counted in instructions.
    let target = |shift: u32, bits: u32| {
        address.wrapping_add_signed(i64::from((word << (32 - shift - bits)) as i32 >> (32 - bits)) * 4)
    };
    let step = match arm64_stub_slot(bytes, address) {
        Some(slot) => Step::Jump(Target::Slot(slot)),
        _ if is(0xfc00_0000, 0x1400_0000) => Step::Jump(Target::Address(target(0, 26))), // b
        _ if is(0xfc00_0000, 0x9400_0000) => Step::Call(Target::Address(target(0, 26))), // bl
        _ if is(0xff00_0000, 0x5400_0000) => Step::Branch(target(5, 19)),                // b.cond
        _ if is(0x7e00_0000, 0x3400_0000) => Step::Branch(target(5, 19)),                // cbz, cbnz
        _ if is(0x7e00_0000, 0x3600_0000) => Step::Branch(target(5, 14)),                // tbz, tbnz
        // br, blr and ret, and their forms that authenticate
        _ if is(0xfeff_0000, 0xd61f_0000) => Step::Jump(Target::Unknown),
        _ if is(0xfeff_0000, 0xd63f_0000) => Step::Call(Target::Unknown),
        _ if is(0xffff_0000, 0xd65f_0000) => Step::Return,
        _ if is(0xffe0_001f, 0xd420_0000) || is(0xffff_0000, 0) => Step::Trap, // brk, udf
        _ => Step::Next,
    };
    (step, 4)
}
