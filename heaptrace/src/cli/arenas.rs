//! `heaptrace arenas`: is it a leak, or memory that malloc holds?

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ArgGroup;
use heaptrace_heap::glibc::{Change, Options, Outcome, Schedule, Statistics, Watch};
use heaptrace_profile::units::parse_period;

use crate::arenas::Reading;
use crate::args::TextOrJson as Format;
use crate::args::core_file::{self, SearchArgs};
use crate::args::pids::{self, PidList, TakesPids};
use crate::reports::destination::Destination;
use crate::say;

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
            let statistics = Statistics::of_core(&core, args.params_offset);
            core.warnings().iter().for_each(|warning| say(&format!("heaptrace: warning: {warning}")));
            printer.first(&statistics?)?;
        }
        None => read_processes(&args, &pids, &mut printer)?,
    }
    Ok(if printer.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn read_processes(args: &Args, pids: &[u32], printer: &mut Printer) -> Result<()> {
    let options = Options { stop: !args.no_stop, params_offset: args.params_offset, deadline: None };
    let schedule = args.interval.map(|interval| Schedule::new(interval, args.duration, args.count));
    let (mut watches, mut interrupts) = (Vec::new(), None);
    for &pid in pids {
        match Watch::start(pid, options) {
            Ok(watch) => {
                interrupts = interrupts.or_else(|| schedule.is_some().then(Interrupts::catch));
                printer.first(&watch.first)?;
                watches.push(watch);
            }
            Err(error) => printer.failure(pid, &error),
        }
    }
    let Some((mut schedule, interrupts)) = schedule.zip(interrupts) else { return Ok(()) };
    while !watches.is_empty() && schedule.next_due().is_some_and(|due| !interrupts.wait_until(due)) {
        for mut watch in std::mem::take(&mut watches) {
            let pid = watch.pid;
            match watch.read_again(schedule.elapsed()) {
                Ok(Outcome::Read(change)) => {
                    printer.change(change)?;
                    watches.push(watch);
                }
                Ok(Outcome::Exited) => printer.ended(&watch, "has exited")?,
                Ok(Outcome::Replaced) => printer.ended(
                    &watch,
                    "now runs another program, with a new heap; start another watch for that",
                )?,
                Err(error) => printer.failure(pid, &error),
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
    fn first(&mut self, statistics: &Statistics) -> Result<()> {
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
        self.report(&Reading { statistics, elapsed: Duration::ZERO, growth: None })
    }

    fn report(&mut self, reading: &Reading) -> Result<()> {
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

    fn change(&mut self, change: &Change) -> Result<()> {
        if !self.has_table() {
            return self.report(&change.into());
        }
        self.rows += 1;
        self.out.write(|out| Reading::from(change).write_row(self.rows == 1, self.several, out))
    }

    fn ended(&mut self, watch: &Watch, how: &str) -> Result<()> {
        let who = if self.several { format!("Process {}", watch.pid) } else { "The process".into() };
        say(&format!("{who} {how}."));
        self.conclusion(watch)
    }

    fn conclusion(&mut self, watch: &Watch) -> Result<()> {
        let Some(change) = watch.latest.as_ref().filter(|_| self.has_table()) else { return Ok(()) };
        self.rows = 0;
        self.out.write(|out| Reading::from(change).write_conclusion(self.several, out))
    }

    fn failure(&mut self, pid: u32, error: &anyhow::Error) {
        say(&format!("heaptrace: {}{error:#}", self.whose(pid)));
        self.failed = true;
    }

    fn whose(&self, pid: u32) -> String {
        if self.several { format!("pid {pid}: ") } else { String::new() }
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
