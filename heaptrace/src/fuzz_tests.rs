//! A brief run of each fuzz target, on seeded damage to its samples. As unit tests they need no build of
//! their own, and have overflow checks.

#[path = "../../fuzz/targets/lib.rs"]
mod targets;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const PROFILE: &[u8] = include_bytes!("../../tests/data/profile-v1.json");
const LOGS: [&[u8]; 3] = [
    include_bytes!("../../tests/samples/log-malloc2.log"),
    include_bytes!("../../tests/samples/calls.log"),
    include_bytes!("../../tests/samples/calls.jsonl"),
];
const NUMBERS: [&str; 8] = [
    "0",
    "1",
    "4294967295",
    "9007199254740993",
    "9223372036854775807",
    "18446744073709551615",
    "-1",
    "1e308",
];

#[derive(Clone, Debug)]
enum Damage {
    Byte(Index, u8),
    /// Replaces the next run of digits, which leaves the syntax whole.
    Number(Index, &'static str),
    Delete(Index, usize),
    Copy {
        from: Index,
        length: usize,
        to: Index,
    },
}

fn damage() -> impl Strategy<Value = Damage> {
    let at = any::<Index>;
    prop_oneof![
        1 => (at(), any::<u8>()).prop_map(|(at, byte)| Damage::Byte(at, byte)),
        9 => (at(), select(&NUMBERS[..])).prop_map(|(at, number)| Damage::Number(at, number)),
        1 => (at(), 1..200usize).prop_map(|(at, length)| Damage::Delete(at, length)),
        1 => (at(), 1..400usize, at()).prop_map(|(from, length, to)| Damage::Copy { from, length, to }),
    ]
}

fn damaged(sample: &[u8], damage: &[Damage]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for damage in damage {
        let size = bytes.len();
        let range = |at: &Index, length: usize| at.index(size)..size.min(at.index(size) + length);
        let (replaced, new) = match damage {
            Damage::Byte(at, byte) => (range(at, 1), vec![*byte]),
            Damage::Number(at, number) => {
                let is_start = |at: &usize| bytes[*at].is_ascii_digit() && !bytes[at - 1].is_ascii_digit();
                let Some(start) = (at.index(size).max(1)..size).find(is_start) else { continue };
                let length = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                (start..start + length, number.as_bytes().to_vec())
            }
            Damage::Delete(at, length) => (range(at, *length), Vec::new()),
            Damage::Copy { from, length, to } => (range(to, 0), bytes[range(from, *length)].to_vec()),
        };
        bytes.splice(replaced, new);
    }
    bytes
}

fn run<S: Strategy>(cases: u32, inputs: S, target: impl Fn(S::Value)) {
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        target(input);
        Ok(())
    });
    outcome.unwrap();
}

/// Damage that is always refused at once would try next to nothing.
fn run_on_text(cases: u32, samples: &[&[u8]], target: fn(&[u8]) -> bool) {
    let accepted = std::cell::Cell::new(0);
    run(cases, (0..samples.len(), prop::collection::vec(damage(), 1..6)), |(sample, damage)| {
        accepted.set(accepted.get() + u32::from(target(&damaged(samples[sample], &damage))));
    });
    assert!(accepted.get() > cases / 10, "only {} of {cases} could be read", accepted.get());
}

#[test]
fn core_file() {
    let cores = targets::PACKED_CORES.map(|packed| zstd::decode_all(packed).unwrap());
    // The headers and the notes.
    let changes = prop::collection::vec((prop_oneof![0..1024usize, 0..8192usize], any::<u8>()), 1..8);
    run(300, (0..cores.len(), changes), |(core, changes)| {
        let mut bytes = cores[core][..64 << 10].to_vec();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        targets::core_file(&bytes);
    });
}

#[test]
fn heap() {
    run(100, prop::collection::vec(any::<u8>(), 2..400), |input| targets::heap(&input));
}

#[test]
fn profile() {
    run_on_text(1000, &[PROFILE], targets::profile);
}

#[test]
fn log() {
    run_on_text(1000, &LOGS, targets::log);
}
