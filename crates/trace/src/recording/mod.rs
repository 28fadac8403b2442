//! What a trace has seen so far: its processes, their stacks and their ledgers.
//!
//! It takes batches of records from any source. It loads no probe and starts no thread.

mod batch;
mod code;
mod copies;
mod exited;
mod feedback;
mod files;
mod frames;
mod leaks;
mod lifecycle;
mod mappings;
mod notes;
mod pages;
mod process;
mod residency;
mod segments;
mod stacks;
mod stopwatch;
mod summary;
mod suppress;
mod tap;

use std::time::Duration;

use foldhash::HashMap;
use heaptrace_common::event::{Header, Stack};
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Ending, Note, Sampling};

use self::batch::Decoded;
pub use self::batch::{Batch, MappingChange, MappingEvent};
use self::exited::Exited;
pub use self::feedback::{Event, Feedback, NO_RULE};
pub use self::files::{Files, MappedFile};
pub use self::frames::{Position, name as name_positions};
pub use self::leaks::UncheckedReasons;
use self::mappings::Mappings;
use self::notes::Notes;
pub use self::process::Process;
pub use self::residency::Checks;
use self::stacks::StackReader;
use self::stopwatch::Stopwatch;
pub use self::summary::{SourceReport, Unnamed};
pub use self::tap::{Stacks, Tap};
use crate::ledger::{self, Ledger, Record, is_call};
use crate::probe::allocator::Pool;

/// The running processes, by pid.
pub type Processes = HashMap<u32, Process>;

#[derive(Clone, Debug, Default)]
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

#[derive(Default)]
pub struct Recording {
    settings: Settings,
    ledger: Ledger,
    processes: Processes,
    exited: Exited,
    endings: Vec<Ending>,
    /// Processes that seemed gone at the last look, with no exit seen.
    missing: Vec<u32>,
    mappings: Mappings,
    stacks: StackReader,
    stopwatch: Stopwatch,
    losses: Losses,
    notes: Notes,
    peak_of_rest: Option<suppress::PeakOfRest>,
    tap: Option<Box<dyn Tap>>,
}

#[derive(Default)]
struct Losses {
    /// Calls of processes whose start was lost.
    orphan_calls: u64,
    unknown_records: u64,
    /// Those from before the last reset, which no longer matter.
    before_reset: u64,
}

impl Recording {
    pub fn new(settings: Settings) -> Self {
        let ledger = Ledger::new(ledger::Settings {
            track_free: settings.track_free,
            measure: settings.measure,
            sampling: settings.sampling,
            sizes: settings.min_size.unwrap_or(0)..=settings.max_size.unwrap_or(u64::MAX),
            page_bytes: rustix::param::page_size() as u64,
            origin_ns: 0,
        });
        let mut recording = Self { ledger, ..Self::default() };
        recording.mappings.files =
            Files::new((settings.measure == Measure::Blocks).then(|| settings.pool.clone()));
        Self { settings, ..recording }
    }

    pub fn processes(&self) -> &Processes {
        &self.processes
    }

    /// Applies a batch. What the source should hear of, it hears at once.
    pub fn take(&mut self, batch: &mut Batch, source: &mut dyn Feedback) {
        self.mappings.queue(&mut batch.mappings);
        let mut records = batch.records.iter();
        while let Some(record) = records.clone().next() {
            let Header { pid, kind, .. } = record.header();
            match self.processes.get_mut(&pid).filter(|_| is_call(kind)) {
                Some(process) => {
                    self.tap.iter_mut().for_each(|tap| tap::show_calls(&mut **tap, process, records.clone()));
                    self.ledger.apply_calls(pid, &mut process.ledger, &mut records);
                }
                None => {
                    records.next();
                    self.take_record(record, source);
                }
            }
        }
        self.tap.iter_mut().for_each(|tap| tap.flush());
        self.settle_peak(false);
        if let Some(time_ns) = batch.complete_until_ns {
            self.take_mappings(time_ns, source);
        }
    }

