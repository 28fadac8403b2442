//! The probes. `cargo xtask probes` builds them into the objects that heaptrace embeds.
//!
//! A uprobe program can be preempted, so nothing here uses per-CPU memory as scratch space, and
//! every counter is added to atomically.

#![cfg_attr(target_arch = "bpf", no_std, no_main, feature(asm_experimental_arch))]

cfg_select! {
    target_arch = "bpf" => {
        mod arch;
        mod calls;
        mod copy;
        mod faults;
        mod gate;
        mod growth;
        mod kernel;
        mod processes;
        mod maps;
        mod moves;
        mod pending;
        mod python;
        mod returns;
        mod runtime;
        mod string;
        mod thread;
        mod walk;

        /// The helpers that read memory are open only to GPL-compatible programs.
        #[unsafe(link_section = "license")]
        #[unsafe(no_mangle)]
        static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

        /// The verifier refuses a program that could reach this loop.
        #[panic_handler]
        fn panic(_: &core::panic::PanicInfo) -> ! {
            loop {}
        }
    }
    _ => {
        fn main() -> std::process::ExitCode {
            eprintln!("these programs run in the kernel; build them with `cargo xtask probes`");
            std::process::ExitCode::FAILURE
        }
    }
}
