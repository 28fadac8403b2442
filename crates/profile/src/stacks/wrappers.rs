//! Finds the frame that asked for memory, behind the functions that only pass the request on.

use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};

use super::frame::file_name;
use super::{languages, rust};
use crate::{Frame, Site};

/// Nameless frames in a row that may count as the inside of the named wrapper that called them.
const HIDDEN_DEPTH: usize = 3;

/// Libraries that allocate only because their caller asked for something.
const RUNTIMES: &[&str] = &[
    "libc.so*",
    "libc-2.*",
    "libc.musl-*",
    "ld-linux*",
    "ld-2.*",
    "ld-musl-*",
    "libpthread*",
    "libstdc++.so*",
    "libc++.so*",
    "libc++abi.so*",
    "libstd-*.so",
    "libjemalloc*",
    "libtcmalloc*",
    "libmimalloc*",
    "libtbbmalloc*",
];
/// Growth mode sees an allocator from the inside. These are where that ends, under any prefix.
const ENTRIES: &[&str] = &[
    "malloc",
    "calloc",
    "realloc",
    "posix_memalign",
    "aligned_alloc",
    "mallocx",
    "rallocx",
    "malloc_default",
];
const ENTRY_PREFIXES: &[&str] = &["_rjem_", "je_", "tc_", "mi_", "scalable_"];
/// The last four are `std::` where the name could not be demangled.
const STANDARD_NAMESPACES: &[&str] = &[
    "std::",
    "__gnu_cxx::",
    "__cxxabiv1::",
    "alloc::",
    "core::",
    "hashbrown::",
    "_ZSt",
    "_ZNSt",
    "_ZNKSt",
    "_ZNSa",
];
/// The last two are allocator crates, whose inlined methods may be named just `alloc`.
const STANDARD_SOURCES: &[&str] = &[
    "*/include/c++/*",
    "/rustc/*",
    "/rust/deps/*",
    "*/rustlib/src/rust/*",
    "*/mimalloc-*/src/*.rs",
    "*jemallocator-*/src/*.rs",
];

struct BuiltInWrappers {
    names: HashSet<&'static str>,
    patterns: Vec<&'static str>,
}

static BUILT_IN: LazyLock<BuiltInWrappers> = LazyLock::new(|| {
    let lines = include_str!("wrappers.txt").lines().filter(|line| !line.starts_with('#'));
    let (patterns, names): (Vec<_>, Vec<_>) =
        lines.flat_map(str::split_whitespace).partition(|word| word.contains('*'));
    BuiltInWrappers { names: names.into_iter().collect(), patterns }
});

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Caller,
    /// Part of a language's library, which may call back into the program.
    Library,
    /// A listed wrapper. What it calls in its own module is part of it.
    Allocator,
    /// An allocator's own entry, or a function that the user named. All that it calls is part of it.
    Entry,
}

pub struct Wrappers<'a> {
    extra: &'a [String],
    kinds: HashMap<*const Frame, Kind>,
    owners: languages::Owners<'a>,
    /// Nameless code that some stack shows to be inside a wrapper, by module and offset.
    hidden: HashSet<(&'a str, u64)>,
}

impl<'a> Wrappers<'a> {
    /// A stripped build names a wrapper's entry at most, and a tail call can hide even that. So a
    /// nameless frame that any of `sites` shows inside a wrapper counts as one in all of them.
    pub fn learn(extra: &'a [String], sites: impl Iterator<Item = &'a Site>) -> Self {
        let mut wrappers =
            Self { extra, kinds: HashMap::default(), owners: HashMap::default(), hidden: HashSet::default() };
        for site in sites {
            let mut nameless: Vec<&Frame> = Vec::new();
            for frame in &site.frames {
                match wrappers.kind(frame) {
                    Kind::Caller if frame.function.is_none() && nameless.len() < HIDDEN_DEPTH => {
                        nameless.push(frame);
                    }
                    Kind::Allocator | Kind::Entry
                        if nameless.iter().all(|inner| inner.module == frame.module) =>
                    {
                        wrappers.hidden.extend(nameless.drain(..).filter_map(code));
                    }
                    Kind::Library if nameless.is_empty() => {}
                    _ => break,
                }
            }
        }
        wrappers
    }

