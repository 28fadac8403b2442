//! Finds the allocator in a file by its symbols.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;

use heaptrace_binary::code::Code;
use heaptrace_binary::symbols::{demangle, elf};
use heaptrace_binary::unwind::Table;
use heaptrace_common::probe::{Cookie, Role};
use heaptrace_os::elf::Module;
use heaptrace_profile::Note;
use object::Architecture;

use super::{PoolFunction, Probe, paths};

/// The functions of a custom pool, which are traced in place of any allocator's.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Pool {
    pub allocate: Vec<PoolFunction>,
    pub free: Vec<PoolFunction>,
}

/// What a file has to offer a trace.
#[derive(Debug, Default)]
pub struct Allocator {
    pub names: Vec<&'static str>,
    /// The functions that can end a block's life, which stay probed while a trace is off.
    pub releasing: Vec<Probe>,
    pub allocating: Vec<Probe>,
    /// The functions that only a return probe can trace.
    pub undecodable: Vec<String>,
    /// What the probes are in, by address.
    pub(super) functions: Vec<Function>,
    /// The functions of the pool that the file defines.
    pub pool_functions: Vec<String>,
    /// The memory that these probes will not show.
    pub caveats: Vec<Note>,
}

#[derive(Debug)]
pub(super) struct Function {
    /// The symbols of its address, with the one to show first.
    pub names: Vec<String>,
    pub range: Range<u64>,
    pub cookie: Cookie,
}

pub(super) type Symbols = HashMap<String, Range<u64>>;

impl Allocator {
    /// Only a native file's probes may be attached. `is_program` allows the slower searches that only an executable is worth.
    pub fn find<'a>(module: &Module, table: &dyn Fn() -> &'a Table, pool: &Pool, is_program: bool) -> Self {
        let mut found = Self::default();
        let (mut symbols, stripped) = read_symbols(&module.file, pool);
        if stripped
            && (is_program || !pool.allocate.is_empty())
            && let Some(debug) = heaptrace_binary::debug_files::find(module)
        {
            symbols.extend(read_symbols(&debug.file, pool).0);
        }
        let functions = match pool.allocate.is_empty() {
            true => found.identify(module, table, &symbols),
            false => found.of_pool(&symbols, pool),
        };
        // Aliases share an address. Where one of them may throw, that decides how it is probed.
        let mut by_address: BTreeMap<u64, (&str, Cookie)> = BTreeMap::new();
        // 32-bit arm has no probes to place.
        for &(name, cookie) in functions.iter().filter(|_| module.architecture != Architecture::Arm) {
            let kept = by_address.entry(symbols[name].start).or_insert((name, cookie));
            let rank = |(name, cookie): (&str, Cookie)| {
                (!cookie.is(Role::AllocUntilExit), name.len(), name.to_owned())
            };
            *kept = std::cmp::min_by_key(*kept, (name, cookie), |function| rank(*function));
        }
        let code = Code::new(module, table, by_address.keys().copied().collect());
        for (name, cookie) in by_address.into_values() {
            let range = code.extent(symbols[name].clone());
            found.place(&code, name, range.clone(), cookie);
            let aliases =
                functions.iter().map(|(alias, _)| *alias).filter(|it| symbols[*it].start == range.start);
            let names = std::iter::once(name).chain(aliases).map(String::from).collect();
            found.functions.push(Function { names, range, cookie });
        }
        if pool.allocate.is_empty() {
            found.note_unseen_heaps(module, &symbols, is_program, stripped);
        }
        found
    }

    fn of_pool<'a>(&mut self, symbols: &'a Symbols, pool: &Pool) -> Vec<(&'a str, Cookie)> {
        let allocating = pool.allocate.iter().map(|function| (function, function.allocates()));
        let mut functions = Vec::new();
        for (function, cookie) in
            allocating.chain(pool.free.iter().map(|function| (function, function.frees())))
        {
            for symbol in symbols.keys().filter(|symbol| is_named(symbol, &function.name)) {
                functions.push((symbol.as_str(), cookie));
                self.pool_functions.push(function.name.clone());
            }
        }
        self.names.extend((!functions.is_empty()).then_some("custom pool"));
        functions
    }
}

/// The defined symbols that could matter, and whether the full table is missing.
fn read_symbols(file: &File, pool: &Pool) -> (Symbols, bool) {
    const LOADER: &str = "_rtld_global";
    const MARKS: &[&str] = &[
        LOADER,
        "gnu_get_libc_version",
        "__libc_start_main",
        "PyObject_Malloc",
        "zend_mm_startup",
        paths::NEW_HANDLER,
    ];
    const PARTS: &[&str] = &["alloc", "free", "memalign", "size_returning"];
    const STARTS: &[&str] = &["tc_", "mi_", "_Zn", "_Zd"];
    let matters = |name: &str| {
        if pool.allocate.is_empty() {
            let plain = !name.starts_with("_Z")
                && !name.starts_with("_R")
                && PARTS.iter().any(|part| name.contains(part));
            return plain || MARKS.contains(&name) || STARTS.iter().any(|start| name.starts_with(start));
        }
        pool.allocate.iter().chain(&pool.free).any(|function| is_named(name, &function.name))
    };
    let mut symbols = Symbols::new();
    let mut consider = |symbol: elf::Entry| {
        let Some(name) = symbol.name() else { return };
        let name = if pool.allocate.is_empty() { without_rustc_crate(name) } else { name };
        // Of two functions with one name, the exported one comes later, and wins.
        if (symbol.kind == elf::Kind::Function || name == LOADER) && matters(name) {
            symbols.insert(name.into(), symbol.range());
        }
    };
    let stripped = !elf::walk(file, elf::Table::Full, elf::NamesWanted::Most, &mut consider);
    elf::walk(file, elf::Table::Dynamic, elf::NamesWanted::Most, &mut consider);
    (symbols, stripped)
}

/// `_RNvCs1234_7___rustc12___rust_alloc` is the `__rust_alloc` of older compilers.
fn without_rustc_crate(symbol: &str) -> &str {
    let plain =
        symbol.strip_prefix("_RNvC").and_then(|rest| rest.split_once("_7___rustc")?.1.split_once('_'));
    plain.map_or(symbol, |(_length, name)| name)
}

/// By its symbol, or by its C++ or Rust name without the parameters. A compiler's clone of a function
/// (`.cold`, `.isra.0`) is not it: the arguments may have moved.
fn is_named(symbol: &str, name: &str) -> bool {
    let last = name.rsplit("::").next().unwrap_or(name);
    let is_clone = [".cold", ".isra", ".part", ".constprop"].iter().any(|mark| symbol.contains(mark));
    symbol == name
        || (symbol.contains(last)
            && !is_clone
            && demangle(symbol)
                .strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('(')))
}
