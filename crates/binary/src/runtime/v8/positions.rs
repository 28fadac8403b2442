//! V8's tables from an offset in code to a position in a script.

use crate::varint::{take_varint, unzigzag};

/// The character of the script at which the bytecode at an offset begins. An entry is a step in offset, with flags, and one in position.
pub fn position_at(mut table: &[u8], flag_bits: u32, wanted: i64) -> Option<u32> {
    // A function's entry has the offset -1.
    let (mut offset, mut position, mut found) = (-1i64, 0u64, None);
    while !table.is_empty() {
        let step = take_varint(&mut table)?;
        offset = offset.checked_add((step >> flag_bits) as i64)?;
        if offset > wanted {
            break;
        }
        position = position.wrapping_add_signed(unzigzag(take_varint(&mut table)?));
        found = Some(position);
    }
    // It is one too high, above a bit that says that it is in V8's own source.
    found
        .filter(|position| position & 1 == 0)
        .and_then(|position| u32::try_from(position >> 1).ok()?.checked_sub(1))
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
        next += prefix
            + usize::from(*sizes.get(row * (sizes.len() / 3) + usize::from(*bytecodes.get(next + prefix)?))?);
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
        let found = [5, 6, 15, 16, 26, 36, 46]
            .map(|pc| baseline_bytecode(&[5, 10, 10, 10, 10], &bytecodes, &sizes, pc));
        assert_eq!(found, [Some(-1), Some(0), Some(0), Some(2), Some(6), Some(12), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_position_is_that_of_the_last_entry_before(
            entries in prop::collection::btree_map(0..5000i64, (0..1u32 << 29, 0..2u64), 0..20),
            wanted in 0..5000i64,
            flag_bits in 1..3u32,
        ) {
            let (mut table, mut last) = (Vec::new(), (-1, 0));
            for (&offset, &(character, flag)) in &entries {
                let position = i64::from(character + 1) << 1;
                let step = position - last.1;
                prost::encoding::encode_varint(((offset - last.0) as u64) << flag_bits | flag, &mut table);
                prost::encoding::encode_varint((step << 1 ^ step >> 63) as u64, &mut table);
                last = (offset, position);
            }
            let expected = entries.range(..=wanted).next_back().map(|(_, entry)| entry.0);
            prop_assert_eq!(position_at(&table, flag_bits, wanted), expected);
        }
    }
}
