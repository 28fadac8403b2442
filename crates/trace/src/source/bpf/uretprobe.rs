//! Tries the system call by which x86_64 leaves a return probe, in a throwaway child.
//!
//! The kernel answers it with SIGILL unless it comes from the trampoline, so that signal shows that
//! the call got through (`sys_uretprobe` in arch/x86/kernel/uprobes.c). No probe is needed.

use std::mem::offset_of;
use std::sync::LazyLock;

use libc::{c_int, c_long, sock_filter};

const NUMBER: u32 = 335;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// The trampoline traps instead, as before Linux 6.11 and on other processors.
    Absent,
    /// A seccomp filter gets to judge it, as in Linux 6.11 to 6.12.13, or that cannot be ruled out.
    Filtered,
    Exempt,
}

pub fn call() -> Call {
    static FOUND: LazyLock<Call> = LazyLock::new(|| {
        if !cfg!(target_arch = "x86_64") {
            return Call::Absent;
        }
        if gets_through(true) == Some(true) {
            return Call::Exempt;
        }
        // SAFETY: this request takes no pointers.
        let has_own_filter = unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0;
        // A filter around heaptrace can make the call look absent.
        if !has_own_filter && gets_through(false) == Some(false) { Call::Absent } else { Call::Filtered }
    });
    *FOUND
}

const REACHED: c_int = 0;
const RETURNED: c_int = 1;
const UNTRIED: c_int = 2;

/// Whether a child's call reaches the kernel's code for it. `None` if the child could not try.
fn gets_through(with_filter: bool) -> Option<bool> {
    // SAFETY: this is `fork` with no signal at the end, so that nothing else waits for the child. The
    // child makes only system calls, which is safe whatever locks other threads held.
    let child = unsafe { libc::syscall(libc::SYS_clone, 0_usize, 0_usize, 0_usize, 0_usize, 0_usize) };
    if child == 0 {
        exit(try_call(with_filter));
    }
    let mut status = 0;
    // SAFETY: the kernel writes `status`.
    while child < 0 || unsafe { libc::waitpid(child as c_int, &raw mut status, libc::__WALL) } < 0 {
        if child < 0 || std::io::Error::last_os_error().kind() != std::io::ErrorKind::Interrupted {
            return None;
        }
    }
    match libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status))? {
        REACHED => Some(true),
        RETURNED => Some(false),
        _ => None,
    }
}

fn exit(status: c_int) -> ! {
    // SAFETY: it runs nothing of the parent's on the way out.
    unsafe { libc::_exit(status) }
}

/// The child's life.
fn try_call(with_filter: bool) -> c_int {
    extern "C" fn reached(_: c_int) {
        exit(REACHED);
    }
    // SAFETY: the handler only exits, and the set is initialized before the kernel reads it.
    unsafe {
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&raw mut none);
        libc::signal(libc::SIGILL, reached as extern "C" fn(c_int) as libc::sighandler_t);
        libc::sigprocmask(libc::SIG_SETMASK, &raw const none, std::ptr::null_mut());
    }
    // A filter around heaptrace may kill the child, which should leave no core.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    if with_filter && !refuse_call() {
        return UNTRIED;
    }
    // SAFETY: the call takes no arguments, and from here it changes nothing.
    unsafe { libc::syscall(NUMBER as c_long) };
    RETURNED
}

/// Installs a filter that fails this one call.
fn refuse_call() -> bool {
    let rule = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset_of!(libc::seccomp_data, nr) as u32),
        rule(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, NUMBER),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    rustix::thread::set_no_new_privs(true).is_ok()
        // SAFETY: the kernel reads `filter` and `rules`, which outlive the call.
        && unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) } == 0
}
