//! Follows the memory of a target through one of its runs, and makes the report.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use heaptrace_heap::arenas;
use heaptrace_os::cgroup::Group;
use heaptrace_os::inventory::Inventory;
use heaptrace_os::resident::{self, Reader};
use heaptrace_profile::holders::Holdings;
use heaptrace_profile::reading::{Readings, between};
use heaptrace_profile::service::Incomplete;
use heaptrace_profile::text::printable;
use heaptrace_profile::{Ending, MemoryHistory, MemoryPoint, Note, Overhead, Profile, Site};
use heaptrace_report::verdict::Evidence;
use heaptrace_report::words;
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::Tracer;

use super::family::Family;
use super::schedule::{Approach, Job, poll_interval};
use super::traces::Traces;
use super::variables::Variables;
use crate::args::target::Target;
use crate::go::{GoHeaps, GoSites};
use crate::serve::gauges::Gauges;

const LISTING: Duration = Duration::from_secs(1);
const READING_LIMIT: Duration = Duration::from_secs(5);
/// Growth that is worth another reading, and probes on a busy allocator.
const WORTH_READING: u64 = 1 << 20;
const FIRST_QUIET_READING: Duration = Duration::from_millis(500);
/// The first report along the way, if someone can see it, and else the first new reading of the holders.
const FIRST_CHECKPOINT: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// After this long only page faults are traced.
const LONGEST_PROBING: Duration = Duration::from_secs(15 * 60);

/// How a watch stands after a poll.
pub enum Progress {
    Goes,
    /// A report would now have news.
    Checkpoint,
    /// Its processes have all ended, or one of a service's was killed for memory.
    Ended,
}

pub struct Watch {
    target: Target,
    family: Family,
    pub traces: Traces,
    variables: Variables,
    inventory: Inventory,
    /// The cgroup that the inventory is of, and its kills for memory so far.
    kills: Option<(Group, Option<u64>)>,
    /// The inventory stays as it was before the end.
    has_ended: bool,
    first: Readings,
    /// In case a process dies: a reading from not long before.
    latest: Readings,
    /// A point for each reading between the first and the last.
    history: MemoryHistory,
    jobs: Jobs,
    begun: Instant,
}

struct Jobs {
    poll_cost: Duration,
    listed: Instant,
    listing: Job,
    reading: Job,
    inventory: Job,
    holders: Job,
    checkpoint: Job,
    approach: Approach,
}

impl Watch {
    /// With `is_shown`, checkpoints come early.
    pub async fn start(target: Target, fast: bool, mut variables: Variables, is_shown: bool) -> Result<Self> {
        let mut family = Family::new(&target);
        let traces = Traces::start(&family, fast, &variables.go)?;
        if fast {
            variables.go.turn_on();
        }
        family.list();
        family.sample();
        let (cgroup, read) = (target.charged_group(), Instant::now());
        let first = Reader::start(family.running(), arenas::FULL, READING_LIMIT).finish();
        if let Some(root) = family.roots.first() {
            ensure!(!first.is_empty(), "process {root} has exited; give the pid of one that is running");
        }
        let (kills, reading_cost) =
            (cgroup.as_ref().map(|(group, _)| (group.clone(), group.kills())), read.elapsed());
        let mut inventory = Inventory::start(&family.running(), cgroup);
        inventory.service.name = target.name();
        let inventory_cost = read.elapsed() - reading_cost;
        traces.each(Tracer::reset).await?;
        let [listing, mut reading, mut taking] = [FIRST_QUIET_READING; 3].map(Job::first_due_after);
        let [mut holders, checkpoint] =
            [FIRST_CHECKPOINT[usize::from(!is_shown)]; 2].map(Job::first_due_after);
        for (job, cost) in
            [(&mut reading, reading_cost), (&mut taking, inventory_cost), (&mut holders, variables.cost)]
        {
            job.took(cost);
        }
        let (begun, (poll_cost, approach, history)) = (Instant::now(), Default::default());
        let jobs = Jobs {
            poll_cost,
            listed: begun,
            listing,
            reading,
            inventory: taking,
            holders,
            checkpoint,
            approach,
        };
        family.monitor.start_history();
        family.sample();
        let latest = first.clone();
        Ok(Self {
            target,
            family,
            traces,
            variables,
            inventory,
            kills,
            has_ended: false,
            first,
            latest,
            history,
            jobs,
            begun,
        })
    }

