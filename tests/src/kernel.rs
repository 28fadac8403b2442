//! What the kernel has, and what it says of a trace: witnesses that owe nothing to heaptrace.

use std::collections::BTreeSet;
use std::fs;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Multi,
    Tracefs,
}

/// Whether the kernel's BTF has a type, a function or a constant of this name.
pub fn has(name: &str) -> bool {
    /// The names come last, and are text.
    static NAMES: LazyLock<String> = LazyLock::new(|| {
        let btf = fs::read("/sys/kernel/btf/vmlinux").expect("the kernel has no BTF");
        let length = u32::from_ne_bytes([btf[20], btf[21], btf[22], btf[23]]) as usize;
        String::from_utf8_lossy(&btf[btf.len() - length..]).into_owned()
    });
    NAMES.contains(&format!("\0{name}\0"))
}

/// How a trace of a running process should attach.
pub fn best_link() -> Link {
    static HAS_LINKS: LazyLock<bool> = LazyLock::new(|| has("BPF_TRACE_UPROBE_MULTI"));
    if *HAS_LINKS { Link::Multi } else { Link::Tracefs }
}

/// Whether the scheduler may swap the perf events that related tasks have inherited. Linux 6.12 can forbid that.
pub fn swaps_perf_events() -> bool {
    !has("nr_no_switch_fast")
}

/// The values of a field of `/proc/PID/fdinfo`, over all descriptors that have it.
pub fn descriptor_fields(pid: u32, field: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    let value =
        |text: String| Some(text.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned());
    entries.filter_map(|entry| value(fs::read_to_string(entry.path()).ok()?)).collect()
}

/// The kinds of link to uprobes that a process holds.
pub fn links(pid: u32) -> BTreeSet<Link> {
    let kind = |name: String| match name.as_str() {
        "perf" => Some(Link::Tracefs),
        name => name.ends_with("probe_multi").then_some(Link::Multi),
    };
    descriptor_fields(pid, "link_type:").into_iter().filter_map(kind).collect()
}
