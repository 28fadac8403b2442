//! The allocators' functions, and where each keeps its arguments.

use std::str::FromStr;

use heaptrace_common::probe::{Cookie, Function, Role};
use serde::{Deserialize, Serialize};

const fn alloc(function: Function, size: u8) -> Cookie {
    Cookie::new(Role::Alloc, function).with_size(size)
}

const MALLOC: Cookie = alloc(Function::Malloc, 0);
const CALLOC: Cookie = alloc(Function::Calloc, 1).with_count(0);
const REALLOC: Cookie = alloc(Function::Realloc, 1).with_block(0);
const REALLOC_ARRAY: Cookie = alloc(Function::Realloc, 2).with_count(1).with_block(0);
const MEMALIGN: Cookie = alloc(Function::Memalign, 1);
const FREE: Cookie = Cookie::new(Role::Free, Function::Free).with_block(0);

/// A return probe would break an exception that passes through the function.
const fn throwing(cookie: Cookie) -> Cookie {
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
        ("_Znwm" | "_Znam", rest) => (throwing(MALLOC), rest),
        ("_ZdlP" | "_ZdaP", rest) => (FREE, rest.strip_prefix("vm").or(rest.strip_prefix('v'))?),
        _ => return None,
    };
    // The last two are the hint that Google's tcmalloc takes, in its new and its old spelling.
    let ends = ["N8tcmalloc10hot_cold_tE", "12__hot_cold_t", "RKSt9nothrow_t", "St11align_val_t"];
    without_ends(rest, &ends).is_empty().then_some(cookie)
}

/// Takes off each of `ends` in turn, if it is there.
fn without_ends<'a>(name: &'a str, ends: &[&str]) -> &'a str {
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

/// The functions of Google's tcmalloc. Those that also return a size have the block in the usual register.
pub fn google_tcmalloc(name: &str) -> Option<Cookie> {
    // Clang's -fsanitize=alloc-token calls a copy for each partition, such as `__alloc_token_1_malloc`.
    if let Some((_, plain)) = name.strip_prefix("__alloc_token_").and_then(|rest| rest.split_once('_')) {
        return standard(plain).or_else(|| operator(plain)).or_else(|| google_tcmalloc(plain));
    }
    let Some(name) = name.strip_prefix("TCMallocInternal") else {
        return match without_ends(name, &["_nothrow", "_hot_cold", "_aligned"]) {
            "__size_returning_new" | "tcmalloc_size_returning_operator_new" => Some(throwing(MALLOC)),
            _ => None,
        };
    };
    match without_ends(name, &["Nothrow", "HotCold", "Aligned", "Sized", "Aligned"]) {
        "New" | "NewArray" | "SizeReturningNew" => Some(throwing(MALLOC)),
        "Free" | "Cfree" | "Delete" | "DeleteArray" => Some(FREE),
        "AllocAtLeast" => Some(MALLOC),
        "AlignedAlloc" | "AlignedAllocAtLeast" => Some(MEMALIGN),
        "PosixMemalign" => standard("posix_memalign"),
        plain => standard(&plain.to_ascii_lowercase()),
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
    if let Some(name) = name.strip_prefix("heap_").or_else(|| name.strip_prefix("theap_")) {
        // `mi_heap_new` makes a heap.
        let cookie = match name.strip_prefix("alloc_") {
            Some(new) => mimalloc_allocating(new),
            None => mimalloc_allocating(name).filter(|_| name != "new"),
        };
        return after_one_argument(cookie?);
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

/// Whether a function of this name is traced in the file that defines it.
pub fn of_any_allocator(name: &str) -> bool {
    let plain = ["__libc_", "je_", "_rjem_"].iter().find_map(|prefix| name.strip_prefix(prefix));
    let families = [operator, gperftools, google_tcmalloc, tbbmalloc, mimalloc];
    standard(plain.unwrap_or(name)).is_some() || families.iter().any(|cookie_of| cookie_of(name).is_some())
}

/// A function of a custom pool, written `NAME` or `NAME:ARGUMENT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolFunction {
    pub name: String,
    /// The position of the size, or of the block to free, counting from one.
    pub argument: u8,
}

impl PoolFunction {
    /// A pool may throw, or switch stacks under a coroutine, so it gets no return probe.
    pub(super) fn allocates(&self) -> Cookie {
        throwing(MALLOC).with_size(self.argument - 1)
    }

    pub(super) fn frees(&self) -> Cookie {
        FREE.with_block(self.argument - 1)
    }
}

impl FromStr for PoolFunction {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbered =
            text.rsplit_once(':').and_then(|(name, number)| Some((name, number.parse::<u64>().ok()?)));
        match numbered.unwrap_or((text, 1)) {
            (name, argument @ 1..=4) if !name.is_empty() => {
                Ok(Self { name: name.into(), argument: argument as u8 })
            }
            _ => Err("write NAME, or NAME:N where N is the argument's position from 1 to 4".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_operators_are_not_allocators() {
        for name in ["_Znwm", "_ZnamSt11align_val_tRKSt9nothrow_t", "_ZdlPv", "_ZdaPvmSt11align_val_t"] {
            assert!(operator(name).is_some(), "{name}");
        }
        for name in ["_ZnwmPv", "_ZdlPvS_", "_ZnwmR5Arena", "_Znwm.cold", "_Z"] {
            assert!(operator(name).is_none(), "{name}");
        }
    }

    #[test]
    fn functions_that_only_sound_like_an_allocators_are_left_alone() {
        let names = "mi_heap_new mi_heap_free mi_theap_free mi_heap_delete mi_malloc_size mi_malloc_usable_size \
                     mi_free_generic_local mi_malloc.part.0 mi_heap_recalloc_sized tc_new_filter tc_malloc_size \
                     TCMallocInternalMallocSize TCMallocInternalMallocTrim TCMallocInternalNew.cold scalable_msize";
        assert_eq!(names.split(' ').filter(|name| of_any_allocator(name)).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn pool_functions_parse() {
        let parse = |text: &str| text.parse().map(|f: PoolFunction| (f.name, f.argument)).ok();
        assert_eq!(parse("Pool::get:2"), Some(("Pool::get".into(), 2)));
        assert_eq!(parse("Pool::get"), Some(("Pool::get".into(), 1)));
        assert_eq!([parse("get:0"), parse("get:5"), parse(":1")], [None, None, None]);
    }
}
