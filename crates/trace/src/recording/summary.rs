//! Turns a recording into a profile. This only copies figures; names, which can take long, are looked
//! up on another thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use heaptrace_binary::runtime::python::chosen_allocator;
use heaptrace_binary::symbols::Symbolizer;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{
    Capture, Checked, Estimate, Incomplete, Internal, Kind, Method, Note, Overhead, Profile, Site, Totals,
    units,
};

use super::frames::{self, Position};
use super::process::Process;
use super::{Checks, Recording};
use crate::ledger::{self, Amount, LiveSummary, ProcessLedger};

/// What a source has to say of itself.
#[derive(Default)]
pub struct SourceReport {
    /// Since the source was opened.
    pub lost_events: u64,
    /// Some records are missing or may be, counted or not.
    pub may_have_lost: bool,
    /// The CPU time that it has taken from the targets since the figures began.
    pub cost_ns: f64,
    pub caveats: Vec<Note>,
    /// For `--internal-stats`, like the next.
    pub counters: Vec<(&'static str, u64)>,
    pub probes: Arc<[String]>,
}

/// A profile whose sites have no frames yet.
pub struct Unnamed {
    pub profile: Profile,
    positions: Vec<Position>,
    /// For each site, where its process's positions start, and its own among them.
    stacks: Vec<(usize, Arc<[u32]>)>,
}

impl Unnamed {
    pub fn name(mut self, symbolizer: &mut Symbolizer) -> Profile {
        let frames = frames::name(&self.positions, symbolizer);
        for (site, (first, stack)) in self.profile.sites.iter_mut().zip(self.stacks) {
            site.frames = stack.iter().flat_map(|index| &frames[first + *index as usize]).cloned().collect();
        }
        self.profile.notes.extend(symbolizer.warnings());
        if let Some((internal, peak)) = self.profile.method.internal.as_mut().zip(peak_resident_bytes()) {
            internal.counters.insert("peak_resident_bytes".into(), peak);
        }
        self.profile
    }
}

fn peak_resident_bytes() -> Option<u64> {
    Some(Proc::own().status().ok()?.sizes.peak_resident)
}

impl Recording {
    fn as_totals(&self, allocated: Amount, live: Amount) -> Totals {
        let live = self.settings.track_free.then_some(live);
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
        self.processes.values().for_each(|process| sum.merge(&process.ledger.sum()));
        self.as_totals(sum.allocated, sum.live)
    }

    /// The running processes by pid, then those that have exited.
    pub(super) fn all_processes(&self) -> impl Iterator<Item = &Process> {
        let running: BTreeMap<_, _> = self.processes.iter().collect();
        running.into_values().chain(self.exited.iter())
    }

    /// `advice` names a cheaper mode, given the cost in percent of a CPU.
    pub fn summarize(
        &self,
        min_age: Duration,
        checks: &Checks,
        now_ns: u64,
        source: SourceReport,
        advice: impl Fn(f64) -> Option<&'static str>,
    ) -> Unnamed {
        let elapsed = self.elapsed(now_ns);
        let percent = 100.0 * source.cost_ns / (elapsed.as_nanos() as f64).max(1.0);
        let mut caveats = self.all_caveats(now_ns, source.caveats.clone());
        caveats.extend(Note::unless_zero(Note::ProcessesSummed, self.exited.folded.processes));
        caveats.extend(checks.leaks.iter().flat_map(|reasons| self.leak_caveats(reasons)));
        let method = Method {
            tracked_frees: self.settings.track_free,
            first_touch: self.settings.measure == Measure::Pages,
            lost: heaptrace_profile::Lost { events: self.lost_events(source.lost_events), stacks: 0 },
            capture: Capture {
                started_unix_ms: self.stopwatch.started_unix_ms,
                duration_ms: elapsed.as_millis() as u64,
                growth: self.settings.measure.as_growth_flag(),
                system_wide: self.settings.system_wide,
                sampling: self.settings.sampling,
                stack_depth: self.settings.stack_depth,
                min_size: self.settings.min_size,
                max_size: self.settings.max_size,
                min_age_ms: min_age.as_millis() as u64,
                last_on_ms: self.stopwatch.was_paused().then(|| {
                    let ms = |time_ns| self.ledger.settings.millisecond(time_ns);
                    [
                        ms(self.stopwatch.on_since_ns),
                        self.stopwatch.paused_since_ns.map_or(elapsed.as_millis() as u64, ms),
                    ]
                }),
            },
            untraced_programs: caveats.iter().filter_map(Note::untraced_program).collect(),
            gaps: Some(self.all_gaps(&source.caveats)),
            overhead: Some(Overhead {
                cpu_ms: source.cost_ns / 1e6,
                percent,
                advice: advice(percent).map(Into::into),
            }),
            internal: Some(self.internal(&source)),
        };
        let mut profile =
            Profile { method, lost_blocks: Some(Vec::new()), ..Profile::new(self.settings.track_free) };
        (profile.notes, profile.endings) = (Note::gravest_first(caveats), self.endings.clone());
        profile.peak_of_rest = self.peak_of_rest.as_ref().map(|peak| peak.bytes);
        let mut unnamed = Unnamed { profile, positions: Vec::new(), stacks: Vec::new() };
        let begun = Instant::now();
        for process in self.all_processes() {
            self.add_process(&mut unnamed, process, now_ns, checks, begun);
        }
        self.add_folded(&mut unnamed, checks);
        let profile = &mut unnamed.profile;
        (profile.history, profile.peak, profile.sizes) =
            self.ledger.timeline.of_all(profile.method.capture.duration_ms, profile.method.tracked_frees);
        if let Some(history) = &mut profile.measured.history {
            let duration_ms = profile.method.capture.duration_ms;
            history.left_behind = self.ledger.timeline.left_by_all(duration_ms, self.processes.is_empty());
        }
        let totals = profile.processes.iter().map(|process| &process.totals);
        profile.totals = Totals::sum(self.settings.track_free, totals).into();
        profile.sites.iter().for_each(|site| profile.measured.totals.checked.absorb(&site.checked));
        if checks.leaks.is_some() {
            let checked = &mut profile.totals.checked;
            checked.unchecked_bytes.get_or_insert(0);
            if self.all_processes().any(|process| process.leaks.is_made()) {
                checked.absorb(&Checked::unreachable(0, 0));
            }
        }
        unnamed
    }

