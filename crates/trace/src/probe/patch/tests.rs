use std::fs::File;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::x86::Source::{Register, Stack};
use super::*;
use crate::probe::allocator::Pool;
use crate::probe::functions::standard;
use crate::probe::placement::tests::Sample;

/// The jump's distance from the start, the end of what it replaces, and the prologue.
fn on_x86(function: &str, code: &str, probed: &[u64]) -> Option<(u64, u64, x86::Prologue)> {
    let sample = Sample::new(Architecture::X86_64, &[code]);
    match x86::choose(&sample, sample.function_at(0)?, standard(function)?, probed)? {
        (Prologue::X86(prologue), end) => Some((prologue.steps[prologue.replaced].address, end, prologue)),
        _ => None,
    }
}

#[test]
fn one_long_instruction_is_best_and_its_prefix_stays() {
    // push rbx; mov rbx, rdi; xor edi, edi; mov rax, [rip]; ret
    let (at, end, prologue) = on_x86("malloc", "53 4889fb 31ff 488b0500000000 c3", &[]).unwrap();
    assert_eq!((at, end, prologue.prefix), (6, 13, Some(0x48)));
    assert_eq!(prologue.undo, [(7, Register(3)), (3, Stack(0))]);
    assert_eq!(prologue.shortcut.map(|holders| holders[0]), Some(3));
}

#[test]
fn flags_that_are_still_needed_rule_out_the_shortcut() {
    // test rdi, rdi; js
    let (at, _, prologue) = on_x86("malloc", "4885ff 0f8800000000 c3", &[]).unwrap();
    assert_eq!((at, prologue.shortcut), (3, None));
}

#[test]
fn only_a_null_block_may_leave_before_the_jump() {
    // test rdi, rdi; je; mov rax, [rip]; ret
    let code = "4885ff 7407 488b0500000000 c3";
    assert_eq!(on_x86("free", code, &[]).map(|(at, ..)| at), Some(5));
    assert_eq!(on_x86("realloc", code, &[]).map(|(at, ..)| at), Some(3));
}

#[test]
fn the_jump_comes_before_an_argument_is_lost_and_keeps_off_probes() {
    // push rbp; push rbx; add rdi, 8; nop; mov rax, [rip]; ret
    let code = "55 53 4883c708 90 488b0500000000 c3";
    assert_eq!(on_x86("malloc", code, &[]).map(|(at, end, _)| (at, end)), Some((1, 6)));
    assert_eq!(on_x86("malloc", code, &[1]).map(|(at, end, _)| (at, end)), Some((2, 7)));
}

#[test]
fn code_that_is_too_short_or_loops_at_once_has_no_place() {
    // xor eax, eax; ret
    assert!(on_x86("malloc", "31c0 c3", &[]).is_none());
    // push rbx; dec rdi; jne back to the dec; ret
    assert!(on_x86("malloc", "53 48ffcf 75fb c3", &[]).is_none());
}

#[test]
fn on_arm64_landing_pads_stay() {
    use arm64::Replaced::{Address, Branch, Plain};
    let choose = |code| {
        let sample = Sample::new(Architecture::Aarch64, &[code]);
        match arm64::choose(&sample, sample.function_at(0)?)? {
            (Prologue::Arm64(prologue), end) => Some((end, prologue.signing.is_some(), prologue.replaced)),
            _ => None,
        }
    };
    assert_eq!(
        choose("d503233f a9bd7bfd d65f03c0"),
        Some((8, true, Plain { word: 0xa9bd_7bfd, pushes: 48 }))
    );
    assert_eq!(
        choose("d503245f b4000040 d65f03c0 d65f03c0"),
        Some((8, false, Branch { word: Some(0xb400_0000), target: 12 }))
    );
    assert_eq!(choose("b0000001 d65f03c0"), Some((4, false, Address { register: 1, address: 4096 })));
    assert_eq!(choose("94000010 d65f03c0"), None);
}

#[test]
fn in_this_machines_libc_the_commonest_calls_get_no_frame() {
    let path = format!("/usr/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH);
    let module = Module::new(File::open(&path).unwrap(), path.into(), None).unwrap();
    let table = Table::read(&module);
    let patches =
        plan(&module, &table, &Allocator::find(&module, &|| &table, &Pool::default(), false)).unwrap();
    let nests = |name: &str| patches.iter().find(|patch| patch.name == name).map(|patch| patch.nests);
    assert_eq!(
        ["malloc", "free", "realloc", "posix_memalign"].map(nests),
        [false, false, true, true].map(Some)
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..Config::default() })]
    #[test]
    fn any_bytes_give_whole_instructions_with_room_or_nothing(bytes in prop::collection::vec(any::<u8>(), 1..40)) {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        if let Some((at, end, prologue)) = on_x86("realloc", &hex, &[]) {
            let copied: Vec<u8> = prologue.steps.iter().flat_map(|step| step.bytes.clone()).collect();
            prop_assert_eq!(&copied[..], &bytes[..end as usize]);
            prop_assert!(end - at >= 5 + u64::from(prologue.prefix.is_some()));
        }
    }
}
