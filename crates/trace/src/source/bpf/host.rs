//! What this machine allows, and the guards against probes that would harm a target.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use heaptrace_os::own::privilege::{self};
use heaptrace_os::process::Status;
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::Access;
use rustix::thread::CapabilitySet;

use super::sys::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, perf_event_open};
use super::uretprobe::{self, Call};
use super::{btf, features};

/// Probes cannot run here at all, whatever the target.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

/// Something that tracing needs, and what to do if it is missing.
pub struct Requirement {
    pub name: &'static str,
    pub found: String,
    pub problem: Option<String>,
}

const PRIVILEGES: &str = "privileges";
/// What a trace needs in place of root.
const CAPABILITIES: &str = "CAP_BPF, CAP_PERFMON, CAP_SYS_PTRACE and CAP_DAC_OVERRIDE";

/// What stands in the way of a trace, as far as privileges go.
fn missing_privilege() -> Option<String> {
    let held = privilege::held();
    if held.contains(CapabilitySet::SYS_ADMIN) {
        return None;
    }
    // Debian and Ubuntu add levels above 2, at which CAP_PERFMON may not be enough.
    let level = procfs::sysctl("kernel.perf_event_paranoid").unwrap_or(0);
    let is_strict = level > 2;
    let strictness = format!("CAP_SYS_ADMIN while kernel.perf_event_paranoid is {level}");
    if !held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON | CapabilitySet::SYS_PTRACE) {
        let more = if is_strict { format!(", with {strictness}") } else { String::new() };
        let lacking = (CapabilitySet::BPF
            | CapabilitySet::PERFMON
            | CapabilitySet::SYS_PTRACE
            | CapabilitySet::DAC_OVERRIDE)
            - held;
        let lacking = Vec::from_iter(lacking.iter_names().map(|(name, _)| format!("CAP_{name}"))).join(", ");
        return Some(match privilege::is_root() {
            true => format!(
                "tracing needs {CAPABILITIES}{more}, and root here lacks {lacking}; {}",
                privilege::remedy("those")
            ),
            false => format!("tracing needs root (or {CAPABILITIES}{more}); run it again with sudo"),
        });
    }
    let open =
        || perf_event_open(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, (0, -1), |event| event.set_disabled(1));
    (is_strict && open().is_err_and(|error| error.raw_os_error() == Some(libc::EACCES))).then(|| {
        format!("tracing needs {strictness}; lower that sysctl to 2, or {}", privilege::remedy("that"))
    })
}

pub fn requirements() -> Vec<Requirement> {
    let kernel = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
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
            "probes need x86_64 or aarch64, because they can corrupt 32-bit arm code; use --preload, `heaptrace arenas` or `heaptrace objects`",
        ),
        Requirement { name: PRIVILEGES, found: "enough to load probes".into(), problem: missing_privilege() },
        need(
            "kernel version",
            &kernel,
            features::has_cookies(),
            &format!(
                "tracing needs BPF cookies, which came in Linux 5.15, and {kernel} has none; upgrade the kernel, or use `heaptrace arenas`"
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
            procfs::is_of_own_namespace(),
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

/// Whether a trace can be advised.
pub fn access() -> Access {
    let unmet = requirements().into_iter().filter_map(|need| Some((need.name == PRIVILEGES, need.problem?)));
    match unmet.min_by_key(|(is_of_privileges, _)| *is_of_privileges) {
        None => Access::Granted,
        Some((true, _)) if !privilege::is_root() => Access::BySudo,
        Some((_, problem)) => Access::Denied(problem),
    }
}

/// The inode of heaptrace's pid namespace, or zero if that is the host's.
pub fn pid_namespace() -> u32 {
    Proc::own().nested_pid_namespace().unwrap_or(0) as u32
}

/// Rules out return probes where they could kill the target. `None` stands for any process at all.
pub fn check_return_probes(target: Option<&Status>) -> Result<()> {
    if cfg!(target_arch = "x86_64") { check_x86(uretprobe::call(), target) } else { Ok(()) }
}

fn check_x86(call: Call, target: Option<&Status>) -> Result<()> {
    // Return probes learned of shadow stacks when they got their system call.
    let danger = match call {
        Call::Filtered if target.is_none_or(|target| target.seccomp) => "a seccomp filter",
        // One that only seems to be filtered may be absent.
        Call::Absent | Call::Filtered if target.is_some_and(|target| target.shadow_stack) => "a shadow stack",
        _ => return Ok(()),
    };
    let who = target.map_or("some may".into(), |target| format!("process {} does", target.pid));
    bail!(
        "on this kernel a return probe can kill a process that has {danger}, and {who}; \
         so a function whose exits cannot be found goes untraced, and --unsafe-probes may kill; Linux 6.12.14 and 6.14 have the fix"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn return_probes_are_ruled_out_where_they_may_kill() {
        let plain = Status::default();
        let filtered = Status { seccomp: true, ..Status::default() };
        let shadowed = Status { shadow_stack: true, ..Status::default() };
        for (call, seccomp_kills, shadow_stack_kills) in
            [(Call::Absent, false, true), (Call::Filtered, true, true), (Call::Exempt, false, false)]
        {
            let refused = |target| check_x86(call, target).is_err();
            assert!(!refused(Some(&plain)), "{call:?}");
            assert_eq!(refused(Some(&filtered)), seccomp_kills, "{call:?}");
            assert_eq!(refused(None), seccomp_kills, "{call:?}");
            assert_eq!(refused(Some(&shadowed)), shadow_stack_kills, "{call:?}");
        }
    }
}
