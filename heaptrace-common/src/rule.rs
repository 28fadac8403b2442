//! How to step from a frame to its caller. The probes and the collector run this same code, so a
//! call path gives the same frames whichever of them walks it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use crate::shared::{Shared, load, store};

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    /// A return address. For a frame that made no call, one past the current instruction's first
    /// byte, so that "less one" finds the right place for every frame.
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// arm64's link register; zero once a call may have changed it.
    pub lr: u64,
}

/// Where a frame's canonical frame address (CFA), the caller's stack pointer, comes from.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The frame cannot be unwound.
    Stuck = 1,
    /// The frame has no caller.
    Root,
    /// `cfa = sp + offset`
    Sp,
    /// `cfa = fp + offset`
    Fp,
    /// As `Fp`, but assumed, for code that has no table.
    GuessedFp,
    /// `cfa = *(fp + offset)`, and the saved frame pointer is found from `fp`: a realigned stack.
    Realigned,
    /// `cfa = *(sp + offset)`, and both saved registers are found from `sp`: a signal's frame.
    Signal,
}

/// A [`Base`] and three offsets, each a multiple of the size of a pointer, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Caller,
    Root,
    Stuck,
}

const FIELD_BITS: u32 = 20;
/// arm64 signs return addresses in the bits above these. 32-bit arm marks Thumb code in the lowest.
pub const ADDRESS_BITS: u64 = if cfg!(target_arch = "arm") { 0xffff_fffe } else { (1 << 48) - 1 };
/// In a signal's frame: from x29 to x30, or from r7 to r14.
const FP_TO_LR: u64 = if cfg!(target_arch = "arm") { 28 } else { 8 };
const WORD: i64 = size_of::<usize>() as i64;

impl Rule {
    pub const STUCK: Self = Self(Base::Stuck as u64);
    pub const ROOT: Self = Self(Base::Root as u64);

    /// `return_at` and `fp_at` say where the registers are saved, from the CFA. Zero means not
    /// saved: the frame pointer is unchanged, and the return address is in the link register.
    /// Offsets that do not fit give [`Rule::STUCK`].
    pub fn new(base: Base, cfa_offset: i64, return_at: i64, fp_at: i64) -> Self {
        let fits =
            |offset: &i64| offset % WORD == 0 && (offset / WORD).unsigned_abs() < 1 << (FIELD_BITS - 1);
        if ![cfa_offset, return_at, fp_at].iter().all(fits) {
            return Self::STUCK;
        }
        Self::in_words(base, cfa_offset / WORD, return_at / WORD, fp_at / WORD)
    }

    #[inline(always)]
    pub(crate) fn in_words(base: Base, cfa_offset: i64, return_at: i64, fp_at: i64) -> Self {
        let field =
            |words: i64, index: u32| (words as u64 & ((1 << FIELD_BITS) - 1)) << (4 + FIELD_BITS * index);
        Self(base as u64 | field(cfa_offset, 0) | field(return_at, 1) | field(fp_at, 2))
    }

    #[inline(always)]
    pub fn is(self, base: Base) -> bool {
        self.0 & 15 == base as u64
    }

    /// An offset in bytes, in two's complement.
    #[inline(always)]
    fn field(self, index: u32) -> u64 {
        let on_top = (self.0 << (60 - FIELD_BITS * (index + 1))) as i64;
        ((on_top >> (64 - FIELD_BITS)) * WORD) as u64
    }

    /// Moves `at` to the caller, or leaves it alone. `read` gives a word of the stack.
    #[inline(always)]
    pub fn step(self, at: &mut Registers, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
        if self.is(Base::Root) {
            return Step::Root;
        }
        match self.caller(at, &mut read) {
            // Start-up code with no table marks the first frame by a null return address.
            Some(caller) if caller.pc == 0 => Step::Root,
            Some(caller) => {
                *at = caller;
                Step::Caller
            }
            None => Step::Stuck,
        }
    }

