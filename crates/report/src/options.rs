//! What the user asked of a report, and the defaults for the rest.

use std::path::PathBuf;
use std::time::Duration;

use heaptrace_profile::units::{count_in, parse_duration};
use heaptrace_profile::{GroupBy, Selection};
use serde::{Deserialize, Serialize};

use super::{Format, Style};

/// Sites that a text report shows unless told otherwise.
const TEXT_ENTRIES: usize = 10;

// Its JSON form goes to the daemon of a background trace.
#[derive(clap::Args, Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReportOptions {
    /// The report's format [default: from the file's extension, else text]
    #[arg(long, value_name = "F")]
    pub format: Option<Format>,
    /// Write to this file, whole or not at all; `stdout` and `stderr` name the streams
    #[arg(short = 'o', long, value_name = "FILE")]
    #[serde(skip)]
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

impl ReportOptions {
    /// Blocks younger than this are not live. Whoever makes the profile applies it.
    pub fn min_age(&self) -> Duration {
        self.min_age.unwrap_or_default()
    }

    pub fn format(&self) -> Format {
        self.format.or_else(|| Format::of_file(self.dump_file.as_deref()?)).unwrap_or(Format::Text)
    }

    pub fn style(&self) -> Style {
        let text = self.format() == Format::Text;
        let group_by = self.group_by.unwrap_or(if text { GroupBy::Caller } else { GroupBy::Stack });
        let default_entries = (text && self.percentage.is_none()).then_some(TEXT_ENTRIES);
        let selection = Selection {
            group_by,
            sort_by_count: self.sort_by_count,
            filter: self.filter.clone(),
            percentage: self.percentage,
            max_entries: self.max_entries.or(default_entries).filter(|entries| *entries > 0),
            only_live: text,
            wrappers: self.wrappers.clone(),
            internal_stats: self.internal_stats,
        };
        // Two stacks that were asked for apart must not look the same.
        Style {
            format: self.format(),
            selection,
            full_stacks: self.full_stacks || (text && group_by == GroupBy::Stack),
        }
    }
}

fn parse_percentage(text: &str) -> Result<f64, String> {
    let share = text.trim_end_matches('%').parse().ok().filter(|share| *share > 0.0 && *share <= 100.0);
    share.ok_or_else(|| "a percentage is more than 0 and at most 100, as in 90".into())
}
