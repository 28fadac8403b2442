//! What differs between processors: words and registers.

use object::elf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cpu {
    X86_64,
    X86,
    Aarch64,
    Arm,
    /// Its memory can be read, but its registers have no names here.
    #[default]
    Other,
}

impl Cpu {
    /// From an ELF header's `e_machine`.
    pub(crate) fn from_elf(machine: u16) -> Self {
        match machine {
            elf::EM_X86_64 => Self::X86_64,
            elf::EM_386 => Self::X86,
            elf::EM_AARCH64 => Self::Aarch64,
            elf::EM_ARM => Self::Arm,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    pub cpu: Cpu,
    /// The size of a pointer in bytes: 4 or 8.
    pub word_size: usize,
    pub big_endian: bool,
    pub page_size: u64,
}

impl Machine {
    /// Of a process on this host.
    pub(crate) fn local(cpu: Cpu, word_size: usize) -> Self {
        Self { cpu, word_size, big_endian: false, page_size: rustix::param::page_size() as u64 }
    }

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

/// What a general register is for. The first three are of a system call.
#[derive(Clone, Copy)]
pub(crate) enum Register {
    Number,
    Argument(usize),
    Returned,
    Sp,
    Pc,
}

impl Register {
    /// In an `NT_PRSTATUS` set. For an unknown processor it is beyond any.
    pub fn position(self, cpu: Cpu) -> usize {
        let [number, returned, sp, pc] = match cpu {
            Cpu::X86_64 => [15, 10, 19, 16],
            Cpu::X86 => [11, 6, 15, 12],
            Cpu::Aarch64 => [8, 0, 31, 32],
            Cpu::Arm => [7, 0, 13, 15],
            Cpu::Other => return usize::MAX,
        };
        match self {
            Self::Number => number,
            Self::Argument(index) if cpu == Cpu::X86_64 => [14, 13, 12, 7, 9, 8][index],
            Self::Argument(index) => index,
            Self::Returned => returned,
            Self::Sp => sp,
            Self::Pc => pc,
        }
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
    /// From an `NT_PRSTATUS` register set (`pr_reg`). Only x86_64 has its thread pointer there.
    pub(crate) fn from_registers(cpu: Cpu, tid: u32, registers: Vec<u64>) -> Self {
        let [stack_pointer, program_counter] =
            [Register::Sp, Register::Pc].map(|it| registers.get(it.position(cpu)).copied());
        let thread_pointer = registers.get(21).copied().filter(|_| cpu == Cpu::X86_64);
        Self { tid, registers, stack_pointer, program_counter, thread_pointer, robust_list: None }
    }
}
