//! Joins a trace, and leaves it. With no thread of its own, the library does so inside the program's calls.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use heaptrace_common::mix;
use heaptrace_common::preload::{
    self, ADMISSION_BYTES, Channel, ControlBlock, REFUSED, Ring, SESSION_KEY, SESSION_VARIABLE, Settings,
    VERSION,
};
use heaptrace_common::state::recording;

use crate::linux::{self, BlockedSignals, SEGMENT_ALIGNMENT, Segment, clock, elf};
use crate::lock::Lock;
use crate::session::{CodeChanges, Session};
use crate::switches::{
    self, CURRENT, FILTER, IDLE_AT, NO_REQUESTS, REQUEST_COUNT, SAMPLING, SERVED_AT, request_count,
};
use crate::{hooks, log, python, requests, set, stack, thread};

/// What only a thread that has the lock touches.
struct State {
    /// Zero until the library has started.
    pid: u32,
    unforked: Option<&'static AtomicU32>,
    /// A fork wipes it too.
    own_pid: Option<&'static AtomicU32>,
    /// The address and the size of the range that is kept for a control block and a channel.
    reserved: (usize, usize),
    /// The request that was answered last.
    request: u64,
    sessions: u32,
    allocators: [usize; 8],
    first_malloc: usize,
}

static STATE: Lock<State> = Lock::new(State {
    pid: 0,
    unforked: None,
    own_pid: None,
    reserved: (0, 0),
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
        state.unforked.inspect(|mark| mark.store(0, Relaxed));
        state.own_pid.inspect(|pid| pid.store(linux::pid(), Relaxed));
        state.release(false);
    }
    elf::at_fork(before_fork, in_child);
    current();
}

#[inline(always)]
pub fn current() -> Option<&'static Session> {
    // SAFETY: see `Session`.
    match unsafe { CURRENT.load(Acquire).as_ref() } {
        Some(session)
            if session.unforked.load(Relaxed) != 0
                && session.is_on()
                && switches::is_undisturbed(request_count()) =>
        {
            Some(session)
        }
        _ if switches::is_idle(request_count()) || log::is_on() => None,
        _ if requests::was_asked_of_another() => None,
        _ => update(),
    }
}

/// Acts on whatever has changed: the start of the process, a fork, the end of a trace or a request for one.
#[cold]
fn update() -> Option<&'static Session> {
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
            None if log::start(state.unforked?) => return None,
            None => {}
        }
    }
    let is_forked = state.unforked?.swap(1, Relaxed) == 0;
    if !is_forked && state.pid != linux::pid() {
        // A child of `vfork` must not decide for its parent, whose memory this is.
        return None;
    }
    state.pid = linux::pid();
    state.own_pid?.store(state.pid, Relaxed);
    let count = request_count();
    // SAFETY: see `Session`.
    match unsafe { CURRENT.load(Relaxed).as_ref() }.filter(|_| joined.is_none()) {
        Some(session) if !is_forked && session.is_served() => {
            SERVED_AT.store(count, Relaxed);
            return Some(session);
        }
        Some(parents) if is_forked && parents.control.recording.load(Relaxed) != recording::NOTHING => {
            joined = state.open_channel(parents.control, parents.settings, true, false);
        }
        _ => {}
    }
    if let Some((session, id)) = joined {
        announce(session, id);
    }
    // A command's comes after its channel, or heaptrace would take it for a process that has to be asked.
    if is_start {
        requests::create(state.own_pid?);
        if let Some(requests) = requests::get().filter(|_| joined.is_some()) {
            listen_during_trace(&requests.count, requests.count.load(Acquire));
        }
    }
    if joined.is_none() {
        state.release(true);
        joined = state.answer_request().inspect(|(session, id)| announce(session, *id));
    }
    joined.map(|(session, _)| session)
}

fn listen_during_trace(counter: &'static AtomicU32, count: u32) {
    IDLE_AT.store(count.wrapping_sub(1), Relaxed);
    SERVED_AT.store(count, Relaxed);
    REQUEST_COUNT.store(from_ref(counter).cast_mut(), Release);
}

