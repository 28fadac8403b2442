//! Catches a command once its loader has mapped its libraries, and before any of their code has run.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Halted, arch};
use crate::files::ReadAt;
use crate::machine::Register::Number;
use crate::procfs::Proc;
use crate::ptrace::{CONTINUE, OPTIONS, Registers, TO_SYSTEM_CALL, Tracee, Tracer, Trap};

pub struct Startup<'a> {
    command: Tracee,
    cancelled: &'a AtomicBool,
}

impl Startup<'_> {
    /// Runs `job` as the tracer of a child that has not yet run its command. Its end lets the command go.
    pub fn trace<T: Default + Send + 'static>(
        pid: u32,
        job: impl FnOnce(Startup) -> T + Send + 'static,
    ) -> Result<Tracer<T>> {
        let command = Tracee(pid);
        Tracer::start("launch", command, OPTIONS, move |cancelled| job(Startup { command, cancelled }))
            .context("the command cannot be stopped, which takes CAP_SYS_PTRACE")
    }

    /// Waits for its next program. `None` if it exits, the trace is cancelled, or none has begun in `time`.
    pub fn wait(&self, time: Duration) -> Result<Option<Halted>> {
        /// For a program that shows none of the signs. A loader takes about twenty for each library.
        const MOST_STOPS: u32 = 50_000;
        let mut stops = 0..MOST_STOPS;
        let is_ready = |stop| {
            let is_loaded = || self.command.registers().is_ok_and(is_loaded);
            stop == Trap::SystemCall && (stops.next().is_none() || is_loaded())
        };
        let has_begun = self.run(CONTINUE, time, |stop| stop == Trap::Exec)?;
        self.halt_if(has_begun && self.run(TO_SYSTEM_CALL, Duration::MAX, is_ready)?)
    }

    /// Waits, for a second at most, for the first system call after the word at `address` has been set.
    pub fn wait_for_word(&self, address: u64) -> Result<Option<Halted>> {
        let memory = Proc::of(self.command.0).memory()?;
        let is_set =
            |stop| stop == Trap::SystemCall && memory.value_at(address).is_ok_and(|word: u64| word != 0);
        self.halt_if(self.run(TO_SYSTEM_CALL, Duration::from_secs(1), is_set)?)
    }

    fn halt_if(&self, is_wanted: bool) -> Result<Option<Halted>> {
        is_wanted.then(|| Halted::around(self.command)).transpose()
    }

    /// Resumes it from each stop until one `is_wanted`. False if it exits first, is cancelled, or `time` is up.
    fn run(&self, how: u32, time: Duration, mut is_wanted: impl FnMut(Trap) -> bool) -> Result<bool> {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        let (since, mut idle) = (Instant::now(), 0);
        while !self.cancelled.load(Relaxed) && since.elapsed() <= time {
            match self.command.trap() {
                Some(stop) if is_wanted(stop) => return Ok(true),
                Some(stop) => self.command.resume(how, stop).map(|()| idle = 0)?,
                None if idle > 100 && self.command.is_gone() => break,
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
fn is_loaded(registers: Registers) -> bool {
    let Ok(registers) = registers.of_64_bits() else { return false };
    let (number, arguments) = (registers[Number], registers.arguments());
    let seals = number == libc::SYS_mprotect as u64 && arguments[2] == libc::PROT_READ as u64;
    let later =
        [libc::SYS_set_tid_address, libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask, libc::SYS_clone];
    seals || arch::sets_thread_pointer(number, arguments[0]) || later.contains(&(number as _))
}
