//! The general registers of a 64-bit thread, by name.

use std::io;

use super::arch::Registers;
use crate::ptrace::Tracee;
use crate::ptrace::stop::Stopped;

fn decode(set: &[u8]) -> io::Result<Registers> {
    bytemuck::try_pod_read_unaligned(set).map_err(|_| io::Error::other("it is not a 64-bit thread"))
}

impl Tracee {
    pub(super) fn registers(self) -> io::Result<Registers> {
        decode(&self.register_set(object::elf::NT_PRSTATUS, size_of::<Registers>())?)
    }

    pub(super) fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set_register_set(object::elf::NT_PRSTATUS, bytemuck::bytes_of(registers))
    }
}

impl Stopped {
    /// Those with which it will go on.
    pub(super) fn own_registers(&self) -> io::Result<Registers> {
        decode(&self.registers)
    }

    pub(super) fn jump_to(&mut self, address: u64) -> io::Result<()> {
        let mut registers = self.own_registers()?;
        registers.set_pc(address);
        self.registers.copy_from_slice(bytemuck::bytes_of(&registers));
        self.tracee.set_registers(&registers)
    }
}
