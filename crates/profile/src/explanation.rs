//! What the size or the growth of a collected heap means: live data, goroutines, or neither.

use crate::collector::Collector;
use crate::diagnosis::MUCH;
use crate::goroutines::{Goroutines, PILE};
use crate::holders::{Holdings, Leader};
use crate::{Heap, Kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Explanation<'a> {
    Goroutines(&'a Goroutines),
    /// The largest holder, or the one that grew most.
    LiveData,
    /// [`Kind::Garbage`] or [`Kind::HeldFree`].
    NotLive(Kind),
}

/// Up to its goal, free memory is garbage that was just collected, and will be garbage again.
fn kind_of(collector: &Collector) -> Kind {
    let is_beyond_goal = collector
        .goal_bytes
        .is_some_and(|goal| collector.resident_bytes() > goal.saturating_add(goal / 2 + MUCH));
    if is_beyond_goal && collector.free_bytes > collector.garbage_bytes {
        Kind::HeldFree
    } else {
        Kind::Garbage
    }
}

impl Holdings {
    /// `None` without a collected heap, or if it is small.
    pub fn explain_size(&self) -> Option<Explanation<'_>> {
        let collector = self.collector.as_ref()?;
        let not_live = collector
            .garbage_bytes
            .saturating_add(self.unused_buffer_bytes())
            .saturating_add(collector.free_bytes)
            .saturating_add(collector.soft_bytes);
        // With the default setting there is as much garbage as live data, and the live data is what makes both.
        if not_live >= MUCH
            && not_live / 3
                > collector
                    .live_bytes
                    .max(self.holders.iter().map(|it| it.amount.bytes).fold(0, u64::saturating_add))
                    / 2
            && self.knows_garbage()
        {
            return Some(Explanation::NotLive(kind_of(collector)));
        }
        self.pile(false, 1 << 20).or(self.leader(false).map(|_| Explanation::LiveData))
    }

    /// The heap has `grown` by so much. Less growth than `least` is noise. `None` if nothing grew.
    pub fn explain_growth(&self, grown: u64, least: u64) -> Option<Explanation<'_>> {
        let collector = self.collector.as_ref()?;
        // However much garbage there is beside it, it is what will not go away. But it may only have changed its holder.
        let (noise, least_net) = if collector.heap == Heap::Go { (grown / 200, 0) } else { (0, least) };
        let is_real = |figure: u64| {
            figure >= least.max(noise) && self.live_growth() >= least_net.max(figure / 2) as i64
        };
        // A JIT's code and a runtime's tables of classes grow for as long as a program warms up.
        let is_warming_up = |leader: &Leader, figure: u64| {
            matches!(leader, Leader::Holder(it) if it.is_unnamed && collector.heap != Heap::Go)
                && figure < grown / 4
        };
        let live = self
            .leader(true)
            .filter(|(leader, it)| is_real(it.figure(true)) && !is_warming_up(leader, it.figure(true)));
        let not_live =
            (grown >= least && self.knows_garbage()).then(|| Explanation::NotLive(kind_of(collector)));
        self.pile(true, grown / 200).or(live.map(|_| Explanation::LiveData)).or(not_live)
    }

    /// Of all the objects but the garbage and the softly held ones, since the base.
    pub fn live_growth(&self) -> i64 {
        let before = self.reading.base.as_ref().map_or(0, |it| it.heap_bytes);
        let all = self.reading.heap_bytes.checked_signed_diff(before).unwrap_or(0);
        [&self.garbage, &self.softly_held]
            .into_iter()
            .fold(all, |rest, it| rest.saturating_sub(it.growth_bytes.unwrap_or(0)))
    }

    /// The memory outside a JVM's heap that belongs to direct buffers which are garbage.
    pub fn unused_buffer_bytes(&self) -> u64 {
        let java = self.collector.as_ref().filter(|it| it.heap == Heap::Java);
        java.map_or(0, |it| self.garbage.bytes.saturating_sub(it.garbage_bytes))
    }

    /// What could not be read may lead to anything that looks like garbage.
    fn knows_garbage(&self) -> bool {
        self.reading.unread_bytes == 0
            && !self.reading.is_outrun
            && self.collector.as_ref().is_none_or(|it| it.unsplit_bytes == 0)
    }

    /// The group that has or has gained most, unless some other holder has far more.
    fn pile(&self, by_growth: bool, least: u64) -> Option<Explanation<'_>> {
        let figure =
            |it: &Goroutines| if by_growth { it.growth_bytes.unwrap_or(0).max(0) as u64 } else { it.bytes };
        // A few more may be requests that are under way.
        let has_grown = |it: &Goroutines| {
            it.growth_count.is_some_and(|more| more >= (it.count as i64 / 100).clamp(20, 100))
        };
        let piles = self.goroutines.iter().filter(|it| it.count >= PILE && (!by_growth || has_grown(it)));
        let most = self.leader(by_growth).map_or(0, |(_, it)| it.figure(by_growth));
        piles
            .max_by_key(|it| figure(it))
            .filter(|it| figure(it) >= least.max(most / 2))
            .map(Explanation::Goroutines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::holders::{Amount, Coverage, Holder};

    /// In MiB: the one holder with its growth, the garbage, the free memory and the goal.
    fn heap([live, grown, garbage, free, goal]: [u64; 5]) -> Holdings {
        let amount =
            Amount { bytes: live << 20, growth_bytes: Some((grown << 20) as i64), ..Amount::default() };
        let (live_bytes, garbage_bytes, free_bytes, goal_bytes) =
            (live << 20, garbage << 20, free << 20, Some(goal << 20));
        Holdings {
            holders: vec![Holder { amount, ..Holder::default() }],
            garbage: Amount {
                bytes: garbage_bytes,
                growth_bytes: Some(garbage_bytes as i64),
                ..Amount::default()
            },
            collector: Some(Collector {
                live_bytes,
                garbage_bytes,
                free_bytes,
                goal_bytes,
                ..Collector::default()
            }),
            reading: Coverage { heap_bytes: (grown + garbage) << 20, ..Coverage::default() },
            ..Holdings::default()
        }
    }

    #[test]
    fn the_usual_share_of_garbage_is_no_answer() {
        assert_eq!(heap([100, 0, 110, 10, 200]).explain_size(), Some(Explanation::LiveData));
        assert_eq!(heap([100, 0, 10, 390, 500]).explain_size(), Some(Explanation::NotLive(Kind::Garbage)));
        assert_eq!(heap([10, 0, 1, 400, 20]).explain_size(), Some(Explanation::NotLive(Kind::HeldFree)));
        assert_eq!(heap([10, 0, 400, 1, 20]).explain_size(), Some(Explanation::NotLive(Kind::Garbage)));
    }

    #[test]
    fn live_data_that_grows_comes_before_the_garbage_beside_it() {
        assert_eq!(
            heap([50, 20, 150, 0, 250]).explain_growth(100 << 20, 1 << 20),
            Some(Explanation::LiveData)
        );
        assert_eq!(
            heap([50, 2, 150, 0, 250]).explain_growth(150 << 20, 1 << 20),
            Some(Explanation::LiveData)
        );
        assert_eq!(heap([50, 20, 150, 0, 250]).explain_growth(0, 1 << 20), Some(Explanation::LiveData));
        assert_eq!(
            heap([50, 0, 150, 0, 250]).explain_growth(100 << 20, 1 << 20),
            Some(Explanation::NotLive(Kind::Garbage))
        );
        assert_eq!(heap([50, 0, 150, 0, 250]).explain_growth(0, 1 << 20), None);
    }
}
