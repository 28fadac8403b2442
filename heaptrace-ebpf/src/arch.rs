//! Positions in `struct pt_regs`, in words, and system call numbers.

cfg_select! {
    bpf_target_arch = "x86_64" => {
        pub const ARGUMENTS: [usize; 4] = [14, 13, 12, 11];
        pub const SYSCALL_ARGUMENTS: [usize; 5] = [14, 13, 12, 7, 9];
        pub const SYSCALL_NUMBER: usize = 15;
        /// The block and the note that a gate's marker gets.
        pub const MARKED: [usize; 2] = [6, 7];
        pub const RESULT: usize = 10;
        pub const FLAGS: usize = 18;
        pub const PC: usize = 16;
        pub const SP: usize = 19;
        pub const FP: usize = 4;
        pub const LR: Option<usize> = None;
        /// A register, a mask and the value that it has in 64-bit code.
        pub const NATIVE: (usize, u64, u64) = (17, 0xffff, 0x33);
        /// What a return takes off the stack.
        pub const RETURN_BYTES: u64 = 8;
        pub const SHORTEST_INSTRUCTION: u64 = 1;
        pub const BREAKPOINT: u8 = 0xcc;

        pub const MMAP: u32 = 9;
        pub const MPROTECT: u32 = 10;
        pub const MUNMAP: u32 = 11;
        pub const BRK: u32 = 12;
        pub const MREMAP: u32 = 25;
        pub const SHMAT: u32 = 30;
        pub const SHMDT: u32 = 67;
        pub const PKEY_MPROTECT: u32 = 329;
    }
    _ => {
        pub const ARGUMENTS: [usize; 4] = [0, 1, 2, 3];
        /// The result overwrites `x0`, so the first comes from `orig_x0`.
        pub const SYSCALL_ARGUMENTS: [usize; 5] = [34, 1, 2, 3, 4];
        pub const SYSCALL_NUMBER: usize = 35;
        pub const MARKED: [usize; 2] = [16, 17];
        pub const RESULT: usize = 0;
        pub const FLAGS: usize = 33;
        pub const PC: usize = 32;
        pub const SP: usize = 31;
        pub const FP: usize = 29;
        pub const LR: Option<usize> = Some(30);
        pub const NATIVE: (usize, u64, u64) = (33, 0x10, 0);
        pub const RETURN_BYTES: u64 = 0;
        pub const SHORTEST_INSTRUCTION: u64 = 4;
        pub const BREAKPOINT: u32 = 0xd420_00a0;

        pub const MMAP: u32 = 222;
        pub const MPROTECT: u32 = 226;
        pub const MUNMAP: u32 = 215;
        pub const BRK: u32 = 214;
        pub const MREMAP: u32 = 216;
        pub const SHMAT: u32 = 196;
        pub const SHMDT: u32 = 197;
        pub const PKEY_MPROTECT: u32 = 288;
    }
}
