//! Uses each method of the global allocator 200 times with each layout, and frees half of the blocks.
//!
//! The allocator is the feature's, or with `--cfg bump` one that maps its own memory, or with
//! `--cfg counting` a wrapper of the system's.

use std::alloc::{Layout, alloc, alloc_zeroed, dealloc, realloc};
use std::hint::black_box;
use std::io::Read;

#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[cfg(any(bump, counting))]
mod own {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static mut SPACE: [u8; 64 << 20] = [0; _];

    struct Own(AtomicUsize);

    #[global_allocator]
    static ALLOCATOR: Own = Own(AtomicUsize::new(0));

    // SAFETY: no two blocks overlap, and the program asks for less than there is.
    unsafe impl GlobalAlloc for Own {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            let used = self.0.fetch_add(layout.size() + layout.align(), Relaxed);
            #[cfg(counting)]
            return unsafe { System.alloc(layout) };
            #[cfg(bump)]
            return (&raw mut SPACE).cast::<u8>().map_addr(|at| (at + used).next_multiple_of(layout.align()));
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            #[cfg(counting)]
            unsafe {
                System.dealloc(block, layout)
            }
        }
    }
}

#[inline(never)]
fn work(size: usize, align: usize) {
    let [layout, small] = [size, 64].map(|size| Layout::from_size_align(size, align).unwrap());
    for round in 0..200 {
        // SAFETY: no layout is empty, and each block is freed with its own.
        unsafe {
            let resized = realloc(black_box(alloc(small)), small, size);
            for block in black_box([alloc(layout), alloc_zeroed(layout), resized]) {
                block.write_bytes(1, size);
                if round % 2 == 1 {
                    dealloc(black_box(block), layout);
                }
            }
        }
    }
}

fn main() {
    // Both streams get their buffers now.
    let mut input = std::io::stdin();
    println!("ready");
    input.read_exact(&mut [0]).unwrap();
    for (size, align) in black_box([(24, 8), (20_000, 8), (256, 128)]) {
        work(size, align);
    }
    println!("done");
    let _ = input.read(&mut [0]);
}