    /// The usual case of [`Rule::step`], with few branches: the frame has saved its return address. `read` is given
    /// only offsets of words in the `bytes` of stack from `start`. It gives those of the return address
    /// and of the frame pointer, if that was saved. `None` leaves `at` for the whole step.
    #[inline(always)]
    pub fn quick_step(
        self,
        at: &mut Registers,
        start: u64,
        bytes: u64,
        read: impl Fn(u64) -> u64,
    ) -> Option<(u64, Option<u64>)> {
        let (return_at, fp_at) = (self.field(1), self.field(2));
        let cfa = if self.is(Base::Sp) { at.sp } else { at.fp }.wrapping_add(self.field(0));
        let offset = |place: u64| cfa.wrapping_add(place).wrapping_sub(start);
        let (pc_offset, fp_offset) = (offset(return_at), offset(if fp_at == 0 { return_at } else { fp_at }));
        if !(self.is(Base::Sp) || self.is(Base::Fp))
            || return_at == 0
            || cfa.wrapping_sub(at.sp).wrapping_sub(1) >= 1 << 30
            || pc_offset >= bytes
            || fp_offset >= bytes
            || !cfa.is_multiple_of(WORD as u64)
        {
            return None;
        }
        let (pc, fp) = (read(pc_offset) & ADDRESS_BITS, read(fp_offset));
        if pc != 0 {
            *at = Registers { pc, sp: cfa, fp: if fp_at == 0 { at.fp } else { fp }, lr: 0 };
        }
        (pc != 0).then_some((pc_offset, (fp_at != 0).then_some(fp_offset)))
    }

    #[inline(always)]
    fn caller(self, at: &Registers, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
        let (cfa_offset, return_at, fp_at) = (self.field(0), self.field(1), self.field(2));
        if self.is(Base::Signal) {
            // The interrupted code may be on another stack, so `sp` need not grow.
            return Some(Registers {
                pc: read(at.sp.wrapping_add(return_at))?.wrapping_add(1),
                sp: read(at.sp.wrapping_add(cfa_offset))?,
                fp: read(at.sp.wrapping_add(fp_at))?,
                lr: read(at.sp.wrapping_add(fp_at).wrapping_add(FP_TO_LR))?,
            });
        }
        if self.is(Base::Stuck) {
            return None;
        }
        let mut cfa = if self.is(Base::Sp) { at.sp } else { at.fp }.wrapping_add(cfa_offset);
        let mut fp = at.fp;
        if self.is(Base::Realigned) {
            cfa = read(cfa)?;
            fp = read(at.fp.wrapping_add(fp_at))?;
        }
        // Only a frame that has made no call can be empty, and no frame is a gigabyte long.
        let length = cfa.wrapping_sub(at.sp);
        if length > 1 << 30 || (length == 0 && return_at != 0) {
            return None;
        }
        if fp_at != 0 && !self.is(Base::Realigned) {
            fp = read(cfa.wrapping_add(fp_at))?;
        }
        let pc = if return_at == 0 { at.lr } else { read(cfa.wrapping_add(return_at))? };
        if pc == 0 && (return_at == 0 || self.is(Base::GuessedFp)) {
            return None;
        }
        Some(Registers { pc: pc & ADDRESS_BITS, sp: cfa, fp, lr: 0 })
    }
}

pub const RULE_BUCKETS: u32 = 1 << 17;

/// One cache line of the rule table. The collector writes it while the probes read, with no lock:
/// a slot holds `[key ^ rule, rule]`, so one that is half written matches no key.
#[repr(C)]
#[derive(Default)]
pub struct Bucket([[AtomicU64; 2]; 4]);

// SAFETY: see its field.
unsafe impl Shared for Bucket {}

impl Bucket {
    #[inline(always)]
    pub fn find(&self, key: u64) -> Option<Rule> {
        self.0.iter().find_map(|[check, rule]| {
            let rule = load(rule, Relaxed);
            (load(check, Relaxed) ^ rule == key).then_some(Rule(rule))
        })
    }

    pub fn words(&self) -> [[u64; 2]; 4] {
        self.0.each_ref().map(|entry| entry.each_ref().map(|word| load(word, Relaxed)))
    }

    /// A rule of zero removes the key. In a full bucket `victim` chooses a rule to replace, which is then learned again.
    #[inline]
    pub fn install(&self, key: u64, rule: Rule, victim: u64) {
        let own = self.0.iter().find(|[check, old]| load(check, Relaxed) ^ load(old, Relaxed) == key);
        if rule.0 == 0 {
            return own.into_iter().flatten().for_each(|word| store(word, 0, Relaxed));
        }
        let free = own.or_else(|| self.0.iter().find(|[_, old]| load(old, Relaxed) == 0));
        let [check, value] = free.unwrap_or(&self.0[victim as usize % self.0.len()]);
        store(value, rule.0, Relaxed);
        store(check, key ^ rule.0, Relaxed);
    }
}

