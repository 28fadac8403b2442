//! The options that choose what to trace and how.

use std::ffi::OsString;
use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use heaptrace_common::MAX_FRAMES;
use heaptrace_common::sampling::MAX_SAMPLE_BYTES;
use heaptrace_os::target::launch::Launched;
use heaptrace_os::target::user::User;
use heaptrace_profile::Sampling;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{count_in, parse_size};
use heaptrace_trace::source::bpf::host::{self, Unavailable};
use heaptrace_trace::source::preload::{Lobby, library};
use heaptrace_trace::tracer::{DEFAULT_SAMPLE_BYTES, Options, Pool, PoolFunction, Scope};
use serde::{Deserialize, Serialize};

use super::pids::{self, PidList, TakesPids};
use super::{say, usage_error};
use crate::serve::{Listener, parse_address};

/// For each CPU of the host.
const SYSTEM_WIDE_OVERHEAD_PERCENT: f64 = 10.0;
/// Of one CPU, for any other attach.
const SUSTAINED_OVERHEAD_PERCENT: f64 = 50.0;

/// What to trace.
#[derive(Clone, Debug)]
pub struct ScopeArgs {
    /// Running processes.
    pub pid: Vec<u32>,
    flags: ScopeFlags,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "What to trace")]
#[group(id = "scope", required = true, multiple = true)]
struct ScopeFlags {
    /// Running processes, with commas or spaces between them
    #[arg(short, long, takes_pids(), conflicts_with_all = ["all", "cgroup", "comm"])]
    pid: Vec<PidList>,
    /// Every process, now and later; samples and limits its cost by default
    #[arg(long, conflicts_with_all = ["cgroup", "comm"])]
    all: bool,
    /// The processes in this cgroup and below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The processes with this name, as `ps -o comm` shows it
    #[arg(long, value_name = "NAME")]
    comm: Option<OsString>,
    /// A command to run and trace from its first allocation
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["pid", "all", "cgroup", "comm"])]
    command: Vec<OsString>,
}

// By hand, because clap derives one value for each argument, and one argument may hold several pids.
impl clap::Args for ScopeArgs {
    fn group_id() -> Option<clap::Id> {
        ScopeFlags::group_id()
    }

    fn augment_args(command: clap::Command) -> clap::Command {
        ScopeFlags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        ScopeFlags::augment_args_for_update(command)
    }
}

impl clap::FromArgMatches for ScopeArgs {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        ScopeFlags::from_arg_matches(matches).map(|flags| Self { pid: pids::all(&flags.pid), flags })
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        self.flags.update_from_arg_matches(matches)?;
        self.pid = pids::all(&self.flags.pid);
        Ok(())
    }
}

impl ScopeArgs {
    pub(crate) fn has_command(&self) -> bool {
        !self.flags.command.is_empty()
    }

    /// Forks the command, if there is one, and holds it until it is released.
    pub(crate) fn prepare(&self, options: &mut Options) -> Result<(Scope, Option<Launched>)> {
        self.prepare_with(options, None)
    }

    /// Under `--preload`, the command gets `streams` in place of the three standard ones.
    pub(crate) fn prepare_with(
        &self,
        options: &mut Options,
        streams: Option<[&File; 3]>,
    ) -> Result<(Scope, Option<Launched>)> {
        if self.flags.comm.as_ref().is_some_and(|name| name.is_empty()) {
            return Err(usage_error("--comm needs a name"));
        }
        Ok(if !self.pid.is_empty() {
            (Scope::Processes(self.pid.clone()), None)
        } else if self.flags.command.is_empty() {
            (Scope::Host { cgroup: self.flags.cgroup.clone(), name: self.flags.comm.clone() }, None)
        } else {
            let child = launch(&self.flags.command, options, streams)?;
            (
                Scope::Launched {
                    pid: child.pid,
                    command: child.command.clone(),
                    files: child.files.clone(),
                },
                Some(child),
            )
        })
    }
}

