//! The default command: trace, then report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use super::capture_args::{CaptureArgs, ScopeArgs};
use super::report_args::ReportArgs;
use super::resident::{Start, fall_back};
use super::signals::Signals;
use super::status_line::{StatusLine, announcement};
use super::{say, usage_error};
use crate::profile::Profile;
use crate::report::Output;
use crate::target::user;
use crate::tracer::{Scope, Tracer};
use crate::units::{self, parse_period};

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
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let options = args.capture.options_for(&args.scope)?;
    if !args.report.min_age().is_zero() && !options.track_free && !options.growth {
        return Err(usage_error("--min-age is about live blocks, so it needs --track-free"));
    }
    let mut output = args.report.open(user::owner())?;
    if args.interval.is_some() && !output.can_repeat() {
        return Err(usage_error("--interval with this format needs -o FILE, which it then refreshes"));
    }
    let listener = args.capture.bind()?;
    let (scope, child) = args.scope.prepare()?;
    super::runtime()?.block_on(async {
        let mut signals = Signals::take(child)?;
        let (tracer, start) = match Start::during(&scope, || Tracer::start(options, &scope)) {
            Ok(started) => started,
            Err(error) => return fall_back(error, &scope, &args.report),
        };
        let server = super::serve(listener, &tracer, &args.report)?;
        let reported = trace(&args, &tracer, &scope, &start, &mut signals, &mut output).await;
        drop(server);
        let closed = tracer.close().await;
        if signals.command_is_running() {
            say("The trace is over; waiting for the command to end.");
        }
        let status = signals.command_status().await;
        reported.and(closed)?;
        Ok(ExitCode::from(status.unwrap_or(u8::from(!tracer.rejected().is_empty()))))
    })
}

async fn trace(
    args: &Args,
    tracer: &Tracer,
    scope: &Scope,
    start: &Start,
    signals: &mut Signals,
    output: &mut Output,
) -> Result<()> {
    let until = match (scope, args.duration) {
        (_, Some(duration)) => format!(" The report comes in {}.", units::duration(duration)),
        (Scope::Launched { .. }, None) => String::new(),
        _ => " Press Ctrl-C for the report.".into(),
    };
    say(&(announcement(tracer, scope) + &until));
    signals.release_command()?;

    let after = |time: Option<Duration>| time.map(|time| Instant::now() + time);
    let (deadline, mut next_report) = (after(args.duration), after(args.interval));
    let (mut progress, mut status) = (StatusLine::new(tracer, scope), tracer.status());
    let mut previous: Option<Profile> = None;
    loop {
        tokio::select! {
            biased;
            () = signals.interrupted() => break signals.let_command_end().await,
            () = reach(deadline) => break,
            _ = tracer.ended() => break,
            () = reach(next_report) => {
                let due = next_report.zip(args.interval).map(|(last, interval)| last + interval);
                let profile = start.profile(tracer, args.report.min_age()).await?;
                progress.erase();
                output.write(&profile, previous.as_ref())?;
                previous = Some(profile);
                next_report = due.filter(|due| *due > Instant::now()).or(after(args.interval));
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
    output.write(&start.profile(tracer, args.report.min_age()).await?, previous.as_ref())
}

/// With no time, it waits for ever.
async fn reach(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
