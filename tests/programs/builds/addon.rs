//! An addon for Node.js, whose one export is a function that leaks.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

type Handle = *mut c_void;

unsafe extern "C" {
    fn napi_create_function(
        environment: Handle,
        name: *const c_char,
        length: usize,
        function: extern "C" fn(Handle, Handle) -> Handle,
        data: Handle,
        result: *mut Handle,
    ) -> i32;
}

#[inline(never)]
fn remember() {
    let block = Vec::<u8>::with_capacity(70_001); // leaks
    std::mem::forget(std::hint::black_box(block));
}

extern "C" fn keep(_environment: Handle, _call: Handle) -> Handle {
    remember();
    null_mut()
}

#[unsafe(no_mangle)]
extern "C" fn napi_register_module_v1(environment: Handle, _exports: Handle) -> Handle {
    let mut function = null_mut();
    // SAFETY: the environment is the one that Node.js gave, and a function may have no name.
    unsafe { napi_create_function(environment, null(), 0, keep, null_mut(), &mut function) };
    function
}
