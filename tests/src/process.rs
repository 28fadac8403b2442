//! A child process that cannot outlive its test.

use std::fs;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::stream::{Stream, tail};

/// A running child. Dropping it kills the child and its descendants, and reaps the child.
pub struct Process {
    pub stdout: Stream,
    pub stderr: Stream,
    stdin: Option<ChildStdin>,
    pid: u32,
    command: String,
    started: Instant,
    ended: Option<Ended>,
}

#[derive(Clone, Copy)]
struct Ended {
    status: ExitStatus,
    elapsed: Duration,
    usage: libc::rusage,
}

/// What a process left behind.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    /// All of the standard output, the lines already read included.
    pub stdout: String,
    /// The same, for formats that are not text.
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
    pub elapsed: Duration,
    /// User and system time together.
    pub cpu: Duration,
    /// In bytes. The kernel never gives less than the parent's own size at the time of the spawn.
    pub peak_rss: u64,
    command: String,
}

/// Runs a command to its end, with no input. Any exit status is accepted: see [`Finished::success`].
pub fn run(command: &mut Command) -> Result<Finished> {
    Process::spawn(command)?.finish()
}

impl Process {
    /// Starts a command with pipes on all three standard streams.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::spawn_as_is(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// Starts a command with the streams that the caller set. Those that are not piped read as empty.
    pub fn spawn_as_is(command: &mut Command) -> Result<Self> {
        let shown = format!("{command:?}");
        // The developer's own servers would name what a test has stripped.
        if command.get_envs().all(|(name, _)| name != "DEBUGINFOD_URLS") {
            command.env_remove("DEBUGINFOD_URLS");
        }
        // A child's peak resident size starts at its parent's, so bring ours down to the present size.
        let _ = fs::write("/proc/self/clear_refs", "5");
        let started = Instant::now();
        let mut child = command.spawn().with_context(|| {
            format!("cannot start {shown} (`cargo xtask setup` installs what tests need)")
        })?;
        Ok(Self {
            stdout: Stream::drain(format!("the stdout of {shown}"), child.stdout.take()),
            stderr: Stream::drain(format!("the stderr of {shown}"), child.stderr.take()),
            stdin: child.stdin.take(),
            pid: child.id(),
            command: shown,
            started,
            ended: None,
        })
    }

