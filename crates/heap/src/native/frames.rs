//! Unwinds a thread's stack, for the variables of its functions.
//!
//! A thread that runs shows no registers, and one that waits shows only two. But its outer frames stand still, and those
//! have the variables that last. So the walk may start at any return address from which it reaches the first frame.

use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use heaptrace_binary::types::Frame;
use heaptrace_binary::unwind::Table;
use heaptrace_common::rule::{Base, Registers, Step};
use heaptrace_os::elf::NATIVE;
use heaptrace_os::memory::{Cpu, Thread};

use super::files::Files;
use crate::Names;
use crate::reader::Reader;

const MOST_FRAMES: usize = 256;
/// How much of a stack is searched for a return address, from its top, and of a frame for its frame pointer.
const SEARCHED: u64 = 1 << 20;
/// Of all the steps that are tried for one thread.
const MOST_STEPS: usize = 20_000;

type Known = [Option<u64>; 32];

pub(super) struct Unwinder<'a, 'b> {
    names: &'a Names<'b>,
    files: &'a mut Files,
    /// By the start of their modules.
    tables: HashMap<u64, Option<Rc<Table>>>,
    /// The numbers of the stack pointer and the frame pointer.
    numbers: (usize, usize),
    stack: Range<u64>,
    /// The stack pointers from which no walk reaches the first frame.
    dead_ends: HashSet<u64>,
    steps: usize,
}

impl<'a, 'b> Unwinder<'a, 'b> {
    pub fn new(names: &'a Names<'b>, files: &'a mut Files, cpu: Cpu) -> Option<Self> {
        let numbers = match cpu {
            Cpu::X86_64 => (7, 6),
            Cpu::Aarch64 => (31, 29),
            _ => return None,
        };
        let (tables, dead_ends) = Default::default();
        Some(Self { names, files, tables, numbers, stack: 0..0, dead_ends, steps: 0 })
    }

    /// The outermost comes first. Their addresses are the process's. `thread` is the stack's, if that is known.
    pub fn frames(&mut self, reader: &mut Reader, stack: Range<u64>, thread: Option<&Thread>) -> Vec<Frame> {
        (self.stack, self.steps) = (stack.clone(), 0);
        self.dead_ends.clear();
        let from_thread = thread.and_then(|thread| {
            let known = registers(thread, reader.machine.cpu);
            self.walk(
                reader,
                thread.program_counter?.checked_add(1)?,
                thread.stack_pointer?,
                known,
                MOST_FRAMES,
            )
        });
        let from_anywhere = || {
            let touched =
                reader.memory.touched(stack.start.max(stack.end.saturating_sub(SEARCHED))..stack.end);
            let slots = (touched.first()?.start.next_multiple_of(8)..stack.end).step_by(8);
            slots.filter(|_| self.numbers.0 == 7).collect::<Vec<_>>().into_iter().find_map(|slot| {
                let pc = reader.word(slot)?;
                self.walk(reader, pc, slot + 8, Known::default(), MOST_FRAMES)
                    .filter(|frames| frames.len() > 1)
            })
        };
        from_thread.or_else(from_anywhere).unwrap_or_default()
    }

    /// With the distance from the file's addresses to the process's.
    fn table(&mut self, pc: u64) -> Option<(Rc<Table>, u64)> {
        let loaded = self.names.module_at(pc).filter(|it| it.is_code(pc))?;
        let read =
            || self.names.open(loaded).filter(|it| it.architecture == NATIVE).map(|it| self.files.table(&it));
        Some((self.tables.entry(loaded.range.start).or_insert_with(read).clone()?, loaded.bias))
    }

    fn walk(
        &mut self,
        reader: &mut Reader,
        pc: u64,
        sp: u64,
        mut known: Known,
        left: usize,
    ) -> Option<Vec<Frame>> {
        let (table, bias) = self.table(pc)?;
        self.steps += 1;
        if left == 0 || self.steps > MOST_STEPS || !self.stack.contains(&sp) || self.dead_ends.contains(&sp) {
            return None;
        }
        let (address, (sp_number, fp_number)) = (pc.wrapping_sub(bias), self.numbers);
        let rule = table.rule(address)?;
        if rule.is(Base::Root) {
            return Some(Vec::new());
        }
        let (saved, needs_fp) = (
            table.saved_registers(address).unwrap_or_default(),
            !rule.is(Base::Sp) && !rule.is(Base::Signal),
        );
        known[sp_number] = Some(sp);
        let guesses = match known[fp_number] {
            None if needs_fp => {
                let start = table.function_at(address.wrapping_sub(1))?.start.wrapping_add(bias);
                let lowest = sp + least_frame_size(&reader.bytes(start, 48));
                lowest..lowest.saturating_add(SEARCHED).min(self.stack.end)
            }
            fp => fp.unwrap_or(0)..fp.unwrap_or(0).saturating_add(1),
        };
        let frames = guesses.step_by(8).find_map(|fp| {
            let mut at = Registers { pc, sp, fp, lr: known[30].unwrap_or(0) };
            (rule.step(&mut at, |slot| reader.word(slot)) == Step::Caller && at.sp >= sp).then_some(())?;
            self.names.module_at(at.pc)?;
            let (mut own, mut callers) = (known, known);
            own[fp_number] = own[fp_number].or(needs_fp.then_some(fp));
            // A call may have changed the others.
            (0..callers.len()).filter(|it| !is_preserved(*it, sp_number)).for_each(|it| callers[it] = None);
            for &(number, offset) in
                saved.iter().filter(|(number, _)| is_preserved((*number).into(), sp_number))
            {
                callers[usize::from(number)] = reader.word(at.sp.wrapping_add_signed(offset));
            }
            if rule.is(Base::Signal) || rule.is(Base::Realigned) {
                callers[fp_number] = Some(at.fp);
            }
            let mut frames = self.walk(reader, at.pc, at.sp, callers, left - 1)?;
            frames.push(Frame { address: pc - 1, cfa: at.sp, registers: own });
            Some(frames)
        });
        if frames.is_none() {
            self.dead_ends.insert(sp);
        }
        frames
    }
}

/// `sp_number` tells the processor.
fn is_preserved(number: usize, sp_number: usize) -> bool {
    if sp_number == 7 { matches!(number, 3 | 6 | 12..=15) } else { (19..=29).contains(&number) }
}

fn registers(thread: &Thread, cpu: Cpu) -> Known {
    /// The place among a thread's registers of each number in DWARF.
    const X86_64: [usize; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];
    let place = |number: usize| if cpu == Cpu::X86_64 { X86_64.get(number).copied() } else { Some(number) };
    std::array::from_fn(|number| thread.registers.get(place(number)?).copied())
}

/// What the start of a function of x86_64 takes from the stack after it has set its frame pointer.
fn least_frame_size(code: &[u8]) -> u64 {
    const SET_FRAME_POINTER: &[u8] = &[0x48, 0x89, 0xe5];
    let Some(at) = memchr::memmem::find(code, SET_FRAME_POINTER) else { return 0 };
    let (mut code, mut size) = (&code[at + SET_FRAME_POINTER.len()..], 0);
    loop {
        (code, size) = match code {
            // push
            [0x50..=0x57, rest @ ..] | [0x41, 0x50..=0x57, rest @ ..] => (rest, size + 8),
            // sub from rsp
            [0x48, 0x83, 0xec, bytes, ..] => return size + u64::from(*bytes & 0x78),
            [0x48, 0x81, 0xec, a, b, c, d, ..] => {
                return size + u64::from(u32::from_le_bytes([*a, *b, *c, *d]) & !7);
            }
            _ => return size,
        };
    }
}
