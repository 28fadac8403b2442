//! HotSpot's packed numbers, and the table of lines that is made of them.

use crate::varint::unzigzag;

pub struct Packed<'a> {
    pub bytes: &'a [u8],
    /// How many of the lowest values no byte has.
    pub excluded: u8,
}

impl Packed<'_> {
    /// A number has up to five bytes. Each counts 64 times the one before, and a high one says that more follow.
    pub fn number(&mut self) -> Option<u32> {
        const LEAST_HIGH_BYTE: u8 = 192;
        let mut sum = 0u32;
        for index in 0..5 {
            let byte = *self.bytes.split_off_first()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excluded)?) << (6 * index));
            if byte < LEAST_HIGH_BYTE {
                break;
            }
        }
        Some(sum)
    }

    /// The line of a bytecode index. Each entry is a step in index and in line, and they come in any order.
    pub fn line_at(mut self, wanted: u32) -> Option<u32> {
        let (mut index, mut line, mut best) = (0i64, 0i64, None);
        loop {
            let (indexes, lines) = match *self.bytes.split_off_first()? {
                0 => return best.and_then(|(_, line)| u32::try_from(line).ok()),
                0xff => (unzigzag(self.number()?.into()), unzigzag(self.number()?.into())),
                both => (i64::from(both >> 3), i64::from(both & 7)),
            };
            (index, line) = (index + indexes, line + lines);
            if index == i64::from(wanted) {
                return line.try_into().ok();
            }
            if index < i64::from(wanted) && best.is_none_or(|(nearest, _)| index >= nearest) {
                best = Some((index, line));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pack(mut number: u32, excluded: u8, bytes: &mut Vec<u8>) {
        let low = u32::from(192 - excluded);
        for _ in 0..4 {
            if number < low {
                break;
            }
            bytes.push(192 + ((number - low) % 64) as u8);
            number = (number - low) / 64;
        }
        bytes.push(number as u8 + excluded);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_line_is_that_of_the_nearest_entry_before(
            entries in prop::collection::hash_map(0..3000i32, 1..60_000i32, 0..20),
            wanted in 0..3000,
            excluded in 0..2u8,
        ) {
            let (mut bytes, mut last) = (Vec::new(), (0, 0));
            for (&index, &line) in &entries {
                bytes.push(0xff);
                for step in [index - last.0, line - last.1] {
                    pack((step << 1 ^ step >> 31) as u32, excluded, &mut bytes);
                }
                last = (index, line);
            }
            bytes.push(0);
            let nearest = entries.iter().filter(|(index, _)| **index <= wanted).max();
            prop_assert_eq!(Packed { bytes: &bytes, excluded }.line_at(wanted as u32), nearest.map(|it| *it.1 as u32));
        }

        #[test]
        fn any_bytes_are_read_without_a_panic(bytes in prop::collection::vec(any::<u8>(), 0..40), wanted: u32) {
            let line = Packed { bytes: &bytes, excluded: 1 }.line_at(wanted);
            prop_assert!(line.is_none() || !bytes.is_empty());
        }
    }
}
