//! Follows the cost of a trace over time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use heaptrace_common::state::Counters;

use super::Options;
use crate::probe::cost::Prices;
use crate::profile::Overhead;

/// The recent cost is a mean over this long.
const WINDOW_NS: u64 = 2_000_000_000;
/// A shorter burst is spread over this long, so that a moment's work does not end a trace.
const SHORTEST_NS: u64 = 1_000_000_000;
/// Percent of a CPU.
const HIGH: f64 = 5.0;

#[derive(Default)]
pub struct Meter {
    /// Replaced when they have been measured, which happens on another thread.
    pub prices: Arc<Mutex<Prices>>,
    readings: VecDeque<(u64, Counters)>,
    at_start: Counters,
}

impl Meter {
    fn cost_ns(&self, counters: &Counters) -> f64 {
        self.prices.lock().map_or(0.0, |prices| prices.total_ns(counters))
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

    pub fn overall(&self, counters: &Counters, duration_ns: u64, options: &Options) -> Overhead {
        let cost_ns = self.cost_ns(counters) - self.cost_ns(&self.at_start);
        let percent = 100.0 * cost_ns / duration_ns.max(1) as f64;
        Overhead { cpu_ms: cost_ns / 1e6, percent, advice: advice(percent, options).map(Into::into) }
    }
}

/// Names a cheaper mode, when the cost is high and there is one.
pub fn advice(percent: f64, options: &Options) -> Option<&'static str> {
    match options.sampling {
        _ if percent < HIGH || options.growth => None,
        _ if options.detailed => {
            Some("--min-size leaves out small blocks, which then cost about half as much.")
        }
        Some(_) => Some("--growth probes no allocator call and costs next to nothing."),
        None => Some("--sample-bytes 512k costs about half as much, and --growth next to nothing."),
    }
}
