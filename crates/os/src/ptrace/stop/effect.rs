//! What a stop would do to the system call that a thread sleeps in.

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::machine::Cpu;
use crate::process::{Status, Waiting};
use crate::procfs::Proc;

/// From the mildest to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// The kernel goes on with the call by itself.
    Unseen,
    /// The call would fail with `EINTR`, or go on through `restart_syscall` under a seccomp filter. heaptrace has it
    /// made again, which comes to the same.
    Repaired,
    /// The same, but it may have a time limit, and that starts again. Calls that are not known count as this.
    Delayed,
    /// It would return before its work is done, or the thread would not stop. Such a thread is never interrupted.
    CutShort,
}

/// Without the suffix of a call that a 32-bit processor has in two forms.
pub fn name(cpu: Cpu, number: u64) -> &'static str {
    let number = number as usize;
    let name = match cpu {
        Cpu::X86_64 => syscalls::x86_64::Sysno::new(number).map(|call| call.name()),
        Cpu::X86 => syscalls::x86::Sysno::new(number).map(|call| call.name()),
        Cpu::Aarch64 => syscalls::aarch64::Sysno::new(number).map(|call| call.name()),
        Cpu::Arm => syscalls::arm::Sysno::new(number).map(|call| call.name()),
        Cpu::Other => None,
    };
    name.unwrap_or_default().trim_end_matches("_time64")
}

#[derive(Clone, Copy, PartialEq)]
enum FileKind {
    Pipe,
    /// An eventfd, a timerfd or the like.
    Event,
    Regular,
    /// A socket or a terminal, whose time limits cannot be seen from outside.
    Other,
}

fn file_kind(path: &std::path::Path) -> FileKind {
    let link = path.read_link().unwrap_or_default();
    match link.to_string_lossy().split(':').next() {
        Some("pipe") => FileKind::Pipe,
        Some("anon_inode") => FileKind::Event,
        Some("socket") => FileKind::Other,
        // The thread may be waiting for a network file system that does not answer.
        _ => match statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE) {
            Ok(file) if FileType::from_raw_mode(file.stx_mode.into()).is_fifo() => FileKind::Pipe,
            Ok(file) if FileType::from_raw_mode(file.stx_mode.into()).is_file() => FileKind::Regular,
            _ => FileKind::Other,
        },
    }
}

impl Effect {
    pub(super) fn of(pid: u32, tid: u32, cpu: Cpu, status: &Status, waiting: &Waiting) -> Self {
        // io_uring's workers have no program counter, and job control has ended the call of a thread that it stopped.
        let call = waiting.call.filter(|_| waiting.program_counter != 0 && !status.stopped);
        match call {
            Some((number, arguments)) => Self::of_call(name(cpu, number as u64), arguments, status, || {
                file_kind(&Proc::of(pid).thread(tid).descriptor(arguments[0] as u32))
            }),
            None if status.state == 'D' => Self::Delayed,
            None => Self::Unseen,
        }
    }

    fn of_call(name: &str, arguments: [u64; 6], status: &Status, file: impl Fn() -> FileKind) -> Self {
        let has = |index: usize, flag: i32| arguments[index] & flag as u64 != 0;
        let unless = |is_timed: bool| if is_timed { Self::Delayed } else { Self::Repaired };
        // The kernel goes on with these through `restart_syscall`.
        let if_filtered = |effect: Self| if status.seccomp { effect } else { Self::Unseen };
        // No signal ends a wait for a disk.
        let is_on_disk = status.state == 'D';
        let effect = match name {
            "read" | "readv" | "preadv2" => match file() {
                FileKind::Pipe | FileKind::Event => Self::Unseen,
                FileKind::Regular if !is_on_disk => Self::CutShort,
                _ => Self::Delayed,
            },
            // Only a pipe takes a small write whole or not at all.
            "write" | "writev" | "pwritev2" => match file() {
                FileKind::Pipe if name == "write" && arguments[2] <= libc::PIPE_BUF as u64 => Self::Unseen,
                FileKind::Regular if is_on_disk => Self::Delayed,
                _ => Self::CutShort,
            },
            "send" | "sendto" | "sendmsg" | "sendmmsg" | "sendfile" | "sendfile64" | "splice"
            | "vmsplice" | "tee" | "socketcall" | "connect" | "clone" | "clone3" | "vfork" => Self::CutShort,
            // A socket lingers until its data is sent.
            "close" | "shutdown" if !is_on_disk => Self::CutShort,
            "recv" | "recvfrom" if has(3, libc::MSG_WAITALL) => Self::CutShort,
            "recvmsg" if has(2, libc::MSG_WAITALL) => Self::CutShort,
            "recvmmsg"
                if has(3, libc::MSG_WAITALL) || (arguments[2] > 1 && !has(3, libc::MSG_WAITFORONE as _)) =>
            {
                Self::CutShort
            }
            // With something to submit, or several events to wait for, they return what they have.
            "io_uring_enter" if arguments[1] as u32 > 0 || arguments[2] as u32 > 1 => Self::CutShort,
            "io_getevents" | "io_pgetevents" if arguments[1] > 1 => Self::CutShort,

            "epoll_wait" | "epoll_pwait" => unless(arguments[3] as i32 >= 0),
            "epoll_pwait2" | "semtimedop" => unless(arguments[3] != 0),
            "rt_sigtimedwait" => unless(arguments[2] != 0),
            "semop" => Self::Repaired,

            "futex" if arguments[3] == 0 => Self::Unseen,
            // The other operations are given the time at which they end.
            "futex" => if_filtered(unless(arguments[1] & 0x7f == libc::FUTEX_WAIT as u64)),
            "poll" => if_filtered(unless(arguments[2] as i32 >= 0)),
            "clock_nanosleep" if has(1, libc::TIMER_ABSTIME) => Self::Unseen,
            "nanosleep" | "clock_nanosleep" => if_filtered(Self::Delayed),

            "restart_syscall" | "ppoll" | "select" | "_newselect" | "pselect6" | "pause"
            | "rt_sigsuspend" | "wait4" | "waitid" | "waitpid" | "futex_waitv" | "flock" | "fcntl"
            | "fcntl64" | "msgrcv" | "msgsnd" | "mq_timedreceive" | "mq_timedsend" => Self::Unseen,
            _ => Self::Delayed,
        };
        // It would keep the others waiting until it stops.
        if is_on_disk { effect.max(Self::Delayed) } else { effect }
    }
}
