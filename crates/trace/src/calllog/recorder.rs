//! Turns the tracer's events into entries.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use heaptrace_common::event::{Call, Header, ProcessEvent, flag, kind};
use heaptrace_common::probe::Function;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Incomplete, Note, SavedNote};

use super::Queue;
use super::entry::{Entry, Event, FUNCTIONS, Line, ReturnAddress, Stack};
use super::heap::Heap;
use crate::recording::{Stacks, Tap};

const STATM_EVERY_NS: u64 = 10_000_000;
const NO_STATM: &str = "0 0 0 0 0 0 0";

pub struct Settings {
    /// The tracer must walk one frame more, since a free's stack starts inside `free`, and at least two.
    pub stack_depth: usize,
    /// `None` when every size is recorded.
    pub sizes: Option<RangeInclusive<u64>>,
    /// Whether a free has a stack even when it is no double free.
    pub free_stacks: bool,
    /// Gives a note its sentence.
    pub word_note: fn(&Note) -> SavedNote,
}

pub struct Recorder {
    settings: Settings,
    queue: Arc<Queue>,
    processes: HashMap<u32, Process>,
    ready: Vec<Entry>,
    /// The kernel's count, as far as it is marked in the log.
    lost: u32,
    noted_usable: bool,
}

struct Process {
    heap: Heap,
    calls: [u64; FUNCTIONS.len()],
    statm: Arc<str>,
    statm_ns: u64,
    /// By site, and whether it is a free's.
    stacks: HashMap<(u32, bool), Arc<Stack>>,
    addresses: HashMap<u32, Arc<ReturnAddress>>,
    /// The sites of `realloc` calls that freed a block. Their stacks start outside the allocator.
    resizes: foldhash::HashSet<u32>,
}

impl Recorder {
    pub fn new(settings: Settings, queue: Arc<Queue>) -> Self {
        Self {
            settings,
            queue,
            processes: HashMap::default(),
            ready: Vec::new(),
            lost: 0,
            noted_usable: false,
        }
    }

    fn end(&mut self, pid: u32) {
        if let Some(Process { heap, calls, .. }) = self.processes.remove(&pid) {
            self.ready.push(Event::Fini { pid, live: heap.live, calls }.into());
        }
    }

    fn mark_losses(&mut self, Header { lost, .. }: Header) {
        // Threads may send their readings of the count out of order.
        if let more @ 1.. = lost.wrapping_sub(self.lost) as i32 {
            self.lost = lost;
            self.ready.push(Event::Lost(more as u64).into());
            self.processes.values_mut().for_each(|process| process.heap.forget_freed());
        }
    }
}

/// Ends the log.
impl Drop for Recorder {
    fn drop(&mut self) {
        let mut pids: Vec<u32> = self.processes.keys().copied().collect();
        pids.sort_unstable();
        pids.into_iter().for_each(|pid| self.end(pid));
        self.flush();
        self.queue.close();
    }
}

impl Tap for Recorder {
    fn begin(&mut self, pid: u32, name: &str) {
        self.end(pid);
        let mut process = Process {
            heap: Heap::new(self.settings.sizes.clone()),
            calls: Default::default(),
            statm: NO_STATM.into(),
            statm_ns: 0,
            stacks: HashMap::default(),
            addresses: HashMap::default(),
            resizes: Default::default(),
        };
        process.read_statm(pid);
        self.processes.insert(pid, process);
        self.ready
            .push(Event::Init { pid, name: name.into(), stack_depth: self.settings.stack_depth }.into());
        if let Some(sizes) = &self.settings.sizes {
            self.note(&Note::LoggedSizes(*sizes.start(), Some(*sizes.end()).filter(|most| *most < u64::MAX)));
        }
    }

