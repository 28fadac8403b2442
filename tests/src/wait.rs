//! Deadlines.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How long any one wait may take. An emulated machine gets longer.
pub fn patience() -> Duration {
    Duration::from_secs(if crate::in_guest() { 600 } else { 120 })
}

/// Polls until `check` gives a value. `what` completes the words "gave up waiting for".
pub fn wait_until<T>(what: &str, check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, patience(), check)
}

pub(crate) fn poll<T>(
    what: &str,
    limit: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = check()? {
            return Ok(value);
        }
        let waited = start.elapsed();
        ensure!(waited < limit, "gave up waiting for {what} after {limit:?}");
        // Overshoots by about 1%, so that a benchmark can time a wait.
        std::thread::sleep((waited / 100).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}
