//! Follows a log's calls to what they leave live.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use heaptrace_common::probe::Function;
use heaptrace_profile::limits::{Budget, Limits, PROCESS_NAME, TooLarge};
use heaptrace_profile::{Frame, Gap, GapKind, Incomplete, Note, Profile, SavedNote, Site, Totals};

use super::line::{Call, Item};
use crate::ledger::{Eviction, Heap, OldBlock};

/// The memory that a live block takes, and a process with none.
const BLOCK_BYTES: usize = 56;
const PROCESS_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Default)]
struct Block {
    size: u64,
    site: usize,
}

/// Stands for an address in the heap, so that no file can choose addresses that collide there.
fn key(address: u64) -> u64 {
    static ODD: LazyLock<u64> = LazyLock::new(|| std::hash::RandomState::new().hash_one(0) | 1);
    address.wrapping_mul(*ODD)
}

#[derive(Default)]
struct Process {
    shown: heaptrace_profile::Process,
    /// `realloc` is logged as it returns, so another thread's use of the old address can come first. The
    /// old size then tells which block it had.
    heap: Heap<Block>,
    /// Blocks whose address was handed out again, and that no `realloc` has accounted for since.
    displaced: u64,
    live_bytes: u64,
    /// The blocks that are live or displaced, and the most that there ever were.
    held: u64,
    most_held: u64,
    sites: Vec<Site>,
    by_stack: HashMap<(Vec<u32>, Option<Incomplete>), usize>,
    /// log-malloc2 mixes the programs that a process starts into its log, each with an `INIT`.
    inits: u64,
    finis: u64,
    /// Requested bytes at the last `FINI`: as the log gives them, and as its records add up.
    at_fini: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct Replay {
    processes: Vec<Process>,
    by_pid: HashMap<u32, usize>,
    current: usize,
    frames: Vec<Arc<Frame>>,
    by_frame: HashMap<Arc<Frame>, u32>,
    /// The address and size of the allocation whose stack is being read.
    pending: Option<(u64, u64)>,
    stack: (Vec<u32>, Option<Incomplete>),
    /// Only our own logs give it.
    depth: Option<u32>,
    records: u64,
    lost: u64,
    double_frees: u64,
    notes: Vec<Note>,
    /// A note's data has its sentence too, and the sentence alone follows for those who read the log.
    last_note: String,
    gaps: BTreeSet<Gap>,
    budget: Budget,
}

impl Replay {
    pub fn new(limits: Limits) -> Self {
        Self { budget: Budget::new(limits), ..Self::default() }
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn number(&mut self, frame: Frame) -> Result<u32, TooLarge> {
        if let Some(number) = self.by_frame.get(&frame) {
            return Ok(*number);
        }
        self.budget.add_frame(&frame)?;
        let (frame, number) = (Arc::new(frame), self.frames.len() as u32);
        self.frames.push(frame.clone());
        self.by_frame.insert(frame, number);
        Ok(number)
    }

    pub fn add_frame(&mut self, number: u32) {
        const MOST_FRAMES: usize = 4096;
        if self.pending.is_some() && self.stack.0.len() < MOST_FRAMES {
            self.stack.0.push(number);
        }
    }

    fn process(&mut self) -> &mut Process {
        if self.current >= self.processes.len() {
            self.processes.push(Process::default());
        }
        &mut self.processes[self.current]
    }

    pub fn take(&mut self, item: Item) -> Result<(), TooLarge> {
        if !matches!(item, Item::Frames(_) | Item::Incomplete(_)) {
            self.settle()?;
        }
        if let Item::Name(name) | Item::Exec(name) = &item {
            self.budget.limits.check(PROCESS_NAME, name.len() as u64)?;
        }
        let processes = self.processes.len();
        self.records += u64::from(matches!(item, Item::Call(_) | Item::Init | Item::Fini(_)));
        match item {
            Item::Frames(frames) => {
                for frame in frames {
                    let number = self.number(frame)?;
                    self.add_frame(number);
                }
            }
            Item::Incomplete(cause) => self.stack.1 = self.pending.and(Some(cause)),
            Item::Call(call) => self.pending = self.process().call(&call),
            Item::Init => {
                // The pid is used again, or another log follows.
                if self.process().is_finished() {
                    self.current = self.processes.len();
                }
                self.process().inits += 1;
            }
            Item::Fini(requested) => {
                let process = self.process();
                (process.finis, process.at_fini) = (process.finis + 1, Some((requested, process.live_bytes)));
            }
            Item::Process(pid) => {
                self.current = *self.by_pid.entry(pid).or_insert(self.processes.len());
                self.process().shown.pid = pid;
            }
            Item::Pid(pid) if self.process().shown.pid == 0 => {
                self.process().shown.pid = pid;
                self.by_pid.insert(pid, self.current);
            }
            Item::Name(name) if self.process().shown.name.is_empty() => self.process().shown.name = name,
            Item::Exec(name) => {
                let process = self.process();
                (process.shown.name, process.heap) = (name, Heap::default());
                (process.live_bytes, process.held) = (0, process.displaced);
            }
            Item::Depth(depth) => self.depth = Some(depth),
            Item::Lost(count) => {
                self.lost = self.lost.saturating_add(count);
                let process = self.process();
                process.heap.forget_overtaken();
                process.held -= std::mem::take(&mut process.displaced);
            }
            Item::DoubleFree => self.double_frees += 1,
            Item::Note(note) if note.text != self.last_note => self.note(note)?,
            Item::Pid(_) | Item::Name(_) | Item::Note(_) => {}
        }
        self.budget.add_bytes((self.processes.len() - processes) * PROCESS_BYTES)
    }

    fn note(&mut self, saved: SavedNote) -> Result<(), TooLarge> {
        self.last_note.clone_from(&saved.text);
        let note = saved.into_note();
        // With no program's name, so that no file can make them many.
        self.gaps.extend(note.gap().map(|gap| gap.kind.into()));
        if self.notes.len() < 20 && !self.notes.contains(&note) {
            self.budget.add_text(&format!("{note:?}"))?;
            self.notes.push(note);
        }
        Ok(())
    }

    /// The pending allocation's stack has ended.
    fn settle(&mut self) -> Result<(), TooLarge> {
        let Some((address, size)) = self.pending.take() else { return Ok(()) };
        let process = &mut self.processes[self.current];
        let number = match process.by_stack.get(&self.stack) {
            Some(number) => *number,
            None => {
                let frames = self.stack.0.iter().map(|number| self.frames[*number as usize].clone());
                let site = new_site(frames, self.stack.1, self.depth);
                self.budget.add_site(&site)?;
                self.budget.add_bytes(size_of_val(&self.stack.0[..]))?;
                process.by_stack.insert(self.stack.clone(), process.sites.len());
                process.sites.push(site);
                process.sites.len() - 1
            }
        };
        self.stack.0.clear();
        self.stack.1 = None;
        let site = &mut process.sites[number];
        site.totals.absorb(&Totals { alloc_count: 1, alloc_bytes: size, ..Totals::default() });
        (site.min_size, site.max_size) = (site.min_size.min(size), site.max_size.max(size));
        process.allocate(address, Block { size, site: number });
        if process.held > process.most_held {
            process.most_held = process.held;
            self.budget.add_bytes(BLOCK_BYTES)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Profile, TooLarge> {
        // The end of the file may have taken frames with it.
        self.stack.1 = self.stack.1.or(Some(Incomplete::Depth));
        self.settle()?;
        let is_whole = |it: &Process| it.inits == 1 && it.is_finished() && !it.differs_from_fini();
        self.gaps.extend((!self.processes.iter().all(is_whole)).then(|| GapKind::Truncated.into()));
        let mut profile = Profile { notes: self.caveats(), ..Profile::new(true) };
        profile.method.gaps = Some(self.gaps.iter().cloned().collect());
        (profile.method.lost.events, profile.method.capture.stack_depth) =
            (self.lost, self.depth.unwrap_or(0));
        for Process { mut shown, heap, mut sites, .. } in self.processes {
            for Block { size, site } in heap.iter() {
                sites[site].totals.absorb(&Totals {
                    live_count: Some(1),
                    live_bytes: Some(size),
                    ..Totals::default()
                });
            }
            shown.totals = Totals::zero(true);
            for site in &mut sites {
                site.pid = shown.pid;
                shown.totals.absorb(&site.totals);
                if site.incomplete == Some(Incomplete::Lost) {
                    profile.method.lost.stacks += site.totals.alloc_count;
                }
            }
            if shown.name.is_empty() {
                shown.name = "unknown".into();
            }
            shown.command.clone_from(&shown.name);
            profile.totals.absorb(&shown.totals);
            profile.processes.push(shown);
            profile.sites.extend(sites);
        }
        Ok(profile)
    }

    fn caveats(&self) -> Vec<Note> {
        let any = |test: &dyn Fn(&Process) -> bool| self.processes.iter().any(test);
        let displaced: u64 = self.processes.iter().map(|process| process.displaced).sum();
        let notes = [
            any(&|it| it.inits == 0).then_some(Note::LogLacksInit),
            any(&|it| !it.is_finished()).then_some(Note::LogLacksFini),
            (self.lost == 0 && any(&Process::differs_from_fini)).then_some(Note::LogDiffersFromFini),
            any(&|it| it.inits > 1).then_some(Note::LogMixesPrograms),
            Note::unless_zero(Note::LogLacksFrees, displaced),
            Note::unless_zero(Note::DoubleFrees, self.double_frees),
        ];
        notes.into_iter().flatten().chain(self.notes.iter().cloned()).collect()
    }
}

impl Process {
    /// log-malloc2's totals have 32 bits.
    fn differs_from_fini(&self) -> bool {
        self.inits == 1 && self.at_fini.is_some_and(|(said, sum)| said as u32 != sum as u32)
    }

    fn is_finished(&self) -> bool {
        self.finis >= self.inits.max(1)
    }

    /// Applies what the call gave up, and returns the address and size of what it got.
    fn call(&mut self, call: &Call) -> Option<(u64, u64)> {
        if call.function == Function::Free {
            let freed = self.heap.remove(key(call.address));
            self.release(freed.map_or(OldBlock::Unknown { reused: false }, OldBlock::Freed));
            return None;
        }
        if call.old_address != 0 && (call.address != 0 || call.size == 0 || call.shrank) {
            let old = self.heap.resize(key(call.old_address), call.old_size);
            self.release(old);
        } else if call.address == 0 {
            self.shown.failed_allocs += 1;
        }
        (call.address != 0 && !call.filtered).then_some((call.address, call.size))
    }

    fn allocate(&mut self, address: u64, block: Block) {
        self.held += 1;
        self.live_bytes = self.live_bytes.wrapping_add(block.size);
        if let Some((evicted, Eviction::MissedFree)) = self.heap.insert(key(address), block) {
            self.heap.presume_resized(key(address), evicted.size, evicted);
            self.live_bytes = self.live_bytes.wrapping_sub(evicted.size);
            self.displaced += 1;
        }
    }

    fn release(&mut self, old: OldBlock<Block>) {
        match old {
            OldBlock::Freed(block) => self.live_bytes = self.live_bytes.wrapping_sub(block.size),
            OldBlock::Evicted(_) => self.displaced -= 1,
            _ => return *self.shown.earlier_frees.get_or_insert(0) += 1,
        }
        self.held -= 1;
    }
}

fn new_site(frames: impl Iterator<Item = Arc<Frame>>, cause: Option<Incomplete>, depth: Option<u32>) -> Site {
    let is_logger =
        |frame: &Arc<Frame>| frame.module_name().is_some_and(|name| name.starts_with("liblog-malloc2"));
    let mut frames: Vec<_> = frames.skip_while(is_logger).collect();
    // log-malloc2 ends a stack that is shorter than its limit with a null address.
    let has_end = frames.pop_if(|frame| frame.address == 0).is_some();
    let is_short = depth.is_some_and(|depth| frames.iter().filter(|it| !it.inlined).count() < depth as usize);
    let is_at_start = frames.last().is_some_and(|frame| frame.function.as_deref() == Some("_start"));
    let is_whole = !frames.is_empty() && (has_end || is_short || is_at_start);
    let incomplete = cause.or((!is_whole).then_some(Incomplete::Depth));
    // A record with no stack was not cut at any depth.
    let (complete, incomplete) =
        (incomplete.is_none(), incomplete.filter(|cause| !frames.is_empty() || *cause != Incomplete::Depth));
    let totals = Totals::zero(true);
    Site { totals, min_size: u64::MAX, complete, incomplete, frames, ..Site::default() }
}
