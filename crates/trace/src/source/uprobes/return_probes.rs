//! Decides which functions get a return probe.
//!
//! A return probe replaces its function's return address. The kernel kills a thread that enters one on a higher
//! stack while another is pending, and nothing can unwind past it. So results are read at exits, and unless the user
//! asks, only a function whose exits cannot be proven gets one.

use heaptrace_os::process::Status;

use super::attach::Method;
use super::probes::Cover;
use crate::probe::ReturnProbe;
use crate::recording::{MappedFile, Process};
use crate::source::bpf::host;

/// With these, a signal handler that interrupts an allocator can change stacks or unwind through the call.
const UNSAFE_IN_HANDLERS: [&str; 8] = [
    "sigaltstack",
    "swapcontext",
    "setcontext",
    "jump_fcontext",
    "backtrace",
    "pthread_exit",
    "pthread_setcanceltype",
    "_ULx86_64_step",
];

/// The functions of `file` up to the result get one, where the trace would allow those up to `wanted`.
pub fn allowed(
    wanted: Option<ReturnProbe>,
    (method, cover): (Method, Cover),
    file: &MappedFile,
    processes: &[&Process],
) -> Option<ReturnProbe> {
    let is_needed = || file.allocator.probes().any(|probe| probe.return_probe == ReturnProbe::Needed);
    match cover {
        Cover::Everyone | Cover::Selected => None,
        _ if wanted == Some(ReturnProbe::OnRequest) => wanted,
        // Two of tracefs's return probes on one function can corrupt the kernel.
        Cover::Processes if method == Method::Links && is_needed() => wanted.filter(|_| {
            host::check_return_probes(None).is_ok() && processes.iter().all(|it| can_bear_one(it))
        }),
        _ => None,
    }
}

fn can_bear_one(process: &Process) -> bool {
    let is_at_risk = |file: &MappedFile| {
        // The C library defines these functions, up to glibc 2.33 partly in a file of their own.
        let name = file.module.path.file_name().unwrap_or_default().as_encoded_bytes();
        let is_libc = name.starts_with(b"libpthread") || !file.allocator.names.is_empty();
        (file.module.is_program() || !is_libc) && file.module.links_to(&UNSAFE_IN_HANDLERS)
    };
    // A command that has yet to start has no files to judge by.
    process.code.files().next().is_some()
        && !process.code.files().any(|file| is_at_risk(file))
        && Status::read(process.pid).is_ok_and(|status| host::check_return_probes(Some(&status)).is_ok())
}
