//! Estimates the CPU time that tracing takes from the target.
//!
//! The probes count their hits and time a sample of their own runs. They cannot time the trap that
//! leads to them, so heaptrace measures that on a few instructions of its own.

use std::hint::black_box;
use std::time::Instant;

use heaptrace_common::state::Counters;

/// Nanoseconds for each thing that [`Counters`] counts.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub emulated: f64,
    pub stepped: f64,
    pub system_call: f64,
}

impl Default for Prices {
    /// Typical of a virtual machine. They stand until the measurement is done.
    fn default() -> Self {
        Self { emulated: 400.0, stepped: 4000.0, system_call: 50.0 }
    }
}

impl Prices {
    pub fn total_ns(&self, counters: &Counters) -> f64 {
        (counters.emulated_hits + counters.return_hits) as f64 * self.emulated
            + counters.stepped_hits as f64 * self.stepped
            + counters.system_calls as f64 * self.system_call
            + counters.busy_ns as f64
    }
}

/// The time of a system call that does nothing. Its rise is what `--growth` costs every process.
pub fn time_system_call() -> f64 {
    time(|| {
        black_box(rustix::process::getppid());
    })
}

/// The best of several rounds, in nanoseconds a call.
pub fn time(call: impl Fn()) -> f64 {
    const CALLS: u32 = 100;
    let round = |_| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / f64::from(CALLS)
    };
    (0..5).map(round).fold(f64::INFINITY, f64::min)
}
