//! `heaptrace arenas`: is it a leak, or memory that malloc holds?

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ArgGroup;
use heaptrace_binary::runtime::heaps;
use heaptrace_heap::arenas::{self, Options};
use heaptrace_os::memory::LiveProcess;
use heaptrace_profile::arenas::Statistics;
use heaptrace_profile::units::parse_period;
use heaptrace_report::arenas::Report;
use heaptrace_trace::source::bpf::host;

use crate::args::TextOrJson as Format;
use crate::args::core_file::{self, SearchArgs};
use crate::args::pids::{self, PidList, TakesPids};
use crate::reports::destination::Destination;
use crate::session::signals::Signals;
use crate::{say, session};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("target").required(true)))]
#[command(after_help = "Examples:
  heaptrace arenas -p 1234             how much malloc holds, and how much of it is free
  heaptrace arenas -p 1234 --no-stop   the same, without holding the process still
  heaptrace arenas -p 1234,1235        the same, for each of several processes
  heaptrace arenas core.1234           the same, from a core file")]
pub struct Args {
    /// A core file to read
    #[arg(group = "target")]
    core: Option<PathBuf>,
    /// The running processes to read, with commas or spaces between them
    #[arg(short, long, takes_pids(), group = "target", conflicts_with_all = ["exe", "sysroot"])]
    pid: Vec<PidList>,
    /// Never stop the process; figures of a busy one are then marked as approximate
    #[arg(long, conflicts_with = "core")]
    no_stop: bool,
    /// Read again every T and show what changed, until Ctrl-C
    #[arg(long, value_name = "T", value_parser = parse_period, conflicts_with = "core")]
    interval: Option<Duration>,
    /// With --interval: end after N readings
    #[arg(long, value_name = "N", requires = "interval", value_parser = heaptrace_profile::units::count_in(1..=u64::MAX))]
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

fn parse_offset(text: &str) -> Result<u64, String> {
    let parsed = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("`{text}` is not an offset; write it as 1901408 or 0x1d0360"))
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let (pids, search) = (pids::all(&args.pid), std::mem::take(&mut args.search));
    let out = Destination::open(None)?;
    let mut printer =
        Printer { args: &args, out, several: pids.len() > 1, reports: 0, rows: 0, failed: false };
    match &args.core {
        Some(path) => {
            let core = core_file::open(path, search)?;
            let statistics = arenas::of_core(&core, args.params_offset);
            core.warnings().iter().for_each(|warning| say(&format!("heaptrace: warning: {warning}")));
            printer.first(statistics?)?;
        }
        None => session::block_on(read_processes(&args, &pids, &mut printer))?,
    }
    Ok(if printer.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// A process, and its last reading.
struct Watch {
    pid: u32,
    live: LiveProcess,
    latest: Report,
}

async fn read_processes(args: &Args, pids: &[u32], printer: &mut Printer<'_>) -> Result<()> {
    let options = Options { stop: !args.no_stop, params_offset: args.params_offset, deadline: None };
    let read = |pid, live: &mut LiveProcess| {
        let statistics = arenas::of_process(live, options)?;
        anyhow::Ok(Statistics { runtime_heaps: heaps::measure(pid), ..statistics })
    };
    let (begun, mut watches, mut signals) = (Instant::now(), Vec::new(), None);
    for &pid in pids {
        match LiveProcess::open(pid).and_then(|mut live| Ok((read(pid, &mut live)?, live))) {
            Ok((statistics, live)) => {
                // From its first report on, a watch ends with its verdict.
                if args.interval.is_some() && signals.is_none() {
                    signals = Some(Signals::take(None)?);
                }
                watches.push(Watch { pid, live, latest: printer.first(statistics)? });
            }
            Err(error) => printer.failure(pid, &error),
        }
    }
    let Some((interval, mut signals)) = args.interval.zip(signals) else { return Ok(()) };
    let (interval, mut due) = (interval.min(args.duration.unwrap_or(interval)), begun);
    for number in 1..args.count.unwrap_or(u64::MAX) {
        // A slow reading must not keep the process stopped most of the time.
        due = (due + interval).max(Instant::now() + interval / 2);
        // However slow the first reading was, a watch needs a second.
        let is_over =
            number > 1 && args.duration.is_some_and(|duration| due > begun + duration + interval / 2);
        if watches.is_empty()
            || is_over
            || tokio::time::timeout_at(due.into(), signals.interrupted()).await.is_ok()
        {
            break;
        }
        for mut watch in std::mem::take(&mut watches) {
            let (elapsed, latest) = (begun.elapsed(), &mut watch.latest);
            let first = latest.since.as_ref().map_or(&latest.statistics, |(first, _)| first).clone();
            match read(watch.pid, &mut watch.live) {
                Ok(now) if now.found.main_arena != first.found.main_arena => printer.ended(
                    &watch,
                    "now runs another program, with a new heap; start another watch for that",
                )?,
                Ok(now) => {
                    (latest.statistics, latest.since) = (now.into(), Some((first, elapsed)));
                    printer.change(latest)?;
                    watches.push(watch);
                }
                Err(_) if watch.live.has_exited() => printer.ended(&watch, "has exited")?,
                Err(error) => printer.failure(watch.pid, &error),
            }
        }
    }
    watches.iter().try_for_each(|watch| printer.conclusion(watch))
}

struct Printer<'a> {
    args: &'a Args,
    out: Destination,
    /// More than one process was named, so whatever is said of one gives its pid.
    several: bool,
    reports: usize,
    /// Since the table's heading.
    rows: usize,
    failed: bool,
}

impl Printer<'_> {
    fn first(&mut self, statistics: Statistics) -> Result<Report> {
        if self.args.debug {
            let found = &statistics.found;
            let file = if found.file.is_empty() { "an unnamed file" } else { &found.file };
            say(&format!("{file}: {}-bit, laid out as glibc {}", 8 * found.word_size, found.layout));
            say(&format!("main_arena at {:#x}, mp_ at {:#x}", found.main_arena, found.mp));
            statistics.arenas.iter().for_each(|arena| say(&format!("arena at {:#x}", arena.address)));
        }
        if self.args.brief && self.args.format == Format::Text {
            let whose = self.whose(statistics.pid.unwrap_or_default());
            statistics.doubts.iter().for_each(|doubt| say(&format!("heaptrace: warning: {whose}{doubt}")));
        }
        let report = Report::new(statistics, host::access());
        self.report(&report).map(|()| report)
    }

