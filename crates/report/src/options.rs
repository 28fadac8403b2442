//! What the user asked of a report, and the defaults for the rest.

use std::time::Duration;

use heaptrace_profile::{GroupBy, Selection};
use serde::{Deserialize, Serialize};

use super::{Format, Style};

/// Sites that a text report shows unless told otherwise.
const TEXT_ENTRIES: usize = 10;

/// Its JSON form goes to the daemon of a background trace, which may be of another version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportOptions {
    pub format: Format,
    /// Always null: a daemon opens no file for a client.
    pub dump_file: (),
    /// Zero shows all.
    pub max_entries: Option<usize>,
    pub percentage: Option<f64>,
    pub sort_by_count: bool,
    pub filter: Option<String>,
    pub group_by: Option<GroupBy>,
    pub wrappers: Vec<String>,
    pub min_age: Option<Duration>,
    pub full_stacks: bool,
    pub internal_stats: bool,
}

impl ReportOptions {
    pub fn style(&self) -> Style {
        let text = self.format == Format::Text;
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
            format: self.format,
            selection,
            full_stacks: self.full_stacks || (text && group_by == GroupBy::Stack),
        }
    }
}
