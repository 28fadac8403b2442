//! Turns the collector's state into a profile. The collector only copies figures; names, which can
//! take long, are looked up on another thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::collector::Collector;
use super::monotonic_ns;
use super::process::{FRAMES_WHEN_FULL, MOST_SITES, Process};
use crate::ledger::{self, Amount, Books, Live};
use crate::profile::{
    self, Ages, Capture, Estimate, FORMAT_VERSION, Incomplete, Internal, Profile, Site, Totals,
};
use crate::symbols::{Location, Symbolizer};
use crate::target::process;
use crate::units;

/// A profile whose sites have no frames yet.
pub struct Unnamed {
    profile: Profile,
    locations: Vec<Location>,
    /// For each site, where its process's locations start, and its positions among them.
    stacks: Vec<(usize, Arc<[u32]>)>,
}

impl Unnamed {
    pub fn name(mut self, symbolizer: &mut Symbolizer) -> Profile {
        let frames = symbolizer.resolve(&self.locations);
        for (site, (first, stack)) in self.profile.sites.iter_mut().zip(self.stacks) {
            site.frames = stack.iter().flat_map(|index| &frames[first + *index as usize]).cloned().collect();
        }
        self.profile.notes.extend(symbolizer.warnings());
        if let Some((internal, peak)) = self.profile.internal.as_mut().zip(peak_resident_bytes()) {
            internal.counters.insert("peak_resident_bytes".into(), peak);
        }
        self.profile
    }
}

fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    units::parse_size(status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?).ok()
}

impl Collector {
    fn as_totals(&self, allocated: Amount, live: Amount) -> Totals {
        let live = self.options.track_free.then_some(live);
        Totals {
            alloc_count: allocated.count(),
            alloc_bytes: allocated.bytes,
            live_count: live.map(Amount::count),
            live_bytes: live.map(|live| live.bytes),
        }
    }

    pub fn totals(&self) -> Totals {
        let mut sum =
            ledger::Site { allocated: self.exited.allocated, live: self.exited.live, ..Default::default() };
        self.ledger.books.values().for_each(|books| sum.merge(&books.sum()));
        self.as_totals(sum.allocated, sum.live)
    }

    /// The running processes by pid, then those that have exited.
    fn all_books(&self) -> impl Iterator<Item = (&Process, &Books)> {
        let running: BTreeMap<_, _> = self.processes.iter().collect();
        running
            .into_values()
            .filter_map(|process| Some((process, self.ledger.books.get(&process.pid)?)))
            .chain(self.exited.iter())
    }

    pub fn summarize(&self, min_age: Duration) -> Unnamed {
        let elapsed = self.elapsed();
        let profile = Profile {
            format_version: FORMAT_VERSION,
            tracked_frees: self.options.track_free,
            totals: Totals::zero(self.options.track_free),
            lost: profile::Lost { events: self.lost_events(), stacks: 0 },
            capture: Capture {
                started_unix_ms: self.tally.started_unix_ms,
                duration_ms: elapsed.as_millis() as u64,
                growth: self.options.growth,
                system_wide: self.system_wide,
                sampling: self.options.sampling,
                stack_depth: self.options.stack_depth,
                min_size: self.options.min_size,
                max_size: self.options.max_size,
                min_age_ms: min_age.as_millis() as u64,
                last_on_ms: self.tally.was_paused().then(|| {
                    let ms = |time_ns| self.ledger.settings.millisecond(time_ns);
                    [
                        ms(self.tally.on_since_ns),
                        self.tally.paused_since_ns.map_or(elapsed.as_millis() as u64, ms),
                    ]
                }),
            },
            notes: self.notes(),
            overhead: Some(self.meter.overall(
                &self.programs.counters(),
                elapsed.as_nanos() as u64,
                &self.options,
            )),
            internal: Some(self.internal()),
            ..Profile::default()
        };
        let mut unnamed = Unnamed { profile, locations: Vec::new(), stacks: Vec::new() };
        for (process, books) in self.all_books() {
            self.add_process(&mut unnamed, process, books);
        }
        self.add_folded(&mut unnamed);
        let profile = &mut unnamed.profile;
        self.ledger.timeline.describe(profile);
        profile.processes.iter().for_each(|process| profile.totals.absorb(&process.totals));
        unnamed
    }

