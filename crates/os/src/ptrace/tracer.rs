//! The thread that is a process's tracer. Its exit releases even the threads that never stopped, which
//! `PTRACE_DETACH` cannot.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::stop::{POLL, Stopped};
use super::{Busy, Tracee};
use crate::process::{self, Status};
use crate::procfs::Proc;

/// A thread that traces others while its owner goes on, and gives a `T` at its end.
pub struct Tracer<T> {
    /// It gives its own thread id too.
    thread: JoinHandle<(i32, T)>,
    cancelled: Arc<AtomicBool>,
}

impl<T: Default + Send + 'static> Tracer<T> {
    /// `job` should end when its flag is set.
    pub(super) fn spawn(name: &str, job: impl FnOnce(&AtomicBool) -> T + Send + 'static) -> io::Result<Self> {
        let cancelled = Arc::new(AtomicBool::new(false));
        let flag = cancelled.clone();
        let run = move || (rustix::thread::gettid().as_raw_pid(), job(&flag));
        Ok(Self { thread: std::thread::Builder::new().name(name.into()).spawn(run)?, cancelled })
    }

    /// Returns when `command` is seized, after which `job` runs.
    pub(super) fn start(
        name: &str,
        command: Tracee,
        options: i32,
        job: impl FnOnce(&AtomicBool) -> T + Send + 'static,
    ) -> io::Result<Self> {
        let (report, seized) = mpsc::channel();
        let tracer = Self::spawn(name, move |cancelled| {
            let seized = command.seize(options);
            if seized.is_ok() & report.send(seized).is_ok() { job(cancelled) } else { T::default() }
        })?;
        seized.recv().map_err(io::Error::other)?.map(|()| tracer)
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Cancels the job, and ends the wait that it is in with `signal`.
    pub(super) fn wake(&self, signal: i32) {
        self.cancelled.store(true, Relaxed);
        // SAFETY: the thread has not been joined, so its handle is valid.
        unsafe { libc::pthread_kill(self.thread.as_pthread_t() as _, signal) };
    }

    /// Cancels the job, and lets go of whatever still runs.
    pub fn finish(self) -> T {
        self.cancelled.store(true, Relaxed);
        let Ok((tid, outcome)) = self.thread.join() else { return T::default() };
        await_release(tid);
        outcome
    }
}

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
            let tracees = process::threads(pid).into_iter().map(Tracee);
            tracees.filter_map(|tracee| Stopped::if_trapped(tracee, None)).for_each(Stopped::detach);
            (outcome, rustix::thread::gettid().as_raw_pid())
        });
        receive(pid, &ended);
        let (outcome, tid) = tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        await_release(tid);
        outcome
    })
}

/// Runs `job` as a tracer, again and again for a second while the process is [`Busy`].
pub fn retry_while_busy<T: Send>(pid: u32, mut job: impl FnMut() -> Result<T> + Send) -> Result<T> {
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
        let is_dead = |tid: &u32| *tid != pid && matches!(Status::if_alive(pid, *tid), Ok(None));
        for tid in process::threads(pid).into_iter().filter(is_dead) {
            // SAFETY: a null status pointer is allowed.
            unsafe { libc::waitpid(tid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
        }
    }
}

/// For a tracer thread that has been joined. A join returns a moment before the kernel releases the tracees.
pub fn await_release(tracer: i32) {
    let (task, begun) = (Proc::own().thread(tracer as u32), Instant::now());
    while task.0.exists() && begun.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(POLL);
    }
}

/// Comes before each change to a process. Tests have heaptrace die at the one that `HEAPTRACE_DIE_AT_STEP` counts.
pub(super) fn step() {
    static LAST: LazyLock<Option<u64>> =
        LazyLock::new(|| std::env::var("HEAPTRACE_DIE_AT_STEP").ok()?.parse().ok());
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    if Some(TAKEN.fetch_add(1, Relaxed) + 1) == *LAST {
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}