    /// Replaces the [default limit](crate::patience) on each wait for this process.
    pub fn with_patience(mut self, limit: Duration) -> Self {
        self.stdout.patience = limit;
        self.stderr.patience = limit;
        self
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Writes a line to the child's standard input.
    pub fn send(&mut self, line: &str) -> Result<()> {
        self.write(format!("{line}\n").as_bytes())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let stdin = self.stdin.as_mut().context("the child's stdin is closed")?;
        let written = stdin.write_all(bytes);
        written.with_context(|| format!("cannot write to {}; stderr:\n{}", self.command, self.stderr.text()))
    }

    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    /// Sends a signal, such as `libc::SIGINT`.
    pub fn signal(&self, signal: i32) -> Result<()> {
        ensure!(self.ended.is_none(), "{} has already ended", self.command);
        kill(self.pid, signal).with_context(|| format!("cannot signal {}", self.command))
    }

    /// Sends `SIGSTOP`, and waits until it has reached every thread.
    pub fn suspend(&self) -> Result<()> {
        self.signal(libc::SIGSTOP)?;
        crate::wait_until("every thread to stop", || {
            let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.pid))?.flatten();
            let runs = |stat: String| !stat.contains(") T ") && !stat.contains(") Z ");
            let is_running =
                threads.any(|it| std::fs::read_to_string(it.path().join("stat")).is_ok_and(runs));
            Ok((!is_running).then_some(()))
        })
    }

    /// A size from `/proc/PID/status`, such as `VmRSS` or `VmHWM`, in bytes.
    pub fn memory(&self, field: &str) -> Result<u64> {
        let kib = status_number(self.pid, field);
        Ok(kib.with_context(|| format!("no {field} in the status of {}", self.command))? << 10)
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.reap(libc::WNOHANG)?.is_none())
    }

    /// Waits for the child to exit. Its standard input stays open.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.wait_for_end()?.status)
    }

    /// Closes the child's standard input, waits for its exit and collects its output.
    pub fn finish(mut self) -> Result<Finished> {
        self.close_stdin();
        let Ended { status, elapsed, usage } = self.wait_for_end()?;
        let stdout_bytes = self.stdout.take_all()?;
        let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        Ok(Finished {
            status,
            stdout: String::from_utf8_lossy(&stdout_bytes).into_owned(),
            stdout_bytes,
            stderr: String::from_utf8_lossy(&self.stderr.take_all()?).into_owned(),
            elapsed,
            cpu: time(usage.ru_utime) + time(usage.ru_stime),
            peak_rss: (usage.ru_maxrss as u64) << 10,
            command: std::mem::take(&mut self.command),
        })
    }

    fn wait_for_end(&mut self) -> Result<Ended> {
        let what = format!("the exit of {}", self.command);
        crate::wait::poll(&what, self.stdout.patience, || self.reap(libc::WNOHANG))
            .with_context(|| format!("stderr so far:\n{}", self.stderr.text()))
    }

    fn reap(&mut self, options: i32) -> Result<Option<Ended>> {
        if self.ended.is_none() {
            let mut status = 0;
            // SAFETY: `rusage` holds only integers, for which zero is valid.
            let mut usage = unsafe { std::mem::zeroed() };
            // SAFETY: both pointers are to locals that outlive the call.
            let pid = unsafe { libc::wait4(self.pid as i32, &mut status, options, &mut usage) };
            ensure!(pid >= 0, "cannot wait for {}: {}", self.command, io::Error::last_os_error());
            // A test that ptraces its child is also told of stops.
            if pid > 0 && !libc::WIFSTOPPED(status) {
                let status = ExitStatus::from_raw(status);
                self.ended = Some(Ended { status, elapsed: self.started.elapsed(), usage });
            }
        }
        Ok(self.ended)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.ended.is_none() {
            for pid in family(self.pid) {
                let _ = kill(pid, libc::SIGKILL);
            }
            // Not a blocking wait: a stopped tracer could keep the child from being reaped for ever.
            let _ = self.wait_for_end();
        }
    }
}

impl Finished {
    /// Fails, showing the output, unless the exit status was 0.
    pub fn success(self) -> Result<Self> {
        self.exited_with(0)
    }

    /// Fails, showing the output, unless the exit status was `code`.
    pub fn exited_with(self, code: i32) -> Result<Self> {
        ensure!(
            self.status.code() == Some(code),
            "{} ended with {}, not {code}\n--- stdout\n{}\n--- stderr\n{}",
            self.command,
            self.status,
            tail(&self.stdout_bytes),
            tail(self.stderr.as_bytes())
        );
        Ok(self)
    }

    /// The standard output as one JSON value.
    pub fn json(&self) -> Result<serde_json::Value> {
        // `parse` runs serde_json's own optimized code, where `from_slice` would be compiled here, unoptimized.
        let parse = || anyhow::Ok(str::from_utf8(&self.stdout_bytes)?.parse()?);
        parse().with_context(|| {
            let stdout = tail(&self.stdout_bytes);
            format!("{} wrote no JSON\n--- stdout\n{stdout}\n--- stderr\n{}", self.command, self.stderr)
        })
    }
}

fn kill(pid: u32, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` takes no pointers.
    if unsafe { libc::kill(pid as i32, signal) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn status_number(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// A process and its descendants, parents first.
fn family(root: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others: Vec<(u32, u64)> =
        pids.filter_map(|pid| Some((pid, status_number(pid, "PPid")?))).collect();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(others.extract_if(.., |(_, ppid)| *ppid == u64::from(parent)).map(|(pid, _)| pid));
        next += 1;
    }
    family
}
