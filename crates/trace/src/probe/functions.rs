//! The functions that only probes can reach: those of allocators that are always linked in, and of pools.

use std::str::FromStr;

use heaptrace_common::functions::{FREE, MALLOC, MEMALIGN, throwing, without_ends};
pub use heaptrace_common::functions::{gperftools, mimalloc, operator, standard, tbbmalloc};
use heaptrace_common::probe::Cookie;
use serde::{Deserialize, Serialize};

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
        let names = "mi_heap_new mi_heap_free mi_theap_free mi_heap_collect mi_malloc_size mi_malloc_usable_size \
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
