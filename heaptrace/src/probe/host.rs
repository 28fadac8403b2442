//! What this machine allows, and the guards against probes that would harm a target.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::thread::CapabilitySet;

use super::btf;
use crate::target::process::Status;

/// Probes cannot run here at all, whatever the target.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kernel(pub u32, pub u32, pub u32);

impl Kernel {
    /// `bpf_loop` came in 5.17, and arm64 could mix tail calls with functions from 6.0.
    pub const OLDEST: Self = if cfg!(target_arch = "aarch64") { Self(6, 0, 0) } else { Self(5, 17, 0) };

    pub fn running() -> Self {
        Self::parse(&rustix::system::uname().release().to_string_lossy())
    }

    fn parse(release: &str) -> Self {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
        let mut next = || numbers.next().unwrap_or(0);
        Self(next(), next(), next())
    }

    /// Whether a return probe makes a system call that a seccomp filter gets to judge.
    fn filters_return_probes(self) -> bool {
        (Self(6, 11, 0)..Self(6, 12, 14)).contains(&self) || (Self(6, 13, 0)..Self(6, 14, 0)).contains(&self)
    }

    /// Sessions came in 6.13, where they would also arm return probes in children that are not traced.
    pub fn has_sessions(self) -> bool {
        self >= Self(6, 14, 0)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Linux {}.{}.{}", self.0, self.1, self.2)
    }
}

/// Something that tracing needs, and what to do if it is missing.
pub struct Requirement {
    pub name: &'static str,
    pub found: String,
    pub problem: Option<String>,
}

/// Otherwise a pid names one process to the kernel, and another in `/proc`.
pub fn has_own_proc() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()))
}

pub fn requirements() -> Vec<Requirement> {
    let kernel = Kernel::running();
    let capabilities =
        rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let privileged = capabilities.contains(CapabilitySet::SYS_ADMIN)
        || capabilities.contains(CapabilitySet::BPF | CapabilitySet::PERFMON | CapabilitySet::SYS_PTRACE);
    let need = |name, found: &str, met: bool, problem: &str| Requirement {
        name,
        found: found.into(),
        problem: (!met).then(|| problem.into()),
    };
    vec![
        need(
            "processor",
            std::env::consts::ARCH,
            cfg!(all(target_endian = "little", any(target_arch = "x86_64", target_arch = "aarch64"))),
            "tracing needs x86_64 or aarch64, because probes can corrupt 32-bit arm code; use `heaptrace arenas` or `heaptrace objects`",
        ),
        need(
            "privileges",
            "enough to load probes",
            privileged,
            "tracing needs root (or the capabilities CAP_BPF, CAP_PERFMON and CAP_SYS_PTRACE); run it again with sudo",
        ),
        need(
            "kernel version",
            &kernel.to_string(),
            kernel >= Kernel::OLDEST,
            &format!(
                "tracing needs {} or later, and this is {kernel}; upgrade the kernel, or use `heaptrace arenas`",
                Kernel::OLDEST
            ),
        ),
        need(
            "uprobes",
            "present",
            Path::new("/sys/bus/event_source/devices/uprobe").exists(),
            "this kernel has no uprobes, or /sys is not mounted; use a kernel with CONFIG_UPROBE_EVENTS=y",
        ),
        need(
            "BTF",
            btf::PATH,
            Path::new(btf::PATH).exists(),
            &format!("this kernel has no BTF at {}; use a kernel with CONFIG_DEBUG_INFO_BTF=y", btf::PATH),
        ),
        need(
            "/proc",
            "of this pid namespace",
            has_own_proc(),
            "/proc does not belong to heaptrace's pid namespace; mount one that does, as `unshare --mount-proc` would",
        ),
    ]
}

pub fn check() -> Result<(), Unavailable> {
    requirements()
        .into_iter()
        .find_map(|need| need.problem)
        .map_or(Ok(()), |problem| Err(Unavailable(problem)))
}

/// The inode of heaptrace's pid namespace, or zero if that is the host's.
pub fn pid_namespace() -> u32 {
    const HOST: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid")
        .map_or(0, |file| if file.ino() == HOST { 0 } else { file.ino() as u32 })
}

/// Refuses return probes where they could kill the target. `None` stands for any process at all.
pub fn check_return_probes(target: Option<&Status>) -> Result<()> {
    if cfg!(target_arch = "x86_64") { check_x86(Kernel::running(), target) } else { Ok(()) }
}

fn check_x86(kernel: Kernel, target: Option<&Status>) -> Result<()> {
    let (danger, fixed) = if kernel.filters_return_probes() && target.is_none_or(|target| target.seccomp) {
        ("a seccomp filter", "6.12.14 or 6.14")
    } else if kernel < Kernel(6, 11, 0) && target.is_some_and(|target| target.shadow_stack) {
        ("a shadow stack", "6.11")
    } else {
        return Ok(());
    };
    let who = target.map_or("some may".into(), |target| format!("process {} does", target.pid));
    bail!(
        "on {kernel} a return probe can kill a process that has {danger}, and {who}; \
         use --growth, upgrade to Linux {fixed}, or accept the risk with --unsafe-probes"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn return_probes_are_refused_exactly_where_they_kill() {
        let plain = Status::default();
        let filtered = Status { seccomp: true, ..Status::default() };
        let shadowed = Status { shadow_stack: true, ..Status::default() };
        for (release, seccomp_kills, shadow_stack_kills) in [
            ("6.1.0-37-amd64", false, true),
            ("6.10.14", false, true),
            ("6.11.0-rc1", true, false),
            ("6.12.13+bpo", true, false),
            ("6.12.14", false, false),
            ("6.13.2-arch1", true, false),
            ("6.14", false, false),
        ] {
            let refused = |target| check_x86(Kernel::parse(release), target).is_err();
            assert!(!refused(Some(&plain)), "{release}");
            assert_eq!(refused(Some(&filtered)), seccomp_kills, "{release}");
            assert_eq!(refused(None), seccomp_kills, "{release}");
            assert_eq!(refused(Some(&shadowed)), shadow_stack_kills, "{release}");
        }
    }
}
