//! Keeps a program alive that replaces its own code with a copy, as some do to run from huge pages.
//!
//! If its allocator is linked in, the copy has our breakpoints, and the kernel answers a breakpoint
//! outside the file with SIGTRAP. Nothing tells of the copying, but the system call that replaces the
//! original does. There a probe stops the process, and this thread restores the copy and lets it go on.

use std::fs::OpenOptions;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::programs::raw_trace_point::RawTracePointLink;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::process::{Pid, Signal, kill_process};

use super::read_back::{UNIT, is_same_code};
use crate::caveat::{Caveat, Fault};
use crate::ledger::Records;
use crate::memory::{LiveProcess, Memory};
use crate::source::bpf::programs::Programs;
use crate::source::bpf::ring::Ring;
use crate::target::maps::Mapping;
use crate::target::module::{self, Module};
use crate::target::process::Status;

/// An executable, and the offsets at which it may have breakpoints.
type Probed = (Arc<Module>, Vec<u64>);

pub struct MoveGuard {
    link: Option<RawTracePointLink>,
    probed: Arc<Mutex<Vec<Probed>>>,
    moves: mpsc::Receiver<Caveat>,
    quit: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl MoveGuard {
    pub fn start(programs: &mut Programs) -> Result<Self> {
        let (link, ring) = programs.watch_code_moves()?;
        let quit = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (probed, (report, moves)) = (Arc::<Mutex<Vec<Probed>>>::default(), mpsc::channel());
        let shared = (quit.clone(), probed.clone());
        let thread = std::thread::Builder::new().name("moves".into());
        let thread = thread.spawn(move || serve(ring, &shared.0, &shared.1, &report))?;
        Ok(Self { link: Some(link), probed, moves, quit, thread: Some(thread) })
    }

    /// Call it before the breakpoints go in.
    pub fn add(&self, programs: &mut Programs, program: Arc<Module>, mut offsets: Vec<u64>) -> Result<()> {
        offsets.sort_unstable();
        offsets.dedup();
        let inode = program.id.inode as u32;
        self.probed.lock().unwrap_or_else(PoisonError::into_inner).push((program, offsets));
        programs.note_probed_program(inode)
    }

    /// Tells of the moves since the last call.
    pub fn moves(&self) -> impl Iterator<Item = Caveat> {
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

fn serve(mut ring: Ring, quit: &OwnedFd, probed: &Mutex<Vec<Probed>>, report: &mpsc::Sender<Caveat>) {
    let mut is_last = false;
    while !is_last {
        let mut waited = [ring.as_fd(), quit.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        is_last = poll(&mut waited, None).is_ok() && !waited[1].revents().is_empty();
        let mut records = Records::default();
        ring.read(&mut records, usize::MAX);
        for (&[pid, tid, is_replaced, _], _) in records.iter().filter_map(|record| record.split::<[u32; 4]>())
        {
            await_stop(tid);
            let inode = std::fs::metadata(format!("/proc/{tid}/exe")).map(|file| file.ino() as u32).ok();
            let probed = probed.lock().unwrap_or_else(PoisonError::into_inner).clone();
            for (program, offsets) in probed.into_iter().filter(|(it, _)| Some(it.id.inode as u32) == inode) {
                let _ = report.send(match restore_copies(pid, &program, &offsets, is_replaced != 0) {
                    Ok(is_copied) if !is_copied || is_replaced == 0 => continue,
                    Ok(_) => Caveat::ProbeFault { fault: Fault::Moved, pid, file: program.path.clone() },
                    Err(error) => Caveat::CopyNotRestored { pid, error: format!("{error:#}") },
                });
            }
            Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::CONT));
        }
    }
}

/// The thread stops once its system call has ended.
fn await_stop(tid: u32) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while Status::read(tid).is_ok_and(|status| !status.stopped && !status.dead) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// True if there is a copy of the probed code. It may be in place already, or wait anywhere in memory.
fn restore_copies(pid: u32, program: &Module, offsets: &[u64], search_data: bool) -> Result<bool> {
    let live = LiveProcess::open(pid)?;
    let landmarks = landmarks(program, offsets);
    let may_hold_a_copy = |mapping: &&Mapping| {
        mapping.readable && (mapping.inode as u32 != program.id.inode as u32 || mapping.writable)
    };
    let (code, data): (Vec<_>, Vec<_>) =
        live.mappings().iter().filter(may_hold_a_copy).partition(|mapping| mapping.executable);
    let mut is_found = false;
    // The data can be large, and need not be searched if the copy is ready to run.
    for group in [code, data] {
        for mapping in group {
            // Code in a file of the program's own making need not have been touched yet.
            let is_own_file = mapping.executable && mapping.inode != 0 && !module::is_library(&mapping.path);
            let whole = mapping.start..mapping.end;
            for range in if is_own_file { vec![whole] } else { live.touched(whole) } {
                for bias in search(&live, range, &landmarks) {
                    for offset in offsets {
                        is_found |= restore(&live, mapping, program, *offset, offset.wrapping_add(bias))?;
                    }
                }
            }
        }
        if is_found || !search_data {
            break;
        }
    }
    Ok(is_found)
}

const LANDMARK_BYTES: usize = 32;

/// For each page that has probes, the code just after its last one, and where that is in the file.
fn landmarks(program: &Module, offsets: &[u64]) -> Vec<(u64, [u8; LANDMARK_BYTES])> {
    let starts = offsets.iter().map(|offset| offset + UNIT as u64);
    let is_clear =
        |start: &u64| !offsets.iter().any(|at| (*start..start + LANDMARK_BYTES as u64).contains(at));
    let mut starts: Vec<u64> = starts.filter(is_clear).rev().collect();
    starts.dedup_by_key(|start| *start >> 12);
    let read = |start| {
        let mut bytes = [0; LANDMARK_BYTES];
        program.file.read_exact_at(&mut bytes, start).ok().map(|()| (start, bytes))
    };
    starts.into_iter().filter_map(read).collect()
}

/// For each possible copy in `range`, what turns an offset in the file into its address there.
fn search(
    live: &LiveProcess,
    range: std::ops::Range<u64>,
    landmarks: &[(u64, [u8; LANDMARK_BYTES])],
) -> Vec<u64> {
    const STRIDE: usize = 1 << 20;
    let mut biases = Vec::new();
    for start in range.clone().step_by(STRIDE) {
        let mut bytes = vec![0; ((range.end - start) as usize).min(STRIDE + LANDMARK_BYTES)];
        if live.read(start, &mut bytes) == bytes.len() {
            for (offset, landmark) in landmarks {
                let found = memchr::memmem::find_iter(&bytes, landmark);
                biases.extend(found.map(|at| (start + at as u64).wrapping_sub(*offset)));
            }
        }
    }
    biases.sort_unstable();
    biases.dedup();
    biases
}

/// Puts the file's instruction back at `address`, if there is a breakpoint with the file's code around it.
/// True if that code is there.
fn restore(
    live: &LiveProcess,
    mapping: &Mapping,
    program: &Module,
    offset: u64,
    address: u64,
) -> Result<bool> {
    const AROUND: u64 = 32;
    let (before, after) = (address.wrapping_sub(mapping.start), mapping.end.wrapping_sub(address));
    if !(mapping.start..mapping.end).contains(&address) || after < UNIT as u64 {
        return Ok(false);
    }
    let (before, after) = (before.min(AROUND).min(offset), after.min(AROUND));
    let (mut found, mut stored) = (vec![0; (before + after) as usize], vec![0; (before + after) as usize]);
    let own = before as usize..before as usize + UNIT;
    let is_copy = live.read(address - before, &mut found) == found.len()
        && program.file.read_exact_at(&mut stored, offset - before).is_ok()
        && is_same_code(&found, &stored);
    if !is_copy || found[own.clone()] == stored[own.clone()] {
        return Ok(is_copy);
    }
    let write =
        |path: &Path, at| OpenOptions::new().write(true).open(path)?.write_all_at(&stored[own.clone()], at);
    let file = live.directory().join(format!("map_files/{:x}-{:x}", mapping.start, mapping.end));
    // Shared memory that is mapped read-only can be written only through its file.
    write(&live.directory().join("mem"), address)
        .or_else(|error| {
            if mapping.shared { write(&file, mapping.offset + (address - mapping.start)) } else { Err(error) }
        })
        .map(|()| true)
        .context("cannot write to the copy")
}
