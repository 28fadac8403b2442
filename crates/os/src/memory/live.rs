//! The memory of a running process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::pages::{Pagemap, State};
use super::presence::Presence;
use super::{Cpu, Machine, Memory, Thread};
use crate::elf::headers::machine_of;
use crate::own::privilege;
use crate::process::maps::Mapping;
use crate::process::transfer::{self, Transfer};
use crate::process::{self, Status};
use crate::procfs::Proc;
use crate::ptrace::robust_list;
use crate::ptrace::stop::{Activity, LimitedStop, Need, Plan, StopOutcome, ThreadState};

/// The most pieces that one `process_vm_readv` takes.
const IOV_MAX: usize = 1024;

/// A process. It runs on while it is read, unless it is stopped; dropping this resumes it.
#[derive(Default)]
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
    watched: Vec<ThreadState>,
    /// Set by [`LiveProcess::bring_in_nothing`].
    presence: Option<Presence>,
}

impl LiveProcess {
    /// Checks that the process can be read. Stops nothing.
    pub fn open(pid: u32) -> Result<Self> {
        let started = process::start_time(pid);
        ensure!(started.is_some(), "there is no process {pid}; check the pid with ps");
        if let Some(Status { pid: process, .. }) = Status::of(pid, pid).filter(|status| status.pid != pid) {
            bail!("{pid} is a thread of process {process}; use -p {process}");
        }
        let mut live = Self { pid, reader: pid, started, ..Self::default() };
        live.refresh()?;
        Ok(live)
    }

    /// A process of which only the first of `threads` is left, and is held at its exit.
    pub fn at_exit(pid: u32, threads: Vec<Thread>) -> Result<Self> {
        let reader = threads.first().map_or(pid, |thread| thread.tid);
        let mut live = Self { pid, reader, threads, started: process::start_time(pid), ..Self::default() };
        live.read_layout()?;
        Ok(live)
    }

    /// From now on a page in swap cannot be read, and one that was never touched is not read from the process.
    pub fn bring_in_nothing(&mut self) -> Result<()> {
        self.presence = Some(Presence::new(Pagemap::open(self).map_err(|error| self.explain(error))?));
        Ok(())
    }

    /// Puts a thread in the place of the one with its id.
    pub fn replace_thread(&mut self, thread: Thread) {
        if let Some(known) = self.threads.iter_mut().find(|known| known.tid == thread.tid) {
            *known = thread;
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
        self.mappings = self.proc().mappings().map_err(|error| self.explain(error))?;
        let readable = self.mappings.iter().find(|m| m.readable && m.writable && !m.shared);
        readable
            .with_context(|| format!("process {pid} has no memory: it is a kernel thread, or exiting"))?;
        self.transfer.reopen(self.reader);
        // The kernel checks the permission before the address.
        if let Err(error) = transfer::readv(self.reader, &[(0, 1)], &mut [0])
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            return Err(self.explain(error));
        }
        Transfer::check(self.reader).map_err(|error| self.explain(error))?;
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
        let name = Status::read(tracer).map(|status| status.name + ", ").unwrap_or_default();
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
            self.watched.extend(ThreadState::of(self.pid, self.machine.cpu, tid)?);
        }
        self.set_threads(self.watched.iter().map(ThreadState::thread).collect())
    }

    fn set_threads(&mut self, mut threads: Vec<Thread>) -> Result<()> {
        let pid = self.pid;
        threads.sort_by_key(|thread| (thread.tid != pid, thread.tid));
        self.reader = threads.first().with_context(|| format!("process {pid} has exited"))?.tid;
        threads.iter_mut().for_each(|thread| thread.robust_list = robust_list(thread.tid));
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
        StopOutcome { pause: Duration::ZERO, still: self.watched.drain(..).all(|seen| seen.has_slept()) }
    }

    /// A process gives up its memory a moment before it becomes a zombie, and that counts too.
    pub fn has_exited(&self) -> bool {
        let has_memory = |tid: &u32| Proc::of(self.pid).thread(*tid).statm().is_some();
        !self.tids().is_ok_and(|tids| tids.iter().any(has_memory))
    }

    /// The process's directory in `/proc`, by way of a thread that is alive.
    pub fn proc(&self) -> Proc {
        Proc::of(self.reader)
    }

    fn tids(&self) -> Result<Vec<u32>> {
        let tids = Proc::of(self.pid).threads();
        let tids = tids.with_context(|| format!("cannot list the threads of process {}", self.pid))?;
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
        anyhow!("not allowed to read the memory of process {pid}: {}", privilege::remedy_for_ptrace())
    }

    fn state(&self, address: u64, length: usize) -> (State, usize) {
        let ask = |presence: &Presence| presence.state(address, length, self.machine.page_size);
        self.presence.as_ref().map_or((State::Present, length), ask)
    }

    /// Reads pieces into `buffer`, back to back, up to the first unreadable page.
    fn transfer(&self, pieces: &[(u64, usize)], buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer.read(self.reader, self.stop.is_some(), &self.mappings, pieces, buffer)
    }
}

