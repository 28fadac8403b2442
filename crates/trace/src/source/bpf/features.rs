//! What the running kernel can do, found by trying it. Its version does not tell: distributions carry
//! features and fixes back, and some never change the number.

use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use aya_obj::generated::{bpf_cmd, bpf_prog_type};

use super::programs::{UPROBE_MULTI, link_uprobes};
use super::sys::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, bpf_create, perf_event_open};

/// A kernel that refuses to be asked will refuse the probes too, and say why then.
fn has_helper(helper: BpfHelper) -> bool {
    is_helper_supported(ProgramType::KProbe, helper).unwrap_or(true)
}

/// The newest thing that the probes cannot do without. It came in Linux 5.15.
pub fn has_cookies() -> bool {
    has_helper(BpfHelper::BPF_FUNC_get_attach_cookie)
}

/// It came in Linux 5.17.
pub fn has_bpf_loop() -> bool {
    std::env::var_os("HEAPTRACE_NO_BPF_LOOP").is_none() && has_helper(BpfHelper::BPF_FUNC_loop)
}

/// Whether one link can hold many probes, for a whole process. That came in Linux 6.6, and was mended in 6.10.
pub fn has_links() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let Ok(program) = idle_program() else { return false };
        // Only a kernel that knows the link looks at its path. The fix that made the pid filter pass a
        // whole process, and not one thread, also made it refuse a negative pid before that.
        link_error(&program, 0) == Some(libc::EBADF) && link_error(&program, -1) == Some(libc::EINVAL)
    });
    *FOUND
}

fn idle_program() -> std::io::Result<OwnedFd> {
    /// `r0 = 0; exit`
    const RETURN_ZERO: [u64; 2] = [0xb7, 0x95];
    // SAFETY: the kernel reads the instructions and the licence, which are constants.
    unsafe {
        bpf_create(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            load.expected_attach_type = UPROBE_MULTI;
            load.insns = const { &RETURN_ZERO }.as_ptr() as u64;
            load.insn_cnt = RETURN_ZERO.len() as u32;
            load.license = c"GPL".as_ptr() as u64;
        })
    }
}

/// Why the kernel will not link `program` to a directory.
fn link_error(program: &OwnedFd, pid: i32) -> Option<i32> {
    link_uprobes(program, c"/", &[(0, 0)], 0, pid as u32).err()?.raw_os_error()
}

/// The sample type that keeps the scheduler from swapping an inherited perf event with a related
/// task's. Kernels before Linux 6.12 refuse it.
pub fn sample_type_against_swaps() -> Option<u64> {
    const TID_AND_READ: u64 = 2 | 16;
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let event = perf_event_open(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, (0, -1), |event| {
            event.set_disabled(1);
            event.set_inherit(1);
            event.sample_type = TID_AND_READ;
        });
        event.is_ok()
    });
    FOUND.then_some(TID_AND_READ)
}
