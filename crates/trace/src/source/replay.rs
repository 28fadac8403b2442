//! Plays saved records back, so that a trace can be tested with no kernel and no thread.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use heaptrace_common::rule::Rule;
use heaptrace_profile::Note;

use super::{Control, Feed, Queue, Source};
use crate::recording::{Batch, Event, Feedback, Processes, SourceReport};

/// The batches, as a feed once delivered them.
pub struct Saved(pub VecDeque<Batch>);

impl Feed for Saved {
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn deliver(&mut self, _all: bool, queue: &mut dyn Queue) -> bool {
        self.0.drain(..).map(|batch| queue.push(batch)).count() > 0
    }
}

impl Queue for Vec<Batch> {
    fn bytes(&self) -> usize {
        self.iter().map(|batch| batch.records.bytes()).sum()
    }

    fn push(&mut self, batch: Batch) {
        Vec::push(self, batch);
    }
}

/// What a replay has been told, and what it is to answer.
#[derive(Default)]
pub struct State {
    pub rules: HashMap<(u64, u64), Rule>,
    /// The paths of the files that it was told of, and the pids that it was told to drop.
    pub files: Vec<std::path::PathBuf>,
    pub dropped: Vec<u32>,
    pub is_recording: bool,
    pub lost_events: u64,
    pub cost_percent: f64,
}

#[derive(Clone, Default)]
pub struct Replay(Arc<Mutex<State>>);

impl Replay {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Feedback for Replay {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        *self.state().rules.entry((space, pc)).or_insert_with(find)
    }

    fn notify(&mut self, event: Event<'_>, _: &Processes) -> Vec<Note> {
        match event {
            Event::FileMapped { file, .. } => self.state().files.push(file.module.path.clone()),
            Event::Dropped { pid } => self.state().dropped.push(pid),
            _ => {}
        }
        Vec::new()
    }
}

impl Source for Replay {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        Ok(Some(pid.into()))
    }

    fn control(&mut self, control: Control<'_>, _: &Processes) -> Result<Vec<Note>> {
        match control {
            Control::Start | Control::Resume => self.state().is_recording = true,
            Control::Pause | Control::Stop => self.state().is_recording = false,
            _ => {}
        }
        Ok(Vec::new())
    }

    fn lost_events(&self) -> u64 {
        self.state().lost_events
    }

    fn recent_cost(&mut self, _now_ns: u64) -> f64 {
        self.state().cost_percent
    }

    fn report(&self) -> SourceReport {
        let lost_events = self.lost_events();
        SourceReport { lost_events, may_have_lost: lost_events > 0, ..SourceReport::default() }
    }
}
