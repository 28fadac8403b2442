//! What a family of processes can pile up while its resident memory stands still.

use heaptrace_heap::inspect::{Reading, Readings};
use heaptrace_profile::Kind;
use heaptrace_profile::units::{bytes, count};

use super::verdict::{Evidence, NOTICEABLE};

/// Fewer more than this, or than a tenth, may be requests that are under way.
const NOTICEABLE_COUNT: u64 = 10;

pub struct Count {
    /// The verdict, if this is what grew.
    pub kind: Kind,
    /// In JSON.
    pub key: &'static str,
    pub name: &'static str,
    pub start: u64,
    pub end: u64,
}

impl Count {
    pub fn has_grown(&self) -> bool {
        let least = if self.kind == Kind::Swap { NOTICEABLE } else { NOTICEABLE_COUNT.max(self.start / 10) };
        self.end >= self.start + least
    }

    /// It goes after "its".
    pub fn change(&self) -> String {
        let [start, end] = [self.start, self.end].map(if self.kind == Kind::Swap { bytes } else { count });
        format!("{} went from {start} to {end}", self.name)
    }
}

impl Evidence<'_> {
    /// Those that are known of every process, at the start and at the end.
    pub(super) fn counts(&self) -> Vec<Count> {
        type Figure = fn(&Reading) -> Option<u64>;
        let figures: [(Kind, &str, &str, Figure); 5] = [
            (Kind::Processes, "processes", "processes", |_| Some(1)),
            (Kind::Sockets, "sockets", "sockets", |it| Some(it.descriptors?.sockets)),
            (Kind::Kernel, "other_descriptors", "other descriptors", |it| Some(it.descriptors?.others)),
            (Kind::Stacks, "threads", "threads", |it| Some(it.threads)),
            (Kind::Swap, "swapped_bytes", "memory in swap", |it| Some(it.counters.swapped)),
        ];
        let count = |(kind, key, name, figure): (_, _, _, Figure)| {
            let sum = |readings: &Readings| readings.values().map(figure).sum::<Option<u64>>();
            Some(Count { kind, key, name, start: sum(self.first)?, end: sum(self.end)? })
        };
        figures.into_iter().filter_map(count).collect()
    }

    /// Pages that only moved to swap are no growth.
    pub(super) fn grown_counts(&self) -> Vec<Count> {
        let [start, end] = self.memory.total();
        let is_moved = |it: &Count| it.kind == Kind::Swap && end + it.end < start + it.start + NOTICEABLE;
        self.counts().into_iter().filter(|it| it.has_grown() && !is_moved(it)).collect()
    }

    pub(super) fn step_for(&self, grown: &Count) -> String {
        let most = |figure: fn(&Reading) -> Option<u64>| {
            let gain = |(pid, now): &(&u32, &Reading)| {
                figure(now).unwrap_or(0).saturating_sub(self.first.get(pid).and_then(figure).unwrap_or(0))
            };
            self.end.iter().max_by_key(gain).map_or(self.pid, |(pid, _)| *pid)
        };
        match grown.kind {
            Kind::Sockets | Kind::Kernel => format!(
                "Each open descriptor holds memory in the kernel. Look for what is never closed: ls -l /proc/{}/fd",
                most(|it| it.descriptors.map(|open| open.sockets + open.others))
            ),
            Kind::Stacks => {
                format!("Look for threads that never end: ls /proc/{}/task", most(|it| Some(it.threads)))
            }
            Kind::Processes => "Look for children that never end.".into(),
            _ => self.access.step("See who allocates it", &format!("-p {} --track-free", self.pid)),
        }
    }
}
