//! Profiles to reports: one file for each format.

pub(crate) mod arenas;
pub(crate) mod budget;
mod destination;
pub(crate) mod ending;
mod folded;
mod html;
pub mod input;
mod options;
mod peak;
pub(crate) mod pprof;
pub(crate) mod resident;
pub(crate) mod summary;
pub(crate) mod svg;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod text;
mod verdict;
mod weight;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

pub use destination::Destination;
pub(crate) use options::ReportOptions;

use crate::model::{Baseline, Profile, Selection, Site};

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
pub(crate) fn extension(path: &Path) -> Option<String> {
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
    pub(crate) fn write(&self, profile: &Profile, baseline: Baseline, out: &mut dyn Write) -> io::Result<()> {
        self.encode(&self.select(profile, baseline), out)
    }

    /// Text has one entry for a caller that several processes of a program share.
    pub(crate) fn select(&self, profile: &Profile, baseline: Baseline) -> Profile {
        match self.format {
            Format::Text => self.selection.select_across_processes(profile, baseline),
            Format::Html | Format::Pprof => self.selection.select_for_every_figure(profile, baseline),
            _ => self.selection.select(profile, baseline),
        }
    }

    fn encode(&self, shown: &Profile, out: &mut dyn Write) -> io::Result<()> {
        // JSON is the saved recording, so it keeps every frame. The page folds after it has found the callers.
        let folds = !self.full_stacks && !matches!(self.format, Format::Json | Format::Html);
        let has_runtime =
            || shown.sites.iter().flat_map(|site| &site.frames).any(|frame| frame.runtime().is_some());
        let mut folded = (folds && has_runtime()).then(|| shown.clone());
        folded.iter_mut().flat_map(|profile| &mut profile.sites).for_each(Site::fold_machinery);
        let shown = folded.as_ref().unwrap_or(shown);
        match self.format {
            Format::Text => text::write(shown, self.full_stacks, out),
            Format::Json => {
                let mut out = io::BufWriter::new(out);
                serde_json::to_writer(&mut out, shown)?;
                out.write_all(b"\n")?;
                out.flush()
            }
            Format::Folded => folded::write(shown, out),
            Format::Pprof => pprof::write(shown, out),
            Format::Svg => svg::write(shown, out),
            Format::Html => html::write(shown, self, out),
        }
    }
}

/// A report's style and its place, ready for any number of reports.
pub struct Output {
    style: Style,
    destination: Destination,
    written: bool,
}

impl Output {
    pub fn new(style: Style, destination: Destination) -> Self {
        Self { style, destination, written: false }
    }

    /// Whether a second report would still be readable: a file is replaced each time, but on a
    /// stream only text and JSON can follow themselves.
    pub fn can_repeat(&self) -> bool {
        !self.destination.is_stream() || matches!(self.style.format, Format::Text | Format::Json)
    }

    /// Writes one report, with each site's change since `previous`.
    pub(crate) fn report(&mut self, profile: &Profile, previous: Option<&Profile>) -> Result<()> {
        let written = self.report_against(profile, previous.map_or(Baseline::None, Baseline::Previous));
        written
            .map_err(|error| if self.destination.is_stream() { error } else { self.rescue(profile, error) })
    }

    /// Like [`Self::report`], for a profile that is safe elsewhere.
    pub(crate) fn report_against(&mut self, profile: &Profile, baseline: Baseline) -> Result<()> {
        self.write_selected(&self.style.select(profile, baseline))
    }

    /// Writes a profile that the style's selection has already ranked and cut.
    pub(crate) fn write_selected(&mut self, shown: &Profile) -> Result<()> {
        let repeated = std::mem::replace(&mut self.written, true) && self.destination.is_stream();
        let format = self.style.format;
        // The tools that read these formats would show none of this.
        if matches!(format, Format::Folded | Format::Pprof | Format::Svg) {
            summary::caveats(shown).iter().for_each(|line| crate::text::say(line));
        }
        let content = |out: &mut dyn Write| {
            if repeated && format == Format::Text {
                writeln!(out, "\n{}\n", "=".repeat(78))?;
            }
            self.style.encode(shown, out)
        };
        match format {
            // It is gzipped already.
            Format::Pprof => self.destination.write(content),
            _ => self.destination.write_as_named(content),
        }
    }

    /// A trace cannot be taken again, so when its file fails the answer goes to stderr.
    fn rescue(&self, profile: &Profile, error: anyhow::Error) -> anyhow::Error {
        let selection = Selection {
            group_by: crate::model::GroupBy::Caller,
            max_entries: Some(10),
            only_live: true,
            ..self.style.selection.clone()
        };
        let style = Style { selection, ..Style::default() };
        match style.write(profile, Baseline::None, &mut io::BufWriter::new(io::stderr())) {
            Ok(()) => error.context(anyhow!("the report went to stderr as text instead")),
            Err(_) => error,
        }
    }
}
