//! On x86_64 a jump takes five bytes, so its place has to be chosen.
//!
//! A uprobe sits on an instruction's first byte, runs the instruction as the file has it, and at its end
//! puts the file's byte back. So the best place is one instruction whose first byte can stay, as a prefix
//! of the jump or as its opcode. The next best is away from the entry, where other tools put their probes.

use std::collections::BTreeMap;
use std::ops::Range;

use heaptrace_common::probe::{Cookie, Role};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, RflagsBits,
};

use super::Text;

pub const JUMP_BYTES: usize = 5;
/// Registers go by their numbers in machine code.
pub const ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];
const PRESERVED: [u8; 6] = [3, RBP, 12, 13, 14, 15];
const RBP: u8 = 5;

#[derive(Clone, Debug)]
pub struct Prologue {
    /// The function's first instructions. The jump replaces those from `replaced` on.
    pub steps: Vec<Step>,
    pub replaced: usize,
    /// The frame after the last of them.
    pub frame: Frame,
    /// The first byte that is replaced, if it can stay as a prefix of the jump.
    pub prefix: Option<u8>,
    /// In this order, these give the registers their values from the function's entry.
    pub undo: Vec<(u8, Source)>,
    /// The registers that hold the arguments at the jump, if the gate can work there with nothing undone.
    pub shortcut: Option<[u8; 4]>,
}

impl Prologue {
    /// That of a function at `address` which only jumps to `target`.
    pub(super) fn of_jump(address: u64, target: u64) -> Self {
        let (frame, shortcut) = (Frame::default(), ARGUMENTS.first_chunk().copied());
        let steps = vec![Step { address, bytes: Vec::new(), kind: Kind::Jump(target), frame }];
        Self { steps, replaced: 0, frame, prefix: None, undo: Vec::new(), shortcut }
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub kind: Kind,
    /// Before it runs.
    pub frame: Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// The four bytes from `at` on are its distance to `target`.
    Relative {
        at: usize,
        target: u64,
    },
    Branch {
        condition: u8,
        target: u64,
    },
    Jump(u64),
    Call(u64),
}

/// Both count bytes down from the return address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub depth: u32,
    pub saved_fp: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Register(u8),
    /// So many bytes above the stack pointer.
    Stack(u32),
}

/// Where the values are that the registers had at the function's entry.
#[derive(Clone)]
struct State {
    registers: [Option<u8>; 16],
    /// By depth.
    slots: BTreeMap<u32, Option<u8>>,
    depth: u32,
    /// A bit for each of those values that has been computed with.
    used: u16,
    has_set_flags: bool,
    /// The gate's own registers, `r10` and `r11`.
    has_used_scratch: bool,
}

impl State {
    fn frame(&self) -> Frame {
        let saved_fp = self.slots.iter().find(|(_, held)| **held == Some(RBP)).map(|(depth, _)| *depth);
        Frame { depth: self.depth, saved_fp }
    }

    fn register_with(&self, value: u8) -> Option<u8> {
        std::iter::once(value).chain(0..16).find(|register| self.registers[*register as usize] == Some(value))
    }

