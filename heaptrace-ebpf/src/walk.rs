//! Walks the user stack by the rules that the collector has installed.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use heaptrace_common::event::{PAGE_BYTES, Page, Stack, ending, flag, kind};
use heaptrace_common::rule::{Base, Rule, Step, rule_key, rule_space};
use heaptrace_common::{MAX_FRAMES, mix};

use crate::kernel::{self, Task};
use crate::maps::{self, EVENTS, RULES, SENT, SENT_SLOTS, borrow, config, load};
use crate::thread::{Thread, Traced, WINDOW_WORDS};

/// Walks from the registers in the thread's record, makes sure that the collector has the stack,
/// and names it in the thread's event.
#[inline(never)]
pub fn attach_stack(traced: &mut Traced) {
    let mut thread = &mut *traced.thread;
    let head = &mut thread.record.head;
    head.space = rule_space(load(&traced.process.space), load(&traced.control.generation));
    head.hash = mix(head.space, traced.process.seed);
    head.depth = 0;
    head.guessed = 0;
    head.ending = ending::DEPTH;
    thread.window_start = 1;
    kernel::repeat(config!(stack_depth), step, &mut thread);

    thread.record.head.header = thread.event.header;
    thread.record.head.header.kind = kind::STACK;
    if thread.record.head.ending == ending::UNFINISHED {
        if load(&traced.control.no_pages) == 0
            && send_pages(thread)
            && send_stack(thread, BPF_RB_FORCE_WAKEUP)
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
    if let Some(sent) = borrow(SENT.get_ptr_mut((hash >> 32) as u32 % SENT_SLOTS))
        && load(sent) != hash
        && send_stack(thread, BPF_RB_NO_WAKEUP)
    {
        *sent = hash;
    }
}

/// Records one frame and moves to its caller.
#[inline(always)]
fn step(_: u32, thread: &mut &mut Thread) -> i64 {
    let Thread { record, window, window_start, .. } = &mut **thread;
    let head = &mut record.head;
    // A stack is often the last one again. Going on with the old copy of an equal address lets the
    // processor look up this frame's rule before it has finished reading the previous frame.
    let slot = &mut record.frames[head.depth as usize % MAX_FRAMES];
    if load(slot) != head.registers.pc {
        *slot = head.registers.pc;
    }
    let pc = load(slot);
    head.depth += 1;
    head.hash = mix(head.hash, pc);

    let Some(rule) = find_rule(head.space, pc) else {
        head.ending = ending::UNFINISHED;
        return 1;
    };
    if rule.is(Base::GuessedFp) {
        head.guessed = 1;
    }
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
        Step::Caller => return 0,
        Step::Root => ending::ROOT,
        Step::Stuck => ending::STUCK,
    };
    1
}

#[inline(always)]
pub fn find_rule(space: u64, pc: u64) -> Option<Rule> {
    let (key, index) = rule_key(space, pc);
    for slot in &RULES.get(index)?.0 {
        let rule = load(&slot[1]);
        if load(&slot[0]) ^ rule == key {
            return Some(Rule(rule));
        }
    }
    None
}

#[inline(always)]
fn send_stack(thread: &Thread, wakeup: u32) -> bool {
    let frames = thread.record.head.depth.wrapping_sub(1) as usize % MAX_FRAMES + 1;
    maps::send_with(&thread.record, size_of::<Stack>() + frames * 8, wakeup)
}

/// Pages that were never touched cannot be read and are passed over, so a copy spans more than it holds.
const MOST_PAGES_TRIED: u32 = 2048;
const MOST_PAGES_SENT: u64 = 256;

/// Sends the stack from the frame where the walk stopped. False if the ring had no room.
#[inline(always)]
fn send_pages(mut thread: &mut Thread) -> bool {
    // The main thread's stack ends at its arguments, and another's at its thread control block.
    let sp = thread.record.head.registers.sp;
    let main: u64 = kernel::read(thread.mm, config!(offsets.mm_start_stack));
    let other: u64 = kernel::read(Task::current().0, config!(offsets.task_thread_pointer));
    let span = main.wrapping_sub(sp).min(other.wrapping_sub(sp));
    let copy = &mut thread.copy;
    copy.next = sp & !(PAGE_BYTES as u64 - 1);
    copy.end = if span < 64 << 20 { sp + span } else { 0 };
    copy.sent = 0;
    copy.refused = 0;
    kernel::repeat(MOST_PAGES_TRIED, send_page, &mut thread);
    thread.copy.refused == 0
}

#[inline(always)]
fn send_page(_: u32, thread: &mut &mut Thread) -> i64 {
    let Thread { copy, record, .. } = &mut **thread;
    let has_room = EVENTS.query(BPF_RB_AVAIL_DATA.into()) < config!(page_room);
    let Some(mut entry) = has_room.then(|| EVENTS.reserve::<Page>(0)).flatten() else {
        copy.refused = 1;
        return 1;
    };
    // SAFETY: a page is plain integers, and is submitted only once all its fields are written.
    let page = unsafe { &mut *entry.as_mut_ptr() };
    page.header = record.head.header;
    page.header.kind = kind::PAGE;
    page.address = copy.next;
    if kernel::read_user(&mut page.bytes, copy.next) {
        entry.submit(BPF_RB_NO_WAKEUP.into());
        copy.sent += 1;
    } else {
        entry.discard(BPF_RB_NO_WAKEUP.into());
        if copy.end == 0 {
            return 1;
        }
        // The rest of the processor's page is missing too.
        copy.next |= 4096 - PAGE_BYTES as u64;
    }
    copy.next += PAGE_BYTES as u64;
    i64::from(copy.sent >= MOST_PAGES_SENT || (copy.end != 0 && copy.next > copy.end))
}
