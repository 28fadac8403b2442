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
    let rest = rest.strip_prefix("St11align_val_t").unwrap_or(rest);
    matches!(rest, "" | "RKSt9nothrow_t").then_some(cookie)
}

/// tcmalloc's own functions, without `tc_`.
pub fn tcmalloc(name: &str) -> Option<Cookie> {
    match name {
        "malloc_skip_new_handler" => Some(MALLOC),
        "cfree" => Some(FREE),
        _ if name.contains('.') => None,
        _ if name.starts_with("new") => Some(throwing(MALLOC)),
        _ if name.starts_with("delete") => Some(FREE),
        _ => standard(name),
    }
}

/// mimalloc's own functions, without `mi_`.
pub fn mimalloc(name: &str) -> Option<Cookie> {
    let plain =
        ["_aligned_at", "_aligned", "_small"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    Some(match plain {
        "zalloc" => MALLOC,
        "mallocn" => CALLOC,
        "rezalloc" | "expand" => REALLOC,
        "reallocn" | "recalloc" => REALLOC_ARRAY,
        "free_size" => FREE,
        "new" | "new_nothrow" | "new_aligned_nothrow" => throwing(MALLOC),
        "new_n" => throwing(CALLOC),
        // Their allocation is inlined, so no other probe sees it.
        "strdup" | "strndup" | "heap_strdup" | "heap_strndup" => {
            Cookie::new(Role::Alloc, Function::Malloc).with(Cookie::STRING)
        }
        // These take a heap first.
        "heap_malloc" | "heap_zalloc" => MALLOC.with_size(1),
        "heap_calloc" | "heap_mallocn" => CALLOC.with_count(1).with_size(2),
        "heap_realloc" | "heap_rezalloc" => REALLOC.with_block(1).with_size(2),
        "heap_reallocf" => REALLOC.with_block(1).with_size(2).with(Cookie::ALWAYS_FREES),
        "heap_alloc_new" => throwing(MALLOC).with_size(1),
        "heap_alloc_new_n" => throwing(CALLOC).with_count(1).with_size(2),
        "heap_reallocn" | "heap_recalloc" => REALLOC_ARRAY.with_block(1).with_count(2).with_size(3),
        _ => return standard(plain),
    })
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
    fn pool_functions_parse() {
        let parse = |text: &str| text.parse().map(|f: PoolFunction| (f.name, f.argument)).ok();
        assert_eq!(parse("Pool::get:2"), Some(("Pool::get".into(), 2)));
        assert_eq!(parse("Pool::get"), Some(("Pool::get".into(), 1)));
        assert_eq!([parse("get:0"), parse("get:5"), parse(":1")], [None, None, None]);
    }
}
