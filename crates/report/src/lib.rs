//! Profiles to reports: one file for each format.

pub mod arenas;
pub mod budget;
pub mod census;
mod collector;
mod describe;
pub mod ending;
mod folded;
mod goroutines;
pub mod holders;
mod html;
pub mod json;
mod kinds;
mod listing;
pub mod notes;
mod options;
mod peak;
pub mod pprof;
mod resident;
pub mod services;
pub mod summary;
pub mod svg;
mod table;
#[cfg(test)]
mod tests;
pub mod text;
pub mod verdict;
mod weight;
pub mod words;

use std::io::{self, Write};
use std::path::Path;

use heaptrace_profile::{Baseline, Profile, Selection, Site};
pub use options::ReportOptions;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// The ranked sites, for reading
    #[default]
    Text,
    /// The whole profile, which `heaptrace report` reads back
    Json,
    /// One line for each stack, for flame graph tools
    Folded,
    /// Gzipped protocol buffers, for `go tool pprof`
    Pprof,
    /// A flame graph
    Svg,
    /// One page that works offline: flame graph, table and history
    Html,
}

impl Format {
    /// The format that a file's extension names.
    pub fn of_file(path: &Path) -> Option<Self> {
        match extension(path)?.as_str() {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "folded" | "collapsed" => Some(Self::Folded),
            "pprof" | "pb" | "prof" => Some(Self::Pprof),
            "svg" => Some(Self::Svg),
            "html" | "htm" => Some(Self::Html),
            _ => None,
        }
    }
}

/// In lower case, and before any `.gz`.
pub fn extension(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
    Some(name.strip_suffix(".gz").unwrap_or(&name).rsplit_once('.')?.1.into())
}

/// What a report shows, and how.
#[derive(Clone, Debug, Default)]
pub struct Style {
    pub format: Format,
    pub selection: Selection,
    /// An interpreter's own frames are kept. Text shows every frame, and shortens no name or path.
    pub full_stacks: bool,
}

impl Style {
    /// Selects from `profile`, and writes the report.
    pub fn write(&self, profile: &Profile, baseline: Baseline, out: &mut dyn Write) -> io::Result<()> {
        self.encode(&self.select(profile, baseline), out)
    }

    /// Text has one entry for a caller that several processes of a program share.
    pub fn select(&self, profile: &Profile, baseline: Baseline) -> Profile {
        match self.format {
            Format::Text => self.selection.select_across_processes(profile, baseline),
            Format::Html | Format::Pprof => self.selection.select_by(profile, baseline, false, true),
            _ => self.selection.select(profile, baseline),
        }
    }

    pub fn encode(&self, shown: &Profile, out: &mut dyn Write) -> io::Result<()> {
        // JSON is the saved recording, so it keeps every frame. The page folds after it has found the callers.
        let folds = !self.full_stacks && !matches!(self.format, Format::Json | Format::Html);
        let has_runtime =
            || shown.sites.iter().flat_map(|site| &site.frames).any(|frame| frame.runtime().is_some());
        let mut folded = (folds && has_runtime()).then(|| shown.clone());
        folded.iter_mut().flat_map(|profile| &mut profile.sites).for_each(Site::fold_machinery);
        let shown = folded.as_ref().unwrap_or(shown);
        match self.format {
            Format::Text => text::write(shown, self.full_stacks, out),
            Format::Json => json::write(shown, out),
            Format::Folded => folded::write(shown, out),
            Format::Pprof => pprof::write(shown, out),
            Format::Svg => svg::write(shown, out),
            Format::Html => html::write(shown, self, out),
        }
    }
}
