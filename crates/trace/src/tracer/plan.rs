//! What to trace, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use heaptrace_common::sampling;
use heaptrace_common::state::Config;
use heaptrace_os::process::launch::Launched;
use heaptrace_profile::Sampling;
use heaptrace_profile::measure::Measure;

use super::overhead::CostLimit;
use crate::probe::ReturnProbe;
use crate::probe::allocator::Pool;
use crate::recording::Settings;
use crate::source::preload::ControlSegment;

/// Where sampling is implied, as by `--fast` and `--all`.
pub const DEFAULT_SAMPLING: Sampling = Sampling::SampleBytes(512 << 10);

#[derive(Clone, Debug)]
pub struct Plan {
    pub scope: Scope,
    pub mode: Mode,
    /// From 1 to [`heaptrace_common::MAX_FRAMES`].
    pub stack_depth: u32,
    /// The size of the kernel's ring: a power of two. It is smaller where memory is short.
    pub buffer_bytes: u32,
    pub cost_limit: CostLimit,
}

#[derive(Clone, Debug)]
pub enum Scope {
    Processes(Running),
    /// A child that has not yet run its command, and the files that it is expected to map.
    Launched {
        pid: u32,
        command: String,
        files: Vec<PathBuf>,
        children: Children,
    },
    /// Every process that passes both filters, now and later.
    Host {
        cgroup: Option<PathBuf>,
        name: Option<OsString>,
    },
}

#[derive(Clone, Debug)]
pub struct Running {
    pub pids: Vec<u32>,
    pub children: Children,
}

/// Which descendants are traced too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Children {
    None,
    /// Those that start from now on.
    New,
    All,
}

/// What is watched.
#[derive(Clone, Debug)]
pub enum Mode {
    /// The allocator.
    Calls { source: CallSource, record: Record, sizes: Sizes },
    /// The system calls that grow the address space.
    Growth(Sizes),
    /// Page faults.
    Resident,
}

/// Where the allocator's calls come from.
#[derive(Clone, Debug)]
pub enum CallSource {
    /// On `pool`, or else on malloc. The functions up to the kind in `return_probes` get a return probe.
    Probes { pool: Pool, return_probes: Option<ReturnProbe> },
    /// A gate that is patched into each target, so that only sampled calls reach a probe.
    Gate,
    /// Such a gate with a copy of the library behind it, in place of the probe.
    Recorder,
    /// The preloaded library, with the control block that a launched command has in its environment.
    Library(Option<Arc<ControlSegment>>),
}

#[derive(Clone, Copy, Debug)]
pub enum Record {
    Allocations(Option<Sampling>),
    AllocationsAndFrees(Option<Sampling>),
    /// For a log: every call whole, and the stacks of frees too.
    EveryCall,
}

/// The sizes that are recorded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub min: Option<u64>,
    pub max: Option<u64>,
}

impl Scope {
    pub fn running(pids: &[u32], children: Children) -> Self {
        Self::Processes(Running { pids: pids.into(), children })
    }

    pub fn launched(child: &Launched, children: Children) -> Self {
        Self::Launched {
            pid: child.pid,
            command: child.command.clone(),
            files: child.files.clone(),
            children,
        }
    }

    pub fn is_system_wide(&self) -> bool {
        matches!(self, Self::Host { .. })
    }

    pub fn launched_pid(&self) -> Option<u32> {
        if let Self::Launched { pid, .. } = self { Some(*pid) } else { None }
    }

    pub fn children(&self) -> Children {
        match self {
            Self::Processes(Running { children, .. }) | Self::Launched { children, .. } => *children,
            Self::Host { .. } => Children::New,
        }
    }
}

impl CallSource {
    /// Probes on malloc.
    pub fn probes(return_probes: Option<ReturnProbe>) -> Self {
        Self::Probes { pool: Pool::default(), return_probes }
    }
}

impl Mode {
    /// Allocations of every size, and their frees.
    pub fn live_blocks(source: CallSource, sampling: Option<Sampling>) -> Self {
        Self::Calls { source, record: Record::AllocationsAndFrees(sampling), sizes: Sizes::default() }
    }

    pub fn measure(&self) -> Measure {
        match self {
            Self::Calls { .. } => Measure::Blocks,
            Self::Growth(_) => Measure::AddressSpace,
            Self::Resident => Measure::Pages,
        }
    }

    /// It traces the allocator, and no custom pool.
    pub fn is_of_malloc(&self) -> bool {
        matches!(self, Self::Calls { .. }) && self.pool().is_none()
    }

    pub fn is_gated(&self) -> bool {
        matches!(self, Self::Calls { source: CallSource::Gate | CallSource::Recorder, .. })
    }

    pub fn needs_probes(&self) -> bool {
        !matches!(self, Self::Calls { source: CallSource::Library(_) | CallSource::Recorder, .. })
    }