    fn add_process(
        &self,
        unnamed: &mut Unnamed,
        process: &Process,
        now_ns: u64,
        checks: &Checks,
        begun: Instant,
    ) {
        let (settings, ledger) = (&self.ledger.settings, &process.ledger);
        let now_ms = settings.millisecond(process.exited_ns.unwrap_or(self.stopwatch.end(now_ns)));
        // A call that was under way when the trace stopped is a moment younger than the stop.
        let born_by_ms = match unnamed.profile.method.capture.min_age_ms {
            0 => Some(u64::MAX),
            age => now_ms.checked_sub(age),
        };
        let (first_site, mut totals) = (unnamed.stacks.len(), Totals::zero(self.settings.track_free));
        let live = ledger.summarize(now_ms, born_by_ms, settings);
        let live_bytes = live.iter().map(|live| live.amount.bytes);
        let leaks = checks.leaks.as_ref().map(|_| process.leaks.by_site(live_bytes, born_by_ms));
        let mut sites: Vec<Site> =
            ledger.sites().iter().zip(live).map(|(figures, live)| self.site(figures, &live)).collect();
        if checks.resident && self.settings.track_free {
            self.check_residency(process, born_by_ms, begun, &mut sites);
        }
        if checks.samples && self.settings.measure == Measure::Blocks && process.exited_ns.is_none() {
            super::residency::sample_blocks(process, born_by_ms, &mut sites);
        }
        let mut listed = vec![None; sites.len()];
        for (number, (figures, site)) in ledger.sites().iter().zip(sites).enumerate() {
            if figures.allocated == Amount::default() {
                continue;
            }
            let path = process.path(number);
            let incomplete = path.map_or(Some(Incomplete::Lost), |path| path.incomplete);
            let mut site = Site {
                pid: process.pid,
                called: ledger.function_of(number).and_then(heaptrace_profile::Called::of),
                complete: incomplete.is_none(),
                incomplete,
                kind: (ledger.copied_bytes(number as u32) > site.totals.alloc_bytes / 2)
                    .then_some(Kind::CopyOnWrite),
                left_out_of_peak: self
                    .peak_of_rest
                    .as_ref()
                    .is_some_and(|it| it.leaves_out(figures.trail.label())),
                ..site
            };
            leaks.iter().for_each(|leaks| site.checked.absorb(&leaks[number]));
            listed[number] = Some(unnamed.profile.sites.len() as u32);
            let (timeline, duration_ms) = (&self.ledger.timeline, unnamed.profile.method.capture.duration_ms);
            timeline.of_site(figures, duration_ms, settings.track_free, &mut site);
            site.left_behind.extend(timeline.left_by(
                ledger,
                figures,
                duration_ms,
                self.processes.is_empty(),
            ));
            totals.absorb(&site.totals);
            if incomplete == Some(Incomplete::Lost) {
                unnamed.profile.method.lost.stacks += site.totals.alloc_count;
            }
            unnamed.profile.sites.push(site);
            unnamed
                .stacks
                .push((unnamed.positions.len(), path.map(|path| path.frames.clone()).unwrap_or_default()));
        }
        let graph = leaks.and_then(|_| process.leaks.graph(&listed, born_by_ms));
        unnamed.profile.lost_blocks.get_or_insert_default().extend(graph);
        if unnamed.stacks.len() == first_site && !process.is_target {
            return;
        }
        unnamed.positions.extend_from_slice(&process.positions);
        // Servers rename their workers after the fork.
        let proc = process.exited_ns.is_none().then(|| Proc::live(process.pid)).flatten();
        let sees_all_frees = self.settings.track_free
            && self.settings.measure == Measure::Blocks
            && !(self.settings.is_selective() || self.stopwatch.was_paused());
        let has_failed =
            || self.notes.caveats.iter().any(|caveat| matches!(caveat, Note::PoolsNotPatched { .. }));
        let uses_pools = || !chosen_allocator(process.pid).starts_with(b"malloc");
        let pools = (self.settings.gated && process.has_python && !has_failed() && uses_pools())
            .then_some(heaptrace_profile::python::POOLS);
        unnamed.profile.processes.push(heaptrace_profile::Process {
            pid: process.pid,
            name: process.name.clone(),
            command: proc.and_then(|at| at.command_line()).unwrap_or_else(|| process.command.clone()),
            exited: process.exited_ns.is_some(),
            allocators: process.allocators.iter().copied().chain(pools).map(String::from).collect(),
            totals,
            failed_allocs: ledger.failed_allocs,
            earlier_frees: sees_all_frees.then_some(ledger.unknown_frees),
        });
    }

