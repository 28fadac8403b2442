//! Chooses and runs the traces of `why`.
//!
//! Page faults cost next to nothing, and name code for every kind of memory. But in a heap, whoever first touches a
//! page need not be who keeps it. So the allocator is traced too, for as long as that is cheap.

use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::process;
use heaptrace_profile::{Note, Profile};
use heaptrace_trace::recording::Checks;
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::source::preload;
use heaptrace_trace::source::uprobes::attach::Method;
use heaptrace_trace::tracer::{CallSource, Children, CostLimit, DEFAULT_SAMPLING, Mode, Plan, Scope, Tracer};

use super::family::Family;
use crate::go::GoHeaps;

/// The percentage of a CPU at which the allocator's probes are taken out.
const MOST_OVERHEAD: f64 = 5.0;
const MOST_PROCESSES: usize = 64;
/// For at least this long it is seen whether the processes are busy.
const TRIAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Traces {
    pages: Option<Tracer>,
    blocks: Option<Tracer>,
    has_tried_blocks: bool,
    pub notes: Vec<Note>,
}

impl Traces {
    /// Only `--fast` can fail, since the user asked for that. In Go it has a use with no gate too.
    pub fn start(family: &Family, fast: bool, go: &GoHeaps) -> Result<Self> {
        let (roots, all) = (&family.roots, family.running());
        if all.is_empty() {
            return Ok(Self::default());
        }
        let scope = if family.is_cgroup() {
            Scope::running(&all, Children::New)
        } else {
            Scope::running(roots, Children::All)
        };
        let start = |mode| Tracer::start(Plan::new(scope.clone(), mode));
        let (mut traces, began, used) = (Self::default(), Instant::now(), cpu_seconds(&all));
        let is_go = roots.iter().all(|pid| go.has(*pid));
        traces.has_tried_blocks = fast || (all.iter().all(|pid| go.has(*pid)) && !go.has_cgo());
        if fast && (!is_go || go.has_cgo() || all.len() > roots.len()) {
            match start(Mode::live_blocks(CallSource::Gate, Some(DEFAULT_SAMPLING))) {
                Ok(tracer) => traces.blocks = Some(tracer),
                Err(error) if is_go => traces.notes.push(Note::MallocNotTraced(format!("{error:#}"))),
                Err(error) => return Err(error),
            }
        }
        match start(Mode::Resident) {
            Ok(tracer) => traces.pages = Some(tracer),
            Err(error) => traces.notes.push(Note::PagesNotTraced(format!("{error:#}"))),
        }
        if traces.has_probes() {
            std::thread::sleep(TRIAL.saturating_sub(began.elapsed()));
            // A busy process is left alone unless it is seen to grow.
            if cpu_seconds(&all) - used < 0.25 * began.elapsed().as_secs_f64() {
                traces.try_blocks(&all, false);
            }
        }
        Ok(traces)
    }

    pub fn is_patched(&self) -> bool {
        self.blocks.as_ref().is_some_and(|it| it.plan().mode.is_gated())
    }

    pub fn has_probes(&self) -> bool {
        self.pages.iter().chain(&self.blocks).any(|it| it.plan().mode.needs_probes())
    }

    /// Probes the allocator, once. A busy process gets that only where the probes come out again at once. Where
    /// none can load, a library that waits in it serves.
    pub fn try_blocks(&mut self, pids: &[u32], is_busy: bool) {
        if std::mem::replace(&mut self.has_tried_blocks, true) || pids.len() > MOST_PROCESSES {
            return;
        }
        let has_library =
            host::check().is_err() && pids.iter().all(|pid| preload::is_loaded(*pid) == Some(true));
        if has_library || (self.pages.is_some() && (!is_busy || Method::choose(false) == Method::Links)) {
            let sampling = (has_library && is_busy).then_some(DEFAULT_SAMPLING);
            // A return probe would hide the allocator's caller from the trace of page faults.
            let mode = Mode::live_blocks(CallSource::probes(None), sampling);
            let cost_limit = CostLimit { at_once: Some(MOST_OVERHEAD), sustained: None, is_strict: true };
            match Tracer::start(Plan { cost_limit, ..Plan::new(Scope::running(pids, Children::None), mode) })
            {
                Ok(tracer) => self.blocks = Some(tracer),
                Err(error) if has_library => self.notes.push(Note::BlocksNotTraced(format!("{error:#}"))),
                Err(_) => {}
            }
        }
    }

    /// Takes the allocator's probes out, and lets no more in. The patch of `--fast` stays.
    pub async fn drop_blocks(&mut self) {
        self.has_tried_blocks = true;
        if let Some(tracer) = self.blocks.take_if(|it| !it.plan().mode.is_gated()) {
            let _ = tracer.close().await;
        }
    }

    pub async fn each(&self, action: impl AsyncFn(&Tracer) -> Result<()>) -> Result<()> {
        for tracer in self.pages.iter().chain(&self.blocks) {
            action(tracer).await?;
        }
        Ok(())
    }

    /// The probes see every fork, also of a child that is an orphan before `/proc` is next listed.
    pub async fn followed(&self) -> Vec<u32> {
        match &self.pages {
            Some(tracer) => tracer.followed().await.unwrap_or_default(),
            None => Vec::new(),
        }
    }

    /// Of the pages, and of the blocks.
    pub async fn profiles(&self) -> Result<[Option<Profile>; 2]> {
        let checks = || Checks { resident: true, samples: true, ..Checks::default() };
        let profile = async |tracer: &Option<Tracer>| match tracer {
            Some(tracer) => tracer.traced_profile(Duration::ZERO, checks()).await.map(Some),
            None => Ok(None),
        };
        Ok([profile(&self.pages).await?, profile(&self.blocks).await?])
    }
}

fn cpu_seconds(pids: &[u32]) -> f64 {
    let ticks: u64 = pids.iter().filter_map(|pid| process::stat(*pid)).map(|it| it.utime + it.stime).sum();
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}
