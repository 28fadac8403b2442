//! The calls that have been entered and have not returned, and how a new call relates to them.
//!
//! A call that begins while another is pending may be the allocator calling itself, as `realloc`
//! calls `malloc`, and is then not counted. But the pending one may also have left by `longjmp`, been
//! interrupted by a signal, or switched to another coroutine. The stack tells which.

use heaptrace_common::probe::Cookie;
use heaptrace_common::rule::{ADDRESS_BITS, Base, Registers, Step, rule_space};
use heaptrace_common::state::recording;

use crate::maps::{self, PARKED_CALLS, borrow, config, count, load};
use crate::thread::{Thread, Traced};
use crate::{arch, kernel, returns, walk};

/// A call between its entry and its result.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Pending {
    /// The stack pointer at entry, or zero when no call is pending.
    pub sp: u64,
    pub fp: u64,
    /// The address of the probe that saw it begin.
    pub probe: u64,
    /// Zero if it had a return probe from the start, which tells that.
    pub return_address: u64,
    /// The `sp` of the call that was parked to make way for this one, or zero.
    pub outer_sp: u64,
    pub generation: u64,
    pub time_ns: u64,
    pub cookie: Cookie,
    pub size: u64,
    pub count: u64,
    pub block: u64,
    pub out: u64,
    /// The result of an allocation made inside this one.
    pub inner_result: u64,
    pub set_aside: u32,
    /// The filters and the sampler have already accepted the call.
    pub accepted: u32,
    /// It has a return probe.
    pub armed: u32,
    /// Its thread has counted other calls meanwhile.
    pub suspended: u32,
}

/// What a new call is to the thread's pending one.
#[repr(u64)]
#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    /// There is none, or it is on hold and may go on later.
    Apart,
    Nested,
    /// Nested, and it will return straight to the pending call's caller.
    TailCall,
    /// It shows that the pending call will never return.
    Abandons,
}

/// A walk from a new call towards the pending one.
#[repr(C)]
pub struct Search {
    at: Registers,
    space: u64,
    trampoline: u64,
    /// A [`Relation`], or one of the two below.
    outcome: u64,
}

const UNDECIDED: u64 = 4;
const NO_RULE: u64 = 5;

/// Of a function that has just been entered, or is about to return.
#[inline(always)]
pub fn return_address(at: &Registers) -> u64 {
    if arch::LR.is_some() { at.lr } else { kernel::user_word(at.sp).unwrap_or(0) }
}

/// `block` is what the new call frees or resizes.
#[inline(always)]
pub fn relate(traced: &mut Traced, cookie: Cookie, block: u64) -> Relation {
    if traced.thread.call.sp == 0 { Relation::Apart } else { relate_to_pending(traced, cookie, block) }
}

#[inline(never)]
fn relate_to_pending(traced: &mut Traced, cookie: Cookie, block: u64) -> Relation {
    // While a trace is off only resizes keep their probes, so another call's end may never be seen.
    let (control, call) = (&traced.control, &traced.thread.call);
    let was_never_off =
        call.generation == load(&control.generation) && load(&control.recording) == recording::ALL;
    if !was_never_off && call.cookie.block().index().is_none() {
        close(traced);
        return Relation::Apart;
    }
    let thread = &*traced.thread;
    let (call, at, trampoline) = (&thread.call, &thread.record.head.registers, returns::trampoline(thread));
    // On x86_64 a pending call's return address stays where the call put it.
    let returns_to = if arch::LR.is_some() { at.lr } else { kernel::user_word(call.sp).unwrap_or(0) };
    let is_hijacked = returns_to == trampoline && trampoline != 0;
    let is_intact = is_hijacked || (call.armed == 0 && returns_to == call.return_address);
    if arch::LR.is_none() && !is_intact {
        return Relation::Abandons;
    }
    if at.sp > call.sp {
        let is_left = call.armed != 0 && returns::has_been_left(thread, call.sp);
        return if is_left { Relation::Abandons } else { Relation::Apart };
    }
    if cookie.has(Cookie::IN_FRAME) {
        // No walk can start from here. The free that matters is that of a resize's own block.
        return if block == call.block { Relation::Nested } else { Relation::Apart };
    }
    if at.sp == call.sp {
        let has_jumped = is_hijacked || (is_intact && at.pc != call.probe);
        return if has_jumped { Relation::TailCall } else { Relation::Abandons };
    }
    search(traced, trampoline)
}