    pub fn is_preloaded(&self) -> bool {
        matches!(self, Self::Calls { source: CallSource::Library(_), .. })
    }

    /// Whether the trace will have live figures.
    pub fn tracks_frees(&self) -> bool {
        !matches!(self, Self::Calls { record: Record::Allocations(_), .. })
    }

    pub(super) fn is_log(&self) -> bool {
        matches!(self, Self::Calls { record: Record::EveryCall, .. })
    }

    pub fn sampling(&self) -> Option<Sampling> {
        match self {
            Self::Calls { record: Record::Allocations(it) | Record::AllocationsAndFrees(it), .. } => *it,
            _ => None,
        }
    }

    /// The custom pool that is traced in place of malloc.
    pub(super) fn pool(&self) -> Option<&Pool> {
        match self {
            Self::Calls { source: CallSource::Probes { pool, .. }, .. } if !pool.allocate.is_empty() => {
                Some(pool)
            }
            _ => None,
        }
    }

    /// Names a cheaper mode, when the cost in percent of a CPU is high and there is one.
    pub(super) fn advice(&self, percent: f64) -> Option<&'static str> {
        const HIGH: f64 = 5.0;
        let (Self::Calls { source, .. }, HIGH..) = (self, percent) else { return None };
        Some(match (source, self.sampling()) {
            (CallSource::Library(_), None) if !self.is_log() => "--sample-bytes 512k costs a few percent.",
            (CallSource::Library(_), _) => return None,
            _ if self.is_log() => {
                "--min-size leaves out small blocks, which then cost about half as much; a trace with --fast, in \
                 place of a log, costs a few percent."
            }
            (CallSource::Gate | CallSource::Recorder, _) => {
                "A larger --sample-bytes costs less, and --growth next to nothing."
            }
            _ if self.pool().is_none() => {
                "--fast patches the target and costs a few percent; --growth costs next to nothing."
            }
            (_, Some(_)) => "--growth probes no allocator call and costs next to nothing.",
            (_, None) => "--sample-bytes 512k costs about half as much, and --growth next to nothing.",
        })
    }
}

impl Plan {
    pub const STACK_DEPTH: u32 = 64;

    /// With no limit on its cost.
    pub fn new(scope: Scope, mode: Mode) -> Self {
        let cost_limit = CostLimit::default();
        Self { scope, mode, stack_depth: Self::STACK_DEPTH, buffer_bytes: 16 << 20, cost_limit }
    }

    /// For the recording.
    pub(super) fn settings(&self) -> Settings {
        let sizes = match self.mode {
            Mode::Calls { sizes, .. } | Mode::Growth(sizes) => sizes,
            Mode::Resident => Sizes::default(),
        };
        Settings {
            measure: self.mode.measure(),
            track_free: self.mode.tracks_frees(),
            sampling: self.mode.sampling(),
            min_size: sizes.min,
            max_size: sizes.max,
            stack_depth: self.stack_depth,
            most_sites: Settings::MOST_SITES,
            pool: self.mode.pool().cloned().unwrap_or_default(),
            system_wide: self.scope.is_system_wide(),
            detailed: self.mode.is_log(),
            gated: self.mode.is_gated(),
        }
    }

    /// For the probes, or the library.
    pub(super) fn config(&self) -> Config {
        let settings = self.settings();
        let mut config = Config {
            min_size: settings.min_size.unwrap_or(0),
            max_size: settings.max_size.unwrap_or(u64::MAX),
            stack_depth: self.stack_depth,
            track_free: self.mode.tracks_frees().into(),
            selective: settings.is_selective().into(),
            detailed: self.mode.is_log().into(),
            pool: self.mode.pool().is_some().into(),
            follow_forks: (self.scope.children() != Children::None).into(),
            system_wide: self.scope.is_system_wide().into(),
            pid_namespace: crate::source::bpf::host::pid_namespace(),
            debug: std::env::var_os("HEAPTRACE_DEBUG").is_some().into(),
            ..Config::default()
        };
        match self.mode.sampling() {
            Some(Sampling::OnlyNth(n)) => config.sample_below = ((1 << 32) + n / 2) / n.max(1),
            Some(Sampling::SampleBytes(mean)) => config.sample_scale = sampling::scale(mean),
            None => {}
        }
        if let Scope::Host { cgroup, name } = &self.scope {
            config.by_cgroup = cgroup.is_some().into();
            let name = name.as_ref().map(kernel_name).unwrap_or_default();
            bytemuck::bytes_of_mut(&mut config.name)[..name.len()].copy_from_slice(&name);
        }
        config
    }
}

/// The kernel keeps the first 15 bytes of a name.
pub(super) fn kernel_name(name: &OsString) -> Vec<u8> {
    name.as_encoded_bytes().iter().copied().take(15).collect()
}
