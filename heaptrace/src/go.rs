//! Adds what Go's runtime knows of its own heap to a profile: its samples as sites, or else its holders.

use std::time::Duration;

use heaptrace_heap::Progress;
use heaptrace_heap::go::{Figures, Sampler, Samples};
use heaptrace_os::procfs::Proc;
use heaptrace_profile::holders::{Holdings, Runtime};
use heaptrace_profile::{Heap, Incomplete, Note, Process, Profile, Site, Totals, goroutines};

use crate::holders::{LONGEST, MOST_PROCESSES, SideReading};

/// The Go processes among some targets. Dropping this turns off the sampling that it has turned on.
pub struct GoHeaps {
    /// If not, it stays empty.
    is_wanted: bool,
    samplers: Vec<Sampler>,
    /// On those that cannot be read or changed.
    notes: Vec<Note>,
}

/// One reading of them.
#[derive(Clone, Default)]
pub struct GoSites {
    pub sites: Vec<Site>,
    pub notes: Vec<Note>,
    pids: Vec<u32>,
}

impl GoHeaps {
    pub fn new(is_wanted: bool) -> Self {
        Self { is_wanted, samplers: Vec::new(), notes: Vec::new() }
    }

    /// Adds those of the processes that are Go's.
    pub fn add(&mut self, pids: &[u32]) {
        let new = Vec::from_iter(
            pids.iter().copied().filter(|pid| self.is_wanted && !self.has(*pid)).take(MOST_PROCESSES),
        );
        for (pid, opened) in new.into_iter().filter_map(|pid| Some((pid, Sampler::open(pid)?))) {
            match opened {
                Ok(sampler) => self.samplers.push(sampler),
                Err(error) => self.notes.push(Note::GoNotRead { pid, error: format!("{error:#}") }),
            }
        }
    }

    pub fn has(&self, pid: u32) -> bool {
        self.samplers.iter().any(|it| it.pid == pid)
    }

    /// Some of them call C, and so may use malloc.
    pub fn has_cgo(&self) -> bool {
        self.samplers.iter().any(|it| it.has_cgo)
    }

    /// For `--fast`.
    pub fn turn_on(&mut self) {
        for sampler in &mut self.samplers {
            if let Err(error) = sampler.turn_on() {
                let error = format!("its sampling cannot be turned on: {error:#}");
                self.notes.push(Note::GoNotRead { pid: sampler.pid, error });
            }
        }
    }

    pub fn has_turned_on(&self) -> bool {
        self.samplers.iter().any(Sampler::has_turned_on)
    }

    /// Reads the samples, and then the holders of `pids`, which also tell which of the samples and of the `others` they
    /// keep. With [`Figures::Latest`], only the samples that a holder keeps count as live.
    pub fn read(
        &self,
        figures: Figures,
        others: &mut [Site],
        mut read_holders: impl FnMut(&mut [&mut Site]) -> Vec<(u32, Holdings)>,
    ) -> (GoSites, Vec<(u32, Holdings)>) {
        let running = Vec::from_iter(self.samplers.iter().filter(|it| Proc::live(it.pid).is_some()));
        let mut all = Vec::from_iter(running.iter().map(|it| it.samples(figures)));
        let sampled = all.iter_mut().flatten().flat_map(|it| &mut it.sites);
        let holdings = read_holders(&mut Vec::from_iter(sampled.chain(others)));
        let mut found = GoSites { notes: self.notes.clone(), ..GoSites::default() };
        for (sampler, mut samples) in running.into_iter().zip(all) {
            let pid = sampler.pid;
            let is_current = figures == Figures::Latest
                && holdings.iter().any(|(it, read)| *it == pid && read.collector.is_some());
            match &mut samples {
                Ok(samples) if is_current => samples.recount(),
                Ok(_) if figures == Figures::Latest => samples = sampler.samples(Figures::Published),
                _ => {}
            }
            found.notes.push(match samples {
                Ok(Samples { rate: 0, .. }) => Note::GoSamplingOff { pid },
                Ok(Samples { rate, is_from_start, sites }) => {
                    found.sites.extend(sites);
                    Note::GoSamples { rate, is_from_start, is_current }
                }
                Err(error) => Note::GoNotRead { pid, error: format!("{error:#}") },
            });
            found.pids.push(pid);
        }
        found.notes.sort();
        found.notes.dedup();
        (found, holdings)
    }

