//! Records page faults once they are served. The program runs for every fault on the host.

use aya_ebpf::helpers::{bpf_get_current_task_btf, bpf_task_pt_regs};
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use heaptrace_common::event::{Call, kind};
use heaptrace_common::state::recording;

use crate::growth::Saved;
use crate::maps::{self, load};
use crate::{arch, kernel, walk};

#[perf_event]
pub fn page_fault(context: PerfEventContext) -> u32 {
    if let Some(counters) = maps::counters() {
        maps::add(&mut counters.system_calls, 1);
    }
    // A fault inside a system call has the kernel's registers in its context. The task has the user's either way.
    // SAFETY: the verifier checks the context's field, and the helpers take the running task.
    let (address, saved) = unsafe { ((*context.ctx).addr, bpf_task_pt_regs(bpf_get_current_task_btf())) };
    let saved = Saved(saved as u64);
    let Some(mut traced) = saved.traced().filter(|it| load(&it.control.recording) == recording::ALL) else {
        return 0;
    };
    traced.start_timing();
    traced.notice_unmapped_code();
    traced.begin(kind::TOUCHED, kernel::now(), address);
    traced.thread.record.head.registers = saved.for_walk();
    // Rules and names are looked up just before an address, as suits one that a call returns to.
    traced.thread.record.head.registers.pc += arch::SHORTEST_INSTRUCTION;
    walk::attach_stack(&mut traced);
    traced.send(Call::UP_TO_STACK);
    traced.stop_timing();
    0
}
