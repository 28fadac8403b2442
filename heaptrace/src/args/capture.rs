//! The options that choose what to trace and how, and the [`Plan`] that they make.

use std::ffi::OsString;
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use heaptrace_common::MAX_FRAMES;
use heaptrace_common::sampling::MAX_SAMPLE_BYTES;
use heaptrace_os::cgroup::Group;
use heaptrace_os::process::launch::Launched;
use heaptrace_profile::Sampling;
use heaptrace_profile::units::{count_in, parse_size};
use heaptrace_trace::tracer::{
    CallSource, Children, CostLimit, DEFAULT_SAMPLING, Mode, Plan, Pool, PoolFunction, Record, ReturnProbe,
    Scope, Sizes, open_cgroup,
};
use serde::Serialize;

use super::pids::{self, PidList, TakesPids};
use super::refuse_if;
use super::target::Target;
use crate::serve::{Listener, parse_address};

/// For each CPU of the host.
const SYSTEM_WIDE_OVERHEAD_PERCENT: f64 = 10.0;
/// Of one CPU, for any other attach.
const SUSTAINED_OVERHEAD_PERCENT: f64 = 50.0;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "What to trace")]
#[group(id = "scope", required = true, multiple = true)]
pub struct ScopeArgs {
    /// Running processes, with commas or spaces between them
    #[arg(short, long, takes_pids(), conflicts_with_all = ["all", "cgroup", "comm", "service"])]
    pid: Vec<PidList>,
    /// Every process, now and later; samples and limits its cost by default
    #[arg(long, conflicts_with_all = ["cgroup", "comm"])]
    all: bool,
    /// The processes in this cgroup and below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The processes of this systemd unit, and those that they start
    #[arg(long, value_name = "NAME", group = "service", conflicts_with_all = ["all", "cgroup", "comm"])]
    unit: Option<String>,
    /// Likewise for a container or a pod, by its name or the start of its id
    #[arg(long, value_name = "ID", group = "service", conflicts_with_all = ["all", "cgroup", "comm"])]
    container: Option<String>,
    /// The processes with this name, as `ps -o comm` shows it
    #[arg(long, value_name = "NAME")]
    comm: Option<OsString>,
    /// A command to run and trace from its first allocation
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["pid", "all", "cgroup", "comm", "service"])]
    command: Vec<OsString>,
}

impl ScopeArgs {
    pub fn of_process(pid: u32) -> Self {
        Self { pid: vec![PidList(vec![pid])], ..Self::default() }
    }

    pub fn has_command(&self) -> bool {
        !self.command.is_empty()
    }

    pub fn is_system_wide(&self) -> bool {
        self.all || self.comm.is_some() || (self.cgroup.is_some() && self.old_cgroup().is_none())
    }

    /// The probes cannot select by a cgroup of version 1, so its processes are listed.
    fn old_cgroup(&self) -> Option<&Path> {
        let is_old = |path: &&Path| {
            Group::open(path).is_some_and(|it| it.version() == 1) && open_cgroup(path).is_err()
        };
        self.cgroup.as_deref().filter(|path| self.comm.is_none() && is_old(path))
    }

    /// The processes of a unit, a container or such a cgroup.
    fn service(&self) -> Result<Option<Vec<u32>>> {
        let target = match (&self.unit, &self.container, self.old_cgroup()) {
            (Some(name), ..) => Target::unit(name)?,
            (_, Some(name), _) => Target::container(name)?,
            (.., Some(path)) => Target::cgroup(path)?,
            _ => return Ok(None),
        };
        let pids = target.pids();
        ensure!(!pids.is_empty(), "{} has no process; start it first", target.name().unwrap_or_default());
        Ok(Some(pids))
    }
}

#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Capture options")]
pub struct CaptureArgs {
    /// Follow frees, and rank by bytes still live; without it, rank by bytes allocated
    #[arg(long)]
    pub track_free: bool,
    /// Sample allocations inside the process, once per 512k by default; this costs little, and changes its code until the trace ends
    #[arg(long, conflicts_with_all = ["growth", "pool_alloc", "unsafe_probes"])]
    pub fast: bool,
    /// Take the calls from a preloaded library, which needs no root and no eBPF; the default where probes cannot load
    #[arg(long, conflicts_with_all = ["growth", "resident", "pool_alloc", "unsafe_probes"])]
    preload: bool,
    /// Frames kept for each stack
    #[arg(long, value_name = "N", default_value_t = Plan::STACK_DEPTH, value_parser = count_in(1..=MAX_FRAMES as u32))]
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
    resident: bool,
    /// Trace every descendant too, running now or started later
    #[arg(long, conflicts_with = "no_follow_forks")]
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
    pub listen: Option<SocketAddr>,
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
    pub fn bind(&self) -> Result<Option<Listener>> {
        self.listen.map(Listener::bind).transpose()
    }

    /// False for a pool with no `--pool-free`.
    pub fn can_see_frees(&self) -> bool {
        self.pool_alloc.is_empty() || !self.pool_free.is_empty()
    }

