//! A stopped thread, and the repair of the system call that its stop has interrupted.
//!
//! Some calls fail with `EINTR` after any stop. Others go on through `restart_syscall`, for which a seccomp filter may
//! kill the process. Both kinds are made again from their start instead.

use std::io;
use std::time::Instant;

use anyhow::Result;

use super::effect;
use crate::machine::Cpu;
use crate::machine::Register::{self, Number, Pc, Returned, Sp};
use crate::process::{Status, Waiting, transfer};
use crate::procfs::Proc;
use crate::ptrace::seccomp::{Call, Filters, Sysno, Verdict};
use crate::ptrace::{Registers, TO_SYSTEM_CALL, Tracee, Trap};

/// The kernel makes the call again, unless a signal's handler runs first.
const ERESTARTNOHAND: i64 = 514;
/// The same, through `restart_syscall`.
const ERESTART_RESTARTBLOCK: i64 = 516;
const EINTR: i64 = libc::EINTR as i64;
/// The calls that the kernel does not make again after a signal's handler.
const NOT_RESTARTED: [&str; 8] = [
    "ppoll",
    "pselect6",
    "rt_sigsuspend",
    "nanosleep",
    "clock_nanosleep",
    "restart_syscall",
    "msgrcv",
    "msgsnd",
];

#[derive(Clone)]
pub(in crate::ptrace) struct Stopped {
    pub tracee: Tracee,
    /// Those with which it will go on.
    pub registers: Registers,
    /// The system call that it was last seen to sleep in.
    waiting: Option<Waiting>,
    /// It has been set back to make a system call again, and the kernel does not know of that. Only on arm.
    pub is_rewound: bool,
    /// That call had failed with `EINTR`.
    has_failed: bool,
}

impl Stopped {
    /// Waits for a thread that has been interrupted, and repairs its call. `None` if it has exited.
    pub fn settle(
        tracee: Tracee,
        waiting: Option<Waiting>,
        deadline: Option<Instant>,
    ) -> Result<Option<Self>> {
        let Some(mut thread) = tracee.settle(deadline)?.then(|| Self::read(tracee, waiting)).flatten() else {
            return Ok(None);
        };
        match thread.repair() {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            outcome => Ok(outcome.map(|()| Some(thread))?),
        }
    }

    /// The same for a thread that is in some stop already, and `None` for any other.
    pub fn if_trapped(tracee: Tracee, waiting: Option<Waiting>) -> Option<Self> {
        tracee.trap().and_then(|_| Self::settle(tracee, waiting, None).ok()?)
    }

    /// For a thread that is about to get a signal. One that it ignores wakes it only because it is traced. On arm the
    /// call would go on even after a handler.
    pub fn go_on_if_ignored(tracee: Tracee) {
        let _ =
            Self::read(tracee, None).filter(|thread| !thread.registers.is_arm()).map(|mut it| it.repair());
    }

    pub fn detach(self) {
        self.prepare_release();
        self.tracee.detach();
    }

    fn read(tracee: Tracee, waiting: Option<Waiting>) -> Option<Self> {
        let registers = tracee.registers().ok()?;
        Some(Self { tracee, registers, waiting, is_rewound: false, has_failed: false })
    }

    pub fn set(&mut self, values: &[(Register, u64)]) -> io::Result<()> {
        values.iter().for_each(|(register, value)| self.registers[*register] = *value);
        self.tracee.set_registers(&self.registers)
    }

    fn call(&self) -> &'static str {
        effect::name(self.registers.machine.cpu, self.registers[Number])
    }

    /// Job control has stopped it, so it would have been interrupted anyway.
    fn is_suspended(&self) -> bool {
        self.tracee.signal_of(libc::PTRACE_EVENT_STOP).is_some_and(|signal| signal != libc::SIGTRAP)
    }

    fn repair(&mut self) -> io::Result<()> {
        let result = self.registers.signed(Returned);
        // `close` has given up its descriptor even when it fails.
        let has_failed = result == -EINTR && self.call() != "close" && !self.is_suspended();
        if self.registers.is_arm() {
            let Some(first) = has_failed.then(|| self.first_argument()).flatten() else { return Ok(()) };
            (self.is_rewound, self.has_failed) = (true, true);
            return self.set(&[(Returned, first), (Pc, self.registers[Pc] - self.call_bytes())]);
        }
        let is_in_call = self.registers.signed(Number) >= 0;
        if is_in_call && (has_failed || (result == -ERESTART_RESTARTBLOCK && !self.may_restart())) {
            self.set(&[(Returned, -ERESTARTNOHAND as u64)])?;
        }
        Ok(())
    }

    /// A filter that cannot be read may forbid `restart_syscall`.
    fn may_restart(&self) -> bool {
        let is_native = self.registers.of_64_bits().is_ok();
        let call = Call(Sysno::restart_syscall, self.registers.arguments());
        let next = self.registers[Pc] + if self.registers.is_arm() { self.call_bytes() } else { 0 };
        Filters::of(self.tracee).is_ok_and(|filters| {
            filters.is_empty() || (is_native && filters.judge(&call, next) == Verdict::Allowed)
        })
    }
}

/// On arm a call's result takes the place of its first argument, and the kernel prepares a restart before the stop.
impl Stopped {
    /// The length of the instruction that makes a system call.
    fn call_bytes(&self) -> u64 {
        const THUMB: u64 = 1 << 5;
        if self.registers.machine.cpu == Cpu::Arm && self.registers.words[16] & THUMB != 0 { 2 } else { 4 }
    }

