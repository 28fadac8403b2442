//! Reads every arena at a moment when no thread is changing it.
//!
//! Like `mallinfo`, which locks one arena after another, it may take each from a different moment.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::ptrace::Busy;
use heaptrace_os::ptrace::stop::{Effect, Need, Plan};

use super::Fault;
use super::arena::{self, Arena, Fields, Free};
use super::code::{is_in_malloc, is_waiting, malloc_code};
use super::find::Allocator;
use super::headers::{Expected, Headers};
use super::params::Params;
use super::tcache::{Slot, Tcaches};

/// Tries that are always made while an arena is in doubt, and the limits on further ones.
const FIRST_TRIES: usize = 3;
const MOST_TRIES: usize = 40;
const MOST_PAUSED: Duration = Duration::from_millis(40);
const MOST_ELAPSED: Duration = Duration::from_millis(250);
/// How long a stop may spend on chunks that the trial walk did not meet: at first, and at last.
const SHORT_SEARCH: Duration = Duration::from_millis(50);
const LONG_SEARCH: Duration = Duration::from_secs(2);

pub(super) struct Snapshot {
    pub allocator: Allocator,
    pub params: Params,
    /// From the oldest on. The flag says that no thread was changing the arena.
    pub arenas: Vec<(Arena, bool)>,
    pub tcaches: Option<Tcaches>,
    /// Some thread ran while it was read.
    pub ran: bool,
    pub pauses: Vec<Duration>,
}

fn corrupt(fault: &Fault) -> anyhow::Error {
    anyhow!("the heap is corrupt: {fault}; valgrind or AddressSanitizer can find the write that did it")
}

impl Snapshot {
    pub fn of_core(memory: &dyn Memory, allocator: Allocator) -> Result<Self> {
        let params = allocator.params(memory)?;
        let (ring, fault) = arena::ring(memory, &allocator.layout, allocator.main_arena);
        let is_cut = |m: &heaptrace_os::process::maps::Mapping| {
            m.writable && m.inode == 0 && memory.absent(m.start..m.end) > 0
        };
        let damaged = |fault: &Fault| match memory.mappings().iter().any(is_cut) {
            true => anyhow!("the heap is corrupt, or not all in this core: {fault}"),
            false => corrupt(fault),
        };
        fault.map_or(Ok(()), |fault| Err(damaged(&fault)))?;
        let busy = is_in_malloc(memory, &malloc_code(memory, &allocator));
        let mut headers = Headers::new(memory);
        let mut arenas = Vec::new();
        for &address in &ring {
            let fields = Fields::read(memory, &allocator.layout, address).map_err(|fault| damaged(&fault))?;
            let mut arena = Arena::outline(memory, &allocator, &params, &fields);
            arena.read_lists(&allocator, &fields, &mut headers);
            match (&arena.fault, !busy && !fields.is_locked()) {
                (Some(fault), true) => return Err(damaged(fault)),
                (_, settled) => arenas.push((arena, settled)),
            }
        }
        let slot = Slot::find(memory, &allocator.layout, &params, &ring);
        let tcaches = slot.map(|slot| slot.read(memory, &allocator, &params, &mut headers));
        if let Some(fault) =
            tcaches.as_ref().and_then(|caches| caches.fault.as_ref()).filter(|_| all_in_system_calls(memory))
        {
            return Err(damaged(fault));
        }
        Ok(Self { allocator, params, arenas, tcaches, ran: false, pauses: Vec::new() })
    }

