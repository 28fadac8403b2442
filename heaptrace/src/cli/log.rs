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
use heaptrace_os::own::scheduling::raise_priority;
use heaptrace_profile::units::{count_in, parse_period};
use heaptrace_report::summary::counted;
use heaptrace_trace::calllog::{Format, Outcome, Queue, Recorder, Settings, Writer};
use heaptrace_trace::tracer::{Mode, Record, Sizes};

use crate::args::capture::{CaptureArgs, ScopeArgs};
use crate::args::{TextOrJson, refuse_if, usage_error};
use crate::reports::destination::Destination;
use crate::say;
use crate::session::status_line::announcement;
use crate::session::{self, Session};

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
    let (capture, mode) = (&args.capture, args.capture.mode(&args.scope)?);
    let extension = args.dump_file.as_deref().and_then(Path::extension).unwrap_or_default();
    refuse_if!(
        extension.eq_ignore_ascii_case("gz"),
        "a log is written as it comes, not compressed; pipe it through gzip"
    );
    refuse_if!(
        capture.listen.is_some(),
        "a log has no profile to serve; use `heaptrace -p PID --listen PORT`"
    );
    let (None, false, Mode::Calls { source, sizes, .. }) = (mode.sampling(), capture.fast, mode) else {
        return Err(usage_error(
            "a log has every call of the processes that you name; narrow it with --min-size",
        ));
    };
    refuse_if!(!capture.can_see_frees(), "a pool's log needs --pool-free, or every block would look live");
    refuse_if!(args.scope.is_system_wide(), "a log needs -p PID or -- COMMAND");
    let is_json = TextOrJson::of_file(args.dump_file.as_deref()) == TextOrJson::Json;
    let format = args.format.unwrap_or(if is_json { Format::Json } else { Format::Text });
    let inherited = if args.dump_file.is_none() { inherited_descriptor()? } else { None };
    let destination = Destination::open(args.dump_file.as_deref())?;
    let mode = Mode::Calls { source, record: Record::EveryCall, sizes };
    let (mut plan, child) = capture.plan(mode, &args.scope, None)?;
    let Sizes { min, max } = sizes;
    let settings = Settings {
        stack_depth: plan.stack_depth as usize,
        sizes: min.or(max).map(|_| min.unwrap_or(0)..=max.unwrap_or(u64::MAX)),
        free_stacks: format == Format::Json,
        word_note: heaptrace_report::notes::saved,
    };
    plan.stack_depth = (plan.stack_depth + 1).clamp(2, MAX_FRAMES as u32);
    let queue = Arc::new(Queue::new(u64::from(plan.buffer_bytes) * QUEUE_BUFFERS));

    session::block_on(async {
        let is_launched = child.is_some();
        let mut session =
            Session::start(plan, child, Some(Box::new(Recorder::new(settings, queue.clone()))))?;
        if is_launched {
            say(&announcement(&session.tracer));
            session.signals.release_command()?;
        }
        // Only now, so that a trace or a command that cannot start leaves an older log alone.
        let file = inherited.map_or_else(|| destination.into_stream(), Ok)?;
        if !is_launched {
            say(&announcement(&session.tracer));
        }
        let writing = tokio::task::spawn_blocking(move || {
            raise_priority();
            Writer::new(file, format, is_launched).run(&queue)
        });
        let logged = log(&mut session, args.duration, async { writing.await? }).await;
        session.conclude("log", logged).await
    })
}

async fn log(
    session: &mut Session,
    duration: Option<Duration>,
    writing: impl Future<Output = io::Result<Outcome>>,
) -> Result<()> {
    let mut writing = std::pin::pin!(writing);
    let written = session.wait(duration, &mut writing).await;
    let Session { tracer, signals, .. } = session;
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
    notes.iter().chain(&outcome.warnings).for_each(|note| say(&heaptrace_report::notes::sentence(note)));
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