    fn site(&self, figures: &ledger::Site, live: &LiveSummary) -> Site {
        Site {
            totals: self.as_totals(figures.allocated, live.amount),
            min_size: figures.min_size,
            max_size: figures.max_size,
            ages: live.ages(),
            live_sizes: live.sizes.buckets(),
            estimate: self.settings.sampling.map(|_| Estimate {
                samples: figures.variance.samples,
                alloc_count_error: figures.variance.count.sqrt(),
                alloc_bytes_error: figures.variance.bytes.sqrt(),
                live_count_error: live.variance.count.sqrt(),
                live_bytes_error: live.variance.bytes.sqrt(),
            }),
            ..Site::default()
        }
    }

    fn add_folded(&self, unnamed: &mut Unnamed, checks: &Checks) {
        let folded = &self.exited.folded;
        if folded.processes == 0 {
            return;
        }
        let mut totals = Totals::zero(self.settings.track_free);
        for ((program, path), (figures, checked)) in &folded.sites {
            // What is live is a part of what was allocated, so that variance is a bound on its own.
            let variance = if figures.live.bytes > 0 { figures.variance } else { Default::default() };
            let site = Site {
                complete: path.as_ref().is_some_and(|path| path.incomplete.is_none()),
                incomplete: path.as_ref().and_then(|path| path.incomplete),
                checked: checks.leaks.as_ref().map(|_| *checked).unwrap_or_default(),
                program: path.as_ref().map(|_| program.to_string()),
                ..self
                    .site(figures, &LiveSummary { amount: figures.live, variance, ..LiveSummary::default() })
            };
            totals.absorb(&site.totals);
            unnamed.profile.sites.push(site);
            unnamed.stacks.push((
                unnamed.positions.len(),
                path.as_ref().map(|path| path.frames.clone()).unwrap_or_default(),
            ));
        }
        unnamed.positions.extend_from_slice(&folded.positions);
        let name = format!("{} more that exited", units::count(folded.processes));
        unnamed.profile.processes.push(heaptrace_profile::Process {
            command: name.clone(),
            name,
            exited: true,
            totals,
            ..Default::default()
        });
    }

    fn internal(&self, source: &SourceReport) -> Internal {
        let sum = |figure: fn(&ProcessLedger) -> usize| {
            self.all_processes().map(|process| figure(&process.ledger) as u64).sum()
        };
        let figures = [
            ("events", self.ledger.calls),
            ("stacks_walked_in_kernel", self.stacks.whole_stacks),
            ("stacks_finished_by_collector", self.stacks.finished_stacks),
            ("unwind_rules_installed", self.stacks.rules),
            ("sites", sum(|ledger| ledger.sites().len() - 1)),
            ("live_blocks", sum(|ledger| ledger.table_size().0)),
            ("live_table_bytes", sum(|ledger| ledger.table_size().1)),
            ("processes_running", self.processes.len() as u64),
            ("files_open", self.mappings.files.len() as u64),
        ];
        let figures = figures.into_iter().chain(source.counters.iter().copied());
        Internal {
            counters: figures.map(|(name, value)| (name.into(), value)).collect(),
            probes: source.probes.to_vec(),
        }
    }
}