    /// With `stop` false the process is never stopped. `deadline` then bounds the walks.
    pub fn of_process(
        live: &mut LiveProcess,
        allocator: Allocator,
        stop: bool,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let code = if live.threads().len() == 1 { malloc_code(live, &allocator) } else { 0..0 };
        let params = allocator.params(live)?;
        let (arenas, tcaches) = Default::default();
        let mut reader = Reader { allocator, params, code, slot: None, ring: Vec::new(), arenas, tcaches };
        let (mut pauses, mut disturbed, mut ran) = (Vec::new(), 0, false);
        let mut begun = None;
        for tries in 1.. {
            reader.prepare(live, stop);
            let begun = *begun.get_or_insert_with(Instant::now);
            // Without robust lists, only the registers lead to the tcaches.
            let has_lists = live.threads().iter().any(|thread| thread.robust_list.is_some());
            let need = if has_lists { Need::Memory } else { Need::Registers };
            let plan = Plan { sleepers: (disturbed > 0).then_some(Effect::Repaired), ..Plan::default() };
            match if stop { live.stop_for(need, plan) } else { live.watch() } {
                Err(error) if error.is::<Busy>() && tries < FIRST_TRIES => {
                    pauses.push(live.resume().pause);
                    continue;
                }
                outcome => outcome?,
            }
            let search = if tries < FIRST_TRIES { SHORT_SEARCH } else { LONG_SEARCH };
            let pass = reader.pass(live, || if stop { Some(Instant::now() + search) } else { deadline });
            let outcome = live.resume();
            if live.has_exited() {
                bail!("process {} exited while it was read", live.pid().unwrap_or_default());
            }
            pauses.push(outcome.pause);
            disturbed += usize::from(!outcome.still);
            ran = if stop { !outcome.still && !reader.tcaches.is_settled() } else { ran || !outcome.still };
            let done = reader.keep_best(pass?, outcome.still, stop)?;
            let spent = tries >= MOST_TRIES
                || begun.elapsed() > MOST_ELAPSED
                || pauses.iter().sum::<Duration>() > MOST_PAUSED;
            if done || (spent && tries >= FIRST_TRIES) || deadline.is_some_and(|end| Instant::now() > end) {
                break;
            }
            // Each thread needs a turn on a processor to leave malloc.
            std::thread::sleep(Duration::from_micros(250) * live.threads().len().min(32) as u32);
        }
        pauses.retain(|pause| !pause.is_zero());
        let Reader { allocator, params, ring, mut arenas, tcaches, .. } = reader;
        let arenas = ring.iter().filter_map(|address| arenas.remove(address)?.best).collect();
        Ok(Self { allocator, params, arenas, tcaches: tcaches.best.map(|(caches, _)| caches), ran, pauses })
    }
}

/// Every thread waits in a system call, so none is changing its tcache.
fn all_in_system_calls(memory: &dyn Memory) -> bool {
    memory.threads().iter().all(|thread| is_waiting(memory, thread))
}

/// What the tries so far have made of an arena, or of the tcaches.
#[derive(Default)]
struct Attempts<T> {
    expected: Option<Expected>,
    /// The trial walk's list. Filling it again costs the stop no page faults.
    buffer: Vec<Free>,
    /// The flag says that no thread was changing it.
    best: Option<(T, bool)>,
    /// A fault that no thread explains. Seen twice, it is corruption.
    suspect: Option<Fault>,
}

impl<T> Attempts<T> {
    fn is_settled(&self) -> bool {
        matches!(self.best, Some((_, true)))
    }

    fn suspect(&mut self, fault: &Fault) -> Result<()> {
        if self.suspect.replace(fault.clone()).as_ref() == Some(fault) { Err(corrupt(fault)) } else { Ok(()) }
    }
}

struct Reader {
    allocator: Allocator,
    params: Params,
    code: Range<u64>,
    slot: Option<Slot>,
    ring: Vec<u64>,
    arenas: BTreeMap<u64, Attempts<Arena>>,
    tcaches: Attempts<Tcaches>,
}

/// What one stop saw.
struct Pass {
    /// Each with whether a thread may have been changing it, and whether its walk ran out of time.
    arenas: Vec<(Arena, bool, bool)>,
    tcaches: Option<Tcaches>,
    all_waiting: bool,
}

impl Reader {
    /// Does all that can be done while the process runs.
    fn prepare(&mut self, live: &LiveProcess, walk_first: bool) {
        let (allocator, params) = (&self.allocator, &self.params);
        let (ring, _) = arena::ring(live, &allocator.layout, allocator.main_arena);
        if self.ring.is_empty() {
            self.slot = Slot::find(live, &allocator.layout, params, &ring);
        }
        if !walk_first {
            return;
        }
        let expect = |chunks: &[Free]| Some(Expected::new(chunks.iter().map(|chunk| chunk.address)));
        for address in ring {
            let attempts = self.arenas.entry(address).or_default();
            if attempts.expected.is_none()
                && !attempts.is_settled()
                && let Ok(fields) = Fields::read(live, &allocator.layout, address)
            {
                let mut arena = Arena::outline(live, allocator, params, &fields);
                arena.read_lists(allocator, &fields, &mut Headers::new(live));
                (attempts.expected, attempts.buffer) = (expect(&arena.free), arena.free);
            }
        }
        if let (Some(slot), None) = (self.slot, &self.tcaches.expected) {
            self.tcaches.expected =
                expect(&slot.read(live, allocator, params, &mut Headers::new(live)).chunks);
        }
    }

