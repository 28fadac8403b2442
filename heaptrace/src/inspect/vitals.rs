//! What must be known of a process before it dies: its size, and its cgroup's limit.

use std::time::Instant;

use foldhash::HashMap;

use super::Counters;
use crate::memory::available::Limited;
use crate::model::{MemoryLimit, Profile};

/// More processes than this are not watched, or a look would take too long.
const MOST_PROCESSES: usize = 64;
/// Less growth than this gives no rate worth quoting.
const NOTICEABLE: u64 = 1 << 20;

/// A smaller process was seen only while it was being loaded.
const LOADED: u64 = 256 << 10;

#[derive(Default)]
pub struct Vitals {
    last: HashMap<u32, Counters>,
    /// When the limited group was first seen and last, and how it stood.
    group: Option<[(Instant, Limited); 2]>,
}

impl Vitals {
    /// The limit is that of the first of the processes that runs.
    pub fn look(&mut self, pids: &[u32]) {
        if self.last.len() > 16 * MOST_PROCESSES {
            self.last.retain(|pid, _| pids.contains(pid));
        }
        let mut running = None;
        for &pid in pids.iter().take(MOST_PROCESSES) {
            let Some(counters) = Counters::read(pid) else { continue };
            self.last.insert(pid, counters);
            running.get_or_insert(pid);
        }
        // A process that is dying has given up its memory before it leaves its group.
        let Some(group) =
            running.and_then(|pid| Limited::around(pid).filter(|_| Counters::read(pid).is_some()))
        else {
            return;
        };
        let now = (Instant::now(), group);
        let first =
            self.group.take().map(|[first, _]| first).filter(|(_, first)| first.directory == now.1.directory);
        self.group = Some([first.unwrap_or_else(|| now.clone()), now]);
    }

    pub fn last(&self, pid: u32) -> Option<Counters> {
        self.last.get(&pid).copied()
    }

    pub fn limit(&self) -> Option<MemoryLimit> {
        let [(began, first), (now, last)] = self.group.as_ref()?;
        let grown = last.used.checked_sub(first.used).filter(|grown| *grown >= NOTICEABLE);
        let left = last.limit.saturating_sub(last.used) as f64;
        let seconds_away = grown.map(|grown| left * now.duration_since(*began).as_secs_f64() / grown as f64);
        Some(MemoryLimit { bytes: last.limit, used_bytes: last.used, seconds_away })
    }

    pub fn describe(&self, profile: &mut Profile) {
        profile.limit = self.limit();
        for ending in &mut profile.endings {
            ending.resident_bytes =
                self.last(ending.pid).map(|counters| counters.bytes()).filter(|bytes| *bytes >= LOADED);
        }
    }
}
