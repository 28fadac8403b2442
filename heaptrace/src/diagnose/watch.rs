//! Follows the memory of a family of processes from the start of `why` to its report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_heap::arenas;
use heaptrace_os::cgroup::{Group, Groups};
use heaptrace_os::process;
use heaptrace_os::resident::{self, Monitor, Reader};
use heaptrace_profile::reading::{Readings, between};
use heaptrace_profile::{Ending, MemoryHistory, MemoryPoint, Profile, Totals};
use heaptrace_report::verdict::Evidence;
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::find;

use super::traces::{Profiles, Traces};

const POLL: Duration = Duration::from_millis(100);
const POLLS_PER_LISTING: u32 = 10;
const READING_LIMIT: Duration = Duration::from_secs(5);
/// Between two readings there is a rest of this many times what the last took.
const REST_FACTOR: u32 = 30;
const NOTICEABLE: u64 = 1 << 20;
/// Memory that seems to stand still is read after this long, and each time that the watch has doubled in length.
const FIRST_QUIET_READING: Duration = Duration::from_millis(500);

struct Member {
    name: String,
    command: String,
    started: Option<u64>,
    runs: bool,
}

pub struct Watch {
    roots: Vec<u32>,
    family: BTreeMap<u32, Member>,
    traces: Traces,
    monitor: Monitor,
    /// How many had been killed for memory at the start, and in which group.
    kills: Option<(u64, Group)>,
    first: Readings,
    /// In case a process dies: a reading from not long before.
    latest: Readings,
    /// A point for each reading between the first and the last.
    history: MemoryHistory,
    next_reading: Instant,
    begun: Instant,
    begun_unix_ms: u64,
}

impl Watch {
    pub async fn start(ids: &[u32], fast: bool) -> Result<Self> {
        let roots = ids.iter().map(|id| Ok(find(*id)?.pid)).collect::<Result<Vec<_>>>()?;
        let all = [roots.clone(), process::descendants(&roots)].concat();
        let (began, ticks) = (Instant::now(), cpu_ticks(&all));
        let mut traces = Traces::start(&roots, fast)?;
        if traces.has_probes() {
            std::thread::sleep(POLL.saturating_sub(began.elapsed()));
            let cpus =
                cpu_ticks(&all).saturating_sub(ticks) as f64 / rustix::param::clock_ticks_per_second() as f64;
            // A busy process is left alone unless it is seen to grow.
            if cpus < 0.25 * began.elapsed().as_secs_f64() {
                traces.try_blocks(&all, false);
            }
        }
        let kills = Groups::around(roots[0]).all.into_iter().find_map(|group| Some((group.kills()?, group)));
        let ((family, monitor, first, latest), now) = (Default::default(), Instant::now());
        let begun_unix_ms = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        let mut watch = Self {
            roots,
            family,
            traces,
            monitor,
            kills,
            first,
            latest,
            history: MemoryHistory::default(),
            next_reading: now,
            begun: now,
            begun_unix_ms,
        };
        watch.list();
        watch.sample();
        watch.read();
        anyhow::ensure!(
            !watch.latest.is_empty(),
            "process {} has exited; give the pid of one that is running",
            watch.roots[0]
        );
        watch.first = watch.latest.clone();
        watch.traces.reset().await?;
        watch.begun = Instant::now();
        watch.monitor.start_history();
        watch.sample();
        Ok(watch)
    }

    /// It goes after "Tracing".
    pub fn announcement(&self) -> String {
        let named =
            self.roots.iter().filter_map(|pid| Some(format!("{pid} ({})", self.family.get(pid)?.name)));
        let others = self.family.len().saturating_sub(self.roots.len());
        let how = if self.traces.has_probes() { "" } else { ", with no probes" };
        format!(
            "the memory of pid {} and its descendants ({others} now){how}",
            named.collect::<Vec<_>>().join(", ")
        )
    }

    /// The roots come first.
    fn running(&self) -> Vec<u32> {
        let mut pids: Vec<u32> =
            self.family.iter().filter(|(_, member)| member.runs).map(|(pid, _)| *pid).collect();
        pids.sort_by_key(|pid| !self.roots.contains(pid));
        pids
    }

    /// Adds the processes that have been started since.
    fn list(&mut self) {
        let known = if self.family.is_empty() { self.roots.clone() } else { self.running() };
        self.add([process::descendants(&known), known].concat());
    }

    async fn add_followed(&mut self) {
        let mut pids = self.traces.followed().await;
        pids.retain(|pid| !self.family.get(pid).is_some_and(|member| member.runs));
        self.add(pids);
    }

    fn add(&mut self, pids: Vec<u32>) {
        for pid in pids {
            let (Ok(status), Some(directory)) = (process::Status::read(pid), process::live_directory(pid))
            else {
                continue;
            };
            let command = process::command_line(&directory).unwrap_or_default();
            self.family.insert(
                pid,
                Member { name: status.name, command, started: process::start_time(pid), runs: true },
            );
        }
        self.family.retain(|pid, member| {
            member.runs
                || self.roots.contains(pid)
                || self.first.contains_key(pid)
                || self.latest.contains_key(pid)
        });
    }

    fn sample(&mut self) {
        for (&pid, member) in self.family.iter_mut().filter(|(_, member)| member.runs) {
            member.runs = resident::counters(pid).is_some() && process::start_time(pid) == member.started;
        }
        self.monitor.sample(&self.running());
    }

    /// One that dies meanwhile keeps the reading that it had.
    fn read(&mut self) {
        let begun = Instant::now();
        let mut readings = Reader::start(self.running(), arenas::FULL, READING_LIMIT).finish();
        self.sample();
        let runs = |pid: &u32| self.family.get(pid).is_some_and(|member| member.runs);
        readings.retain(|pid, _| runs(pid));
        self.latest.extend(readings);
        self.next_reading = Instant::now() + begun.elapsed() * REST_FACTOR;
    }

