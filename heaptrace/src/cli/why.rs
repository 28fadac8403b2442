//! `heaptrace why`: why is this service's memory large, or growing?

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_profile::GapKind;
use heaptrace_profile::units::{self, parse_period};
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::Tracer;

use super::exit_status;
use crate::args::pids::{self, PidList, TakesPids};
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::diagnose::Watch;
use crate::say;
use crate::session::block_on;
use crate::session::signals::Signals;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace why 1234                     the kind of memory, the code and the next step
  heaptrace why -p 1234 --duration 10m   for slow growth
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
    /// Patch a sampling gate into the targets, to see who keeps heap memory however busy they are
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
    block_on(async {
        let mut signals = Signals::take(None)?;
        let mut watch = Watch::start(&pids::all(&[args.targets, args.pid].concat()), args.fast).await?;
        let patched = if args.fast && host::check().is_ok() {
            " Its allocator is patched until the trace ends."
        } else {
            ""
        };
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