/// Walks up from a deeper call, to see whether the pending one is among its callers.
#[inline(always)]
fn search(traced: &mut Traced, trampoline: u64) -> Relation {
    const MOST_FRAMES: u32 = 64;
    let mut thread = &mut *traced.thread;
    let entry = &thread.record.head.registers;
    let caller = Registers { pc: return_address(entry), sp: entry.sp + arch::RETURN_BYTES, fp: entry.fp, lr: 0 };
    let space = rule_space(load(&traced.process.space), load(&traced.control.generation));
    thread.search = Search { at: caller, space, trampoline, outcome: UNDECIDED };
    kernel::repeat(MOST_FRAMES, step, &mut thread);
    match load(&thread.search.outcome) {
        outcome if outcome == Relation::Nested as u64 => Relation::Nested,
        outcome if outcome == Relation::Abandons as u64 => Relation::Abandons,
        outcome if outcome == Relation::Apart as u64 || !seems_nested(thread) => Relation::Apart,
        outcome => {
            // A call that is counted teaches the collector its frames, and this one has to as well.
            if outcome == NO_RULE {
                thread.record.head.registers = thread.search.at;
                traced.begin(0, kernel::now(), 0);
                walk::attach_stack(traced);
            }
            Relation::Nested
        }
    }
}

#[inline(always)]
fn step(_: u32, thread: &mut &mut Thread) -> i64 {
    let Thread { search, call, .. } = &mut **thread;
    let caller_sp = call.sp + arch::RETURN_BYTES;
    search.outcome = if search.at.sp >= caller_sp {
        let is_its_frame = search.at.sp == caller_sp
            && (search.at.pc == call.return_address || search.at.pc == search.trampoline);
        (if is_its_frame { Relation::Nested } else { Relation::Abandons }) as u64
    } else {
        match walk::find_rule(search.space, search.at.pc) {
            None => NO_RULE,
            Some(rule) if rule.is(Base::Signal) => Relation::Apart as u64,
            Some(rule) if rule.is(Base::GuessedFp) => UNDECIDED,
            Some(rule) => match rule.step(&mut search.at, kernel::user_word) {
                Step::Caller => return 0,
                Step::Root => Relation::Apart as u64,
                Step::Stuck => UNDECIDED,
            },
        }
    };
    1
}

/// The best guess without unwind rules.
#[inline(always)]
fn seems_nested(thread: &Thread) -> bool {
    /// An allocator calls itself from close by, and the kernel's frame for a signal is larger.
    const NEAR: u64 = 1024;
    let (call, at) = (&thread.call, &thread.record.head.registers);
    // A program lies far below its libraries, and an allocator in one of those does not call into it.
    if call.probe.saturating_sub(thread.search.at.pc) > 1 << 40 {
        return false;
    }
    if arch::LR.is_none() {
        return call.sp - at.sp < NEAR;
    }
    // arm64 has no slot to check, but its functions keep frame records.
    let mut record = [at.fp, 0];
    (0..3).any(|_| {
        let fp = record[0];
        fp < call.sp
            && call.sp - at.sp < 4 * NEAR
            && kernel::read_user(&mut record, fp)
            && [call.return_address, thread.search.trampoline].contains(&(record[1] & ADDRESS_BITS))
    })
}

/// An open call can jump to another function, which then has the same stack pointer.
#[inline(always)]
fn key(traced: &Traced, sp: u64, is_open: bool) -> u64 {
    sp ^ traced.process.seed ^ u64::from(is_open)
}

