//! aarch64 instructions. What the kernel emulates is in `arm_probe_decode_insn`, in
//! arch/arm64/kernel/probes/decode-insn.c. An instruction that is not known here is never passed over.

use super::{Flow, Instruction, Registers, Target};

pub(super) const REGISTERS: Registers = Registers { sp: 31, result: 0, first_argument: 0 };

pub(super) fn decode(bytes: &[u8], start: u64) -> impl Iterator<Item = Option<Instruction>> {
    let addresses = (start..).step_by(4);
    bytes.chunks(4).zip(addresses).map(|(word, at)| {
        Some(describe(u32::from_le_bytes(word.try_into().ok()?), at)).filter(|_| at.is_multiple_of(4))
    })
}

fn describe(word: u32, address: u64) -> Instruction {
    let is = |mask: u32, value: u32| word & mask == value;
    // A signed field of `bits` at `shift`, counted in instructions.
    let target = |shift: u32, bits: u32| {
        address.wrapping_add_signed(i64::from((word << (32 - shift - bits)) as i32 >> (32 - bits)) * 4)
    };
    let other = Instruction { address, end: address + 4, ..Instruction::default() };
    let (stepped, plain) = (|flow| Instruction { flow, ..other }, Instruction { plain: true, ..other });
    let emulated = |flow| Instruction { flow, emulated: true, ..other };
    let (destination, base) = (word & 31, word >> 5 & 31);
    // Register 31 is the stack pointer in some instructions, and nothing in the others.
    let writes = |to_sp: bool| Instruction {
        changes_arguments: if destination < 4 { 1 << destination } else { 0 },
        changes_frame: destination == 30 || (destination == 31 && to_sp),
        ..plain
    };
    match word {
        _ if is(0xfc00_0000, 0x1400_0000) => emulated(Flow::Jump(Target::Address(target(0, 26)))), // b
        _ if is(0xfc00_0000, 0x9400_0000) => stepped(Flow::Call(Target::Address(target(0, 26)))),  // bl
        _ if is(0xff00_0010, 0x5400_0000) => emulated(Flow::Branch(target(5, 19))),                // b.cond
        _ if is(0xff00_0010, 0x5400_0010) => stepped(Flow::Branch(target(5, 19))),                 // bc.cond
        _ if is(0x7e00_0000, 0x3400_0000) => emulated(Flow::Branch(target(5, 19))), // cbz, cbnz
        _ if is(0x7e00_0000, 0x3600_0000) => emulated(Flow::Branch(target(5, 14))), // tbz, tbnz
        _ if is(0x1f00_0000, 0x1000_0000) => emulated(Flow::Next),                  // adr, adrp
        0xd65f_03c0 => emulated(Flow::Return),                                      // ret
        // br, blr and ret, and their forms that authenticate. A call through a pointer leaves by x16 or x17;
        // a table uses any register.
        _ if is(0xfeff_0000, 0xd61f_0000) => {
            Instruction { reads_table: !matches!(base, 16 | 17), ..stepped(Flow::Jump(Target::Unknown)) }
        }
        _ if is(0xfeff_0000, 0xd63f_0000) => stepped(Flow::Call(Target::Unknown)),
        _ if is(0xffff_0000, 0xd65f_0000) => stepped(Flow::Return),
        _ if is(0xffe0_001f, 0xd420_0000) || is(0xffff_0000, 0) => stepped(Flow::Trap), // brk, udf
        0xd503_201f | 0xd503_241f | 0xd503_245f | 0xd503_249f | 0xd503_24df => plain,   // nop, bti
        0xd503_233f | 0xd503_237f => Instruction { changes_frame: true, ..plain },      // paciasp, pacibsp
        // stp and str to the stack
        _ if base == 31
            && (is(0xfa40_0000, 0xa800_0000)
                || is(0xffc0_0000, 0xf900_0000)
                || is(0xffe0_0c00, 0xf800_0c00)) =>
        {
            Instruction { changes_frame: true, ..plain }
        }
        _ if is(0x1f80_0000, 0x1100_0000) => writes(is(1 << 29, 0)), // add, sub and cmp with a constant
        _ if is(0x1f00_0000, 0x0a00_0000) || is(0x1f20_0000, 0x0b00_0000) => writes(false), // mov, tst, add, cmp
        _ if is(0x1f80_0000, 0x1280_0000) => writes(false), // mov of a constant
        _ if is(0xffff_ffe0, 0xd53b_d040) => writes(false), // mrs from tpidr_el0
        _ => other,
    }
}

/// The slot that a linker's stub jumps through: it starts `adrp x16, PAGE; ldr x17, [x16, OFFSET]`.
pub fn stub_slot(bytes: &[u8], start: u64) -> Option<u64> {
    const BTI_C: u32 = 0xd503_245f;
    let words = bytes.as_chunks::<4>().0.iter().map(|word| u32::from_le_bytes(*word));
    let mut code = words.zip((start..).step_by(4)).skip_while(|(word, _)| *word == BTI_C);
    let ((adrp, address), (load, _)) = (code.next()?, code.next()?);
    (adrp & 0x9f00_001f == 0x9000_0010 && load & 0xffc0_03ff == 0xf940_0211)
        .then(|| adrp_page(adrp, address) | u64::from(load >> 10 & 0xfff) << 3)
}

/// What the `adrp` at `address` puts in its register.
pub fn adrp_page(adrp: u32, address: u64) -> u64 {
    let pages = i64::from((adrp << 8) as i32 >> 13) << 2 | i64::from(adrp >> 29 & 3);
    (address & !0xfff).wrapping_add_signed(pages << 12)
}
