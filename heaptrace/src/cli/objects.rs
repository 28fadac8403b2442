//! `heaptrace objects`: the variables that hold a heap's memory, its objects by type, and what nothing points to.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_heap::holders::{Reading, Survey, skipped};
use heaptrace_heap::reachability::{Options, ProcessCensus, census_of_core};
use heaptrace_os::core_file::Core;
use heaptrace_os::process::{self, Status};
use heaptrace_profile::census::{Census, Order, Warning};
use heaptrace_profile::holders::Holdings;
use heaptrace_profile::units;
use heaptrace_report::{Format, ReportOptions, census as report, holders};

use crate::args::core_file::{self, SearchArgs};
use crate::args::pids::{self, PidList, TakesPids};
use crate::args::refuse_if;
use crate::holders::{check_base, read_base};
use crate::progress;
use crate::reports::destination::Destination;
use crate::say;

const USUAL_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["core", "pid"])))]
#[command(after_help = "Examples:
  heaptrace objects -p 1234                     the variables that hold its memory
  heaptrace objects -p 1234 --tree              the same, with its workers
  heaptrace objects -p 1234 -o before.json      save them
  heaptrace objects -p 1234 --base before.json  what has grown since
  heaptrace objects core.1234 -o heap.html      from a core file, as a flame graph")]