#[inline(always)]
fn park(traced: &mut Traced, is_open: bool) {
    let call = if is_open { &traced.thread.open_call } else { &traced.thread.call };
    let key = key(traced, call.sp, is_open);
    if borrow(PARKED_CALLS.get_ptr_mut(key)).is_some_and(|earlier| earlier.cookie == call.cookie) {
        count!(unfinished_calls);
    }
    if PARKED_CALLS.insert(key, call, 0).is_err() {
        maps::count_loss(traced.control);
    }
}

#[inline(never)]
pub fn park_open(traced: &mut Traced) {
    park(traced, true);
}

/// Parks the thread's call, if it has one, and gives its stack pointer.
#[inline(always)]
pub fn suspend(traced: &mut Traced) -> u64 {
    let sp = traced.thread.call.sp;
    if sp != 0 {
        park_call(traced);
    }
    sp
}

#[inline(never)]
fn park_call(traced: &mut Traced) {
    traced.thread.call.suspended = 1;
    park(traced, false);
}

/// Deals with the open call whose place a new one takes.
#[inline(always)]
pub fn make_room_for_open(traced: &mut Traced, cookie: Cookie) {
    let (open, sp) = (&traced.thread.open_call, traced.thread.record.head.registers.sp);
    let is_waiting = open.sp != 0 && open.generation == load(&traced.control.generation);
    if config!(pool) == 0 && is_waiting && open.inner_result == 0 {
        if sp != open.sp {
            park_open(traced);
        } else if cookie == open.cookie {
            count!(unfinished_calls);
        }
    }
}

/// Ends the thread's call, and takes up the one that it interrupted.
#[inline(always)]
pub fn close(traced: &mut Traced) {
    traced.thread.call.sp = 0;
    if traced.thread.call.outer_sp != 0 {
        resume(traced);
    }
}

#[inline(never)]
fn resume(traced: &mut Traced) {
    let key = key(traced, traced.thread.call.outer_sp, false);
    if let Some(parked) = borrow(PARKED_CALLS.get_ptr_mut(key)) {
        traced.thread.call = *parked;
        let _ = PARKED_CALLS.remove(key);
    }
}

/// Finds the call that began with this stack pointer. True if it is now the thread's open call.
#[inline(always)]
pub fn find(traced: &mut Traced, by_return_probe: bool, entry_sp: u64) -> Option<bool> {
    let thread = &*traced.thread;
    if thread.call.sp == entry_sp {
        return (by_return_probe == (thread.call.armed != 0)).then_some(false);
    }
    if thread.open_call.sp == entry_sp && !by_return_probe && config!(pool) == 0 {
        return Some(true);
    }
    match unpark(traced, by_return_probe, entry_sp) {
        0 => None,
        found => Some(found == 2),
    }
}

/// Gives 1 if the call is now the thread's, 2 if it is its open call, and 0 if it was not parked.
#[inline(never)]
fn unpark(traced: &mut Traced, by_return_probe: bool, entry_sp: u64) -> u64 {
    let mut key = key(traced, entry_sp, false);
    let mut found = borrow(PARKED_CALLS.get_ptr_mut(key));
    let is_open = found.is_none();
    if is_open {
        key ^= 1;
        found = borrow(PARKED_CALLS.get_ptr_mut(key));
    }
    let Some(parked) = found.filter(|parked| by_return_probe == (parked.armed != 0)) else { return 0 };
    // A parked call may have been abandoned, and this be the end of one that was not wanted.
    let at = Registers { sp: entry_sp, ..traced.thread.record.head.registers };
    let is_it = by_return_probe || {
        let returns_to = return_address(&at);
        returns_to == parked.return_address || returns_to == returns::trampoline(traced.thread)
    };
    if !is_it {
        count!(unfinished_calls);
    } else if is_open {
        let open = &mut traced.thread.open_call;
        *open = Pending { inner_result: open.inner_result, ..*parked };
    } else {
        let outer_sp = suspend(traced);
        traced.thread.call = Pending { outer_sp, ..*parked };
    }
    let _ = PARKED_CALLS.remove(key);
    u64::from(is_it) << u64::from(is_open)
}
