//! A stopped thread, and the repair of the system call that its stop has interrupted.
//!
//! Some calls fail with `EINTR` after any stop. Others go on through `restart_syscall`, for which a seccomp filter may
//! kill the process. Both kinds are made again from their start instead.

use std::io;
use std::time::Instant;

use anyhow::Result;

use super::effect;
use crate::memory::{Cpu, Machine, Thread};
use crate::process::tasks::{self, Waiting};
use crate::ptrace::seccomp::{Call, Filters, Verdict};
use crate::ptrace::{DETACH, TO_SYSTEM_CALL, Tracee, Trap};

/// The kernel makes the call again, unless a signal's handler runs first.
const ERESTARTNOHAND: i64 = 514;
/// The same, through `restart_syscall`.
const ERESTART_RESTARTBLOCK: i64 = 516;
const EINTR: i64 = libc::EINTR as i64;

/// Positions in an `NT_PRSTATUS` set.
#[derive(Clone, Copy)]
struct Layout {
    cpu: Cpu,
    word_size: usize,
    result: usize,
    number: usize,
    sp: usize,
    pc: usize,
}

impl Layout {
    fn of(set: &[u8]) -> Option<Self> {
        let (cpu, word_size, [result, number, sp, pc]) = match set.len() {
            216 => (Cpu::X86_64, 8, [10, 15, 19, 16]),
            68 => (Cpu::X86, 4, [6, 11, 15, 12]),
            272 => (Cpu::Aarch64, 8, [0, 8, 31, 32]),
            72 => (Cpu::Arm, 4, [0, 7, 13, 15]),
            _ => return None,
        };
        Some(Self { cpu, word_size, result, number, sp, pc })
    }

    fn is_arm(self) -> bool {
        matches!(self.cpu, Cpu::Aarch64 | Cpu::Arm)
    }
}

#[derive(Clone)]
pub struct Stopped {
    pub tracee: Tracee,
    /// Its `NT_PRSTATUS` set.
    pub registers: Vec<u8>,
    layout: Layout,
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
    pub(super) fn if_trapped(tracee: Tracee, waiting: Option<Waiting>) -> Option<Self> {
        tracee.trap().and_then(|_| Self::settle(tracee, waiting, None).ok()?)
    }

    /// For a thread that is about to get a signal. One that it ignores wakes it only because it is traced. On arm the
    /// call would go on even after a handler.
    pub fn go_on_if_ignored(tracee: Tracee) {
        let _ = Self::read(tracee, None).filter(|thread| !thread.layout.is_arm()).map(|mut it| it.repair());
    }

    pub fn detach(self) {
        self.prepare_release();
        let _ = self.tracee.order(DETACH, 0);
    }

    fn read(tracee: Tracee, waiting: Option<Waiting>) -> Option<Self> {
        let registers = tracee.register_set(object::elf::NT_PRSTATUS, 512).ok()?;
        Some(Self {
            tracee,
            layout: Layout::of(&registers)?,
            registers,
            waiting,
            is_rewound: false,
            has_failed: false,
        })
    }

    fn get(&self, index: usize) -> u64 {
        let (size, mut word) = (self.layout.word_size, [0; 8]);
        word[..size].copy_from_slice(&self.registers[index * size..][..size]);
        u64::from_le_bytes(word)
    }

    fn signed(&self, index: usize) -> i64 {
        if self.layout.word_size == 4 { (self.get(index) as i32).into() } else { self.get(index) as i64 }
    }

    fn set(&mut self, values: &[(usize, u64)]) -> io::Result<()> {
        let size = self.layout.word_size;
        for (index, value) in values {
            self.registers[index * size..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        }
        self.tracee.set_register_set(object::elf::NT_PRSTATUS, &self.registers)
    }

    fn call(&self) -> &'static str {
        effect::name(self.layout.cpu, self.get(self.layout.number))
    }

    /// Job control has stopped it, so it would have been interrupted anyway.
    fn is_suspended(&self) -> bool {
        self.tracee
            .event()
            .is_some_and(|(signal, event)| event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP)
    }

