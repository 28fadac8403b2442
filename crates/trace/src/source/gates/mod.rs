//! Records the calls that gates in the targets choose, by a probe on each gate's marker or by a recorder in the process.

mod backend;
mod launch;
mod patcher;
mod plans;
mod pools;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use heaptrace_common::rule::Rule;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::ptrace::{Busy, as_tracer, retry_while_busy};
use heaptrace_profile::Note;

use self::backend::Backend;
use self::launch::Launch;
use self::patcher::{Outcome, Outlet, Patcher};
use self::plans::Code;
pub use self::plans::check;
use super::bpf::Bpf;
use super::recorder::Recorder;
use super::uprobes::attach::{Attacher, Method};
use super::uprobes::selection::Selection;
use super::{Control, Source};
use crate::gate::data::{Draws, Settings};
use crate::recording::{Event, Feedback, MappedFile, Processes, SourceReport};

/// What a gate adds to an allocation and its free in a real program, by `cargo xtask bench fast`.
const NS_PER_CALL: u64 = 4;
/// So many processes are patched at once between two ticks. Of a storm of short commands, the rest wait
/// for a tick, and most have exited by then.
const PROMPT_PATCHES: u32 = 8;
/// A child that has run no other program after this long is likely to stay.
const SETTLED_NS: u64 = 500_000_000;

/// The processes that a trace patches.
pub enum PatchTargets {
    /// Every process that it follows.
    Followed,
    /// Those, and first this child, which has not yet run its command.
    Launched(u32),
    Selected(Selection),
}

impl PatchTargets {
    fn is_command(&self, pid: u32) -> bool {
        matches!(self, Self::Launched(command) if *command == pid)
    }

    fn selected(&self, processes: &Processes) -> Vec<u32> {
        let Self::Selected(selection) = self else { return Vec::new() };
        selection.among(processes.keys().copied())
    }
}

pub struct Gates<B: Backend> {
    /// The thread that waits for a command has it too.
    patcher: Arc<Mutex<Patcher>>,
    backend: B,
    patch_targets: PatchTargets,
    draws: Draws,
    launch: Option<Launch>,
    /// The selected processes, as far as they have been seen.
    selected: HashSet<u32>,
    waiting: BTreeMap<u32, Waiting>,
    prompt_patches: u32,
    /// Children that are not followed, with the time of their fork.
    ignored_children: Vec<(u32, u64)>,
    gaps: Gaps,
    next_round: Instant,
    is_stopped: bool,
}

/// A process that may have an allocator with no gate.
struct Waiting {
    since_ns: u64,
    next_try_ns: u64,
    obstacle: Option<String>,
}

impl Waiting {
    fn since(since_ns: u64) -> Self {
        Self { since_ns, next_try_ns: 0, obstacle: None }
    }
}

#[derive(Default)]
struct Gaps {
    patched_late: u64,
    longest_ns: u64,
    exited_first: u64,
}

fn lock(patcher: &Mutex<Patcher>) -> MutexGuard<'_, Patcher> {
    patcher.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error of a trace that does not start.
fn refusal(pid: u32, error: &str) -> String {
    format!(
        "--fast cannot patch process {pid}: {error}; `heaptrace why` needs no patch, and with root neither does --sample-bytes without --fast"
    )
}

impl Gates<Bpf> {
    pub fn probed(bpf: Bpf, method: Method, patch_targets: PatchTargets, draws: Draws) -> Result<Self> {
        let outlet = Outlet::Probes(Attacher::new(method, &bpf.programs)?);
        Ok(Self::new(bpf, outlet, patch_targets, draws))
    }
}

impl Gates<Recorder> {
    pub fn recorded(recorder: Recorder, draws: Draws) -> Self {
        let outlet = Outlet::Recorder(recorder.shared.clone());
        Self::new(recorder, outlet, PatchTargets::Followed, draws)
    }
}

impl<B: Backend> Gates<B> {
    fn new(backend: B, outlet: Outlet, patch_targets: PatchTargets, draws: Draws) -> Self {
        let (config, is_recorded) = (backend.config(), matches!(outlet, Outlet::Recorder(_)));
        let settings = Settings {
            min_size: config.min_size,
            max_size: config.max_size,
            keeps_blocks: config.track_free.into(),
            has_all_blocks: (is_recorded && config.track_free != 0 && draws == Draws::All).into(),
        };
        let patcher = Patcher::new(outlet, settings, draws);
        let (launch, selected, waiting, ignored_children, gaps) = Default::default();
        Self {
            patcher: Arc::new(Mutex::new(patcher)),
            backend,
            patch_targets,
            draws,
            launch,
            selected,
            waiting,
            prompt_patches: PROMPT_PATCHES,
            ignored_children,
            gaps,
            next_round: Instant::now(),
            is_stopped: false,
        }
    }

