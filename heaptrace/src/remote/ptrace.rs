//! The requests on one thread.
//!
//! Stops are never collected with `wait`, which would drop a signal that one holds if heaptrace died.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytemuck::Pod;

use super::arch::Registers;
use super::{Busy, step};
use crate::memory::tasks;
use crate::target::process::Status;

pub const CONTINUE: u32 = libc::PTRACE_CONT as _;
pub const TO_SYSTEM_CALL: u32 = libc::PTRACE_SYSCALL as _;
pub const DETACH: u32 = libc::PTRACE_DETACH as _;
pub const OPTIONS: usize = (libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC) as _;

/// How long other threads may be kept waiting for one that has no CPU, and for one that sleeps on.
const TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT_IF_ASLEEP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// On its way back to its own code, where the kernel deals with signals and restarts system calls.
    Interrupted,
    SystemCall,
    Exec,
    /// It gets the signal only if that is passed on.
    Signal(i32),
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tracee(pub u32);

impl Tracee {
    /// # Safety
    /// Where the request takes `data` for an address, there must be room for all that it reads or writes.
    unsafe fn request(self, kind: u32, address: usize, data: usize) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let result = unsafe { libc::ptrace(kind as _, self.0 as libc::pid_t, address, data) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// For the requests whose data is a number.
    pub fn order(self, kind: u32, number: usize) -> io::Result<()> {
        step();
        // SAFETY: no such request takes an address.
        unsafe { self.request(kind, 0, number).map(drop) }
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.order(libc::PTRACE_INTERRUPT as _, 0)
    }

    /// For the requests that are told the size of what they fill in.
    fn fetch<T: Pod>(self, kind: u32) -> io::Result<T> {
        let mut value = T::zeroed();
        // SAFETY: the kernel writes at most that size, or for `PTRACE_GETSIGINFO` the 128 bytes that it is given.
        unsafe { self.request(kind, size_of::<T>(), (&raw mut value).addr()).map(|_| value) }
    }

    pub fn register_set(self, kind: u32, most: usize) -> io::Result<Vec<u8>> {
        let mut set = vec![0u8; most];
        let mut place = libc::iovec { iov_base: set.as_mut_ptr().cast(), iov_len: most };
        // SAFETY: `place` describes `set`.
        unsafe { self.request(libc::PTRACE_GETREGSET as _, kind as usize, (&raw mut place).addr())? };
        set.truncate(place.iov_len);
        Ok(set)
    }

    pub fn set_register_set(self, kind: u32, set: &[u8]) -> io::Result<()> {
        step();
        let mut place = libc::iovec { iov_base: set.as_ptr().cast_mut().cast(), iov_len: set.len() };
        // SAFETY: `place` describes `set`, which is only read.
        unsafe { self.request(libc::PTRACE_SETREGSET as _, kind as usize, (&raw mut place).addr()).map(drop) }
    }

    pub fn registers(self) -> io::Result<Registers> {
        let set = self.register_set(object::elf::NT_PRSTATUS, size_of::<Registers>())?;
        bytemuck::try_pod_read_unaligned(&set).map_err(|_| io::Error::other("it is not a 64-bit thread"))
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set_register_set(object::elf::NT_PRSTATUS, bytemuck::bytes_of(registers))
    }

    /// Within `ppoll` and the like, the mask that comes back after the call.
    pub fn signal_mask(self) -> io::Result<u64> {
        const GET_SIGNAL_MASK: u32 = 0x420a;
        self.fetch(GET_SIGNAL_MASK)
    }

    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        const SET_SIGNAL_MASK: u32 = 0x420b;
        step();
        // SAFETY: the kernel reads the eight bytes of `mask`.
        unsafe { self.request(SET_SIGNAL_MASK, 8, (&raw const mask).addr()).map(drop) }
    }

    /// The address of its `struct rseq`.
    pub fn restartable_sequence(self) -> Option<u64> {
        const GET_RSEQ_CONFIGURATION: u32 = 0x420f;
        self.fetch::<[u64; 3]>(GET_RSEQ_CONFIGURATION)
            .ok()
            .map(|found| found[0])
            .filter(|address| *address != 0)
    }

