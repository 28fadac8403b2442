//! Unwind rules for a runtime's frames, which have more to them than a return address.
//!
//! A JIT reuses its memory, and an interpreter runs every function at the same addresses. So such a frame's
//! rule names a [`Recipe`]: a few reads that prove the rule still true, and that give the frame's key.

use bytemuck::{Pod, Zeroable};

use crate::rule::{Base, Registers, Rule};
use crate::{MAX_FRAMES, mix};

pub const RECIPES: u32 = 256;
pub const MOST_READS: usize = 10;
/// A stack's record has each return address, and after it the words of that frame's key.
pub const STACK_WORDS: usize = 2 * MAX_FRAMES;
/// The bits of a return address from here up count the words of its key.
pub const KEY_LENGTH_SHIFT: u32 = 60;
/// What a read gives if the memory is not there.
pub const UNREAD: u64 = !0;

/// Where a read starts from.
pub mod from {
    pub const SP: u8 = 0;
    pub const FP: u8 = 1;
    /// The header of the code that the return address is in.
    pub const HEADER: u8 = 2;
    /// What the first read gave. Those of the later reads follow.
    pub const RESULTS: u8 = 3;
}

/// What a read is for, besides the reads that start from it.
pub mod role {
    /// It is a word of the key.
    pub const KEY: u8 = 1;
    /// The rule is out of date unless it gives what it gave when the rule was made.
    pub const CHECK: u8 = 2;
    /// It is the caller's stack pointer.
    pub const CALLER_SP: u8 = 4;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Read {
    /// The bits of the word to keep. Zero ends the recipe.
    pub mask: u64,
    pub offset: i32,
    pub from: u8,
    pub role: u8,
    pub unused: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Recipe(pub [Read; MOST_READS]);

/// What a recipe has read of one frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    values: [u64; 16],
    pub key: [u64; 8],
    pub key_length: u64,
    /// Zero if the unwind step's is right.
    pub caller_sp: u64,
    check: u64,
}

impl Reading {
    #[inline(always)]
    pub fn begin(&mut self, at: &Registers, header: u64) {
        (self.values[0], self.values[1], self.values[2]) = (at.sp, at.fp, header);
        (self.key_length, self.caller_sp, self.check) = (0, 0, 0);
    }

    /// Makes the read with this index in its recipe. `word` reads the target.
    #[inline(always)]
    pub fn take(&mut self, index: usize, read: &Read, word: impl FnOnce(u64) -> Option<u64>) {
        let address = self.values[usize::from(read.from) % 16].wrapping_add_signed(read.offset.into());
        let value = word(address).map_or(UNREAD, |word| word & read.mask);
        self.values[(index + usize::from(from::RESULTS)) % 16] = value;
        // With no branch, for the verifier's sake.
        let all_if = |role: u8| u64::from((read.role / role) & 1).wrapping_neg();
        self.key[self.key_length as usize % 8] = value;
        self.key_length += u64::from(read.role & role::KEY);
        self.check ^= mix(index as u64, value) & all_if(role::CHECK);
        self.caller_sp |= value & all_if(role::CALLER_SP);
    }

    #[inline(always)]
    pub fn check(&self) -> u64 {
        self.check >> CHECK_SHIFT
    }
}

const KEYED: u64 = 8;
const GOROUTINE: u64 = 9;
const CHECK_SHIFT: u32 = 40;
/// A header's address is rounded down to this.
pub const HEADER_ALIGNMENT: u64 = 32;

/// The rule of a frame that has a recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keyed(pub Rule);

impl Keyed {
    /// `frame_words` is zero for a frame that the frame pointer leads out of. `None` if a figure does not fit.
    pub fn new(recipe: u8, frame_words: u64, pc: u64, header: u64, check: u64) -> Option<Self> {
        let distance = (pc / HEADER_ALIGNMENT).checked_sub(header / HEADER_ALIGNMENT)?;
        let word = KEYED | u64::from(recipe) << 4 | frame_words << 12 | distance << 24 | check << CHECK_SHIFT;
        (frame_words < 1 << 12 && distance < 1 << 16).then_some(Self(Rule(word)))
    }

    #[inline(always)]
    pub fn of(rule: Rule) -> Option<Self> {
        (rule.0 & 15 == KEYED).then_some(Self(rule))
    }

