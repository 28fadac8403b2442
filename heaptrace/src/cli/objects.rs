//! `heaptrace objects`: the heap's blocks by type, and which of them nothing points to.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_heap::native::{Options, ProcessCensus, census_of_core};
use heaptrace_os::core_file::Core;
use heaptrace_profile::census::{Census, Order};
use heaptrace_profile::units;
use heaptrace_report::census as report;

use super::progress;
use crate::args::TextOrJson;
use crate::args::core_file::{self, SearchArgs};
use crate::args::pids::{self, PidList, TakesPids};
use crate::reports::destination::Destination;
use crate::say;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["core", "pid"])))]
#[command(after_help = "Examples:
  heaptrace objects -p 1234                 what fills the heap, with no trace
  heaptrace objects -p 1234 --max-pause 1s  the same, for a heap that needs a longer stop
  heaptrace objects core.1234               the same, from a core file
  heaptrace objects -p 1234 --format json   for a script")]
pub struct Args {
    /// A core file
    core: Option<PathBuf>,
    /// A running process, which is stopped while its memory is copied
    #[arg(short, long, takes_pids(), conflicts_with_all = ["exe", "sysroot"])]
    pid: Vec<PidList>,
    /// Stop the process for T at most; if that is not enough, read it with no stop
    #[arg(long, value_name = "T", default_value = "250ms", value_parser = units::parse_period, conflicts_with_all = ["core", "no_stop"])]
    max_pause: Duration,
    /// Never stop the process; the figures are then marked as approximate
    #[arg(long, conflicts_with = "core")]
    no_stop: bool,
    /// Read the process in place: less memory, and a far longer pause
    #[arg(long, conflicts_with = "core")]
    no_copy: bool,
    /// The report's format [default: json for a file named *.json, else text]
    #[arg(long, value_enum, value_name = "F")]
    format: Option<TextOrJson>,
    /// Write to this file, whole or not at all; `stdout` and `stderr` name the streams
    #[arg(short = 'o', long, value_name = "FILE")]
    dump_file: Option<PathBuf>,
    /// Groups shown; 0 shows all [default: 10 in text, all in JSON]
    #[arg(short = 'n', long, value_name = "N", value_parser = units::count_in(0..=usize::MAX))]
    max_entries: Option<usize>,
    /// Rank by number of blocks, not bytes
    #[arg(long)]
    sort_by_count: bool,
    /// Rank by what is unreachable
    #[arg(long)]
    sort_by_unreachable: bool,
    #[command(flatten)]
    search: SearchArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let pid = pids::one(&args.pid)?;
    let mut destination = Destination::open(args.dump_file.as_deref())?;
    let options = Options { stop: !args.no_stop, max_pause: Some(args.max_pause), copy: !args.no_copy };
    let mut census = match pid {
        Some(pid) => of_process(pid, options)?,
        None => of_core(&core_file::open(&args.core.unwrap_or_default(), args.search)?)?,
    };
    census.rank(Order { by_count: args.sort_by_count, unreachable_only: args.sort_by_unreachable });
    warn(&report::warnings(&census));
    let format = args.format.unwrap_or(TextOrJson::of_file(args.dump_file.as_deref()));
    let most = args.max_entries.map(|most| if most == 0 { usize::MAX } else { most });
    destination.write_as_named(|out| match format {
        TextOrJson::Text => report::write_text(&census, most.unwrap_or(10), out),
        TextOrJson::Json => report::write_json(&mut census, most.unwrap_or(usize::MAX), out),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn of_core(core: &Core) -> Result<Census> {
    progress::showing(|progress| census_of_core(core, progress)).inspect_err(|_| warn(&core.warnings()))
}

fn of_process(pid: u32, options: Options) -> Result<Census> {
    let prepared = progress::showing(|progress| ProcessCensus::prepare(pid, options, progress))?;
    prepared.announcement().inspect(|sentence| say(sentence));
    let census = progress::showing(|progress| prepared.take(progress))?;
    census.pause.inspect(|pause| say(&format!("Process {pid} was stopped for {}.", units::duration(*pause))));
    Ok(census)
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
}
