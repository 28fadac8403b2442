//! What `/proc` tells about threads without disturbing them.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) fn directory(pid: u32, tid: u32) -> PathBuf {
    format!("/proc/{pid}/task/{tid}").into()
}

/// `None` if it failed because the thread or its process is gone.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The ids of a process's threads. Empty only if the process is gone.
pub fn list(pid: u32) -> io::Result<Vec<u32>> {
    let entries =
        std::fs::read_dir(format!("/proc/{pid}/task")).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = unless_gone(entries)?.unwrap_or_default();
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub state: char,
    pub process: u32,
    pub tracer: u32,
    /// By seccomp.
    pub is_filtered: bool,
    /// How often it has given up its CPU.
    pub sleeps: u64,
    preemptions: u64,
}

impl Status {
    /// `None` once the thread has exited.
    pub fn read(pid: u32, tid: u32) -> io::Result<Option<Self>> {
        let text = unless_gone(std::fs::read(directory(pid, tid).join("status")))?;
        Ok(text.and_then(|text| Self::parse(&String::from_utf8_lossy(&text))))
    }

    /// Also `None` if it cannot be read.
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        Self::read(pid, tid).ok()?
    }

    fn parse(text: &str) -> Option<Self> {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let number = |name| field(name).and_then(|value| value.parse::<u64>().ok());
        Some(Self {
            state: field("State:")?.chars().next().filter(|state| !matches!(state, 'Z' | 'X'))?,
            process: number("Tgid:")? as u32,
            tracer: number("TracerPid:")? as u32,
            is_filtered: number("Seccomp:").is_some_and(|mode| mode != 0),
            sleeps: number("voluntary_ctxt_switches:")?,
            preemptions: number("nonvoluntary_ctxt_switches:")?,
        })
    }

    /// A thread that has run is running still, or has left its CPU once more.
    pub fn has_slept_since(&self, before: &Self) -> bool {
        self.state != 'R'
            && (self.state, self.sleeps, self.preemptions)
                == (before.state, before.sleeps, before.preemptions)
    }
}

/// How long a thread has run. The kernel adds to it at each tick and each switch.
pub fn cpu_time(pid: u32, tid: u32) -> Duration {
    let line = std::fs::read_to_string(directory(pid, tid).join("schedstat")).unwrap_or_default();
    Duration::from_nanos(line.split(' ').next().and_then(|field| field.parse().ok()).unwrap_or(0))
}

/// Where a thread that is off the processor waits.
#[derive(Clone, Copy, PartialEq)]
pub struct Waiting {
    /// The system call's number and arguments.
    pub call: Option<(libc::c_long, [u64; 6])>,
    pub stack_pointer: u64,
    pub program_counter: u64,
}

impl Waiting {
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        let line = std::fs::read_to_string(directory(pid, tid).join("syscall")).ok()?;
        let hex = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
        let mut fields = line.split_ascii_whitespace();
        let number = fields.next()?.parse().ok().filter(|number| *number >= 0);
        Some(Self {
            program_counter: hex(fields.next_back()?)?,
            stack_pointer: hex(fields.next_back()?)?,
            call: number.zip(fields.filter_map(hex).collect::<Vec<_>>().try_into().ok()),
        })
    }
}

/// A signal waits that the thread does not block, and that has a handler.
pub fn has_signal_to_handle(tid: u32) -> bool {
    use procfs_core::FromRead;
    let status = procfs_core::process::Status::from_file(directory(tid, tid).join("status"));
    status.is_ok_and(|status| (status.sigpnd | status.shdpnd) & !status.sigblk & status.sigcgt != 0)
}

pub(crate) fn robust_list(tid: u32) -> Option<u64> {
    let (mut head, mut length) = (0usize, 0usize);
    // SAFETY: the kernel writes one word through each pointer, and both point at a word.
    let failed = unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut length) };
    (failed == 0 && head != 0).then_some(head as u64)
}
