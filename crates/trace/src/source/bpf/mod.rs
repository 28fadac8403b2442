//! What every source in the kernel shares: the programs, their ring, and the processes that they follow.

mod btf;
pub mod cost;
pub mod features;
mod feed;
pub mod host;
mod meter;
pub mod programs;
pub mod ring;
pub mod sideband;
pub mod sys;
mod uretprobe;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use heaptrace_common::rule::{Rule, rule_space};
use heaptrace_common::state::{Config, Counters, recording};
use heaptrace_profile::Note;

pub use self::feed::Rings;
pub use self::meter::Meter;
pub use self::programs::Markers;
use self::programs::{Programs, Switches};
use self::ring::Ring;
use super::{Control, OffSwitch, Source};
use crate::recording::{Event, Feedback, Process, Processes, SourceReport};

/// Rules for the calls in this much code are installed before a trace begins, so that its first burst
/// needs no help from a collector that may be waiting for a CPU. They fill about a third of the table.
const PRELOADED_CODE_BYTES: u64 = 8 << 20;

/// By itself it records only the starts and ends of processes.
pub struct Bpf {
    pub(super) programs: Programs,
    pub(super) meter: Meter,
    pub(super) config: Config,
    /// A run of a tracepoint that the kernel skips may be a record that this trace needs.
    pub(super) needs_every_tracepoint: bool,
    /// What code in the targets has cost, which no probe sees.
    pub(super) cost_in_targets_ns: u64,
}

impl Bpf {
    pub fn open(
        config: Config,
        markers: Option<Markers>,
        ring_bytes: u32,
        cgroup: Option<&File>,
    ) -> Result<(Self, Ring)> {
        let (mut programs, ring) = Programs::load(config, markers, ring_bytes)?;
        cgroup.map_or(Ok(()), |cgroup| programs.set_cgroup(cgroup))?;
        let needs_every_tracepoint = config.follow_forks != 0;
        Ok((
            Self { programs, meter: Meter::default(), config, needs_every_tracepoint, cost_in_targets_ns: 0 },
            ring,
        ))
    }

    pub fn switches(&self) -> Arc<Switches> {
        self.programs.switches.clone()
    }

    pub fn off_switch(&self) -> OffSwitch {
        let switches = self.switches();
        Box::new(move || switches.recording.store(recording::NOTHING, Relaxed))
    }

    fn counters(&self) -> Counters {
        let counters = self.programs.counters();
        Counters { busy_ns: counters.busy_ns + self.cost_in_targets_ns, ..counters }
    }

    fn record(&self, what: u64) {
        self.programs.switches.recording.store(what, Relaxed);
    }

    fn note_interpreter(&mut self, process: Option<&Process>) {
        if let Some((pid, interpreter)) = process.and_then(|it| Some((it.pid, it.code.interpreter(it.seed)?)))
        {
            let _ = self.programs.note_interpreter(pid, interpreter);
        }
    }

    fn preload_rules(&mut self, processes: &Processes) {
        let mut budget = PRELOADED_CODE_BYTES;
        for process in processes.values() {
            process.code.read_common_tables();
            let space = rule_space(process.seed, 0);
            process.code.each_call(&mut budget, |pc, rule| self.programs.install_rule(space, pc, rule));
        }
    }
}

impl Feedback for Bpf {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.programs.rule(space, pc).unwrap_or_else(|| {
            let rule = find();
            self.programs.install_rule(space, pc, rule);
            rule
        })
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note> {
        match event {
            Event::FileMapped { pid, file, .. } if file.python.is_some() => {
                self.note_interpreter(processes.get(&pid))
            }
            // A child that was forked before its parent's interpreter was noted has not inherited that.
            Event::Executed { pid } | Event::Forked { pid, .. } => self.note_interpreter(processes.get(&pid)),
            Event::HeapEnded { seed, ledger } if self.config.selective != 0 => {
                self.programs.forget_blocks(seed, ledger.live_addresses())
            }
            Event::NewRecipe { index, recipe } => drop(self.programs.install_recipe(index, *recipe)),
            Event::RuleReplaced { space, pc, rule } => self.programs.install_rule(space, pc, rule),
            Event::Dropped { pid } => self.programs.unfollow(pid),
            Event::ShortCopiesSuffice(suffice) => {
                self.programs.switches.short_copies.store(suffice.into(), Relaxed)
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Source for Bpf {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.programs.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        if let Control::Attach(_) = control {
            processes.values().for_each(|process| self.note_interpreter(Some(process)));
        }
        match control {
            Control::Attach(_) if self.config.system_wide == 0 => self.preload_rules(processes),
            Control::Start => self.record(recording::ALL),
            Control::RestartMeter { now_ns } => self.meter.restart(now_ns, self.counters()),
            Control::Pause => self.record(recording::FREES),
            Control::Resume => {
                self.programs.switches.generation.fetch_add(1, Relaxed);
                self.record(recording::ALL);
            }
            Control::Tick { .. } => self.programs.flush_log(),
            Control::Stop => {
                self.record(recording::NOTHING);
                self.programs.unwatch();
            }
            Control::Attach(_) | Control::Verify | Control::Close => {}
        }
        Ok(Vec::new())
    }

    fn lost_events(&self) -> u64 {
        self.programs.switches.lost_events.load(Relaxed)
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.meter.read(now_ns, self.counters())
    }

    fn report(&self) -> SourceReport {
        let (counters, prices, skipped) =
            (self.counters(), self.meter.prices(), self.programs.skipped_runs());
        let caveats = [
            Note::unless_zero(Note::UnfinishedCalls, counters.unfinished_calls),
            Note::unless_zero(Note::TooManyProcesses, counters.lost_processes),
            Note::unless_zero(Note::SkippedTracepoints, skipped).filter(|_| self.needs_every_tracepoint),
        ];
        SourceReport {
            lost_events: self.lost_events(),
            may_have_lost: self.lost_events() + skipped > 0,
            cost_ns: self.meter.total_ns(&counters),
            caveats: caveats.into_iter().flatten().collect(),
            counters: vec![
                ("hits_emulated", counters.emulated_hits),
                ("hits_stepped", counters.stepped_hits),
                ("hits_return", counters.return_hits),
                ("host_system_calls", counters.system_calls),
                ("ns_in_programs", counters.busy_ns),
                ("ns_per_emulated_hit", prices.emulated as u64),
                ("ns_per_stepped_hit", prices.stepped as u64),
                ("ns_per_return_hit", prices.emulated as u64),
                ("ns_per_system_call", prices.system_call as u64),
            ],
            probes: Default::default(),
        }
    }
}
