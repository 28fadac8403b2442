//! Reads the registers of a thread that sleeps, without waking it. ptrace cannot, and `/proc` shows only a few, but a
//! BPF iterator over that one thread can. It takes the privileges of a trace, and Linux 6.1.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::btf::{Btf, BtfKind};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};

use crate::machine::{Cpu, Machine, Thread};

/// The start of `struct pt_regs`, which is laid out as the start of an `NT_PRSTATUS` set.
const REGISTER_BYTES: i32 = if cfg!(target_arch = "x86_64") { 21 * 8 } else { 34 * 8 };
const TO_READ_BTF: u64 = 32 << 20;
const ITERATOR: u32 = bpf_attach_type::BPF_TRACE_ITER as u32;

pub struct RegisterReader {
    program: OwnedFd,
    machine: Machine,
}

impl RegisterReader {
    /// `None` where it does not work, or memory is short.
    pub fn load(machine: Machine) -> Option<Self> {
        if !matches!(machine.cpu, Cpu::X86_64 | Cpu::Aarch64) || machine.word_size != size_of::<usize>() {
            return None;
        }
        crate::own::available::require(TO_READ_BTF, "reading registers").ok()?;
        let btf = Btf::from_sys_fs().ok()?;
        let (target, code) = (btf.id_by_type_name_kind("bpf_iter_task", BtfKind::Func).ok()?, instructions());
        let program = create(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            // SAFETY: every member of the union is plain integers.
            let load = unsafe { &mut attributes.__bindgen_anon_3 };
            (load.prog_type, load.expected_attach_type) =
                (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, ITERATOR);
            (load.insns, load.insn_cnt) = (code.as_ptr().addr() as u64, code.len() as u32);
            (load.license, load.attach_btf_id) = (c"Dual MIT/GPL".as_ptr().addr() as u64, target);
        })?;
        // Some kernels find only a main thread by its id, and the caller is none.
        let reader = Self { program, machine };
        reader.thread(rustix::thread::gettid().as_raw_pid() as u32).map(|_| reader)
    }

    /// As it was when it entered the kernel.
    pub fn thread(&self, tid: u32) -> Option<Thread> {
        // `union bpf_iter_link_info`.
        let which = [tid, 0, 0, 0];
        let link = create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            // SAFETY: as above.
            let link = unsafe { &mut attributes.link_create };
            (link.__bindgen_anon_1.prog_fd, link.attach_type) = (self.program.as_raw_fd() as u32, ITERATOR);
            link.__bindgen_anon_3.__bindgen_anon_1.iter_info = which.as_ptr().addr() as u64;
            link.__bindgen_anon_3.__bindgen_anon_1.iter_info_len = size_of_val(&which) as u32;
        })?;
        let output = create(bpf_cmd::BPF_ITER_CREATE, |attributes| {
            attributes.iter_create.link_fd = link.as_raw_fd() as u32
        })?;
        let mut set = [0; REGISTER_BYTES as usize];
        File::from(output).read_exact(&mut set).ok()?;
        Some(Thread::from_registers(self.machine.cpu, tid, self.machine.words(&set).collect()))
    }
}

/// Writes the registers of the iterator's task to its output.
fn instructions() -> [u64; 18] {
    const PROBE_READ_KERNEL: i32 = 113;
    const SEQ_WRITE: i32 = 127;
    const TASK_PT_REGS: i32 = 175;
    const FRAME: u64 = 10;
    let encode = |code: u64, to: u64, from: u64, offset: u64, value: i32| {
        code | to << 8 | from << 12 | offset << 16 | u64::from(value as u32) << 32
    };
    let load = |to, from, offset| encode(0x79, to, from, offset, 0);
    let copy = |to, from| encode(0xbf, to, from, 0, 0);
    let set = |to, value| encode(0xb7, to, 0, 0, value);
    let add = |to, value| encode(0x07, to, 0, 0, value);
    let call = |helper| encode(0x85, 0, 0, 0, helper);
    let skip_if_null = |register, count| encode(0x15, register, 0, count, 0);
    [
        // `context->meta->seq` and `context->task`, which is null after the last.
        load(6, 1, 0),
        load(6, 6, 0),
        load(1, 1, 8),
        skip_if_null(1, 12),
        call(TASK_PT_REGS),
        copy(7, FRAME),
        add(7, -REGISTER_BYTES),
        copy(1, 7),
        set(2, REGISTER_BYTES),
        copy(3, 0),
        call(PROBE_READ_KERNEL),
        skip_if_null(6, 4),
        copy(1, 6),
        copy(2, 7),
        set(3, REGISTER_BYTES),
        call(SEQ_WRITE),
        set(0, 0),
        encode(0x95, 0, 0, 0, 0),
    ]
}

fn create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> Option<OwnedFd> {
    // SAFETY: the union is plain integers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the commands in this file only read through the addresses that they are given.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>()) };
    // SAFETY: the descriptor is new.
    (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result as i32) })
}