    /// How much the running processes have grown since these readings.
    fn growth_since(&self, readings: &Readings) -> u64 {
        let grown = |pid: u32| {
            self.monitor
                .last(pid)?
                .bytes()
                .checked_sub(readings.get(&pid).map_or(0, |it| it.counters.bytes()))
        };
        self.running().into_iter().filter_map(grown).sum()
    }

    /// Returns when every process has ended.
    pub async fn run(&mut self) {
        let mut due = FIRST_QUIET_READING;
        for poll in 1u32.. {
            tokio::time::sleep(POLL).await;
            if poll.is_multiple_of(POLLS_PER_LISTING) {
                self.list();
            }
            self.add_followed().await;
            self.sample();
            let (running, grown) = (self.running(), self.growth_since(&self.first));
            if running.is_empty() {
                return;
            }
            if grown >= NOTICEABLE {
                self.traces.try_blocks(&running, true);
            }
            let has_grown = self.growth_since(&self.latest) >= NOTICEABLE.max(grown / 4);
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
        self.traces.stop().await?;
        let elapsed = self.begun.elapsed();
        self.sample();
        self.list();
        self.read();
        let Profiles { mut pages, mut blocks } = self.traces.profiles().await?;
        let endings = pages
            .as_ref()
            .or(blocks.as_ref())
            .map_or_else(|| self.endings(), |profile| profile.endings.clone());
        let end = self.last_readings(&endings);
        let mut untraced = Profile::new(true);
        untraced.method.first_touch = true;
        let cost_ms: f64 =
            pages.iter().chain(&blocks).filter_map(|it| Some(it.method.overhead.as_ref()?.cpu_ms)).sum();
        for profile in [pages.as_mut(), blocks.as_mut(), Some(&mut untraced)].into_iter().flatten() {
            resident::join(profile, &self.first, &end);
        }
        let memory = untraced.memory.clone().unwrap_or_default();
        let ends = [(0, memory.start.clone()), (elapsed.as_millis() as u64, memory.end.clone())];
        let [first, last] = ends.map(|(at_ms, bytes)| MemoryPoint { at_ms, bytes });
        let readings = [&[first], &self.history.points[..], &[last]].concat();
        let evidence = Evidence {
            pid: self.roots[0],
            first: &self.first,
            end: &end,
            memory: &memory,
            elapsed,
            access: &host::access(),
            pages: pages.as_ref(),
            blocks: blocks.as_ref(),
        };
        let (verdict, is_of_blocks) = evidence.verdict(readings.clone());
        let mut profile = if is_of_blocks { blocks } else { pages.or(blocks) }.unwrap_or(untraced);
        if profile.history.is_none() {
            profile.method.capture.started_unix_ms = self.begun_unix_ms;
        }
        profile.method.capture.duration_ms = elapsed.as_millis() as u64;
        if let Some(overhead) = &mut profile.method.overhead {
            *overhead = heaptrace_profile::Overhead {
                cpu_ms: cost_ms,
                percent: cost_ms / 10.0 / elapsed.as_secs_f64(),
                advice: None,
            };
        }
        for (&pid, member) in &self.family {
            if !profile.processes.iter().any(|process| process.pid == pid) {
                let (name, command) = (member.name.clone(), member.command.clone());
                profile.processes.push(heaptrace_profile::Process {
                    pid,
                    name,
                    command,
                    exited: !member.runs,
                    totals: Totals::zero(true),
                    ..Default::default()
                });
            }
        }
        profile.notes.splice(..0, self.traces.notes.clone());
        (profile.endings, profile.verdict) = (endings, Some(verdict));
        self.monitor.describe(&mut profile);
        profile.memory_history.get_or_insert_default().split_by(&readings);
        Ok(profile)
    }

    /// Of the processes that run. One that was killed for memory counts as it last was, and so do all if none runs.
    fn last_readings(&self, endings: &[Ending]) -> Readings {
        let running = self.running();
        let mut end = self.latest.clone();
        let is_first = |pid: &u32| self.first.contains_key(pid);
        end.retain(|pid, _| {
            (running.is_empty() && is_first(pid))
                || running.contains(pid)
                || endings.iter().any(|it| it.pid == *pid && it.out_of_memory)
        });
        for (pid, reading) in end.iter_mut().filter(|(pid, _)| !running.contains(pid)) {
            if let Some((last, first)) = self.monitor.last(*pid).zip(self.first.get(pid)) {
                reading.extend_to(last, first);
            }
        }
        end
    }

    /// With no probe, only the cgroup's count tells of a kill. The kernel picks the largest process.
    fn endings(&self) -> Vec<Ending> {
        let killed =
            self.kills.as_ref().and_then(|(before, group)| group.kills()?.checked_sub(*before)).unwrap_or(0);
        let mut ended: Vec<_> = self.family.iter().filter(|(_, member)| !member.runs).collect();
        ended.sort_by_key(|(pid, _)| std::cmp::Reverse(self.monitor.last(**pid).map(|it| it.bytes())));
        let ending = |(rank, (&pid, member)): (u64, (&u32, &Member))| Ending {
            pid,
            name: member.name.clone(),
            out_of_memory: rank < killed,
            ..Ending::default()
        };
        (0..).zip(ended).map(ending).collect()
    }

    pub async fn close(&self) -> Result<()> {
        self.traces.close().await
    }
}

fn cpu_ticks(pids: &[u32]) -> u64 {
    pids.iter().filter_map(|pid| process::stat(*pid)).map(|stat| stat.utime + stat.stime).sum()
}
