//! The memory of a running process.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::pages::Pagemap;
use super::stop::{Stop, already_traced, with_registers};
use super::tasks::{self, Status, Waiting};
use super::transfer::{self, Transfer};
use super::{Cpu, Machine, Memory, Thread};
use crate::target::maps::{self, Mapping};
use crate::target::process;

/// The most pieces that one `process_vm_readv` takes.
const IOV_MAX: usize = 1024;

/// A process. It runs on while it is read, unless it is stopped; dropping this resumes it.
pub struct LiveProcess {
    pid: u32,
    /// A thread that is alive. The main thread may not be, and then its `/proc` files are empty.
    reader: u32,
    started: Option<u64>,
    machine: Machine,
    mappings: Vec<Mapping>,
    threads: Vec<Thread>,
    stop: Option<Stop>,
    transfer: Transfer,
    /// The threads that were left alone, as they were when the others stopped.
    watched: Vec<(u32, Status)>,
}

/// Which threads to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ThreadsToStop {
    All,
    /// All but those asleep in a call, such as `epoll_wait`, that a stop would make fail.
    Restartable,
    None,
}

/// What happened between a stop and its end.
#[derive(Clone, Copy, Debug)]
pub struct StopOutcome {
    pub pause: Duration,
    /// No thread ran, so all that was read belongs to one moment.
    pub still: bool,
}

impl LiveProcess {
    /// Checks that the process can be read. Stops nothing.
    pub fn open(pid: u32) -> Result<Self> {
        let started = process::start_time(pid);
        ensure!(started.is_some(), "there is no process {pid}; check the pid with ps");
        if let Some(Status { process, .. }) = Status::of(pid, pid).filter(|status| status.process != pid) {
            bail!("{pid} is a thread of process {process}; use -p {process}");
        }
        let mut live = Self::unread(pid, started);
        live.refresh()?;
        Ok(live)
    }

    /// A process of which only the first of `threads` is left, and is held at its exit.
    pub(crate) fn at_exit(pid: u32, threads: Vec<Thread>) -> Result<Self> {
        let reader = threads.first().map_or(pid, |thread| thread.tid);
        let mut live = Self { reader, threads, ..Self::unread(pid, process::start_time(pid)) };
        live.read_layout()?;
        Ok(live)
    }

    /// Puts a thread in the place of the one with its id.
    pub(crate) fn replace_thread(&mut self, thread: Thread) {
        if let Some(known) = self.threads.iter_mut().find(|known| known.tid == thread.tid) {
            *known = thread;
        }
    }

    fn unread(pid: u32, started: Option<u64>) -> Self {
        let page_size = rustix::param::page_size() as u64;
        Self {
            pid,
            reader: pid,
            started,
            machine: Machine { cpu: Cpu::Other, word_size: size_of::<usize>(), big_endian: false, page_size },
            mappings: Vec::new(),
            threads: Vec::new(),
            stop: None,
            transfer: Transfer::default(),
            watched: Vec::new(),
        }
    }

    /// Lists the threads and the mappings again.
    pub fn refresh(&mut self) -> Result<()> {
        let pid = self.pid;
        let tids = self.tids()?;
        let alive = tids.iter().find(|tid| Status::of(pid, **tid).is_some());
        self.reader = *alive.with_context(|| format!("process {pid} has exited"))?;
        self.read_layout()?;
        if self.stop.is_none() {
            let from_reader = tids.into_iter().skip_while(|tid| *tid != self.reader);
            self.threads = from_reader.map(unstopped).collect();
        }
        Ok(())
    }

