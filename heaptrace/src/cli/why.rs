//! `heaptrace why`: why is this service's memory large, or growing?

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_profile::GapKind;
use heaptrace_profile::units::{self, parse_period};
use heaptrace_trace::tracer::Tracer;

use super::exit_status;
use crate::args::pids::{self, PidList, TakesPids};
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::diagnose::{Variables, Watch};
use crate::holders::read_base;
use crate::progress;
use crate::say;
use crate::session::block_on;
use crate::session::signals::Signals;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace why 1234                     the kind of memory, the variable and the code
  heaptrace why -p 1234 --duration 10m   for slow growth
  heaptrace why -p 1234 --base old.json  what has grown since an earlier -o old.json
  heaptrace why -p 1234 --fast           who keeps the heap of a busy server
  heaptrace why -p 1234 -o why.html      with a flame graph")]
pub struct Args {
    /// Running processes; their descendants are watched too
    #[arg(value_name = "PID", required_unless_present = "pid")]
    targets: Vec<PidList>,
    /// The same, as the other commands take them
    #[arg(short, long, takes_pids())]
    pid: Vec<PidList>,
    /// Watch for this long; Ctrl-C ends it sooner
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_period)]
    duration: Duration,
    /// Name the holder that has grown since this JSON of `why` or `objects`
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    /// Patch a sampling gate into the targets, to see who keeps heap memory however busy they are; in Go, turn its sampling on
    #[arg(long)]
    fast: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    refuse_if!(
        args.report.options.min_age.is_some(),
        "--min-age is for a trace; use it with --track-free or --resident"
    );
    let mut output = args.report.open()?;
    let base = args.base.as_deref().map(read_base).transpose()?;
    let roots = Watch::find(&pids::all(&[args.targets, args.pid].concat()))?;
    // Until the probes are in, Ctrl-C may simply end heaptrace.
    let variables = progress::showing(|progress| Variables::start(&roots, base, progress))?;
    block_on(async {
        let mut signals = Signals::take(None)?;
        let mut watch = Watch::start(roots, args.fast, variables).await?;
        let patched = if args.fast { watch.changes() } else { String::new() };
        say(&format!(
            "Tracing {}.{patched} The report comes in {}, or at Ctrl-C.",
            watch.announcement(),
            units::duration(args.duration)
        ));
        let is_cut_short = tokio::select! {
            () = signals.interrupted() => true,
            () = tokio::time::sleep(args.duration) => false,
            () = watch.run() => false,
        };
        let profile = signals.skipping_downloads(watch.conclude()).await;
        let closed = watch.traces.each(Tracer::close).await;
        let mut profile = profile?;
        if is_cut_short {
            profile.add_gap(GapKind::CutShort);
        }
        let judgement = output.judge(&mut profile);
        exit_status(judgement, output.report(&profile, None).and(closed).map(|()| ExitCode::SUCCESS))
    })
}
