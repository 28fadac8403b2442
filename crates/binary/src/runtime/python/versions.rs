//! The structures of each version, from its own headers. They do not change within one.

use heaptrace_common::python::{ABSENT, Layout};
use heaptrace_os::elf::Module;

use super::{CODE_TYPE, EVALUATOR, EVALUATORS, RUNTIME, Symbols, read_static};

pub const SYMBOLS: [&str; 8] = [
    EVALUATORS[0],
    EVALUATORS[1],
    RUNTIME,
    CODE_TYPE,
    "Py_Version",
    "PyIter_Send",
    "PyFrame_GetCode",
    "PyCode_GetCode",
];

const V3_9: Layout = Layout {
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_next: 8,
    thread_id: 176,
    thread_cframe: ABSENT,
    thread_frame: 24,
    cframe_frame: ABSENT,
    frame_bytes: 112,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    frame_is_entry: ABSENT,
    frame_owner: ABSENT,
    code_bytes: 176,
    code_name: 112,
    code_file: 104,
    code_lines: 120,
    code_first_line: 40,
    code_first_traceable: ABSENT,
    code_instructions: ABSENT,
    ascii_bytes: 48,
    unicode_bytes: 72,
};

const V3_10: Layout = Layout { thread_cframe: 48, frame_instruction: 96, ..V3_9 };

const V3_11: Layout = Layout {
    interpreter_threads: 16,
    thread_id: 152,
    thread_cframe: 56,
    thread_frame: 56,
    cframe_frame: 8,
    frame_bytes: 72,
    frame_previous: 48,
    frame_instruction: 56,
    frame_is_entry: 68,
    code_bytes: 184,
    code_name: 120,
    code_file: 112,
    code_lines: 136,
    code_first_line: 72,
    code_first_traceable: 168,
    code_instructions: 184,
    ..V3_9
};

const V3_12: Layout = Layout {
    interpreter_threads: 72,
    thread_id: 136,
    cframe_frame: 0,
    frame_previous: 8,
    frame_code: 0,
    frame_is_entry: ABSENT,
    frame_owner: 70,
    code_bytes: 192,
    code_first_line: 68,
    code_first_traceable: 176,
    code_instructions: 192,
    ascii_bytes: 40,
    unicode_bytes: 56,
    ..V3_11
};

const V3_13: Layout = Layout {
    thread_id: 152,
    thread_cframe: ABSENT,
    thread_frame: 72,
    cframe_frame: ABSENT,
    code_bytes: 200,
    code_first_traceable: 184,
    code_instructions: 200,
    ..V3_12
};

const V3_14: Layout = Layout {
    frame_bytes: 80,
    frame_owner: 74,
    code_bytes: 208,
    code_first_traceable: 192,
    code_instructions: 208,
    ..V3_13
};

/// The minor version, its layout, and the offset of the list of interpreters. The error describes the build.
pub fn identify(module: &Module, symbols: &Symbols) -> Result<(u8, Layout, u64), String> {
    const RELEASE_CANDIDATE: u8 = 0xc;
    /// Of `tp_basicsize`. A build that has more in each object's header has something else there.
    const BASIC_SIZE: u64 = 32;
    let word = |symbol: &str, offset: u64| {
        let mut word = [0; 8];
        read_static(module, symbols.get(symbol)?.start + offset, &mut word).map(|()| u64::from_ne_bytes(word))
    };
    let has = |symbol| symbols.contains_key(symbol);
    let minor = match word("Py_Version", 0).map(|version| (version as u32).to_be_bytes()) {
        Some([3, minor, _, level]) if level >> 4 >= RELEASE_CANDIDATE => minor,
        Some([major, minor, ..]) => return Err(format!("an early release of {major}.{minor}")),
        None if has("PyIter_Send") && !has("PyCode_GetCode") => 10,
        None if has("PyFrame_GetCode") && !has("PyIter_Send") => 9,
        None => return Err("a version before 3.9".into()),
    };
    let (mut layout, mut interpreters) = match minor {
        9 => (V3_9, 32),
        10 => (V3_10, 32),
        11 => (V3_11, 40),
        12 => (V3_12, 40),
        13 => (V3_13, 0),
        14 => (V3_14, 0),
        _ => return Err(format!("version 3.{minor}")),
    };
    let unusual = || format!("a free-threaded or otherwise unusual build of 3.{minor}");
    if word(CODE_TYPE, BASIC_SIZE) != Some(layout.code_bytes.into()) || !has(EVALUATOR) {
        return Err(unusual());
    }
    // From 3.13 on the runtime begins with `_Py_DebugOffsets`, for the fields that follow large structures.
    if minor >= 13 {
        let offset =
            |at| word(RUNTIME, at).filter(|_| word(RUNTIME, 0) == Some(u64::from_ne_bytes(*b"xdebugpy")));
        let [head, next, threads] = [40, 64, 72].map(offset);
        interpreters = head.ok_or_else(unusual)?;
        (layout.interpreter_next, layout.interpreter_threads) =
            next.zip(threads).map(|(a, b)| (a as u32, b as u32)).ok_or_else(unusual)?;
    }
    symbols.get(RUNTIME).map(|_| (minor, layout, interpreters)).ok_or_else(unusual)
}
