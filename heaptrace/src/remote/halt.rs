//! Holds every thread of a process, and lets each go on with the system call that it was in.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::arch::{self, Registers};
use super::ptrace::{DETACH, OPTIONS, Stop, Tracee};
use super::{Busy, step};
use crate::memory::tasks::{Status, Waiting};
use crate::scheduling;
use crate::target::maps::Mapping;
use crate::target::process;

/// Use it only within [`as_tracer`](super::as_tracer). Dropping it lets the threads go.
pub struct Halted {
    pub(super) pid: u32,
    pub(super) threads: Vec<Thread>,
    /// They sleep in a call that a stop would cut short or not reach, and are left asleep.
    spared: Vec<(u32, Waiting)>,
    /// Each thread that was seized for this, stopped or not.
    seized: Vec<Tracee>,
    held: Option<Tracee>,
    since: Instant,
}

pub(super) struct Thread {
    pub tracee: Tracee,
    pub registers: Registers,
    /// The system call that it was last seen to sleep in.
    #[cfg_attr(target_arch = "x86_64", expect(dead_code))]
    pub waiting: Option<Waiting>,
    /// It has been set back to make a system call again, and the kernel does not know of that.
    pub is_rewound: bool,
}

impl Halted {
    /// `held` is a thread that this one traces already, and it is left stopped at the end.
    pub(super) fn with(pid: u32, held: Option<Tracee>) -> Result<Self> {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        let (mut seen, (threads, spared, seized)) = (HashSet::new(), Default::default());
        let mut halted = Self { pid, threads, spared, seized, held, since: Instant::now() };
        // A thread may start another before it stops, so go on until a listing shows no new one.
        loop {
            let mut fresh = Vec::new();
            for tid in process::threads(pid).into_iter().filter(|tid| seen.insert(*tid)) {
                match Waiting::of(pid, tid) {
                    Some(waiting)
                        if (waiting.may_be_cut_short() || waiting.is_in_vfork()) && held.is_none() =>
                    {
                        halted.spared.push((tid, waiting))
                    }
                    waiting if held == Some(Tracee(tid)) || halted.seize(tid)? => {
                        fresh.push((Tracee(tid), waiting))
                    }
                    _ => {}
                }
            }
            if fresh.is_empty() {
                return Ok(halted);
            }
            if halted.threads.is_empty() {
                // Otherwise a thread that still runs could take this one's CPU, while the rest wait.
                scheduling::go_first();
                halted.since = Instant::now();
            }
            for (tracee, waiting) in &mut fresh {
                if arch::FORGETS_FIRST_ARGUMENT && waiting.is_none() {
                    *waiting = Waiting::of(pid, tracee.0);
                }
                let _ = tracee.interrupt();
            }
            for (tracee, waiting) in fresh {
                halted.threads.extend(Thread::settle(tracee, waiting)?);
            }
        }
    }

    pub fn new(pid: u32) -> Result<Self> {
        Self::with(pid, None)
    }

    /// False if the thread has exited.
    fn seize(&mut self, tid: u32) -> Result<bool> {
        let Err(error) = Tracee(tid).order(libc::PTRACE_SEIZE as _, OPTIONS) else {
            self.seized.push(Tracee(tid));
            return Ok(true);
        };
        match Status::of(self.pid, tid) {
            None => Ok(false),
            Some(Status { tracer: 0, .. }) => {
                bail!("it cannot be stopped ({error}), which takes CAP_SYS_PTRACE")
            }
            Some(_) => bail!(Busy("a debugger or another tracer is attached to it")),
        }
    }

    /// Tells the time from the first thread's interruption to the last one's release.
    pub fn release(self) -> Duration {
        let since = self.since;
        drop(self);
        since.elapsed()
    }

    /// Writes code that no thread runs meanwhile.
    pub fn write_code(&self, memory: &File, address: u64, code: &[u8]) -> Result<()> {
        let sleeps = |(tid, before): &(u32, Waiting)| Waiting::of(self.pid, *tid) == Some(*before);
        ensure!(self.spared.iter().all(sleeps), Busy("a thread that cannot be stopped keeps waking"));
        step();
        Ok(memory.write_all_at(code, address)?)
    }

    /// Sends each thread that is about to run one of these instructions to its copy. A thread that is in a
    /// signal handler has that address on its stack.
    pub fn redirect(
        &mut self,
        memory: &File,
        mappings: &[Mapping],
        copies: &BTreeMap<u64, u64>,
    ) -> Result<()> {
        const MOST_STACK_BYTES: u64 = 256 << 10;
        let Some((first, last)) = copies.keys().next().zip(copies.keys().next_back()) else { return Ok(()) };
        for Thread { tracee, registers, .. } in &mut self.threads {
            if let Some(copy) = copies.get(&registers.pc()) {
                registers.set_pc(*copy);
                tracee.set_registers(registers)?;
            }
        }
        let spared = self.spared.iter().map(|(_, waiting)| waiting.stack_pointer);
        for sp in self.threads.iter().map(|thread| thread.registers.sp()).chain(spared).map(|sp| sp & !7) {
            let stack = mappings.get(mappings.partition_point(|it| it.end <= sp)).filter(|it| it.start <= sp);
            let mut words =
                vec![
                    0u64;
                    stack.map_or(MOST_STACK_BYTES, |it| (it.end - sp).min(MOST_STACK_BYTES)) as usize / 8
                ];
            let _ = memory.read_at(bytemuck::cast_slice_mut(&mut words), sp);
            for (word, address) in
                words.iter().zip((sp..).step_by(8)).filter(|(word, _)| (first..=last).contains(word))
            {
                if let Some(copy) = copies.get(word) {
                    step();
                    memory.write_all_at(&copy.to_ne_bytes(), address)?;
                }
            }
        }
        Ok(())
    }
}

impl Thread {
    /// `None` if it has exited.
    pub fn settle(tracee: Tracee, waiting: Option<Waiting>) -> Result<Option<Self>> {
        let Some(registers) = tracee.settle()?.then(|| tracee.registers().ok()).flatten() else {
            return Ok(None);
        };
        let mut thread = Self { tracee, registers, waiting, is_rewound: false };
        arch::undo_interruption(&mut thread)?;
        Ok(Some(thread))
    }
}

impl Drop for Halted {
    fn drop(&mut self) {
        for thread in &self.threads {
            if thread.is_rewound {
                arch::heed_signals(self.pid, thread);
            }
            if Some(thread.tracee) != self.held {
                let _ = thread.tracee.resume(DETACH, Stop::Interrupted);
            }
        }
        for tracee in self.seized.iter().filter(|it| !self.threads.iter().any(|thread| thread.tracee == **it))
        {
            if let Ok(Some(thread)) = tracee.stop().map_or(Ok(None), |_| Thread::settle(*tracee, None)) {
                let _ = thread.tracee.resume(DETACH, Stop::Interrupted);
            }
        }
        scheduling::take_turns();
    }
}