/// Other threads find the session only once its first record is sent.
fn announce(session: &'static Session, id: i32) {
    let has_place = || {
        session
            .control
            .new_channels
            .iter()
            .any(|it| it.compare_exchange(0, id as u32 + 1, AcqRel, Relaxed).is_ok())
    };
    if !has_place() {
        session.control.failures.fetch_add(1, Relaxed);
        session.channel.is_closed.store(1, Relaxed);
    }
    session.tell(thread::this(), 0);
    CURRENT.store(from_ref(session).cast_mut(), Release);
    if session.settings.config.sample_scale != 0 {
        SAMPLING.store(session.number, Relaxed);
    }
    if session.settings.config.selective != 0 || session.settings.config.track_free == 0 {
        FILTER.store(from_ref(session.channel).cast_mut(), Relaxed);
    }
}

type Joined = Option<(&'static Session, i32)>;

impl State {
    fn start(&mut self) -> Option<()> {
        let [unforked, own_pid] = linux::words_wiped_on_fork()?;
        (self.unforked, self.own_pid) = (Some(unforked), Some(own_pid));
        self.unforked?.store(1, Relaxed);
        self.pid = linux::pid();
        self.allocators = hooks::redirect_allocators();
        self.first_malloc = elf::find_anywhere(c"malloc").unwrap_or(0);
        clock::find();
        elf::watch_loader();
        stack::start();
        python::find_functions();
        Some(())
    }

    fn join_command(&mut self, variable: &[u8]) -> Joined {
        let mut fields = core::str::from_utf8(variable).ok()?.split(':');
        let (id, token) = (fields.next()?.parse().ok()?, fields.next()?);
        let (control, settings) = match fields.next().and_then(|liveness| liveness.parse().ok()) {
            Some(liveness) => self.enter_as_any_user(id, liveness),
            None => self.enter(id),
        }?;
        let is_first = settings.first_pid == self.pid;
        (token.parse() == Ok(settings.token))
            .then(|| self.open_channel(control, settings, false, is_first))?
    }

    /// A program that runs as another user than heaptrace waits until the control block is given to that user.
    fn enter_as_any_user(&mut self, id: i32, liveness: i32) -> Option<(&'static ControlBlock, Settings)> {
        const LONGEST_WAIT_NS: u64 = 5_000_000_000;
        let mut request = None;
        let (begun, is_shut) = (clock::now_ns(), || matches!(linux::segment(id), Segment::NotOurs));
        let entered = loop {
            // The control block may pass to this user, or on to another, at any moment.
            let (was_shut, entered, waited) = (is_shut(), self.enter(id), clock::now_ns() - begun);
            let is_hopeless = waited > LONGEST_WAIT_NS || matches!(linux::segment(liveness), Segment::Gone);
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

    /// Goes idle unless there is a request for this process.
    fn answer_request(&mut self) -> Joined {
        let counter = requests::get().map_or(&NO_REQUESTS, |requests| &requests.count);
        let count = counter.load(Acquire);
        for slot in requests::get().into_iter().flat_map(|requests| &requests.slots) {
            let request = slot.load(Acquire);
            if request >> 32 != u64::from(self.pid) || request == self.request {
                continue;
            }
            self.request = request;
            let Some((control, settings)) = self.enter(request as i32) else {
                let _ = slot.compare_exchange(request, request | REFUSED, Relaxed, Relaxed);
                continue;
            };
            if let Some(joined) = self.open_channel(control, settings, false, true) {
                listen_during_trace(counter, count);
                return Some(joined);
            }
        }
        self.release(true);
        IDLE_AT.store(count, Relaxed);
        REQUEST_COUNT.store(from_ref(counter).cast_mut(), Release);
        None
    }

    /// Attaches a control block at the start of a reserved range that is large enough for its channel.
    fn enter(&mut self, id: i32) -> Option<(&'static ControlBlock, Settings)> {
        const _: () = assert!(size_of::<ControlBlock>() <= SEGMENT_ALIGNMENT);
        if !matches!(linux::segment(id), Segment::Bytes(bytes) if bytes == size_of::<ControlBlock>()) {
            return None;
        }
        // SAFETY: the segment has a control block's size, and nothing else knows of this mapping.
        let settings = unsafe {
            let first_look = linux::attach(id, 0)?;
            let settings = self.reserve(&*(first_look as *const ControlBlock));
            linux::unmap(first_look, size_of::<ControlBlock>());
            settings?
        };
        // SAFETY: the range is ours, and holds zeros.
        Some((unsafe { &*(linux::attach(id, self.reserved.0)? as *const ControlBlock) }, settings))
    }

    fn reserve(&mut self, control: &ControlBlock) -> Option<Settings> {
        let settings: Settings = preload::load(&control.settings);
        let words = settings.ring_words;
        if settings.version != VERSION
            || !words.is_power_of_two()
            || !(Ring::LEAST_WORDS..=Ring::MOST_WORDS).contains(&words)
        {
            return None;
        }
        let bytes = SEGMENT_ALIGNMENT + channel_bytes(&settings).next_multiple_of(SEGMENT_ALIGNMENT);
        if self.reserved.1 < bytes {
            let Some(start) = linux::allocate(bytes + SEGMENT_ALIGNMENT) else {
                control.failures.fetch_add(1, Relaxed);
                return None;
            };
            self.reserved = (start.next_multiple_of(SEGMENT_ALIGNMENT), bytes);
        }
        Some(settings)
    }

    fn open_channel(
        &mut self,
        control: &'static ControlBlock,
        settings: Settings,
        is_forked: bool,
        is_named: bool,
    ) -> Joined {
        if !is_named && settings.config.follow_forks == 0 {
            control.children_left_out.fetch_add(1, Relaxed);
            return None;
        }
        if control.recording.load(Relaxed) == recording::NOTHING {
            return None;
        }
        // A heaptrace that seems gone may be in the IPC namespace that this process has left.
        let created = match linux::segment(settings.liveness) {
            Segment::Gone => None,
            // SAFETY: that part of the range holds zeros, or the parent's channel.
            _ => unsafe {
                linux::create(SESSION_KEY, channel_bytes(&settings), self.reserved.0 + SEGMENT_ALIGNMENT)
            },
        };
        let Some((id, at)) = created else {
            control.failures.fetch_add(1, Relaxed);
            return None;
        };
        // SAFETY: the segment has room for these, and any bits are valid in them.
        let (channel, ring, set) = unsafe {
            let channel = at as *const Channel;
            let ring =
                core::slice::from_raw_parts(channel.add(1).cast::<AtomicU64>(), settings.ring_words as usize);
            (&*channel, ring, (settings.config.selective != 0).then(|| &*ring.as_ptr_range().end.cast()))
        };
        channel.first_malloc.store(self.first_malloc as u64, Relaxed);
        channel.is_forked.store(is_forked.into(), Relaxed);
        channel.allocators.iter().zip(self.allocators).for_each(|(to, it)| to.store(it as u64, Relaxed));
        self.sessions += 1;
        let seed = mix(mix(settings.token, id as u64), clock::now_ns());
        let session = Session {
            number: self.sessions,
            pid: self.pid,
            settings,
            control,
            channel,
            ring: Ring::new(ring),
            set,
            unforked: self.unforked?,
            seed,
            // The low bits tell heaptrace whose rules these are.
            space: AtomicU64::new(id as u64),
            code: CodeChanges { unwatched_loads: elf::loads_unwatched().into(), ..CodeChanges::default() },
        };
        // SAFETY: see `Slots`.
        Some((unsafe { (*SLOTS.0.get())[self.sessions as usize % 8].write(session) }, id))
    }

    /// Lets go of the channel, and with `all` of the control block and the session too.
    fn release(&mut self, all: bool) {
        SAMPLING.store(u32::MAX, Relaxed);
        FILTER.store(null_mut(), Relaxed);
        if all {
            CURRENT.store(null_mut(), Relaxed);
        }
        let ((start, bytes), kept) = (self.reserved, if all { 0 } else { SEGMENT_ALIGNMENT });
        if bytes != 0 {
            // SAFETY: the range is ours, and its users expect zeros at any time.
            unsafe { linux::map_zeros(start + kept, bytes - kept) };
        }
    }
}

fn channel_bytes(settings: &Settings) -> usize {
    size_of::<Channel>()
        + settings.ring_words as usize * 8
        + if settings.config.selective != 0 { size_of::<set::Ways>() } else { 0 }
}
