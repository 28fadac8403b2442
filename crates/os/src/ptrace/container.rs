//! Tells a container runtime's seccomp filter, which cannot be read without `CAP_SYS_ADMIN`, from one that a program has added.
//!
//! The runtime's own code runs under its filter, and then the loader's. So it allows the calls that any threaded program makes.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};

use super::seccomp::{Call, Sysno};
use crate::process::{self, Status};
use crate::procfs::{self, Proc};

pub(super) fn is_ordinary(Call(number, arguments): &Call) -> bool {
    use Sysno::*;
    matches!(number, madvise | futex | getpid | gettid | clock_gettime | rt_sigprocmask | rt_sigreturn)
        || (*number == mmap && arguments[3] & libc::MAP_ANONYMOUS as u64 != 0)
}

pub(super) fn may_read_filters() -> bool {
    crate::own::privilege::held().contains(rustix::thread::CapabilitySet::SYS_ADMIN)
}

/// For a thread whose filter could not be read, or was not read because the thread was left asleep.
pub(super) fn check(tid: u32, is_asleep: bool) -> Result<()> {
    if has_only_its_filter(tid) {
        return Ok(());
    }
    let remedy = match (may_read_filters(), Proc::own().status()?.seccomp) {
        (false, false) => "run heaptrace with CAP_SYS_ADMIN",
        (false, true) => "run heaptrace with CAP_SYS_ADMIN, and under no filter of its own",
        (true, true) => "run heaptrace under no filter of its own",
        (true, false) if is_asleep => {
            "reading it would disturb a sleeping thread, so try again when the process is busy"
        }
        (true, false) => {
            "reading it takes CAP_SYS_ADMIN on the host, and a kernel with CONFIG_CHECKPOINT_RESTORE"
        }
    };
    let is_elsewhere =
        Proc::of(tid).nested_pid_namespace().is_some_and(|it| Some(it) != Proc::own().namespace("pid"));
    let other = if is_elsewhere { ", or run heaptrace in the process's container" } else { "" };
    bail!(
        "it has a seccomp filter that heaptrace cannot read, and nothing shows that it is only a container runtime's; {remedy}{other}"
    )
}

/// Filters are only ever added, and adding one takes `no_new_privs`. So a thread has added none if it is alike in both to
/// heaptrace, or to its container's first process when that runs another program.
fn has_only_its_filter(tid: u32) -> bool {
    let marks = |proc: &Proc| proc.status().ok().map(|it| (it.filters, it.no_new_privileges));
    let (thread, own) = (Proc::of(tid), Proc::own());
    let Some(its @ (1.., _)) = marks(&thread) else { return false };
    let Some(namespace) = thread.nested_pid_namespace() else { return false };
    let program = |proc: &Proc| proc.executable().metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_witness = |pid: u32| {
        let first = Proc::of(pid);
        first.namespace("pid") == Some(namespace)
            && Status::read(pid).is_ok_and(|status| status.inner_pid == 1)
            && marks(&first) == Some(its)
            && program(&first).is_some_and(|file| Some(file) != program(&thread))
    };
    (marks(&own) == Some(its) && procfs::is_of_own_namespace() && own.namespace("pid") == Some(namespace))
        || [tid].into_iter().chain(process::ancestors(tid)).any(is_witness)
}
