//! Gets the calling thread a CPU beside a target that fills them all. It is fine to be refused.

pub fn raise_priority() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15);
}

/// A nice value counts only within heaptrace's own cgroup or session. This goes before every ordinary
/// thread, so it is only for short work.
pub fn use_realtime_policy() {
    set_policy(libc::SCHED_FIFO, 1);
}

/// Undoes [`use_realtime_policy`].
pub(crate) fn use_normal_policy() {
    set_policy(libc::SCHED_OTHER, 0);
}

fn set_policy(policy: i32, priority: i32) {
    // SAFETY: the parameters are plain integers, and are only read.
    unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = priority;
        libc::sched_setscheduler(0, policy, &raw const parameters);
    }
}
