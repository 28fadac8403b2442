//! Joins a trace, and leaves it. With no thread of its own, the library does so inside the program's calls.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use heaptrace_common::mix;
use heaptrace_common::preload::{
    self, ADMISSION_BYTES, Channel, Lobby, REFUSED, Ring, SESSION_KEY, SESSION_VARIABLE, Settings, VERSION,
};
use heaptrace_common::state::recording;

use super::{
    CURRENT, FILTER, HEARD, NEVER_RUNG, RINGS, SAMPLING, SERVED_AT, Session, current, doorbell, rings,
};
use crate::linux::{self, BlockedSignals, SEGMENT_ALIGNMENT, Segment, elf};
use crate::lock::Lock;
use crate::{hooks, log, python, set, stack, thread};

/// What only a thread that has the lock touches.
struct State {
    /// Zero until the library has started.
    pid: u32,
    own_mark: Option<&'static AtomicU32>,
    /// A fork wipes it too.
    own_pid: Option<&'static AtomicU32>,
    /// The address and the size of the room for a lobby and a channel.
    room: (usize, usize),
    /// The request that was answered last.
    request: u64,
    sessions: u32,
    allocators: [usize; 8],
    first_malloc: usize,
}

static STATE: Lock<State> = Lock::new(State {
    pid: 0,
    own_mark: None,
    own_pid: None,
    room: (0, 0),
    request: 0,
    sessions: 0,
    allocators: [0; _],
    first_malloc: 0,
});

struct Slots(UnsafeCell<[MaybeUninit<Session>; 8]>);

// SAFETY: a slot is written under the lock, eight sessions after its last use.
unsafe impl Sync for Slots {}

static SLOTS: Slots = Slots(UnsafeCell::new([const { MaybeUninit::uninit() }; 8]));

/// Runs once the libraries before this one have been constructed, and may have allocated.
pub fn construct() {
    extern "C" fn before_fork() {
        // A request that is waiting covers the child too.
        current();
    }
    extern "C" fn in_child() {
        let _blocked = BlockedSignals::new();
        let mut state = STATE.lock();
        state.own_mark.inspect(|mark| mark.store(0, Relaxed));
        state.own_pid.inspect(|pid| pid.store(linux::pid(), Relaxed));
        state.release(false);
    }
    linux::at_fork(before_fork, in_child);
    current();
}

/// Acts on whatever has changed: the start of the process, a fork, the end of a trace or a request for one.
#[cold]
pub fn settle() -> Option<&'static Session> {
    let _blocked = BlockedSignals::new();
    let mut state = STATE.lock();
    let (mut joined, is_start) = (None, state.pid == 0);
    if is_start {
        let mut variables = linux::environment()?;
        state.start()?;
        let name = SESSION_VARIABLE.as_bytes();
        match variables.find_map(|it| it.strip_prefix(name)?.strip_prefix(b"=")) {
            _ if linux::is_privileged() => {}
            Some(value) => joined = state.join_command(value),
            None if log::start(state.own_mark?) => return None,
            None => {}
        }
    }
    let is_forked = state.own_mark?.swap(1, Relaxed) == 0;
    if !is_forked && state.pid != linux::pid() {
        // A child of `vfork` must not decide for its parent, whose memory this is.
        return None;
    }
    state.pid = linux::pid();
    state.own_pid?.store(state.pid, Relaxed);
    let rings = rings();
    // SAFETY: see `Session`.
    match unsafe { CURRENT.load(Relaxed).as_ref() }.filter(|_| joined.is_none()) {
        Some(session) if !is_forked && session.is_served() => {
            SERVED_AT.store(rings, Relaxed);
            return Some(session);
        }
        Some(parents) if is_forked && parents.lobby.recording.load(Relaxed) != recording::NOTHING => {
            joined = state.open_channel(parents.lobby, parents.settings, true, false);
        }
        _ => {}
    }
    if let Some((session, id)) = joined {
        announce(session, id);
    }
    // A command's comes after its channel, or heaptrace would take it for a process that has to be asked.
    if is_start {
        doorbell::create(state.own_pid?);
        if let Some(doorbell) = doorbell::get().filter(|_| joined.is_some()) {
            listen_during_trace(&doorbell.rings, doorbell.rings.load(Acquire));
        }
    }
    if joined.is_none() {
        state.release(true);
        joined = state.answer_doorbell().inspect(|(session, id)| announce(session, *id));
    }
    joined.map(|(session, _)| session)
}

fn listen_during_trace(counter: &'static AtomicU32, rings: u32) {
    HEARD.store(rings.wrapping_sub(1), Relaxed);
    SERVED_AT.store(rings, Relaxed);
    RINGS.store(from_ref(counter).cast_mut(), Release);
}

