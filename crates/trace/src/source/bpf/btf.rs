//! Finds fields in the running kernel's structures, from its BTF. rustc cannot emit the relocations
//! that would let the loader do this, and aya keeps its own parse private.

use anyhow::{Context, Result, bail, ensure};
use heaptrace_common::guard::GuardOffsets;
use heaptrace_common::state::Offsets;

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn offsets() -> Result<(Offsets, GuardOffsets)> {
    let data = std::fs::read(PATH).with_context(|| format!("cannot read {PATH}"))?;
    let btf = Btf::parse(&data).with_context(|| format!("cannot make sense of {PATH}"))?;
    let thread_pointer = if cfg!(target_arch = "x86_64") { "thread.fsbase" } else { "thread.uw.tp_value" };
    let mut guard = GuardOffsets::default();
    for (offset, structure, path) in [
        (&mut guard.task_parent, "task_struct", "real_parent"),
        (&mut guard.task_signal_stack, "task_struct", "sas_ss_sp"),
        (&mut guard.task_signal_stack_size, "task_struct", "sas_ss_size"),
        (&mut guard.mm_probe_area, "mm_struct", "uprobes_state.xol_area"),
        (&mut guard.probe_area_address, "xol_area", "vaddr"),
        (&mut guard.mm_start_code, "mm_struct", "start_code"),
        (&mut guard.mm_end_code, "mm_struct", "end_code"),
        (&mut guard.mm_flags, "mm_struct", "flags"),
        (&mut guard.file_inode, "file", "f_inode"),
        (&mut guard.inode_number, "inode", "i_ino"),
        (&mut guard.task_files, "task_struct", "files"),
        (&mut guard.files_table, "files_struct", "fdt"),
        (&mut guard.table_files, "fdtable", "fd"),
        (&mut guard.inode_device, "inode", "i_rdev"),
        (&mut guard.inode_super_block, "inode", "i_sb"),
        (&mut guard.super_block_magic, "super_block", "s_magic"),
        (&mut guard.mm_total_vm, "mm_struct", "total_vm"),
        (&mut guard.task_exit_code, "task_struct", "exit_code"),
        (&mut guard.signal_exit_code, "signal_struct", "group_exit_code"),
        (&mut guard.signal_oom_mm, "signal_struct", "oom_mm"),
    ] {
        *offset = btf.offset(structure, path)?;
    }
    let offsets = Offsets {
        task_pid: btf.offset("task_struct", "pid")?,
        task_leader: btf.offset("task_struct", "group_leader")?,
        task_thread_pid: btf.offset("task_struct", "thread_pid")?,
        task_signal: btf.offset("task_struct", "signal")?,
        task_mm: btf.offset("task_struct", "mm")?,
        task_comm: btf.offset("task_struct", "comm")?,
        task_thread_pointer: btf.offset("task_struct", thread_pointer)?,
        signal_live: btf.offset("signal_struct", "live")?,
        signal_flags: btf.offset("signal_struct", "flags")?,
        mm_exec_vm: btf.offset("mm_struct", "exec_vm")?,
        mm_start_stack: btf.offset("mm_struct", "start_stack")?,
        mm_brk: btf.offset("mm_struct", "brk")?,
        pid_level: btf.offset("pid", "level")?,
        pid_numbers: btf.offset("pid", "numbers")?,
        namespace_inode: btf.offset("pid_namespace", "ns.inum")?,
    };
    Ok((offsets, guard))
}

const STRUCT: u32 = 4;
const UNION: u32 = 5;

/// The format is in the kernel's Documentation/bpf/btf.rst.
struct Btf<'a> {
    data: &'a [u8],
    strings: usize,
    /// The position of each type's record. Type ids count from one.
    types: Vec<usize>,
}

impl<'a> Btf<'a> {
    fn parse(data: &'a [u8]) -> Result<Self> {
        let mut btf = Self { data, strings: 0, types: Vec::new() };
        ensure!(btf.word(0)? & 0xffff == 0xeb9f, "it is not BTF");
        let header = btf.word(4)? as usize;
        let mut at = header + btf.word(8)? as usize;
        let end = at + btf.word(12)? as usize;
        btf.strings = header + btf.word(16)? as usize;
        while at < end {
            btf.types.push(at);
            let (kind, items) = btf.kind(at)?;
            at += 12
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * items,
                    STRUCT | UNION | 15 | 19 => 12 * items,
                    // Newer kinds come after the structures that we need.
                    _ => break,
                };
        }
        Ok(btf)
    }

    fn word(&self, at: usize) -> Result<u32> {
        let bytes = self.data.get(at..).and_then(|rest| rest.first_chunk()).context("it is cut short")?;
        Ok(u32::from_ne_bytes(*bytes))
    }

    fn kind(&self, record: usize) -> Result<(u32, usize)> {
        let info = self.word(record + 4)?;
        Ok((info >> 24 & 0x7f, (info & 0xffff) as usize))
    }

    fn is_named(&self, record: usize, name: &str) -> bool {
        let text = self.word(record).ok().and_then(|at| self.data.get(self.strings + at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn offset(&self, structure: &str, path: &str) -> Result<u32> {
        let is_it = |at: &usize| matches!(self.kind(*at), Ok((STRUCT, _))) && self.is_named(*at, structure);
        let start = self.types.iter().copied().find(is_it).map(|record| (0, record));
        let found = path.split('.').fold(start, |at, name| {
            let (offset, record) = at?;
            self.member(record, name).map(|(further, inner)| (offset + further, inner))
        });
        match found {
            Some((offset, _)) => Ok(offset),
            None => {
                bail!("this kernel's `struct {structure}` has no `{path}`; a newer heaptrace may know it")
            }
        }
    }

    /// A member's offset and the record of its type. It looks inside anonymous members.
    fn member(&self, record: usize, name: &str) -> Option<(u32, usize)> {
        let (STRUCT | UNION, members) = self.kind(record).ok()? else { return None };
        (0..members).map(|index| record + 12 + 12 * index).find_map(|member| {
            let inner = *self.types.get((self.word(member + 4).ok()? as usize).checked_sub(1)?)?;
            let offset = (self.word(member + 8).ok()? & 0xff_ffff) / 8;
            if self.is_named(member, name) {
                return Some((offset, inner));
            }
            let (further, inner) = self.is_named(member, "").then(|| self.member(inner, name))??;
            Some((offset + further, inner))
        })
    }
}
