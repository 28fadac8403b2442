//! Catches a command once its loader has mapped its libraries, and before any of their code has run.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Halted, arch};
use crate::ptrace::{CONTINUE, OPTIONS, TO_SYSTEM_CALL, Tracee, Trap};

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
        let since = Instant::now();
        let is_over = || given_up.load(Relaxed) || since.elapsed() > time;
        let mut stops = 0..MOST_STOPS;
        let is_there = self.run(CONTINUE, is_over, |stop| stop == Trap::Exec)?
            && self.run(
                TO_SYSTEM_CALL,
                || given_up.load(Relaxed),
                |stop| {
                    let is_loaded =
                        || self.0.registers().is_ok_and(|registers| is_loaded(registers.system_call()));
                    stop == Trap::SystemCall && (stops.next().is_none() || is_loaded())
                },
            )?;
        self.halt_if(is_there)
    }

    /// Waits, for a second at most, for the first system call after the word at `address` has been set.
    pub fn wait_for_word(&self, given_up: &AtomicBool, address: u64) -> Result<Option<Halted>> {
        let (since, memory, mut word) =
            (Instant::now(), File::open(format!("/proc/{}/mem", self.0.0))?, [0; 8]);
        let is_over = || given_up.load(Relaxed) || since.elapsed() > Duration::from_secs(1);
        let is_set = |stop| {
            stop == Trap::SystemCall && memory.read_exact_at(&mut word, address).is_ok() && word != [0; 8]
        };
        self.halt_if(self.run(TO_SYSTEM_CALL, is_over, is_set)?)
    }

    fn halt_if(&self, is_wanted: bool) -> Result<Option<Halted>> {
        is_wanted.then(|| Halted::around(self.0)).transpose()
    }

    /// Resumes it from each stop until one `is_wanted`. False if it exits first, or the wait `is_over`.
    fn run(
        &self,
        how: u32,
        is_over: impl Fn() -> bool,
        mut is_wanted: impl FnMut(Trap) -> bool,
    ) -> Result<bool> {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        let mut idle = 0;
        while !is_over() {
            match self.0.trap() {
                Some(stop) if is_wanted(stop) => return Ok(true),
                Some(stop) => self.0.resume(how, stop).map(|()| idle = 0)?,
                None if idle > 100 && self.0.is_gone() => break,
                None => {
                    idle += 1;
                    std::thread::sleep(Duration::from_micros(idle.min(1000)));
                }
            }
        }
        Ok(false)
    }
}

/// The thread's storage is set up, or relocations are sealed, only when every library is there.
fn is_loaded((number, arguments): (u64, [u64; 6])) -> bool {
    let seals = number == libc::SYS_mprotect as u64 && arguments[2] == libc::PROT_READ as u64;
    let later =
        [libc::SYS_set_tid_address, libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask, libc::SYS_clone];
    seals || arch::sets_thread_pointer(number, arguments[0]) || later.contains(&(number as _))
}
