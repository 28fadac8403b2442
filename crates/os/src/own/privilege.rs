//! Advice that fits the privileges that heaptrace has. Root in a container lacks most, and sudo gives it no more.

use rustix::thread::CapabilitySet;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn held() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// How to get `capabilities`, which heaptrace was found to lack.
pub fn remedy(capabilities: &str) -> String {
    match is_root() {
        true => format!("give heaptrace's container or service {capabilities}"),
        false => format!("run heaptrace with sudo, or give it {capabilities}"),
    }
}

/// How to get the right to read and to stop a process, which heaptrace was found to lack.
pub fn remedy_for_ptrace() -> String {
    match crate::procfs::sysctl("kernel.yama.ptrace_scope") {
        None | Some(0) => remedy("CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"),
        Some(3) => "kernel.yama.ptrace_scope is 3, which forbids that to everyone; use a core file".into(),
        _ => format!("kernel.yama.ptrace_scope restricts that; set it to 0, {}", remedy("CAP_SYS_PTRACE")),
    }
}