    /// The mappings and the machine.
    fn read_layout(&mut self) -> Result<()> {
        let pid = self.pid;
        self.mappings = maps::read(&self.directory()).map_err(|error| self.explain(error))?;
        let readable = self.mappings.iter().find(|m| m.readable && m.writable && !m.shared);
        readable
            .with_context(|| format!("process {pid} has no memory: it is a kernel thread, or exiting"))?;
        self.transfer.reopen(self.reader);
        // The kernel checks the permission before the address.
        if let Err(error) = transfer::pinning(self.reader, &[(0, 1)], &mut [0])
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            return Err(self.explain(error));
        }
        self.machine = machine_of(self.reader).map_err(|error| self.explain(error))?;
        Ok(())
    }

    /// Stops every thread, reads their registers, and lists the mappings again.
    pub fn stop(&mut self) -> Result<()> {
        self.stop_for_at_most(None)
    }

    /// Like [`LiveProcess::stop`], but the threads run on by themselves once `limit` is over. The pause that
    /// [`LiveProcess::resume`] then gives is at least `limit`.
    pub(crate) fn stop_for_at_most(&mut self, limit: Option<Duration>) -> Result<()> {
        self.stop_threads_for_at_most(ThreadsToStop::All, limit)?;
        self.refresh()
    }

    /// Fails if a stop is sure to.
    pub(crate) fn check_stoppable(&self) -> Result<()> {
        ensure!(self.pid != std::process::id(), "heaptrace cannot stop itself");
        match Status::of(self.pid, self.reader).filter(|status| status.tracer != 0) {
            Some(status) => Err(already_traced(self.pid, status.tracer)),
            None => Ok(()),
        }
    }

    /// Without a stop, the kernel tells those of the threads that wait.
    pub(crate) fn find_stack_pointers(&mut self) {
        for thread in &mut self.threads {
            thread.stack_pointer = Waiting::of(self.pid, thread.tid).map(|at| at.stack_pointer);
        }
    }

    /// Stops threads and watches the rest, until [`LiveProcess::resume`].
    pub(crate) fn stop_threads(&mut self, which: ThreadsToStop) -> Result<()> {
        self.stop_threads_for_at_most(which, None)
    }

    fn stop_threads_for_at_most(&mut self, which: ThreadsToStop, limit: Option<Duration>) -> Result<()> {
        self.resume();
        let pid = self.pid;
        if which != ThreadsToStop::None {
            self.check_stoppable()?;
            self.transfer.prepare(self.reader);
        }
        // A 32-bit process on a 64-bit kernel numbers its calls otherwise.
        let native = self.machine.word_size == size_of::<usize>();
        let mut threads = Vec::new();
        for tid in self.tids()? {
            let waiting = (which != ThreadsToStop::All).then(|| Waiting::of(pid, tid)).flatten();
            let would_fail =
                || native && waiting.as_ref().is_some_and(|call| call.fails_after_a_stop(pid, tid));
            if (which == ThreadsToStop::None || would_fail())
                && let Some(status) = Status::of(pid, tid)
            {
                self.watched.push((tid, status));
                threads
                    .push(Thread { program_counter: waiting.map(|at| at.program_counter), ..unstopped(tid) });
            }
        }
        if which != ThreadsToStop::None {
            let spared: BTreeSet<u32> = self.watched.iter().map(|(tid, _)| *tid).collect();
            let (stop, stopped) = Stop::new(pid, self.machine, spared, limit)?;
            self.stop = Some(stop);
            threads
                .extend(stopped.into_iter().map(|t| Thread { robust_list: tasks::robust_list(t.tid), ..t }));
        }
        threads.sort_by_key(|thread| (thread.tid != pid, thread.tid));
        self.reader = threads.first().with_context(|| format!("process {pid} has exited"))?.tid;
        self.threads = threads;
        Ok(())
    }

    pub fn resume(&mut self) -> StopOutcome {
        let slept =
            |(tid, before): (u32, Status)| before.state != 'R' && Status::of(self.pid, tid) == Some(before);
        let still = self.watched.drain(..).all(slept);
        StopOutcome { still, pause: self.stop.take().map_or(Duration::ZERO, |mut stop| stop.end()) }
    }

    /// A process gives up its memory a moment before it becomes a zombie, and that counts too.
    pub fn has_exited(&self) -> bool {
        let has_memory = |tid: &u32| {
            let sizes = std::fs::read(tasks::directory(self.pid, *tid).join("statm"));
            sizes.is_ok_and(|sizes| !sizes.starts_with(b"0 "))
        };
        !self.tids().is_ok_and(|tids| tids.iter().any(has_memory))
    }

    /// The process's directory in `/proc`, by way of a thread that is alive.
    pub(crate) fn directory(&self) -> PathBuf {
        format!("/proc/{}", self.reader).into()
    }

    fn tids(&self) -> Result<Vec<u32>> {
        let tids = Some(process::threads(self.pid)).filter(|_| process::start_time(self.pid) == self.started);
        tids.with_context(|| format!("process {} has exited", self.pid))
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let pid = self.pid;
        if self.has_exited() {
            return anyhow!("process {pid} has exited");
        }
        if error.kind() != io::ErrorKind::PermissionDenied {
            return anyhow!("cannot read process {pid}: {error}");
        }
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let remedy = match scope.trim() {
            "" | "0" => "run as its user or as root (in a container, with CAP_SYS_PTRACE)",
            "3" => "kernel.yama.ptrace_scope is 3, which forbids that to everyone; use a core file",
            _ => "kernel.yama.ptrace_scope restricts that; run as root (in a container, with CAP_SYS_PTRACE)",
        };
        anyhow!("not allowed to read the memory of process {pid}: {remedy}")
    }

    /// Reads pieces into `buffer`, back to back, up to the first unreadable page.
    fn transfer(&self, pieces: &[(u64, usize)], buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer.read(self.reader, self.stop.is_some(), &self.mappings, pieces, buffer)
    }
}

