//! Walks the Python frames of the running thread.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use heaptrace_common::event::ending;
use heaptrace_common::python::{
    self, ABSENT, Code, FILE_BYTES, Frame, Frames, Interpreter, LINES_BYTES, NAME_BYTES, ObjectHead,
};
use heaptrace_common::runtime::STACK_WORDS;
use heaptrace_common::{MAX_FRAMES, mix};

use crate::kernel::{self, Task};
use crate::maps::{self, SENT, SENT_SLOTS, borrow, config, load};
use crate::thread::{Thread, Traced};

/// By pid.
#[map]
pub static INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
/// Not zero once there is one, so that other traces look nothing up.
#[map]
static ANY_INTERPRETER: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Under the kernel's own thread id.
#[map]
pub static WALKERS: HashMap<u32, Walker> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
#[map]
static BLANK_WALKER: Array<Walker> = Array::with_max_entries(1, 0);
const KNOWN_SLOTS: u32 = 1 << 15;
#[map]
static KNOWN_CODE: Array<KnownCode> = Array::with_max_entries(KNOWN_SLOTS, 0);

/// A code object can die, and another take its address and those of its parts. Only their contents tell the two
/// apart, and those are slow to read. So an object is trusted for a thousandth of the time that it has lasted.
#[repr(C)]
struct KnownCode {
    /// The object's key xor its id, so that a slot which two threads are writing matches no key.
    check: u64,
    id: u64,
    first_seen_ns: u64,
    trusted_until_ns: u64,
}

const LONGEST_TRUST_NS: u64 = 2_000_000;
/// One for each frame, and in a search one for each thread.
const MOST_STEPS: u32 = 1 << 13;

/// A frame that an earlier walk of the thread passed. One that is still at the same place, code and instruction gets
/// its id for as long as that is trusted, with no look at the code object.
#[repr(C)]
struct SeenFrame {
    check: u64,
    id: u64,
    trusted_until_ns: u64,
}

const SEEN_FRAMES: usize = 256;
const WINDOW_WORDS: usize = 128;
/// The rest of the window is for the frame itself.
const WINDOW_BELOW: u64 = 768;

/// One thread's scratch space.
#[repr(C)]
pub struct Walker {
    interpreter: Interpreter,
    /// The thread's `PyThreadState`, when it last had a frame.
    state: u64,
    /// The next `PyInterpreterState` and the next `PyThreadState` of a search.
    search: [u64; 2],
    thread_pointer: u64,
    frame: u64,
    last_code: u64,
    last_id: u64,
    last_trusted_until_ns: u64,
    hash: u64,
    count: u64,
    /// A copy of a structure.
    object: [u64; 32],
    object_head: ObjectHead,
    /// A copy of the frames from `window_start`, of which the highest is at `window_frame`.
    window_start: u64,
    window_frame: u64,
    window: [u64; WINDOW_WORDS],
    seen: [SeenFrame; SEEN_FRAMES],
    head: Frames,
    frames: [Frame; MAX_FRAMES],
    code: Code,
    name: [u64; NAME_BYTES / 8],
    file: [u64; FILE_BYTES / 8],
    lines: [u64; LINES_BYTES / 8],
}

impl Walker {
    #[inline(always)]
    fn word(&self, offset: u32) -> u64 {
        self.object[load(&offset) as usize / 8 % 32]
    }

    /// A narrower field, in the low bits.
    #[inline(always)]
    fn field(&self, offset: u32) -> u64 {
        self.word(offset) >> (offset % 8 * 8)
    }

    /// A field of the current frame, in the low bits.
    #[inline(always)]
    fn of_frame(&self, offset: u32) -> u64 {
        let at = self.frame.wrapping_sub(self.window_start).wrapping_add(offset.into());
        self.window[load(&at) as usize / 8 % WINDOW_WORDS] >> (offset % 8 * 8)
    }

    /// From 3.11 on a frame's callers lie just below it, so one read serves several.
    #[inline(always)]
    fn read_frame(&mut self) -> bool {
        let (frame, layout) = (self.frame, &self.interpreter.layout);
        if self.window_start <= frame && frame <= self.window_frame {
            return true;
        }
        let below = if layout.code_instructions == ABSENT { 0 } else { (frame % 4096).min(WINDOW_BELOW) };
        (self.window_start, self.window_frame) = (frame - below, frame);
        kernel::read_user_part(&mut self.window, below as u32 + layout.frame_bytes, frame - below)
    }
}

