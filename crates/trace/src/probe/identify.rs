//! Tells which allocators a file holds, and which of its functions to trace.
//!
//! A linker drops the functions that a program does not call, and any program may have a function that
//! sounds like an allocator's. So an allocator is known by several of its names, whichever they are.

use heaptrace_binary::unwind::Table;
use heaptrace_common::probe::{Cookie, Role};
use heaptrace_os::elf::Module;
use heaptrace_profile::Note;

use super::allocator::{Allocator, Symbols};
use super::functions;
use super::paths::{NEW_HANDLER, Paths, Verdict};

type Functions<'a> = Vec<(&'a str, Cookie)>;

/// An allocator whose functions have names of their own.
struct Family {
    name: &'static str,
    cookie_of: fn(&str) -> Option<Cookie>,
    /// So many of those functions must be there.
    least: usize,
}

const FAMILIES: [Family; 4] = [
    Family { name: "tcmalloc", cookie_of: functions::gperftools, least: 3 },
    Family { name: "tcmalloc", cookie_of: functions::google_tcmalloc, least: 3 },
    Family { name: "mimalloc", cookie_of: functions::mimalloc, least: 2 },
    Family { name: "tbbmalloc", cookie_of: functions::tbbmalloc, least: 2 },
];

fn named(symbols: &Symbols, cookie_of: impl Fn(&str) -> Option<Cookie>) -> Functions<'_> {
    symbols.keys().filter_map(|name| Some((name.as_str(), cookie_of(name)?))).collect()
}

fn allocates(functions: &Functions) -> bool {
    functions.iter().any(|(_, cookie)| !cookie.is(Role::Free))
}

impl Allocator {
    /// Names the allocators, and lists their functions.
    pub(super) fn identify<'a, 'table>(
        &mut self,
        module: &Module,
        table: &dyn Fn() -> &'table Table,
        symbols: &'a Symbols,
    ) -> Functions<'a> {
        let has = |name: &str| symbols.contains_key(name);
        // glibc's loader has a small malloc of its own, whose blocks no one else frees. TBB's proxy
        // passes every call to the library that is traced.
        if has("_rtld_global") || (has("__TBB_malloc_proxy") && !has("scalable_malloc")) {
            return Vec::new();
        }
        let mut functions = self.jemalloc(symbols);
        for family in FAMILIES {
            let own = named(symbols, family.cookie_of);
            // CPython's own copy of mimalloc is inlined into its callers, so its frees would be missed.
            let is_pythons = family.name == "mimalloc" && has("PyObject_Malloc");
            if own.len() >= family.least && allocates(&own) && !is_pythons {
                self.names.push(family.name);
                functions.extend(own);
            }
        }
        self.names.dedup();
        let has_family = !self.names.is_empty();
        functions.extend(self.standard(symbols, has_family));

        // What follows needs a decoder.
        if module.architecture == object::Architecture::Arm {
            return functions;
        }
        let operators = named(symbols, functions::operator);
        let seen = functions.iter().chain(&operators).map(|(name, _)| *name).chain(["__rdl_alloc"]);
        let address = |name: &str| Some(symbols.get(name)?.start);
        let mut paths = Paths::new(module, table, seen.filter_map(address), address(NEW_HANDLER));
        let mut judge = |name: &str| paths.judge(symbols[name].clone());

        let is_alias = |name: &str| functions.iter().any(|(other, _)| address(other) == address(name));
        let operators = if has_family {
            operators
                .into_iter()
                .filter(|(name, _)| is_alias(name) || judge(name) != Verdict::Forwards)
                .collect()
        } else {
            let own = operators.into_iter().filter(|(name, _)| !is_alias(name));
            self.replaced_operators(module, own.map(|(name, cookie)| (name, cookie, judge(name))).collect())
        };
        // The compiler inlines Rust's allocator into some callers, so its own symbols would show only a part.
        if has("__rust_alloc") && judge("__rust_alloc") != Verdict::Forwards {
            self.caveats.push(Note::OwnRustAllocator { file: module.path.clone() });
        }
        [functions, operators].concat()
    }

    /// jemalloc's functions are the standard ones, under any prefix or none.
    fn jemalloc<'a>(&mut self, symbols: &'a Symbols) -> Functions<'a> {
        let has = |name: &str| symbols.contains_key(name);
        let under = |prefix: &str| named(symbols, |name| functions::standard(name.strip_prefix(prefix)?));
        let prefixes: Vec<&str> = symbols
            .keys()
            .filter_map(|name| name.strip_suffix("rallocx"))
            .filter(|prefix| has(&format!("{prefix}mallocx")) && has(&format!("{prefix}sdallocx")))
            .chain(["je_", "_rjem_"].into_iter().filter(|prefix| allocates(&under(prefix))))
            .collect();
        if !prefixes.is_empty() || has("je_arena_malloc_hard") && has("malloc") {
            self.names.push("jemalloc");
        }
        prefixes.into_iter().flat_map(under).collect()
    }

    /// `malloc`, `free` and the like.
    fn standard<'a>(&mut self, symbols: &'a Symbols, has_family: bool) -> Functions<'a> {
        let has = |name: &str| symbols.contains_key(name);
        if !has("malloc") || !has("free") {
            return Vec::new();
        }
        let is_glibc = (has("gnu_get_libc_version") || has("_int_malloc"))
            && symbols.get("__libc_malloc") == symbols.get("malloc");
        if is_glibc {
            self.names.push("glibc");
        } else if !has_family {
            self.names.push(if has("__libc_start_main") { "musl" } else { "malloc" });
        }
        named(symbols, |name| {
            functions::standard(name).map(|cookie| match name {
                "malloc" | "calloc" if is_glibc => cookie.with(Cookie::GLIBC | Cookie::LEAF),
                _ if is_glibc => cookie.with(Cookie::GLIBC),
                _ => cookie,
            })
        })
    }

    /// A `new` that may call `malloc` is not traced: with a header, or from a chunk, its blocks would
    /// be counted twice.
    fn replaced_operators<'a>(
        &mut self,
        module: &Module,
        judged: Vec<(&'a str, Cookie, Verdict)>,
    ) -> Functions<'a> {
        let (deletes, news): (Vec<_>, Vec<_>) =
            judged.into_iter().partition(|(_, cookie, _)| cookie.is(Role::Free));
        let own = |is_probed| Note::OwnOperatorNew { file: module.path.clone(), is_probed };
        // The forms that do not throw may return null without asking anyone.
        if news.iter().any(|(name, _, verdict)| *verdict == Verdict::Unclear && !name.contains("nothrow")) {
            self.caveats.push(own(false));
        }
        let news: Vec<_> =
            news.into_iter().filter(|(_, _, verdict)| *verdict == Verdict::Independent).collect();
        if news.is_empty() {
            return Vec::new();
        }
        self.names.push("operator new");
        self.caveats.push(own(true));
        let deletes = deletes.into_iter().filter(|(_, _, verdict)| *verdict != Verdict::Forwards);
        news.into_iter().chain(deletes).map(|(name, cookie, _)| (name, cookie)).collect()
    }
}
