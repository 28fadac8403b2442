//! Unwinds the stacks of goroutines, by Go's own tables, while the process runs.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_binary::runtime::go::{Author, StackFrame};

use super::process::{Image, Process};
use super::word;
use crate::reader::{PAGE, Reader};

const MOST_FRAMES: usize = 1 << 18;
const MOST_ADDRESSES: usize = 1 << 16;
/// A goroutine's first frame lies this near to the end of its stack.
const TOP: u64 = 128;
/// So much of a running goroutine's stack is searched for its frames.
const SEARCHED: u64 = 256 << 10;
const TRIES: usize = 3;

/// The values of `runtime.g.atomicstatus`, less the bit that the collector sets.
pub(super) mod status {
    pub const RUNNABLE: u8 = 1;
    pub const RUNNING: u8 = 2;
    pub const SYSTEM_CALL: u8 = 3;
    pub const WAITING: u8 = 4;
    pub const UNUSED: [u8; 3] = [0, 6, 11];
}

/// What is known of an address at which a function goes on.
pub(super) struct Code {
    pub address: u64,
    pub frame: StackFrame,
    pub author: Author,
    /// It is the first of its goroutine.
    is_first: bool,
    /// The runtime has put it on the stack of a function that made no call.
    is_injected: bool,
}

#[derive(Clone)]
pub(super) struct Frame {
    pub code: Rc<Code>,
    pub sp: u64,
    /// It was interrupted, so no table tells its pointers.
    pub is_interrupted: bool,
}

/// A goroutine at one moment.
#[derive(Default)]
pub(super) struct Goroutine {
    pub stack: Range<u64>,
    pub status: u8,
    pub wait_reason: u8,
    /// The `go` statement, and the function that it started.
    pub started_at: u64,
    pub function: u64,
    /// The closure that it has yet to enter.
    pub closure: u64,
    /// From the innermost on. Of one that runs, the first few may have returned.
    pub frames: Vec<Frame>,
    /// The part of its stack that is in use, or may be, and has no frames.
    pub rest: Range<u64>,
}

/// The offsets in a `runtime.g`. That starts with the bounds of its stack.
#[derive(Default)]
struct Fields {
    status: u64,
    wait_reason: u64,
    started_at: u64,
    function: u64,
    /// The stack pointer and the program counter that it has parked with, and has entered a system call with.
    parked: [u64; 2],
    in_call: [u64; 2],
    link_register: u64,
    closure: u64,
}

pub(super) struct Unwinder {
    image: Image,
    fields: Fields,
    known: HashMap<u64, Option<Rc<Code>>>,
}

impl Unwinder {
    pub fn new(process: &mut Process, reader: &mut Reader) -> Option<Self> {
        let (g, saved) =
            (&process.goroutine, process.descriptors.behind(reader, &process.goroutine, "sched")?);
        let at = |name| g.field(name).map(|it| it.offset);
        let in_saved = |name| Some(at("sched")? + saved.field(name)?.offset);
        let fields = Fields {
            status: at("atomicstatus")?,
            wait_reason: at("waitreason")?,
            started_at: at("gopc")?,
            function: at("startpc")?,
            parked: [in_saved("sp")?, in_saved("pc")?],
            in_call: [at("syscallsp")?, at("syscallpc")?],
            link_register: in_saved("lr")?,
            closure: in_saved("ctxt")?,
        };
        Some(Self { image: process.image.clone(), fields, known: HashMap::default() })
    }

    #[inline]
    fn code(&mut self, address: u64) -> Option<Rc<Code>> {
        let (program, own) = (&self.image.program, address.wrapping_sub(self.image.bias));
        if let Some(known) = self.known.get(&address) {
            return known.clone();
        }
        let (name, _) = program.functions.code().contains(&own).then(|| program.functions.at(own))??;
        let is_injected = ["runtime.asyncPreempt", "runtime.sigpanic"].contains(&name);
        let (author, is_first) = (program.author(name), name == "runtime.goexit");
        let found = program
            .functions
            .stack_frame(own)
            .map(|frame| Rc::new(Code { address, frame, author, is_first, is_injected }));
        if self.known.len() >= MOST_ADDRESSES {
            self.known.clear();
        }
        self.known.entry(address).or_insert(found).clone()
    }