    /// It goes after "Tracing", and also says what `--fast` has changed in the targets.
    pub fn announcement(&self) -> String {
        let (roots, others): (Vec<_>, Vec<_>) =
            self.family.processes().partition(|it| self.family.roots.contains(&it.pid));
        let named = Vec::from_iter(roots.iter().map(|it| format!("{} ({})", it.pid, it.name))).join(", ");
        let whose = match self.target.name() {
            Some(name) => format!("{name} ({})", words::processes((roots.len() + others.len()) as u64)),
            None => format!("pid {named} and its descendants ({} now)", others.len()),
        };
        let how = if self.traces.has_probes() { "" } else { ", with no probes" };
        let patched = self.traces.is_patched().then_some(" Its allocator is patched until the trace ends.");
        let sampling =
            self.variables.go.has_turned_on().then_some(" Go's sampling is on until the trace ends.");
        format!(
            "the memory of {}{how}.{}",
            printable(&whose),
            String::from_iter(patched.into_iter().chain(sampling))
        )
    }

    pub fn gauges(&self) -> Gauges<'_> {
        let first = self.family.processes().find(|it| self.family.roots.contains(&it.pid));
        let resident = self.history.points.last().map(|it| it.bytes.clone());
        Gauges {
            name: first.map(|it| it.name.clone()).unwrap_or_default(),
            resident: resident.unwrap_or_else(|| between(&self.first, &self.first).end),
            charge: self.inventory.service.cgroup.as_ref().map(|it| it.end.clone()),
            holdings: self.variables.newest(),
            restarts: None,
        }
    }

    async fn add_followed(&mut self) {
        let mut pids = if self.family.is_cgroup() { Vec::new() } else { self.traces.followed().await };
        pids.retain(|pid| !self.family.runs(*pid));
        self.family.add(pids);
        self.family.prune(|pid| self.latest.contains_key(pid));
    }

    /// One that dies meanwhile keeps the reading that it had.
    fn read(&mut self) {
        let begun = Instant::now();
        let readings = Reader::start(self.family.running(), arenas::FULL, READING_LIMIT).finish();
        self.family.sample();
        self.latest.extend(readings.into_iter().filter(|(pid, _)| self.family.runs(*pid)));
        self.jobs.reading.took(begun.elapsed());
    }

    fn take_inventory(&mut self, is_last: bool) {
        let (begun, running) = (Instant::now(), self.family.running());
        let (kills, was_empty) = (&self.kills, self.first.is_empty());
        // What a process held goes with it, and so would the answer.
        let is_valid = || {
            kills.as_ref().is_none_or(|(group, kills)| group.kills() == *kills)
                && (was_empty || running.iter().any(|pid| resident::counters(*pid).is_some()))
        };
        if !self.has_ended {
            self.inventory.read(&running, is_last, is_valid);
        }
        self.jobs.inventory.took(begun.elapsed());
    }

    /// How much the running processes have grown since these readings.
    fn growth_since(&self, readings: &Readings) -> u64 {
        let before = |pid| readings.get(&pid).map_or(0, |it| it.counters.bytes());
        let grown = |pid| self.family.monitor.last(pid)?.bytes().checked_sub(before(pid));
        self.family.running().into_iter().filter_map(grown).sum()
    }

    /// Waits a moment, reads the counters, and does the jobs that are due.
    pub async fn poll(&mut self) -> Progress {
        tokio::time::sleep(poll_interval(self.begun.elapsed(), self.jobs.poll_cost)).await;
        self.add_followed().await;
        if self.begun.elapsed() > LONGEST_PROBING {
            self.traces.drop_blocks().await;
        }
        let (begun, charge) = (Instant::now(), self.inventory.charge());
        self.family.sample();
        let was_killed = self
            .kills
            .as_mut()
            .is_some_and(|(group, kills)| std::mem::replace(kills, group.kills()) < *kills);
        self.jobs.poll_cost = begun.elapsed();
        let is_over = self.family.running().is_empty() && !self.first.is_empty();
        if is_over || (was_killed && self.target.name().is_some()) {
            self.has_ended = true;
            return Progress::Ended;
        }
        charge.into_iter().filter(|_| !was_killed).for_each(|charge| self.inventory.record(charge));
        if self.jobs.listed.elapsed() >= LISTING && self.jobs.listing.is_rested() {
            self.jobs.listed = Instant::now();
            self.family.list();
            self.variables.read_samples();
            self.jobs.listing.took(self.jobs.listed.elapsed());
        }
        let grown = self.growth_since(&self.first);
        if grown >= WORTH_READING {
            self.traces.try_blocks(&self.family.running(), true);
        }
        let is_near = self.jobs.approach.has_come_nearer(self.family.monitor.limit());
        let is_checkpoint = is_near || self.jobs.checkpoint.is_due();
        let has_grown = self.growth_since(&self.latest) >= WORTH_READING.max(grown / 4);
        if is_near
            || self.jobs.reading.is_due()
            || ((has_grown || is_checkpoint) && self.jobs.reading.is_rested())
        {
            self.read();
            let now = between(&self.first, &self.last_readings(&[]));
            self.history.add(self.begun.elapsed().as_millis() as u64, now.end);
        }
        let is_news = is_checkpoint || self.inventory.has_grown();
        if is_near || self.jobs.inventory.is_due() || (is_news && self.jobs.inventory.is_rested()) {
            self.take_inventory(false);
        }
        if !is_checkpoint {
            return Progress::Goes;
        }
        // Near the limit they are read whatever that costs heaptrace, as long as their memory is what grows.
        if (is_near && grown >= WORTH_READING) || self.jobs.holders.is_rested() {
            self.variables.refresh(&self.family.running(), &Default::default());
            self.jobs.holders.took(self.variables.cost);
        }
        self.jobs.checkpoint.took(Duration::ZERO);
        Progress::Checkpoint
    }

    /// From the latest readings. The traces go on.
    pub async fn report_so_far(&mut self) -> Result<Profile> {
        let begun = Instant::now();
        let profile =
            self.report(self.begun.elapsed(), self.traces.profiles().await?, self.variables.so_far());
        self.jobs.checkpoint.took(begun.elapsed());
        Ok(profile)
    }

    pub async fn conclude(&mut self) -> Result<Profile> {
        if self.has_ended {
            self.family.await_exits().await;
        }
        self.add_followed().await;
        self.traces.each(Tracer::stop).await?;
        let elapsed = self.begun.elapsed();
        self.family.sample();
        if !self.has_ended {
            self.family.list();
        }
        self.family.prune(|pid| self.latest.contains_key(pid));
        self.take_inventory(true);
        self.read();
        let [pages, mut blocks] = self.traces.profiles().await?;
        let sites = blocks.as_mut().map_or(&mut [][..], |it| &mut it.sites);
        let variables = match self.has_ended && self.variables.has_refreshed() {
            true => self.variables.so_far(),
            false => crate::progress::showing(|progress| {
                self.variables.finish(&self.family.running(), sites, progress)
            }),
        };
        self.variables.go = GoHeaps::new(false);
        Ok(self.report(elapsed, [pages, blocks], variables))
    }

    fn report(
        &self,
        elapsed: Duration,
        [mut pages, mut blocks]: [Option<Profile>; 2],
        (mut go, holdings): (GoSites, Holdings),
    ) -> Profile {
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(self.begun.elapsed());
        let mut service = self.inventory.service.clone();
        service
            .incomplete
            .extend((service.name.is_some() && service.cgroup.is_none()).then_some(Incomplete::Cgroup));
        let samples =
            Profile { sites: std::mem::take(&mut go.sites), notes: go.notes.clone(), ..Profile::new(true) };
        let traced = || pages.iter().chain(&blocks);
        let endings = traced().next().map_or_else(|| self.family.endings(), |it| it.endings.clone());
        let cpu_ms: f64 = traced().filter_map(|it| Some(it.method.overhead.as_ref()?.cpu_ms)).sum();
        let end = self.last_readings(&endings);
        let mut untraced = Profile::new(true);
        untraced.method.first_touch = true;
        untraced.method.capture.started_unix_ms = started.as_millis() as u64;
        for profile in pages.iter_mut().chain(&mut blocks).chain([&mut untraced]) {
            resident::join(profile, &self.first, &end);
        }
        let memory = untraced.memory.clone().unwrap_or_default();
        let ends = [(0, memory.start.clone()), (elapsed.as_millis() as u64, memory.end.clone())];
        let [first, last] = ends.map(|(at_ms, bytes)| MemoryPoint { at_ms, bytes });
        let readings = [&[first], &self.history.points[..], &[last]].concat();
        let evidence = Evidence {
            pid: self.family.roots.first().copied().unwrap_or(0),
            service: Some(&service),
            target: &self.target.arguments(),
            first: &self.first,
            end: &end,
            memory: &memory,
            elapsed,
            access: &host::access(),
            pages: pages.as_ref(),
            blocks: blocks.as_ref(),
            samples: Some(&samples),
            holdings: Some(&holdings),
            has_base: self.variables.has_base,
            is_patched: self.traces.is_patched(),
        };
        let (mut verdict, is_of_blocks) = evidence.verdict(readings.clone());
        let gone =
            Vec::from_iter(self.family.processes().filter(|it| it.exited).map(|it| it.pid.to_string()));
        verdict
            .next_steps
            .retain(|step| !step.split([' ', '/']).any(|word| gone.iter().any(|pid| pid == word)));
        let shows_go = !samples.sites.is_empty() && verdict.causes.iter().all(|it| !it.first_touch);
        untraced.method.first_touch = !shows_go;
        let mut profile =
            if is_of_blocks || shows_go { blocks } else { pages.or(blocks) }.unwrap_or(untraced);
        profile.method.capture.duration_ms = elapsed.as_millis() as u64;
        if let Some(overhead) = &mut profile.method.overhead {
            *overhead = Overhead { cpu_ms, percent: cpu_ms / 10.0 / elapsed.as_secs_f64(), advice: None };
        }
        for member in self.family.processes() {
            if !profile.processes.iter().any(|process| process.pid == member.pid) {
                profile.processes.push(member.clone());
            }
        }
        // The verdict's steps say what to do where there are no samples.
        go.notes.retain(|it| shows_go || matches!(it, Note::GoNotRead { .. }));
        go.sites =
            samples.sites.into_iter().filter(|_| shows_go).map(|it| Site { change: None, ..it }).collect();
        go.add_to(&mut profile);
        // Page faults would name no line of Go's.
        let is_news =
            |note: &&Note| !matches!(note, Note::PagesNotTraced(_)) || verdict.holdings.collector.is_none();
        profile.notes.splice(..0, self.traces.notes.iter().filter(is_news).cloned());
        (profile.endings, profile.verdict) = (endings, Some(verdict));
        self.family.monitor.describe(&mut profile);
        profile.memory_history.get_or_insert_default().split_by(&readings);
        profile
    }

    /// Of the processes that run. One that was killed for memory counts as it last was, and so do all if none runs.
    fn last_readings(&self, endings: &[Ending]) -> Readings {
        let (mut end, is_over) = (self.latest.clone(), self.family.running().is_empty());
        let was_killed = |pid| endings.iter().any(|it| it.pid == pid && it.out_of_memory);
        end.retain(|pid, _| {
            self.family.runs(*pid) || was_killed(*pid) || (is_over && self.first.contains_key(pid))
        });
        for (pid, reading) in end.iter_mut().filter(|(pid, _)| !self.family.runs(**pid)) {
            if let Some((last, first)) = self.family.monitor.last(*pid).zip(self.first.get(pid)) {
                reading.extend_to(last, first);
            }
        }
        end
    }
}
