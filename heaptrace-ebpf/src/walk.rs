//! Walks the user stack by the rules that the collector has installed.

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use heaptrace_common::event::{Stack, ending, flag, kind};
use heaptrace_common::mix;
use heaptrace_common::python::native_depth;
use heaptrace_common::rule::{Base, Rule, Step, rule_key, rule_space};
use heaptrace_common::runtime::{KEY_LENGTH_SHIFT, STACK_WORDS, is_special};
use heaptrace_common::state::{Control, Process};

use crate::{copy, kernel, python, runtime};
use crate::maps::{self, RULES, config, load};
use crate::thread::{StackRecord, Thread, Traced, WINDOW_WORDS};

/// Walks from the registers in the thread's record, makes sure that the collector has the stack,
/// and names it in the thread's event.
#[inline(always)]
pub fn attach_stack(traced: &mut Traced) {
    // SAFETY: the pointers come from references that are not used meanwhile.
    unsafe { walk_stack(traced.thread, traced.process, traced.control) };
}

/// Exported, which makes it a global function. The verifier checks such a one once, and any other for each path to each
/// call. That took seconds and hundreds of megabytes on Linux 6.18. It may take only numbers and pointers to plain data,
/// which the verifier holds to be possibly null, and must return a number.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn walk_stack(thread: *mut Thread, process: *mut Process, control: *mut Control) -> u32 {
    // SAFETY: each is null or valid, and the references end with this call.
    if let (Some(thread), Some(process), Some(control)) = unsafe { (thread.as_mut(), process.as_mut(), control.as_mut()) } {
        walk_and_send(&mut Traced { thread, process, control });
    }
    0
}

#[inline(always)]
fn walk_and_send(traced: &mut Traced) {
    let interpreter = python::interpreter(traced);
    let mut thread = &mut *traced.thread;
    let head = &mut thread.record.head;
    head.space = rule_space(load(&traced.process.space), load(&traced.control.generation));
    head.hash = mix(head.space, traced.process.seed);
    head.depth = 0;
    head.guessed = 0;
    head.ending = ending::DEPTH;
    thread.window_start = 1;
    thread.has_keys = 0;
    thread.copy.goroutine_end = 0;
    thread.first_sp = thread.record.head.registers.sp;
    let depth = config!(stack_depth);
    kernel::repeat(if interpreter.is_some() { native_depth(depth) } else { depth }, step, &mut thread);
    let frames = interpreter.and_then(|interpreter| python::walk(thread, interpreter));
    let frames = frames.as_deref();

    thread.record.head.header = thread.event.header;
    thread.record.head.header.kind = kind::STACK;
    if thread.record.head.ending == ending::UNFINISHED {
        if load(&traced.control.no_pages) == 0
            && copy::send_pages(thread, load(&traced.control.short_copies) != 0)
            && send_stack(thread, frames, BPF_RB_FORCE_WAKEUP)
        {
            thread.event.header.flags |= flag::UNFINISHED_STACK;
            return;
        }
        thread.record.head.ending = ending::LOST;
    }
    let hash = mix(thread.record.head.hash, thread.record.head.ending.into()) | 1;
    thread.record.head.hash = hash;
    thread.event.stack = hash;
    // The mark comes after the record, so a thread that sees it sends its event after the record too.
    if let Some(sent) = maps::sent(hash)
        && load(sent) != hash
        && send_stack(thread, frames, if thread.has_keys == 0 { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP })
    {
        *sent = hash;
    }
}

/// Records one frame and moves to its caller.
#[inline(always)]
fn step(_: u32, thread: &mut &mut Thread) -> i64 {
    let thread = &mut **thread;
    let StackRecord { head, frames } = &mut thread.record;
    // A stack is often the last one again. Going on with the old copy of an equal address lets the
    // processor look up this frame's rule before it has finished reading the previous frame.
    let slot = &mut frames[head.depth as usize % STACK_WORDS];
    let address = head.registers.pc & ((1 << KEY_LENGTH_SHIFT) - 1);
    if load(slot) != address {
        *slot = address;
    }
    let pc = load(slot);
    head.depth += 1;
    head.hash = mix(head.hash, pc);

    let Some(mut rule) = find_rule(head.space, pc) else {
        head.ending = ending::UNFINISHED;
        return 1;
    };
    thread.reading.caller_sp = 0;
    if is_special(rule) {
        rule = runtime::enter(thread, rule);
        if rule == runtime::ENDED {
            return 1;
        }
    }
    let Thread { record, window, window_start, copy, reading, .. } = thread;
    let head = &mut record.head;
    if rule.is(Base::GuessedFp) {
        head.guessed = 1;
    }
    let sp = head.registers.sp;
    // One read of a few hundred bytes costs little more than one of a word, and serves many frames.
    // The window is aligned, so it never reaches into another page.
    let outcome = rule.step(
        &mut head.registers,
        #[inline(always)]
        |address| {
            let start = address & !(WINDOW_WORDS as u64 * 8 - 8);
            if start != *window_start {
                if !start.is_multiple_of(8) || !kernel::read_user(window, start) {
                    return None;
                }
                *window_start = start;
            }
            Some(window[address as usize / 8 % WINDOW_WORDS])
        },
    );
    head.ending = match outcome {
        Step::Caller => {
            if head.registers.sp.wrapping_sub(sp) > copy::LARGE_FRAME_BYTES && rule.is(Base::Sp) {
                copy.large_frame = [(sp, pc), (head.registers.sp, head.registers.pc)];
            }
            if reading.caller_sp != 0 {
                head.registers.sp = reading.caller_sp;
            }
            return i64::from(head.depth as usize >= STACK_WORDS - reading.key.len());
        }
        Step::Root => ending::ROOT,
        Step::Stuck => ending::STUCK,
    };
    1
}

#[inline(always)]
pub fn find_rule(space: u64, pc: u64) -> Option<Rule> {
    let (key, index) = rule_key(space, pc);
    RULES.get(index)?.find(key)
}

#[inline(always)]
fn send_stack(thread: &Thread, runtime_frames: Option<&python::Walker>, wakeup: u32) -> bool {
    if !runtime_frames.is_none_or(python::send) {
        return false;
    }
    let frames = thread.record.head.depth.wrapping_sub(1) as usize % STACK_WORDS + 1;
    maps::send_with(&thread.record, size_of::<Stack>() + frames * 8, wakeup)
}
