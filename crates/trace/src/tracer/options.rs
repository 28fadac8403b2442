//! What to trace, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use heaptrace_binary::probe::allocator::Pool;
use heaptrace_common::sampling;
use heaptrace_common::state::Config;
use heaptrace_profile::Sampling;
use heaptrace_profile::measure::Measure;

use crate::recording::Settings;
use crate::source::preload::Lobby;

/// Where sampling is implied, as by `--fast` and `--all`.
pub const DEFAULT_SAMPLE_BYTES: u64 = 512 << 10;

#[derive(Clone, Debug)]
pub struct Options {
    pub track_free: bool,
    /// Watch system calls in place of the allocator. It implies `track_free`.
    pub growth: bool,
    /// Watch page faults in place of the allocator. It implies `track_free`.
    pub resident: bool,
    /// From 1 to [`heaptrace_common::MAX_FRAMES`].
    pub stack_depth: u32,
    pub sampling: Option<Sampling>,
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    /// End the trace when it costs more than this percentage of a CPU.
    pub max_overhead: Option<f64>,
    /// End it when it has cost more than this for ten seconds.
    pub max_sustained_overhead: Option<f64>,
    pub follow_forks: bool,
    /// Also take the descendants that are running already. It implies `follow_forks`.
    pub tree: bool,
    pub pool: Pool,
    /// The size of the kernel's ring: a power of two. It is smaller where memory is short.
    pub buffer_bytes: u32,
    /// Attach return probes even where they could kill the target.
    pub unsafe_probes: bool,
    /// Patch a sampling gate into each target, so that only sampled calls reach a probe. With no
    /// `sampling`, they all do.
    pub fast: bool,
    /// Take the calls from the preloaded library, in place of probes.
    pub preload: bool,
    /// The one that a launched command has in its environment.
    pub lobby: Option<Arc<Lobby>>,
    /// Have the probes send calls whole, and walk the stacks of frees.
    pub detailed: bool,
    /// It runs unasked, beside a trace of page faults. So it looks at its cost often, and has no return probe, which
    /// would hide the allocator's caller from the other.
    pub auxiliary: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            track_free: false,
            growth: false,
            resident: false,
            tree: false,
            stack_depth: 64,
            sampling: None,
            min_size: None,
            max_size: None,
            max_overhead: None,
            max_sustained_overhead: None,
            follow_forks: false,
            pool: Pool::default(),
            buffer_bytes: 16 << 20,
            unsafe_probes: false,
            fast: false,
            preload: false,
            lobby: None,
            detailed: false,
            auxiliary: false,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Scope {
    Processes(Vec<u32>),
    /// A child that has not yet run its command, and the files that it is expected to map.
    Launched {
        pid: u32,
        command: String,
        files: Vec<PathBuf>,
    },
    /// Every process that passes both filters, now and later.
    Host {
        cgroup: Option<PathBuf>,
        name: Option<OsString>,
    },
}

impl Scope {
    pub fn is_system_wide(&self) -> bool {
        matches!(self, Self::Host { .. })
    }
}

impl Options {
    pub fn measure(&self) -> Measure {
        if self.resident { Measure::Pages } else { Measure::of_growth_flag(self.growth) }
    }

    pub fn is_gated(&self) -> bool {
        self.fast && !self.preload && self.measure() == Measure::Blocks
    }

    /// The preloaded library sees what is asked for.
    pub fn suits_library(&self) -> bool {
        self.measure() == Measure::Blocks && self.pool.allocate.is_empty()
    }

    /// Whether the trace will have live figures.
    pub fn tracks_frees(&self) -> bool {
        self.track_free || self.measure() != Measure::Blocks
    }

    /// Names a cheaper mode, when the cost in percent of a CPU is high and there is one.
    pub(super) fn advice(&self, percent: f64) -> Option<&'static str> {
        const HIGH: f64 = 5.0;
        if percent < HIGH || self.measure() != Measure::Blocks {
            return None;
        }
        Some(match self.sampling {
            None if self.preload && !self.detailed => "--sample-bytes 512k costs a few percent.",
            _ if self.preload => return None,
            _ if self.detailed => {
                "--min-size leaves out small blocks, which then cost about half as much; a trace with --fast, in \
                 place of a log, costs a few percent."
            }
            _ if self.fast => "A larger --sample-bytes costs less, and --growth next to nothing.",
            _ if self.pool.allocate.is_empty() => {
                "--fast patches the target and costs a few percent; --growth costs next to nothing."
            }
            Some(_) => "--growth probes no allocator call and costs next to nothing.",
            None => "--sample-bytes 512k costs about half as much, and --growth next to nothing.",
        })
    }

    pub(super) fn settings(&self, scope: &Scope) -> Settings {
        Settings {
            measure: self.measure(),
            track_free: self.track_free,
            sampling: self.sampling,
            min_size: self.min_size,
            max_size: self.max_size,
            stack_depth: self.stack_depth,
            most_sites: Settings::MOST_SITES,
            pool: self.pool.clone(),
            system_wide: scope.is_system_wide(),
            detailed: self.detailed,
            gated: self.is_gated(),
        }
    }

    pub(super) fn config(&self, scope: &Scope) -> Config {
        let mut config = Config {
            min_size: self.min_size.unwrap_or(0),
            max_size: self.max_size.unwrap_or(u64::MAX),
            stack_depth: self.stack_depth,
            track_free: self.track_free.into(),
            selective: self.settings(scope).is_selective().into(),
            detailed: self.detailed.into(),
            pool: (!self.pool.allocate.is_empty()).into(),
            follow_forks: self.follow_forks.into(),
            system_wide: scope.is_system_wide().into(),
            pid_namespace: crate::source::bpf::host::pid_namespace(),
            debug: std::env::var_os("HEAPTRACE_DEBUG").is_some().into(),
            ..Config::default()
        };
        match self.sampling {
            Some(Sampling::OnlyNth(n)) => config.sample_below = ((1 << 32) + n / 2) / n.max(1),
            Some(Sampling::SampleBytes(mean)) => config.sample_scale = sampling::scale(mean),
            None => {}
        }
        if let Scope::Host { cgroup, name } = scope {
            config.by_cgroup = cgroup.is_some().into();
            // The kernel keeps the first 15 bytes of a name.
            let slots = bytemuck::bytes_of_mut(&mut config.name).iter_mut().take(15);
            slots
                .zip(name.iter().flat_map(|name| name.as_encoded_bytes()))
                .for_each(|(slot, byte)| *slot = *byte);
        }
        config
    }
}
