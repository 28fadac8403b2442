//! Follows the memory of a family of processes from the start of `why` to its report.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use heaptrace_heap::arenas;
use heaptrace_os::resident::{self, Reader};
use heaptrace_profile::reading::{Readings, between};
use heaptrace_profile::{Ending, MemoryHistory, MemoryPoint, Note, Overhead, Profile, Site};
use heaptrace_report::verdict::Evidence;
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::{Tracer, find};

use super::family::Family;
use super::traces::Traces;
use super::variables::Variables;
use crate::go::GoHeaps;

const POLL: Duration = Duration::from_millis(100);
const POLLS_PER_LISTING: u32 = 10;
const READING_LIMIT: Duration = Duration::from_secs(5);
/// Between two readings there is a rest of this many times what the last took.
const REST_FACTOR: u32 = 30;
/// Growth that is worth another reading, and probes on a busy allocator.
const WORTH_READING: u64 = 1 << 20;
/// Memory that seems to stand still is read after this long, and each time that the watch has doubled in length.
const FIRST_QUIET_READING: Duration = Duration::from_millis(500);

pub struct Watch {
    family: Family,
    pub traces: Traces,
    variables: Variables,
    first: Readings,
    /// In case a process dies: a reading from not long before.
    latest: Readings,
    /// A point for each reading between the first and the last.
    history: MemoryHistory,
    next_reading: Instant,
    begun: Instant,
}

impl Watch {
    /// The processes that have these ids, or have threads with them.
    pub fn find(ids: &[u32]) -> Result<Vec<u32>> {
        ids.iter().map(|id| Ok(find(*id)?.pid)).collect()
    }

    pub async fn start(roots: Vec<u32>, fast: bool, mut variables: Variables) -> Result<Self> {
        let (root, traces) = (roots[0], Traces::start(&roots, fast, &variables.go)?);
        if fast {
            variables.go.turn_on();
        }
        let ((first, latest, history), now) = (Default::default(), Instant::now());
        let family = Family::new(roots);
        let mut watch =
            Self { family, traces, variables, first, latest, history, next_reading: now, begun: now };
        watch.family.sample();
        watch.read();
        ensure!(!watch.latest.is_empty(), "process {root} has exited; give the pid of one that is running");
        watch.first = watch.latest.clone();
        watch.traces.each(Tracer::reset).await?;
        watch.begun = Instant::now();
        watch.family.monitor.start_history();
        watch.family.sample();
        Ok(watch)
    }

    /// It goes after "Tracing".
    pub fn announcement(&self) -> String {
        let (roots, others): (Vec<_>, Vec<_>) =
            self.family.processes().partition(|it| self.family.roots.contains(&it.pid));
        let named = Vec::from_iter(roots.iter().map(|it| format!("{} ({})", it.pid, it.name))).join(", ");
        let how = if self.traces.has_probes() { "" } else { ", with no probes" };
        format!("the memory of pid {named} and its descendants ({} now){how}", others.len())
    }

    /// The sentences on what `--fast` has changed in the targets.
    pub fn changes(&self) -> String {
        let is_patched = self.traces.is_patched();
        let patched = is_patched.then_some(" Its allocator is patched until the trace ends.");
        let sampling =
            self.variables.go.has_turned_on().then_some(" Go's sampling is on until the trace ends.");
        patched.into_iter().chain(sampling).collect()
    }

    async fn add_followed(&mut self) {
        let mut pids = self.traces.followed().await;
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
        self.next_reading = Instant::now() + begun.elapsed() * REST_FACTOR;
    }

    /// How much the running processes have grown since these readings.
    fn growth_since(&self, readings: &Readings) -> u64 {
        let before = |pid| readings.get(&pid).map_or(0, |it| it.counters.bytes());
        let grown = |pid| self.family.monitor.last(pid)?.bytes().checked_sub(before(pid));
        self.family.running().into_iter().filter_map(grown).sum()
    }

    /// Returns when every process has ended.
    pub async fn run(&mut self) {
        let (mut due, mut samples_due) = (FIRST_QUIET_READING, Instant::now());
        for poll in 1u32.. {
            tokio::time::sleep(POLL).await;
            if poll.is_multiple_of(POLLS_PER_LISTING) {
                self.family.list();
                let begun = Instant::now();
                if begun >= samples_due {
                    self.variables.read_samples();
                    samples_due = Instant::now() + begun.elapsed() * REST_FACTOR;
                }
            }
            self.add_followed().await;
            self.family.sample();
            let (running, grown) = (self.family.running(), self.growth_since(&self.first));
            if running.is_empty() {
                return;
            }
            if grown >= WORTH_READING {
                self.traces.try_blocks(&running, true);
            }
            let has_grown = self.growth_since(&self.latest) >= WORTH_READING.max(grown / 4);
            if (has_grown || self.begun.elapsed() >= due) && Instant::now() >= self.next_reading {
                due = due.max(2 * self.begun.elapsed());
                self.read();
                let now = between(&self.first, &self.last_readings(&[]));
                self.history.add(self.begun.elapsed().as_millis() as u64, now.end);
            }
        }
    }

    pub async fn conclude(&mut self) -> Result<Profile> {
        self.add_followed().await;
        self.traces.each(Tracer::stop).await?;
        let elapsed = self.begun.elapsed();
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(elapsed);
        self.family.sample();
        self.family.list();
        self.family.prune(|pid| self.latest.contains_key(pid));
        self.read();
        let [mut pages, mut blocks] = self.traces.profiles().await?;
        let running = self.family.running();
        let sites = blocks.as_mut().map_or(&mut [][..], |it| &mut it.sites);
        let (mut go, holdings) =
            crate::progress::showing(|progress| self.variables.finish(&running, sites, progress));
        self.variables.go = GoHeaps::new(false);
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
            pid: self.family.roots[0],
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
        let (verdict, is_of_blocks) = evidence.verdict(readings.clone());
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
        Ok(profile)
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
