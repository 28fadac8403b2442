//! The preloaded library: the probes, moved into the process. `docs/internals/preload.md` has the method.
//!
//! It takes nothing from the program's heap, holds no descriptor and leaves `errno` alone. `cargo xtask agent` builds it.
//!
//! A call enters in `exports`, which passes it on if `switches` allow that. Otherwise `calls` has `join` find the
//! `session`, runs the allocator's function through `forward`, and sends a record, whose stack `walk` names. Imports run
//! in that direction only. In a process that was patched while it ran, a call enters in `gate` instead.

#![no_std]
#![feature(thread_local)]

mod arch;
mod bytes;
mod calls;
mod exports;
mod forward;
#[cfg(not(target_arch = "arm"))]
mod gate;
mod hooks;
mod join;
mod linux;
mod loader;
mod lock;
mod log;
mod python;
mod requests;
mod session;
mod set;
mod stack;
mod switches;
mod thread;
mod walk;
mod walk_cache;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::trap()
}