pub struct Args {
    /// A core file
    core: Option<PathBuf>,
    /// A running process. One with glibc's heap alone is also stopped for a moment, to tell exactly what is leaked
    #[arg(short, long, takes_pids(), conflicts_with_all = ["exe", "sysroot"])]
    pid: Vec<PidList>,
    /// Read its descendants too, with no stop
    #[arg(long, conflicts_with_all = ["core", "max_pause"])]
    tree: bool,
    /// Rank the holders by their growth since this JSON of `objects` or `why`
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    /// Stop the process for T at most, and take the memory that exact figures need [default: 250ms, and little memory]
    #[arg(long, value_name = "T", value_parser = units::parse_period, conflicts_with_all = ["core", "no_stop"])]
    max_pause: Option<Duration>,
    /// Never stop the process; the figures are then marked as approximate
    #[arg(long, conflicts_with = "core")]
    no_stop: bool,
    /// During a stop, read the process in place: less memory, and a far longer pause
    #[arg(long, conflicts_with = "core")]
    no_copy: bool,
    /// The report's format; those of stacks have the holders [default: from the file's extension, else text]
    #[arg(long, value_name = "F")]
    format: Option<Format>,
    /// Write to this file, whole or not at all; `stdout` and `stderr` name the streams
    #[arg(short = 'o', long, value_name = "FILE")]
    dump_file: Option<PathBuf>,
    /// Holders and types shown; 0 shows all [default: 10 in text, all in other formats]
    #[arg(short = 'n', long, value_name = "N", value_parser = units::count_in(0..=usize::MAX))]
    max_entries: Option<usize>,
    /// Rank the types by number of blocks, not bytes
    #[arg(long)]
    sort_by_count: bool,
    /// Rank the types by what is unreachable
    #[arg(long)]
    sort_by_unreachable: bool,
    #[command(flatten)]
    search: SearchArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (pid, base) = (pids::one(&args.pid)?, args.base.as_deref().map(read_base).transpose()?);
    let mut destination = Destination::open(args.dump_file.as_deref())?;
    let (format, dump_file, max_entries) = (args.format, args.dump_file.clone(), args.max_entries);
    let options = ReportOptions { format, dump_file, max_entries, ..ReportOptions::default() };
    let format = options.format();
    refuse_if!(
        format == Format::Pprof && destination.is_terminal(),
        "pprof is a binary format; name a file, as in -o heap.pb.gz"
    );
    let order = Order { by_count: args.sort_by_count, unreachable_only: args.sort_by_unreachable };
    let mut census = match pid {
        Some(pid) if args.tree => of_family(pid)?,
        Some(pid) => of_process(pid, &args)?,
        None => of_core(&core_file::open(&args.core.unwrap_or_default(), args.search)?)?,
    };
    census.rank(order);
    if let Some(base) = &base {
        let reading = &census.holdings.reading;
        check_base(base, &[(reading.name.clone(), reading.command.clone())])?;
        census.holdings.compare(base);
        census.holdings.rank(true);
    }
    warn(&report::warnings(&census));
    let most = max_entries.map(|most| if most == 0 { usize::MAX } else { most });
    let content = |out: &mut dyn std::io::Write| match format {
        Format::Text => report::write_text(&census, most.unwrap_or(10), out),
        Format::Json => report::write_json(&mut census, most.unwrap_or(usize::MAX), out),
        _ => options.style().write(
            &holders::profile(&census.holdings, census.pid),
            heaptrace_profile::Baseline::None,
            out,
        ),
    };
    match format {
        Format::Pprof => destination.write(content),
        _ => destination.write_as_named(content),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn of_core(core: &Core) -> Result<Census> {
    let read = |progress: &_| {
        let Reading { mut census, is_glibcs, .. } = Survey::default().of_core(core, progress)?;
        if is_glibcs {
            return Ok(Census { holdings: census.holdings, ..census_of_core(core, progress)? });
        }
        census.warnings.splice(..0, core.warnings().into_iter().map(Warning::Core));
        Ok(census)
    };
    progress::showing(read).inspect_err(|_| warn(&core.warnings()))
}

fn read(pids: &[u32]) -> Vec<(u32, Result<Reading>)> {
    progress::showing(|progress| Survey::default().of_processes(pids, |_| Vec::new(), None, progress))
}

/// It fails only if none of them can be read.
fn of_family(root: u32) -> Result<Census> {
    let (mut sum, mut holdings, mut first_error) = (None::<Census>, Vec::new(), None);
    for (pid, reading) in read(&[vec![root], process::descendants(&[root])].concat()) {
        match reading {
            Ok(Reading { mut census, .. }) => {
                holdings.push(std::mem::take(&mut census.holdings));
                match &mut sum {
                    Some(sum) => sum.add_types(census),
                    None => sum = Some(census),
                }
            }
            Err(error) => {
                holdings.extend(skipped(pid, &error));
                first_error.get_or_insert(error);
            }
        }
    }
    let sum =
        sum.ok_or_else(|| first_error.unwrap_or_else(|| anyhow::anyhow!("there is no process {root}")))?;
    Ok(Census { holdings: Holdings::sum(holdings), ..sum })
}

fn of_process(pid: u32, args: &Args) -> Result<Census> {
    let Reading { mut census, is_glibcs, .. } = read(&[pid]).remove(0).1?;
    let sizes = process::descendants(&[pid])
        .into_iter()
        .filter_map(|pid| Some(Status::read(pid).ok()?.sizes.anonymous));
    census.holdings.reading.descendants_bytes = sizes.sum();
    if !is_glibcs {
        return Ok(census);
    }
    let mut warnings = vec![Warning::NotStopped];
    if !args.no_stop {
        match with_a_stop(pid, &census, args)? {
            (Ok(exact), _) => return Ok(Census { holdings: census.holdings, ..exact }),
            (Err(obstacle), pauses) => {
                warnings.insert(0, Warning::StopFailed(obstacle));
                [census.expected_pause, census.pause] = pauses;
            }
        }
    }
    census.warnings.splice(..0, warnings);
    Ok(census)
}

/// The expected one and the real one.
type Pauses = [Option<Duration>; 2];

/// The types with exact figures, or why they cannot be had.
fn with_a_stop(pid: u32, rough: &Census, args: &Args) -> Result<(Result<Census, String>, Pauses)> {
    // Of the 64 MiB and 3% of the heap that heaptrace keeps to, the census has had a part.
    let (heap, reading) = (rough.totals, &rough.holdings.reading);
    let (allowed, tables) = ((36 << 20) + heap.bytes / 40, 24 * heap.count + heap.bytes / 16);
    if reading.swapped_bytes > 0 {
        return Ok((
            Err(format!("exact figures would bring {} back from swap", units::bytes(reading.swapped_bytes))),
            [None; 2],
        ));
    }
    if args.max_pause.is_none() && tables > allowed {
        let obstacle = format!(
            "exact figures would take {} of memory or more; --max-pause 1s allows that",
            units::bytes(tables)
        );
        return Ok((Err(obstacle), [None; 2]));
    }
    let most_copied = if args.max_pause.is_some() { u64::MAX } else { allowed - tables };
    let options = Options {
        max_pause: args.max_pause.or(Some(USUAL_PAUSE)),
        most_copied: (!args.no_copy).then_some(most_copied),
    };
    let mut prepared = progress::showing(|progress| ProcessCensus::prepare(pid, options, progress))?;
    prepared.announcement().inspect(|sentence| say(sentence));
    let exact = progress::showing(|progress| prepared.take(progress))?;
    let pauses @ [_, pause] = prepared.pauses();
    pause.inspect(|pause| say(&format!("Process {pid} was stopped for {}.", units::duration(*pause))));
    Ok((exact, pauses))
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
}