    fn attach(&mut self, expected: &[Arc<MappedFile>], processes: &Processes) -> Result<Vec<Note>> {
        let mut patcher = lock(&self.patcher);
        let mut pids: Vec<u32> = match &self.patch_targets {
            PatchTargets::Followed => processes.keys().copied().collect(),
            others => others.selected(processes),
        };
        pids.sort_unstable();
        self.selected.extend(&pids);
        let (mut caveats, mut refusals) = (Vec::new(), Vec::new());
        for &pid in &pids {
            let (code, patcher) = (Code::of(&processes[&pid]), &mut *patcher);
            match retry_while_busy(pid, || patcher.patch(pid, &code, None)) {
                Ok(outcome) => {
                    self.backend.patched(&processes[&pid]);
                    if outcome.is_gone || outcome.awaited.is_some() {
                        self.waiting.insert(pid, Waiting::since(monotonic_ns()));
                    }
                    caveats.extend(outcome.caveats);
                }
                Err(error) => refusals.push((pid, format!("{error:#}"))),
            }
        }
        if matches!(self.patch_targets, PatchTargets::Followed) && refusals.len() == pids.len() {
            let reasons: Vec<_> = refusals.iter().map(|(pid, error)| refusal(*pid, error)).collect();
            return Err(anyhow!(reasons.join("; and ")));
        }
        if let PatchTargets::Launched(pid) = self.patch_targets {
            let code = Code::expected(expected);
            let programs = expected.iter().filter(|file| file.module.is_program()).count();
            let refuse = |error| anyhow!(refusal(pid, &format!("{error:#}")));
            patcher.plans.check_files(&code).map_err(refuse)?;
            self.launch = Some(launch::start(pid, code, programs, self.patcher.clone()).map_err(refuse)?);
        }
        self.backend.attached(&mut patcher);
        caveats.extend(refusals.into_iter().map(|(pid, error)| Note::NotPatched { pid, error }));
        Ok(caveats)
    }

    /// The process has had new code, or has been new itself, since `since_ns`.
    fn notice(&mut self, pid: u32, since_ns: u64, processes: &Processes) -> Vec<Note> {
        if let PatchTargets::Selected(selection) = &self.patch_targets
            && !self.selected.contains(&pid)
            && !(selection.has(pid) && self.selected.insert(pid))
        {
            return Vec::new();
        }
        self.waiting.entry(pid).or_insert(Waiting::since(since_ns));
        if self.prompt_patches > 0 { self.try_patch(pid, processes) } else { Vec::new() }
    }

    fn try_patch(&mut self, pid: u32, processes: &Processes) -> Vec<Note> {
        let mut caveats = self.launch.take_if(|it| it.is_finished()).map(Launch::finish).unwrap_or_default();
        let is_launching = self.launch.is_some() && self.patch_targets.is_command(pid);
        let (false, Some(process), Some(waiting)) =
            (is_launching, processes.get(&pid), self.waiting.get_mut(&pid))
        else {
            return caveats;
        };
        let (code, patcher) = (Code::of(process), &mut *lock(&self.patcher));
        let outcome = as_tracer(pid, || patcher.patch(pid, &code, None));
        let waited_ns = monotonic_ns().saturating_sub(waiting.since_ns);
        match outcome {
            // Its exit is still to be heard of.
            Ok(Outcome { is_gone: true, .. }) => return caveats,
            Err(error) if error.is::<Busy>() => {
                (waiting.next_try_ns, waiting.obstacle) =
                    (monotonic_ns() + waited_ns, Some(error.to_string()));
                return caveats;
            }
            Err(error) if process.is_target => {
                caveats.push(Note::NotPatched { pid, error: format!("{error:#}") })
            }
            Err(error) => caveats.push(Note::ChildNotPatched { pid, error: format!("{error:#}") }),
            Ok(outcome) => {
                self.backend.patched(process);
                caveats.extend(outcome.caveats);
                if outcome.is_new {
                    self.prompt_patches = self.prompt_patches.saturating_sub(1);
                    self.gaps.patched_late += 1;
                    self.gaps.longest_ns = self.gaps.longest_ns.max(waited_ns);
                }
                if outcome.awaited.is_some() {
                    *waiting = Waiting::since(monotonic_ns());
                    return caveats;
                }
            }
        }
        self.waiting.remove(&pid);
        caveats
    }

