//! Running processes: their state, their mappings and their relatives, and how to start one.

pub mod launch;
pub(crate) mod transfer;

use procfs_core::process::{Stat, StatFlags};

pub(crate) use crate::procfs::Waiting;
use crate::procfs::{self, Proc};
pub use crate::procfs::{Sizes, Status, command_line, contents, maps};

/// The running descendants of these processes, parents first. heaptrace and the roots are not among them.
pub fn descendants(roots: &[u32]) -> Vec<u32> {
    let mut children = foldhash::HashMap::<u32, Vec<u32>>::default();
    for pid in procfs::pids().into_iter().filter(|pid| *pid != std::process::id() && !roots.contains(pid)) {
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

/// Its parent, that one's parent, and so on.
pub fn ancestors(pid: u32) -> Vec<u32> {
    const DEEPEST: usize = 256;
    let parent = |pid: &u32| Some(stat(*pid)?.ppid as u32).filter(|parent| *parent > 0);
    std::iter::successors(parent(&pid), parent).take(DEEPEST).collect()
}

/// Empty once the process is gone, or if they cannot be listed.
pub fn threads(pid: u32) -> Vec<u32> {
    Proc::of(pid).threads().unwrap_or_default()
}

/// `None` once the process has exited, or if they cannot be read.
pub fn mappings(pid: u32) -> Option<Vec<maps::Mapping>> {
    Proc::live(pid)?.mappings().ok()
}

/// The last `exec` gave the process privileges, as a set-user-ID program's does.
pub fn gained_privileges(pid: u32) -> bool {
    Proc::of(pid).auxiliary_value(libc::AT_SECURE).is_some_and(|value| value != 0)
}

/// The process exists, and has run no program since it was forked.
pub fn is_unchanged_fork(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
}

/// The process has been killed or has begun to exit, and is not yet through with that.
pub fn is_ending(pid: u32) -> bool {
    let is_killed = Status::read(pid).is_ok_and(|it| it.is_killed);
    // A main thread can be a zombie while the others go on.
    stat(pid).is_some_and(|stat| match stat.state {
        'Z' => is_killed && stat.num_threads > 1,
        _ => is_killed || stat.flags & StatFlags::PF_EXITING.bits() != 0,
    })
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
    Proc::of(pid).stat()
}

/// Whether the process started with this in its environment.
pub fn has_variable(pid: u32, (name, value): &(std::ffi::OsString, std::ffi::OsString)) -> bool {
    Proc::of(pid).variable(name.as_encoded_bytes()).is_some_and(|it| it == value.as_encoded_bytes())
}
