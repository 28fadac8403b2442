//! Writes reports to their destination.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use heaptrace_profile::{Baseline, Profile, Selection, Suppressions};
use heaptrace_report::budget::{Budget, Judgement};
use heaptrace_report::{Format, ReportOptions, Style, summary};

use super::destination::Destination;

/// A report's options and its place, ready for any number of reports.
pub struct Output {
    pub options: ReportOptions,
    pub budget: Budget,
    pub suppressions: Suppressions,
    destination: Destination,
    written: bool,
}

impl Output {
    /// With no budget, and nothing suppressed.
    pub fn open(options: ReportOptions) -> Result<Self> {
        let destination = Destination::open(options.dump_file.as_deref())?;
        let (budget, suppressions) = Default::default();
        Ok(Self { options, budget, suppressions, destination, written: false })
    }

    pub fn is_terminal(&self) -> bool {
        self.destination.is_terminal()
    }

    pub fn is_file(&self) -> bool {
        !self.destination.is_stream()
    }

    /// Suppresses, and judges what is left.
    pub fn judge(&self, profile: &mut Profile) -> Judgement {
        profile.suppress(&self.suppressions);
        self.budget.judge(profile, Baseline::None)
    }

    /// Whether a second report would still be readable: a file is replaced each time, but on a
    /// stream only text and JSON can follow themselves.
    pub fn can_repeat(&self) -> bool {
        !self.destination.is_stream() || matches!(self.options.format(), Format::Text | Format::Json)
    }

    /// Writes one report, with each site's change since `previous`.
    pub fn report(&mut self, profile: &Profile, previous: Option<&Profile>) -> Result<()> {
        let written = self.report_against(profile, previous.map_or(Baseline::None, Baseline::Previous));
        written
            .map_err(|error| if self.destination.is_stream() { error } else { self.rescue(profile, error) })
    }

    /// Like [`Self::report`], for a profile that is safe elsewhere.
    pub fn report_against(&mut self, profile: &Profile, baseline: Baseline) -> Result<()> {
        self.write_selected(&self.options.style().select(profile, baseline))
    }

    /// Writes a profile that the style's selection has already ranked and cut.
    pub fn write_selected(&mut self, shown: &Profile) -> Result<()> {
        let repeated = std::mem::replace(&mut self.written, true) && self.destination.is_stream();
        let format = self.options.format();
        // The tools that read these formats would show none of this.
        if matches!(format, Format::Folded | Format::Pprof | Format::Svg) {
            summary::caveats(shown).iter().for_each(|line| crate::say(line));
        }
        let content = |out: &mut dyn Write| {
            if repeated && format == Format::Text {
                writeln!(out, "\n{}\n", "=".repeat(78))?;
            }
            self.options.style().encode(shown, out)
        };
        match format {
            // It is gzipped already.
            Format::Pprof => self.destination.write(content),
            _ => self.destination.write_as_named(content),
        }
    }

    /// Writes what is no profile.
    pub fn write_other(&mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.destination.write_as_named(content)
    }

    /// A trace cannot be taken again, so when its file fails the answer goes to stderr.
    fn rescue(&self, profile: &Profile, error: anyhow::Error) -> anyhow::Error {
        let selection = Selection {
            group_by: heaptrace_profile::GroupBy::Caller,
            max_entries: Some(10),
            only_live: true,
            ..self.options.style().selection
        };
        let style = Style { selection, ..Style::default() };
        match style.write(profile, Baseline::None, &mut io::BufWriter::new(io::stderr())) {
            Ok(()) => error.context(anyhow!("the report went to stderr as text instead")),
            Err(_) => error,
        }
    }
}
