//! Records the calls that a gate chooses, in a process that heaptrace has copied the library into.
//!
//! No loader has seen this copy. So nothing here may use a thread-local variable or a function of libc, and each call
//! borrows a slot in place of its thread's variables.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::gate::{NESTING_BYTES, Note, UNDER_WAY, state};
use heaptrace_common::mix;
use heaptrace_common::preload::{self, Channel, ControlBlock, LEFT, Ring, Settings};
use heaptrace_common::probe::Cookie;
use heaptrace_common::recorder::{ABANDONED_AFTER_NS, CHANNEL, Locks, RING, RING_WORDS, SLOTS, Setup};
use heaptrace_common::shared::volatile;
use heaptrace_common::state::recording;

use crate::arch::{self, Frame};
use crate::hooks::Hook;
use crate::linux::{self, clock};
use crate::session::{CodeChanges, Session, Traced};
use crate::stack::{self, Stack};
use crate::thread::Thread;
use crate::walk;

struct Slot {
    /// The trace and the process that `session` is for. Zero while there is none.
    key: u64,
    session: MaybeUninit<Session>,
    /// The thread pointer that `thread` is for, and the kernel's tick when that was last checked.
    owner: (usize, u32),
    thread: Thread,
    /// heaptrace's heartbeat, and since when it has had that value.
    beat: (u32, u64),
}

struct Slots([UnsafeCell<Slot>; SLOTS]);

// SAFETY: a slot is used only under its lock.
unsafe impl Sync for Slots {}

// SAFETY: zeros are valid in every field.
static ALL: Slots = unsafe { core::mem::zeroed() };

/// A block alone is about to be freed. With a note, it is about to be resized. A note alone is that of a call which has
/// returned.
///
/// # Safety
/// The addresses in `setup` must be mapped as it says, and `note` must be null or a frame of the gate.
#[unsafe(no_mangle)]
unsafe extern "C" fn heaptrace_record(block: usize, note: *mut Note, setup: &Setup) {
    let token = volatile(&setup.token);
    if token == 0 {
        return;
    }
    let shared = setup.shared as usize;
    // SAFETY: they are never unmapped, and any bits are valid in them.
    let (control, channel, locks) = unsafe {
        let channel = (shared + CHANNEL as usize) as *const Channel;
        (&*(shared as *const ControlBlock), &*channel, &*(setup.locks as usize as *const Locks))
    };
    if channel.is_closed.load(Relaxed) == LEFT {
        return go_idle(setup);
    }
    if control.recording.load(Acquire) == recording::NOTHING {
        return;
    }
    if locks.pid.0.load(Relaxed) == 0 {
        locks.pid.0.store(linux::pid(), Relaxed);
    }
    let (pid, pointer) = (locks.pid.0.load(Relaxed), arch::thread_pointer());
    let Some(index) = lock(&locks.slots, pointer).or_else(|| wait_for_slot(locks, control, pointer)) else {
        channel.lost_events.fetch_add(1, Relaxed);
        return;
    };
    // SAFETY: the lock is held.
    let slot = unsafe { &mut *ALL.0[index].get() };
    if slot.key != mix(token, pid.into()) | 1 {
        slot.join(setup, control, channel, locks, pid);
    }
    if slot.key != 0 {
        let tick = clock::tick();
        if slot.owner != (pointer, tick) {
            slot.refresh(setup, (pointer, tick));
        }
        // SAFETY: a slot with a key has a session. The caller vouches for the note.
        let (session, note) = unsafe { (slot.session.assume_init_ref(), note.as_mut()) };
        session.space.store(volatile(&setup.space), Relaxed);
        record(session, &slot.thread, block, note);
    }
    locks.slots[index].0.store(0, Release);
}

#[inline(always)]
fn lock(slots: &[preload::CacheAligned<AtomicUsize>; SLOTS], pointer: usize) -> Option<usize> {
    let first = (mix(0, pointer as u64) >> 40) as usize;
    let is_won = |index: &usize| slots[*index].0.compare_exchange(0, pointer, Acquire, Relaxed).is_ok();
    (first..first + SLOTS).map(|index| index % SLOTS).find(is_won)
}

/// The calls that have the slots may be waiting for room in the ring.
#[cold]
fn wait_for_slot(locks: &Locks, control: &ControlBlock, pointer: usize) -> Option<usize> {
    let (begun, settings): (_, Settings) = (clock::now_ns(), preload::load(&control.settings));
    loop {
        let waited = clock::now_ns() - begun;
        if waited > settings.timeout_ns || control.wakeup.0.is_stalled.load(Relaxed) != 0 {
            return None;
        }
        linux::back_off(waited);
        if let Some(index) = lock(&locks.slots, pointer) {
            return Some(index);
        }
    }
}

#[cold]
fn go_idle(setup: &Setup) {
    for address in (setup.choosers[0]..setup.choosers[1]).step_by(8) {
        // SAFETY: the words are the gate's, which accepts any bits in them.
        let word = unsafe { &*(address as usize as *const AtomicU64) };
        if word.load(Relaxed) != 0 {
            word.store(0, Relaxed);
        }
    }
}

