//! Makes unwind rules from a file's call frame information, and finishes the walks that the probes
//! could not.

mod arm;
mod calls;
pub mod go;
mod pages;
mod table;

use heaptrace_common::event::ending;
use heaptrace_common::rule::{Base, Registers, Rule, Step};
use heaptrace_common::runtime::{Goroutine, KEY_LENGTH_SHIFT, Keyed, Reading};
use heaptrace_os::files::ReadAt;
use heaptrace_os::procfs::Proc;
pub use pages::Pages;
pub use table::Table;

/// For code with no table: both 64-bit architectures keep the caller's frame pointer and the return address
/// side by side where the frame pointer points. 32-bit arm has no such custom.
pub fn frame_pointer_rule() -> Rule {
    if cfg!(target_arch = "arm") { Rule::STUCK } else { Rule::new(Base::GuessedFp, 16, -8, -16) }
}

/// For code in the vDSO, `offset` bytes in. On arm64 a signal handler returns there, to a stub with no table.
pub fn vdso_rule(offset: u64) -> Rule {
    /// `mov x8, #139`, the number of `rt_sigreturn`.
    const SIGRETURN: u32 = 0xd280_1168;
    if cfg!(target_arch = "aarch64") {
        // Every process has the same vDSO, so ours will do.
        // SAFETY: it only looks up a number.
        let ours = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as usize;
        let code = Proc::own().memory().and_then(|own| own.value_at::<u32>(ours as u64 + offset));
        if code.is_ok_and(|code| code == SIGRETURN) {
            // In `struct rt_sigframe`: the saved sp, pc and x29.
            return Rule::new(Base::Signal, 560, 568, 544);
        }
    }
    frame_pointer_rule()
}

/// Whether `code` is that of glibc's `__start_context`, which has no symbol in a stripped library.
/// `makecontext` has a coroutine return to its first byte, so no call precedes that return address.
pub fn starts_context(code: &[u8]) -> bool {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const BTI_C: &[u8] = &[0x5f, 0x24, 0x03, 0xd5];
    const NOP: &[u8] = &[0x1f, 0x20, 0x03, 0xd5];
    let code = [ENDBR64, BTI_C, NOP].iter().find_map(|mark| code.strip_prefix(*mark)).unwrap_or(code);
    match code {
        // mov %rbx, %rsp; then the next context goes from the stack to %rdi, by mov or pop.
        [0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24, ..] | [0x48, 0x89, 0xdc, 0x5f, ..] => true,
        // mov x0, x19; cbz or cbnz x0
        [0xe0, 0x03, 0x13, 0xaa, register, _, _, 0xb4 | 0xb5, ..] => register & 31 == 0,
        _ => false,
    }
}

/// What tells a runtime's frame from the others that have its return address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Key {
    /// None for an ordinary frame.
    pub words: Vec<u64>,
    /// The time of the call, if what is not on the stack was read only afterwards.
    pub late_since_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Return {
    pub address: u64,
    pub key: Key,
}

/// A stack, as far as it has been walked.
#[derive(Debug, PartialEq)]
pub struct Walk {
    /// Innermost first.
    pub frames: Vec<Return>,
    /// One of [`ending`].
    pub ending: u32,
    pub guessed: bool,
}

/// Gives a word of a copy of the stack.
pub type ReadStack<'a> = dyn FnMut(u64) -> Option<u64> + 'a;

impl Walk {
    /// From the words of a stack's record.
    pub fn new(mut words: &[u64], ending: u32, guessed: bool) -> Self {
        let mut frames = Vec::with_capacity(words.len());
        while let Some(word) = words.split_off_first() {
            let key = words.split_off(..(word >> KEY_LENGTH_SHIFT) as usize).unwrap_or_default();
            let key = Key { words: key.into(), late_since_ns: None };
            frames.push(Return { address: word & ((1 << KEY_LENGTH_SHIFT) - 1), key });
        }
        Self { frames, ending, guessed }
    }

    /// Goes on from the last frame, whose registers are `at`, exactly as the probes would have. A rule with a
    /// recipe comes with what that has read.
    pub fn finish(
        &mut self,
        mut at: Registers,
        depth: usize,
        time_ns: u64,
        mut read: impl FnMut(u64) -> Option<u64>,
        mut rule_for: impl FnMut(&Registers, &mut ReadStack) -> (Rule, Option<Reading>),
    ) {
        self.ending = loop {
            let (mut rule, reading) = rule_for(&at, &mut read);
            self.guessed |= rule.is(Base::GuessedFp);
            if let Some(keyed) = Keyed::of(rule) {
                let (Some(reading), Some(frame)) = (&reading, self.frames.last_mut()) else {
                    break ending::STUCK;
                };
                frame.key = Key {
                    words: reading.key[..reading.key_length as usize].into(),
                    late_since_ns: Some(time_ns),
                };
                rule = keyed.step();
            } else if let Some(goroutine) = Goroutine::of(rule) {
                let Some((sp, _)) = goroutine.stack(at.sp, &mut read) else { break ending::STUCK };
                (at.sp, rule) = (sp, goroutine.step());
            }
            match rule.step(&mut at, &mut read) {
                Step::Root => break ending::ROOT,
                Step::Stuck => break ending::STUCK,
                Step::Caller if self.frames.len() >= depth => break ending::DEPTH,
                Step::Caller => self.frames.push(Return { address: at.pc, key: Key::default() }),
            }
            at.sp = reading.map(|reading| reading.caller_sp).filter(|sp| *sp != 0).unwrap_or(at.sp);
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_ends_at_the_root_the_limit_or_the_edge_of_its_pages() {
        let read = |address: u64| [0xb, 0xc, 0xd].get((address - 0x1000) as usize / 8).copied();
        let walk = |depth, last: Rule| {
            let mut walk = Walk::new(&[0xa], ending::UNFINISHED, false);
            let at = Registers { pc: 0xa, sp: 0x1000, fp: 0x9000, lr: 0 };
            walk.finish(at, depth, 0, read, |at, _| {
                (if at.pc == 0xd { last } else { Rule::new(Base::Sp, 8, -8, 0) }, None)
            });
            (walk.frames.iter().map(|it| it.address).collect::<Vec<_>>(), walk.ending, walk.guessed)
        };
        assert_eq!(walk(4, Rule::ROOT), (vec![0xa, 0xb, 0xc, 0xd], ending::ROOT, false));
        assert_eq!(walk(3, Rule::ROOT), (vec![0xa, 0xb, 0xc], ending::DEPTH, false));
        assert_eq!(walk(9, frame_pointer_rule()), (vec![0xa, 0xb, 0xc, 0xd], ending::STUCK, true));
    }
}
