//! A process's part in a trace, and the switches that every call reads.

mod doorbell;
mod join;

use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use heaptrace_common::preload::{CODE_CHANGED, Channel, LEFT, Lobby, Ring, Settings};
use heaptrace_common::state::recording;

pub use self::join::construct;
use crate::linux::elf::{self, LOADING};
use crate::linux::{self, Segment};
use crate::ring::words;
use crate::thread::{self, Thread};
use crate::{log, set};

/// A thread may still use one that is over. Its memory is then zeros, or the next session's, and never unmapped.
pub struct Session {
    /// Never zero, and not that of the parent's.
    pub number: u32,
    pub settings: Settings,
    pub lobby: &'static Lobby,
    pub channel: &'static Channel,
    pub ring: Ring<'static>,
    pub set: Option<&'static set::Ways>,
    /// Not zero, until a fork.
    own_mark: &'static AtomicU32,
    pub seed: u64,
    /// What rules are filed under.
    pub space: AtomicU64,
    /// How often the loader was seen at work, and how much of that heaptrace has been told.
    changes: AtomicU32,
    told_changes: AtomicU32,
    told_ns: AtomicU64,
    tickets: AtomicU32,
    unwatched_loads: AtomicU32,
}

static NEVER_RUNG: AtomicU32 = AtomicU32::new(1);
/// Calls go straight to the allocator while the doorbell has been rung as often as `HEARD`.
static RINGS: AtomicPtr<AtomicU32> = AtomicPtr::new(from_ref(&NEVER_RUNG).cast_mut());
static HEARD: AtomicU32 = AtomicU32::new(0);
/// A session is taken to go on while the doorbell has been rung as often as this.
static SERVED_AT: AtomicU32 = AtomicU32::new(1);
static CURRENT: AtomicPtr<Session> = AtomicPtr::new(null_mut());
/// The current session's number if it samples by bytes. No thread has this one.
static SAMPLING: AtomicU32 = AtomicU32::new(u32::MAX);
/// Its channel, if most frees are of no interest.
static FILTER: AtomicPtr<Channel> = AtomicPtr::new(null_mut());

#[inline(always)]
pub fn rings() -> u32 {
    // SAFETY: a doorbell is never detached.
    unsafe { (*RINGS.load(Relaxed)).load(Relaxed) }
}

#[inline(always)]
pub fn is_idle(rings: u32) -> bool {
    rings == HEARD.load(Relaxed)
}

/// Otherwise another heaptrace may be asking, since the session's own has ended or been killed.
#[inline(always)]
pub fn is_undisturbed(rings: u32) -> bool {
    rings == SERVED_AT.load(Relaxed)
}

#[inline(always)]
pub fn skips_block(size: usize) -> bool {
    let thread = thread::this();
    let (left, size) = (thread.bytes_until_sample.get(), size.max(1));
    let skips = size < left && thread.session.get() == SAMPLING.load(Relaxed) && elf::loader_state() == 0;
    if skips {
        thread.bytes_until_sample.set(left - size);
    }
    skips
}

#[inline(always)]
pub fn skips_free(block: usize) -> bool {
    // SAFETY: see `Session`.
    let filter = unsafe { FILTER.load(Relaxed).as_ref() };
    filter.is_some_and(|channel| !set::may_hold(channel, block)) && elf::loader_state() == 0
}

#[inline(always)]
pub fn current() -> Option<&'static Session> {
    // SAFETY: see `Session`.
    match unsafe { CURRENT.load(Acquire).as_ref() } {
        Some(session)
            if session.own_mark.load(Relaxed) != 0 && session.is_on() && is_undisturbed(rings()) =>
        {
            Some(session)
        }
        _ if is_idle(rings()) || log::is_on() => None,
        _ if doorbell::was_rung_for_another() => None,
        _ => join::settle(),
    }
}

impl Session {
    #[inline(always)]
    fn is_on(&self) -> bool {
        self.lobby.recording.load(Relaxed) != recording::NOTHING && self.channel.is_closed.load(Relaxed) == 0
    }

    /// Also ends the session if heaptrace has been killed.
    pub fn is_served(&self) -> bool {
        if matches!(linux::segment(self.settings.lifeline), Segment::Gone) {
            self.channel.is_closed.store(LEFT, Relaxed);
        }
        self.is_on()
    }

    /// Every call that may be the loader's comes here.
    #[inline(always)]
    pub fn watch_loader(&self) {
        let state = elf::loader_state();
        if state != 0 {
            self.changes.fetch_add(1, Relaxed);
            if state != LOADING {
                self.space.fetch_add(1 << 48, Relaxed);
            }
        }
    }

    /// For before a stack is walked.
    #[inline(always)]
    pub fn tell_of_new_code(&self, thread: &Thread, now_ns: u64) {
        const AT_MOST_EVERY_NS: u64 = 20_000_000;
        let wanted = &self.channel.wants_code;
        if wanted.load(Relaxed) != 0 && now_ns > self.told_ns.load(Relaxed) + AT_MOST_EVERY_NS {
            wanted.store(0, Relaxed);
            self.changes.fetch_add(1, Relaxed);
        }
        let changes = self.changes.load(Relaxed);
        if changes != self.told_changes.load(Acquire) && elf::loader_state() == 0 {
            self.tell(thread, changes);
        }
    }

    /// For when a stack is new.
    pub fn look_for_new_code(&self, thread: &Thread, now_ns: u64) {
        let loads = elf::loads_unwatched();
        if self.unwatched_loads.swap(loads, Relaxed) != loads {
            self.changes.fetch_add(1, Relaxed);
            self.tell_of_new_code(thread, now_ns);
        }
    }

    /// heaptrace reads the mappings and their files while the thread waits, since both may soon be gone.
    #[cold]
    fn tell(&self, thread: &Thread, changes: u32) {
        let (now_ns, ticket) = (linux::now_ns(), self.tickets.fetch_add(1, Relaxed) + 1);
        if !self.send_parts(words(&self.header(thread, CODE_CHANGED, now_ns)), &[ticket.into()]) {
            return;
        }
        self.told_ns.store(now_ns, Relaxed);
        self.told_changes.store(changes, Release);
        let answer = &self.channel.acknowledged;
        self.wait_until(|| answer.load(Acquire) >= ticket, |_| linux::wait(answer, ticket - 1, 10_000_000));
    }
}
