//! What must be known of a process before it dies: its size over time, and its cgroup's limit.

use std::time::Instant;

use foldhash::HashMap;
use heaptrace_profile::reading::Counters;
use heaptrace_profile::{Kinds, MemoryHistory, MemoryLimit, Profile};

use super::counters;
use crate::cgroup::{Groups, Limited};

/// More processes than this are not watched, or a sample would take too long.
const MOST_PROCESSES: usize = 64;
/// Less growth than this gives no rate worth quoting.
const NOTICEABLE: u64 = 1 << 20;

/// A smaller process was seen only while it was being loaded.
const LOADED: u64 = 256 << 10;

#[derive(Default)]
pub struct Monitor {
    last: HashMap<u32, Counters>,
    groups: Groups,
    /// When the limited group was first seen and last, and how it stood.
    group: Option<[(Instant, Limited); 2]>,
    /// With the moment that it began.
    history: Option<(Instant, MemoryHistory)>,
}

impl Monitor {
    /// From now on each sample adds to the history, which starts out empty.
    pub fn start_history(&mut self) {
        self.history = Some((Instant::now(), MemoryHistory::default()));
    }

    fn add_to_history(&mut self, read: &[Counters], unread: usize) {
        let Some((began, history)) = self.history.as_mut().filter(|_| !read.is_empty()) else { return };
        let mut kinds = Kinds::new();
        read.iter()
            .flat_map(Counters::kinds)
            .for_each(|(kind, bytes)| *kinds.entry(kind).or_default() += bytes);
        history.processes = history.processes.max(read.len() as u64);
        history.unread_processes = history.unread_processes.max(unread as u64);
        history.add(began.elapsed().as_millis() as u64, kinds);
    }

    /// The limit is that of the first of the processes that runs.
    pub fn sample(&mut self, pids: &[u32]) {
        if self.last.len() > 16 * MOST_PROCESSES {
            self.last.retain(|pid, _| pids.contains(pid));
        }
        let (mut running, mut read) = (None, Vec::new());
        for &pid in pids.iter().take(MOST_PROCESSES) {
            let Some(now) = counters(pid) else { continue };
            self.last.insert(pid, now);
            running.get_or_insert(pid);
            read.push(now);
        }
        self.add_to_history(&read, pids.len().saturating_sub(MOST_PROCESSES));
        let Some(pid) = running else { return };
        self.groups.follow(pid);
        // A process that is dying has given up its memory before it leaves its group.
        let Some(group) = self.groups.tightest().filter(|_| counters(pid).is_some()) else { return };
        let now = (Instant::now(), group);
        let first = self.group.take().map(|[first, _]| first).filter(|(_, first)| first.id == group.id);
        self.group = Some([first.unwrap_or(now), now]);
    }

    pub fn last(&self, pid: u32) -> Option<Counters> {
        self.last.get(&pid).copied()
    }

    pub fn limit(&self) -> Option<MemoryLimit> {
        let [(began, first), (now, last)] = self.group.as_ref()?;
        let grown = last.used.checked_sub(first.used).filter(|grown| *grown >= NOTICEABLE);
        // The kernel may drop what has grown, and then the limit is never reached.
        let grown = grown.filter(|grown| last.unsplit.saturating_sub(first.unsplit) < grown / 2);
        let left = last.limit.saturating_sub(last.used) as f64;
        let seconds_away = grown.map(|grown| left * now.duration_since(*began).as_secs_f64() / grown as f64);
        Some(MemoryLimit { bytes: last.limit, used_bytes: last.used, seconds_away })
    }

    pub fn describe(&self, profile: &mut Profile) {
        profile.limit = self.limit();
        profile.memory_history =
            self.history.as_ref().map(|(_, history)| history.clone()).filter(|it| !it.points.is_empty());
        for ending in &mut profile.endings {
            ending.resident_bytes =
                self.last(ending.pid).map(|counters| counters.bytes()).filter(|bytes| *bytes >= LOADED);
        }
    }
}