#[inline(always)]
pub fn interpreter(traced: &Traced) -> Option<&'static mut Interpreter> {
    ANY_INTERPRETER.get(0).filter(|any| load(*any) != 0)?;
    borrow(INTERPRETERS.get_ptr_mut(traced.thread.pid)).filter(|found| found.seed == traced.process.seed)
}

/// Adds the thread's frames to the hash of its native stack. `None` if it has none.
#[inline(never)]
pub fn walk(thread: &mut Thread, interpreter: &Interpreter) -> Option<&'static mut Walker> {
    let tid = bpf_get_current_pid_tgid() as u32;
    if WALKERS.get_ptr(tid).is_none() {
        WALKERS.insert(tid, BLANK_WALKER.get(0)?, 0).ok()?;
    }
    let mut walker = borrow(WALKERS.get_ptr_mut(tid))?;
    if walker.interpreter.seed != interpreter.seed || walker.interpreter.start != interpreter.start {
        kernel::read_into(&mut walker.interpreter, (&raw const *interpreter).addr() as u64);
        walker.state = 0;
    }
    walker.thread_pointer = kernel::read(Task::current().0, config!(offsets.task_thread_pointer));
    // With several interpreters, one thread can have frames in each. The list has the newest first.
    let first = kernel::user_word(interpreter.interpreters)?;
    let is_alone = kernel::user_word(first + u64::from(interpreter.layout.interpreter_next))? == 0;
    walker.search = [0; 2];
    if !is_alone || !enter(walker, walker.state) {
        if !may_run_python(thread, walker) {
            return None;
        }
        (walker.search[0], walker.frame) = (first, 0);
    }
    walker.head.header = thread.event.header;
    walker.head.header.kind = python::FRAMES;
    walker.head.ending = ending::ROOT.into();
    (walker.count, walker.last_code, walker.hash) = (0, 0, thread.record.head.hash);
    walker.window_frame = 0;
    kernel::repeat(MOST_STEPS, step, &mut walker);
    if load(&walker.count) == 0 {
        walker.state = 0;
        if load(&walker.head.ending) == ending::ROOT.into() {
            return None;
        }
    }
    thread.record.head.hash = mix(walker.hash, walker.head.ending);
    Some(walker)
}

/// Sends the frames, for the stack that the thread sends next.
#[inline(always)]
pub fn send(walker: &Walker) -> bool {
    let count = load(&walker.count).min(MAX_FRAMES as u64) as usize;
    maps::send_with(&walker.head, size_of::<Frames>() + count * size_of::<Frame>(), BPF_RB_NO_WAKEUP)
}

/// Spares the threads of a C library the search.
#[inline(always)]
fn may_run_python(thread: &mut Thread, walker: &mut Walker) -> bool {
    #[inline(always)]
    fn look(index: u32, (thread, walker): &mut (&mut Thread, &mut Walker)) -> i64 {
        let pc = thread.record.frames[load(&index) as usize % STACK_WORDS];
        walker.count = (walker.interpreter.start..walker.interpreter.end).contains(&pc).into();
        i64::from(load(&walker.count) != 0)
    }
    let (depth, is_whole) = (thread.record.head.depth, thread.record.head.ending == ending::ROOT);
    kernel::repeat(depth, look, &mut (thread, walker));
    !is_whole || load(&walker.count) != 0
}

/// Finds the running frame, if `state` is this thread's and has one. It does so with the GIL or without.
#[inline(never)]
fn enter(walker: &mut Walker, state: u64) -> bool {
    /// `pthread_self` is the thread pointer, or a little below it.
    const NEAR: u64 = 8 << 10;
    walker.frame = 0;
    let layout = &walker.interpreter.layout;
    let (id, frame, cframe_frame) = (layout.thread_id, layout.thread_frame, layout.cframe_frame);
    if state == 0 || !kernel::read_user_part(&mut walker.object, id + 8, state) {
        walker.object[1] = 0;
        return false;
    }
    if walker.thread_pointer.wrapping_sub(walker.word(id)) < NEAR {
        walker.frame = walker.word(frame);
        if cframe_frame != ABSENT {
            walker.frame = kernel::user_word(walker.frame + u64::from(cframe_frame)).unwrap_or(0);
        }
    }
    walker.frame != 0
}

