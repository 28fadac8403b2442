//! Reads the holders before and after the watch of `why`, and now and then during a long one.

use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_heap::Progress;
use heaptrace_heap::go::Figures;
use heaptrace_os::process::Status;
use heaptrace_os::procfs::Proc;
use heaptrace_os::resident;
use heaptrace_profile::Site;
use heaptrace_profile::holders::Holdings;

use crate::go::{GoHeaps, GoSites};
use crate::holders::{LONGEST, SideReading, check_base};

pub struct Variables {
    reading: SideReading,
    pub go: GoHeaps,
    /// The first reading, or the base.
    before: Holdings,
    /// Of Go. The second is in case the processes end.
    first_samples: GoSites,
    latest_samples: Option<GoSites>,
    /// From along the way, compared with the first. It serves if the processes are killed.
    latest: Option<Holdings>,
    /// What the last reading took.
    pub cost: Duration,
    pub has_base: bool,
}

impl Variables {
    pub fn start(all: &[u32], base: Option<Holdings>, progress: &Progress) -> Result<Self> {
        if let Some(base) = &base {
            let describe = |pid: &u32| {
                Some((Status::read(*pid).ok()?.name, Proc::of(*pid).command_line().unwrap_or_default()))
            };
            check_base(base, &Vec::from_iter(all.iter().filter_map(describe)))?;
        }
        let (reading, go, has_base) = (SideReading::default(), GoHeaps::new(true), base.is_some());
        let mut variables = Self {
            reading,
            go,
            before: base.unwrap_or_default(),
            first_samples: GoSites::default(),
            latest_samples: None,
            latest: None,
            cost: Duration::ZERO,
            has_base,
        };
        variables.go.add(all);
        if !has_base {
            (variables.first_samples, variables.before) = variables.read(all, &mut [], progress);
        }
        Ok(variables)
    }

    fn read(&mut self, pids: &[u32], sites: &mut [Site], progress: &Progress) -> (GoSites, Holdings) {
        let read = |sites: &mut [&mut Site]| self.reading.take_each(pids, LONGEST, sites, progress);
        let begun = Instant::now();
        let (samples, each) = self.go.read(Figures::Latest, sites, read);
        self.cost = begun.elapsed();
        (samples, Holdings::sum(each.into_iter().map(|(_, it)| it).collect()))
    }

    /// Keeps a new reading, unless a process ended during it or none could be read.
    pub fn refresh(&mut self, pids: &[u32], progress: &Progress) {
        let (_, now) = self.finish(pids, &mut [], progress);
        let is_whole = now.reading.processes > 0 && pids.iter().all(|pid| resident::counters(*pid).is_some());
        if is_whole && !pids.is_empty() {
            self.latest = Some(now);
        }
    }

    /// The newest reading that there is. A base is none.
    pub fn newest(&self) -> Option<&Holdings> {
        self.latest.as_ref().or((!self.has_base).then_some(&self.before))
    }

    /// The same with Go's samples.
    pub fn so_far(&self) -> (GoSites, Holdings) {
        (
            self.with_changes(self.latest_samples.clone().unwrap_or_default()),
            self.newest().cloned().unwrap_or_default(),
        )
    }

    pub fn has_refreshed(&self) -> bool {
        self.latest.is_some()
    }

    /// If the processes are gone, or too large to read again, an earlier reading still says what was large. Each of Go's
    /// sites has its change since that reading.
    pub fn finish(&mut self, pids: &[u32], blocks: &mut [Site], progress: &Progress) -> (GoSites, Holdings) {
        let is_hopeless = self.reading.ran_out_of_time && self.before.reading.processes == 0;
        if (is_hopeless || pids.is_empty()) && self.newest().is_some() {
            return self.so_far();
        }
        self.go.add(pids);
        let (samples, mut now) = self.read(pids, blocks, progress);
        // All of a process that only one reading has would pass for growth, or hide some.
        let left_out = |it: &Holdings| {
            Vec::from_iter(it.reading.skipped.iter().map(|it| it.pid).filter(|pid| pids.contains(pid)))
        };
        if self.has_base || left_out(&self.before).iter().all(|pid| left_out(&now).contains(pid)) {
            now.compare(&self.before);
        }
        (self.with_changes(samples), now)
    }

    /// It takes no census, and so only a moment.
    pub fn read_samples(&mut self) {
        let (samples, _) = self.go.read(Figures::Published, &mut [], |_| Vec::new());
        self.latest_samples = Some(samples).filter(|it| !it.sites.is_empty()).or(self.latest_samples.take());
    }

    fn with_changes(&self, mut samples: GoSites) -> GoSites {
        let key =
            |site: &Site| (site.pid, site.max_size, Vec::from_iter(site.frames.iter().map(|it| it.address)));
        let first = foldhash::HashMap::from_iter(
            self.first_samples.sites.iter().map(|site| (key(site), site.totals)),
        );
        for site in samples.sites.iter_mut().filter(|_| !self.has_base) {
            site.change = Some(site.totals.since(&first.get(&key(site)).copied().unwrap_or_default()));
        }
        samples
    }
}
