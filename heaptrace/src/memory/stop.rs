//! Holds a process's threads still with ptrace.
//!
//! A thread of our own is the tracer, and it lets go by exiting. The kernel then resumes every
//! tracee at once, just as it does when heaptrace is killed. That also releases a thread that never
//! reached its stop, which `PTRACE_DETACH` cannot. Stops are never collected with `wait`, so a
//! signal that one holds back stays with its thread, and a process that was stopped stays stopped.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::tasks::Status;
use super::{Cpu, Machine, Thread};
use crate::target::process;

/// How long the threads that have stopped may be kept waiting for the others.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(20);

pub(super) struct Stop {
    release: Option<mpsc::Sender<()>>,
    /// Gives its own thread id and the length of the pause.
    tracer: Option<JoinHandle<(i32, Duration)>>,
    no_suspend: Option<NoSuspend>,
}

/// Ignores Ctrl-Z while it lives, which would leave a target stopped for as long as we are.
pub struct NoSuspend(libc::sighandler_t);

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

impl Stop {
    /// Stops every thread but those in `spared`. They run on after `limit`, whatever the caller is doing.
    pub fn new(
        pid: u32,
        machine: Machine,
        spared: BTreeSet<u32>,
        limit: Option<Duration>,
    ) -> Result<(Self, Vec<Thread>)> {
        let (release, released) = mpsc::channel::<()>();
        let (report, reported) = mpsc::channel();
        let mut stop = Self { release: Some(release), tracer: None, no_suspend: Some(NoSuspend::begin()) };
        let limit = limit.unwrap_or(Duration::MAX);
        let tracer = std::thread::Builder::new().name("heaptrace".into()).spawn(move || {
            let mut since = None;
            let threads = stop_all(pid, machine, spared, limit, &mut since);
            let pause = || since.map_or(Duration::ZERO, |since: Instant| since.elapsed());
            if threads.is_ok() & report.send(threads).is_ok() {
                let _ = released.recv_timeout(limit.saturating_sub(pause()));
            }
            (rustix::thread::gettid().as_raw_pid(), pause())
        });
        stop.tracer = Some(tracer.context("cannot start a thread")?);
        loop {
            match reported.recv_timeout(Duration::from_millis(50)) {
                Ok(threads) => return Ok((stop, threads?)),
                Err(RecvTimeoutError::Timeout) => reap_threads(pid),
                Err(RecvTimeoutError::Disconnected) => bail!("the thread that stops process {pid} failed"),
            }
        }
    }

    /// Lets the threads go, and tells how long they were held.
    pub fn end(&mut self) -> Duration {
        if self.release.take().is_none() {
            return Duration::ZERO;
        }
        let ended = self.tracer.take().and_then(|tracer| tracer.join().ok());
        let pause = ended.map_or(Duration::ZERO, |(tid, pause)| {
            await_release(tid);
            pause
        });
        self.no_suspend = None;
        pause
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        self.end();
    }
}

/// For a tracer thread that has been joined. A join returns a moment before the kernel releases the tracees.
pub fn await_release(tracer: i32) {
    let (task, begun) = (format!("/proc/self/task/{tracer}"), Instant::now());
    while std::fs::exists(&task).unwrap_or(false) && begun.elapsed() < STOP_TIMEOUT {
        std::thread::sleep(POLL);
    }
}

fn stop_all(
    pid: u32,
    machine: Machine,
    mut seen: BTreeSet<u32>,
    limit: Duration,
    since: &mut Option<Instant>,
) -> Result<Vec<Thread>> {
    let mut threads = Vec::new();
    // A thread may start another before it stops, so go on until a listing shows no new one.
    loop {
        let mut seized = Vec::new();
        for tid in process::threads(pid).into_iter().filter(|tid| seen.insert(*tid)) {
            match request(libc::PTRACE_SEIZE as _, tid, 0, std::ptr::null_mut()) {
                Ok(()) => seized.push(tid),
                Err(error) => {
                    Status::of(pid, tid).map_or(Ok(()), |status| Err(refusal(pid, status, error)))?
                }
            }
        }
        if seized.is_empty() {
            return Ok(threads);
        }
        let since = *since.get_or_insert_with(Instant::now);
        for &tid in &seized {
            // This fails only for a thread that has exited, which the wait below notices.
            let _ = request(libc::PTRACE_INTERRUPT as _, tid, 0, std::ptr::null_mut());
        }
        for tid in seized {
            threads.extend(wait_for(pid, tid, machine, since, limit)?);
        }
    }
}