    fn add_process(&self, unnamed: &mut Unnamed, process: &Process, books: &Books) {
        let settings = &self.ledger.settings;
        let now_ms =
            settings.millisecond(process.exited_ns.or(self.tally.stopped_ns).unwrap_or_else(monotonic_ns));
        // A call that was under way when the trace stopped is a moment younger than the stop.
        let born_by_ms = match unnamed.profile.capture.min_age_ms {
            0 => Some(u64::MAX),
            age => now_ms.checked_sub(age),
        };
        let spreads = books.spreads(now_ms, born_by_ms, settings);
        let (first_site, mut totals) = (unnamed.stacks.len(), Totals::zero(self.options.track_free));
        for (number, (figures, live)) in
            books.sites().iter().zip(books.survey(born_by_ms, settings)).enumerate()
        {
            if figures.allocated == Amount::default() {
                continue;
            }
            let path = number.checked_sub(1).map(|index| &process.paths[index]);
            let incomplete = path.map_or(Some(Incomplete::Lost), |path| path.incomplete);
            let age = |born_ms| now_ms.saturating_sub(born_ms);
            let mut site = Site {
                pid: process.pid,
                complete: incomplete.is_none(),
                incomplete,
                ages: live.born_ms.map(|(first, last)| Ages {
                    oldest_ms: age(first),
                    newest_ms: age(last),
                    ..Ages::default()
                }),
                ..self.site(figures, &live)
            };
            spreads[number].describe(&mut site);
            self.ledger.timeline.describe_site(figures, &unnamed.profile, &mut site);
            totals.absorb(&site.totals);
            if incomplete == Some(Incomplete::Lost) {
                unnamed.profile.lost.stacks += site.totals.alloc_count;
            }
            unnamed.profile.sites.push(site);
            unnamed
                .stacks
                .push((unnamed.locations.len(), path.map(|path| path.frames.clone()).unwrap_or_default()));
        }
        if unnamed.stacks.len() == first_site && !process.is_target {
            return;
        }
        unnamed.locations.extend_from_slice(&process.locations);
        // Servers rename their workers after the fork.
        let directory = process.exited_ns.is_none().then(|| process::live_directory(process.pid)).flatten();
        let sees_all_frees = self.options.track_free
            && !(self.options.is_selective() || self.options.growth || self.tally.was_paused());
        unnamed.profile.processes.push(profile::Process {
            pid: process.pid,
            name: process.name.clone(),
            command: directory
                .and_then(|at| process::command_line(&at))
                .unwrap_or_else(|| process.command.clone()),
            exited: process.exited_ns.is_some(),
            allocators: process.allocators.iter().map(|name| name.to_string()).collect(),
            totals,
            failed_allocs: books.failed_allocs,
            earlier_frees: sees_all_frees.then_some(books.unknown_frees),
        });
    }

    fn site(&self, figures: &ledger::Site, live: &Live) -> Site {
        Site {
            totals: self.as_totals(figures.allocated, live.amount),
            min_size: figures.min_size,
            max_size: figures.max_size,
            estimate: self.options.sampling.map(|_| Estimate {
                samples: figures.variance.samples,
                alloc_count_error: figures.variance.count.sqrt(),
                alloc_bytes_error: figures.variance.bytes.sqrt(),
                live_count_error: live.variance.count.sqrt(),
                live_bytes_error: live.variance.bytes.sqrt(),
            }),
            ..Site::default()
        }
    }

    fn add_folded(&self, unnamed: &mut Unnamed) {
        let folded = &self.exited.folded;
        if folded.processes == 0 {
            return;
        }
        // What is live is a part of what was allocated, so that variance is a bound on its own.
        let variance = if folded.site.live.bytes > 0 { folded.site.variance } else { Default::default() };
        let site = self.site(&folded.site, &Live { amount: folded.site.live, variance, ..Live::default() });
        let name = format!("{} more that exited", units::count(folded.processes));
        let summed = profile::Process {
            command: name.clone(),
            name,
            exited: true,
            totals: site.totals,
            ..Default::default()
        };
        unnamed.profile.notes.push(format!(
            "The {} lightest processes that exited are summed under pid 0, with no stacks or ages.",
            units::count(folded.processes)
        ));
        unnamed.profile.processes.push(summed);
        unnamed.profile.sites.push(site);
        unnamed.stacks.push((0, Arc::default()));
    }

