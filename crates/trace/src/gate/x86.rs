//! The gate's code for x86_64.
//!
//! Until a function has returned, the gate changes only `r10`, `r11`, the flags and the stack below `rsp`.
//! It takes no lock, so a signal, a `fork` or a cancellation may come at any instruction.

// The assembler's macro converts every operand.
#![allow(clippy::useless_conversion)]

use anyhow::{Context, Result, bail};
use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynamicLabel, DynasmApi, DynasmLabelApi, VecAssembler};
use heaptrace_common::gate::{UNDER_WAY, state};
use heaptrace_common::probe::{Cookie, Role};

use super::data::{FILTER, GOLDEN, LEVELS, Level, MULTIPLIER, SETUP, SLOT_BITS, SLOTS, USED, at};
use super::image::{self, CODE, Generated, Site};
use crate::probe::patch::x86::{ARGUMENTS, Frame, Kind, Prologue, Source, Step};
use crate::probe::patch::{self, Patch};

macro_rules! asm {
    ($writer:expr; $($code:tt)*) => { dynasmrt::dynasm!($writer.code; .arch x64; $($code)*) };
}

const AT_ENTRY: [u8; 4] = [ARGUMENTS[0], ARGUMENTS[1], ARGUMENTS[2], ARGUMENTS[3]];
const ENTRY: Frame = Frame { depth: 0, saved_fp: None };
const IN_NOTE: Frame = Frame { depth: at::FP + 8, saved_fp: Some(8) };

struct Writer {
    code: VecAssembler<X64Relocation>,
    site: Site,
    out: Generated,
}

pub fn generate(patches: &[Patch], site: Site) -> Result<Generated> {
    let mut writer = Writer { code: VecAssembler::new(0), site, out: Generated::default() };
    writer.common();
    for patch in patches {
        let patch::Prologue::X86(prologue) = &patch.prologue else {
            bail!("a patch is for another processor")
        };
        writer.stub(patch, prologue)?;
    }
    Ok(Generated { code: writer.code.finalize()?, ..writer.out })
}

fn distance(from: u64, to: u64) -> Result<[u8; 4]> {
    i32::try_from(to.wrapping_sub(from) as i64)
        .map(i32::to_le_bytes)
        .context("the sampling code is too far from its allocator for a jump")
}

impl Writer {
    fn here(&self) -> u64 {
        self.site.gate + CODE + self.code.offset().0 as u64
    }

    fn frame(&mut self, Frame { depth, saved_fp }: Frame) {
        let frame =
            image::Frame { size: depth + 8, return_address: Some(8), fp: saved_fp.map(|depth| depth + 8) };
        self.out.frames.insert(self.here(), frame);
    }

    /// An instruction that ends in its distance to a place in the allocator's file.
    fn towards(&mut self, opcode: &[u8], target: u64) -> Result<()> {
        let distance = distance(self.here() + opcode.len() as u64 + 4, target.wrapping_add(self.site.shift))?;
        self.code.extend([opcode, &distance].concat());
        Ok(())
    }

