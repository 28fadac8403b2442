//! What a trace has seen so far: its processes, their stacks and their ledgers.
//!
//! It takes batches of records from any source. It loads no probe and starts no thread.

mod batch;
mod check;
mod code;
mod copies;
mod exited;
mod feedback;
mod files;
mod frames;
mod gaps;
mod leaks;
mod lifecycle;
mod pages;
mod process;
mod segments;
mod stacks;
mod stopwatch;
mod summary;
mod suppress;
mod tap;

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use heaptrace_binary::probe::allocator::Pool;
use heaptrace_binary::runtime::jit::Recipes;
use heaptrace_binary::runtime::python::CodeObjects;
use heaptrace_binary::unwind::Pages;
use heaptrace_common::python;
use heaptrace_profile::caveat::{Caveat, Severity};
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Ending, Sampling};

use self::batch::Decoded;
pub use self::batch::{Batch, MappingChange, MappingEvent};
pub use self::check::Checks;
use self::exited::Exited;
pub use self::feedback::{Event, Feedback, NO_RULE};
pub use self::files::{Files, MappedFile};
pub use self::frames::{Position, name as name_positions};
pub use self::leaks::Excuses;
pub use self::process::Process;
use self::stopwatch::Stopwatch;
pub use self::summary::{SourceReport, Unnamed};
pub use self::tap::{Stacks, Tap};
use crate::ledger::{self, Ledger};

/// The running processes, by pid.
pub type Processes = HashMap<u32, Process>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub measure: Measure,
    pub track_free: bool,
    pub sampling: Option<Sampling>,
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    pub stack_depth: u32,
    /// Beyond this many sites in a process, new stacks keep only their first frames.
    pub most_sites: usize,
    pub pool: Pool,
    pub system_wide: bool,
    /// Calls come whole, for a [`Tap`].
    pub detailed: bool,
    /// Only the frees of recorded blocks come, even if every block is recorded.
    pub gated: bool,
}

impl Settings {
    pub const MOST_SITES: usize = 250_000;

    /// Some blocks go unrecorded, so the source leaves out their frees.
    pub fn is_selective(&self) -> bool {
        let filtered =
            self.gated || self.sampling.is_some() || self.min_size.is_some() || self.max_size.is_some();
        self.track_free && filtered && self.measure == Measure::Blocks
    }
}

pub struct Recording {
    settings: Settings,
    files: Files,
    /// It has the books of each running process.
    ledger: Ledger,
    processes: Processes,
    exited: Exited,
    endings: Vec<Ending>,
    /// Those that wait for the records to catch up with them, oldest first.
    mappings: VecDeque<MappingEvent>,
    pages: Pages,
    recipes: Recipes,
    code_objects: CodeObjects,
    /// By thread, until the stack that they belong to comes.
    python_frames: HashMap<u32, (python::Frames, Vec<python::Frame>)>,
    stopwatch: Stopwatch,
    counts: Counts,
    /// Processes that seemed gone at the last look, with no exit seen.
    missing: Vec<u32>,
    /// In the order in which they arose. The list only grows.
    caveats: Vec<Caveat>,
    gaps: gaps::Gaps,
    /// The target is a command that heaptrace started.
    is_launch: bool,
    peak_of_rest: Option<suppress::PeakOfRest>,
    tap: Option<Box<dyn Tap>>,
}

#[derive(Default)]
struct Counts {
    /// Calls of processes whose start was lost.
    orphan_calls: u64,
    unknown_records: u64,
    /// Losses from before the last reset, which no longer matter.
    forgiven_losses: u64,
    whole_stacks: u64,
    finished_stacks: u64,
    rules: u64,
}

impl Recording {
    pub fn new(settings: Settings) -> Self {
        let ledger = Ledger::new(ledger::Settings {
            track_free: settings.track_free,
            growth: settings.measure != Measure::Blocks,
            sampling: settings.sampling,
            sizes: settings.min_size.unwrap_or(0)..=settings.max_size.unwrap_or(u64::MAX),
            page_bytes: rustix::param::page_size() as u64,
            origin_ns: 0,
        });
        let files = Files::new((settings.measure == Measure::Blocks).then(|| settings.pool.clone()));
        let (processes, exited, mappings, pages, stopwatch, counts, missing, caveats, tap) =
            Default::default();
        Self {
            settings,
            files,
            ledger,
            processes,
            exited,
            endings: Vec::new(),
            mappings,
            pages,
            recipes: Recipes::default(),
            code_objects: CodeObjects::default(),
            python_frames: HashMap::default(),
            stopwatch,
            counts,
            missing,
            caveats,
            gaps: gaps::Gaps::default(),
            is_launch: false,
            peak_of_rest: None,
            tap,
        }
    }

