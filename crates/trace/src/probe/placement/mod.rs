//! Chooses the instructions to probe.
//!
//! The kernel emulates a few kinds of instruction, and single-steps the rest at ten times the cost. So
//! a probe moves from a function's entry to its first emulated instruction, but only when
//!
//! - the instructions before it run straight through, so that every call reaches it;
//! - nothing in the function, or in the code that it jumps to, jumps back among them, so that no call
//!   reaches it twice;
//! - they leave each needed argument in one of the first four argument registers, change no memory
//!   but the stack and, in a function whose result is read, leave the frame alone too.
//!
//! Every address comes from decoding forward from the start of a function or the target of a jump, so
//! it is an instruction's.

mod exits;
mod nesting;
#[cfg(test)]
pub(super) mod tests;

use std::ops::Range;

use heaptrace_binary::code::{
    Instruction, Linked, Text, decode, destination, has_jump_table, reachable, x86,
};
use heaptrace_common::exit::Value;
use heaptrace_common::probe::{Cookie, Role};

pub use self::exits::{exits, jumps_through_pointer, restarts};
pub use self::nesting::may_reach;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub address: u64,
    pub emulated: bool,
    pub reason: &'static str,
    /// It names the registers that hold the arguments at this place.
    pub cookie: Cookie,
}

impl Place {
    fn at(instruction: &Instruction, reason: &'static str, cookie: Cookie) -> Self {
        Self { address: instruction.address, emulated: instruction.emulated, reason, cookie }
    }
}

/// The function only jumps to another that is probed, which will see the same call.
pub fn only_forwards(text: &impl Text, function: Range<u64>) -> bool {
    let own = decode(text, function.clone()).unwrap_or_default();
    let [before @ .., jump] = &own[..] else { return false };
    before.iter().all(|i| i.plain && !i.changes_frame)
        && destination(text, jump)
            .and_then(Linked::function)
            .is_some_and(|target| target != function.start && text.is_probed(target))
}

/// Where to probe the start of `function`.
pub fn entry(text: &impl Text, function: Range<u64>, cookie: Cookie) -> Place {
    let own = decode(text, function.clone()).unwrap_or_default();
    let stay = |reason| Place { address: function.start, emulated: false, reason, cookie };
    let harmless = |i: &&Instruction| i.plain && !i.emulated && (cookie.is(Role::Free) || !i.changes_frame);
    let (passed, rest) = own.split_at(own.iter().take_while(harmless).count());
    let Some(found) = rest.first() else { return stay("its code could not be decoded") };
    let Some(cookie) = follow_arguments(passed, cookie).filter(|_| found.emulated) else {
        return stay("the arguments or the frame change before any emulated instruction");
    };
    if found.address == function.start {
        return Place { emulated: true, ..stay("the entry is emulated") };
    }
    if may_jump_back(text, &function, &own, found.address) {
        return stay("a jump may lead back to its first instructions");
    }
    let cookie = if passed.iter().any(|i| i.changes_frame) { cookie.with(Cookie::IN_FRAME) } else { cookie };
    Place::at(found, "the first emulated instruction", cookie)
}

/// The instructions after the function's first, up to the one at `last`, run only after those before them.
pub fn runs_straight_to(text: &impl Text, function: Range<u64>, last: u64) -> bool {
    last == function.start
        || decode(text, function.clone()).is_some_and(|own| !may_jump_back(text, &function, &own, last))
}

/// A jump may lead to `last`, or to an instruction between the entry and it.
fn may_jump_back(text: &impl Text, function: &Range<u64>, own: &[Instruction], last: u64) -> bool {
    let skipped = function.start + 1..=last;
    let jumps_back =
        |instruction: &Instruction| instruction.jumps_to().is_some_and(|target| skipped.contains(&target));
    has_jump_table(own)
        || reachable(text, function.clone(), Instruction::jumps_to)
            .is_none_or(|code| code.iter().any(jumps_back))
}

/// Another place that will do for `entry`, if that is on a push: the next emulated instruction.
///
/// A link's return probe goes to every process that has a breakpoint at its address, even one that it is
/// not for. So a trace that wants none keeps away from where `--unsafe-probes` and other tools put theirs.
pub fn after_first_push(text: &impl Text, function: Range<u64>, entry: &Place) -> Option<Place> {
    let own = decode(text, function.clone())?;
    let (push, later) = own[own.iter().position(|i| i.address == entry.address)?..].split_first()?;
    let pushes_fp = push.pushes_fp.filter(|_| entry.emulated)?;
    let fp = Value::of(x86::FP);
    let harmless = |i: &&Instruction| {
        i.plain && !i.emulated && !i.changes_frame && (pushes_fp || i.value_before(fp) == Some(fp))
    };
    let (passed, rest) = later.split_at(later.iter().take_while(harmless).count());
    let found = rest
        .first()
        .filter(|found| found.emulated && !may_jump_back(text, &function, &own, found.address))?;
    let pushed = Cookie::AFTER_PUSH | if pushes_fp { Cookie::PUSHED_FP } else { 0 };
    Some(Place::at(
        found,
        "the first emulated instruction after a push",
        follow_arguments(passed, entry.cookie)?.with(pushed),
    ))
}

/// The cookie that finds the same arguments after `code` has run. `None` if one is lost.
fn follow_arguments(code: &[Instruction], mut cookie: Cookie) -> Option<Cookie> {
    let mut holds = [0, 1, 2, 3].map(Some);
    for instruction in code {
        let before = holds;
        (0..4)
            .filter(|index| instruction.changes_arguments >> index & 1 != 0)
            .for_each(|index| holds[index] = None);
        instruction.copies.into_iter().for_each(|(from, to)| holds[to] = before[from]);
    }
    let arguments = [cookie.size(), cookie.count(), cookie.block(), cookie.out()];
    let setters = [Cookie::with_size, Cookie::with_count, Cookie::with_block, Cookie::with_out];
    for (argument, set) in arguments.into_iter().zip(setters) {
        if let Some(index) = argument.index().filter(|index| holds[*index] != Some(*index)) {
            cookie = set(cookie, holds.iter().position(|held| *held == Some(index))? as u8);
        }
    }
    Some(cookie)
}