    fn stub(&mut self, patch: &Patch, prologue: &Prologue) -> Result<()> {
        let (before, replaced) = prologue.steps.split_at(prologue.replaced);
        let [slow, from_start, from_jump] = [(); 3].map(|()| self.code.new_dynamic_label());
        let (cookie, shortcut) = (patch.cookie, prologue.shortcut.filter(|_| !patch.nests));
        let holders = shortcut.unwrap_or(AT_ENTRY);
        let block = holders[cookie.block().index().unwrap_or(0)];

        asm!(self; .align 64);
        let opcode: Vec<u8> = prologue.prefix.into_iter().chain([0xe9]).collect();
        let end = patch.address().wrapping_add(self.site.shift) + opcode.len() as u64 + 4;
        let jump = [&opcode[..], &distance(end, self.here())?].concat();
        self.out.jumps.push(if patch.pointed_to.is_some() { self.here().to_le_bytes().into() } else { jump });
        self.frame(replaced[0].frame);
        if shortcut.is_none() {
            self.undo(prologue);
        }
        if cookie.is(Role::Free) {
            self.test_filter(block);
            asm!(self; jne =>slow);
        } else if patch.nests {
            self.call(patch, from_start)?;
        } else if patch.largest.is_some() {
            asm!(self; mov r10, [->slots]; dec QWORD [r10 + at::SKIPS as i32]; js =>slow);
        } else {
            self.draw(|writer| writer.load_size(cookie, holders));
            asm!(self; jb =>slow);
        }
        if shortcut.is_none() {
            asm!(self; =>from_start);
            before.iter().try_for_each(|step| self.copy(step))?;
        }
        asm!(self; =>from_jump);
        for (index, step) in replaced.iter().enumerate() {
            self.out
                .covered
                .extend((index > 0).then_some((step.address.wrapping_add(self.site.shift), self.here())));
            self.copy(step)?;
        }
        self.frame(prologue.frame);
        self.towards(&[0xe9], patch.code.end)?;

        asm!(self; =>slow);
        self.frame(if shortcut.is_some() { replaced[0].frame } else { ENTRY });
        if cookie.is(Role::Free) {
            let resume = if shortcut.is_some() { from_jump } else { from_start };
            asm!(self; mov r11, Rq(block); call ->release; jmp =>resume);
        } else if !patch.nests {
            if shortcut.is_some() {
                self.undo(prologue);
            }
            if let Some(largest) = patch.largest {
                self.draw_after_skips(cookie, largest);
                asm!(self; jae =>from_start);
                self.load_size(cookie, AT_ENTRY);
                asm!(self; dec r11; cmp r11, largest as i32; jae =>from_start);
            }
            self.call(patch, from_start)?;
            if shortcut.is_some() {
                asm!(self; =>from_start);
                before.iter().try_for_each(|step| self.copy(step))?;
                self.frame(replaced[0].frame);
                asm!(self; jmp =>from_jump);
            }
        }
        Ok(())
    }

    fn copy(&mut self, step: &Step) -> Result<()> {
        self.frame(step.frame);
        let mut bytes = step.bytes.clone();
        match step.kind {
            Kind::Plain => {}
            Kind::Relative { at, target } => {
                let distance =
                    distance(self.here() + bytes.len() as u64, target.wrapping_add(self.site.shift))?;
                bytes[at..at + 4].copy_from_slice(&distance);
            }
            Kind::Branch { condition, target } => return self.towards(&[0x0f, 0x80 | condition], target),
            Kind::Jump(target) => return self.towards(&[0xe9], target),
            // It returns to the function, and not to the gate.
            Kind::Call(target) => {
                self.towards(&[0x4c, 0x8d, 0x1d], step.address + bytes.len() as u64)?; // lea r11
                asm!(self; push r11);
                self.frame(ENTRY);
                return self.towards(&[0xe9], target);
            }
        }
        self.code.extend(bytes);
        Ok(())
    }

    /// Goes back to the state at the function's entry.
    fn undo(&mut self, prologue: &Prologue) {
        for &(register, source) in &prologue.undo {
            match source {
                Source::Register(from) => asm!(self; mov Rq(register), Rq(from)),
                Source::Stack(offset) => asm!(self; mov Rq(register), [rsp + offset as i32]),
            }
        }
        if let depth @ 1.. = prologue.steps[prologue.replaced].frame.depth {
            asm!(self; add rsp, depth as i32);
        }
        self.frame(ENTRY);
    }

    /// Sets "not equal" if the block may be in the set.
    fn test_filter(&mut self, block: u8) {
        asm!(self; mov r11d, Rd(block); shr r11d, 4; movzx r10d, r11w; add r10, [->filter]; cmp BYTE [r10], 0);
    }

    /// Puts the size into `r11`.
    fn load_size(&mut self, cookie: Cookie, holders: [u8; 4]) {
        asm!(self; mov r11, Rq(holders[cookie.size().index().unwrap_or(0)]));
        if let Some(count) = cookie.count().index() {
            asm!(self; imul r11, Rq(holders[count]));
        } else if cookie.has(Cookie::WORDS) {
            asm!(self; shl r11, 3);
        }
    }

    /// Puts a draw into `r10`, and sets "below" if the call is chosen. `load_size` puts its size into `r11`.
    fn draw(&mut self, load_size: impl FnOnce(&mut Self)) {
        asm!(self
            ; mov r10, QWORD GOLDEN as i64
            ; fs imul r10, [0]
            ; shr r10, 64 - SLOT_BITS as i8
            ; shl r10d, 6
            ; add r10, [->slots]
            ; inc QWORD [r10 + at::CALLS as i32]
            ; mov r11, QWORD MULTIPLIER as i64
            ; imul r11, [r10 + at::RANDOM as i32]
            ; mov [r10 + at::RANDOM as i32], r11
        );
        load_size(self);
        asm!(self
            ; imul r11, [r10 + at::RATE as i32]
            ; add r11, [r10 + at::BASE as i32]
            ; mov r10d, [r10 + at::RANDOM as i32 + 4]
            ; cmp r10, r11
        );
    }

