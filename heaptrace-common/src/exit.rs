//! How a probe near the end of a function finds the call's result, with no return probe.

use crate::probe::{Cookie, Function, Role};

/// A register's contents plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// A position in `struct pt_regs`, in words, or [`Value::NO_REGISTER`].
    pub register: u8,
    pub offset: i64,
}

impl Value {
    /// It reads as zero.
    pub const NO_REGISTER: u8 = 31;
    pub const ZERO: Self = Self::of(Self::NO_REGISTER);

    pub const fn of(register: u8) -> Self {
        Self { register, offset: 0 }
    }
}

/// An x86 condition, as the low four bits of a conditional jump's opcode number it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(pub u8);

impl Condition {
    pub const ALWAYS: Self = Self(17);

    pub const fn negated(self) -> Self {
        Self(self.0 ^ 1)
    }

    /// With no branch, which spares the verifier sixteen paths.
    #[inline(always)]
    pub const fn holds(self, flags: u64) -> bool {
        let (carry, parity, zero) = (flags & 1, flags >> 2 & 1, flags >> 6 & 1);
        let (sign, overflow) = (flags >> 7 & 1, flags >> 11 & 1);
        let less = sign ^ overflow;
        let low = overflow | carry << 1 | zero << 2 | (carry | zero) << 3;
        let even_conditions = low | sign << 4 | parity << 5 | less << 6 | (less | zero) << 7;
        ((even_conditions >> (self.0 >> 1)) ^ self.0 as u64) & 1 != 0
    }
}

/// What is known at a place from which a function can only go on to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// The probe sits on a conditional jump, and only this outcome leads to the return.
    pub condition: Condition,
    pub result: Value,
    /// The stack pointer with which the function was entered.
    pub entry_sp: Value,
}

/// The first bit and the width of each field in a cookie.
const CONDITION: (u32, u32) = (8, 5);
const RESULT_REGISTER: (u32, u32) = (13, 5);
const RESULT_OFFSET: (u32, u32) = (18, 8);
const SP_REGISTER: (u32, u32) = (26, 5);
const SP_OFFSET: (u32, u32) = (31, 17);

impl Exit {
    /// `None` if an offset is too large for a cookie.
    pub fn cookie(self) -> Option<Cookie> {
        let fields = [
            (CONDITION, self.condition.0.into()),
            (RESULT_REGISTER, self.result.register.into()),
            (RESULT_OFFSET, self.result.offset),
            (SP_REGISTER, self.entry_sp.register.into()),
            (SP_OFFSET, self.entry_sp.offset),
        ];
        let role = Cookie::new(Role::Exit, Function::Malloc).0 & 0xff;
        let add = |word, ((first, width), value): ((u32, u32), i64)| {
            word | (value as u64 & ((1 << width) - 1)) << first
        };
        Some(Cookie(fields.into_iter().fold(role, add))).filter(|cookie| Self::of(*cookie) == self)
    }

    #[inline(always)]
    pub const fn of(cookie: Cookie) -> Self {
        #[inline(always)]
        const fn unsigned(cookie: Cookie, (first, width): (u32, u32)) -> u8 {
            (cookie.0 >> first & ((1 << width) - 1)) as u8
        }
        #[inline(always)]
        const fn signed(cookie: Cookie, (first, width): (u32, u32)) -> i64 {
            (cookie.0 << (64 - first - width)) as i64 >> (64 - width)
        }
        Self {
            condition: Condition(unsigned(cookie, CONDITION)),
            result: Value {
                register: unsigned(cookie, RESULT_REGISTER),
                offset: signed(cookie, RESULT_OFFSET),
            },
            entry_sp: Value { register: unsigned(cookie, SP_REGISTER), offset: signed(cookie, SP_OFFSET) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_holds_an_exit_or_is_refused() {
        let exit = |result, entry_sp| Exit {
            condition: Condition(13),
            result: Value { register: 14, offset: result },
            entry_sp: Value { register: 19, offset: entry_sp },
        };
        for fits in [exit(0, 0), exit(-128, 65_535), exit(127, -65_536)] {
            assert!(fits.cookie().is_some_and(|cookie| cookie.is(Role::Exit) && cookie.0 >> 48 == 0));
        }
        assert_eq!([exit(128, 0).cookie(), exit(0, 65_536).cookie()], [None, None]);
    }

    /// The processor is the witness.
    #[cfg(target_arch = "x86_64")]
    #[test]
    fn conditions_are_the_processors() {
        macro_rules! check {
            ($a:expr, $b:expr, $($number:literal $set:literal)*) => {$(
                let (flags, taken): (u64, u8);
                // SAFETY: it compares two numbers, and leaves the stack as it was.
                unsafe {
                    core::arch::asm!("cmp {}, {}", "pushfq", "pop {}", concat!($set, " {}"),
                        in(reg) $a, in(reg) $b, out(reg) flags, out(reg_byte) taken);
                }
                assert_eq!(Condition($number).holds(flags), taken != 0, "{} {} {}", $set, $a, $b);
                assert_ne!(Condition($number).negated().holds(flags), taken != 0);
                assert!(Condition::ALWAYS.holds(flags));
            )*};
        }
        let numbers = [i64::MIN, -3, -1, 0, 1, 3, i64::MAX];
        for (a, b) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
            check!(a, b, 0 "seto" 2 "setb" 4 "sete" 6 "setbe" 8 "sets" 10 "setp" 12 "setl" 14 "setle");
        }
    }
}