    fn is_call_at(&self, address: u64) -> bool {
        let expected: &[u8] = match (self.registers.machine.cpu, self.call_bytes()) {
            (Cpu::Aarch64, _) => &[0x01, 0, 0, 0xd4],
            (_, 2) => &[0, 0xdf],
            _ => &[0, 0, 0, 0xef],
        };
        let code = &mut [0; 4][..expected.len()];
        transfer::readv(self.tracee.0, &[(address, code.len())], code).is_ok() && code == expected
    }

    /// Of the call that has just failed, if that is certain.
    fn first_argument(&self) -> Option<u64> {
        let [number, sp, pc] = [Number, Sp, Pc].map(|register| self.registers[register]);
        if let Some(Waiting { call: Some((seen, arguments)), stack_pointer, program_counter }) = self.waiting
            && [sp, pc, number] == [stack_pointer, program_counter, seen as u64]
            && self.registers.arguments()[1..] == arguments[1..]
        {
            return Some(arguments[0]);
        }
        // It entered the call as it was interrupted. The kernel still has the argument, unless the thread is returning
        // from a signal's handler, so the descriptor must be of the call's kind.
        let kind = match self.call() {
            "epoll_wait" | "epoll_pwait" | "epoll_pwait2" => "anon_inode:[eventpoll]",
            "read" | "readv" | "recv" | "recvfrom" | "recvmsg" | "accept" | "accept4" => "socket:",
            _ => return None,
        };
        let tid = self.tracee.0;
        let first = match self.registers.machine.cpu {
            _ if !self.is_call_at(pc.wrapping_sub(self.call_bytes())) => return None,
            Cpu::Arm => self.registers.words[17],
            // `/proc` shows the arguments only while the thread has a call's number.
            _ => {
                self.tracee.set_call_number(number as i32).ok()?;
                let waiting = Waiting::of(tid, tid);
                self.tracee.set_call_number(-1).ok()?;
                waiting?.call?.1[0]
            }
        };
        let proc = Proc::of(tid);
        let is_of_kind = |fd: &u64| u32::try_from(*fd).is_ok_and(|fd| proc.descriptor_starts_with(fd, kind));
        // Some arm64 kernels forget the argument when the number is set. Only one descriptor may fit all the same.
        Some(first).filter(is_of_kind).or_else(|| {
            let open = self.call().starts_with("epoll").then(|| proc.descriptors())?.ok()?;
            let mut fitting = open.into_iter().map(u64::from).filter(is_of_kind);
            fitting.next().filter(|_| fitting.next().is_none())
        })
    }

    /// The kernel has set it back to a call, and may yet replace that by a `restart_syscall` that is forbidden.
    fn faces_forbidden_restart(&self) -> bool {
        !self.is_rewound
            && matches!(self.call(), "poll" | "futex" | "nanosleep" | "clock_nanosleep")
            && self.is_call_at(self.registers[Pc])
            && !self.may_restart()
    }

    /// Lets a thread that is at a system call enter it, and stops it there, before any filter has run. Gives what it
    /// is about to wait for, unless a signal's handler or job control comes first.
    pub fn enter_call(&self) -> Result<Option<Waiting>> {
        let is_forbidden = self.faces_forbidden_restart();
        let mut trap = Trap::Interrupted;
        loop {
            self.tracee.resume(TO_SYSTEM_CALL, trap)?;
            trap = self.tracee.wait()?;
            if !matches!(trap, Trap::Signal(_)) {
                break;
            }
        }
        let is_that_call =
            |entered: &Self| trap == Trap::SystemCall && entered.registers[Sp] == self.registers[Sp];
        let Some(mut entered) = Self::read(self.tracee, None).filter(is_that_call) else { return Ok(None) };
        if is_forbidden {
            entered.set(&[(Number, self.registers[Number])])?;
            self.tracee.set_call_number(self.registers[Number] as i32)?;
        }
        let at = entered.registers;
        let call = Some((at[Number] as _, at.arguments()));
        Ok(Some(Waiting { call, stack_pointer: at[Sp], program_counter: at[Pc] }))
    }

    /// Detaching marks a thread as having a signal, so a call that it was about to enter would end at once and go on
    /// through `restart_syscall` after all. So it ends here, where its result can still choose a plain restart.
    fn avoid_restart_call(&self) -> Result<()> {
        if self.enter_call()?.is_none() {
            return Ok(());
        }
        self.tracee.interrupt()?;
        self.tracee.resume(TO_SYSTEM_CALL, Trap::SystemCall)?;
        let has_left = self.tracee.wait()? == Trap::SystemCall;
        let would_restart =
            |left: &Self| has_left && left.registers.signed(Returned) == -ERESTART_RESTARTBLOCK;
        match Self::read(self.tracee, None).filter(would_restart) {
            Some(mut left) => Ok(left.set(&[(Returned, -ERESTARTNOHAND as u64)])?),
            None => Ok(()),
        }
    }

    /// The last thing before a thread is let go.
    pub fn prepare_release(&self) {
        if self.is_rewound {
            // A signal that has come meanwhile ends the call, if that is one which no handler restarts.
            let is_ended = self.has_failed || NOT_RESTARTED.contains(&self.call());
            if is_ended && Status::read(self.tracee.0).is_ok_and(|status| status.has_signal_to_handle) {
                let after_call = self.registers[Pc] + self.call_bytes();
                let _ = self.clone().set(&[(Returned, -EINTR as u64), (Pc, after_call)]);
            }
        } else if self.registers.is_arm() && self.faces_forbidden_restart() && !self.is_suspended() {
            let _ = self.avoid_restart_call();
        }
    }
}
