//! The state of the running thread and of its process.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use heaptrace_common::event::{Call, Stack};
use heaptrace_common::gate::Note;
use heaptrace_common::runtime::{Reading, STACK_WORDS};
use heaptrace_common::state::{Control, Process};

use crate::copy::StackCopy;
use crate::kernel::{self, Task};
use crate::maps::{self, BLANK_THREAD, CGROUP, PROCESSES, THREADS, borrow, config, load, offset};
use crate::pending::{Pending, Search};

pub const WINDOW_WORDS: usize = 64;

/// Private to one thread, whose programs never nest, so it also serves as scratch space.
#[repr(C)]
pub struct Thread {
    /// The kernel's own id of the process. It exposes an entry left by an earlier thread.
    tgid: u32,
    pub pid: u32,
    pub tid: u32,
    runs_until_timed: u32,
    timed_since: u64,
    pub mm: u64,
    pub bytes_until_sample: u64,
    pub last_freed: u64,
    pub last_freed_by: u64,
    pub old_break: u64,
    pub old_pages: u64,
    pub arguments: [u64; 4],
    /// The call whose own calls are not counted.
    pub call: Pending,
    /// The innermost call whose own calls are counted, as those of `operator new` are.
    pub open_call: Pending,
    pub search: Search,
    /// A copy of `struct pt_regs`, which unlike the context can be indexed by a variable.
    pub registers: [u64; 32],
    pub note: Note,
    pub event: Call,
    pub window_start: u64,
    pub window: [u64; WINDOW_WORDS],
    pub reading: Reading,
    /// Not zero if the stack names things that the collector must read while they last.
    pub has_keys: u64,
    /// Where the walk began.
    pub first_sp: u64,
    pub record: StackRecord,
    pub copy: StackCopy,
}

#[repr(C)]
pub struct StackRecord {
    pub head: Stack,
    pub frames: [u64; STACK_WORDS],
}

/// All that a program knows once it has found that the running thread is traced.
pub struct Traced {
    pub thread: &'static mut Thread,
    pub process: &'static mut Process,
    pub control: &'static mut Control,
}

impl Traced {
    #[inline(always)]
    pub fn current(control: &'static mut Control) -> Option<Self> {
        let ids = bpf_get_current_pid_tgid();
        let (tgid, tid) = ((ids >> 32) as u32, ids as u32);
        let thread = match borrow(THREADS.get_ptr_mut(tid)) {
            Some(thread) if thread.tgid == tgid => thread,
            _ => {
                if !admit(tgid, tid) {
                    return None;
                }
                borrow(THREADS.get_ptr_mut(tid))?
            }
        };
        let process = borrow(PROCESSES.get_ptr_mut(thread.pid))?;
        Some(Self { thread, process, control })
    }

    /// Gives the process a new address space if code was unmapped, since other code may take its
    /// place. The loader allocates between any `dlclose` and the next library's mapping, so looking
    /// at every allocation is soon enough, and needs no probe where debuggers put their breakpoint.
    #[inline(always)]
    pub fn notice_unmapped_code(&mut self) {
        let pages: u64 = kernel::read(self.thread.mm, offset!(mm_exec_vm));
        let before = load(&self.process.code_pages);
        if pages != before {
            if pages < before || self.process.borrowed_space != 0 {
                self.process.space = kernel::random_word();
                self.process.borrowed_space = 0;
            }
            self.process.code_pages = pages;
        }
    }

    /// Times one run in so many, a prime so as not to fall in step with the target.
    const TIMED_EVERY: u32 = 61;

    #[inline(always)]
    pub fn start_timing(&mut self) {
        if self.thread.runs_until_timed == 0 {
            self.thread.runs_until_timed = Self::TIMED_EVERY;
            self.thread.timed_since = kernel::now();
        }
        self.thread.runs_until_timed -= 1;
    }

    #[inline(always)]
    pub fn stop_timing(&mut self) {
        /// A run that seems longer was preempted.
        const LONGEST_NS: u64 = 50_000;
        if self.thread.timed_since != 0
            && let Some(counters) = maps::counters()
        {
            let took = (kernel::now() - self.thread.timed_since).min(LONGEST_NS);
            maps::add(&mut counters.busy_ns, took * u64::from(Self::TIMED_EVERY));
            self.thread.timed_since = 0;
        }
    }

    /// Starts the thread's next event.
    #[inline(always)]
    pub fn begin(&mut self, kind: u8, time_ns: u64, address: u64) {
        let thread = &mut *self.thread;
        thread.event.header = maps::header(kind, thread.pid, thread.tid, time_ns, self.control);
        thread.event.address = address;
        thread.event.stack = 0;
    }

    /// Sends the first `bytes` of the event, or counts it as lost.
    #[inline(always)]
    pub fn send(&mut self, bytes: usize) {
        if !maps::send(&self.thread.event, bytes) {
            maps::count_loss(self.control);
        }
    }
}

/// Makes the running thread's state, if its process is followed and passes the filter.
#[inline(never)]
fn admit(tgid: u32, tid: u32) -> bool {
    let task = Task::current();
    let pid = if config!(pid_namespace) == 0 { tgid } else { task.leader().local_id() };
    let Some(process) = borrow(PROCESSES.get_ptr_mut(pid)) else { return false };
    if process.matched == 0 {
        if !passes_filter(task) {
            return false;
        }
        process.matched = 1;
    }
    let made = BLANK_THREAD.get(0).is_some_and(|blank| THREADS.insert(tid, blank, 0).is_ok());
    let Some(thread) = borrow(THREADS.get_ptr_mut(tid)).filter(|_| made) else {
        if let Some(control) = maps::control() {
            maps::count_loss(control);
        }
        return false;
    };
    thread.tgid = tgid;
    thread.pid = pid;
    thread.tid = task.local_id();
    thread.mm = task.mm();
    thread.runs_until_timed = kernel::random() % Traced::TIMED_EVERY;
    true
}

/// `task` is the running one, or a child that it has just forked.
#[inline(always)]
pub fn passes_filter(task: Task) -> bool {
    if config!(by_cgroup) != 0 && CGROUP.current_task_under_cgroup(0) != Ok(true) {
        return false;
    }
    let wanted = [config!(name[0]), config!(name[1])];
    if wanted[0] == 0 {
        return true;
    }
    // The kernel pads a name with zeros.
    let name = task.leader().name();
    name[0] == wanted[0] && name[1] == wanted[1]
}
