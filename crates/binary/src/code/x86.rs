//! x86_64 instructions. What the kernel emulates is in `branch_setup_xol_ops` and
//! `push_setup_xol_ops`, in arch/x86/kernel/uprobes.c.

use heaptrace_common::exit::{Condition, Value};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::{Flow, Instruction, Registers, Target};

pub(super) const REGISTERS: Registers = Registers { sp: 19, result: 10, first_argument: 14 };

pub const FP: u8 = 4;

/// The position of a 64-bit register in `struct pt_regs`.
fn position(register: Register) -> Option<u8> {
    use Register::*;
    let saved = [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI];
    let position = saved.iter().position(|known| *known == register).map(|position| position as u8);
    position.or((register == RSP).then_some(REGISTERS.sp))
}

/// For the moves and sums of an epilogue: the register that is set, and its new value.
fn assignment(instruction: &iced_x86::Instruction) -> Option<(u8, Value)> {
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    let sum = |to, from, offset| Some((position(to)?, Value { register: position(from)?, offset }));
    let constant = || instruction.try_immediate(1).ok().map(|constant| constant as i64);
    match (instruction.mnemonic(), instruction.code()) {
        (_, Code::Pop_r64) if first != Register::RSP => sum(Register::RSP, Register::RSP, 8),
        (_, Code::Push_r64) => sum(Register::RSP, Register::RSP, -8),
        (_, Code::Leaveq) => sum(Register::RSP, Register::RBP, 8),
        _ if instruction.op0_kind() != OpKind::Register => None,
        (Mnemonic::Xor, _) if first == second && (first.is_gpr32() || first.is_gpr64()) => {
            Some((position(first.full_register())?, Value::ZERO))
        }
        (Mnemonic::Mov, _) => sum(first, second, 0),
        (Mnemonic::Add, _) => sum(first, first, constant()?),
        (Mnemonic::Sub, _) => sum(first, first, -constant()?),
        (Mnemonic::Lea, _) if instruction.memory_index() == Register::None => {
            sum(first, instruction.memory_base(), instruction.memory_displacement64() as i64)
        }
        _ => None,
    }
}

const ARGUMENTS: [Register; 4] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];

pub(super) fn decode(bytes: &[u8], start: u64) -> impl Iterator<Item = Option<Instruction>> {
    use Mnemonic::{Add, Jmp, Lea, Leave, Mov, Pop, Xor};
    let mut factory = InstructionInfoFactory::new();
    let decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
    let describe = move |instruction: iced_x86::Instruction| {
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
        let indirect = match instruction.is_ip_rel_memory_operand() {
            true => Target::Slot(instruction.ip_rel_memory_address()),
            false => Target::Unknown,
        };
        let direct = instruction.near_branch_target();
        Some(Instruction {
            address: instruction.ip(),
            end: instruction.next_ip(),
            flow: match flow {
                // Two zero bytes decode, but are padding.
                _ if own == [0, 0] || instruction.mnemonic() == Mnemonic::Int3 => Flow::Trap,
                FlowControl::Exception => Flow::Trap,
                FlowControl::Call if instruction.is_call_near() => Flow::Call(Target::Address(direct)),
                FlowControl::Call => Flow::SystemCall,
                FlowControl::IndirectCall => Flow::Call(indirect),
                FlowControl::ConditionalBranch => Flow::Branch(direct),
                FlowControl::UnconditionalBranch => Flow::Jump(Target::Address(direct)),
                FlowControl::IndirectBranch => Flow::Jump(indirect),
                FlowControl::Return if instruction.code() == Code::Retnq => Flow::Return,
                FlowControl::Return => Flow::Jump(Target::Unknown),
                _ => Flow::Next,
            },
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
            // The kernel refuses some prefixes, and some opcodes that no epilogue needs.
            can_be_stepped: instruction.code() == Code::Retnq
                || (!instruction.has_lock_prefix()
                    && !instruction.has_segment_prefix()
                    && matches!(instruction.mnemonic(), Mov | Lea | Add | Xor | Pop | Leave | Jmp)),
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
            // A table of offsets, or one of addresses at a fixed place.
            reads_table: (instruction.mnemonic() == Mnemonic::Movsxd
                && instruction.memory_index_scale() == 4)
                || (instruction.memory_index_scale() == 8
                    && instruction.memory_base() == Register::None
                    && instruction.mnemonic() != Mnemonic::Lea),
            condition: match own {
                [opcode @ 0x70..=0x7f, _] | [0x0f, opcode @ 0x80..=0x8f, ..] => Some(Condition(opcode & 15)),
                _ => None,
            },
            is_padding: matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
            pushes_fp: (instruction.code() == Code::Push_r64)
                .then(|| instruction.op0_register() == Register::RBP),
            keeps: effects
                .used_registers()
                .iter()
                .filter(|used| writes(used.access()))
                .filter_map(|used| position(used.register().full_register()))
                .fold(!0, |kept, position| kept & !(1 << position)),
            assigns: assignment(&instruction),
        })
    };
    decoder.into_iter().map(describe)
}

/// The slot that the code jumps through, if it does nothing else.
pub(super) fn stub_slot(bytes: &[u8], start: u64) -> Option<u64> {
    let mut code = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE).into_iter();
    let jump = code.find(|instruction| instruction.code() != Code::Endbr64)?;
    (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand()).then(|| jump.ip_rel_memory_address())
}
