//! Links that each hold many probes of a file (`uprobe_multi`).
//!
//! Return probes get a link of their own. A session link could serve an entry and its return at once, but two such
//! consumers of one function share a `return_instance`, whose `extra_consumers` a `fork` can make the kernel free
//! twice (kernel/events/uprobes.c). A link that has only a return handler is never listed there.
//!
//! The kernel sets a return probe in every process that has a breakpoint at its address, whatever the link's pid.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_cmd;

use super::{Reach, Trap};
use crate::source::bpf::programs::UPROBE_MULTI;
use crate::source::bpf::sys::bpf_create;
use crate::target::module::Module;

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
    let offsets: Vec<u64> = traps.iter().map(|trap| trap.offset).collect();
    let cookies: Vec<u64> = traps.iter().map(|trap| trap.cookie.0).collect();
    let mut links = Vec::new();
    for &pid in pids {
        // SAFETY: the kernel reads the path and the two arrays, which outlive the call.
        let link = unsafe {
            bpf_create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
                let link = &mut attributes.link_create;
                link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
                link.attach_type = UPROBE_MULTI;
                let uprobes = &mut link.__bindgen_anon_3.uprobe_multi;
                uprobes.path = path.as_ptr() as u64;
                uprobes.offsets = offsets.as_ptr() as u64;
                uprobes.cookies = cookies.as_ptr() as u64;
                uprobes.cnt = traps.len() as u32;
                uprobes.flags = if traps.iter().any(Trap::is_return) { ON_RETURN } else { 0 };
                uprobes.pid = pid;
            })
        };
        match link {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            link => links.push(link.with_context(|| format!("cannot attach to {}", module.path.display()))?),
        }
    }
    Ok(links)
}
