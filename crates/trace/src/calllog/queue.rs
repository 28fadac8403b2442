//! Carries entries to the writer. It never makes the sender wait: when full, it counts what it drops.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::entry::Entry;

/// Few enough that the lock is soon free again.
const TAKEN_AT_ONCE: usize = 8192;

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    capacity: usize,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    /// Once full it drops until half empty, so that the log has a few long gaps and not many short ones.
    dropping: bool,
    closed: bool,
}

impl Queue {
    pub fn new(bytes: u64) -> Self {
        let bytes = bytes.min(heaptrace_os::own::available::room() / 8);
        let capacity = (bytes / size_of::<Entry>() as u64) as usize;
        Self { state: Mutex::default(), changed: Condvar::new(), capacity }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn send(&self, entries: impl Iterator<Item = Entry>) {
        let mut state = self.lock();
        for entry in entries {
            let length = state.entries.len();
            state.dropping = length >= if state.dropping { self.capacity / 2 } else { self.capacity };
            // The events that give a log its structure have room of their own.
            if !state.dropping || (matches!(entry, Entry::Event(_)) && length < 2 * self.capacity) {
                state.entries.push_back(entry);
            } else if let Some(Entry::Dropped(count)) = state.entries.back_mut() {
                *count += 1;
            } else {
                state.entries.push_back(Entry::Dropped(1));
            }
        }
        self.changed.notify_one();
    }

    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.changed.notify_one();
    }

    /// Moves the next entries to `batch`, if any come within `patience`. False after the last.
    pub(super) fn receive(&self, batch: &mut Vec<Entry>, patience: Duration) -> bool {
        let is_idle = |state: &mut State| state.entries.is_empty() && !state.closed;
        let waited = self.changed.wait_timeout_while(self.lock(), patience, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let count = state.entries.len().min(TAKEN_AT_ONCE);
        batch.extend(state.entries.drain(..count));
        count > 0 || !state.closed
    }
}
