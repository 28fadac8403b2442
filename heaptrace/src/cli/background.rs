//! `heaptrace on`, `off`, `dump`, `reset`, `status` and `stop`: a trace that runs in the background.

use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches};
use heaptrace_os::own::user;
use heaptrace_profile::Baseline;
use heaptrace_profile::text::printable;
use heaptrace_profile::units::bytes;
use heaptrace_report::summary::{counted, time};
use heaptrace_report::{Format, ReportOptions};
use heaptrace_trace::tracer::{self, Plan, Tracer};

use super::exit_status;
use crate::args::capture::{CaptureArgs, ScopeArgs};
use crate::args::pids::{self, PidList, TakesPids};
use crate::args::report::ReportArgs;
use crate::args::{TextOrJson, refuse_if};
use crate::background::{
    Connection, Daemon, Directory, Identity, Request, Side, Starting, State, Summary, detach,
};
use crate::say;
use crate::serve::Server;
use crate::session::block_on;
use crate::session::signals::Signals;
use crate::session::status_line::announcement;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a trace in the background, or resume one that is off
    #[command(after_help = "Examples:
  heaptrace on -p 1234 --track-free            start, as root
  heaptrace dump -p 1234                       now, and later for changes
  heaptrace stop -p 1234                       end it
  heaptrace on -p 1234 --force --listen 9466   start again, and serve it")]
    On(On),
    /// Stop recording allocations in a background trace, and keep its figures
    #[command(after_help = "Examples:
  heaptrace off -p 1234   take out the probes that allocate
  heaptrace on -p 1234    go on, with the same figures")]
    Off(TraceArgs),
    /// Write a background trace's report, with the change since the previous dump
    #[command(after_help = "Examples:
  heaptrace dump -p 1234                the top sites, as text
  heaptrace dump -p 1234 -o heap.html   a page to explore")]
    Dump(Dump),
    /// Clear a background trace's figures
    #[command(after_help = "Examples:
  heaptrace reset -p 1234   count from now, as after a warm-up")]
    Reset(TraceArgs),
    /// Show the state of one background trace, or of all
    #[command(after_help = "Examples:
  heaptrace status                         every background trace
  heaptrace status -p 1234 --format json   one, for a script")]
    Status(Show),
    /// End a background trace, and drop its figures
    #[command(after_help = "Examples:
  heaptrace dump -p 1234 -o heap.json   keep the figures
  heaptrace stop -p 1234                then end the trace")]
    Stop(TraceArgs),
}

#[derive(Args)]
pub struct On {
    /// The process to trace
    #[arg(short, long, required = true, takes_pids())]
    pid: Vec<PidList>,
    /// If it is traced already, drop those figures and start again with these options
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    capture: CaptureArgs,
}

#[derive(Args)]
pub struct TraceArgs {
    /// The traced process
    #[arg(short, long, required = true, takes_pids())]
    pid: Vec<PidList>,
    /// The trace of a process that has exited, when another now has its pid
    #[arg(long)]
    earlier: bool,
}

