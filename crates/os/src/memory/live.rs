//! The memory of a running process.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::pages::Pagemap;
use super::transfer::{self, Transfer};
use super::{Cpu, Machine, Memory, Thread};
use crate::own::privilege;
use crate::process;
use crate::process::maps::{self, Mapping};
use crate::process::tasks::{self, Status};
use crate::ptrace::Tracee;
use crate::ptrace::stop::{Activity, LimitedStop, Look, Need, Plan, thread_of};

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
    stop: Option<LimitedStop>,
    /// What earlier stops have learned of the threads.
    activity: Activity,
    transfer: Transfer,
    /// The threads as [`LiveProcess::watch`] found them.
    watched: Vec<Look>,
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
    pub fn at_exit(pid: u32, threads: Vec<Thread>) -> Result<Self> {
        let reader = threads.first().map_or(pid, |thread| thread.tid);
        let mut live = Self { reader, threads, ..Self::unread(pid, process::start_time(pid)) };
        live.read_layout()?;
        Ok(live)
    }

    /// Puts a thread in the place of the one with its id.
    pub fn replace_thread(&mut self, thread: Thread) {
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
            activity: Activity::default(),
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
    pub fn read_layout(&mut self) -> Result<()> {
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

    /// Stops the threads, reads their registers, and lists the mappings again. A thread that would notice a stop is
    /// left asleep, and its registers may be missing.
    pub fn stop(&mut self) -> Result<()> {
        self.stop_for(Need::Registers, Plan::default())?;
        self.refresh()
    }

    /// Fails if a stop is sure to.
    pub fn check_stoppable(&self) -> Result<()> {
        let pid = self.pid;
        ensure!(pid != std::process::id(), "heaptrace cannot stop itself");
        let Some(tracer @ 1..) = Status::of(pid, self.reader).map(|status| status.tracer) else {
            return Ok(());
        };
        let name = std::fs::read_to_string(format!("/proc/{tracer}/comm")).unwrap_or_default();
        let name = if name.trim_end().is_empty() { String::new() } else { format!("{}, ", name.trim_end()) };
        bail!(
            "process {pid} is already under a debugger ({name}pid {tracer}), and can have only one; detach it, or \
             use `--no-stop`, which needs no stop"
        )
    }

    /// Holds the process still until [`LiveProcess::resume`], or until the plan's limit. That tells of the pause after
    /// a failure too.
    pub fn stop_for(&mut self, need: Need, plan: Plan) -> Result<()> {
        self.resume();
        self.check_stoppable()?;
        self.transfer.prepare(self.reader);
        let (pid, activity) = (self.pid, std::mem::take(&mut self.activity));
        let (stop, threads) = LimitedStop::new(pid, self.machine, need, plan, activity)?;
        self.stop = Some(stop);
        let threads = threads
            .with_context(|| format!("cannot stop process {pid}, which `--no-stop` reads without a stop"))?;
        self.set_threads(threads)
    }

    /// Stops nothing. [`LiveProcess::resume`] then tells whether any thread has run.
    pub fn watch(&mut self) -> Result<()> {
        self.resume();
        for tid in self.tids()? {
            self.watched.extend(Look::of(self.pid, self.machine.cpu, tid)?);
        }
        self.set_threads(self.watched.iter().map(Look::thread).collect())
    }

    fn set_threads(&mut self, mut threads: Vec<Thread>) -> Result<()> {
        let pid = self.pid;
        threads.sort_by_key(|thread| (thread.tid != pid, thread.tid));
        self.reader = threads.first().with_context(|| format!("process {pid} has exited"))?.tid;
        threads.iter_mut().for_each(|thread| thread.robust_list = tasks::robust_list(thread.tid));
        self.threads = threads;
        Ok(())
    }

    /// Gives the threads that were not stopped their thread pointers. On x86 that is the address of the thread's
    /// descriptor, which starts with a pointer to itself and holds the robust list.
    pub fn find_thread_pointers(&mut self) {
        const SEARCHED: u64 = 1024;
        for index in (0..self.threads.len()).filter(|_| matches!(self.machine.cpu, Cpu::X86_64 | Cpu::X86)) {
            let Thread { thread_pointer: None, robust_list: Some(head), .. } = self.threads[index] else {
                continue;
            };
            let start = head.saturating_sub(SEARCHED);
            let bytes = self.bytes(start, SEARCHED as usize).unwrap_or_default();
            let words = self.machine.words(&bytes).zip((start..).step_by(self.machine.word_size));
            self.threads[index].thread_pointer =
                words.filter(|(word, at)| word == at).map(|(word, _)| word).last();
        }
    }

    pub fn resume(&mut self) -> StopOutcome {
        if let Some((outcome, activity)) = self.stop.take().and_then(|mut stop| stop.end()) {
            self.activity = activity;
            return outcome;
        }
        StopOutcome {
            pause: Duration::ZERO,
            still: self.watched.drain(..).all(|look| look.has_slept(self.pid)),
        }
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
    pub fn directory(&self) -> PathBuf {
        format!("/proc/{}", self.reader).into()
    }

    fn tids(&self) -> Result<Vec<u32>> {
        let tids = tasks::list(self.pid)
            .with_context(|| format!("cannot list the threads of process {}", self.pid))?;
        let tids = Some(tids).filter(|_| process::start_time(self.pid) == self.started);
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
            "" | "0" => privilege::remedy("CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"),
            "3" => "kernel.yama.ptrace_scope is 3, which forbids that to everyone; use a core file".into(),
            _ => format!("kernel.yama.ptrace_scope restricts that; {}", privilege::remedy("CAP_SYS_PTRACE")),
        };
        anyhow!("not allowed to read the memory of process {pid}: {remedy}")
    }

    /// Reads pieces into `buffer`, back to back, up to the first unreadable page.
    fn transfer(&self, pieces: &[(u64, usize)], buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer.read(self.reader, self.stop.is_some(), &self.mappings, pieces, buffer)
    }
}

/// By the header of the thread's program.
pub(crate) fn machine_of(tid: u32) -> io::Result<Machine> {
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
pub fn stopped_thread(tid: u32) -> Thread {
    let registers = Tracee(tid).register_set(object::elf::NT_PRSTATUS, 512).ok();
    let stopped =
        machine_of(tid).ok().zip(registers).map(|(machine, set)| thread_of(Tracee(tid), machine, &set));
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
        process::command_line(&self.directory()).unwrap_or_default()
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
