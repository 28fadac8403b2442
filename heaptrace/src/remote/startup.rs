//! Catches a command once its loader has mapped its libraries, and before any of their code has run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::ptrace::{CONTINUE, OPTIONS, Stop, TO_SYSTEM_CALL, Tracee};
use super::{Halted, arch};

/// It belongs to the thread that made it, whose exit lets the command go.
pub struct Startup(Tracee);

impl Startup {
    /// The child has not yet run its command.
    pub fn seize(pid: u32) -> Result<Self> {
        let seized = Tracee(pid).order(libc::PTRACE_SEIZE as _, OPTIONS);
        seized
            .map(|()| Self(Tracee(pid)))
            .context("the command cannot be stopped, which takes CAP_SYS_PTRACE")
    }

    /// Waits for its next program. `None` if it exits, the trace is `given_up`, or none has begun in `time`.
    pub fn wait(&self, given_up: &AtomicBool, time: Duration) -> Result<Option<Halted>> {
        /// For a program that shows none of the signs. A loader takes about twenty for each library.
        const MOST_STOPS: u32 = 50_000;
        let (tracee, mut stops, mut idle) = (self.0, None, 0);
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        let since = Instant::now();
        while !given_up.load(Relaxed) && (stops.is_some() || since.elapsed() < time) {
            let Some(stop) = tracee.stop() else {
                idle += 1;
                if idle > 100 && tracee.is_gone() {
                    break;
                }
                std::thread::sleep(Duration::from_micros(idle.min(1000)));
                continue;
            };
            (stops, idle) = (if stop == Stop::Exec { Some(0) } else { stops.map(|stops| stops + 1) }, 0);
            if stop == Stop::SystemCall
                && stops.is_some()
                && (stops > Some(MOST_STOPS) || is_loaded(tracee.registers()?.system_call()))
            {
                return Halted::with(tracee.0, Some(tracee)).map(Some);
            }
            tracee.resume(if stops.is_some() { TO_SYSTEM_CALL } else { CONTINUE }, stop)?;
        }
        Ok(None)
    }
}

/// The thread's storage is set up, or relocations are sealed, only when every library is there.
fn is_loaded((number, arguments): (u64, [u64; 6])) -> bool {
    let seals = number == libc::SYS_mprotect as u64 && arguments[2] == libc::PROT_READ as u64;
    let later =
        [libc::SYS_set_tid_address, libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask, libc::SYS_clone];
    seals || arch::sets_thread_pointer(number, arguments[0]) || later.contains(&(number as _))
}
