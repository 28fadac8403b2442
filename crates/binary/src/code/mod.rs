//! Decodes the machine code of a file, and follows its jumps.

pub(crate) mod arm64;
mod file;
mod instruction;
pub mod x86;

use std::ops::Range;

use object::Architecture;

pub use self::file::{Code, Slot};
pub use self::instruction::{Flow, Instruction, Target};

/// What a jump leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linked {
    /// The file's own code.
    Function(u64),
    /// `memset`, `memcpy` or `memmove`, which return their first argument.
    Copier,
}

impl Linked {
    pub fn function(self) -> Option<u64> {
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

/// Positions in `struct pt_regs`.
pub struct Registers {
    pub sp: u8,
    pub result: u8,
    pub first_argument: u8,
}

pub fn registers(text: &impl Text) -> Registers {
    if text.architecture() == Architecture::X86_64 { x86::REGISTERS } else { arm64::REGISTERS }
}

/// Enough for any allocator; a limit keeps a strange file from taking long.
const MOST_FUNCTIONS: usize = 64;
const LONGEST_FUNCTION: u64 = 1 << 20;

pub fn decode(text: &impl Text, function: Range<u64>) -> Option<Vec<Instruction>> {
    let start = Some(function.start).filter(|start| function.end.wrapping_sub(*start) <= LONGEST_FUNCTION)?;
    decode_on(text, &text.bytes(function)?, start).collect()
}

/// `None` stands for bytes that are no whole instruction.
pub fn decode_on<'a>(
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

/// The slot of the offset table that the code at `address` jumps through, if it is a linker's stub.
pub fn stub_slot(text: &impl Text, address: u64) -> Option<u64> {
    const STUB_BYTES: u64 = 16;
    let bytes = text.bytes(address..address.checked_add(STUB_BYTES)?)?;
    match text.architecture() {
        Architecture::X86_64 => x86::stub_slot(&bytes, address),
        _ => arm64::stub_slot(&bytes, address),
    }
}

/// A library reaches its own exported functions through a stub, or straight through the offset table.
pub fn resolve(text: &impl Text, target: Target) -> Option<Linked> {
    match target {
        Target::Address(to) => {
            stub_slot(text, to).map_or(Some(Linked::Function(to)), |slot| text.linked_at(slot))
        }
        Target::Slot(slot) => text.linked_at(slot),
        Target::Unknown => None,
    }
}

/// Where a jump leads.
pub fn destination(text: &impl Text, jump: &Instruction) -> Option<Linked> {
    match jump.flow {
        Flow::Branch(to) => resolve(text, Target::Address(to)),
        Flow::Jump(target) => resolve(text, target),
        _ => None,
    }
}

/// Some of the code may jump through a table, and so to any instruction.
pub fn has_jump_table(code: &[Instruction]) -> bool {
    code.iter().any(|i| i.reads_table) && code.iter().any(Instruction::jumps_anywhere)
}

/// The instructions of a function, then those of its cold parts and of the functions that it jumps to.
pub fn reachable(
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
        |part: &Range<u64>| decode(text, part.clone()).into_iter().flatten().filter_map(|i| i.jumps_to());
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

#[cfg(test)]
mod tests {
    use super::{arm64, x86};

    #[test]
    fn stubs_name_their_slots() {
        let jump = [0xff, 0x25, 0xa6, 0x2f, 0, 0];
        assert_eq!(
            x86::stub_slot(&[&[0xf3, 0x0f, 0x1e, 0xfa][..], &jump, &[0x66, 0x0f]].concat(), 0x1050),
            Some(0x4000)
        );
        assert_eq!(x86::stub_slot(&[&[0x53][..], &jump].concat(), 0x1050), None);
        let arm = |words: [u32; 3]| arm64::stub_slot(words.map(u32::to_le_bytes).as_flattened(), 0x490);
        assert_eq!(arm([0x9000_0110, 0xf940_0611, 0x9100_2210]), Some(0x20008));
        assert_eq!(arm([0x9000_0100, 0xf940_0401, 0x9100_2210]), None);
    }
}
