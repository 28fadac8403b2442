use std::collections::HashMap;
use std::fs::File;
use std::process::Command;

use heaptrace_binary::unwind::Table;
use heaptrace_common::exit::{Condition, Exit};
use heaptrace_os::elf::Module;
use object::Architecture;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::probe::allocator::{Allocator, Pool};
use crate::probe::functions::standard;

/// Functions laid end to end from address zero.
pub(in crate::probe) struct Sample(Architecture, Vec<Vec<u8>>);

impl Sample {
    /// Each text is a function's instructions in hex, as objdump prints them.
    pub fn new(architecture: Architecture, functions: &[&str]) -> Self {
        let instruction = |hex: &str| {
            let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
            if architecture == Architecture::Aarch64 {
                bytes.rev().collect()
            } else {
                bytes.collect::<Vec<_>>()
            }
        };
        Self(
            architecture,
            functions.iter().map(|text| text.split(' ').flat_map(instruction).collect()).collect(),
        )
    }

    fn entry(&self, function: &str) -> Place {
        entry(self, 0..self.1[0].len() as u64, standard(function).unwrap())
    }
}

impl Text for Sample {
    fn architecture(&self) -> Architecture {
        self.0
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let mut ranges =
            self.1.iter().scan(0, |end, code| Some(std::mem::replace(end, *end + code.len() as u64)..*end));
        ranges.find(|range| range.contains(&address))
    }

    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        self.1.concat().get(range.start as usize..range.end as usize).map(<[u8]>::to_vec)
    }
}

#[test]
fn real_prologues() {
    let lines: Vec<&str> =
        include_str!("prologues.txt").lines().filter(|line| !line.starts_with('#')).collect();
    assert!(lines.len() > 40);
    for line in lines {
        let [build, function, at, register, code] = line.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let architecture =
            if build.starts_with("x86") { Architecture::X86_64 } else { Architecture::Aarch64 };
        let place = Sample::new(architecture, &[code]).entry(function);
        assert_eq!((place.emulated, place.address), (at != "step", at.parse().unwrap_or(0)), "{line}");
        assert_eq!(
            place.cookie.size().index().or(place.cookie.block().index()),
            register.parse().ok(),
            "{line}"
        );
    }
}

#[test]
fn a_probe_stays_at_the_entry_unless_moving_it_is_safe() {
    use Architecture::{Aarch64, X86_64};
    for (why, architecture, function, code) in [
        ("a loop comes back to it", X86_64, "free", &["4885ff 7400 ebfc"][..]),
        ("a cold part comes back to it", X86_64, "free", &["4885ff 7401 c3", "ebfb"]),
        ("a table could lead to it", X86_64, "free", &["4885ff 7400 48630482 4801d0 ffe0"]),
        ("the argument is overwritten", X86_64, "free", &["4883ef10 53 c3"]),
        ("only half of the argument is copied", X86_64, "free", &["89fe 31ff 53 c3"]),
        ("the block may be free by then", X86_64, "free", &["48893e 53 c3"]),
        ("a call comes first", X86_64, "free", &["e800000000 53 c3"]),
        ("the return address is no longer on top", X86_64, "malloc", &["4883ec18 53 c3"]),
        ("the code does not decode", X86_64, "free", &["4885ff 7400 06"]),
        ("the return address is signed", Aarch64, "malloc", &["d503233f 90000202"]),
        ("the argument is overwritten", Aarch64, "free", &["d1004000 90000202"]),
        ("a loop comes back to it", Aarch64, "free", &["d503245f b4000020 17ffffff"]),
        ("an instruction is unknown", Aarch64, "free", &["f9400001 90000202"]),
    ] {
        let place = Sample::new(architecture, code).entry(function);
        assert_eq!((place.address, place.emulated), (0, false), "{why}");
    }
    assert_eq!(Sample::new(X86_64, &["4883ec18 53 c3"]).entry("free").address, 4);
}