    pub fn processes(&self) -> &Processes {
        &self.processes
    }

    /// Applies a batch. What the source should hear of, it hears at once.
    pub fn take(&mut self, batch: &mut Batch, source: &mut dyn Feedback) {
        if !batch.mappings.is_empty() {
            self.mappings.extend(batch.mappings.drain(..));
            self.mappings.make_contiguous().sort_by_key(|mapping| mapping.time_ns);
        }
        let mut records = batch.records.iter();
        loop {
            self.feed_tap(&records);
            let Some(record) = self.ledger.apply_calls(&mut records) else { break };
            match Decoded::of(record) {
                Some(Decoded::Call) => self.counts.orphan_calls += 1,
                Some(Decoded::Stack(stack, frames)) => self.take_stack(stack, frames, source),
                Some(Decoded::Page { header, address, words }) => self.pages.add(header, address, words),
                Some(Decoded::Process(change, event)) => {
                    if matches!(change, batch::ProcessChange::Exit) {
                        self.keep_gaps(&event.header, source);
                    }
                    self.take_process_event(change, event, source);
                }
                Some(Decoded::Heap(call)) => self.ledger.apply_to_heap(&call),
                Some(Decoded::Segment(call)) => self.take_segment(call),
                Some(Decoded::CodeChanged { pid, ticket }) => {
                    self.tell(source, Event::CodeRead { pid, ticket })
                }
                Some(Decoded::PythonFrames(head, frames)) => {
                    drop(self.python_frames.insert(head.header.tid, (*head, frames.into())))
                }
                Some(Decoded::PythonCode(code, contents)) => self.take_python_code(code, contents, source),
                None => self.counts.unknown_records += 1,
            }
        }
        self.tap.iter_mut().for_each(|tap| tap.flush());
        self.settle_peak(false);
        if let Some(time_ns) = batch.complete_until_ns {
            self.take_mappings(time_ns, source);
        }
    }

    fn tell(&mut self, source: &mut dyn Feedback, event: Event<'_>) {
        let caveats = source.notify(event, &self.processes);
        self.note(caveats);
    }

    /// Adds each caveat to the report, once.
    pub fn note(&mut self, caveats: impl IntoIterator<Item = Caveat>) {
        const MOST_CAVEATS: usize = 40;
        for caveat in caveats {
            self.gaps.extend(caveat.gap());
            // There is room for some of the gravest, however many others came first.
            let most = if caveat.severity() == Severity::Wrong { 2 * MOST_CAVEATS } else { MOST_CAVEATS };
            let caveat = if self.caveats.len() < most { caveat } else { Caveat::More(None) };
            if !self.caveats.contains(&caveat) {
                self.caveats.push(caveat);
            }
        }
    }

    pub fn endings(&self) -> &[Ending] {
        &self.endings
    }

    /// Those that arose at some moment. A profile adds those that follow from its figures.
    pub fn caveats(&self) -> &[Caveat] {
        &self.caveats
    }

    /// Since the last reset, given all that the source has ever lost.
    pub fn lost_events(&self, by_source: u64) -> u64 {
        by_source + self.counts.orphan_calls + self.counts.unknown_records - self.counts.forgiven_losses
    }

    /// The figures begin now.
    pub fn start(&mut self, now_ns: u64, unix_ms: u64) {
        self.ledger.settings.origin_ns = now_ns;
        self.stopwatch.start(now_ns, unix_ms);
    }

    /// Forgets every figure. [`Recording::start`] comes next.
    pub fn clear(&mut self, lost_by_source: u64) {
        self.ledger.books.values_mut().for_each(|books| books.reset());
        (self.ledger.timeline, self.peak_of_rest) = Default::default();
        self.exited = Exited::default();
        self.counts.forgiven_losses += self.lost_events(lost_by_source);
    }

    pub fn stopwatch(&mut self) -> &mut Stopwatch {
        &mut self.stopwatch
    }

    pub fn elapsed(&self, now_ns: u64) -> Duration {
        Duration::from_nanos(self.stopwatch.end(now_ns).saturating_sub(self.ledger.settings.origin_ns))
    }
}
