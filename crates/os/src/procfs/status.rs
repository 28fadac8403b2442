//! The state of a process or a thread, which is read without disturbing it.

use std::io;

use crate::procfs::{Proc, unless_gone};

#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Of the process, even when a thread was asked about.
    pub pid: u32,
    /// In the process's own pid namespace.
    pub inner_pid: u32,
    pub name: String,
    pub uid: u32,
    /// The letter that `ps` shows.
    pub state: char,
    /// The thread has exited, though others may go on.
    pub dead: bool,
    /// By a signal or a debugger.
    pub stopped: bool,
    pub kernel_thread: bool,
    /// Zero if there is none.
    pub tracer: u32,
    pub seccomp: bool,
    /// How many seccomp filters it has. Zero before Linux 5.9.
    pub filters: u32,
    pub no_new_privileges: bool,
    pub shadow_stack: bool,
    /// How often it has given up its CPU, and how often that was taken from it.
    pub switches: [u64; 2],
    /// A signal waits that the thread does not block, and that has a handler.
    pub has_signal_to_handle: bool,
    /// The process has been sent SIGKILL. A thread alone gets that when another runs a new program.
    pub is_killed: bool,
    pub sizes: Sizes,
}

/// In bytes. Zero for a thread with no memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub address_space: u64,
    pub data: u64,
    pub peak_resident: u64,
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    pub swapped: u64,
    pub page_tables: u64,
}

impl Status {
    /// Of a process's main thread, or of the thread with this id.
    pub fn read(id: u32) -> io::Result<Self> {
        Proc::of(id).status()
    }

    /// `None` once the thread has exited.
    pub(crate) fn if_alive(pid: u32, tid: u32) -> io::Result<Option<Self>> {
        Ok(unless_gone(Proc::of(pid).thread(tid).status())?.filter(|status| !status.dead))
    }

    /// Also `None` if it cannot be read.
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        Self::if_alive(pid, tid).ok()?
    }

    /// The reader of `procfs_core` fails on a name that is not UTF-8, and lacks some of these lines.
    pub(crate) fn parse(text: &str) -> Self {
        let lines: Vec<_> = text.lines().filter_map(|line| line.split_once(":\t")).collect();
        let field = |name| lines.iter().find(|line| line.0 == name).map_or("", |line| line.1);
        let number = |name, from_end| field(name).split_whitespace().nth_back(from_end)?.parse::<u64>().ok();
        let (last, bytes) = (|name| number(name, 0).unwrap_or(0), |name| number(name, 1).unwrap_or(0) << 10);
        let signals = |name| u64::from_str_radix(field(name), 16).unwrap_or(0);
        let unblocked = (signals("SigPnd") | signals("ShdPnd")) & !signals("SigBlk");
        let state = field("State").chars().next().unwrap_or('X');
        let dead = matches!(state, 'Z' | 'X');
        Self {
            pid: last("Tgid") as u32,
            inner_pid: number("NStgid", 0).unwrap_or(last("Tgid")) as u32,
            name: unescape(field("Name")),
            uid: number("Uid", 2).unwrap_or(0) as u32,
            state,
            dead,
            stopped: matches!(state, 'T' | 't'),
            kernel_thread: !dead && field("VmSize").is_empty(),
            tracer: last("TracerPid") as u32,
            seccomp: last("Seccomp") != 0,
            filters: last("Seccomp_filters") as u32,
            no_new_privileges: last("NoNewPrivs") != 0,
            shadow_stack: field("x86_Thread_features").contains("shstk"),
            switches: ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(last),
            has_signal_to_handle: unblocked & signals("SigCgt") != 0,
            is_killed: signals("ShdPnd") & 1 << (libc::SIGKILL - 1) != 0,
            sizes: Sizes {
                address_space: bytes("VmSize"),
                data: bytes("VmData"),
                peak_resident: bytes("VmHWM"),
                anonymous: bytes("RssAnon"),
                files: bytes("RssFile"),
                shared: bytes("RssShmem"),
                swapped: bytes("VmSwap"),
                page_tables: bytes("VmPTE"),
            },
        }
    }
}

/// The kernel doubles the backslashes in a name, and spells out its newlines.
fn unescape(name: &str) -> String {
    name.split(r"\\").map(|part| part.replace(r"\n", "\n")).collect::<Vec<_>>().join(r"\")
}

/// Where a thread that is off the processor waits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Waiting {
    /// The system call's number and arguments.
    pub call: Option<(libc::c_long, [u64; 6])>,
    pub stack_pointer: u64,
    pub program_counter: u64,
}

impl Waiting {
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        let line = Proc::of(pid).thread(tid).text("syscall");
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

#[cfg(test)]
mod tests {
    use super::Status;

    #[test]
    fn a_thread_whose_name_is_not_utf8_has_a_status() {
        let read = || {
            rustix::thread::set_name(c"caf\xe9").unwrap();
            Status::of(std::process::id(), rustix::thread::gettid().as_raw_pid() as u32).unwrap()
        };
        let status = std::thread::spawn(read).join().unwrap();
        assert_eq!(
            (status.name.as_str(), status.state, status.pid),
            ("caf\u{fffd}", 'R', std::process::id())
        );
        assert!(status.sizes.anonymous > 0 && status.sizes.address_space > status.sizes.data);
    }

    #[test]
    fn a_contained_thread_reads_as_its_process() {
        let status = Status::parse(
            "Name:\tweb server\nState:\tS (sleeping)\nTgid:\t40\nPid:\t44\nPPid:\t9\nUid:\t1\t33\t2\t3\n\
             NStgid:\t40\t7\nVmSize:\t 9 kB\nSeccomp:\t2\nx86_Thread_features:\tshstk wrss\n",
        );
        assert_eq!((status.pid, status.inner_pid, status.uid), (40, 7, 33));
        assert_eq!(status.name, "web server");
        assert!(status.seccomp && status.shadow_stack && !status.dead && !status.kernel_thread);
        assert!(Status::parse("State:\tI (idle)\nSeccomp:\t0\n").kernel_thread);
        assert_eq!(Status::parse("Name:\ta\\\\n\\nb \n").name, "a\\n\nb ");
        assert!(Status::parse("State:\tZ (zombie)\n").dead);
        let is_killed = |line| Status::parse(&format!("{line}:\t0000000000000100\n")).is_killed;
        assert_eq!(["ShdPnd", "SigPnd"].map(is_killed), [true, false]);
    }
}