    /// Refuses the combinations that clap has let through.
    pub fn mode(&self, scope: &ScopeArgs) -> Result<Mode> {
        refuse_if!(
            self.min_size.zip(self.max_size).is_some_and(|(least, most)| least > most),
            "--min-size is above --max-size, so nothing would be recorded"
        );
        refuse_if!(
            self.track_free && !self.can_see_frees(),
            "--track-free on a pool needs --pool-free, or every block would look live"
        );
        refuse_if!(
            scope.all && self.fast,
            "--fast with --all would patch every process; choose some with --cgroup or --comm"
        );
        refuse_if!(
            self.preload && scope.is_system_wide(),
            "--preload needs -- COMMAND, or -p for a process that has loaded the library"
        );
        refuse_if!(scope.comm.as_ref().is_some_and(|name| name.is_empty()), "--comm needs a name");

        let sampling = match (self.only_nth, self.sample_bytes) {
            (Some(n), _) => (n > 1).then_some(Sampling::OnlyNth(n)),
            (_, Some(mean)) => (mean > 0).then_some(Sampling::SampleBytes(mean)),
            _ => (self.fast || scope.all).then_some(DEFAULT_SAMPLING),
        };
        let record = if self.track_free {
            Record::AllocationsAndFrees(sampling)
        } else {
            Record::Allocations(sampling)
        };
        let sizes = Sizes { min: self.min_size, max: self.max_size };
        let source = match self {
            Self { resident: true, .. } => return Ok(Mode::Resident),
            Self { growth: true, .. } => return Ok(Mode::Growth(sizes)),
            Self { preload: true, .. } => CallSource::Library(None),
            Self { fast: true, .. } => CallSource::Gate,
            _ => CallSource::Probes {
                pool: Pool { allocate: self.pool_alloc.clone(), free: self.pool_free.clone() },
                return_probes: Some(if self.unsafe_probes {
                    ReturnProbe::OnRequest
                } else {
                    ReturnProbe::Needed
                }),
            },
        };
        Ok(Mode::Calls { source, record, sizes })
    }

    /// Forks the command, if there is one, and holds it until it is released. [`Mode::launch`] explains `streams`.
    pub fn plan(
        &self,
        mut mode: Mode,
        args: &ScopeArgs,
        streams: Option<[&File; 3]>,
    ) -> Result<(Plan, Option<Launched>)> {
        let child = args.has_command().then(|| mode.launch(&args.command, streams)).transpose()?;
        let service = args.service()?;
        let children =
            match self.follow_forks || ((args.has_command() || service.is_some()) && !self.no_follow_forks) {
                _ if self.tree => Children::All,
                true => Children::New,
                false => Children::None,
            };
        let scope = match &child {
            Some(child) => Scope::launched(child, children),
            None if args.is_system_wide() => {
                Scope::Host { cgroup: args.cgroup.clone(), name: args.comm.clone() }
            }
            None => Scope::running(&service.unwrap_or_else(|| pids::all(&args.pid)), children),
        };
        let (stack_depth, buffer_bytes, cost_limit) =
            (self.stack_depth, self.buffer_size, self.cost_limit(args));
        Ok((Plan { scope, mode, stack_depth, buffer_bytes, cost_limit }, child))
    }

    fn cost_limit(&self, scope: &ScopeArgs) -> CostLimit {
        let of_host =
            || SYSTEM_WIDE_OVERHEAD_PERCENT * aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64;
        let (at_once, is_sustained) = match self.max_overhead {
            Some(limit) => ((limit > 0.0).then_some(limit), false),
            None => (scope.is_system_wide().then(of_host), !scope.has_command() && !scope.all),
        };
        CostLimit { at_once, sustained: is_sustained.then_some(SUSTAINED_OVERHEAD_PERCENT), is_strict: false }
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

    fn parse(words: &str) -> Args {
        Args::parse_from(["heaptrace"].into_iter().chain(words.split(' ')))
    }

    #[test]
    fn fast_and_all_sample_unless_told_otherwise() {
        let mode = |words| {
            let Args { scope, capture } = parse(words);
            capture.mode(&scope).map(|it| (it.is_gated(), it.sampling())).unwrap()
        };
        assert_eq!(mode("-p 1"), (false, None));
        assert_eq!(mode("-p 1 --fast"), (true, Some(DEFAULT_SAMPLING)));
        assert_eq!(mode("-p 1 --fast --preload"), (false, Some(DEFAULT_SAMPLING)));
        assert_eq!(
            [mode("-p 1 --fast --only-nth 1"), mode("-p 1 --fast --sample-bytes 0")],
            [(true, None); 2]
        );
        assert_eq!(mode("--all"), (false, Some(DEFAULT_SAMPLING)));
        assert_eq!(mode("--all --growth"), (false, None));
    }

    #[test]
    fn an_attach_has_a_limit_on_its_cost_and_a_command_has_none() {
        let limits = |words: &str| {
            let Args { scope, capture } = parse(words);
            let limit = capture.cost_limit(&scope);
            (limit.at_once, limit.sustained)
        };
        assert_eq!(limits("-p 1"), (None, Some(50.0)));
        assert_eq!(limits("--comm db").1, Some(50.0));
        assert_eq!(limits("-p 1 --max-overhead 80"), (Some(80.0), None));
        assert_eq!([limits("-p 1 --max-overhead 0"), limits("-- true")], [(None, None); 2]);
    }
}
