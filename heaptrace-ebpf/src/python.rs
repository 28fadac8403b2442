//! Finds the Python frames of the running thread, and reads them for the walk.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use heaptrace_common::MAX_FRAMES;
use heaptrace_common::event::ending;
use heaptrace_common::python::caller::Caller;
use heaptrace_common::python::walk::{KnownCode, SeenFrame, Target, Walk, describe};
use heaptrace_common::python::{
    ABSENT, Code, EVALUATOR_OWNS, FILE_BYTES, Frame, Frames, Interpreter, LINES_BYTES, Layout, NAME_BYTES,
    ObjectHead,
};
use heaptrace_common::runtime::STACK_WORDS;

use crate::kernel::{self, Task};
use crate::maps::{self, borrow, config, load, offset};
use crate::thread::{Thread, Traced};

/// By pid.
#[map]
pub static INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
/// Under the kernel's own thread id.
#[map]
pub static WALKERS: HashMap<u32, Walker> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
#[map]
static BLANK_WALKER: Array<Walker> = Array::with_max_entries(1, 0);
const KNOWN_SLOTS: u32 = 1 << 15;
#[map]
static KNOWN_CODE: Array<KnownCode> = Array::with_max_entries(KNOWN_SLOTS, 0);

/// One for each frame, and in a search one for each thread.
const MOST_STEPS: u32 = 1 << 13;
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
    /// The frame of the oldest state so far that the thread made in the subinterpreter that is being searched.
    oldest_frame: u64,
    caller: Caller,
    /// The process has more than one interpreter, unless this is zero.
    second_interpreter: u64,
    /// Where the evaluator keeps its record of the state that is being looked at.
    record: u64,
    /// Its head and the frames are one record.
    walk: Walk,
    frames: [Frame; MAX_FRAMES],
    copies: Copies,
}

/// What has been read of the process.
#[repr(C)]
struct Copies {
    /// A thread's state, or a code object.
    object: [u64; 32],
    object_head: ObjectHead,
    /// The frames from `window_start`, of which the highest is at `window_frame`.
    window_start: u64,
    window_frame: u64,
    window: [u64; WINDOW_WORDS],
    /// Where the current frame is in the window.
    frame_at: u64,
    seen: [SeenFrame; SEEN_FRAMES],
    /// It and its parts are one record.
    code: Code,
    name: [u64; NAME_BYTES / 8],
    file: [u64; FILE_BYTES / 8],
    lines: [u64; LINES_BYTES / 8],
}

impl Target for Copies {
    /// From 3.11 on a frame's callers lie just below it, so one read serves several.
    #[inline(always)]
    fn read_frame(&mut self, layout: &Layout, frame: u64) -> bool {
        if self.window_start <= frame && frame <= self.window_frame {
            self.frame_at = frame - self.window_start;
            return true;
        }
        let below = if layout.code_instructions == ABSENT { 0 } else { (frame % 4096).min(WINDOW_BELOW) };
        (self.window_start, self.window_frame, self.frame_at) = (frame - below, frame, below);
        kernel::read_user_part(&mut self.window, below as u32 + layout.frame_bytes, frame - below)
    }

    #[inline(always)]
    fn frame_field(&self, offset: u32) -> u64 {
        let at = load(&self.frame_at).wrapping_add(offset.into());
        self.window[at as usize / 8 % WINDOW_WORDS] >> (offset % 8 * 8)
    }

    #[inline(always)]
    fn read_code(&mut self, layout: &Layout, address: u64) -> bool {
        kernel::read_user_part(&mut self.object, layout.code_bytes, address)
    }

    #[inline(always)]
    fn code_field(&self, offset: u32) -> u64 {
        self.object[offset as usize / 8 % 32] >> (offset % 8 * 8)
    }

    #[inline(always)]
    fn describe(&mut self, layout: &Layout) -> bool {
        // SAFETY: the pointers come from references that are not used meanwhile.
        unsafe { describe_code(self, layout) != 0 }
    }

    #[inline(always)]
    fn read_head(&mut self, object: u64) -> Option<&ObjectHead> {
        kernel::read_user(&mut self.object_head, object).then_some(&self.object_head)
    }

