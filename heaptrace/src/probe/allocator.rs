//! Finds the allocator in a file by its symbols.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use heaptrace_common::probe::{Cookie, Role};
use object::read::elf::{FileHeader, Sym};
use object::{Architecture, Endianness, Object, ObjectSection, ReadCache, elf};

use super::plan::Code;
use super::{PoolFunction, Probe, functions};
use crate::symbols::{debug_file, demangle};
use crate::target::module::Module;
use crate::unwind::Table;

pub const NATIVE: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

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
    /// The functions of the pool that the file defines.
    pub pool_functions: Vec<String>,
    /// Sentences on the memory that these probes will not show.
    pub blind_spots: Vec<String>,
}

type Symbols = HashMap<String, Range<u64>>;

impl Allocator {
    /// Only a [`NATIVE`] file's probes may be attached. `is_program` allows the slower searches that only an executable is worth.
    pub fn find<'a>(module: &Module, table: &dyn Fn() -> &'a Table, pool: &Pool, is_program: bool) -> Self {
        let mut found = Self::default();
        let (mut symbols, stripped) = read_symbols(&module.file, pool);
        if stripped
            && (is_program || !pool.allocate.is_empty())
            && let Some(debug) = debug_file::find(module)
        {
            symbols.extend(read_symbols(&debug.file, pool).0);
        }
        let functions =
            if pool.allocate.is_empty() { found.identify(&symbols) } else { found.of_pool(&symbols, pool) };
        // Aliases share an address. Where one of them may throw, that decides how it is probed.
        let mut by_address: BTreeMap<u64, (&str, Cookie)> = BTreeMap::new();
        for (name, cookie) in functions {
            let kept = by_address.entry(symbols[name].start).or_insert((name, cookie));
            let rank = |(name, cookie): (&str, Cookie)| {
                (!cookie.is(Role::AllocUntilExit), name.len(), name.to_owned())
            };
            *kept = std::cmp::min_by_key(*kept, (name, cookie), |function| rank(*function));
        }
        let code = Code::new(module, table, by_address.keys().copied().collect());
        for (name, cookie) in by_address.into_values() {
            found.place(&code, name, symbols[name].clone(), cookie);
        }
        if pool.allocate.is_empty() {
            found.note_blind_spots(module, &symbols, is_program);
        }
        found
    }

    /// Names the allocators, and lists their functions.
    fn identify<'a>(&mut self, symbols: &'a Symbols) -> Vec<(&'a str, Cookie)> {
        let has = |name: &str| symbols.contains_key(name);
        // glibc's loader has a small malloc of its own, whose blocks no one else frees.
        if has("_rtld_global") {
            return Vec::new();
        }
        let jemalloc: Vec<&str> = symbols
            .keys()
            .filter_map(|name| name.strip_suffix("rallocx"))
            .filter(|prefix| has(&format!("{prefix}mallocx")) && has(&format!("{prefix}sdallocx")))
            // A linker may have dropped the functions that are not called.
            .chain(["je_", "_rjem_"].into_iter().filter(|prefix| has(&format!("{prefix}malloc"))))
            .collect();
        // CPython's own copy of mimalloc is inlined into its callers, so its frees would be missed.
        let (tcmalloc, mimalloc) = (has("tc_malloc"), has("mi_malloc") && !has("PyObject_Malloc"));
        for (name, present) in
            [("jemalloc", !jemalloc.is_empty()), ("tcmalloc", tcmalloc), ("mimalloc", mimalloc)]
        {
            self.names.extend(present.then_some(name));
        }
        let has_operators = !self.names.is_empty();
        let has_plain = has("malloc") && has("free");
        let is_glibc = has_plain
            && (has("gnu_get_libc_version") || has("_int_malloc"))
            && symbols.get("__libc_malloc") == symbols.get("malloc");
        if is_glibc {
            self.names.push("glibc");
        } else if has_plain && !has_operators {
            self.names.push(if has("__libc_start_main") { "musl" } else { "malloc" });
        }
        let prefixes =
            || ["je_", "_rjem_"].into_iter().chain(jemalloc.iter().copied()).filter(|_| !jemalloc.is_empty());
        let cookie_of = |name: &str| {
            let plain = functions::standard(name).filter(|_| has_plain).map(|cookie| match name {
                "malloc" | "calloc" if is_glibc => cookie.with(Cookie::GLIBC | Cookie::LEAF),
                _ if is_glibc => cookie.with(Cookie::GLIBC),
                _ => cookie,
            });
            plain
                .or_else(|| prefixes().find_map(|prefix| functions::standard(name.strip_prefix(prefix)?)))
                .or_else(|| functions::tcmalloc(name.strip_prefix("tc_").filter(|_| tcmalloc)?))
                .or_else(|| functions::mimalloc(name.strip_prefix("mi_").filter(|_| mimalloc)?))
                .or_else(|| functions::operator(name).filter(|_| has_operators))
        };
        symbols.keys().filter_map(|name| Some((name.as_str(), cookie_of(name)?))).collect()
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

    fn note_blind_spots(&mut self, module: &Module, symbols: &Symbols, is_program: bool) {
        let path = module.path.display();
        if symbols.contains_key("PyObject_Malloc") {
            self.blind_spots.push(
                "Python keeps objects of up to 512 bytes in pools of its own, which do not show here unless it was \
                 started with PYTHONMALLOC=malloc; --growth shows the pools growing."
                    .into(),
            );
        } else if is_program
            && self.names.iter().all(|name| *name == "glibc")
            && let Some(hidden) = hidden_allocator(&module.file)
        {
            self.blind_spots.push(format!(
                "{path} contains {hidden}, which heaptrace cannot probe, so that memory is not counted; --growth shows it."
            ));
        }
    }
}

