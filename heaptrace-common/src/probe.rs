//! What one probe is to do. It travels as the probe's cookie, so one program serves them all.

/// The call that an event stands for. Other allocators' functions take the nearest name.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    PosixMemalign,
    Valloc,
    Free,
}

impl Function {
    /// As a log has them, by number.
    pub const NAMES: [&str; 7] =
        ["malloc", "calloc", "realloc", "memalign", "posix_memalign", "valloc", "free"];

    pub fn from_byte(byte: u8) -> Option<Self> {
        use Function::*;
        [Malloc, Calloc, Realloc, Memalign, PosixMemalign, Valloc, Free].get(usize::from(byte)).copied()
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Does nothing, and is not counted.
    Idle,
    /// The start of a function. The calls that it makes itself are not counted. A return probe reads
    /// its result, or else [`Role::Exit`] does.
    Alloc,
    /// The start of a function that may throw, or get its block from another that is counted in its
    /// place. [`Role::Exit`] reads its result.
    AllocUntilExit,
    Free,
    /// A return probe. It is attached apart from its entry.
    Return,
    /// A place from which a function can only return; see [`Exit`](crate::exit::Exit).
    Exit,
}

/// The position of an argument: one of the first four, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Argument(u8);

impl Argument {
    pub const NONE: Self = Self(4);

    /// Counts from zero.
    pub const fn at(index: u8) -> Self {
        assert!(index < 4);
        Self(index)
    }

    #[inline(always)]
    pub const fn index(self) -> Option<usize> {
        if self.0 < 4 { Some(self.0 as usize) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Cookie(pub u64);

impl Cookie {
    /// The kernel single-steps the probed instruction, which costs far more than emulating it.
    pub const STEPPED: u64 = 1 << 48;
    /// The function calls no other probed one, so an unwanted call need not be kept pending.
    pub const LEAF: u64 = 1 << 49;
    /// The function resizes in place and returns the size that it reached.
    pub const IN_PLACE: u64 = 1 << 50;
    /// The function frees its block even when it fails.
    pub const ALWAYS_FREES: u64 = 1 << 51;
    /// Blocks have glibc's header, which gives their usable size.
    pub const GLIBC: u64 = 1 << 52;
    /// It has a return probe whatever its role.
    pub const RETURNS: u64 = 1 << 53;
    /// The function returns a new string, whose length gives the block's size.
    pub const STRING: u64 = 1 << 54;
    /// The size is in words of eight bytes.
    pub const WORDS: u64 = 1 << 55;
    /// The first argument is a heap, which gives the block or, for [`Role::Free`], ends. With [`Self::ALWAYS_FREES`] its
    /// blocks end with it.
    pub const ON_HEAP: u64 = 1 << 56;
    /// The probe sits after the function has pushed one register.
    pub const AFTER_PUSH: u64 = 1 << 59;
    /// That register was the frame pointer, which may have changed since.
    pub const PUSHED_FP: u64 = 1 << 60;
    /// The function's exits are probed, and it gets no return probe.
    pub const BY_EXITS: u64 = 1 << 61;
    /// The probe on a free sits after the function has begun its frame.
    pub const IN_FRAME: u64 = 1 << 62;
    /// The exit is a jump to the function's own start, which is not a second call.
    pub const RESTARTS: u64 = 1 << 63;

    pub const fn new(role: Role, function: Function) -> Self {
        Self(role as u64 | (function as u64) << 8 | 0x0404_0404 << 16)
    }

    pub const fn with(self, flag: u64) -> Self {
        Self(self.0 | flag)
    }

    pub const fn with_role(self, role: Role) -> Self {
        self.with_byte(0, role as u8)
    }

    pub const fn with_size(self, index: u8) -> Self {
        self.with_byte(2, Argument::at(index).0)
    }

    pub const fn with_count(self, index: u8) -> Self {
        self.with_byte(3, Argument::at(index).0)
    }

    pub const fn with_block(self, index: u8) -> Self {
        self.with_byte(4, Argument::at(index).0)
    }

    pub const fn with_out(self, index: u8) -> Self {
        self.with_byte(5, Argument::at(index).0)
    }

    const fn with_byte(self, index: u32, byte: u8) -> Self {
        Self(self.0 & !(0xff << (8 * index)) | (byte as u64) << (8 * index))
    }

    #[inline(always)]
    const fn byte(self, index: u32) -> u8 {
        (self.0 >> (8 * index)) as u8
    }

    #[inline(always)]
    pub const fn is(self, role: Role) -> bool {
        self.byte(0) == role as u8
    }

    #[inline(always)]
    pub const fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub const fn has_return_probe(self) -> bool {
        (self.is(Role::Alloc) && !self.has(Self::BY_EXITS)) || self.has(Self::RETURNS)
    }

    /// The kind of its record, for a function that ends a heap.
    #[inline(always)]
    pub const fn heap_ending(self) -> Option<u8> {
        match self.is(Role::Free) && self.has(Self::ON_HEAP) {
            true if self.has(Self::ALWAYS_FREES) => Some(crate::event::kind::HEAP_DESTROYED),
            true => Some(crate::event::kind::HEAP_DELETED),
            false => None,
        }
    }

    #[inline(always)]
    pub const fn function(self) -> u8 {
        self.byte(1)
    }

    /// The size of the request, or of each element.
    #[inline(always)]
    pub const fn size(self) -> Argument {
        Argument(self.byte(2))
    }

    /// The number of elements.
    #[inline(always)]
    pub const fn count(self) -> Argument {
        Argument(self.byte(3))
    }

    /// The block to free or resize.
    #[inline(always)]
    pub const fn block(self) -> Argument {
        Argument(self.byte(4))
    }

    /// Where the new block is stored, for a function that returns an error code.
    #[inline(always)]
    pub const fn out(self) -> Argument {
        Argument(self.byte(5))
    }
}
