//! Finds the places that a call could return to.

/// Gives the end of each call instruction in `code`. It goes by patterns and decodes nothing, so on
/// x86_64 it also gives some places that are not; a rule for one of those is merely never used.
pub fn return_offsets(code: &[u8], arm64: bool, mut found: impl FnMut(usize)) {
    if arm64 {
        for (index, word) in code.as_chunks::<4>().0.iter().map(|word| u32::from_le_bytes(*word)).enumerate()
        {
            // bl, blr
            if word & 0xfc00_0000 == 0x9400_0000 || word & 0xffff_fc1f == 0xd63f_0000 {
                found(4 * index + 4);
            }
        }
        return;
    }
    for at in memchr::memchr2_iter(0xe8, 0xff, code) {
        let length = match code[at..] {
            // A direct call reaches less than 16 MiB in a file that is worth this search.
            [0xe8, _, _, _, 0 | 0xff, ..] => 5,
            [0xff, operand, ref rest @ ..] if operand >> 3 & 7 == 2 => {
                let (mode, base) = (operand >> 6, operand & 7);
                let is_indexed = mode != 3 && base == 4;
                let base = if is_indexed { rest.first().map_or(0, |index| index & 7) } else { base };
                let displacement = match (mode, base) {
                    (0, 5) | (2, _) => 4,
                    (1, _) => 1,
                    _ => 0,
                };
                2 + usize::from(is_indexed) + displacement
            }
            _ => continue,
        };
        if at + length <= code.len() {
            found(at + length);
        }
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::return_offsets;

    #[test]
    fn every_form_of_x86_call_ends_where_a_decoder_says() {
        let indirect = (0..=255u8).filter(|operand| operand >> 3 & 7 == 2);
        let calls =
            indirect.flat_map(|operand| [0x24, 0xc5].map(|index| [0xff, operand, index, 1, 0, 0, 0, 0]));
        for code in calls.chain([[0xe8, 1, 2, 3, 0, 0, 0, 0]]) {
            let instruction = Decoder::new(64, &code, DecoderOptions::NONE).decode();
            let mut ends = Vec::new();
            return_offsets(&code, false, |end| ends.push(end));
            assert_eq!(ends, [instruction.len()], "{code:x?}");
        }
    }

    #[test]
    fn arm64_branches_with_no_link_are_not_calls() {
        let code = [0x9400_0010u32, 0x1400_0010, 0xd61f_0020, 0xd63f_0020].map(u32::to_le_bytes).concat();
        let mut ends = Vec::new();
        return_offsets(&code, true, |end| ends.push(end));
        assert_eq!(ends, [4, 16]);
    }
}
