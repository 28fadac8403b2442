//! `heaptrace arenas`: is it a leak, or memory that malloc holds?

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ArgGroup;

use super::core_file::SearchArgs;
use super::say;
use crate::memory::Live;
use crate::memory::core::Core;
use crate::ptmalloc::{Growth, Options, Statistics};
use crate::report::Destination;
use crate::report::arenas::Reading;
use crate::units::parse_period;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("target").required(true)))]
#[command(after_help = "Examples:
  heaptrace arenas -p 1234             how much malloc holds, and how much of it is free
  heaptrace arenas -p 1234 --no-stop   the same, without holding the process still
  heaptrace arenas core.1234           the same, from a core file")]
pub struct Args {
    /// A core file to read
    #[arg(group = "target")]
    core: Option<PathBuf>,
    /// A running process to read
    #[arg(short, long, group = "target", conflicts_with_all = ["exe", "sysroot"])]
    pid: Option<u32>,
    /// Never stop the process; figures of a busy one are then marked as approximate
    #[arg(long, conflicts_with = "core")]
    no_stop: bool,
    /// Read again every T and show what changed, until Ctrl-C
    #[arg(long, value_name = "T", value_parser = parse_period, conflicts_with = "core")]
    interval: Option<Duration>,
    /// With --interval: end after N readings
    #[arg(long, value_name = "N", requires = "interval", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// With --interval: end after T
    #[arg(long, value_name = "T", requires = "interval", value_parser = parse_period)]
    duration: Option<Duration>,
    /// JSON is one line for each reading
    #[arg(long, value_name = "F", default_value = "text")]
    format: Format,
    /// Print only the first fifteen lines
    #[arg(long)]
    brief: bool,
    /// Give the sizes in the first fifteen lines in KiB
    #[arg(short = 'H')]
    in_kib: bool,
    /// The allocator
    #[arg(short = 't', value_name = "TYPE", value_parser = ["ptmalloc"])]
    allocator: Option<String>,
    /// Say on stderr where the allocator was found
    #[arg(short = 'D')]
    debug: bool,
    /// The offset of mp_ in libc; not needed, and checked if given
    #[arg(short = 'P', value_name = "OFFSET", value_parser = parse_offset)]
    params_offset: Option<u64>,
    /// The offset of mallinfo in libc; ignored, as nothing is called in the process
    #[arg(short = 'I', value_name = "OFFSET", value_parser = parse_offset)]
    mallinfo_offset: Option<u64>,
    #[command(flatten)]
    search: SearchArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

fn parse_offset(text: &str) -> Result<u64, String> {
    let parsed = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("`{text}` is not an offset; write it as 1901408 or 0x1d0360"))
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let mut out = Destination::open(None, None)?;
    if let Some(path) = &args.core {
        let core = Core::open(path, std::mem::take(&mut args.search).into())?;
        let statistics = Statistics::of_core(&core, args.params_offset);
        core.warnings().iter().for_each(|warning| say(&format!("heaptrace: warning: {warning}")));
        args.show_first(&statistics?, &mut out)?;
    } else if let Some(pid) = args.pid {
        let mut live = Live::open(pid)?;
        let options = Options { stop: !args.no_stop, params_offset: args.params_offset, deadline: None };
        let begun = Instant::now();
        let first = Statistics::of_process(&mut live, options)?;
        let interval = args.interval.map(|interval| interval.min(args.duration.unwrap_or(interval)));
        let watch = interval.map(|interval| (interval, Interrupts::catch()));
        args.show_first(&first, &mut out)?;
        if let Some((interval, interrupts)) = watch {
            let mut due = begun;
            let mut next = || {
                // However slow the first reading was, a watch needs a second.
                let is_second = due == begun;
                // A slow reading must not keep the process stopped most of the time.
                due = (due + interval).max(Instant::now() + interval / 2);
                let in_time = args.duration.is_none_or(|duration| due <= begun + duration + interval / 2);
                ((in_time || is_second) && !interrupts.wait_until(due)).then(|| begun.elapsed())
            };
            args.watch(&mut live, options, &first, &mut next, &mut out)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn show_first(&self, statistics: &Statistics, out: &mut Destination) -> Result<()> {
        if self.debug {
            let found = &statistics.found;
            say(&format!("{}: {}-bit, laid out as glibc {}", found.file, 8 * found.word_size, found.layout));
            say(&format!("main_arena at {:#x}, mp_ at {:#x}", found.main_arena, found.mp));
            statistics.arenas.iter().for_each(|arena| say(&format!("arena at {:#x}", arena.address)));
        }
        if self.brief && self.format == Format::Text {
            statistics.doubts.iter().for_each(|doubt| say(&format!("heaptrace: warning: {doubt}")));
        }
        let reading = Reading { statistics, elapsed: Duration::ZERO, growth: None };
        out.write(|out| match self.format {
            Format::Text => reading.write_text(self.in_kib, self.brief, out),
            Format::Json => reading.write_json(out),
        })
    }

    /// `next` waits for the time of the next reading, and gives `None` to end.
    fn watch(
        &self,
        live: &mut Live,
        options: Options,
        first: &Statistics,
        next: &mut dyn FnMut() -> Option<Duration>,
        out: &mut Destination,
    ) -> Result<()> {
        let growth = |statistics: &Statistics| {
            first
                .resident
                .as_ref()
                .zip(statistics.resident.as_ref())
                .map(|(before, now)| Growth::between(before, now))
        };
        let mut last = None;
        for _ in 1..self.count.unwrap_or(u64::MAX) {
            let Some(elapsed) = next() else { break };
            let statistics = match Statistics::of_process(live, options) {
                Ok(statistics) if statistics.found.main_arena != first.found.main_arena => {
                    say(
                        "The process now runs another program, with a new heap; start another watch for that.",
                    );
                    break;
                }
                Ok(statistics) => statistics,
                Err(_) if live.has_exited() => {
                    say("The process has exited.");
                    break;
                }
                Err(error) => return Err(error),
            };
            let shown = Reading { statistics: &statistics, elapsed, growth: growth(&statistics) };
            out.write(|out| match self.format {
                Format::Json => shown.write_json(out),
                Format::Text if self.brief => {
                    writeln!(out).and_then(|()| shown.write_text(self.in_kib, true, out))
                }
                Format::Text => shown.write_row(last.is_none(), out),
            })?;
            last = Some((statistics, elapsed));
        }
        let Some((statistics, elapsed)) = last.filter(|_| self.format == Format::Text && !self.brief) else {
            return Ok(());
        };
        out.write(|out| {
            Reading { statistics: &statistics, elapsed, growth: growth(&statistics) }.write_conclusion(out)
        })
    }
}

/// Keeps SIGINT and SIGTERM for [`Interrupts::wait_until`], so that a watch ends with its verdict.
struct Interrupts(libc::sigset_t);

impl Interrupts {
    fn catch() -> Self {
        // SAFETY: a set of signals is plain bits, and each call gets a pointer to that local.
        unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigemptyset(&mut signals);
            libc::sigaddset(&mut signals, libc::SIGINT);
            libc::sigaddset(&mut signals, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            Self(signals)
        }
    }

    /// Tells whether a signal came before `due`.
    fn wait_until(&self, due: Instant) -> bool {
        loop {
            let left = due.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600));
            let timeout = libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ };
            // SAFETY: both pointers are valid for the call, and the details of the signal may be null.
            if unsafe { libc::sigtimedwait(&self.0, std::ptr::null_mut(), &timeout) } > 0 {
                return true;
            }
            if Instant::now() >= due {
                return false;
            }
        }
    }
}
