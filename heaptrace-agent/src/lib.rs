//! The preloaded library: the probes, moved into the process. `docs/preload.md` has the method.
//!
//! It allocates nothing, holds no descriptor and leaves `errno` alone. `cargo xtask agent` builds it.

#![no_std]
#![feature(thread_local)]

mod arch;
mod bytes;
mod calls;
mod exports;
mod hooks;
mod linux;
mod lock;
mod log;
mod paths;
mod python;
mod ring;
mod session;
mod set;
mod stack;
mod thread;
mod walk;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::trap()
}