    /// `None` if the instruction changes the stack pointer or memory in a way that is not followed.
    fn after(&self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Option<Self> {
        let mut next = self.clone();
        let number = |register: Register| register.is_gpr().then(|| register.full_register().number());
        let held = |register| number(register).and_then(|number| self.registers[number]);
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let effects = factory.info(instruction);
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        next.has_set_flags |= instruction.rflags_modified() != 0;
        next.has_used_scratch |=
            effects.used_registers().iter().any(|it| matches!(number(it.register()), Some(10 | 11)));
        match instruction.code() {
            Code::Call_rel32_64 | Code::Retnq => {}
            Code::Push_r64 => {
                next.depth += 8;
                next.slots.insert(next.depth, held(first));
            }
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if first == Register::RSP => {
                next.depth += u32::from(u16::try_from(instruction.immediate(1)).ok()?);
            }
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64
                if first.is_gpr() && second.is_gpr() && first != Register::RSP =>
            {
                next.registers[first.number()] = held(second);
            }
            Code::Mov_rm64_r64 if instruction.memory_base() == Register::RSP => {
                let offset = u32::try_from(instruction.memory_displacement64()).ok()?;
                let depth = self.depth.checked_sub(offset).filter(|depth| *depth > 0 && depth % 8 == 0)?;
                next.slots.insert(
                    Some(depth).filter(|_| instruction.memory_index() == Register::None)?,
                    held(second),
                );
            }
            _ if effects.used_memory().iter().any(|used| writes(used.access())) => return None,
            _ => {
                for used in effects.used_registers().iter().filter(|used| used.register().is_gpr()) {
                    if used.access() != OpAccess::Write || used.register().size() < 4 {
                        next.used |= held(used.register()).map_or(0, |value| 1 << value);
                    }
                    if writes(used.access()) {
                        next.registers[number(used.register()).filter(|number| *number != 4)?] = None;
                    }
                }
            }
        }
        Some(next)
    }

    /// `None` if a value that the function needs is gone.
    fn undo(&self, arguments: &[u8]) -> Option<Vec<(u8, Source)>> {
        let (mut copies, mut loads) = (Vec::new(), Vec::new());
        for value in
            ARGUMENTS.into_iter().chain(PRESERVED).filter(|it| self.registers[*it as usize] != Some(*it))
        {
            let is_needed =
                PRESERVED.contains(&value) || arguments.contains(&value) || self.used >> value & 1 != 0;
            match (self.slots.iter().find(|(_, held)| **held == Some(value)), self.register_with(value)) {
                (Some((depth, _)), _) => loads.push((value, Source::Stack(self.depth - depth))),
                (None, Some(register)) => copies.push((value, register)),
                (None, None) if is_needed => return None,
                (None, None) => {}
            }
        }
        let mut moves = Vec::new();
        while !copies.is_empty() {
            let free = copies.iter().position(|(to, _)| copies.iter().all(|(_, from)| from != to))?;
            let (to, from) = copies.remove(free);
            moves.push((to, Source::Register(from)));
        }
        Some([moves, loads].concat())
    }
}

/// The code reads no flag that was set before it.
fn ignores_flags(code: &[Instruction]) -> bool {
    let mut inherited = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::CF | RflagsBits::PF;
    for instruction in code {
        if instruction.rflags_read() & inherited != 0 {
            return false;
        }
        // A shift by zero changes none.
        if instruction.op1_register() != Register::CL {
            inherited &= !instruction.rflags_modified();
        }
        match instruction.flow_control() {
            FlowControl::Call | FlowControl::Return => return true,
            FlowControl::Next if inherited != 0 => {}
            _ => break,
        }
    }
    inherited == 0
}

/// The first instructions, as far as they can run elsewhere, each with the state after it.
fn follow(bytes: &[u8], start: u64, entry: &State) -> Vec<(Step, State)> {
    let (mut decoder, mut factory) =
        (Decoder::with_ip(64, bytes, start, DecoderOptions::NONE), InstructionInfoFactory::new());
    let mut steps: Vec<(Step, State)> = Vec::new();
    loop {
        let (instruction, before) = (decoder.decode(), steps.last().map_or(entry, |(_, state)| state));
        let (flow, target) = (instruction.flow_control(), instruction.near_branch_target());
        let kind = match flow {
            FlowControl::Next | FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                let at = decoder.get_constant_offsets(&instruction).displacement_offset();
                Kind::Relative { at, target: instruction.ip_rel_memory_address() }
            }
            FlowControl::Next | FlowControl::Return => Kind::Plain,
            _ if instruction.is_jcc_short_or_near() => {
                Kind::Branch { condition: instruction.condition_code() as u8 - 1, target }
            }
            FlowControl::UnconditionalBranch => Kind::Jump(target),
            _ if instruction.code() == Code::Call_rel32_64 => Kind::Call(target),
            _ => return steps,
        };
        let Some(after) = before.after(&instruction, &mut factory) else { return steps };
        let bytes = bytes[(instruction.ip() - start) as usize..][..instruction.len()].to_vec();
        steps.push((Step { address: instruction.ip(), bytes, kind, frame: before.frame() }, after));
        if !matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
            return steps;
        }
    }
}

