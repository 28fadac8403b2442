//! Spaces out work that is repeated while a trace runs, so that it stays a small part of one CPU.

use std::time::{Duration, Instant};

/// The rest after a round, as a multiple of the time that the round took.
const REST_FACTOR: u32 = 9;

pub struct Pace {
    shortest: Duration,
    started: Option<Instant>,
    cost: Duration,
    cost_before: Duration,
}

impl Pace {
    /// Rounds start at least `shortest` apart.
    pub fn new(shortest: Duration) -> Self {
        Self { shortest, started: None, cost: Duration::ZERO, cost_before: Duration::ZERO }
    }

    pub fn start_round(&mut self, now: Instant) {
        self.started = Some(now);
        self.cost_before = std::mem::take(&mut self.cost);
    }

    /// Adds to the time that the present round took.
    pub fn charge(&mut self, cost: Duration) {
        self.cost += cost;
    }

    /// How long until the next round may start.
    pub fn wait(&self, now: Instant) -> Duration {
        // One slow round, such as the first, which reads the debug info, says little about the next.
        let rest = self.cost.min(self.cost_before) * REST_FACTOR;
        let due = self.started.map(|started| started + self.shortest.max(self.cost + rest));
        due.map_or(Duration::ZERO, |due| due.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_rounds_are_spaced_out_but_one_is_forgiven() {
        let (mut pace, mut now) = (Pace::new(Duration::from_secs(1)), Instant::now());
        assert_eq!(pace.wait(now), Duration::ZERO);
        for (cost_ms, wait_ms) in [(8000, 0), (10, 990), (500, 500), (500, 4500), (10, 990)] {
            let cost = Duration::from_millis(cost_ms);
            pace.start_round(now);
            pace.charge(cost);
            now += cost;
            assert_eq!(pace.wait(now).as_millis(), wait_ms);
        }
    }
}