/// Other threads find the session only once its first record is sent.
fn announce(session: &'static Session, id: i32) {
    let has_place = || {
        session.lobby.arrivals.iter().any(|it| it.compare_exchange(0, id as u32 + 1, AcqRel, Relaxed).is_ok())
    };
    if !has_place() {
        session.lobby.failures.fetch_add(1, Relaxed);
        session.channel.is_closed.store(1, Relaxed);
    }
    session.tell(thread::this(), 0);
    CURRENT.store(from_ref(session).cast_mut(), Release);
    if session.settings.sample_scale != 0 {
        SAMPLING.store(session.number, Relaxed);
    }
    if session.settings.selective != 0 || session.settings.track_free == 0 {
        FILTER.store(from_ref(session.channel).cast_mut(), Relaxed);
    }
}

type Joined = Option<(&'static Session, i32)>;

impl State {
    fn start(&mut self) -> Option<()> {
        let [own_mark, own_pid] = linux::words_wiped_on_fork()?;
        (self.own_mark, self.own_pid) = (Some(own_mark), Some(own_pid));
        self.own_mark?.store(1, Relaxed);
        self.pid = linux::pid();
        self.allocators = hooks::redirect_allocators();
        self.first_malloc = elf::find_anywhere(c"malloc").unwrap_or(0);
        linux::find_clock();
        elf::watch_loader();
        stack::start();
        python::find_functions();
        Some(())
    }

    fn join_command(&mut self, variable: &[u8]) -> Joined {
        let mut fields = core::str::from_utf8(variable).ok()?.split(':');
        let (id, token) = (fields.next()?.parse().ok()?, fields.next()?);
        let (lobby, settings) = match fields.next().and_then(|lifeline| lifeline.parse().ok()) {
            Some(lifeline) => self.enter_as_any_user(id, lifeline),
            None => self.enter(id),
        }?;
        let is_first = settings.first_pid == self.pid;
        (token.parse() == Ok(settings.token)).then(|| self.open_channel(lobby, settings, false, is_first))?
    }

    /// A program that runs as another user than heaptrace waits until the lobby is given to that user.
    fn enter_as_any_user(&mut self, id: i32, lifeline: i32) -> Option<(&'static Lobby, Settings)> {
        const LONGEST_WAIT_NS: u64 = 5_000_000_000;
        let mut request = None;
        let (begun, is_shut) = (linux::now_ns(), || matches!(linux::segment(id), Segment::NotOurs));
        let entered = loop {
            // The lobby may pass to this user, or on to another, at any moment.
            let (was_shut, entered, waited) = (is_shut(), self.enter(id), linux::now_ns() - begun);
            let is_hopeless = waited > LONGEST_WAIT_NS || matches!(linux::segment(lifeline), Segment::Gone);
            if entered.is_some() || is_hopeless || !(was_shut || is_shut()) {
                break entered;
            }
            if request.is_none() {
                // SAFETY: the kernel chooses the place.
                request = Some(unsafe { linux::create(SESSION_KEY, ADMISSION_BYTES, 0) }?);
            }
            linux::back_off(waited);
        };
        if let Some((_, at)) = request {
            // SAFETY: nothing has used it.
            unsafe { linux::unmap(at, ADMISSION_BYTES) };
        }
        entered
    }

    /// Goes idle unless the doorbell has a request for this process.
    fn answer_doorbell(&mut self) -> Joined {
        let counter = doorbell::get().map_or(&NEVER_RUNG, |doorbell| &doorbell.rings);
        let rings = counter.load(Acquire);
        for slot in doorbell::get().into_iter().flat_map(|doorbell| &doorbell.requests) {
            let request = slot.load(Acquire);
            if request >> 32 != u64::from(self.pid) || request == self.request {
                continue;
            }
            self.request = request;
            let Some((lobby, settings)) = self.enter(request as i32) else {
                let _ = slot.compare_exchange(request, request | REFUSED, Relaxed, Relaxed);
                continue;
            };
            if let Some(joined) = self.open_channel(lobby, settings, false, true) {
                listen_during_trace(counter, rings);
                return Some(joined);
            }
        }
        self.release(true);
        HEARD.store(rings, Relaxed);
        RINGS.store(from_ref(counter).cast_mut(), Release);
        None
    }

    /// Attaches a lobby at the start of a room that is large enough for its channel.
    fn enter(&mut self, id: i32) -> Option<(&'static Lobby, Settings)> {
        const _: () = assert!(size_of::<Lobby>() <= SEGMENT_ALIGNMENT);
        if !matches!(linux::segment(id), Segment::Bytes(bytes) if bytes == size_of::<Lobby>()) {
            return None;
        }
        // SAFETY: the segment has a lobby's size, and nothing else knows of this mapping.
        let settings = unsafe {
            let first_look = linux::attach(id, 0)?;
            let settings = self.make_room(&*(first_look as *const Lobby));
            linux::unmap(first_look, size_of::<Lobby>());
            settings?
        };
        // SAFETY: the room is ours, and holds zeros.
        Some((unsafe { &*(linux::attach(id, self.room.0)? as *const Lobby) }, settings))
    }

    fn make_room(&mut self, lobby: &Lobby) -> Option<Settings> {
        let settings: Settings = preload::load(&lobby.settings);
        let words = settings.ring_words;
        if settings.version != VERSION
            || !words.is_power_of_two()
            || !(Ring::LEAST_WORDS..=Ring::MOST_WORDS).contains(&words)
        {
            return None;
        }
        let bytes = SEGMENT_ALIGNMENT + channel_bytes(&settings).next_multiple_of(SEGMENT_ALIGNMENT);
        if self.room.1 < bytes {
            let Some(room) = linux::allocate(bytes + SEGMENT_ALIGNMENT) else {
                lobby.failures.fetch_add(1, Relaxed);
                return None;
            };
            self.room = (room.next_multiple_of(SEGMENT_ALIGNMENT), bytes);
        }
        Some(settings)
    }

    fn open_channel(
        &mut self,
        lobby: &'static Lobby,
        settings: Settings,
        is_forked: bool,
        is_named: bool,
    ) -> Joined {
        if !is_named && settings.follow_forks == 0 {
            lobby.children_left_out.fetch_add(1, Relaxed);
            return None;
        }
        if lobby.recording.load(Relaxed) == recording::NOTHING {
            return None;
        }
        // A heaptrace that seems gone may be in the IPC namespace that this process has left.
        let created = match linux::segment(settings.lifeline) {
            Segment::Gone => None,
            // SAFETY: that part of the room holds zeros, or the parent's channel.
            _ => unsafe {
                linux::create(SESSION_KEY, channel_bytes(&settings), self.room.0 + SEGMENT_ALIGNMENT)
            },
        };
        let Some((id, at)) = created else {
            lobby.failures.fetch_add(1, Relaxed);
            return None;
        };
        // SAFETY: the segment has room for these, and any bits are valid in them.
        let (channel, ring, set) = unsafe {
            let channel = at as *const Channel;
            let ring =
                core::slice::from_raw_parts(channel.add(1).cast::<AtomicU64>(), settings.ring_words as usize);
            (&*channel, ring, (settings.selective != 0).then(|| &*ring.as_ptr_range().end.cast()))
        };
        channel.first_malloc.store(self.first_malloc as u64, Relaxed);
        channel.is_forked.store(is_forked.into(), Relaxed);
        channel.allocators.iter().zip(self.allocators).for_each(|(to, it)| to.store(it as u64, Relaxed));
        self.sessions += 1;
        let seed = mix(mix(settings.token, id as u64), linux::now_ns());
        let session = Session {
            number: self.sessions,
            settings,
            lobby,
            channel,
            ring: Ring::new(ring),
            set,
            own_mark: self.own_mark?,
            seed,
            // The low bits tell heaptrace whose rules these are.
            space: AtomicU64::new(id as u64),
            changes: AtomicU32::new(0),
            told_changes: AtomicU32::new(0),
            told_ns: AtomicU64::new(0),
            tickets: AtomicU32::new(0),
            unwatched_loads: AtomicU32::new(elf::loads_unwatched()),
        };
        // SAFETY: see `Slots`.
        Some((unsafe { (*SLOTS.0.get())[self.sessions as usize % 8].write(session) }, id))
    }

    /// Lets go of the channel, and with `all` of the lobby and the session too.
    fn release(&mut self, all: bool) {
        SAMPLING.store(u32::MAX, Relaxed);
        FILTER.store(null_mut(), Relaxed);
        if all {
            CURRENT.store(null_mut(), Relaxed);
        }
        let ((start, bytes), kept) = (self.room, if all { 0 } else { SEGMENT_ALIGNMENT });
        if bytes != 0 {
            // SAFETY: the room is ours, and its users expect zeros at any time.
            unsafe { linux::map_zeros(start + kept, bytes - kept) };
        }
    }
}

fn channel_bytes(settings: &Settings) -> usize {
    size_of::<Channel>()
        + settings.ring_words as usize * 8
        + if settings.selective != 0 { size_of::<set::Ways>() } else { 0 }
}