    /// Like [`Self::draw`], where no block has more than `largest` bytes and so few calls can be chosen. One call in
    /// `span` gets here, at random distances, and its chance is `span` times as high.
    fn draw_after_skips(&mut self, cookie: Cookie, largest: u32) {
        const LONGEST_SPAN: i32 = 1 << 16;
        asm!(self
            ; mov [rsp - 8], rax; mov [rsp - 16], rcx; mov [rsp - 24], rdx
            ; imul rcx, [r10 + at::RATE as i32], largest as i32; add rcx, [r10 + at::BASE as i32]
            ; xor eax, eax; test rcx, rcx; jz >spanned; mov eax, -1; xor edx, edx; div rcx
            ; spanned:; mov ecx, LONGEST_SPAN; cmp eax, ecx; cmovb ecx, eax; cmp ecx, 1; adc ecx, 0
            ; mov r11, QWORD MULTIPLIER as i64; mov rax, [r10 + at::RANDOM as i32]; imul rax, r11
            ; imul r11, rax; mov [r10 + at::RANDOM as i32], r11
            ; shr rax, 32; lea rdx, [rcx + rcx - 1]; imul rax, rdx; shr rax, 32
            ; mov [r10 + at::SKIPS as i32], rax; inc rax; add [r10 + at::CALLS as i32], rax
            ; mov rax, r11; shr rax, 32; xor edx, edx; div ecx; mov [rsp - 32], rax
            ; mov rax, [rsp - 8]; mov rcx, [rsp - 16]; mov rdx, [rsp - 24]
        );
        self.load_size(cookie, AT_ENTRY);
        asm!(self; imul r11, [r10 + at::RATE as i32]; add r11, [r10 + at::BASE as i32]; mov r10, [rsp - 32]; cmp r10, r11);
    }

    /// From the function's entry, calls it under a note, and returns to its caller. If it does not nest,
    /// it has been chosen by the draw in `r10`.
    fn call(&mut self, patch: &Patch, from_start: DynamicLabel) -> Result<()> {
        let (cookie, block) = (patch.cookie, patch.cookie.block().index().map(|index| AT_ENTRY[index]));
        let failed = self.code.new_dynamic_label();
        let kept = [at::BLOCK, at::OUT, at::ADDRESS].map(|offset| offset as i32).into_iter().zip(ARGUMENTS);
        if patch.twin.is_some() {
            self.load_size(cookie, AT_ENTRY);
            asm!(self; shr r11, super::HOPELESS_SIZE_BITS as i8; jnz =>from_start);
        }
        asm!(self; push rbp);
        self.frame(Frame { depth: 8, ..IN_NOTE });
        asm!(self; mov rbp, rsp; sub rsp, at::FP as i32);
        self.frame(IN_NOTE);
        if !patch.nests {
            asm!(self; mov [rsp + at::DRAW as i32], r10);
        }
        self.load_size(cookie, AT_ENTRY);
        asm!(self
            ; mov [rsp + at::SIZE as i32], r11
            ; mov QWORD [rsp + at::STATE as i32], 0
            ; mov r10, QWORD UNDER_WAY as i64
            ; xor r10, rsp
            ; mov [rsp + at::MARK as i32], r10
        );
        if let Some(out) = cookie.out().index() {
            asm!(self; mov [rsp + at::OUT as i32], Rq(AT_ENTRY[out]));
        }
        if let Some(block) = block {
            asm!(self; mov [rsp + at::BLOCK as i32], Rq(block));
            self.test_filter(block);
            asm!(self; je >unknown; call ->set_aside; unknown:);
        }
        match patch.twin {
            Some(twin) => {
                kept.clone().for_each(|(offset, register)| asm!(self; mov [rsp + offset], Rq(register)));
                self.towards(&[0xe8], twin)?;
            }
            None => asm!(self; call =>from_start),
        }
        asm!(self; mov QWORD [rsp + at::MARK as i32], 0);
        if patch.twin.is_some() {
            asm!(self; test rax, rax; jz =>failed);
        }
        if cookie.has(Cookie::STRING) {
            asm!(self
                ; xor r11d, r11d; test rax, rax; jz >measured
                ; next:; inc r11; cmp BYTE [rax + r11 - 1], 0; jne <next
                ; measured:; mov [rsp + at::SIZE as i32], r11
            );
        }
        if patch.nests {
            self.draw(|writer| asm!(writer; mov r11, [rsp + at::SIZE as i32]));
            asm!(self; jb >drawn; mov r10, -1; cmp QWORD [rsp + at::STATE as i32], 0; jne >drawn);
            self.leave();
            asm!(self; drawn:; mov [rsp + at::DRAW as i32], r10);
        }
        asm!(self; xor r11d, r11d);
        if cookie.has(Cookie::IN_PLACE) {
            asm!(self; cmp rax, [rsp + at::SIZE as i32]; cmovae r11, [rsp + at::BLOCK as i32]);
        } else if cookie.out().index().is_some() {
            asm!(self; test eax, eax; jnz >refused; mov r11, [rsp + at::OUT as i32]; mov r11, [r11]; refused:);
        } else {
            asm!(self; mov r11, rax);
        }
        asm!(self; mov r10, QWORD cookie.0 as i64; call ->finish);
        self.leave();
        asm!(self; =>failed);
        if patch.twin.is_some() {
            kept.for_each(|(offset, register)| asm!(self; mov Rq(register), [rsp + offset]));
            asm!(self; leave);
            self.frame(ENTRY);
            asm!(self; jmp =>from_start);
        }
        Ok(())
    }

