//! Finds the frames of CPython's current thread, and reads them in place for the walk.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use heaptrace_common::event::Header;
use heaptrace_common::preload;
use heaptrace_common::python::caller::Caller;
use heaptrace_common::python::walk::{KnownCode, SeenFrame, Target, Walk, describe};
use heaptrace_common::python::{
    ABSENT, Code, FILE_BYTES, Frame, Interpreter, LINES_BYTES, Layout, NAME_BYTES, ObjectHead,
};

use crate::arch;
use crate::linux::{self, PAGE, elf};
use crate::session::{Session, Traced, words};
use crate::stack::Stack;

/// Neither takes a lock or needs the GIL.
static THIS_THREAD: AtomicUsize = AtomicUsize::new(0);
static IS_FINALIZING: AtomicUsize = AtomicUsize::new(0);

pub fn find_functions() {
    let finalizing = [c"Py_IsFinalizing", c"_Py_IsFinalizing"].into_iter().find_map(elf::find_anywhere);
    IS_FINALIZING.store(finalizing.unwrap_or(0), Relaxed);
    THIS_THREAD.store(elf::find_anywhere(c"PyGILState_GetThisThreadState").unwrap_or(0), Relaxed);
}

#[inline(always)]
pub fn is_there(session: &Session) -> bool {
    cfg!(target_pointer_width = "64") && session.channel.interpreter[0].load(Acquire) != 0
}

fn first_frame(traced: &Traced, interpreter: &Interpreter) -> Option<u64> {
    static LOOKED_AGAIN: AtomicBool = AtomicBool::new(false);
    if !traced.session.is_preloaded() {
        return search(traced, interpreter);
    }
    // The program has loaded Python as a plug-in.
    if THIS_THREAD.load(Relaxed) == 0 && !LOOKED_AGAIN.swap(true, Relaxed) {
        find_functions();
    }
    let call = |function: &AtomicUsize| {
        let address = function.load(Relaxed);
        let is_loaded = (interpreter.start..interpreter.end).contains(&(address as u64)) && address != 0;
        // SAFETY: the function takes nothing, and its library is still where it was.
        is_loaded.then(|| unsafe { core::mem::transmute::<usize, extern "C" fn() -> usize>(address)() })
    };
    // Python then frees the states of its other threads, which may still run.
    if call(&IS_FINALIZING)? as u32 != 0 && traced.thread.tid.get() != linux::pid() {
        return None;
    }
    let own = call(&THIS_THREAD).filter(|state| *state != 0).map(|state| state as u64);
    // Up to 3.11 that is the thread's first state, and not one that it has taken up in another interpreter.
    let has_several = || pointer(pointer(interpreter.interpreters, 0)?, interpreter.layout.interpreter_next);
    match own.and_then(|state| running_frame(state, &interpreter.layout)) {
        None if has_several()? != 0 => search(traced, interpreter),
        frame => frame,
    }
}

#[inline(always)]
fn pointer(base: u64, offset: u32) -> Option<u64> {
    Some(Object::at(base.wrapping_add(offset.into()), 8)?.field(0))
}

#[inline(always)]
fn running_frame(state: u64, layout: &Layout) -> Option<u64> {
    let frame = pointer(state, layout.thread_frame)?;
    let frame = if layout.cframe_frame == ABSENT { frame } else { pointer(frame, layout.cframe_frame)? };
    (frame != 0).then_some(frame)
}

