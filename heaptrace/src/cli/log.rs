//! `heaptrace log`: every allocator call as a line.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::FromRawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_common::MAX_FRAMES;
use heaptrace_common::preload::LOG_DESCRIPTOR as DESCRIPTOR;
use heaptrace_os::scheduling::raise_priority;
use heaptrace_os::target::user;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{count_in, parse_period};
use heaptrace_report::summary::counted;
use heaptrace_report::{self as report};
use heaptrace_trace::calllog::{Format, Outcome, Queue, Recorder, Settings, Writer};
use heaptrace_trace::tracer::Tracer;
use tokio::time::sleep;

use super::capture_args::{CaptureArgs, ScopeArgs};
use super::signals::Signals;
use super::status_line::announcement;
use super::{say, usage_error};
use crate::destination::Destination;

/// The queue for the writer, in sizes of the kernel's buffer.
const QUEUE_BUFFERS: u64 = 4;
/// Options of a trace that a log has no use for.
const HIDDEN: [&str; 10] = [
    "listen",
    "all",
    "cgroup",
    "comm",
    "track_free",
    "only_nth",
    "sample_bytes",
    "growth",
    "resident",
    "fast",
];

#[derive(clap::Args)]
#[command(
    override_usage = "heaptrace log [OPTIONS] -p PID[,PID...]\n       heaptrace log [OPTIONS] -- COMMAND [ARGS...]",
    mut_args = |arg| if HIDDEN.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg },
    mut_arg("stack_depth", |arg| arg
        .help("Frames kept for each stack; 0 turns stacks off")
        .value_parser(count_in(0..=MAX_FRAMES as u32))),
    after_help = "Examples:
  heaptrace log -p 4242 --min-size 1M          large blocks, as they come and go
  heaptrace log -o calls.log -- ./app          then: heaptrace report calls.log"
)]
pub struct Args {
    /// Write to this file [default: descriptor 1022 if it is open, else stdout]
    #[arg(short = 'o', long, value_name = "FILE")]
    dump_file: Option<PathBuf>,
    /// The log's format [default: json for a file named .json or .jsonl, else text]
    #[arg(long, value_name = "F")]
    format: Option<Format>,
    /// Stop after this long, as in 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    duration: Option<Duration>,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut options = args.capture.options_for(&args.scope)?;
    let extension =
        args.dump_file.as_deref().and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
    if extension == "gz" {
        return Err(usage_error("a log is written as it comes, not compressed; pipe it through gzip"));
    }
    if args.capture.listen.is_some() {
        return Err(usage_error("a log has no profile to serve; use `heaptrace -p PID --listen PORT`"));
    }
    if options.sampling.is_some() || options.fast || options.measure() != Measure::Blocks {
        return Err(usage_error(
            "a log has every call of the processes that you name; narrow it with --min-size",
        ));
    }
    if !options.pool.allocate.is_empty() && options.pool.free.is_empty() {
        return Err(usage_error("a pool's log needs --pool-free, or every block would look live"));
    }
    let is_json = args.dump_file.as_deref().and_then(report::Format::of_file) == Some(report::Format::Json);
    let format = args.format.unwrap_or(if is_json { Format::Json } else { Format::Text });
    let inherited = if args.dump_file.is_none() { inherited_descriptor()? } else { None };
    let destination = Destination::open(args.dump_file.as_deref(), user::owner())?;
    let (scope, child) = args.scope.prepare(&mut options)?;
    if scope.is_system_wide() {
        return Err(usage_error("a log needs -p PID or -- COMMAND"));
    }
    let is_filtered = options.min_size.is_some() || options.max_size.is_some();
    let settings = Settings {
        stack_depth: options.stack_depth as usize,
        sizes: is_filtered.then(|| options.min_size.unwrap_or(0)..=options.max_size.unwrap_or(u64::MAX)),
        free_stacks: format == Format::Json,
    };
    options.stack_depth = (options.stack_depth + 1).clamp(2, MAX_FRAMES as u32);
    let queue = Arc::new(Queue::new(u64::from(options.buffer_bytes) * QUEUE_BUFFERS));

    let runtime = super::runtime()?;
    let status = runtime.block_on(async {
        let is_launched = child.is_some();
        let mut signals = Signals::take(child)?;
        let tracer = Tracer::start_tapped(options, &scope, Box::new(Recorder::new(settings, queue.clone())))?;
        let announce = || say(&announcement(&tracer, &scope));
        if is_launched {
            announce();
            signals.release_command()?;
        }
        // Only now, so that a trace or a command that cannot start leaves an older log alone.
        let file = inherited.map_or_else(|| destination.into_stream(), Ok)?;
        if !is_launched {
            announce();
        }
        let writing = tokio::task::spawn_blocking(move || {
            raise_priority();
            Writer::new(file, format, is_launched).run(&queue)
        });
        let logged = log(&tracer, &mut signals, args.duration, async { writing.await? }).await;
        super::conclude("log", logged, &tracer, &mut signals).await
    });
    // The writer may be stuck on its reader.
    runtime.shutdown_background();
    status
}

async fn log(
    tracer: &Tracer,
    signals: &mut Signals,
    duration: Option<Duration>,
    writing: impl Future<Output = io::Result<Outcome>>,
) -> Result<()> {
    let (mut writing, mut written) = (std::pin::pin!(writing), None);
    tokio::select! {
        () = signals.interrupted() => signals.end_trace(tracer, duration).await,
        () = sleep(duration.unwrap_or_default()), if duration.is_some() => {}
        _ = tracer.ended() => {}
        failed = &mut writing => written = Some(failed),
    }
    tracer.stop().await?;
    let notes = tracer.drop_tap().await?;
    let written = match written {
        Some(written) => written,
        None => signals.unless_given_up("log", writing).await?,
    };
    let outcome = match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
        written => {
            written.context("the log is cut short; write it elsewhere, or less of it with --min-size")?
        }
    };
    notes.iter().chain(&outcome.warnings).for_each(|line| say(line));
    let lost = tracer.current_status().await?.lost_events + outcome.dropped;
    let mut summary = format!("Logged {}", counted(outcome.calls, "call"));
    if outcome.double_frees > 0 {
        summary += &format!(", with {}", counted(outcome.double_frees, "double free"));
    }
    if lost > 0 {
        summary += &format!(
            ". Lost {}, marked in the log; use --stack-depth 0, --min-size or a larger --buffer-size",
            counted(lost, "record")
        );
    }
    say(&(summary + "."));
    Ok(())
}

/// A launched command does not get it.
fn inherited_descriptor() -> Result<Option<File>> {
    // SAFETY: these take no pointers. This program has opened nothing yet, so if the descriptor is
    // open it was inherited, and has no other owner.
    let file = unsafe {
        if libc::fcntl(DESCRIPTOR, libc::F_SETFD, libc::FD_CLOEXEC) == -1 {
            return Ok(None);
        }
        File::from_raw_fd(DESCRIPTOR)
    };
    let is_writable = rustix::fs::fcntl_getfl(&file)?.bits() & libc::O_ACCMODE as u32 != 0;
    ensure!(is_writable, "descriptor {DESCRIPTOR} is open only for reading; open it with {DESCRIPTOR}>FILE");
    Ok(Some(file))
}
