//! `heaptrace top`: a live view in the terminal.

use std::fs::File;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_binary::debug_files::debuginfod;
use heaptrace_os::target::user;
use heaptrace_profile::units::parse_period;
use heaptrace_profile::{GroupBy, Selection};
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::{Detail, End, Tracer};
use tempfile::NamedTempFile;

use super::budget::{self, BudgetArgs};
use super::capture_args::{CaptureArgs, ScopeArgs};
use super::report_args::{DebugDirs, ReportArgs};
use super::signals::Signals;
use super::status_line::announcement;
use super::{say, usage_error};
use crate::top::{self, Settings};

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
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    debug_dirs: DebugDirs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut options = args.capture.options_for(&args.scope)?;
    if args.scope.has_command() && !options.preload && host::check().is_ok() {
        return Err(usage_error(
            "top cannot share its terminal with a command; start that first, and use -p, or add --preload",
        ));
    }
    let sees_frees = options.pool.allocate.is_empty() || !options.pool.free.is_empty();
    options.track_free = sees_frees && !args.no_track_free;
    if !options.track_free && !args.report.min_age().is_zero() {
        return Err(usage_error("--min-age is about live blocks, so on a pool it needs --pool-free"));
    }
    let policy = args.budget.load(&args.report)?;
    policy.check_frees(&options)?;
    top::check_terminal()?;
    let mut output = args.report.open(user::owner())?;
    args.debug_dirs.choose()?;
    let listener = args.capture.bind()?;
    let mut output_file =
        args.scope.has_command().then(|| NamedTempFile::with_prefix("heaptrace-output-")).transpose()?;
    let no_input = File::open("/dev/null")?;
    let streams = output_file.as_ref().map(|file| [&no_input, file.as_file(), file.as_file()]);
    let (scope, child) = args.scope.prepare_with(&mut options, streams)?;
    super::runtime()?.block_on(async {
        let mut signals = Signals::take(child)?;
        let tracer = Tracer::start_with(options, &scope, Detail::Arenas)?;
        let _server = super::serve(listener, &tracer, &args.report)?;
        policy.prepare(&tracer).await?;
        say(&announcement(&tracer, &scope));
        signals.release_command()?;
        if let Some(file) = &mut output_file {
            file.disable_cleanup(true);
            say(&format!("The command's output goes to {}.", file.path().display()));
        }

        let mut saved = Vec::new();
        let quiet = debuginfod::Quiet::begin();
        let begun = std::time::Instant::now();
        let shown = tokio::select! {
            shown = top::show(&tracer, settings(&args), &mut saved) => shown,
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
            let mut profile = tracer.profile_with(args.report.min_age(), Detail::Arenas).await?;
            judgement = policy.apply(&mut profile);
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
        budget::conclude(
            judgement,
            super::conclude("trace", shown.and(reported), &tracer, &mut signals).await,
        )
    })
}

/// The screen scrolls, so the options that cut a report short apply only to the one at the end.
fn settings(args: &Args) -> Settings {
    let selection = Selection {
        group_by: args.report.group_by.unwrap_or(GroupBy::Caller),
        max_entries: None,
        percentage: None,
        only_live: false,
        ..args.report.style().selection
    };
    Settings { selection, min_age: args.report.min_age(), interval: args.interval }
}
