//! Finds the tables of functions through which the interpreter calls pymalloc.
//!
//! The compiler inlines pymalloc into its callers, behind a test that the table still points to it. So only
//! an entry of that table is passed by every call. The tables have no symbols, but exported functions load them.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use object::Architecture;

use super::Python;

/// In the order of a `PyMemAllocatorEx`, after its context.
const FUNCTIONS: [&str; 4] = ["Malloc", "Calloc", "Realloc", "Free"];
const POOLED: [&str; 2] = ["PyObject_", "PyMem_"];
const RAW: &str = "PyMem_Raw";

pub fn is_entry(symbol: &str) -> bool {
    [RAW, POOLED[0], POOLED[1]]
        .iter()
        .any(|domain| symbol.strip_prefix(domain).is_some_and(|rest| FUNCTIONS.contains(&rest)))
}

/// A `PyMemAllocatorEx` in a process.
pub struct AllocatorTable {
    /// `PyObject_` or `PyMem_`.
    pub domain: &'static str,
    /// Where `malloc`, `calloc`, `realloc` and `free` are pointed to.
    pub slots: [u64; 4],
    /// It has a context, as the hooks of `tracemalloc` and of a debug build do, so it is not pymalloc itself.
    pub is_hooked: bool,
}

impl Python {
    /// The tables that do not lead straight to `malloc`. `None` if they cannot be found.
    pub fn allocator_tables(
        &self,
        architecture: Architecture,
        memory: &File,
        shift: u64,
    ) -> Option<Vec<AllocatorTable>> {
        const MOST_BYTES: u64 = 256;
        let read = |address: u64| {
            let mut word = [0; 8];
            memory.read_exact_at(&mut word, address).ok().map(|()| u64::from_ne_bytes(word))
        };
        let table = |domain: &str| {
            let candidates = FUNCTIONS.iter().zip(1..).map(|(function, index)| {
                let range = self.symbols.get(&format!("{domain}{function}"))?;
                let (start, mut code) = (
                    range.start.wrapping_add(shift),
                    vec![0; (range.end - range.start).min(MOST_BYTES) as usize],
                );
                memory.read_exact_at(&mut code, start).ok()?;
                let loads = if architecture == Architecture::X86_64 {
                    x86_loads(&code, start, read)
                } else {
                    arm64_loads(&code, start, read)
                };
                Some(
                    loads
                        .into_iter()
                        .map(|address| address.wrapping_sub(8 * index))
                        .collect::<BTreeSet<u64>>(),
                )
            });
            let common = candidates.collect::<Option<Vec<_>>>()?.into_iter().reduce(|a, b| &a & &b)?;
            common.first().copied().filter(|_| common.len() == 1)
        };
        let raw = table(RAW)?;
        let mut tables = Vec::new();
        for domain in POOLED {
            let (start, slots) =
                table(domain).map(|start| (start, [1, 2, 3, 4].map(|index| start + 8 * index)))?;
            let is_hooked = read(start)? != 0;
            tables.extend((is_hooked || read(slots[0]) != read(raw + 8)).then_some(AllocatorTable {
                domain,
                slots,
                is_hooked,
            }));
        }
        Some(tables)
    }
}

/// The fixed addresses that code reads from. Branches are ignored, so there may be some too many.
fn x86_loads(code: &[u8], start: u64, read: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
    let (mut known, mut loads) = (HashMap::<Register, u64>::new(), Vec::new());
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        let is_plain = instruction.memory_index() == Register::None && !instruction.has_segment_prefix();
        let address = match instruction.memory_base() {
            _ if !is_plain || !instruction.op_kinds().any(|kind| kind == OpKind::Memory) => None,
            Register::RIP | Register::None => Some(instruction.memory_displacement64()),
            base => known.get(&base).map(|base| base.wrapping_add(instruction.memory_displacement64())),
        };
        loads.extend(address.filter(|_| instruction.mnemonic() != Mnemonic::Lea));
        let value = match instruction.code() {
            Code::Lea_r64_m => address,
            Code::Mov_r64_rm64 => address.and_then(&read),
            Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 => Some(instruction.immediate(1)),
            _ => None,
        };
        known.extend(value.map(|value| (instruction.op0_register().full_register(), value)));
    }
    loads
}

fn arm64_loads(code: &[u8], start: u64, read: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
    let (mut known, mut loads) = ([None::<u64>; 32], Vec::new());
    for (word, at) in
        code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).zip((start..).step_by(4))
    {
        let signed = |shift: u32, bits: u32| i64::from((word << (32 - shift - bits)) as i32 >> (32 - bits));
        let (base, unsigned) = (known[word as usize >> 5 & 31], i64::from(word >> 10 & 0xfff));
        let (based, pages) = (
            |offset| base.map(|base| base.wrapping_add_signed(offset)),
            signed(5, 19) << 2 | i64::from(word >> 29 & 3),
        );
        let value = match word & 0xffc0_0000 {
            _ if word & 0x9f00_0000 == 0x9000_0000 => Some((at & !0xfff).wrapping_add_signed(pages << 12)), // adrp
            0x9100_0000 => based(unsigned), // add
            0xf940_0000 => based(unsigned * 8).inspect(|address| loads.push(*address)).and_then(&read), // ldr
            0xa940_0000 => based(signed(15, 7) * 8)
                .inspect(|address| loads.extend([*address, address + 8]))
                .and_then(&read), // ldp
            _ => None,
        };
        known[word as usize & 31] = value.or(known[word as usize & 31]);
    }
    loads
}