/// With heaptrace's library, if that is asked for or no probe can load.
fn launch(command: &[OsString], options: &mut Options, streams: Option<[&File; 3]>) -> Result<Launched> {
    let unavailable = (!options.preload && options.suits_library()).then(host::check).and_then(Result::err);
    if !options.preload && unavailable.is_none() {
        return Launched::start(command);
    }
    library::check_command(command).map_err(|error| match &unavailable {
        Some(unavailable) => anyhow!("{unavailable}; and {error}"),
        None => error,
    })?;
    if let Some(Unavailable(problem)) = unavailable {
        let cause = problem.split(';').next().unwrap_or_default();
        say(&format!("No probe can load here, so heaptrace uses --preload: {cause}."));
    }
    let lobby = Lobby::create()?;
    let child = Launched::start_with(command, User::invoking(), lobby.variables()?, streams)?;
    (options.preload, options.lobby) = (true, Some(lobby));
    Ok(child)
}

#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "Capture options")]
pub struct CaptureArgs {
    /// Follow frees, and rank by bytes still live; without it, rank by bytes allocated
    #[arg(long)]
    track_free: bool,
    /// Patch a sampling gate into the target, so that a trace costs a few percent; samples once per 512k by default
    #[arg(long, conflicts_with_all = ["growth", "pool_alloc", "unsafe_probes"])]
    #[serde(default)]
    fast: bool,
    /// Take the calls from a preloaded library, which needs no root and no eBPF; the default where probes cannot load
    #[arg(long, conflicts_with_all = ["growth", "resident", "pool_alloc", "unsafe_probes"])]
    #[serde(default)]
    preload: bool,
    /// Frames kept for each stack
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_in(1..=MAX_FRAMES as u32))]
    stack_depth: u32,
    /// Record one allocation in N, at random; figures become estimates
    #[arg(long, value_name = "N", conflicts_with = "sample_bytes", value_parser = count_in(1..=10_000_000u64))]
    only_nth: Option<u64>,
    /// Record one allocation for every N bytes, on average; 0 records them all
    #[arg(long, value_name = "N", value_parser = parse_sample_bytes)]
    sample_bytes: Option<u64>,
    /// Record only allocations of at least this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_size: Option<u64>,
    /// Record only allocations of at most this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Probe no allocator; show the stacks that grow the address space, at next to no cost
    #[arg(long, conflicts_with_all = ["only_nth", "sample_bytes", "pool_alloc"])]
    growth: bool,
    /// Probe no allocator; show the stacks that first touch pages, and how much of that is still resident
    #[arg(long, conflicts_with_all = ["growth", "fast", "only_nth", "sample_bytes", "min_size", "max_size", "pool_alloc"])]
    #[serde(default)]
    resident: bool,
    /// Trace every descendant too, running now or started later
    #[arg(long, conflicts_with = "no_follow_forks")]
    #[serde(default)]
    tree: bool,
    /// Detach and report when tracing costs more than this share of a CPU; 0 sets no limit [default: 50 for ten seconds; none for a command]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    max_overhead: Option<f64>,
    /// Trace the children that start from now on too; the default for a command
    #[arg(long, overrides_with = "no_follow_forks")]
    follow_forks: bool,
    /// Trace only the command's own process
    #[arg(long)]
    no_follow_forks: bool,
    /// Serve /metrics and /debug/pprof/heap at [IP:]PORT; a bare port means loopback
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub(super) listen: Option<SocketAddr>,
    /// Trace a custom pool in place of malloc: its function that allocates, with the size as argument N (default 1)
    #[arg(long, value_name = "NAME[:N]")]
    pool_alloc: Vec<PoolFunction>,
    /// The pool's function that frees, with the block as argument N (default 1)
    #[arg(long, value_name = "NAME[:N]", requires = "pool_alloc")]
    pool_free: Vec<PoolFunction>,
    /// The buffer for events; raise it if events are lost
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_buffer_size)]
    buffer_size: u32,
    /// Use return probes on every malloc, also where they could kill the target
    #[arg(long)]
    unsafe_probes: bool,
}

impl CaptureArgs {
    /// Takes the port of `--listen`, if there is one.
    pub(crate) fn bind(&self) -> Result<Option<Listener>> {
        self.listen.map(Listener::bind).transpose()
    }

