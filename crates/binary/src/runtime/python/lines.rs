//! The three formats of a code object's table of lines.

/// The line of the instruction that is `offset` bytes into the code. `None` if it has none, or the table ends first.
pub fn line_at(minor: u8, table: &[u8], first_line: i32, offset: u32) -> Option<u32> {
    let delta = match minor {
        ..=9 => Some(by_starts(table, offset)),
        10 => by_ranges(table, offset),
        _ => by_locations(table, offset),
    };
    u32::try_from(i64::from(first_line) + delta?).ok().filter(|line| *line > 0)
}

/// Each pair says how many bytes on the line changes, and by how much.
fn by_starts(table: &[u8], offset: u32) -> i64 {
    let mut start = 0;
    let reached = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u32::from(*bytes);
        start <= offset
    });
    reached.map(|[_, change]| i64::from(*change as i8)).sum()
}

/// Each pair gives the length of the next range, and the change of line at its start.
fn by_ranges(table: &[u8], offset: u32) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut line) = (0, 0);
    for &[bytes, change] in table.as_chunks().0 {
        let change = Some(change as i8).filter(|change| *change != NO_LINE);
        (end, line) = (end + u32::from(bytes), line + i64::from(change.unwrap_or(0)));
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// An entry's first byte is the only one with its top bit set. It has the entry's form, and its length in words.
fn by_locations(table: &[u8], offset: u32) -> Option<i64> {
    let (mut end, mut line) = (0, 0i64);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        end += (u32::from(entry[0] & 7) + 1) * 2;
        if offset < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest of all.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let length = bytes.iter().take(6).position(|byte| byte & 64 == 0)? + 1;
    let value = bytes[..length].iter().rev().fold(0, |value, byte| value << 6 | i64::from(byte & 63));
    Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn every_instruction_of_some_modules_has_the_line_that_python_gives_it() {
        let script = "
import argparse, json, sys, typing
def each(code):
    yield code
    for inner in code.co_consts:
        if hasattr(inner, 'co_code'): yield from each(inner)
codes = [code for module in (argparse, typing) for code in each(compile(open(module.__file__).read(), '', 'exec'))]
print(json.dumps([[sys.version_info[1], list(code.co_linetable), code.co_firstlineno, list(code.co_lines())] for code in codes]))";
        type Sample = (u8, Vec<u8>, i32, Vec<(u32, u32, Option<u32>)>);
        let output = std::process::Command::new("/usr/bin/python3").args(["-c", script]).output().unwrap();
        let samples: Vec<Sample> = serde_json::from_slice(&output.stdout).unwrap();
        assert!(samples.len() > 200);
        for (minor, table, first_line, ranges) in samples {
            for (start, end, line) in ranges {
                let lines = [start, end - 2].map(|offset| line_at(minor, &table, first_line, offset));
                assert_eq!(lines, [line.filter(|line| *line > 0); 2]);
            }
        }
    }

    #[test]
    fn the_older_formats_go_far_and_back() {
        let starts = |offset| line_at(9, &[0, 1, 255, 0, 45, 127, 0, 73, 4, 0xfe], 10, offset);
        assert_eq!([0, 298, 300, 304, 900].map(starts), [11, 11, 211, 209, 209].map(Some));
        let ranges = |offset| line_at(10, &[6, 1, 0, 127, 4, 73, 2, 0x80, 2, 0xfe], 10, offset);
        assert_eq!([0, 6, 10, 12, 14].map(ranges), [Some(11), Some(211), None, Some(209), None]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_table_that_is_cut_gives_the_same_line_or_none(
            table in prop::collection::vec(any::<u8>(), 0..60), cut in 0..60usize, minor in 10..12u8, offset in 0..200u32,
        ) {
            let part = line_at(minor, &table[..cut.min(table.len())], 5000, offset);
            prop_assert!(part.is_none() || part == line_at(minor, &table, 5000, offset));
        }
    }
}