/// Goes through the lists of interpreters and their threads for the frame of a state that this thread runs. Other threads
/// free theirs at any time, so each is found readable just before it is read, and their frames are never read.
fn search(traced: &Traced, interpreter: &Interpreter) -> Option<u64> {
    const MOST_STEPS: u32 = 1 << 13;
    let (layout, sp, mut page) = (&interpreter.layout, traced.frame.caller().sp, 0);
    let end = Stack::new(traced.thread, sp as usize).end_from(sp as usize).unwrap_or(0) as u64;
    let caller = Caller { thread_pointer: arch::thread_pointer() as u64, sp, end, sure_end: end };
    let mut word = |base: u64, offset: u32| {
        let address = base.wrapping_add(offset.into());
        let is_there = match (interpreter.start..interpreter.end).contains(&address) {
            true => is_readable(address, 8),
            false => (address as usize / PAGE == page && page != 0) || linux::is_readable(address as usize),
        };
        page = address as usize / PAGE;
        // SAFETY: it is aligned, and has been found readable.
        (is_there && address.is_multiple_of(8))
            .then(|| unsafe { (address as usize as *const u64).read_volatile() })
    };
    let (mut next, mut state, mut frame) = (word(interpreter.interpreters, 0)?, 0, 0);
    for _ in 0..MOST_STEPS {
        // Both lists have the newest first, so the main interpreter is the last.
        let wants_oldest = layout.thread_cframe == ABSENT && next != 0;
        if frame != 0 && (state == 0 || !wants_oldest) {
            return Some(frame);
        }
        if state == 0 {
            (next != 0).then_some(())?;
            (state, next) = (word(next, layout.interpreter_threads)?, word(next, layout.interpreter_next)?);
            continue;
        }
        let record = if layout.thread_cframe == ABSENT { 0 } else { word(state, layout.thread_cframe)? };
        if caller.runs(state, word(state, layout.thread_id)?, record) {
            frame = word(state, layout.thread_frame)?;
            if frame != 0 && layout.cframe_frame != ABSENT {
                frame = word(frame, layout.cframe_frame)?;
            }
        }
        state = word(state, layout.thread_next)?;
    }
    None
}

/// A thread's own frames and their code last while it is in this call. This guards against a signal handler's
/// finding a frame that is half made.
#[inline(always)]
fn is_readable(start: u64, bytes: u64) -> bool {
    let (first, last) = (start as usize / PAGE, start.saturating_add(bytes.max(1) - 1) as usize / PAGE);
    let is_known = first == last && READABLE[first % READABLE.len()].load(Relaxed) == !first;
    start.is_multiple_of(8) && (is_known || are_readable(first, last))
}

/// The complements of the numbers of pages that have been found readable.
static READABLE: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];

#[inline(never)]
fn are_readable(first: usize, last: usize) -> bool {
    for page in first..=last {
        let known = &READABLE[page % READABLE.len()];
        if known.load(Relaxed) != !page {
            if !linux::is_readable(page * PAGE) {
                return false;
            }
            known.store(!page, Relaxed);
        }
    }
    true
}

/// A structure that has been found readable.
#[derive(Clone, Copy, Default)]
struct Object {
    address: u64,
    words: u32,
}

impl Object {
    #[inline(always)]
    fn at(address: u64, bytes: u32) -> Option<Self> {
        (bytes as usize <= LINES_BYTES && is_readable(address, bytes.into()))
            .then_some(Self { address, words: bytes.div_ceil(8) })
    }

    /// A field, in the low bits. Zero past the end.
    #[inline(always)]
    fn field(self, offset: u32) -> u64 {
        if offset / 8 >= self.words {
            return 0;
        }
        // SAFETY: the word is aligned, and within the pages that were checked.
        unsafe { (self.address as *const u64).add(offset as usize / 8).read_volatile() >> (offset % 8 * 8) }
    }
}

/// A frame or a code object, of which many fields are read.
#[derive(Clone, Copy, Default)]
struct Fields {
    address: usize,
    last_word: u32,
}

impl Fields {
    #[inline(always)]
    fn at(address: u64, bytes: u32) -> Option<Self> {
        let last_word = u32::from(bytes.wrapping_sub(1) as u16 & !7);
        is_readable(address, u64::from(last_word) + 8)
            .then_some(Self { address: address as usize, last_word })
    }

    /// In the low bits. The walk asks only after it has read a structure.
    #[inline(always)]
    fn field(self, offset: u32) -> u64 {
        let at = offset.min(self.last_word);
        // SAFETY: the eight bytes are within the pages that were checked.
        unsafe { ((self.address + at as usize) as *const u64).read_unaligned() }
            .wrapping_shr((offset - at).wrapping_mul(8))
    }
}