    /// The options for running processes that were named by pid.
    pub fn options(&self) -> Result<Options> {
        if self.min_size.zip(self.max_size).is_some_and(|(least, most)| least > most) {
            return Err(usage_error("--min-size is above --max-size, so nothing would be recorded"));
        }
        if self.track_free && !self.pool_alloc.is_empty() && self.pool_free.is_empty() {
            return Err(usage_error(
                "--track-free on a pool needs --pool-free, or every block would look live",
            ));
        }
        let by_count = self.only_nth.filter(|n| *n > 1).map(Sampling::OnlyNth);
        let by_default = (self.fast && self.only_nth.is_none()).then_some(DEFAULT_SAMPLE_BYTES);
        Ok(Options {
            fast: self.fast,
            preload: self.preload,
            track_free: self.track_free,
            growth: self.growth,
            resident: self.resident,
            tree: self.tree,
            stack_depth: self.stack_depth,
            sampling: by_count.or(self
                .sample_bytes
                .or(by_default)
                .filter(|mean| *mean > 0)
                .map(Sampling::SampleBytes)),
            min_size: self.min_size,
            max_size: self.max_size,
            max_overhead: self.max_overhead.filter(|limit| *limit > 0.0),
            max_sustained_overhead: self.max_overhead.is_none().then_some(SUSTAINED_OVERHEAD_PERCENT),
            follow_forks: self.follow_forks,
            pool: Pool { allocate: self.pool_alloc.clone(), free: self.pool_free.clone() },
            buffer_bytes: self.buffer_size,
            unsafe_probes: self.unsafe_probes,
            ..Options::default()
        })
    }

    /// The same, with the defaults that go with a command or a whole host.
    pub fn options_for(&self, scope: &ScopeArgs) -> Result<Options> {
        let mut options = self.options()?;
        if scope.flags.all && self.fast {
            return Err(usage_error(
                "--fast with --all would patch every process; choose some with --cgroup or --comm",
            ));
        }
        if self.preload && scope.pid.is_empty() && scope.flags.command.is_empty() {
            return Err(usage_error(
                "--preload needs -- COMMAND, or -p for a process that has loaded the library",
            ));
        }
        options.max_sustained_overhead.take_if(|_| scope.has_command() || scope.flags.all);
        options.follow_forks |= !scope.flags.command.is_empty() && !self.no_follow_forks;
        if scope.flags.all
            && options.measure() == Measure::Blocks
            && self.only_nth.is_none()
            && self.sample_bytes.is_none()
        {
            options.sampling = Some(Sampling::SampleBytes(DEFAULT_SAMPLE_BYTES));
        }
        if scope.pid.is_empty() && scope.flags.command.is_empty() && self.max_overhead.is_none() {
            let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
            options.max_overhead = Some(SYSTEM_WIDE_OVERHEAD_PERCENT * cpus as f64);
        }
        Ok(options)
    }
}

fn parse_sample_bytes(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|mean| *mean <= MAX_SAMPLE_BYTES)
        .ok_or("the most is 1G; 512k suits most programs".into())
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.strip_suffix('%').unwrap_or(text).trim().parse::<f64>().ok();
    number
        .filter(|percent| percent.is_finite() && *percent >= 0.0)
        .ok_or("write a percentage of one CPU, as in 5 or 2.5".into())
}

fn parse_buffer_size(text: &str) -> Result<u32, String> {
    let size = Some(parse_size(text)?).filter(|size| (64 << 10..=1 << 30).contains(size));
    size.map(|size| size.next_power_of_two() as u32).ok_or("it must be from 64k to 1G".into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Args {
        #[command(flatten)]
        scope: ScopeArgs,
        #[command(flatten)]
        capture: CaptureArgs,
    }

    #[test]
    fn an_attach_has_a_limit_on_its_cost_and_a_command_has_none() {
        let limits = |words: &str| {
            let Args { scope, capture } = Args::parse_from(["heaptrace"].into_iter().chain(words.split(' ')));
            capture.options_for(&scope).map(|it| (it.max_overhead, it.max_sustained_overhead)).unwrap()
        };
        assert_eq!(limits("-p 1"), (None, Some(50.0)));
        assert_eq!(limits("--comm db").1, Some(50.0));
        assert_eq!(limits("-p 1 --max-overhead 80"), (Some(80.0), None));
        assert_eq!([limits("-p 1 --max-overhead 0"), limits("-- true")], [(None, None); 2]);
    }
}
