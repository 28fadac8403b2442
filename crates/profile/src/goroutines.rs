//! The goroutines of Go processes, in groups.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::Frame;

/// So many of one group are a pile.
pub const PILE: u64 = 100;

/// Those that one `go` statement has started, and that wait at one place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Goroutines {
    pub count: u64,
    pub growth_count: Option<i64>,
    /// As Go's stack traces have it: `chan receive`, `select`, `running`.
    pub state: String,
    /// The `go` statement. The main goroutine has none.
    pub started_at: Option<Frame>,
    /// The innermost frame outside the standard library.
    pub waits_at: Option<Frame>,
    pub stack_bytes: u64,
    /// With what only they keep, where the holders were read. That is among the holders too.
    pub bytes: u64,
    pub growth_bytes: Option<i64>,
    /// Of one of them, from the innermost on.
    pub frames: Vec<Frame>,
}

impl Goroutines {
    /// What stays the same in another process. In another build only the functions do.
    fn key(&self, with_lines: bool) -> impl Ord + use<> {
        let place = |frame: &Option<Frame>| {
            frame.as_ref().map(|it| (it.function.clone(), it.line.filter(|_| with_lines)))
        };
        (place(&self.started_at), place(&self.waits_at), self.state.clone())
    }
}

/// Adds up the groups that are alike. The largest come first.
pub fn ranked(mut groups: Vec<Goroutines>) -> Vec<Goroutines> {
    groups.sort_by_cached_key(|it| it.key(true));
    groups.dedup_by(|next, kept| {
        let is_same = next.key(true) == kept.key(true);
        if is_same {
            kept.count = kept.count.saturating_add(next.count);
            kept.stack_bytes = kept.stack_bytes.saturating_add(next.stack_bytes);
            kept.bytes = kept.bytes.saturating_add(next.bytes);
        }
        is_same
    });
    groups.sort_by_key(|it| Reverse((it.count, it.bytes)));
    groups
}

/// Fills in the growth.
pub(crate) fn compare(groups: &mut [Goroutines], base: &[Goroutines]) {
    let before = |with_lines| {
        std::collections::BTreeMap::from_iter(base.iter().rev().map(|it| (it.key(with_lines), it)))
    };
    let (exact, rough) = (before(true), before(false));
    let now = std::collections::BTreeSet::from_iter(groups.iter().map(|it| it.key(true)));
    for group in groups {
        let moved = || rough.get(&group.key(false)).filter(|it| !now.contains(&it.key(true)));
        let (count, bytes) =
            exact.get(&group.key(true)).or_else(moved).map_or((0, 0), |it| (it.count, it.bytes));
        group.growth_count = group.count.checked_signed_diff(count);
        group.growth_bytes = group.bytes.checked_signed_diff(bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Each with the line of its `go` statement, and its count.
    fn groups(all: &[(u32, u64)]) -> Vec<Goroutines> {
        let group = |&(line, count): &(u32, u64)| {
            let started_at =
                Some(Frame { function: Some("main.serve".into()), line: Some(line), ..Frame::default() });
            Goroutines { count, bytes: 10 * count, started_at, ..Goroutines::default() }
        };
        ranked(all.iter().map(group).collect())
    }

    #[test]
    fn a_line_that_moved_in_a_new_build_is_the_same_group() {
        let growth = |base: &[_], now: &[_]| {
            let mut now = groups(now);
            compare(&mut now, &groups(base));
            Vec::from_iter(now.iter().filter_map(|it| it.growth_count))
        };
        assert_eq!(growth(&[(7, 500)], &[(9, 520)]), [20]);
        assert_eq!(growth(&[(7, 500)], &[(7, 500), (9, 30)]), [0, 30]);
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn each_goroutine_counts_once(all in prop::collection::vec((0..5u32, 1..999u64), 0..12)) {
            let (mut summed, count) = (groups(&all), all.iter().map(|it| it.1).sum::<u64>());
            prop_assert_eq!(summed.iter().map(|it| it.count + it.bytes).sum::<u64>(), 11 * count);
            compare(&mut summed, &groups(&all));
            prop_assert!(summed.len() <= 5 && summed.iter().all(|it| it.growth_bytes == Some(0)));
        }
    }
}