/// The defined symbols that could matter, and whether the full table is missing.
fn read_symbols(file: &File, pool: &Pool) -> (Symbols, bool) {
    const MARKS: &[&str] = &["_rtld_global", "gnu_get_libc_version", "__libc_start_main", "PyObject_Malloc"];
    const PARTS: &[&str] = &["alloc", "free", "memalign"];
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
    let cache = ReadCache::new(file);
    let mut symbols = Symbols::new();
    let mut read = |kind| {
        let header = elf::FileHeader64::<Endianness>::parse(&cache).ok()?;
        let endian = header.endian().ok()?;
        let sections = header.sections(endian, &cache).ok()?;
        let table = sections.symbols(endian, &cache, kind).ok().filter(|table| !table.is_empty())?;
        let strings = object::read::elf::SectionHeader::data(
            sections.section(table.string_section()).ok()?,
            endian,
            &cache,
        )
        .ok()?;
        for symbol in table.iter().filter(|symbol| !symbol.is_undefined(endian)) {
            let name = strings
                .get(symbol.st_name(endian) as usize..)
                .and_then(|rest| std::ffi::CStr::from_bytes_until_nul(rest).ok());
            let Some(name) = name.and_then(|name| name.to_str().ok()) else { continue };
            // Of two functions with one name, the exported one comes later, and wins.
            if (symbol.st_type() == elf::STT_FUNC || name == MARKS[0]) && matters(name) {
                let start = symbol.st_value(endian);
                symbols.insert(name.into(), start..start.saturating_add(symbol.st_size(endian)));
            }
        }
        Some(())
    };
    let stripped = read(elf::SHT_SYMTAB).is_none();
    read(elf::SHT_DYNSYM);
    (symbols, stripped)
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

/// Recognizes an allocator with no symbols by its messages.
fn hidden_allocator(file: &File) -> Option<&'static str> {
    const MOST_BYTES: u64 = 16 << 20;
    const PIECE: u64 = 256 << 10;
    // Spelled in two halves, or heaptrace's own file would seem to contain them.
    let marks = [("jemalloc", ">: "), ("mimalloc", ": "), ("tcmalloc", ": ")]
        .map(|(name, end)| (name, [name, end].concat()));
    let cache = ReadCache::new(file);
    let elf = object::File::parse(&cache).ok()?;
    if elf.section_by_name(".go.buildinfo").is_some() {
        return Some("Go's allocator");
    }
    let (start, size) = elf.section_by_name(".rodata")?.file_range()?;
    let mut piece = vec![0; PIECE as usize + 16];
    (0..size.min(MOST_BYTES)).step_by(PIECE as usize).find_map(|offset| {
        let read = file.read_at(&mut piece, start + offset).ok()?;
        let text = &piece[..read.min((size - offset) as usize)];
        marks
            .iter()
            .find(|(_, mark)| memchr::memmem::find(text, mark.as_bytes()).is_some())
            .map(|(name, _)| *name)
    })
}