    /// Completes a trace's profile, also with the holders of its other sites. `holder_time` limits the search for those.
    pub fn add_to_trace(&mut self, profile: &mut Profile, holder_time: Duration) {
        let running = || profile.processes.iter().filter(|it| !it.exited);
        self.add(&Vec::from_iter(running().map(|it| it.pid)));
        let has_other_heap =
            |pid| profile.heaps(pid).any(|(heap, _)| ![Heap::Python, Heap::Go].contains(&heap));
        let has_samples = profile.sites.iter().any(|site| !site.samples.is_empty());
        let has_blocks =
            |it: &&Process| has_samples && it.totals.live_bytes > Some(0) && !has_other_heap(it.pid);
        let mut pids =
            Vec::from_iter(running().filter(|it| has_blocks(it) || self.has(it.pid)).map(|it| it.pid));
        pids.retain(|_| profile.method.tracked_frees && !holder_time.is_zero());
        // Where the runtime has published nothing, the answer rests on the holders.
        let is_needed = self.samplers.iter().any(|it| !it.was_sampling);
        let (limit, mut side) =
            (if is_needed { holder_time.max(LONGEST) } else { holder_time }, SideReading::default());
        let figures = if self.has_turned_on() { Figures::Latest } else { Figures::Published };
        let read = |sites: &mut [&mut Site]| side.take_each(&pids, limit, sites, &Progress::default());
        let (mut found, holdings) = self.read(figures, &mut profile.sites, read);
        if side.ran_out_of_time {
            let limit = heaptrace_profile::units::duration(limit);
            crate::say(&format!(
                "The variables that hold the blocks were not found in {limit}; --holder-time allows longer."
            ));
        }
        for sampler in &self.samplers {
            let (pid, read) = (
                sampler.pid,
                holdings.iter().find(|(pid, it)| *pid == sampler.pid && it.collector.is_some()),
            );
            let groups = read.map(|(_, it)| it.goroutines.clone()).or_else(|| sampler.goroutines().ok());
            profile.goroutines.extend(groups.unwrap_or_default());
            if let Some((_, read)) = read.filter(|_| found.notes.contains(&Note::GoSamplingOff { pid })) {
                let holders = read.holders.iter().filter(|it| it.runtime == Runtime::Go);
                let sites = holders.filter_map(|it| heaptrace_report::holders::site(it, pid, false));
                found.sites.extend(sites.map(|site| Site { heap: Some(Heap::Go), ..site }));
            }
        }
        profile.goroutines = goroutines::ranked(std::mem::take(&mut profile.goroutines));
        found.add_to(profile);
    }
}

impl GoSites {
    /// Keeps to the sizes and the depth that the profile was limited to.
    pub fn add_to(self, profile: &mut Profile) {
        let (capture, has_live) = (profile.method.capture.clone(), profile.method.tracked_frees);
        let sizes = capture.min_size.unwrap_or(0)..=capture.max_size.unwrap_or(u64::MAX);
        for mut site in self.sites.into_iter().filter(|it| it.is_holder() || sizes.contains(&it.max_size)) {
            if !has_live {
                site.totals = Totals { live_count: None, live_bytes: None, ..site.totals };
            }
            if capture.stack_depth > 0 && site.frames.len() > capture.stack_depth as usize {
                site.frames.truncate(capture.stack_depth as usize);
                (site.complete, site.incomplete) = (false, Some(Incomplete::Depth));
            }
            profile.totals.absorb(&site.totals);
            profile
                .processes
                .iter_mut()
                .filter(|it| it.pid == site.pid)
                .for_each(|it| it.totals.absorb(&site.totals));
            profile.sites.push(site);
        }
        if !self.pids.is_empty() {
            profile.notes.retain(
                |it| !matches!(it, Note::HiddenAllocator { allocator, .. } if allocator.starts_with("Go")),
            );
        }
        profile.notes.extend(self.notes);
    }
}
