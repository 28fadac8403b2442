//! The thread that is a process's tracer. Its exit releases even the threads that never stopped, which
//! `PTRACE_DETACH` cannot.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{POLL, Stopped};
use crate::process::tasks::{self, Status};
use crate::ptrace::Tracee;

/// Ignores Ctrl-Z while it lives, which would leave a target stopped for as long as we are.
pub(super) struct NoSuspend(libc::sighandler_t);

impl NoSuspend {
    pub fn begin() -> Self {
        // SAFETY: ignoring a signal runs no code of ours.
        Self(unsafe { libc::signal(libc::SIGTSTP, libc::SIG_IGN) })
    }
}

impl Drop for NoSuspend {
    fn drop(&mut self) {
        // SAFETY: this is the action that was in place before.
        unsafe { libc::signal(libc::SIGTSTP, self.0) };
    }
}

/// Runs `job` on a thread of its own, which may trace the threads of `pid`.
pub fn as_tracer<T: Send>(pid: u32, job: impl FnOnce() -> T + Send) -> T {
    let _no_suspend = NoSuspend::begin();
    std::thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let tracer = scope.spawn(move || {
            let _running = running;
            let outcome = job();
            // A spared thread stays traced until now, and stops for any signal.
            let tids = tasks::list(pid).unwrap_or_default();
            tids.into_iter()
                .filter_map(|tid| Stopped::if_trapped(Tracee(tid), None))
                .for_each(Stopped::detach);
            (outcome, rustix::thread::gettid().as_raw_pid())
        });
        receive(pid, &ended);
        let (outcome, tid) = tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        await_release(tid);
        outcome
    })
}

/// Waits for a message from the tracer of `pid`. `None` if it has ended.
///
/// An `exec` waits until its tracer has collected the threads that it killed, and a seize waits for the `exec`.
/// Collecting them here breaks that circle.
pub(super) fn receive<T>(pid: u32, messages: &Receiver<T>) -> Option<T> {
    loop {
        match messages.recv_timeout(Duration::from_millis(50)) {
            Err(RecvTimeoutError::Timeout) => {}
            outcome => return outcome.ok(),
        }
        let is_dead = |tid: &u32| *tid != pid && matches!(Status::read(pid, *tid), Ok(None));
        for tid in tasks::list(pid).unwrap_or_default().into_iter().filter(is_dead) {
            // SAFETY: a null status pointer is allowed.
            unsafe { libc::waitpid(tid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
        }
    }
}

/// For a tracer thread that has been joined. A join returns a moment before the kernel releases the tracees.
pub fn await_release(tracer: i32) {
    let (task, begun) = (format!("/proc/self/task/{tracer}"), Instant::now());
    while std::fs::exists(&task).unwrap_or(false) && begun.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(POLL);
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