    /// The index of the first frame outside wrappers, if there is one.
    pub fn caller(&mut self, frames: &'a [Arc<Frame>]) -> Option<usize> {
        let outside = frames.iter().rposition(|frame| self.kind(frame) == Kind::Entry).unwrap_or(0);
        let mut owners = std::mem::take(&mut self.owners);
        let mut callers = (outside..frames.len()).filter(|&at| {
            self.kind(&frames[at]) == Kind::Caller
                && !code(&frames[at]).is_some_and(|code| self.hidden.contains(&code))
        });
        let caller = languages::caller(frames, &mut callers, &mut owners)
            .unwrap_or_else(|| rust::caller(frames, callers));
        self.owners = owners;
        caller
    }

    fn kind(&mut self, frame: &'a Arc<Frame>) -> Kind {
        *self.kinds.entry(Arc::as_ptr(frame)).or_insert_with(|| classify(frame, self.extra))
    }
}

impl Frame {
    /// Its line is in the standard library of C++ or Rust.
    pub fn has_standard_source(&self) -> bool {
        self.file.as_deref().is_some_and(|file| STANDARD_SOURCES.iter().any(|pattern| matches(pattern, file)))
    }

    /// It is a function of a Node.js addon's own, and not of the libraries that are compiled into that.
    pub fn is_addons_own(&self) -> bool {
        let is_in_addon = self.module_name().is_some_and(|name| name.ends_with(".node"));
        is_in_addon && self.function.is_some() && !self.is_dependency() && !self.is_wrapper()
    }

    pub(super) fn is_wrapper(&self) -> bool {
        classify(self, &[]) != Kind::Caller
    }
}

fn code(frame: &Frame) -> Option<(&str, u64)> {
    frame.module.as_deref().zip(frame.offset).filter(|_| frame.function.is_none())
}