    #[inline(always)]
    pub fn recipe(self) -> u8 {
        (self.0.0 >> 4) as u8
    }

    #[inline(always)]
    pub fn header(self, pc: u64) -> u64 {
        (pc / HEADER_ALIGNMENT).wrapping_sub(self.0.0 >> 24 & 0xffff).wrapping_mul(HEADER_ALIGNMENT)
    }

    #[inline(always)]
    pub fn holds(self, reading: &Reading) -> bool {
        self.0.0 >> CHECK_SHIFT == reading.check()
    }

    /// The caller's frame pointer and the return address are the frame's two outermost words.
    #[inline(always)]
    pub fn step(self) -> Rule {
        match self.0.0 >> 12 & 0xfff {
            0 => Rule::in_words(Base::Fp, 2, -1, -2),
            words => Rule::in_words(Base::Sp, words as i64, -1, -2),
        }
    }
}

/// The rule of the frame in which Go has left a goroutine's stack for one that C can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Goroutine(pub Rule);

impl Goroutine {
    /// All are in words. The goroutine and the depth of its stack are saved at these places above the stack
    /// pointer. On its own stack the frame has `frame` words, and the return address `return_below` their end.
    pub fn new(goroutine_at: u8, depth_at: u8, frame: u8, return_below: u8) -> Self {
        Self(Rule(u64::from_le_bytes([
            GOROUTINE as u8,
            goroutine_at,
            depth_at,
            frame,
            return_below,
            0,
            0,
            0,
        ])))
    }

    #[inline(always)]
    pub fn of(rule: Rule) -> Option<Self> {
        (rule.0 & 15 == GOROUTINE).then_some(Self(rule))
    }

    /// The frame's stack pointer on the goroutine's stack, and that stack's end. The depth stays true when a
    /// callback has moved the stack, which a saved frame pointer does not.
    #[inline(always)]
    pub fn stack(self, sp: u64, mut word: impl FnMut(u64) -> Option<u64>) -> Option<(u64, u64)> {
        let place = |byte: u32| sp.wrapping_add((self.0.0 >> (8 * byte) & 0xff) * 8);
        let (goroutine, depth) = (word(place(1))?, word(place(2))?);
        // The runtime's own calls change no stack, and save the stack pointer itself.
        if goroutine == 0 {
            return Some((depth, 0));
        }
        let end = word(goroutine.wrapping_add(8))?;
        Some((end.wrapping_sub(depth), end))
    }

    #[inline(always)]
    pub fn step(self) -> Rule {
        let byte = |index: u32| (self.0.0 >> (8 * index) & 0xff) as i64;
        Rule::in_words(Base::Sp, byte(3), -byte(4), 0)
    }
}

/// Whether the rule is one of this module's.
#[inline(always)]
pub fn is_special(rule: Rule) -> bool {
    rule.0 & KEYED != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_holds_until_a_checked_word_changes() {
        let read = |from, offset, role| Read { mask: 0xffff, offset, from, role, unused: 0 };
        let recipe = [
            read(from::HEADER, 8, role::CHECK),
            read(from::FP, -8, 0),
            read(from::RESULTS + 1, 0, role::KEY),
        ];
        let at = Registers { pc: 0x1234, sp: 0x80, fp: 0x98, lr: 0 };
        let run = |header: u64, id: u64| {
            let memory = [(0x1008, id), (0x90, 0x7_0500), (0x500, 42)];
            let mut reading = Reading::default();
            reading.begin(&at, header);
            for (index, read) in recipe.iter().enumerate() {
                reading.take(index, read, |address| memory.iter().find(|it| it.0 == address).map(|it| it.1));
            }
            reading
        };
        let rule = Keyed::new(200, 6, at.pc, 0x1000, run(0x1000, 7).check()).unwrap();
        let again = run(rule.header(at.pc), 7);
        assert!(rule.holds(&again) && !rule.holds(&run(0x1000, 8)) && !rule.holds(&run(0x2000, 7)));
        assert_eq!((rule.recipe(), &again.key[..again.key_length as usize]), (200, &[42][..]));
        assert_eq!(rule.step(), Rule::new(Base::Sp, 48, -8, -16));
        assert_eq!(Keyed::new(0, 0, 3 << 20, 0, 0), None);
    }
}
