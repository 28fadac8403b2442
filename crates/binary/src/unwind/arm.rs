//! The unwind tables of 32-bit arm, as its Exception Handling ABI describes them.

use std::ops::Range;

use heaptrace_common::rule::{Base, Rule};
use heaptrace_os::elf::Module;
use object::{Object, ObjectSection, ObjectSymbol, ReadCache};

use crate::contents::bytes_at;
use crate::varint::take_varint;

const CANNOT_UNWIND: u32 = 1;
const INLINE: u32 = 1 << 31;

/// Thumb code has its frame pointer in r7.
pub const FP: u8 = 7;
pub const SP: u8 = 13;
const LR: u8 = 14;
const PC: u8 = 15;

pub struct Index {
    /// The start of each stretch of code with one rule, in order.
    entries: Vec<(u64, Option<Rule>)>,
    /// A thread's first frame is in `clone`, which has no entry.
    clone: Range<u64>,
}

/// The address that a word at `place` points to, by 31 bits of distance.
fn relative(place: u64, word: u32) -> u64 {
    place.wrapping_add_signed(((word << 1) as i32 >> 1).into())
}

impl Index {
    pub fn read(module: &Module) -> Option<Self> {
        let cache = ReadCache::new(&module.file);
        let file = object::File::parse(&cache).ok()?;
        let section = file.section_by_name(".ARM.exidx")?;
        let word_at = |address| Some(u32::from_le_bytes(bytes_at(module, address, 4)?.try_into().ok()?));
        let entry = |(bytes, place): (&[u8; 8], u64)| {
            let [start, word] = bytemuck::cast::<_, [u32; 2]>(*bytes).map(u32::from_le);
            let instructions = match word {
                CANNOT_UNWIND => None,
                INLINE.. => Some(word.to_be_bytes()[1..].into()),
                _ => instructions(relative(place + 4, word), word_at),
            };
            (relative(place, start), instructions.map(|bytes| interpret(&bytes).unwrap_or(Rule::STUCK)))
        };
        let entries =
            section.data().ok()?.as_chunks().0.iter().zip((section.address()..).step_by(8)).map(entry);
        let clone = file.dynamic_symbols().find(|symbol| symbol.name() == Ok("clone"));
        let clone =
            clone.map_or(0..0, |symbol| symbol.address()..symbol.address().saturating_add(symbol.size()));
        Some(Self { entries: entries.collect(), clone })
    }

    pub fn rule(&self, address: u64) -> Option<Rule> {
        if self.clone.contains(&address) {
            return Some(Rule::ROOT);
        }
        self.entries[self.entries.partition_point(|(start, _)| *start <= address).checked_sub(1)?].1
    }
}

/// Those of an entry that is too long for the index, or has a personality routine of its own.
fn instructions(mut address: u64, word_at: impl Fn(u64) -> Option<u32>) -> Option<Vec<u8>> {
    let (more, mut bytes) = match word_at(address)?.to_be_bytes() {
        [0x80, rest @ ..] => (0, rest.to_vec()),
        [0x81 | 0x82, more, rest @ ..] => (more, rest.to_vec()),
        _ => {
            address += 4;
            let [more, rest @ ..] = word_at(address)?.to_be_bytes();
            (more, rest.to_vec())
        }
    };
    for index in 1..=u64::from(more) {
        bytes.extend(word_at(address + 4 * index)?.to_be_bytes());
    }
    Some(bytes)
}

/// The instructions move a virtual stack pointer, and pop registers from it.
fn interpret(mut bytes: &[u8]) -> Option<Rule> {
    let (mut base, mut offset, mut saved) = (Base::Sp, 0i64, [None; 16]);
    while let Some(&byte) = bytes.split_off_first() {
        let mut operand = || bytes.split_off_first().copied();
        let (low, mut popped) = (i64::from(byte & 7), 0u16);
        match byte {
            0x00..=0x3f => offset += 4 * i64::from(byte) + 4,
            0x40..=0x7f => offset -= 4 * i64::from(byte & 0x3f) + 4,
            0x80..=0x8f => {
                popped = Some(u16::from_be_bytes([byte, operand()?]) << 4).filter(|it| *it != 0)?
            }
            0x90..=0x9f if byte & 15 == FP && saved == [None; 16] => (base, offset) = (Base::Fp, 0),
            0xa0..=0xaf => popped = ((2 << low) - 1) << 4 | u16::from(byte & 8 != 0) << LR,
            0xb0 => break,
            0xb1 => popped = operand()?.into(),
            0xb2 => offset += 0x204 + 4 * i64::from(u32::try_from(take_varint(&mut bytes)?).ok()?),
            // The rest pop floating-point registers, some with a word of padding.
            0xb3 => offset += 8 * i64::from(operand()? & 15) + 12,
            0xb8..=0xbf => offset += 8 * low + 12,
            0xc8 | 0xc9 => offset += 8 * i64::from(operand()? & 15) + 8,
            0xd0..=0xd7 => offset += 8 * low + 8,
            _ => return None,
        }
        for register in (0..16).filter(|register| popped >> register & 1 != 0) {
            saved[register] = Some(offset);
            offset += 4;
        }
    }
    let [fp, sp, lr, pc] = [FP, SP, LR, PC].map(|register| saved[usize::from(register)]);
    if let Some(sp) = sp {
        return (base == Base::Sp).then_some(Rule::new(Base::Signal, sp, pc?, fp?));
    }
    let from_cfa = |place: Option<i64>| place.map_or(0, |place| place - offset);
    Some(Rule::new(base, offset, from_cfa(pc.or(lr)), from_cfa(fp)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offsets are multiples of 8, which any host's rules can hold.
    #[test]
    fn instructions_give_the_rule_of_their_prologue() {
        for (instructions, rule) in [
            (&[0x01, 0x84, 0x00, 0x00][..], Some(Rule::new(Base::Sp, 16, -8, 0))),
            (
                &[0x97, 0x01, 0x80, 0x08, 0x00, 0x84, 0x00, 0x00, 0xb0, 0xff],
                Some(Rule::new(Base::Fp, 24, -8, -16)),
            ),
            (&[0xb2, 0x81, 0x01, 0xd1, 0x84, 0x00, 0x00], Some(Rule::new(Base::Sp, 0x204 + 516 + 24, -8, 0))),
            (&[0x80, 0x00], None),
            (&[0x9b, 0xb0], None),
            (&[0x84], None),
        ] {
            assert_eq!(interpret(instructions), rule, "{instructions:x?}");
        }
    }
}