/// Moves on in the lists of interpreters and their threads. One at their end.
#[inline(always)]
fn search(walker: &mut Walker) -> i64 {
    let [interpreter, state] = walker.search;
    if state != 0 {
        if enter(walker, state) {
            walker.state = state;
        }
        walker.search[1] = walker.object[1];
        return 0;
    }
    if interpreter == 0 {
        return 1;
    }
    let read = |offset: u32| kernel::user_word(interpreter + u64::from(offset)).unwrap_or(0);
    walker.search[0] = read(walker.interpreter.layout.interpreter_next);
    walker.search[1] = read(walker.interpreter.layout.interpreter_threads);
    0
}

/// Records one frame and moves to its caller, or looks for more of them.
#[inline(always)]
fn step(_: u32, walker: &mut &mut Walker) -> i64 {
    /// The least of the owners that the evaluator's own frames have.
    const EVALUATOR: u8 = 3;
    /// From 3.14 on, a reference to the code has a flag in its lowest bit.
    const TAG: u64 = 1;
    let walker = &mut **walker;
    if walker.frame == 0 {
        return search(walker);
    }
    let index = load(&walker.count);
    if index >= u64::from((2 * config!(stack_depth) + 2).min(MAX_FRAMES as u32)) {
        walker.head.ending = ending::DEPTH.into();
        return 1;
    }
    walker.head.ending = ending::STUCK.into();
    if !walker.read_frame() {
        return 1;
    }
    let layout = &walker.interpreter.layout;
    let code = walker.of_frame(layout.frame_code) & !TAG;
    let base = if layout.code_instructions == ABSENT { 0 } else { code };
    let instruction = walker.of_frame(layout.frame_instruction).wrapping_sub(base) as i32;
    let is_evaluators = layout.frame_owner != ABSENT && walker.of_frame(layout.frame_owner) as u8 >= EVALUATOR;
    let is_entry = match layout.frame_is_entry {
        ABSENT => layout.frame_owner == ABSENT,
        offset => walker.of_frame(offset) as u8 != 0,
    };
    let place = mix(mix(walker.interpreter.seed ^ walker.frame, code), u64::from(instruction as u32));
    walker.frame = walker.of_frame(layout.frame_previous);
    let slot = load(&index) as usize % MAX_FRAMES;
    walker.frames[slot] = Frame { code: 0, instruction: 0, is_entry: 1 };
    if !is_evaluators {
        walker.frames[slot] = Frame { code: 0, instruction, is_entry: is_entry.into() };
        let seen = &walker.seen[(load(&place) >> 32) as usize % SEEN_FRAMES];
        if seen.check == place && walker.head.header.time_ns < seen.trusted_until_ns {
            (walker.last_code, walker.last_id, walker.last_trusted_until_ns) = (code, seen.id, seen.trusted_until_ns);
        } else if code == walker.last_code || identify(walker, code) {
            let (id, trusted_until_ns) = (walker.last_id, walker.last_trusted_until_ns);
            walker.seen[(load(&place) >> 32) as usize % SEEN_FRAMES] = SeenFrame { check: place, id, trusted_until_ns };
        } else {
            return 1;
        }
        walker.frames[slot].code = walker.last_id;
    }
    let frame = &walker.frames[slot];
    walker.hash = mix(walker.hash ^ frame.code, u64::from(frame.instruction as u32) << 1 | u64::from(frame.is_entry));
    walker.count += 1;
    walker.head.ending = ending::ROOT.into();
    0
}

