//! The options of every command that writes a report.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use heaptrace_binary::debug_files::directories;
use heaptrace_profile::GroupBy;
use heaptrace_profile::units::{count_in, parse_duration};
use heaptrace_report::{Format, ReportOptions, Style};
use serde::{Deserialize, Serialize};

use super::usage_error;
use crate::destination::Destination;
use crate::output::Output;

#[derive(clap::Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Report options", about = None, long_about = None)]
#[serde(default)]
pub struct ReportArgs {
    /// The report's format [default: from the file's extension, else text]
    #[arg(long, value_name = "F")]
    pub format: Option<Format>,
    /// Write to this file, whole or not at all; `stdout` and `stderr` name the streams
    #[arg(short = 'o', long, value_name = "FILE")]
    pub dump_file: Option<PathBuf>,
    /// Sites shown; 0 shows all [default: 10 in text, all in other formats]
    #[arg(long, value_name = "N", value_parser = count_in(0..=usize::MAX))]
    pub max_entries: Option<usize>,
    /// Show the top sites that together make up P percent
    #[arg(long, value_name = "P", value_parser = parse_percentage)]
    pub percentage: Option<f64>,
    /// Rank by number of blocks, not bytes
    #[arg(long)]
    pub sort_by_count: bool,
    /// Only stacks in which a function's name contains TEXT
    #[arg(long, value_name = "TEXT")]
    pub filter: Option<String>,
    /// What makes one entry [default: caller in text, stack in other formats]
    #[arg(long, value_name = "G")]
    pub group_by: Option<GroupBy>,
    /// Treat a function, a library or `module+0xOFFSET` as an allocator wrapper; `*` is any text; repeatable
    #[arg(long = "wrapper", value_name = "NAME")]
    pub wrappers: Vec<String>,
    /// Count as live only blocks older than T
    #[arg(long, value_name = "T", value_parser = parse_duration)]
    pub min_age: Option<Duration>,
    /// In text, show every frame, and names and paths whole
    #[arg(long)]
    pub full_stacks: bool,
    /// Add heaptrace's own figures: events, table sizes, unwinder hits, probe placement, memory
    #[arg(long)]
    pub internal_stats: bool,
}

impl ReportArgs {
    /// Blocks younger than this are not live. Whoever makes the profile applies it.
    pub fn min_age(&self) -> Duration {
        self.min_age.unwrap_or_default()
    }

    pub fn format(&self) -> Format {
        self.format.or_else(|| Format::of_file(self.dump_file.as_deref()?)).unwrap_or(Format::Text)
    }

    pub fn style(&self) -> Style {
        self.options().style()
    }

    pub(crate) fn options(&self) -> ReportOptions {
        ReportOptions {
            format: self.format(),
            dump_file: (),
            max_entries: self.max_entries,
            percentage: self.percentage,
            sort_by_count: self.sort_by_count,
            filter: self.filter.clone(),
            group_by: self.group_by,
            wrappers: self.wrappers.clone(),
            min_age: self.min_age,
            full_stacks: self.full_stacks,
            internal_stats: self.internal_stats,
        }
    }

    /// Fails now if the report could not be written later. Files will belong to `owner`, a uid and a gid.
    pub fn open(&self, owner: Option<(u32, u32)>) -> Result<Output> {
        let destination = Destination::open(self.dump_file.as_deref(), owner)?;
        if self.format() == Format::Pprof && destination.is_terminal() {
            return Err(usage_error("pprof is a binary format; name a file, as in -o heap.pb.gz"));
        }
        Ok(Output::new(self.style(), destination))
    }
}

/// A report option that the public [`ReportArgs`] has no room for.
#[derive(clap::Args)]
#[command(next_help_heading = "Report options", about = None, long_about = None)]
pub(super) struct DebugDirs {
    /// Also look in this directory for debug files and unstripped binaries; repeatable
    #[arg(long = "debug-dir", value_name = "DIR")]
    debug_dirs: Vec<PathBuf>,
}

impl DebugDirs {
    pub fn is_empty(&self) -> bool {
        self.debug_dirs.is_empty()
    }

    /// From now on every search for a debug file looks there.
    pub fn choose(&self) -> Result<()> {
        directories::choose(&self.debug_dirs).map_err(|error| usage_error(format!("{error:#}")))
    }
}

fn parse_percentage(text: &str) -> Result<f64, String> {
    let share = text.trim_end_matches('%').parse().ok().filter(|share| *share > 0.0 && *share <= 100.0);
    share.ok_or_else(|| "a percentage is more than 0 and at most 100, as in 90".into())
}
