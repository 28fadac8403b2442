//! Names from ELF symbol tables. A symbol names only the bytes that its size covers: in a stripped file
//! the nearest symbol is usually some other function.

use std::fs::File;
use std::ops::Range;

use object::{Object, ObjectSymbol, ReadCache, ReadRef, SymbolKind};

use super::debug_file::reader;
use super::{Symbol, calls_within};

/// A signal handler returns to the first byte of one of these, though nothing there called it.
const SIGNAL_RETURNS: [&str; 2] = ["__restore_rt", "__restore"];

const MAX_NAME: u64 = 64 << 10;

pub(super) struct Names {
    /// One for each return address.
    pub symbols: Vec<Option<Symbol>>,
    /// Some file had a full table, beside the one of exported functions.
    pub full: bool,
}

/// The function before each of the sorted `return_addresses`, by the tables of all `files`.
pub(super) fn look_up(files: &[&File], return_addresses: &[u64]) -> Names {
    let mut best = vec![None; return_addresses.len()];
    let mut full = false;
    for reader in files.iter().filter_map(|file| reader(file)) {
        let Ok(elf) = object::File::parse(LongStrings(&reader)) else { continue };
        full |= elf.symbols().next().is_some();
        // On 32-bit arm, the lowest bit of a function's address says that it is Thumb code.
        let mask = if elf.architecture() == object::Architecture::Arm { !1 } else { !0 };
        for symbol in elf.dynamic_symbols().chain(elf.symbols()) {
            if symbol.kind() != SymbolKind::Text || symbol.is_undefined() {
                continue;
            }
            let start = symbol.address() & mask;
            let covered = match return_addresses.binary_search(&start) {
                Ok(at) if symbol.name().is_ok_and(|name| SIGNAL_RETURNS.contains(&name)) => at..at + 1,
                _ => calls_within(return_addresses, start, symbol.size()),
            };
            for slot in &mut best[covered] {
                let Ok(name) = symbol.name_bytes().map(String::from_utf8_lossy) else { break };
                // The innermost function; then, among aliases, the one that callers write.
                let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
                let rank = (!start, symbol.is_local(), underscores, name.split('@').next().map(str::len));
                if !name.is_empty() && slot.as_ref().is_none_or(|(held, _)| rank < *held) {
                    *slot = Some((rank, Symbol { name: name.into_owned(), start }));
                }
            }
        }
    }
    Names { symbols: best.into_iter().map(|slot| slot.map(|(_, symbol)| symbol)).collect(), full }
}

/// `ReadCache` gives up on a string after 4 KiB, and the names of C++ templates run longer.
#[derive(Clone, Copy)]
struct LongStrings<'a>(&'a ReadCache<File>);

impl<'a> ReadRef<'a> for LongStrings<'a> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, end: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range.clone(), end).or_else(|()| {
            let bytes =
                self.0.read_bytes_at(range.start, range.end.saturating_sub(range.start).min(MAX_NAME))?;
            memchr::memchr(end, bytes).map(|length| &bytes[..length]).ok_or(())
        })
    }
}
