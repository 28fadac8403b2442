//! Tells whether a thread was caught inside malloc.
//!
//! glibc takes no lock while a process has one thread, so there only the program counter shows that
//! the lists may be half changed.

use std::ops::Range;

use heaptrace_binary::symbols::elf::{self, Kind, NamesWanted, Table};
use heaptrace_os::elf::Module;
use heaptrace_os::memory::{Cpu, Memory, Thread};

use super::find::Allocator;

/// The addresses at which a thread may be running malloc's code. Never too few, but maybe too many.
pub(super) fn malloc_code(memory: &dyn Memory, allocator: &Allocator) -> Range<u64> {
    let of_file = || memory.mappings().iter().filter(|mapping| mapping.path == allocator.data.path);
    let by_symbols = || {
        let module =
            Module::new(memory.open(&allocator.data).ok()?, allocator.data.path.clone(), None).ok()?;
        let span = between_neighbours(&module)?;
        let offset = module.offset_of(span.start)?;
        let code = of_file().find(|m| m.executable && offset.wrapping_sub(m.offset) < m.end - m.start)?;
        let start = code.start + (offset - code.offset);
        Some(start..start.saturating_add(span.end - span.start))
    };
    by_symbols().unwrap_or_else(|| of_file().next().map_or(0, |first| first.start)..allocator.data.start)
}

/// All of `malloc.c` lies together, between the exported functions of the files before and after it.
fn between_neighbours(module: &Module) -> Option<Range<u64>> {
    const OWN: [&str; 6] = ["malloc", "free", "realloc", "calloc", "mallopt", "malloc_trim"];
    let (mut own, mut others) = (Vec::new(), Vec::new());
    // A static program exports nothing.
    for table in [Table::Dynamic, Table::Full] {
        elf::walk(&module.file, table, NamesWanted::Most, |symbol| {
            let is_exported = !symbol.is_local && symbol.kind == Kind::Function;
            let Some(name) = is_exported.then(|| symbol.name()).flatten() else { return };
            if OWN.contains(&name) {
                own.push(symbol.address);
            } else if !["mall", "alloc", "free", "align", "trim"].iter().any(|part| name.contains(part)) {
                others.push(symbol.range());
            }
        });
        if !own.is_empty() || !others.is_empty() {
            break;
        }
    }
    let (first, last) = (*own.iter().min()?, *own.iter().max()?);
    let start = others.iter().map(|other| other.end).filter(|end| *end <= first).max()?;
    Some(start..others.iter().map(|other| other.start).filter(|start| *start > last).min()?)
}

/// The thread is at a system call. malloc makes its own only between changes to its lists.
pub(super) fn is_waiting(memory: &dyn Memory, thread: &Thread) -> bool {
    let Some(bytes) = thread.program_counter.and_then(|at| memory.bytes(at.checked_sub(4)?, 8)) else {
        return false;
    };
    // On arm the kernel steps back to a call that it will restart.
    let around = |call: &[u8]| bytes[..4].ends_with(call) || bytes[4..].starts_with(call);
    match memory.machine().cpu {
        Cpu::X86_64 => bytes[2..4] == [0x0f, 0x05],
        Cpu::X86 => bytes[2..4] == [0xcd, 0x80],
        Cpu::Aarch64 => around(&[0x01, 0x00, 0x00, 0xd4]),
        Cpu::Arm => around(&[0x00, 0xdf]) || around(&[0x00, 0x00, 0x00, 0xef]),
        Cpu::Other => false,
    }
}

/// The process has one thread, and it may be changing an arena.
pub(super) fn is_in_malloc(memory: &dyn Memory, code: &Range<u64>) -> bool {
    let [thread] = memory.threads() else { return false };
    thread.program_counter.is_some_and(|at| code.contains(&at)) && !is_waiting(memory, thread)
}