    fn tick(&mut self, now_ns: u64, processes: &Processes) -> Vec<Note> {
        /// The rest after a round, as a multiple of the time that it took.
        const REST_FACTOR: u32 = 200;
        let mut caveats = self.launch.take_if(|it| it.is_finished()).map(Launch::finish).unwrap_or_default();
        let due: Vec<u32> =
            self.waiting.iter().filter(|(_, it)| it.next_try_ns <= now_ns).map(|(pid, _)| *pid).collect();
        due.into_iter().for_each(|pid| caveats.extend(self.try_patch(pid, processes)));
        self.prompt_patches = PROMPT_PATCHES;
        for (pid, _) in
            self.ignored_children.extract_if(.., |(_, forked_ns)| now_ns > *forked_ns + SETTLED_NS)
        {
            lock(&self.patcher).idle(pid);
        }
        let started = Instant::now();
        if self.next_round <= started {
            caveats.extend(self.read_back());
            if self.backend.config().follow_forks != 0 {
                lock(&self.patcher).drop_unused_markers(processes);
            }
            // A process can change its name or its cgroup with no event.
            let mut found = self.patch_targets.selected(processes);
            found.retain(|pid| !self.selected.contains(pid));
            self.next_round = started + started.elapsed() * REST_FACTOR;
            for pid in found {
                caveats.extend(self.notice(pid, now_ns, processes));
            }
        }
        caveats
    }

    fn read_back(&mut self) -> Vec<Note> {
        let mut patcher = lock(&self.patcher);
        let caveats = patcher.read_back();
        self.backend.set_cost_in_targets(patcher.calls * NS_PER_CALL);
        caveats
    }

    fn stop(&mut self) -> Vec<Note> {
        self.is_stopped = true;
        let launched = self.launch.take().map(Launch::finish).unwrap_or_default();
        let (damaged, stuck) = (self.read_back(), lock(&self.patcher).unpatch_all());
        [launched, damaged, stuck].concat()
    }
}

impl<B: Backend> Drop for Gates<B> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<B: Backend> Feedback for Gates<B> {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.backend.rule(space, pc, find)
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note> {
        let mut caveats = self.backend.notify(event, processes);
        match event {
            _ if self.is_stopped => {}
            Event::FileMapped { pid, file, time_ns } if Code::has_allocator(file) => {
                // A mapping that was read from `/proc` has no time.
                caveats.extend(self.notice(
                    pid,
                    if time_ns == 0 { monotonic_ns() } else { time_ns },
                    processes,
                ))
            }
            Event::FilesDropped(files) => lock(&self.patcher).plans.forget(files),
            Event::Forked { pid, parent, .. } => {
                lock(&self.patcher).inherit(pid, parent);
                self.selected.extend(self.selected.contains(&parent).then_some(pid));
            }
            Event::ChildLeftOut { pid, time_ns } => self.ignored_children.push((pid, time_ns)),
            Event::Executed { pid } => {
                // The command's gates may be those of a later program than this.
                if !self.patch_targets.is_command(pid) {
                    lock(&self.patcher).forget_unless_gated(pid);
                }
                self.selected.remove(&pid);
                caveats.extend(self.notice(pid, monotonic_ns(), processes));
            }
            Event::Exited { pid } | Event::Dropped { pid } => {
                let was_gated = lock(&self.patcher).forget(pid);
                self.gaps.exited_first += u64::from(self.waiting.remove(&pid).is_some() && !was_gated);
                self.selected.remove(&pid);
            }
            _ => {}
        }
        caveats
    }
}

impl<B: Backend> Source for Gates<B> {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.backend.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        let mut caveats = self.backend.control(control, processes)?;
        match control {
            _ if self.is_stopped && !matches!(control, Control::Close) => {}
            Control::Attach(expected) => caveats.extend(self.attach(expected, processes)?),
            Control::Pause => lock(&self.patcher).set_draws(Draws::None),
            Control::Resume => lock(&self.patcher).set_draws(self.draws),
            Control::Tick { now_ns, .. } => caveats.extend(self.tick(now_ns, processes)),
            Control::Verify => caveats.extend(self.read_back()),
            Control::Stop => caveats.extend(self.stop()),
            Control::Close => lock(&self.patcher).detacher.wait(),
            Control::Start | Control::RestartMeter { .. } => {}
        }
        Ok(caveats)
    }

    fn lost_events(&self) -> u64 {
        self.backend.lost_events()
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.backend.recent_cost(now_ns)
    }

    fn report(&self) -> SourceReport {
        let (mut report, patcher) = (self.backend.report(), lock(&self.patcher));
        let Gaps { patched_late, longest_ns, exited_first } = self.gaps;
        let longest = Duration::from_millis(longest_ns.div_ceil(1_000_000));
        let counted = [
            Note::unless_zero(Note::GateFull, self.backend.unkept_samples()),
            (patched_late > 0).then_some(Note::PatchedLate { times: patched_late, longest }),
            Note::unless_zero(Note::ExitedUnpatched, exited_first),
        ];
        let held_up = self
            .waiting
            .iter()
            .filter_map(|(pid, it)| Some(Note::ChildNotPatched { pid: *pid, error: it.obstacle.clone()? }));
        report.caveats.extend(counted.into_iter().flatten().chain(held_up));
        report.counters.extend([
            ("gate_calls", patcher.calls),
            ("ns_per_gate_call", NS_PER_CALL),
            ("longest_pause_us", patcher.longest_pause.as_micros() as u64),
        ]);
        SourceReport { probes: patcher.plans.descriptions.clone(), ..report }
    }
}