    pub fn notes(&self) -> Vec<String> {
        const MOST_BLIND_SPOTS: usize = 10;
        let mut notes = self.status.borrow().notes.clone();
        let is_listed = |(process, books): &(&Process, &Books)| process.is_target || books.sites().len() > 1;
        let mut blind_spots = BTreeSet::new();
        for (process, _) in self.all_books().filter(|entry| is_listed(entry) || !self.system_wide) {
            blind_spots.extend(process.blind_spots.iter().cloned());
            if process.allocators.is_empty() && !self.options.growth {
                let wanted =
                    if self.options.pool.allocate.is_empty() { "allocator" } else { "function of the pool" };
                blind_spots.insert(format!("No {wanted} could be seen in {}, so its memory is not counted; --growth needs no symbols.", process.name));
            }
            if process.paths.len() >= MOST_SITES {
                blind_spots.insert(format!(
                    "Process {} has over {MOST_SITES} sites; later ones keep {FRAMES_WHEN_FULL} frames.",
                    process.pid
                ));
            }
        }
        let more = blind_spots.len().saturating_sub(MOST_BLIND_SPOTS);
        notes.extend(blind_spots.into_iter().take(MOST_BLIND_SPOTS));

        let counters = self.programs.counters();
        let unseen = self.processes.values().filter(|process| process.allocators.is_empty()).count();
        let follows = self.options.follow_forks || self.options.growth;
        let counted = [
            (more as u64, "further notes on what could not be seen are left out."),
            (
                if self.system_wide && !self.options.growth { unseen as u64 } else { 0 },
                "running processes have no allocator that can be seen; --growth covers them too.",
            ),
            (
                counters.unfinished_calls,
                "calls were not seen to return, as after an exception, a longjmp or a jump to code with no probe; if one gave a block, it is not counted.",
            ),
            (counters.lost_processes, "new processes are not traced, because too many were running at once."),
            (
                if follows { self.programs.skipped_runs() } else { 0 },
                "times the kernel skipped a busy tracepoint, for any process on the host; a fork or a mapping may be missing.",
            ),
            (
                self.all_books().map(|(_, books)| books.missed_frees).sum(),
                "blocks were handed out again with no free seen, so other blocks listed as live may have been freed too.",
            ),
        ];
        notes.extend(
            counted
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, rest)| format!("{} {rest}", units::count(*count))),
        );
        let given_back = -self.all_books().map(|(_, books)| books.unlisted_change).sum::<i64>();
        if given_back > 0 {
            notes.push(format!(
                "Mappings that are not listed, such as those from before the trace, shrank by {}; \
                 the net growth is that much less.",
                units::bytes(given_back as u64)
            ));
        }
        let until_ns = self.tally.stopped_ns.unwrap_or_else(monotonic_ns);
        let paused_ns = self.tally.paused_ns
            + self.tally.paused_since_ns.map_or(0, |since| until_ns.saturating_sub(since));
        if paused_ns > 0 {
            let time = units::duration(Duration::from_nanos(paused_ns));
            notes.push(format!(
                "The trace was off for {time}, and allocations made then are not counted. \
                 Trends are those of the last stretch for which it was on."
            ));
        }
        notes
    }

    fn internal(&self) -> Internal {
        let counters = self.programs.counters();
        let prices = self.meter.prices.lock().map(|prices| *prices).unwrap_or_default();
        let sum = |figure: fn(&Books) -> usize| self.all_books().map(|(_, books)| figure(books) as u64).sum();
        let figures = [
            ("events", self.ledger.calls),
            ("hits_emulated", counters.emulated_hits),
            ("hits_stepped", counters.stepped_hits),
            ("hits_return", counters.return_hits),
            ("host_system_calls", counters.system_calls),
            ("ns_in_programs", counters.busy_ns),
            ("ns_per_emulated_hit", prices.emulated as u64),
            ("ns_per_stepped_hit", prices.stepped as u64),
            ("ns_per_return_hit", prices.returned as u64),
            ("ns_per_system_call", prices.system_call as u64),
            ("stacks_walked_in_kernel", self.tally.stacks),
            ("stacks_finished_by_collector", self.tally.snapshots),
            ("unwind_rules_installed", self.tally.rules),
            ("sites", sum(|books| books.sites().len() - 1)),
            ("live_blocks", sum(|books| books.table_size().0)),
            ("live_table_bytes", sum(|books| books.table_size().1)),
            ("processes_running", self.processes.len() as u64),
            ("files_open", self.files.len() as u64),
        ];
        let probes = self.probes.as_ref().filter(|_| self.tally.stopped_ns.is_none());
        Internal {
            counters: figures.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            probes: probes.map_or_else(|| self.tally.placements.clone(), |probes| probes.describe()),
        }
    }
}
