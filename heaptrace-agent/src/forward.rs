//! Passes a call on to the allocator, and reads what it asked for and got.

use core::ffi::CStr;

use heaptrace_common::probe::{Argument, Cookie};

use crate::arch::Frame;
use crate::hooks::{self, Hook};
use crate::thread;

/// What a call asks for.
#[derive(Clone, Copy)]
pub struct Request {
    pub size: u64,
    pub count: u64,
    /// The block to free or resize, or zero.
    pub block: usize,
}

impl Request {
    #[inline(always)]
    pub fn of(cookie: Cookie, frame: &Frame) -> Self {
        let argument = |which: Argument| which.index().map(|index| frame.arguments[index]);
        let count = argument(cookie.count()).unwrap_or(if cookie.has(Cookie::WORDS) {
            size_of::<usize>()
        } else {
            1
        });
        let size = (argument(cookie.size()).unwrap_or(0) as u64).saturating_mul(count as u64);
        Self { size, count: count as u64, block: argument(cookie.block()).unwrap_or(0) }
    }

    /// The block that a function has given with this result, or zero. A string's size is known only now.
    #[inline(always)]
    pub fn new_block(&mut self, cookie: Cookie, frame: &Frame, result: usize) -> usize {
        match cookie.out().index() {
            _ if cookie.has(Cookie::IN_PLACE) => {
                if result as u64 >= self.size {
                    self.block
                } else {
                    0
                }
            }
            Some(_) if result as u32 != 0 => 0,
            // SAFETY: the function has just written there.
            Some(index) => unsafe { *(frame.arguments[index] as *const usize) },
            None if cookie.has(Cookie::STRING) && result != 0 => {
                // SAFETY: the function has just made that string.
                self.size = unsafe { CStr::from_ptr(result as *const _) }.count_bytes() as u64 + 1;
                result
            }
            None => result,
        }
    }

    /// For a call that has given no block: whether it has freed the old one all the same.
    #[inline(always)]
    pub fn frees_anyway(&self, cookie: Cookie) -> bool {
        self.block != 0 && (self.size == 0 || cookie.has(Cookie::ALWAYS_FREES))
    }
}

/// It is no jump, so a function that the allocator jumps to in turn knows that it is nested.
#[inline(always)]
pub fn call(hook: &Hook, frame: &Frame) -> usize {
    core::hint::black_box(hook.call(frame.arguments))
}

/// For a call that frees or resizes `block`, unless that is zero.
#[inline(always)]
pub fn call_with(hook: &Hook, frame: &Frame, block: usize) -> usize {
    let outer = thread::this().being_freed.replace(!block);
    let result = call(hook, frame);
    thread::this().being_freed.set(outer);
    result
}

/// A helper of the allocator's has given that block to another of its functions.
#[inline(always)]
pub fn is_passed_on(frame: &Frame, block: usize) -> bool {
    thread::this().being_freed.get() == !block && hooks::is_in_allocator(frame.return_address)
}
