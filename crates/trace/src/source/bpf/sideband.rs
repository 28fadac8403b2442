//! The kernel's records of new code mappings, and of tasks that start and exit, which perf calls side-band records.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use anyhow::Result;
use aya_obj::generated::perf_event_attr;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::process::maps::{Mapping, split_deleted};

use super::programs::refused;
use super::sys::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, SharedSlice, perf_event_open};
use crate::recording::{MappingChange, MappingEvent};

const DATA_BYTES: usize = 128 << 10;
/// That of a task has no more.
const SHORT_RECORD_BYTES: u64 = 64;
/// The positions of `data_head` and `data_tail` in `struct perf_event_mmap_page`, in words.
const HEAD: usize = 128;
const TAIL: usize = 129;

/// The layouts of this record and of the others are in the kernel's include/uapi/linux/perf_event.h.
const LOST: u32 = 2;

pub struct TaskEvent {
    pub time_ns: u64,
    pub change: TaskChange,
}

/// The ids are those of processes, so a new thread has the same one as its `parent`.
pub enum TaskChange {
    Started { pid: u32, parent: u32, by_main_thread: bool },
    Exited { pid: u32 },
    Lost,
}

pub struct Sideband {
    cpus: Vec<(OwnedFd, SharedSlice)>,
    page_words: usize,
}

impl Sideband {
    pub fn of_mappings() -> Result<Self> {
        Self::open(|event| {
            event.set_mmap(1);
            event.set_mmap2(1);
            event.set_comm(1);
            event.set_comm_exec(1);
            event.set_watermark(1);
            event.__bindgen_anon_2.wakeup_watermark = 1;
        })
    }

    pub fn of_tasks() -> Result<Self> {
        Self::open(|event| event.set_task(1))
    }

    /// Listens on every CPU. Doing it for each thread would add to the cost of its context switches.
    fn open(choose: impl Fn(&mut perf_event_attr)) -> Result<Self> {
        const SAMPLE_TIME: u64 = 4;
        let page = rustix::param::page_size();
        let mut cpus = Vec::new();
        for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
            let fd = perf_event_open(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, (-1, cpu as i32), |event| {
                choose(event);
                event.set_sample_id_all(1);
                event.sample_type = SAMPLE_TIME;
                event.set_use_clockid(1);
                event.clockid = libc::CLOCK_MONOTONIC;
            });
            let fd = fd.map_err(refused)?;
            let buffer = SharedSlice::writable(fd.as_fd(), page + DATA_BYTES).map_err(refused)?;
            cpus.push((fd, buffer));
        }
        Ok(Self { cpus, page_words: page / 8 })
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.cpus.iter().map(|(fd, _)| fd.as_fd())
    }

    pub fn mappings(&mut self) -> Vec<MappingEvent> {
        self.read(parse_mapping)
    }

    pub fn tasks(&mut self) -> Vec<TaskEvent> {
        self.read(parse_task)
    }

    fn read<Event>(&mut self, parse: fn(&[u64]) -> Option<Event>) -> Vec<Event> {
        let mut events = Vec::new();
        for (_, buffer) in &self.cpus {
            let data = &buffer[self.page_words..];
            let word = |at: u64| data[(at / 8 % data.len() as u64) as usize].load(Ordering::Relaxed);
            let head = buffer[HEAD].load(Ordering::Acquire);
            let mut tail = buffer[TAIL].load(Ordering::Relaxed);
            // The kernel tells of a loss only with the next record that fits.
            if head - tail > DATA_BYTES as u64 - SHORT_RECORD_BYTES {
                events.extend(parse(&[LOST.into(), 0, 0, monotonic_ns()]));
            }
            while tail < head {
                let bytes = (word(tail) >> 48).max(8);
                events.extend(parse(&(tail..tail + bytes).step_by(8).map(word).collect::<Vec<_>>()));
                tail += bytes;
            }
            buffer[TAIL].store(tail, Ordering::Release);
        }
        events
    }
}

fn parse_task(record: &[u64]) -> Option<TaskEvent> {
    const EXIT: u32 = 4;
    const FORK: u32 = 7;
    let &[header, pids, tids, .., time_ns] = record else { return None };
    let (pid, parent, parent_tid) = (pids as u32, (pids >> 32) as u32, (tids >> 32) as u32);
    let change = match header as u32 {
        LOST => TaskChange::Lost,
        EXIT => TaskChange::Exited { pid },
        FORK => TaskChange::Started { pid, parent, by_main_thread: parent_tid == parent },
        _ => return None,
    };
    Some(TaskEvent { time_ns, change })
}

fn parse_mapping(record: &[u64]) -> Option<MappingEvent> {
    const COMM: u32 = 3;
    const MMAP2: u32 = 10;
    const BY_EXEC: u64 = 1 << (32 + 13);
    let &[header, ids, ref body @ .., time_ns] = record else { return None };
    let change = match (header as u32, body) {
        (LOST, _) => MappingChange::Lost,
        (COMM, _) if header & BY_EXEC != 0 => MappingChange::Cleared,
        (MMAP2, &[start, length, offset, device, inode, _generation, _protection, ref name @ ..]) => {
            let name = bytemuck::cast_slice::<_, u8>(name).split(|byte| *byte == 0).next()?;
            let (path, deleted) = split_deleted(if name == b"//anon" { b"" } else { name });
            let device = (device as u32, (device >> 32) as u32);
            let end = start.checked_add(length)?;
            MappingChange::Mapped(Mapping {
                start,
                end,
                executable: true,
                offset,
                device,
                inode,
                path,
                deleted,
                ..Mapping::default()
            })
        }
        _ => return None,
    };
    Some(MappingEvent { time_ns, pid: ids as u32, change })
}