    /// `None` if it has ended. One that changes as it is read is read again, and then taken to be running.
    pub fn read(&mut self, reader: &mut Reader, g: u64) -> Option<Goroutine> {
        let mut goroutine = Goroutine::default();
        for _ in 0..TRIES {
            let (fields, mut at) = (&self.fields, |offset: u64| word(reader, g.checked_add(offset)?));
            let (stack, started_at, function) =
                (at(0)?..at(8)?, at(fields.started_at)?, at(fields.function)?);
            let ([parked, in_call], link) =
                ([fields.parked, fields.in_call].map(|it| it.map(&mut at)), at(fields.link_register)?);
            let closure = at(fields.closure)?;
            let ([status], [wait_reason]) =
                (reader.array(g + fields.status)?, reader.array(g + fields.wait_reason)?);
            let is_sane =
                stack.start < stack.end && stack.end < 1 << 48 && stack.end - stack.start <= 1 << 31;
            (!status::UNUSED.contains(&status) && is_sane).then_some(())?;
            goroutine = Goroutine {
                stack,
                status,
                wait_reason,
                started_at,
                function,
                closure,
                ..Goroutine::default()
            };
            let [sp, pc] = if in_call[0] > Some(0) { in_call } else { parked };
            if status == status::RUNNING && in_call[0] == Some(0) {
                break;
            }
            // One that is deep in a call of C or of a signal handler has no way back that a table tells.
            if self.unwind(reader, &mut goroutine, sp?, pc?, link)
                || (!reader.is_live && goroutine.stack.contains(&sp?))
            {
                return Some(goroutine);
            }
            let pages = (goroutine.stack.start..goroutine.stack.end).rev().step_by(PAGE as usize).take(64);
            pages
                .chain([g, g + self.fields.status, g + self.fields.function])
                .for_each(|it| reader.forget_page(it));
        }
        match self.search(reader, &goroutine.stack) {
            Some((sp, pc)) => _ = self.unwind(reader, &mut goroutine, sp, pc, 0),
            None => (goroutine.frames, goroutine.rest) = (Vec::new(), goroutine.stack.clone()),
        }
        Some(goroutine)
    }

    /// Tells whether the frames lead to the first.
    fn unwind(
        &mut self,
        reader: &mut Reader,
        goroutine: &mut Goroutine,
        mut sp: u64,
        mut pc: u64,
        mut link: u64,
    ) -> bool {
        let (stack, mut is_interrupted) = (goroutine.stack.clone(), false);
        goroutine.frames.clear();
        while (stack.start..=stack.end).contains(&sp)
            && let Some(code) = self.code(pc)
        {
            if code.is_first && stack.end - sp <= TOP {
                return true;
            }
            if goroutine.frames.len() >= MOST_FRAMES {
                goroutine.rest = sp..stack.end;
                return true;
            }
            goroutine.frames.push(Frame {
                code: code.clone(),
                sp,
                is_interrupted: is_interrupted || code.is_injected,
            });
            pc = code
                .frame
                .return_address_at
                .map_or(Some(link), |offset| word(reader, sp + offset))
                .unwrap_or(0);
            (sp, link, is_interrupted) = (sp + code.frame.size, 0, code.is_injected);
            // The signal handler has saved the link register.
            if is_interrupted && self.image.program.is_arm64() {
                (link, sp) = (word(reader, sp).unwrap_or(0), sp + 16);
            }
        }
        goroutine.rest = sp.clamp(stack.start, stack.end)..stack.end;
        false
    }

    /// The registers of a goroutine that runs are not known. This finds the innermost return address from which the
    /// frames lead to the first, and gives the stack pointer and the program counter that it returns to.
    fn search(&mut self, reader: &mut Reader, stack: &Range<u64>) -> Option<(u64, u64)> {
        let (mut leads_on, mut found) = (foldhash::HashSet::default(), None);
        for slot in (stack.start.max(stack.end.saturating_sub(SEARCHED)) / 8 + 1..stack.end / 8)
            .rev()
            .map(|it| 8 * it)
        {
            let Some(code) = word(reader, slot).and_then(|pc| self.code(pc)) else { continue };
            // On aarch64 the caller's frame pointer lies below it, and points just below that one's stack pointer.
            let sp = if self.image.program.is_arm64() {
                word(reader, slot - 8)?.wrapping_add(8)
            } else {
                slot + 8
            };
            let next = code.frame.return_address_at.map(|offset| sp.wrapping_add(offset));
            if code.is_first || next.is_some_and(|next| leads_on.contains(&next)) {
                leads_on.insert(slot);
                found = (!code.is_first).then_some((sp, code.address)).or(found);
            }
        }
        found
    }
}
