//! The sizes of the live blocks, in memory of the library's own.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::ManuallyDrop;

use hashbrown::HashTable;

use crate::linux;

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub requested: u64,
    pub usable: u64,
}

/// By a block's complement, which is no pointer to it. A forked child's may be half written, so none is ever dropped.
pub struct Sizes(ManuallyDrop<HashTable<(usize, Size)>>);

fn hash(complement: usize) -> u64 {
    heaptrace_common::mix(0, complement as u64)
}

impl Sizes {
    pub const fn new() -> Self {
        Self(ManuallyDrop::new(HashTable::new()))
    }

    /// With no memory to grow into, the block's free will be marked as that of an unknown one.
    pub fn insert(&mut self, block: usize, size: Size) {
        if self.0.try_reserve(1, |it| hash(it.0)).is_ok() {
            self.0.entry(hash(!block), |it| it.0 == !block, |it| hash(it.0)).insert((!block, size));
        }
    }

    pub fn remove(&mut self, block: usize) -> Option<Size> {
        let ((_, size), _) = self.0.find_entry(hash(!block), |it| it.0 == !block).ok()?.remove();
        Some(size)
    }
}

/// Only that table uses it.
#[global_allocator]
static PAGES: Pages = Pages;

struct Pages;

// SAFETY: each block is a mapping of its own, and the table asks for no larger alignment than a page's.
unsafe impl GlobalAlloc for Pages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        linux::allocate(layout.size()).unwrap_or(0) as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller is done with it.
        unsafe { linux::unmap(block.addr(), layout.size()) }
    }
}
