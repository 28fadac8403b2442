//! What optimized code records so that it can be undone. At each call, that is the frames which it stands for.

use crate::varint::take_varint;

/// How a version numbers the instructions of a translation.
#[derive(Clone, Copy)]
pub struct Opcodes {
    /// A digit for each, which counts its operands. The last instruction repeats some of an earlier translation's.
    pub operands: &'static [u8],
    /// The two that begin a frame of bytecode.
    pub frames: [u8; 2],
}

/// An opcode and its first three operands.
type Instruction = (u8, [u64; 3]);

impl Opcodes {
    fn take(self, bytes: &mut &[u8]) -> Option<Instruction> {
        let (opcode, repeat) = (*bytes.split_off_first()?, self.operands.len() as u8 - 1);
        // An opcode past the last is short for it, with a count.
        let Some(digit) = self.operands.get(usize::from(opcode)) else {
            return Some((repeat, [(opcode - repeat - 1).into(), 0, 0]));
        };
        let mut operands = [0; 8];
        for operand in &mut operands[..usize::from(digit - b'0')] {
            *operand = take_varint(bytes)?;
        }
        Some((opcode, [operands[0], operands[1], operands[2]]))
    }

    /// Of the translation at `start`: each frame's offset in its bytecode and the index of its function among the
    /// literals, outermost first.
    pub fn frames_at(self, all: &[u8], start: usize) -> Option<Vec<(i64, u64)>> {
        let signed = |operand: u64| (operand >> 1) as i64 * if operand & 1 == 0 { 1 } else { -1 };
        let mut own = all.get(start..)?;
        // The frames of built-in functions are counted too, and have the next two opcodes.
        let (_, [distance, _, count]) = self.take(&mut own)?;
        let mut earlier = all.get(start.checked_sub(distance as usize)?..)?;
        self.take(&mut earlier)?;
        let (mut frames, mut seen, mut repeats) = (Vec::new(), 0, 0);
        while seen < signed(count) {
            let old = self.take(&mut earlier);
            let mut instruction = if repeats > 0 { None } else { Some(self.take(&mut own)?) };
            if let Some((_, [count, ..])) =
                instruction.take_if(|it| usize::from(it.0) == self.operands.len() - 1)
            {
                repeats = count;
            }
            repeats = repeats.saturating_sub(1);
            let (opcode, [offset, literal, _]) = instruction.or(old)?;
            seen += i64::from((self.frames[0]..self.frames[0] + 4).contains(&opcode));
            if self.frames.contains(&opcode) {
                frames.push((signed(offset), signed(literal).try_into().ok()?));
            }
        }
        Some(frames)
    }
}

/// A table of the places at which code can be stopped, from its count of entries on.
pub struct Safepoints<'a> {
    pub bytes: &'a [u8],
    /// Up to its first entry.
    pub header_bytes: usize,
    /// Maglev's have one more than TurboFan's.
    pub more_entry_bytes: usize,
}

impl Safepoints<'_> {
    /// The index of the deoptimization entry of the call that returns to `offset`. Once the code is thrown away,
    /// that call returns to an exit instead.
    pub fn deopt_index(&self, offset: u64) -> Option<u64> {
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
        let (count, format) = (number(self.bytes.get(..4)?), number(self.bytes.get(4..8)?));
        let [registers, address, index] = [1, 4, 7].map(|bit| (format >> bit & 7) as usize);
        let entry_bytes = 2 * address + index + registers + self.more_entry_bytes;
        let has_indices = format & 1 == 1 && entry_bytes > 0;
        let entries = has_indices.then_some(self.bytes.get(self.header_bytes..)?)?.chunks_exact(entry_bytes);
        // The index and the exit are each one too high, so that zero can mean none.
        let mut entries = entries.take(count as usize).map(|entry| {
            let (call, rest) = entry.split_at(address);
            [call, &rest[..index], &rest[index..][..address]].map(number)
        });
        entries.find(|[call, _, exit]| *call == offset || *exit == offset + 1)?[1].checked_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Two frames, two more of built-ins, a beginning, a value and the repeat.
    const OPCODES: Opcodes = Opcodes { operands: b"3333311", frames: [0, 1] };

    #[test]
    fn a_translation_may_repeat_parts_of_an_earlier_one() {
        let first = [4, 0, 6, 6, 0, 6, 2, 0, 5, 9, 2, 0, 0, 0, 1, 0x82, 1, 4, 0];
        let second = [4, 19, 6, 6, 7 + 3, 1, 3, 6, 0];
        let third = [4, 28, 6, 6, 0, 8, 2, 0, 6, 3];
        let all = [&first[..], &second, &third].concat();
        assert_eq!(OPCODES.frames_at(&all, 0), Some(vec![(3, 1), (65, 2)]));
        assert_eq!(OPCODES.frames_at(&all, 19), Some(vec![(3, 1), (-1, 3)]));
        assert_eq!(OPCODES.frames_at(&all, 28), Some(vec![(4, 1), (65, 2)]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_are_read_to_an_end(bytes in prop::collection::vec(0..12u8, 0..60), start in 0..20usize) {
            prop_assert!(OPCODES.frames_at(&bytes, start).is_none_or(|frames| frames.len() <= bytes.len()));
            let index = Safepoints { bytes: &bytes, header_bytes: 8, more_entry_bytes: 0 }.deopt_index(start as u64);
            prop_assert!(index.is_none() || bytes.len() > 8);
        }
    }
}
