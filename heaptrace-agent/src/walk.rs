//! Walks the stack by the rules that the collector has installed, as the probes do.
//!
//! The usual walk keeps only a hash. If that is new, or a rule is missing, a second walk keeps the frames.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heaptrace_common::event::{
    self, CUT_SHORT, Call, Header, PAGE_BYTES, PAGE_LIFE_BITS, SHORT_COPY_BYTES, ending, flag, kind,
};
use heaptrace_common::python::{self as records, native_depth};
use heaptrace_common::rule::{Base, Rule, Step, rule_key};
use heaptrace_common::runtime::is_special;
use heaptrace_common::{MAX_FRAMES, mix};

use crate::calls::Traced;
use crate::linux::{self, BlockedSignals, PAGE};
use crate::lock::{Guard, Lock};
use crate::python;
use crate::ring::words;
use crate::session::Session;
use crate::stack::Stack;

/// Too large for a signal handler's stack, or for each thread to have.
struct Scratch {
    frames: [u64; MAX_FRAMES],
    python: [records::Frame; MAX_FRAMES],
}

// SAFETY: it has only numbers.
static SCRATCH: [Lock<Scratch>; 32] = [const { Lock::new(unsafe { core::mem::zeroed() }) }; 32];

/// Makes sure that the collector has the stack, and names it in the event. No handler's call may come between an
/// unfinished stack and its event, so the caller keeps the result until it has sent that.
#[inline(always)]
pub fn attach_stack(traced: &Traced, event: &mut Call) -> Option<BlockedSignals> {
    traced.session.tell_of_new_code(traced.thread, event.header.time_ns);
    let (head, _) = walk(traced, event.header, |_, _| {}, |_, _| {});
    event.stack = head.hash;
    let is_known =
        head.ending != ending::UNFINISHED && sent(traced.session, head.hash).load(Acquire) == head.hash;
    (!is_known).then(|| send_stack(traced, event))
}

/// Holds the hash of a stack or a code object that the collector has.
#[inline(always)]
pub fn sent(session: &Session, hash: u64) -> &AtomicU64 {
    &session.channel.sent[(hash >> 32) as usize % session.channel.sent.len()]
}

/// Also gives the number of Python's frames, and how they end.
#[inline(always)]
fn walk(
    traced: &Traced,
    header: Header,
    keep: impl FnMut(usize, u64),
    keep_python: impl FnMut(usize, records::Frame),
) -> (event::Stack, Option<(usize, u32)>) {
    let (has_python, limit) = (python::is_there(traced.session), traced.session.settings.stack_depth);
    let limit = (if has_python { native_depth(limit) } else { limit } as usize).min(MAX_FRAMES);
    let mut head = walk_native(traced, header.kind == kind::FREE, limit, keep);
    let python = if has_python { python::walk(traced, header, &mut head.hash, keep_python) } else { None };
    head.header = Header { kind: kind::STACK, flags: 0, ..header };
    head.hash = mix(mix(head.hash, head.depth.into()), head.ending.into()) | 1;
    (head, python)
}

/// It is a function of its own, so that its loop has the registers to itself.
#[inline(never)]
fn walk_native(
    traced: &Traced,
    is_free: bool,
    limit: usize,
    mut keep: impl FnMut(usize, u64),
) -> event::Stack {
    let Traced { session, thread, .. } = *traced;
    let channel = session.channel;
    let (mut at, space) = (traced.frame.caller(), session.space.load(Relaxed));
    let stack = Stack::new(thread, at.sp as usize);
    let (mut depth, mut hash, mut guessed) = (0, mix(space, session.seed), false);
    if is_free {
        // The stack of a free starts inside the function.
        let inside = (traced.hook.address as u64 & !1) + 2;
        keep(0, inside);
        (depth, hash) = (1, mix(hash, inside));
    }
    let ending = loop {
        if depth >= limit {
            break ending::DEPTH;
        }
        keep(depth, at.pc);
        let (key, _) = rule_key(space, at.pc);
        hash = hash.rotate_left(23).wrapping_mul(5) ^ key;
        // A stack is often the last one again. The processor then goes on without waiting for the lookup.
        let [check, remembered] = &thread.rules[depth % thread.rules.len()];
        depth += 1;
        let mut rule = remembered.get();
        if check.get() ^ rule != key {
            rule = channel.rule(key).unwrap_or(0);
            // The collector alone reads the frames of a JIT.
            if rule == 0 || is_special(Rule(rule)) {
                break ending::UNFINISHED;
            }
            if Rule(rule) != Rule::STUCK {
                check.set(key ^ rule);
                remembered.set(rule);
            }
        }
        if stack.quick_step(Rule(rule), &mut at) {
            continue;
        }
        if Rule(rule) == Rule::ROOT {
            break ending::ROOT;
        }
        guessed |= Rule(rule).is(Base::GuessedFp);
        match stack.step(Rule(rule), at) {
            (Step::Caller, caller) => at = caller,
            (Step::Root, _) => break ending::ROOT,
            (Step::Stuck, _) => break ending::STUCK,
        }
    };
    event::Stack {
        hash,
        space,
        registers: at,
        depth: depth as u32,
        ending,
        guessed: guessed.into(),
        ..Default::default()
    }
}