/// `None` if the thread exits instead.
fn wait_for(pid: u32, tid: u32, machine: Machine, since: Instant, limit: Duration) -> Result<Option<Thread>> {
    loop {
        ensure!(
            since.elapsed() < limit,
            "process {pid} was resumed, as thread {tid} had not stopped within --max-pause; allow more, or use --no-stop"
        );
        if let Some(thread) = with_registers(tid, machine) {
            return Ok(Some(thread));
        }
        let Some(status) = Status::of(pid, tid) else { return Ok(None) };
        if since.elapsed() > STOP_TIMEOUT {
            bail!(
                "thread {tid} of process {pid} did not stop in {} s (state {}: it may be frozen, or wait for a \
                 disk); `--no-stop` reads without stopping it",
                STOP_TIMEOUT.as_secs(),
                status.state
            );
        }
        std::thread::sleep(POLL);
    }
}

/// The registers can be read exactly when the thread has stopped.
pub(super) fn with_registers(tid: u32, machine: Machine) -> Option<Thread> {
    let set = register_set(tid, object::elf::NT_PRSTATUS, 512).ok()?;
    let thread = Thread::from_registers(machine, tid, &set);
    Some(Thread {
        thread_pointer: thread.thread_pointer.or_else(|| thread_pointer(machine, &thread)),
        ..thread
    })
}

fn thread_pointer(machine: Machine, thread: &Thread) -> Option<u64> {
    /// `PTRACE_GET_THREAD_AREA` on 32-bit arm and on x86.
    const ARM_AREA: u32 = 22;
    const X86_AREA: u32 = 25;
    let mut area = [0u32; 4];
    match machine.cpu {
        Cpu::Arm if cfg!(target_arch = "arm") => {
            request(ARM_AREA, thread.tid, 0, area.as_mut_ptr().cast()).ok().map(|()| area[0].into())
        }
        Cpu::Arm | Cpu::Aarch64 => {
            machine.word(&register_set(thread.tid, object::elf::NT_ARM_TLS, machine.word_size).ok()?)
        }
        Cpu::X86 => {
            let gs_entry = *thread.registers.get(10)? as u16 >> 3;
            request(X86_AREA, thread.tid, gs_entry.into(), area.as_mut_ptr().cast()).ok()?;
            Some(area[1].into())
        }
        _ => None,
    }
}

fn register_set(tid: u32, kind: u32, most: usize) -> io::Result<Vec<u8>> {
    let mut set = vec![0u8; most];
    let mut place = libc::iovec { iov_base: set.as_mut_ptr().cast(), iov_len: most };
    request(libc::PTRACE_GETREGSET as _, tid, kind as usize, (&raw mut place).cast())?;
    set.truncate(place.iov_len);
    Ok(set)
}

fn request(kind: u32, tid: u32, address: usize, data: *mut libc::c_void) -> io::Result<()> {
    // SAFETY: each caller in this file passes null, or room for all that its request writes.
    match unsafe { libc::ptrace(kind as _, tid as libc::pid_t, address, data) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// An `exec` waits until its tracer has collected the threads that it killed, and a seize waits for
/// the `exec`. Collecting them from another thread breaks that circle.
pub fn reap_threads(pid: u32) {
    for tid in process::threads(pid).into_iter().filter(|tid| *tid != pid) {
        if Status::of(pid, tid).is_none() {
            // SAFETY: a null status pointer is allowed.
            unsafe { libc::waitpid(tid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
        }
    }
}

pub(super) fn already_traced(pid: u32, tracer: u32) -> anyhow::Error {
    let name = std::fs::read_to_string(format!("/proc/{tracer}/comm")).unwrap_or_default();
    let name = if name.trim_end().is_empty() { String::new() } else { format!("{}, ", name.trim_end()) };
    anyhow!(
        "process {pid} is already under a debugger ({name}pid {tracer}), and can have only one; detach it, or \
         use `--no-stop`, which needs no stop"
    )
}

fn refusal(pid: u32, status: Status, error: io::Error) -> anyhow::Error {
    if status.tracer != 0 {
        return already_traced(pid, status.tracer);
    }
    anyhow!("cannot stop process {pid}: {error}; run as root, or use `--no-stop`, which needs no stop")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;
    use crate::memory::LiveProcess;

    #[test]
    fn a_limit_ends_the_stop_while_its_owner_is_busy() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let mut echo = || input.write_all(b"x").and_then(|()| output.read_exact(&mut [0])).unwrap();
        echo();
        let (mut process, limit) = (LiveProcess::open(child.id()).unwrap(), Duration::from_millis(500));
        let begun = Instant::now();
        process.stop_for_at_most(Some(limit)).unwrap();
        echo();
        assert!(begun.elapsed() >= limit && process.resume().pause >= limit);
        drop(input);
        child.wait().unwrap();
    }
}
