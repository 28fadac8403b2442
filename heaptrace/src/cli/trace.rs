//! The default command: trace, then report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_os::target::user;
use heaptrace_profile::Profile;
use heaptrace_profile::units::{self, parse_period};
use heaptrace_report::budget::Judgement;
use heaptrace_trace::recording::Excuses;
use heaptrace_trace::tracer::{Detail, ExitWatch, Scope, Tracer};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::budget::{self, BudgetArgs, Policy};
use super::capture_args::{CaptureArgs, ScopeArgs};
use super::fallback::fall_back;
use super::report_args::{DebugDirs, ReportArgs};
use super::signals::Signals;
use super::status_line::{StatusLine, announcement};
use super::{say, usage_error};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    capture: CaptureArgs,
    /// Stop after this long, as in 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    duration: Option<Duration>,
    /// Also report this often, with each site's change since the last report
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    interval: Option<Duration>,
    /// At the end, and as each process of a command exits, find the live blocks that nothing points to; stops the target for a moment
    #[arg(long, conflicts_with_all = ["growth", "resident", "pool_alloc", "all", "cgroup", "comm"])]
    check_leaks: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    debug_dirs: DebugDirs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut options = args.capture.options_for(&args.scope)?;
    let policy = args.budget.load(&args.report)?;
    policy.check_frees(&options)?;
    options.track_free |= args.check_leaks || policy.budget.is_set();
    if !args.report.min_age().is_zero() && !options.tracks_frees() {
        return Err(usage_error("--min-age is about live blocks, so it needs --track-free"));
    }
    let output = args.report.open(user::owner())?;
    if args.interval.is_some() && !output.can_repeat() {
        return Err(usage_error("--interval with this format needs -o FILE, which it then refreshes"));
    }
    args.debug_dirs.choose()?;
    let listener = args.capture.bind()?;
    let (scope, child) = args.scope.prepare(&mut options)?;
    let runtime = super::runtime()?;
    let status = runtime.block_on(async {
        let mut signals = Signals::take(child)?;
        let tracer = match Tracer::start_with(options, &scope, Detail::Arenas) {
            Ok(tracer) => tracer,
            Err(error) => return fall_back(error, &scope, &args.report),
        };
        let server = super::serve(listener, &tracer, &args.report)?;
        let reported = trace(&args, &tracer, &scope, &mut signals, output, policy).await;
        drop(server);
        let (judgement, written) = reported.unwrap_or_else(|error| (Judgement::default(), Err(error)));
        budget::conclude(judgement, super::conclude("trace", written, &tracer, &mut signals).await)
    });
    // The report may be stuck on its reader.
    runtime.shutdown_background();
    status
}

/// How the last report stands to the budget, and whether it could be written.
type Reported = (Judgement, Result<()>);

async fn trace(
    args: &Args,
    tracer: &Tracer,
    scope: &Scope,
    signals: &mut Signals,
    output: Output,
    policy: Policy,
) -> Result<Reported> {
    let until = match (scope, args.duration) {
        (_, Some(duration)) => format!(" The report comes in {}.", units::duration(duration)),
        (Scope::Launched { .. }, None) => String::new(),
        _ => " Press Ctrl-C for the report.".into(),
    };
    policy.prepare(tracer).await?;
    say(&(announcement(tracer, scope) + &until));
    let exit_watch = match scope {
        Scope::Launched { pid, .. } if args.check_leaks => Some(ExitWatch::start(tracer, *pid)),
        _ => None,
    };
    signals.release_command()?;
    let (send_leaks, leaks) = oneshot::channel();

    let deadline = after(args.duration);
    let reporter = Reporter {
        tracer: tracer.clone(),
        progress: StatusLine::new(tracer, scope),
        output,
        policy,
        interval: args.interval,
        min_age: args.report.min_age(),
        leaks: args.check_leaks.then_some(leaks),
    };
    let runtime = tokio::runtime::Handle::current();
    let mut reporting = tokio::task::spawn_blocking(move || runtime.block_on(reporter.run()));
    tokio::select! {
        biased;
        () = signals.interrupted() => signals.end_trace(tracer, args.duration).await,
        () = reach(deadline) => {}
        _ = tracer.ended() => {}
        failed = &mut reporting => return failed?,
    }
    if args.check_leaks {
        let _ = send_leaks.send(tracer.finish_leak_checks(exit_watch, say).await?);
    }
    tracer.stop().await?;
    signals.unless_given_up("report", reporting).await??
}

/// It has a thread of its own, so that a reader or a terminal that stalls cannot keep the probes in.
struct Reporter {
    tracer: Tracer,
    progress: StatusLine,
    output: Output,
    policy: Policy,
    interval: Option<Duration>,
    min_age: Duration,
    leaks: Option<oneshot::Receiver<Excuses>>,
}

impl Reporter {
    async fn run(self) -> Result<Reported> {
        let Self { tracer, mut progress, mut output, policy, interval, min_age, leaks } = self;
        let (mut next_report, mut status) = (after(interval), tracer.status());
        let mut previous: Option<Profile> = None;
        loop {
            tokio::select! {
                biased;
                _ = tracer.ended() => break,
                () = reach(next_report) => {
                    let due = next_report.zip(interval).map(|(last, interval)| last + interval);
                    let mut profile = tracer.profile_with(min_age, Detail::Arenas).await?;
                    profile.suppress(&policy.suppressions);
                    progress.erase();
                    if let Err(error) = output.report(&profile, previous.as_ref()) {
                        return Ok((policy.budget.cut_short(), Err(error)));
                    }
                    previous = Some(profile);
                    next_report = due.filter(|due| *due > Instant::now()).or(after(interval));
                }
                Ok(()) = status.changed() => {
                    // A copy, so that a blocked stderr does not hold the collector's lock.
                    let latest = status.borrow_and_update().clone();
                    progress.show(&latest);
                }
            }
        }
        tracer.stop().await?;
        let last = status.borrow().clone();
        progress.show(&last);
        drop(progress);
        let excuses = match leaks {
            Some(leaks) => Some(leaks.await?),
            None => None,
        };
        let mut profile = tracer.checked_profile(min_age, Detail::Arenas, excuses).await?;
        Ok((policy.apply(&mut profile), output.report(&profile, previous.as_ref())))
    }
}

fn after(time: Option<Duration>) -> Option<Instant> {
    time.map(|time| Instant::now() + time)
}

/// With no time, it waits for ever.
async fn reach(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