/// Each exit of the first function as `ADDRESS CONDITION RESULT ENTRY_SP`, by the numbers of `pt_regs`.
fn exits_of(architecture: Architecture, function: &str, code: &[&str]) -> Vec<String> {
    let sample = Sample::new(architecture, code);
    let places = exits(&sample, 0..sample.1[0].len() as u64, &sample.entry(function)).unwrap();
    let describe = |place: &Place| {
        let Exit { condition, result, entry_sp } = Exit::of(place.cookie);
        let condition = if condition == Condition::ALWAYS { "-".into() } else { condition.0.to_string() };
        let value = |value: Value| format!("r{}{:+}", value.register, value.offset);
        format!("{} {condition} {} {}", place.address, value(result), value(entry_sp))
    };
    places.iter().map(describe).collect()
}

#[test]
fn an_exit_is_the_cheapest_place_where_the_result_is_known() {
    for (why, function, code, expected) in [
        (
            "push; call; test; jne over a trap; add rsp; pop; ret",
            "malloc",
            &["53 ffd0 4885c0 7502 0f0b 4883c410 5b c3"][..],
            &["6 - r10+0 r19+24"][..],
        ),
        (
            "push; load rdx; test; je to a tail call; lea rax, [rdx+16]; pop; ret",
            "malloc",
            &["53 488b17 4885d2 7406 488d4210 5b c3 ffe1"],
            &["7 5 r12+16 r19+8"],
        ),
        (
            "a failure is single-stepped, so that other calls do not stop at its test",
            "malloc",
            &["53 4885ff 7806 ffd0 eb00 5b c3 31c0 5b c3"],
            &["8 - r10+0 r19+8", "12 - r31+0 r19+8"],
        ),
        ("a frame pointer holds the stack", "malloc", &["55 ffd0 eb00 c9 c3"], &["3 - r10+0 r4+8"]),
        (
            "a call may still free the block",
            "malloc",
            &["53 ffd0 eb00 ffd1 4889d8 5b c3"],
            &["7 - r5+0 r19+8"],
        ),
        (
            "the block is stored after the jump",
            "posix_memalign",
            &["53 ffd0 eb00 488903 5b c3"],
            &["8 - r10+0 r19+8"],
        ),
        (
            "a callee that aborts is no way out",
            "malloc",
            &["53 ffd0 7405 e802000000 5b c3", "0f0b"],
            &["3 - r10+0 r19+8"],
        ),
        (
            "a tail call's exits are its own",
            "malloc",
            &["53 5b eb01", "c3", "488b07 c3"],
            &["8 - r10+0 r19+0"],
        ),
        (
            "a table could jump past a probe",
            "malloc",
            &["53 48630482 ffe0 eb00 5b c3"],
            &["10 - r10+0 r19+0"],
        ),
        ("the entry's probe has to come first", "malloc", &["4885ff 7400 c3"], &["5 - r10+0 r19+0"]),
    ] {
        assert_eq!(exits_of(Architecture::X86_64, function, code), expected, "{why}");
    }
    let arm = ["90000202 b4000040 d65f03c0 d2800000 d65f03c0"];
    assert_eq!(exits_of(Architecture::Aarch64, "malloc", &arm), ["8 - r0+0 r31+0", "16 - r0+0 r31+0"]);
}

#[test]
fn a_probe_can_move_past_one_push() {
    let moved = |code| {
        let sample = Sample::new(Architecture::X86_64, &[code]);
        let place = after_first_push(&sample, 0..sample.1[0].len() as u64, &sample.entry("malloc"))?;
        Some((place.address, place.cookie.has(Cookie::PUSHED_FP), place.cookie.size().index()))
    };
    assert_eq!(moved("4154 55 53 c3"), Some((2, false, Some(0))));
    assert_eq!(moved("55 4889e5 4889fe 31ff 53 c3"), Some((9, true, Some(1))));
    // The frame pointer is lost; the stack moves on; a loop comes back; there is no push.
    for code in ["53 4889fd 55 c3", "53 4883ec08 55 c3", "53 55 ebfd", "4885ff 7400 53 c3"] {
        assert_eq!(moved(code), None, "{code}");
    }
}

