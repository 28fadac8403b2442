//! Changes the code of a process while it is stopped.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::machine::Register::{Pc, Sp};
use crate::process::maps::{self, Mapping};
use crate::ptrace::stop::{Activity, Effect, Plan, Stop, ThreadState};
use crate::ptrace::{Busy, Tracee, step};

/// About how long it takes to map a gate and to write its jumps.
const EXPECTED_PAUSE: Duration = Duration::from_millis(2);

/// Use it only within [`as_tracer`](crate::ptrace::as_tracer). Dropping it lets the threads go.
pub struct Halted {
    pub(super) stop: Stop,
    /// What [`Halted::redirect`] was given, for the spared threads that wake later.
    redirection: (Vec<Mapping>, BTreeMap<u64, u64>),
}

impl Halted {
    pub fn new(pid: u32) -> Result<Self> {
        let plan = Plan { sleepers: Some(Effect::Unseen), expected: EXPECTED_PAUSE, limit: None };
        let mut stop = Stop::prepare(pid, plan, Activity::default())?;
        stop.hold()?;
        Ok(Self { stop, redirection: Default::default() })
    }

    /// `held` is a main thread that this one traces already, and it is left stopped at the end.
    pub(super) fn around(held: Tracee) -> Result<Self> {
        Ok(Self { stop: Stop::around(held)?, redirection: Default::default() })
    }

    /// Tells the time from the first thread's interruption to the last one's release.
    pub fn release(mut self) -> Duration {
        self.stop.release(false)
    }

    /// Writes code that no thread runs meanwhile.
    pub fn write_code(&mut self, memory: &File, address: u64, code: &[u8]) -> Result<()> {
        const MOST_TRIES: usize = 4;
        for _ in 0..MOST_TRIES {
            if !self.stop.hold_woken()? {
                step();
                return Ok(memory.write_all_at(code, address)?);
            }
            self.send_to_copies(memory)?;
        }
        bail!(Busy("a thread that cannot be stopped keeps waking"))
    }

    /// Sends each thread that is about to run one of these instructions to its copy. A thread that is in a
    /// signal handler has that address on its stack.
    pub fn redirect(
        &mut self,
        memory: &File,
        mappings: &[Mapping],
        copies: &BTreeMap<u64, u64>,
    ) -> Result<()> {
        self.redirection = (mappings.to_vec(), copies.clone());
        self.send_to_copies(memory)
    }

    /// Of the stopped threads and of those that sleep.
    pub(super) fn stack_pointers(&self) -> Result<Vec<u64>> {
        let spared = self.stop.spared.values().filter_map(|look| Some(Ok(look.waiting?.stack_pointer)));
        self.stop.threads.iter().map(|thread| Ok(thread.registers.of_64_bits()?[Sp])).chain(spared).collect()
    }

    fn send_to_copies(&mut self, memory: &File) -> Result<()> {
        const MOST_STACK_BYTES: u64 = 256 << 10;
        let (mappings, copies) = &self.redirection;
        let Some((first, last)) = copies.keys().next().zip(copies.keys().next_back()) else { return Ok(()) };
        for thread in &mut self.stop.threads {
            if let Some(copy) = copies.get(&thread.registers.of_64_bits()?[Pc]) {
                thread.set(&[(Pc, *copy)])?;
            }
        }
        // A thread that waits for a page of its code is spared too, and goes on at that instruction.
        let sleeps_at = |look: &ThreadState| look.waiting.map(|at| at.program_counter);
        let is_in_the_way =
            self.stop.spared.values().filter_map(sleeps_at).any(|pc| copies.contains_key(&pc));
        ensure!(!is_in_the_way, Busy("a thread sleeps where a jump belongs"));
        for sp in self.stack_pointers()?.into_iter().map(|sp| sp & !7) {
            let bytes = maps::at(mappings, sp).map_or(u64::MAX, |stack| stack.end - sp).min(MOST_STACK_BYTES);
            let mut words = vec![0u64; bytes as usize / 8];
            let _ = memory.read_at(bytemuck::cast_slice_mut(&mut words), sp);
            let placed = words.iter().zip((sp..).step_by(8));
            for (word, address) in placed.filter(|(word, _)| (first..=last).contains(word)) {
                if let Some(copy) = copies.get(word) {
                    step();
                    memory.write_all_at(&copy.to_ne_bytes(), address)?;
                }
            }
        }
        Ok(())
    }
}