    #[inline(always)]
    fn read_part<const PART: usize>(&mut self, start: u64, bytes: u32) -> bool {
        #[inline(always)]
        fn fill<const WORDS: usize>(buffer: &mut [u64; WORDS], start: u64, bytes: u32) -> bool {
            buffer[load(&(bytes as usize / 8)) % WORDS] = 0;
            kernel::read_user_part(buffer, bytes, start)
        }
        match PART {
            0 => fill(&mut self.name, start, bytes),
            1 => fill(&mut self.file, start, bytes),
            _ => fill(&mut self.lines, start, bytes),
        }
    }

    #[inline(always)]
    fn part_word<const PART: usize>(&self, index: usize) -> u64 {
        [&self.name[..], &self.file, &self.lines][PART][index]
    }

    #[inline(always)]
    fn record(&mut self) -> &mut Code {
        &mut self.code
    }

    #[inline(always)]
    fn send_record(&self) -> bool {
        let Some(sent) = maps::sent(self.code.id) else { return false };
        if load(sent) != self.code.id {
            let lines = (load(&self.code.parts[2].bytes) as usize).min(LINES_BYTES);
            if !maps::send(&self.code, size_of::<Code>() + NAME_BYTES + FILE_BYTES + lines) {
                return false;
            }
            *sent = self.code.id;
        }
        true
    }

    #[inline(always)]
    fn known_code(&self, slot: u32) -> Option<&'static KnownCode> {
        KNOWN_CODE.get(slot % KNOWN_SLOTS)
    }

    #[inline(always)]
    fn seen_frame(&mut self, slot: u32) -> Option<&mut SeenFrame> {
        Some(&mut self.seen[slot as usize % SEEN_FRAMES])
    }
}

/// A global function, like `walk::walk_stack`, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn describe_code(copies: *mut Copies, layout: *const Layout) -> u32 {
    // SAFETY: each is null or valid, and the references end with this call.
    let (Some(copies), Some(layout)) = (unsafe { (copies.as_mut(), layout.as_ref()) }) else { return 0 };
    describe(copies, layout).into()
}

#[inline(always)]
pub fn interpreter(traced: &Traced) -> Option<&'static mut Interpreter> {
    (load(&traced.control.any_interpreter) != 0).then_some(())?;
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
    find_caller(thread, &mut walker.caller);
    // With several interpreters, one thread can have frames in each. The list has the newest first.
    let first = kernel::user_word(interpreter.interpreters)?;
    walker.second_interpreter = kernel::user_word(first + u64::from(interpreter.layout.interpreter_next))?;
    (walker.search, walker.oldest_frame) = ([0; 2], 0);
    if walker.second_interpreter != 0 || !enter(walker, walker.state) {
        if !may_run_python(thread, walker) {
            return None;
        }
        (walker.search[0], walker.walk.frame) = (first, 0);
    }
    walker.walk.begin(&thread.event.header, thread.record.head.hash);
    walker.copies.window_frame = 0;
    kernel::repeat(MOST_STEPS, step, &mut walker);
    if load(&walker.walk.count) == 0 {
        walker.state = 0;
    }
    thread.record.head.hash = walker.walk.finish()?;
    Some(walker)
}

/// The main thread's stack ends at its arguments, and another's at its thread control block.
#[inline(always)]
fn find_caller(thread: &Thread, caller: &mut Caller) {
    const LONGEST_STACK: u64 = 64 << 20;
    caller.thread_pointer = kernel::read(Task::current().0, offset!(task_thread_pointer));
    let main: u64 = kernel::read(thread.mm, offset!(mm_start_stack));
    caller.sp = thread.first_sp;
    let span = main.wrapping_sub(caller.sp).min(caller.thread_pointer.wrapping_sub(caller.sp));
    caller.end = if span < LONGEST_STACK { caller.sp + span } else { 0 };
    // A coroutine's stack can lie that near too, with those of other threads in between.
    let head = &thread.record.head;
    let is_walked = head.ending == ending::ROOT || head.ending == ending::DEPTH;
    caller.sure_end = if is_walked { head.registers.sp.min(caller.end) } else { caller.end };
}

/// Sends the frames, for the stack that the thread sends next.
#[inline(always)]
pub fn send(walker: &Walker) -> bool {
    let count = load(&walker.walk.count).min(MAX_FRAMES as u64) as usize;
    maps::send(&walker.walk.head, size_of::<Frames>() + count * size_of::<Frame>())
}

