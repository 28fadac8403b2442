//! The options of every command that writes a report.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use heaptrace_binary::debug_files::directories;
use heaptrace_profile::Suppressions;
use heaptrace_profile::units::{bytes, parse_size};
use heaptrace_report::budget::Budget;
use heaptrace_report::{Format, ReportOptions};

use super::capture::CaptureArgs;
use super::{refuse_if, usage_error};
use crate::reports::output::Output;

const LARGEST_SUPPRESSIONS: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Report options")]
pub struct ReportArgs {
    #[command(flatten)]
    pub options: ReportOptions,
    /// Exit with 3 if more was leaked: unreachable with --check-leaks, else still live
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_leaked: Option<u64>,
    /// Exit with 3 if more was held at once
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_peak: Option<u64>,
    /// Leave out, and count, the stacks that match LeakSanitizer's `leak:PATTERN` lines in FILE; repeatable
    #[arg(long, value_name = "FILE")]
    suppress: Vec<PathBuf>,
    /// Also look in this directory for debug files and unstripped binaries; repeatable
    #[arg(long = "debug-dir", value_name = "DIR")]
    pub debug_dirs: Vec<PathBuf>,
}

impl ReportArgs {
    fn budget(&self) -> Budget {
        Budget {
            max_leaked: self.max_leaked,
            max_peak: self.max_peak,
            wrappers: self.options.wrappers.clone(),
        }
    }

    pub fn has_budget(&self) -> bool {
        self.budget().is_set()
    }

    /// A budget is about live blocks, so it is refused where those cannot be known.
    pub fn needs_frees(&self, capture: &CaptureArgs) -> Result<bool> {
        refuse_if!(
            self.budget().is_set() && !capture.can_see_frees(),
            "a budget is about live blocks, so on a pool it needs --pool-free"
        );
        Ok(self.budget().is_set())
    }

    /// Fails now, before anything is traced, if the report could not be written later. From now on every search for a
    /// debug file looks in `--debug-dir` too.
    pub fn open(&self) -> Result<Output> {
        let mut suppressions = Suppressions::default();
        for path in &self.suppress {
            let added = read(path).and_then(|text| suppressions.add(&text));
            added.map_err(|error| {
                usage_error(format!("cannot use `{}` for --suppress: {error}", path.display()))
            })?;
        }
        let mut output = Output::open(self.options.clone())?;
        (output.budget, output.suppressions) = (self.budget(), suppressions);
        let is_unreadable = self.options.format() == Format::Pprof && output.is_terminal();
        refuse_if!(is_unreadable, "pprof is a binary format; name a file, as in -o heap.pb.gz");
        directories::choose(&self.debug_dirs).map_err(|error| usage_error(format!("{error:#}")))?;
        Ok(output)
    }
}

fn read(path: &Path) -> Result<String> {
    let (mut text, most) = (Vec::new(), LARGEST_SUPPRESSIONS);
    heaptrace_profile::text::decoded(File::open(path)?).take(most + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= most, "it is over {}; name a list of patterns", bytes(most));
    Ok(String::from_utf8_lossy(&text).into_owned())
}
