//! The allocators' functions, and where each keeps its arguments.

use crate::probe::{Cookie, Function, Role};

const fn alloc(function: Function, size: u8) -> Cookie {
    Cookie::new(Role::Alloc, function).with_size(size)
}

pub const MALLOC: Cookie = alloc(Function::Malloc, 0);
const CALLOC: Cookie = alloc(Function::Calloc, 1).with_count(0);
const REALLOC: Cookie = alloc(Function::Realloc, 1).with_block(0);
const REALLOC_ARRAY: Cookie = alloc(Function::Realloc, 2).with_count(1).with_block(0);
pub const MEMALIGN: Cookie = alloc(Function::Memalign, 1);
pub const FREE: Cookie = Cookie::new(Role::Free, Function::Free).with_block(0);

/// A return probe would break an exception that passes through the function.
pub const fn throwing(cookie: Cookie) -> Cookie {
    cookie.with_role(Role::AllocUntilExit)
}

/// The C functions, which an allocator may export with a prefix. `name` is without it.
pub fn standard(name: &str) -> Option<Cookie> {
    Some(match name {
        "malloc" | "mallocx" => MALLOC,
        "calloc" => CALLOC,
        "realloc" | "rallocx" => REALLOC,
        "reallocf" => REALLOC.with(Cookie::ALWAYS_FREES),
        "xallocx" => REALLOC.with(Cookie::IN_PLACE),
        "reallocarray" => REALLOC_ARRAY,
        "memalign" | "aligned_alloc" => MEMALIGN,
        "posix_memalign" => alloc(Function::PosixMemalign, 2).with_out(0),
        "valloc" | "pvalloc" => alloc(Function::Valloc, 0),
        "free" | "free_sized" | "free_aligned_sized" | "dallocx" | "sdallocx" | "sdallocx_noflags" => FREE,
        _ => return None,
    })
}

/// `operator new` and `operator delete`, but not their placement forms.
pub fn operator(name: &str) -> Option<Cookie> {
    let (cookie, rest) = match name.split_at_checked(5)? {
        ("_Znwm" | "_Znam" | "_Znwj" | "_Znaj", rest) => (throwing(MALLOC), rest),
        ("_ZdlP" | "_ZdaP", rest) => (FREE, rest.strip_prefix('v')?.trim_start_matches(['m', 'j'])),
        _ => return None,
    };
    // The last two are the hint that Google's tcmalloc takes, in its new and its old spelling.
    let ends = ["N8tcmalloc10hot_cold_tE", "12__hot_cold_t", "RKSt9nothrow_t", "St11align_val_t"];
    without_ends(rest, &ends).is_empty().then_some(cookie)
}

/// Takes off each of `ends` in turn, if it is there.
pub fn without_ends<'a>(name: &'a str, ends: &[&str]) -> &'a str {
    ends.iter().fold(name, |name, end| name.strip_suffix(end).unwrap_or(name))
}

/// The functions of gperftools' tcmalloc.
pub fn gperftools(name: &str) -> Option<Cookie> {
    let name = name.strip_prefix("tc_")?;
    match without_ends(name, &["_nothrow", "_aligned", "_sized"]) {
        "malloc_skip_new_handler" => Some(MALLOC),
        "new" | "newarray" => Some(throwing(MALLOC)),
        "cfree" | "delete" | "deletearray" => Some(FREE),
        _ => standard(name),
    }
}

/// The functions of TBB's allocator. Its proxy for `malloc` and `operator new` calls only these.
pub fn tbbmalloc(name: &str) -> Option<Cookie> {
    match name.strip_prefix("scalable_").or_else(|| name.strip_prefix("__TBB_malloc_safer_"))? {
        "aligned_malloc" => Some(alloc(Function::Memalign, 0)),
        "aligned_realloc" => Some(REALLOC),
        "aligned_free" => Some(FREE),
        plain => standard(plain),
    }
}

/// mimalloc's functions.
pub fn mimalloc(name: &str) -> Option<Cookie> {
    let name = name.strip_prefix("mi_")?;
    // A `theap` is one thread's part of a heap, and is not what a program destroys.
    let on_heap = if name.starts_with("heap_") { Cookie::ON_HEAP } else { 0 };
    if let Some(name) = name.strip_prefix("heap_").or_else(|| name.strip_prefix("theap_")) {
        // `mi_heap_new` makes a heap.
        let cookie = match name.strip_prefix("alloc_") {
            Some(new) => mimalloc_allocating(new),
            None => mimalloc_allocating(name).filter(|_| name != "new"),
        };
        return match name {
            "destroy" if on_heap != 0 => Some(FREE.with(on_heap | Cookie::ALWAYS_FREES)),
            "delete" if on_heap != 0 => Some(FREE.with(on_heap)),
            _ => after_one_argument(cookie?).map(|cookie| cookie.with(on_heap)),
        };
    }
    match without_ends(name, &["_nonnull", "_local", "_small", "_aligned", "_size", "_sized", "_aligned"]) {
        "free" | "cfree" | "ufree" => Some(FREE),
        _ => mimalloc_allocating(name),
    }
}

fn mimalloc_allocating(name: &str) -> Option<Cookie> {
    let has_old_size = name.ends_with("_sized");
    Some(match without_ends(name, &["_nothrow", "_sized", "_at", "_aligned", "_small", "_reserve"]) {
        "rezalloc" if has_old_size => REALLOC.with_size(2),
        "recalloc" if has_old_size => REALLOC_ARRAY.with_count(2).with_size(3),
        "zalloc" | "umalloc" | "uzalloc" => MALLOC,
        "wmalloc" | "wzalloc" => MALLOC.with(Cookie::WORDS),
        "mallocn" | "ucalloc" => CALLOC,
        "rezalloc" | "urealloc" | "expand" => REALLOC,
        "reallocn" | "recalloc" => REALLOC_ARRAY,
        "new" => throwing(MALLOC),
        "new_n" => throwing(CALLOC),
        // Their allocation is inlined, so no other probe sees it.
        "strdup" | "strndup" => Cookie::new(Role::Alloc, Function::Malloc).with(Cookie::STRING),
        plain => return standard(plain).filter(|cookie| !cookie.is(Role::Free)),
    })
}

/// The same function with another argument before its own. `None` if a probe could not read them all.
fn after_one_argument(cookie: Cookie) -> Option<Cookie> {
    let arguments = [cookie.size(), cookie.count(), cookie.block(), cookie.out()];
    let setters = [Cookie::with_size, Cookie::with_count, Cookie::with_block, Cookie::with_out];
    arguments.into_iter().zip(setters).try_fold(cookie, |cookie, (argument, set)| match argument.index() {
        Some(index) => (index < 3).then(|| set(cookie, index as u8 + 1)),
        None => Some(cookie),
    })
}
