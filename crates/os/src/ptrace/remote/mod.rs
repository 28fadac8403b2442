//! Changes a running process through ptrace: writes its code, and has one of its threads make system calls.
//!
//! heaptrace may be killed between any two steps, and the kernel then lets every thread go. So each step
//! leaves the process in a state in which it can run for ever.

#[cfg(not(target_arch = "x86_64"))]
mod arm64;
mod borrow;
mod exempt;
mod exit;
mod halt;
mod registers;
mod startup;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::arch::number;
#[cfg(not(target_arch = "x86_64"))]
use self::arm64 as arch;
pub use self::borrow::{Borrowed, Gadgets};
pub use self::exit::{Exiting, Exits};
pub use self::halt::Halted;
pub use self::startup::Startup;
#[cfg(target_arch = "x86_64")]
use self::x86 as arch;
pub use crate::ptrace::seccomp::Call;
use crate::ptrace::stop::step;
pub use crate::ptrace::stop::{Busy, as_tracer};

/// Runs `job` as a tracer, again and again for a second while the process is [`Busy`].
pub fn patiently<T: Send>(pid: u32, mut job: impl FnMut() -> Result<T> + Send) -> Result<T> {
    let since = Instant::now();
    loop {
        match as_tracer(pid, &mut job) {
            Err(error) if error.is::<Busy>() && since.elapsed() < Duration::from_secs(1) => {
                std::thread::sleep(since.elapsed().max(Duration::from_millis(5)));
            }
            outcome => return outcome,
        }
    }
}
