//! `--max-leaked`, `--max-peak` and `--suppress`, and the exit status that they lead to.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use heaptrace_profile::units::{bytes, parse_size};
use heaptrace_profile::{Baseline, Profile, Suppressions};
use heaptrace_report::budget::{Budget, Judgement, Outcome};
use heaptrace_trace::tracer::{Options, Tracer};

use super::report_args::ReportArgs;
use super::{is_closed_pipe, say, usage_error};

const OVER_BUDGET: u8 = 3;
const LARGEST_FILE: u64 = 1 << 20;

/// Report options that the public [`ReportArgs`] has no room for.
#[derive(clap::Args)]
#[command(next_help_heading = "Report options", about = None, long_about = None)]
pub(super) struct BudgetArgs {
    /// Exit with 3 if more was leaked: unreachable with --check-leaks, else still live
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_leaked: Option<u64>,
    /// Exit with 3 if more was held at once
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_peak: Option<u64>,
    /// Leave out, and count, the stacks that match LeakSanitizer's `leak:PATTERN` lines in FILE; repeatable
    #[arg(long, value_name = "FILE")]
    suppress: Vec<PathBuf>,
}

impl BudgetArgs {
    /// Reads the files, so that a bad one is found before anything is traced.
    pub fn load(&self, report: &ReportArgs) -> Result<Policy> {
        let mut suppressions = Suppressions::default();
        for path in &self.suppress {
            let added = read(path).and_then(|text| suppressions.add(&text));
            added.map_err(|error| {
                usage_error(format!("cannot use `{}` for --suppress: {error}", path.display()))
            })?;
        }
        let (max_leaked, max_peak, wrappers) = (self.max_leaked, self.max_peak, report.wrappers.clone());
        Ok(Policy { budget: Budget { max_leaked, max_peak, wrappers }, suppressions })
    }
}

fn read(path: &Path) -> Result<String> {
    let mut text = Vec::new();
    heaptrace_profile::text::decoded(File::open(path)?).take(LARGEST_FILE + 1).read_to_end(&mut text)?;
    ensure!(text.len() as u64 <= LARGEST_FILE, "it is over {}; name a list of patterns", bytes(LARGEST_FILE));
    Ok(String::from_utf8_lossy(&text).into_owned())
}

#[derive(Clone)]
pub(super) struct Policy {
    pub budget: Budget,
    pub suppressions: Suppressions,
}

impl Policy {
    /// A budget is about live blocks.
    pub fn check_frees(&self, options: &Options) -> Result<()> {
        match self.budget.is_set() && !options.pool.allocate.is_empty() && options.pool.free.is_empty() {
            true => Err(usage_error("a budget is about live blocks, so on a pool it needs --pool-free")),
            false => Ok(()),
        }
    }

    /// For a trace that has just started.
    pub async fn prepare(&self, tracer: &Tracer) -> Result<()> {
        match self.budget.max_peak.is_some() && !self.suppressions.is_empty() {
            true => tracer.leave_out_of_peak(self.suppressions.clone()).await,
            false => Ok(()),
        }
    }

    /// Suppresses, and judges what is left.
    pub fn apply(&self, profile: &mut Profile) -> Judgement {
        profile.suppress(&self.suppressions);
        self.budget.judge(profile, Baseline::None)
    }
}

/// Gives the account, and the exit status. Any other failure comes first, but a reader that left early is none.
pub(super) fn conclude(judgement: Judgement, status: Result<ExitCode>) -> Result<ExitCode> {
    judgement.account.iter().for_each(|line| say(line));
    let is_success = status.as_ref().map_or_else(is_closed_pipe, |status| *status == ExitCode::SUCCESS);
    match judgement.outcome {
        Outcome::Over if is_success => Ok(OVER_BUDGET.into()),
        Outcome::Unknown if is_success => Ok(ExitCode::FAILURE),
        _ => status,
    }
}
