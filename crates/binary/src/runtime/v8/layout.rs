//! Where one build of V8 keeps things: its `v8dbg_` constants, and by version what those leave out.

use heaptrace_os::elf::Module;

use super::constants::Constants;
use super::deopt::Opcodes;

const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";

/// The same in each known version.
pub const LENGTH: u64 = 8;
pub const ITEMS: u64 = 16;
pub const MAP_TYPE: u64 = 12;
pub const FUNCTION_DATA: u64 = 8;
pub const SCRIPT_SOURCE: u64 = 8;
pub const SCRIPT_NAME: u64 = 16;
pub const SCRIPT_FIRST_LINE: u64 = 24;
pub const SCRIPT_ID: u64 = 64;
pub const STREAM_CODE: u64 = 8;
pub const CODE_STREAM: u64 = 32;
pub const CODE_START: u64 = 40;

/// The instance types that are told apart.
pub struct Types {
    pub shared: u16,
    pub script: u16,
    pub scope_info: u16,
    pub bytecode: u16,
    pub code: u16,
    pub stream: u16,
    pub deopt_data: u16,
}

/// Offsets, and indices in a code's deoptimization data.
pub struct Layout {
    pub types: Types,
    pub frame_function: i64,
    pub frame_bytecode: i64,
    pub frame_bytecode_offset: i64,
    pub function_shared: u64,
    pub shared_name: u64,
    pub shared_script: u64,
    /// The function's number within its script.
    pub shared_number: u64,
    pub scope_locals: u64,
    pub scope_local_count: u64,
    pub bytecode_start: u64,
    pub bytecode_positions: u64,
    /// Of the deoptimization data, or in baseline code of the bytecode.
    pub code_data: u64,
    pub baseline_lengths: u64,
    pub code_bytes: u64,
    pub deopt_literals: u64,
    pub deopt_id: u64,
    pub deopt_shared: u64,
    /// Of the first of the entries, each of which has three items.
    pub deopt_entries: u64,
    pub opcodes: Opcodes,
    /// What comes before a table of safepoints' count of entries.
    pub safepoints_skipped: u64,
    /// The offset of a code's flags, and the kind in their low bits if it is Maglev's.
    pub maglev: Option<(u64, u32)>,
    /// The low bits of a step in a table of positions that are flags.
    pub position_flag_bits: u32,
    /// By scale and opcode. Empty if the file has lost that symbol.
    pub bytecode_sizes: Vec<u8>,
}

impl Layout {
    /// The error says what the build is, or lacks.
    pub fn new(module: &Module) -> Result<Self, String> {
        let constants = Constants::read(module, &[BYTECODE_SIZES]);
        let signed = |prefix: &str| constants.get(prefix);
        let get = |prefix: &str| signed(prefix).map(|value| value as u64);
        let kind = |class: &str| get(&format!("type_{class}__")).map(|value| value as u16);

        let version = constants.version()?;
        let build = format!("V8 {}.{}", version.0, version.1);
        const NEWER: &[u8] = b"643321343331003311101111111111111111101111121";
        let (bytecode_positions, code_data, code_bytes, operands, first_frame): (_, _, _, &[u8], _) =
            match version {
                (11, 3) => (32, 16, 56, b"103311313111112111111115333401111121", 23),
                (12, 4) => (24, 8, 52, b"5333213432103311111111111111111101111121", 0),
                (13 | 14, 6) => (24, 8, 56, NEWER, 0),
                _ => return Err(build),
            };
        constants.check_build()?;
        let index = |name: &str| get(&format!("DeoptimizationData{name}Index"));
        Ok(Self {
            types: Types {
                shared: kind("SharedFunctionInfo")?,
                script: kind("Script")?,
                scope_info: kind("ScopeInfo")?,
                bytecode: kind("BytecodeArray")?,
                code: kind("Code")?,
                stream: kind("InstructionStream")?,
                deopt_data: kind(match version.0 {
                    11 => "FixedArray",
                    12 => "TrustedFixedArray",
                    _ => "ProtectedFixedArray",
                })?,
            },
            frame_function: signed("off_fp_function")?,
            frame_bytecode: signed("off_fp_bytecode_array")?,
            frame_bytecode_offset: signed("off_fp_bytecode_offset")?,
            function_shared: get("class_JSFunction__shared__")?,
            shared_name: get("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_script: get("class_SharedFunctionInfo__script_")?,
            shared_number: get("class_SharedFunctionInfo__flags__")? + 4,
            scope_locals: 8 + 8 * get("scopeinfo_idx_first_vars")?,
            scope_local_count: 8 + 8 * get("scopeinfo_idx_ncontextlocals")?,
            bytecode_start: get("class_BytecodeArray__data__")?,
            bytecode_positions,
            code_data,
            baseline_lengths: code_data + 8,
            code_bytes,
            deopt_literals: index("LiteralArray")?,
            deopt_id: index("OptimizationId")?,
            deopt_shared: index("WrappedSharedFunctionInfo").or_else(|_| index("SharedFunctionInfo"))?,
            deopt_entries: index("InliningPositions")? + 4,
            opcodes: Opcodes { operands, frames: [first_frame, first_frame + 1] },
            safepoints_skipped: if version.0 >= 13 { 4 } else { 0 },
            maglev: get("class_Code__flags__").ok().zip(Some(get("CodeKindBaseline")? as u32 + 1)),
            position_flag_bits: if version.0 >= 14 { 2 } else { 1 },
            bytecode_sizes: constants.contents(BYTECODE_SIZES).map(|(_, bytes)| bytes).unwrap_or_default(),
        })
    }
}