/// What rules are filed under: a process's `space`, in one `generation` of the trace.
#[inline(always)]
pub fn rule_space(space: u64, generation: u64) -> u64 {
    crate::mix(space, generation)
}

/// The key of a return address in an address space, and its bucket.
#[inline(always)]
pub fn rule_key(space: u64, pc: u64) -> (u64, u32) {
    let key = (space ^ pc).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (key, (key >> (64 - RULE_BUCKETS.trailing_zeros())) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(rule: Rule, mut at: Registers, stack: &[u64]) -> (Step, Registers) {
        let read = |address: u64| stack.get(usize::try_from(address / 8).ok()?).copied();
        (rule.step(&mut at, read), at)
    }

    const AT: Registers = Registers { pc: 1, sp: 8, fp: 16, lr: 0 };

    #[test]
    fn each_base_finds_the_caller() {
        let stack = [0, 48, 0xf0, 0xaa, 0xf1, 0xbb, 0];
        let caller = |pc, sp, fp| (Step::Caller, Registers { pc, sp, fp, lr: 0 });
        assert_eq!(step(Rule::new(Base::Sp, 24, -8, 0), AT, &stack), caller(0xaa, 32, 16));
        assert_eq!(step(Rule::new(Base::Fp, 16, -8, -16), AT, &stack), caller(0xaa, 32, 0xf0));
        assert_eq!(step(Rule::new(Base::Realigned, -8, -8, 0), AT, &stack), caller(0xbb, 48, 0xf0));
        let leaf = Registers { lr: 0xff00_0000_0000_00cc, ..AT };
        assert_eq!(step(Rule::new(Base::Sp, 0, 0, 0), leaf, &stack), caller(0xcc, 8, 16));
        let (_, interrupted) = step(Rule::new(Base::Signal, 0, 32, 8), AT, &stack);
        assert_eq!(interrupted, Registers { pc: 0xbc, sp: 48, fp: 0xf0, lr: 0xaa });
    }

    #[test]
    fn a_quick_step_is_the_whole_one_or_none() {
        let stack = [0, 48, 0, 0xaa, 24, 0xbb, 13, 0xcc];
        let (words, mut taken) = ([-24, -16, -8, 0, 8, 16, 24, 56], 0);
        for base in
            [Base::Stuck, Base::Root, Base::Sp, Base::Fp, Base::GuessedFp, Base::Realigned, Base::Signal]
        {
            for index in 0..words.len().pow(3) {
                let [cfa_offset, return_at, fp_at] = [1, 8, 64].map(|place| words[index / place % 8]);
                let (rule, mut at) = (Rule::new(base, cfa_offset, return_at, fp_at), AT);
                let is_taken =
                    rule.quick_step(&mut at, 8, 56, |offset| stack[1 + offset as usize / 8]).is_some();
                assert_eq!(
                    (Step::Caller, at),
                    if is_taken { step(rule, AT, &stack) } else { (Step::Caller, AT) }
                );
                taken += u32::from(is_taken);
            }
        }
        assert!(taken > 100, "{taken}");
    }

    #[test]
    fn a_step_that_makes_no_progress_is_stuck() {
        let stack = [7; 8];
        let huge = Registers { pc: !0, sp: !0, fp: !0, lr: 0 };
        for (rule, at) in [
            (Rule::new(Base::Sp, 0, 8, 0), AT),
            (Rule::new(Base::Sp, 0, 0, 0), AT),
            (Rule::new(Base::Fp, -16, 8, 0), AT),
            (Rule::new(Base::Sp, 4096, -8, 0), AT),
            (Rule::new(Base::Fp, 16, -16, -24), huge),
            (Rule::new(Base::Sp, 12, -8, 0), AT),
            (Rule::new(Base::Sp, 1 << 40, -8, 0), AT),
        ] {
            assert_eq!(step(rule, at, &stack), (Step::Stuck, at), "{rule:x?}");
        }
        assert_eq!(step(Rule::ROOT, AT, &stack).0, Step::Root);
    }
}
