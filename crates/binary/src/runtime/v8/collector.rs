//! Where V8's `Heap` tells of its collections and of its limit. No constant says, so the code that uses them is read.

use foldhash::HashMap;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::constants::Constants;

const MARK_COMPACT: &str = "_ZN2v88internal4Heap11MarkCompactEv";
const SET_STATE: &str = "_ZN2v88internal4Heap10SetGCStateENS1_9HeapStateE";
const LIMIT: [&str; 2] = ["_ZNK2v88internal4Heap11MaxReservedEv", "_ZN2v88internal4Heap11MaxReservedEv"];

/// The numbers are offsets in a `Heap`.
pub struct Collector {
    /// Not zero during a collection.
    pub state: u64,
    /// The count of all collections follows this count of the full ones.
    pub full_count: u64,
    limit: Vec<Instruction>,
}

impl Collector {
    pub const SYMBOLS: [&str; 4] = [MARK_COMPACT, SET_STATE, LIMIT[0], LIMIT[1]];

    /// `shift` turns the file's addresses into the process's.
    pub fn new(constants: &Constants, shift: u64) -> Option<Self> {
        let code = |name: &str| {
            let (start, bytes) = constants.contents(name)?;
            Some(Vec::from_iter(Decoder::with_ip(
                64,
                &bytes,
                start.wrapping_add(shift),
                DecoderOptions::NONE,
            )))
        };
        let mark_compact = code(MARK_COMPACT)?;
        let writes = |it: &&Instruction| {
            it.op0_kind() == OpKind::Memory
                && it.memory_size().size() == 4
                && ![Register::RSP, Register::RBP, Register::RIP].contains(&it.memory_base())
        };
        let adds_one = |it: &&Instruction| {
            it.mnemonic() == Mnemonic::Inc
                || (it.mnemonic() == Mnemonic::Add && it.try_immediate(1).ok() == Some(1))
        };
        let full_count = mark_compact.iter().filter(writes).find(adds_one)?.memory_displacement64();
        // A full collection begins by setting the state, by a call or by itself.
        let state = code(SET_STATE).unwrap_or(mark_compact).iter().find(writes)?.memory_displacement64();
        let limit = LIMIT.into_iter().find_map(code).unwrap_or_default();
        (4..56).contains(&full_count.checked_sub(state)?).then_some(Self { state, full_count, limit })
    }

    /// What `v8.getHeapStatistics()` calls `heap_size_limit`. Its function is a short sum, which is worked out here.
    pub fn limit(&self, heap: u64, mut read: impl FnMut(u64, usize) -> Option<u64>) -> Option<u64> {
        let mut registers = HashMap::from_iter([(Register::RDI, heap), (Register::None, 0)]);
        for instruction in &self.limit {
            let get = |register: Register| registers.get(&register.full_register()).copied();
            let address = || match instruction.is_ip_rel_memory_operand() {
                true => Some(instruction.ip_rel_memory_address()),
                false => {
                    let index = get(instruction.memory_index())?
                        .wrapping_mul(instruction.memory_index_scale().into());
                    Some(
                        get(instruction.memory_base())?
                            .wrapping_add(index)
                            .wrapping_add(instruction.memory_displacement64()),
                    )
                }
            };
            let mut source = || match instruction.op1_kind() {
                OpKind::Register => get(instruction.op1_register()),
                OpKind::Memory => read(address()?, instruction.memory_size().size()),
                _ => instruction.try_immediate(1).ok(),
            };
            let target = instruction.op0_register();
            let value = match instruction.mnemonic() {
                Mnemonic::Ret => return get(Register::RAX),
                Mnemonic::Endbr64 | Mnemonic::Push | Mnemonic::Pop => continue,
                Mnemonic::Mov if target == Register::RBP => continue,
                Mnemonic::Mov | Mnemonic::Movzx => source()?,
                Mnemonic::Lea => address()?,
                Mnemonic::Add => get(target)?.wrapping_add(source()?),
                Mnemonic::Sub => get(target)?.wrapping_sub(source()?),
                Mnemonic::Xor => get(target)? ^ source()?,
                Mnemonic::Imul if instruction.op_count() == 2 => get(target)?.wrapping_mul(source()?),
                _ => return None,
            };
            registers.insert(target.full_register(), value);
        }
        None
    }
}
