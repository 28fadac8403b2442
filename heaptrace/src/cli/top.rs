//! `heaptrace top`: a live view in the terminal.

use std::fs::File;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_binary::debug_files::debuginfod;
use heaptrace_heap::arenas;
use heaptrace_profile::units::parse_period;
use heaptrace_trace::tracer::End;
use tempfile::NamedTempFile;

use super::exit_status;
use crate::args::capture::{CaptureArgs, ScopeArgs};
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::session::status_line::announcement;
use crate::session::{self, Session};
use crate::{say, top};

#[derive(clap::Args)]
#[command(
    override_usage = "heaptrace top [OPTIONS] <--pid <PID>...|--all|--cgroup <PATH>|--comm <NAME>>",
    mut_arg("command", |command| command.hide(true)),
    mut_arg("track_free", |flag| flag.help("Follow frees, and rank by bytes still live; the default here")),
    after_help = "Examples:
  heaptrace top -p 1234                       what is live, and how fast it grows
  heaptrace top -p 1234 --fast                the same for a busy process, at less cost
  heaptrace top -p 1234 -o heap.html          keep a page to explore when it ends"
)]
pub struct Args {
    /// The time between refreshes; it stretches when a refresh is slow
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_period)]
    interval: Duration,
    /// End after this long, as in 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    duration: Option<Duration>,
    /// Follow no frees, and rank by bytes allocated
    #[arg(long, conflicts_with_all = ["track_free", "min_age", "growth", "max_leaked", "max_peak"])]
    no_track_free: bool,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    capture: CaptureArgs,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.capture.track_free |= args.capture.can_see_frees() && !args.no_track_free;
    let (mode, min_age) = (args.capture.mode(&args.scope)?, args.report.options.min_age());
    refuse_if!(
        args.scope.has_command() && !mode.is_preloaded() && mode.obstacle().is_none(),
        "top cannot share its terminal with a command; start that first, and use -p, or add --preload"
    );
    refuse_if!(
        !mode.tracks_frees() && !min_age.is_zero(),
        "--min-age is about live blocks, so on a pool it needs --pool-free"
    );
    args.report.needs_frees(&args.capture)?;
    let mut output = args.report.open()?;
    top::check_terminal()?;
    let listener = args.capture.bind()?;
    let mut output_file =
        args.scope.has_command().then(|| NamedTempFile::with_prefix("heaptrace-output-")).transpose()?;
    let no_input = File::open("/dev/null")?;
    let streams = output_file.as_ref().map(|file| [&no_input, file.as_file(), file.as_file()]);
    let (plan, child) = args.capture.plan(mode, &args.scope, streams)?;
    session::block_on(async {
        let mut session = Session::start(plan, child, None)?;
        session.prepare_reports(listener, &output).await?;
        let Session { tracer, signals, .. } = &mut session;
        say(&announcement(tracer));
        signals.release_command()?;
        if let Some(file) = &mut output_file {
            file.disable_cleanup(true);
            say(&format!("The command's output goes to {}.", file.path().display()));
        }

        let mut saved = Vec::new();
        let quiet = debuginfod::Quiet::begin();
        let begun = std::time::Instant::now();
        let shown = tokio::select! {
            shown = top::show(tracer, &output.options, args.interval, &mut saved) => shown,
            () = signals.interrupted() => Ok(()),
            () = tokio::time::sleep(args.duration.unwrap_or(Duration::MAX)) => Ok(()),
            _ = tracer.ended() => Ok(()),
        };
        drop(quiet);
        if args.duration.is_some_and(|duration| begun.elapsed() < duration) {
            tracer.cut_short();
        }
        // Even if the terminal has gone, a file can still take the report.
        let mut judgement = Default::default();
        let reported = async {
            tracer.stop().await?;
            let mut profile = tracer.profile_with(min_age, arenas::FULL).await?;
            judgement = output.judge(&mut profile);
            output.report(&profile, None)
        };
        let reported = signals.skipping_downloads(reported).await;
        saved.iter().for_each(|path| say(&format!("Saved {}.", path.display())));
        match tracer.ended().await {
            End::TargetsExited => say("The trace ended because its last process exited."),
            End::TooCostly => say(
                "The trace ended because it cost more than --max-overhead allows. --fast costs a few percent, and \
                 --max-overhead 0 sets no limit.",
            ),
            End::LowMemory => say("The trace ended because too little memory was left under the limit."),
            End::Asked => {}
        }
        exit_status(judgement, session.conclude("trace", shown.and(reported)).await)
    })
}