/// Spares the threads of a C library the search.
#[inline(always)]
fn may_run_python(thread: &mut Thread, walker: &mut Walker) -> bool {
    #[inline(always)]
    fn look(index: u32, (thread, walker): &mut (&mut Thread, &mut Walker)) -> i64 {
        let pc = thread.record.frames[load(&index) as usize % STACK_WORDS];
        walker.walk.count = (walker.interpreter.start..walker.interpreter.end).contains(&pc).into();
        i64::from(load(&walker.walk.count) != 0)
    }
    let (depth, is_whole) = (thread.record.head.depth, thread.record.head.ending == ending::ROOT);
    kernel::repeat(depth, look, &mut (thread, walker));
    !is_whole || load(&walker.walk.count) != 0
}

/// Finds the running frame, if this thread runs `state` and that has one. It does so with the GIL or without.
#[inline(always)]
fn enter(walker: &mut Walker, state: u64) -> bool {
    // SAFETY: the pointer comes from a reference that is not used meanwhile.
    unsafe { enter_state(walker, state) };
    load(&walker.walk.frame) != 0
}

/// A global function, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn enter_state(walker: *mut Walker, state: u64) -> u32 {
    // SAFETY: it is null or valid, and the reference ends with this call.
    if let Some(walker) = unsafe { walker.as_mut() } {
        let (frame, layout) = (running_frame(walker, state), &walker.interpreter.layout);
        // Both lists have the newest first, so the main interpreter is the last.
        let wants_oldest = layout.thread_cframe == ABSENT && layout.frame_owner == ABSENT && walker.search[0] != 0;
        if wants_oldest {
            walker.oldest_frame = frame.unwrap_or(walker.oldest_frame);
        } else {
            walker.walk.frame = frame.unwrap_or(0);
        }
    }
    0
}

#[inline(always)]
fn running_frame(walker: &mut Walker, state: u64) -> Option<u64> {
    let Walker { interpreter: Interpreter { layout, .. }, copies, caller, second_interpreter, record, .. } = walker;
    if state == 0 || !kernel::read_user_part(&mut copies.object, layout.thread_id + 8, state) {
        copies.object[layout.thread_next as usize / 8 % 32] = 0;
        return None;
    }
    let (id, frame) = (copies.code_field(layout.thread_id), copies.code_field(layout.thread_frame));
    // The usual thread, in the only interpreter and with a state that it made, is spared the search for the record.
    *record = if layout.thread_cframe != ABSENT {
        copies.code_field(layout.thread_cframe)
    } else if layout.frame_owner != ABSENT && (*second_interpreter != 0 || !caller.has_id(id)) {
        evaluators_frame(layout, frame).unwrap_or(0)
    } else {
        0
    };
    caller.runs(state, id, load(record)).then_some(())?;
    if layout.cframe_frame == ABSENT { Some(frame) } else { kernel::user_word(frame + u64::from(layout.cframe_frame)) }
}

/// From 3.13 on, the evaluator's record is a frame of its own, which follows those that it runs.
#[inline(always)]
fn evaluators_frame(layout: &Layout, mut frame: u64) -> Option<u64> {
    const MOST_FRAMES: u32 = 64;
    for _ in 0..MOST_FRAMES {
        (frame != 0).then_some(())?;
        if kernel::user_word(frame + u64::from(layout.frame_owner))? as u8 >= EVALUATOR_OWNS {
            return Some(frame);
        }
        frame = kernel::user_word(frame + u64::from(layout.frame_previous))?;
    }
    None
}

/// Moves on in the lists of interpreters and their threads. One at their end.
#[inline(always)]
fn search(walker: &mut Walker) -> i64 {
    let [interpreter, state] = walker.search;
    if state != 0 {
        if enter(walker, state) {
            walker.state = state;
        }
        walker.search[1] = walker.copies.code_field(walker.interpreter.layout.thread_next);
        return 0;
    }
    if load(&walker.oldest_frame) != 0 {
        walker.walk.frame = core::mem::take(&mut walker.oldest_frame);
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
    let walker = &mut **walker;
    if walker.walk.frame == 0 {
        return search(walker);
    }
    let frame = &mut walker.frames[load(&walker.walk.count) as usize % MAX_FRAMES];
    i64::from(!walker.walk.step(&mut walker.copies, &walker.interpreter, config!(stack_depth), frame))
}
