//! What arena statistics add to a trace: the split of resident memory, and a fallback.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::report_args::ReportArgs;
use super::say;
use crate::memory::Live;
use crate::profile::{Profile, Resident, ResidentChange};
use crate::ptmalloc::{Glance, Options, Statistics};
use crate::report::arenas::Reading;
use crate::report::{Destination, Format};
use crate::tracer::{Scope, Tracer, Unavailable};

/// Both run beside other work: the attach, and the naming of frames.
const LIMIT_AT_START: Duration = Duration::from_millis(600);
const LIMIT_AT_REPORT: Duration = Duration::from_millis(900);

/// The targets' resident memory when the trace began.
pub struct Start(BTreeMap<u32, Resident>);

impl Start {
    /// Takes it while `attach` runs.
    pub fn during<T>(scope: &Scope, attach: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        Ok(match scope {
            Scope::Processes(pids) => {
                let glance = Glance::start(pids.iter().copied(), LIMIT_AT_START);
                (attach()?, Self(glance.finish()))
            }
            Scope::Launched { pid, .. } => (attach()?, Self([(*pid, Resident::NOTHING)].into())),
            Scope::Host { .. } => (attach()?, Self(BTreeMap::new())),
        })
    }

    /// The tracer's profile, with the change in each target that still runs.
    pub async fn profile(&self, tracer: &Tracer, min_age: Duration) -> Result<Profile> {
        let targets = tracer.targets().iter().map(|target| target.pid);
        let glance = Glance::start(targets.filter(|pid| self.0.contains_key(pid)), LIMIT_AT_REPORT);
        let mut profile = tracer.profile(min_age).await?;
        // The pid of one that has exited may be another's by now.
        let runs = |pid: u32| profile.processes.iter().any(|process| process.pid == pid && !process.exited);
        let change = |(pid, end)| {
            Some(ResidentChange { pid, start: *self.0.get(&pid)?, end, listed_live_bytes: None })
        };
        profile.resident =
            glance.finish().into_iter().filter(|(pid, _)| runs(*pid)).filter_map(change).collect();
        Ok(profile)
    }
}

/// Shows arena statistics if `error` says that no probe can run. The status is still a failure.
pub fn fall_back(error: anyhow::Error, scope: &Scope, report: &ReportArgs) -> Result<ExitCode> {
    let (Scope::Processes(pids), true) = (scope, error.is::<Unavailable>()) else { return Err(error) };
    say(&format!("heaptrace: {error:#}"));
    // Whatever expects a profile must not get something else.
    let is_for_reading = report.format() == Format::Text && report.dump_file.is_none();
    let mut out = Destination::open(Some(Path::new(if is_for_reading { "stdout" } else { "stderr" })), None)?;
    for &pid in pids {
        let read =
            |stop| Statistics::of_process(&mut Live::open(pid)?, Options { stop, ..Options::default() });
        match read(true).or_else(|_| read(false)) {
            Ok(statistics) => {
                say(&format!(
                    "No trace was made. These are the arena statistics (heaptrace arenas -p {pid}):"
                ));
                let reading = Reading { statistics: &statistics, elapsed: Duration::ZERO, growth: None };
                // The status must show the failure even if the reader has gone.
                if let Err(error) = out.write(|out| reading.write_text(false, false, out)) {
                    say(&format!("heaptrace: {error:#}"));
                }
            }
            Err(error) => {
                say(&format!("No trace was made, and there are no arena statistics either: {error:#}"))
            }
        }
    }
    Ok(ExitCode::FAILURE)
}