#[derive(Args)]
#[command(mut_arg("debug_dirs", |option| option.hide(true)))]
pub struct Dump {
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(Args)]
pub struct Show {
    /// The traced process [default: all]
    #[arg(short, long, takes_pids())]
    pid: Vec<PidList>,
    /// The trace of a process that has exited, when another now has its pid
    #[arg(long, requires = "pid")]
    earlier: bool,
    /// `json` writes one object a line
    #[arg(long, value_name = "F", default_value = "text")]
    format: TextOrJson,
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::On(args) => on(&args)?,
        Command::Off(trace) => say(&headline(&trace.connect()?.ask(&Request::Off)?)),
        Command::Reset(trace) => {
            let pid = trace.connect()?.ask(&Request::Reset)?.pid;
            say(&format!("The figures of process {pid} are cleared."));
        }
        Command::Stop(trace) => {
            let pid = trace.connect()?.ask(&Request::Stop)?.pid;
            say(&format!("The trace of process {pid} is over, and its figures are dropped."));
        }
        Command::Dump(args) => return dump(&args),
        Command::Status(args) => status(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn dump(args: &Dump) -> Result<ExitCode> {
    refuse_if!(
        !args.report.debug_dirs.is_empty(),
        "dump cannot use --debug-dir, since the daemon opens no file for a client; save with \
         `dump -o heap.json`, then run `heaptrace report heap.json --debug-dir DIR`"
    );
    let (mut output, connection) = (args.report.open()?, args.trace.connect()?);
    let options = ReportOptions { format: Some(output.options.format()), ..output.options.clone() };
    if !output.budget.is_set() && output.suppressions.is_empty() {
        return connection.dump(options, |shown| output.write_selected(shown)).map(|()| ExitCode::SUCCESS);
    }
    // Both need every stack.
    let (min_age, internal_stats) = (options.min_age, options.internal_stats);
    let everything =
        ReportOptions { format: Some(Format::Json), min_age, internal_stats, ..Default::default() };
    let mut judgement = Default::default();
    let written = connection.dump(everything, |whole| {
        let (mut profile, mut previous) = (whole.clone(), whole.previous());
        previous.iter_mut().for_each(|previous| previous.suppress(&output.suppressions));
        judgement = output.judge(&mut profile);
        output.report_against(&profile, previous.as_ref().map_or(Baseline::None, Baseline::Previous))
    });
    exit_status(judgement, written.map(|()| ExitCode::SUCCESS))
}

fn required_pid(lists: &[PidList]) -> Result<u32> {
    pids::one(lists)?.context("-p is required")
}

impl TraceArgs {
    fn connect(&self) -> Result<Connection> {
        let given = required_pid(&self.pid)?;
        let running = Identity::of(given);
        let pid = running.map_or(given, |running| running.pid);
        let start = format!("start one with `heaptrace on -p {pid}`");
        let none = || match Directory::other_user_with(pid) {
            Some(uid) => {
                anyhow!("user {uid} has started a trace of process {pid} without sudo; run this as that user")
            }
            None => anyhow!("process {pid} has no background trace; {start}"),
        };
        let directory = Directory::of(pid)?.ok_or_else(none)?;
        let mut targets = directory.targets();
        targets.retain(|target| target.pid == pid);
        let (wanted, others): (Vec<_>, Vec<_>) = (targets.into_iter().rev())
            .partition(|target| running.is_none_or(|running| (running == *target) != self.earlier));
        let first = |targets: &[Identity]| targets.iter().find_map(|it| directory.connect(*it).transpose());
        match first(&wanted) {
            Some(connection) => connection,
            None if !wanted.is_empty() => {
                bail!("the trace of process {pid} was lost when its daemon was killed; {start}")
            }
            None if self.earlier => {
                bail!("no earlier process with pid {pid} left a trace; leave out --earlier")
            }
            None if first(&others).is_some() => bail!(
                "process {pid} has no background trace, but an earlier process with its pid left one; \
                 add --earlier for that, or {start}"
            ),
            None => Err(none()),
        }
    }
}

fn on(args: &On) -> Result<()> {
    let mode = args.capture.mode(&ScopeArgs::of_process(required_pid(&args.pid)?))?;
    let pid = tracer::find(required_pid(&args.pid)?)?.pid;
    let target = Identity::of(pid).with_context(|| format!("process {pid} has exited"))?;
    let given = serde_json::to_value(&args.capture)?;
    if !args.force
        && let Some(directory) = Directory::of(pid)?
        && let Some(connection) = directory.connect(target)?
    {
        let none = CaptureArgs::augment_args(clap::Command::new("on")).try_get_matches_from(["on"])?;
        let defaults = serde_json::to_value(CaptureArgs::from_arg_matches(&none)?)?;
        let summary = connection.ask(&Request::On(Some(given).filter(|given| *given != defaults)))?;
        say(&format!("{} The figures so far are kept.", summary.description));
        return Ok(());
    }
    let (mut plan, _) = args.capture.plan(mode, &ScopeArgs::of_process(pid), None)?;
    plan.choose_source(&[pid])?;
    let directory = Directory::create()?;
    let starting = match detach(&directory)? {
        Side::Daemon(starting) => starting,
        Side::Caller(lines) => {
            lines.iter().for_each(|line| say(line));
            return Ok(());
        }
    };
    block_on(async {
        let mut signals = Signals::take(None)?;
        let started = start(plan, target, args, &directory, &starting).and_then(|(daemon, server, lock)| {
            Ok((directory.claim(target, daemon.owner, lock)?, daemon, server))
        });
        let (socket, daemon, _server) = match started {
            Ok(started) => started,
            Err(error) => return starting.report(Err(format!("{error:#}"))),
        };
        let mut lines = vec![format!("{} `heaptrace dump -p {pid}` gives the report.", daemon.description)];
        lines.extend(daemon.tracer.status().borrow().notes.iter().map(heaptrace_report::notes::sentence));
        starting.report(Ok(lines))?;
        daemon.run(socket, signals.interrupted()).await
    })
}

/// The old trace goes only once the new one runs, so that a start which fails loses nothing.
fn start(
    plan: Plan,
    target: Identity,
    args: &On,
    directory: &Directory,
    starting: &Starting,
) -> Result<(Daemon, Option<Server>, File)> {
    heaptrace_os::own::available::watch()?;
    let old = || if args.force { directory.connect(target) } else { Ok(None) };
    // The old trace's own port is free only once that has gone.
    let (mut listener, takes_over) = match args.capture.bind() {
        Ok(listener) => (listener, false),
        Err(error) => {
            let old = old()?.map(|old| old.ask(&Request::Status)).transpose()?;
            ensure!(old.is_some_and(|old| old.listen == args.capture.listen), error);
            (None, true)
        }
    };

    // A patched process can have no second trace.
    let old_options = old()?.map(|old| old.ask(&Request::Status)).transpose()?.map(|old| old.options);
    if old_options.is_some_and(|old| plan.mode.is_gated() || old["fast"] == true) {
        old()?.map(|old| old.ask(&Request::Stop)).transpose()?;
    }
    let tracer = Tracer::start(plan)?;
    ensure!(Identity::of(target.pid) == Some(target), "process {} has exited", target.pid);
    // Held until the socket is ours, so that of two replacements at once the later replaces the earlier.
    let lock = directory.lock()?;
    starting.check_caller()?;
    if let Some(Err(error)) = old()?.map(|old| old.ask(&Request::Stop)) {
        // It may have been ending already.
        ensure!(old()?.is_none(), error);
    }
    if takes_over {
        listener = args.capture.bind()?;
    }
    let mut description = announcement(&tracer);
    description.extend(
        listener.iter().map(|listener| format!(" {}.", listener.announcement(&crate::serve::TRACE_PATHS))),
    );
    let listen = listener.as_ref().map(|listener| listener.address);
    let server = listener.map(|listener| listener.serve(&tracer, &Default::default())).transpose()?;
    let owner = user::owner().map_or(rustix::process::geteuid().as_raw(), |(uid, _)| uid);
    let (options, previous) = (serde_json::to_value(&args.capture)?, Default::default());
    Ok((Daemon { tracer, pid: target.pid, owner, description, options, listen, previous }, server, lock))
}

fn status(args: &Show) -> Result<()> {
    let mut summaries = Vec::new();
    if !args.pid.is_empty() {
        summaries.push(
            TraceArgs { pid: args.pid.clone(), earlier: args.earlier }.connect()?.ask(&Request::Status)?,
        );
    } else {
        let directories = Directory::all()?;
        let connections = directories.iter().flat_map(|directory| {
            directory.targets().into_iter().filter_map(|it| directory.connect(it).transpose())
        });
        for connection in connections {
            match connection.and_then(|connection| connection.ask(&Request::Status)) {
                Ok(summary) => summaries.push(summary),
                Err(error) => say(&format!("Left out: {error:#}.")),
            }
        }
    }
    if summaries.is_empty() {
        say("There is no background trace to show; start one with `heaptrace on -p PID`.");
    }
    let mut out = std::io::stdout().lock();
    for summary in &summaries {
        if args.format == TextOrJson::Json {
            writeln!(out, "{}", serde_json::to_string(summary)?)?;
        } else {
            writeln!(out, "{}", printable(&headline(summary)))?;
            details(summary).iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
        }
    }
    Ok(())
}

fn headline(summary: &Summary) -> String {
    let state = match summary.state {
        State::On => "on",
        State::Off if summary.totals.live_count.is_some() => "off; frees are still followed",
        State::Off => "off",
        State::Exited => "exited; `dump` gives the final report",
        State::Ended => "ended; `dump` gives the final report",
    };
    format!("{} (pid {}): {state}", summary.name, summary.pid)
}

fn details(summary: &Summary) -> Vec<String> {
    let (totals, about) = (&summary.totals, if summary.estimated { "~" } else { "" });
    let live = totals.live_bytes.zip(totals.live_count);
    let live = live.map(|(size, blocks)| {
        format!("{about}{} live in {about}{}; ", bytes(size), counted(blocks, "block"))
    });
    let figures = format!(
        "After {}: {}{about}{} allocated in {about}{}. Lost: {}.",
        time(summary.duration_ms),
        live.unwrap_or_default(),
        bytes(totals.alloc_bytes),
        counted(totals.alloc_count, "call"),
        counted(summary.lost_events, "event")
    );
    let daemon = format!(
        "It costs the target {:.1}% of a CPU. Its daemon is pid {}, and its owner is user {}.",
        summary.overhead_percent, summary.daemon_pid, summary.owner_uid
    );
    [summary.description.clone(), figures, daemon].into_iter().chain(summary.notes.clone()).collect()
}