    fn leave(&mut self) {
        asm!(self; leave);
        self.frame(ENTRY);
        asm!(self; ret);
        self.frame(IN_NOTE);
    }

    /// Gives `rsi` the start of the bucket of the block in `r11`, and `rcx` its end.
    fn bucket(&mut self, level: &Level) {
        asm!(self
            ; mov rsi, QWORD GOLDEN as i64
            ; imul rsi, r11
            ; shr rsi, 64 - level.bucket_bits as i8
            ; shl rsi, level.size_bits as i8
            ; add rsi, [->data]
            ; add rsi, level.offset as i32
            ; lea rcx, [rsi + (1 << level.size_bits)]
        );
    }

    /// Starts a routine on the block in `r11`, with the block's entry in `rdx`.
    fn begin_on_set(&mut self) {
        asm!(self
            ; mov [rsp - 8], rax; mov [rsp - 16], rcx; mov [rsp - 24], rdx; mov [rsp - 32], rsi
            ; mov rdx, r11; not rdx; xor r10d, r10d
        );
    }

    /// Gives `rsi` the address of the block's counter, and `al` its value.
    fn load_counter(&mut self) {
        asm!(self; mov esi, r11d; shr esi, 4; movzx esi, si; add rsi, [->filter]; mov al, [rsi]);
    }

    fn end_on_set(&mut self) {
        asm!(self
            ; mov rax, [rsp - 8]; mov rcx, [rsp - 16]; mov rdx, [rsp - 24]; mov rsi, [rsp - 32]
            ; test r10d, r10d; ret
        );
    }

    /// Where the set has every block, returns with "zero" only for a null one.
    fn unless_all_blocks(&mut self) {
        if self.site.is_recorded {
            asm!(self; mov r10, [->data]; cmp QWORD [r10 + at::HAS_ALL_BLOCKS as i32], 0; je >some; test r11, r11; ret; some:);
        }
    }

    /// A free comes here from the middle of a prologue, so every register is kept. The recorder uses no wider vectors.
    fn call_recorder(&mut self) {
        const CLOBBERED: [u8; 7] = [0, 1, 2, 6, 7, 8, 9];
        let saved = || CLOBBERED.into_iter().zip((256..).step_by(8));
        asm!(self; push rbp; mov rbp, rsp; sub rsp, 320; and rsp, -16);
        saved().for_each(|(register, offset)| asm!(self; mov [rsp + offset], Rq(register)));
        (0..16).for_each(|register| asm!(self; movaps [rsp + 16 * i32::from(register)], Rx(register)));
        asm!(self
            ; mov rdi, r11; mov rsi, r10; mov rdx, [->data]; add rdx, SETUP as i32
            ; mov rax, [rdx]; test rax, rax; jz >none; call rax; none:
        );
        (0..16).for_each(|register| asm!(self; movaps Rx(register), [rsp + 16 * i32::from(register)]));
        saved().for_each(|(register, offset)| asm!(self; mov Rq(register), [rsp + offset]));
        asm!(self; leave; ret);
    }

