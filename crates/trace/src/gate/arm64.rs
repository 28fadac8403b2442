//! The gate's code for aarch64. It follows that for x86_64, routine by routine.
//!
//! Until a function has returned, the gate changes only `x9` to `x17`, the flags and the stack below `sp`.

// The assembler's macro converts every operand.
#![allow(clippy::useless_conversion)]

use anyhow::{Result, bail, ensure};
use dynasmrt::aarch64::Aarch64Relocation;
use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, VecAssembler};
use heaptrace_common::gate::{Note, UNDER_WAY, state};
use heaptrace_common::probe::{Cookie, Role};

use super::data::{FILTER, GOLDEN, LEVELS, Level, MULTIPLIER, SETUP, SLOT_BITS, SLOTS, USED, at};
use super::image::{CODE, Frame, Generated, Site};
use crate::probe::patch::arm64::{Prologue, Replaced};
use crate::probe::patch::{self, Patch};

macro_rules! asm {
    ($writer:expr; $($code:tt)*) => { dynasmrt::dynasm!($writer.code; .arch aarch64; $($code)*) };
}

const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
const READ_THREAD_POINTER_TO_X11: u32 = 0xd53b_d04b;
const NOTE_BYTES: u32 = size_of::<Note>() as u32;
const ENTRY: Frame = Frame { size: 0, return_address: None, fp: None };
const IN_NOTE: Frame = Frame { size: NOTE_BYTES, return_address: Some(8), fp: Some(16) };

struct Writer {
    code: VecAssembler<Aarch64Relocation>,
    site: Site,
    out: Generated,
}

pub fn generate(patches: &[Patch], site: Site) -> Result<Generated> {
    let mut writer = Writer { code: VecAssembler::new(0), site, out: Generated::default() };
    writer.common();
    for patch in patches {
        let patch::Prologue::Arm64(prologue) = &patch.prologue else {
            bail!("a patch is for another processor")
        };
        writer.stub(patch, prologue)?;
    }
    Ok(Generated { code: writer.code.finalize()?, ..writer.out })
}

fn branch(opcode: u32, from: u64, to: u64) -> Result<u32> {
    let words = to.wrapping_sub(from) as i64 / 4;
    ensure!(
        (-1 << 25..1 << 25).contains(&words),
        "the sampling code is too far from its allocator for a jump"
    );
    Ok(opcode | words as u32 & 0x03ff_ffff)
}

impl Writer {
    fn here(&self) -> u64 {
        self.site.gate + CODE + self.code.offset().0 as u64
    }

    fn frame(&mut self, frame: Frame) {
        self.out.frames.insert(self.here(), frame);
    }

    /// A branch to a place in the allocator's file.
    fn towards(&mut self, opcode: u32, target: u64) -> Result<()> {
        branch(opcode, self.here(), target.wrapping_add(self.site.shift)).map(|word| self.code.push_u32(word))
    }

    fn load_constant(&mut self, register: u8, value: u64) {
        let [a, b, c, d] = [0, 16, 32, 48].map(|shift| (value >> shift) as u32 & 0xffff);
        asm!(self; movz X(register), a; movk X(register), b, lsl 16; movk X(register), c, lsl 32; movk X(register), d, lsl 48);
    }

