//! Tells when a trace has cost too much.

/// For how long a trace may cost more than [`CostLimit::sustained`].
const SUSTAINED_NS: u64 = 10_000_000_000;

/// In percent of a CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct CostLimit {
    /// The trace ends as soon as it costs more.
    pub at_once: Option<f64>,
    /// It ends when it has cost more for ten seconds.
    pub sustained: Option<f64>,
    /// The cost is looked at more often, for a trace that the user did not ask for.
    pub is_strict: bool,
}

#[derive(Default)]
pub struct Overhead {
    last_ns: Option<u64>,
    /// The time above the sustained limit, less the time below it since. So a short lull forgives little.
    above_ns: u64,
}

impl Overhead {
    /// Takes a reading of the recent cost, in percent of a CPU, and gives the limit that it has passed.
    pub fn passed_limit(&mut self, limit: &CostLimit, now_ns: u64, cost: f64) -> Option<f64> {
        let step_ns = now_ns - self.last_ns.replace(now_ns).unwrap_or(now_ns);
        let is_passed = |limit: &f64| cost > *limit;
        let sustained = limit.sustained.filter(is_passed);
        self.above_ns =
            if sustained.is_some() { self.above_ns + step_ns } else { self.above_ns.saturating_sub(step_ns) };
        limit.at_once.filter(is_passed).or(sustained.filter(|_| self.above_ns >= SUSTAINED_NS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a trace ends, if its cost is each of these for so many seconds.
    fn end(stretches: &[(f64, usize)]) -> Option<u64> {
        let limit = CostLimit { sustained: Some(50.0), ..CostLimit::default() };
        let mut overhead = Overhead::default();
        let costs = stretches.iter().flat_map(|&(cost, seconds)| std::iter::repeat_n(cost, seconds));
        let mut readings = (0..).zip([0.0].into_iter().chain(costs));
        let found =
            readings.find(|&(at, cost)| overhead.passed_limit(&limit, at * 1_000_000_000, cost).is_some());
        found.map(|(at, _)| at)
    }

    #[test]
    fn only_ten_seconds_above_the_limit_end_a_trace() {
        assert_eq!(end(&[(50.0, 100)]), None);
        assert_eq!(end(&[(0.0, 100), (51.0, 100)]), Some(110));
        assert_eq!(end(&[(800.0, 9), (0.0, 9), (800.0, 9)]), None);
        assert_eq!(end(&[(90.0, 9), (40.0, 1), (90.0, 9)]), Some(12));
    }
}
