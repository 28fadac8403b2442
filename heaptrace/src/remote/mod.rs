//! Changes a running process through ptrace: stops its threads, and has one of them make system calls.
//!
//! heaptrace may be killed between any two steps, and the kernel then lets every thread go. So each step
//! leaves the process in a state in which it can run for ever.

#[cfg(not(target_arch = "x86_64"))]
mod arm64;
mod borrow;
mod exempt;
mod exit;
mod halt;
mod ptrace;
mod seccomp;
mod startup;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::arch::number;
#[cfg(not(target_arch = "x86_64"))]
use self::arm64 as arch;
pub use self::borrow::{Borrowed, Call, Gadgets};
pub use self::exit::{Exiting, Exits};
pub use self::halt::Halted;
pub use self::startup::Startup;
#[cfg(target_arch = "x86_64")]
use self::x86 as arch;
use crate::memory::stop::{NoSuspend, reap_threads};

/// The process cannot be changed at this moment, and a later try may succeed.
#[derive(Debug)]
pub struct Busy(pub &'static str);

impl fmt::Display for Busy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

impl std::error::Error for Busy {}

/// Runs `job` on a thread of its own. Its exit releases even the threads of `pid` that never stopped.
pub fn as_tracer<T: Send>(pid: u32, job: impl FnOnce() -> T + Send) -> T {
    let _no_suspend = NoSuspend::begin();
    std::thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let tracer = scope.spawn(move || {
            let _running = running;
            job()
        });
        while ended.recv_timeout(Duration::from_millis(50)) == Err(mpsc::RecvTimeoutError::Timeout) {
            reap_threads(pid);
        }
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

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

/// Comes before each change to a process. Tests have heaptrace die at the one that `HEAPTRACE_DIE_AT_STEP` counts.
pub fn step() {
    static LAST: LazyLock<Option<u64>> =
        LazyLock::new(|| std::env::var("HEAPTRACE_DIE_AT_STEP").ok()?.parse().ok());
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    if Some(TAKEN.fetch_add(1, Relaxed) + 1) == *LAST {
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}