/// By the header of the thread's program.
fn machine_of(tid: u32) -> io::Result<Machine> {
    let mut header = [0; 20];
    File::open(format!("/proc/{tid}/exe"))?.read_exact(&mut header)?;
    let machine = Machine {
        cpu: Cpu::Other,
        word_size: if header[4] == object::elf::ELFCLASS32 { 4 } else { 8 },
        big_endian: header[5] == object::elf::ELFDATA2MSB,
        page_size: rustix::param::page_size() as u64,
    };
    Ok(Machine { cpu: Cpu::from_elf(machine.u16(&header[18..]).unwrap_or_default()), ..machine })
}

/// A tracee of the calling thread. It has no registers if it has been killed meanwhile.
pub(crate) fn stopped_thread(tid: u32) -> Thread {
    let stopped = machine_of(tid).ok().and_then(|machine| with_registers(tid, machine));
    Thread { tid, robust_list: tasks::robust_list(tid), ..stopped.unwrap_or_default() }
}

fn unstopped(tid: u32) -> Thread {
    Thread { tid, robust_list: tasks::robust_list(tid), ..Thread::default() }
}

impl Memory for LiveProcess {
    fn machine(&self) -> Machine {
        self.machine
    }

    fn pid(&self) -> Option<u32> {
        Some(self.pid)
    }

    fn command(&self) -> String {
        let line = std::fs::read(self.directory().join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ")
    }

    fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    fn threads(&self) -> &[Thread] {
        &self.threads
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        // One call moves less than 2 GiB.
        for part in buffer.chunks_mut(1 << 30) {
            let moved =
                self.transfer(&[(address.saturating_add(done as u64), part.len())], part).unwrap_or(0);
            done += moved;
            if moved < part.len() {
                break;
            }
        }
        done
    }

    fn read_pieces(&self, pieces: &[(u64, usize)], mut buffer: &mut [u8]) -> usize {
        let mut whole = 0;
        for batch in pieces.chunks(IOV_MAX) {
            let Some(part) = buffer.split_off_mut(..batch.iter().map(|piece| piece.1).sum()) else { break };
            let mut left = self.transfer(batch, part).unwrap_or(0);
            if left < part.len() {
                let covered =
                    |piece: &&(u64, usize)| left.checked_sub(piece.1).map(|rest| left = rest).is_some();
                return whole + batch.iter().take_while(covered).count();
            }
            whole += batch.len();
        }
        whole
    }

    fn touched(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let runs = Pagemap::open(self).and_then(|pages| pages.touched(range.clone()));
        runs.unwrap_or_else(|_| vec![range])
    }

    fn root(&self) -> Option<std::sync::Arc<File>> {
        File::open(self.directory().join("root")).ok().map(Into::into)
    }

    fn open(&self, mapping: &Mapping) -> io::Result<File> {
        let directory = self.directory();
        let by_name = directory.join("root").join(mapping.path.strip_prefix("/").unwrap_or(&mapping.path));
        // Only root may follow `map_files`; the other two ways can lead to another file.
        let exact = directory.join(format!("map_files/{:x}-{:x}", mapping.start, mapping.end));
        let usable = |(path, sure): &(PathBuf, bool)| {
            path.metadata().is_ok_and(|file| file.is_file() && (*sure || file.ino() == mapping.inode))
        };
        match [(exact, true), (by_name, false), (directory.join("exe"), false)].into_iter().find(usable) {
            Some((path, _)) => File::open(path),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "the mapped file was deleted or replaced")),
        }
    }
}