    fn stub(&mut self, patch: &Patch, prologue: &Prologue) -> Result<()> {
        let [slow, from_start] = [(); 2].map(|()| self.code.new_dynamic_label());
        let (cookie, block) = (patch.cookie, patch.cookie.block().index().unwrap_or(0) as u8);
        let jump = branch(B, patch.address().wrapping_add(self.site.shift), self.here())?;
        self.out.jumps.push(if patch.pointed_to.is_some() {
            self.here().to_le_bytes().into()
        } else {
            jump.to_le_bytes().into()
        });
        self.frame(ENTRY);
        prologue.signing.into_iter().for_each(|(_, undo)| self.code.push_u32(undo));
        if cookie.is(Role::Free) {
            self.load_counter(block);
            asm!(self; cbnz w10, =>slow);
        } else if patch.nests {
            self.call(patch, from_start)?;
        } else {
            self.load_size(cookie);
            self.draw();
            asm!(self; b.lo =>slow);
        }

        asm!(self; =>from_start);
        self.frame(ENTRY);
        prologue.signing.into_iter().for_each(|(sign, _)| self.code.push_u32(sign));
        match prologue.replaced {
            Replaced::Plain { word, pushes } => {
                self.code.push_u32(word);
                self.frame(Frame { size: pushes, ..ENTRY });
            }
            Replaced::Address { register, address } => {
                self.load_constant(register, address.wrapping_add(self.site.shift))
            }
            Replaced::Branch { word, target } => {
                // With its condition turned round, it skips the branch that follows.
                word.into_iter().for_each(|word| self.code.push_u32(word ^ 1 << 24 | 2 << 5));
                self.towards(B, target)?;
            }
        }
        self.towards(B, patch.code.end)?;

        asm!(self; =>slow);
        self.frame(ENTRY);
        if cookie.is(Role::Free) {
            self.enter();
            asm!(self; mov x16, X(block); bl ->remove; cbz x17, >unknown; mov x17, xzr; bl ->marker; unknown:);
            self.leave();
            asm!(self; b =>from_start);
        } else if !patch.nests {
            if let Some(largest) = patch.largest {
                asm!(self; sub x9, x9, 1; cmp x9, largest; b.hs =>from_start);
            }
            self.call(patch, from_start)?;
        }
        Ok(())
    }

    fn enter(&mut self) {
        asm!(self; sub sp, sp, NOTE_BYTES);
        self.frame(Frame { size: NOTE_BYTES, ..ENTRY });
        asm!(self; stp x29, x30, [sp, at::FP as i32]);
        self.frame(IN_NOTE);
        asm!(self; add x29, sp, at::FP);
    }

    fn leave(&mut self) {
        asm!(self; ldp x29, x30, [sp, at::FP as i32]; add sp, sp, NOTE_BYTES);
        self.frame(ENTRY);
    }

    /// Gives `x11` the address of the block's counter, and `w10` its value.
    fn load_counter(&mut self, block: u8) {
        asm!(self; ubfx x10, X(block), 4, 16; ldr x11, ->filter; add x11, x11, x10; ldrb w10, [x11]);
    }

    /// Puts the size into `x9`.
    fn load_size(&mut self, cookie: Cookie) {
        let size = cookie.size().index().unwrap_or(0) as u8;
        match cookie.count().index() {
            Some(count) => asm!(self; mul x9, X(size), X(count as u8)),
            None if cookie.has(Cookie::WORDS) => asm!(self; lsl x9, X(size), 3),
            None => asm!(self; mov x9, X(size)),
        }
    }

    /// For the size in `x9`, puts a draw into `x10`, and sets "lower" if the call is chosen.
    fn draw(&mut self) {
        const { assert!(at::CALLS == at::RANDOM + 8 && at::BASE == at::RATE + 8) };
        self.code.push_u32(READ_THREAD_POINTER_TO_X11);
        asm!(self
            ; ldr x12, ->golden; mul x11, x11, x12; lsr x11, x11, 64 - SLOT_BITS
            ; ldr x12, ->slots; add x11, x12, x11, lsl 6
            ; ldp x10, x12, [x11, at::RANDOM as i32]
            ; ldr x13, ->multiplier; mul x10, x10, x13; add x12, x12, 1
            ; stp x10, x12, [x11, at::RANDOM as i32]
            ; ldp x12, x13, [x11, at::RATE as i32]; madd x12, x9, x12, x13
            ; lsr x10, x10, 32; cmp x10, x12
        );
    }

