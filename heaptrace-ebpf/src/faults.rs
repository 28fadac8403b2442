//! Records page faults once they are served. The program runs for every fault on the host.

use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use heaptrace_common::event::{Call, kind};
use heaptrace_common::state::recording;

use crate::growth::Saved;
use crate::maps::{count, load};
use crate::{arch, kernel, walk};

#[perf_event]
pub fn page_fault(context: PerfEventContext) -> u32 {
    count!(system_calls);
    // A fault inside a system call has the kernel's registers in its context. The task has the user's either way.
    // SAFETY: the verifier checks the context's field.
    let (address, saved) = (unsafe { (*context.ctx).addr }, Saved(kernel::user_registers()));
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
