//! What differs between processors: words and registers.

use object::elf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    X86_64,
    X86,
    Aarch64,
    Arm,
    /// Its memory can be read, but its registers have no names here.
    Other,
}

impl Cpu {
    /// From an ELF header's `e_machine`.
    pub fn from_elf(machine: u16) -> Self {
        match machine {
            elf::EM_X86_64 => Self::X86_64,
            elf::EM_386 => Self::X86,
            elf::EM_AARCH64 => Self::Aarch64,
            elf::EM_ARM => Self::Arm,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub cpu: Cpu,
    /// The size of a pointer in bytes: 4 or 8.
    pub word_size: usize,
    pub big_endian: bool,
    pub page_size: u64,
}

impl Machine {
    /// The word at the start of `bytes`.
    #[inline]
    pub fn word(&self, bytes: &[u8]) -> Option<u64> {
        if self.word_size == 4 {
            return self.u32(bytes).map(u64::from);
        }
        let bytes = *bytes.first_chunk()?;
        Some(if self.big_endian { u64::from_be_bytes(bytes) } else { u64::from_le_bytes(bytes) })
    }

    #[inline]
    pub fn u32(&self, bytes: &[u8]) -> Option<u32> {
        let bytes = *bytes.first_chunk()?;
        Some(if self.big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    }

    #[inline]
    pub fn u16(&self, bytes: &[u8]) -> Option<u16> {
        let bytes = *bytes.first_chunk()?;
        Some(if self.big_endian { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) })
    }

    /// Every whole word of `bytes`.
    pub fn words(self, bytes: &[u8]) -> impl Iterator<Item = u64> {
        bytes.chunks_exact(self.word_size).filter_map(move |word| self.word(word))
    }
}

/// A thread. Of one that is not stopped, only the ids are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Thread {
    pub tid: u32,
    /// The general registers, in the order of the kernel's `NT_PRSTATUS` set.
    pub registers: Vec<u64>,
    pub stack_pointer: Option<u64>,
    pub program_counter: Option<u64>,
    /// Thread-local storage lies just below this address on x86, and just above it on arm.
    pub thread_pointer: Option<u64>,
    /// The head of the thread's robust futex list, which glibc keeps at a fixed distance from
    /// thread-local storage. The kernel tells it without a stop; in a core it is searched for if need be.
    pub robust_list: Option<u64>,
}

impl Thread {
    /// Decodes an `NT_PRSTATUS` register set (`pr_reg`). Only x86_64 has its thread pointer there.
    pub fn from_registers(machine: Machine, tid: u32, set: &[u8]) -> Self {
        let registers: Vec<u64> = machine.words(set).collect();
        let at = |index: usize| registers.get(index).copied();
        let (stack_pointer, program_counter, thread_pointer) = match machine.cpu {
            Cpu::X86_64 => (at(19), at(16), at(21)),
            Cpu::X86 => (at(15), at(12), None),
            Cpu::Aarch64 => (at(31), at(32), None),
            Cpu::Arm => (at(13), at(15), None),
            Cpu::Other => (None, None, None),
        };
        Self { tid, registers, stack_pointer, program_counter, thread_pointer, robust_list: None }
    }
}
