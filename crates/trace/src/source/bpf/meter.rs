//! Follows the cost of a trace over time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use heaptrace_common::state::Counters;

use super::cost::Prices;

/// The recent cost is a mean over this long.
const WINDOW_NS: u64 = 2_000_000_000;
/// A shorter burst is spread over this long, so that a moment's work does not end a trace.
const SHORTEST_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Meter {
    /// Replaced when they have been measured, which happens on another thread.
    pub prices: Arc<Mutex<Prices>>,
    readings: VecDeque<(u64, Counters)>,
    at_start: Counters,
}

impl Meter {
    fn cost_ns(&self, counters: &Counters) -> f64 {
        self.prices().total_ns(counters)
    }

    pub fn restart(&mut self, now_ns: u64, counters: Counters) {
        (self.readings, self.at_start) = ([(now_ns, counters)].into(), counters);
    }

    /// Takes a reading, and gives the recent cost in percent of a CPU.
    pub fn read(&mut self, now_ns: u64, counters: Counters) -> f64 {
        while self.readings.get(1).is_some_and(|(time, _)| now_ns - time >= WINDOW_NS) {
            self.readings.pop_front();
        }
        self.readings.push_back((now_ns, counters));
        let (since_ns, before) = &self.readings[0];
        100.0 * (self.cost_ns(&counters) - self.cost_ns(before)) / (now_ns - since_ns).max(SHORTEST_NS) as f64
    }

    /// Since the restart.
    pub fn total_ns(&self, counters: &Counters) -> f64 {
        self.cost_ns(counters) - self.cost_ns(&self.at_start)
    }

    pub fn prices(&self) -> Prices {
        self.prices.lock().map(|prices| *prices).unwrap_or_default()
    }
}
