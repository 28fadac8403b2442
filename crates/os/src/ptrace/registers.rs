//! The general registers of a stopped thread, by name.

use std::io;
use std::ops::{Index, IndexMut};

use object::elf::{NT_ARM_TLS, NT_PRSTATUS};

use super::Tracee;
use crate::machine::{Cpu, Machine, Register, Thread};

#[derive(Clone)]
pub(crate) struct Registers {
    pub machine: Machine,
    /// In the order of the `NT_PRSTATUS` set.
    pub words: Vec<u64>,
}

impl Tracee {
    pub(crate) fn registers(self) -> io::Result<Registers> {
        let set = self.register_set(NT_PRSTATUS, 512)?;
        let machine = match set.len() {
            216 => Machine::local(Cpu::X86_64, 8),
            68 => Machine::local(Cpu::X86, 4),
            272 => Machine::local(Cpu::Aarch64, 8),
            72 => Machine::local(Cpu::Arm, 4),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Registers { machine, words: machine.words(&set).collect() })
    }

    pub(crate) fn set_registers(self, Registers { machine, words }: &Registers) -> io::Result<()> {
        let set = words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(machine.word_size));
        self.set_register_set(NT_PRSTATUS, &set.collect::<Vec<_>>())
    }

    /// The thread that is stopped with these registers.
    pub(crate) fn thread(self, Registers { machine, words }: &Registers) -> Thread {
        let thread = Thread::from_registers(machine.cpu, self.0, words.clone());
        let thread_pointer = thread.thread_pointer.or_else(|| match machine.cpu {
            Cpu::Arm if cfg!(target_arch = "arm") => self.thread_area(None),
            Cpu::Arm | Cpu::Aarch64 => machine.word(&self.register_set(NT_ARM_TLS, machine.word_size).ok()?),
            Cpu::X86 => self.thread_area(Some(words[10] as u16 >> 3)),
            _ => None,
        });
        Thread { thread_pointer, ..thread }
    }
}

impl Registers {
    /// For whatever changes where a thread goes on.
    pub fn of_64_bits(&self) -> io::Result<&Self> {
        if self.machine.word_size == 8 {
            Ok(self)
        } else {
            Err(io::Error::other("it is not a 64-bit thread"))
        }
    }

    pub fn is_arm(&self) -> bool {
        matches!(self.machine.cpu, Cpu::Aarch64 | Cpu::Arm)
    }

    pub fn signed(&self, register: Register) -> i64 {
        if self.machine.word_size == 4 { (self[register] as i32).into() } else { self[register] as i64 }
    }

    pub fn arguments(&self) -> [u64; 6] {
        std::array::from_fn(|index| self[Register::Argument(index)])
    }
}

impl Index<Register> for Registers {
    type Output = u64;

    fn index(&self, register: Register) -> &u64 {
        &self.words[register.position(self.machine.cpu)]
    }
}

impl IndexMut<Register> for Registers {
    fn index_mut(&mut self, register: Register) -> &mut u64 {
        &mut self.words[register.position(self.machine.cpu)]
    }
}

/// A tracee of the calling thread. It has no registers if it has been killed meanwhile.
pub(crate) fn stopped_thread(tracee @ Tracee(tid): Tracee) -> Thread {
    let stopped = tracee.registers().map(|registers| tracee.thread(&registers));
    Thread { tid, robust_list: robust_list(tid), ..stopped.unwrap_or_default() }
}

pub(crate) fn robust_list(tid: u32) -> Option<u64> {
    let (mut head, mut length) = (0usize, 0usize);
    // SAFETY: the kernel writes one word through each pointer, and both point at a word.
    let failed = unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut length) };
    (failed == 0 && head != 0).then_some(head as u64)
}
