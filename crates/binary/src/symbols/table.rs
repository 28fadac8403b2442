//! Names from ELF symbol tables. A symbol names only the bytes that its size covers: in a stripped file
//! the nearest symbol is usually some other function.

use std::fs::File;

use super::elf::{self, Entry, NamesWanted, Table};
use super::{Symbol, calls_within};

/// A signal handler returns to the first byte of one of these, though nothing there called it.
const SIGNAL_RETURNS: [&str; 2] = ["__restore_rt", "__restore"];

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
    let mut consider = |symbol: Entry| {
        if !symbol.is_code() {
            return;
        }
        let start = symbol.address;
        let covered = match return_addresses.binary_search(&start) {
            Ok(at) if symbol.name().is_some_and(|name| SIGNAL_RETURNS.contains(&name)) => at..at + 1,
            _ => calls_within(return_addresses, start, symbol.size),
        };
        for slot in &mut best[covered] {
            let Some(name) = symbol.name_bytes().map(String::from_utf8_lossy) else { break };
            // The innermost function; then, among aliases, the one that callers write.
            let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
            let rank = (!start, symbol.is_local, underscores, name.split('@').next().map(str::len));
            if !name.is_empty() && slot.as_ref().is_none_or(|(held, _)| rank < *held) {
                *slot = Some((rank, Symbol { name: name.into_owned(), start }));
            }
        }
    };
    for file in files {
        elf::walk(file, Table::Dynamic, NamesWanted::Few, &mut consider);
        full |= elf::walk(file, Table::Full, NamesWanted::Few, &mut consider);
    }
    Names { symbols: best.into_iter().map(|slot| slot.map(|(_, symbol)| symbol)).collect(), full }
}
