//! What `/proc` tells about threads without disturbing them.

use std::path::PathBuf;

pub(super) fn directory(pid: u32, tid: u32) -> PathBuf {
    format!("/proc/{pid}/task/{tid}").into()
}

/// Two equal readings of a thread that is not running prove that it did not run in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub state: char,
    pub process: u32,
    pub tracer: u32,
    switches: (u64, u64),
}

impl Status {
    /// `None` once the thread has exited.
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        let text = std::fs::read(directory(pid, tid).join("status")).ok()?;
        let text = String::from_utf8_lossy(&text);
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let number = |name| field(name).and_then(|value| value.parse::<u64>().ok());
        Some(Self {
            state: field("State:")?.chars().next().filter(|state| !matches!(state, 'Z' | 'X'))?,
            process: number("Tgid:")? as u32,
            tracer: number("TracerPid:")? as u32,
            switches: (number("voluntary_ctxt_switches:")?, number("nonvoluntary_ctxt_switches:")?),
        })
    }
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

    /// The call would fail with `EINTR` after a stop, rather than go on. signal(7) lists these.
    pub fn fails_after_a_stop(&self, pid: u32, tid: u32) -> bool {
        let Some((number, [first, ..])) = self.call else { return false };
        if ON_ANY_FILE.contains(&number) {
            let file = std::fs::read_link(directory(pid, tid).join(format!("fd/{first}")));
            return file.is_ok_and(|file| file.to_string_lossy().starts_with("socket:"));
        }
        is_not_restarted(number)
    }

    /// The call may have moved some of its bytes, and would return only that many after a stop.
    pub fn may_be_cut_short(&self) -> bool {
        let waits_for_all = |flags: u64| flags & libc::MSG_WAITALL as u64 != 0;
        match self.call {
            Some((libc::SYS_write | libc::SYS_sendto, [_, _, bytes, ..])) => bytes > libc::PIPE_BUF as u64,
            Some((libc::SYS_writev | libc::SYS_sendmsg | libc::SYS_sendmmsg | libc::SYS_sendfile, _)) => true,
            Some((libc::SYS_recvfrom, [_, _, _, flags, ..]) | (libc::SYS_recvmsg, [_, _, flags, ..])) => {
                waits_for_all(flags)
            }
            Some((libc::SYS_recvmmsg, [_, _, count, flags, ..])) => {
                count > 1 && flags & libc::MSG_WAITFORONE as u64 == 0
            }
            // It lingers until its data is sent.
            Some((libc::SYS_close, _)) => true,
            _ => false,
        }
    }

    /// It waits for a child of `vfork` to run a program, and cannot be stopped until then.
    pub fn is_in_vfork(&self) -> bool {
        const VFORK: libc::c_long = 58;
        let is_it = |number| {
            matches!(number, libc::SYS_clone | libc::SYS_clone3)
                || (cfg!(target_arch = "x86_64") && number == VFORK)
        };
        self.call.is_some_and(|(number, _)| is_it(number))
    }
}

/// A stop can make this call fail with `EINTR`, and it can be made again.
pub fn is_not_restarted(number: libc::c_long) -> bool {
    [ON_ANY_FILE, INTERRUPTED, INTERRUPTED_HERE].iter().any(|calls| calls.contains(&number))
}

/// A signal waits that the thread does not block, and that has a handler.
#[cfg(not(target_arch = "x86_64"))]
pub fn has_signal_to_handle(pid: u32, tid: u32) -> bool {
    use procfs_core::FromRead;
    let status = procfs_core::process::Status::from_file(directory(pid, tid).join("status"));
    status.is_ok_and(|status| (status.sigpnd | status.shdpnd) & !status.sigblk & status.sigcgt != 0)
}

/// These fail only on a socket that has a time limit.
const ON_ANY_FILE: &[libc::c_long] = &[libc::SYS_read, libc::SYS_readv, libc::SYS_write, libc::SYS_writev];

const INTERRUPTED: &[libc::c_long] = &[
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
];

#[cfg(target_arch = "x86_64")]
const INTERRUPTED_HERE: &[libc::c_long] = &[libc::SYS_epoll_wait];
/// The numbers are the 64-bit time forms of `recvmmsg`, `semtimedop` and `rt_sigtimedwait`.
#[cfg(target_arch = "arm")]
const INTERRUPTED_HERE: &[libc::c_long] =
    &[libc::SYS_epoll_wait, libc::SYS_recv, libc::SYS_send, 417, 420, 421];
#[cfg(not(any(target_arch = "x86_64", target_arch = "arm")))]
const INTERRUPTED_HERE: &[libc::c_long] = &[];

pub(super) fn robust_list(tid: u32) -> Option<u64> {
    let (mut head, mut length) = (0usize, 0usize);
    // SAFETY: the kernel writes one word through each pointer, and both point at a word.
    let failed = unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut length) };
    (failed == 0 && head != 0).then_some(head as u64)
}