    /// From the function's entry, calls it under a note, and returns to its caller. If it does not nest,
    /// it has been chosen by the draw in `x10`.
    fn call(&mut self, patch: &Patch, from_start: DynamicLabel) -> Result<()> {
        let (cookie, kept) = (patch.cookie, [at::BLOCK, at::OUT, at::ADDRESS].into_iter().zip(0u8..));
        let [done, failed] = [(); 2].map(|()| self.code.new_dynamic_label());
        self.load_size(cookie);
        if patch.twin.is_some() {
            asm!(self; lsr x11, x9, super::HOPELESS_SIZE_BITS; cbnz x11, =>from_start);
        }
        self.enter();
        asm!(self
            ; str x9, [sp, at::SIZE]; str x10, [sp, at::DRAW]; str xzr, [sp, at::STATE]
            ; ldr x10, ->under_way; mov x11, sp; eor x10, x10, x11; str x10, [sp, at::MARK]
        );
        if let Some(out) = cookie.out().index() {
            asm!(self; str X(out as u8), [sp, at::OUT]);
        }
        if let Some(block) = cookie.block().index().map(|index| index as u8) {
            asm!(self; str X(block), [sp, at::BLOCK]);
            self.load_counter(block);
            asm!(self
                ; cbz w10, >unknown; mov x16, X(block); bl ->remove; cbz x17, >unknown
                ; movz x17, state::SET_ASIDE as u32; str x17, [sp, at::STATE]; mov x17, sp; bl ->marker
                ; unknown:
            );
        }
        match patch.twin {
            Some(twin) => {
                kept.clone().for_each(|(offset, register)| asm!(self; str X(register), [sp, offset]));
                self.towards(BL, twin)?;
            }
            None => asm!(self; bl =>from_start),
        }
        asm!(self; str xzr, [sp, at::MARK]);
        if patch.twin.is_some() {
            asm!(self; cbz x0, =>failed);
        }
        if cookie.has(Cookie::STRING) {
            asm!(self
                ; mov x9, xzr; cbz x0, >measured
                ; next:; ldrb w10, [x0, x9]; add x9, x9, 1; cbnz w10, <next
                ; measured:; str x9, [sp, at::SIZE]
            );
        }
        if patch.nests {
            asm!(self; ldr x9, [sp, at::SIZE]);
            self.draw();
            asm!(self; b.lo >drawn; ldr x10, [sp, at::STATE]; cbz x10, =>done; movn x10, 0; drawn:; str x10, [sp, at::DRAW]);
        }
        if cookie.has(Cookie::IN_PLACE) {
            asm!(self; ldr x9, [sp, at::SIZE]; ldr x16, [sp, at::BLOCK]; cmp x0, x9; csel x16, x16, xzr, hs);
        } else if cookie.out().index().is_some() {
            asm!(self; mov x16, xzr; cbnz w0, >refused; ldr x16, [sp, at::OUT]; ldr x16, [x16]; refused:);
        } else {
            asm!(self; mov x16, x0);
        }
        self.load_constant(17, cookie.0);
        asm!(self; bl ->finish; =>done);
        self.leave();
        asm!(self; ret; =>failed);
        if patch.twin.is_some() {
            self.frame(IN_NOTE);
            kept.for_each(|(offset, register)| asm!(self; ldr X(register), [sp, offset]));
            self.leave();
            asm!(self; b =>from_start);
        }
        Ok(())
    }

    /// Gives `x11` the start of the bucket of the block in `x16`, and `x12` its end. `x14` is the data.
    fn bucket(&mut self, level: &Level) {
        asm!(self
            ; ldr x11, ->golden; mul x11, x11, x16; lsr x11, x11, 64 - level.bucket_bits
            ; add x11, x14, x11, lsl level.size_bits
            ; add x11, x11, (level.offset >> 12) as u32, lsl 12
            ; add x12, x11, 1 << level.size_bits
        );
    }

    /// It keeps the registers that have arguments or results. None of an allocator's is a vector.
    fn call_recorder(&mut self) {
        let saved = || [(0u8, 1u8), (2, 3), (4, 5), (6, 7), (8, 18)].into_iter().zip((16..).step_by(16));
        asm!(self; stp x29, x30, [sp, -96]!; mov x29, sp);
        saved().for_each(|((a, b), offset)| asm!(self; stp X(a), X(b), [sp, offset]));
        asm!(self
            ; mov x0, x16; mov x1, x17; ldr x2, ->data; add x2, x2, SETUP as u32
            ; ldr x9, [x2]; cbz x9, >none; blr x9; none:
        );
        saved().for_each(|((a, b), offset)| asm!(self; ldp X(a), X(b), [sp, offset]));
        asm!(self; ldp x29, x30, [sp], 96);
    }

