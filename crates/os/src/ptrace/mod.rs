//! ptrace. [`Tracee`] makes every request, [`stop`] holds a process still, and [`remote`] changes it.
//!
//! Stops are never collected with `wait`, which would drop a signal that one holds if heaptrace died.

mod container;
mod registers;
pub mod remote;
pub mod seccomp;
pub mod stop;
mod tracer;

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytemuck::Pod;

pub(crate) use self::registers::robust_list;
use self::registers::{Registers, stopped_thread};
use self::tracer::step;
pub use self::tracer::{Tracer, as_tracer, await_release, retry_while_busy};
use crate::process::Status;

const CONTINUE: u32 = libc::PTRACE_CONT as _;
const TO_SYSTEM_CALL: u32 = libc::PTRACE_SYSCALL as _;
const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC;

/// How long other threads may be kept waiting for one that has no CPU, and for one that sleeps on.
const TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT_IF_ASLEEP: Duration = Duration::from_millis(50);

/// The process cannot be stopped or changed at this moment, and a later try may succeed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub &'static str);

/// Why a thread is stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Trap {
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
    unsafe fn raw_request(self, kind: u32, address: usize, data: usize) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let result = unsafe { libc::ptrace(kind as _, self.0 as libc::pid_t, address, data) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// For the requests whose data is a number.
    fn request(self, kind: u32, number: usize) -> io::Result<()> {
        step();
        // SAFETY: no such request takes an address.
        unsafe { self.raw_request(kind, 0, number).map(drop) }
    }

    pub fn seize(self, options: i32) -> io::Result<()> {
        self.request(libc::PTRACE_SEIZE as _, options as usize)
    }

    /// It fails only for a thread that is not stopped, which the tracer's exit lets go.
    fn detach(self) {
        let _ = self.request(libc::PTRACE_DETACH as _, 0);
    }

    fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT as _, 0)
    }

    /// For the requests that are told the size of what they fill in.
    fn fetch<T: Pod>(self, kind: u32) -> io::Result<T> {
        let mut value = T::zeroed();
        // SAFETY: the kernel writes at most that size, or for `PTRACE_GETSIGINFO` the 128 bytes that it is given.
        unsafe { self.raw_request(kind, size_of::<T>(), (&raw mut value).addr()).map(|_| value) }
    }

    fn register_set(self, kind: u32, most: usize) -> io::Result<Vec<u8>> {
        let mut set = vec![0u8; most];
        let mut place = libc::iovec { iov_base: set.as_mut_ptr().cast(), iov_len: most };
        // SAFETY: `place` describes `set`.
        unsafe { self.raw_request(libc::PTRACE_GETREGSET as _, kind as usize, (&raw mut place).addr())? };
        set.truncate(place.iov_len);
        Ok(set)
    }

    fn set_register_set(self, kind: u32, set: &[u8]) -> io::Result<()> {
        step();
        let mut place = libc::iovec { iov_base: set.as_ptr().cast_mut().cast(), iov_len: set.len() };
        // SAFETY: `place` describes `set`, which is only read.
        unsafe {
            self.raw_request(libc::PTRACE_SETREGSET as _, kind as usize, (&raw mut place).addr()).map(drop)
        }
    }

    /// On arm: the system call that it is in, or -1 for none.
    fn set_call_number(self, number: i32) -> io::Result<()> {
        const SET_SYSCALL: u32 = 23;
        match cfg!(target_arch = "arm") {
            true => self.request(SET_SYSCALL, number as usize),
            false => self.set_register_set(object::elf::NT_ARM_SYSTEM_CALL, &number.to_ne_bytes()),
        }
    }

    /// The thread pointer of a 32-bit thread: on x86 the base of a segment's `entry`, and on arm with none.
    fn thread_area(self, entry: Option<u16>) -> Option<u64> {
        let (kind, field) = if entry.is_some() { (25, 1) } else { (22, 0) };
        let mut area = [0u32; 4];
        // SAFETY: `PTRACE_GET_THREAD_AREA` writes one word on arm, and four on x86.
        unsafe { self.raw_request(kind, entry.unwrap_or(0).into(), area.as_mut_ptr().addr()).ok()? };
        Some(area[field].into())
    }

    /// Within `ppoll` and the like, the mask that comes back after the call.
    fn signal_mask(self) -> io::Result<u64> {
        const GET_SIGNAL_MASK: u32 = 0x420a;
        self.fetch(GET_SIGNAL_MASK)
    }

    fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        const SET_SIGNAL_MASK: u32 = 0x420b;
        step();
        // SAFETY: the kernel reads the eight bytes of `mask`.
        unsafe { self.raw_request(SET_SIGNAL_MASK, 8, (&raw const mask).addr()).map(drop) }
    }

    /// The address of its `struct rseq`.
    fn restartable_sequence(self) -> Option<u64> {
        const GET_RSEQ_CONFIGURATION: u32 = 0x420f;
        let [address, _, _] = self.fetch::<[u64; 3]>(GET_RSEQ_CONFIGURATION).ok()?;
        (address != 0).then_some(address)
    }

    /// It has asked for a signal in place of its system calls, as emulators do. Linux tells that from 6.4.
    fn dispatches_system_calls(self) -> bool {
        const GET_SYSCALL_USER_DISPATCH_CONFIG: u32 = 0x4211;
        self.fetch::<[u64; 4]>(GET_SYSCALL_USER_DISPATCH_CONFIG).is_ok_and(|[mode, ..]| mode != 0)
    }

    /// One of its seccomp filters, as words of classic BPF.
    fn seccomp_filter(self, index: usize) -> io::Result<Vec<u64>> {
        const GET_FILTER: u32 = 0x420c;
        let mut filter = vec![0; libc::BPF_MAXINSNS as usize];
        // SAFETY: no filter is longer.
        let length = unsafe { self.raw_request(GET_FILTER, index, filter.as_mut_ptr().addr())? };
        filter.truncate(length);
        Ok(filter)
    }

    /// The signal and the code of its stop. The code has the event above its low byte.
    fn signal(self) -> Option<(i32, i32)> {
        let [signal, _, code, ..] = self.fetch::<[i32; 32]>(libc::PTRACE_GETSIGINFO as _).ok()?;
        Some((signal, code))
    }

    /// The signal of its stop, if that is for this event.
    fn signal_of(self, event: i32) -> Option<i32> {
        self.signal().and_then(|(signal, code)| (code >> 8 == event).then_some(signal))
    }

    /// It is stopped for the signal that it gets in place of a system call that it intercepts.
    fn has_dispatched(self) -> bool {
        const SYS_USER_DISPATCH: i32 = 2;
        self.signal() == Some((libc::SIGSYS, SYS_USER_DISPATCH))
    }

    /// At the stop before its exit.
    fn exit_status(self) -> Option<usize> {
        self.fetch(libc::PTRACE_GETEVENTMSG as _).ok()
    }

    /// `None` while it runs.
    fn trap(self) -> Option<Trap> {
        let (signal, code) = self.signal()?;
        Some(match code >> 8 {
            libc::PTRACE_EVENT_STOP => Trap::Interrupted,
            libc::PTRACE_EVENT_EXEC => Trap::Exec,
            _ if (signal, code) == (libc::SIGTRAP, libc::SIGTRAP | 0x80) => Trap::SystemCall,
            _ => Trap::Signal(signal),
        })
    }

    fn is_gone(self) -> bool {
        matches!(Status::if_alive(self.0, self.0), Ok(None))
    }

    /// For a thread that was interrupted so long ago.
    fn may_yet_stop(self, waited: Duration) -> bool {
        let is_stuck = |status: Status| waited > TIMEOUT_IF_ASLEEP && matches!(status.state, 'D' | 'S');
        waited < TIMEOUT
            && Status::if_alive(self.0, self.0).map_or(true, |it| it.is_some_and(|it| !is_stuck(it)))
    }

    fn wait(self) -> Result<Trap> {
        self.wait_while(|waited| waited < TIMEOUT)
    }

    fn wait_while(self, is_patient: impl Fn(Duration) -> bool) -> Result<Trap> {
        let since = Instant::now();
        loop {
            let waited = since.elapsed();
            let is_over = waited > Duration::from_micros(500) && !is_patient(waited);
            match self.trap() {
                Some(trap) => return Ok(trap),
                None if waited > Duration::from_micros(500) && self.is_gone() => return Ok(Trap::Gone),
                None if is_over => bail!(Busy(
                    "a thread does not stop in time: it may be frozen, or wait for a CPU, a disk or a child of vfork"
                )),
                None => sleep((waited / 8).clamp(Duration::from_micros(5), Duration::from_millis(1))),
            }
        }
    }

    /// Leaves a stop, and passes on the signal that it holds.
    fn resume(self, how: u32, stop: Trap) -> io::Result<()> {
        self.request(how, if let Trap::Signal(signal) = stop { signal as usize } else { 0 })
    }

    /// Brings a thread that has been interrupted, or is in any stop, to [`Trap::Interrupted`]. False if it is gone.
    fn settle(self, deadline: Option<Instant>) -> Result<bool> {
        loop {
            match self.wait_while(|waited| {
                self.may_yet_stop(waited) && deadline.is_none_or(|end| Instant::now() < end)
            })? {
                Trap::Interrupted => return Ok(true),
                Trap::Gone => return Ok(false),
                // These fail only for a thread that was killed, which the next wait notices.
                other => drop(self.interrupt().and_then(|()| self.resume(CONTINUE, other))),
            }
        }
    }
}