/// `probed` holds the places of heaptrace's own uprobes. Also gives the end of what is replaced.
pub(super) fn choose(
    text: &impl Text,
    function: Range<u64>,
    cookie: Cookie,
    probed: &[u64],
) -> Option<(super::Prologue, u64)> {
    let bytes = super::first_bytes(text, &function)?;
    let code: Vec<_> =
        Decoder::with_ip(64, &bytes, function.start, DecoderOptions::NONE).into_iter().collect();
    let entry = State {
        registers: std::array::from_fn(|number| (number != 4).then_some(number as u8)),
        slots: BTreeMap::new(),
        depth: 0,
        used: 0,
        has_set_flags: false,
        has_used_scratch: false,
    };
    let (steps, states): (Vec<_>, Vec<_>) = follow(&bytes, function.start, &entry).into_iter().unzip();
    let before = |index: usize| index.checked_sub(1).map_or(&entry, |last| &states[last]);
    let arguments = [cookie.size(), cookie.count(), cookie.block(), cookie.out()];
    let arguments: Vec<u8> = arguments.iter().filter_map(|it| Some(ARGUMENTS[it.index()?])).collect();
    // `free(NULL)` may leave before the jump. No other call may.
    let leaves_with_null = |index: usize| {
        let Some(test) = index.checked_sub(1).map(|last| &code[last]) else { return false };
        (cookie.is(Role::Free)
            && code[index].mnemonic() == Mnemonic::Je
            && test.code() == Code::Test_rm64_r64)
            && test.op0_register() == test.op1_register()
            && before(index).registers[test.op0_register().number()] == arguments.first().copied()
    };
    let is_passed =
        |index: &usize| code[*index].flow_control() == FlowControl::Next || leaves_with_null(*index);
    let passed = (0..steps.len()).take_while(is_passed).count();

    let candidate = |first: usize| {
        let (state, start) = (before(first), steps.get(first)?.address);
        let last = (first..steps.len()).find(|last| code[*last].next_ip() >= start + JUMP_BYTES as u64)?;
        let (end, opening) = (code[last].next_ip(), steps[first].bytes[0]);
        // REX and segment prefixes mean nothing before a jump.
        let can_stay = first == last && end - start > JUMP_BYTES as u64;
        let prefix = Some(opening).filter(|byte| can_stay && matches!(byte, 0x40..=0x4f | 0x64));
        // A write that spans two pages could be cut in half by a signal that kills heaptrace.
        if state.has_used_scratch
            || (start % 4096) as usize + JUMP_BYTES + usize::from(prefix.is_some()) > 4096
        {
            return None;
        }
        let holders = [0, 1, 2, 3].map(|index| state.register_with(ARGUMENTS[index]));
        let is_at_hand =
            (0..4).all(|index| holders[index].is_some() || !arguments.contains(&ARGUMENTS[index]));
        let shortcut = (is_at_hand && (!state.has_set_flags || ignores_flags(&code[first..])))
            .then(|| holders.map(Option::unwrap_or_default));
        let bears_probes = prefix.is_some() || opening == 0xe9;
        let drawbacks = (
            !bears_probes && first == 0,
            !bears_probes && probed.iter().any(|probe| (start..end).contains(probe)),
            first != last,
            matches!(steps[last].kind, Kind::Call(_)),
            shortcut.is_none(),
            first,
        );
        let (steps, frame, undo) = (steps[..=last].to_vec(), states[last].frame(), state.undo(&arguments)?);
        Some((
            drawbacks,
            Prologue { steps, replaced: first, frame, prefix, undo, shortcut },
            code[last].ip(),
            end,
        ))
    };
    let mut candidates: Vec<_> = (0..=passed).filter_map(candidate).collect();
    candidates.sort_by_key(|(drawbacks, ..)| *drawbacks);
    let is_proved = |last| super::placement::runs_straight_to(text, function.clone(), last);
    let (_, prologue, _, end) = candidates.into_iter().find(|(_, _, last, _)| is_proved(*last))?;
    Some((super::Prologue::X86(prologue), end))
}