fn scratch() -> Guard<'static, Scratch> {
    let pid = linux::pid();
    SCRATCH.iter().find_map(|lock| lock.try_lock(pid)).unwrap_or_else(|| SCRATCH[0].lock())
}

#[cold]
#[inline(never)]
fn send_stack(traced: &Traced, event: &mut Call) -> BlockedSignals {
    let (session, blocked) = (traced.session, BlockedSignals::new());
    session.look_for_new_code(traced.thread, event.header.time_ns);
    let Scratch { frames, python } = &mut *scratch();
    let (mut head, runtime) = walk(
        traced,
        event.header,
        |index, pc| frames[index % MAX_FRAMES] = pc,
        |index, frame| python[index % MAX_FRAMES] = frame,
    );
    let send = |head: &event::Stack| {
        runtime.is_none_or(|(count, ending)| {
            let header = Header { kind: records::FRAMES, ..head.header };
            let frames = bytemuck::cast_slice(&python[..count.min(MAX_FRAMES)]);
            session.send_parts(words(&records::Frames { header, ending: ending.into() }), frames)
        }) && session.send_parts(words(head), &frames[..(head.depth as usize).min(MAX_FRAMES)])
    };
    event.stack = head.hash;
    if head.ending == ending::UNFINISHED {
        let is_sent = send_pages(traced, &head).is_some_and(|end| send(&event::Stack { hash: end, ..head }));
        session.wake();
        if is_sent {
            event.header.flags |= flag::UNFINISHED_STACK;
            return blocked;
        }
        head.ending = ending::LOST;
    }
    // The mark comes after the record, so a thread that sees it sends its event after the record too.
    if send(&head) {
        sent(session, head.hash).store(head.hash, Release);
    }
    blocked
}

/// Sends what has changed of the stack from where the walk stopped, and gives the end of the copy.
fn send_pages(traced: &Traced, head: &event::Stack) -> Option<u64> {
    const LONGEST_COPY_BYTES: usize = 32 << 20;
    const WORDS: usize = PAGE_BYTES / 8;
    let (session, sp) = (traced.session, head.registers.sp as usize);
    let own_end = Stack::new(traced.thread, traced.frame.caller().sp as usize).end_from(sp);
    let is_short = own_end.is_none() || session.channel.short_copies.load(Relaxed) != 0;
    let start = sp & !(PAGE_BYTES - 1);
    let limit = start.saturating_add(if is_short { SHORT_COPY_BYTES as usize } else { LONGEST_COPY_BYTES });
    let header = Header { kind: kind::PAGE, ..head.header };
    let salt = mix(mix(0, header.tid.into()), header.time_ns >> PAGE_LIFE_BITS);
    let mut address = start;
    while address < limit.min(own_end.unwrap_or(limit)) {
        if (address == start || address.is_multiple_of(PAGE)) && !linux::is_readable(address) {
            break;
        }
        // SAFETY: the page has just been found readable.
        let word = |index: usize| unsafe { (address as *const u64).add(index).read_volatile() };
        let contents = (0..WORDS).fold(0u64, |sum, index| sum.rotate_left(23).wrapping_mul(5) ^ word(index));
        // A thread's page always has the same slot, so the slot never vouches for an older copy of it.
        let slot = (address / PAGE_BYTES).wrapping_add(mix(0, header.tid.into()) as usize);
        let copied = &session.channel.copied[slot % session.channel.copied.len()];
        let mark = mix(mix(salt, address as u64), contents);
        if copied.load(Relaxed) != mark {
            let &[a, b, c] = words(&header) else { return None };
            let first = [a, b, c, address as u64];
            session
                .send(first.len() + WORDS, |at| first.get(at).copied().unwrap_or_else(|| word(at - 4)))
                .then_some(())?;
            copied.store(mark, Relaxed);
        }
        address += PAGE_BYTES;
    }
    Some(address as u64 + if address >= limit && own_end.is_some() { CUT_SHORT } else { 0 })
}