    /// It has asked for a signal in place of its system calls, as emulators do.
    pub fn dispatches_system_calls(self) -> bool {
        const GET_SYSCALL_USER_DISPATCH_CONFIG: u32 = 0x4211;
        self.fetch::<[u64; 4]>(GET_SYSCALL_USER_DISPATCH_CONFIG).is_ok_and(|[mode, ..]| mode != 0)
    }

    /// One of its seccomp filters, as words of classic BPF.
    pub fn seccomp_filter(self, index: usize) -> io::Result<Vec<u64>> {
        const GET_FILTER: u32 = 0x420c;
        let mut filter = vec![0; libc::BPF_MAXINSNS as usize];
        // SAFETY: no filter is longer.
        let length = unsafe { self.request(GET_FILTER, index, filter.as_mut_ptr().addr())? };
        filter.truncate(length);
        Ok(filter)
    }

    /// The signal and the event of its stop.
    pub fn event(self) -> Option<(i32, i32)> {
        self.fetch::<[i32; 32]>(libc::PTRACE_GETSIGINFO as _)
            .ok()
            .map(|[signal, _, code, ..]| (signal, code >> 8))
    }

    /// At the stop before its exit.
    pub fn exit_status(self) -> Option<usize> {
        self.fetch(libc::PTRACE_GETEVENTMSG as _).ok()
    }

    /// `None` while it runs.
    pub fn stop(self) -> Option<Stop> {
        let [signal, _, code, ..] = self.fetch::<[i32; 32]>(libc::PTRACE_GETSIGINFO as _).ok()?;
        Some(match code >> 8 {
            libc::PTRACE_EVENT_STOP => Stop::Interrupted,
            libc::PTRACE_EVENT_EXEC => Stop::Exec,
            _ if (signal, code) == (libc::SIGTRAP, libc::SIGTRAP | 0x80) => Stop::SystemCall,
            _ => Stop::Signal(signal),
        })
    }

    pub fn is_gone(self) -> bool {
        Status::read(self.0).map_or(true, |status| status.dead)
    }

    pub fn wait(self) -> Result<Stop> {
        self.wait_unless(false)
    }

    fn wait_unless(self, gives_up_on_sleep: bool) -> Result<Stop> {
        let since = Instant::now();
        let is_asleep =
            || tasks::Status::of(self.0, self.0).is_some_and(|status| matches!(status.state, 'D' | 'S'));
        loop {
            match (self.stop(), since.elapsed()) {
                (Some(stop), _) => return Ok(stop),
                (None, waited) if waited > Duration::from_micros(500) && self.is_gone() => {
                    return Ok(Stop::Gone);
                }
                (None, waited)
                    if waited > TIMEOUT
                        || (waited > TIMEOUT_IF_ASLEEP && gives_up_on_sleep && is_asleep()) =>
                {
                    bail!(Busy(
                        "a thread does not stop: it may be frozen, or wait for a disk or for a child of vfork"
                    ))
                }
                (None, waited) => std::thread::sleep((waited / 8).max(Duration::from_micros(5))),
            }
        }
    }

    /// Leaves a stop, and passes on the signal that it holds.
    pub fn resume(self, how: u32, stop: Stop) -> io::Result<()> {
        self.order(how, if let Stop::Signal(signal) = stop { signal as usize } else { 0 })
    }

    /// Brings a thread that has been interrupted, or is in any stop, to [`Stop::Interrupted`]. False if it is gone.
    pub fn settle(self) -> Result<bool> {
        loop {
            match self.wait_unless(true)? {
                Stop::Interrupted => return Ok(true),
                Stop::Gone => return Ok(false),
                // These fail only for a thread that was killed, which the next wait notices.
                other => drop(self.interrupt().and_then(|()| self.resume(CONTINUE, other))),
            }
        }
    }
}