#[test]
fn exits_are_found_in_code_with_no_table() {
    struct Bare(Sample);
    impl Text for Bare {
        fn architecture(&self) -> Architecture {
            self.0.0
        }
        fn function_at(&self, _: u64) -> Option<Range<u64>> {
            None
        }
        fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
            self.0.bytes(range)
        }
    }
    // jmp 4; two bytes that decode to nothing; call; je 9; ret; call; jmp 8
    let padding = "06".repeat(4096);
    let text = Bare(Sample::new(Architecture::X86_64, &["eb02 0606 ffd0 7401 c3 ffd1 ebfb", &padding]));
    let places = exits(&text, 0..2, &entry(&text, 0..2, standard("malloc").unwrap())).unwrap();
    assert_eq!(places.iter().map(|place| place.address).collect::<Vec<_>>(), [6, 11]);
}

#[test]
fn a_jump_to_a_functions_own_start_is_found_in_its_helper() {
    let sample = Sample::new(Architecture::X86_64, &["4885ff 7401 c3", "ffd0 ebf6"]);
    assert_eq!(restarts(&sample, 0..6).iter().map(|place| place.address).collect::<Vec<_>>(), [8]);
}

/// objdump is the witness that every probe in a whole library is on an instruction of the kind claimed.
#[test]
fn installed_allocators_agree_with_objdump() {
    let native = |name: &str| format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH);
    for (path, objdump, name) in [
        (native("libc.so.6"), "objdump", "glibc"),
        (format!("/usr/lib/{}-linux-musl/libc.so", std::env::consts::ARCH), "objdump", "musl"),
        (native("libjemalloc.so.2"), "objdump", "jemalloc"),
        (native("libtcmalloc_minimal.so.4"), "objdump", "tcmalloc"),
        (native("libmimalloc.so.2"), "objdump", "mimalloc"),
    ] {
        let file =
            File::open(&path).unwrap_or_else(|error| panic!("{path}: {error}; run `cargo xtask setup`"));
        let module = Module::new(file, path.clone().into(), None).unwrap();
        let table = Table::read(&module);
        let found = Allocator::find(&module, &|| &table, &Pool::default(), false);
        assert_eq!(found.names, [name]);
        assert!(found.caveats.is_empty(), "{:?}", found.caveats);

        let listing =
            Command::new(objdump).args(["-d", "--no-show-raw-insn", &path]).output().unwrap().stdout;
        let mnemonics: HashMap<u64, &str> = str::from_utf8(&listing)
            .unwrap()
            .lines()
            .filter_map(|line| line.trim().split_once(":\t"))
            .filter_map(|(address, text)| {
                Some((u64::from_str_radix(address, 16).ok()?, text.split_whitespace().next()?))
            })
            .collect();
        assert!(found.releasing.len() >= 2 && found.allocating.len() >= 4, "{path}");
        for probe in found.releasing.iter().chain(&found.allocating) {
            let mnemonic = mnemonics.get(&module.address_of(probe.offset).unwrap());
            let mnemonic = mnemonic.unwrap_or_else(|| panic!("inside an instruction: {}", probe.description));
            if !probe.cookie.has(Cookie::STEPPED) {
                let kinds = ["push", "j", "b", "cb", "tb", "adr", "ret"];
                assert!(
                    kinds.iter().any(|kind| mnemonic.starts_with(kind)),
                    "{mnemonic}: {}",
                    probe.description
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_bytes_give_a_place_on_an_instruction(code in prop::collection::vec(any::<u8>(), 1..24), arm64: bool) {
        let sample = Sample(if arm64 { Architecture::Aarch64 } else { Architecture::X86_64 }, vec![code.clone()]);
        let starts = decode(&sample, 0..code.len() as u64).unwrap_or_default();
        let address = sample.entry("free").address;
        prop_assert!(address == 0 || starts.iter().any(|instruction| instruction.address == address));
        let entry = sample.entry("malloc");
        for exit in exits(&sample, 0..code.len() as u64, &entry).unwrap_or_default() {
            prop_assert!(starts.iter().any(|i| i.address == exit.address && (i.emulated || i.can_be_stepped)));
        }
    }
}