    fn pass(&mut self, live: &LiveProcess, deadline: impl Fn() -> Option<Instant>) -> Result<Pass> {
        let (allocator, first) = (&self.allocator, self.ring.is_empty());
        let params = allocator.params(live)?;
        let (ring, fault) = arena::ring(live, &allocator.layout, allocator.main_arena);
        fault.map_or(Ok(()), |fault| Err(corrupt(&fault)))?;
        let in_malloc = is_in_malloc(live, &self.code);
        let mut chosen = BTreeMap::new();
        for &address in &ring {
            let attempts = self.arenas.entry(address).or_default();
            if attempts.is_settled() {
                continue;
            }
            let fields = Fields::read(live, &allocator.layout, address).map_err(|fault| corrupt(&fault))?;
            let busy = in_malloc || fields.is_locked();
            if busy && attempts.best.as_ref().is_some_and(|(best, _)| best.fault.is_none()) {
                continue;
            }
            chosen.insert(address, (fields, busy));
        }
        let tcaches_settled = self.tcaches.is_settled();
        let walks = self.arenas.iter_mut().filter(|(address, _)| chosen.contains_key(address));
        let walks = walks.filter_map(|(_, attempts)| attempts.expected.as_mut());
        Expected::read_all(live, walks.chain(self.tcaches.expected.as_mut().filter(|_| !tcaches_settled)));

        let (mut arenas, deadline) = (Vec::new(), deadline());
        for (address, (fields, busy)) in chosen {
            let attempts = self.arenas.entry(address).or_default();
            let mut arena = Arena::outline(live, allocator, &params, &fields);
            arena.free = std::mem::take(&mut attempts.buffer);
            arena.free.clear();
            let mut headers = Headers::expecting(live, attempts.expected.as_ref()).until(deadline);
            arena.read_lists(allocator, &fields, &mut headers);
            arenas.push((arena, busy, headers.gave_up));
        }
        // The kernel does not give us a 32-bit thread's robust list, so there the search needs registers.
        if first && self.slot.is_none() && live.threads().iter().all(|thread| thread.robust_list.is_none()) {
            self.slot = Slot::find(live, &allocator.layout, &params, &ring);
        }
        let slot = self.slot.filter(|_| !tcaches_settled);
        let mut headers = Headers::expecting(live, self.tcaches.expected.as_ref());
        let tcaches = slot.map(|slot| slot.read(live, allocator, &params, &mut headers));
        let all_waiting =
            tcaches.as_ref().is_some_and(|caches| caches.fault.is_some()) && all_in_system_calls(live);
        (self.params, self.ring) = (params, ring);
        Ok(Pass { arenas, tcaches, all_waiting })
    }

    /// Keeps the best reading of each part, and tells whether another try is needless.
    fn keep_best(&mut self, pass: Pass, still: bool, stopping: bool) -> Result<bool> {
        for (arena, busy, gave_up) in pass.arenas {
            let attempts = self.arenas.entry(arena.address).or_default();
            let quiet = still && !busy && !gave_up;
            if let Some(fault) = arena.fault.as_ref().filter(|_| quiet) {
                attempts.suspect(fault)?;
            }
            if gave_up {
                attempts.expected = None;
            }
            let whole = arena.fault.is_none();
            let beaten = |(best, _): &(Arena, bool)| {
                whole || (best.fault.is_some() && best.free.len() <= arena.free.len())
            };
            if attempts.best.as_ref().is_none_or(beaten) {
                attempts.best = Some((arena, quiet && whole));
            }
        }
        if let Some(caches) = pass.tcaches {
            if let Some(fault) = caches.fault.as_ref().filter(|_| still && pass.all_waiting) {
                self.tcaches.suspect(fault)?;
            }
            let settled = caches.fault.is_none() && (still || !stopping);
            self.tcaches.best = Some((caches, settled));
        }
        // Without a stop, no further try can do better than lists that are whole.
        let is_done = |(arena, settled): &(Arena, bool)| *settled || (!stopping && arena.fault.is_none());
        let arenas_done = self.arenas.values().all(|attempts| attempts.best.as_ref().is_some_and(is_done));
        Ok(arenas_done && (self.slot.is_none() || self.tcaches.is_settled()))
    }
}
