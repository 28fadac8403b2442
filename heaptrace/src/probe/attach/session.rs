//! One link for all the probes of a file, entries and returns alike. It needs Linux 6.13.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_cmd;

use super::Reach;
use crate::probe::Probe;
use crate::probe::programs::UPROBE_SESSION;
use crate::probe::sys::bpf_create;
use crate::target::module::Module;

pub fn attach(
    program: &OwnedFd,
    module: &Module,
    probes: &[Probe],
    reach: Reach<'_>,
) -> Result<Vec<OwnedFd>> {
    let pids = match reach {
        _ if probes.is_empty() => &[][..],
        Reach::Processes(pids) | Reach::Families(pids) => pids,
        Reach::Thread(_) => &[std::process::id()],
        Reach::Everyone => &[0],
    };
    let path = CString::new(module.open_path().into_os_string().into_vec())?;
    let offsets: Vec<u64> = probes.iter().map(|probe| probe.offset).collect();
    let cookies: Vec<u64> = probes.iter().map(|probe| probe.cookie.0).collect();
    let mut links = Vec::new();
    for &pid in pids {
        // SAFETY: the kernel reads the path and the two arrays, which outlive the call.
        let link = unsafe {
            bpf_create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
                let link = &mut attributes.link_create;
                link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
                link.attach_type = UPROBE_SESSION;
                let uprobes = &mut link.__bindgen_anon_3.uprobe_multi;
                uprobes.path = path.as_ptr() as u64;
                uprobes.offsets = offsets.as_ptr() as u64;
                uprobes.cookies = cookies.as_ptr() as u64;
                uprobes.cnt = probes.len() as u32;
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
