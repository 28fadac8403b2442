//! The clock of the probes' events.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

use crate::procfs::Proc;

/// The host's `CLOCK_MONOTONIC`, also from inside a time namespace, which shifts ours.
pub fn monotonic_ns() -> u64 {
    static SHIFT_NS: LazyLock<i64> =
        LazyLock::new(|| shift_ns(&Proc::own().text("timens_offsets")).unwrap_or(0));
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64).wrapping_add_signed(-*SHIFT_NS)
}

fn shift_ns(offsets: &str) -> Option<i64> {
    let mut fields = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?.split_whitespace();
    let mut number = || fields.next()?.parse::<i64>().ok();
    number()?.checked_mul(1_000_000_000)?.checked_add(number()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_namespace_can_run_behind() {
        assert_eq!(super::shift_ns("monotonic          -2 500000000\nboottime 9 0\n"), Some(-1_500_000_000));
    }
}
