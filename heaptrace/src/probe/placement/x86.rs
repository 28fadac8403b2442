//! x86_64 instructions. What the kernel emulates is in `branch_setup_xol_ops` and
//! `push_setup_xol_ops`, in arch/x86/kernel/uprobes.c.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, Register,
};

use super::Instruction;

const ARGUMENTS: [Register; 4] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];

/// `None` unless all of `bytes` are whole instructions.
pub(super) fn decode(bytes: &[u8], start: u64) -> Option<Vec<Instruction>> {
    let mut factory = InstructionInfoFactory::new();
    let decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
    let describe = |instruction: iced_x86::Instruction| {
        if instruction.is_invalid() {
            return None;
        }
        let own = &bytes[(instruction.ip() - start) as usize..][..instruction.len()];
        let effects = factory.info(&instruction);
        let writes = |access| {
            !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
        };
        let changes = |register: Register| {
            effects
                .used_registers()
                .iter()
                .any(|used| writes(used.access()) && used.register().full_register() == register)
        };
        let argument = |register| ARGUMENTS.iter().position(|known| *known == register);
        let flow = instruction.flow_control();
        let writes_off_stack =
            effects.used_memory().iter().any(|used| writes(used.access()) && used.base() != Register::RSP);
        let direct = matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch);
        Some(Instruction {
            address: instruction.ip(),
            // Pushes and jumps with no prefix. A `nop` is emulated too, but from Linux 6.18 a probe
            // on a long one is rewritten into a call, which maps a page into the target.
            emulated: matches!(
                own,
                [0x50..=0x57]
                    | [0x41, 0x50..=0x57]
                    | [0x70..=0x7f | 0xeb, _]
                    | [0xe9, ..]
                    | [0x0f, 0x80..=0x8f, ..]
            ),
            plain: flow == FlowControl::Next && !writes_off_stack,
            changes_arguments: (0..4)
                .filter(|index| changes(ARGUMENTS[*index]))
                .map(|index| 1 << index)
                .sum(),
            copies: (instruction.mnemonic() == Mnemonic::Mov)
                .then(|| argument(instruction.op1_register()).zip(argument(instruction.op0_register())))
                .flatten(),
            changes_frame: changes(Register::RSP)
                || effects.used_memory().iter().any(|used| writes(used.access())),
            jumps_to: direct.then(|| instruction.near_branch_target()),
            jumps_through_slot: flow == FlowControl::IndirectBranch && instruction.is_ip_rel_memory_operand(),
            // A table of offsets, or one of addresses at a fixed place.
            reads_table: (instruction.mnemonic() == Mnemonic::Movsxd
                && instruction.memory_index_scale() == 4)
                || (instruction.memory_index_scale() == 8
                    && instruction.memory_base() == Register::None
                    && instruction.mnemonic() != Mnemonic::Lea),
            jumps_anywhere: flow == FlowControl::IndirectBranch && !instruction.is_ip_rel_memory_operand(),
            returns: instruction.code() == Code::Retnq,
        })
    };
    decoder.into_iter().map(describe).collect()
}

/// The slot that the code jumps through, if it does nothing else.
pub(super) fn stub_slot(bytes: &[u8], start: u64) -> Option<u64> {
    let mut code = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE).into_iter();
    let jump = code.find(|instruction| instruction.code() != Code::Endbr64)?;
    (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand()).then(|| jump.ip_rel_memory_address())
}