    fn repair(&mut self) -> io::Result<()> {
        let Layout { result, number, pc, .. } = self.layout;
        // `close` has given up its descriptor even when it fails.
        let has_failed = self.signed(result) == -EINTR && self.call() != "close" && !self.is_suspended();
        if self.layout.is_arm() {
            let Some(first) = has_failed.then(|| self.first_argument()).flatten() else { return Ok(()) };
            (self.is_rewound, self.has_failed) = (true, true);
            return self.set(&[(result, first), (pc, self.get(pc) - self.call_bytes())]);
        }
        let is_in_call = self.signed(number) >= 0;
        if is_in_call
            && (has_failed || (self.signed(result) == -ERESTART_RESTARTBLOCK && !self.may_restart()))
        {
            self.set(&[(result, -ERESTARTNOHAND as u64)])?;
        }
        Ok(())
    }

    /// A filter that cannot be read may forbid `restart_syscall`.
    fn may_restart(&self) -> bool {
        let is_native = self.layout.word_size == 8;
        let number = libc::SYS_restart_syscall as u64;
        let call = Call { name: "restart_syscall", number, arguments: self.arguments() };
        let next = self.get(self.layout.pc) + if self.layout.is_arm() { self.call_bytes() } else { 0 };
        Filters::of(self.tracee).is_ok_and(|filters| {
            filters.is_empty() || (is_native && filters.judge(&call, next) == Verdict::Allowed)
        })
    }

    fn arguments(&self) -> [u64; 6] {
        let places = match self.layout.cpu {
            Cpu::X86_64 => [14, 13, 12, 7, 9, 8],
            _ => [0, 1, 2, 3, 4, 5],
        };
        places.map(|index| self.get(index))
    }
}

/// On arm a call's result takes the place of its first argument, and the kernel prepares a restart before the stop.
impl Stopped {
    /// The length of the instruction that makes a system call.
    fn call_bytes(&self) -> u64 {
        const THUMB: u64 = 1 << 5;
        if self.layout.cpu == Cpu::Arm && self.get(16) & THUMB != 0 { 2 } else { 4 }
    }

    fn is_call_at(&self, address: u64) -> bool {
        let expected: &[u8] = match (self.layout.cpu, self.call_bytes()) {
            (Cpu::Aarch64, _) => &[0x01, 0, 0, 0xd4],
            (_, 2) => &[0, 0xdf],
            _ => &[0, 0, 0, 0xef],
        };
        let code = &mut [0; 4][..expected.len()];
        crate::memory::transfer::pinning(self.tracee.0, &[(address, code.len())], code).is_ok()
            && code == expected
    }