    fn common(&mut self) {
        let data = self.site.data;
        self.frame(ENTRY);
        asm!(self
            ; ->data:; .u64 data; ->slots:; .u64 data + SLOTS; ->filter:; .u64 data + FILTER
            ; ->golden:; .u64 GOLDEN; ->multiplier:; .u64 MULTIPLIER; ->under_way:; .u64 UNDER_WAY
        );

        // `x16` is the block, `x17` the note.
        self.out.marker = self.here();
        asm!(self; ->marker:);
        if self.site.is_recorded {
            self.call_recorder();
        }
        asm!(self; ret);

        // Takes every entry of the block in `x16` out of the set, and counts them in `x17`.
        asm!(self; ->remove:; ldr x14, ->data);
        if self.site.is_recorded {
            asm!(self; ldr x10, [x14, at::HAS_ALL_BLOCKS]; cbz x10, >some; mov x17, x16; ret; some:);
        }
        asm!(self; mvn x13, x16; mov x17, xzr);
        for (index, level) in LEVELS.iter().enumerate() {
            asm!(self; ldrb w10, [x14, USED as u32 + index as u32]; cbz w10, >searched);
            self.bucket(level);
            asm!(self
                ; next:; ldr x10, [x11]; cmp x10, x13; b.ne >other; str xzr, [x11]; add x17, x17, 1
                ; other:; add x11, x11, 8; cmp x11, x12; b.lo <next
            );
        }
        asm!(self; searched:; cbz x17, >done);
        self.load_counter(16);
        asm!(self
            ; again:; ldxrb w10, [x11]; cmp w10, 255; b.eq >done; subs w10, w10, w17; b.lo >done
            ; stxrb w12, w10, [x11]; cbnz w12, <again
            ; done:; ret
        );

        // The call of the note at `sp` has given the block in `x16`. `x17` is its cookie.
        asm!(self
            ; ->finish:
            ; str x17, [sp, at::COOKIE]; str x16, [sp, at::ADDRESS]; ldr x15, [sp, at::STATE]; ldr x14, ->data
            ; cbnz x16, >succeeded
            ; cbz x15, >done; ldr x16, [sp, at::BLOCK]; b >keep
            ; succeeded:
            ; ldr x10, [sp, at::DRAW]; tbnz x10, 63, >unwanted
            ; ldr x9, [sp, at::SIZE]
            ; ldr x10, [x14, at::MIN_SIZE]; cmp x9, x10; b.lo >unwanted
            ; ldr x10, [x14, at::MAX_SIZE]; cmp x9, x10; b.hi >unwanted
            ; ldr x10, [x14, at::KEEPS_BLOCKS]; cbz x10, >tell
            ; keep:; mvn x13, x16
        );
        if self.site.is_recorded {
            asm!(self; ldr x10, [x14, at::HAS_ALL_BLOCKS]; cbnz x10, >tell);
        }
        self.load_counter(16);
        asm!(self
            ; again:; ldxrb w10, [x11]; cmp w10, 255; b.eq >counted; add w10, w10, 1
            ; stxrb w12, w10, [x11]; cbnz w12, <again
            ; counted:
        );
        for (index, level) in LEVELS.iter().enumerate() {
            asm!(self; movz w10, 1; strb w10, [x14, USED as u32 + index as u32]);
            self.bucket(level);
            asm!(self
                ; next:; ldxr x10, [x11]; cbnz x10, >taken; stxr w10, x13, [x11]; cbnz w10, <next; b >tell
                ; taken:; add x11, x11, 8; cmp x11, x12; b.lo <next
            );
        }
        asm!(self
            ; add x15, x15, state::NO_ROOM as u32; str x15, [sp, at::STATE]; b >tell
            ; unwanted:; movn x10, 0; str x10, [sp, at::DRAW]; cbz x15, >done
            ; tell:; mov x16, xzr; mov x17, sp; b ->marker
            ; done:; ret
        );
    }
}
