//! The symbols that the program finds here.
//!
//! Each function ends in a jump, so the allocator or the thunk has the program for its caller.

use core::ffi::{CStr, c_char};

use crate::arch::{self, Frame, thunk};
use crate::hooks::{self, Export, Standard};
use crate::{calls, join, log, switches};

arch::define_thunks!(enter);

extern "C" fn enter(frame: &Frame, index: usize) -> usize {
    hooks::find_once(&STANDARD);
    calls::handle(hooks::get(index), frame)
}

#[inline(always)]
fn jump(address: usize, [a, b, c]: [usize; 3]) -> usize {
    // SAFETY: it is the allocator's function for these arguments, or the thunk that leads there.
    unsafe { core::mem::transmute::<usize, Export>(address)(a, b, c) }
}

/// `$is_skipped` says whether a call can go straight to the allocator while a trace samples.
macro_rules! export {
    ($($index:literal $name:ident($a:ident, $b:ident) or $fallback:ident, $is_skipped:expr;)*) => {
        static STANDARD: [Standard; [$($index),*].len()] =
            [$((name(concat!(stringify!($name), "\0")), $name, $fallback)),*];

        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($a: usize, $b: usize, c: usize) -> usize {
                let count = switches::request_count();
                if switches::is_idle(count) || (switches::is_undisturbed(count) && $is_skipped) {
                    return jump(hooks::get($index).address, [$a, $b, c]);
                }
                jump(thunk($index), [$a, $b, c])
            }
        )*
    };
}

// A function that may call another of these is never skipped, or its block would have two chances.
export! {
    0 malloc(size, b) or fail, switches::skips_block(size);
    1 free(block, b) or fail, switches::skips_free(block);
    2 calloc(count, size) or fail, count.checked_mul(size).is_some_and(switches::skips_block);
    3 realloc(block, size) or fail, hooks::get(3).is_libcs && switches::skips_free(block) && switches::skips_block(size);
    4 reallocarray(a, b) or resize_array, false;
    5 memalign(a, b) or fail, false;
    6 aligned_alloc(a, b) or fail, false;
    7 posix_memalign(a, b) or fail, false;
    8 valloc(a, b) or fail, false;
    9 pvalloc(a, b) or fail, false;
    10 free_sized(a, b) or plain_free, false;
    11 free_aligned_sized(a, b) or plain_free, false;
}

const fn name(text: &'static str) -> &'static CStr {
    let Ok(name) = CStr::from_bytes_with_nul(text.as_bytes()) else { unreachable!() };
    name
}

extern "C" fn fail(_: usize, _: usize, _: usize) -> usize {
    0
}

extern "C" fn resize_array(block: usize, count: usize, size: usize) -> usize {
    jump(hooks::get(3).address, [block, count.saturating_mul(size), 0])
}

extern "C" fn plain_free(block: usize, _: usize, _: usize) -> usize {
    jump(hooks::get(hooks::FREE).address, [block, 0, 0])
}

/// AddressSanitizer would end a program in which another library comes before its own.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

extern "C" fn construct() {
    hooks::find_once(&STANDARD);
    join::construct();
    if log::is_on() {
        log::load_unwinder();
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = log::finish;