fn unstopped(tid: u32) -> Thread {
    Thread { tid, robust_list: robust_list(tid), ..Thread::default() }
}

impl Memory for LiveProcess {
    fn machine(&self) -> Machine {
        self.machine
    }

    fn pid(&self) -> Option<u32> {
        Some(self.pid)
    }

    fn command(&self) -> String {
        self.proc().command_line().unwrap_or_default()
    }

    fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    fn threads(&self) -> &[Thread] {
        &self.threads
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            // One call moves less than 2 GiB.
            let (at, length) = (address.saturating_add(done as u64), (buffer.len() - done).min(1 << 30));
            let (state, length) = self.state(at, length);
            let part = &mut buffer[done..][..length];
            let moved = match (state, &self.presence) {
                (State::Present, _) => self.transfer(&[(at, length)], part).unwrap_or(0),
                (State::Untouched, Some(presence)) => presence.untouched(self, at, part),
                _ => 0,
            };
            done += moved;
            if moved == 0 || (moved < length && state == State::Present) {
                break;
            }
        }
        done
    }

    fn read_pieces(&self, pieces: &[(u64, usize)], mut buffer: &mut [u8]) -> usize {
        if pieces.iter().any(|&(address, length)| self.state(address, length) != (State::Present, length)) {
            return super::read_each(self, pieces, buffer);
        }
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
        let runs = match &self.presence {
            Some(presence) => presence.pagemap.touched(range.clone()),
            None => Pagemap::open(self).and_then(|pages| pages.touched(range.clone())),
        };
        runs.unwrap_or_else(|_| vec![range])
    }

    fn has_run(&self) -> bool {
        !self.watched.iter().all(ThreadState::has_slept)
    }

    fn root(&self) -> Option<std::sync::Arc<File>> {
        File::open(self.proc().root()).ok().map(Into::into)
    }

    fn open(&self, mapping: &Mapping) -> io::Result<File> {
        let proc = self.proc();
        let by_name = proc.root().join(mapping.path.strip_prefix("/").unwrap_or(&mapping.path));
        // Only root may follow `map_files`; the other two ways can lead to another file.
        let exact = proc.mapped_file(mapping.range());
        let usable = |(path, sure): &(PathBuf, bool)| {
            path.metadata().is_ok_and(|file| file.is_file() && (*sure || file.ino() == mapping.inode))
        };
        match [(exact, true), (by_name, false), (proc.executable(), false)].into_iter().find(usable) {
            Some((path, _)) => File::open(path),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "the mapped file was deleted or replaced")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn an_untouched_page_reads_as_zeros_and_stays_untouched() {
        let page = rustix::param::page_size();
        let mut pages = memmap2::MmapMut::map_anon(3 * page).unwrap();
        let _ = pages.advise(memmap2::Advice::NoHugePage);
        pages[page..2 * page].fill(7);
        let (start, mut process) =
            (pages.as_ptr().addr() as u64, LiveProcess::open(std::process::id()).unwrap());
        process.bring_in_nothing().unwrap();
        assert_eq!(
            process.bytes(start + 1, 3 * page - 1).unwrap(),
            [0, 7, 0].map(|it| vec![it; page]).concat()[1..]
        );
        let at = |number: usize| start + (number * page) as u64;
        assert_eq!(process.touched(at(0)..at(3)), vec![at(1)..at(2)]);
    }

    #[test]
    fn a_limit_ends_the_stop_while_its_owner_is_busy() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let mut echo = || input.write_all(b"x").and_then(|()| output.read_exact(&mut [0])).unwrap();
        echo();
        let (mut process, limit) = (LiveProcess::open(child.id()).unwrap(), Duration::from_millis(500));
        process.stop_for(Need::Registers, Plan { limit: Some(limit), ..Plan::default() }).unwrap();
        echo();
        let outcome = process.resume();
        assert!(outcome.pause >= limit / 2 && !outcome.still, "{outcome:?}");
        drop(input);
        child.wait().unwrap();
    }
}
