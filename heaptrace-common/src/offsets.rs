//! Where the running kernel keeps the fields that the probes read.

use bytemuck::{Pod, Zeroable};

macro_rules! offsets {
    ($($field:ident: $path:expr,)*) => {
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct Offsets {
            $(pub $field: u32,)*
        }

        impl Offsets {
            /// `offset` is given the name of a structure, followed by those of its members.
            pub fn find<E>(offset: impl Fn(&str) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: offset($path)?,)* })
            }
        }
    };
}

const THREAD_POINTER: &str =
    if cfg!(target_arch = "x86_64") { "task_struct.thread.fsbase" } else { "task_struct.thread.uw.tp_value" };

offsets! {
    file_inode: "file.f_inode",
    files_table: "files_struct.fdt",
    inode_device: "inode.i_rdev",
    inode_number: "inode.i_ino",
    inode_super_block: "inode.i_sb",
    mm_brk: "mm_struct.brk",
    mm_end_code: "mm_struct.end_code",
    mm_exec_vm: "mm_struct.exec_vm",
    mm_flags: "mm_struct.flags",
    mm_probe_area: "mm_struct.uprobes_state.xol_area",
    mm_start_code: "mm_struct.start_code",
    mm_start_stack: "mm_struct.start_stack",
    mm_total_vm: "mm_struct.total_vm",
    namespace_inode: "pid_namespace.ns.inum",
    pid_level: "pid.level",
    pid_numbers: "pid.numbers",
    probe_area_address: "xol_area.vaddr",
    signal_exit_code: "signal_struct.group_exit_code",
    signal_flags: "signal_struct.flags",
    signal_live: "signal_struct.live",
    signal_oom_mm: "signal_struct.oom_mm",
    super_block_magic: "super_block.s_magic",
    table_files: "fdtable.fd",
    task_comm: "task_struct.comm",
    task_exit_code: "task_struct.exit_code",
    task_files: "task_struct.files",
    task_leader: "task_struct.group_leader",
    task_mm: "task_struct.mm",
    task_parent: "task_struct.real_parent",
    task_pid: "task_struct.pid",
    task_signal: "task_struct.signal",
    task_signal_stack: "task_struct.sas_ss_sp",
    task_signal_stack_size: "task_struct.sas_ss_size",
    task_thread_pid: "task_struct.thread_pid",
    task_thread_pointer: THREAD_POINTER,
}