    fn take_record(&mut self, record: Record<'_>, source: &mut dyn Feedback) {
        let Header { pid, time_ns, .. } = record.header();
        match Decoded::of(record) {
            Some(Decoded::Call) => self.losses.orphan_calls += 1,
            Some(Decoded::Stack(stack, frames)) => self.take_stack(stack, frames, source),
            Some(Decoded::Page { header, address, words }) => self.stacks.pages.add(header, address, words),
            Some(Decoded::Process(change, event)) => {
                self.tap.iter_mut().for_each(|tap| tap.process_event(event));
                self.take_process_event(change, event, source);
            }
            Some(Decoded::Heap(call)) => {
                let Some(process) = self.processes.get_mut(&pid) else { return };
                self.ledger.change(&mut process.ledger, time_ns, |ledger, settings| {
                    ledger.apply_to_heap(&call, settings)
                });
            }
            Some(Decoded::Segment(call)) => self.take_segment(call),
            Some(Decoded::CodeChanged { ticket }) => self.tell(source, Event::CodeRead { pid, ticket }),
            Some(Decoded::PythonFrames(head, frames)) => self.stacks.add_python_frames(head, frames),
            Some(Decoded::PythonCode(code, contents)) => {
                self.take_mappings(time_ns, source);
                let Some(process) = self.processes.get(&pid) else { return };
                self.stacks.add_python_code(process, code, contents);
            }
            None => self.losses.unknown_records += 1,
        }
    }

    fn take_stack(&mut self, stack: &Stack, frames: &[u64], source: &mut dyn Feedback) {
        self.take_mappings(stack.header.time_ns, source);
        let Some(process) = self.processes.get_mut(&stack.header.pid) else {
            self.stacks.pages.take_skipped(stack.header.tid);
            return;
        };
        let known_sites = process.paths.len();
        let learned = self.stacks.read(stack, frames, process, &self.settings, source);
        if let Some(peak) = self.peak_of_rest.as_mut().filter(|_| process.paths.len() > known_sites) {
            peak.add_site(process);
        }
        while let Some((index, recipe)) = self.stacks.recipes.next_new() {
            self.tell(source, Event::NewRecipe { index, recipe: &recipe });
        }
        learned.into_iter().for_each(|event| self.tell(source, event));
    }

    fn take_mappings(&mut self, time_ns: u64, source: &mut dyn Feedback) {
        self.mappings.apply(time_ns, &mut self.processes, &mut self.notes, source);
    }

    fn tell(&mut self, source: &mut dyn Feedback, event: Event<'_>) {
        self.notes.add(source.notify(event, &self.processes));
    }

    pub fn note(&mut self, caveats: impl IntoIterator<Item = Note>) {
        self.notes.add(caveats);
    }

    pub fn endings(&self) -> &[Ending] {
        &self.endings
    }

    /// Those that arose at some moment. A profile adds those that follow from its figures.
    pub fn caveats(&self) -> &[Note] {
        &self.notes.caveats
    }

    /// Since the last reset, given all that the source has ever lost.
    pub fn lost_events(&self, by_source: u64) -> u64 {
        by_source + self.losses.orphan_calls + self.losses.unknown_records - self.losses.before_reset
    }

    /// The figures begin now.
    pub fn start(&mut self, now_ns: u64, unix_ms: u64) {
        self.ledger.settings.origin_ns = now_ns;
        self.stopwatch.start(now_ns, unix_ms);
    }

    /// Forgets every figure. [`Recording::start`] comes next.
    pub fn clear(&mut self, lost_by_source: u64) {
        self.processes.values_mut().for_each(|process| process.ledger.reset());
        (self.ledger.timeline, self.peak_of_rest) = Default::default();
        self.exited = Exited::default();
        self.losses.before_reset += self.lost_events(lost_by_source);
    }

    pub fn stopwatch(&mut self) -> &mut Stopwatch {
        &mut self.stopwatch
    }

    pub fn elapsed(&self, now_ns: u64) -> Duration {
        Duration::from_nanos(self.stopwatch.end(now_ns).saturating_sub(self.ledger.settings.origin_ns))
    }
}
