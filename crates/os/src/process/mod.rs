//! What `/proc` says about a process.

pub mod command_line;
pub mod contents;
pub mod launch;
pub mod maps;
pub mod tasks;

use std::ffi::OsString;
use std::path::PathBuf;
use std::{fs, io};

use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Of the process, even when a thread was asked about.
    pub pid: u32,
    /// In the process's own pid namespace.
    pub inner_pid: u32,
    pub name: String,
    pub uid: u32,
    /// The thread has exited, though others may go on.
    pub dead: bool,
    /// By a signal or a debugger.
    pub stopped: bool,
    pub kernel_thread: bool,
    pub seccomp: bool,
    /// How many seccomp filters it has. Zero before Linux 5.9.
    pub filters: u32,
    pub shadow_stack: bool,
}

impl Status {
    /// Of a process's main thread, or of the thread with this id.
    pub fn read(id: u32) -> io::Result<Self> {
        Ok(Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{id}/status"))?)))
    }

    fn parse(text: &str) -> Self {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let number = |name, nth| field(name)?.split_whitespace().rev().nth(nth)?.parse::<u32>().ok();
        let pid = number("Tgid:", 0).unwrap_or(0);
        let dead = field("State:").is_none_or(|state| state.starts_with(['Z', 'X']));
        Self {
            pid,
            inner_pid: number("NStgid:", 0).unwrap_or(pid),
            name: unescape(text.lines().find_map(|line| line.strip_prefix("Name:\t")).unwrap_or_default()),
            uid: number("Uid:", 2).unwrap_or(0),
            dead,
            stopped: field("State:").is_some_and(|state| state.starts_with(['T', 't'])),
            kernel_thread: !dead && field("VmSize:").is_none(),
            seccomp: number("Seccomp:", 0).is_some_and(|mode| mode != 0),
            filters: number("Seccomp_filters:", 0).unwrap_or(0),
            shadow_stack: field("x86_Thread_features:").is_some_and(|features| features.contains("shstk")),
        }
    }
}

/// The kernel doubles the backslashes in a name, and spells out its newlines.
fn unescape(name: &str) -> String {
    name.split(r"\\").map(|part| part.replace(r"\n", "\n")).collect::<Vec<_>>().join(r"\")
}

fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process in heaptrace's pid namespace and below.
pub fn all() -> Vec<u32> {
    numbered_entries("/proc")
}

/// The running descendants of these processes, parents first. heaptrace and the roots are not among them.
pub fn descendants(roots: &[u32]) -> Vec<u32> {
    let mut children = foldhash::HashMap::<u32, Vec<u32>>::default();
    for pid in all().into_iter().filter(|pid| *pid != std::process::id() && !roots.contains(pid)) {
        if let Some(stat) = stat(pid).filter(|stat| stat.state != 'Z' || stat.num_threads > 1) {
            children.entry(stat.ppid as u32).or_default().push(pid);
        }
    }
    let (mut family, mut next) = (roots.to_vec(), 0);
    while let Some(parent) = family.get(next) {
        family.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    family.split_off(roots.len())
}

/// Empty once the process is gone.
pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// The directory of a thread that still runs. That of a main thread which has exited shows no memory.
pub fn live_directory(pid: u32) -> Option<PathBuf> {
    let is_live = |id: &u32| Status::read(*id).is_ok_and(|status| !status.dead);
    let id = Some(pid).filter(is_live).or_else(|| threads(pid).into_iter().find(is_live))?;
    Some(format!("/proc/{id}").into())
}

/// As [a report shows it](crate::process::command_line).
pub fn command_line(directory: &std::path::Path) -> Option<String> {
    use std::io::Read;
    // A JVM's main class can come after a long class path.
    const LONGEST: u64 = 256 << 10;
    let mut bytes = Vec::new();
    fs::File::open(directory.join("cmdline")).ok()?.take(LONGEST).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let arguments: Vec<&str> = text.trim_end_matches('\0').split('\0').collect();
    let executable = fs::read_link(directory.join("exe")).unwrap_or_default();
    Some(crate::process::command_line::shown(&arguments, &executable)).filter(|line| !line.is_empty())
}

/// Whether its program was started with this name and value in its environment.
pub fn has_variable(pid: u32, (name, value): &(OsString, OsString)) -> bool {
    let wanted = [name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat();
    fs::read(format!("/proc/{pid}/environ"))
        .is_ok_and(|all| all.split(|byte| *byte == 0).any(|it| it == wanted))
}

/// The last `exec` gave the process privileges, as a set-user-ID program's does.
pub fn gained_privileges(pid: u32) -> bool {
    const AT_SECURE: u64 = 23;
    auxiliary_value(pid, AT_SECURE).is_some_and(|value| value != 0)
}

/// An entry of a 64-bit process's auxiliary vector.
pub fn auxiliary_value(pid: u32, key: u64) -> Option<u64> {
    let vector = fs::read(format!("/proc/{pid}/auxv")).ok()?;
    let (words, _) = vector.as_chunks::<8>();
    let pair = words.chunks_exact(2).find(|pair| u64::from_ne_bytes(pair[0]) == key)?;
    Some(u64::from_ne_bytes(pair[1]))
}

/// The process exists, and has run no program since it was forked.
pub fn is_unchanged_fork(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
}

/// The two have one address space, as after `vfork`.
pub fn share_memory(one: u32, other: u32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: the call takes no address.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

/// When the process started, in clock ticks since boot. It tells a process from a later one with its pid.
pub fn start_time(pid: u32) -> Option<u64> {
    stat(pid).map(|stat| stat.starttime)
}

pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

#[cfg(test)]
mod tests {
    use super::Status;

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
    }
}
