//! Lets one more consumer see the calls in order, beside the ledger.

use heaptrace_common::event::{Call, ProcessEvent};
use heaptrace_profile::{Incomplete, Note};

use super::process::Process;
use super::{Position, Recording, SourceReport};
use crate::ledger::Cursor;

/// It runs in the collector, so it must never wait.
pub trait Tap: Send {
    /// A process that was running before the trace.
    fn begin(&mut self, pid: u32, name: &str);
    /// `site` numbers the call's stack within its process.
    fn call(&mut self, call: &Call, site: u32, stacks: Stacks<'_>);
    fn process_event(&mut self, event: &ProcessEvent);
    /// The kernel's count of lost events, for those that no later event has placed.
    fn lost(&mut self, events: u64);
    /// Something that the trace could not see.
    fn note(&mut self, note: &Note);
    /// Ends a batch.
    fn flush(&mut self);
}

/// The stacks of one process.
#[derive(Clone, Copy)]
pub struct Stacks<'a>(&'a Process);

impl<'a> Stacks<'a> {
    /// The numbers of a site's positions, and why they end where they do.
    pub fn path(self, site: u32) -> (&'a [u32], Option<Incomplete>) {
        self.0
            .path(site as usize)
            .map_or((&[], Some(Incomplete::Lost)), |path| (&path.frames, path.incomplete))
    }

    pub fn has_glibc(self) -> bool {
        self.0.allocators.contains("glibc")
    }

    pub fn process_name(self) -> &'a str {
        &self.0.name
    }

    pub fn position(self, number: u32) -> &'a Position {
        &self.0.positions[number as usize]
    }

    pub fn within_depth(self, frames: &[u32], depth: usize) -> usize {
        self.0.within_depth(frames, depth)
    }
}

impl Recording {
    pub fn set_tap(&mut self, mut tap: Box<dyn Tap>) {
        // A launched command has no name yet, and begins with its `exec`.
        let mut running: Vec<_> = self.processes.values().filter(|it| !it.name.is_empty()).collect();
        running.sort_by_key(|process| process.pid);
        running.iter().for_each(|process| tap.begin(process.pid, &process.name));
        tap.flush();
        self.tap = Some(tap);
    }

    /// Returns the notes that it was given last.
    pub fn drop_tap(&mut self, now_ns: u64, source: SourceReport) -> Vec<Note> {
        let notes = Note::gravest_first(self.all_caveats(now_ns, source.caveats));
        if let Some(mut tap) = self.tap.take() {
            tap.lost(source.lost_events);
            notes.iter().for_each(|note| tap.note(note));
            if self.notes.gaps.is_cut_short() {
                tap.note(&Note::CutShort);
            }
        }
        notes
    }
}

/// Shows a tap the calls that the ledger is about to take.
pub(super) fn show_calls(tap: &mut dyn Tap, process: &Process, mut records: Cursor<'_>) {
    while let Some(call) = records.next_call_of(process.pid) {
        tap.call(&call, process.ledger.site_of(&call), Stacks(process));
    }
}
