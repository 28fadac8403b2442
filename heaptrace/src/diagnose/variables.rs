//! Reads the holders before and after the watch of `why`.

use std::time::Duration;

use anyhow::Result;
use heaptrace_binary::runtime::heaps;
use heaptrace_heap::Progress;
use heaptrace_os::process::{self, Status};
use heaptrace_profile::holders::Holdings;
use heaptrace_profile::{Heap, Profile};

use crate::holders::{SideReading, check_base};

/// For each of the two readings.
const LONGEST: Duration = Duration::from_secs(60);

pub struct Variables {
    reading: SideReading,
    /// The first reading, or the base.
    before: Holdings,
    pub has_base: bool,
}

impl Variables {
    pub fn start(roots: &[u32], base: Option<Holdings>, progress: &Progress) -> Result<Self> {
        let (mut reading, has_base) = (SideReading::default(), base.is_some());
        let all = [roots, &process::descendants(roots)].concat();
        let names = Vec::from_iter(all.iter().filter_map(|pid| Some(Status::read(*pid).ok()?.name)));
        base.iter().try_for_each(|base| check_base(base, &names))?;
        let before = base.unwrap_or_else(|| reading.take(&worth_reading(&all), LONGEST, None, progress));
        Ok(Self { reading, before, has_base })
    }

    /// If the processes are gone, or too large to read again, the first reading still says what was large.
    pub fn finish(&mut self, pids: &[u32], blocks: Option<&mut Profile>, progress: &Progress) -> Holdings {
        let is_hopeless = self.reading.ran_out_of_time && self.before.reading.processes == 0;
        if (is_hopeless || pids.is_empty()) && !self.has_base {
            return self.before.clone();
        }
        let mut now = self.reading.take(&worth_reading(pids), LONGEST, blocks, progress);
        // All of a process that only one reading has would pass for growth, or hide some.
        let left_out = |it: &Holdings| {
            Vec::from_iter(it.reading.skipped.iter().map(|it| it.pid).filter(|pid| pids.contains(pid)))
        };
        if self.has_base || left_out(&self.before).iter().all(|pid| left_out(&now).contains(pid)) {
            now.compare(&self.before);
        }
        now
    }
}

/// A process whose memory is mostly a heap that cannot be listed has no holder worth the search.
fn worth_reading(pids: &[u32]) -> Vec<u32> {
    let is_worth_it = |pid: &u32| {
        let others: u64 =
            heaps::measure(*pid).iter().filter(|(heap, _)| **heap != Heap::Python).map(|it| it.1).sum();
        others == 0 || Status::read(*pid).is_ok_and(|it| others < it.sizes.anonymous / 4)
    };
    pids.iter().copied().filter(is_worth_it).collect()
}
