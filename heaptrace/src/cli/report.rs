//! `heaptrace report`: renders a saved profile, or what grew since another.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use heaptrace_binary::debug_files::{debuginfod, directories};
use heaptrace_binary::symbols::saved;
use heaptrace_profile::limits::{FLAME_GRAPH, Limits};
use heaptrace_profile::{Baseline, Note, Profile};
use heaptrace_report::Format;

use super::exit_status;
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::reports::input;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace report heap.json                       the top sites, as text
  heaptrace report heap.json -o heap.html          a page to explore
  heaptrace report after.json --base before.json   what grew
  heaptrace report heap.json --max-peak 64M        exit with 3 if it held more
  heaptrace report heap.json --debug-dir build/    name what was stripped")]
pub struct Args {
    /// A profile saved as JSON or a log of calls, gzipped or not; `-` is the standard input
    file: PathBuf,
    /// Show what grew since this profile, which may be of another run
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    /// Read a file however much memory and time that takes
    #[arg(long)]
    no_limits: bool,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    refuse_if!(
        args.file == Path::new("-") && args.base.as_ref() == Some(&args.file),
        "only one of the two profiles can come from the standard input"
    );
    refuse_if!(
        args.base.is_some() && args.report.max_peak.is_some(),
        "a difference has no peak; use --max-peak without --base"
    );
    let (mut output, options) = (args.report.open()?, args.report.options);
    let limits = if args.no_limits { Limits::Lifted } else { Limits::Enforced };
    let read = |path: &Path| -> Result<Profile> {
        let mut profile = input::read(path, limits)?;
        if let Some(min_age) = options.min_age {
            let failed = || format!("cannot apply --min-age to `{}`", path.display());
            profile.keep_older_than(min_age).with_context(failed)?;
        }
        Ok(profile)
    };
    let mut profile = read(&args.file)?;
    if options.internal_stats && profile.method.internal.is_none() {
        profile.notes.push(Note::InternalStatsNotSaved);
    }
    if options.filter.is_some() && profile.view.group_by == heaptrace_profile::GroupBy::Caller {
        profile.notes.push(Note::FilterSeesHeaviest);
    }
    let mut base = args.base.as_deref().map(read).transpose()?;
    if let Some(base) = &base {
        profile.check_base(base).context("cannot compare the two profiles")?;
    }
    if directories::are_chosen() || debuginfod::is_set_up() {
        saved::name(&mut [&mut profile].into_iter().chain(&mut base).collect::<Vec<_>>());
    }
    [&mut profile].into_iter().chain(&mut base).for_each(|profile| profile.suppress(&output.suppressions));
    let (style, baseline) = (options.style(), base.as_ref().map_or(Baseline::None, Baseline::Base));
    let judgement = output.budget.judge(&profile, baseline);
    let shown = style.select(&profile, baseline);
    // Some formats need their room.
    drop((profile, base));
    if style.format == Format::Svg {
        let failed = || format!("cannot draw `{}`", args.file.display());
        limits.check(FLAME_GRAPH, heaptrace_report::svg::memory_needed(&shown)).with_context(failed)?;
    }
    exit_status(judgement, output.write_selected(&shown).map(|()| ExitCode::SUCCESS))
}
