//! Keeps a process alive that replaces probed code with a copy, as some do to run from huge pages.
//!
//! The copy has our breakpoints, and the kernel answers a breakpoint outside the file with SIGTRAP. Nothing
//! tells of the copying, but the system calls that make the copy executable and put it in place do. There a
//! probe stops the process, and this thread restores the copy and lets it go on.

mod restore;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::programs::raw_trace_point::RawTracePointLink;
use heaptrace_common::guard::{NearProbes, PAGE_BYTES, PageStart, STRIDE_BYTES};
use heaptrace_os::elf::{FileId, Module};
use heaptrace_os::memory::LiveProcess;
use heaptrace_os::process::Status;
use heaptrace_os::ptrace::{Tracee, as_tracer};
use heaptrace_profile::{Fault, Note};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::process::{Pid, Signal, kill_process};

use self::restore::restore_copies;
use super::read_back::{BREAKPOINT, UNIT};
use crate::ledger::Records;
use crate::probe::Probe;
use crate::recording::MappedFile;
use crate::source::bpf::programs::Programs;
use crate::source::bpf::ring::Ring;

/// Each file, with the offsets at which it may have breakpoints.
type Probed = Vec<(Arc<Module>, Vec<u64>)>;

pub struct MoveGuard {
    link: Option<RawTracePointLink>,
    probed: Arc<Mutex<Probed>>,
    moves: mpsc::Receiver<Note>,
    quit: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

fn lock(probed: &Mutex<Probed>) -> MutexGuard<'_, Probed> {
    probed.lock().unwrap_or_else(PoisonError::into_inner)
}

impl MoveGuard {
    pub fn start(programs: &mut Programs) -> Result<Self> {
        let (link, ring) = programs.watch_code_moves()?;
        let quit = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (probed, (report, moves)) = (Arc::<Mutex<Probed>>::default(), mpsc::channel());
        let shared = (quit.clone(), probed.clone());
        let thread = std::thread::Builder::new().name("moves".into());
        let thread = thread.spawn(move || serve(ring, &shared.0, &shared.1, &report))?;
        Ok(Self { link: Some(link), probed, moves, quit, thread: Some(thread) })
    }

    /// Call it before the breakpoints go in. The probes of a group come and go together.
    pub fn add(&self, programs: &mut Programs, file: &MappedFile, groups: [&[Probe]; 2]) -> Result<()> {
        let offsets: BTreeSet<u64> = file.allocator.probes().map(|probe| probe.offset).collect();
        lock(&self.probed).push((file.module.clone(), offsets.into_iter().collect()));
        programs.note_probed_code(file.module.id.inode as u32, &pages_near(&file.module, groups))
    }

    pub fn forget(&self, files: &[FileId]) {
        lock(&self.probed).retain(|(module, _)| !files.contains(&module.id));
    }

    /// Tells of the moves since the last call.
    pub fn moves(&self) -> impl Iterator<Item = Note> {
        self.moves.try_iter()
    }
}

impl Drop for MoveGuard {
    fn drop(&mut self) {
        self.link = None;
        let _ = rustix::io::write(&self.quit, &1u64.to_ne_bytes());
        self.thread.take().map(JoinHandle::join);
    }
}

