//! Links that each hold many probes of a file. They need Linux 6.13.
//!
//! A session link serves an entry and its return, and lets the program decline the return probe. But a
//! process that fails the link's pid filter gets a return probe at every breakpoint that it has, as a
//! child has after `fork` (`uprobe_multi_link_handler` in kernel/trace/bpf_trace.c). So only the places
//! that can bear one are in a session, and the others are in a plain link.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_cmd;
use heaptrace_common::probe::Role;

use super::Reach;
use crate::probe::Probe;
use crate::source::bpf::programs::{Programs, UPROBE_MULTI, UPROBE_SESSION};
use crate::source::bpf::sys::bpf_create;
use crate::target::module::Module;

/// The same program, loaded for each kind of link.
pub struct Linker {
    plain: OwnedFd,
    session: OwnedFd,
}

impl Linker {
    pub fn load(programs: &Programs) -> Result<Self> {
        Ok(Self {
            plain: programs.load_uprobe(UPROBE_MULTI)?,
            session: programs.load_uprobe(UPROBE_SESSION)?,
        })
    }

    pub fn attach(&self, module: &Module, probes: &[Probe], reach: Reach<'_>) -> Result<Vec<OwnedFd>> {
        let (returning, mut others): (Vec<_>, Vec<_>) =
            probes.iter().partition(|probe| probe.cookie.has_return_probe());
        // Exits first, so that no call is left pending.
        others.sort_by_key(|probe| !probe.cookie.is(Role::Exit));
        let mut links = link(&self.plain, UPROBE_MULTI, module, &others, reach)?;
        links.extend(link(&self.session, UPROBE_SESSION, module, &returning, reach)?);
        Ok(links)
    }
}

fn link(
    program: &OwnedFd,
    attach_type: u32,
    module: &Module,
    probes: &[&Probe],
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
                link.attach_type = attach_type;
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
