//! V8's tables from an offset in code to a position in a script.

use crate::runtime::peek::{take_varint, unzigzag};

/// A character of a script, in a function that may have been inlined.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position(pub u64);

impl Position {
    pub fn character(self) -> Option<u32> {
        // With the lowest bit, it is a line of V8's own source.
        (self.0 & 1 == 0).then(|| ((self.0 >> 1) as u32 & ((1 << 30) - 1)).checked_sub(1))?
    }

    /// The index of the inlined call that it is in.
    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// The last position at or before an offset. An entry is a step in offset, with flags, and one in position.
pub fn position_at(mut table: &[u8], flag_bits: u32, wanted: i64) -> Option<Position> {
    // A function's entry has the offset -1.
    let (mut offset, mut position, mut found) = (-1i64, 0u64, None);
    while !table.is_empty() {
        let step = take_varint(&mut table)?;
        offset = offset.checked_add((step >> flag_bits.max(1)) as i64)?;
        if offset > wanted {
            break;
        }
        position = position.wrapping_add_signed(unzigzag(take_varint(&mut table)?));
        found = Some(Position(position));
    }
    found
}

/// The offset of the bytecode whose baseline code has a call that returns to `wanted`. The table has the length
/// of the code of the prologue, and then of each bytecode. `sizes` has a row for each width of operands.
pub fn baseline_bytecode(mut table: &[u8], bytecodes: &[u8], sizes: &[u8], wanted: u64) -> Option<i64> {
    let (mut end, mut current, mut next) = (take_varint(&mut table)?, -1, 0);
    while end < wanted {
        end = end.checked_add(take_varint(&mut table)?)?;
        current = next as i64;
        // The first four opcodes are prefixes, for operands of two bytes and of four in turn.
        let (prefix, row) = match *bytecodes.get(next)? {
            opcode @ 0..4 => (1, 1 + usize::from(opcode % 2)),
            _ => (0, 0),
        };
        next += prefix + usize::from(*sizes.get(row * (sizes.len() / 3) + usize::from(*bytecodes.get(next + prefix)?))?);
    }
    Some(current)
}

/// Where each line after the first begins.
pub fn line_starts(source: &[u16]) -> Vec<u32> {
    let ends_line = |at: usize| match source[at] {
        0x0a | 0x2028 | 0x2029 => true,
        0x0d => source.get(at + 1) != Some(&0x0a),
        _ => false,
    };
    (0..source.len()).filter(|at| ends_line(*at)).map(|at| at as u32 + 1).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_line_ending_ends_one_line() {
        let source: Vec<u16> = "a\r\nb\rc\n\n😀\u{2028}d".encode_utf16().collect();
        assert_eq!(line_starts(&source), [3, 5, 7, 8, 11]);
    }

    #[test]
    fn a_prefix_widens_the_next_bytecode() {
        let sizes = [1, 1, 1, 1, 2, 1, 1, 1, 1, 3, 1, 1, 1, 1, 5];
        let bytecodes = [4, 0, 0, 4, 0, 0, 1, 4, 0, 0, 0, 0, 4, 0];
        let found = [5, 6, 15, 16, 26, 36, 46].map(|pc| baseline_bytecode(&[5, 10, 10, 10, 10], &bytecodes, &sizes, pc));
        assert_eq!(found, [Some(-1), Some(0), Some(0), Some(2), Some(6), Some(12), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_position_is_that_of_the_last_entry_before(
            entries in prop::collection::btree_map(0..5000i64, (0..1i64 << 40, 0..2u64), 0..20),
            wanted in 0..5000i64,
            flag_bits in prop::sample::select(vec![0, 2]),
        ) {
            let (mut table, mut last) = (Vec::new(), (-1, 0));
            for (&offset, &(position, flag)) in &entries {
                let step = position - last.1;
                prost::encoding::encode_varint(((offset - last.0) as u64) << flag_bits.max(1) | flag, &mut table);
                prost::encoding::encode_varint((step << 1 ^ step >> 63) as u64, &mut table);
                last = (offset, position);
            }
            let expected = entries.range(..=wanted).next_back().map(|(_, entry)| Position(entry.0 as u64));
            prop_assert_eq!(position_at(&table, flag_bits, wanted), expected);
        }
    }
}
