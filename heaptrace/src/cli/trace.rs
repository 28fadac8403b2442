//! The default command: trace, then report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_heap::arenas;
use heaptrace_profile::Profile;
use heaptrace_profile::units::{self, parse_period};
use heaptrace_report::budget::Judgement;
use heaptrace_trace::recording::{Checks, UncheckedReasons};
use heaptrace_trace::tracer::{Children, ExitWatch, Scope, Tracer, find};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::exit_status;
use crate::args::capture::{CaptureArgs, ScopeArgs};
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::go::GoHeaps;
use crate::reports::output::Output;
use crate::say;
use crate::session::fallback::fall_back;
use crate::session::go_only::GoOnly;
use crate::session::status_line::{StatusLine, announcement};
use crate::session::{self, Session, leaks};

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
    /// At the end of --track-free, spend up to this long to find the variable that holds each site's blocks; 0 does not look
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::parse_duration)]
    holder_time: Duration,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.capture.track_free |= args.report.needs_frees(&args.capture)? || args.check_leaks;
    let mode = args.capture.mode(&args.scope)?;
    refuse_if!(
        !args.report.options.min_age().is_zero() && !mode.tracks_frees(),
        "--min-age is about live blocks, so it needs --track-free"
    );
    let output = args.report.open()?;
    refuse_if!(
        args.interval.is_some() && !output.can_repeat(),
        "--interval with this format needs -o FILE, which it then refreshes"
    );
    let listener = args.capture.bind()?;
    let (plan, child) = args.capture.plan(mode, &args.scope, None)?;
    // Go's samples have no ages.
    let reads_go =
        plan.mode.is_of_malloc() && !plan.scope.is_system_wide() && args.report.options.min_age().is_zero();
    let (mut heaps, mut pids) = (GoHeaps::new(reads_go), Vec::new());
    if let Scope::Processes(running) = &plan.scope {
        pids = running.pids.iter().map(|id| find(*id).map_or(*id, |it| it.pid)).collect();
        heaps.add(&pids);
    }
    let is_alone = plan.scope.children() == Children::None && listener.is_none() && !args.check_leaks;
    let is_all_go = is_alone && !pids.is_empty() && pids.iter().all(|pid| heaps.has(*pid));
    session::block_on(async {
        let started = (!is_all_go || heaps.has_cgo()).then(|| Session::start(plan.clone(), child, None));
        let mut session = match started.transpose() {
            Ok(Some(session)) => session,
            Err(error) if !is_all_go => return fall_back(error, &plan.scope, &output.options),
            other => {
                let only = GoOnly {
                    heaps,
                    pids: &pids,
                    plan: &plan,
                    obstacle: other.err(),
                    holder_time: args.holder_time,
                };
                let (judgement, status) = only.run(args.duration, args.interval, output).await?;
                return exit_status(judgement, status);
            }
        };
        if plan.mode.is_gated() {
            heaps.turn_on();
        }
        session.prepare_reports(listener, &output).await?;
        let reported = trace(&args, &mut session, heaps, output).await;
        let (judgement, written) = reported.unwrap_or_else(|error| (Judgement::default(), Err(error)));
        exit_status(judgement, session.conclude("trace", written).await)
    })
}

/// How the last report stands to the budget, and whether it could be written.
type Reported = (Judgement, Result<()>);

async fn trace(args: &Args, session: &mut Session, heaps: GoHeaps, output: Output) -> Result<Reported> {
    let (tracer, launched) = (session.tracer.clone(), session.tracer.plan().scope.launched_pid());
    let until = match (launched, args.duration) {
        (_, Some(duration)) => format!(" The report comes in {}.", units::duration(duration)),
        (Some(_), None) => String::new(),
        (None, None) => " Press Ctrl-C for the report.".into(),
    };
    say(&(announcement(&tracer) + &until));
    let exit_watch =
        launched.filter(|_| args.check_leaks).map(|pid| ExitWatch::start(&tracer, pid, leaks::at_exit()));
    session.signals.release_command()?;

    let (send_checks, checks) = oneshot::channel();
    let reports = write_reports(
        tracer.clone(),
        heaps,
        output,
        args.interval,
        args.holder_time,
        args.check_leaks.then_some(checks),
    );
    let runtime = tokio::runtime::Handle::current();
    // On a thread of its own, so that a reader or a terminal that stalls cannot keep the probes in.
    let mut reporting = tokio::task::spawn_blocking(move || runtime.block_on(reports));
    if let Some(failed) = session.wait(args.duration, &mut reporting).await {
        return failed?;
    }
    if args.check_leaks {
        let _ = send_checks.send(tracer.finish_leak_checks(exit_watch, leaks::while_running).await?);
    }
    tracer.stop().await?;
    session.signals.unless_given_up("report", reporting).await??
}

/// One at each `interval`, and one at the end, which waits for the checks for leaks.
async fn write_reports(
    tracer: Tracer,
    mut heaps: GoHeaps,
    mut output: Output,
    interval: Option<Duration>,
    holder_time: Duration,
    leak_checks: Option<oneshot::Receiver<UncheckedReasons>>,
) -> Result<Reported> {
    let (min_age, period) = (output.options.min_age(), interval.unwrap_or_default());
    let (mut status, mut progress) = (tracer.status(), StatusLine::new(tracer.plan()));
    let (mut due, mut previous) = (Instant::now() + period, None::<Profile>);
    loop {
        tokio::select! {
            biased;
            _ = tracer.ended() => break,
            () = sleep_until(due), if interval.is_some() => {
                let mut profile = tracer.profile_with(min_age, arenas::FULL).await?;
                heaps.add_to_trace(&mut profile, Duration::ZERO);
                profile.suppress(&output.suppressions);
                progress.erase();
                if let Err(error) = output.report(&profile, previous.as_ref()) {
                    return Ok((output.budget.cut_short(), Err(error)));
                }
                previous = Some(profile);
                due = if due + period > Instant::now() { due } else { Instant::now() } + period;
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
    let unchecked = match leak_checks {
        Some(checks) => Some(checks.await?),
        None => None,
    };
    let checks = Checks { samples: !holder_time.is_zero(), leaks: unchecked, ..Checks::default() };
    let mut profile = tracer.checked_profile(min_age, arenas::FULL, checks).await?;
    if !profile.method.capture.system_wide {
        heaps.add_to_trace(&mut profile, holder_time);
    }
    drop(heaps);
    Ok((output.judge(&mut profile), output.report(&profile, previous.as_ref())))
}