    fn report(&mut self, reading: &Report) -> Result<()> {
        let gap = if self.reports == 0 { "" } else { "\n" };
        self.reports += 1;
        self.out.write(|out| match self.args.format {
            Format::Text => {
                write!(out, "{gap}").and_then(|()| reading.write_text(self.args.in_kib, self.args.brief, out))
            }
            Format::Json => reading.write_json(out),
        })
    }

    fn has_table(&self) -> bool {
        self.args.format == Format::Text && !self.args.brief
    }

    fn change(&mut self, change: &Report) -> Result<()> {
        if !self.has_table() {
            return self.report(change);
        }
        self.rows += 1;
        self.out.write(|out| change.write_row(self.rows == 1, self.several, out))
    }

    fn ended(&mut self, watch: &Watch, how: &str) -> Result<()> {
        let who = if self.several { format!("Process {}", watch.pid) } else { "The process".into() };
        say(&format!("{who} {how}."));
        self.conclusion(watch)
    }

    fn conclusion(&mut self, watch: &Watch) -> Result<()> {
        if watch.latest.since.is_none() || !self.has_table() {
            return Ok(());
        }
        self.rows = 0;
        self.out.write(|out| watch.latest.write_conclusion(self.several, out))
    }

    fn failure(&mut self, pid: u32, error: &anyhow::Error) {
        say(&format!("heaptrace: {}{error:#}", self.whose(pid)));
        self.failed = true;
    }

    fn whose(&self, pid: u32) -> String {
        if self.several { format!("pid {pid}: ") } else { String::new() }
    }
}