    /// Of the call that has just failed, if that is certain.
    fn first_argument(&self) -> Option<u64> {
        let Layout { number, sp, pc, .. } = self.layout;
        if let Some(Waiting { call: Some((seen, arguments)), stack_pointer, program_counter }) = self.waiting
            && [self.get(sp), self.get(pc), self.get(number)] == [stack_pointer, program_counter, seen as u64]
            && self.arguments()[1..] == arguments[1..]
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
        let first = match self.layout.cpu {
            _ if !self.is_call_at(self.get(pc).wrapping_sub(self.call_bytes())) => return None,
            Cpu::Arm => self.get(17),
            // `/proc` shows the arguments only while the thread has a call's number.
            _ => {
                self.tracee.set_call_number(self.get(number) as i32).ok()?;
                let waiting = Waiting::of(tid, tid);
                self.tracee.set_call_number(-1).ok()?;
                waiting?.call?.1[0]
            }
        };
        let descriptors = tasks::directory(tid, tid).join("fd");
        let is_of_kind = |number: &u64| {
            std::fs::read_link(descriptors.join(number.to_string()))
                .is_ok_and(|file| file.to_string_lossy().starts_with(kind))
        };
        // Some arm64 kernels forget the argument when the number is set. Only one descriptor may fit all the same.
        Some(first).filter(is_of_kind).or_else(|| {
            let open = std::fs::read_dir(&descriptors).ok().filter(|_| self.call().starts_with("epoll"))?;
            let mut fitting =
                open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).filter(is_of_kind);
            fitting.next().filter(|_| fitting.next().is_none())
        })
    }

    /// The kernel has set it back to a call, and may yet replace that by a `restart_syscall` that is forbidden.
    fn faces_forbidden_restart(&self) -> bool {
        !self.is_rewound
            && matches!(self.call(), "poll" | "futex" | "nanosleep" | "clock_nanosleep")
            && self.is_call_at(self.get(self.layout.pc))
            && !self.may_restart()
    }

    /// Lets a thread that is at a system call enter it, and stops it there, before any filter has run. Gives what it
    /// is about to wait for, unless a signal's handler or job control comes first.
    pub fn enter_call(&self) -> Result<Option<Waiting>> {
        let (Layout { number, sp, pc, .. }, is_forbidden) = (self.layout, self.faces_forbidden_restart());
        let mut trap = Trap::Interrupted;
        loop {
            self.tracee.resume(TO_SYSTEM_CALL, trap)?;
            trap = self.tracee.wait()?;
            if !matches!(trap, Trap::Signal(_)) {
                break;
            }
        }
        let is_that_call = |entered: &Self| trap == Trap::SystemCall && entered.get(sp) == self.get(sp);
        let Some(mut entered) = Self::read(self.tracee, None).filter(is_that_call) else { return Ok(None) };
        if is_forbidden {
            entered.set(&[(number, self.get(number))])?;
            self.tracee.set_call_number(self.get(number) as i32)?;
        }
        let call = Some((entered.get(number) as _, entered.arguments()));
        Ok(Some(Waiting { call, stack_pointer: entered.get(sp), program_counter: entered.get(pc) }))
    }

    /// Detaching marks a thread as having a signal, so a call that it was about to enter would end at once and go on
    /// through `restart_syscall` after all. So it ends here, where its result can still choose a plain restart.
    fn avoid_restart_call(&self) -> Result<()> {
        if self.enter_call()?.is_none() {
            return Ok(());
        }
        self.tracee.interrupt()?;
        self.tracee.resume(TO_SYSTEM_CALL, Trap::SystemCall)?;
        let (has_left, result) = (self.tracee.wait()? == Trap::SystemCall, self.layout.result);
        match Self::read(self.tracee, None)
            .filter(|left| has_left && left.signed(result) == -ERESTART_RESTARTBLOCK)
        {
            Some(mut left) => Ok(left.set(&[(result, -ERESTARTNOHAND as u64)])?),
            None => Ok(()),
        }
    }

    /// The last thing before a thread is let go.
    pub fn prepare_release(&self) {
        let (tid, Layout { result, pc, .. }) = (self.tracee.0, self.layout);
        if self.is_rewound {
            // A signal that has come meanwhile ends the call, if that is one which no handler restarts.
            let is_ended = self.has_failed
                || matches!(
                    self.call(),
                    "ppoll"
                        | "pselect6"
                        | "rt_sigsuspend"
                        | "nanosleep"
                        | "clock_nanosleep"
                        | "restart_syscall"
                        | "msgrcv"
                        | "msgsnd"
                );
            if is_ended && tasks::has_signal_to_handle(tid) {
                let _ = self.clone().set(&[(result, -EINTR as u64), (pc, self.get(pc) + self.call_bytes())]);
            }
        } else if self.layout.is_arm() && self.faces_forbidden_restart() && !self.is_suspended() {
            let _ = self.avoid_restart_call();
        }
    }
}

/// A stopped thread with these registers.
pub fn thread_of(tracee: Tracee, machine: Machine, registers: &[u8]) -> Thread {
    let thread = Thread::from_registers(machine, tracee.0, registers);
    let thread_pointer = thread.thread_pointer.or_else(|| match machine.cpu {
        Cpu::Arm if cfg!(target_arch = "arm") => tracee.thread_area(None),
        Cpu::Arm | Cpu::Aarch64 => {
            machine.word(&tracee.register_set(object::elf::NT_ARM_TLS, machine.word_size).ok()?)
        }
        Cpu::X86 => tracee.thread_area(Some(*thread.registers.get(10)? as u16 >> 3)),
        _ => None,
    });
    Thread { thread_pointer, ..thread }
}
