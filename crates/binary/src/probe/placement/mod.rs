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

mod arm64;
mod exits;
mod nesting;
#[cfg(test)]
pub(super) mod tests;
mod x86;

use std::ops::Range;

use heaptrace_common::exit::{Condition, Value};
use heaptrace_common::probe::{Cookie, Role};
use object::Architecture;

pub use self::arm64::stub_slot as arm64_stub_slot;
pub use self::exits::{exits, jumps_through_pointer, restarts};
pub use self::nesting::may_reach;

/// What a jump leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linked {
    /// The file's own code.
    Function(u64),
    /// `memset`, `memcpy` or `memmove`, which return their first argument.
    Copier,
}

impl Linked {
    fn function(self) -> Option<u64> {
        if let Self::Function(address) = self { Some(address) } else { None }
    }
}

/// The code of a file.
pub trait Text {
    fn architecture(&self) -> Architecture;
    fn function_at(&self, address: u64) -> Option<Range<u64>>;
    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>>;

    /// What the loader would write into this slot of the offset table.
    fn linked_at(&self, _slot: u64) -> Option<Linked> {
        None
    }

    /// The file has code that the kernel restarts when it is preempted; see rseq(2).
    fn has_restartable_sequences(&self) -> bool {
        false
    }

    /// A function that starts here is traced in its own right.
    fn is_probed(&self, _address: u64) -> bool {
        false
    }
}

/// What placement needs to know about an instruction.
#[derive(Clone, Copy, Debug, Default)]
struct Instruction {
    address: u64,
    end: u64,
    emulated: bool,
    /// The kernel is known to accept a probe on it, and to single-step it.
    can_be_stepped: bool,
    /// It goes on to the next, and has no effect but those below.
    plain: bool,
    /// A bit for each of the first four arguments that it changes.
    changes_arguments: u8,
    /// It copies one of those registers to another.
    copies: Option<(usize, usize)>,
    /// It moves the stack pointer, or saves or signs the return address.
    changes_frame: bool,
    jumps_to: Option<u64>,
    /// It jumps to the address that is stored at a fixed place.
    jumps_through_slot: bool,
    /// It may be part of a jump through a table.
    reads_table: bool,
    jumps_anywhere: bool,
    returns: bool,
    /// The next instruction may follow it.
    goes_on: bool,
    /// When an emulated jump is taken.
    condition: Option<Condition>,
    is_call: bool,
    calls: Option<u64>,
    /// The slot that holds the address that it calls.
    calls_through: Option<u64>,
    is_padding: bool,
    /// For an x86 push of a register, whether that is the frame pointer.
    pushes_fp: Option<bool>,
    /// A bit for each register, numbered as in a [`Value`], that it leaves as it was.
    keeps: u32,
    /// A register that it sets, and to what.
    assigns: Option<(u8, Value)>,
}

impl Instruction {
    /// Where to find, before it runs, what will be `value` afterwards.
    fn value_before(&self, value: Value) -> Option<Value> {
        match self.assigns {
            Some((register, from)) if register == value.register => {
                Some(Value { offset: from.offset.checked_add(value.offset)?, ..from })
            }
            _ => (value.register == Value::NO_REGISTER || self.keeps >> value.register & 1 != 0)
                .then_some(value),
        }
    }
}

/// Positions in `struct pt_regs`.
struct Registers {
    sp: u8,
    result: u8,
    first_argument: u8,
}

fn registers(text: &impl Text) -> Registers {
    if text.architecture() == Architecture::X86_64 { x86::REGISTERS } else { arm64::REGISTERS }
}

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

/// Enough for any allocator; a limit keeps a strange file from taking long.
const MOST_FUNCTIONS: usize = 64;
const LONGEST_FUNCTION: u64 = 1 << 20;

fn decode(text: &impl Text, function: Range<u64>) -> Option<Vec<Instruction>> {
    let start = Some(function.start).filter(|start| function.end.wrapping_sub(*start) <= LONGEST_FUNCTION)?;
    decode_on(text, &text.bytes(function)?, start).collect()
}

/// `None` stands for bytes that are no whole instruction.
fn decode_on<'a>(
    text: &impl Text,
    bytes: &'a [u8],
    start: u64,
) -> Box<dyn Iterator<Item = Option<Instruction>> + 'a> {
    match text.architecture() {
        Architecture::X86_64 => Box::new(x86::decode(bytes, start)),
        Architecture::Aarch64 => Box::new(arm64::decode(bytes, start)),
        _ => Box::new(std::iter::once(None)),
    }
}

/// Where a jump leads. A library reaches its own exported functions through a stub, or straight
/// through the offset table.
fn destination(text: &impl Text, jump: &Instruction) -> Option<Linked> {
    const STUB_BYTES: u64 = 16;
    let stub = jump.jumps_to.or(jump.jumps_through_slot.then_some(jump.address))?;
    let slot = text.bytes(stub..stub.checked_add(STUB_BYTES)?).and_then(|bytes| match text.architecture() {
        Architecture::X86_64 => x86::stub_slot(&bytes, stub),
        _ => arm64::stub_slot(&bytes, stub),
    });
    slot.map_or(jump.jumps_to.map(Linked::Function), |slot| text.linked_at(slot))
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

/// The instructions of a function, then those of its cold parts and of the functions that it jumps to.
fn reachable(
    text: &impl Text,
    function: Range<u64>,
    follow: impl Fn(&Instruction) -> Option<u64>,
) -> Option<Vec<Instruction>> {
    let mut code = decode(text, function.clone())?;
    let mut parts = vec![function];
    let mut next = 0;
    while let Some(instruction) = code.get(next) {
        next += 1;
        let outside = follow(instruction).filter(|target| !parts.iter().any(|part| part.contains(target)));
        if let Some(part) = outside.and_then(|target| text.function_at(target)) {
            code.extend(decode(text, part.clone()).filter(|_| parts.len() < MOST_FUNCTIONS)?);
            parts.push(part);
        }
    }
    Some(code)
}

/// A function, and the code that it jumps to and that jumps back into it.
pub fn parts(text: &impl Text, function: Range<u64>) -> Vec<Range<u64>> {
    let targets =
        |part: &Range<u64>| decode(text, part.clone()).into_iter().flatten().filter_map(|i| i.jumps_to);
    let (mut parts, mut others, mut next) = (vec![function], Vec::new(), 0);
    while let Some(part) = parts.get(next).cloned() {
        next += 1;
        for target in targets(&part) {
            let is_new = !parts.iter().chain(&others).any(|known| known.contains(&target));
            if let Some(found) = is_new.then(|| text.function_at(target)).flatten() {
                let returns = targets(&found)
                    .any(|back| parts.iter().any(|part| (part.start + 1..part.end).contains(&back)));
                if returns { &mut parts } else { &mut others }.push(found);
            }
        }
    }
    parts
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
        |instruction: &Instruction| instruction.jumps_to.is_some_and(|target| skipped.contains(&target));
    let has_table = own.iter().any(|i| i.reads_table) && own.iter().any(|i| i.jumps_anywhere);
    has_table
        || reachable(text, function.clone(), |i| i.jumps_to).is_none_or(|code| code.iter().any(jumps_back))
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
