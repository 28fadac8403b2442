//! Chooses and runs the traces of `why`.
//!
//! Page faults cost next to nothing, and name code for every kind of memory. But in a heap, whoever first touches a
//! page need not be who keeps it. So the allocator is traced too, for as long as that is cheap.

use std::time::Duration;

use anyhow::Result;
use heaptrace_profile::{Profile, Sampling};
use heaptrace_trace::recording::Checks;
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::source::preload;
use heaptrace_trace::source::uprobes::attach::Method;
use heaptrace_trace::tracer::{DEFAULT_SAMPLE_BYTES, Options, Scope, Tracer};

/// The percentage of a CPU at which the allocator's probes are taken out.
const MOST_OVERHEAD: f64 = 5.0;
const MOST_PROCESSES: usize = 64;

#[derive(Default)]
pub struct Traces {
    pages: Option<Tracer>,
    blocks: Option<Tracer>,
    has_tried_blocks: bool,
    pub notes: Vec<String>,
}

/// What they saw.
pub struct Profiles {
    pub pages: Option<Profile>,
    pub blocks: Option<Profile>,
}

impl Traces {
    /// Only `--fast` can fail, since the user asked for that.
    pub fn start(roots: &[u32], fast: bool) -> Result<Self> {
        let (mut traces, scope) = (Self::default(), Scope::Processes(roots.into()));
        if fast {
            let sampling = Some(Sampling::SampleBytes(DEFAULT_SAMPLE_BYTES));
            traces.blocks = Some(Tracer::start(
                Options { fast, sampling, track_free: true, tree: true, ..Options::default() },
                &scope,
            )?);
            traces.has_tried_blocks = true;
        }
        match Tracer::start(Options { resident: true, tree: true, ..Options::default() }, &scope) {
            Ok(tracer) => traces.pages = Some(tracer),
            Err(error) => traces
                .notes
                .push(format!("Page faults could not be traced, so code may go unnamed: {error:#}.")),
        }
        Ok(traces)
    }

    pub fn has_probes(&self) -> bool {
        self.pages.is_some() || self.blocks.is_some()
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
            let options = Options {
                sampling: (has_library && is_busy).then_some(Sampling::SampleBytes(DEFAULT_SAMPLE_BYTES)),
                track_free: true,
                max_overhead: Some(MOST_OVERHEAD),
                auxiliary: true,
                ..Options::default()
            };
            match Tracer::start(options, &Scope::Processes(pids.into())) {
                Ok(tracer) => self.blocks = Some(tracer),
                Err(error) if has_library => {
                    self.notes.push(format!("Its allocator could not be traced: {error:#}."))
                }
                Err(_) => {}
            }
        }
    }

    /// The figures begin now.
    pub async fn reset(&self) -> Result<()> {
        for tracer in self.pages.iter().chain(&self.blocks) {
            tracer.reset().await?;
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

    pub async fn stop(&self) -> Result<()> {
        for tracer in self.pages.iter().chain(&self.blocks) {
            tracer.stop().await?;
        }
        Ok(())
    }

    pub async fn profiles(&self) -> Result<Profiles> {
        let profile = async |tracer: &Option<Tracer>| match tracer {
            Some(tracer) => tracer
                .traced_profile(Duration::ZERO, Checks { resident: true, ..Checks::default() })
                .await
                .map(Some),
            None => Ok(None),
        };
        Ok(Profiles { pages: profile(&self.pages).await?, blocks: profile(&self.blocks).await? })
    }

    /// Waits until every probe is out.
    pub async fn close(&self) -> Result<()> {
        for tracer in self.pages.iter().chain(&self.blocks) {
            tracer.close().await?;
        }
        Ok(())
    }
}
