//! On aarch64 a branch takes the place of one instruction: the first that is no landing pad.
//!
//! Another tool's breakpoint there replaces the branch whole, which bypasses the gate and harms nothing.

use std::ops::Range;

use super::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prologue {
    /// The instruction that has signed the return address, and the one that undoes that.
    pub signing: Option<(u32, u32)>,
    pub replaced: Replaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replaced {
    /// It works anywhere, and lowers the stack pointer by `pushes` bytes.
    Plain { word: u32, pushes: u32 },
    /// `adr` or `adrp`, whose result is `address`.
    Address { register: u8, address: u64 },
    /// `word` is a conditional branch with its distance cleared.
    Branch { word: Option<u32>, target: u64 },
}

pub(super) fn choose(text: &impl Text, function: Range<u64>) -> Option<(super::Prologue, u64)> {
    let bytes = super::first_bytes(text, &function)?;
    let mut words =
        bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).zip((function.start..).step_by(4));
    let mut signing = None;
    let (word, address) = loop {
        match words.next()? {
            (0xd503_241f | 0xd503_245f | 0xd503_249f | 0xd503_24df, _) => {} // bti
            (paciasp @ 0xd503_233f, _) => signing = Some((paciasp, 0xd503_23bf)),
            (pacibsp @ 0xd503_237f, _) => signing = Some((pacibsp, 0xd503_23ff)),
            found => break found,
        }
    };
    let prologue = Prologue { signing, replaced: describe(word, address)? };
    super::placement::runs_straight_to(text, function, address)
        .then_some((super::Prologue::Arm64(prologue), address + 4))
}

fn describe(word: u32, address: u64) -> Option<Replaced> {
    let is = |mask: u32, value: u32| word & mask == value;
    let signed = |shift: u32, bits: u32| i64::from((word << (32 - shift - bits)) as i32 >> (32 - bits));
    let branch = |bits: u32| Replaced::Branch {
        word: Some(word & !(((1 << bits) - 1) << 5)),
        target: address.wrapping_add_signed(signed(5, bits) * 4),
    };
    let plain = |pushes: i64| Some(Replaced::Plain { word, pushes: pushes.try_into().ok()? });
    let (register, distance) = (word as u8 & 31, signed(5, 19) << 2 | i64::from(word >> 29 & 3));
    match word {
        _ if is(0xfc00_0000, 0x1400_0000) => {
            Some(Replaced::Branch { word: None, target: address.wrapping_add_signed(signed(0, 26) * 4) })
        }
        _ if is(0x7e00_0000, 0x3400_0000) => Some(branch(19)), // cbz, cbnz
        _ if is(0x7e00_0000, 0x3600_0000) => Some(branch(14)), // tbz, tbnz
        _ if is(0x9f00_0000, 0x1000_0000) => {
            Some(Replaced::Address { register, address: address.wrapping_add_signed(distance) })
        }
        _ if is(0x9f00_0000, 0x9000_0000) => Some(Replaced::Address {
            register,
            address: (address & !0xfff).wrapping_add_signed(distance << 12),
        }),
        _ if is(0xffc0_03e0, 0xa980_03e0) || is(0xffc0_03e0, 0x6d80_03e0) => plain(-8 * signed(15, 7)), // stp, pushing
        _ if is(0xffe0_0fe0, 0xf800_0fe0) => plain(-signed(12, 9)), // str, pushing
        _ if is(0xff80_03ff, 0xd100_03ff) => {
            plain(i64::from((word >> 10 & 0xfff) << (12 * (word >> 22 & 1))))
        } // sub sp
        // Other arithmetic; `nop`, `ret` and the thread pointer; loads through a register.
        _ if is(0x1c00_0000, 0x1000_0000) || is(0x0e00_0000, 0x0a00_0000) => plain(0),
        _ if matches!(word, 0xd503_201f | 0xd65f_03c0) || is(0xffff_ffe0, 0xd53b_d040) => plain(0),
        _ if is(0x3b40_0000, 0x3940_0000) || is(0x3b60_0c00, 0x3840_0000) || is(0x3bc0_0000, 0x2940_0000) => {
            plain(0)
        }
        _ => None,
    }
}
