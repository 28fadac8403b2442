//! Watches the system calls that change the address space. Both programs run for every system call
//! on the host, so they look at its number first.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::rule::Registers;
use heaptrace_common::state::recording;

use crate::arch::{self, BRK, MMAP, MPROTECT, MREMAP, MUNMAP, SHMAT, SHMDT};
use crate::maps::{self, count, load, offset};
use crate::thread::Traced;
use crate::kernel::{self, Task};
use crate::walk;

const PROT_ACCESS: u64 = 7;
const PROT_WRITE: u64 = 2;
pub const MAP_FIXED: u64 = 0x10;
const MAP_SHARED: u64 = 1;
pub const MAP_ANONYMOUS: u64 = 0x20;
const MREMAP_DONTUNMAP: u64 = 4;

/// The address of the `pt_regs` that the system call saved.
#[derive(Clone, Copy)]
pub struct Saved(pub u64);

impl Saved {
    #[inline(always)]
    pub fn register(self, index: usize) -> u64 {
        kernel::read(self.0, index as u32 * 8)
    }

    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        self.register(arch::SYSCALL_ARGUMENTS[index])
    }

    #[inline(always)]
    pub fn for_walk(self) -> Registers {
        Registers {
            pc: self.register(arch::PC),
            sp: self.register(arch::SP),
            fp: self.register(arch::FP),
            lr: arch::LR.map_or(0, |lr| self.register(lr)),
        }
    }

    /// The inode of the file that an `mmap` names, or zero.
    #[inline(always)]
    pub fn mapped_inode(self) -> u64 {
        let table = kernel::read(kernel::read(Task::current().0, offset!(task_files)), offset!(files_table));
        let file = kernel::read(kernel::read(table, offset!(table_files)), (self.argument(4) as u32).wrapping_mul(8));
        kernel::read(file, offset!(file_inode))
    }

    /// An `mmap` of `/dev/zero`, or a shared one of a file that exists only in memory.
    #[inline(always)]
    fn maps_memory(self) -> bool {
        const TMPFS: u32 = 0x0102_1994;
        const HUGETLBFS: u32 = 0x9584_58f6;
        const DEV_ZERO: u32 = 1 << 20 | 5;
        let inode = self.mapped_inode();
        let system = kernel::read(kernel::read(inode, offset!(inode_super_block)), offset!(super_block_magic));
        match kernel::read(inode, offset!(inode_device)) {
            0 => matches!(system, TMPFS | HUGETLBFS) && self.argument(3) & MAP_SHARED != 0,
            device => device == DEV_ZERO,
        }
    }

    /// The running thread, if it is traced and its system calls have the numbers in `arch`.
    #[inline(always)]
    pub fn traced(self) -> Option<Traced> {
        let control = maps::control().filter(|control| load(&control.recording) != recording::NOTHING)?;
        let (register, mask, native) = arch::NATIVE;
        Traced::current(control).filter(|_| self.register(register) & mask == native)
    }
}

/// Sets a range aside before it is unmapped, since another thread can map it before the call returns.
#[raw_tracepoint]
pub fn system_call_entry(context: RawTracePointContext) -> u32 {
    let number = context.arg::<u64>(1) as u32;
    if !matches!(number, MUNMAP | MREMAP | BRK | SHMAT | SHMDT) {
        return 0;
    }
    let saved = Saved(context.arg(0));
    let Some(mut traced) = saved.traced() else { return 0 };
    if number == BRK {
        traced.thread.old_break = kernel::read(traced.thread.mm, offset!(mm_brk));
    } else if number == SHMAT || number == SHMDT {
        traced.thread.old_pages = kernel::read(traced.thread.mm, offset!(mm_total_vm));
    } else if number == MUNMAP || saved.argument(3) & MREMAP_DONTUNMAP == 0 {
        traced.begin(kind::UNMAPPING, kernel::now(), saved.argument(0));
        traced.thread.event.size = saved.argument(1);
        traced.send(Call::UP_TO_STACK);
    }
    0
}

#[raw_tracepoint]
pub fn system_call_exit(context: RawTracePointContext) -> u32 {
    count!(system_calls);
    let saved = Saved(context.arg(0));
    let number = saved.register(arch::SYSCALL_NUMBER) as u32;
    if matches!(number, MMAP | MPROTECT | MUNMAP | BRK | MREMAP | SHMAT | SHMDT)
        && let Some(mut traced) = saved.traced()
    {
        traced.start_timing();
        traced.notice_unmapped_code();
        report(&mut traced, saved, number, context.arg(1));
        traced.stop_timing();
    }
    0
}

#[inline(always)]
fn report(traced: &mut Traced, saved: Saved, number: u32, result: u64) {
    let failed = (-4095..0).contains(&(result as i64));
    let (mut address, mut size, third) = (saved.argument(0), saved.argument(1), saved.argument(2));
    (traced.thread.event.old_address, traced.thread.event.count) = (address, size);
    let kind = match number {
        MUNMAP | MREMAP if failed => kind::FAILED,
        _ if failed => return,
        MUNMAP => kind::RELEASED,
        MREMAP => {
            (address, size) = (result, third);
            kind::MOVED
        }
        MPROTECT if third & PROT_WRITE != 0 => kind::OPENED,
        MPROTECT if third & PROT_ACCESS == 0 => kind::CLOSED,
        MPROTECT => return,
        MMAP => {
            address = result;
            match (saved.argument(3) & MAP_ANONYMOUS != 0 || saved.maps_memory(), third & PROT_ACCESS) {
                (false, _) => kind::UNMAPPED,
                (_, 0) => kind::RESERVED,
                _ => kind::MAPPED,
            }
        }
        SHMAT | SHMDT => {
            traced.thread.event.count = address;
            size = traced.thread.old_pages.abs_diff(kernel::read(traced.thread.mm, offset!(mm_total_vm)));
            address = if number == SHMAT { result } else { address };
            if number == SHMAT { kind::ATTACHED } else { kind::DETACHED }
        }
        _ => {
            // A `brk` that fails returns the old break.
            let old = core::mem::take(&mut traced.thread.old_break);
            if old == 0 || old == result {
                return;
            }
            (address, size) = (old.min(result), old.abs_diff(result));
            if result > old { kind::MAPPED } else { kind::UNMAPPED }
        }
    };
    traced.begin(kind, kernel::now(), address);
    traced.thread.event.size = size;
    if number == MMAP && saved.argument(3) & MAP_FIXED != 0 {
        traced.thread.event.header.flags = flag::REPLACES;
    }
    if matches!(kind, kind::MAPPED | kind::OPENED | kind::MOVED | kind::ATTACHED)
        && load(&traced.control.recording) == recording::ALL
    {
        // The saved address follows the system call's instruction, as a return address would.
        traced.thread.record.head.registers = saved.for_walk();
        walk::attach_stack(traced);
    }
    traced.send(Call::WHOLE);
}