    fn call(&mut self, call: &Call, site: u32, stacks: Stacks<'_>) {
        self.mark_losses(call.header);
        let Header { pid, tid, time_ns, .. } = call.header;
        if !self.processes.contains_key(&pid) {
            self.begin(pid, stacks.process_name());
        }
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let mut call = *call;
        if call.header.kind == kind::FREE && is_glibcs_own(site, stacks) {
            call.header.flags |= flag::REPEATED;
        }
        let Some((effect, first_free)) = process.heap.apply(&call, site) else { return };
        if call.header.kind == kind::ALLOC
            && call.usable == 0
            && !std::mem::replace(&mut self.noted_usable, true)
        {
            self.ready.push(Event::Note((self.settings.word_note)(&Note::UsableSizesUnknown)).into());
        }
        process.calls[effect.function as usize] += 1;
        if time_ns > process.statm_ns + STATM_EVERY_NS {
            process.read_statm(pid);
        }
        let (is_free, depth) = (effect.function == Function::Free, self.settings.stack_depth);
        if effect.function == Function::Realloc {
            process.resizes.insert(site);
        }
        let wanted = !is_free || self.settings.free_stacks;
        let stack = wanted.then(|| process.stack(site, is_free, depth, stacks)).flatten();
        let statm = process.statm.clone();
        self.ready.push(Entry::Call(Line { pid, tid, time_ns, effect, statm, stack }));
        if let Some(first) = first_free {
            let stacks = [
                first.allocated.and_then(|(_, site)| process.stack(site, false, depth, stacks)),
                process.stack(first.site, !process.resizes.contains(&first.site), depth, stacks),
                process.stack(site, is_free, depth, stacks),
            ];
            let address = if is_free { call.address } else { call.old_address };
            let size = first.allocated.map(|(size, _)| size);
            self.ready.push(Event::DoubleFree { pid, address, size, stacks }.into());
        }
    }

    fn process_event(&mut self, event: &ProcessEvent) {
        self.mark_losses(event.header);
        let name = bytemuck::bytes_of(&event.name).split(|byte| *byte == 0).next().unwrap_or_default();
        let (pid, name) = (event.header.pid, String::from_utf8_lossy(name));
        match (event.header.kind, self.processes.get_mut(&pid)) {
            (kind::FORK, _) | (kind::EXEC, None) => self.begin(pid, &name),
            (kind::EXEC, Some(process)) => {
                process.heap = Heap::new(self.settings.sizes.clone());
                process.read_statm(pid);
                self.ready.push(Event::Exec { pid, name: name.into() }.into());
            }
            (kind::EXIT, _) => self.end(pid),
            _ => {}
        }
    }

    fn lost(&mut self, events: u64) {
        self.mark_losses(Header { lost: events as u32, ..Header::default() });
    }

    fn note(&mut self, note: &Note) {
        self.ready.push(Event::Note((self.settings.word_note)(note)).into());
    }

    fn flush(&mut self) {
        if !self.ready.is_empty() {
            self.queue.send(self.ready.drain(..));
        }
    }
}

/// As a thread exits, glibc passes the blocks in its cache to `free` once more (`tcache_thread_shutdown`
/// in malloc/malloc.c). A stripped libc does not name that caller, but it lies in the same object file.
fn is_glibcs_own(site: u32, stacks: Stacks<'_>) -> bool {
    const WITHIN_MALLOC_C: u64 = 16 << 10;
    let ([free, caller, ..], _) = stacks.path(site) else { return false };
    let address = |number: &u32| stacks.position(*number).location().map_or(0, |location| location.address);
    address(free).abs_diff(address(caller)) < WITHIN_MALLOC_C && stacks.has_glibc()
}

impl Process {
    /// Once the process is gone, its last reading stands.
    fn read_statm(&mut self, pid: u32) {
        self.statm_ns = monotonic_ns();
        if let Some(line) = Proc::of(pid).statm().or_else(|| Proc::live(pid)?.statm()) {
            self.statm = line.into();
        }
    }

    fn stack(
        &mut self,
        site: u32,
        inside_free: bool,
        depth: usize,
        stacks: Stacks<'_>,
    ) -> Option<Arc<Stack>> {
        let make = || {
            let (path, incomplete) = stacks.path(site);
            let path = path.get(usize::from(inside_free)..).unwrap_or_default();
            let address = |number: &u32| {
                let make = || {
                    Arc::new(ReturnAddress {
                        position: stacks.position(*number).clone(),
                        text: OnceLock::new(),
                    })
                };
                self.addresses.entry(*number).or_insert_with(make).clone()
            };
            let depth = stacks.within_depth(path, depth);
            let incomplete = if path.len() > depth { Some(Incomplete::Depth) } else { incomplete };
            Arc::new(Stack { addresses: path.iter().take(depth).map(address).collect(), incomplete })
        };
        (depth > 0).then(|| self.stacks.entry((site, inside_free)).or_insert_with(make).clone())
    }
}
