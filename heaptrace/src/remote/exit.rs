//! Holds a process at its exit, while its memory is still there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::ptrace::{CONTINUE, DETACH, Stop, Tracee};
use crate::target::process;

/// A signal waits for at most this long.
const POLL: Duration = Duration::from_millis(1);
/// The other threads of a process that exits are gone by then.
const THREADS_END: Duration = Duration::from_millis(500);

/// Calls `look` if the process exits before it is `cancelled`. `ready` is called once that cannot be missed.
pub fn at_exit(
    pid: u32,
    ready: impl FnOnce(),
    cancelled: impl Fn() -> bool,
    look: impl FnOnce(),
) -> Result<()> {
    let tracee = Tracee(pid);
    tracee
        .order(libc::PTRACE_SEIZE as _, libc::PTRACE_O_TRACEEXIT as _)
        .context("it cannot be held at its exit")?;
    ready();
    while !cancelled() && !tracee.is_gone() {
        match tracee.event() {
            None => std::thread::sleep(POLL),
            Some((_, libc::PTRACE_EVENT_EXIT)) => {
                let begun = Instant::now();
                while process::threads(pid).len() > 1 && begun.elapsed() < THREADS_END {
                    std::thread::sleep(POLL);
                }
                // One that was killed, as for memory, must not wait. Nor is the main thread's end always the process's.
                if process::threads(pid).len() == 1 && tracee.exit_status() != Some(libc::SIGKILL as _) {
                    look();
                }
                drop(tracee.order(DETACH, 0));
                return Ok(());
            }
            // It was continued after a stop.
            Some((libc::SIGTRAP, libc::PTRACE_EVENT_STOP)) => drop(tracee.order(CONTINUE, 0)),
            Some((_, libc::PTRACE_EVENT_STOP)) => drop(tracee.order(libc::PTRACE_LISTEN as _, 0)),
            Some((signal, _)) => drop(tracee.resume(CONTINUE, Stop::Signal(signal))),
        }
    }
    if tracee.interrupt().is_ok() && tracee.settle()? {
        drop(tracee.order(DETACH, 0));
    }
    Ok(())
}
