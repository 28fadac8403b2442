//! When a watch does each of its jobs. The longer it has run, the less of the time they take.

use std::time::{Duration, Instant};

use heaptrace_profile::MemoryLimit;

const SHORTEST_POLL: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(600);

/// A job that comes after a rest of many times what it took.
#[derive(Clone, Copy)]
pub struct Job {
    begun: Instant,
    rested: Instant,
    /// With no other cause it is done now, and then each time that the watch has doubled in length.
    due: Duration,
}

impl Job {
    pub fn first_due_after(due: Duration) -> Self {
        let now = Instant::now();
        Self { begun: now, rested: now, due }
    }

    pub fn is_rested(&self) -> bool {
        Instant::now() >= self.rested
    }

    pub fn is_due(&self) -> bool {
        self.is_rested() && self.begun.elapsed() >= self.due
    }

    pub fn took(&mut self, cost: Duration) {
        let elapsed = self.begun.elapsed();
        self.rested = Instant::now() + cost * rest_factor(elapsed);
        self.due = self.due.max(elapsed + elapsed.min(LONGEST_GAP));
    }
}

/// From 30 at first to 1,000 after a quarter of an hour.
fn rest_factor(elapsed: Duration) -> u32 {
    elapsed.as_secs().clamp(30, 1000) as u32
}

/// The time until the counters are next read, if that took `cost`.
pub fn poll_interval(elapsed: Duration, cost: Duration) -> Duration {
    (elapsed / 300)
        .clamp(SHORTEST_POLL, LONGEST_POLL)
        .max((cost * rest_factor(elapsed) / 3).min(10 * LONGEST_POLL))
}

/// Tells each time that half of the room under a limit has gone, once half of the limit is used.
#[derive(Default)]
pub struct Approach {
    room: Option<u64>,
}

impl Approach {
    pub fn has_come_nearer(&mut self, limit: Option<MemoryLimit>) -> bool {
        let Some(MemoryLimit { bytes, used_bytes, .. }) = limit else { return false };
        // The last of the room comes and goes with the kernel's batches.
        let (room, least) = (bytes.saturating_sub(used_bytes), bytes / 128);
        let before = self.room.unwrap_or(room);
        let is_nearer = room <= before / 2 && room <= bytes / 2 && before > least;
        // Room that comes and goes with a collector is no new approach. A service that has shrunk by half starts anew.
        self.room = Some(if is_nearer {
            room
        } else if room > bytes / 2 {
            before.max(room)
        } else {
            before
        });
        is_nearer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_neared_a_few_times_however_slowly_or_unevenly() {
        let mut approach = Approach::default();
        let mut nears = |used_bytes: &u64| {
            approach.has_come_nearer(Some(MemoryLimit {
                bytes: 1024,
                used_bytes: *used_bytes,
                seconds_away: None,
            }))
        };
        assert_eq!(Vec::from_iter((0..=1024).filter(&mut nears)), [512, 768, 896, 960, 992, 1008, 1016]);
        assert!(![900, 1020, 800, 1024].iter().any(&mut nears));
        assert!(!nears(&100) && nears(&700));
    }
}