fn classify(frame: &Frame, extra: &[String]) -> Kind {
    let name = frame.function.as_deref().map(plain_name).unwrap_or_default();
    let module = frame.module_name().unwrap_or_default();
    let named_by_user = |text: &str| !text.is_empty() && extra.iter().any(|pattern| matches(pattern, text));
    let unprefixed =
        ENTRY_PREFIXES.iter().fold(&*name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
    let any = |patterns: &[&str], text: &str| patterns.iter().any(|pattern| matches(pattern, text));
    let by_offset = |pattern: &String| {
        pattern.contains("+0x") && frame.offset_labels().any(|label| matches(pattern, &label))
    };
    if frame.language().is_some() {
        let is_named =
            named_by_user(&frame.label()) || frame.file.as_deref().map(file_name).is_some_and(named_by_user);
        if is_named { Kind::Allocator } else { Kind::Caller }
    } else if ENTRIES.contains(&unprefixed)
        || named_by_user(&name)
        || named_by_user(&frame.label())
        || extra.iter().any(by_offset)
    {
        Kind::Entry
    } else if named_by_user(module) || BUILT_IN.names.contains(&*name) || any(&BUILT_IN.patterns, &name) {
        Kind::Allocator
    } else if name.ends_with("operator new")
        || name.ends_with("operator new[]")
        || is_standard(&name)
        || any(RUNTIMES, module)
        || frame.has_standard_source()
    {
        Kind::Library
    } else {
        Kind::Caller
    }
}

/// A method of Rust's `<Type as Trait>` belongs to the type's crate; for a generic or a primitive type,
/// to the trait's.
fn is_standard(name: &str) -> bool {
    let standard = |path: &str| STANDARD_NAMESPACES.iter().any(|namespace| path.starts_with(namespace));
    let Some(qualified) = name.strip_prefix('<') else { return standard(name) };
    let (owner, implemented) = match qualified.split_once(" as ") {
        Some((owner, implemented)) => (owner, Some(implemented)),
        None => (qualified.split('>').next().unwrap_or_default(), None),
    };
    let owner = owner.trim_start_matches(['<', '&']).trim_start_matches("mut ").trim_start_matches("dyn ");
    implemented.is_some_and(|name| name.contains("::GlobalAlloc>") || name.contains("::Allocator>"))
        || standard(owner)
        || (owner.starts_with('[') || !owner.contains("::")) && implemented.is_none_or(standard)
}

/// `void ns::f<int>(char) [clone .cold]` and `ns::f.isra.0` are both `ns::f`.
fn plain_name(function: &str) -> String {
    if function.starts_with('<') {
        return function.to_owned();
    }
    let mut name = String::new();
    let (mut depth, mut has_operator) = (0u32, false);
    for c in function.replace("(anonymous namespace)::", "").chars() {
        let in_operator = name.ends_with("operator");
        has_operator |= in_operator;
        match c {
            '<' if !in_operator && !name.ends_with("operator<") => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth > 0 => {}
            '(' | '.' | '@' => break,
            ' ' if !has_operator => name.clear(),
            _ => name.push(c),
        }
    }
    name.trim_end().to_owned()
}

/// Whether `text` is `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let between = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
    between
        .and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{frame, site};

    fn is_wrapper(function: &str) -> bool {
        classify(&Frame { function: Some(function.into()), ..Frame::default() }, &[]) != Kind::Caller
    }

    #[test]
    fn wrappers_are_known_in_each_spelling() {
        for function in [
            "operator new(unsigned long)",
            "operator new[](unsigned long, std::nothrow_t const&)",
            "operator new",
            "Pool::operator new(unsigned long)",
            "void std::vector<Item, std::allocator<Item> >::_M_realloc_insert<Item>(Item&&)",
            "std::basic_ostream<char>& std::operator<< <std::char_traits<char> >(std::ostream&, char const*)",
            "std::map<int, int>::operator[](int const&)",
            "xmalloc.constprop.0",
            "__rustc::__rust_alloc",
            "alloc::raw_vec::RawVec<T,A>::grow_one",
            "<alloc::vec::Vec<app::Item> as core::clone::Clone>::clone",
            "<alloc::raw_vec::RawVecInner>::finish_grow",
            "<T as alloc::string::ToString>::to_string",
            "<&mut W as core::fmt::Write>::write_str",
            "<[app::Item]>::to_vec",
            "<mimalloc::MiMalloc as core::alloc::global::GlobalAlloc>::alloc",
            "PyMem_RawMalloc",
            "Perl_safesysmalloc",
            "CRYPTO_secure_zalloc",
        ] {
            assert!(is_wrapper(function), "{function}");
        }
    }

    #[test]
    fn the_program_is_no_wrapper() {
        for function in [
            "main",
            "leak_malloc",
            "mystd::push",
            "std::vector<int, std::allocator<int> > load<int>(std::string const&)",
            "(anonymous namespace)::load(std::string)",
            "Cache::operator()(std::string const&)",
            "<app::Item as core::clone::Clone>::clone",
            "<T as app::Load>::load",
            "<app::Cache>::insert",
            "app::main::{{closure}}",
            "",
        ] {
            assert!(!is_wrapper(function), "{function}");
        }
    }

    #[test]
    fn a_stripped_wrapper_is_learnt_from_any_stack_that_shows_it() {
        let sites = [
            site(1, "py+10 PyObject_Malloc@py ask:1"),
            site(1, "py+10 py+20 main:1"),
            site(1, "ext+10 PyObject_Malloc@py main:1"),
            site(1, "app+30 std::thread::run@app"),
        ];
        let mut wrappers = Wrappers::learn(&[], sites.iter());
        let callers: Vec<_> = sites.iter().map(|site| wrappers.caller(&site.frames)).collect();
        assert_eq!(callers, [Some(2), Some(1), Some(0), Some(0)]);
    }

    #[test]
    fn what_an_allocator_calls_is_part_of_it() {
        let sites = [site(1, "os_pages_map:1 je_malloc:1 xmalloc:1 ask:1"), site(1, "refill:1 get:1 ask:1")];
        let extra = ["get".into()];
        let mut wrappers = Wrappers::learn(&extra, sites.iter());
        assert_eq!(sites.each_ref().map(|site| wrappers.caller(&site.frames)), [Some(3), Some(2)]);
    }

    #[test]
    fn the_user_names_functions_patterns_offsets_and_libraries() {
        for (pattern, spec) in [
            ("get", "get:1"),
            ("pool_*_get", "pool_a_get:1"),
            ("app+0x10", "app+10"),
            ("libp.so", "f@libp.so"),
        ] {
            assert!(classify(&frame(spec), &[pattern.into()]) != Kind::Caller, "{pattern}");
            assert!(classify(&frame("getter:1"), &[pattern.into()]) == Kind::Caller, "{pattern}");
        }
    }
}