impl Slot {
    /// A child that is not followed gets no session.
    #[cold]
    fn join(
        &mut self,
        setup: &Setup,
        control: &'static ControlBlock,
        channel: &'static Channel,
        locks: &'static Locks,
        pid: u32,
    ) {
        let settings: Settings = preload::load(&control.settings);
        (self.key, self.owner, self.beat) = (0, (0, 0), (0, 0));
        if settings.token != setup.token {
            return;
        }
        if pid != settings.first_pid && settings.config.follow_forks == 0 {
            control.children_left_out.store(1, Relaxed);
            return go_idle(setup);
        }
        clock::set(setup.clock as usize);
        let _ = locks.since_ns.compare_exchange(0, clock::now_ns(), Relaxed, Relaxed);
        let ring = (setup.shared + RING) as usize as *const AtomicU64;
        self.key = mix(settings.token, pid.into()) | 1;
        self.session.write(Session {
            number: 0,
            pid,
            settings,
            control,
            channel,
            // SAFETY: the ring follows the channel.
            ring: Ring::new(unsafe { core::slice::from_raw_parts(ring, RING_WORDS) }),
            set: None,
            unforked: &locks.pid.0,
            seed: mix(self.key, locks.since_ns.load(Relaxed)),
            space: AtomicU64::new(0),
            code: CodeChanges::default(),
        });
    }

    /// A new thread can have the pointer of one that has ended, so its id is asked for again at each tick.
    #[cold]
    fn refresh(&mut self, setup: &Setup, owner: (usize, u32)) {
        // SAFETY: the slot has a key.
        let (session, tid) = (unsafe { self.session.assume_init_ref() }, linux::tid());
        if (self.owner.0, self.thread.tid.get()) != (owner.0, tid) {
            self.thread.tid.set(tid);
            self.thread.stack_start.set((0, false));
        }
        if tid == session.settings.first_pid {
            stack::set_first(setup.first_stack[0] as usize..setup.first_stack[1] as usize);
        }
        self.owner = owner;
        let (beat, now_ns) = (session.control.wakeup.0.heartbeat.load(Relaxed), clock::now_ns());
        if beat != self.beat.0 || self.beat.1 == 0 {
            self.beat = (beat, now_ns);
        } else if now_ns - self.beat.1 > ABANDONED_AFTER_NS {
            session.channel.is_closed.store(LEFT, Relaxed);
        }
    }
}

#[inline(always)]
fn record(session: &Session, thread: &Thread, block: usize, note: Option<&mut Note>) {
    let Some(note) = note else {
        let traced = Traced { session, thread, hook: &Hook::NONE, cookie: Cookie(0), frame: &Frame::NONE };
        return traced.send(&traced.begin(kind::FREE, block), Call::UP_TO_ADDRESS);
    };
    if block == 0 {
        return finish(session, thread, note);
    }
    // Where every block counts as being in the set, one function's resize through another would set it aside twice.
    let end = core::ptr::from_mut(note).expose_provenance() + size_of::<Note>();
    if is_nested(Stack::new(thread, end), end) {
        note.state = 0;
        return;
    }
    // The resize must end under the id that it began with.
    note.state |= u64::from(thread.tid.get()) << 32;
    let traced = Traced { session, thread, hook: &Hook::NONE, cookie: Cookie(0), frame: &Frame::NONE };
    traced.send(&traced.begin(kind::SET_ASIDE, block), Call::UP_TO_ADDRESS);
}

#[inline(always)]
fn finish(session: &Session, thread: &Thread, note: &Note) {
    let (cookie, config, address) = (Cookie(note.cookie), &session.settings.config, note.address as usize);
    let end = core::ptr::from_ref(note).expose_provenance() + size_of::<Note>();
    let set_aside = note.state & state::SET_ASIDE != 0;
    let is_wanted = note.is_chosen(config.sample_bytes, config.sample_scale)
        && session.control.recording.load(Relaxed) == recording::ALL
        && !is_nested(Stack::new(thread, end), end);
    let (kind, is_unkept) = note.outcome(is_wanted, set_aside);
    if is_unkept {
        session.control.failures.fetch_add(1, Relaxed);
    }
    let Some(kind) = kind else { return };
    // SAFETY: a note ends as a frame does, and is longer.
    let frame = unsafe { &*((end - size_of::<Frame>()) as *const Frame) };
    let (traced, own_tid) =
        (Traced { session, thread, hook: &Hook::NONE, cookie: Cookie(0), frame }, thread.tid.get());
    if note.state >> 32 != 0 {
        thread.tid.set((note.state >> 32) as u32);
    }
    let mut event = traced.begin(kind, address);
    (event.size, event.old_address, event.count) = (note.size, note.block, 1);
    (event.header.function, event.header.flags) =
        (cookie.function(), if set_aside { flag::SETTLES } else { 0 });
    let _blocked = (kind == kind::ALLOC).then(|| walk::attach_stack(&traced, &mut event));
    if set_aside {
        traced.send(&event, Call::WHOLE)
    } else {
        traced.send(&event, Call::UP_TO_STACK)
    }
    thread.tid.set(own_tid);
}

/// Another of the gate's frames lies just above this one. A note is aligned as the stack is.
#[inline(always)]
fn is_nested(stack: Stack, sp: usize) -> bool {
    let end = stack.readable_end(NESTING_BYTES as usize);
    // SAFETY: the words have been found readable.
    let word = |address: usize| unsafe { (address as *const u64).read_volatile() };
    (sp..end.saturating_sub(7)).step_by(16).any(|address| word(address) ^ address as u64 == UNDER_WAY)
}
