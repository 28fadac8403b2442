//! Follows processes through `fork`, `exec` and exit.
//!
//! Newer kernels can preempt a tracepoint's program, and then skip it for every other task on that CPU. So each program is
//! attached three times under different names, and the first copy that runs does the work. Only the last wakes the
//! collector, since that is what usually preempts it.

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_RB_FORCE_WAKEUP};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use heaptrace_common::event::{ProcessEvent, flag, kind};
use heaptrace_common::state::Process;

use crate::kernel::{self, Task};
use crate::maps::{self, EVENTS, PROCESSES, THREADS, borrow, config, count, offset};
use crate::python::{INTERPRETERS, WALKERS};
use crate::thread::passes_filter;

/// What stands for the last fork or exec of each thread that has made one.
#[map]
static HANDLED: HashMap<u32, u64> = HashMap::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// Not zero while the collector has yet to be woken for an event.
#[map]
static UNANNOUNCED: Array<u64> = Array::with_max_entries(1, 0);

macro_rules! copies {
    ($body:ident: $($name:ident),+; $last:ident) => {
        $(
            #[raw_tracepoint]
            pub fn $name(context: RawTracePointContext) -> u32 {
                $body(context)
            }
        )+

        #[raw_tracepoint]
        pub fn $last(context: RawTracePointContext) -> u32 {
            $body(context);
            wake_collector()
        }
    };
}

copies!(forked: process_fork_0, process_fork_1; process_fork_2);
copies!(executed: process_exec_0, process_exec_1; process_exec_2);
copies!(exited: process_exit_0, process_exit_1; process_exit_2);

#[inline(never)]
fn wake_collector() -> u32 {
    if let Some(unannounced) = borrow(UNANNOUNCED.get_ptr_mut(0)).filter(|it| maps::load(*it) != 0) {
        *unannounced = 0;
        if let Some(entry) = EVENTS.reserve::<u64>(0) {
            entry.discard(BPF_RB_FORCE_WAKEUP.into());
        }
    }
    0
}

/// No earlier copy of the program has seen this event of the running thread.
#[inline(never)]
fn is_first_copy(event: u64) -> bool {
    let tid = bpf_get_current_pid_tgid() as u32;
    if borrow(HANDLED.get_ptr_mut(tid)).is_some_and(|last| *last == event) {
        return false;
    }
    let _ = HANDLED.insert(tid, event, 0);
    true
}

#[inline(never)]
fn announce(kind: u8, task: &Task, pid: u32, seed: u64, parent: u32) {
    let Some(control) = maps::control() else { return };
    let mut header = maps::header(kind, pid, pid, kernel::now(), control);
    if kind == kind::EXIT && kernel::read::<u64>(task.signal(), offset!(signal_oom_mm)) != 0 {
        header.flags = flag::OUT_OF_MEMORY;
    }
    if (config!(by_cgroup) != 0 || config!(name[0]) != 0) && passes_filter(*task) {
        header.flags |= flag::SELECTED;
    }
    let event = ProcessEvent { header, seed, parent: parent.into(), name: task.name() };
    if !maps::send(&event, size_of::<ProcessEvent>()) {
        maps::count_loss(control);
    }
    if let Some(unannounced) = borrow(UNANNOUNCED.get_ptr_mut(0)) {
        *unannounced = 1;
    }
}

/// Runs before the child does.
#[inline(always)]
fn forked(context: RawTracePointContext) -> u32 {
    let child = Task(context.arg(1));
    if !child.is_leader() {
        return 0;
    }
    let parent = Task(context.arg(0)).leader().local_id();
    let inherited = borrow(PROCESSES.get_ptr_mut(parent));
    let pid = child.local_id();
    if pid == 0 || (inherited.is_none() && config!(system_wide) == 0) {
        return 0;
    }
    if !is_first_copy(child.0 ^ u64::from(pid) << 40) {
        return 0;
    }
    if config!(follow_forks) == 0 {
        announce(kind::FORK_IGNORED, &child, pid, 0, parent);
        return 0;
    }
    let (seed, parent_seed) = (kernel::random_word(), inherited.as_ref().map(|parent| parent.seed));
    let mut process = Process { seed, space: seed, code_pages: 0, borrowed_space: 0, matched: 0 };
    // The parent's rules hold only if it has unmapped no code since it was last looked at.
    process.code_pages = kernel::read(child.mm(), offset!(mm_exec_vm));
    if let Some(inherited) = inherited
        && inherited.code_pages == process.code_pages
    {
        process.space = inherited.space;
        process.borrowed_space = 1;
    }
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on the stack")]
    if let Some(interpreter) = borrow(INTERPRETERS.get_ptr_mut(parent))
        && Some(interpreter.seed) == parent_seed
        && INTERPRETERS.insert(pid, &*interpreter, 0).is_ok()
        && let Some(copy) = borrow(INTERPRETERS.get_ptr_mut(pid))
    {
        copy.seed = seed;
    }
    if PROCESSES.insert(pid, process, 0).is_ok() {
        announce(kind::FORK, &child, pid, seed, parent);
    } else {
        count!(lost_processes);
    }
    0
}

#[inline(always)]
fn executed(context: RawTracePointContext) -> u32 {
    let task = Task::current();
    let pid = task.local_id();
    let Some(process) = borrow(PROCESSES.get_ptr_mut(pid)) else { return 0 };
    // The new address space was made while the old one still had its place.
    if !is_first_copy(task.mm()) {
        return 0;
    }
    // A thread that is not the main one takes the main one's id; the argument is its old id.
    let old_id = context.arg::<u64>(1) as u32;
    if old_id != bpf_get_current_pid_tgid() as u32 {
        let _ = HANDLED.remove(old_id);
    }
    let _ = THREADS.remove(old_id);
    let _ = THREADS.remove(bpf_get_current_pid_tgid() as u32);
    let seed = kernel::random_word();
    *process = Process { seed, space: seed, code_pages: 0, borrowed_space: 0, matched: 0 };
    if config!(debug) != 0 {
        debug!(&context, "pid {} has a new image with seed {:x}", pid, seed);
    }
    announce(kind::EXEC, &task, pid, seed, 0);
    0
}

/// Runs for every thread. A later copy finds nothing left to remove.
#[inline(always)]
fn exited(_context: RawTracePointContext) -> u32 {
    let _ = HANDLED.remove(bpf_get_current_pid_tgid() as u32);
    let _ = THREADS.remove(bpf_get_current_pid_tgid() as u32);
    let _ = WALKERS.remove(bpf_get_current_pid_tgid() as u32);
    let task = Task::current();
    let leader = task.leader();
    let pid = leader.local_id();
    if task.group_is_dead() {
        let _ = INTERPRETERS.remove(pid);
        // Two threads can get here; the one that removes the entry speaks for both.
        if PROCESSES.remove(pid).is_ok() {
            let status: u32 = match task.group_is_exiting() {
                true => kernel::read(task.signal(), offset!(signal_exit_code)),
                false => kernel::read(task.0, offset!(task_exit_code)),
            };
            announce(kind::EXIT, &leader, pid, status.into(), 0);
        }
    } else if task.0 == leader.0 && PROCESSES.get_ptr(pid).is_some() && !task.group_is_exiting() {
        announce(kind::LEADER_EXIT, &leader, pid, 0, 0);
    }
    0
}