/// Gives `last_id` the id of a code object, and makes sure that the collector has that.
#[inline(always)]
fn identify(walker: &mut Walker, code: u64) -> bool {
    let is_read = kernel::read_user_part(&mut walker.object, walker.interpreter.layout.code_bytes, code);
    if !is_read || walker.object[1] != walker.interpreter.code_type {
        return false;
    }
    let layout = &walker.interpreter.layout;
    let mut key = mix(walker.interpreter.seed ^ walker.object[2], code);
    key = mix(key ^ walker.word(layout.code_name), walker.word(layout.code_file));
    key = mix(key ^ walker.word(layout.code_lines), walker.field(layout.code_first_line) & 0xffff_ffff);
    let Some(known) = borrow(KNOWN_CODE.get_ptr_mut((key >> 32) as u32 % KNOWN_SLOTS)) else { return false };
    (walker.last_code, walker.last_id) = (code, load(&known.id));
    walker.last_trusted_until_ns = load(&known.trusted_until_ns);
    if load(&known.check) ^ walker.last_id == key && walker.head.header.time_ns < walker.last_trusted_until_ns {
        return true;
    }
    if !describe(walker) {
        walker.head.ending = ending::LOST.into();
        return false;
    }
    let (id, now_ns) = (walker.last_id, walker.head.header.time_ns);
    if load(&known.check) != key ^ id {
        (known.check, known.id, known.first_seen_ns) = (key ^ id, id, now_ns);
    }
    known.trusted_until_ns = now_ns + (now_ns.saturating_sub(load(&known.first_seen_ns)) >> 10).min(LONGEST_TRUST_NS);
    walker.last_trusted_until_ns = load(&known.trusted_until_ns);
    true
}

/// Copies the parts of the code object in `object`, and sends them if they are new. False if there is no room.
#[inline(never)]
fn describe(walker: &mut Walker) -> bool {
    let layout = &walker.interpreter.layout;
    let first_traceable = if layout.code_first_traceable == ABSENT { 0 } else { walker.field(layout.code_first_traceable) };
    (walker.code.first_line, walker.code.first_traceable) = (walker.field(layout.code_first_line) as i32, first_traceable as i32);
    walker.code.parts[0].object = walker.word(layout.code_name);
    walker.code.parts[1].object = walker.word(layout.code_file);
    walker.code.parts[2].object = walker.word(layout.code_lines);
    walker.code.id = mix(u64::from(layout.frame_instruction ^ layout.code_bytes << 8) << 32, walker.code.first_line as u64);
    copy_part::<0, { NAME_BYTES / 8 }>(walker, |walker| &mut walker.name);
    copy_part::<1, { FILE_BYTES / 8 }>(walker, |walker| &mut walker.file);
    copy_part::<2, { LINES_BYTES / 8 }>(walker, |walker| &mut walker.lines);
    walker.code.id |= 1;
    walker.last_id = walker.code.id;
    let Some(sent) = borrow(SENT.get_ptr_mut((walker.code.id >> 32) as u32 % SENT_SLOTS)) else { return false };
    if load(sent) != walker.code.id {
        walker.code.header = walker.head.header;
        walker.code.header.kind = python::CODE;
        let lines = (load(&walker.code.parts[2].bytes) as usize).min(LINES_BYTES);
        if !maps::send_with(&walker.code, size_of::<Code>() + NAME_BYTES + FILE_BYTES + lines, BPF_RB_NO_WAKEUP) {
            return false;
        }
        *sent = walker.code.id;
    }
    true
}

/// Also adds the part to the id.
#[inline(always)]
fn copy_part<const PART: usize, const WORDS: usize>(walker: &mut Walker, buffer: impl Fn(&mut Walker) -> &mut [u64; WORDS]) {
    const MOST_HASHED_WORDS: usize = 32;
    let object = walker.code.parts[PART].object;
    let is_read = kernel::read_user(&mut walker.object_head, object);
    let (start, part) = walker.interpreter.layout.contents(object, &walker.object_head, PART < 2);
    walker.code.parts[PART] = part;
    let bytes = part.bytes.min(WORDS as u32 * 8);
    buffer(walker)[load(&(bytes as usize / 8)) % WORDS] = 0;
    if !is_read || !kernel::read_user_part(buffer(walker), bytes, start) {
        (walker.code.parts[PART].width, walker.code.parts[PART].bytes) = (0, 0);
    }
    // What is not hashed is told apart by its address, and so is what could not be read.
    let (bytes, width) = (load(&walker.code.parts[PART].bytes), load(&walker.code.parts[PART].width));
    let is_hashed = width != 0 && bytes as usize <= MOST_HASHED_WORDS * 8;
    let mut id = mix(walker.code.id, if is_hashed { bytes.into() } else { object ^ u64::from(bytes) << 40 });
    for index in 0..MOST_HASHED_WORDS {
        if index as u32 * 8 >= load(&walker.code.parts[PART].bytes) {
            break;
        }
        id = mix(id, buffer(walker)[index]);
    }
    walker.code.id = id;
}