    fn common(&mut self) {
        let (data, note) = (self.site.data, |offset: u32| offset as i32 + 8);
        self.frame(ENTRY);
        asm!(self; ->data:; .u64 data; ->slots:; .u64 data + SLOTS; ->filter:; .u64 data + FILTER; .align 64);

        // `r11` is the block, `r10` the note.
        self.out.marker = self.here();
        asm!(self; ->marker:);
        if self.site.is_recorded {
            self.call_recorder();
        } else {
            // The kernel emulates this jump, which is far cheaper than a step.
            asm!(self; jmp BYTE >marked; marked:; ret);
        }

        // Takes every entry of the block in `r11` out of the set, and sets "zero" if there was none.
        asm!(self; ->remove:);
        self.unless_all_blocks();
        self.begin_on_set();
        for (index, level) in LEVELS.iter().enumerate() {
            asm!(self; mov rsi, [->data]; cmp BYTE [rsi + USED as i32 + index as i32], 0; je >searched);
            self.bucket(level);
            asm!(self
                ; next:; cmp [rsi], rdx; jne >other; mov QWORD [rsi], 0; inc r10d
                ; other:; add rsi, 8; cmp rsi, rcx; jb <next
            );
        }
        asm!(self; searched:; test r10d, r10d; jz >done);
        self.load_counter();
        asm!(self
            ; again:; cmp al, -1; je >done; mov cl, al; sub cl, r10b; jb >done; lock cmpxchg [rsi], cl; jne <again
            ; done:
        );
        self.end_on_set();

        // Adds the block in `r11`, and sets "zero" if there is no room.
        asm!(self; ->insert:);
        self.unless_all_blocks();
        self.begin_on_set();
        self.load_counter();
        asm!(self; again:; mov cl, al; inc cl; jz >counted; lock cmpxchg [rsi], cl; jne <again; counted:);
        for (index, level) in LEVELS.iter().enumerate() {
            asm!(self; mov rsi, [->data]; mov BYTE [rsi + USED as i32 + index as i32], 1);
            self.bucket(level);
            asm!(self
                ; next:; mov rax, [rsi]; test rax, rax; jnz >taken; lock cmpxchg [rsi], rdx; sete r10b; je >done
                ; taken:; add rsi, 8; cmp rsi, rcx; jb <next
            );
        }
        asm!(self; done:);
        self.end_on_set();

        // The block in `r11` is about to be freed.
        asm!(self; ->release:; call ->remove; mov r10d, 0; jnz ->marker; ret);

        // The block of the caller's note is about to be resized.
        asm!(self
            ; ->set_aside:
            ; mov r11, [rsp + note(at::BLOCK)]; call ->remove; jz >done
            ; mov QWORD [rsp + note(at::STATE)], state::SET_ASIDE as i32
            ; lea r10, [rsp + note(0)]; jmp ->marker
            ; done:; ret
        );

        // The call of the caller's note has given the block in `r11`. `r10` is its cookie.
        asm!(self
            ; ->finish:
            ; mov [rsp + note(at::COOKIE)], r10; mov [rsp + note(at::ADDRESS)], r11
            ; test r11, r11; jnz >succeeded
            ; cmp QWORD [rsp + note(at::STATE)], 0; je >done
            ; mov r11, [rsp + note(at::BLOCK)]; jmp >keep
            ; succeeded:
            ; cmp QWORD [rsp + note(at::DRAW)], -1; je >unwanted
            ; mov r10, [->data]; mov rcx, [rsp + note(at::SIZE)]
            ; cmp rcx, [r10 + at::MIN_SIZE as i32]; jb >unwanted
            ; cmp rcx, [r10 + at::MAX_SIZE as i32]; ja >unwanted
            ; cmp QWORD [r10 + at::KEEPS_BLOCKS as i32], 0; je >tell
            ; keep:; call ->insert; jnz >tell
            ; or QWORD [rsp + note(at::STATE)], state::NO_ROOM as i32; jmp >tell
            ; unwanted:
            ; mov QWORD [rsp + note(at::DRAW)], -1
            ; cmp QWORD [rsp + note(at::STATE)], 0; je >done
            ; tell:; xor r11d, r11d; lea r10, [rsp + note(0)]; jmp ->marker
            ; done:; ret
        );
    }
}
