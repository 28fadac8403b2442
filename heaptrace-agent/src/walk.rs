//! Walks the stack by the rules that the collector has installed, as the probes do.
//!
//! The usual walk keeps only a hash. If that is new, or a rule is missing, a second walk keeps the frames.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heaptrace_common::event::{
    self, CUT_SHORT, Call, Header, PAGE_BYTES, PAGE_LIFE_BITS, SHORT_COPY_BYTES, ending, flag, kind,
};
use heaptrace_common::python::{self as records, native_depth};
use heaptrace_common::rule::{Base, Registers, Rule, Step, rule_key};
use heaptrace_common::runtime::{Goroutine, is_special};
use heaptrace_common::{MAX_FRAMES, mix};

use crate::linux::{self, BlockedSignals, PAGE};
use crate::lock::{Guard, Lock};
use crate::python;
use crate::session::{Session, Traced, words};
use crate::stack::Stack;
use crate::walk_cache::{CachedWalk, Dependencies};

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
    let session = traced.session;
    session.tell_of_new_code(traced.thread, event.header.time_ns);
    let start = Start::new(traced, event.header);
    let context = start.hash ^ start.limit as u64;
    let cached = CachedWalk::new(session.channel, start.stack, &start.at, context);
    if let Some(mut hash) =
        cached.as_ref().and_then(CachedWalk::look_up).or_else(|| hash_native(traced, &start, cached))
    {
        if start.has_python {
            python::walk(traced, &event.header, &mut hash, |_, _| {});
        }
        event.stack = hash | 1;
        if session.channel.sent(event.stack).load(Acquire) == event.stack {
            return None;
        }
    }
    Some(send_stack(traced, event))
}

/// Where a walk begins.
struct Start {
    at: Registers,
    stack: Stack,
    space: u64,
    hash: u64,
    /// The stack of a free starts inside the function.
    inside: Option<u64>,
    limit: usize,
    has_python: bool,
}

impl Start {
    #[inline(always)]
    fn new(traced: &Traced, header: Header) -> Self {
        let (session, at) = (traced.session, traced.frame.caller());
        let (has_python, depth) = (python::is_there(session), session.settings.config.stack_depth);
        let space = session.space.load(Relaxed);
        let inside = (header.kind == kind::FREE).then_some((traced.hook.address as u64 & !1) + 2);
        Self {
            at,
            stack: Stack::new(traced.thread, at.sp as usize),
            space,
            hash: mix(space ^ inside.unwrap_or(0), session.seed),
            inside,
            limit: (if has_python { native_depth(depth) } else { depth } as usize).min(MAX_FRAMES),
            has_python,
        }
    }
}

/// `None` if a rule is missing.
#[inline(never)]
fn hash_native(traced: &Traced, start: &Start, cached: Option<CachedWalk>) -> Option<u64> {
    let mut dependencies = Dependencies::new();
    let head = walk_native(traced.session, start, &mut dependencies, |_, _| {});
    if head.ending == ending::UNFINISHED {
        return None;
    }
    cached.inspect(|cached| cached.keep(&dependencies, head.hash));
    Some(head.hash)
}

#[inline(always)]
fn walk_native(
    session: &Session,
    start: &Start,
    dependencies: &mut Dependencies,
    mut keep: impl FnMut(usize, u64),
) -> event::Stack {
    let Start { mut at, mut stack, space, mut hash, .. } = *start;
    let (mut depth, mut guessed) = (usize::from(start.inside.is_some()), false);
    start.inside.inspect(|inside| keep(0, *inside));
    let ending = loop {
        if depth >= start.limit {
            break ending::DEPTH;
        }
        keep(depth, at.pc);
        let (key, _) = rule_key(space, at.pc);
        (depth, hash) = (depth + 1, hash.rotate_left(23).wrapping_mul(5) ^ key);
        let mut rule = session.channel.bucket(key).find(key).unwrap_or(Rule(0));
        if let Some(places) = stack.quick_step(rule, &mut at) {
            dependencies.step(rule, places);
            continue;
        }
        if rule == Rule::ROOT {
            break ending::ROOT;
        }
        dependencies.invalidate();
        if let Some(goroutine) = Goroutine::of(rule) {
            let Some(sp) = stack.enter(goroutine, at.sp) else { break ending::STUCK };
            (at.sp, rule) = (sp, goroutine.step());
        }
        // The collector alone reads the frames of a JIT.
        if rule.0 == 0 || is_special(rule) {
            break ending::UNFINISHED;
        }
        guessed |= rule.is(Base::GuessedFp);
        match stack.step(rule, at) {
            (Step::Caller, caller) => at = caller,
            (Step::Root, _) => break ending::ROOT,
            (Step::Stuck, _) => break ending::STUCK,
        }
    };
    let hash = mix(mix(hash, depth as u64), ending.into());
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
    SCRATCH.iter().find_map(Lock::try_lock).unwrap_or_else(|| SCRATCH[0].lock())
}

#[cold]
#[inline(never)]
fn send_stack(traced: &Traced, event: &mut Call) -> BlockedSignals {
    let (session, blocked) = (traced.session, BlockedSignals::new());
    session.look_for_new_code(traced.thread, event.header.time_ns);
    let Scratch { frames, python } = &mut *scratch();
    let start = Start::new(traced, event.header);
    let mut head =
        walk_native(session, &start, &mut Dependencies::new(), |index, pc| frames[index % MAX_FRAMES] = pc);
    let keep = |index, frame| python[index % MAX_FRAMES] = frame;
    let runtime =
        start.has_python.then(|| python::walk(traced, &event.header, &mut head.hash, keep)).flatten();
    (head.header, head.hash) = (Header { kind: kind::STACK, flags: 0, ..event.header }, head.hash | 1);
    let send = |head: &event::Stack| {
        runtime.is_none_or(|(count, ending)| {
            let header = Header { kind: records::FRAMES, ..head.header };
            let frames = bytemuck::cast_slice(&python[..count.min(MAX_FRAMES)]);
            session.send_parts(words(&records::Frames { header, ending }), frames)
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
        session.channel.sent(head.hash).store(head.hash, Release);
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