/// The structures that were read last.
struct InPlace<'a> {
    session: &'a Session,
    frame: Fields,
    code: Fields,
    head: ObjectHead,
    parts: [Object; 3],
    record: Code,
}

impl Target for InPlace<'_> {
    #[inline(always)]
    fn read_frame(&mut self, layout: &Layout, address: u64) -> bool {
        Fields::at(address, layout.frame_bytes).map(|frame| self.frame = frame).is_some()
    }

    fn frame_field(&self, offset: u32) -> u64 {
        self.frame.field(offset)
    }

    #[inline(always)]
    fn read_code(&mut self, layout: &Layout, address: u64) -> bool {
        Fields::at(address, layout.code_bytes).map(|code| self.code = code).is_some()
    }

    fn code_field(&self, offset: u32) -> u64 {
        self.code.field(offset)
    }

    #[inline(never)]
    fn describe(&mut self, layout: &Layout) -> bool {
        describe(self, layout)
    }

    fn read_head(&mut self, object: u64) -> Option<&ObjectHead> {
        let head = Object::at(object, size_of::<ObjectHead>() as u32)?;
        self.head = core::array::from_fn(|word| head.field(8 * word as u32));
        Some(&self.head)
    }

    fn read_part<const PART: usize>(&mut self, start: u64, bytes: u32) -> bool {
        Object::at(start, bytes).map(|part| self.parts[PART] = part).is_some()
    }

    fn part_word<const PART: usize>(&self, index: usize) -> u64 {
        let at = 8 * index as u32;
        self.parts[PART].field(at) << (8 * (at + 8).saturating_sub(self.record.parts[PART].bytes))
    }

    fn record(&mut self) -> &mut Code {
        &mut self.record
    }

    fn send_record(&self) -> bool {
        const STARTS: [usize; 3] = [0, NAME_BYTES, NAME_BYTES + FILE_BYTES];
        let (head, sent) = (words(&self.record), self.session.channel.sent(self.record.id));
        // A part that could not be read has no bytes, and its place here may still hold an earlier one.
        let part = |index: usize| {
            if self.record.parts[index].bytes == 0 { Object::default() } else { self.parts[index] }
        };
        let word = |index: usize| match index.checked_sub(head.len()).map(|index| index * 8) {
            None => head[index],
            Some(at) => {
                let index = usize::from(at >= STARTS[1]) + usize::from(at >= STARTS[2]);
                part(index).field((at - STARTS[index]) as u32)
            }
        };
        if sent.load(Acquire) != self.record.id {
            if !self.session.send(head.len() + STARTS[2] / 8 + part(2).words as usize, word) {
                return false;
            }
            sent.store(self.record.id, Release);
        }
        true
    }

    fn known_code(&self, slot: u32) -> Option<&'static KnownCode> {
        let table = &self.session.channel.known_code;
        Some(&table[slot as usize % table.len()])
    }

    fn seen_frame(&mut self, _: u32) -> Option<&mut SeenFrame> {
        None
    }
}

/// Adds the frames to the hash of the native stack. Gives their number and how they end, unless there are none.
#[inline(never)]
pub fn walk(
    traced: &Traced,
    header: &Header,
    hash: &mut u64,
    mut keep: impl FnMut(usize, Frame),
) -> Option<(usize, u64)> {
    let (session, mut walk, mut found) = (traced.session, Walk::default(), Frame::default());
    let interpreter: Interpreter = preload::load(&session.channel.interpreter);
    walk.begin(header, *hash);
    walk.frame = first_frame(traced, &interpreter)?;
    let (frame, code, head, parts, record) = Default::default();
    let mut target = InPlace { session, frame, code, head, parts, record };
    while walk.frame != 0
        && walk.step(&mut target, &interpreter, session.settings.config.stack_depth, &mut found)
    {
        keep(walk.count as usize - 1, found);
    }
    *hash = walk.finish()?;
    Some((walk.count as usize, walk.head.ending))
}
