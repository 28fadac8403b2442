//! Links that each hold many probes of a file (`uprobe_multi`).
//!
//! Return probes get a link of their own. A session link could serve an entry and its return at once, but two such
//! consumers of one function share a `return_instance`, whose `extra_consumers` a `fork` can make the kernel free
//! twice (kernel/events/uprobes.c). A link that has only a return handler is never listed there.
//!
//! The kernel sets a return probe in every process that has a breakpoint at its address, whatever the link's pid.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use heaptrace_os::elf::Module;

use super::{Reach, Trap};
use crate::source::bpf::programs::link_uprobes;

/// `BPF_F_UPROBE_MULTI_RETURN`.
const ON_RETURN: u32 = 1;

/// Either all of `traps` are return probes, or none is.
pub fn link(program: &OwnedFd, module: &Module, traps: &[Trap], reach: Reach<'_>) -> Result<Vec<OwnedFd>> {
    let pids = match reach {
        Reach::Processes(pids) | Reach::Families(pids) => pids,
        Reach::Thread(_) => &[std::process::id()],
        Reach::Everyone => &[0],
    };
    let path = CString::new(module.open_path().into_os_string().into_vec())?;
    let places: Vec<(u64, u64)> = traps.iter().map(|trap| (trap.offset, trap.cookie.0)).collect();
    let flags = if traps.iter().any(Trap::is_return) { ON_RETURN } else { 0 };
    let mut links = Vec::new();
    for &pid in pids {
        match link_uprobes(program, &path, &places, flags, pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            link => links.push(link.with_context(|| format!("cannot attach to {}", module.path.display()))?),
        }
    }
    Ok(links)
}