/// The pages of `module` that lie within a stride of a probe, as its file has them and as they are with breakpoints.
fn pages_near(module: &Module, groups: [&[Probe]; 2]) -> Vec<(PageStart, NearProbes)> {
    let page_of = |offset: u64| offset / PAGE_BYTES * PAGE_BYTES;
    let one_a_page = |group: &[Probe]| -> BTreeMap<u64, u64> {
        group.iter().map(|probe| (page_of(probe.offset), probe.offset)).collect()
    };
    let mut witnesses: Vec<u64> = groups.into_iter().flat_map(|it| one_a_page(it).into_values()).collect();
    let around = |offset: &u64| {
        (page_of(*offset).saturating_sub(STRIDE_BYTES)..=offset + STRIDE_BYTES).step_by(PAGE_BYTES as usize)
    };
    let code = module.segments().iter().filter(|segment| segment.executable);
    let code_end = code.map(|segment| segment.offset.saturating_add(segment.size)).max().unwrap_or(0);
    let code_end = code_end.min(u32::MAX.into()).next_multiple_of(rustix::param::page_size() as u64);
    let mut pages = Vec::new();
    for page in witnesses.iter().flat_map(around).collect::<BTreeSet<u64>>() {
        let mut start = PageStart::default();
        let is_read = module.file.read_exact_at(bytemuck::bytes_of_mut(&mut start), page).is_ok();
        // Padding is everywhere, and tells nothing.
        if !is_read || start.iter().all(|word| *word == start[0]) {
            continue;
        }
        witnesses.sort_by_key(|offset| offset.abs_diff(page + PAGE_BYTES / 2));
        let distance = |nth: usize| witnesses[nth % witnesses.len()].wrapping_sub(page) as i32;
        let near = NearProbes { distances: std::array::from_fn(distance), code_end };
        pages.push((start, near));
        let room = page..=page + (size_of::<PageStart>() - UNIT) as u64;
        for probe in groups.into_iter().flatten().filter(|probe| room.contains(&probe.offset)) {
            bytemuck::bytes_of_mut(&mut start)[(probe.offset - page) as usize..][..UNIT]
                .copy_from_slice(BREAKPOINT);
        }
        pages.push((start, near));
    }
    pages.dedup_by_key(|(start, _)| *start);
    pages
}

fn serve(mut ring: Ring, quit: &OwnedFd, probed: &Mutex<Probed>, report: &mpsc::Sender<Note>) {
    let mut is_last = false;
    while !is_last {
        let mut waited = [ring.as_fd(), quit.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        is_last = poll(&mut waited, None).is_ok() && !waited[1].revents().is_empty();
        let mut due = stopped_threads(&mut ring);
        while let Some([pid, tid, is_followed, _]) = due.pop_front() {
            await_stop(tid);
            // One system call can be reported more than once.
            due.extend(stopped_threads(&mut ring));
            due.retain(|[other, ..]| *other != pid);
            let files = lock(probed).clone();
            as_tracer(pid, || rescue((pid, tid), is_followed != 0, &files))
                .into_iter()
                .for_each(|caveat| drop(report.send(caveat)));
            Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::CONT));
        }
    }
}

/// Each as its pid, its own id, and whether its process is followed.
fn stopped_threads(ring: &mut Ring) -> VecDeque<[u32; 4]> {
    let mut records = Records::default();
    ring.read(&mut records, usize::MAX);
    records.iter().filter_map(|record| Some(*record.split::<[u32; 4]>()?.0)).collect()
}

/// The thread stops once its system call has ended.
fn await_stop(tid: u32) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while Status::read(tid).is_ok_and(|status| !status.stopped && !status.dead) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn rescue((pid, tid): (u32, u32), is_followed: bool, files: &Probed) -> Vec<Note> {
    // Some kernels let only a thread's tracer write to its code. Others need none, so a debugger is no obstacle.
    let _ = Tracee(tid).seize(0);
    let failed = |error: anyhow::Error| Note::CopyNotRestored { pid, error: format!("{error:#}") };
    let live = match LiveProcess::open(pid) {
        Ok(live) => live,
        Err(error) => return vec![failed(error)],
    };
    let outcome =
        |(module, offsets): &(Arc<Module>, Vec<u64>)| match restore_copies(&live, tid, module, offsets) {
            Ok(is_moved) => (is_moved && is_followed).then(|| Note::ProbeFault {
                fault: Fault::Moved,
                pid,
                file: module.path.clone(),
            }),
            Err(error) => Some(failed(error)),
        };
    files.iter().filter_map(outcome).collect()
}
